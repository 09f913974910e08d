"""A model's omitted defaults are applied, and the values from Sai are unchanged."""

import collections
import dataclasses
import datetime
import math
import uuid
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple, TypedDict

import pydantic
import pytest
from pydantic import AfterValidator, AliasChoices, AliasPath, BaseModel, Field, RootModel, create_model

from airflow_provider_sai.schema import build_output_schema


class Money(BaseModel, frozen=True):
    amount: int
    currency: str = "EUR"


class Cash(BaseModel):
    kind: Literal["cash"]
    till: int = 1


class Card(BaseModel):
    kind: Literal["card"]
    network: str = "visa"


class OptionalNote(BaseModel):
    note: str = ""


@dataclasses.dataclass
class MoneyDataclass:
    amount: int
    currency: str = "EUR"


class MoneyDict(TypedDict):
    money: Money


class Pair(NamedTuple):
    label: str
    money: Money


WITHOUT_DEFAULT, WITH_DEFAULT = {"amount": 1}, {"amount": 1, "currency": "EUR"}


def validate_and_apply_defaults(model, output):
    schema = build_output_schema(model)
    assert schema.find_errors(output) == []
    return schema.apply_defaults(output)


@pytest.mark.parametrize(
    ("annotation", "output", "expected"),
    [
        (Money, WITHOUT_DEFAULT, WITH_DEFAULT),
        (Money | None, None, None),
        (
            list[Money],
            [WITHOUT_DEFAULT, {"amount": 2, "currency": "USD"}],
            [WITH_DEFAULT, {"amount": 2, "currency": "USD"}],
        ),
        (Sequence[Money], [WITHOUT_DEFAULT], [WITH_DEFAULT]),
        (collections.deque[Money], [WITHOUT_DEFAULT], [WITH_DEFAULT]),
        (frozenset[Money], [WITHOUT_DEFAULT], [WITH_DEFAULT]),
        (tuple[int, Money], [1, WITHOUT_DEFAULT], [1, WITH_DEFAULT]),
        (tuple[Money, ...], [WITHOUT_DEFAULT, WITHOUT_DEFAULT], [WITH_DEFAULT, WITH_DEFAULT]),
        (dict[int, Money], {"01": WITHOUT_DEFAULT}, {"01": WITH_DEFAULT}),
        (collections.OrderedDict[str, Money], {"a": WITHOUT_DEFAULT}, {"a": WITH_DEFAULT}),
        (MoneyDataclass, WITHOUT_DEFAULT, WITH_DEFAULT),
        (MoneyDict, {"money": WITHOUT_DEFAULT}, {"money": WITH_DEFAULT}),
        (Pair, ["a", WITHOUT_DEFAULT], ["a", WITH_DEFAULT]),
        (RootModel[list[Money]], [WITHOUT_DEFAULT], [WITH_DEFAULT]),
        (OptionalNote | Money, WITHOUT_DEFAULT, WITH_DEFAULT),
        (list[Cash] | list[Money], [WITHOUT_DEFAULT], [WITH_DEFAULT]),
        (
            Annotated[Cash | Card, Field(discriminator="kind")],
            {"kind": "card"},
            {"kind": "card", "network": "visa"},
        ),
        (
            Annotated[list[Cash | Money], AfterValidator(lambda items: items[::-1])],
            [{"kind": "cash"}, WITHOUT_DEFAULT],
            [{"kind": "cash", "till": 1}, WITH_DEFAULT],
        ),
    ],
)
def test_defaults_are_applied_at_every_depth(annotation, output, expected):
    assert validate_and_apply_defaults(create_model("Outer", value=annotation), {"value": output}) == {
        "value": expected
    }


def test_defaults_are_plain_json_under_schema_property_names():
    class Address(BaseModel):
        post_code: str = Field("N1", validation_alias="postCode", serialization_alias="zip")

    class Bill(BaseModel):
        net: int
        gross: int = Field(default_factory=lambda fields: fields["net"] * 2)
        fee: Decimal = Field(Decimal("1.50"), alias="Fee")
        due: datetime.date = Field(datetime.date(2026, 9, 4), validation_alias=AliasChoices("Due", "by"))
        id: uuid.UUID = Field(default_factory=lambda: uuid.UUID(int=0), serialization_alias="ID")
        addresses: list[Address] = [Address()]

    output = validate_and_apply_defaults(Bill, {"net": 2})
    assert output == {
        "net": 2,
        "gross": 4,
        "Fee": "1.50",
        "Due": "2026-09-04",
        "id": str(uuid.UUID(int=0)),
        "addresses": [{"postCode": "N1"}],
    }
    assert output.keys() == build_output_schema(Bill).json["properties"].keys()


@pytest.mark.parametrize("output", [{"ccy": "USD"}, {"currency": "USD"}, {"units": ["USD"]}])
def test_default_does_not_override_value_under_alias(output):
    class Price(BaseModel, populate_by_name=True):
        currency: str = Field("EUR", validation_alias=AliasChoices("Currency", "ccy", AliasPath("units", 0)))

    assert validate_and_apply_defaults(Price, output) == output


def test_output_values_are_not_transformed_or_mutated():
    class Bill(BaseModel):
        vendor: Annotated[str, AfterValidator(str.upper), pydantic.PlainSerializer(len)]
        total: Decimal
        paid: bool = False

    output = {"vendor": "acme", "total": 19.99, "extra": [1]}
    assert validate_and_apply_defaults(Bill, output) == {
        "vendor": "acme",
        "total": 19.99,
        "extra": [1],
        "paid": False,
    }
    assert "paid" not in output


def test_non_serializable_default_is_omitted():
    class Login(BaseModel):
        password: pydantic.SecretStr = Field(default_factory=lambda: pydantic.SecretStr("fig"))
        limit: float = Field(default_factory=lambda: math.inf)
        tries: int = 3

    assert validate_and_apply_defaults(Login, {}) == {"tries": 3}


def test_dict_schema_defaults_are_not_applied():
    assert validate_and_apply_defaults({"properties": {"currency": {"default": "EUR"}}}, {}) == {}
