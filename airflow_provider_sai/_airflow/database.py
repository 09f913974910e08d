"""
Variables and task states in Airflow's database. Each call blocks.

A task or a trigger sends requests to its supervisor. The CLI, the scheduler and the API server use SQL.
``Variable.get`` is unsuitable: it queries the secrets backends first, and reports an error as "not found".
An I/O error of either path is raised as an ``OSError``. Any other error is a defect, and is raised unchanged.
"""

import contextlib
import json
import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

from airflow_provider_sai.client.errors import SaiConfigError
from airflow_provider_sai.coordination.store import (
    DELETED_STATE,
    ENDED_STATES,
    LockKey,
    LockKind,
    TaskRef,
    TaskStatus,
)
from airflow_provider_sai.execution.state import STATE_KEY
from airflow_provider_sai.version_compat import HAS_REGIONS, TASK_INDEX_COLUMNS

# Airflow's maximum page size. With pagination, a concurrent write could shift a lock out of the listing.
MAX_KEY_COUNT = 10_000
# The Execution API would reject the same request again.
_INVALID_REQUEST_STATUSES = (400, 405, 413, 422)
# The supervisor reports an exception that it raised itself by the name of its type.
_PROGRAMMING_ERRORS = ("AssertionError", "AttributeError", "IndexError", "KeyError", "NameError", "TypeError")


def list_variable_keys(prefix: str) -> list[str]:
    if _get_supervisor():
        return list(_send_request("GetVariableKeys", prefix=prefix, limit=MAX_KEY_COUNT, offset=0).keys)
    from airflow.models.variable import Variable
    from sqlalchemy import select

    with open_session() as session:
        return list(session.scalars(select(Variable.key).where(Variable.key.startswith(prefix))))


def read_variable(key: str) -> str | None:
    """Through a supervisor, None can also mean a database error or a value that can't be decrypted."""
    if _get_supervisor():
        response = _send_request("GetVariable", key=key)
        return response and str(response.value)
    from airflow.models.variable import Variable
    from sqlalchemy import select

    with open_session() as session:
        row = session.execute(select(Variable._val, Variable.is_encrypted).filter_by(key=key)).first()
    return None if row is None else decrypt_variable(*row)


def decrypt_variable(value: str | None, is_encrypted: bool) -> str:
    """Return ``value`` as stored if this process lacks its Fernet key. ``Variable.val`` would be None."""
    from airflow.models.crypto import get_fernet
    from cryptography.fernet import InvalidToken

    if value and is_encrypted:
        with contextlib.suppress(InvalidToken):
            return get_fernet().decrypt(value.encode()).decode()
    return value or ""


def write_variable(key: str, value: str, description: str) -> None:
    if _get_supervisor():
        _send_request("PutVariable", key=key, value=value, description=description)
        return
    from airflow.models.variable import Variable
    from airflow.utils.sqlalchemy import build_upsert_stmt, get_dialect_name

    # Variable.set would use any supervisor in this process, including that of dag.test().
    variable = Variable(key=key, val=value)  # type: ignore[no-untyped-call]
    fields = {"val": variable._val, "is_encrypted": variable.is_encrypted, "description": description}
    with open_session() as session:
        dialect = get_dialect_name(session)
        session.execute(build_upsert_stmt(dialect, Variable, ["key"], {"key": key, **fields}, fields))


def delete_variable(key: str) -> None:
    if _get_supervisor():
        _send_request("DeleteVariable", key=key)
        return
    from airflow.models.variable import Variable
    from sqlalchemy import delete

    with open_session() as session:
        session.execute(delete(Variable).filter_by(key=key))


def get_task_status(task: TaskRef) -> TaskStatus:
    if _get_supervisor():
        filters = {"task_ids": [task.task_id], "run_ids": [task.run_id], "map_index": task.map_index}
        response = _send_request("GetTaskStates", dag_id=task.dag_id, **filters)
        states = response.task_states.get(task.run_id, {})
        name = f"{task.task_id}_{task.map_index}" if task.map_index >= 0 else task.task_id
        return TaskStatus(_format_state(states.get(name, DELETED_STATE)))
    from airflow.models import TaskInstance
    from sqlalchemy import select

    query = select(TaskInstance.state, TaskInstance.max_tries)
    query = query.filter_by(dag_id=task.dag_id, run_id=task.run_id, task_id=task.task_id)
    with open_session() as session:
        rows = session.execute(query.where(get_map_index_column(TaskInstance) == task.map_index)).all()
    # A task in a 3.4 loop has a row for each iteration, and at most one of them has not ended.
    statuses = [TaskStatus(_format_state(state), max_tries) for state, max_tries in rows]
    return min(statuses, key=lambda status: status.state in ENDED_STATES, default=TaskStatus(DELETED_STATE))


def count_run_tasks(task: TaskRef, states: Collection[str], task_id: str | None) -> int:
    if _get_supervisor():
        filters = {"run_ids": [task.run_id], "task_ids": task_id and [task_id], "states": list(states)}
        return int(_send_request("GetTICount", dag_id=task.dag_id, **filters).count)
    from airflow.models import TaskInstance
    from sqlalchemy import func, select

    query = select(func.count(TaskInstance.id)).filter_by(dag_id=task.dag_id, run_id=task.run_id)
    query = query.filter_by(task_id=task_id) if task_id else query
    with open_session() as session:
        return int(session.scalar(query.where(TaskInstance.state.in_(states))))


def has_active_owner(key: LockKey) -> bool:
    """Return whether a task instance may still use a lock, from the task hash and owner id in ``key``."""
    from airflow.models import DagRun, TaskInstance
    from airflow.models.task_state_store import TaskStateStoreModel
    from sqlalchemy import select

    is_active: Any = TaskInstance.state.not_in(ENDED_STATES)
    if key.kind == LockKind.SESSION:
        # The task that acquires a session lock succeeds at once, and the lock lasts for the rest of the run.
        is_active |= (TaskInstance.state == "success") & DagRun.state.in_(("queued", "running"))
    id_names = ("dag_id", "run_id", "task_id")
    columns = [getattr(TaskInstance, name) for name in (*id_names, *TASK_INDEX_COLUMNS)]
    query = select(*columns, TaskInstance.state, get_map_index_column(TaskInstance).label("public_index"))
    with open_session() as session:
        for row in session.execute(query.join(TaskInstance.dag_run).where(is_active)).all():
            ids = {name: getattr(row, name) for name in id_names}
            if TaskRef(**ids, map_index=row.public_index).key_hash != key.task_hash:
                continue
            filters = ids | {name: getattr(row, name) for name in TASK_INDEX_COLUMNS}
            state_json = session.scalar(select(TaskStateStoreModel.value).filter_by(**filters, key=STATE_KEY))
            state = json.loads(state_json or "null")
            # After a clear, the state has another id. With a custom state backend, the id is unknown.
            owner_id = state.get("id") if isinstance(state, dict) else None
            if row.state == "success" or owner_id in (None, key.owner_id):
                return True
    return False


def require_global_variables() -> None:
    """Raise in a task that belongs to a team: it lists, and creates, only that team's Variables."""
    from airflow.sdk import get_current_context

    try:
        dag_run = get_current_context().get("dag_run") if _get_supervisor() else None
    except RuntimeError:
        return  # A triggerer has no task context, and lists all Variables.
    if team_name := getattr(dag_run, "team_name", None):
        raise SaiConfigError(
            f"This Dag belongs to the team {team_name!r}. With [core] multi_team, other teams can't read "
            "this team's Variables, which store the machine locks, so two tasks could use one machine at "
            "once. Move the Dag to a Dag bundle that has no team."
        )


def build_task_ref(ti: Any, max_tries: int | None = None) -> TaskRef:
    index = -1 if ti.map_index is None else ti.map_index
    return TaskRef(
        dag_id=ti.dag_id, run_id=ti.run_id, task_id=ti.task_id, map_index=index, max_tries=max_tries
    )


def get_region(ti: Any) -> str | None:
    """Return the URL query that identifies the loop iteration of ``ti``, or None outside a 3.4 loop."""
    region = getattr(ti, "region_id", None)
    return f"region_id={region}&region_index={ti.region_index}" if region and region.int else None


def get_triggerer_capacity() -> int:
    """Triggers run in a fork of ``airflow triggerer``, whose ``--capacity`` overrides the configuration."""
    from airflow.sdk import conf

    match = re.search(r" --capacity[ =](\d+)", " ".join(sys.argv))
    return int(match[1]) if match else conf.getint("triggerer", "capacity", fallback=1000)


def _get_supervisor() -> Any:
    """Ignore the supervisor of ``dag.test()``, where a call from a second thread can fail the next task."""
    comms = getattr(sys.modules.get("airflow.sdk.execution_time.task_runner"), "SUPERVISOR_COMMS", None)
    return None if type(comms).__name__ == "InProcessSupervisorComms" else comms


def _send_request(request_type: str, **fields: Any) -> Any:
    """Return the supervisor's response, or None for a Variable that does not exist."""
    from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
    from airflow.sdk.execution_time import comms

    try:
        response = _get_supervisor().send(getattr(comms, request_type)(**fields))
    except AirflowRuntimeError as error:
        response = error.error
    except EOFError as error:
        raise ConnectionError(f"{request_type} failed: {error}") from error
    if not isinstance(response, comms.ErrorResponse):
        return response
    if response.error == ErrorType.VARIABLE_NOT_FOUND:
        return None
    status, error_type = map((response.detail or {}).get, ("status_code", "exception_type"))
    if status in _INVALID_REQUEST_STATUSES or error_type in _PROGRAMMING_ERRORS:
        raise AirflowRuntimeError(response)
    raise ConnectionError(f"{request_type} failed: {AirflowRuntimeError(response)}")


@contextlib.contextmanager
def open_session() -> Iterator[Any]:
    from airflow.utils.session import create_session
    from sqlalchemy import exc

    try:
        with create_session(scoped=False) as session:
            yield session
    except exc.SQLAlchemyError as error:
        # PostgreSQL reports a write to a replica, as during a failover, as an InternalError.
        io_errors = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)
        if isinstance(error, io_errors) or getattr(error, "connection_invalidated", False):
            raise ConnectionError(str(getattr(error, "orig", error))) from error
        raise


def get_map_index_column(model: Any) -> Any:
    if not HAS_REGIONS:
        return model.map_index
    from airflow.models.task_coordinates import public_map_index_expression

    return public_map_index_expression(model)


def _format_state(state: Any) -> str | None:
    return None if state is None else str(getattr(state, "value", state))
