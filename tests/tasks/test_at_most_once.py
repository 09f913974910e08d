"""One unit of work results in one turn, despite crashes, lost responses, retries and clears."""

import math

import pytest

from airflow_provider_sai import SaiHook, SaiInvalidRequestError
from airflow_provider_sai.execution import idempotency
from airflow_provider_sai.testing import Readings
from tests.simulation import DAY_SECONDS
from tests.tasks.faults import count_worker_crashes, is_key_lookup


def kill_worker_on_request(simulated_airflow, task, endpoint, phase):
    kills = []

    def kill_once(request, current_phase):
        if (request.endpoint, current_phase) == (endpoint, phase) and not (kills or is_key_lookup(request)):
            kills.append(task.kill_worker())

    simulated_airflow.sai.add_request_callback(kill_once)


@pytest.mark.parametrize("key", [None, "invoice-7"])
def test_crash_at_any_save_results_in_one_turn(simulate_each_mode, mocker, key):
    with simulate_each_mode() as simulated_airflow:
        baseline_task = simulated_airflow.start_task(retries=1, idempotency_key=key)
        save_spy = mocker.spy(baseline_task, "crash_if_scheduled")
        simulated_airflow.wait_for_tasks()
    turn_counts_at_crash = set()

    for save_count in range(save_spy.call_count):
        with simulate_each_mode() as simulated_airflow:
            task = simulated_airflow.start_task(retries=1, idempotency_key=key)
            task.saves_before_crash = save_count
            simulated_airflow.wait_until(lambda task=task: task.errors or task.is_finished)
            turn_counts_at_crash.add(len(simulated_airflow.sai.turns))
            simulated_airflow.wait_for_tasks()
            failure_message = f"Crash with saves_before_crash={save_count}"
            assert task.saves_before_crash is None, failure_message
            assert count_worker_crashes(task) == 1, failure_message
            assert task.try_number == 2, failure_message
            assert (task.state, len(simulated_airflow.sai.turns)) == ("success", 1), failure_message
            assert task.output == simulated_airflow.sai.turns[0].output, failure_message

    assert turn_counts_at_crash == {0, 1}, "Expected saves both before and after the submission."


@pytest.mark.parametrize("busy_machine", ["wait", "conflict"])
def test_retry_after_crash_during_submission_reattaches_without_queueing(simulate_each_mode, busy_machine):
    simulated_airflow = simulate_each_mode(readings=Readings(busy_machine=busy_machine), turn_duration=600)
    task = simulated_airflow.start_task(retries=1)
    kill_worker_on_request(simulated_airflow, task, "message", "after")
    simulated_airflow.wait_until(lambda: task.try_number == 2 and "sai_turn_id" in task.xcom)
    (turn,) = simulated_airflow.sai.turns
    assert turn.status == "running"
    assert task.log.find_lines("Reattached", turn.id, "m1")
    simulated_airflow.wait_for_tasks()
    assert task.state == "success"
    assert len(simulated_airflow.sai.turns) == 1
    assert len(simulated_airflow.sai.sessions) == 1
    assert count_worker_crashes(task) == 1


@pytest.mark.parametrize("fault", ["lost_answer", "truncated"])
def test_lost_submission_response_adds_no_turn_or_try(simulated_airflow, fault):
    simulated_airflow.sai.fault("message", fault, times=12)
    task = simulated_airflow.run_task()
    assert (task.state, task.try_number, len(simulated_airflow.sai.turns)) == ("success", 1, 1)
    assert simulated_airflow.sai.count("message") == 13


def test_retry_reattaches_to_turn_of_killed_worker(simulate):
    simulated_airflow = simulate(turn_duration=600)
    task = simulated_airflow.start_task(retries=1, deferrable=False)
    simulated_airflow.wait_until_polling(task)
    task.kill_worker()
    log_length = len(task.log)
    simulated_airflow.wait_for_tasks()
    assert (task.state, task.try_number, simulated_airflow.sai.count("message")) == ("success", 2, 1)
    assert task.log[log_length] in task.log.find_lines("Reattached", simulated_airflow.sai.turns[0].id, "m1")


def test_turn_that_failed_while_unpolled_fails_task(simulate):
    simulated_airflow = simulate()
    simulated_airflow.sai.script(fail="agent_error")
    task = simulated_airflow.start_task(retries=3, retry_delay=300, deferrable=False)
    simulated_airflow.wait_until_polling(task)
    task.kill_worker()
    simulated_airflow.wait_for_tasks()
    assert (task.state, task.try_number, len(simulated_airflow.sai.turns)) == ("failed", 2, 1)
    assert (count_worker_crashes(task), task.error.reason) == (1, "agent_error")


@pytest.mark.parametrize("keep_store", [True, False])
@pytest.mark.parametrize("script", [{}, {"error_code": "insufficient_credits"}])
def test_clear_starts_new_turn(simulated_airflow, script, keep_store):
    simulated_airflow.sai.script(**script)
    task = simulated_airflow.run_task(retries=3)
    assert len(simulated_airflow.sai.turns) == 1
    task.clear(keep_store)
    simulated_airflow.wait_for_tasks()
    assert (task.state, len(simulated_airflow.sai.turns)) == ("success", 2)
    assert task.xcom["sai_turn_id"] == simulated_airflow.sai.turns[1].id


def test_clear_without_triggerer_aborts_old_turn_before_new_one(deferred_airflow):
    deferred_airflow.sai.script(duration=math.inf)
    task = deferred_airflow.start_task()
    deferred_airflow.wait_until_polling(task)
    deferred_airflow.restart_triggerers(0)
    deferred_airflow.sleep(1)
    task.clear()
    deferred_airflow.sleep(10)
    deferred_airflow.restart_triggerers()
    deferred_airflow.wait_for_tasks()
    old_turn, new_turn = deferred_airflow.sai.turns
    assert (task.state, old_turn.aborted, new_turn.sent_to_busy_machine) == ("success", True, False)


def test_clear_submits_nothing_while_old_turn_cannot_be_aborted(simulated_airflow):
    simulated_airflow.sai.script(duration=math.inf)
    simulated_airflow.sai.fault("abort", 429, times=None)
    task = simulated_airflow.start_task()
    simulated_airflow.wait_until_polling(task)
    task.clear()
    simulated_airflow.wait_for_tasks()
    assert (task.state, len(simulated_airflow.sai.turns)) == ("failed", 1)
    assert f"airflow sai stop --conn-id sai_default {simulated_airflow.sai.turns[0].id}" in str(task.error)


def test_idempotency_key_is_sent_unchanged_and_replays_across_runs_and_clears(simulated_airflow):
    arguments = {
        "message": "Pay {{number}}.",
        "inputs": {"number": "INV-7"},
        "idempotency_key": "pay {{ number }}",
    }
    first_task, second_task = simulated_airflow.run_task(**arguments), simulated_airflow.run_task(**arguments)
    first_task.clear()
    simulated_airflow.wait_for_tasks()
    (turn,) = simulated_airflow.sai.turns
    assert turn.idempotency_key == "pay INV-7"
    for task in (first_task, second_task):
        assert (task.state, task.output, task.xcom["sai_turn"]["replayed"]) == ("success", turn.output, True)
        assert task.log.find_lines("Replayed", turn.id, "m1")


@pytest.mark.parametrize("key", ["short", "k" * 255, "é" * 255])
def test_second_run_follows_retry_key_chain_in_one_try(simulated_airflow, key):
    simulated_airflow.sai.script(fail="machine_unavailable", times=2)
    first_task = simulated_airflow.run_task(idempotency_key=key, retries=2)
    second_task = simulated_airflow.run_task(idempotency_key=key)
    assert (second_task.state, second_task.try_number, len(simulated_airflow.sai.turns)) == ("success", 1, 3)
    assert second_task.xcom["sai_turn_id"] == first_task.xcom["sai_turn_id"]


def test_replayed_failure_fails_task_and_suggests_release(simulated_airflow):
    simulated_airflow.sai.script(fail="agent_error")
    simulated_airflow.run_task(idempotency_key="invoice-1")
    replay = simulated_airflow.run_task(idempotency_key="invoice-1", retries=3)
    assert (replay.state, replay.try_number, len(simulated_airflow.sai.turns)) == ("failed", 1, 1)
    assert "airflow sai release" in str(replay.error)


@pytest.mark.parametrize(
    ("safe_to_repeat", "expected_state", "expected_turn_count"), [(False, "failed", 1), (True, "success", 2)]
)
def test_replayed_abort_is_repeated_only_when_safe_to_repeat(
    simulated_airflow, safe_to_repeat, expected_state, expected_turn_count
):
    simulated_airflow.sai.script(duration=math.inf)
    simulated_airflow.run_task(idempotency_key="invoice-1", turn_timeout=30)
    replay = simulated_airflow.run_task(idempotency_key="invoice-1", safe_to_repeat=safe_to_repeat)
    assert (replay.state, len(simulated_airflow.sai.turns)) == (expected_state, expected_turn_count)
    assert simulated_airflow.sai.turns[0].aborted


def test_key_reused_for_different_inputs_fails_with_key_conflict(simulated_airflow):
    simulated_airflow.run_task("Pay {{to}}.", inputs={"to": "Acme"}, idempotency_key="payment")
    other_task = simulated_airflow.run_task(
        "Pay {{to}}.", inputs={"to": "Globex"}, idempotency_key="payment", retries=2
    )
    assert (other_task.state, other_task.try_number, other_task.error.reason) == ("failed", 1, "key_conflict")
    assert "sai_turn_id" not in other_task.xcom


def test_undelivered_message_of_other_task_is_not_treated_as_own_submission(simulate_each_mode, mocker):
    # Skip the initial key lookup, as a task behind a long queue does.
    mocker.patch.object(idempotency, "MAX_QUEUE_DEPTH", 0)
    simulated_airflow = simulate_each_mode(machines=["m1", "m2"])
    simulated_airflow.sai.script(start_delay=120)
    owner_task = simulated_airflow.start_task("Pay Acme.", idempotency_key="payment", machine_id="m1")
    simulated_airflow.wait_until_polling(owner_task)
    simulated_airflow.sai.fault("message", 503)
    other_task = simulated_airflow.start_task("Pay Globex.", idempotency_key="payment", machine_id="m2")
    simulated_airflow.wait_for_tasks()
    assert (owner_task.state, other_task.state, other_task.error.reason) == (
        "success",
        "failed",
        "key_conflict",
    )


def test_key_change_after_unacknowledged_submission_is_rejected(simulated_airflow):
    task = simulated_airflow.start_task(idempotency_key="try {{ ti.try_number }}", retries=2)
    kill_worker_on_request(simulated_airflow, task, "message", "after")
    simulated_airflow.wait_for_tasks()
    assert (task.state, len(simulated_airflow.sai.turns)) == ("failed", 1)
    assert simulated_airflow.sai.turns[0].aborted
    assert (count_worker_crashes(task), task.try_number) == (1, 2)


def test_resumed_task_without_execution_state_submits_nothing(deferred_airflow):
    task = deferred_airflow.start_task(retries=2)
    deferred_airflow.wait_until_polling(task)
    task.state_store.clear()
    deferred_airflow.wait_for_tasks()
    assert task.state == "failed"
    assert task.error.reason == "record_unreadable"
    assert len(deferred_airflow.sai.turns) == 1


def test_message_without_options_never_joins_busy_session(simulated_airflow):
    simulated_airflow.sai.start_foreign_turn("m1", duration=100)
    simulated_airflow.sai.fault("events", 429, times=None)
    simulated_airflow.sai.script(output="mine")
    task = simulated_airflow.run_task(new_session=False)
    assert (task.output, simulated_airflow.sai.turns[0].joined) == ("mine", [])
    assert simulated_airflow.sai.count("message", 409) > 0


@pytest.mark.slow
@pytest.mark.parametrize("is_state_deleted", [False, True])
def test_retry_after_state_store_retention_period_finds_turn(simulate, is_state_deleted):
    simulated_airflow = simulate()
    task = simulated_airflow.start_task(retries=1, retry_delay=31 * DAY_SECONDS, deferrable=False)
    simulated_airflow.wait_until_polling(task)
    task.kill_worker()
    simulated_airflow.sleep(30.5 * DAY_SECONDS)
    assert task.state_store.get("sai_record")
    if is_state_deleted:
        task.state_store.clear()
    simulated_airflow.wait_for_tasks()
    assert (task.state, task.try_number, len(simulated_airflow.sai.turns)) == ("success", 2, 1)


@pytest.mark.parametrize("fault", [None, "lost_answer"])
def test_recreated_task_instance_starts_its_own_turn(deferred_airflow, fault):
    first_task = deferred_airflow.run_task()
    second_task = deferred_airflow.start_task()
    second_task.task_id, second_task.dag_run = first_task.task_id, first_task.dag_run
    if fault:
        deferred_airflow.sai.fault("message", fault)
    deferred_airflow.wait_for_tasks()
    assert second_task.output == deferred_airflow.sai.turns[1].output


@pytest.mark.parametrize(
    ("keep_store", "expected_state", "expected_turn_count"), [(True, "failed", 1), (False, "success", 2)]
)
def test_clear_indistinguishable_from_retry_never_returns_old_output(
    simulated_airflow, keep_store, expected_state, expected_turn_count
):
    task = simulated_airflow.run_task(retries=3)
    task.operator.retries = 2
    task.clear(keep_store)
    simulated_airflow.wait_for_tasks()
    assert task.max_tries == 3
    assert task.state == expected_state
    assert len(simulated_airflow.sai.turns) == expected_turn_count
    if expected_state == "failed":
        assert "clear the task" in str(task.error).lower()
        task.clear()
        simulated_airflow.wait_for_tasks()
    assert (task.state, task.output) == ("success", simulated_airflow.sai.turns[1].output)


@pytest.mark.parametrize("default_args", [{"safe_to_repeat": True}, {"retry_on": ["agent_error"]}])
@pytest.mark.parametrize(
    ("key", "is_explicit", "expected_turn_count"), [("pay/7", False, 1), ("pay/7", True, 2), (None, False, 2)]
)
def test_task_with_idempotency_key_ignores_repeat_settings_in_default_args(
    deferred_airflow, default_args, key, is_explicit, expected_turn_count
):
    deferred_airflow.dag.default_args = default_args
    deferred_airflow.sai.script(fail="agent_error")
    deferred_airflow.run_task(idempotency_key=key, retries=1, **default_args if is_explicit else {})
    assert len(deferred_airflow.sai.turns) == expected_turn_count


def release_turn(simulated_airflow, turn_id):
    simulated_airflow.loop.run_until_complete(SaiHook().arelease(turn_id))


@pytest.mark.parametrize(
    "script", [{"fail": "agent_error"}, {"error_code": "insufficient_credits"}, {"blocked": "Sign in."}]
)
def test_each_release_allows_one_new_turn_for_all_runs_of_key(simulated_airflow, script):
    simulated_airflow.sai.script(**script, times=2)
    first_task = simulated_airflow.run_task(idempotency_key="pay/7")
    assert f"airflow sai release --conn-id sai_default {simulated_airflow.sai.turns[0].id}" in str(
        first_task.error
    )
    release_turn(simulated_airflow, simulated_airflow.sai.turns[0].id)
    first_task.clear()
    simulated_airflow.wait_for_tasks()
    assert first_task.state == "failed"
    assert simulated_airflow.run_task(idempotency_key="pay/7").state == "failed"
    assert len(simulated_airflow.sai.turns) == 2
    release_turn(simulated_airflow, simulated_airflow.sai.turns[1].id)
    later_tasks = [simulated_airflow.start_task(idempotency_key="pay/7") for _ in range(2)]
    simulated_airflow.wait_for_tasks()
    assert [task.output for task in later_tasks] == [simulated_airflow.sai.turns[2].output] * 2
    assert len(simulated_airflow.sai.turns) == 3


def test_lost_release_flag_fails_run_without_repeating_work(deferred_airflow):
    deferred_airflow.sai.script(fail="agent_error")
    release_turn(deferred_airflow, deferred_airflow.run_task(idempotency_key="pay/7").xcom["sai_turn_id"])
    assert deferred_airflow.run_task(idempotency_key="pay/7").state == "success"
    deferred_airflow.variables.clear()
    assert deferred_airflow.run_task(idempotency_key="pay/7").state == "failed"
    assert len(deferred_airflow.sai.turns) == 2


@pytest.mark.parametrize(("duration", "expected_message"), [(0, "succeeded"), (math.inf, "not ended")])
def test_only_failed_turn_can_be_released(deferred_airflow, duration, expected_message):
    with pytest.raises(SaiInvalidRequestError, match=expected_message):
        release_turn(deferred_airflow, deferred_airflow.sai.start_foreign_turn("m1", duration))
    assert deferred_airflow.variables == {}
