"""Local validation of the output against output_schema, tested through a complete task."""

import re
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, field_validator

from airflow_provider_sai import SaiInvalidRequestError, SaiTaskFailedError
from tests.tasks.assertions import assert_error_contains

LETTER_KEYS_SCHEMA = {"patternProperties": {r"^\p{L}+$": {"type": "integer"}}}


class Bill(BaseModel):
    total: Decimal = Field(max_digits=6, decimal_places=2)
    currency: str

    @field_validator("currency")
    @classmethod
    def validate_currency(cls, currency):
        return currency if {"EUR": 1}[currency] else None


def build_object_schema(value_schema):
    return {"type": "object", "properties": {"value": value_schema}, "required": ["value"]}


@pytest.mark.parametrize(
    ("value_schema", "valid", "invalid", "expected_pattern"),
    [
        ({"type": "string", "format": "date"}, "2026-09-04", "yesterday", "format.*date|date.*format"),
        ({"multipleOf": 0.01}, 19.99, 19.999, r"multiple.*0\.01"),
        (LETTER_KEYS_SCHEMA, {"Zoë": 1}, {"Zoë": "one"}, "type.*integer"),
        (LETTER_KEYS_SCHEMA | {"additionalProperties": False}, {"Zoë": 1}, {"R2": 1}, "R2"),
        (LETTER_KEYS_SCHEMA | {"unevaluatedProperties": False}, {"Zoë": 1}, {"R2": 1}, "R2"),
        ({"type": "string", "nullable": True}, None, 1, "type.*string"),
        ({"items": [{"type": "string"}], "additionalItems": False}, ["a"], ["a", 1], "/value/1"),
        ({"dependencies": {"iban": ["bic"]}}, {"iban": 1, "bic": 2}, {"iban": 1}, "dependenc"),
    ],
    ids=str,
)
def test_valid_output_succeeds_and_invalid_output_fails(
    simulated_airflow, value_schema, valid, invalid, expected_pattern
):
    simulated_airflow.sai.script(output={"value": valid})
    simulated_airflow.sai.script(output={"value": invalid})
    valid_task = simulated_airflow.run_task(output_schema=build_object_schema(value_schema))
    assert (valid_task.state, valid_task.output) == ("success", {"value": valid})
    invalid_task = simulated_airflow.run_task(output_schema=build_object_schema(value_schema))
    assert (invalid_task.state, invalid_task.xcom["sai_turn"]["reason"]) == ("failed", "output_invalid")
    assert re.search(expected_pattern, " ".join(invalid_task.xcom["sai_turn"]["output_errors"]))
    assert re.search(expected_pattern, str(invalid_task.error))


@pytest.mark.parametrize("total", [19.99, "19.99"])
def test_model_with_decimal_field_accepts_number_and_string(simulated_airflow, total):
    simulated_airflow.sai.script(output={"total": total, "currency": "EUR"})
    assert simulated_airflow.run_task(output_schema=Bill).output == {"total": total, "currency": "EUR"}


def test_validator_key_error_fails_task_without_retry_and_names_validator(simulated_airflow):
    simulated_airflow.sai.script(output={"total": 1, "currency": "XXX"})
    task = simulated_airflow.run_task(output_schema=Bill, retries=2)
    assert (task.state, task.try_number, task.xcom["sai_turn"]["reason"]) == ("failed", 1, "output_invalid")
    assert isinstance(task.error, SaiTaskFailedError)
    assert_error_contains(task, "KeyError", "validate_currency()")


EXPONENTIAL_DEFINITIONS = {
    f"d{depth}": {"allOf": [{"$ref": f"#/$defs/d{depth + 1}"}] * 2} for depth in range(40)
} | {"d40": {}}


@pytest.mark.parametrize(
    ("schema", "expected_pattern"),
    [
        (build_object_schema({"$ref": "#/properties/value"}), r"loop of references at \$.properties.value"),
        ({"$ref": "#/$defs/d0", "$defs": EXPONENTIAL_DEFINITIONS}, "references multiply"),
        (
            build_object_schema({"pattern": "[z-a]"}),
            r"\$.properties.value.pattern.*invalid character class range: z-a",
        ),
    ],
    ids=["loop", "exponential", "pattern"],
)
def test_unusable_schema_is_rejected_before_submission(simulated_airflow, schema, expected_pattern):
    with pytest.raises(SaiInvalidRequestError, match=expected_pattern):
        simulated_airflow.run_task(output_schema=schema)
    assert not simulated_airflow.sai.turns
