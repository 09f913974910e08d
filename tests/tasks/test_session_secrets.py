"""A secret is scoped to the session that received it. Every later task in that session redacts it."""

import json
import time

import pytest
from airflow.sdk._shared import secrets_masker

from airflow_provider_sai import SaiTurnSensor
from airflow_provider_sai.testing import Ask
from tests.tasks.test_secrets import SECRET, dump_visible_data

KEY_PREFIX = "sai/v1/secrets/"


def sign_in(simulated_airflow, password=SECRET, **arguments):
    task = simulated_airflow.run_task("Sign in with {{code}}.", secret_inputs={"code": password}, **arguments)
    # Each task has its own process, and so its own masker.
    secrets_masker.reset_secrets_masker()
    return task


def run_task_that_echoes_secret(simulated_airflow, **arguments):
    simulated_airflow.sai.script(when="Export", progress=[f"Typing {SECRET}"], output=f"It was {SECRET}.")
    task = simulated_airflow.run_task("Export.", **arguments)
    secrets_masker.reset_secrets_masker()
    return task


def assert_redacted(task):
    assert task.output == "It was ***."
    assert SECRET not in dump_visible_data(task)


def get_stored_secrets(simulated_airflow):
    return {key: value for key, value in simulated_airflow.variables.items() if key.startswith(KEY_PREFIX)}


@pytest.mark.parametrize("first_arguments", [{}, {"new_session": False}], ids=repr)
@pytest.mark.parametrize("argument", ["session_id", "new_session"])
def test_later_task_redacts_secret(simulated_airflow, first_arguments, argument):
    session_id = sign_in(simulated_airflow, **first_arguments).xcom["sai_session_id"]

    task = run_task_that_echoes_secret(
        simulated_airflow, **{argument: session_id if argument == "session_id" else False}
    )

    assert_redacted(task)
    assert task.log.find_lines("Sai: ") == ["Sai: Typing ***"]
    assert SECRET not in json.dumps(simulated_airflow.variables)


def test_later_task_redacts_hitl_requests_and_errors(deferred_airflow):
    sign_in(deferred_airflow)
    deferred_airflow.sai.script(
        approvals=[Ask(f"Type {SECRET}?")],
        fail="criteria_not_met",
        raw_answer=f"I typed {SECRET}",
        evidence=[{"id": "in", "passed": False, "score": 0.1, "evidence": f"{SECRET} was refused"}],
    )
    task = deferred_airflow.start_task(new_session=False, success_criteria={"in": "Signed in."})
    deferred_airflow.wait_until(lambda: task.hitl_request and task.state == "deferred")
    secrets_masker.reset_secrets_masker()
    task.submit_response("Approve")
    deferred_airflow.wait_for_tasks()

    assert "*** was refused" in str(task.error)
    assert "Type ***?" in task.hitl_requests[0]["subject"]
    assert SECRET not in dump_visible_data(task)


def test_response_without_turn_is_redacted(deferred_airflow):
    sign_in(deferred_airflow)
    deferred_airflow.sai.fault("message", 200, body={"handled": True, "reply": f"I know {SECRET}."})

    assert "I know ***." in str(deferred_airflow.run_task(new_session=False).error)


def test_replay_and_sensor_of_later_turn_redact_secret(simulated_airflow):
    sign_in(simulated_airflow)
    turn_id = run_task_that_echoes_secret(
        simulated_airflow, new_session=False, idempotency_key="export"
    ).xcom["sai_turn_id"]

    replay = run_task_that_echoes_secret(simulated_airflow, idempotency_key="export")
    sensor = simulated_airflow.start_operator_task(SaiTurnSensor, turn_id=turn_id)
    simulated_airflow.wait_for_tasks()

    assert replay.xcom["sai_turn"]["replayed"]
    assert_redacted(replay)
    assert_redacted(sensor)


@pytest.mark.parametrize("first_arguments", [{}, {"new_session": False}], ids=repr)
def test_secret_of_task_that_crashed_during_its_post_is_redacted(deferred_airflow, first_arguments):
    deferred_airflow.sai.fault("message", "lost_answer")
    first = deferred_airflow.start_task(
        "Sign in with {{code}}.", secret_inputs={"code": SECRET}, **first_arguments
    )
    deferred_airflow.wait_until(lambda: deferred_airflow.sai.turns, poll_interval=0.01)
    first.kill_worker()
    deferred_airflow.wait_for_tasks()
    secrets_masker.reset_secrets_masker()

    assert (first.state, "sai_turn_id" in first.xcom) == ("failed", False)
    assert_redacted(
        run_task_that_echoes_secret(deferred_airflow, session_id=deferred_airflow.sai.turns[0].session_id)
    )


def test_secret_is_recovered_from_sai_after_api_key_changes(deferred_airflow):
    sign_in(deferred_airflow)
    deferred_airflow.sai.api_key = "sapi_rotated"
    deferred_airflow.save_connection()

    assert_redacted(run_task_that_echoes_secret(deferred_airflow, new_session=False))


def test_store_outage_delays_output_and_withholds_progress(deferred_airflow):
    sign_in(deferred_airflow)
    deferred_airflow.sai.script(progress=[f"Typing {SECRET}"], output=f"It was {SECRET}.")
    owner = deferred_airflow.start_task(new_session=False)
    deferred_airflow.wait_until_polling(owner)
    secrets_masker.reset_secrets_masker()
    deferred_airflow.database.unavailable_until = time.time() + 600

    sensor = deferred_airflow.start_operator_task(SaiTurnSensor, turn_id=owner.xcom["sai_turn_id"])
    deferred_airflow.wait_for_tasks()

    assert_redacted(sensor)
    assert sensor.try_number == 1


@pytest.mark.parametrize("new_session", [True, False])
def test_secret_of_another_session_is_not_redacted(deferred_airflow, new_session):
    sign_in(deferred_airflow, new_session=new_session)
    deferred_airflow.run_task()

    assert run_task_that_echoes_secret(deferred_airflow, new_session=False).output == f"It was {SECRET}."


def test_session_secret_does_not_hide_key_conflict(deferred_airflow):
    sign_in(deferred_airflow, "48213")
    payment = {"message": "Pay {{amount}}.", "idempotency_key": "pay", "new_session": False}
    deferred_airflow.run_task(inputs={"amount": "100"}, **payment)
    secrets_masker.reset_secrets_masker()

    assert deferred_airflow.run_task(inputs={"amount": "48213"}, **payment).error.reason == "key_conflict"


def test_task_without_secrets_in_new_session_does_not_access_stored_secrets(deferred_airflow, mocker):
    sign_in(deferred_airflow)
    call_spy = mocker.patch(
        "airflow_provider_sai.coordination.store._call_backend",
        side_effect=deferred_airflow.database.call_with_latency,
    )

    assert deferred_airflow.run_task().state == "success"
    assert call_spy.call_count > 0
    assert KEY_PREFIX not in str(call_spy.call_args_list)


@pytest.mark.parametrize("password", [SECRET + "-{index:02d}", "one-password"])
def test_stored_secrets_are_bounded_and_keep_a_session_that_is_in_use(deferred_airflow, mocker, password):
    mocker.patch.multiple("airflow_provider_sai.execution.session_secrets", MAX_SECRET_SETS=6, MAX_SESSIONS=8)
    session_id, sizes = sign_in(deferred_airflow).xcom["sai_session_id"], []

    for index in range(20):
        sign_in(deferred_airflow, password.format(index=index))
        assert_redacted(run_task_that_echoes_secret(deferred_airflow, session_id=session_id))
        sizes.append(len(json.dumps(get_stored_secrets(deferred_airflow))))

    assert 0 < sizes[-1] <= sizes[10]


def test_deferred_sensor_ignores_edits_of_its_xcoms(deferred_airflow):
    other = sign_in(deferred_airflow)
    turn_id = deferred_airflow.sai.start_foreign_turn("m1", 100)
    sensor = deferred_airflow.start_operator_task(SaiTurnSensor, turn_id=turn_id)
    deferred_airflow.wait_until_polling(sensor)

    sensor.xcom["sai_turn_id"] = other.xcom["sai_turn_id"]
    deferred_airflow.wait_for_tasks()

    assert sensor.xcom["sai_turn"]["turn_id"] == turn_id
