"""Local validation against a dict schema rejects invalid outputs and accepts every valid output."""

import copy
import json
import threading
import time

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_sai import SaiInvalidRequestError
from airflow_provider_sai.schema import build_output_schema

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"
LETTER_KEYS_SCHEMA = {"patternProperties": {r"^\p{L}+$": {"type": "integer"}}}


class WireNumber(float):
    """A number that a double can't represent, in the form that the client decodes it to."""

    def __new__(cls, text):
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __repr__(self):
        return self.text


def find_errors(schema, output):
    return build_output_schema(schema).find_errors(output)


def assert_valid_and_invalid(schema, valid, invalid):
    assert find_errors(schema, valid) == []
    errors = find_errors(schema, invalid)
    assert errors
    assert "could not be validated" not in errors[0]


def build_nested(depth, innermost, wrap=lambda inner: {"next": inner}):
    for _ in range(depth):
        innermost = wrap(innermost)
    return innermost


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"multipleOf": 0.01}, 19.99, 19.999),
        ({"multipleOf": 0.01}, -123456789012.07, 1e-300),
        ({"multipleOf": 0.05}, 4.35, 4.36),
        ({"multipleOf": 1e-300}, 1e308, 5e-324),
        ({"multipleOf": 0.3}, 3e307, 1e308),
        ({"multipleOf": 1024}, 1e10, 1e9),
        ({"multipleOf": 7}, WireNumber("7e999999999"), WireNumber("1e999999999")),
        ({"multipleOf": 0.01}, WireNumber("12345678901234567890.12"), WireNumber("1e-999999999")),
        ({"maximum": 0.1}, WireNumber("0.09999999999999999999"), WireNumber("0.10000000000000000001")),
        ({"exclusiveMinimum": 0}, WireNumber("1e-400"), -0.0),
        ({"minimum": 1e23, "maximum": 1e23}, 10**23, 10**23 + 1),
        ({"type": "integer"}, WireNumber("1e400"), WireNumber("1.00000000000000000001")),
        ({"type": "integer"}, 2.0, True),
        ({"const": {"a": [1e23]}}, {"a": [10**23]}, {"a": [10**23 - 1]}),
        ({"enum": [0, [1]]}, -0.0, [True]),
        ({"uniqueItems": True}, [0.1, WireNumber("0.10000000000000000001"), 1, True], [100, 1e2]),
    ],
    ids=repr,
)
def test_numbers_are_compared_as_exact_decimals(schema, valid, invalid):
    assert_valid_and_invalid(schema, valid, invalid)


@pytest.mark.parametrize(
    ("name", "valid_texts", "invalid_texts"),
    [
        ("date", ["2024-02-29"], ["yesterday", "2026-02-29", "20260904", "2026-09-04\n", "٢٠٢٦-09-04", ""]),
        (
            "date-time",
            ["2026-09-04T09:30:00Z", "2026-09-04 09:30:00", "2016-12-31t23:59:60.123456789+0100"],
            ["2026-09-04", "2026-09-31T09:30:00Z", "2026-09-04T24:30:00Z"],
        ),
        ("time", ["09:30:00Z", "09:30:00", "09:30", "23:59:60-08"], ["noon", "25:00:00", "0930"]),
        ("uuid", ["0F8FAD5B-D9CB-469f-A165-70867728950E"], ["0f8fad5b", "0f8fad5bd9cb469fa16570867728950e"]),
        ("email", ["zoë+ap@example.com", '"a b"@[192.0.2.1]'], ["n/a", "a@", "write to a@example.com"]),
        ("uri", ["https://example.com/é?a[]=1", "urn:isbn:1"], ["/invoices/1", "Note: none", "C:\\a.pdf"]),
        ("ipv4", ["not validated"], []),
    ],
)
def test_format_accepts_valid_and_rejects_invalid_strings(name, valid_texts, invalid_texts):
    assert [text for text in [*valid_texts, 5, None] if find_errors({"format": name}, text)] == []
    assert [find_errors({"format": name}, text) for text in invalid_texts] == [
        [f'/: violates format "{name}"']
    ] * len(invalid_texts)


@pytest.mark.parametrize(
    ("schema", "invalid"),
    [
        (LETTER_KEYS_SCHEMA, {"Zoë": "x"}),
        (LETTER_KEYS_SCHEMA | {"additionalProperties": False}, {"R2": 1}),
        ({"allOf": [LETTER_KEYS_SCHEMA], "unevaluatedProperties": False}, {"R2": 1}),
        ({"anyOf": [True, LETTER_KEYS_SCHEMA], "unevaluatedProperties": False}, {"Zoë": "x"}),
        (
            {"allOf": [LETTER_KEYS_SCHEMA | {"$schema": DRAFT_7, "$id": "https://example.com/a"}]},
            {"Zoë": "x"},
        ),
        ({"$ref": "#/components/a", "components": {"a": LETTER_KEYS_SCHEMA}}, {"Zoë": "x"}),
        ({"propertyNames": {"pattern": r"^\p{L}+$"}}, {"Zoë\n": 1}),
    ],
    ids=str,
)
def test_every_pattern_keyword_uses_re2(schema, invalid):
    assert_valid_and_invalid(schema, {"Zoë": 1}, invalid)


@pytest.mark.parametrize(
    "dialect",
    [None, DRAFT_7, DRAFT_2020, "https://json-schema.org/draft-07/schema", "http://json-schema.org/schema#"],
)
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "nullable": True}, None, 1),
        ({"type": ["string", "integer"], "nullable": True}, None, 1.5),
        ({"type": "string", "nullable": False}, "a", None),
        ({"type": "string", "nullable": True, "enum": ["a"]}, "a", None),
        ({"allOf": [{"type": "string"}], "nullable": True}, None, 1),
        ({"items": [{"type": "string"}], "additionalItems": False}, ["a"], ["a", 1]),
        ({"items": [{"type": "string"}, {"$ref": "#/items/0"}]}, ["a", "b", 1], ["a", 1]),
        ({"items": {"type": "string"}, "additionalItems": False}, ["a", "b"], [1]),
        ({"dependencies": {"a": {"required": ["c"]}, "b": ["c"]}}, {"a": 1, "c": 1}, {"b": 1}),
        ({"dependencies": {"a": {"required": ["c"]}, "b": ["c"]}}, {"b": 1, "c": 1}, {"a": 1}),
        ({"items": {"$ref": "#name"}, "definitions": {"a": {"$id": "#name", "type": "string"}}}, ["a"], [1]),
        (
            {"$defs": {"a": {}}, "oneOf": [{"$ref": "#/$defs/a", "required": [key]} for key in "ab"]},
            {"a": 1},
            {},
        ),
    ],
    ids=str,
)
def test_ajv_keywords_apply_in_every_dialect(dialect, schema, valid, invalid):
    assert_valid_and_invalid(schema | ({"$schema": dialect} if dialect else {}), valid, invalid)


def test_ref_siblings_apply_except_in_draft_7():
    def build_schema_with_maximum(defs_keyword):
        return {
            defs_keyword: {"n": {"type": "integer"}},
            "items": {"$ref": f"#/{defs_keyword}/n", "maximum": 9},
        }

    assert find_errors(build_schema_with_maximum("$defs"), [10]) == ["/0: violates maximum 9"]
    assert find_errors(build_schema_with_maximum("definitions") | {"$schema": DRAFT_2020}, [10]) == [
        "/0: violates maximum 9"
    ]
    assert_valid_and_invalid(build_schema_with_maximum("definitions"), [10], ["10"])
    assert_valid_and_invalid(build_schema_with_maximum("$defs") | {"$schema": DRAFT_7}, [10], ["10"])


def test_draft_4_exclusive_bounds_are_booleans():
    schema = {
        "$schema": DRAFT_4,
        "minimum": 0,
        "exclusiveMinimum": True,
        "maximum": 9,
        "exclusiveMaximum": False,
    }
    assert_valid_and_invalid(schema, 9, 0)


def test_dynamic_reference_resolves_in_dynamic_scope():
    def build_list_schema(json_type):
        return {
            "$id": json_type,
            "$ref": "list",
            "$defs": {"item": {"$dynamicAnchor": "item", "type": json_type}},
        }

    any_list = {"$id": "list", "items": {"$dynamicRef": "#item"}, "$defs": {"a": {"$dynamicAnchor": "item"}}}
    schema = {
        "$defs": {"list": any_list},
        "prefixItems": [build_list_schema("string"), build_list_schema("number")],
    }
    assert_valid_and_invalid(schema, [["a"], [1]], [["a"], ["a"]])


def build_exponential_schema(keyword, level_count):
    definitions = {
        f"d{index}": {keyword: [{"$ref": f"#/$defs/d{index + 1}"}] * 2} for index in range(level_count)
    }
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{level_count}": {}}}


@pytest.mark.parametrize(
    ("schema", "expected_message"),
    [
        ({"$ref": "#"}, "loop of references"),
        (
            {"$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"not": {"$ref": "#/$defs/a"}}}},
            r"loop .* at \$.\$defs",
        ),
        ({"anyOf": [{"type": "string"}, {"$ref": "#"}]}, "loop of references"),
        ({"dependencies": {"a": {"$ref": "#"}}}, "loop of references"),
        ({"$dynamicAnchor": "a", "if": {"$dynamicRef": "#a"}}, "loop of references"),
        ({"$ref": "#/x", "x": {"$ref": "#/x"}}, "loop of references"),
        *(
            (build_exponential_schema(keyword, 200), "references multiply")
            for keyword in ("allOf", "anyOf", "oneOf")
        ),
        ({"$ref": "#/x", "x": {"pattern": "(?=a)"}}, r"at \$.x.pattern, which is not RE2"),
        ({"$ref": "#/x", "x": {"minimum": "1"}}, r"not valid JSON Schema at \$.x.minimum"),
        ({"$ref": "#/title", "title": "a"}, "not inside it"),
        ({"items": [{"type": "text"}]}, r"not valid JSON Schema at \$.items\[0\].type"),
        ({"properties": {"a b": {"required": True}}}, r"at \$.properties\['a b'\].required"),
        ({"multipleOf": 0}, "not a number above 0"),
        ({"$schema": "https://example.com/custom"}, "no draft of JSON Schema"),
        ({"$schema": 7}, "not a string"),
    ],
    ids=lambda parameter: str(parameter)[:60],
)
def test_malformed_or_non_terminating_schema_is_rejected(schema, expected_message):
    with pytest.raises(SaiInvalidRequestError, match=expected_message):
        build_output_schema(schema)


def test_pattern_error_contains_re2_message_and_schema_path():
    def get_error_message(pattern):
        with pytest.raises(SaiInvalidRequestError) as exc_info:
            build_output_schema({"properties": {"code": {"pattern": pattern}}})
        return str(exc_info.value)

    assert get_error_message("a{2000}") == (
        "output_schema has the pattern 'a{2000}' at $.properties.code.pattern, which is not RE2 syntax: "
        "invalid repetition size: {2000}."
    )
    assert all("no lookahead" in get_error_message(pattern) for pattern in ("(?!a)", "(?<=a)b", r"(a)\1"))


def test_long_reference_chain_is_accepted():
    chain = {f"{index}": {"$ref": f"#/$defs/{index + 1}"} for index in range(1000)} | {
        "1000": {"type": "string"}
    }
    assert_valid_and_invalid({"$ref": "#/$defs/0", "$defs": chain}, "a", 1)


LINKED_LIST_SCHEMA = {"type": "object", "properties": {"next": {"$ref": "#"}}}
ROWS = [{"id": index} for index in range(20_000)]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        *(
            ({keyword: [LINKED_LIST_SCHEMA, LINKED_LIST_SCHEMA]}, build_nested(200, {}), build_nested(200, 1))
            for keyword in ("allOf", "anyOf")
        ),
        (
            {"allOf": [LINKED_LIST_SCHEMA], "unevaluatedProperties": False},
            build_nested(200, {}),
            build_nested(200, {"a": 1}),
        ),
        (
            {"items": {"$ref": "#"}, "uniqueItems": True},
            build_nested(200, 1, lambda inner: [inner, 0]),
            build_nested(200, 0, lambda inner: [inner, 0]),
        ),
        ({"uniqueItems": True}, ROWS, [*ROWS, {"id": 0.0}]),
        ({"patternProperties": {"^(a+)+$": False}}, {"a" * 5000 + "!": 1}, {"a" * 5000: 1}),
        ({"format": "email"}, "a" * 10**6 + "@b", '"' + '"@' * 10**6),
    ],
    ids=lambda parameter: str(parameter)[:30],
)
def test_pathological_output_is_validated_within_time_limit(schema, valid, invalid):
    start_time = time.process_time()
    assert_valid_and_invalid(schema, valid, invalid)
    assert time.process_time() - start_time < 5


def test_errors_contain_keys_but_no_values_and_are_limited_to_ten():
    schema = {"items": {"properties": {"pin": {"enum": [1]}}, "additionalProperties": False}}
    errors = find_errors(schema, [{"pin": "fig-Tree-77", "extra": "fig-Tree-77"}] * 99)
    assert errors[:2] == [
        "/0/pin: violates enum [1]",
        "/0: Additional properties are not allowed ('extra' was unexpected)",
    ]
    assert len(errors) == 10


def test_long_key_is_omitted_from_errors_instead_of_truncated():
    schema = {"properties": {"a": {"additionalProperties": False}}, "additionalProperties": {"type": "null"}}
    long_key = "fig-Tree-77" * 100
    assert find_errors(schema, {"a": {long_key: 1}, long_key: 1}) == [
        "/a: Additional properties are not allowed ('<key of 1,100 characters>' was unexpected)",
        '/<key of 1,100 characters>: violates type "null"',
    ]


def test_false_subschema_error_contains_json_path():
    assert find_errors({"properties": {"a": {"items": False}}}, {"a": [1]}) == ["/a/0: is not allowed"]


@pytest.mark.parametrize("output", [ROWS * 5, "a" * 10**7], ids=["rows", "string"])
def test_failing_union_branches_do_not_process_whole_output(output):
    schema = {"anyOf": [{"type": "null"}, {"type": "array", "items": {"type": "null"}}] * 400}
    start_time = time.process_time()
    (error,) = find_errors(schema, output)
    assert time.process_time() - start_time < 5
    assert error.startswith("/: violates anyOf")


def test_nesting_beyond_depth_limit_returns_error():
    chain = {f"{index}": {"$ref": f"#/$defs/{index + 1}"} for index in range(1000)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {"1000": LINKED_LIST_SCHEMA}}
    assert find_errors(schema, build_nested(8, {})) == []
    assert find_errors(schema, build_nested(10, {})) == ["/: could not be validated: RecursionError"]


def test_deep_output_leaves_no_thread_running():
    threads = set(threading.enumerate())
    assert find_errors(LINKED_LIST_SCHEMA, build_nested(100, {})) == []
    assert set(threading.enumerate()) <= threads


def test_deep_copy_of_recursive_schema_validates_output():
    schema = copy.deepcopy(build_output_schema(LINKED_LIST_SCHEMA))
    assert schema.find_errors(build_nested(2, 1)) == ['/next/next: violates type "object"']


def test_non_json_output_returns_error_instead_of_raising():
    assert find_errors({"type": "object"}, object()) == ["/: could not be validated: TypeError"]


KEYS = st.sampled_from("abc")
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 1.0, 2.5, "", "a", "bc"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)
NAMES = st.lists(KEYS, unique=True)
ASSERTIONS = {
    "type": st.sampled_from(["object", "array", "string", "integer", ["number", "null"], "boolean"]),
    "enum": st.lists(VALUES, min_size=1, max_size=3),
    "required": NAMES,
    "dependentRequired": st.dictionaries(KEYS, NAMES),
    "uniqueItems": st.booleans(),
    "pattern": KEYS,
    **dict.fromkeys(
        ("minimum", "exclusiveMaximum", "multipleOf", "maxLength", "minItems", "maxProperties"),
        st.integers(1, 2),
    ),
}


def build_schema_strategy(keywords):
    pairs = st.one_of([st.tuples(st.just(keyword), strategy) for keyword, strategy in keywords.items()])
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


def build_applicator_strategy(inner):
    schema_keywords = (
        "not",
        "if",
        "then",
        "else",
        "items",
        "contains",
        "propertyNames",
        "additionalProperties",
    )
    return build_schema_strategy(
        dict.fromkeys((*schema_keywords, "unevaluatedProperties"), inner)
        | dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), st.lists(inner, min_size=1, max_size=2))
        | dict.fromkeys(("properties", "patternProperties", "dependentSchemas"), st.dictionaries(KEYS, inner))
    )


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    build_applicator_strategy(
        st.recursive(
            st.booleans() | build_schema_strategy(ASSERTIONS), build_applicator_strategy, max_leaves=4
        )
    ),
    st.lists(VALUES, min_size=5, max_size=5),
)
def test_results_match_unextended_jsonschema_for_standard_keywords(schema, outputs):
    reference_validator = jsonschema.Draft202012Validator(schema)
    results = [not find_errors(json.dumps(schema), output) for output in outputs]
    assert results == [reference_validator.is_valid(output) for output in outputs]
