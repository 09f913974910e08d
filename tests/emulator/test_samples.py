import datetime
import enum
import uuid
from decimal import Decimal
from typing import Literal

import jsonschema
import pydantic
import pytest
from pydantic import Field

from airflow_provider_sai.schema import build_output_schema


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class LineItem(pydantic.BaseModel):
    kind: Literal["line"]
    price: Decimal
    share: float = Field(gt=0, lt=1)
    colour: Colour


class Note(pydantic.BaseModel):
    kind: Literal["note"]
    text: str | None = Field(max_length=4)


class Order(pydantic.BaseModel):
    id: uuid.UUID
    link: pydantic.HttpUrl
    placed: datetime.datetime
    tags: set[str] = Field(min_length=3)
    corner: tuple[int, str]
    totals: dict[str, float]
    first: LineItem | Note = Field(discriminator="kind")
    notes: list[Note]
    parent: Order | None
    children: list[Order]


def run_turn_with_schema(api, schema):
    api.sai.script(duration=0)
    return api.get_turn(api.start_turn(options={"output_schema": schema})[0])


@pytest.mark.parametrize(
    "subschema",
    [
        *(
            {"type": type_name}
            for type_name in ("string", "integer", "number", "boolean", "null", "array", "object")
        ),
        *({"type": "string", "format": name} for name in ("date", "email", "uuid", "ipv4", "ipv6")),
        *(
            {"type": "string", "pattern": pattern}
            for pattern in (
                r"^INV-\d{4,}$",
                r"^[A-Z]{3}$",
                r"^(EUR|USD) \d+\.\d\d$",
                r"^[^\s@]+@\w+\.io$",
                "^[é-ë]+$",
            )
        ),
        {"type": "string", "pattern": "^[a-f]+$", "minLength": 12, "maxLength": 12},
        {"type": "string", "minLength": 40},
        {"type": "integer", "exclusiveMinimum": 5, "exclusiveMaximum": 7},
        {"type": "integer", "maximum": -3, "multipleOf": 7},
        {"type": "number", "minimum": 0.1, "maximum": 0.2},
        {"type": "number", "multipleOf": 0.01, "minimum": 1000},
        {"type": "array", "items": {"type": "integer", "minimum": 2020}, "minItems": 5, "uniqueItems": True},
        {"type": "array", "items": {"type": "string"}, "maxItems": 1},
        {"type": "array", "prefixItems": [{"const": 1}, {"enum": ["a", "b"]}], "items": False},
        {"type": "object", "minProperties": 2, "additionalProperties": {"type": "boolean"}},
        {
            "allOf": [
                {"required": ["a"], "properties": {"a": {"type": "integer"}}},
                {"properties": {"a": {"minimum": 9}}},
            ]
        },
        {"oneOf": [{"type": "integer"}, {"type": "number"}]},
    ],
    ids=str,
)
def test_sample_is_valid_against_schema(api, subschema):
    schema = {"type": "object", "properties": {"value": subschema}, "required": ["value"]}
    record = run_turn_with_schema(api, schema)
    assert record["status"] == "succeeded", record["output_errors"]
    jsonschema.validate(record["output"], schema, format_checker=jsonschema.FormatChecker())


def test_sample_is_valid_for_source_pydantic_model(api):
    record = run_turn_with_schema(api, build_output_schema(Order).json)
    assert record["status"] == "succeeded", record["output_errors"]
    assert [note.kind for note in Order.model_validate(record["output"]).notes] == ["note", "note"]


class TreeNode(pydantic.BaseModel, frozen=True):
    children: frozenset[TreeNode] = frozenset()


class Account(pydantic.BaseModel, frozen=True):
    code: str
    children: frozenset[Account]


LETTER_KEYS_SCHEMA = {"patternProperties": {r"^\p{L}+$": {"type": "integer"}}}
DRAFT_7_URI = "http://json-schema.org/draft-07/schema#"


@pytest.mark.parametrize(
    "source",
    [
        TreeNode,
        Account,
        Order,
        {"items": {"items": {"type": "integer"}}, "minItems": 3, "uniqueItems": True},
        {"type": "number", "multipleOf": 0.01, "minimum": 19.985, "maximum": 19.995},
        {"type": "integer", "multipleOf": 0.3, "minimum": 1},
        {"type": "number", "multipleOf": 1e-300, "minimum": 1e308},
        {"type": "string", "nullable": True, "enum": [None]},
        {
            "items": [{"type": "integer"}, {"$ref": "#/items/0"}],
            "additionalItems": {"const": 1},
            "minItems": 3,
        },
        {"properties": {"a": {}, "b": {}}, "dependencies": {"a": {"required": ["b"]}, "b": ["a"]}},
        {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 0, "exclusiveMinimum": True},
        LETTER_KEYS_SCHEMA | {"required": ["Zoë"], "additionalProperties": False},
        LETTER_KEYS_SCHEMA | {"minProperties": 2, "unevaluatedProperties": False},
        {"properties": {"a": LETTER_KEYS_SCHEMA | {"$schema": DRAFT_7_URI, "$id": "https://example.com/a"}}},
        {"$ref": "#/components/a", "components": {"a": LETTER_KEYS_SCHEMA}},
        {"type": "object", "propertyNames": {"pattern": "^[A-Z]{3}$"}, "minProperties": 2},
        *(
            {"type": "string", "pattern": pattern}
            for pattern in (
                r"^\p{Greek}{2}\pN[[:upper:]]\z",
                r"(?i)^(?P<code>ab|cd)+?\b-(?:\x41|\x{e9}){2,}\Q.*\E$",
                r"^[]x][^]]\101a{,2}$",
            )
        ),
    ],
    ids=str,
)
def test_sample_passes_provider_validation_and_is_deterministic(api, source):
    schema = build_output_schema(source)
    first, second = run_turn_with_schema(api, schema.json), run_turn_with_schema(api, schema.json)
    assert first["status"] == "succeeded", first["output_errors"]
    assert schema.find_errors(first["output"]) == []
    assert first["output"] == second["output"]


def test_sample_ignores_keywords_that_declared_draft_lacks(api):
    schema = {"$schema": DRAFT_7_URI, "prefixItems": [{"$ref": "#/missing"}], "items": {"type": "integer"}}
    assert run_turn_with_schema(api, schema)["output"] == [1, 2]


def test_date_pattern_generates_valid_dates(api):
    output = run_turn_with_schema(api, {"items": {"type": "string", "pattern": r"^\d{4}-\d{2}-\d{2}$"}})[
        "output"
    ]
    assert [datetime.date.fromisoformat(text).day for text in output] == [1, 2]


def test_re2_specific_pattern_generates_matching_string(api):
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "string",
        "pattern": r"^\p{Lu}{2}\z",
    }
    assert run_turn_with_schema(api, schema)["output"] == "AA"


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "not": {"type": "string"}},
        {"$ref": "#"},
        {"properties": {"next": {"$ref": "#"}}, "required": ["next"]},
        {"type": "array", "minItems": 10**9},
        {"type": "string", "minLength": 10**12},
        {"type": "string", "pattern": "^((a{10}){10}){10}$", "maxLength": 3},
        {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "uniqueItems": True},
        {"allOf": [{"$ref": "#"}, {"$ref": "#"}]},
        {"anyOf": [{"$ref": "#"}]},
        {"not": {"$ref": "#"}},
    ],
    ids=str,
)
def test_unsatisfiable_schema_fails_turn_with_remediation(api, schema):
    record = run_turn_with_schema(api, schema)
    assert (record["reason_code"], record["output"]) == ("output_invalid", None)
    assert "sai.script(output=" in record["raw_answer"]
