"""Measure the cost of 1,000 triggers in a real triggerer process."""

import json
import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing

from cryptography.fernet import Fernet

from airflow_provider_sai.demo import AirflowHome
from benchmarks import contenders
from benchmarks.contenders import DBT, SAI_WITH_LOCK, SerializedTrigger
from benchmarks.metrics import compute_trigger_metrics, read_samples
from benchmarks.report import Row
from benchmarks.testbed import Testbed, create_testbed, wait_until

TRIGGER_COUNT = 1000
SAMPLE_COUNT = 3


def measure_live_triggerer() -> Iterator[Row]:
    with create_testbed() as testbed, testbed.run_airflow() as (airflow, api):
        airflow.triggerer.kill()
        api.post("/pools", name="no_slots", slots=0)
        api.post("/dags/load/dagRuns", logical_date=None)
        wait_until(
            lambda: api.get("/pools/no_slots")["scheduled_slots"] > TRIGGER_COUNT, "the tasks to be scheduled"
        )
        # These are no longer needed, and would compete with the triggerer and the server for CPU.
        for component in (airflow.scheduler, airflow.dag_processor):
            component.kill()
        turns = testbed.server.start_turns(TRIGGER_COUNT, duration=math.inf)
        for contender in (SAI_WITH_LOCK, DBT):
            airflow.triggerer.start()
            metrics = _measure_contender(testbed, contender, turns)
            yield {"contender": contender, "waits": TRIGGER_COUNT} | metrics
            airflow.triggerer.kill()
            _delete_triggers(testbed.home)


def _measure_contender(testbed: Testbed, contender: str, turns: list[dict[str, str]]) -> dict[str, float]:
    samples_path = testbed.home.root / f"{contender}.jsonl"
    _insert_triggers(testbed.home, [contenders.build_probe_trigger(samples_path)])
    baseline_index = len(wait_until(lambda: read_samples(samples_path), "the probe to start")) - 1
    initial_poll_count = len(testbed.server.get_request_log()[0])
    _insert_triggers(testbed.home, contenders.build_triggers(contender, turns))

    def count_polled_paths() -> int:
        return len({path for _, path in testbed.server.get_request_log()[0][initial_poll_count:]})

    wait_until(lambda: count_polled_paths() == TRIGGER_COUNT, "every trigger to start")
    steady_state_index = len(read_samples(samples_path))
    wait_until(
        lambda: len(read_samples(samples_path)) > steady_state_index + SAMPLE_COUNT, "the probe's samples"
    )
    samples = read_samples(samples_path)[baseline_index:]
    polls, connection_times = testbed.server.get_request_log()
    return compute_trigger_metrics(
        TRIGGER_COUNT,
        samples,
        steady_state_index - baseline_index,
        polls[initial_poll_count:],
        connection_times,
    )


def _insert_triggers(home: AirflowHome, triggers: list[SerializedTrigger]) -> None:
    """Insert the rows that a worker writes on deferral. Running 1,000 tasks would take half an hour."""
    fernet = Fernet(home.env["AIRFLOW__CORE__FERNET_KEY"])
    with closing(sqlite3.connect(home.database, timeout=60)) as database, database:
        task_rows = database.execute("SELECT id FROM task_instance WHERE state = 'scheduled'").fetchall()
        for (task_instance_id,), (classpath, kwargs) in zip(task_rows, triggers, strict=False):
            cursor = database.execute(
                "INSERT INTO trigger (classpath, kwargs, created_date) VALUES (?, ?, datetime())",
                [classpath, fernet.encrypt(json.dumps(kwargs).encode()).decode()],
            )
            database.execute(
                "UPDATE task_instance SET state = 'deferred', trigger_id = ? WHERE id = ?",
                [cursor.lastrowid, task_instance_id],
            )


def _delete_triggers(home: AirflowHome) -> None:
    with closing(sqlite3.connect(home.database, timeout=60)) as database:
        database.executescript(
            "UPDATE task_instance SET state = 'scheduled', trigger_id = NULL; DELETE FROM trigger;"
        )
