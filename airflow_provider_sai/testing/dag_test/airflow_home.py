"""Temporarily redirect this process's Airflow to a temporary home directory and database."""

import base64
import json
import os
import secrets
import signal
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from .internals import import_airflow_internals

BUNDLE_NAME = "dags-folder"
# Overrides the user's ``sql_alchemy_connect_args``, which may be invalid for SQLite.
CONNECT_ARGS = {"timeout": 60}
# Airflow assigns these ``airflow.settings`` globals at import, so environment variables can't override them.
_DATABASE_GLOBALS = (
    "SQL_ALCHEMY_CONN",
    "SQL_ALCHEMY_CONN_ASYNC",
    "engine",
    "async_engine",
    "Session",
    "NonScopedSession",
    "AsyncSession",
)


class TemporaryAirflowHome:
    """Shared by all tests, because creating Airflow's tables takes seconds and copying them is fast."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._database_path, self._template_path = root / "airflow.db", root / "empty.db"
        self._database_globals: dict[str, Any] = {}
        self._fernet_key = base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()
        (root / "dags").mkdir()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Switch Airflow to an empty database, and disable its custom secrets backend."""
        with ExitStack() as exit_stack:
            exit_stack.enter_context(_override_environment(self._build_environment()))
            # The first import of Airflow reads the environment, so it must follow the override.
            airflow = import_airflow_internals()
            exit_stack.enter_context(
                mock.patch.object(airflow.configuration, "secrets_backend_list", [None, None])
            )
            # Before Airflow 3.3.2, the task SDK has no cache of secrets backends.
            backends = getattr(airflow.sdk_configuration, "_secrets_backend_cache", {})
            exit_stack.enter_context(mock.patch.dict(backends, clear=True))
            database_globals: dict[str, Any] = {
                name: self._database_globals.get(name) for name in _DATABASE_GLOBALS
            }
            exit_stack.enter_context(mock.patch.multiple(airflow.settings, **database_globals))
            if self._database_globals:
                _copy_database(self._template_path, self._database_path)
            else:
                self._create_database(airflow)
            exit_stack.callback(airflow.settings.Session.remove)
            # A task installs a SIGTERM handler and does not restore it, so pytest would ignore SIGTERM.
            exit_stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            yield

    def _create_database(self, airflow: Any) -> None:
        settings = airflow.settings
        settings.SQL_ALCHEMY_CONN = f"sqlite:///{self._database_path}"
        settings.SQL_ALCHEMY_CONN_ASYNC = f"sqlite+aiosqlite:///{self._database_path}"
        settings.configure_orm()
        airflow.initdb()
        with airflow.create_session() as session:
            airflow.DagBundlesManager().sync_bundles_to_db(session=session)
        _copy_database(self._database_path, self._template_path)
        self._database_globals = {name: getattr(settings, name) for name in _DATABASE_GLOBALS}

    def _build_environment(self) -> dict[str, str]:
        bundle = {
            "name": BUNDLE_NAME,
            "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle",
            "kwargs": {"path": str(self._root / "dags")},
        }
        return {
            "AIRFLOW_HOME": str(self._root),
            "AIRFLOW__CORE__FERNET_KEY": self._fernet_key,
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL": "0",
            "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps([bundle]),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{self._database_path}",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONNECT_ARGS": f"{__name__}.CONNECT_ARGS",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONNECT_ARGS_ASYNC": f"{__name__}.CONNECT_ARGS",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_ENGINE_ARGS": "{}",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_SCHEMA": "",
            "AIRFLOW__SECRETS__BACKEND": "",
            "AIRFLOW__WORKERS__SECRETS_BACKEND": "",
            "AIRFLOW__WORKERS__STATE_STORE_BACKEND": "",
        }


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    # Unlike ``mock.patch.dict``, this preserves changes that other fixtures make to other variables.
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous_values)


def _copy_database(source: Path, target: Path) -> None:
    with (
        closing(sqlite3.connect(source)) as source_connection,
        closing(sqlite3.connect(target)) as target_connection,
    ):
        source_connection.backup(target_connection)
