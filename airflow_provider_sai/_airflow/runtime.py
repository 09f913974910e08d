"""Airflow's runtime services: secret masking, ``pre_execute`` hooks, task states and Required Actions."""

import functools
import re
from collections.abc import Callable
from typing import Any

from airflow.sdk import BaseOperator, Context, conf
from airflow.sdk._shared import secrets_masker
from airflow.sdk.definitions.context import KNOWN_CONTEXT_KEYS, render_template_to_string
from airflow.sdk.exceptions import AirflowNotFoundException, AirflowRuntimeError
from airflow.sdk.observability import stats

__all__ = ["KNOWN_CONTEXT_KEYS", "AirflowNotFoundException", "render_template_to_string", "stats"]
#: The scheduler fails a rescheduled task that restarts before its worker's exit is reported. Under load,
#: 5 seconds are not enough.
MIN_RESCHEDULE_SECONDS = 30


def redact_text(text: str) -> str:
    """Redact the values that are masked in this process."""
    return str(secrets_masker.redact(text))


def is_sensitive_name(name: str) -> bool:
    return bool(secrets_masker.should_hide_value_for_key(name))  # type: ignore[no-untyped-call]


def get_masked_values() -> set[str]:
    return set(map(_unescape_pattern, list(secrets_masker._secrets_masker().patterns)))


@functools.lru_cache(maxsize=256)
def _unescape_pattern(pattern: str) -> str:
    return re.sub(r"\\(.)", r"\1", pattern, flags=re.DOTALL)


def mask_value(secret: str) -> None:
    """Add ``secret`` to the log maskers of this process and its supervisor."""
    from airflow.sdk.log import mask_secret

    mask_secret(secret)


def has_remote_logging() -> bool:
    return bool(conf.getboolean("logging", "remote_logging", fallback=False))


def guard_pre_execute(task: Any, guard: Callable[[Callable[[], Any], Context], None]) -> None:
    """Wrap the task's ``pre_execute`` hooks, which include ``skip_if`` and ``run_if``, in ``guard``."""

    def wrap_hook(hook: Any) -> Callable[[Any], None]:
        def run_hook(context: Any) -> None:
            from airflow.sdk.execution_time.callback_runner import create_executable_runner

            runner = create_executable_runner(hook, context.get("outlet_events"), logger=task.log)
            guard(lambda: runner.run(context), context)

        return run_hook

    if task._pre_execute_hook is not None:
        task._pre_execute_hook = wrap_hook(task._pre_execute_hook)
    if type(task).pre_execute is not BaseOperator.pre_execute:
        task.pre_execute = wrap_hook(task.pre_execute)


def read_task_states(ti: Any, task_ids: set[str], map_index: int | None) -> dict[str, str | None]:
    """Return the states of ``task_ids`` in the Dag run of ``ti``. ``map_index=None`` selects all. Blocks."""
    if not task_ids:
        return {}
    runs = ti.get_task_states(ti.dag_id, map_index=map_index, task_ids=sorted(task_ids), run_ids=[ti.run_id])
    return {name: getattr(state, "value", state) for name, state in runs.get(ti.run_id, {}).items()}


def open_required_action(ti: Any, **request: Any) -> None:
    from airflow.sdk.execution_time.hitl import upsert_hitl_detail

    upsert_hitl_detail(ti_id=ti.id, **request)


def close_required_action(ti: Any, reason: str) -> None:
    """Close the task instance's Required Action, if it is open. Blocks. Only a triggerer can call this."""
    from airflow.sdk.execution_time.hitl import get_hitl_detail_content_detail, update_hitl_detail_response

    # Airflow's UI shows only "Response received" and the response's params, so the reason is a param.
    params = {"Closed without an answer": reason}
    try:
        if not get_hitl_detail_content_detail(ti.id).response_received:
            update_hitl_detail_response(ti.id, chosen_options=[reason], params_input=params)
    except AirflowRuntimeError:
        return


def read_connection(conn_id: str) -> Any:
    """Read a connection as Airflow's CLI does: from the secrets backends, including the database."""
    from airflow.models.connection import Connection

    return Connection.get_connection_from_secrets(conn_id)
