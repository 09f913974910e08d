"""Which schemas are accepted as ``output_schema``."""

import json

import pytest
from pydantic import BaseModel

from airflow_provider_sai import SaiInvalidRequestError
from airflow_provider_sai.schema import build_output_schema


def build_schema_of_size(byte_count):
    return {"description": "x" * (byte_count - len('{"description":""}'))}


def test_size_limit_is_32768_bytes():
    assert build_output_schema(build_schema_of_size(32_768)).find_errors({}) == []
    with pytest.raises(SaiInvalidRequestError, match="32,769 bytes"):
        build_output_schema(build_schema_of_size(32_769))


@pytest.mark.parametrize("pattern", [r"(?=a)", r"(?<!a)b", r"(a)\1", "("])
@pytest.mark.parametrize(
    "build_schema",
    [
        lambda pattern: {"properties": {"a": {"items": {"pattern": pattern}}}},
        lambda pattern: {"patternProperties": {pattern: {}}},
        lambda pattern: {"$defs": {"a": {"anyOf": [{"pattern": pattern}]}}},
    ],
)
def test_non_re2_pattern_is_rejected_in_any_subschema(pattern, build_schema):
    with pytest.raises(SaiInvalidRequestError, match="not RE2"):
        build_output_schema(build_schema(pattern))


def test_property_or_example_named_pattern_is_not_compiled():
    schema = {"properties": {"pattern": {"type": "string"}, "$ref": {}}, "examples": [{"pattern": "(?=a)"}]}
    assert build_output_schema(schema).find_errors({"pattern": "(?=a)"}) == []


def test_pattern_uses_re2_through_reference_to_root():
    schema = build_output_schema(
        {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "properties": {"name": {"pattern": r"^\pL+$"}, "child": {"$ref": "#"}},
        }
    )
    assert schema.find_errors({"name": "Zoë", "child": {"name": "Żaba"}}) == []
    assert schema.find_errors({"child": {"name": "R2"}})[0].startswith("/child/name: violates pattern")


@pytest.mark.parametrize("reference", ["http://127.0.0.1:9/schema.json", "other.json", "#/$defs/missing"])
def test_external_or_unresolvable_reference_is_rejected(reference):
    with pytest.raises(SaiInvalidRequestError, match="not inside it"):
        build_output_schema({"properties": {"a": {"$ref": reference}}})


def test_json_string_and_draft_7_are_accepted():
    draft_7_schema = {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "string"}]}
    assert build_output_schema(json.dumps(draft_7_schema)).find_errors([1]) == ['/0: violates type "string"']


@pytest.mark.parametrize("schema", [{"enum": {1}}, {"maximum": float("inf")}, "{not json"])
def test_non_json_schema_is_rejected(schema):
    with pytest.raises(SaiInvalidRequestError, match="not plain JSON"):
        build_output_schema(schema)


def test_model_output_is_validated_without_type_coercion():
    class Line(BaseModel):
        total: float

    class Bill(BaseModel):
        lines: list[Line]

    assert build_output_schema(Bill).find_errors({"lines": [{"total": 1}, {"total": "2"}, {}]}) == [
        '/lines/1/total: violates type "number"',
        "/lines/2: 'total' is a required property",
    ]
