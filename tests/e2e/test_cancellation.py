"""A task that is stopped or times out aborts its own turn and no other."""

import math
import time

import pytest

from tests.e2e.harness import wait_until
from tests.e2e.scenarios import parametrize_mode, start_endless_turn, wait_until_aborted, wait_until_polled

pytestmark = pytest.mark.concurrent

EXECUTION_TIMEOUT_SECONDS = 45  # Must match dags/one_task.py.


def force_dagrun_timeout(task):
    # On a loaded host, a short dagrun_timeout could expire before the task has sent its message.
    with task.run.stack.database.connect() as connection:
        connection.execute(
            "UPDATE dag_run SET start_date = '2020-01-01 00:00:00.000000' WHERE run_id = ?", [task.run.run_id]
        )


def get_aborted_session_ids(stack, machine_id):
    return {request.body["sessionId"] for request in stack.list_requests("abort", machine_id)}


@parametrize_mode
@pytest.mark.parametrize(
    ("stop_task", "expected_state"),
    [
        pytest.param(lambda task: task.set_state("failed"), "failed", id="mark_failed"),
        pytest.param(lambda task: task.set_state("success"), "success", id="mark_success"),
        pytest.param(force_dagrun_timeout, "skipped", id="dagrun_timeout"),
    ],
)
def test_stopping_task_aborts_its_turn_and_not_next_turn(stack, mode, stop_task, expected_state):
    task, turn = start_endless_turn(stack, f"plain_{mode}")
    next_turn_id = stack.emulator.start_foreign_turn(turn.machine_id)

    stop_task(task)

    wait_until_aborted(stack, turn, task)
    assert task.wait_for_state(expected_state).try_number == 1
    assert stack.emulator.get_turn(next_turn_id).status == "running"
    assert get_aborted_session_ids(stack, turn.machine_id) == {turn.session_id}
    assert len(stack.list_turns(turn.machine_id)) == 1


@parametrize_mode
def test_clear_aborts_old_turn_and_not_new_turn(stack, mode):
    task, old_turn = start_endless_turn(stack, f"plain_{mode}")
    machine_id = old_turn.machine_id
    stack.emulator.script(when=machine_id, duration=math.inf, output="The second output")

    task.clear()

    wait_until_aborted(stack, old_turn, task)
    [new_turn] = wait_until(lambda: stack.list_turns(machine_id)[1:], task.format_status)
    wait_until_polled(stack, new_turn.id, task)
    stack.emulator.finish_turn(new_turn.id)

    assert task.wait_for_state("success").get_xcom() == "The second output"
    assert [turn.reason_code for turn in stack.list_turns(machine_id)] == ["aborted", None]
    assert get_aborted_session_ids(stack, machine_id) == {old_turn.session_id}


@parametrize_mode
def test_turn_timeout_aborts_turn_without_retry(stack, mode):
    machine_id = stack.add_machine()
    stack.emulator.script(when=machine_id, duration=math.inf)

    task = (
        stack.trigger_dag(f"turn_timeout_{mode}", machine_id=machine_id)
        .get_task("work")
        .wait_for_state("failed")
    )

    assert_timed_out(stack, task, machine_id, "turn_timeout")


@parametrize_mode
def test_execution_timeout_includes_queue_time(stack, mode):
    machine_id = stack.add_machine()
    stack.emulator.script(when=machine_id, duration=math.inf)
    earlier_turn_id = stack.emulator.start_foreign_turn(machine_id)
    task = stack.trigger_dag(f"execution_timeout_{mode}", machine_id=machine_id).get_task("work")
    task.wait_for_state("deferred" if mode == "deferred" else "running")
    # A timeout that restarted at submission would omit this time in the queue.
    time.sleep(10)
    stack.emulator.finish_turn(earlier_turn_id)

    task.wait_for_state("failed")

    turn = assert_timed_out(stack, task, machine_id, "execution_timeout")
    assert turn.ended_at < turn.sent_at + EXECUTION_TIMEOUT_SECONDS


def assert_timed_out(stack, task, machine_id, parameter_name):
    [turn] = stack.list_turns(machine_id)
    assert turn.aborted
    assert task.try_number == 1
    [*_, error] = [line for line in task.read_log().splitlines() if "Error: " in line]
    assert turn.id in error
    assert parameter_name in error
    return turn
