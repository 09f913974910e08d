"""The permissions and task instances that the pages read, in an API server. Each call blocks."""

import functools
import hmac
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal
from uuid import UUID

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import ConnectionDetails, DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from airflow.configuration import conf
from airflow.jobs.job import most_recent_job
from airflow.models import DagModel, DagRun, TaskInstance, xcom
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.task_state_store import TaskStateStoreModel
from fastapi import HTTPException, Request
from sqlalchemy import and_, select

from airflow_provider_sai._airflow.database import get_map_index_column, get_region, open_session
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.execution.state import STATE_KEY
from airflow_provider_sai.version_compat import HAS_REGIONS, KEEPS_EARLIER_TRIES, TASK_INDEX_COLUMNS

_UNFINISHED_STATES = ("scheduled", "queued", "running", "deferred", "up_for_reschedule")
_KEY_COLUMNS = ("dag_id", "run_id", "task_id", *TASK_INDEX_COLUMNS)


class AuthorizedUser:
    """A FastAPI dependency that rejects an unauthenticated request."""

    def __init__(self, request: Request, user: GetUserDep) -> None:
        self._request, self._user = request, user
        self._access_cache: dict[tuple[str, str, DagAccessEntity | None], bool] = {}
        self.name = str(user.get_name())

    @property
    def csrf_token(self) -> str:
        secret = conf.get("api", "secret_key").encode()
        return hmac.new(secret, f"sai form {self._user.get_id()}".encode(), "sha256").hexdigest()

    def can_read_dag(self, dag_id: str) -> bool:
        """Also requires access to the Dag's XComs, because the pages show their content."""
        return self._has_access("GET", dag_id) and self._has_access("GET", dag_id, DagAccessEntity.XCOM)

    def can_edit_dag(self, dag_id: str) -> bool:
        return self.can_read_dag(dag_id) and self._has_access("PUT", dag_id)

    def can_answer(self, dag_id: str, approvers: Collection[str]) -> bool:
        """Apply the checks that Airflow applies to a Required Action."""
        return self._has_access("PUT", dag_id, DagAccessEntity.HITL_DETAIL) and (
            not approvers
            or get_auth_manager().is_authorized_hitl_task(assigned_users=set(approvers), user=self._user)
        )

    def can_read_connection(self, conn_id: str) -> bool:
        details = ConnectionDetails(conn_id=conn_id)
        return get_auth_manager().is_authorized_connection(method="GET", details=details, user=self._user)

    def _has_access(
        self, method: Literal["GET", "PUT"], dag_id: str, entity: DagAccessEntity | None = None
    ) -> bool:
        if (key := (method, dag_id, entity)) not in self._access_cache:
            try:
                requires_access_dag(method, entity, dag_id)(self._request, self._user)
                self._access_cache[key] = True
            except HTTPException:
                self._access_cache[key] = False
        return self._access_cache[key]


@dataclass
class TaskRow:
    task: TaskRef
    region: str | None
    state: str | None
    try_number: int
    #: The result of the task's ``map_index_template``.
    rendered_map_index: str | None
    #: The parsed JSON of the task's execution state or of its ``sai_turn`` XCom.
    stored_value: Any


def list_unfinished_tasks(**filters: Any) -> list[TaskRow]:
    """Return the unfinished tasks that have an execution state. ``filters`` are ``TaskInstance`` columns."""
    store: Any = TaskStateStoreModel
    join_conditions = (getattr(store, name) == getattr(TaskInstance, name) for name in _KEY_COLUMNS)
    query = select(*_list_columns(), store.value).join(store, and_(*join_conditions, store.key == STATE_KEY))
    query = query.where(*(getattr(TaskInstance, name) == value for name, value in filters.items()))
    with open_session() as session:
        rows = session.execute(query.where(TaskInstance.state.in_(_UNFINISHED_STATES))).all()
    return [_build_task_row(row, json.loads(row.value)) for row in rows]


def list_run_tasks(dag_id: str, run_id: str) -> list[TaskRow]:
    """Return the Sai tasks of a Dag run, each with the ``sai_turn`` XCom of its latest try."""
    query = select(*_list_columns(), TaskInstance.id, TaskInstance.dag_version_id)
    query = query.where(TaskInstance.dag_id == dag_id, TaskInstance.run_id == run_id)
    # Airflow 3.4 stores an XCom under the id of its try.
    key_columns = ("task_instance_id",) if KEEPS_EARLIER_TRIES else ("task_id", "map_index")
    filters: dict[str, Any] = {"region_id": None} if HAS_REGIONS else {}
    with open_session() as session:
        rows = session.execute(query).all()
        rows = [row for row in rows if row.task_id in _get_sai_task_ids(row.dag_version_id)]
        xcoms = xcom.XComModel.get_many(run_id=run_id, dag_ids=dag_id, key="sai_turn", **filters)
        entity = xcoms.column_descriptions[0]["entity"]
        xcoms = xcoms.with_only_columns(entity.value, *(getattr(entity, name) for name in key_columns))
        summaries = {tuple(key): value for value, *key in session.execute(xcoms)}
    return [
        _build_task_row(row, summaries.get((row.id,) if KEEPS_EARLIER_TRIES else (row.task_id, row.ui_index)))
        for row in rows
    ]


def is_sai_task(task: TaskRef) -> bool:
    query = select(TaskInstance.dag_version_id).filter_by(
        dag_id=task.dag_id, run_id=task.run_id, task_id=task.task_id
    )
    with open_session() as session:
        return task.task_id in _get_sai_task_ids(session.scalar(query.limit(1)))


def get_run_creation_time(dag_id: str, run_id: str) -> float | None:
    """Return None if the run does not exist. Older data can belong to a deleted run with the same id."""
    with open_session() as session:
        run = session.execute(select(DagRun.created_at).filter_by(dag_id=dag_id, run_id=run_id)).first()
    return run and (run.created_at.timestamp() if run.created_at else 0)


def find_paused_dags(dag_ids: Iterable[str]) -> set[str]:
    query = select(DagModel.dag_id).where(DagModel.dag_id.in_(dag_ids), DagModel.is_paused)
    with open_session() as session:
        return set(session.scalars(query))


def has_triggerer() -> bool:
    with open_session() as session:
        job = most_recent_job("TriggererJob", session=session)
        return job is not None and job.is_alive()


def read_tries(
    dag_id: str, run_id: str, task_id: str, index: int, region_id: UUID | None, keys: Collection[str]
) -> dict[int, tuple[str | None, dict[str, Any]]]:
    """
    Return each try's state and its XComs in ``keys``, by try number. Airflow 3.3 keeps only the latest try.

    :param index: The map index, or the index in ``region_id``, which identifies a loop iteration in 3.4.
    """
    filters: dict[str, Any] = {"run_id": run_id, "dag_ids": dag_id, "task_ids": task_id, "map_indexes": index}
    query = select(TaskInstance.try_number, TaskInstance.state)
    if KEEPS_EARLIER_TRIES:
        filters |= {"region_id": region_id} if region_id else {}
        try_ids = xcom.select_producers(**filters)  # type: ignore[no-untyped-call]
        query = query.where(TaskInstance.id.in_(try_ids)).execution_options(include_all_attempts=True)
    else:
        query = query.filter_by(dag_id=dag_id, run_id=run_id, task_id=task_id, map_index=index)

    def read_xcoms(session: Any, try_number: int) -> dict[str, Any]:
        try_filter: dict[str, Any] = {"try_number": try_number} if KEEPS_EARLIER_TRIES else {}
        xcoms = xcom.XComModel.get_many(**filters, **try_filter)
        entity = xcoms.column_descriptions[0]["entity"]
        xcoms = xcoms.with_only_columns(entity.key, entity.value).where(entity.key.in_(keys))
        return dict(session.execute(xcoms).all())

    with open_session() as session:
        rows = session.execute(query).all()
        return {try_number: (state, read_xcoms(session, try_number)) for try_number, state in rows}


def _list_columns() -> list[Any]:
    return [
        *(getattr(TaskInstance, name) for name in (*_KEY_COLUMNS, "state", "try_number", "max_tries")),
        get_map_index_column(TaskInstance).label("ui_index"),
        TaskInstance.__table__.c.rendered_map_index,
    ]


def _build_task_row(row: Any, stored_value: Any) -> TaskRow:
    task = TaskRef(
        dag_id=row.dag_id,
        run_id=row.run_id,
        task_id=row.task_id,
        map_index=row.ui_index,
        max_tries=row.max_tries,
    )
    return TaskRow(task, get_region(row), row.state, row.try_number, row.rendered_map_index, stored_value)


@functools.lru_cache(maxsize=256)
def _get_sai_task_ids(dag_version_id: Any) -> frozenset[str]:
    """A template field also matches subclasses of the operators, unlike a class name."""
    with open_session() as session:
        serialized = session.scalar(select(SerializedDagModel).filter_by(dag_version_id=dag_version_id))
        tasks = serialized.dag.tasks if serialized else ()
    return frozenset(task.task_id for task in tasks if "sai_conn_id" in task.template_fields)
