"""A task whose approval was denied or expired does not succeed."""

import pytest

from airflow_provider_sai.testing import Ask, Readings
from tests.tasks.test_approvals import SIZE_QUESTION, start_task_with_approval, wait_for_hitl_request

parametrize_expiry_modes = pytest.mark.parametrize(
    "readings",
    [Readings(expired_approval=mode) for mode in ("goes_on", "ends")],
    ids=["turn continues", "turn ends"],
)


def get_outcome(task):
    return task.state, task.xcom["sai_turn"]["reason"], task.try_number


@pytest.mark.parametrize(
    "approval", [Ask("Refund?"), Ask("Order", questions=[SIZE_QUESTION])], ids=["action", "choice"]
)
def test_user_denial_aborts_turn_and_fails_replay(deferred_airflow, approval):
    task = start_task_with_approval(
        deferred_airflow, approval, idempotency_key="refund/7", retries=2, retry_on=["denied"]
    )
    assert "stops the turn and fails the task" in task.hitl_request["body"]
    task.submit_response("Deny", by="finance")
    deferred_airflow.wait_for_tasks()
    replay = deferred_airflow.run_task(idempotency_key="refund/7")
    (turn,) = deferred_airflow.sai.turns
    assert (get_outcome(task), get_outcome(replay)) == (("failed", "denied", 1), ("failed", "denied", 1))
    assert (turn.aborted, turn.answers, task.xcom["sai_turn"]["approvals"][0]["by"]) == (True, [], "finance")


@pytest.mark.parametrize(
    ("on_denied", "state", "reason"),
    [("fail", "failed", "denied"), ("skip", "skipped", "denied"), ("continue", "success", None)],
)
def test_callback_denial_applies_on_denied(simulated_airflow, on_denied, state, reason):
    simulated_airflow.sai.script(approvals=[Ask("Refund?")])
    task = simulated_airflow.run_task(
        on_approval=lambda _: False, on_denied=on_denied, safe_to_repeat=True, retries=2
    )
    (turn,) = simulated_airflow.sai.turns
    assert (get_outcome(task), turn.aborted) == ((state, reason, 1), reason is not None)


@pytest.mark.parametrize(("fault", "seconds"), [(429, 3000), (503, 400), ("html", 400)])
def test_approval_stays_unanswered_while_abort_fails(deferred_airflow, fault, seconds):
    task = start_task_with_approval(deferred_airflow, on_denied="skip", turn_timeout=100)
    deferred_airflow.sai.fault("abort", fault, seconds=seconds)
    task.submit_response("Deny")
    deferred_airflow.wait_for_tasks()
    assert (get_outcome(task), deferred_airflow.sai.turns[0].aborted) == (("skipped", "denied", 1), True)
    assert (deferred_airflow.sai.count("approve"), len(task.hitl_requests)) == (0, 1)


def test_denied_turn_that_succeeds_before_abort_fails_every_run(deferred_airflow):
    task = start_task_with_approval(
        deferred_airflow, Ask("Refund?", expires_in=200), idempotency_key="refund/7"
    )
    deferred_airflow.sai.fault("abort", 429, times=None)
    task.submit_response("Deny")
    deferred_airflow.wait_for_tasks()
    replay = deferred_airflow.run_task(idempotency_key="refund/7")
    assert deferred_airflow.sai.turns[0].status == "succeeded"
    assert get_outcome(task) == get_outcome(replay) == ("failed", "denied", 1)


def test_denial_persists_across_worker_crash(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, retries=1)
    deferred_airflow.sai.fault("turn", "hang", seconds=20)
    task.submit_response("Deny")
    deferred_airflow.wait_until(lambda: task.state == "running")
    deferred_airflow.sleep(1)
    task.kill_worker()
    deferred_airflow.wait_for_tasks()
    assert (get_outcome(task), deferred_airflow.sai.turns[0].aborted) == (("failed", "denied", 2), True)


def test_denial_in_replay_aborts_turn_for_both_tasks(simulate):
    simulated_airflow = simulate(machines=["m1", "m2"])
    owner = start_task_with_approval(simulated_airflow, idempotency_key="payment", machine_id="m1")
    replay = wait_for_hitl_request(
        simulated_airflow, simulated_airflow.start_task(idempotency_key="payment", machine_id="m2")
    )
    replay.submit_response("Deny")
    simulated_airflow.wait_for_tasks()
    assert get_outcome(owner) == get_outcome(replay) == ("failed", "denied", 1)


def test_external_abort_during_pending_approval_is_reported_as_denied(simulated_airflow):
    simulated_airflow.sai.script(approvals=[Ask("Refund?")])
    task = simulated_airflow.start_task(on_denied="skip")
    simulated_airflow.sleep(60)
    simulated_airflow.sai.abort(task.xcom["sai_turn_id"])
    simulated_airflow.wait_for_tasks()
    assert get_outcome(task) == ("skipped", "denied", 1)


def test_approval_that_sai_treats_as_denial_is_reported_as_denied(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, Ask("Order", type="choice"))
    task.submit_response("Approve")
    deferred_airflow.wait_for_tasks()
    assert (get_outcome(task), deferred_airflow.sai.turns[0].aborted) == (("failed", "denied", 1), True)


@parametrize_expiry_modes
@pytest.mark.parametrize("delay_cause", ["no worker", "no worker and no triggerer", "rate limit"])
def test_approval_delivered_after_expiry_is_approval_timeout(simulate, readings, delay_cause):
    simulated_airflow = simulate(readings=readings)
    task = start_task_with_approval(
        simulated_airflow,
        Ask("Pay?", expires_in=100),
        idempotency_key="pay/7",
        retries=1,
        safe_to_repeat=False,
    )
    if delay_cause == "rate limit":
        simulated_airflow.sai.fault("approve", 429, seconds=500)
    else:
        simulated_airflow.scheduler_delay = 500
    task.submit_response("Approve")
    if delay_cause == "no worker and no triggerer":
        simulated_airflow.sleep(1)
        simulated_airflow.restart_triggerers()
    simulated_airflow.wait_for_tasks()
    simulated_airflow.scheduler_delay = 2
    replay = simulated_airflow.run_task(idempotency_key="pay/7")
    assert get_outcome(task) == ("failed", "approval_timeout", 1)
    assert replay.state == "failed"
    assert len(simulated_airflow.sai.turns) == 1


@parametrize_expiry_modes
@pytest.mark.parametrize("missing_component", ["worker", "triggerer"])
def test_approval_that_expires_before_it_is_shown_is_approval_timeout(simulate, readings, missing_component):
    simulated_airflow = simulate(readings=readings)
    simulated_airflow.sai.script(approvals=[Ask("Pay?", expires_in=100, after=30)])
    task = simulated_airflow.start_task(safe_to_repeat=True, retries=1)
    simulated_airflow.wait_until_polling(task)
    if missing_component == "worker":
        simulated_airflow.scheduler_delay = 500
    else:
        simulated_airflow.restart_triggerers(0)
        simulated_airflow.sleep(500)
        simulated_airflow.restart_triggerers()
    simulated_airflow.wait_for_tasks()
    assert (get_outcome(task), task.hitl_requests) == (("failed", "approval_timeout", 1), [])
    assert simulated_airflow.sai.turns[0].aborted == (missing_component == "worker")


@pytest.mark.parametrize("answered_in", ["Airflow", "Sai app"])
def test_approval_answered_in_time_does_not_expire_later(deferred_airflow, answered_in):
    deferred_airflow.sai.script(approvals=[Ask("Pay?", expires_in=100)], duration=600)
    task = wait_for_hitl_request(deferred_airflow, deferred_airflow.start_task())
    if answered_in == "Airflow":
        task.submit_response("Approve")
    else:
        deferred_airflow.sai.answer(task.xcom["sai_turn_id"])
        deferred_airflow.scheduler_delay = 300
    deferred_airflow.wait_for_tasks()
    assert get_outcome(task) == ("success", None, 1)
