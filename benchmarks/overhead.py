"""Measure a single task's duration minus the duration of its turn, on real components."""

import statistics
import time
from collections.abc import Iterator
from datetime import datetime

from airflow_provider_sai.demo import RestApi
from benchmarks.handover import TURN_DURATIONS
from benchmarks.report import Row
from benchmarks.testbed import Testbed, create_testbed, wait_until

SAI_OPERATOR, PLAIN_OPERATOR = "SaiStructuredTaskOperator", "Plain send-then-defer operator"
DAG_IDS = {SAI_OPERATOR: "single", PLAIN_OPERATOR: "single_plain"}


def measure_overhead(finalizing: float = 0) -> Iterator[Row]:
    with create_testbed() as testbed, testbed.run_airflow() as (_, api):
        # Interleave the Dags, so that a change in system load affects both. The first round is a warm-up.
        _, *rounds = (
            {name: _time_task(testbed, api, dag_id, duration, finalizing) for name, dag_id in DAG_IDS.items()}
            for duration in (0, *TURN_DURATIONS, *TURN_DURATIONS)
        )
    for name in DAG_IDS:
        before_send = statistics.mean(timings[name][0] for timings in rounds)
        after_turn = statistics.mean(timings[name][1] for timings in rounds)
        yield {
            "contender": name,
            "mean_seconds": before_send + after_turn,
            "until_the_send": before_send,
            "after_the_turn": after_turn,
        }


def _time_task(
    testbed: Testbed, api: RestApi, dag_id: str, duration: float, finalizing: float
) -> tuple[float, float]:
    """Run the Dag once. Return the task's seconds before the message is sent and after the turn ends."""
    testbed.server.add_script(duration=duration, finalizing=finalizing)
    run_id = api.post(f"/dags/{dag_id}/dagRuns", logical_date=None)["dag_run_id"]
    path = f"/dags/{dag_id}/dagRuns/{run_id}/taskInstances/work"
    # Sleep first, because polling Airflow's API would take CPU from the measured processes.
    time.sleep(duration + finalizing + 5)
    wait_until(lambda: api.get(path)["state"] == "success", "the task to succeed")
    task, turn = api.get(path), testbed.server.get_turns()[-1]
    start, end = (datetime.fromisoformat(task[name]).timestamp() for name in ("start_date", "end_date"))
    return turn.sent_at - start, end - turn.ended_at - finalizing
