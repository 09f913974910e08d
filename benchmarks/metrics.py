"""Compute the cost of running triggers from the probe's samples and the server's request log."""

import json
from pathlib import Path

from benchmarks.contenders import POLL_INTERVAL_SECONDS

# A poll is on time if it is late by at most a tenth of the interval.
MAX_POLL_INTERVAL_SECONDS = POLL_INTERVAL_SECONDS * 1.1

Sample = dict[str, float]


def read_samples(path: Path) -> list[Sample]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def compute_trigger_metrics(
    trigger_count: int,
    samples: list[Sample],
    steady_state_index: int,
    polls: list[tuple[float, str]],
    connection_times: list[float],
) -> dict[str, float]:
    """
    Return the CPU, connection, memory and latency columns of one result row.

    :param samples: The first sample is from just before the triggers started.
    :param steady_state_index: The index of the first sample after start-up. Rates are measured from it.
    """
    baseline, first, last = samples[0], samples[steady_state_index], samples[-1]
    duration = last["at"] - first["at"]
    poll_count = on_time_count = 0
    last_poll_times: dict[str, float] = {}
    for polled_at, path in polls:
        if first["at"] < polled_at <= last["at"]:
            poll_count += 1
            on_time_count += polled_at - last_poll_times.get(path, 0) <= MAX_POLL_INTERVAL_SECONDS
        last_poll_times[path] = polled_at
    expected_poll_count = trigger_count * duration / POLL_INTERVAL_SECONDS
    start_up_connections = sum(baseline["at"] < opened_at <= first["at"] for opened_at in connection_times)
    later_connections = sum(first["at"] < opened_at <= last["at"] for opened_at in connection_times)
    remaining_seconds = max(0, 60 - (first["at"] - baseline["at"]))
    return {
        "waits_that_polled": len(last_poll_times),
        "cpu_ms_per_poll": (last["cpu"] - first["cpu"]) / poll_count * 1000 if poll_count else 0,
        "connections_in_a_minute": start_up_connections + later_connections / duration * remaining_seconds,
        "kib_per_wait": (last["memory"] - baseline["memory"]) / trigger_count / 1024,
        "percent_on_time": 100 * on_time_count / max(expected_poll_count, poll_count),
        "start_up_stall_ms": 1000 * max(sample["stall"] for sample in samples[: steady_state_index + 1]),
        "later_stall_ms": 1000 * max(sample["stall"] for sample in samples[steady_state_index + 1 :]),
    }
