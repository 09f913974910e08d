"""
The orphan monitor: a thread in each scheduler, triggerer and API server.

A task can be stopped, cleared or deleted while none of its code runs. The monitor detects its orphaned lock
from the database alone, and starts ``airflow sai sweep``. That is a separate process, so that Sai can never
slow down or crash the host process. The monitor also runs the periodic database jobs.
"""

import asyncio
import contextlib
import functools
import logging
import os
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Protocol

from pydantic import ValidationError

from airflow_provider_sai._airflow import audit_log, database
from airflow_provider_sai.client.client import compute_backoff
from airflow_provider_sai.coordination.lock_manager import (
    STALE_AFTER_SECONDS,
    LockManager,
    describe_unreadable_lock,
)
from airflow_provider_sai.coordination.locks import MachineLock
from airflow_provider_sai.coordination.peer_queues import QueueSnapshot
from airflow_provider_sai.coordination.receipts import ANSWER_PREFIX, ClosedApproval
from airflow_provider_sai.coordination.store import (
    DELETED_STATE,
    CoordinationStore,
    KeySnapshot,
    LockKey,
    LockKind,
    StoreError,
    build_cleanup_key,
)
from airflow_provider_sai.execution.state import UNREPORTED_PREFIX, UnreportedTurn
from airflow_provider_sai.utils.stored import StoredModel
from airflow_provider_sai.utils.text import format_duration

POLL_INTERVAL_SECONDS = 5
# With no locks. It leaves time for a second poll and for the cleanup process to start, within one minute.
MAX_IDLE_INTERVAL_SECONDS = 30
MAX_FORK_DELAY_SECONDS = 1
# For a lock that this host's cleanup can't process, as with a revoked API key. Other hosts may still try.
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 20, 3600
# Other monitors start no cleanup process for this long after one has started, unless it exits sooner.
CLEANUP_LEASE_SECONDS = 25
STALE_SCAN_INTERVAL_SECONDS = 60
# An answer that is still stored after this long was for a turn that no task polls.
ANSWER_RETENTION_SECONDS = 30 * 86_400

log = logging.getLogger(__name__)
_poll_lock = threading.RLock()


class CleanupProcess(Protocol):
    def poll(self) -> int | None:
        """Return its exit code, or None while it runs."""


@functools.cache
def start_monitor() -> None:
    os.register_at_fork(before=functools.partial(_wait_for_poll, os.getpid()))
    monitor = monitor_locks(CoordinationStore(database), start_cleanup_process, run_due_jobs)
    threading.Thread(target=asyncio.run, args=[monitor], name="sai-orphan-monitor", daemon=True).start()
    log.info("The Sai orphan monitor has started.")


async def monitor_locks(
    store: CoordinationStore, launch_cleanup: Callable[[], CleanupProcess], run_jobs: Callable[[], object]
) -> None:
    launcher, collector = CleanupLauncher(store, launch_cleanup), StaleEntryCollector(store)
    interval = POLL_INTERVAL_SECONDS
    while True:
        await asyncio.sleep(interval)
        interval = min(2 * interval, MAX_IDLE_INTERVAL_SECONDS)
        with _poll_lock:
            try:
                if (snapshot := await store.get_snapshot()).lock_keys:
                    interval = POLL_INTERVAL_SECONDS
                await launcher.check_locks(snapshot)
                await collector.check_entries(snapshot)
            except StoreError as error:
                log.warning("Can't check for orphaned Sai turns. %s", error)
            except Exception:
                log.exception("The check for orphaned Sai turns failed.")
            run_jobs()


def _wait_for_poll(monitor_process_id: int) -> None:
    """Delay a fork during a poll: the child would inherit the import and logging locks that a poll holds."""
    if os.getpid() == monitor_process_id and _poll_lock.acquire(timeout=MAX_FORK_DELAY_SECONDS):
        _poll_lock.release()


def start_cleanup_process() -> CleanupProcess:
    log.info("A Sai machine lock is orphaned. Starting: airflow sai sweep")
    return subprocess.Popen([sys.executable, "-m", "airflow", "sai", "sweep"], stdin=subprocess.DEVNULL)


class CleanupLauncher:
    """Starts one cleanup process at a time, and backs off for each lock whose cleanup fails."""

    def __init__(self, store: CoordinationStore, launch_cleanup: Callable[[], CleanupProcess]) -> None:
        self._store, self._launch_cleanup = store, launch_cleanup
        self._monitor_id = uuid.uuid4().hex[:16]
        self._process: CleanupProcess | None = None
        #: The ``next_cleanup_at`` of each lock that the process was started for. Any attempt changes it.
        self._batch: dict[LockKey, float] = {}
        self._previously_due: set[LockKey] = set()
        self._failure_counts = Counter[LockKey]()
        self._retry_at: dict[LockKey, float] = {}

    async def check_locks(self, snapshot: KeySnapshot) -> None:
        # Checked before the locks are read, so that they include the process's last changes.
        if self._process and self._process.poll() is None:
            return
        locks = await LockManager(self._store).list_orphaned(snapshot)
        self._process = None
        self._record_failures(locks)
        for key, started_at in snapshot.cleanups.items():
            if key.endswith(self._monitor_id) or not _is_lease_valid(started_at):
                await self._store.delete(key)
        due = {
            lock.key: lock.next_cleanup_at
            for lock in locks
            if time.time() >= max(lock.next_cleanup_at, self._retry_at.get(lock.key, 0))
        }
        # The task's own trigger or worker is usually cleaning up, and has until the next poll.
        is_confirmed, self._previously_due = not self._previously_due.isdisjoint(due), set(due)
        if is_confirmed and await self._acquire_lease():
            self._batch = due
            self._process = self._launch_cleanup()

    def _record_failures(self, locks: list[MachineLock]) -> None:
        for lock in locks:
            if self._batch.get(lock.key) == lock.next_cleanup_at:
                self._failure_counts[lock.key] += 1
                delay = compute_backoff(self._failure_counts[lock.key], MIN_RETRY_SECONDS, MAX_RETRY_SECONDS)
                self._retry_at[lock.key] = time.time() + delay
                log.error(
                    "The cleanup of %s on machine %s failed, so its turn may still run. Retrying in %s. %s",
                    lock.task.display_name,
                    lock.machine_id,
                    format_duration(delay),
                    lock.cleanup_error or "See the output of: airflow sai sweep",
                )
        self._batch = {}
        for key in self._retry_at.keys() - {lock.key for lock in locks}:
            del self._retry_at[key], self._failure_counts[key]

    async def _acquire_lease(self) -> bool:
        """The lease only avoids redundant processes: concurrent cleanups are safe."""
        own_key = build_cleanup_key(time.time(), self._monitor_id)
        await self._store.write(own_key, StoredModel())
        cleanups = (await self._store.get_snapshot()).cleanups
        if any(key < own_key for key, started_at in cleanups.items() if _is_lease_valid(started_at)):
            await self._store.delete(own_key)
            return False
        return True


def _is_lease_valid(started_at: float) -> bool:
    return abs(time.time() - started_at) < CLEANUP_LEASE_SECONDS


class StaleEntryCollector:
    """
    Deletes an entry that this process can't decrypt or parse, once it is stale. Needs direct database access.

    The end of its task is no proof: a process with the right Fernet key or release still needs the lock to
    abort the turn. But such a process deletes or rewrites an orphaned lock within ``STALE_AFTER_SECONDS``. So
    a lock is stale when it has had no active owner, and the same value, for that long.
    """

    def __init__(self, store: CoordinationStore) -> None:
        self._store = store
        self._next_scan_at = 0.0
        #: For each unreadable entry, its value and since when it has been unchanged and without an owner.
        self._candidates: dict[LockKey | str, tuple[str | None, float]] = {}

    async def check_entries(self, snapshot: KeySnapshot) -> None:
        if (now := time.time()) < self._next_scan_at:
            return
        self._next_scan_at = now + STALE_SCAN_INTERVAL_SECONDS
        _, lock_errors = await LockManager(self._store).read_all(snapshot.lock_keys)
        _, queue_errors = await self._store.read_entries(
            (key for _, key in snapshot.queue_keys), QueueSnapshot
        )
        candidates = {}
        for key, error in (lock_errors | queue_errors).items():
            if key in lock_errors and key not in self._candidates:
                log.warning("%s", describe_unreadable_lock(error))
            value, since = self._candidates.get(key, (error.value, now))
            if value != error.value or await self._is_in_use(key):
                since = now
            if now - since < STALE_AFTER_SECONDS:
                candidates[key] = (error.value, since)
            else:
                log.warning("Deleting the Variable %s, which is unreadable and stale.", str(key))
                await self._store.delete(key)
        self._candidates = candidates

    async def _is_in_use(self, key: LockKey | str) -> bool:
        """Reservations and queue snapshots expire regardless of their task's state."""
        if not isinstance(key, LockKey) or key.kind == LockKind.RESERVED:
            return False
        return await self._store.has_active_owner(key)


def prune_variables() -> None:
    """Delete the unreported turns and the answers that no task will read. Unreadable entries are kept."""
    for key, unreported in _read_entries(UNREPORTED_PREFIX, UnreportedTurn):
        if database.get_task_status(unreported.task).state in (DELETED_STATE, "success"):
            database.delete_variable(key)
    expired_before = time.time() - ANSWER_RETENTION_SECONDS
    for key, answer in _read_entries(ANSWER_PREFIX, ClosedApproval):
        if answer.at and datetime.fromisoformat(answer.at).timestamp() < expired_before:
            database.delete_variable(key)


def _read_entries[Entry: StoredModel](prefix: str, entry_type: type[Entry]) -> Iterator[tuple[str, Entry]]:
    for key in database.list_variable_keys(prefix):
        with contextlib.suppress(ValidationError):
            yield key, entry_type.model_validate_json(database.read_variable(key) or "")


#: The minimum time between two runs of each job in one process. 0 runs it at every poll. Each job blocks,
#: uses only the database, and can run in many processes at once.
JOB_INTERVAL_SECONDS: dict[Callable[[], None], float] = {
    audit_log.flush_turn_updates: 0,
    prune_variables: 3600,
}
_next_run_at: dict[Callable[[], None], float] = {}


def run_due_jobs() -> None:
    """An error is logged, and affects no other job."""
    for job, interval in JOB_INTERVAL_SECONDS.items():
        if time.time() >= _next_run_at.get(job, 0):
            _next_run_at[job] = time.time() + interval
            try:
                job()
            except Exception as error:
                log.warning("The Sai job %s failed: %r", job.__name__, error)
