"""Deserialize a stored XCom to the value that its task pushed."""

from typing import Any
from unittest import mock

from .internals import import_airflow_internals


def deserialize_xcom(serialized: Any) -> Any:
    """
    Deserialize ``serialized``. An object whose class can't be imported or constructed becomes plain data.

    Airflow's allowlist of classes is bypassed, because the test wrote the value. It still applies to tasks.
    """
    serde = import_airflow_internals().serde
    with mock.patch.object(serde, "_match", return_value=True):
        return _deserialize_with_fallback(serialized, serde)


def _deserialize_with_fallback(serialized: Any, serde: Any) -> Any:
    try:
        return serde.deserialize(serialized)
    except Exception:  # Deserialization calls user-defined code, which may raise any exception.
        if isinstance(serialized, list):
            return [_deserialize_with_fallback(item, serde) for item in serialized]
        if serde.CLASSNAME not in serialized:
            return {key: _deserialize_with_fallback(item, serde) for key, item in serialized.items()}
        data = _deserialize_with_fallback(serialized.get(serde.DATA), serde)
        return tuple(data) if serialized[serde.CLASSNAME] == "builtins.tuple" else data
