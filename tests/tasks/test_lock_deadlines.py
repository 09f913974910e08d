"""A lock's deadline is enforced while its task has no worker, and the queue keeps checking the lock."""

import math
from unittest import mock

import pytest

from airflow_provider_sai._airflow import database
from airflow_provider_sai.testing import Ask
from tests.tasks.test_approvals import wait_for_hitl_request


@pytest.mark.parametrize("link_only", [True, False], ids=["link", "Sai app"])
def test_turn_timeout_is_enforced_after_approval_closes_in_paused_dag(deferred_airflow, link_only):
    deferred_airflow.sai.script(approvals=[Ask("Connect", link_only=link_only)], duration=math.inf)
    task = wait_for_hitl_request(deferred_airflow, deferred_airflow.start_task(turn_timeout=300))
    deferred_airflow.sleep(1000)
    deferred_airflow.paused_dag_ids.add("dag")
    deferred_airflow.sai.answer(task.xcom["sai_turn_id"])
    deferred_airflow.sleep(280)
    assert not deferred_airflow.sai.turns[0].aborted, "turn_timeout is suspended during the approval."
    deferred_airflow.wait_until(lambda: deferred_airflow.sai.turns[0].aborted, timeout=90)
    deferred_airflow.paused_dag_ids.clear()
    deferred_airflow.wait_for_tasks()
    assert task.error.reason == "timeout"


@pytest.mark.parametrize("response_channel", ["link", "hitl"])
def test_lock_expires_when_no_trigger_observes_approval_close(deferred_airflow, response_channel):
    deferred_airflow.sai.script(
        approvals=[Ask("Connect", link_only=response_channel == "link")], duration=math.inf
    )
    task = wait_for_hitl_request(
        deferred_airflow, deferred_airflow.start_task(turn_timeout=300, approval_timeout=600)
    )
    deferred_airflow.paused_dag_ids.add("dag")
    if response_channel == "link":
        deferred_airflow.restart_triggerers(0)
        deferred_airflow.sai.answer(task.xcom["sai_turn_id"])
    else:
        task.submit_response("Approve")
    deferred_airflow.wait_until(lambda: deferred_airflow.sai.turns[0].aborted, timeout=300 + 600 + 60)
    deferred_airflow.paused_dag_ids.clear()
    deferred_airflow.restart_triggerers()
    deferred_airflow.wait_for_tasks()
    assert task.error.reason in ("timeout", "approval_timeout")


def test_queue_checks_lock_whose_trigger_was_cancelled_during_release(simulate, mocker):
    simulated_airflow = simulate(run_orphan_monitor=False)
    mocker.patch("airflow_provider_sai.triggers.sai.SaiTurnTrigger.on_kill")  # It also deletes the lock.
    first_task = simulated_airflow.start_task()
    simulated_airflow.wait_until_polling(first_task)
    queued_task = simulated_airflow.start_task()
    simulated_airflow.sleep(10)
    call_store = simulated_airflow.database.call_with_latency

    async def cancel_release(operation, *arguments):
        if (
            first_task.state == "deferred"
            and operation == database.delete_variable
            and arguments[0].endswith("/taken")
        ):
            first_task.mark_state("failed")
            await simulated_airflow.loop.create_future()
        return await call_store(operation, *arguments)

    with mock.patch("airflow_provider_sai.coordination.store._call_backend", cancel_release):
        simulated_airflow.wait_until(lambda: first_task.state == "failed")
    simulated_airflow.wait_until(lambda: queued_task.state == "success", timeout=300)
