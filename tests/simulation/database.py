"""Airflow's Variables and task states, with request latency so that processes can race."""

import asyncio
import random
import time
from collections import Counter

from airflow_provider_sai._airflow.database import build_task_ref
from airflow_provider_sai.coordination.cleanup import clean_up_orphaned_locks
from airflow_provider_sai.coordination.history import OUTBOX_PREFIX, TurnHistoryEntry
from airflow_provider_sai.coordination.lock_manager import CoordinationContext
from airflow_provider_sai.coordination.store import (
    DELETED_STATE,
    ENDED_STATES,
    KEY_PREFIX,
    CoordinationStore,
    StoreError,
    TaskStatus,
    _call_backend,
)
from airflow_provider_sai.execution.state import STATE_KEY
from airflow_provider_sai.hooks.sai import get_shared_client
from tests.simulation.clock import SimulatedProcess

CLEANUP_STARTUP_SECONDS = 5


class SimulatedDatabase:
    def __init__(self, simulated_airflow):
        self._airflow, self._random = simulated_airflow, random.Random(0)
        self.variables, self.request_counts, self.log = {}, Counter(), None
        #: Entries by turn id. Updates are applied immediately, without the outbox.
        self.turn_history = {}
        #: Every call fails before this timestamp.
        self.unavailable_until = 0
        #: The exception that calls raise while the database is unavailable.
        self.error = ConnectionError("Connection refused")
        #: Reads of these keys return "not found", as a supervisor does after a database error.
        self.unreadable_keys = set()
        self.cleanup_process_count = 0
        #: Processes that query the database directly, and can therefore also read a task's ``max_tries``.
        self.direct_access_processes = set()

    def list_keys(self, kind):
        return [key for key in self.variables if key.startswith(f"{KEY_PREFIX}{kind}/")]

    async def call_with_latency(self, operation, *args):
        """Add latency and errors to the real ``_call``."""
        if self._airflow.loop.process not in self.direct_access_processes:
            self.request_counts[operation.__name__] += 1
        await asyncio.sleep(self._random.uniform(0.002, 0.02))
        result = await _call_backend(
            self._raise_error if time.time() < self.unavailable_until else operation, *args
        )
        await asyncio.sleep(0.005)
        return result

    def _raise_error(self, *args):
        raise self.error.with_traceback(None)

    def list_variable_keys(self, prefix):
        return [key for key in self.variables if key.startswith(prefix)]

    def read_variable(self, key):
        return None if key in self.unreadable_keys else self.variables.get(key)

    def write_variable(self, key, value, description):
        assert len(key) <= 250
        if key.startswith(OUTBOX_PREFIX):
            update = TurnHistoryEntry.model_validate_json(value)
            self.turn_history[update.turn_id] = self.turn_history.get(update.turn_id, update).merge_update(
                update
            )
        else:
            self.variables[key] = value

    def delete_variable(self, key):
        self.variables.pop(key, None)

    def get_task_status(self, ref):
        task = self._airflow.task_by_id.get(ref.task_id)
        if task and task.run_id != ref.run_id:
            ids = (ref.run_id, ref.task_id)
            task = next((task for task in self._airflow.tasks if (task.run_id, task.task_id) == ids), None)
        if task is None or task.state == DELETED_STATE:
            return TaskStatus(DELETED_STATE)
        return TaskStatus(
            task.state, task.max_tries if self._airflow.loop.process in self.direct_access_processes else None
        )

    def count_run_tasks(self, ref, states, task_id):
        return sum(
            (task.dag_id, task.run_id) == (ref.dag_id, ref.run_id) and task_id in (None, task.task_id)
            for task in self._airflow.tasks
            if task.state in states
        )

    def has_active_owner(self, key):
        return any(
            build_task_ref(task).key_hash == key.task_hash
            and (task.state_store.get(STATE_KEY) or {}).get("id") in (None, key.owner_id)
            for task in self._airflow.tasks
            if task.state and task.state not in ENDED_STATES
        )

    def require_global_variables(self):
        """No simulated task belongs to a team."""

    def launch_cleanup(self):
        """Simulate a subprocess that runs ``airflow sai sweep``."""
        self.cleanup_process_count += 1

        async def run_cleanup():
            await asyncio.sleep(CLEANUP_STARTUP_SECONDS)
            try:
                remaining_locks = await clean_up_orphaned_locks(
                    CoordinationContext(
                        "", get_shared_client(""), self.log, CoordinationStore(self), get_shared_client
                    )
                )
            except StoreError:
                return 1
            return int(any(lock.next_cleanup_at <= time.time() for lock in remaining_locks))

        self.direct_access_processes.add(process := SimulatedProcess())
        asyncio_task = self._airflow.loop.create_task(run_cleanup(), process=process)
        asyncio_task.add_done_callback(lambda _: process.kill())
        return _SimulatedSubprocess(asyncio_task)


class _SimulatedSubprocess:
    def __init__(self, asyncio_task):
        self._asyncio_task = asyncio_task

    def poll(self):
        return None if not self._asyncio_task.done() else self._asyncio_task.result()
