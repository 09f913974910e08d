"""A task that is stopped or times out aborts its own turn, and reports an unconfirmed abort."""

import math
import time
from datetime import timedelta

import pytest

from airflow_provider_sai.client.message import NO_SESSION
from airflow_provider_sai.testing import Ask


@pytest.fixture
def airflow_with_endless_turn(simulated_airflow):
    simulated_airflow.sai.script(duration=math.inf)
    return simulated_airflow


@pytest.mark.parametrize("state", ["failed", "success", "skipped"])
def test_marking_task_aborts_only_its_turn(simulate_each_mode, state):
    simulated_airflow = simulate_each_mode(machines=["m1", "m2"], turn_duration=600)
    stopped, other = (
        simulated_airflow.start_task(machine_id="m1"),
        simulated_airflow.start_task(machine_id="m2"),
    )
    simulated_airflow.wait_until_polling(stopped)
    stopped.mark_state(state)
    simulated_airflow.sleep(10)
    assert {turn.machine_id: turn.aborted for turn in simulated_airflow.sai.turns} == {
        "m1": True,
        "m2": False,
    }
    assert simulated_airflow.sai.count("abort") == 1
    assert other.state in ("running", "deferred")


def test_on_kill_aborts_turn_with_no_monitor_running(simulate):
    simulated_airflow = simulate(run_orphan_monitor=False, turn_duration=math.inf)
    task = simulated_airflow.start_task()
    simulated_airflow.wait_until_polling(task)
    task.mark_state("failed")
    simulated_airflow.sleep(10)
    assert simulated_airflow.sai.turns[0].aborted is True
    assert simulated_airflow.database.list_keys("claims") == []


@pytest.mark.parametrize("keep_store", [True, False])
def test_clear_aborts_turn_before_new_submission(airflow_with_endless_turn, keep_store):
    task = airflow_with_endless_turn.start_task()
    airflow_with_endless_turn.wait_until_polling(task)
    task.clear(keep_store)
    airflow_with_endless_turn.wait_for_tasks()
    old_turn, new_turn = airflow_with_endless_turn.sai.turns
    assert task.state == "success"
    assert old_turn.aborted is True
    assert new_turn.aborted is False
    assert new_turn.sent_to_busy_machine is False


@pytest.mark.parametrize("calls_on_kill", [False, True])
def test_reassigned_trigger_does_not_abort_turn(deferred_airflow, calls_on_kill):
    task = deferred_airflow.start_task()
    deferred_airflow.wait_until_polling(task)
    assert task.state == "deferred"
    task.move_trigger(calls_on_kill)
    deferred_airflow.sleep(15)
    assert task.state == "deferred"
    deferred_airflow.restart_triggerers()
    deferred_airflow.wait_for_tasks()
    assert task.state == "success"
    assert deferred_airflow.sai.count("abort") == 0
    assert deferred_airflow.sai.count("message") == 1


@pytest.mark.parametrize(("retries", "state", "aborted"), [(1, "success", False), (0, "success", False)])
def test_evicted_worker_leaves_its_turn_running(deferred_airflow, retries, state, aborted):
    task = deferred_airflow.start_task(deferrable=False, retries=retries)
    deferred_airflow.wait_until_polling(task)
    task.evict_worker()
    deferred_airflow.wait_for_tasks()
    assert (task.state, [turn.aborted for turn in deferred_airflow.sai.turns]) == (state, [aborted])


@pytest.mark.parametrize(
    "timeout_arguments", [{"turn_timeout": 300}, {"execution_timeout": timedelta(seconds=300)}]
)
def test_timeout_aborts_turn_and_reports_reason(airflow_with_endless_turn, timeout_arguments):
    started_at = time.time()
    task = airflow_with_endless_turn.run_task(retries=2, **timeout_arguments)
    (turn,) = airflow_with_endless_turn.sai.turns
    assert (task.state, task.try_number, turn.aborted) == ("failed", 1, True)
    assert turn.ended_at - started_at == pytest.approx(300, abs=8)
    assert (task.error.reason, task.error.turn.reason_code) == ("timeout", "aborted")
    assert turn.id in str(task.error)


def test_execution_timeout_includes_queue_time_and_all_deferrals(deferred_airflow):
    deferred_airflow.sai.start_foreign_turn("m1", duration=100)
    deferred_airflow.sai.script(duration=math.inf, approvals=[Ask("Go on?")])
    started_at = time.time()
    task = deferred_airflow.start_task(execution_timeout=timedelta(seconds=300))
    deferred_airflow.wait_until(lambda: task.hitl_request and task.state == "deferred")
    task.submit_response("Approve")
    deferred_airflow.wait_for_tasks()
    assert deferred_airflow.sai.turns[1].ended_at - started_at == pytest.approx(300, abs=5)
    assert task.error.reason == "timeout"


def test_trigger_restored_after_deadline_aborts_turn_immediately(deferred_airflow):
    deferred_airflow.sai.script(duration=math.inf)
    task = deferred_airflow.start_task(turn_timeout=100)
    deferred_airflow.wait_until_polling(task)
    deferred_airflow.restart_triggerers(0)
    deferred_airflow.sleep(120)
    assert not deferred_airflow.sai.turns[0].aborted
    deferred_airflow.restart_triggerers()
    deferred_airflow.sleep(2)
    assert deferred_airflow.sai.turns[0].aborted


def test_worker_enforces_deadline_without_triggerer(deferred_airflow):
    deferred_airflow.sai.script(duration=math.inf)
    task = deferred_airflow.start_task(turn_timeout=100)
    deferred_airflow.wait_until_polling(task)
    deferred_airflow.restart_triggerers(0)
    deferred_airflow.wait_for_tasks()
    assert (task.error.reason, deferred_airflow.sai.turns[0].aborted) == ("timeout", True)


def test_turn_that_succeeds_during_abort_delivers_output(simulated_airflow):
    simulated_airflow.sai.script(output="late output", duration=110)
    simulated_airflow.sai.fault("abort", 503, times=None)
    assert simulated_airflow.run_task(turn_timeout=100).output == "late output"


def test_unknown_status_is_logged_once_and_times_out(simulated_airflow):
    simulated_airflow.sai.script(duration=math.inf, status="future_status")
    task = simulated_airflow.run_task(turn_timeout=100)
    assert len(task.log.find_lines("'future_status'")) == 1
    assert (task.error.reason, simulated_airflow.sai.turns[0].aborted) == ("timeout", True)


def test_turn_stuck_in_finalizing_times_out_without_abort_or_new_turn(simulated_airflow):
    simulated_airflow.sai.script(finalizing=math.inf)
    task = simulated_airflow.run_task(turn_timeout=100, safe_to_repeat=True, retries=1)
    assert task.state == "failed"
    assert len(simulated_airflow.sai.turns) == 1
    assert simulated_airflow.sai.count("abort") == 0
    assert f".get_turn({simulated_airflow.sai.turns[0].id!r}).output" in str(task.error)


def test_turn_stopped_during_machine_startup_is_aborted_after_delivery(deferred_airflow):
    deferred_airflow.sai.script(start_delay=120, duration=600)
    task = deferred_airflow.start_task()
    deferred_airflow.wait_until_polling(task)
    task.mark_state("failed")
    deferred_airflow.sleep(130)
    assert (deferred_airflow.sai.turns[0].aborted, deferred_airflow.sai.count("abort")) == (True, 1)
    assert task.log.find_lines("not delivered yet")


def test_timeout_during_machine_startup_reports_unconfirmed_abort(simulated_airflow):
    simulated_airflow.sai.script(start_delay=300, duration=600)
    task = simulated_airflow.run_task(turn_timeout=30)
    assert "may still run" in str(task.error)
    assert f"airflow sai stop --conn-id sai_default {simulated_airflow.sai.turns[0].id}" in str(task.error)


def test_rejected_aborts_are_limited_and_reported_and_prevent_new_turn(airflow_with_endless_turn):
    airflow_with_endless_turn.sai.fault("abort", 429, times=None, retry_after=1)
    task = airflow_with_endless_turn.run_task(turn_timeout=30, safe_to_repeat=True, retries=1)
    airflow_with_endless_turn.sleep(1000)
    assert (task.state, task.try_number, len(airflow_with_endless_turn.sai.turns)) == ("failed", 2, 1)
    assert airflow_with_endless_turn.sai.count("abort") <= 30
    assert task.log.find_lines("may still run")
    assert "airflow sai stop" in str(task.error)


def test_retry_completes_abort_before_starting_new_turn(airflow_with_endless_turn):
    airflow_with_endless_turn.sai.fault("abort", 503, seconds=200)
    task = airflow_with_endless_turn.run_task(
        turn_timeout=100, safe_to_repeat=True, retries=3, retry_delay=900
    )
    old_turn, new_turn = airflow_with_endless_turn.sai.turns
    assert (task.state, old_turn.aborted, new_turn.sent_to_busy_machine) == ("success", True, False)


def test_turn_started_by_another_run_is_never_aborted(simulate_each_mode):
    simulated_airflow = simulate_each_mode(machines=["m1", "m2"], turn_duration=900)
    owner = simulated_airflow.start_task(idempotency_key="payment", machine_id="m1")
    simulated_airflow.wait_until_polling(owner)
    timed_out = simulated_airflow.run_task(idempotency_key="payment", machine_id="m2", turn_timeout=60)
    marked = simulated_airflow.start_task(idempotency_key="payment", machine_id="m2")
    simulated_airflow.wait_until_polling(marked)
    assert not marked.is_finished
    marked.mark_state("failed")
    simulated_airflow.wait_for_tasks()
    assert (owner.state, simulated_airflow.sai.count("abort")) == ("success", 0)
    assert "left running" in str(timed_out.error)


def test_stop_without_turn_id_aborts_owned_session_and_does_not_resubmit(
    airflow_with_endless_turn,
):
    airflow_with_endless_turn.sai.fault("message", "lost_answer", times=None)
    task = airflow_with_endless_turn.start_task()
    airflow_with_endless_turn.wait_until(lambda: task.log.find_lines("Sending again"))
    airflow_with_endless_turn.sleep(0.5)
    marked_at = time.time()
    task.mark_state("failed")
    airflow_with_endless_turn.sleep(60)
    posts = [
        request
        for request in airflow_with_endless_turn.sai.requests
        if request.endpoint == "message" and request.at > marked_at
    ]
    assert [turn.aborted for turn in airflow_with_endless_turn.sai.turns] == [True]
    assert {post.body["sessionId"] for post in posts} <= {NO_SESSION}


def test_gateway_404_after_lost_response_is_not_treated_as_undelivered(airflow_with_endless_turn):
    airflow_with_endless_turn.sai.fault("message", "lost_answer")
    airflow_with_endless_turn.sai.fault("message", 404, body="<html>Not found</html>")
    task = airflow_with_endless_turn.start_task()
    airflow_with_endless_turn.wait_until_polling(task)
    assert [turn.id for turn in airflow_with_endless_turn.sai.turns] == [task.xcom["sai_turn_id"]]


def test_task_stopped_between_deferrals_aborts_turn(deferred_airflow):
    deferred_airflow.sai.script(approvals=[Ask("Pay?", after=20)])
    task = deferred_airflow.start_task()
    deferred_airflow.wait_until_polling(task)
    deferred_airflow.wait_until(lambda: task.state == "scheduled")
    task.mark_state("failed")
    deferred_airflow.sleep(20)
    assert deferred_airflow.sai.turns[0].aborted
