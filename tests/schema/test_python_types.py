"""If ``output_schema`` is a Pydantic model, the model validates the values."""

import datetime
import math
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, RootModel, StringConstraints, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticCustomError

from airflow_provider_sai import SaiInvalidRequestError
from airflow_provider_sai.schema import build_output_schema

Price = Annotated[Decimal, Field(max_digits=5, decimal_places=2)]


def find_errors(annotation, value):
    return build_output_schema(create_model("Bill", value=annotation)).find_errors({"value": value})


@pytest.mark.parametrize(
    ("annotation", "valid", "invalid"),
    [
        (Decimal, "1E+3", "lots"),
        (Price, 19.99, 19.999),
        (Price | None, "19.99", "1234.5"),
        (dict[Price, int], {"1.5": 1}, {"x": 1}),
        (Annotated[Decimal, Field(multiple_of=Decimal("0.01"))], 123456789.99, 0.001),
        (Annotated[float, Field(multiple_of=0.01)], 19.99, 19.995),
        (datetime.date, "2026-09-04", "yesterday"),
        (datetime.datetime, "2026-09-04T09:30:00", 1_700_000_000),
        (datetime.datetime, "2026-09-04", "soon"),
        (datetime.time, "09:30", "noon"),
        (uuid.UUID, "0f8fad5bd9cb469fa16570867728950e", "0f8f"),
        (Annotated[str, Field(pattern=r"^\w+$")], "Zoë", "a b"),
        (Annotated[str, StringConstraints(strip_whitespace=True, max_length=3)], "EUR ", "EURO"),
        (set[int], [1, 1], ["1"]),
        (bool, True, "yes"),
    ],
    ids=str,
)
def test_value_is_valid_if_model_accepts_it_and_json_type_matches(annotation, valid, invalid):
    assert find_errors(annotation, valid) == []
    assert find_errors(annotation, invalid)[0].startswith("/value")


def test_generated_decimal_lookahead_is_not_sent(monkeypatch):
    string_schema = {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*\.?\d*$"}
    monkeypatch.setattr(
        GenerateJsonSchema, "decimal_schema", lambda *_: {"anyOf": [{"type": "number"}, string_schema]}
    )
    sent_schema = build_output_schema(create_model("Bill", total=Decimal)).json
    assert sent_schema["properties"]["total"]["anyOf"] == [{"type": "number"}, {"type": "string"}]


def test_sent_schema_equals_pydantic_json_schema():
    model = create_model("Bill", code=(str, Field("A", pattern="^[A-Z]$")), due=datetime.date)
    assert build_output_schema(model).json == model.model_json_schema()


def test_infinite_default_is_not_sent():
    sent_schema = build_output_schema(create_model("Bill", limit=(float, math.inf))).json
    assert sent_schema["properties"]["limit"] == {"title": "Limit", "type": "number"}


def test_user_defined_lookahead_is_rejected():
    class Bill(BaseModel, regex_engine="python-re"):
        code: str = Field(pattern="(?!x)")

    with pytest.raises(SaiInvalidRequestError, match=r"at \$.properties.code.pattern, which is not RE2"):
        build_output_schema(Bill)


@pytest.mark.parametrize("error_type", [KeyError, TypeError, ZeroDivisionError, RecursionError])
def test_validator_exception_is_reported_by_type_and_function(error_type):
    def look_up_account(value):
        raise error_type(value)

    assert find_errors(Annotated[str, AfterValidator(look_up_account)], "fig-Tree-77") == [
        f"/: a validator of Bill raised {error_type.__name__} in look_up_account()"
    ]


@pytest.mark.parametrize("value", ["fig-Tree-77", " fig\\Tree\n77 ", 4711, "a"])
@pytest.mark.parametrize("format_value", [str, repr, lambda value: str(value).strip().upper()])
@pytest.mark.parametrize("error_type", [ValueError, lambda text: PydanticCustomError("custom", text)])
def test_validator_message_is_reported_with_value_redacted(value, format_value, error_type):
    def reject_value(value):
        raise error_type(f"bad account <{format_value(value)}>")

    (line,) = find_errors(Annotated[str | int, AfterValidator(reject_value)], value)
    assert line.replace("'", "").replace(" ", "").endswith("badaccount<***>")


def test_builtin_pydantic_messages_contain_no_value():
    assert find_errors(uuid.UUID, "zig-Tree-77") == ["/value: Input should be a valid UUID"]
    assert find_errors(Annotated[int, Field(gt=0)], 0) == ["/value: Input should be greater than 0"]


class Sum(BaseModel):
    kind: Literal["sum"]
    of: Sum | Product | None = None


class Product(BaseModel):
    kind: Literal["product"]
    of: Sum | Product | None = None


class TaggedSum(BaseModel):
    kind: Literal["sum"]
    of: Annotated[TaggedSum | TaggedProduct, Field(discriminator="kind")] | None = None


class TaggedProduct(TaggedSum):
    kind: Literal["product"]


class NestedList(RootModel):
    root: list[NestedList]


def build_chain(depth, innermost):
    for _ in range(depth - 1):
        innermost = {"kind": "sum", "of": innermost}
    return innermost


def test_deeply_nested_output_is_validated_and_gets_defaults():
    schema, output = build_output_schema(TaggedSum), build_chain(200, {"kind": "product"})
    assert schema.find_errors(output) == []
    assert schema.apply_defaults(output) == build_chain(200, {"kind": "product", "of": None})
    lists = []
    for _ in range(199):
        lists = [lists]
    assert build_output_schema(NestedList).find_errors(lists) == []


def test_exponential_unions_fall_back_to_json_schema_validation(caplog):
    schema = build_output_schema(Sum)
    assert schema.apply_defaults(build_chain(8, {"kind": "sum"})) == build_chain(
        8, {"kind": "sum", "of": None}
    )
    deep_output = build_chain(200, {"kind": "sum"})
    assert (schema.find_errors(deep_output), schema.apply_defaults(deep_output)) == ([], deep_output)
    assert schema.find_errors(build_chain(200, {"kind": "neither"}))[0].startswith("/of: violates anyOf")
    assert "Give the unions a discriminator" in caplog.text
