"""Airflow with the Celery executor, two workers and two triggerers."""

import json
import os
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg

from airflow_provider_sai.demo import AirflowHome, LocalAirflow, RestApi
from tests.e2e.harness import Stack, servers
from tests.e2e.harness.postgres_database import PostgresDatabase

API_SERVERS = ("api-server", "execution-api")
#: The components to kill, and the text that each logs when it is ready.
READY_MESSAGE_BY_COMPONENT = {
    "worker-1": " ready.",
    "worker-2": " ready.",
    "triggerer": "Starting the triggerer",
    "triggerer-2": "Starting the triggerer",
    "scheduler": "Starting the scheduler",
    **dict.fromkeys(API_SERVERS, "Uvicorn running on"),
}
SLOTS_PER_WORKER = 6
# Imported before a worker forks, instead of in each of about 900 task executions.
PRELOADED_MODULES = [
    "airflow_provider_sai.operators.sai",
    "airflow_provider_sai.operators.runner",
    "jsonschema",
    "httpcore",
]
CONFIG = {
    "core.executor": "CeleryExecutor",
    "core.max_active_tasks_per_dag": 64,
    "core.parallelism": 2 * SLOTS_PER_WORKER,
    "celery.extra_celery_config": json.dumps({"imports": PRELOADED_MODULES}),
    "celery.sync_parallelism": 1,
    "celery.operation_timeout": 20,
    "celery.worker_concurrency": SLOTS_PER_WORKER,
    # With Airflow's defaults, the tasks of a killed component are recovered only after 5 to 10 minutes.
    "scheduler.orphaned_tasks_check_interval": 10,
    "scheduler.scheduler_health_check_threshold": 20,
    "scheduler.task_queued_timeout": 60,
    "scheduler.task_queued_timeout_check_interval": 10,
    "scheduler.scheduler_idle_sleep_time": 1,
}


class ChaosDatabase(PostgresDatabase):
    def delete_run(self, run):
        """The REST API deletes a running run only after it was marked, and marking calls listeners."""
        self._connection.execute(
            "DELETE FROM dag_run WHERE dag_id = %(dag_id)s AND run_id = %(run_id)s", run.key
        )


@contextmanager
def run_cluster(root):
    """Yield a running ``Stack``, without Sai connections."""
    chaos_directory = Path(__file__).parent
    with (
        servers.run_postgres() as database_url,
        servers.run_redis() as broker_url,
        psycopg.connect(database_url) as connection,
    ):
        config = CONFIG | {
            "database.sql_alchemy_conn": database_url.replace("postgresql:", "postgresql+psycopg:"),
            "celery.broker_url": broker_url,
        }
        # The Dag file imports tests.chaos.workload.
        home = AirflowHome(
            root,
            [chaos_directory / "dags"],
            config=config,
            env={"PYTHONPATH": os.fspath(chaos_directory.parents[1])},
        )
        home.migrate_database()
        database = ChaosDatabase(connection)
        database.add_views_and_history()
        airflow = LocalAirflow(home)
        airflow.add_triggerer("triggerer-2")
        for name in ("worker-1", "worker-2"):
            flags = ["--skip-serve-logs", "--without-mingle", "--without-gossip"]
            airflow.add_component(name, "celery", "worker", "--celery-hostname", name, *flags)
        with airflow, closing(RestApi(home)) as api:
            yield Stack(airflow, None, api, database)
