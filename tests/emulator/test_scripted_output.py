"""Pydantic models in a scripted output are serialized to match their validation schema."""

import datetime
from decimal import Decimal
from typing import Annotated

import pydantic
from pydantic import AliasChoices, AliasPath, BaseModel, Field, PlainSerializer, PlainValidator
from pydantic.alias_generators import to_camel

from airflow_provider_sai.schema import build_output_schema


class Iban:
    def __init__(self, text):
        self.text = text


@pydantic.dataclasses.dataclass
class Tax:
    rate: int = Field(validation_alias="Rate")


class LineItem(BaseModel, alias_generator=to_camel, extra="allow"):
    unit_price: Decimal
    tax: Tax


class Bill(BaseModel, extra="forbid"):
    number: str = Field(alias="Invoice #")
    vendor: str = Field(validation_alias="Vendor", serialization_alias="supplier")
    total: int = Field(validation_alias=AliasChoices(AliasPath("sums", 0), "Total"))
    due: Annotated[datetime.date, PlainSerializer(lambda day: f"{day:%d/%m/%Y}")] = Field(
        serialization_alias="by"
    )
    iban: Annotated[Iban, PlainValidator(Iban, str), PlainSerializer(lambda iban: iban.text)]
    lines: pydantic.RootModel[dict[str, list[LineItem]]]

    @pydantic.computed_field
    def gross(self) -> int:
        return self.total * 2


BILL_JSON = {
    "Invoice #": "A-1",
    "Vendor": "Acme",
    "Total": 3,
    "due": "2026-09-04",
    "iban": "DE02",
    "lines": {"goods": [{"unitPrice": "1.50", "tax": {"Rate": 19}, "extra_field": True}]},
}


def get_scripted_output(api, output):
    api.sai.script(output=output, duration=0)
    return api.get_turn(api.start_turn()[0])["output"]


def test_scripted_model_is_valid_against_its_schema(api):
    output = get_scripted_output(api, Bill.model_validate(BILL_JSON))
    assert output == BILL_JSON
    assert build_output_schema(Bill).find_errors(output) == []


def test_model_nested_in_plain_data_uses_validation_aliases(api):
    assert get_scripted_output(api, {"bills": (Bill.model_validate(BILL_JSON),)}) == {"bills": [BILL_JSON]}
