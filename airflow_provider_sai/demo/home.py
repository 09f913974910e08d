"""An Airflow home directory that is isolated from the user's Airflow installation."""

import base64
import hashlib
import json
import os
import secrets
import socket
import sqlite3
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from importlib import metadata
from pathlib import Path

# An allow-list, so that the components do not inherit the user's Airflow settings, proxies or API keys.
INHERITED_VARIABLES = ("HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH", "TMPDIR", "TZ")

# Short intervals and little logging.
DEFAULT_CONFIG: Mapping[str, object] = {
    "core.dags_are_paused_at_creation": False,
    "core.load_examples": False,
    "core.parallelism": 4,
    "core.test_connection": "Enabled",
    "dag_processor.min_file_process_interval": 3600,
    "dag_processor.print_stats_interval": 0,
    "logging.colored_console_log": False,
    "scheduler.scheduler_idle_sleep_time": 0.3,
    "scheduler.task_instance_heartbeat_timeout": 30,
    "scheduler.task_instance_heartbeat_timeout_detection_interval": 3,
    "scheduler.trigger_timeout_check_interval": 2,
    # Ignore Dag schedules, so that only manually triggered runs start.
    "scheduler.use_job_schedule": False,
    "triggerer.job_heartbeat_sec": 2,
    "triggerer.triggerer_health_check_threshold": 15,
    # A worker detects that its task was marked or cleared from the heartbeat response.
    "workers.min_heartbeat_interval": 2,
    "workers.execution_api_timeout": 30,
}


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class AirflowHome:
    """
    The files and environment of one Airflow installation, all under ``root``.

    :param root: An empty directory, which the caller deletes.
    :param dag_directories: Each directory becomes a Dag bundle.
    :param config: Airflow options by ``"section.key"``. They override ``DEFAULT_CONFIG``.
    :param env: Additional environment variables for every Airflow process.
    :param users: Role by user name. Each user gets a random password, in ``passwords``.
    :param url_prefix: A path, such as ``/airflow``, to serve the UI and the API under.
    """

    def __init__(
        self,
        root: Path,
        dag_directories: Sequence[Path],
        *,
        config: Mapping[str, object] | None = None,
        env: Mapping[str, str] | None = None,
        users: Mapping[str, str] | None = None,
        url_prefix: str = "",
    ) -> None:
        self.root = root.resolve()
        self.database = self.root / "airflow.db"
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}{url_prefix}"
        self.execution_port = find_free_port()
        self.execution_url = f"http://127.0.0.1:{self.execution_port}/execution/"

        users = users or {"admin": "admin"}
        self.passwords = {name: secrets.token_hex(8) for name in users}
        passwords_file = self.root / "passwords.json"
        passwords_file.write_text(json.dumps(self.passwords))

        options = {
            **DEFAULT_CONFIG,
            "api.base_url": self.url,
            "api.host": "127.0.0.1",
            "api.port": port,
            "api.secret_key": secrets.token_hex(32),
            "api_auth.jwt_secret": secrets.token_hex(64),
            "core.execution_api_server_url": self.execution_url,
            "core.fernet_key": base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
            "core.hostname_callable": "socket.gethostname",
            "core.simple_auth_manager_passwords_file": passwords_file,
            "core.simple_auth_manager_users": ",".join(f"{name}:{role}" for name, role in users.items()),
            "dag_processor.dag_bundle_config_list": json.dumps(
                [_build_bundle_config(directory) for directory in dag_directories]
            ),
            "dag_processor.dag_bundle_storage_path": self.root / "bundles",
            # Several processes write concurrently, and SQLite's default lock timeout is only 5 seconds.
            "database.sql_alchemy_conn": f"sqlite:///{self.database}?timeout=60",
            **(config or {}),
        }
        self.env = {
            **{name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ},
            "AIRFLOW_HOME": str(self.root),
            "PYTHONUNBUFFERED": "1",
            # On macOS, the system proxy lookup crashes a forked worker.
            "NO_PROXY": "*",
            **build_config_variables(options),
            **(env or {}),
        }

    def build_command(self, *args: str) -> list[str]:
        return [sys.executable, "-m", "airflow", *args]

    def run_command(self, *args: str, timeout: float = 300) -> str:
        """Run an ``airflow`` command to completion, and return its stdout and stderr."""
        result = subprocess.run(
            self.build_command(*args),
            env=self.env,
            cwd=self.root,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        if result.returncode:
            raise RuntimeError(f"'airflow {' '.join(args[:2])}' failed:\n{result.stdout}")
        return result.stdout

    def migrate_database(self, cache_directory: Path | None = None) -> None:
        """
        Create the tables of the metadata database.

        :param cache_directory: Stores a migrated, empty SQLite database for each set of installed Airflow
            packages. Omit it if the database is not SQLite.
        """
        if cache_directory is None:
            self.run_command("db", "migrate")
            return
        cached_database = cache_directory / f"{_hash_airflow_versions()}.db"
        if cached_database.exists():
            _copy_database(cached_database, self.database)
        else:
            self.migrate_database()
            temporary_path = cached_database.with_suffix(f".{os.getpid()}")
            _copy_database(self.database, temporary_path)
            temporary_path.replace(cached_database)


def build_config_variables(options: Mapping[str, object]) -> dict[str, str]:
    """Convert options such as ``{"core.parallelism": 4}`` to ``AIRFLOW__*`` environment variables."""
    return {f"AIRFLOW__{name.replace('.', '__').upper()}": str(value) for name, value in options.items()}


def _build_bundle_config(directory: Path) -> dict[str, object]:
    return {
        # Airflow reserves the bundle name "example_dags".
        "name": directory.name.replace("_", "-"),
        "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle",
        "kwargs": {"path": str(directory.resolve())},
    }


def _hash_airflow_versions() -> str:
    installed = {f"{package.name}=={package.version}" for package in metadata.distributions()}
    airflow_packages = sorted(name for name in installed if name.startswith("apache-airflow"))
    return hashlib.sha256(" ".join(airflow_packages).encode()).hexdigest()[:16]


def _copy_database(source: Path, target: Path) -> None:
    # A file copy would omit the pages that are still in the write-ahead log.
    with closing(sqlite3.connect(source)) as source_db, closing(sqlite3.connect(target)) as target_db:
        source_db.backup(target_db)
