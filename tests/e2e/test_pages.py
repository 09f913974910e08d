"""The Sai page and the Dag run tab, in a browser."""

import math
import re
import time

import pytest
from playwright.sync_api import expect

from airflow_provider_sai.coordination.history import OUTBOX_PREFIX, TurnHistoryEntry
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.testing import Ask, SaiEmulator
from tests.e2e import messages
from tests.e2e.approval_steps import start_approval_task
from tests.e2e.harness.browser import get_plugin_frame, log_in_user
from tests.e2e.scenarios import start_session
from tests.plugins.turns import XSS_PAYLOAD


def open_sai_page(page, url):
    page.goto(url)
    page.get_by_role("link", name="Sai", exact=True).click()
    return get_plugin_frame(page)


def get_machine_tile(sai_page, machine_id):
    return sai_page.locator(messages.SELECTOR_MACHINE_TILE.format(machine_id=machine_id))


def click_action(container, action):
    container.locator(f"button[data-action$='/{action}']").click()


def confirm_action(sai_page, container, action):
    click_action(container, action)
    sai_page.locator("dialog button[value=yes]").click()


def start_running_task(stack, dag_id):
    machine_id = stack.add_machine()
    stack.emulator.script(when=machine_id, duration=math.inf)
    task = stack.trigger_dag(dag_id, machine_id=machine_id).get_task("work")
    task.wait_for_xcom("sai_turn_id")
    return task, machine_id


def test_sai_page_shows_watches_stops_and_releases_turn_and_queue_advances(stack, page):
    stack.emulator.add_machine(
        laptop_id := stack.generate_name("laptop"), kind="own", online=False, name=XSS_PAYLOAD
    )
    approval_task, approval_machine_id = start_approval_task(stack, Ask(XSS_PAYLOAD))
    task, machine_id = start_running_task(stack, "payments")
    queued_task = stack.trigger_dag("approval", machine_id=machine_id).get_task("work")
    queued_task.wait_for_state("deferred")
    page.goto(f"{queued_task.page_url}/plugin/sai")
    queue_reason = rf"{machine_id} \w+ {messages.PAGE_MACHINE_WORKING}"
    expect(get_plugin_frame(page).locator(messages.SELECTOR_BANNER)).to_contain_text(
        re.compile(rf"{messages.TAB_QUEUE_POSITION.format(position=1)}\s+{queue_reason}")
    )

    sai_page = open_sai_page(page, stack.url)
    tile = get_machine_tile(sai_page, machine_id)
    queue_row = sai_page.locator(messages.SELECTOR_QUEUE).locator("tr", has_text=queued_task.run.run_id)
    expect(tile.locator(".pill")).to_have_text(messages.PAGE_MACHINE_WORKING)
    expect(tile).to_contain_text("payments · work")
    expect(tile.locator("time")).to_contain_text(re.compile(r"^\d\d:"))
    expect(get_machine_tile(sai_page, laptop_id)).to_contain_text(
        f"{XSS_PAYLOAD} {messages.PAGE_MACHINE_OFFLINE}"
    )
    expect(get_machine_tile(sai_page, approval_machine_id)).to_contain_text(messages.PAGE_MACHINE_NEEDS_INPUT)
    expect(get_machine_tile(sai_page, approval_machine_id).locator("q")).to_have_text(XSS_PAYLOAD)
    expect(queue_row).to_contain_text(re.compile(queue_reason))
    # A page reload would discard this property.
    sai_page.locator("body").evaluate("body => body.isOriginal = true")

    with page.context.expect_page() as opened:
        click_action(tile, "watch")
    expect(opened.value.locator(messages.SELECTOR_SCREEN_MACHINE_ID)).to_have_text(machine_id)
    page.bring_to_front()
    confirm_action(sai_page, tile, "stop")
    expect(sai_page.locator(messages.SELECTOR_ACTION_RESULT)).to_have_text(messages.PAGE_TURN_STOPPED)
    queued_task.wait_for_state("success")
    assert task.wait_for_state("failed").get_xcom("sai_turn")["reason"] == "aborted"
    assert stack.emulator.get_live_links(machine_id) == []
    expect(queue_row).to_have_count(0)
    expect(tile.locator(".pill")).to_have_text(messages.PAGE_MACHINE_FREE)

    turn_row = sai_page.locator(f"#turns tr[title={task.get_xcom('sai_turn_id')}]")
    expect(turn_row).to_contain_text(re.compile(r"aborted.*\$0\.0", re.DOTALL))
    confirm_action(sai_page, turn_row, "release")
    expect(turn_row).to_contain_text(messages.PAGE_TURN_RELEASED)
    expect(sai_page.locator("#totals tr", has_text="payments")).to_contain_text("$0.0")
    assert sai_page.locator("body").evaluate("body => body.isOriginal")
    audit_rows = stack.database.select_rows(
        "log", "event", owner="admin", run_id=task.run.run_id, task_id="work"
    )
    assert [row["event"] for row in audit_rows] == ["sai.screen_opened", "sai.stop", "sai.release"]

    turn_row.get_by_role("link").click()
    expect(get_plugin_frame(page).locator(messages.SELECTOR_BANNER).locator(".code")).to_have_text("aborted")
    expect(page).to_have_url(f"{task.page_url}/plugin/sai")
    approval_task.set_state("failed")


@pytest.mark.slow
def test_sai_page_shows_session_lock_between_tasks(stack, page):
    run, machine_id, release_file = start_session(stack)

    tile = get_machine_tile(open_sai_page(page, stack.url), machine_id)

    expect(tile.locator(".pill")).to_have_text(messages.PAGE_MACHINE_IN_SESSION)
    expect(tile).to_contain_text("session · portal.hold")
    release_file.touch()
    run.wait_for_state("success")
    expect(tile.locator(".pill")).to_have_text(messages.PAGE_MACHINE_FREE)


@pytest.mark.slow
def test_totals_separate_today_from_30_days_and_count_unknown_costs(stack, page):
    turns = [(0, "succeeded", 1.25), (3, "aborted", 2.5), (29, "succeeded", None), (31, "agent_error", 100)]
    for days_ago, outcome, cost in turns:
        task = TaskRef(dag_id="month_end", task_id="pay", run_id=f"day-{days_ago}")
        entry = TurnHistoryEntry(
            turn_id=task.run_id,
            task=task,
            conn_id="sai_default",
            started_at=time.time() - days_ago * 24 * 3600,
            turn_result=outcome,
            cost_usd=cost,
        )
        stack.api.post("/variables", key=f"{OUTBOX_PREFIX}{entry.turn_id}", value=entry.model_dump_json())

    cells = open_sai_page(page, stack.url).locator("#totals tr", has_text="month_end").locator("td")

    expect(cells).to_have_text(
        ["month_end", "1", "0", "$1.25", "3", "1", re.compile(rf"\$3.75\s*1 {messages.PAGE_UNKNOWN_COST}")]
    )


@pytest.mark.long
def test_viewer_sees_only_authorized_dags_and_forged_posts_are_rejected(stack, restricted_server, browser):
    task, machine_id = start_running_task(stack, "payments")
    visible_task, visible_machine_id = start_running_task(stack, "approval")
    queued_task = stack.trigger_dag("payments", machine_id=visible_machine_id).get_task("work")
    queued_task.wait_for_state("deferred")
    with browser.new_context() as admin_context, browser.new_context() as viewer_context:
        admin, viewer = admin_context.new_page(), viewer_context.new_page()
        log_in_user(admin, restricted_server, "admin")
        log_in_user(viewer, restricted_server, "viewer")
        sai_pages = [open_sai_page(page, restricted_server.url) for page in (admin, viewer)]
        expect(get_machine_tile(sai_pages[1], machine_id)).to_contain_text(messages.PAGE_DAG_HIDDEN)
        expect(get_machine_tile(sai_pages[1], visible_machine_id)).to_contain_text("approval · work")
        expect(sai_pages[1].locator(messages.SELECTOR_QUEUE)).to_contain_text(
            messages.PAGE_ENTRIES_HIDDEN.format(count=1)
        )
        expect(sai_pages[1].locator("[data-action]")).to_have_count(0)
        source = viewer.request.get(f"{restricted_server.url}/sai/").text()
        hidden_values = ("payments", task.get_xcom("sai_turn_id"), queued_task.run.run_id)
        assert [value for value in hidden_values if value in source] == []
        run_tab_url = f"{restricted_server.url}/sai/dags/payments/runs/{task.run.run_id}/"
        assert viewer.request.get(run_tab_url).status == 403

        def post_action(page, action, token, target=visible_task):
            form = {"token": token, "turn_id": target.get_xcom("sai_turn_id"), "run_id": target.run.run_id}
            return page.request.post(
                f"{restricted_server.url}/sai/dags/approval/{action}", form=form, max_redirects=0
            ).status

        admin_token, viewer_token = (
            sai_page.locator("body").get_attribute("data-token") for sai_page in sai_pages
        )
        for action in ("watch", "stop", "release"):
            assert [
                post_action(admin, action, ""),
                post_action(admin, action, viewer_token),
                post_action(viewer, action, viewer_token),
            ] == [403] * 3
            assert post_action(admin, action, admin_token, target=task) in (404, 409)  # Another Dag's turn
            assert admin.request.get(f"{restricted_server.url}/sai/dags/approval/{action}").status == 405
        assert post_action(admin, "release", admin_token) == 409  # The turn is still running.
    assert [turn.status for turn in stack.list_turns(machine_id, visible_machine_id)] == ["running"] * 2
    assert stack.emulator.get_live_links(machine_id) + stack.emulator.get_live_links(visible_machine_id) == []
    for unfinished_task in (queued_task, task, visible_task):
        unfinished_task.set_state("failed")


def test_run_tab_lists_failures_first_and_sums_all_tries(stack, page):
    sai = stack.emulator
    for bill in ("one", "two", "three"):
        sai.add_machine(f"bills-{bill}")
    sai.script("Pay bill one", fail="agent_error")
    sai.script("Pay bill two", duration=math.inf)
    sai.script("Pay bill three", fail="machine_unavailable")
    sai.script("Pay bill three", fail="agent_error", raw_answer=XSS_PAYLOAD)
    run = stack.trigger_dag("payment_run")
    run.get_task("pay", 1).wait_for_xcom("sai_turn_id")
    page.goto(f"{stack.url}/dags/payment_run/runs/{run.run_id}")
    page.locator("a[href*=sai-run]").click()
    tab = get_plugin_frame(page)
    expect(tab.locator("tbody tr", has_text="pay [1]")).to_contain_text(messages.RUN_TASK_WORKING)

    run.get_task("pay", 1).set_state("failed")
    run.wait_for_state("failed")

    row_patterns = [
        r"pay \[1\].*(stopped|aborted).*\$0\.0",
        rf"pay \[2\].*onerror.*agent_error.*1 {messages.PAGE_UNKNOWN_COST}",
        f"reconcile.*{messages.RUN_TASK_UPSTREAM_FAILED}",
        r"pay \[0\].*succeeded\s+2\s+2",
    ]
    expect(tab.locator("tbody tr")).to_have_text([re.compile(pattern, re.DOTALL) for pattern in row_patterns])
    task_counts = "2 {}, 1 {}, 1 {}".format(*messages.RUN_TASK_COUNTS)
    expect(tab.locator("h1")).to_have_text(re.compile(rf"^4 \D+{task_counts}$"))
    # The total cost, the number of turns, and the number of turns without a cost.
    expect(tab.locator(messages.SELECTOR_BANNER_DETAILS)).to_have_text(re.compile(r"\$0\.2000\D+5\D+1\D+$"))
    expect(tab.locator("#tasks")).to_contain_text(messages.RUN_COST_DISCLAIMER)
    page.goto(f"{run.get_task('reconcile').page_url}/plugin/sai")
    expect(tab.locator("h1")).to_have_text(messages.TAB_UPSTREAM_FAILED)


@pytest.mark.slow
def test_sai_page_reports_rate_limit_external_turn_and_paused_dag_without_reading_events(stack, page):
    with SaiEmulator(["limited", "occupied"], rate_limits={"new-session": (0, 3600)}) as sai:
        stack.add_connection("sai_limited", sai)
        limited_task = stack.trigger_dag("other_account", machine_id="limited").get_task("work")
        sai_page = open_sai_page(page, stack.url)
        notice = sai_page.locator("#top .notice", has_text=messages.PAGE_RATE_LIMITED)
        expect(notice).to_contain_text(messages.PAGE_RATE_LIMITED_CALL)
        expect(sai_page.locator(messages.SELECTOR_QUEUE)).to_contain_text(
            re.compile(f"{messages.PAGE_RATE_LIMITED_CALL}.*(59|60) min", re.DOTALL)
        )

        stack.emulator.start_foreign_turn(machine_id := stack.add_machine(), approvals=[Ask("Pay?")])
        blocked_task = stack.trigger_dag("payments", machine_id=machine_id).get_task("work")
        expect(get_machine_tile(sai_page, machine_id)).to_contain_text(
            messages.PAGE_EXTERNAL_TURN_NEEDS_INPUT
        )
        stack.api.patch("/dags/other_account", is_paused=True)
        expect(sai_page.locator(messages.SELECTOR_QUEUE)).to_contain_text(messages.PAGE_DAG_PAUSED)
        assert sai.count("events") == 0
        for task in (limited_task, blocked_task):
            task.set_state("failed")
