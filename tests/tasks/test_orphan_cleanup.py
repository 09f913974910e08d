"""An orphaned turn is aborted regardless of which component was down, and no other turn is aborted."""

import math
import os
import time
from datetime import timedelta

import pytest

from airflow_provider_sai import SaiHook, SaiStructuredTaskOperator
from airflow_provider_sai.coordination.locks import ActiveLock
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.testing import Ask
from airflow_provider_sai.utils.secrets import encrypt_value
from tests.tasks.faults import fail_submissions, is_submission

STOP_METHODS = {
    "marked failed": lambda task: task.mark_state("failed"),
    "marked success": lambda task: task.mark_state("success"),
    "deleted": lambda task: task.mark_state("gone"),
    "cleared": lambda task: task.clear(keep_store=False),
}
SUBMISSION_ARGUMENTS = [
    {},
    {"idempotency_key": "pay"},
    {"new_session": False},
    {"idempotency_key": "pay", "new_session": False},
]


def start_endless_turn(simulated_airflow, **arguments):
    simulated_airflow.sai.script(duration=math.inf)
    task = simulated_airflow.start_task(**arguments)
    simulated_airflow.wait_until_polling(task)
    return task


def assert_orphan_cleaned_up(simulated_airflow, timeout=60):
    simulated_airflow.wait_until(lambda: simulated_airflow.sai.turns[0].aborted, timeout=timeout)
    simulated_airflow.wait_until(lambda: not simulated_airflow.database.list_keys("claims"), timeout=90)


def approve_with_hook(simulated_airflow, task):
    hook, run_coroutine = SaiHook(), simulated_airflow.loop.run_until_complete
    approval = run_coroutine(hook.aget_events(task.xcom["sai_session_id"])).approval
    run_coroutine(hook.aapprove(approval.approval_id, "yes"))


@pytest.mark.parametrize("stop_method", STOP_METHODS)
@pytest.mark.parametrize("dead_process", ["triggerer", "worker"])
def test_turn_is_aborted_when_task_is_stopped_while_its_process_is_dead(
    deferred_airflow, stop_method, dead_process
):
    task = start_endless_turn(
        deferred_airflow, deferrable=dead_process == "triggerer", retries=1, retry_delay=3600
    )
    deferred_airflow.paused_dag_ids.add("dag")  # Prevents a new try from running.
    deferred_airflow.restart_triggerers(0)
    task.kill_worker()
    external_turn_id = deferred_airflow.sai.start_foreign_turn("m1", duration=500)
    deferred_airflow.sleep(120)
    assert not deferred_airflow.sai.turns[0].aborted
    STOP_METHODS[stop_method](task)
    assert_orphan_cleaned_up(deferred_airflow, timeout=30)
    assert deferred_airflow.sai.get_turn(external_turn_id).status == "running"
    assert deferred_airflow.sai.count("abort") == 1


@pytest.mark.parametrize("stop_method", ["marked failed", "deleted"])
def test_next_queued_task_cleans_up_without_orphan_monitor(simulate_each_mode, stop_method):
    simulated_airflow = simulate_each_mode(run_orphan_monitor=False)
    task = start_endless_turn(simulated_airflow, deferrable=False, retries=1, retry_delay=3600)
    task.kill_worker()
    simulated_airflow.sleep(1)
    STOP_METHODS[stop_method](task)
    next_task = simulated_airflow.start_task()
    simulated_airflow.wait_until(lambda: next_task.is_finished, timeout=100)
    assert [(turn.aborted, turn.sent_to_busy_machine) for turn in simulated_airflow.sai.turns] == [
        (True, False),
        (False, False),
    ]


@pytest.mark.parametrize("abort_error_count", [0, 9])
def test_old_turn_is_aborted_before_new_turn_after_clear_deletes_state(simulate, abort_error_count):
    simulated_airflow = simulate(machines=["m1", "m2"], run_orphan_monitor=False)
    task = start_endless_turn(simulated_airflow, machine_id=["m1", "m2"])
    simulated_airflow.restart_triggerers(0)
    if abort_error_count:
        simulated_airflow.sai.fault("abort", 503, times=abort_error_count)
    task.clear(keep_store=False)
    simulated_airflow.sleep(1)
    simulated_airflow.restart_triggerers()
    simulated_airflow.wait_for_tasks()
    old_turn, new_turn = simulated_airflow.sai.turns
    assert task.state == "success"
    assert task.try_number == 2
    assert old_turn.aborted is True
    assert old_turn.ended_at <= new_turn.sent_at


@pytest.mark.parametrize("arguments", SUBMISSION_ARGUMENTS, ids=repr)
@pytest.mark.parametrize("start_delay", [0, 100])
def test_turn_is_aborted_when_last_try_is_killed_during_post(simulated_airflow, arguments, start_delay):
    simulated_airflow.sai.script(duration=math.inf, start_delay=start_delay)
    task = simulated_airflow.start_task(**arguments)
    simulated_airflow.sai.add_request_callback(
        lambda request, phase: is_submission(request) and task.kill_worker()
    )
    simulated_airflow.wait_for_tasks()
    assert (task.state, "sai_turn_id" in task.xcom) == ("failed", False)
    assert_orphan_cleaned_up(simulated_airflow, timeout=start_delay + 120)
    assert len(simulated_airflow.sai.turns) == 1


def test_turn_with_user_key_in_shared_session_is_aborted_after_lost_response(simulated_airflow):
    fail_submissions(simulated_airflow.sai, "lost_answer")
    start_endless_turn(simulated_airflow, idempotency_key="pay", new_session=False).mark_state("failed")
    assert_orphan_cleaned_up(simulated_airflow)


def test_external_turn_in_shared_session_is_not_aborted_if_message_never_arrived(deferred_airflow):
    deferred_airflow.sai.fault("message", "reset", seconds=8)
    task = deferred_airflow.start_task(new_session=False)
    deferred_airflow.wait_until(lambda: task.log.find_lines("Sending again"))
    task.mark_state("failed")
    deferred_airflow.sai.start_foreign_turn("m1")
    deferred_airflow.wait_until(lambda: not deferred_airflow.database.list_keys("claims"), timeout=150)
    assert [turn.foreign for turn in deferred_airflow.sai.turns] == [True]
    assert deferred_airflow.sai.count("abort") == 0


@pytest.mark.parametrize("lookup_fault", [None, 503, 429, "reset"])
def test_external_turn_in_own_session_is_not_aborted_if_message_never_arrived(deferred_airflow, lookup_fault):
    deferred_airflow.sai.fault("message", 503, times=None)
    task = deferred_airflow.start_task()
    deferred_airflow.wait_until(lambda: task.log.find_lines("Sending again"))
    deferred_airflow.paused_dag_ids.add("dag")
    deferred_airflow.wait_until(lambda: task.state == "scheduled")
    deferred_airflow.sai.clear_faults()
    deferred_airflow.sai.script(duration=math.inf)
    [session] = deferred_airflow.sai.sessions
    deferred_airflow.loop.run_until_complete(SaiHook().asend_message("External work.", session_id=session.id))
    if lookup_fault:
        deferred_airflow.sai.fault("message", lookup_fault, seconds=20 if lookup_fault == "reset" else 600)

    task.mark_state("failed")

    deferred_airflow.wait_until(lambda: not deferred_airflow.database.list_keys("claims"), timeout=1000)
    assert [turn.status for turn in deferred_airflow.sai.turns] == ["running"]
    assert deferred_airflow.sai.count("abort") == 0


@pytest.mark.parametrize("external_key", [None, "pay"])
def test_user_key_lookup_never_selects_external_turn(deferred_airflow, external_key):
    """The key is unknown, or resolves to a turn in another session of the same machine."""
    hook, run_coroutine = SaiHook(), deferred_airflow.loop.run_until_complete
    own_session_id = run_coroutine(hook.anew_session("m1"))
    session_id = run_coroutine(hook.anew_session("m1")) if external_key else own_session_id
    deferred_airflow.sai.script(duration=math.inf)
    run_coroutine(hook.asend_message("External work.", session_id=session_id, idempotency_key=external_key))
    lock = ActiveLock(
        kind="taken",
        machine_id="m1",
        owner_id="owner",
        task=TaskRef(dag_id="dag", run_id="deleted", task_id="deleted"),
        conn_id="sai_default",
        written_at=time.time(),
        is_submitted=True,
        own_session_id=own_session_id,
        encrypted_key=encrypt_value("pay", deferred_airflow.sai.api_key),
    )
    deferred_airflow.variables[str(lock.key)] = lock.model_dump_json()

    deferred_airflow.wait_until(lambda: not deferred_airflow.database.list_keys("claims"), timeout=150)
    assert [turn.status for turn in deferred_airflow.sai.turns] == ["running"]
    assert deferred_airflow.sai.count("abort") == 0


def test_task_up_for_retry_owns_turn_until_deadline(deferred_airflow):
    task = start_endless_turn(
        deferred_airflow, deferrable=False, retries=1, retry_delay=7200, turn_timeout=1000
    )
    task.kill_worker()
    assert_orphan_cleaned_up(deferred_airflow, timeout=1100)
    turn = deferred_airflow.sai.turns[0]
    assert 1000 < turn.ended_at - turn.sent_at < 1040
    deferred_airflow.wait_for_tasks()
    assert task.error.reason == "timeout"


def test_turn_that_ends_before_retry_releases_machine_and_is_collected(
    deferred_airflow,
):
    task = deferred_airflow.start_task(deferrable=False, retries=1, retry_delay=7200)
    deferred_airflow.wait_until_polling(task)
    task.kill_worker()
    next_task = deferred_airflow.start_task()
    deferred_airflow.wait_until(lambda: next_task.is_finished, timeout=150)
    deferred_airflow.wait_for_tasks()
    assert (task.state, task.xcom["sai_turn_id"]) == ("success", deferred_airflow.sai.turns[0].id)


def test_retry_that_lost_its_lock_does_not_submit_to_busy_machine(deferred_airflow):
    deferred_airflow.sai.fault("message", "reset")
    task = deferred_airflow.start_task("First", retries=1, retry_delay=300)
    deferred_airflow.sai.add_request_callback(
        lambda request, phase: task.try_number == 1 and request.fault and task.kill_worker()
    )
    deferred_airflow.sai.script(when="Second", duration=600)
    deferred_airflow.wait_until(lambda: task.state == "up_for_retry")
    deferred_airflow.start_task("Second")
    deferred_airflow.wait_for_tasks()
    assert [(turn.message, turn.sent_to_busy_machine) for turn in deferred_airflow.sai.turns] == [
        ("Second", False),
        ("First", False),
    ]
    assert (task.state, task.try_number) == ("success", 2)


@pytest.mark.parametrize("fault", [{"kind": 503, "seconds": 7200}, {"kind": "hang", "times": 12}], ids=repr)
def test_failed_abort_is_retried_until_turn_ends(simulated_airflow, fault):
    task = start_endless_turn(simulated_airflow)
    simulated_airflow.sai.fault("abort", **fault)
    task.mark_state("failed")
    simulated_airflow.restart_triggerers()
    assert_orphan_cleaned_up(simulated_airflow, timeout=7200 + 330)
    assert 5 < simulated_airflow.sai.count("abort") < 50


def test_25_orphaned_turns_are_aborted_despite_limit_of_20_aborts_per_hour(simulate):
    machine_ids = [f"m{index}" for index in range(25)]
    simulated_airflow = simulate(machines=machine_ids, turn_duration=math.inf)
    tasks = [
        simulated_airflow.start_task(machine_id=machine_id, turn_timeout=86_400) for machine_id in machine_ids
    ]
    simulated_airflow.sleep(60)
    for task in tasks:
        task.mark_state("failed")
    simulated_airflow.sleep(600)
    assert sum(turn.aborted for turn in simulated_airflow.sai.turns) == 20
    simulated_airflow.wait_until(lambda: not simulated_airflow.database.list_keys("claims"), timeout=3600)
    assert [turn.aborted for turn in simulated_airflow.sai.turns] == [True] * 25


@pytest.mark.parametrize("is_shown", [False, True])
@pytest.mark.parametrize(
    ("timeout_name", "reason"), [("approval_timeout", "approval_timeout"), ("execution_timeout", "timeout")]
)
def test_timeouts_apply_to_pending_approval_while_no_worker_is_available(
    deferred_airflow, timeout_name, reason, is_shown
):
    deferred_airflow.sai.script(approvals=[Ask("Pay?", after=20)])
    task = deferred_airflow.start_task(**{timeout_name: timedelta(seconds=200)})
    deferred_airflow.wait_until_polling(task)
    deferred_airflow.wait_until(lambda: task.hitl_request and task.state == "deferred") if is_shown else None
    deferred_airflow.scheduler_delay = 2000
    assert_orphan_cleaned_up(deferred_airflow, timeout=260)
    turn = deferred_airflow.sai.turns[0]
    assert turn.ended_at - turn.sent_at > 195
    deferred_airflow.wait_for_tasks()
    assert (task.state, task.error.reason) == ("failed", reason)


@pytest.mark.parametrize("answered_in", ["Airflow", "hook"])
def test_turn_with_answered_approval_is_not_aborted_while_no_worker_is_available(
    deferred_airflow, answered_in
):
    deferred_airflow.sai.script(approvals=[Ask("Pay?", after=20)], duration=900)
    task = deferred_airflow.start_task(approval_timeout=200)
    deferred_airflow.wait_until_polling(task)
    if answered_in == "Airflow":
        deferred_airflow.wait_until(lambda: task.hitl_request and task.state == "deferred")
    deferred_airflow.scheduler_delay = 500
    deferred_airflow.sleep(60)
    if answered_in == "Airflow":
        task.submit_response("Approve")
    else:
        approve_with_hook(deferred_airflow, task)
    deferred_airflow.wait_for_tasks()
    assert (task.state, deferred_airflow.sai.count("abort")) == ("success", 0)


def test_approval_wait_time_does_not_cause_cleanup(simulated_airflow):
    simulated_airflow.sai.script(approvals=[Ask("Pay?", after=20)], duration=90)
    task = simulated_airflow.start_task(turn_timeout=100)
    simulated_airflow.sleep(2000)
    approve_with_hook(simulated_airflow, task)
    simulated_airflow.wait_for_tasks()
    assert (task.state, simulated_airflow.sai.count("abort")) == ("success", 0)


def test_format_1_trigger_acquires_lock_that_is_cleaned_up(deferred_airflow):
    task = start_endless_turn(deferred_airflow)
    deferred_airflow.restart_triggerers(0)
    deferred_airflow.sleep(1)
    deferred_airflow.variables.clear()
    next(kwargs for kwargs in task.persisted_values if "claim" in kwargs).pop("claim")
    deferred_airflow.restart_triggerers()
    deferred_airflow.sleep(100)
    assert (len(deferred_airflow.database.list_keys("claims")), deferred_airflow.sai.count("abort")) == (1, 0)
    deferred_airflow.restart_triggerers(0)
    deferred_airflow.sleep(1)
    task.mark_state("failed")
    assert_orphan_cleaned_up(deferred_airflow)


def test_tasks_with_ambiguous_dotted_ids_do_not_abort_each_other(simulate):
    simulated_airflow = simulate(machines=["m1", "m2"])
    for dag_id, task_id, machine_id in (("a.b", "c", "m1"), ("a", "b.c", "m2")):
        operator = SaiStructuredTaskOperator(
            task_id=task_id, message="Go.", machine_id=machine_id, dag=simulated_airflow.dag
        )
        simulated_airflow.wait_until_polling(simulated_airflow.start_prebuilt_task(operator, dag_id=dag_id))
    simulated_airflow.wait_for_tasks()
    assert [turn.status for turn in simulated_airflow.sai.turns] == ["succeeded"] * 2


def test_cleanup_at_execution_timeout_of_crashed_try_is_reported_as_timeout(deferred_airflow):
    limits = {"execution_timeout": timedelta(seconds=100), "retries": 1, "retry_delay": 300}
    task = start_endless_turn(deferred_airflow, deferrable=False, **limits)
    task.kill_worker()
    deferred_airflow.wait_for_tasks()
    assert (task.error.reason, deferred_airflow.sai.turns[0].aborted) == ("timeout", True)


def test_lock_with_deleted_connection_is_cleaned_up_by_next_task(deferred_airflow, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_OLD", os.environ["AIRFLOW_CONN_SAI_DEFAULT"])
    task = start_endless_turn(deferred_airflow, sai_conn_id="old")
    deferred_airflow.restart_triggerers(0)
    deferred_airflow.sleep(1)
    monkeypatch.delenv("AIRFLOW_CONN_OLD")
    task.mark_state("failed")
    deferred_airflow.sleep(300)
    assert 2 <= len(deferred_airflow.database.log.find_lines("'old'")) <= 5
    next_task = deferred_airflow.run_task(deferrable=False)
    assert (next_task.state, deferred_airflow.sai.turns[0].aborted) == ("success", True)


def test_recreated_task_first_aborts_turn_of_deleted_task_with_same_id(simulate):
    simulated_airflow = simulate(run_orphan_monitor=False)
    task = start_endless_turn(simulated_airflow)
    simulated_airflow.restart_triggerers(0)
    simulated_airflow.sleep(1)
    task.mark_state("gone")
    simulated_airflow.sleep(1)
    simulated_airflow.restart_triggerers()
    recreated = simulated_airflow.start_prebuilt_task(task.operator)
    recreated.dag_run = task.dag_run
    simulated_airflow.wait_until(lambda: recreated.is_finished, timeout=200)
    assert recreated.state == "success"
    assert [turn.aborted for turn in simulated_airflow.sai.turns] == [True, False]


def test_cleanup_does_not_abort_turn_of_another_run_with_same_user_key(simulate):
    simulated_airflow = simulate(
        machines=["m1", "m2"], defaults={"idempotency_key": "pay", "new_session": False}
    )
    simulated_airflow.sai.script(duration=math.inf)
    simulated_airflow.start_interval = 0  # Both tasks look up the key before either submits it.
    simulated_airflow.start_task(machine_id="m1")
    killed = simulated_airflow.start_task(machine_id="m2", attachments=__file__)
    simulated_airflow.sai.add_request_callback(
        lambda request, phase: (
            is_submission(request) and request.body["machineId"] == "m2" and killed.kill_worker()
        )
    )
    simulated_airflow.wait_until(lambda: killed.is_finished)
    assert len(simulated_airflow.database.list_keys("claims")) == 2
    simulated_airflow.wait_until(
        lambda: len(simulated_airflow.database.list_keys("claims")) == 1, timeout=120
    )
    assert (simulated_airflow.sai.count("abort"), len(simulated_airflow.sai.turns)) == (0, 1)


@pytest.mark.parametrize("key_number", [0, None])
def test_unconfirmed_submission_in_shared_session_never_aborts_turn_of_another_task(
    deferred_airflow, key_number
):
    task = start_endless_turn(deferred_airflow)
    [active_lock] = (
        ActiveLock.model_validate_json(deferred_airflow.variables[key])
        for key in deferred_airflow.database.list_keys("claims")
    )
    stopped_task_ref = active_lock.task.model_copy(update={"task_id": "stopped"})
    unconfirmed_lock = active_lock.model_copy(
        update={"owner_id": "other", "task": stopped_task_ref, "turn_id": None}
    )
    unconfirmed_lock.key_number = key_number
    deferred_airflow.variables[str(unconfirmed_lock.key)] = unconfirmed_lock.model_dump_json()
    deferred_airflow.sleep(300)
    deferred_airflow.sai.finish_turn(task.xcom["sai_turn_id"])
    deferred_airflow.wait_until(lambda: not deferred_airflow.database.list_keys("claims"), timeout=400)
    deferred_airflow.wait_for_tasks()
    assert (task.state, deferred_airflow.sai.count("abort")) == ("success", 0)


def test_retry_with_undelivered_message_does_not_own_turn_of_another_run(simulate):
    simulated_airflow = simulate(defaults={"idempotency_key": "pay"}, turn_duration=900)
    fail_submissions(simulated_airflow.sai, "reset")
    task = simulated_airflow.start_task(retries=1, retry_delay=300)
    simulated_airflow.sai.add_request_callback(lambda request, phase: request.fault and task.kill_worker())
    simulated_airflow.wait_until(lambda: task.state == "up_for_retry")
    other = simulated_airflow.start_task()
    simulated_airflow.wait_until_polling(task)
    task.mark_state("failed")
    simulated_airflow.wait_for_tasks()
    assert other.state == "success"
    assert simulated_airflow.sai.count("abort") == 0
    assert len(simulated_airflow.sai.turns) == 1
