import math
import random
import time

import pytest

from tests.e2e.harness import wait_until


@pytest.mark.concurrent
def test_download_resumes_after_worker_kill_and_keeps_machine_locked(stack):
    machine_id, sai, content = stack.add_machine(), stack.emulator, random.Random(0).randbytes(1_000_000)
    output_directory = stack.home.root / f"files-{machine_id}"
    sai.add_file("~/Downloads/a.pdf", content, machine_id)
    sai.script(when=f"file on {machine_id}", output="~/Downloads/a.pdf", duration=math.inf)
    run = stack.trigger_dag("files", machine_id=machine_id, output_directory=str(output_directory))
    task = run.get_task("work")
    turn_id = task.wait_for_xcom("sai_turn_id")
    other = stack.trigger_dag("plain_deferred", machine_id=machine_id).get_task("work")
    other.wait_for_state("deferred")
    block_request_times = []

    def kill_worker_at_third_block(request, phase):
        if (request.endpoint, phase) == ("block", "before") and machine_id in request.path:
            block_request_times.append(request.at)
            if len(block_request_times) == 3:
                task.kill_worker()

    sai.add_request_callback(kill_worker_at_third_block)
    sai.finish_turn(turn_id)

    assert task.wait_for_state("success").try_number == 2
    assert task.get_xcom() == f"file://{output_directory}/{turn_id}/a.pdf"
    assert [file.read_bytes() == content for file in (output_directory / turn_id).iterdir()] == [True]
    other.wait_for_state("success")
    first, second = stack.list_turns(machine_id)
    assert (first.id, second.sent_to_busy_machine) == (turn_id, False)
    assert second.sent_at > block_request_times[-1]


@pytest.mark.slow
@pytest.mark.concurrent
@pytest.mark.parametrize("writer", ["external_turn", "user", "none"])
def test_download_delayed_by_paused_dag_fails_only_if_path_was_overwritten(stack, writer):
    machine_id, sai, path = stack.add_machine(), stack.emulator, "~/Downloads/statement.pdf"
    dag_id, output_directory = f"delayed_copy_{writer}", stack.home.root / f"files-{machine_id}"
    sai.script(when=f"file on {machine_id}", output=path, duration=math.inf)
    run = stack.trigger_dag(dag_id, machine_id=machine_id, output_directory=str(output_directory))
    task = run.get_task("work")
    turn_id = task.wait_for_xcom("sai_turn_id")
    task.wait_for_state("deferred")
    sai.add_file(path, b"Acme", machine_id)
    poll_count = count_polls(sai, turn_id)
    wait_until(lambda: count_polls(sai, turn_id) > poll_count + 2, "the trigger to poll the turn")
    with stack.pause_dag(dag_id):
        sai.finish_turn(turn_id)
        task.wait_for_state("scheduled")

        if writer == "user":
            time.sleep(2)  # The timestamp is the only evidence, so it must exceed the request latency.
        external_turn_id = writer != "user" and sai.start_foreign_turn(machine_id, another_key=True)
        if writer != "none":
            sai.add_file(path, b"Globex", machine_id)
        if external_turn_id:
            sai.finish_turn(external_turn_id)

    task.wait_for_state("success" if writer == "none" else "failed")
    copies = [file.read_bytes() for file in output_directory.glob("*/*")]
    expected = ([b"Acme"], None) if writer == "none" else ([], "download_failed")
    assert (copies, task.get_xcom("sai_turn")["reason"]) == expected
    assert task.try_number == 1
    assert len(stack.list_turns(machine_id)) == 1
    assert stack.list_lock_keys(machine_id) == []


def count_polls(sai, turn_id):
    return sum(request.endpoint == "turn" and turn_id in request.path for request in sai.requests)
