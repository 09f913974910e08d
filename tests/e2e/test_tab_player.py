"""The page's script in Chromium, on the tab's routes or an archive, without Airflow components."""

import math
import socket
import threading
from pathlib import Path

import pytest
import uvicorn
from airflow.sdk import ObjectStoragePath
from playwright.sync_api import expect

from airflow_provider_sai.execution.redaction import TurnRedactor
from airflow_provider_sai.execution.state import TurnSummary
from airflow_provider_sai.hooks.sai import SaiHook
from airflow_provider_sai.plugins.archive import write_archive
from airflow_provider_sai.plugins.plugin import get_app
from airflow_provider_sai.testing import Ask, Step
from airflow_provider_sai.utils.concurrency import run_in_background
from tests.e2e import messages
from tests.e2e.harness import wait_until
from tests.e2e.harness.browser import expect_screenshot
from tests.plugins.task_tab_stubs import TAB_PATH, stub_task_tries
from tests.plugins.turns import FAILING_STEPS, XSS_PAYLOAD, build_summary, build_xcoms, start_turn

#: Longer than the page's poll interval.
POLL_ADVANCE_MS = 11_000


@pytest.fixture(scope="module")
def tab_url():
    server = uvicorn.Server(uvicorn.Config(get_app(), log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}{TAB_PATH}"
        server.should_exit = True
        thread.join()


@pytest.fixture
def tries():
    with stub_task_tries() as tries:
        yield tries


@pytest.fixture
def page(browser):
    """A page with a fake clock. A script error or a Content Security Policy violation fails the test."""
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.clock.install()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message))
        yield page
    assert errors == []


@pytest.fixture
def open_tab(tries, page, tab_url):
    def open_tab(state, xcoms):
        tries[1] = (state, xcoms)
        page.goto(tab_url)

    return open_tab


def expect_step(page, position):
    expect(page.locator("#position")).to_have_text(position)


def trigger_poll(page):
    with page.expect_response(lambda response: response.request.resource_type == "fetch"):
        page.clock.fast_forward(POLL_ADVANCE_MS)


def test_failed_turn_opens_at_last_failed_step_and_navigates_by_key_and_click(sai, page, open_tab):
    open_tab("failed", build_xcoms(start_turn(sai, steps=FAILING_STEPS, fail="agent_error")))
    expect_step(page, "4 of 6")
    expect(page.locator("#step")).to_contain_text("No such filter")
    expect(page.locator("#steps .failed .name")).to_have_text(["Close the banner", "Filter to September"])

    for key, position in [("f", 2), ("F", 4), ("ArrowLeft", 3), ("End", 6), ("ArrowRight", 6), ("Home", 1)]:
        page.keyboard.press(key)
        expect_step(page, f"{position} of 6")
    expect(page.locator("#step")).to_contain_text("It starts there. await open('portal')")
    expect_screenshot(page, 0)

    page.get_by_role("button", name="Read the rows").click()
    expect(page.locator("figcaption")).to_have_text(messages.TAB_NO_SCREENSHOT)
    expect(page.locator("figure img")).to_be_hidden()

    page.get_by_role("slider").fill("2")
    expect(page.locator("#step h2")).to_have_text("Sign in")


def test_playback_stops_at_last_step(sai, page, open_tab):
    open_tab("success", build_xcoms(start_turn(sai, steps=2)))
    expect_step(page, "1 of 3")

    page.keyboard.press("Space")
    page.clock.run_for(5000)

    expect_step(page, "3 of 3")
    expect(page.locator("[data-command=play]")).to_have_attribute("aria-pressed", "false")


def test_turn_with_500_steps_initially_fetches_at_most_two_screenshots(sai, page, open_tab):
    open_tab("success", build_xcoms(start_turn(sai, steps=500)))

    expect_screenshot(page, 0)
    page.wait_for_load_state("networkidle")
    expect(page.locator("#steps li")).to_have_count(500)
    assert sai.count("screenshot") <= 2


def test_screenshot_load_error_hides_previous_screenshot(sai, page, open_tab):
    open_tab("success", build_xcoms(start_turn(sai, steps=5)))
    expect_screenshot(page, 0)
    sai.fault("screenshot", 500, times=None)

    page.keyboard.press("End")

    expect(page.locator("figcaption")).to_have_text(messages.TAB_SCREENSHOT_ERROR)
    expect(page.locator("figure img")).to_be_hidden()


@pytest.mark.parametrize(("key", "position"), [("End", "9 of 9"), ("Home", "1 of 9")])
def test_new_steps_advance_selection_only_from_last_step(sai, page, open_tab, tries, key, position):
    open_tab("deferred", {})
    expect(page.locator("h1")).to_contain_text(messages.TAB_NO_TURN)

    turn_id = start_turn(sai, steps=8, duration=0.2, approvals=[Ask("Continue?", after=0.1)])
    wait_until(lambda: sai.get_turn(turn_id).status == "needs_input", "the approval")
    tries[1] = ("deferred", build_xcoms(turn_id))
    trigger_poll(page)
    expect(page.locator("h1")).to_have_text(messages.TAB_TURN_NEEDS_INPUT)
    page.keyboard.press(key)

    sai.answer(turn_id, "yes")
    wait_until(lambda: sai.get_turn(turn_id).status == "succeeded", "the end of the turn")
    trigger_poll(page)
    expect(page.locator("h1")).to_have_text(messages.TAB_TURN_SUCCEEDED)
    expect_step(page, position)


def test_step_list_keeps_scroll_position_on_refresh(sai, page, open_tab):
    turn_id = start_turn(sai, steps=80, duration=0.2, approvals=[Ask("Continue?", after=0.1)])
    wait_until(lambda: sai.get_turn(turn_id).status == "needs_input", "the approval")
    open_tab("deferred", build_xcoms(turn_id))
    steps, position = page.locator("#steps"), page.locator("#position").inner_text().split()[0]
    steps.evaluate("list => { list.scrollTop = 150; list.children[7].isOriginal = true }")

    sai.answer(turn_id, "yes")
    wait_until(lambda: sai.get_turn(turn_id).status == "succeeded", "the end of the turn")
    trigger_poll(page)

    expect_step(page, f"{position} of 81")
    assert steps.evaluate("list => [list.scrollTop, list.children[7].isOriginal]") == [150, True]


def test_timestamps_use_airflow_timezone_setting(sai, page, open_tab):
    page.add_init_script("localStorage.timezone = JSON.stringify('Asia/Tokyo')")
    approvals = [{"title": "Pay", "outcome": "approved", "at": "2026-09-30T20:00:00+00:00"}]
    open_tab("success", build_xcoms(start_turn(sai), approvals=approvals))

    expect(page.locator("#details time")).to_have_text("2026-10-01 05:00:00 Asia/Tokyo")


def test_outage_keeps_page_content_and_shows_stale_notice(sai, page, open_tab):
    open_tab("deferred", build_xcoms(start_turn(sai, duration=math.inf)))

    sai.fault("turn", 503, times=None)
    trigger_poll(page)
    expect(page.locator("#stale")).to_contain_text(messages.TAB_STALE)
    expect(page.locator("h1")).to_have_text(messages.TAB_TURN_RUNNING)

    sai.clear_faults()
    trigger_poll(page)
    expect(page.locator("#stale")).to_be_hidden()


def test_cleared_task_stops_showing_old_turn(sai, page, open_tab, tries):
    open_tab("failed", build_xcoms(start_turn(sai, steps=FAILING_STEPS, fail="agent_error")))
    expect_step(page, "4 of 6")

    tries[2] = ("scheduled", {})
    trigger_poll(page)

    expect(page.locator("h1")).to_have_text(messages.TAB_WAITING_FOR_WORKER)
    expect(page.locator("#steps")).to_have_count(0)


def test_archive_plays_offline_and_escapes_step_titles(sai, page, tmp_path):
    turn_id = start_turn(sai, steps=[Step("Open"), Step(*[XSS_PAYLOAD] * 4)], fail="agent_error")
    turn = SaiHook().get_turn(turn_id)
    coroutine = write_archive(
        SaiHook(),
        turn,
        TurnSummary.model_validate(build_summary(turn_id)),
        TurnRedactor(turn, [], "sapi_key"),
        ObjectStoragePath(tmp_path),
    )
    directory, requested_urls = Path(run_in_background(coroutine).result()), []
    page.on("request", lambda request: requested_urls.append(request.url))

    page.goto((directory / "index.html").as_uri())

    expect(page.locator("#step h2")).to_have_text(XSS_PAYLOAD)
    expect_screenshot(page, 1)
    page.keyboard.press("ArrowLeft")
    expect_screenshot(page, 0)
    page.clock.run_for(POLL_ADVANCE_MS)
    assert page.title() == f"Sai {turn_id}"
    assert all(url.startswith(directory.as_uri()) for url in requested_urls)
    assert any(url.endswith(".jpg") for url in requested_urls)
