"""Validation at Dag parse time, and side effects that parsing must not have."""

import subprocess
import sys

import pytest
from airflow.sdk import DAG, task

from airflow_provider_sai import (
    SaiFile,
    SaiInvalidRequestError,
    SaiStructuredTaskOperator,
    SaiTurnSensor,
)

CHECK = {"id": "a", "check": "Done."}


@pytest.mark.parametrize(
    ("arguments", "expected_values"),
    [
        ({"message": " "}, ["message", "empty"]),
        ({"message": "Ask {{vendor}}."}, ["{{vendor}}"]),
        ({"message": "{% if %}"}, ["message", "Jinja"]),
        ({"inputs": {"vendor": "Acme"}}, ["'vendor'", "{{vendor}}"]),
        ({"inputs": ["Acme"]}, ["inputs", "dict", "list"]),
        ({"inputs": {"my vendor": "Acme"}}, ["'my vendor'", "underscore"]),
        ({"message": "{{a}}", "inputs": {"a": None}}, ["'a'", "None"]),
        ({"message": "{{a}}", "inputs": {"a": {}}}, ["'a'", "dict"]),
        ({"message": "{{a}}", "inputs": {"a": float("nan")}}, ["'a'", "nan"]),
        ({"output_schema": {"type": "thing"}}, ["output_schema", "'thing'"]),
        ({"output_schema": 5}, ["output_schema", "dict", " int"]),
        ({"success_criteria": ""}, ["success_criteria", "empty"]),
        ({"success_criteria": "x" * 4001}, ["success_criteria", "4,001", "4,000"]),
        ({"success_criteria": []}, ["success_criteria", " 0 ", "20"]),
        ({"success_criteria": {f"c{n}": "Done." for n in range(21)}}, ["success_criteria", "21", "20"]),
        ({"success_criteria": {"has space": "Done."}}, ["'has space'"]),
        ({"success_criteria": {"x" * 65: "Done."}}, ["x" * 65, "64"]),
        ({"success_criteria": {"a": "x" * 1001}}, ["'a'", "1,001", "1,000"]),
        ({"success_criteria": [CHECK, CHECK]}, ["id", "'a'"]),
        ({"success_criteria": [CHECK | {"return_evidence": True}]}, ["'return_evidence'", "returnEvidence"]),
        ({"success_criteria": ["Done."]}, ["success_criteria", "{id: check}"]),
        ({"idempotency_key": ""}, ["idempotency_key", "empty"]),
        ({"idempotency_key": "k" * 256}, ["idempotency_key", "256", "255"]),
        ({"machine_id": []}, ["machine_id", "empty"]),
        ({"thinking_level": "max"}, ["thinking_level", "'max'", "xhigh"]),
        ({"on_approval": "approve"}, ["on_approval", "'approve'"]),
        ({"on_denied": "ignore"}, ["on_denied", "'ignore'"]),
        ({"retry_on": ["agent_eror"]}, ["retry_on", "'agent_error'"]),
        ({"retry_on": "Output Invalid"}, ["retry_on", "'output_invalid'"]),
        ({"retry_on": "timeout, criteria-not-met"}, ["retry_on", "'criteria_not_met'"]),
        ({"secret_inputs": {"pin": "1"}}, ["'pin'", "{{pin}}"]),
        (
            {"message": "{{a}}", "inputs": {"a": 1}, "secret_inputs": {"a": "x"}},
            ["'a'", " inputs", "secret_inputs"],
        ),
        ({"success_criteria": True}, ["success_criteria", "{id: check}"]),
        *(
            ({"multiple_outputs": True, "output_schema": schema}, [repr(name), "XCom"])
            for name in ("Invoice #", "Paid?", "a%20b", "", "a/../b", "sai_turn", "return_value")
            for schema in (
                {"properties": {name: {}}},
                {"$ref": "#/$defs/a", "$defs": {"a": {"required": [name]}}},
            )
        ),
        ({"approvers": []}, ["approvers", "empty"]),
        ({"safe_to_repeat": "False"}, ["safe_to_repeat", "'False'"]),
        ({"autonomous": "no"}, ["autonomous", "'no'"]),
        ({"multiple_outputs": True}, ["multiple_outputs", "output_schema"]),
        ({"poll_interval": 0}, ["poll_interval", "positive"]),
        ({"turn_timeout": None}, ["turn_timeout", "None"]),
    ],
)
def test_invalid_argument_fails_parsing_and_error_names_task(arguments, expected_values):
    with DAG("dag"), pytest.raises(SaiInvalidRequestError, match="'ask'") as raised:
        SaiStructuredTaskOperator(task_id="ask", **{"message": "Go."} | arguments)
    assert [value for value in expected_values if value not in str(raised.value)] == []


def test_boundary_values_and_runtime_values_are_accepted():
    with DAG("dag", user_defined_macros={"team": "ops"}) as dag:
        upstream = task(lambda: 1, task_id="upstream")()
        for index, arguments in enumerate(
            [
                {"message": "{{ ds }} {{team}} {% for x in [1] %}{{x}}{% endfor %} {{ ds | some_filter }}"},
                {
                    "message": "Go.",
                    "idempotency_key": "k" * 255,
                    "success_criteria": "x" * 4000,
                    "retry_on": ["portal_closed", "timeout"],
                },
                {"message": "Go.", "success_criteria": {f"{n:x>64}": "x" * 1000 for n in range(20)}},
                {
                    "message": "{{anything}}",
                    "inputs": upstream,
                    "machine_id": upstream,
                    "attachments": [upstream],
                },
                {"message": upstream, "inputs": {"a": upstream}, "thinking_level": "{{ params.level }}"},
            ]
        ):
            SaiStructuredTaskOperator(task_id=f"ask_{index}", **arguments)
    assert dag.get_task("upstream").downstream_task_ids == {"ask_3", "ask_4"}


@pytest.mark.filterwarnings("ignore:Task .* was never mapped")
def test_mapped_task_validates_partial_arguments():
    with DAG("dag"):
        SaiStructuredTaskOperator.partial(task_id="valid", message="{{a}}").expand(inputs=[{"a": 1}])
        with pytest.raises(SaiInvalidRequestError, match="RE2"):
            SaiStructuredTaskOperator.partial(task_id="invalid", output_schema={"pattern": "(?=a)"})


@pytest.mark.parametrize("kind", ["operator", "function"])
def test_expand_rejects_file_schema_without_download_to(kind):
    with DAG("dag"):
        if kind == "operator":
            partial = SaiStructuredTaskOperator.partial(task_id="ask", output_schema=SaiFile)
        else:
            partial = task.sai(lambda message: message, task_id="ask", output_schema=SaiFile)
        with pytest.raises(SaiInvalidRequestError, match="download_to"):
            partial.expand(message=["Go."])


def test_sensor_validates_arguments():
    with pytest.raises(SaiInvalidRequestError, match="turn_id"):
        SaiTurnSensor(task_id="sensor", turn_id="")


def test_parsing_opens_no_socket_reads_no_connection_and_imports_no_client():
    script = """
import sys
from airflow.sdk import DAG, Connection, task
del Connection.get
sys.addaudithook(lambda event, _: event == "socket.connect" and sys.exit("connected"))
from airflow_provider_sai import SaiSession, SaiStructuredTaskOperator, SaiTurnSensor
with DAG("dag"):
    SaiStructuredTaskOperator(task_id="ask", message="Go.", output_schema={"type": "object"})
    SaiTurnSensor(task_id="sensor", turn_id="turn")
    with SaiSession("session"):
        task.sai(lambda: "Go.", task_id="decorated")()
assert "airflow_provider_sai.execution.task_try" not in sys.modules
assert "airflow_provider_sai.client.client" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_task_is_validated_after_similar_task_passed_validation():
    schema, arguments = {"type": "object"}, {"message": "Pay {{a}}.", "inputs": {"a": 1}, "new_session": True}
    with DAG("dag"):
        SaiStructuredTaskOperator(task_id="first", output_schema=schema, **arguments)
        for index, overrides in enumerate([{"new_session": 1}, {"inputs": {"b": 1}}, {"inputs": {"a": [1]}}]):
            with pytest.raises(SaiInvalidRequestError):
                SaiStructuredTaskOperator(
                    task_id=f"changed_{index}", output_schema=schema, **arguments | overrides
                )
        schema["type"] = "thing"
        with pytest.raises(SaiInvalidRequestError):
            SaiStructuredTaskOperator(task_id="last", output_schema=schema, **arguments)
