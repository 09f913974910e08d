"""Measure the load times of the Sai page and tabs, with a large turn history and a long queue."""

import json
import statistics
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import sqlalchemy

from airflow_provider_sai.coordination.history import (
    TurnHistoryEntry,
    compute_masks_digest,
    format_outbox_time,
)
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.execution.state import STATE_KEY, ExecutionState, TryState
from airflow_provider_sai.testing import SaiEmulator
from benchmarks.report import Row
from benchmarks.testbed import wait_until
from tests.e2e.harness import Stack

TURN_COUNT = 100_000
QUEUE_LENGTH = 1000
DAG_COUNT = 50
REPEAT_COUNT = 5
PAGES = {
    "The Sai page": "",
    "The run's tab": "dags/queued/runs/run/",
    "A queued task's tab": "dags/queued/runs/run/tasks/work/?map_index=999",
}


def measure_page_loads() -> Iterator[Row]:
    dag_directories = [Path(__file__).parent / "page_dags"]
    for database, start_stack in (("SQLite", Stack.start), ("PostgreSQL", Stack.start_on_postgres)):
        with (
            TemporaryDirectory(prefix="sai-bench-") as root,
            SaiEmulator([f"m{number}" for number in range(1, 31)], latency=0.05) as sai,
            start_stack(Path(root), sai, dag_directories=dag_directories) as stack,
        ):
            _populate_database(stack)
            for label, path in PAGES.items():
                first_ms, *repeat_ms = (_time_page_load(stack, path) for _ in range(REPEAT_COUNT + 1))
                yield {
                    "what": label,
                    "database": database,
                    "first_ms": first_ms,
                    "ms": statistics.median(repeat_ms),
                }
            if sai.count("events"):
                raise RuntimeError("A page requested /events, which no page may do.")


def _time_page_load(stack: Stack, path: str) -> float:
    started_at = time.perf_counter()
    page = stack.api.http.get(f"{stack.url}/sai/{path}").raise_for_status().text
    if "1,000" not in page:
        raise RuntimeError(f"/sai/{path} does not show the queue length 1,000.")
    return (time.perf_counter() - started_at) * 1000


def _populate_database(stack: Stack) -> None:
    """Insert the rows that tasks would write. Running the tasks would take days."""
    stack.api.post("/pools", name="no_slots", slots=0)
    stack.trigger_dag("queued", run_id="run")
    wait_until(
        lambda: stack.api.get("/pools/no_slots")["scheduled_slots"] == QUEUE_LENGTH,
        "the tasks to be scheduled",
    )
    engine, now = sqlalchemy.create_engine(stack.home.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"]), time.time()
    with engine.begin() as database:
        table_names = ("log", "task_instance", "task_state_store", "dag_run")
        log, tasks, state_store, runs = (
            sqlalchemy.Table(name, sqlalchemy.MetaData(), autoload_with=database) for name in table_names
        )
        # Negative ids can't collide with those of the rows that Airflow inserts meanwhile.
        history = [row for index in range(TURN_COUNT) for row in _build_history_rows(index, now)]
        database.execute(log.insert(), history)
        common_values = {
            "dag_run_id": database.scalar(sqlalchemy.select(runs.c.id)),
            "key": STATE_KEY,
            "updated_at": datetime.now(UTC),
        }
        shared_columns = [
            column
            for column in tasks.c
            if column.name in state_store.c and column.name not in ("id", "updated_at")
        ]
        rows = database.execute(sqlalchemy.select(tasks.c.try_number, *shared_columns)).mappings().all()
        database.execute(
            state_store.insert(),
            [
                {**row, **common_values, "value": _serialize_queued_state(row["try_number"], now - index)}
                for index, row in enumerate(reversed(rows))
            ],
        )
    engine.dispose()


def _build_history_rows(index: int, now: float) -> Iterator[dict[str, object]]:
    """Yield the row of a turn's start, and the row of its end, which replaces it."""
    task = TaskRef(
        dag_id=f"dag_{index % DAG_COUNT}",
        run_id=f"scheduled__{index // 100}",
        task_id="work",
        map_index=index % 100,
    )
    entry = TurnHistoryEntry(
        turn_id=f"turn_{index:016}",
        task=task,
        conn_id="sai_default",
        machine_id="m1",
        try_number=1,
        started_at=now - (TURN_COUNT - index) * 25,
        has_business_key=False,
        masks_digest=compute_masks_digest([]),
    )
    row_id = 2 * (index - TURN_COUNT)
    yield _build_history_row(entry, row_id, {"replaces": None, "update_times": {}})
    entry.ended_at, entry.cost_usd = entry.started_at + 300, 0.21
    entry.turn_result = entry.reason = "succeeded" if index % 20 else "agent_error"
    update_times = dict.fromkeys(("turn_result", "reason", "cost_usd"), format_outbox_time(entry.ended_at))
    yield _build_history_row(entry, row_id + 1, {"replaces": row_id, "update_times": update_times})


def _build_history_row(
    entry: TurnHistoryEntry, row_id: int, metadata: dict[str, object]
) -> dict[str, object]:
    return entry.task.model_dump(exclude={"max_tries"}) | {
        "id": row_id,
        "event": entry.event,
        "dttm": datetime.fromtimestamp(entry.ended_at or entry.started_at, UTC),
        "extra": json.dumps(metadata | entry.model_dump(exclude_none=True), separators=(",", ":")),
    }


def _serialize_queued_state(try_number: int, queued_at: float) -> str:
    try_state = TryState(number=try_number, started_at=queued_at, queued_at=queued_at)
    return ExecutionState(max_tries=0, current_try=try_state, conn_id="sai_default").model_dump_json()
