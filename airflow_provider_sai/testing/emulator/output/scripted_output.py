"""Serialize a scripted output to the JSON that Sai would send."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, RootModel
from pydantic_core import PydanticSerializationError, to_jsonable_python


def serialize_output(value: Any) -> Any:
    """Convert ``value`` to JSON data. Models use their validation aliases, not their serialization format."""
    if isinstance(value, RootModel):
        return serialize_output(value.root)
    if fields := getattr(type(value), "__pydantic_fields__", None):
        extras = serialize_output(getattr(value, "model_extra", None) or {})
        return {
            _get_validation_key(value, name, fields[name].validation_alias): _serialize_field(value, name)
            for name in fields
        } | extras
    if dataclasses.is_dataclass(value):
        return {field.name: _serialize_field(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {serialize_output(key): serialize_output(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(serialize_output, value))
    # Pydantic rejects lone surrogates, which Sai can send.
    return value if type(value) is str else to_jsonable_python(value)


def _get_validation_key(instance: Any, name: str, alias: Any) -> str:
    if not getattr(instance, "model_config", {}).get("validate_by_alias", True):
        return name
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias or name]
    paths = (choice.path if isinstance(choice, AliasPath) else [choice] for choice in choices)
    return next((str(path[0]) for path in paths if len(path) == 1), name)


def _serialize_field(instance: Any, name: str) -> Any:
    try:
        return serialize_output(getattr(instance, name))
    except PydanticSerializationError:
        if not isinstance(instance, BaseModel):
            raise
        # A custom type, which only the model's serializer supports.
        return instance.model_dump(mode="json", include={name}, by_alias=False)[name]
