"""Stubs for Airflow's authentication and database. ``tests/e2e/test_tab.py`` covers the real ones."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from airflow_provider_sai._airflow import api_server, audit_log
from airflow_provider_sai._airflow.api_server import AuthorizedUser
from airflow_provider_sai.plugins import forecast, task_tab, web
from airflow_provider_sai.plugins.plugin import get_app

TAB_PATH = "/dags/invoices/runs/run-1/tasks/list/"


@contextmanager
def stub_task_tries():
    """Yield an empty dict of tries, which the test fills with ``{try_number: (state, xcoms)}``."""
    tries, user = {}, SimpleNamespace(can_read_dag=lambda dag_id: True)
    with (
        mock.patch.dict(get_app().dependency_overrides, {AuthorizedUser: lambda: user}),
        mock.patch.object(api_server, "read_tries", return_value=tries),
        mock.patch.object(api_server, "is_sai_task", return_value=True),
        mock.patch.object(api_server, "get_run_creation_time", return_value=0),
        mock.patch.object(audit_log, "are_xcoms_unedited", return_value=True),
        mock.patch.object(forecast, "read_wait_statuses", return_value={}),
        mock.patch.object(task_tab, "_list_task_turns", return_value=[]),
        mock.patch.object(web, "RETRY_TIMEOUT_SECONDS", 0),
    ):
        yield tries
