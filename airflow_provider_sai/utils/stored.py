"""The base class of all stored formats, and the hashes in their keys."""

import hashlib

from pydantic import BaseModel, ConfigDict


class StoredModel(BaseModel):
    """A field's alias is its stored name, which must never change. A new field needs a default."""

    model_config = ConfigDict(
        defer_build=True, hide_input_in_errors=True, validate_by_name=True, serialize_by_alias=True
    )


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def hash_name(name: str) -> str:
    """Return a replacement for ``name`` in a Variable key, which must be short and valid in a URL."""
    return hash_text(name)[:16]
