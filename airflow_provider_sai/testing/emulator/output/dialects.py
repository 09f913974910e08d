"""The JSON Schema drafts as Ajv implements them: each draft's keywords, subschemas and identifiers."""

from collections.abc import Collection, Iterator
from typing import Any

from jsonschema import (
    Draft4Validator,
    Draft7Validator,
    Draft201909Validator,
    Draft202012Validator,
    validators,
)
from referencing import Anchor, Specification

from . import keywords

_MAP_KEYWORDS = (
    "properties",
    "patternProperties",
    "dependencies",
    "dependentSchemas",
    "$defs",
    "definitions",
)
_SUBSCHEMA_KEYWORDS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *_MAP_KEYWORDS,
)


def iter_subschemas(schema: Any, excluded_keywords: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """Yield the direct subschemas of ``schema`` that are objects."""
    for keyword in _SUBSCHEMA_KEYWORDS:
        if isinstance(schema, dict) and keyword in schema and keyword not in excluded_keywords:
            value = schema[keyword]
            if keyword in _MAP_KEYWORDS and isinstance(value, dict):
                value = list(value.values())
            children = value if isinstance(value, list) else [value]
            yield from (child for child in children if isinstance(child, dict))


class Dialect:
    """One draft. ``standard_validator`` supplies its metaschema, and ``implementations`` its keywords."""

    def __init__(
        self, standard_validator: Any, implementations: dict[str, Any], id_keyword: str = "$id"
    ) -> None:
        self.id_keyword = id_keyword
        # No format checker: it would parse patterns with Python's ``re`` instead of RE2.
        self.meta_validator = standard_validator(standard_validator.META_SCHEMA)
        # Unlike jsonschema's older drafts, this applies siblings of ``$ref`` and accepts 1.0 as an integer.
        self.validator_class = validators.create(
            {}, implementations, type_checker=Draft7Validator.TYPE_CHECKER
        )
        self.ignored_keywords = (_DRAFT_2019_KEYWORDS | _DRAFT_2020_KEYWORDS).keys() - implementations.keys()
        # In draft 4 these are flags, which ``minimum`` and ``maximum`` implement.
        self.ignored_keywords -= {"exclusiveMinimum", "exclusiveMaximum"}
        self.specification: Specification[Any] = Specification(  # type: ignore[call-arg]
            name="ajv",
            id_of=self._get_base_uri,
            subresources_of=iter_subschemas,
            anchors_in=self._find_anchors,
            maybe_in_subresource=lambda segments, resolver, subresource: resolver.in_subresource(subresource),
        )

    def _get_base_uri(self, schema: Any) -> str | None:
        uri = schema.get(self.id_keyword) if isinstance(schema, dict) else None
        return uri if isinstance(uri, str) and not uri.startswith("#") else None

    def _find_anchors(self, specification: Specification[Any], schema: Any) -> Iterator[Anchor[Any]]:
        """Ajv accepts the anchor syntax of every draft, unless the metaschema rejects it."""
        names = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
        if isinstance(uri := schema.get(self.id_keyword), str) and uri.startswith("#"):
            names.append(uri.removeprefix("#"))
        for name in names:
            if isinstance(name, str):
                yield Anchor(name, specification.create_resource(schema))  # type: ignore[call-arg]


def _select_keywords(standard_validator: Any, *names: str) -> dict[str, Any]:
    return {name: standard_validator.VALIDATORS[name] for name in names}


def _omit_keywords(implementations: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: function for name, function in implementations.items() if name not in names}


_DRAFT_7_KEYWORDS: dict[str, Any] = {
    **Draft7Validator.VALIDATORS,
    "$ref": keywords.validate_reference,
    "type": keywords.validate_type,
    "multipleOf": keywords.validate_multiple_of,
    "pattern": keywords.validate_pattern,
    "patternProperties": keywords.validate_pattern_properties,
    "additionalProperties": keywords.validate_additional_properties,
    "additionalItems": keywords.validate_additional_items,
}
# ajv-draft-04 also implements the keywords that drafts 6 and 7 added.
_DRAFT_4_KEYWORDS = {
    **_omit_keywords(_DRAFT_7_KEYWORDS, "exclusiveMinimum", "exclusiveMaximum"),
    **_select_keywords(Draft4Validator, "minimum", "maximum"),
}
_DRAFT_2019_KEYWORDS = {
    **_DRAFT_7_KEYWORDS,
    **_select_keywords(Draft202012Validator, "contains", "dependentRequired", "dependentSchemas"),
    **dict.fromkeys(keywords.REFERENCE_KEYWORDS, keywords.validate_reference),
    "unevaluatedItems": keywords.validate_unevaluated_items,
    "unevaluatedProperties": keywords.validate_unevaluated_properties,
}
_DRAFT_2020_KEYWORDS = {
    **_omit_keywords(_DRAFT_2019_KEYWORDS, "additionalItems"),
    **_select_keywords(Draft202012Validator, "items", "prefixItems"),
}

DRAFT_4 = Dialect(Draft4Validator, _DRAFT_4_KEYWORDS, id_keyword="id")
DRAFT_7 = Dialect(Draft7Validator, _DRAFT_7_KEYWORDS)
DRAFT_2019 = Dialect(Draft201909Validator, _DRAFT_2019_KEYWORDS)
DRAFT_2020 = Dialect(Draft202012Validator, _DRAFT_2020_KEYWORDS)
_DIALECT_BY_NAME = {"draft-04": DRAFT_4, "draft-07": DRAFT_7, "2019-09": DRAFT_2019, "2020-12": DRAFT_2020}


def get_candidate_dialects(schema_uri: str) -> list[Dialect]:
    """Return the dialect that the ``$schema`` value ``schema_uri`` names, or the defaults, newest first."""
    declared_dialects = [dialect for name, dialect in _DIALECT_BY_NAME.items() if name in schema_uri]
    return declared_dialects or [DRAFT_2020, DRAFT_2019, DRAFT_7]
