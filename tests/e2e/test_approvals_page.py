"""Approvals on Airflow's Required Actions page, in a browser."""

import pytest
from playwright.sync_api import expect

from airflow_provider_sai.testing import Ask
from airflow_provider_sai.version_compat import CAN_REPLACE_REQUIRED_ACTION
from tests.e2e import messages
from tests.e2e.approval_steps import (
    ACTION_APPROVAL,
    CHOICE_APPROVAL,
    COMMAND_APPROVAL,
    list_answers,
    list_approval_outcomes,
    requires_replaceable_hitl_request,
    start_approval_task,
    submit_response,
    wait_for_answer_command,
    wait_for_hitl_request,
)
from tests.e2e.harness.browser import get_plugin_frame
from tests.e2e.scenarios import assert_succeeds_with_one_turn, wait_until_aborted

SELECTIONS = [["csv"], ["north", "west"], ["archive/2026"], ["Q3 report"]]
MARKUP = [
    "[link](https://hostile.example/a)",
    "![image](/hostile.png)",
    "<img src=/hostile.png><b id=hostile>bold</b>",
    "https://hostile.example/bare",
]


def open_hitl_request(page, task, approval):
    subject = wait_for_hitl_request(task, approval)["subject"]
    page.goto(f"{task.page_url}/required_actions")
    expect(page.get_by_text(subject).first).to_be_visible()


def click_option(page, option):
    with page.expect_response(lambda response: response.request.method == "PATCH") as response_info:
        page.get_by_role("button", name=option, exact=True).click()
    return response_info.value.status


def select_choice(page, field, label):
    page.locator(f"#element_{field} input, input#element_{field}").first.click()
    page.get_by_role("option", name=label, exact=True).click()


def fill_selections(page):
    select_choice(page, "question_1", "Comma-separated")
    select_choice(page, "question_2", "north")
    select_choice(page, "question_2", "west")
    page.locator("#element_question_3_other").fill("archive/2026")
    page.locator("#element_question_4_other").fill(" Q3 report ")


@pytest.mark.slow
@requires_replaceable_hitl_request
def test_turn_accepts_approval_denial_and_selections_without_abort(stack, page):
    task, machine_id = start_approval_task(
        stack, COMMAND_APPROVAL, ACTION_APPROVAL, CHOICE_APPROVAL, dag_id="approval_continue"
    )

    open_hitl_request(page, task, COMMAND_APPROVAL)
    for text in (COMMAND_APPROVAL.description, COMMAND_APPROVAL.command, COMMAND_APPROVAL.cwd):
        expect(page.get_by_text(text)).to_be_visible()
    assert (task.state, click_option(page, "Approve")) == ("deferred", 200)
    open_hitl_request(page, task, ACTION_APPROVAL)
    assert click_option(page, "Deny") == 200
    open_hitl_request(page, task, CHOICE_APPROVAL)
    fill_selections(page)
    assert click_option(page, "Approve") == 200

    assert_succeeds_with_one_turn(stack, task, machine_id)
    assert stack.list_turns(machine_id)[0].answers == [
        (COMMAND_APPROVAL.title, "yes", None),
        (ACTION_APPROVAL.title, "no", None),
        (CHOICE_APPROVAL.title, "yes", SELECTIONS),
    ]
    assert list_approval_outcomes(task) == [
        (COMMAND_APPROVAL.title, "approved", "admin"),
        (ACTION_APPROVAL.title, "denied", "admin"),
        (CHOICE_APPROVAL.title, "approved", "admin"),
    ]
    assert task.find_log_lines(ACTION_APPROVAL.title, "denied", "admin")


@pytest.mark.skipif(CAN_REPLACE_REQUIRED_ACTION, reason="Airflow 3.4 shows every request")
def test_subsequent_approval_is_answered_with_logged_command_on_3_3(stack, page):
    task, machine_id = start_approval_task(
        stack, COMMAND_APPROVAL, CHOICE_APPROVAL, dag_id="approval_continue"
    )
    open_hitl_request(page, task, COMMAND_APPROVAL)
    assert click_option(page, "Deny") == 200

    command = wait_for_answer_command(task, CHOICE_APPROVAL)
    hitl_request = task.get_hitl_request()
    assert hitl_request["subject"].endswith(COMMAND_APPROVAL.title)
    assert hitl_request["chosen_options"] == ["Deny"]
    replacements = {f"ANSWER_{number}": values for number, values in enumerate(SELECTIONS, 1)}
    stack.home.run_command(
        *[value for argument in command for value in replacements.get(argument, [argument])]
    )

    assert_succeeds_with_one_turn(stack, task, machine_id)
    assert stack.list_turns(machine_id)[0].answers == [
        (COMMAND_APPROVAL.title, "no", None),
        (CHOICE_APPROVAL.title, "yes", SELECTIONS),
    ]


@pytest.mark.slow
def test_invalid_selection_is_requested_again_with_reason(stack, page):
    task, machine_id = start_approval_task(stack, CHOICE_APPROVAL)
    open_hitl_request(page, task, CHOICE_APPROVAL)
    fill_selections(page)
    select_choice(page, "question_3", "inbox")
    assert click_option(page, "Approve") == 200

    reason = messages.HITL_TOO_MANY_VALUES.format(number=3)
    task.wait_for_log(reason)
    open_hitl_request(page, task, CHOICE_APPROVAL)
    if CAN_REPLACE_REQUIRED_ACTION:
        expect(page.get_by_text(messages.HITL_INVALID_RESPONSE_SUBJECT)).to_be_visible()
        expect(page.get_by_text(reason)).to_be_visible()
    page.goto(f"{task.page_url}/plugin/sai")
    banner = get_plugin_frame(page).locator(messages.SELECTOR_BANNER)
    expect(banner).to_contain_text(messages.TAB_INVALID_RESPONSE)
    expect(banner).to_contain_text(reason)
    open_hitl_request(page, task, CHOICE_APPROVAL)
    fill_selections(page)
    assert click_option(page, "Approve") == 200

    assert_succeeds_with_one_turn(stack, task, machine_id)
    assert stack.list_turns(machine_id)[0].answers == [(CHOICE_APPROVAL.title, "yes", SELECTIONS)]


@pytest.mark.slow
def test_markup_is_escaped_and_choice_can_be_denied_with_empty_fields(stack, page):
    inline_markup = " ".join(MARKUP)
    block_markup = "\n".join(["```", *MARKUP, "````", "# Heading", "~~~", *MARKUP])
    questions = [
        {"message": f"One {inline_markup}", "options": [{"value": "a", "label": f"First {inline_markup}"}]},
        {
            "message": f"Many {inline_markup}",
            "options": [{"value": "b", "label": f"Second {inline_markup}"}],
            "multiple": True,
        },
        {"message": f"Text {inline_markup}"},
    ]
    approval = Ask(
        inline_markup, description=block_markup, command=block_markup, cwd=block_markup, questions=questions
    )
    task, machine_id = start_approval_task(stack, approval, dag_id="approval_continue")
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))

    open_hitl_request(page, task, approval)

    expect(page.get_by_text("# Heading")).to_have_count(3)
    for question in questions:
        expect(page.get_by_text(question["message"])).to_be_visible()
    rendered_markup = page.locator("a[href*=hostile], img[src*=hostile], #hostile, h1:text('Heading')")
    for field, label in (("question_1", f"First {inline_markup}"), ("question_2", f"Second {inline_markup}")):
        page.locator(f"#element_{field} input, input#element_{field}").first.click()
        expect(page.get_by_role("option", name=label)).to_be_visible()
        assert rendered_markup.count() == 0
        page.keyboard.press("Escape")
    assert [url for url in requested_urls if "hostile" in url] == []

    assert click_option(page, "Deny") == 200
    assert_succeeds_with_one_turn(stack, task, machine_id)
    assert stack.list_turns(machine_id)[0].answers == [(inline_markup, "no", None)]


@pytest.mark.slow
def test_link_only_approval_shows_link_and_can_abort_turn(stack, page):
    approval = Ask("Connect the mailbox", link_only=True, url="https://sai.example/connect?id=7&next=(a)")
    task, machine_id = start_approval_task(stack, approval)

    open_hitl_request(page, task, approval)

    link = page.get_by_role("link", name="sai.example")
    expect(link).to_have_attribute("href", "https://sai.example/connect?id=7&next=%28a%29")
    assert click_option(page, "Stop the turn") == 200
    wait_until_aborted(stack, stack.list_turns(machine_id)[0], task)
    assert task.wait_for_state("failed").try_number == 1
    assert "admin" in task.get_xcom("sai_turn")["error"]


@pytest.mark.slow
def test_long_request_shows_all_buttons_approvers_and_close_reason(stack, page):
    approval = Ask(
        "Pay https://bank.example/" + "x" * 150,
        command="curl " + "https://bank.example/a?b=c&" * 15,
        cwd="/" + "y" * 200,
    )
    task, machine_id = start_approval_task(stack, approval, dag_id="approval_admin")
    open_hitl_request(page, task, approval)
    approvers_label = messages.HITL_APPROVERS_LABEL
    expect(page.get_by_text(approvers_label)).to_have_text(f"{approvers_label}: admin")
    for width in (1280, 1366, 1440):
        page.set_viewport_size({"width": width, "height": 800})
        for name in ("Approve", "Approve for the rest of this turn", "Deny"):
            expect(page.get_by_role("button", name=name, exact=True)).to_be_in_viewport(
                ratio=0.99, timeout=10_000
            )

    stack.emulator.answer(stack.list_turns(machine_id)[0].id)
    task.wait_for_state("success")
    page.reload()
    expect(page.get_by_text(messages.HITL_CLOSED_LABEL)).to_be_visible()
    field = page.locator(f"input[id^=element_{messages.HITL_CLOSED_LABEL.split()[0]}]")
    expect(field).to_have_value(messages.HITL_CLOSED_EXTERNALLY)


@pytest.mark.slow
@requires_replaceable_hitl_request
def test_stale_page_cannot_answer_newer_approval(stack, page):
    task, machine_id = start_approval_task(
        stack, COMMAND_APPROVAL, ACTION_APPROVAL, dag_id="approval_continue"
    )
    open_hitl_request(page, task, COMMAND_APPROVAL)
    # Block the page's polls, so that it keeps showing the first request.
    page.route(
        "**/hitlDetails**", lambda route: route.continue_() if route.request.method == "PATCH" else None
    )
    submit_response(task, task.get_hitl_request(), "Approve")
    wait_for_hitl_request(task, ACTION_APPROVAL)

    assert click_option(page, "Approve") in (400, 409)

    assert list_answers(stack, machine_id) == [[(COMMAND_APPROVAL.title, "yes")]]
    page.unroute_all(behavior="ignoreErrors")
    open_hitl_request(page, task, ACTION_APPROVAL)
    assert click_option(page, "Deny") == 200
    assert_succeeds_with_one_turn(stack, task, machine_id)
    assert list_answers(stack, machine_id) == [
        [(COMMAND_APPROVAL.title, "yes"), (ACTION_APPROVAL.title, "no")]
    ]


@pytest.mark.slow
def test_refund_example_records_approver(stack, page):
    run = stack.trigger_dag("refund")
    open_hitl_request(page, run.get_task("refund_order"), Ask("Refund $184.50 for order A-10482"))

    assert click_option(page, "Approve") == 200

    assert run.wait_for_state("success").get_task("note_on_ticket").get_xcom() == (
        "Refunded as RF-77310. Refund $184.50 for order A-10482: approved by admin."
    )


@pytest.mark.slow
def test_refund_example_fails_on_denial(stack, page):
    run = stack.trigger_dag("refund")
    task = run.get_task("refund_order")

    open_hitl_request(page, task, Ask("Refund $184.50 for order A-10482"))
    expect(page.get_by_text(messages.HITL_DENIAL_EFFECT)).to_be_visible()
    assert click_option(page, "Deny") == 200

    run.wait_for_state("failed")
    turn = stack.emulator.get_turn(task.get_xcom("sai_turn_id"))
    assert task.state == "failed"
    assert task.get_xcom("sai_turn")["reason"] == "denied"
    assert turn.aborted
    assert turn.answers == []
