"""The store's direct access to a real Airflow database, and its classification of errors."""

import asyncio
import threading
import time
from types import SimpleNamespace
from unittest import mock
from urllib.parse import quote

import pytest
from airflow import settings
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time.comms import ErrorResponse
from fastapi.testclient import TestClient
from sqlalchemy import exc

from airflow_provider_sai import SaiSession, SaiStructuredTaskOperator
from airflow_provider_sai._airflow import database
from airflow_provider_sai._airflow.api_server import AuthorizedUser
from airflow_provider_sai.coordination.history import OUTBOX_PREFIX, TurnHistoryEntry
from airflow_provider_sai.coordination.store import (
    KEY_PREFIX,
    CoordinationStore,
    KeySnapshot,
    StoreError,
    TaskRef,
)
from airflow_provider_sai.plugins.plugin import get_app
from tests.dag_runs.helpers import create_task, list_writes, record_statements, write_with_other_fernet_key


def test_lock_has_active_owner_only_while_its_task_or_session_runs(sai, run_dag):
    with DAG("lock_owners") as dag, SaiSession("portal"):
        SaiStructuredTaskOperator.partial(task_id="work").expand(message=["Do the work."])
    is_active, is_active_with_other_owner_id = {}, {}

    def check_owners(request, phase):
        if (request.endpoint, phase) == ("message", "before"):
            for key in KeySnapshot.from_keys(database.list_variable_keys(KEY_PREFIX)).lock_keys:
                is_active[key] = database.has_active_owner(key)
                is_active_with_other_owner_id[key.kind] = database.has_active_owner(
                    key._replace(owner_id="other")
                )

    sai.add_request_callback(check_owners)
    assert run_dag(dag).state == "success"

    assert {key.kind: value for key, value in is_active.items()} == {"held": True, "taken": True}
    assert is_active_with_other_owner_id == {"held": True, "taken": False}
    assert not any(map(database.has_active_owner, is_active))
    assert "sai-orphan-monitor" not in [thread.name for thread in threading.enumerate()]


def test_unreadable_history_updates_are_kept_until_expiry_and_do_not_block_flush(run_dag, monkeypatch):
    from airflow_provider_sai._airflow import audit_log

    audit_log.flush_turn_updates()
    monkeypatch.setattr(audit_log, "FLUSH_BATCH_SIZE", 2)
    now, task = time.time(), TaskRef(dag_id="unreadable_history", run_id="run", task_id="work")
    expired, encrypted, newer, malformed, readable = (
        f"{OUTBOX_PREFIX}{now - age:017.6f}/id" for age in (31 * 86_400, 4, 3, 2, 1)
    )
    update = TurnHistoryEntry(turn_id="turn", task=task, conn_id="sai_default", started_at=now)
    for key in (expired, encrypted):
        write_with_other_fernet_key(key, update.model_dump_json())
    database.write_variable(newer, update.model_copy(update={"version": 2}).model_dump_json(), "")
    database.write_variable(malformed, "{}", "")
    database.write_variable(readable, update.model_dump_json(), "")

    audit_log.flush_turn_updates()

    remaining_keys = sorted(database.list_variable_keys(OUTBOX_PREFIX))
    for key in remaining_keys:
        database.delete_variable(key)
    assert remaining_keys == [encrypted, newer, malformed]
    assert audit_log.list_turns(0, [task.dag_id]) == [update]


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (exc.OperationalError("SELECT", {}, Exception("database is locked")), StoreError),
        (exc.TimeoutError("QueuePool limit reached"), StoreError),
        (exc.ProgrammingError("SELECT", {}, Exception("no such column")), exc.ProgrammingError),
        (AttributeError("val"), AttributeError),
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_database_io_errors_are_transient(run_dag, monkeypatch, error, expected_type):
    def raise_error(*args):
        raise error

    monkeypatch.setattr("sqlalchemy.orm.Session.scalars", raise_error)
    with pytest.raises(expected_type):
        asyncio.run(CoordinationStore(database).get_snapshot())


@pytest.mark.parametrize(
    ("detail", "expected_type"),
    [
        ({"status_code": 503}, StoreError),
        ({"status_code": 410}, StoreError),
        ({"status_code": None, "exception_type": "ConnectError"}, StoreError),
        ({"status_code": None, "exception_type": "TimeoutError"}, StoreError),
        ({"status_code": None, "exception_type": "AttributeError"}, AirflowRuntimeError),
        ({"status_code": 422}, AirflowRuntimeError),
    ],
    ids=str,
)
def test_only_supervisor_io_errors_are_transient(monkeypatch, detail, expected_type):
    response = ErrorResponse(error=ErrorType.API_SERVER_ERROR, detail=detail)
    monkeypatch.setattr(database, "_get_supervisor", lambda: SimpleNamespace(send=lambda request: response))
    with pytest.raises(expected_type):
        asyncio.run(CoordinationStore(database).get_snapshot())


def test_get_routes_show_pending_updates_and_write_nothing(sai, run_dag, monkeypatch):
    with DAG("read_only_pages") as dag:
        create_task("work")
    assert run_dag(dag).state == "success"
    pending_keys = database.list_variable_keys(OUTBOX_PREFIX)
    update = TurnHistoryEntry.model_validate_json(database.read_variable(max(pending_keys)))
    run_path = f"/dags/{dag.dag_id}/runs/{quote(update.task.run_id)}/"
    permission_names = ("can_read_dag", "can_read_connection", "can_edit_dag", "can_answer")
    user = mock.Mock(csrf_token="", **dict.fromkeys(permission_names, lambda *_: True))
    monkeypatch.setitem(get_app().dependency_overrides, AuthorizedUser, lambda: user)

    with record_statements(settings.engine) as statements, TestClient(get_app()) as client:
        pages = [
            client.get(path).raise_for_status().text for path in ("/", run_path, f"{run_path}tasks/work/")
        ]

    assert statements
    assert list_writes(statements) == []
    assert all(f"${update.cost_usd:.4f}" in page for page in pages)
    assert database.list_variable_keys(OUTBOX_PREFIX) == pending_keys
