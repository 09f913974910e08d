"""An empty input can be used in a template condition, but is never sent to the agent."""

import math

import pandas as pd
import pytest
from airflow.sdk import literal

from airflow_provider_sai import SaiInvalidRequestError
from tests.tasks.assertions import assert_error_contains

EMPTY_VALUES = [None, math.nan, pd.NA, pd.NaT, "", " "]


@pytest.mark.parametrize("value", EMPTY_VALUES, ids=repr)
@pytest.mark.parametrize(
    "message",
    [
        "Pay{% if note %} {{note}}{% endif %}.",
        "Pay{% if note is not none %} {{note}}{% endif %}.",
        "Pay{% if note != '' %} {{note}}{% endif %}.",
        "Pay{{ note or '.' }}",
        "Pay{{ note | default('.') }}",
    ],
)
def test_empty_input_is_allowed_in_condition(deferred_airflow, message, value):
    assert deferred_airflow.run_task(message, inputs=literal({"note": value})).state == "success"
    assert deferred_airflow.sai.turns[0].message == "Pay."


@pytest.mark.parametrize("value", [None, math.nan, ""], ids=repr)
@pytest.mark.parametrize(
    "arguments",
    [
        {"message": "Pay {{note}}."},
        {"message": literal("Pay {{note}}.")},
        {"message": "Pay {{ note | upper }}."},
        {"message": "Pay {{ note | int }}."},
        {"message": "Pay {{ 'a' ~ note }}."},
        {"message": "Pay {{ '%.2f' | format(note) }}."},
        {"message": "Pay {{ [note] | join }}."},
        {"message": "Pay {{ [note] }}."},
        {"message": "{% if note > 100 %}Ask first. {% endif %}Pay."},
        {"success_criteria": "{{note}} is paid."},
        {"idempotency_key": "pay/{{note}}"},
        {"idempotency_key": literal("pay/{{note}}")},
    ],
    ids=str,
)
def test_empty_input_is_rejected_when_its_value_is_used(deferred_airflow, arguments, value):
    task = deferred_airflow.run_task(inputs=literal({"note": value}), **arguments)

    assert (task.error.reason, deferred_airflow.sai.turns) == ("invalid_request", [])


def test_literal_none_is_allowed_in_condition_and_otherwise_rejected_at_parse_time(deferred_airflow):
    task = deferred_airflow.run_task("Pay{% if note %} {{note}}{% endif %}.", inputs={"note": None})
    assert task.state == "success"
    with pytest.raises(SaiInvalidRequestError, match=r"'note'.*None"):
        deferred_airflow.start_task("Pay {{note}}.", inputs={"note": None})


def test_unused_columns_are_logged_once_for_queued_task(simulated_airflow):
    simulated_airflow.start_task()
    task = simulated_airflow.run_task(
        "Pay {{vendor}}.", inputs=literal({"vendor": "Acme", "Checked by": "x", None: ["extra"]})
    )

    [line] = task.log.find_lines("Checked_by")
    assert "Checked_by, None" in line
    assert "vendor" not in line


def test_columns_with_same_normalized_name_are_rejected_when_used(deferred_airflow):
    task = deferred_airflow.run_task("Pay {{net_total}}.", inputs=literal({"net total": 1, "net-total": 2}))

    assert task.error.reason == "invalid_request"
    assert_error_contains(task, "columns", "'net_total'")
