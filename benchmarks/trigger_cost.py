"""Measure the cost of each contender's triggers in Airflow's ``TriggerRunner``."""

import itertools
import math
from collections.abc import Iterator

from benchmarks import contenders
from benchmarks.contenders import (
    BARE_HTTPX,
    DBT,
    HTTP_SENSOR,
    IDLE,
    PEERS,
    POLL_INTERVAL_SECONDS,
    RAW_STREAMS,
    SAI,
    SAI_WITH_LOCK,
)
from benchmarks.metrics import compute_trigger_metrics, read_samples
from benchmarks.report import Row
from benchmarks.testbed import LATENCY_SECONDS, create_testbed

START_UP_SECONDS = 6
HIGH_LATENCY_SECONDS = 0.2
WARM_UP_ROUNDS, CHURN_ROUNDS, TRIGGERS_PER_ROUND = 3, 10, 1000


def measure_1000_triggers() -> Iterator[Row]:
    # Run for a full minute, so that the provider's connection count is not extrapolated.
    yield _measure_contender(SAI, 1000, duration=60)
    for contender in (SAI_WITH_LOCK, *PEERS, BARE_HTTPX, RAW_STREAMS):
        yield _measure_contender(contender, 1000, duration=15)
    yield _measure_contender(SAI, 1000, duration=15, latency=HIGH_LATENCY_SECONDS)
    yield _measure_contender(IDLE, 1000, duration=6, start_up_seconds=POLL_INTERVAL_SECONDS)


def measure_10_and_100_triggers() -> Iterator[Row]:
    for trigger_count in (10, 100):
        for contender in (SAI, HTTP_SENSOR, DBT):
            yield _measure_contender(
                contender, trigger_count, duration=9, start_up_seconds=POLL_INTERVAL_SECONDS
            )


def _measure_contender(
    contender: str,
    trigger_count: int,
    duration: int,
    latency: float = LATENCY_SECONDS,
    start_up_seconds: int = START_UP_SECONDS,
) -> Row:
    with create_testbed(latency) as testbed:
        triggers = contenders.build_triggers(
            contender, testbed.server.start_turns(trigger_count, duration=math.inf)
        )
        samples_path = testbed.home.root / "probe.jsonl"
        import_bytes = testbed.call_in_subprocess(
            "runner.run_triggers", contenders.build_probe_trigger(samples_path), triggers, duration
        )
        samples = read_samples(samples_path)
        samples[0]["memory"] += import_bytes
        metrics = compute_trigger_metrics(
            trigger_count,
            samples,
            start_up_seconds // POLL_INTERVAL_SECONDS,
            *testbed.server.get_request_log(),
        )
    return {"contender": contender, "waits": trigger_count, "latency_ms": latency * 1000} | metrics


def measure_churn() -> Iterator[Row]:
    """Check short-lived triggers for leaks. The warm-up rounds fill the connection pool and the caches."""
    with create_testbed(HIGH_LATENCY_SECONDS) as testbed:
        rounds = [
            contenders.build_triggers(
                SAI_WITH_LOCK, testbed.server.start_turns(TRIGGERS_PER_ROUND, duration=0)
            )
            for _ in range(WARM_UP_ROUNDS + CHURN_ROUNDS)
        ]
        for _, kwargs in itertools.chain(*rounds):
            # Bursts of slow responses grow the connection pool to its limit in the first round.
            kwargs["poll_interval"] = 0.1
        usage_by_round = testbed.call_in_subprocess("runner.run_rounds", rounds)
    yield {"waits_ended": 0} | usage_by_round[WARM_UP_ROUNDS - 1]
    yield {"waits_ended": CHURN_ROUNDS * TRIGGERS_PER_ROUND} | usage_by_round[-1]
