"""Many tasks share a few machines."""

import random

import pytest

from tests.e2e import messages
from tests.e2e.harness import wait_until
from tests.e2e.scenarios import QueueScenario, occupy_all_workers

# Airflow 3.3.0 queues a task even when all workers are occupied.
PENDING_STATES = ("scheduled", "queued")


def script_jobs(stack, machine_id, durations):
    """Script a duration and a unique output for each job of ``dags/many_tasks.py``."""
    for index, duration in enumerate(durations):
        stack.emulator.script(when=f"{machine_id}/{index}.", duration=duration, output=f"Output {index}")


def assert_serialized_execution(stack, tasks, machine_ids):
    """Assert that each task returned its own output on its first try, with one session and one message."""
    turns = stack.list_turns(*machine_ids)
    assert [task.get_xcom() for task in tasks] == [f"Output {index}" for index in range(len(tasks))]
    assert {task.try_number for task in tasks} == {1}
    assert [turn.message for turn in turns if turn.sent_to_busy_machine] == []
    assert len({turn.session_id for turn in turns}) == len(tasks)
    assert len(stack.list_requests("message", *machine_ids)) == len(tasks)
    # A task that detects a conflicting lock requeues. If it then gets another machine, its session is unused.
    unused_session_count = len(stack.list_requests("new-session", *machine_ids)) - len(tasks)
    assert 0 <= unused_session_count <= (len(tasks) // 10 if len(machine_ids) > 1 else 0)
    assert stack.list_requests("abort", *machine_ids) == []


def run_mapped_tasks(stack, machine_ids, durations):
    script_jobs(stack, machine_ids[0], durations)
    run = stack.trigger_dag("mapped", machine_ids=machine_ids, count=len(durations))
    run.wait_for_state("success", timeout=600)
    return [run.get_task("work", index) for index in range(len(durations))]


@pytest.mark.concurrent
@pytest.mark.slow
def test_20_mapped_tasks_run_serially_on_one_machine(stack):
    machine_ids = [stack.add_machine()]

    tasks = run_mapped_tasks(stack, machine_ids, [0.5] * 20)

    assert_serialized_execution(stack, tasks, machine_ids)


@pytest.mark.slow
@pytest.mark.full_size
@pytest.mark.concurrent
def test_20_separate_tasks_run_serially_on_one_machine(stack):
    machine_ids = [stack.add_machine()]
    script_jobs(stack, machine_ids[0], [0.5] * 20)

    run = stack.trigger_dag("separate", machine_ids=machine_ids).wait_for_state("success", timeout=600)

    assert_serialized_execution(stack, run.list_tasks(), machine_ids)


@pytest.mark.slow
@pytest.mark.full_size
def test_60_mapped_tasks_with_varying_durations_share_three_machines(stack):
    machine_ids = [stack.add_machine() for _ in range(3)]

    tasks = run_mapped_tasks(stack, machine_ids, random.Random(60).choices([0.2, 1, 3, 8], k=60))

    assert_serialized_execution(stack, tasks, machine_ids)
    assert {turn.machine_id for turn in stack.list_turns(*machine_ids)} == set(machine_ids)


def wait_until_pending(task):
    wait_until(lambda: task.state in PENDING_STATES, task.format_status, timeout=300)


@pytest.mark.slow
def test_queue_keeps_order_while_all_workers_are_occupied(stack, tmp_path):
    queue = QueueScenario(stack, queued_count=2)
    first, second, third = queue.tasks

    with occupy_all_workers(stack, tmp_path / "release"):
        queue.finish_first_turn()
        wait_until_pending(first)
        wait_until_pending(second)
        assert third.state == "deferred"
        assert len(stack.list_turns(queue.machine_id)) == 1

    queue.assert_fifo_order()


@pytest.mark.slow
def test_expired_reservation_keeps_queue_position_while_all_workers_are_occupied(stack, tmp_path):
    queue = QueueScenario(stack, queued_count=2)
    _, second, third = queue.tasks

    with occupy_all_workers(stack, tmp_path / "release"):
        queue.finish_first_turn()
        third.wait_for_log(messages.LOG_GROUP_STARVED)
        assert (second.state in PENDING_STATES, third.state) == (True, "deferred")
        assert stack.list_lock_keys(queue.machine_id) == []

    queue.assert_fifo_order()
    assert messages.LOG_RESERVATION_EXPIRED in second.read_log()
