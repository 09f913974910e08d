"""A store entry that one process cannot read is kept until it is stale, and is never treated as missing."""

import json
import re
import time

import pytest

from airflow_provider_sai.cli import build_status_lines
from airflow_provider_sai.coordination.locks import ActiveLock
from airflow_provider_sai.coordination.store import (
    CoordinationStore,
    QueuePriority,
    StoreError,
    build_queue_key,
    build_status_key,
)
from tests.tasks.test_monitor import start_unpolled_turn
from tests.tasks.test_orphan_cleanup import assert_orphan_cleaned_up, start_endless_turn

UNREADABLE_VALUES = ["gAAAAABencrypted", '{"kind": "from_a_newer_release"}']
HOUR_SECONDS = 3600


def corrupt_lock(simulated_airflow, value=UNREADABLE_VALUES[0]):
    """Return the only lock's key and its former value."""
    [key] = simulated_airflow.database.list_keys("claims")
    original, simulated_airflow.variables[key] = simulated_airflow.variables[key], value
    return key, original


@pytest.mark.parametrize("value", UNREADABLE_VALUES)
def test_unreadable_lock_is_kept_while_its_task_is_active(deferred_airflow, value):
    start_unpolled_turn(deferred_airflow, turn_timeout=10 * HOUR_SECONDS)
    key, _ = corrupt_lock(deferred_airflow, value)
    queued = deferred_airflow.start_task(deferrable=False)

    deferred_airflow.sleep(1.5 * HOUR_SECONDS)

    assert deferred_airflow.variables.get(key) == value
    assert queued.log.find_lines(key)
    assert (
        key
        in deferred_airflow.loop.run_until_complete(
            build_status_lines(CoordinationStore(deferred_airflow.database), [])
        )[-2]
    )


def test_unreadable_orphaned_lock_is_kept_for_process_that_can_read_it(deferred_airflow):
    task = start_unpolled_turn(deferred_airflow)
    key, original = corrupt_lock(deferred_airflow)
    task.mark_state("gone")
    deferred_airflow.sleep(HOUR_SECONDS)
    assert key in deferred_airflow.variables

    deferred_airflow.variables[key] = original
    assert_orphan_cleaned_up(deferred_airflow)


def test_unreadable_lock_is_kept_while_another_process_rewrites_it(deferred_airflow):
    start_unpolled_turn(deferred_airflow).mark_state("gone")
    for attempt in range(3):
        key, _ = corrupt_lock(deferred_airflow, f"gAAAAAB{attempt}")
        deferred_airflow.sleep(HOUR_SECONDS)
    assert key in deferred_airflow.variables


@pytest.mark.parametrize("stop_method", ["deleted", "cleared"])
def test_corrupt_lock_is_deleted_once_stale(deferred_airflow, stop_method):
    task = start_unpolled_turn(deferred_airflow)
    key, _ = corrupt_lock(deferred_airflow)
    deferred_airflow.sai.finish_turn(task.xcom["sai_turn_id"])
    task.mark_state("gone") if stop_method == "deleted" else task.clear(keep_store=False)
    deferred_airflow.sleep(1)
    deferred_airflow.restart_triggerers()
    queued = deferred_airflow.start_task() if stop_method == "deleted" else task

    deferred_airflow.wait_until(lambda: queued.is_finished, poll_interval=10, timeout=1.2 * HOUR_SECONDS)

    assert (queued.state, key in deferred_airflow.variables) == ("success", False)


def test_listed_lock_that_reads_as_not_found_is_transient_error(deferred_airflow):
    start_endless_turn(deferred_airflow)
    [key] = deferred_airflow.database.list_keys("claims")
    deferred_airflow.database.unreadable_keys.add(key)
    read_lock = CoordinationStore(deferred_airflow.database).read(key, ActiveLock)
    with pytest.raises(StoreError, match=re.escape(key)):
        deferred_airflow.loop.run_until_complete(read_lock)


def test_unreadable_lock_does_not_prevent_cleanup_of_others(simulate):
    simulated_airflow = simulate(machines=["m1", "m2"])
    task = start_unpolled_turn(simulated_airflow, machine_id="m1")
    [key] = simulated_airflow.database.list_keys("claims")
    simulated_airflow.variables[unreadable_key := key.replace("/claims/", "/claims/0")] = UNREADABLE_VALUES[0]
    task.mark_state("gone")
    simulated_airflow.wait_until(
        lambda: simulated_airflow.database.list_keys("claims") == [unreadable_key], timeout=60
    )
    assert simulated_airflow.sai.turns[0].aborted


def test_unreadable_queue_snapshot_and_machine_status_block_no_task_and_are_kept_until_stale(
    deferred_airflow,
):
    key = build_queue_key("other_queue", QueuePriority(-1000, time.time(), "other_owner"))
    deferred_airflow.variables.update(dict.fromkeys([key, build_status_key("m1")], UNREADABLE_VALUES[0]))
    tasks = [deferred_airflow.start_task(), deferred_airflow.start_task()]
    deferred_airflow.wait_until(lambda: all(task.is_finished for task in tasks), timeout=200)
    assert [task.state for task in tasks] == ["success"] * 2
    assert deferred_airflow.database.list_keys("bids") == [key]
    deferred_airflow.wait_until(
        lambda: key not in deferred_airflow.variables, poll_interval=60, timeout=1.2 * HOUR_SECONDS
    )


def test_cleanup_keeps_lock_fields_of_newer_release(deferred_airflow):
    task = start_unpolled_turn(deferred_airflow)
    [key] = deferred_airflow.database.list_keys("claims")
    deferred_airflow.variables[key] = json.dumps(
        json.loads(deferred_airflow.variables[key]) | {"new_field": 1}
    )
    deferred_airflow.sai.fault("abort", 503, times=None)
    task.mark_state("gone")
    deferred_airflow.sleep(60)
    stored = json.loads(deferred_airflow.variables[key])
    assert (stored["sweeps"] > 0, stored.get("new_field")) == (True, 1)
