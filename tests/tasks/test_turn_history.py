"""The turn history has one entry per turn, with its try number and cost, whichever process saw it end."""

import math

import pytest

from airflow_provider_sai import SaiTurnSensor
from airflow_provider_sai.testing import Ask


def summarize_history(simulated_airflow):
    return [
        (entry.try_number, entry.outcome, bool(entry.cost_usd))
        for entry in simulated_airflow.database.turn_history.values()
    ]


def test_each_try_records_its_turn_and_cost(simulated_airflow):
    simulated_airflow.sai.script(fail="agent_error")
    task = simulated_airflow.run_task(retries=1, safe_to_repeat=True)

    assert summarize_history(simulated_airflow) == [(1, "agent_error", True), (2, "succeeded", True)]
    last_entry = simulated_airflow.database.turn_history[task.xcom["sai_turn_id"]]
    assert last_entry.cost_usd == task.xcom["sai_turn"]["usage"]["cost_usd"]
    assert last_entry.ended_at - last_entry.started_at == pytest.approx(60, abs=4)


@pytest.mark.parametrize("action", ["mark", "clear", "mark without worker or triggerer"])
def test_aborted_turn_records_cost(simulated_airflow, action):
    simulated_airflow.sai.script(duration=math.inf)
    task = simulated_airflow.start_task()
    simulated_airflow.wait_until_polling(task)
    if action == "mark without worker or triggerer":
        simulated_airflow.restart_triggerers(0)
        task.kill_worker()
    if action == "clear":
        task.clear(keep_store=False)
    else:
        task.mark_state("failed")
    simulated_airflow.sleep(200)

    (try_number, outcome, has_cost), *later_entries = summarize_history(simulated_airflow)
    assert (try_number, outcome in ("aborted", "stopped"), has_cost) == (1, True, True)
    assert later_entries == ([(2, "succeeded", True)] if action == "clear" else [])


def test_turn_cleared_with_state_store_kept_records_cost(deferred_airflow):
    deferred_airflow.sai.script(duration=math.inf)
    task = deferred_airflow.start_task()
    deferred_airflow.wait_until_polling(task)
    deferred_airflow.restart_triggerers(0)
    task.clear(keep_store=True)
    deferred_airflow.restart_triggerers(1)
    deferred_airflow.wait_for_tasks()

    assert summarize_history(deferred_airflow) == [(1, "aborted", True), (2, "succeeded", True)]


def test_timed_out_and_denied_turns_record_cost(simulated_airflow):
    simulated_airflow.sai.script(duration=math.inf)
    simulated_airflow.sai.script(approvals=[Ask("Pay?", after=30)])
    simulated_airflow.run_task(turn_timeout=100)
    simulated_airflow.run_task(on_approval=lambda approval: False)

    assert summarize_history(simulated_airflow) == [(1, "timeout", True), (1, "denied", True)]


def test_retry_that_reattaches_records_turn_once(simulated_airflow):
    task = simulated_airflow.start_task(retries=1, deferrable=False)
    simulated_airflow.wait_until_polling(task)
    task.kill_worker()
    simulated_airflow.wait_for_tasks()

    assert (task.try_number, summarize_history(simulated_airflow)) == (2, [(1, "succeeded", True)])


def test_replay_and_sensor_add_no_history_entry(deferred_airflow):
    first_task = deferred_airflow.run_task(idempotency_key="pay/1")
    deferred_airflow.start_task(idempotency_key="pay/1")
    deferred_airflow.start_operator_task(SaiTurnSensor, turn_id=first_task.xcom["sai_turn_id"])
    deferred_airflow.wait_for_tasks()

    assert [entry.task.task_id for entry in deferred_airflow.database.turn_history.values()] == [
        first_task.task_id
    ]


def test_cost_is_none_when_sai_does_not_report_it(simulated_airflow):
    simulated_airflow.sai.fault("events", 429, times=None)
    simulated_airflow.run_task()

    assert [
        (entry.outcome, entry.cost_usd) for entry in simulated_airflow.database.turn_history.values()
    ] == [("succeeded", None)]
