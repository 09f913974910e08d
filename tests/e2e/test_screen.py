"""Manual takeover of a blocked task, in a browser."""

import pytest
from playwright.sync_api import expect

from airflow_provider_sai.testing import Ask
from tests.e2e import messages
from tests.e2e.approval_steps import (
    format_logged_title,
    list_approval_outcomes,
    submit_response,
    wait_for_hitl_request,
)
from tests.e2e.harness import wait_until
from tests.e2e.harness.browser import get_plugin_frame

SCREEN_APPROVAL = Ask("Manual takeover required")
BLOCKED_RESPONSE = "The bank wants a code from the phone."


def start_blocked_task(stack, dag_id, task_id="work"):
    machine_id = stack.add_machine()
    stack.emulator.script(
        when=machine_id, blocked=BLOCKED_RESPONSE, until_screen_is_used=True, output="Done."
    )
    return stack.trigger_dag(dag_id, machine_id=machine_id).get_task(task_id), machine_id


def build_screen_url(task):
    return f"{task.run.stack.url}{task.tab_path}screen"


def submit_login_code(screen):
    screen.get_by_label(messages.SCREEN_CODE_LABEL).fill("123456")
    screen.get_by_role("button", name="Sign in").click()
    expect(screen.get_by_role("status")).to_contain_text(messages.SCREEN_SIGNED_IN)


def find_occurrences(stack, text):
    """Return the database rows and the files in AIRFLOW_HOME that contain ``text``."""
    with stack.database.connect() as connection:
        rows = [line for line in connection.iterdump() if text in line]
    files = [path for path in stack.home.root.rglob("*") if path.is_file() and ".db" not in path.name]
    return rows + [path for path in files if text.encode() in path.read_bytes()]


def test_takeover_resumes_blocked_task_and_link_is_limited_to_authorized_users(stack, open_page):
    task, machine_id = start_blocked_task(stack, "screen")
    restricted_task, _ = start_blocked_task(stack, "screen_treasurer")
    page, viewer, anonymous = open_page(), open_page("viewer"), open_page(None)
    wait_for_hitl_request(task, SCREEN_APPROVAL)
    wait_for_hitl_request(restricted_task, SCREEN_APPROVAL)
    initial_link_count = stack.emulator.count("live")

    unauthorized_requests = [
        (anonymous, task, {}),
        (viewer, task, {}),
        (page, restricted_task, {}),
        (page, task, {"sec-fetch-dest": "image"}),
    ]
    statuses = [
        client.request.get(build_screen_url(target), headers=headers, max_redirects=0).status
        for client, target, headers in unauthorized_requests
    ]
    assert (statuses, stack.emulator.count("live")) == ([401, 403, 403, 403], initial_link_count)
    anonymous.goto(build_screen_url(task))
    expect(anonymous.locator("input[name=username]")).to_be_visible()

    page.goto(f"{task.page_url}/required_actions")
    expect(page.get_by_text(BLOCKED_RESPONSE)).to_be_visible()
    with page.context.expect_page() as opened:
        page.get_by_role("link", name=messages.HITL_SCREEN_LINK).click()
    submit_login_code(screen := opened.value)
    assert stack.emulator.get_live_links(machine_id) == [screen.url]
    page.get_by_role("button", name="Carry on").click()

    assert (task.wait_for_state("success").try_number, task.get_xcom()) == (1, "Done.")
    assert len({turn.session_id for turn in stack.list_turns(machine_id)}) == 1
    screen.reload()
    expect(screen.get_by_role("status")).to_have_text(messages.SCREEN_LINK_REVOKED)
    assert find_occurrences(stack, screen.url.partition("#")[2]) == []
    assert find_occurrences(stack, BLOCKED_RESPONSE) != []
    assert build_screen_url(task) in task.read_log().partition("Notified:")[2]
    assert page.goto(build_screen_url(task)).status == 409
    expect(page.locator("h1")).to_have_text(messages.PAGE_SCREEN_UNAVAILABLE)
    restricted_task.set_state("failed")


@pytest.mark.slow
def test_blocking_task_is_resumed_from_sai_page(stack, page):
    task, machine_id = start_blocked_task(stack, "screen_blocking")
    page.goto(f"{stack.url}/plugin/sai-computers")
    tile = get_plugin_frame(page).locator(messages.SELECTOR_MACHINE_TILE.format(machine_id=machine_id))
    expect(tile).to_contain_text(messages.PAGE_MACHINE_NEEDS_INPUT)

    with page.context.expect_page() as opened:
        tile.locator("button[data-action$='/watch']").click()
    submit_login_code(opened.value)
    tile.locator("button[data-action$='/carry-on']").click()
    get_plugin_frame(page).locator("dialog button[value=yes]").click()

    assert [user for _, _, user in list_approval_outcomes(task.wait_for_state("success"))] == ["admin"]
    assert stack.emulator.get_live_links(machine_id) == []


@pytest.mark.slow
@pytest.mark.concurrent
def test_takeover_in_session_is_requested_again_and_answered_by_cli(stack):
    task, machine_id = start_blocked_task(stack, "screen_in_session", "portal.work")
    submit_response(task, wait_for_hitl_request(task, SCREEN_APPROVAL), "Carry on")
    wait_until(lambda: task.read_log().count(format_logged_title(SCREEN_APPROVAL)) == 2, task.format_status)
    hitl_request = wait_for_hitl_request(task, SCREEN_APPROVAL)
    stack.emulator.use_screen(machine_id)

    stack.home.run_command("sai", "answer", hitl_request["params"]["sai_approval_id"]["value"], "yes")

    task.run.wait_for_state("success")
    assert [user for _, _, user in list_approval_outcomes(task)] == ["admin", "the command line"]
    assert len({turn.session_id for turn in stack.list_turns(machine_id)}) == 1
    assert stack.list_lock_keys(machine_id) == []


@pytest.mark.slow
@pytest.mark.concurrent
@pytest.mark.parametrize("stop_method", ["mark_failed", "cancel"])
def test_stopping_task_revokes_links_and_releases_lock(stack, stop_method):
    task, machine_id = start_blocked_task(stack, "screen")
    hitl_request = wait_for_hitl_request(task, SCREEN_APPROVAL)
    assert stack.api.http.get(build_screen_url(task)).status_code == 303
    assert len(stack.emulator.get_live_links(machine_id)) == 1

    if stop_method == "mark_failed":
        task.set_state("failed")
    else:
        submit_response(task, hitl_request, "Give up")

    wait_until(lambda: task.state == "failed" and not stack.list_lock_keys(machine_id), task.format_status)
    assert (stack.emulator.get_live_links(machine_id), len(stack.list_turns(machine_id))) == ([], 1)
