"""Implementations of the JSON Schema keywords for which Ajv with RE2 differs from jsonschema."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import re2
from jsonschema import Draft7Validator, ValidationError

type ValidationErrors = Iterator[ValidationError]

REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
_RE2_OPTIONS = re2.Options()
_RE2_OPTIONS.log_errors = False
_DRAFT_7_KEYWORDS: dict[str, Any] = dict(Draft7Validator.VALIDATORS)


class ResolvedReference(str):
    """The value of a reference keyword, with the subschema that it resolves to."""

    target: Any


def compile_pattern(pattern: str) -> Any:
    return re2.compile(pattern, _RE2_OPTIONS)


def get_property_schemas(subschema: dict[str, Any], key: str) -> list[Any]:
    """Return the schemas that ``properties`` and ``patternProperties`` apply to ``key``."""
    schema_by_pattern = subschema.get("patternProperties", {})
    named_schemas = [subschema["properties"][key]] if key in subschema.get("properties", {}) else []
    return named_schemas + [
        schema_by_pattern[pattern] for pattern in schema_by_pattern if compile_pattern(pattern).search(key)
    ]


def validate_reference(validator: Any, reference: Any, instance: Any, _subschema: Any) -> ValidationErrors:
    yield from validator.descend(instance, reference.target)


def validate_type(validator: Any, types: Any, instance: Any, subschema: Any) -> ValidationErrors:
    if not (instance is None and subschema.get("nullable")):
        yield from _DRAFT_7_KEYWORDS["type"](validator, types, instance, subschema)


def validate_multiple_of(validator: Any, divisor: float, instance: Any, _subschema: Any) -> ValidationErrors:
    if validator.is_type(instance, "number") and Fraction(repr(instance)) % Fraction(repr(divisor)):
        yield ValidationError(f"{instance!r} is not a multiple of {divisor!r}")


def validate_pattern(_validator: Any, pattern: str, instance: Any, _subschema: Any) -> ValidationErrors:
    if isinstance(instance, str) and not compile_pattern(pattern).search(instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def validate_pattern_properties(
    validator: Any, schema_by_pattern: Any, instance: Any, _subschema: Any
) -> ValidationErrors:
    for key in instance if isinstance(instance, dict) else ():
        for schema in get_property_schemas({"patternProperties": schema_by_pattern}, key):
            yield from validator.descend(instance[key], schema, path=key)


def validate_additional_properties(
    validator: Any, schema: Any, instance: Any, subschema: Any
) -> ValidationErrors:
    for key in instance if isinstance(instance, dict) else ():
        if not get_property_schemas(subschema, key):
            yield from validator.descend(instance[key], schema, path=key)


def validate_additional_items(validator: Any, schema: Any, instance: Any, subschema: Any) -> ValidationErrors:
    # jsonschema raises TypeError if ``items`` is a boolean.
    if isinstance(subschema.get("items"), list):
        yield from _DRAFT_7_KEYWORDS["additionalItems"](validator, schema, instance, subschema)


def validate_unevaluated_properties(
    validator: Any, schema: Any, instance: Any, subschema: Any
) -> ValidationErrors:
    if not isinstance(instance, dict):
        return
    applied_schemas = list(_iter_applied_schemas(validator, subschema, instance, "unevaluatedProperties"))
    if any(applied.keys() & {"additionalProperties", "unevaluatedProperties"} for applied in applied_schemas):
        return
    for key in instance:
        if not any(get_property_schemas(applied, key) for applied in applied_schemas):
            yield from validator.descend(instance[key], schema, path=key)


def validate_unevaluated_items(
    validator: Any, schema: Any, instance: Any, subschema: Any
) -> ValidationErrors:
    if not isinstance(instance, list):
        return
    applied_schemas = _iter_applied_schemas(validator, subschema, instance, "unevaluatedItems")
    evaluated_count = max(_count_evaluated_items(validator, applied, instance) for applied in applied_schemas)
    for index in range(evaluated_count, len(instance)):
        yield from validator.descend(instance[index], schema, path=index)


def _count_evaluated_items(validator: Any, subschema: dict[str, Any], instance: list[Any]) -> int:
    items = subschema.get("items")
    # For Ajv, ``contains`` evaluates all items, not only the matching ones.
    if subschema.keys() & {"contains", "unevaluatedItems"} or isinstance(items, dict | bool):
        return len(instance)
    if isinstance(items, list):
        return len(instance) if "additionalItems" in subschema else len(items)
    return len(subschema.get("prefixItems", ())) if "prefixItems" in validator.VALIDATORS else 0


def _iter_applied_schemas(
    validator: Any, subschema: Any, instance: Any, excluded_keyword: str | None = None
) -> Iterator[dict[str, Any]]:
    """Yield ``subschema`` without ``excluded_keyword``, and each descendant that applies to ``instance``."""
    if not isinstance(subschema, dict):
        return

    def is_valid(child: Any) -> bool:
        return bool(validator.evolve(schema=child).is_valid(instance))

    yield {keyword: value for keyword, value in subschema.items() if keyword != excluded_keyword}
    children = [subschema[keyword].target for keyword in REFERENCE_KEYWORDS if keyword in subschema]
    children += subschema.get("allOf", ())
    children += filter(is_valid, [*subschema.get("anyOf", ()), *subschema.get("oneOf", ())])
    if "if" in subschema:
        keywords = ("if", "then") if is_valid(subschema["if"]) else ("else",)
        children += map(subschema.get, keywords)
    for keyword in ("dependentSchemas", "dependencies") if isinstance(instance, dict) else ():
        children += [child for key, child in subschema.get(keyword, {}).items() if key in instance]
    for child in children:
        yield from _iter_applied_schemas(validator, child, instance)
