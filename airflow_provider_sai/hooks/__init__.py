"""``SaiHook``, and the storage paths that it and the operators accept."""

from pathlib import Path
from typing import Any

# The attribute ObjectStoragePath imports fsspec on first use, so it is not imported by name.
from airflow import sdk

from airflow_provider_sai.client.values import validate_text


def validate_path(parameter_name: str, value: Any) -> Path | sdk.ObjectStoragePath:
    if isinstance(value, sdk.ObjectStoragePath | Path):
        return value
    text = validate_text(parameter_name, value)
    # A local path is not parsed as a URL, so that "#" and "?" in a file name are preserved.
    return sdk.ObjectStoragePath(text.strip()) if "://" in text else Path(text).expanduser()


def to_object_storage_path(path: Path | sdk.ObjectStoragePath) -> sdk.ObjectStoragePath:
    return path if isinstance(path, sdk.ObjectStoragePath) else sdk.ObjectStoragePath(str(path.absolute()))
