"""Airflow's steps around ``execute`` must not lose a result, leak a secret or start another turn."""

import inspect
import math
from datetime import timedelta
from unittest import mock

import pytest
from airflow.sdk import DAG, Asset, BaseOperator, RetryDecision, RetryPolicy, Variable, task
from airflow.sdk.configuration import conf as worker_conf
from airflow.sdk.execution_time import task_runner

from airflow_provider_sai import SaiStructuredTaskOperator as Sai
from airflow_provider_sai import version_compat
from airflow_provider_sai._airflow import runtime
from airflow_provider_sai.testing import Ask
from airflow_provider_sai.testing.dag_test.internals import import_airflow_internals

pytestmark = pytest.mark.sai(turn_duration=0)


@pytest.mark.parametrize("deferrable", [True, False])
def test_denied_turn_emits_no_asset_event_in_original_run_or_replay(sai, run_dag, deferrable):
    sai.script(approvals=[Ask("Refund?")])
    with DAG("refund") as dag:
        Sai(
            task_id="refund",
            message="Refund.",
            idempotency_key="7",
            outlets=[Asset("refunds")],
            deferrable=deferrable,
        )

    runs = [run_dag(dag, answers="no") for _ in range(2)]

    assert [(run["refund"].error.reason, run.assets) for run in runs] == [("denied", [])] * 2


def test_turn_that_succeeded_despite_denial_also_fails_on_replay(sai, run_dag):
    sai.script(approvals=[Ask("Refund?")])

    def deny_after_turn_ends(_):
        sai.finish_turn(sai.turns[0].id)
        return "no"

    with DAG("refund") as dag:
        Sai(task_id="refund", message="Refund.", idempotency_key="7", on_approval=deny_after_turn_ends)

    assert [run_dag(dag)["refund"].error.reason for _ in range(2)] == ["denied", "denied"]
    assert [turn.status for turn in sai.turns] == ["succeeded"]


def test_finished_turn_is_delivered_despite_skip_if_and_missing_variable(sai, run_dag, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_JOB", "it")
    sai.add_request_callback(
        lambda request, _: request.endpoint == "turn" and monkeypatch.delenv("AIRFLOW_VAR_JOB", False)
    )

    @task.skip_if(lambda _: bool(sai.turns))
    @task.sai(success_criteria="Did {{ var.value.job }}.")
    def work():
        return f"Do {Variable.get('job')}."

    with DAG("work") as dag:
        work()

    assert run_dag(dag)["work"].output == sai.turns[0].output
    assert Variable.get("job", None) is None


@pytest.mark.parametrize("kind", ["operator", "function"])
def test_mapped_task_completes_after_upstream_xcom_is_deleted(sai, run_dag, kind):
    def delete_xcom(request, _):
        if request.endpoint == "turn":
            internals = import_airflow_internals()
            with internals.create_session() as session:
                table = "xcom_v2" if version_compat.CAN_REPLACE_REQUIRED_ACTION else "xcom"
                session.connection().exec_driver_sql(f"DELETE FROM {table} WHERE value LIKE '%Acme%'")

    sai.add_request_callback(delete_xcom)
    with DAG("work") as dag:
        rows = task(lambda: [{"vendor": "Acme"}], task_id="rows")()
        if kind == "operator":
            Sai.partial(
                task_id="work", message="{{vendor}}", map_index_template="{{ task.inputs.vendor }}"
            ).expand(inputs=rows)
        else:
            task.sai(lambda row: row["vendor"], task_id="work").expand(row=rows)

    run = run_dag(dag)

    assert (run["rows"].output, run.mapped("work")[0].output) == (None, sai.turns[0].output)


def build_dag_mapped_over_output():
    with DAG("rows") as dag:
        rows = Sai(task_id="rows", message="List.", output_schema={"type": ["array", "string", "null"]})
        task(lambda row: row, task_id="each").expand(row=rows.output)
    return dag


@pytest.mark.parametrize(
    ("output", "expected_message"),
    [(list(range(1025)), "1,025 items"), ("none", "list or object"), (None, "list or object")],
)
def test_unmappable_output_fails_with_output_undeliverable(sai, run_dag, output, expected_message):
    sai.script(output=output)

    error = run_dag(build_dag_mapped_over_output())["rows"].error

    assert (error.reason, error.turn.output) == ("output_undeliverable", output)
    assert expected_message in str(error)


def test_output_is_delivered_if_only_worker_has_lower_max_map_length(sai, run_dag, mocker):
    sai.script(output=[1, 2])
    getint = worker_conf.getint
    mocker.patch.object(
        worker_conf,
        "getint",
        lambda *args, **kwargs: 1 if args == ("core", "max_map_length") else getint(*args, **kwargs),
    )

    assert [result.output for result in run_dag(build_dag_mapped_over_output()).mapped("each")] == [1, 2]


@pytest.mark.parametrize("kind", ["operator", "function"])
def test_mapped_task_with_idempotency_key_does_not_inherit_safe_to_repeat(sai, run_dag, kind):
    sai.script(fail="agent_error")
    with DAG("pay", default_args={"safe_to_repeat": True, "retries": 1}) as dag:
        if kind == "operator":
            Sai.partial(task_id="pay", message="Pay.").expand(idempotency_key=["7"])
        else:
            task.sai(lambda number: "Pay.", task_id="pay", idempotency_key="{{ number }}").expand(
                number=["7"]
            )

    assert (run_dag(dag).state, len(sai.turns)) == ("failed", 1)


def test_rendered_fields_contain_no_secrets(sai, run_dag, mocker):
    serialize_spy = mocker.spy(task_runner, "_serialize_rendered_fields")
    with DAG("sign_in") as dag:
        pin = task(lambda: 4711, task_id="pin")()
        Sai(
            task_id="sign_in",
            message="{{pin}} {{ p | upper }} {{ password | trim }} {{password}} {{user}}",
            inputs={"password": 98765, "user": "ops"},
            secret_inputs={"pin": pin, "p": "canary"},
            success_criteria={"in": "Typed {{pin}}."},
        )

    assert run_dag(dag).succeeded
    assert sai.turns[0].message == "4711 CANARY 98765 98765 ops"
    assert serialize_spy.spy_return["inputs"] == {"password": "***", "user": "ops"}
    assert [
        secret
        for secret in ("4711", "canary", "98765")
        if secret in str(serialize_spy.spy_return_list).lower()
    ] == []


def test_rendering_fails_if_airflow_renames_from_mapped_attribute(sai, run_dag, mocker):
    get_attribute = BaseOperator.__getattribute__

    def get_attribute_except_from_mapped(operator, name):
        if (
            name == "_BaseOperator__from_mapped"
            and "airflow_provider_sai" in inspect.currentframe().f_back.f_code.co_filename
        ):
            raise AttributeError(name)
        return get_attribute(operator, name)

    with DAG("mapped") as dag:
        rows = task(lambda: [{"message": "{{ conn.sai_default.password }}"}], task_id="rows")()
        Sai.partial(task_id="work").expand_kwargs(rows)
    mocker.patch.object(Sai, "__getattribute__", get_attribute_except_from_mapped)

    run = run_dag(dag)

    assert (run.state, sai.count()) == ("failed", 0)
    assert "Upgrade airflow-provider-sai" in str(run.mapped("work")[0].error)


class ConstantRetryPolicy(RetryPolicy):
    def __init__(self, decision):
        self.decision = decision

    def evaluate(self, **_):
        return self.decision


def build_dag_with_retry_policy(decision, **arguments):
    with DAG("pay") as dag:
        Sai(
            task_id="pay",
            message="Pay.",
            retry_policy=ConstantRetryPolicy(decision),
            **{"retries": 2} | arguments,
        )
    return dag


@pytest.mark.parametrize(
    ("decision", "reason", "expected_turn_count"),
    [
        (RetryDecision.retry(timedelta(0)), "agent_error", 1),
        (RetryDecision.retry(timedelta(0)), "machine_unavailable", 2),
        (RetryDecision.fail(), "machine_unavailable", 1),
    ],
)
def test_retry_policy_can_prevent_retry_but_cannot_add_turn(
    sai, run_dag, decision, reason, expected_turn_count
):
    sai.script(fail=reason)
    run_dag(build_dag_with_retry_policy(decision))
    assert len(sai.turns) == expected_turn_count
    assert sai.turns[0].reason_code == reason


@pytest.mark.skipif(
    not hasattr(RetryDecision, "reschedule"), reason="Airflow 3.3 can't reschedule from a policy"
)
def test_rescheduling_policy_cannot_exceed_turn_count_allowed_by_retries(sai, run_dag):
    sai.script(fail="agent_error", times=5)
    run = run_dag(
        build_dag_with_retry_policy(
            RetryDecision.reschedule(timedelta(0), max_reschedules=3), retries=1, safe_to_repeat=True
        )
    )
    assert (run.state, len(sai.turns)) == ("failed", 2)


def test_policy_that_prevents_retry_aborts_running_turn(sai, run_dag):
    sai.script(duration=math.inf, approvals=[Ask("Pay?")])
    with mock.patch.object(runtime, "open_required_action", side_effect=ConnectionError):
        run = run_dag(build_dag_with_retry_policy(RetryDecision.fail()), answers=[None])
    assert (run.state, run["pay"].tries, sai.turns[0].aborted) == ("failed", 1, True)
