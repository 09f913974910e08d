"""The orphan monitor's overhead: database polls and cleanup processes."""

import itertools
import os
import re
import time

import pytest

from airflow_provider_sai.cli import build_status_lines
from airflow_provider_sai.coordination.store import CoordinationStore
from airflow_provider_sai.plugins.monitor import monitor_locks
from tests.simulation import DAY_SECONDS
from tests.simulation.clock import SimulatedProcess
from tests.tasks.test_orphan_cleanup import assert_orphan_cleaned_up, start_endless_turn


def start_monitor(simulated_airflow, launch=None, run_jobs=list):
    simulated_airflow.database.direct_access_processes.add(process := SimulatedProcess())
    monitor = monitor_locks(
        CoordinationStore(simulated_airflow.database),
        launch or simulated_airflow.database.launch_cleanup,
        run_jobs,
    )
    simulated_airflow.loop.create_task(monitor, process=process)


def start_unpolled_turn(simulated_airflow, **arguments):
    """Return a deferred task whose turn never ends, with no triggerer running."""
    task = start_endless_turn(simulated_airflow, **arguments)
    simulated_airflow.restart_triggerers(0)
    simulated_airflow.sleep(1)
    return task


def test_monitor_backs_off_while_there_are_no_locks(simulate):
    simulated_airflow, poll_times = simulate(run_orphan_monitor=False), []
    start_monitor(simulated_airflow, run_jobs=lambda: poll_times.append(time.time()))
    simulated_airflow.sleep(3600)
    assert len(poll_times) < 125

    start_endless_turn(simulated_airflow)
    simulated_airflow.sleep(60)
    assert max(later - earlier for earlier, later in itertools.pairwise(poll_times[-5:])) < 6


@pytest.mark.parametrize("offset", range(0, 30, 5))
def test_idle_monitor_aborts_new_orphan_within_one_minute(deferred_airflow, offset):
    deferred_airflow.sleep(3600 + offset)
    start_unpolled_turn(deferred_airflow).mark_state("gone")
    assert_orphan_cleaned_up(deferred_airflow, timeout=45)


def test_concurrent_monitors_start_one_cleanup_process(simulate):
    simulated_airflow = simulate(run_orphan_monitor=False)
    for _ in range(6):
        start_monitor(simulated_airflow)
    start_unpolled_turn(simulated_airflow).mark_state("gone")
    assert_orphan_cleaned_up(simulated_airflow)
    simulated_airflow.sleep(30)
    assert (simulated_airflow.database.cleanup_process_count, simulated_airflow.sai.count("abort")) == (1, 1)
    assert simulated_airflow.database.list_keys("cleanups") == []


def test_second_monitor_takes_over_when_cleanup_process_hangs(simulate):
    class HungProcess:
        def poll(self):
            return None

    simulated_airflow, hung_processes = simulate(run_orphan_monitor=False), []
    start_monitor(
        simulated_airflow, launch=lambda: hung_processes.append(HungProcess()) or hung_processes[-1]
    )
    start_unpolled_turn(simulated_airflow).mark_state("gone")
    simulated_airflow.wait_until(lambda: hung_processes)
    start_monitor(simulated_airflow)
    assert_orphan_cleaned_up(simulated_airflow, timeout=45)


def test_revoked_api_key_backs_off_and_reports_error(deferred_airflow, caplog):
    start_unpolled_turn(deferred_airflow).mark_state("gone")
    deferred_airflow.sai.api_key = "sapi_replacement"

    deferred_airflow.sleep(DAY_SECONDS / 2)

    assert deferred_airflow.database.cleanup_process_count < 25
    remediation = re.compile(r"'sai_default'.*airflow sai sweep$")
    [status, _] = deferred_airflow.loop.run_until_complete(
        build_status_lines(CoordinationStore(deferred_airflow.database), [])
    )
    assert remediation.search(status)
    assert caplog.records[-1].levelname == "ERROR"
    assert remediation.search(caplog.messages[-1])

    deferred_airflow.save_connection()
    assert_orphan_cleaned_up(deferred_airflow, timeout=3700)


def test_lock_that_cannot_be_cleaned_up_does_not_delay_others(simulate, monkeypatch):
    simulated_airflow = simulate(machines=["m1", "m2"])
    monkeypatch.setenv("AIRFLOW_CONN_OLD", os.environ["AIRFLOW_CONN_SAI_DEFAULT"])
    failing_task = start_endless_turn(simulated_airflow, sai_conn_id="old", machine_id="m1")
    other_task = start_unpolled_turn(simulated_airflow, machine_id="m2", turn_timeout=DAY_SECONDS)
    monkeypatch.delenv("AIRFLOW_CONN_OLD")
    failing_task.mark_state("gone")
    simulated_airflow.wait_until(
        lambda: len(simulated_airflow.database.log.find_lines("'old'")) == 8, poll_interval=1
    )

    other_task.mark_state("gone")

    simulated_airflow.wait_until(lambda: simulated_airflow.sai.turns[1].aborted, timeout=30)
