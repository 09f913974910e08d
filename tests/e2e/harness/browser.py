import os
import shutil

import pytest
from playwright.sync_api import expect

# These flags prevent Chromium's background requests to Google's services.
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def find_chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip("Browser tests require 'chromium' on PATH. On Debian: apt-get install chromium")
    return path


def log_in_user(page, server, username):
    page.goto(server.url)
    page.locator("input[name=username]").fill(username)
    page.locator("input[name=password]").fill(server.passwords[username])
    page.locator("button[type=submit]").click()
    page.get_by_role("link", name="Dags").first.wait_for()


def get_plugin_frame(page):
    return page.frame_locator("iframe[title=Sai]")


def expect_screenshot(frame, index):
    """Assert that the player has loaded the screenshot of step ``index``."""
    image = frame.locator(f"figure img[src^='screenshots/{index:04d}.jpg']")
    expect(image).to_have_js_property("naturalWidth", 1280)
