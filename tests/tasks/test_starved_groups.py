"""A task that gets no worker blocks only the queued tasks of its own concurrency group."""

import asyncio
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest

from airflow_provider_sai.coordination.peer_queues import StarvedTask, find_starved_groups
from airflow_provider_sai.coordination.store import CoordinationStore, KeySnapshot, TaskStatus


def start_in_run(simulated_airflow, run_id, dag_id="dag", **arguments):
    task = simulated_airflow.start_task(f"{dag_id} {run_id}", dag_id=dag_id, **arguments)
    task.run_id = run_id
    return task


def add_active_task(simulated_airflow, task, task_id, state):
    """Add a task instance to the run of ``task``, for Airflow's concurrency counts only."""
    ids = {"dag_id": task.dag_id, "run_id": task.run_id, "task_id": task_id}
    simulated_airflow.tasks.append(SimpleNamespace(**ids, state=state, log=[]))


def get_messages(simulated_airflow):
    return [turn.message for turn in simulated_airflow.sai.turns]


@pytest.mark.parametrize("saturated_count", [1, 3])
def test_runs_at_max_active_tasks_do_not_block_other_run(deferred_airflow, saturated_count):
    deferred_airflow.dag.max_active_tasks = 1
    start_in_run(deferred_airflow, "first", dag_id="other")
    saturated = [start_in_run(deferred_airflow, f"saturated_{index}") for index in range(saturated_count)]
    start_in_run(deferred_airflow, "free")
    last = start_in_run(deferred_airflow, "last", dag_id="other")
    deferred_airflow.sleep(20)
    for task in saturated:
        task.is_blocked = True
        add_active_task(deferred_airflow, task, "slow", "running")

    deferred_airflow.wait_until(lambda: last.is_finished, timeout=200 + 25 * saturated_count)

    assert get_messages(deferred_airflow) == ["other first", "dag free", "other last"]


def test_run_at_max_active_tis_per_dagrun_does_not_block_other_run(deferred_airflow):
    start_in_run(deferred_airflow, "first", dag_id="other")
    saturated = start_in_run(deferred_airflow, "saturated", max_active_tis_per_dagrun=1)
    free = deferred_airflow.start_prebuilt_task(saturated.operator)
    free.run_id = "free"
    deferred_airflow.sleep(20)
    saturated.is_blocked = True
    add_active_task(deferred_airflow, saturated, saturated.task_id, "deferred")

    deferred_airflow.wait_until(lambda: free.is_finished, timeout=200)

    assert (free.state, saturated.state) == ("success", "scheduled")


@pytest.mark.parametrize("triggerers", [1, 2])
def test_paused_dag_with_many_runs_costs_one_reservation(simulate, triggerers):
    simulated_airflow = simulate(triggerers=triggerers)
    start_in_run(simulated_airflow, "first", dag_id="other")
    paused = [start_in_run(simulated_airflow, f"run_{index}") for index in range(12)]
    others = [start_in_run(simulated_airflow, f"run_{index}", dag_id="other") for index in range(3)]
    simulated_airflow.sleep(20)
    simulated_airflow.paused_dag_ids.add("dag")

    simulated_airflow.wait_until(lambda: others[-1].is_finished)
    idle_seconds = sum(
        next_turn.sent_at - previous_turn.ended_at
        for previous_turn, next_turn in itertools.pairwise(simulated_airflow.sai.turns)
    )
    assert idle_seconds < 45
    assert [task.state for task in paused] == ["scheduled"] + ["deferred"] * 11

    simulated_airflow.paused_dag_ids.clear()
    simulated_airflow.wait_for_tasks()
    assert get_messages(simulated_airflow)[4:] == [f"dag run_{index}" for index in range(12)]
    assert simulated_airflow.database.list_keys("stalled") == []


def test_queued_task_that_acquired_pool_slot_of_starved_task_is_not_blocked(deferred_airflow):
    """With include_deferred, a resuming task can lose its pool slot to a task that is queued after it."""
    start_in_run(deferred_airflow, "first", dag_id="other")
    starved = deferred_airflow.start_task()
    deferred_airflow.sleep(20)
    starved.is_blocked = True
    deferred_airflow.wait_until(lambda: starved.state == "scheduled")
    slot_holder = deferred_airflow.start_task()

    deferred_airflow.wait_until(lambda: slot_holder.is_finished, timeout=120)

    assert slot_holder.state == "success"


@pytest.mark.parametrize(("options", "delete_count"), [({}, 1), ({"should_delete_obsolete": False}, 0)])
def test_entry_of_finished_task_is_deleted_unless_deletion_is_disabled(options, delete_count):
    store = mock.create_autospec(CoordinationStore, instance=True)
    store.read.return_value = StarvedTask(dag_id="dag", run_id="run", task_id="task")
    store.get_task_status.return_value = TaskStatus("success")
    snapshot = KeySnapshot(starved_groups=["group"])

    starved_groups = asyncio.run(find_starved_groups(store, snapshot, {"group": 0}, **options))

    assert (starved_groups, store.delete.await_count) == (set(), delete_count)
