"""XCom access, and checks that locate a value that XCom can't store, where Airflow gives only a traceback."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from airflow.sdk import BaseOperator, conf
from airflow.sdk.exceptions import AirflowRuntimeError

MAX_KEY_LENGTH = 512
_PUSHED_KEYS = ("return_value", "sai_turn", "sai_source", "sai_turn_id", "sai_session_id", "sai_machine_id")
_PROBE_KEY = "sai_trial"
# Airflow inserts an XCom's key in a URL without escaping it.
_URL_UNSAFE_KEY = re.compile(r"[#?\x00-\x1f\x7f]|%[0-9A-Fa-f]{2}|(^|/)\.{0,2}(/|$)|/(slice|item/-?\d+)$")
# Airflow's serializer rejects a dict that has one of these key sets, or deserializes it as another type.
_SERIALIZER_KEY_SETS = ({"__classname__"}, {"__id__"}, {"__type", "__var"})
# JSON that does not match contains no unsafe value.
_UNSAFE_JSON = re.compile(r'"__|\\u0000|\d{19}|\de\+|NaN|Infinity')


def allow_xcom_class(cls: type) -> None:
    """Let this process deserialize ``cls``, as ``[core] allowed_deserialization_classes`` does."""
    from airflow.sdk.serde import allow_class

    allow_class(cls)


def read_xcom(ti: Any, key: str) -> Any:
    """Read an XCom of ``ti``. Blocks. A trigger's task instance has no ``xcom_pull``."""
    from airflow.sdk.execution_time.xcom import XCom

    try:
        return XCom.get_one(
            key=key, dag_id=ti.dag_id, task_id=ti.task_id, run_id=ti.run_id, map_index=ti.map_index
        )
    except AirflowRuntimeError as error:
        # 3.4 rejects the requests of a trigger whose try has been cleared or deleted.
        if (error.error.detail or {}).get("status_code") in (403, 404, 410):
            return None
        raise


def can_round_trip_xcom(ti: Any, value: Any) -> bool:
    """Return whether the XCom backend and the database return ``value`` unchanged. Blocks."""
    from airflow.sdk.execution_time.xcom import XCom

    try:
        ti.xcom_push(_PROBE_KEY, value)
    except Exception:
        return False
    try:
        return bool(read_xcom(ti, _PROBE_KEY) == value)
    except Exception:
        return False
    finally:
        ti.xcom_push(_PROBE_KEY, True)  # XCom.delete reads the value first.
        XCom.delete(
            key=_PROBE_KEY, dag_id=ti.dag_id, task_id=ti.task_id, run_id=ti.run_id, map_index=ti.map_index
        )


def get_mapping_error(task: BaseOperator, ti: Any, output: Any) -> str | None:
    """Return why Airflow will reject ``output`` if a downstream task maps over it, or None. Blocks."""
    from airflow.sdk.execution_time import task_runner

    if not any(task.iter_mapped_dependants()) or ti.is_mapped:
        return None
    if not isinstance(output, list | dict):
        return "/ is not a list or object, and a downstream task maps over it"
    if len(output) > conf.getint("core", "max_map_length", fallback=1024):
        # The API server enforces the limit, and its setting may be higher than this worker's.
        try:
            task_runner._xcom_push(ti, "return_value", output, mapped_length=len(output))
        except Exception as error:
            if "unmappable_return_value_length" in str(getattr(error, "detail", error)):
                return f"/ contains {len(output):,} items, which exceeds [core] max_map_length"
    return None


def get_key_error(key: str) -> str | None:
    """Return why an output field named ``key`` can't be pushed as a separate XCom, or None."""
    if key in _PUSHED_KEYS:
        return "the task already pushes an XCom with that key"
    if _URL_UNSAFE_KEY.search(key) or len(key) > MAX_KEY_LENGTH:
        return "Airflow would truncate or alter that key"
    return None


def find_top_level_fields(schema: Mapping[str, Any]) -> set[str]:
    """Return the property names that ``schema`` declares for the root object."""
    names, stack, visited_ids = set[str](), [schema], set[int]()
    while stack:
        if isinstance(subschema := stack.pop(), Mapping) and id(subschema) not in visited_ids:
            visited_ids.add(id(subschema))
            names.update(subschema.get("properties", ()), subschema.get("required", ()))
            stack += [*subschema.get("allOf", ()), *subschema.get("anyOf", ()), *subschema.get("oneOf", ())]
            if match := re.fullmatch(r"#/(\$defs|definitions)/(.+)", subschema.get("$ref", "")):
                stack.append(schema.get(match[1], {}).get(match[2]))
    return names


def get_output_error(output: Any, can_round_trip: Callable[[Any], bool], *, as_fields: bool) -> str | None:
    """
    Return the JSON path and a description of a value in ``output`` that XCom can't store, or None.

    :param can_round_trip: Tests a value whose support depends on the database or the XCom backend.
    :param as_fields: Each field is pushed as a separate XCom, as with ``multiple_outputs=True``.
    """
    if as_fields and not isinstance(output, dict):
        return "/ is not an object, which multiple_outputs=True requires"
    for name in output if as_fields else ():
        if error := get_key_error(name):
            return f"the field {name!r} can't be pushed as a separate XCom, because {error}"
    if not _UNSAFE_JSON.search(json.dumps(output)):
        return None
    supported_descriptions = set()
    for json_path, description, sample in _iter_unsafe_values(output, ""):
        if description not in supported_descriptions and (sample is None or not can_round_trip(sample)):
            return f"{json_path or '/'} contains {description}"
        supported_descriptions.add(description)
    return None


def _iter_unsafe_values(value: Any, json_path: str) -> Iterator[tuple[str, str, Any]]:
    """Yield a JSON path, a description, and a sample to test, which is None if no backend supports it."""
    if isinstance(value, dict):
        for keys in _SERIALIZER_KEY_SETS:
            if keys <= value.keys():
                yield json_path, f"the key {min(keys)}, which Airflow's serializer reserves", None
        for key, item in value.items():
            yield from _iter_unsafe_values(key, f"{json_path}/{key}")
            yield from _iter_unsafe_values(item, f"{json_path}/{key}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _iter_unsafe_values(item, f"{json_path}/{index}")
    elif isinstance(value, str) and "\0" in value:
        yield json_path, "the character U+0000, which the database rejects", "\0"
    elif isinstance(value, float) and not math.isfinite(value):
        yield json_path, "a number that is not finite as a double", None
    elif isinstance(value, int | float) and not -(2**63) <= value < 2**63:
        digit_count = len(str(int(value)))
        yield json_path, f"the {type(value).__name__} of {digit_count} digits, which is too large", value
