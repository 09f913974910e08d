"""
Extends ``jsonschema`` with RE2 patterns, exact decimals, Ajv's dialect and limits on time and recursion.

Validation runs after the agent has done its work, so it must not reject a valid output.
"""

import functools
import json
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from referencing import Registry

from airflow_provider_sai.schema import assertions
from airflow_provider_sai.schema.assertions import convert_to_decimal, has_match
from airflow_provider_sai.schema.dialects import MAX_QUOTED_LENGTH, JsonPath
from airflow_provider_sai.schema.graph import REFERENCE_KEYWORDS, Node

MAX_ERROR_COUNT = 10
_MAX_SHORT_STRING_LENGTH = 200
# Both count nested keywords, each of which uses up to ten Python frames.
_MAX_DEPTH_PER_THREAD = 40
_MAX_DEPTH = 10_000
_LIBRARY_APPLICATORS = (
    *("allOf", "anyOf", "oneOf", "not", "if"),
    *("contains", "dependentSchemas", "items", "prefixItems", "properties"),
)

type Errors = Iterable[ValidationError]
#: Called with the ``jsonschema`` validator, the keyword's value, the instance and the schema.
type KeywordFunction = Callable[[Any, Any, Any, Any], Errors]


class Violation(NamedTuple):
    json_path: JsonPath
    #: Contains no value from the output, because a value can be a secret.
    message: str


class _RedactedError(ValidationError):
    """An error whose message, unlike those of ``jsonschema``, does not quote the instance."""


class _JsonObject(dict[str, Any]):
    __repr__ = object.__repr__


class _JsonArray(list[Any]):
    __repr__ = object.__repr__


class _JsonString(str):
    __repr__ = object.__repr__


class InstanceValidator:
    """Validates one output, or parts of it. Results are memoized by the address of each part."""

    def __init__(self, output: Any) -> None:
        self.instance = _copy_without_repr(output)
        self._violations: dict[tuple[Node, int], list[Violation]] = {}
        self._depth = 0
        self._executors = defaultdict[int, ThreadPoolExecutor](lambda: ThreadPoolExecutor(max_workers=1))
        interner = assertions.ValueInterner()
        limited_keywords: dict[str, KeywordFunction] = {
            **{keyword: Draft202012Validator.VALIDATORS[keyword] for keyword in _LIBRARY_APPLICATORS},
            **dict.fromkeys(REFERENCE_KEYWORDS, self._validate_reference),
            "dependencies": Draft7Validator.VALIDATORS["dependencies"],
            "additionalProperties": _validate_additional_properties,
            "patternProperties": _validate_pattern_properties,
            "propertyNames": self._validate_property_names,
            "unevaluatedItems": functools.partial(self._validate_unevaluated, "unevaluatedItems"),
            "unevaluatedProperties": functools.partial(self._validate_unevaluated, "unevaluatedProperties"),
            "const": _build_assertion(None, interner.is_equal),
            "enum": _build_assertion(None, interner.is_member),
        }
        keywords = {
            **{keyword: self._wrap_keyword(function) for keyword, function in limited_keywords.items()},
            "minimum": _build_bound_assertion(operator.ge),
            "maximum": _build_bound_assertion(operator.le),
            "exclusiveMinimum": _build_bound_assertion(operator.gt),
            "exclusiveMaximum": _build_bound_assertion(operator.lt),
            "multipleOf": _build_assertion("number", assertions.is_multiple),
            "format": _build_assertion("string", assertions.has_format),
            "pattern": _build_assertion("string", has_match),
            "uniqueItems": _build_assertion("array", interner.has_unique_items),
        }
        type_checker = Draft202012Validator.TYPE_CHECKER.redefine(
            "integer", lambda _, instance: assertions.is_integer(instance)
        )
        validator_class = validators.extend(  # type: ignore[no-untyped-call]
            Draft202012Validator, keywords, type_checker=type_checker
        )
        # The default registry retrieves remote references.
        self._validator = validator_class({}, registry=Registry())

    def find_violations(self, node: Node, instance: Any) -> list[Violation]:
        """Validate ``instance``, which must be ``self.instance`` or a part of it."""
        # Without memoization, two branches with the same $ref double the time at each level of the output.
        key = (node, id(instance))
        if key not in self._violations:
            errors = islice(self._validator.descend(instance, node), MAX_ERROR_COUNT)
            self._violations[key] = [Violation(tuple(error.path), _describe_error(error)) for error in errors]
        return self._violations[key]

    def iter_applied_subschemas(self, node: Node, instance: Any) -> Iterator[Node]:
        """Yield the in-place subschemas of ``node`` that describe ``instance``."""
        yield from (node[keyword] for keyword in REFERENCE_KEYWORDS if keyword in node)
        yield from node.get("allOf", ())
        for branches in (node.get("anyOf", []), node.get("oneOf", [])):
            # Pydantic can accept a value that matches no branch. Its SaiFile paths must still be found.
            yield from [
                branch for branch in branches if not self.find_violations(branch, instance)
            ] or branches
        if "if" in node:
            keywords = ("else",) if self.find_violations(node["if"], instance) else ("if", "then")
            yield from (node[keyword] for keyword in keywords if keyword in node)
        for keyword in ("dependencies", "dependentSchemas") if isinstance(instance, dict) else ():
            for name, dependency in node.get(keyword, {}).items():
                if name in instance and isinstance(dependency, Node):
                    yield dependency

    def _wrap_keyword(self, function: KeywordFunction) -> KeywordFunction:
        """Apply ``nullable``, and limit the error count and the recursion depth of ``function``."""

        def validate_keyword(validator: Any, keyword_value: Any, instance: Any, node: Node) -> Errors:
            # Without "type", as next to a $ref, "nullable" can only mean that null is valid.
            if instance is None and node.get("nullable") and "type" not in node:
                return ()
            errors = islice(function(validator, keyword_value, instance, node), MAX_ERROR_COUNT)
            self._depth += 1
            try:
                if self._depth > _MAX_DEPTH:
                    raise RecursionError(f"More than {_MAX_DEPTH} keywords are nested.")
                if self._depth % _MAX_DEPTH_PER_THREAD:
                    return list(errors)
                # jsonschema recurses for each subschema. Another thread has an empty stack, whereas
                # sys.setrecursionlimit() would affect the whole process.
                return self._executors[self._depth].submit(list, errors).result()
            finally:
                self._depth -= 1
                while self._depth == 0 and self._executors:
                    self._executors.popitem()[1].shutdown()

        return validate_keyword

    def _validate_reference(self, validator: Any, target: Node, instance: Any, node: Node) -> Errors:
        for json_path, message in self.find_violations(target, instance):
            yield _RedactedError(message, path=json_path)

    def _validate_property_names(self, validator: Any, subschema: Node, instance: Any, node: Node) -> Errors:
        for name in instance if isinstance(instance, dict) else ():
            for violation in self.find_violations(subschema, name):
                yield _RedactedError(f"the property name {violation.message}", path=[name])

    def _validate_unevaluated(
        self, keyword: str, validator: Any, subschema: Node, instance: Any, node: Node
    ) -> Errors:
        if validator.is_type(instance, "array" if keyword == "unevaluatedItems" else "object"):
            for key in self._find_unevaluated_keys(keyword, node, instance):
                yield from validator.descend(instance[key], subschema, path=key)

    def _find_unevaluated_keys(self, keyword: str, root: Node, instance: Any) -> list[str | int]:
        evaluated_keys: set[str | int] = set()
        pending, visited = [root], {root}
        while pending:
            node = pending.pop()
            # Ajv treats every item as evaluated by "contains", not only the items that match.
            if (keyword in node and node is not root) or ("contains" in node and isinstance(instance, list)):
                return []
            evaluated_keys.update(key for key, _ in iter_member_subschemas(node, instance))
            pending += set(self.iter_applied_subschemas(node, instance)) - visited
            visited.update(pending)
        keys = instance if isinstance(instance, dict) else range(len(instance))
        return [key for key in keys if key not in evaluated_keys]


def find_violations(node: Node, output: Any) -> list[Violation]:
    validator = InstanceValidator(output)
    return validator.find_violations(node, validator.instance)


def iter_member_subschemas(node: Node, instance: Any) -> Iterator[tuple[str | int, Node]]:
    """Yield each index or key of ``instance`` with each subschema that ``node`` applies to it."""
    if isinstance(instance, list):
        prefix_items = node.get("prefixItems", [])
        yield from enumerate(prefix_items[: len(instance)])
        if "items" in node:
            yield from ((index, node["items"]) for index in range(len(prefix_items), len(instance)))
    for key in instance if isinstance(instance, dict) else ():
        subschemas = _find_property_subschemas(node, key)
        if not subschemas and "additionalProperties" in node:
            subschemas = [node["additionalProperties"]]
        yield from ((key, subschema) for subschema in subschemas)


def format_key(key: str | int) -> str:
    """Omit a long key entirely, because the redaction of secrets would not recognize a truncated one."""
    text = str(key)
    return text if len(text) <= _MAX_SHORT_STRING_LENGTH else f"<key of {len(text):,} characters>"


def _find_property_subschemas(node: Node, key: str) -> list[Node]:
    patterns = node.get("patternProperties", {})
    subschemas = [subschema for pattern, subschema in patterns.items() if has_match(key, pattern)]
    return [*subschemas, node["properties"][key]] if key in node.get("properties", ()) else subschemas


def _validate_pattern_properties(
    validator: Any, patterns: dict[str, Node], instance: Any, node: Node
) -> Errors:
    for pattern, subschema in patterns.items() if isinstance(instance, dict) else ():
        for key in instance:
            if has_match(key, pattern):
                yield from validator.descend(instance[key], subschema, path=key)


def _validate_additional_properties(validator: Any, subschema: Node, instance: Any, node: Node) -> Errors:
    if not isinstance(instance, dict):
        return
    extra_keys = [key for key in instance if not _find_property_subschemas(node, key)]
    if subschema.source is not False:
        for key in extra_keys:
            yield from validator.descend(instance[key], subschema, path=key)
    elif extra_keys:
        names = ", ".join(repr(format_key(key)) for key in extra_keys[:MAX_ERROR_COUNT])
        verb = "was" if len(extra_keys) == 1 else "were"
        yield _RedactedError(f"Additional properties are not allowed ({names} {verb} unexpected)")


def _build_assertion(json_type: str | None, predicate: Callable[[Any, Any], bool]) -> KeywordFunction:
    """Build a keyword that requires ``predicate(instance, keyword_value)`` for instances of ``json_type``."""

    def validate_keyword(validator: Any, keyword_value: Any, instance: Any, node: Node) -> Errors:
        is_applicable = json_type is None or validator.is_type(instance, json_type)
        if is_applicable and not predicate(instance, keyword_value):
            yield ValidationError("The assertion failed.")

    return validate_keyword


def _build_bound_assertion(compare: Callable[[Any, Any], bool]) -> KeywordFunction:
    return _build_assertion(
        "number", lambda number, bound: compare(convert_to_decimal(number), convert_to_decimal(bound))
    )


def _describe_error(error: Any) -> str:
    if isinstance(error, _RedactedError) or error.validator == "required":
        return str(error.message)
    return _describe_keyword(error.schema, error.validator)


@functools.lru_cache(maxsize=4096)
def _describe_keyword(node: Node, keyword: str) -> str:
    """Quote the schema instead of the instance. Cached, because a union's branch can fail for every row."""
    if node.source is False:
        return "is not allowed"
    keyword_value = (node.unresolved_keywords | node.source)[keyword]
    return f"violates {keyword} {json.dumps(keyword_value)[:MAX_QUOTED_LENGTH]}"


def _copy_without_repr(value: Any) -> Any:
    """``jsonschema`` calls ``repr(instance)`` for each error, which is slow for a large instance."""
    if isinstance(value, dict):
        return _JsonObject({_copy_without_repr(key): _copy_without_repr(item) for key, item in value.items()})
    if isinstance(value, list):
        return _JsonArray(map(_copy_without_repr, value))
    if isinstance(value, str) and len(value) > _MAX_SHORT_STRING_LENGTH:
        return _JsonString(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{type(value).__name__} is not a JSON type.")
