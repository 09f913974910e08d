"""After a turn succeeds, its output reaches XCom, or the error explains how to read it without a rerun."""

import math
from types import SimpleNamespace

import pytest
from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException, AirflowSkipException
from pydantic import BaseModel

from airflow_provider_sai import SaiHook, SaiTurnSensor
from tests.tasks.assertions import assert_error_contains


def assert_error_explains_output_retrieval(task):
    assert f"get_turn({task.xcom['sai_turn_id']!r}).output" in str(task.error)
    assert "clear" not in str(task.error).lower()


def test_omitted_model_fields_get_default_values(simulated_airflow):
    class Bill(BaseModel):
        total: float
        currency: str = "EUR"

    simulated_airflow.sai.script(output={"total": 5})
    assert simulated_airflow.run_task(output_schema=Bill).output == {"total": 5, "currency": "EUR"}


@pytest.mark.parametrize(
    ("output", "arguments", "expected_parts"),
    [
        ({"rows": [{"__classname__": "x"}]}, {}, ["/rows/0", "__classname__"]),
        ({"a": {"__type": "dict", "__var": 1}}, {}, ["/a", "__type"]),
        ([math.inf], {}, ["/0", "finite"]),
        ({"total": 1, "total#x": 2}, {"multiple_outputs": True, "output_schema": {}}, ["'total#x'"]),
    ],
)
def test_undeliverable_output_error_includes_json_path(simulated_airflow, output, arguments, expected_parts):
    simulated_airflow.sai.script(output=output)
    task = simulated_airflow.run_task(retries=2, safe_to_repeat=True, **arguments)
    assert task.error.reason == "output_undeliverable"
    assert task.try_number == 1
    assert len(simulated_airflow.sai.turns) == 1
    assert_error_contains(task, *expected_parts)
    assert_error_explains_output_retrieval(task)


@pytest.mark.parametrize(
    "templated_arguments",
    [
        {"message": "Do {{ var.job }}."},
        {"message": "Do {{x}}.", "inputs": {"x": "{{ var.job }}"}, "idempotency_key": "{{x}}"},
        {"sai_conn_id": "{{ var.conn }}"},
        {"machine_id": "{{ var.machine }}", "model": "{{ var.model }}"},
    ],
)
@pytest.mark.parametrize(
    "variables_on_resume",
    [SimpleNamespace(), SimpleNamespace(job="", conn="other", machine="", model=None)],
    ids=["missing", "changed"],
)
def test_output_is_delivered_when_templates_fail_or_change_on_resume(
    deferred_airflow, templated_arguments, variables_on_resume
):
    deferred_airflow.extra_context["var"] = SimpleNamespace(
        job="it", conn="sai_default", machine="m1", model="auto"
    )
    task = deferred_airflow.start_task(**templated_arguments)
    deferred_airflow.wait_until_polling(task)
    assert task.state == "deferred"
    deferred_airflow.extra_context["var"] = variables_on_resume
    deferred_airflow.wait_for_tasks()
    assert (task.state, task.output) == ("success", deferred_airflow.sai.turns[0].output)


def test_sensor_succeeds_when_template_fails_on_resume(deferred_airflow):
    deferred_airflow.extra_context["var"] = SimpleNamespace(
        turn=deferred_airflow.sai.start_foreign_turn("m1", 100)
    )
    task = deferred_airflow.start_operator_task(SaiTurnSensor, turn_id="{{ var.turn }}")
    deferred_airflow.wait_until_polling(task)
    assert task.state == "deferred"
    deferred_airflow.extra_context["var"] = SimpleNamespace()
    deferred_airflow.wait_for_tasks()
    assert task.state == "success"


@pytest.mark.parametrize("error", [AirflowSkipException, RuntimeError])
def test_pre_execute_error_after_submission_is_ignored(deferred_airflow, error):
    def raise_after_submission(_):
        if deferred_airflow.sai.turns:
            raise error

    task = deferred_airflow.run_task(pre_execute=raise_after_submission)
    later_task = deferred_airflow.run_task(pre_execute=raise_after_submission)
    assert task.state == "success"
    assert later_task.state != "success"
    assert len(deferred_airflow.sai.turns) == 1


@pytest.mark.parametrize("failing_read", range(2, 6))
def test_single_secrets_backend_failure_is_transient(deferred_airflow, mocker, failing_read):
    reads, get_connection = [], BaseHook.get_connection

    def get_connection_or_fail(conn_id):
        reads.append(conn_id)
        if len(reads) == failing_read:
            raise AirflowNotFoundException(conn_id)
        return get_connection(conn_id)

    mocker.patch.object(BaseHook, "get_connection", side_effect=get_connection_or_fail)
    deferred_airflow.extra_context["read"] = get_connection_or_fail
    task = deferred_airflow.run_task("Work on {{ read('sai_default').conn_type }}.")
    mocker.stopall()
    assert len(reads) >= failing_read
    assert (task.state, task.try_number, len(deferred_airflow.sai.turns)) == ("success", 1, 1)


def test_persistent_template_error_before_submission_fails_within_minutes(deferred_airflow):
    deferred_airflow.sai.start_foreign_turn("m1", 100)
    deferred_airflow.extra_context["var"] = SimpleNamespace(job="it")
    task, other_task = deferred_airflow.start_task("Do {{ var.job }}."), deferred_airflow.start_task()
    deferred_airflow.sleep(50)
    deferred_airflow.extra_context["var"] = SimpleNamespace()
    deferred_airflow.wait_until(lambda: task.is_finished and other_task.is_finished, timeout=400)
    assert task.error.reason == "invalid_request"
    assert other_task.state == "success"
    assert len(deferred_airflow.sai.turns) == 2


def test_summary_push_failure_does_not_lose_output(deferred_airflow):
    task = deferred_airflow.start_task()
    deferred_airflow.wait_until_polling(task)
    task.xcom_push = lambda key, value: 1 / 0
    deferred_airflow.wait_for_tasks()
    assert (task.state, len(task.log.find_lines("division by zero"))) == ("success", 1)


def test_insufficient_credits_remediation_works_with_idempotency_key(simulated_airflow):
    simulated_airflow.sai.script(error_code="insufficient_credits")
    error_message = str(simulated_airflow.run_task(idempotency_key="pay/7").error)
    assert "Add credit" in error_message
    assert "airflow sai release" in error_message
    simulated_airflow.loop.run_until_complete(SaiHook().arelease(simulated_airflow.sai.turns[0].id))
    assert simulated_airflow.run_task(idempotency_key="pay/7").state == "success"
