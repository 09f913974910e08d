"""A user deliberately reruns a finished task."""

import pytest

from tests.e2e import messages

pytestmark = pytest.mark.concurrent


def run_four_times(stack, dag_id, machine_id):
    """Yield the succeeded task after a run, a task clear, a run clear, and a new run with the same run_id."""
    run = stack.trigger_dag(dag_id, machine_id=machine_id)
    task = run.get_task("work")
    run.wait_for_state("success")
    yield task
    for try_number, clear in enumerate([task.clear, run.clear], start=2):
        clear()
        task.wait_for_state("success", try_number)
        run.wait_for_state("success")
        yield task
    run.delete()
    stack.trigger_dag(dag_id, run.run_id, machine_id=machine_id).wait_for_state("success")
    assert task.try_number == 1
    yield task


def test_each_rerun_method_starts_new_turn(stack):
    machine_id = stack.add_machine()
    stack.emulator.script(when=machine_id, times=None, output=lambda turn: f"Output of {turn.id}")

    outputs = [task.get_xcom() for task in run_four_times(stack, "plain_deferred", machine_id)]

    assert outputs == [f"Output of {turn.id}" for turn in stack.list_turns(machine_id)]


def test_each_rerun_method_replays_turn_with_idempotency_key(stack):
    machine_id = stack.add_machine()
    stack.emulator.script(when=machine_id, times=None, output=lambda turn: f"Output of {turn.id}")

    results = [
        (task.get_xcom(), task.read_log()) for task in run_four_times(stack, "keyed_deferred", machine_id)
    ]

    [turn] = stack.list_turns(machine_id)
    assert [output for output, _ in results] == [f"Output of {turn.id}"] * 4
    assert [messages.LOG_TURN_REPLAYED in log for _, log in results] == [False, True, True, True]


@pytest.mark.slow
def test_clear_after_retries_was_lowered_does_not_return_old_output(stack):
    machine_id = stack.add_machine()
    run = stack.trigger_dag("lowered_retries", machine_id=machine_id).wait_for_state("success")
    task = run.get_task("work")
    (stack.home.root / "fewer_retries").touch()
    stack.home.run_command("dags", "reserialize", "--bundle-name", "dags")

    stack.api.post(f"{run.path}/clear", dry_run=False, run_on_latest_version=True)

    assert task.wait_for_state("failed", 2).get_xcom("sai_turn")["reason"] == "clear_or_retry"
    assert (task["max_tries"], len(stack.list_turns(machine_id))) == (3, 1)
    task.clear()
    assert task.wait_for_state("success", 3).get_xcom() == stack.list_turns(machine_id)[1].output


def test_execution_state_is_stored_without_expiry(stack):
    run = stack.trigger_dag("plain_blocking", machine_id=stack.add_machine()).wait_for_state("success")

    assert stack.database.select_rows("task_state_store", "key, expires_at", **run.key) == [
        {"key": "sai_record", "expires_at": None}
    ]
