"""A triggerer stops while it has the triggers of a running turn and of queued tasks."""

import math

import psutil
import pytest

from tests.e2e import messages
from tests.e2e.harness import wait_until
from tests.e2e.scenarios import QueueScenario, wait_until_polled


def get_triggerer_ids(stack, queue):
    triggers = [
        stack.database.select_rows("trigger", "triggerer_id", id=task["trigger_id"]) for task in queue.tasks
    ]
    return {row["triggerer_id"] for rows in triggers for row in rows}


def wait_for_takeover(stack, queue, old_triggerer_ids):
    wait_until(
        lambda: not get_triggerer_ids(stack, queue) & {None, *old_triggerer_ids},
        "another triggerer to take over",
    )
    assert get_triggerer_ids(stack, queue), "The tasks have no triggers."
    wait_until_polled(stack, queue.turn.id)


@pytest.mark.slow
def test_triggerer_restart_and_kill_keep_turn_and_queue_order(stack):
    queue = QueueScenario(stack, queued_count=3)
    triggerer = stack.airflow.triggerer

    for terminate in (triggerer.stop, triggerer.kill):
        old_triggerer_ids = get_triggerer_ids(stack, queue)
        assert triggerer.is_running
        terminate()
        triggerer.start()
        wait_for_takeover(stack, queue, old_triggerer_ids)

    queue.finish_first_turn()
    queue.assert_fifo_order()


@pytest.mark.long
def test_trigger_reassignment_to_second_triggerer_does_not_abort_turn(stack):
    queue = QueueScenario(stack, queued_count=1)
    old_triggerer_ids = get_triggerer_ids(stack, queue)
    first = psutil.Process(stack.airflow.triggerer.pid)
    second = stack.airflow.add_triggerer("second-triggerer")
    try:
        # A suspended triggerer misses heartbeats, and detects the reassignment when it resumes.
        with stack.database.connect() as connection:
            connection.execute("BEGIN IMMEDIATE")  # Do not suspend it while it holds SQLite's lock.
            first.suspend()
        try:
            second.start()
            wait_for_takeover(stack, queue, old_triggerer_ids)
        finally:
            first.resume()
        wait_until_polled(stack, queue.turn.id)

        queue.finish_first_turn()
        queue.assert_fifo_order()
    finally:
        second.stop()


@pytest.mark.slow
def test_worker_aborts_turn_after_deadline_without_triggerer(stack):
    machine_id, triggerer = stack.add_machine(), stack.airflow.triggerer
    stack.emulator.script(when=machine_id, duration=math.inf)

    def kill_triggerer_on_submission(request, phase):
        if (request.endpoint, phase) == ("message", "before") and request.body.get("machineId") == machine_id:
            triggerer.kill()

    stack.emulator.add_request_callback(kill_triggerer_on_submission)
    try:
        task = stack.trigger_dag("turn_timeout_deferred", machine_id=machine_id).get_task("work")
        task.wait_for_state("failed", timeout=300)
    finally:
        triggerer.kill()
        triggerer.start()

    [turn] = stack.list_turns(machine_id)
    assert (turn.aborted, task.try_number, task.get_xcom("sai_turn")["reason"]) == (True, 1, "timeout")
    assert messages.LOG_TRIGGER_FAILED in task.read_log()
