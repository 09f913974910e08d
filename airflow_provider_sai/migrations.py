"""
Readers for data that earlier releases stored in a format that is no longer written.

A field that was only added needs nothing here, because it has a default.
"""

import time
from collections.abc import Mapping
from typing import Any

from airflow_provider_sai.utils.stored import hash_name, hash_text


def add_turn_trigger_lock(kwargs: dict[str, Any], task: Mapping[str, Any], conn_id: str) -> dict[str, Any]:
    """Release 0.1.0 had no locks. Add one to the kwargs of a trigger that polls an owned turn."""
    is_owned = kwargs["owned"] or kwargs["own_session_id"] is not None
    if kwargs["claim"] or not (is_owned and kwargs["ticket"] and kwargs["machine_id"]):
        return kwargs
    names = ("machine_id", "ticket", "deadline", "turn_id", "owned", "own_session_id")
    lock = {"kind": "taken", "task": task, "conn_id": conn_id, "at": time.time(), "posted": True}
    return kwargs | {"claim": lock | {name: kwargs[name] for name in names}}


def add_queue_trigger_task(kwargs: dict[str, Any], task: Mapping[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 stored neither the task nor its concurrency group in a queue trigger's kwargs."""
    return kwargs | {"task": task, "group": hash_name(task["dag_id"])}


def split_concurrency_group(text: str) -> tuple[str, str, int, int]:
    """Release 0.2.0 stored only the first of the four parts."""
    match text.split("."):
        case [shared_id, run_hash, per_run, per_task] if per_run.isdecimal() and per_task.isdecimal():
            return shared_id, run_hash, int(per_run), int(per_task)
        case _:
            return text, "", 0, 0


def build_refusal_key(turn_id: str) -> str:
    """Release 0.2.0 stored only a receipt's reason, as plain text under this Variable key."""
    return f"sai/v1/refused/{hash_text(turn_id)[:32]}"


def has_unhashed_uploads(uploads: Mapping[str, Any], upload_hashes: Mapping[str, str]) -> bool:
    """Release 0.2.0 stored no hash of an upload, and sent no digests. A resend must not add them."""
    return any(key not in upload_hashes for key in uploads)


def get_sensor_turn_id(event: Mapping[str, Any]) -> str | None:
    """In release 0.2.0 a sensor deferred without storing its turn id, so only the trigger event has it."""
    return event.get("turn_id")
