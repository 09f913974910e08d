"""A Python type as ``output_schema``: its JSON Schema, its validation by Pydantic, and its defaults."""

import dataclasses
import json
import re
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import ErrorDetails, SchemaValidator, core_schema, to_jsonable_python

from airflow_provider_sai.schema.assertions import get_pattern_error
from airflow_provider_sai.schema.graph import Graph, Node
from airflow_provider_sai.schema.validator import MAX_ERROR_COUNT, Violation

type CoreSchema = Mapping[str, Any]
type LookupPath = list[str | int]

# The keys under which a wrapper core schema stores its inner schema.
_INNER_SCHEMA_KEYS = ("schema", "json_schema", "lax_schema", "arguments_schema")
_MAX_MESSAGE_LENGTH = 500
# A wide union validates a value once per member. Only nested unions go far beyond this count.
_MAX_EXPECTED_VISITS = 100
_MAX_REPEATED_VISITS = 1_000_000


class _SaiSchemaGenerator(GenerateJsonSchema):
    """Omits the generated keywords that Sai can't compile. Pydantic still enforces them."""

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        # Pydantic 2.12 and 2.13 generate a pattern with a lookahead for a Decimal string.
        generated = super().decimal_schema(schema)
        for branch in generated.get("anyOf", [generated]):
            if "pattern" in branch and get_pattern_error(branch["pattern"]):
                del branch["pattern"]
        return generated

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        generated = super().default_schema(schema)
        try:
            json.dumps(generated.get("default"), allow_nan=False)
        except ValueError:
            # JSON can't represent infinity.
            del generated["default"]
        return generated


def generate_json_schema(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    return adapter.json_schema(schema_generator=_SaiSchemaGenerator)


def is_object_schema(schema: dict[str, Any]) -> bool:
    # The schema of a recursive type has only a $ref at its root.
    root = schema["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    return bool(root.get("type") == "object")


def get_type_name(source: Any) -> str:
    return source.__name__ if isinstance(source, type) else re.sub(r"[\w.]+\.(?=\w)", "", repr(source))[:200]


def find_type_violations(adapter: TypeAdapter[Any], type_name: str, output: Any) -> list[Violation]:
    text = json.dumps(output)
    try:
        adapter.validate_json(text)
    except ValidationError as error:
        details = error.errors(include_input=False)[:MAX_ERROR_COUNT]
        return [Violation(detail["loc"], _describe_error(detail, output)) for detail in details]
    except Exception as error:
        # Pydantic propagates all but ValueError and AssertionError. The message often contains a value.
        function_name = traceback.extract_tb(error.__traceback__)[-1].name
        return [
            Violation((), f"a validator of {type_name} raised {type(error).__name__} in {function_name}()")
        ]
    return []


def _describe_error(error: ErrorDetails, output: Any) -> str:
    context = error.get("ctx", {})
    is_builtin_error = "url" in error and error["type"] not in ("value_error", "assertion_error")
    if not is_builtin_error:
        return _redact_values(error["msg"], output)
    if "tag" in context:
        return f"{context['discriminator']} should be one of {context['expected_tags']}"
    # A parser's error quotes the input at which it stopped.
    return error["msg"].removesuffix(f", {context.get('error')}")


def _redact_values(message: str, output: Any) -> str:
    """Redact the values of ``output`` in the ``message`` of a user-defined validator."""
    lowercase_message = message.lower()
    quoted_values = {text for text in _iter_encodings(output) if text and text.lower() in lowercase_message}
    for text in sorted(quoted_values, key=len, reverse=True):
        # A short value is redacted only as a whole word, so that "a" leaves the message legible.
        pattern = re.escape(text) if len(text) > 3 else rf"(?<!\w){re.escape(text)}(?!\w)"
        message = re.sub(pattern, "***", message, flags=re.IGNORECASE)
    return message[:_MAX_MESSAGE_LENGTH]


def _iter_encodings(output: Any) -> Iterator[str]:
    pending = [output]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str):
            yield from (value.strip(), repr(value)[1:-1], json.dumps(value)[1:-1])
        elif value is not None and not isinstance(value, bool):
            yield from (repr(value), repr(value).removesuffix(".0"))


def is_too_expensive(graph: Graph, output: Any) -> bool:
    """
    Predict whether Pydantic would take exponential time for ``output``.

    Pydantic tries every member of a union, so mutually recursive members double the time at each level of
    the output. That runs in native code, which can't be interrupted.
    """
    if not any(map(_is_container_union, graph.nodes)):
        return False
    repeated_visits = 0
    # Each part of the output, with the number of times that Pydantic validates it against each node.
    pending = [(output, Counter([graph.root]))]
    while pending and repeated_visits <= _MAX_REPEATED_VISITS:
        value, visit_counts = pending.pop()
        if not isinstance(value, dict | list):
            continue
        visits = [
            (node, count) for root, count in visit_counts.items() for node in _iter_visited_nodes(root, value)
        ]
        repeated_visits += sum(count for _, count in visits if count > _MAX_EXPECTED_VISITS) * len(value)
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(member, dict | list):
                member_visit_counts: Counter[Node] = Counter()
                for node, count in visits:
                    if (member_node := _get_member_node(node, key)) is not None:
                        member_visit_counts[member_node] += count
                pending.append((member, member_visit_counts))
    return repeated_visits > _MAX_REPEATED_VISITS


def _is_container_union(node: Node) -> bool:
    """Return True for a union in which at least two members can contain nested values."""
    members = node.get("anyOf", ())
    return sum("$ref" in member or member.get("type") in ("array", "object") for member in members) > 1


def _iter_visited_nodes(node: Node, value: Any) -> Iterator[Node]:
    yield node
    subschemas = list(node.iter_in_place_subschemas())
    if "oneOf" in node:
        # With a discriminator, Pydantic validates only one member.
        subschemas = [subschema for subschema in subschemas if _has_matching_tag(subschema, value)][:1]
    for subschema in subschemas:
        yield from _iter_visited_nodes(subschema, value)


def _has_matching_tag(member: Node, value: Any) -> bool:
    fields = member.get("$ref", member).get("properties", {})
    tags = {name: field["const"] for name, field in fields.items() if "const" in field}
    return not isinstance(value, dict) or all(value.get(name, tag) == tag for name, tag in tags.items())


def _get_member_node(node: Node, key: str | int) -> Any:
    if isinstance(key, str):
        fallbacks = [*node.get("patternProperties", {}).values(), node.get("additionalProperties")]
        return node.get("properties", {}).get(key, fallbacks[0])
    prefix_items = node.get("prefixItems", [])
    return prefix_items[key] if key < len(prefix_items) else node.get("items")


def apply_defaults(schema: CoreSchema, output: Any) -> Any:
    """
    Return a copy of ``output`` with the omitted defaults applied, except those that JSON can't represent.

    Dumping the validated model would also run its validators and serializers on Sai's values. Instead, this
    traverses the JSON together with the core ``schema``, which describes how Pydantic validates each value.
    """
    result = _copy_containers(output)
    _DefaultApplier().apply_defaults(schema, result)
    return result


class _DefaultApplier:
    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._validators: dict[int, SchemaValidator] = {}
        # An explicit stack, because a deep output would exceed the recursion limit.
        self._pending: list[tuple[CoreSchema, Any, Any]] = []

    def apply_defaults(self, schema: CoreSchema, output: Any) -> None:
        self._pending.append((schema, output, {}))
        while self._pending:
            schema, value, config = self._pending.pop()
            if isinstance(value, dict | list):
                # A before-validator can restructure this value. Other values still get their defaults.
                with suppress(Exception):
                    config = schema.get("config", config)
                    children = self._visit_value(schema, value, config)
                    self._pending += [(child, item, config) for child, item in children if child]

    def _visit_value(self, schema: CoreSchema, value: Any, config: Any) -> list[tuple[Any, Any]]:
        """Apply the defaults of ``value``, and return each child's core schema and value."""
        match schema["type"]:
            case "definitions":
                self._definitions |= {definition["ref"]: definition for definition in schema["definitions"]}
            case "definition-ref":
                return [(self._definitions[schema["schema_ref"]], value)]
            case "model-fields" | "typed-dict" | "dataclass-args":
                return self._apply_field_defaults(schema, value, config)
            case "union" | "tagged-union":
                return [(self._validate_value(schema, value, config), value)]
            case "dict" | "ordered-dict" | "counter" | "frozendict":
                return [(schema.get("values_schema"), item) for item in value.values()]
            case "tuple":
                schemas = schema["items_schema"]
                return [(schemas[min(index, len(schemas) - 1)], item) for index, item in enumerate(value)]
            case "arguments" | "named-tuple":
                members = schema.get("arguments_schema") or schema["fields"]
                return [(member["schema"], item) for member, item in zip(members, value, strict=False)]
            case "chain":
                return [(schema["steps"][0], value)]
        if "items_schema" in schema:
            return [(schema["items_schema"], item) for item in value]
        return [(schema[key], value) for key in _INNER_SCHEMA_KEYS if key in schema][:1]

    def _apply_field_defaults(
        self, schema: CoreSchema, value: dict[str, Any], config: Any
    ) -> list[tuple[Any, Any]]:
        fields = schema["fields"]
        if isinstance(fields, list):
            fields = {field["name"]: field for field in fields if field.get("init", True)}
        children, defaults, extras = [], {}, dict(value)
        for name, field in fields.items():
            paths = _get_lookup_paths(name, field.get("validation_alias"), config)
            if provided := [item for path in paths for item in _find_value(path, value)]:
                children.append((field["schema"], provided[0]))
                extras.pop(_get_property_name(name, paths), None)
            elif field["schema"]["type"] == "default":
                with suppress(Exception):
                    default = _serialize_default(
                        self._get_default(schema, name, field["schema"], value, config)
                    )
                    defaults[_get_property_name(name, paths)] = default
        value |= {key: default for key, default in defaults.items() if key not in value}
        return children + [(schema.get("extras_schema"), item) for item in extras.values()]

    def _get_default(self, owner: CoreSchema, name: str, field: CoreSchema, value: Any, config: Any) -> Any:
        if not field.get("default_factory_takes_data"):
            return field["default_factory"]() if "default_factory" in field else field["default"]
        # The factory takes the validated values of the other fields, so Pydantic must call it.
        validated = self._validate_value(owner, value, config)
        return (validated[0] if isinstance(validated, tuple) else validated)[name]

    def _validate_value(self, schema: CoreSchema, value: Any, config: Any) -> Any:
        """Validate ``value`` with Pydantic. For a union, return the core schema of the selected member."""
        if id(schema) not in self._validators:
            subschema: Any = {key: item for key, item in schema.items() if key != "ref"}
            if isinstance(choices := subschema.get("choices"), dict):
                subschema["choices"] = {tag: _wrap_union_member(choice) for tag, choice in choices.items()}
            elif choices:
                subschema["choices"] = [
                    _wrap_union_member(choice[0] if isinstance(choice, tuple) else choice)
                    for choice in choices
                ]
            root_schema = core_schema.definitions_schema(subschema, list(self._definitions.values()))
            self._validators[id(schema)] = SchemaValidator(root_schema, config)
        return self._validators[id(schema)].validate_json(json.dumps(value))


def _wrap_union_member(choice: Any) -> Any:
    """Wrap a union member so that validation returns its core schema instead of the value."""
    return core_schema.no_info_after_validator_function(lambda _: choice, choice)


def _get_lookup_paths(name: str, alias: Any, config: Any) -> list[LookupPath]:
    """Return the paths at which Pydantic looks up a field, in order of precedence."""
    if alias is None or not config.get("validate_by_alias", True):
        return [[name]]
    paths: list[LookupPath] = (
        [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    )
    return [*paths, [name]] if config.get("validate_by_name") else paths


def _get_property_name(name: str, paths: list[LookupPath]) -> str:
    """Return the field's property name in the JSON Schema."""
    return next((str(path[0]) for path in paths if len(path) == 1), name)


def _find_value(path: LookupPath, value: Any) -> list[Any]:
    """Return a list with the value at ``path``, or an empty list if there is none."""
    try:
        for key in path:
            value = value[key]
    except LookupError, TypeError:
        return []
    return [value]


def _serialize_default(default: Any) -> Any:
    """Return the JSON input that validates to ``default``. Raise an exception if there is none."""
    if default is None or type(default) in (str, int, bool):
        return default
    return json.loads(json.dumps(to_jsonable_python(_convert_models(default)), allow_nan=False))


def _convert_models(value: Any) -> Any:
    """Convert models and dataclasses to dicts, keyed by validation alias instead of serialization alias."""
    if isinstance(value, Secret | SecretStr | SecretBytes):
        raise TypeError(
            "A secret must not be in the output, and its masked form would be an incorrect value."
        )
    if isinstance(value, RootModel):
        return _convert_models(value.root)
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return {key: _convert_models(item) for key, item in _get_field_values(value).items()}
    if isinstance(value, Mapping):
        return {key: _convert_models(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_convert_models(item) for item in value]
    return value


def _get_field_values(instance: Any) -> dict[str, Any]:
    model_class = type(instance)
    if not hasattr(model_class, "__pydantic_fields__"):
        return {
            field.name: getattr(instance, field.name)
            for field in dataclasses.fields(model_class)
            if field.init
        }
    config = getattr(model_class, "model_config", None) or getattr(model_class, "__pydantic_config__", {})
    members = dict(getattr(instance, "model_extra", None) or {})
    for name, field in model_class.__pydantic_fields__.items():
        alias = field.validation_alias
        alias = alias.convert_to_aliases() if hasattr(alias, "convert_to_aliases") else alias
        members[_get_property_name(name, _get_lookup_paths(name, alias, config))] = getattr(instance, name)
    return members


def _copy_containers(value: Any) -> Any:
    """Copy only the containers, because a number can be a subclass that preserves its JSON literal."""
    if isinstance(value, dict):
        return dict(zip(value, map(_copy_containers, value.values()), strict=True))
    return list(map(_copy_containers, value)) if isinstance(value, list) else value
