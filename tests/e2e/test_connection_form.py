"""The connection form and the Test button, in a browser. Screenshots are saved in ``tmp_path``."""

import json
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.e2e import messages


def create_connection(page, stack, conn_id, api_key, screenshot_path):
    page.set_viewport_size({"width": 1400, "height": 1500})
    page.goto(f"{stack.url}/connections")
    page.get_by_role("button", name="Add Connection").click()
    form = page.get_by_role("dialog")
    form.get_by_label("Connection ID").fill(conn_id)
    form.get_by_role("combobox").fill("Sai")
    page.get_by_role("option", name="Sai", exact=True).click()
    form.get_by_label("Base URL").fill(stack.emulator.url)
    form.get_by_label("API key").fill(api_key)
    expect(form.get_by_label("Login")).to_have_count(0)
    if stack.api.get("/version")["version"].startswith("3.3."):
        # On 3.3 the Test button sends port 0 for an empty port, which the server rejects as another host.
        form.get_by_label("Port").fill(str(urlsplit(stack.emulator.url).port))
        form.get_by_role("button", name="Extra Fields", exact=True).click()
    form.locator("input[name=element_machine_id]").fill("m1, m2")
    form.get_by_role("heading", name="Add Connection").click()
    form.screenshot(path=screenshot_path, animations="disabled")
    form.get_by_role("button", name="Save").click()
    expect(form).to_be_hidden()


def click_test_button(page, conn_id):
    page.get_by_role("row").filter(has_text=conn_id).get_by_role("button", name="Test Connection").click()


def test_new_connection_is_saved_and_test_button_shows_account_and_machines(page, stack, tmp_path):
    create_connection(page, stack, "sai_billing", stack.emulator.api_key, tmp_path / "form.png")

    click_test_button(page, "sai_billing")

    expect(page.get_by_text("user_emulator")).to_contain_text("m1, m2, m3")
    page.screenshot(path=tmp_path / "tested.png", animations="disabled")
    connection = stack.api.get("/connections/sai_billing")
    assert (connection["conn_type"], connection["host"]) == ("sai", stack.emulator.url)
    assert json.loads(connection["extra"])["machine_id"] == "m1, m2"


@pytest.mark.long
def test_connection_test_reports_rejected_api_key(page, stack, tmp_path):
    create_connection(page, stack, "sai_mistyped", "sapi_mistyped", tmp_path / "form.png")

    click_test_button(page, "sai_mistyped")

    expect(page.get_by_text(messages.CONNECTION_KEY_REJECTED)).to_be_visible()
    page.screenshot(path=tmp_path / "tested.png", animations="disabled")
