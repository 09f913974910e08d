"""Approvals as Required Actions, with responses through Airflow's REST API."""

import re

import httpx
import pendulum
import pytest

from airflow_provider_sai.testing import Ask
from airflow_provider_sai.version_compat import CAN_REPLACE_REQUIRED_ACTION
from tests.e2e import messages
from tests.e2e.approval_steps import (
    ACTION_APPROVAL,
    COMMAND_APPROVAL,
    approve_subsequent_request,
    format_logged_title,
    list_answers,
    list_approval_outcomes,
    requires_replaceable_hitl_request,
    start_approval_task,
    submit_response,
    wait_for_answer_command,
    wait_for_hitl_request,
)
from tests.e2e.harness import wait_until
from tests.e2e.scenarios import assert_succeeds_with_one_turn, wait_until_aborted, wait_until_polled


def wait_for_chosen_options(task):
    wait_until(lambda: task.get_hitl_request()["response_received"], task.format_status)
    return task.get_hitl_request()["chosen_options"]


@pytest.mark.concurrent
def test_mark_failed_during_approval_aborts_turn_and_closes_hitl_request(stack):
    task, machine_id = start_approval_task(stack, COMMAND_APPROVAL)
    wait_for_hitl_request(task, COMMAND_APPROVAL)
    [turn] = stack.list_turns(machine_id)
    wait_until_polled(stack, turn.id, task)

    task.set_state("failed")

    wait_until_aborted(stack, turn, task)
    # The rest of the text depends on whether the trigger observes the abort before Airflow cancels it.
    assert wait_for_chosen_options(task)[0].startswith(messages.HITL_CLOSED_PREFIX)


@pytest.mark.concurrent
@pytest.mark.long
def test_stale_response_is_rejected_after_two_approvals_and_clear(stack):
    task, machine_id = start_approval_task(stack, COMMAND_APPROVAL, ACTION_APPROVAL)
    payment = Ask("Pay the invoice")
    stack.emulator.script(when=machine_id, approvals=[payment])
    first_hitl_request = wait_for_hitl_request(task, COMMAND_APPROVAL)
    submit_response(task, first_hitl_request, "Approve")
    task.wait_for_log(format_logged_title(ACTION_APPROVAL))
    task.wait_for_state("deferred")

    task.clear()

    task.wait_for_state("deferred", try_number=2).wait_for_log(format_logged_title(payment))
    task.wait_for_state("deferred")
    with pytest.raises(RuntimeError, match=r"\b40[09]\b"):
        submit_response(task, first_hitl_request, "Approve")
    assert list_answers(stack, machine_id) == [[(COMMAND_APPROVAL.title, "yes")], []]
    approve_subsequent_request(task, payment)
    task.wait_for_state("success")
    assert list_answers(stack, machine_id) == [[(COMMAND_APPROVAL.title, "yes")], [(payment.title, "yes")]]
    assert [turn.aborted for turn in stack.list_turns(machine_id)] == [True, False]


@pytest.mark.concurrent
@pytest.mark.slow
def test_clear_leaves_no_pending_hitl_request_for_old_approval(stack):
    task, machine_id = start_approval_task(stack, COMMAND_APPROVAL)
    stack.emulator.script(when=machine_id, approvals=[ACTION_APPROVAL])
    wait_for_hitl_request(task, COMMAND_APPROVAL)

    task.clear()

    task.wait_for_state("deferred", try_number=2).wait_for_log(format_logged_title(ACTION_APPROVAL))
    hitl_request = task.get_hitl_request()
    if CAN_REPLACE_REQUIRED_ACTION:
        assert hitl_request["subject"].endswith(ACTION_APPROVAL.title)
    else:
        assert hitl_request["subject"].endswith(COMMAND_APPROVAL.title)
        assert hitl_request["chosen_options"] == [messages.HITL_CLOSED_BY_CLEAR]
    approve_subsequent_request(task, ACTION_APPROVAL)
    task.wait_for_state("success")
    assert list_answers(stack, machine_id) == [[], [(ACTION_APPROVAL.title, "yes")]]


@pytest.mark.concurrent
@pytest.mark.slow
def test_approver_response_is_recorded_in_log_and_summary(stack):
    task, machine_id = start_approval_task(stack, COMMAND_APPROVAL, dag_id="approval_admin")

    submit_response(task, wait_for_hitl_request(task, COMMAND_APPROVAL), "Approve for the rest of this turn")

    assert_succeeds_with_one_turn(stack, task, machine_id)
    assert list_approval_outcomes(task) == [(COMMAND_APPROVAL.title, "approved_task", "admin")]
    answered_at = task.get_xcom("sai_turn")["approvals"][0]["at"]
    responded_at = pendulum.parse(task.get_hitl_request()["responded_at"])
    assert pendulum.parse(answered_at) == responded_at.replace(microsecond=0)
    assert task.find_log_lines(COMMAND_APPROVAL.title, "approved_task", "admin", answered_at)


@pytest.mark.concurrent
@pytest.mark.slow
def test_response_from_non_approver_is_rejected(stack):
    task, machine_id = start_approval_task(stack, COMMAND_APPROVAL, dag_id="approval_treasurer")
    hitl_request = wait_for_hitl_request(task, COMMAND_APPROVAL)

    with pytest.raises(RuntimeError, match=r"\b403\b.*not a respondent"):
        submit_response(task, hitl_request, "Approve")

    assert (task.state, list_answers(stack, machine_id)) == ("deferred", [[]])
    task.set_state("failed")


@pytest.mark.concurrent
@pytest.mark.slow
def test_notifier_receives_each_approval_unrendered_when_another_notifier_raises(stack):
    approvals = [Ask("Delete {{ 6 * 7 }} files"), ACTION_APPROVAL]
    task, machine_id = start_approval_task(stack, *approvals, dag_id="approval_notifiers")

    submit_response(task, wait_for_hitl_request(task, approvals[0]), "Approve")
    approve_subsequent_request(task, ACTION_APPROVAL)

    assert_succeeds_with_one_turn(stack, task, machine_id)
    log = task.read_log()
    for approval in approvals:
        assert log.count(f"Notified of {approval.title}: {format_logged_title(approval)}") == 1
    assert len(task.find_log_lines("ConnectionError", "The chat server is down.")) == 2


@pytest.mark.concurrent
@pytest.mark.slow
@pytest.mark.parametrize(
    "approval", [COMMAND_APPROVAL, Ask("Connect the mailbox", link_only=True)], ids=["command", "link"]
)
def test_externally_answered_approval_closes_hitl_request(stack, approval):
    task, machine_id = start_approval_task(stack, approval)
    wait_for_hitl_request(task, approval)

    stack.emulator.answer(stack.list_turns(machine_id)[0].id, "yes")

    assert_succeeds_with_one_turn(stack, task, machine_id)
    assert task.get_hitl_request()["chosen_options"] == [messages.HITL_CLOSED_EXTERNALLY]
    assert list_approval_outcomes(task) == [(approval.title, "closed_elsewhere", None)]


# Not concurrent: a worker must create the HITL request before approval_timeout.
@pytest.mark.slow
def test_approval_timeout_aborts_turn_and_closes_hitl_request(stack):
    task, machine_id = start_approval_task(stack, COMMAND_APPROVAL, dag_id="approval_short_timeout")

    task.wait_for_state("failed")

    assert [turn.aborted for turn in stack.list_turns(machine_id)] == [True]
    assert (task.try_number, task.get_xcom("sai_turn")["reason"]) == (1, "approval_timeout")
    assert task.get_hitl_request()["chosen_options"] == [messages.HITL_CLOSED_BY_TIMEOUT]


@pytest.mark.concurrent
@pytest.mark.slow
@requires_replaceable_hitl_request
def test_response_without_approval_id_is_ignored_for_second_approval(stack):
    task, machine_id = start_approval_task(
        stack, COMMAND_APPROVAL, ACTION_APPROVAL, dag_id="approval_continue"
    )
    wait_for_hitl_request(task, COMMAND_APPROVAL)
    task.send_hitl_response("Approve")
    wait_for_hitl_request(task, ACTION_APPROVAL)

    task.send_hitl_response("Approve")

    hitl_request = wait_for_hitl_request(task, ACTION_APPROVAL)
    assert messages.HITL_INVALID_RESPONSE_LABEL in hitl_request["body"]
    submit_response(task, hitl_request, "Deny")
    assert_succeeds_with_one_turn(stack, task, machine_id)
    assert list_answers(stack, machine_id) == [
        [(COMMAND_APPROVAL.title, "yes"), (ACTION_APPROVAL.title, "no")]
    ]


@pytest.mark.concurrent
@pytest.mark.slow
def test_retry_shows_hitl_request_again(stack):
    task, machine_id = start_approval_task(stack, COMMAND_APPROVAL, dag_id="approval_crash")
    task.wait_for_state("deferred", try_number=2)

    submit_response(task, wait_for_hitl_request(task, COMMAND_APPROVAL), "Approve")

    assert_succeeds_with_one_turn(stack, task, machine_id, try_number=2)
    assert list_approval_outcomes(task) == [(COMMAND_APPROVAL.title, "approved", "admin")]


@pytest.mark.concurrent
@pytest.mark.slow
def test_replayed_turn_creates_hitl_request(stack):
    machine_id, sai = stack.add_machine(), stack.emulator
    sai.script(when=machine_id, approvals=[COMMAND_APPROVAL])
    options = {"inputs": {"machine": machine_id}, "idempotency_key": f"job for {machine_id}"}
    httpx.post(
        f"{sai.url}/v1/agents/message",
        headers={"Authorization": f"Bearer {sai.api_key}"},
        json={
            "message": "Do the job on {{machine}}.",
            "machineId": machine_id,
            "wait": False,
            "options": options,
        },
        trust_env=False,
    ).raise_for_status()
    task = stack.trigger_dag("approval_keyed", machine_id=machine_id).get_task("work")

    submit_response(task, wait_for_hitl_request(task, COMMAND_APPROVAL), "Approve")

    assert_succeeds_with_one_turn(stack, task, machine_id)
    assert task.get_xcom("sai_turn")["replayed"]


@pytest.mark.concurrent
@pytest.mark.slow
def test_blocking_task_logs_working_answer_command(stack):
    task, machine_id = start_approval_task(stack, COMMAND_APPROVAL, dag_id="approval_blocking")

    output = stack.home.run_command(*wait_for_answer_command(task, COMMAND_APPROVAL))

    assert "approved" in output
    assert_succeeds_with_one_turn(stack, task, machine_id)
    assert task.get_hitl_request() is None
    assert task.read_log().count("airflow sai answer") == 2, "Expected from the task and from its notifier."


@pytest.mark.slow
def test_hitl_request_survives_triggerer_restart(stack):
    task, machine_id = start_approval_task(stack, COMMAND_APPROVAL, ACTION_APPROVAL)
    hitl_request = wait_for_hitl_request(task, COMMAND_APPROVAL)

    stack.airflow.triggerer.restart()
    wait_until_polled(stack, stack.list_turns(machine_id)[0].id, task)

    assert task.get_hitl_request()["created_at"] == hitl_request["created_at"]
    submit_response(task, hitl_request, "Approve")
    approve_subsequent_request(task, ACTION_APPROVAL)
    assert_succeeds_with_one_turn(stack, task, machine_id)
    assert list_answers(stack, machine_id) == [
        [(COMMAND_APPROVAL.title, "yes"), (ACTION_APPROVAL.title, "yes")]
    ]


@pytest.mark.concurrent
@pytest.mark.slow
def test_approval_that_expires_before_worker_delivers_response_times_out(stack):
    stack.api.post("/pools", name="single_slot", slots=1)
    approval = Ask("Pay the invoice", expires_in=75)
    task, machine_id = start_approval_task(stack, approval, dag_id="approval_pool")
    hitl_request = wait_for_hitl_request(task, approval)
    stack.api.patch("/pools/single_slot", pool="single_slot", slots=0, include_deferred=False)

    submit_response(task, hitl_request, "Approve")

    wait_until_aborted(stack, stack.list_turns(machine_id)[0], task)
    stack.api.patch("/pools/single_slot", pool="single_slot", slots=1, include_deferred=False)
    assert task.wait_for_state("failed").get_xcom("sai_turn")["reason"] == "approval_timeout"
    assert task.try_number == 1


@pytest.mark.concurrent
def test_progress_lines_are_logged_once_across_approval(stack):
    machine_id, approval = stack.add_machine(), Ask("Continue?", after=9)
    lines = [f"line {index}" for index in range(14)]
    stack.emulator.script(when=machine_id, approvals=[approval], duration=18, progress=lines)
    task = stack.trigger_dag("approval", machine_id=machine_id).get_task("work")
    submit_response(task, wait_for_hitl_request(task, approval), "Approve")

    log = task.wait_for_state("success").read_log()

    logged_lines = re.findall(f"^{re.escape(messages.LOG_PROGRESS_PREFIX)}(.*)", log, re.MULTILINE)
    assert logged_lines == lines[: len(logged_lines)]
    assert len(logged_lines) >= 6
