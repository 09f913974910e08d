"""Inputs from the rows of a CSV file exported by Excel."""

import csv
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pytest
from airflow.sdk import DAG, task

from airflow_provider_sai import SaiHook, SaiInvalidRequestError, SaiStructuredTaskOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

pytestmark = pytest.mark.sai(turn_duration=0)

CSV_CONTENT = (
    "\ufeffvendor,Invoice No, amount ,note,Checked by,Größe (m²),,\r\n"
    'Acme,INV-1,19.99,"Rush, {{ please }}",,3,,\r\n'
    "Café Noir,INV-2,5.5,,,,,\r\n"
    "Globex,INV-3,,,,,,\r\n"
)
MESSAGE = "Pay {{vendor}} {{amount}} for {{Invoice_No}}.{% if note %} Note: {{note}}{% endif %}"


def read_pandas_strings(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False).to_dict("records")


def read_pandas_typed_values(path):
    # XCom rejects NaN, so empty cells are converted to None.
    return pd.read_csv(path).convert_dtypes().to_dict("records")


def read_csv_rows(path):
    with open(path, encoding="utf-8", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


def run_single_task(run_dag, **arguments):
    with DAG("single_task") as dag:
        SaiStructuredTaskOperator(task_id="pay", **arguments)
    return run_dag(dag)["pay"]


@pytest.mark.parametrize("read_rows", [read_pandas_strings, read_pandas_typed_values, read_csv_rows])
def test_unused_columns_and_empty_cells_are_not_sent(sai, run_dag, tmp_path, read_rows):
    (path := tmp_path / "bills.csv").write_bytes(CSV_CONTENT.encode())
    with DAG("bills") as dag:
        SaiStructuredTaskOperator.partial(
            task_id="pay", message=MESSAGE, map_index_template="{{ task.inputs.Checked_by }}"
        ).expand(inputs=task(read_rows)(str(path)))

    results = run_dag(dag).mapped("pay")

    assert [result.state for result in results] == ["success", "success", "failed"]
    assert "'amount'" in str(results[2].error)
    assert sorted(turn.message for turn in sai.turns) == [
        "Pay Acme 19.99 for INV-1. Note: Rush, {{ please }}",
        "Pay Café Noir 5.5 for INV-2.",
    ]
    assert {name for turn in sai.turns for name in turn.inputs} == {"vendor", "amount", "Invoice_No", "note"}


def test_decorated_function_can_return_entire_row_as_inputs(sai, run_dag):
    with DAG("decorated") as dag:

        @task.sai
        def pay(row):
            return "Pay {{vendor}} {{fee}}.", {**row, "fee": 2}

        pay.expand(row=[{"vendor": "Acme", "Unused column": [1]}])

    assert (run_dag(dag).errors, sai.turns[0].inputs) == ({}, {"vendor": "Acme", "fee": 2})


def test_secret_input_template_can_reference_row_input(sai, run_dag, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_ACME", '{"password": "tangerine-42"}')
    secret_inputs = {"password": "{{ conn.get(portal).password }}"}

    assert (
        run_single_task(
            run_dag, message="Use {{password}}.", inputs={"portal": "acme"}, secret_inputs=secret_inputs
        ).state
        == "success"
    )
    assert sai.turns[0].inputs == {"password": "tangerine-42"}


def test_result_of_callable_message_is_not_rendered(sai, run_dag):
    def build_message(context: Context, jinja_env):  # Context is undefined at run time.
        return f"In {context['dag'].dag_id}, pay {{{{vendor}}}} {{{{ 7 * 7 }}}}."

    assert (
        run_single_task(
            run_dag, message=build_message, inputs={"vendor": "Acme"}, machine_id=lambda context: "m1"
        ).state
        == "success"
    )
    assert sai.turns[0].message == "In single_task, pay Acme {{ 7 * 7 }}."


def test_numpy_and_pandas_scalars_are_converted_like_builtin_types(sai):
    inputs = {
        "a": np.bool_(True),
        "b": np.int32(7),
        "c": np.float32(0.1),
        "d": np.datetime64("2026-09-30"),
        "e": np.datetime64("2026-09-30T10:00", "ns"),
        "f": pd.Timestamp("2026-09-30 10:00"),
        "g": np.str_("x"),
    }

    SaiHook().send_message(
        " ".join(f"{{{{{name}}}}}" for name in inputs),
        inputs=inputs,
        autonomous=np.bool_(False),
        idempotency_key=np.int64(5),
    )

    assert sai.turns[0].message == "true 7 0.1 2026-09-30 2026-09-30T10:00:00 2026-09-30T10:00:00 x"
    with pytest.raises(SaiInvalidRequestError, match="timedelta"):
        SaiHook().send_message("{{a}}", inputs={"a": np.timedelta64(5, "ns")})
