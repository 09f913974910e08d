"""The work is executed exactly once when a worker is killed."""

import threading

import pytest

from tests.e2e.harness import wait_until
from tests.e2e.harness.runs import has_process_exited
from tests.e2e.scenarios import assert_succeeds_with_one_turn, parametrize_mode, start_endless_turn

pytestmark = pytest.mark.concurrent


@parametrize_mode
@pytest.mark.parametrize("kill_phase", ["before", "after"])
def test_worker_killed_during_post_causes_one_retry_and_one_turn(stack, mode, kill_phase):
    machine_id = stack.add_machine()
    run_id = stack.generate_name("run")
    task = stack.get_run(f"plain_{mode}", run_id).get_task("work")
    turns_at_kill = []
    killed = threading.Event()

    def kill_worker_once(request, phase):
        if (request.endpoint, phase) != ("message", kill_phase) or killed.is_set():
            return
        if request.body.get("machineId") == machine_id:
            killed.set()
            task.kill_worker()
            turns_at_kill.extend(stack.list_turns(machine_id))
            if kill_phase == "before":
                stack.emulator.fault("message", "reset")

    stack.emulator.add_request_callback(kill_worker_once)
    stack.trigger_dag(f"plain_{mode}", run_id, machine_id=machine_id)

    assert_succeeds_with_one_turn(stack, task, machine_id, try_number=2)
    first_post, second_post = stack.list_requests("message", machine_id)
    assert first_post.body == second_post.body
    assert (first_post.status, second_post.status) == ((None, 202) if kill_phase == "before" else (202, 200))
    assert len(turns_at_kill) == (kill_phase == "after")


def test_retry_resumes_turn_of_killed_worker(stack):
    task, turn = start_endless_turn(stack, "plain_blocking")

    task.kill_worker()

    assert_retry_finishes_turn(stack, task, turn)


def test_retry_resumes_turn_of_terminated_worker(stack):
    task, turn = start_endless_turn(stack, "plain_blocking")
    process = task.get_process()

    process.terminate()
    wait_until(lambda: has_process_exited(process.pid), task.format_status)

    assert_retry_finishes_turn(stack, task, turn)


def test_clear_of_sibling_between_tries_keeps_turn(stack):
    task, turn = start_endless_turn(stack, "sibling_blocking")
    sibling = task.run.get_task("sibling").wait_for_state("success")

    with stack.pause_dag("sibling_blocking"):
        task.get_process().kill()
        task.wait_for_state("up_for_retry")
        sibling.clear()

    assert_retry_finishes_turn(stack, task, turn)
    assert sibling.wait_for_state("success").try_number == 2


def assert_retry_finishes_turn(stack, task, turn):
    task.wait_for_state("running", try_number=2).wait_for_log(turn.id)
    stack.emulator.finish_turn(turn.id)
    assert_succeeds_with_one_turn(stack, task, turn.machine_id, try_number=2)
    assert len(stack.list_requests("message", turn.machine_id)) == 1
