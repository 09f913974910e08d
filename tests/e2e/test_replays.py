"""Clears, outages and shutdowns on real components cause no false success and no duplicate work."""

import math

import pytest

from airflow_provider_sai.testing import Ask, SaiEmulator
from tests.e2e import messages
from tests.e2e.approval_steps import (
    format_logged_title,
    list_approval_outcomes,
    submit_response,
    wait_for_hitl_request,
)
from tests.e2e.harness import wait_until
from tests.e2e.scenarios import wait_until_aborted

pytestmark = [pytest.mark.concurrent, pytest.mark.long]


def start_task(stack, dag_id, **script):
    machine_id = stack.add_machine()
    stack.emulator.script(when=machine_id, **script)
    return stack.trigger_dag(dag_id, machine_id=machine_id).get_task("work"), machine_id


def test_approval_expired_during_outage_fails_every_run(stack):
    # A separate emulator isolates the other tests from the outage.
    with SaiEmulator(["treasury"]) as sai:
        stack.add_connection("treasury", sai)
        sai.script(approvals=[approval := Ask("Pay?", expires_in=60)])
        params = {"machine_id": "treasury", "conn_id": "treasury"}
        task = stack.trigger_dag("keyed_payment", **params).get_task("work")
        wait_for_hitl_request(task, approval)
        # The trigger fires at the expiry. A task that is cleared while it resumes waits for retry_delay.
        with stack.pause_dag("keyed_payment"):
            sai.fault("*", 503, times=None)
            wait_until(
                lambda: sai.turns[0].status == "succeeded", "the turn to continue without the approved step"
            )
            task.wait_for_state("scheduled").clear()
        task.wait_for_state("deferred", try_number=2)
        sai.clear_faults()

        task.wait_for_state("failed", try_number=2)
        replay_task = stack.trigger_dag("keyed_payment", **params).get_task("work").wait_for_state("failed")

        for failed_task in (task, replay_task):
            assert failed_task.get_xcom("sai_turn")["reason"] == "approval_timeout"
            assert list_approval_outcomes(failed_task) == [("Pay?", "expired", None)]
        assert (len(sai.turns), sai.count("new-session")) == (1, 1)


def test_clear_delivers_output_of_worker_killed_during_validation(stack):
    (marker := stack.home.root / stack.generate_name("marker")).touch()
    task, machine_id = start_task(stack, "killed_at_collection", output={"value": str(marker)}, times=None)
    assert "sai_turn" not in task.wait_for_state("failed").get_xcoms()

    task.clear()
    assert task.wait_for_state("success", 2).get_xcom() == str(marker)
    assert len(stack.list_turns(machine_id)) == 1

    task.clear()
    assert task.wait_for_state("success", 3).get_xcom("sai_turn_id") == stack.list_turns(machine_id)[1].id


def test_worker_shutdown_during_approval_defers_task(stack):
    task, machine_id = start_task(stack, "shutdown_at_approval", approvals=[approval := Ask("Pay?")])
    task.wait_for_log(messages.LOG_WORKER_SHUTDOWN)
    wait_until(lambda: task.read_log().count(format_logged_title(approval)) == 2, task.format_status)
    submit_response(task, wait_for_hitl_request(task, approval), "Approve")
    assert (task.wait_for_state("success").try_number, stack.list_requests("abort", machine_id)) == (1, [])


def test_turn_timeout_is_enforced_after_link_approval_in_paused_dag(stack):
    approval = Ask("Connect the mailbox", link_only=True)
    task, machine_id = start_task(stack, "paused_after_link", approvals=[approval], duration=math.inf)
    wait_for_hitl_request(task, approval)
    [turn] = stack.list_turns(machine_id)

    with stack.pause_dag("paused_after_link"):
        stack.emulator.answer(turn.id)
        wait_until_aborted(stack, turn, task)
        assert task.state == "scheduled"

    assert task.wait_for_state("failed").get_xcom("sai_turn")["reason"] == "timeout"
