"""How input values are converted to the text that is sent to the agent."""

import datetime
from decimal import Decimal
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import pytest
from airflow.sdk import literal

INPUT_SOURCES = {"literal": lambda value: literal(value), "jinja": lambda _: " {{ params.x }}\n"}
parametrize_input_source = pytest.mark.parametrize("source", INPUT_SOURCES)


def run_task_with_input(simulated_airflow, message, value, source="jinja", **arguments):
    simulated_airflow.extra_context["params"] = {"x": value}
    return simulated_airflow.run_task(message, inputs={"x": INPUT_SOURCES[source](value)}, **arguments)


@parametrize_input_source
@pytest.mark.parametrize(
    "zero", [0, 0.0, False, Decimal("0.00"), np.int64(0), np.float32(0), np.False_], ids=repr
)
def test_zero_is_falsy_in_condition(deferred_airflow, source, zero):
    run_task_with_input(deferred_airflow, "{% if x %}Pay.{% else %}Pay nothing.{% endif %}", zero, source)
    assert deferred_airflow.sai.turns[0].message == "Pay nothing."


@parametrize_input_source
@pytest.mark.parametrize(
    ("value", "expected_text"),
    [
        (Decimal("1200").normalize(), "1200"),
        (Decimal("1E-7"), "0.0000001"),
        (Decimal("19.90"), "19.90"),
        (1e21, "1" + "0" * 21),
        (2**60, str(2**60)),
        (datetime.datetime(2026, 9, 4, 8), "2026-09-04T08:00:00"),
    ],
)
def test_value_is_formatted_without_exponent_or_rounding(deferred_airflow, source, value, expected_text):
    run_task_with_input(deferred_airflow, "Pay {{x}}", value, source, success_criteria="Paid {{x}}")
    (turn,) = deferred_airflow.sai.turns
    assert turn.message == f"Pay {expected_text}"
    assert turn.options["success_criteria"][-1]["check"] == f"Paid {expected_text}"


def test_number_in_jinja_text_is_formatted_without_exponent(deferred_airflow):
    deferred_airflow.extra_context["params"] = {
        "x": Decimal("1200").normalize(),
        "path": PurePosixPath("/a/b"),
    }
    inputs = {"sum": "EUR {{ params.x }}", "path": "{{ params.path }}", "code": "{{ '007' }}"}
    deferred_airflow.run_task("{{ params.x }}, {{sum}}, {{path}}, {{code}}", inputs=inputs)
    assert deferred_airflow.sai.turns[0].message == "1200, EUR 1200, /a/b, 007"


NON_FINITE_VALUES = [
    Decimal("NaN"),
    Decimal("sNaN"),
    Decimal("Infinity"),
    float("nan"),
    pd.NaT,
    pd.NA,
    np.datetime64("NaT", "s"),
]


@parametrize_input_source
@pytest.mark.parametrize(
    "value", [*NON_FINITE_VALUES, None, ["a", "b"], ("a",), {"a": 1}, Decimal("1E+9999")], ids=repr
)
def test_non_scalar_or_non_finite_input_is_rejected_before_any_request(deferred_airflow, source, value):
    task = run_task_with_input(deferred_airflow, "Pay {{x}}", value, source, retries=1)
    assert (task.state, task.try_number, deferred_airflow.sai.count()) == ("failed", 1, 0)
    assert task.error.reason == "invalid_request"
    assert "'x'" in str(task.error)


@pytest.mark.parametrize("value", NON_FINITE_VALUES, ids=repr)
@pytest.mark.parametrize(
    "arguments",
    [{"message": "Pay {{ params.x }}"}, {"message": "{{x}}", "inputs": {"x": "EUR {{ params.x }}"}}],
)
def test_non_finite_value_in_jinja_text_is_rejected(deferred_airflow, value, arguments):
    deferred_airflow.extra_context["params"] = {"x": value}
    task = deferred_airflow.run_task(**arguments)
    assert (task.error.reason, deferred_airflow.sai.turns) == ("invalid_request", [])
    assert str(value) in str(task.error)


def test_replay_compares_formatted_input_values(deferred_airflow):
    def run_payment(amount):
        return deferred_airflow.run_task("Pay {{x}}", inputs={"x": amount}, idempotency_key="pay/7")

    assert [run_payment(amount).state for amount in ("12", 12, 12.0, Decimal(12))] == ["success"] * 4
    assert [run_payment(amount).error.reason for amount in ("012", 12.5, True)] == ["key_conflict"] * 3
