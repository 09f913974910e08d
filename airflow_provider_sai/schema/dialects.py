"""
The syntax of drafts 4 to 2020-12, and the dialects in which a schema can be interpreted.

A dialect is a function that converts one subschema to the 2020-12 keywords that apply in it.
"""

import re
from collections.abc import Callable
from typing import Any

from jsonschema import Draft202012Validator

from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.schema.assertions import get_pattern_error

type Keywords = dict[str, Any]
type Dialect = Callable[[Keywords], Keywords]
type JsonPath = tuple[str | int, ...]

MAX_QUOTED_LENGTH = 120

_SCHEMA_KEYWORDS = (
    *("additionalItems", "additionalProperties", "contains", "else", "if", "not"),
    *("propertyNames", "then", "unevaluatedItems", "unevaluatedProperties"),
)
_SCHEMA_LIST_KEYWORDS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAP_KEYWORDS = ("$defs", "definitions", "dependentSchemas", "patternProperties", "properties")
_COUNT_KEYWORDS = tuple(
    bound + subject for bound in ("min", "max") for subject in ("Contains", "Items", "Length", "Properties")
)
_STRING_KEYWORDS = (
    *("$anchor", "$comment", "$dynamicAnchor", "$dynamicRef", "$id", "$recursiveRef", "$ref", "$schema"),
    *("description", "format", "pattern", "title"),
)
_KEYWORDS_AFTER_DRAFT_7 = {
    *("prefixItems", "minContains", "maxContains", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
_STRUCTURAL_KEYWORDS = {
    *("$id", "$anchor", "$defs", "definitions", "$ref", "allOf", "anyOf", "type", "enum", "const"),
    *("properties", "patternProperties", "additionalProperties", "required", "prefixItems", "items"),
}

_TYPE_NAMES = ["array", "boolean", "integer", "null", "number", "object", "string"]
_SCHEMA = {"type": ["object", "boolean"]}
_NAME_LIST = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
# The keywords, a description of their value, and its metaschema. Ajv accepts a mix of drafts, which each
# draft's own metaschema rejects.
_METASCHEMAS: list[tuple[tuple[str, ...], str, Keywords]] = [
    (_SCHEMA_KEYWORDS, "a schema", _SCHEMA),
    (("items",), "a schema or a list of schemas", {"type": ["object", "boolean", "array"], "items": _SCHEMA}),
    (
        _SCHEMA_LIST_KEYWORDS,
        "a non-empty list of schemas",
        {"type": "array", "minItems": 1, "items": _SCHEMA},
    ),
    (_SCHEMA_MAP_KEYWORDS, "an object of schemas", {"type": "object", "additionalProperties": _SCHEMA}),
    (_COUNT_KEYWORDS, "a non-negative integer", {"type": "integer", "minimum": 0}),
    (_STRING_KEYWORDS, "a string", {"type": "string"}),
    (("minimum", "maximum"), "a number", {"type": "number"}),
    (("exclusiveMinimum", "exclusiveMaximum"), "a number", {"type": ["number", "boolean"]}),
    (("multipleOf",), "a number above 0", {"type": "number", "exclusiveMinimum": 0}),
    (("deprecated", "nullable", "readOnly", "uniqueItems", "writeOnly"), "a boolean", {"type": "boolean"}),
    (("enum", "examples"), "a list", {"type": "array"}),
    (("required",), "a list of unique strings", _NAME_LIST),
    (
        ("dependentRequired",),
        "an object of lists of unique strings",
        {"type": "object", "additionalProperties": _NAME_LIST},
    ),
    (
        ("dependencies",),
        "an object of schemas or lists of unique strings",
        {"type": "object", "additionalProperties": _NAME_LIST | {"type": ["object", "boolean", "array"]}},
    ),
    (
        ("type",),
        f"one of {', '.join(_TYPE_NAMES)}, or a list of them",
        {"anyOf": [{"enum": _TYPE_NAMES}, {"type": "array", "minItems": 1, "items": {"enum": _TYPE_NAMES}}]},
    ),
]
_SYNTAX_BY_KEYWORD = {
    keyword: (description, Draft202012Validator(metaschema))
    for keywords, description, metaschema in _METASCHEMAS
    for keyword in keywords
}


def validate_syntax(schema: Keywords, json_path: JsonPath) -> None:
    """Reject malformed keywords in ``schema``, without recursion. An unknown keyword can have any value."""
    for keyword, value in schema.items():
        description, validator = _SYNTAX_BY_KEYWORD.get(keyword, ("", None))
        if validator and not validator.is_valid(value):
            raise SaiInvalidRequestError(
                f"output_schema is not valid JSON Schema at {format_schema_path((*json_path, keyword))}: "
                f"{repr(value)[:MAX_QUOTED_LENGTH]} is not {description}."
            )
    for keyword in schema.keys() & ("pattern", "patternProperties"):
        for pattern in [schema[keyword]] if keyword == "pattern" else schema[keyword]:
            if reason := get_pattern_error(pattern):
                raise SaiInvalidRequestError(
                    f"output_schema has the pattern {pattern!r} at "
                    f"{format_schema_path((*json_path, keyword))}, which is not RE2 syntax: {reason}"
                )


def is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def map_subschemas(schema: Keywords, convert: Callable[[Any], Any]) -> Keywords:
    """Return a copy of ``schema`` in which ``convert`` has been applied to each direct subschema."""
    converted = dict(schema)
    for keyword, value in schema.items():
        if keyword in (*_SCHEMA_MAP_KEYWORDS, "dependencies"):
            converted[keyword] = {
                key: convert(item) if is_schema(item) else item for key, item in value.items()
            }
        elif keyword in (*_SCHEMA_KEYWORDS, *_SCHEMA_LIST_KEYWORDS, "items"):
            converted[keyword] = convert(value) if is_schema(value) else list(map(convert, value))
    return converted


def format_schema_path(json_path: JsonPath) -> str:
    """Format a location in the schema, such as ``$.properties.total.anyOf[0]``."""
    return "$" + "".join(
        f".{key}" if isinstance(key, str) and re.fullmatch(r"[$\w]+", key) else f"[{key!r}]"
        for key in json_path
    )


def convert_ajv_keywords(schema: Keywords) -> Keywords:
    """Apply the keywords of all drafts regardless of ``$schema``, as Ajv does."""
    keywords = dict(schema)
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items")
        if "additionalItems" in keywords:
            keywords["items"] = keywords.pop("additionalItems")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        # In draft 4, the exclusive keyword is a boolean that modifies the bound.
        if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and bound in keywords:
            keywords[exclusive] = keywords.pop(bound)
    if keywords.get("nullable") is True and "type" in keywords:
        types = keywords["type"]
        keywords["type"] = [*(types if isinstance(types, list) else [types]), "null"]
    return keywords


def convert_draft_7_keywords(schema: Keywords) -> Keywords:
    """Apply draft 7 as specified: unlike Ajv, it ignores the siblings of ``$ref``."""
    if "$ref" in schema:
        return {key: value for key, value in schema.items() if key in ("$ref", "definitions", "$defs")}
    return convert_ajv_keywords({key: schema[key] for key in schema if key not in _KEYWORDS_AFTER_DRAFT_7})


def convert_structural_keywords(schema: Keywords) -> Keywords:
    """Keep only types and structure. Pydantic validates the values, but would coerce ``"2"`` to a number."""
    keywords = convert_ajv_keywords(schema)
    if "oneOf" in keywords:
        # A discriminator can distinguish members that have the same structure.
        keywords["anyOf"] = keywords["oneOf"]
    return {key: value for key, value in keywords.items() if key in _STRUCTURAL_KEYWORDS}


def is_draft_7_or_older(root: Keywords) -> bool:
    if "$schema" in root:
        return bool(re.search(r"draft-0\d", root["$schema"]))
    return "definitions" in root and "$defs" not in root
