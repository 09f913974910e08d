"""The Sai page, with stubs for Airflow's database. ``tests/e2e/test_pages.py`` covers the real one."""

import time
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from airflow_provider_sai._airflow import api_server, audit_log, database
from airflow_provider_sai.coordination.locks import ActiveLock, ReservedLock, ScreenLock, SessionLock
from airflow_provider_sai.coordination.peer_queues import StarvedTask
from airflow_provider_sai.coordination.store import (
    ConcurrencyGroup,
    TaskRef,
    TaskStatus,
    build_starvation_key,
)
from airflow_provider_sai.execution.state import ExecutionState, QueueRequirements, TryState
from airflow_provider_sai.plugins.plugin import get_app
from tests.plugins.parsed_html import ParsedHtml

TASK = TaskRef(dag_id="invoices", run_id="run-1", task_id="list")
ENDED_TASK = TaskRef(dag_id="invoices", run_id="run-1", task_id="ended")


@pytest.fixture
def airflow_data(sai, monkeypatch):
    data = SimpleNamespace(variables={}, task_rows=[])

    def list_variable_keys(prefix):
        return [key for key in data.variables if key.startswith(prefix)]

    def get_task_status(task):
        return TaskStatus("failed" if task.task_id == ENDED_TASK.task_id else "deferred")

    monkeypatch.setattr(database, "list_variable_keys", list_variable_keys)
    monkeypatch.setattr(database, "read_variable", data.variables.get)
    monkeypatch.setattr(database, "delete_variable", data.variables.pop)
    monkeypatch.setattr(database, "get_task_status", get_task_status)
    monkeypatch.setattr(api_server, "list_unfinished_tasks", lambda: data.task_rows)
    monkeypatch.setattr(api_server, "find_paused_dags", lambda dag_ids: set())
    monkeypatch.setattr(api_server, "has_triggerer", lambda: True)
    monkeypatch.setattr(audit_log, "list_turns", lambda *args, **kwargs: [])
    monkeypatch.setattr(audit_log, "compute_totals", lambda since, today: {})
    checks = ("can_read_dag", "can_read_connection", "can_edit_dag", "can_answer")
    user = SimpleNamespace(**dict.fromkeys(checks, lambda *args: True), csrf_token="")
    monkeypatch.setitem(get_app().dependency_overrides, api_server.AuthorizedUser, lambda: user)
    return data


def render_overview():
    with TestClient(get_app()) as client:
        return ParsedHtml(client.get("/").raise_for_status().text).text


def build_lock(lock_type, task=TASK, **fields):
    return lock_type(
        machine_id="m1", owner_id="owner", task=task, conn_id="sai_default", written_at=time.time(), **fields
    )


ACTIVE_LOCK = build_lock(ActiveLock, is_submitted=True, turn_id="turn_1")


@pytest.mark.parametrize(
    ("locks", "expected_state", "expected_detail"),
    [
        ([build_lock(ReservedLock)], "starting a task", "invoices · list"),
        ([ACTIVE_LOCK], "working", "Watch the screen Stop the turn"),
        (
            [ACTIVE_LOCK, build_lock(ScreenLock, answer_deadline=time.time() + 3600)],
            "waiting for a user",
            "Take the screen Carry on Give up",
        ),
        (
            [build_lock(ActiveLock, ENDED_TASK, is_submitted=True, cleanup_attempts=2, cleanup_error="503")],
            "stopping",
            "attempts: 2. The last cleanup attempt failed: 503",
        ),
        ([build_lock(ScreenLock)], "stopping", "being revoked"),
        ([build_lock(SessionLock, release_task=TASK)], "locked by a session", "Session of invoices · list"),
    ],
)
def test_machine_state_is_derived_from_its_locks(airflow_data, locks, expected_state, expected_detail):
    airflow_data.variables |= {str(lock.key): lock.model_dump_json() for lock in locks}

    text = render_overview()

    assert expected_state in text
    assert expected_detail in text


def test_page_lists_queued_task_without_deleting_obsolete_starvation_entry(airflow_data):
    group = str(ConcurrencyGroup("shared"))
    requirements = QueueRequirements(machine_ids=["m1"], concurrency_group=group)
    current_try = TryState(number=1, started_at=0, queued_at=time.time(), queue_requirements=requirements)
    state = ExecutionState(max_tries=0, current_try=current_try, conn_id="sai_default")
    airflow_data.task_rows.append(api_server.TaskRow(TASK, None, "deferred", 1, None, state.model_dump()))
    key = build_starvation_key(group)
    airflow_data.variables[key] = StarvedTask(**ENDED_TASK.model_dump()).model_dump_json()

    assert "1 queued" in render_overview()
    assert key in airflow_data.variables
