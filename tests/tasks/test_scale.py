"""
With ten times as many queued tasks, the cost per task does not increase and machine utilization stays high.

With ``QUEUED_TASKS=10000`` in the environment this takes about ten minutes. Add ``-s`` to print the results.
"""

import os

import pytest

from tests.simulation import DAY_SECONDS
from tests.tasks.test_queue import assert_each_ran_once, count_collisions, start_tasks

pytestmark = pytest.mark.slow

MACHINE_IDS = [f"m{index}" for index in range(30)]
QUEUED_TASK_COUNT = int(os.environ.get("QUEUED_TASKS", 1000))


def measure_totals(simulate, queued_count, capacity):
    """Run 10-minute turns on 30 machines: 180 new sessions per hour, below Sai's limit of 200."""
    with simulate(
        machines=MACHINE_IDS, keep_requests=0, capacity=capacity, run_orphan_monitor=False
    ) as simulated_airflow:
        # Turn polling dominates this test's run time, and does not depend on the queue length.
        arguments = {"machine_id": MACHINE_IDS, "poll_interval": 20, "queue_timeout": 3 * DAY_SECONDS}
        tasks = start_tasks(simulated_airflow, len(MACHINE_IDS) + queued_count, 590, 610, **arguments)
        simulated_airflow.wait_for_tasks()
        assert_each_ran_once(simulated_airflow, tasks)
        assert count_collisions(simulated_airflow) == 0
        turns = simulated_airflow.sai.turns
        first_sent_at, last_sent_at = turns[0].sent_at, turns[-1].sent_at
        busy_seconds = sum(min(turn.ended_at, last_sent_at) - turn.started_at for turn in turns[:-1])
        return busy_seconds / (len(MACHINE_IDS) * (last_sent_at - first_sent_at)), {
            "requests to Sai": simulated_airflow.sai.count(),
            "requests to the store": simulated_airflow.database.request_counts.total(),
            "worker runs": sum(task.worker_run_count for task in tasks),
        }


def measure_cost_per_task(simulate, queued_count, capacity):
    """Subtract the cost of the first 30 tasks, which are never queued."""
    (_, baseline), (utilization, totals) = (
        measure_totals(simulate, count, capacity) for count in (0, queued_count)
    )
    costs = {name: round((totals[name] - baseline[name]) / queued_count, 2) for name in totals}
    print(f"{queued_count} queued tasks, capacity {capacity}: {utilization:.1%} busy, {costs}")
    return utilization, costs


def test_cost_per_task_is_constant_if_triggerer_has_capacity(simulate):
    (_, small_queue_costs), (utilization, large_queue_costs) = (
        measure_cost_per_task(simulate, count, 2 * QUEUED_TASK_COUNT)
        for count in (QUEUED_TASK_COUNT // 10, QUEUED_TASK_COUNT)
    )
    assert utilization >= 0.95
    assert [
        name for name in large_queue_costs if large_queue_costs[name] > small_queue_costs[name] * 1.02
    ] == []


def test_machines_stay_busy_when_95_percent_of_queued_tasks_are_rescheduled(simulate):
    utilization, costs = measure_cost_per_task(simulate, QUEUED_TASK_COUNT, QUEUED_TASK_COUNT // 10)
    assert utilization >= 0.95
    # Three worker runs per queued task, plus two per reschedule.
    assert costs["worker runs"] < 3 + 2 * 10
