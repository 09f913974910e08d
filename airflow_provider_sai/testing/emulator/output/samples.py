"""Generate deterministic sample data from a schema, for turns without a scripted output."""

import math
from fractions import Fraction
from typing import Any

from .keywords import get_property_schemas
from .sample_text import MAX_STRING_LENGTH, generate_string
from .schemas import Schema

# From this depth on only required values are generated, so that a recursive schema terminates.
_MAX_OPTIONAL_DEPTH = 5
_MAX_DEPTH = 40
_MAX_STEPS = 50_000
_MAX_DUPLICATE_RETRIES = 10
_TYPE_HINTS = {
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
    "array": ("items", "prefixItems", "minItems"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class SampleGenerationError(Exception):
    """The schema exceeds the limits of the sample generator."""


def generate_sample(schema: Schema) -> Any:
    """Return a sample that the caller must validate: keywords such as ``not`` and ``if`` are ignored."""
    try:
        return _SampleGenerator(schema).generate_value(schema.contents, "value", ordinal=1, depth=0)
    except ArithmeticError as error:
        raise SampleGenerationError(f"it is beyond the emulator: {type(error).__name__}") from None


class _SampleGenerator:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._step_count = 0

    def generate_value(self, subschema: Any, name: str, ordinal: int, depth: int) -> Any:
        subschema = self._flatten_schema(subschema, depth)
        if "const" in subschema:
            return subschema["const"]
        if subschema.get("enum"):
            return subschema["enum"][(ordinal - 1) % len(subschema["enum"])]
        if "anyOf" in subschema or "oneOf" in subschema:
            return self._generate_union_value(subschema, name, ordinal, depth)
        match _infer_type(subschema, depth):
            case "object":
                return self._generate_object(subschema, ordinal, depth)
            case "array":
                return self._generate_array(subschema, name, ordinal, depth)
            case "integer" | "number" as type_name:
                return _generate_number(subschema, ordinal, is_integer=type_name == "integer")
            case "boolean":
                return ordinal % 2 == 1
            case "null":
                return None
        if subschema.get("minLength", 0) > MAX_STRING_LENGTH:
            raise SampleGenerationError(f"it needs a string of more than {MAX_STRING_LENGTH:,} characters")
        return generate_string(subschema, name, ordinal)

    def _flatten_schema(self, subschema: Any, depth: int) -> dict[str, Any]:
        """Merge ``$ref`` and ``allOf`` into one schema."""
        self._step_count += 1
        if self._step_count > _MAX_STEPS:
            raise SampleGenerationError(f"it needs more than {_MAX_STEPS:,} steps")
        if depth > _MAX_DEPTH:
            raise SampleGenerationError(f"it nests deeper than {_MAX_DEPTH} levels")
        if not isinstance(subschema, dict):
            return {}
        subschema = self._schema.omit_ignored_keywords(subschema)
        # Visited only to detect reference cycles, which would overflow the validator's stack.
        conditions = map(subschema.get, subschema.keys() & ("not", "if", "then", "else"))
        for child in (*conditions, *subschema.get("anyOf", ()), *subschema.get("oneOf", ())):
            self._flatten_schema(child, depth + 1)
        flattened = {key: value for key, value in subschema.items() if key not in ("$ref", "allOf")}
        referenced = [subschema["$ref"].target] if "$ref" in subschema else []
        for child in (*referenced, *subschema.get("allOf", ())):
            flattened = _merge_schemas(self._flatten_schema(child, depth + 1), flattened)
        return flattened

    def _generate_union_value(self, subschema: dict[str, Any], name: str, ordinal: int, depth: int) -> Any:
        keyword = "anyOf" if "anyOf" in subschema else "oneOf"
        sibling_keywords = {key: value for key, value in subschema.items() if key != keyword}
        branches = [self._flatten_schema(branch, depth) for branch in subschema[keyword]]
        if depth < _MAX_OPTIONAL_DEPTH:
            branches.sort(key=lambda branch: branch.get("type") == "null")
        else:
            branches.sort(key=lambda branch: _infer_type(branch, depth) == "object")
        for branch in branches:
            value = self.generate_value(_merge_schemas(sibling_keywords, branch), name, ordinal, depth + 1)
            if self._schema.is_valid_against(subschema, value):
                break
        return value

    def _generate_object(self, subschema: dict[str, Any], ordinal: int, depth: int) -> dict[str, Any]:
        properties = subschema.get("properties", {})
        optional_names = [
            name for name in properties if properties[name] is not False and depth < _MAX_OPTIONAL_DEPTH
        ]
        names = list(dict.fromkeys([*optional_names, *subschema.get("required", ())]))
        patterns = [
            pattern
            for pattern, pattern_schema in subschema.get("patternProperties", {}).items()
            if pattern_schema is not False
        ]
        min_property_count = max(
            int(subschema.get("minProperties", 0)), bool(patterns) and depth < _MAX_OPTIONAL_DEPTH
        )
        key_schema = {"pattern": patterns[0]} if patterns else subschema.get("propertyNames")
        for index in range(len(names), min_property_count):
            names.append(str(self.generate_value(key_schema, "key", index + 1, depth + 1)))
        return {
            name: self.generate_value(
                _get_combined_property_schema(subschema, name), name, ordinal, depth + 1
            )
            for name in names
        }

    def _generate_array(self, subschema: dict[str, Any], name: str, ordinal: int, depth: int) -> list[Any]:
        prefix_schemas = subschema.get("prefixItems", [])
        item_schema = subschema.get("items", subschema.get("contains"))
        if isinstance(item_schema, list):
            prefix_schemas, item_schema = item_schema, subschema.get("additionalItems")
        has_optional_items = depth < _MAX_OPTIONAL_DEPTH and item_schema is not False
        default_length = len(prefix_schemas) or (2 if has_optional_items else 0)
        min_items, max_items = subschema.get("minItems", 0), subschema.get("maxItems", math.inf)
        length = int(min(max(default_length, min_items), max_items))
        items: list[Any] = []
        # Starting at ``ordinal`` makes this array distinct from its siblings.
        for item_ordinal in range(ordinal, ordinal + length + _MAX_DUPLICATE_RETRIES):
            if len(items) == length:
                break
            next_schema = prefix_schemas[len(items)] if len(items) < len(prefix_schemas) else item_schema
            item = self.generate_value(next_schema, name, item_ordinal, depth + 1)
            if not (subschema.get("uniqueItems") and item in items):
                items.append(item)
        return items


def _get_combined_property_schema(subschema: dict[str, Any], key: str) -> Any:
    schemas = get_property_schemas(subschema, key) or [subschema.get("additionalProperties")]
    return {"allOf": schemas} if schemas[1:] else schemas[0]


def _merge_schemas(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    merged = first | second
    if "required" in first and "required" in second:
        merged["required"] = [*first["required"], *second["required"]]
    if "properties" in first and "properties" in second:
        first_properties, second_properties = first["properties"], second["properties"]
        shared_properties = {
            name: {"allOf": [first_properties[name], second_properties[name]]}
            for name in first_properties
            if name in second_properties
        }
        merged["properties"] = first_properties | second_properties | shared_properties
    return merged


def _infer_type(subschema: dict[str, Any], depth: int) -> str:
    declared_type = subschema.get("type")
    if isinstance(declared_type, list):
        prefers_null = depth >= _MAX_OPTIONAL_DEPTH
        declared_type = min(declared_type, key=lambda type_name: (type_name == "null") != prefers_null)
    inferred_types = (
        type_name for type_name, keywords in _TYPE_HINTS.items() if any(key in subschema for key in keywords)
    )
    return str(declared_type or next(inferred_types, "string"))


def _generate_number(subschema: dict[str, Any], ordinal: int, *, is_integer: bool) -> float:
    exclusive_minimum = subschema.get("exclusiveMinimum", -math.inf)
    exclusive_maximum = subschema.get("exclusiveMaximum", math.inf)
    lower_bound = max(subschema.get("minimum", -math.inf), exclusive_minimum)
    upper_bound = min(subschema.get("maximum", math.inf), exclusive_maximum)
    step = Fraction(repr(subschema.get("multipleOf", 1 if is_integer else 0.5)))
    if is_integer:
        step = Fraction(step.numerator)
    preferred = min(max(ordinal if is_integer else ordinal * 100 + 20.5, lower_bound), upper_bound)
    nearest_multiple = round(Fraction(preferred) / step)
    # Keep array items distinct when all of them are clamped to the same bound.
    offset = (ordinal - 1) * ((preferred == lower_bound) - (preferred == upper_bound))
    for multiple in (
        nearest_multiple + offset + (preferred == exclusive_minimum) - (preferred == exclusive_maximum),
        nearest_multiple,
        nearest_multiple + 1,
        nearest_multiple - 1,
    ):
        value = int(multiple * step) if is_integer else float(multiple * step)
        if lower_bound <= value <= upper_bound and exclusive_minimum < value < exclusive_maximum:
            return value
    return (
        float((lower_bound + upper_bound) / 2)
        if math.isfinite(upper_bound - lower_bound)
        else float(preferred)
    )
