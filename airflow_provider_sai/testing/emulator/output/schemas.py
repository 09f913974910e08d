"""Output schema compilation as Sai appears to do it: Ajv's dialects, RE2 patterns, no remote references."""

import json
from functools import lru_cache
from typing import Any

import re2
from jsonschema import Draft7Validator
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from .dialects import DRAFT_4, DRAFT_7, Dialect, get_candidate_dialects, iter_subschemas
from .keywords import REFERENCE_KEYWORDS, ResolvedReference, compile_pattern


class InvalidSchemaError(ValueError):
    pass


class Schema:
    """A compiled schema. The constructor raises ``InvalidSchemaError`` if the JSON ``text`` is invalid."""

    def __init__(self, text: str) -> None:
        self._dialect = _detect_dialect(json.loads(text, parse_float=_parse_javascript_number))
        self.contents: dict[str, Any] = json.loads(text)
        self._compile_subschemas()
        self._validator = self._dialect.validator_class(self.contents, registry=Registry())

    def omit_ignored_keywords(self, subschema: dict[str, Any]) -> dict[str, Any]:
        """Return ``subschema`` without the keywords that only other drafts implement."""
        return {key: value for key, value in subschema.items() if key not in self._dialect.ignored_keywords}

    def is_valid_against(self, subschema: Any, value: Any) -> bool:
        return bool(self._validator.evolve(schema=subschema).is_valid(value))

    def get_errors(self, value: Any) -> list[str]:
        return [
            f"/{'/'.join(map(str, error.absolute_path))} {error.message}"
            for error in self._validator.iter_errors(value)
        ]

    def _compile_subschemas(self) -> None:
        """Validate each reachable subschema and resolve its references. Ajv skips unused definitions too."""
        create_resource = self._dialect.specification.create_resource
        root_resolver = Registry().resolver_with_root(create_resource(self.contents))
        excluded_keywords = {"$defs", "definitions", *self._dialect.ignored_keywords}
        pending, visited_ids = [(self.contents, root_resolver)], set()
        while pending:
            subschema, resolver = pending.pop()
            if id(subschema) in visited_ids or not isinstance(subschema, dict):
                continue
            visited_ids.add(id(subschema))
            # At any depth, ``$schema`` would make jsonschema switch to its standard validator.
            subschema.pop("$schema", None)
            _validate_patterns(subschema)
            _validate_ajv_restrictions(subschema, self._dialect)
            for keyword in REFERENCE_KEYWORDS:
                if keyword in subschema and keyword not in excluded_keywords:
                    targets_root = self._is_dynamic_reference_to_root(keyword, subschema[keyword])
                    resolved = _resolve_reference(
                        subschema[keyword], root_resolver if targets_root else resolver
                    )
                    subschema[keyword] = reference = ResolvedReference(subschema[keyword])
                    reference.target = resolved.contents
                    pending.append((resolved.contents, resolved.resolver))
            for child in iter_subschemas(subschema, excluded_keywords):
                pending.append((child, resolver.in_subresource(create_resource(child))))

    def _is_dynamic_reference_to_root(self, keyword: str, reference: object) -> bool:
        """The root is the outermost dynamic scope, so its anchor overrides that of an embedded resource."""
        if keyword == "$recursiveRef":
            return self.contents.get("$recursiveAnchor") is True
        return keyword == "$dynamicRef" and reference == f"#{self.contents.get('$dynamicAnchor')}"


def _parse_javascript_number(text: str) -> float:
    """JavaScript does not distinguish 1.0 from 1, but jsonschema's draft 4 metaschema validator does."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _detect_dialect(contents: dict[str, Any]) -> Dialect:
    """Return the first candidate dialect whose metaschema accepts ``contents``."""
    if not isinstance(schema_uri := contents.get("$schema", ""), str):
        raise InvalidSchemaError("$schema must be a string")
    meta_errors = []
    for dialect in get_candidate_dialects(schema_uri):
        meta_errors.append(best_match(dialect.meta_validator.iter_errors(contents)))
        if meta_errors[-1] is None:
            return dialect
    raise InvalidSchemaError(f"{meta_errors[0].json_path}: {meta_errors[0].message}")


def _resolve_reference(reference: object, resolver: Any) -> Any:
    if not isinstance(reference, str):
        raise InvalidSchemaError(f"the reference {reference!r} is not a string")
    try:
        return resolver.lookup(reference)
    except Unresolvable:
        raise InvalidSchemaError(f"the reference {reference!r} leads nowhere") from None


def _validate_patterns(subschema: dict[str, Any]) -> None:
    for pattern in (subschema.get("pattern", ""), *subschema.get("patternProperties", ())):
        try:
            compile_pattern(pattern)
        except re2.error:
            raise InvalidSchemaError(f"the pattern {pattern!r} is not valid RE2") from None


def _validate_ajv_restrictions(subschema: dict[str, Any], dialect: Dialect) -> None:
    """Reject what Ajv fails to compile, although jsonschema's metaschemas accept it."""
    if "id" in subschema and dialect.id_keyword != "id":
        raise InvalidSchemaError("the keyword id requires draft 4; use $id")
    if subschema.get("enum") == []:
        raise InvalidSchemaError("enum must not be empty")
    if dialect is DRAFT_7 and not Draft7Validator({"uniqueItems": True}).is_valid(subschema.get("enum")):
        raise InvalidSchemaError("enum must not contain duplicates in draft 7")
    if dialect is DRAFT_4:
        _validate_exclusive_flags(subschema)
    if "nullable" in subschema:
        _validate_nullable(subschema)


def _validate_exclusive_flags(subschema: dict[str, Any]) -> None:
    """The draft 4 metaschema has this rule, but does not apply it below newer keywords such as ``if``."""
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if flag in subschema and not (isinstance(subschema[flag], bool) and bound in subschema):
            raise InvalidSchemaError(f"{flag} must be a boolean in draft 4, and requires {bound}")


def _validate_nullable(subschema: dict[str, Any]) -> None:
    if not isinstance(subschema["nullable"], bool) or "type" not in subschema:
        raise InvalidSchemaError("nullable must be a boolean, and requires type")
    type_names = subschema["type"] if isinstance(subschema["type"], list) else [subschema["type"]]
    if "null" in type_names and not subschema["nullable"]:
        raise InvalidSchemaError("nullable: false contradicts type: null")


@lru_cache(maxsize=64)
def compile_schema(text: str) -> Schema:
    """Compile the JSON ``text``. Cached, because compilation is slow and mapped tasks repeat one schema."""
    return Schema(text)
