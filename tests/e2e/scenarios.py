"""Steps and assertions that several test modules share."""

import math
from contextlib import contextmanager

import pytest

from tests.e2e.harness import wait_until
from tests.e2e.harness.stack import WORKER_SLOT_COUNT

parametrize_mode = pytest.mark.parametrize("mode", ["deferred", "blocking"])


def start_endless_turn(stack, dag_id, **script):
    """Start a run on a new machine. Return its task and its turn, once the task polls the turn."""
    machine_id = stack.add_machine()
    stack.emulator.script(when=machine_id, duration=math.inf, **script)
    task = stack.trigger_dag(dag_id, machine_id=machine_id).get_task("work")
    turn_id = task.wait_for_xcom("sai_turn_id")
    wait_until_polled(stack, turn_id, task)
    return task, stack.emulator.get_turn(turn_id)


def wait_until_polled(stack, turn_id, task=None):
    """Wait for two more polls of ``turn_id``. If ``task`` is deferrable, first wait until it is deferred."""
    if task and not task.run.dag_id.endswith("blocking"):
        task.wait_for_state("deferred")

    def count_polls():
        return sum(request.path.endswith(f"/turns/{turn_id}") for request in stack.emulator.requests)

    initial_count = count_polls()
    wait_until(lambda: count_polls() >= initial_count + 2, f"polls of {turn_id}")


def wait_until_aborted(stack, turn, task):
    wait_until(
        lambda: stack.emulator.get_turn(turn.id).aborted, lambda: f"an abort by {task.format_status()}"
    )


def assert_succeeds_with_one_turn(stack, task, machine_id, try_number=1):
    task.wait_for_state("success")
    [turn] = stack.list_turns(machine_id)
    assert task.try_number == try_number
    assert (task.get_xcom("sai_turn_id"), task.get_xcom()) == (turn.id, turn.output)
    assert stack.list_requests("abort", machine_id) == []


def start_session(stack):
    """Run the Dag ``session`` through its first Sai task. It continues when ``release_file`` exists."""
    machine_id = stack.add_machine()
    release_file = stack.home.root / f"release-{machine_id}"
    run = stack.trigger_dag("session", machine_id=machine_id, release_file=str(release_file))
    run.get_task("portal.sign_in").wait_for_state("success")
    return run, machine_id, release_file


@contextmanager
def occupy_all_workers(stack, release_file):
    try:
        runs = [
            stack.trigger_dag("occupy_worker", release_file=str(release_file))
            for _ in range(WORKER_SLOT_COUNT)
        ]
        for run in runs:
            run.get_task("occupy_slot").wait_for_state("running")
        yield
    finally:
        release_file.touch()


class QueueScenario:
    """A task whose turn runs until ``finish_first_turn``, and tasks that were queued behind it in order."""

    def __init__(self, stack, queued_count):
        self.stack = stack
        first_task, self.turn = start_endless_turn(stack, "plain_deferred")
        self.machine_id = self.turn.machine_id
        self.tasks = [first_task]
        for _ in range(queued_count):
            run = stack.trigger_dag("plain_deferred", machine_id=self.machine_id)
            self.tasks.append(run.get_task("work").wait_for_state("deferred"))

    def finish_first_turn(self):
        self.stack.emulator.finish_turn(self.turn.id)

    def assert_fifo_order(self):
        turn_ids = [task.wait_for_state("success").get_xcom("sai_turn_id") for task in self.tasks]
        turns = self.stack.list_turns(self.machine_id)
        assert turn_ids == [turn.id for turn in turns]
        assert {task.try_number for task in self.tasks} == {1}
        assert not any(turn.sent_to_busy_machine for turn in turns)
        assert len(self.stack.list_requests("message", self.machine_id)) == len(self.tasks)
        assert self.stack.list_requests("abort", self.machine_id) == []
