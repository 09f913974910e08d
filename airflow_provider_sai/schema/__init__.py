"""The ``output_schema`` argument: validated before it is sent to Sai, and used to validate the output."""

import functools
import json
import logging
import re
import typing
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, WithJsonSchema

from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.schema import dialects, python_types
from airflow_provider_sai.schema.dialects import JsonPath
from airflow_provider_sai.schema.graph import Graph, Node, build_graph
from airflow_provider_sai.schema.validator import (
    MAX_ERROR_COUNT,
    InstanceValidator,
    Violation,
    find_violations,
    format_key,
    iter_member_subschemas,
)

log = logging.getLogger(__name__)

MAX_SCHEMA_BYTES = 32_768
_SCHEMA_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False)
#: Sai's output is always an object, so any other type is wrapped in an object with this field.
VALUE_FIELD = "value"
FILE_FORMAT = "sai-file"
_FILE_FORMAT_VARIANTS = re.compile("sai[-_ ]?file", re.IGNORECASE)
# Sent to Sai, so a change breaks the replay of an idempotency key.
FILE_DESCRIPTION = "The full path of this file on your computer. Save or download the file first."
# These keywords do not determine a location in the output.
_UNSUPPORTED_KEYWORDS = (
    "not",
    "if",
    "contains",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
)

#: A file that the agent saves on its machine. In the task's output, it is the URL of the downloaded copy.
SaiFile = Annotated[str, WithJsonSchema({"type": "string", "format": FILE_FORMAT})]
#: A JSON Schema as a dict or a string, or any type that Pydantic's ``TypeAdapter`` accepts.
SchemaSource = Any


class OutputSchema:
    """
    A JSON Schema that Sai accepts. Create it with :func:`build_output_schema`.

    An ``output`` is what Sai returned. A ``value`` is what the task returns, without the wrapper object.
    """

    def __init__(self, text: str, adapter: TypeAdapter[Any] | None = None, type_name: str = "") -> None:
        _validate_size(text)
        self._value_schema: dict[str, Any] = json.loads(text)
        self._adapter, self._type_name = adapter, type_name
        self._graph = build_graph(self._value_schema, dialects.convert_ajv_keywords)
        self._file_locator = _FileLocator(self._graph)
        self.is_wrapped = adapter is not None and not python_types.is_object_schema(self._value_schema)
        #: The schema that is sent to Sai.
        self.json = _wrap_in_object(self._value_schema) if self.is_wrapped else self._value_schema
        if self.has_files or self.is_wrapped:
            _validate_size(_serialize_schema(self.json))

    def __repr__(self) -> str:
        """Return a deterministic string, because it is part of a mapped task's serialized Dag."""
        return _serialize_schema(self.json)

    @property
    def has_files(self) -> bool:
        return self._file_locator.has_files

    @property
    def is_python_type(self) -> bool:
        return self._adapter is not None

    def find_files(self, output: Any) -> list[tuple[JsonPath, str]]:
        """Return the JSON path and the file path of each ``SaiFile`` in a valid ``output``."""
        return self._file_locator.find_files(self._unwrap_output(output))

    def find_errors(self, output: Any) -> list[str]:
        """Return the validation errors of ``output``. They quote no value, because it can be a secret."""
        try:
            return _format_violations(self._find_violations(self._unwrap_output(output)))
        except Exception as error:
            return [f"/: could not be validated: {type(error).__name__}"]

    def apply_defaults(self, output: Any) -> Any:
        """Return the value of a valid ``output``, with a Python type's omitted defaults as plain JSON."""
        value = self._unwrap_output(output)
        with suppress(Exception):
            if adapter := self._get_adapter(value):
                return python_types.apply_defaults(adapter.core_schema, value)
        return value

    def build_object(self, value: Any) -> Any:
        """Convert the plain JSON that a task returns to an instance of the Python type."""
        assert self._adapter
        return self._adapter.validate_json(json.dumps(value))

    def get_object_error(self, value: Any) -> str | None:
        """Return why :meth:`build_object` would fail. Replacing a secret or a file path can cause that."""
        if (adapter := self._get_adapter(value)) is None:
            return "the unions are nested too deeply for Pydantic"
        violations = python_types.find_type_violations(adapter, self._type_name, value)
        return "; ".join(_format_violations(violations)) or None

    def _unwrap_output(self, output: Any) -> Any:
        # A turn that another client started can have a schema without the wrapper object.
        is_wrapper = self.is_wrapped and isinstance(output, dict) and output.keys() == {VALUE_FIELD}
        return output[VALUE_FIELD] if is_wrapper else output

    def _find_violations(self, value: Any) -> list[Violation]:
        if adapter := self._get_adapter(value):
            violations = find_violations(self._structural_root, value)
            return violations or python_types.find_type_violations(adapter, self._type_name, value)
        if self._adapter is not None:
            log.warning(
                "The output is nested too deeply in the unions of %s for Pydantic, so only its JSON Schema "
                "is validated: no validator runs and no default is applied. Give the unions a discriminator.",
                self._type_name,
            )
        violations = find_violations(self._graph.root, value)
        if violations and self._draft_7_root is not None and not find_violations(self._draft_7_root, value):
            return []
        return violations

    def _get_adapter(self, value: Any) -> TypeAdapter[Any] | None:
        """Return None without a Python type, or if Pydantic would take exponential time for ``value``."""
        if self._adapter is None or python_types.is_too_expensive(self._graph, value):
            return None
        return self._adapter

    @functools.cached_property
    def _structural_root(self) -> Node:
        return build_graph(self._value_schema, dialects.convert_structural_keywords).root

    @functools.cached_property
    def _draft_7_root(self) -> Node | None:
        with suppress(SaiInvalidRequestError):
            if dialects.is_draft_7_or_older(self._value_schema):
                return build_graph(self._value_schema, dialects.convert_draft_7_keywords).root
        return None


class _FileLocator:
    """Finds the ``SaiFile`` fields, and removes their format from the schema because Sai can reject it."""

    def __init__(self, graph: Graph) -> None:
        self._root = graph.root
        self._file_nodes = {
            node for node in graph.nodes if _FILE_FORMAT_VARIANTS.fullmatch(node.get("format", ""))
        }
        #: The file nodes and all nodes from which one is reachable.
        self._ancestors: set[Node] = set()
        new_ancestors = self._file_nodes
        while new_ancestors:
            self._ancestors |= new_ancestors
            parents = {node for node in graph.nodes if not new_ancestors.isdisjoint(node.children)}
            new_ancestors = parents - self._ancestors
        for node in self._ancestors:
            for keyword in _UNSUPPORTED_KEYWORDS:
                if node.get(keyword) in self._ancestors:
                    raise SaiInvalidRequestError(f"output_schema can't have a SaiFile under {keyword!r}.")
        for source in (node.source for node in self._file_nodes):
            if source.pop("format", None):
                source.setdefault("type", "string")
                source["description"] = f"{source.get('description', '')} {FILE_DESCRIPTION}".strip()

    @property
    def has_files(self) -> bool:
        return bool(self._file_nodes)

    def find_files(self, output: Any) -> list[tuple[JsonPath, str]]:
        """Return the JSON path and the file path of each file, in depth-first order."""
        if not self.has_files:
            return []
        validator = InstanceValidator(output)
        file_paths: dict[JsonPath, str] = {}
        pending: list[tuple[Node, JsonPath, Any]] = [(self._root, (), validator.instance)]
        visited = set()
        while pending:
            node, json_path, value = pending.pop()
            if node not in self._ancestors or (node, json_path) in visited:
                continue
            visited.add((node, json_path))
            if node in self._file_nodes and isinstance(value, str):
                file_paths[json_path] = str(value)
            children = [(child, json_path, value) for child in validator.iter_applied_subschemas(node, value)]
            for key, child in iter_member_subschemas(node, value):
                children.append((child, (*json_path, key), value[key]))
            pending += reversed(children)
        return list(file_paths.items())


def build_output_schema(source: SchemaSource) -> OutputSchema:
    """Validate a dict, a JSON string or a type. Cached, because hundreds of tasks can share one schema."""
    if isinstance(source, OutputSchema):
        return source
    if not isinstance(source, (dict, str, Mapping)):
        try:
            hash(source)
        except TypeError:
            return _build_from_type.__wrapped__(source)
        return _build_from_type(source)
    try:
        schema = json.loads(source) if isinstance(source, str) else source
        if isinstance(schema, Mapping):
            return _build_from_text(_serialize_schema(dict(schema)))
    except SaiInvalidRequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise SaiInvalidRequestError(f"output_schema is not plain JSON: {error}") from None
    raise _build_source_error(schema)


_build_from_text = functools.lru_cache(maxsize=64)(OutputSchema)


@functools.lru_cache(maxsize=64, typed=True)
def _build_from_type(source: Any) -> OutputSchema:
    is_annotation = typing.get_origin(source) or type(source).__module__ in ("typing", "typing_extensions")
    if not (isinstance(source, type | TypeAdapter) or is_annotation):
        raise _build_source_error(source)
    type_name = python_types.get_type_name(source)
    try:
        adapter = source if isinstance(source, TypeAdapter) else TypeAdapter(source)
        return OutputSchema(_serialize_schema(python_types.generate_json_schema(adapter)), adapter, type_name)
    except SaiInvalidRequestError:
        raise
    except (PydanticUserError, PydanticUndefinedAnnotation, TypeError, ValueError) as error:
        raise SaiInvalidRequestError(f"output_schema {type_name} has no JSON Schema: {error}") from None


def _build_source_error(source: Any) -> SaiInvalidRequestError:
    return SaiInvalidRequestError(
        "output_schema must be a JSON Schema dict, or a type such as a Pydantic model class or list[Row], "
        f"not {type(source).__name__}."
    )


def _wrap_in_object(schema: dict[str, Any]) -> dict[str, Any]:
    value_schema = {keyword: value for keyword, value in schema.items() if keyword != "$defs"}
    wrapper = {
        "type": "object",
        "properties": {VALUE_FIELD: value_schema},
        "required": [VALUE_FIELD],
        "additionalProperties": False,
    }
    return wrapper | ({"$defs": schema["$defs"]} if "$defs" in schema else {})


def _format_violations(violations: list[Violation]) -> list[str]:
    lines = (f"/{'/'.join(map(format_key, json_path))}: {message}" for json_path, message in violations)
    return list(dict.fromkeys(lines))[:MAX_ERROR_COUNT]


def _validate_size(text: str) -> None:
    if (byte_count := len(text.encode())) > MAX_SCHEMA_BYTES:
        raise SaiInvalidRequestError(
            f"output_schema is {byte_count:,} bytes of JSON; Sai accepts at most {MAX_SCHEMA_BYTES:,}."
        )


def _serialize_schema(schema: dict[str, Any]) -> str:
    return _SCHEMA_ENCODER.encode(schema)
