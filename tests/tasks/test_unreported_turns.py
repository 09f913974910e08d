"""A clear delivers the output of a succeeded turn that no try reported, and does not repeat the turn."""

import math

import pytest

from airflow_provider_sai import SaiHook
from airflow_provider_sai.execution.state import UNREPORTED_PREFIX
from airflow_provider_sai.plugins.monitor import prune_variables
from airflow_provider_sai.testing import Ask
from tests.tasks.faults import count_worker_crashes
from tests.tasks.test_approvals import wait_for_hitl_request
from tests.tasks.test_at_most_once import kill_worker_on_request

parametrize_keep_store = pytest.mark.parametrize(
    "keep_store", [True, False], ids=["store kept", "store deleted"]
)


def kill_worker_at_collection(simulated_airflow, task):
    def kill_once(request, phase):
        if simulated_airflow.sai.turns and simulated_airflow.sai.turns[0].status == "succeeded":
            _ = count_worker_crashes(task) or task.kill_worker()

    simulated_airflow.sai.add_request_callback(kill_once)
    simulated_airflow.wait_for_tasks()
    assert (task.state, count_worker_crashes(task), "sai_turn" in task.xcom) == ("failed", 1, False)


def clear_and_finish(simulated_airflow, task, keep_store=False):
    task.clear(keep_store)
    simulated_airflow.wait_for_tasks()
    return task.state, len(simulated_airflow.sai.turns)


@parametrize_keep_store
def test_first_clear_delivers_and_second_repeats(simulated_airflow, keep_store):
    simulated_airflow.sai.script(output=lambda turn: turn.id, times=None)
    task = simulated_airflow.start_task()
    kill_worker_at_collection(simulated_airflow, task)
    assert clear_and_finish(simulated_airflow, task, keep_store) == ("success", 1)
    assert task.output == simulated_airflow.sai.turns[0].id
    assert len(task.log.find_lines("clear the task again")) == 1
    assert clear_and_finish(simulated_airflow, task, keep_store) == ("success", 2)
    assert task.output == simulated_airflow.sai.turns[1].id
    assert [key for key in simulated_airflow.variables if "/line/" not in key] == []


@parametrize_keep_store
@pytest.mark.parametrize(
    "interruption", ["killed at the POST", "marked failed", "cleared while finalizing", "outage"]
)
def test_unreported_turn_is_delivered_after_any_interruption(simulate, interruption, keep_store):
    simulated_airflow = simulate(run_orphan_monitor=False)
    simulated_airflow.sai.script(finalizing=40)
    task = simulated_airflow.start_task(turn_timeout=300)
    if interruption == "killed at the POST":
        kill_worker_on_request(simulated_airflow, task, "message", "after")
        simulated_airflow.sleep(200)
    elif interruption == "outage":
        simulated_airflow.wait_until_polling(task)
        simulated_airflow.sai.fault("*", 503, seconds=1500)
        simulated_airflow.sleep(1500)
        assert task.error.reason == "contact_lost"
    else:
        simulated_airflow.wait_until(
            lambda: simulated_airflow.sai.turns and simulated_airflow.sai.turns[0].status == "finalizing"
        )
    if interruption == "marked failed":
        task.mark_state("failed")
        simulated_airflow.sleep(200)
    assert clear_and_finish(simulated_airflow, task, keep_store) == ("success", 1)


@pytest.mark.parametrize("outage", ["database", "Sai"])
def test_transient_error_after_the_clear_repeats_nothing(deferred_airflow, outage):
    task = deferred_airflow.start_task()
    kill_worker_at_collection(deferred_airflow, task)
    if outage == "database":
        deferred_airflow.database.unavailable_until = deferred_airflow.loop.wall_time() + 600
    else:
        deferred_airflow.sai.fault("*", 503, seconds=600)
    assert clear_and_finish(deferred_airflow, task) == ("success", 1)


def test_delivery_keeps_the_approvals(deferred_airflow):
    deferred_airflow.sai.script(approvals=[Ask("Pay?", expires_in=100)])
    task = wait_for_hitl_request(deferred_airflow, deferred_airflow.start_task())
    task.submit_response("Approve", by="treasurer")
    kill_worker_at_collection(deferred_airflow, task)
    deferred_airflow.sleep(1000)
    assert clear_and_finish(deferred_airflow, task) == ("success", 1)
    assert [(approval["outcome"], approval["by"]) for approval in task.xcom["sai_turn"]["approvals"]] == [
        ("approved", "treasurer")
    ]


@pytest.mark.parametrize("changed", ["message", "attachment"])
def test_changed_message_or_attachment_fails_as_output_undeliverable(deferred_airflow, tmp_path, changed):
    (attachment := tmp_path / "batch.csv").write_text("acme,100")
    task = deferred_airflow.start_task("Pay Acme.", attachments=attachment)
    kill_worker_at_collection(deferred_airflow, task)
    if changed == "message":
        task.operator.message = "Pay Globex."
    else:
        attachment.write_text("globex,99999")
    assert clear_and_finish(deferred_airflow, task) == ("failed", 1)
    assert (task.error.reason, "get_turn" in str(task.error)) == ("output_undeliverable", True)
    assert clear_and_finish(deferred_airflow, task) == ("success", 2)


def test_reported_failure_of_a_succeeded_turn_is_repeated_by_one_clear(deferred_airflow):
    deferred_airflow.sai.script(output={"id": 7})
    task = deferred_airflow.run_task(
        output_schema={"type": "object", "properties": {"id": {"type": "string"}}}
    )
    assert task.error.reason == "output_invalid"
    assert clear_and_finish(deferred_airflow, task) == ("success", 2)


@pytest.mark.parametrize("retries", [0, 1])
def test_error_for_one_invalid_row_names_get_turn(deferred_airflow, retries):
    deferred_airflow.sai.script(output={"value": [*range(30_000), "x"]}, times=None)
    task = deferred_airflow.run_task(output_schema=list[int], safe_to_repeat=True, retries=retries)
    expected = [f".get_turn({turn.id!r}).output" for turn in deferred_airflow.sai.turns]
    assert [text in str(error) for text, error in zip(expected, task.errors, strict=True)] == [True] * (
        retries + 1
    )


@pytest.mark.parametrize("phase", ["reading the request", "delivering the answer"])
def test_worker_shutdown_during_an_approval_aborts_nothing(deferred_airflow, phase):
    deferred_airflow.sai.script(approvals=[Ask("Pay?", after=20)])
    task = deferred_airflow.start_task()
    if phase == "delivering the answer":
        wait_for_hitl_request(deferred_airflow, task).submit_response("Approve")
    else:
        deferred_airflow.wait_until_polling(task)
    deferred_airflow.wait_until(lambda: task.state == "running", poll_interval=0.01)
    task.evict_worker()
    if phase == "reading the request":
        wait_for_hitl_request(deferred_airflow, task).submit_response("Approve")
    deferred_airflow.wait_for_tasks()
    assert (task.state, task.try_number, deferred_airflow.sai.count("abort")) == ("success", 1, 0)


def test_blocking_task_is_rescheduled_when_its_worker_shuts_down_without_retries(deferred_airflow):
    deferred_airflow.sai.script(approvals=[Ask("Pay?")])
    task = deferred_airflow.start_task(deferrable=False)
    deferred_airflow.wait_until_polling(task)
    task.evict_worker()
    deferred_airflow.sleep(100)
    deferred_airflow.sai.answer(task.xcom["sai_turn_id"])
    deferred_airflow.wait_for_tasks()
    assert (task.state, task.try_number, task.reschedule_count) == ("success", 1, 1)


@pytest.mark.parametrize("key", [None, "pay/7"])
@pytest.mark.parametrize("stop_method", ["mark", "clear", "timeout"])
def test_worker_never_aborts_another_senders_turn_in_its_own_session(simulate, stop_method, key):
    simulated_airflow = simulate(run_orphan_monitor=False)

    def fail_submissions(request, phase):
        # Every POST of the task's message fails, while key lookups and the other sender's POST succeed.
        if phase == "before" and request.endpoint == "message" and "Do the work" in str(request.body):
            simulated_airflow.sai.fault("message", 503)

    simulated_airflow.sai.add_request_callback(fail_submissions)
    task = simulated_airflow.start_task(deferrable=False, idempotency_key=key, turn_timeout=100)
    simulated_airflow.wait_until(lambda: simulated_airflow.sai.count("message", 503) > 2)
    simulated_airflow.sai.script(duration=math.inf)
    simulated_airflow.loop.run_until_complete(SaiHook().asend_message("Another sender's work."))
    assert [turn.session_id for turn in simulated_airflow.sai.turns] == [simulated_airflow.sai.sessions[0].id]
    {"mark": lambda: task.mark_state("failed"), "clear": task.clear, "timeout": lambda: None}[stop_method]()
    simulated_airflow.sleep(600)
    assert simulated_airflow.sai.count("abort") == 0


@pytest.mark.parametrize(("state", "is_kept"), [("failed", True), ("success", False), ("gone", False)])
def test_state_backup_is_pruned_only_when_no_clear_needs_it(deferred_airflow, state, is_kept):
    task = deferred_airflow.start_task()
    kill_worker_at_collection(deferred_airflow, task)
    deferred_airflow.variables[f"{UNREPORTED_PREFIX}undecryptable"] = "gAAAAA"
    task.mark_state(state)
    prune_variables()
    assert sum(key.startswith(UNREPORTED_PREFIX) for key in deferred_airflow.variables) == 1 + is_kept


@pytest.mark.parametrize(("days", "is_kept"), [(29, True), (31, False)])
def test_answer_that_no_task_reads_is_pruned(simulate, days, is_kept):
    simulated_airflow = simulate(run_orphan_monitor=False)
    turn_id = simulated_airflow.sai.start_foreign_turn("m1", approvals=[Ask("Pay?")])
    simulated_airflow.loop.run_until_complete(SaiHook().aapprove(f"{turn_id}-approval-1", "yes"))
    simulated_airflow.sleep(days * 86_400)
    prune_variables()
    assert len(simulated_airflow.variables) == is_kept
