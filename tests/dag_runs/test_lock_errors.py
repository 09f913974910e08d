"""``airflow sai sweep``, ``airflow sai status`` and the Sai page report a lock that can't be cleaned up."""

import html
import json
import time
from argparse import Namespace
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

from airflow_provider_sai import cli
from airflow_provider_sai._airflow import database
from airflow_provider_sai.coordination.locks import ActiveLock
from airflow_provider_sai.coordination.store import TaskRef
from tests.dag_runs.helpers import write_with_other_fernet_key


@pytest.fixture
def orphaned_lock(run_dag, sai):
    lock = ActiveLock(
        kind="taken",
        machine_id="m1",
        owner_id="owner",
        task=TaskRef(dag_id="deleted", run_id="run", task_id="work"),
        conn_id="sai_default",
        written_at=time.time(),
        is_submitted=True,
        turn_id=sai.start_foreign_turn("m1"),
        is_owned=True,
    )
    database.write_variable(str(lock.key), lock.model_dump_json(), "")
    yield lock
    database.delete_variable(str(lock.key))


@pytest.fixture
def collect_reports(run_dag, capsys, monkeypatch):
    """Return a function that runs both commands and loads the page, and returns the three texts."""
    from airflow_provider_sai._airflow.api_server import AuthorizedUser
    from airflow_provider_sai.plugins.plugin import get_app

    permissions = dict.fromkeys(
        ("can_read_dag", "can_read_connection", "can_edit_dag", "can_answer"), lambda *_: True
    )
    monkeypatch.setitem(
        get_app().dependency_overrides, AuthorizedUser, lambda: SimpleNamespace(**permissions, csrf_token="")
    )

    def collect_outputs():
        with pytest.raises(SystemExit) as exc_info:
            cli.clean_up_locks(Namespace())
        assert exc_info.value.code
        sweep_output = capsys.readouterr().out
        cli.print_status(Namespace(conn_id="sai_default"))
        status_output = capsys.readouterr().out
        with TestClient(get_app()) as client:
            return sweep_output, status_output, html.unescape(client.get("/").raise_for_status().text)

    return collect_outputs


def test_revoked_api_key_is_reported(sai, orphaned_lock, collect_reports, monkeypatch):
    monkeypatch.setenv(
        "AIRFLOW_CONN_SAI_DEFAULT", json.dumps(sai.connection() | {"password": "sapi_revoked"})
    )
    for report in collect_reports():
        assert "Fix the connection 'sai_default', then run: airflow sai sweep" in report


def test_lock_with_other_fernet_key_is_reported_and_kept(sai, orphaned_lock, collect_reports):
    write_with_other_fernet_key(str(orphaned_lock.key), orphaned_lock.model_dump_json())
    for report in (reports := collect_reports()):
        assert f"{orphaned_lock.key} can't be decrypted or parsed" in report
    assert all("locked by an unreadable lock" in report for report in reports[1:])
    assert sai.count("abort") == 0
