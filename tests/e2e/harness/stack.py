import itertools
import json
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
from cryptography.fernet import Fernet

from airflow_provider_sai.coordination.store import KEY_PREFIX
from airflow_provider_sai.demo import AirflowHome, LocalAirflow, RestApi
from airflow_provider_sai.utils.stored import hash_name
from tests.e2e.harness import servers
from tests.e2e.harness.database import Database
from tests.e2e.harness.poll import wait_until
from tests.e2e.harness.postgres_database import PostgresDatabase
from tests.e2e.harness.runs import Run

REPOSITORY_ROOT = Path(__file__).parents[3]
DAG_DIRECTORIES = [REPOSITORY_ROOT / "tests/e2e/dags", REPOSITORY_ROOT / "example_dags"]
WORKER_SLOT_COUNT = 8
CONFIG = {
    "core.max_active_tasks_per_dag": 64,
    # The default ignores a Dag change for 30 seconds after the previous serialization.
    "core.min_serialized_dag_update_interval": 0,
    "core.parallelism": WORKER_SLOT_COUNT,
    "scheduler.scheduler_heartbeat_sec": 1,
    "triggerer.job_heartbeat_sec": 1,
    "triggerer.triggerer_health_check_threshold": 10,
}


class Stack:
    """A running Airflow deployment, and the emulator behind its ``sai_default`` connection."""

    def __init__(self, airflow, emulator, api, database):
        self.airflow = airflow
        self.emulator = emulator
        self.api = api
        self.home = airflow.home
        self.url = airflow.home.url
        self.database = database
        self.fernet = Fernet(airflow.home.env["AIRFLOW__CORE__FERNET_KEY"])
        self._name_counter = itertools.count(1)

    @classmethod
    @contextmanager
    def start(
        cls,
        root,
        emulator,
        database_cache=None,
        dag_directories=DAG_DIRECTORIES,
        database=None,
        teams=(),
        **home_options,
    ):
        home_options.setdefault("users", {"admin": "admin", "viewer": "viewer"})
        home_options["config"] = CONFIG | home_options.get("config", {})
        home = AirflowHome(root, dag_directories, **home_options)
        home.migrate_database(database_cache)
        for team_name in teams:
            home.run_command("teams", "create", team_name)
        database = database or Database(home.database)
        database.add_views_and_history()
        with ExitStack() as cleanup:
            airflow = cleanup.enter_context(LocalAirflow(home))
            api = RestApi(home)
            cleanup.callback(api.close)
            stack = cls(airflow, emulator, api, database)
            stack.add_connection("sai_default", emulator, machine_id="m1", events_per_hour=1200)
            yield stack

    @classmethod
    @contextmanager
    def start_on_postgres(
        cls, root, emulator, dag_directories=(REPOSITORY_ROOT / "tests/e2e/postgres_dags",), config=None
    ):
        with servers.run_postgres() as url, psycopg.connect(url) as connection:
            config = {"database.sql_alchemy_conn": url.replace("postgresql:", "postgresql+psycopg:")} | (
                config or {}
            )
            with cls.start(
                root, emulator, None, dag_directories, PostgresDatabase(connection), config=config
            ) as stack:
                yield stack

    def add_connection(self, conn_id, emulator, **extra):
        """Create an Airflow connection to ``emulator``."""
        self.api.post(
            "/connections",
            connection_id=conn_id,
            conn_type="sai",
            host=emulator.url,
            password=emulator.api_key,
            extra=json.dumps(extra),
        )

    @contextmanager
    def pause_dag(self, dag_id):
        """Pause the Dag for the ``with`` block, so that its tasks can't advance from ``scheduled``."""
        self.api.patch(f"/dags/{dag_id}", is_paused=True)
        try:
            self.database.wait_for_scheduler_pass()
            yield
        finally:
            self.api.patch(f"/dags/{dag_id}", is_paused=False)

    def generate_name(self, prefix):
        """Return a unique name that is not a substring of another generated name."""
        return f"{prefix}-{next(self._name_counter):04}"

    def add_machine(self):
        machine_id = self.generate_name("pc")
        self.emulator.add_machine(machine_id)
        return machine_id

    def list_turns(self, *machine_ids):
        return [turn for turn in self.emulator.turns if turn.machine_id in machine_ids and not turn.foreign]

    def list_requests(self, endpoint, *machine_ids):
        """Return the POSTs to ``endpoint`` that refer to one of ``machine_ids`` or to a session on it."""
        session_ids = {session.id for session in self.emulator.sessions if session.machine_id in machine_ids}
        return [
            request
            for request in self.emulator.requests
            if request.endpoint == endpoint
            and {*machine_ids, *session_ids} & {request.body.get("machineId"), request.body.get("sessionId")}
        ]

    def list_lock_keys(self, *machine_ids):
        """Return the Variable keys of the locks on ``machine_ids``, by default on all machines."""
        machine_prefixes = tuple(f"{KEY_PREFIX}claims/{hash_name(machine_id)}/" for machine_id in machine_ids)
        keys = [row["key"] for row in self.database.select_rows("variable", "key")]
        return [key for key in keys if key.startswith(machine_prefixes or f"{KEY_PREFIX}claims/")]

    def get_run(self, dag_id, run_id):
        """Return a handle for a run, which does not have to exist yet."""
        return Run(self, dag_id, run_id)

    def trigger_dag(self, dag_id, run_id=None, **conf):
        """Start a run, with ``conf`` as its params."""
        wait_until(
            lambda: self.database.select_rows("serialized_dag", "dag_id", dag_id=dag_id),
            lambda: f"Dag {dag_id}. Import errors: {self.database.select_rows('import_error', 'stacktrace')}",
            timeout=90,
        )
        run = self.get_run(dag_id, run_id or self.generate_name("run"))
        self.api.post(f"/dags/{dag_id}/dagRuns", dag_run_id=run.run_id, logical_date=None, conf=conf)
        return run
