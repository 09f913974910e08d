"""A task that can't run does not block the queue, and orphaned locks and turns are cleaned up."""

import json
import math
import subprocess
import time

import httpx
import pytest
from cryptography.fernet import Fernet

from airflow_provider_sai.testing import Ask
from tests.e2e import messages
from tests.e2e.harness import Task, wait_until
from tests.e2e.scenarios import occupy_all_workers, start_endless_turn, wait_until_aborted, wait_until_polled


# Not concurrent: if other tests occupy the workers, a later reservation also expires and changes the order.
@pytest.mark.slow
def test_paused_dag_loses_one_reservation_and_keeps_queue_position(stack):
    _, turn = start_endless_turn(stack, "plain_deferred")
    machine_id = turn.machine_id
    paused_run = stack.trigger_dag("paused", machine_id=machine_id)
    paused_tasks = [task.wait_for_state("deferred") for task in wait_for_tasks(paused_run, 3)]
    stack.emulator.script(when=machine_id, duration=math.inf)
    overtaking, last = (
        stack.trigger_dag("plain_deferred", machine_id=machine_id).get_task("work").wait_for_state("deferred")
        for _ in range(2)
    )

    with stack.pause_dag("paused"):
        stack.emulator.finish_turn(turn.id)
        overtaking_turn_id = overtaking.wait_for_xcom("sai_turn_id")
        assert sorted(task.state for task in paused_tasks) == ["deferred", "deferred", "scheduled"]
        [reserved] = [task for task in paused_tasks if task.state == "scheduled"]
    reserved.wait_for_log(messages.LOG_RESERVATION_EXPIRED)
    wait_until(lambda: reserved.find_log_lines(messages.LOG_QUEUED, machine_id), reserved.format_status)
    stack.emulator.finish_turn(overtaking_turn_id)

    last.wait_for_state("success")
    is_from_paused_dag = ["paused" in turn.message for turn in stack.list_turns(machine_id)]
    assert is_from_paused_dag == [False, False, True, True, True, False]
    assert {task.wait_for_state("success").try_number for task in paused_tasks} == {1}


def wait_for_tasks(run, task_count):
    return wait_until(lambda: len(tasks := run.list_tasks()) == task_count and tasks, run.format_status)


@pytest.mark.concurrent
def test_reused_trigger_id_on_sqlite_aborts_only_turn_of_stopped_task(stack):
    stopped, stopped_turn = start_endless_turn(stack, "plain_deferred")
    other, other_turn = start_endless_turn(stack, "plain_deferred")

    # Write the rows that result on SQLite if one task is stopped while the other defers.
    with stack.database.connect() as connection:
        old_id, new_id = stopped["trigger_id"], other["trigger_id"]
        update = "UPDATE task_instance SET state = ?, trigger_id = ? WHERE id = ?"
        connection.executemany(update, [("failed", None, stopped["id"]), ("deferred", old_id, other["id"])])
        connection.execute('DELETE FROM "trigger" WHERE id = ?', [new_id])

    wait_until_aborted(stack, stopped_turn, stopped)
    wait_until(lambda: other["trigger_id"] not in (None, old_id), other.format_status)
    stack.emulator.finish_turn(other_turn.id)
    assert other.wait_for_state("success").get_xcom("sai_turn_id") == other_turn.id


@pytest.mark.long
def test_turn_is_aborted_if_task_is_stopped_while_triggerer_or_worker_is_down(stack):
    actions = {"mark": lambda task: task.set_state("failed"), "clear": Task.clear, "delete": Task.delete_run}
    modes = ("deferred", "blocking")
    machine_ids = {(mode, action): stack.add_machine() for mode in modes for action in actions}
    fallback_ids = {case: stack.add_machine() for case in machine_ids}
    tasks = {}
    for case, machine_id in machine_ids.items():
        stack.emulator.script(when=machine_id, duration=math.inf)
        run = stack.trigger_dag(
            f"late_retry_{case[0]}", machine_id=machine_id, fallback_machine_id=fallback_ids[case]
        )
        tasks[case] = run.get_task("work")
    for task in tasks.values():
        wait_until_polled(stack, task.wait_for_xcom("sai_turn_id"), task)
    external_ids = [stack.emulator.start_foreign_turn(machine_id) for machine_id in machine_ids.values()]

    stack.airflow.triggerer.kill()
    try:
        blocking_tasks = [tasks["blocking", action] for action in actions]
        for task in blocking_tasks:
            task.kill_worker()
        for task in blocking_tasks:
            task.wait_for_state("up_for_retry")
        for (_, action), task in tasks.items():
            actions[action](task)
        stopped_at = time.time()
        for case, task in tasks.items():
            wait_until_aborted(stack, stack.list_turns(machine_ids[case])[0], task)
        print(f"The last turn was aborted after {time.time() - stopped_at:.0f} s.")
    finally:
        stack.airflow.triggerer.start()

    for mode in modes:
        tasks[mode, "clear"].wait_for_state("success")
        [old_turn] = stack.list_turns(machine_ids[mode, "clear"])
        [new_turn] = stack.list_turns(fallback_ids[mode, "clear"])
        assert old_turn.ended_at <= new_turn.sent_at
    assert {stack.emulator.get_turn(turn_id).status for turn_id in external_ids} == {"running"}
    wait_until(
        lambda: not stack.list_lock_keys(*machine_ids.values(), *fallback_ids.values()),
        "the locks to be deleted",
    )


@pytest.mark.slow
def test_approval_times_out_while_no_worker_is_available(stack, tmp_path):
    machine_id = stack.add_machine()
    stack.emulator.script(when=machine_id, duration=math.inf, approvals=[Ask("Pay?", after=30)])
    task = stack.trigger_dag("late_approval", machine_id=machine_id).get_task("work")
    task.wait_for_state("deferred")

    with occupy_all_workers(stack, tmp_path / "release"):
        [turn] = stack.list_turns(machine_id)
        assert (turn.status, task.state) == ("running", "deferred"), "The workers were occupied too late."
        wait_until_aborted(stack, turn, task)
        assert task.state in ("scheduled", "queued")

    assert task.wait_for_state("failed").get_xcom("sai_turn")["reason"] == "approval_timeout"


@pytest.mark.slow
@pytest.mark.concurrent
def test_process_with_older_fernet_key_keeps_live_lock(stack):
    task, turn = start_endless_turn(stack, "plain_deferred")
    [lock_key] = stack.list_lock_keys(turn.machine_id)
    env = stack.home.env | {"AIRFLOW__CORE__FERNET_KEY": Fernet.generate_key().decode()}

    result = subprocess.run(stack.home.build_command("sai", "sweep"), env=env, capture_output=True, text=True)

    assert stack.list_lock_keys(turn.machine_id) == [lock_key]
    assert f"{lock_key} {messages.CLI_LOCK_UNREADABLE}" in result.stdout, result.stderr
    stack.emulator.finish_turn(turn.id)
    task.wait_for_state("success")


@pytest.mark.slow
@pytest.mark.concurrent
def test_run_at_max_active_tasks_does_not_block_other_run(stack):
    _, turn = start_endless_turn(stack, "plain_deferred")
    machine_id = turn.machine_id
    release_file = stack.home.root / f"release-{machine_id}"
    try:
        saturated_run = stack.trigger_dag(
            "one_active_task", machine_id=machine_id, release_file=str(release_file)
        )
        saturated = saturated_run.get_task("work").wait_for_state("deferred")
        saturated_run.get_task("occupy_slot").wait_for_state("running")
        other_run = stack.trigger_dag("one_active_task", machine_id=machine_id)
        other_run.get_task("occupy_slot").wait_for_state("success")
        other = other_run.get_task("work").wait_for_state("deferred")
        last = stack.trigger_dag("plain_deferred", machine_id=machine_id).get_task("work")
        last.wait_for_state("deferred")

        stack.emulator.finish_turn(turn.id)

        other.wait_for_state("success", timeout=120)
        assert saturated.state == "scheduled"
        last.wait_for_state("success")
    finally:
        release_file.touch()
    expected_order = [
        task.wait_for_state("success").get_xcom("sai_turn_id") for task in (other, last, saturated)
    ]
    assert [turn.id for turn in stack.list_turns(machine_id)[1:]] == expected_order


@pytest.mark.slow
def test_external_turn_in_session_of_undelivered_message_is_not_aborted(stack):
    machine_id = stack.add_machine()
    stack.emulator.fault("message", 503, times=None)
    try:
        task = stack.trigger_dag("plain_deferred", machine_id=machine_id).get_task("work")
        task.wait_for_log(messages.LOG_SUBMISSION_RETRY)
        # With the Dag paused, the task can't resume, so only orphan cleanup handles its failure.
        with stack.pause_dag("plain_deferred"):
            task.wait_for_state("scheduled")
            [session_id] = {
                request.body["sessionId"] for request in stack.list_requests("message", machine_id)
            }
            stack.emulator.clear_faults()
            stack.emulator.script(when=f"External work on {machine_id}", duration=math.inf)
            external_id = httpx.post(
                f"{stack.emulator.url}/v1/agents/message",
                headers={"Authorization": f"Bearer {stack.emulator.api_key}"},
                json={"message": f"External work on {machine_id}", "sessionId": session_id, "wait": False},
                trust_env=False,
            ).json()["turnId"]
            task.set_state("failed")
    finally:
        stack.emulator.clear_faults()

    def has_cleanup_run():
        rows = [
            row
            for key in stack.list_lock_keys(machine_id)
            for row in stack.database.select_rows("variable", key=key)
        ]
        return all(json.loads(stack.fernet.decrypt(row["val"])).get("sweeps") for row in rows)

    wait_until(has_cleanup_run, "a cleanup of the lock")
    assert stack.emulator.get_turn(external_id).status == "running"
    assert stack.list_requests("abort", machine_id) == []
