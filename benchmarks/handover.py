"""Measure a machine's idle time from the end of a turn to the next message, on real components."""

import itertools
import statistics
from collections.abc import Iterator

from airflow_provider_sai.demo import RestApi
from benchmarks.contenders import POLL_INTERVAL_SECONDS
from benchmarks.report import Row
from benchmarks.testbed import Testbed, create_testbed, wait_until

QUEUE, POOL = "SaiStructuredTaskOperator", "Plain operator in a one-slot pool"
HANDOVER_COUNT = 6
# Long enough for the trigger to start polling, with end times spread evenly over one poll interval.
TURN_DURATIONS = [
    4 + POLL_INTERVAL_SECONDS * (index + 0.5) / HANDOVER_COUNT for index in range(HANDOVER_COUNT)
]
# The other tasks enter the queue during the first turn, whose handover is not counted.
FIRST_DURATION_SECONDS = 8
FINALIZING_SECONDS = 5


def measure_handover(finalizing: float = FINALIZING_SECONDS) -> Iterator[Row]:
    with create_testbed() as testbed, testbed.run_airflow() as (_, api):
        api.post("/pools", name="one_slot", slots=1, include_deferred=True)
        for contender, dag_id in ((QUEUE, "queue"), (POOL, "pool")):
            idle_times = _measure_idle_times(testbed, api, dag_id, finalizing)
            yield {
                "contender": contender,
                "mean_idle_seconds": statistics.mean(idle_times),
                "shortest": min(idle_times),
                "longest": max(idle_times),
            }


def _measure_idle_times(testbed: Testbed, api: RestApi, dag_id: str, finalizing: float) -> list[float]:
    durations = [FIRST_DURATION_SECONDS, *TURN_DURATIONS, 0]
    initial_turn_count = len(testbed.server.get_turns())
    for duration in durations:
        testbed.server.add_script(duration=duration, finalizing=finalizing)
    api.post(f"/dags/{dag_id}/dagRuns", dag_run_id="run", logical_date=None, conf={"count": len(durations)})
    # Poll the emulator first, because polling Airflow's API would take CPU from the measured processes.
    wait_until(
        lambda: len(testbed.server.get_turns()) == initial_turn_count + len(durations),
        "all messages to be sent",
        timeout=240,
    )
    wait_until(lambda: api.get(f"/dags/{dag_id}/dagRuns/run")["state"] == "success", "the run to succeed")
    turns = testbed.server.get_turns()[initial_turn_count:]
    if any(turn.sent_to_busy_machine for turn in turns):
        raise RuntimeError(f"Dag {dag_id} sent a message to a busy machine, so its idle times are invalid.")
    return [next_turn.sent_at - turn.ended_at for turn, next_turn in itertools.pairwise(turns[1:])]
