"""
Acquire, read, evaluate and release machine locks.

The store has no compare-and-swap, so each lock has its own key. A task writes its key, lists the machine's
locks, and proceeds only if there is no other. Of two tasks that race, at least one sees the other.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, assert_never

from pydantic import ConfigDict, RootModel

from airflow_provider_sai.client.client import ClientContext, SaiClient
from airflow_provider_sai.coordination.locks import (
    GRACE_PERIOD_SECONDS,
    ActiveLock,
    LockAction,
    MachineLock,
    MachineStatus,
    ReservedLock,
    ScreenLock,
    SessionLock,
    has_session_ended,
)
from airflow_provider_sai.coordination.store import (
    DELETED_STATE,
    CoordinationStore,
    KeySnapshot,
    LockKey,
    LockKind,
    TaskStatus,
    UnreadableEntryError,
    build_status_key,
    run_best_effort,
)
from airflow_provider_sai.utils.text import format_duration

# The cool-down of a machine that fails to start. It doubles with each consecutive failure.
MIN_COOLDOWN_SECONDS, MAX_COOLDOWN_SECONDS = 300, 3600
# Longer than Sai's hourly limit on aborts can delay a cleanup, and than a reservation or a live link lasts.
STALE_AFTER_SECONDS = 3900


class LockChangedError(Exception):
    """The lock was rewritten or deleted after it was read."""


def describe_unreadable_lock(error: UnreadableEntryError) -> str:
    return (
        f"{error} It locks a machine, and its turn may still run. If no component can read it, it is deleted "
        f"{format_duration(STALE_AFTER_SECONDS)} after its task ends. To unlock it now, delete the Variable."
    )


class _StoredLock(RootModel[Any]):
    model_config = ConfigDict(defer_build=True, hide_input_in_errors=True)

    root: MachineLock


@dataclass(frozen=True)
class LockManager:
    """
    All access to machine locks, under one error policy.

    ``renew``, ``release`` and ``discard`` return False on a ``StoreError``, because orphan cleanup repairs
    whatever they leave undone. Every other method raises it, because mutual exclusion depends on its result.
    """

    store: CoordinationStore

    async def acquire(self, lock: MachineLock) -> bool:
        """Return whether the lock is acquired. There is no tie-break: a rival may have proceeded already."""
        self.store.backend.require_global_variables()
        is_acquired = False
        try:
            await self.write(lock)
            snapshot = await self.store.get_snapshot()
            is_acquired = snapshot.is_free(lock.machine_id, lock.owner_id, lock.session_lock_id)
        finally:
            if not is_acquired:
                await self.discard(lock.key)
        return is_acquired

    async def write(self, lock: MachineLock) -> None:
        await self.store.write(lock.key, lock)

    async def replace(self, expected: MachineLock, updated: MachineLock) -> None:
        await self.require_unchanged(expected)
        await self.write(updated)

    async def require_unchanged(self, expected: MachineLock) -> None:
        if await self.read(expected.key) != expected:
            raise LockChangedError

    async def renew(self, lock: MachineLock) -> bool:
        return await run_best_effort(self.write(lock))

    async def discard(self, key: LockKey) -> bool:
        """Delete a lock without an update of the machine's status."""
        return await run_best_effort(self.store.delete(key))

    async def release(self, lock: ActiveLock, reason_code: str | None = None) -> bool:
        """:param reason_code: The reason code of the lock's turn, if it failed."""
        has_start_failed = reason_code == "machine_unavailable"
        needs_status = lock.session_lock_id or has_start_failed
        if needs_status and not await run_best_effort(self._record_use(lock, has_start_failed)):
            return False
        return await self.discard(lock.key)

    async def read(self, key: LockKey) -> MachineLock | None:
        stored = await self.store.read(key, _StoredLock)
        return stored.root if stored else None

    async def read_all(
        self, keys: Iterable[LockKey]
    ) -> tuple[list[MachineLock], dict[LockKey, UnreadableEntryError]]:
        """Return the readable locks, and the error for each unreadable one."""
        stored, errors = await self.store.read_entries(keys, _StoredLock)
        return [lock.root for lock in stored], errors

    async def read_active_lock(self, key: LockKey) -> ActiveLock | None:
        """Return the active lock with the machine, task and owner of ``key``."""
        return await self.store.read(key._replace(kind=LockKind.ACTIVE), ActiveLock)

    async def read_screen_lock(self, key: LockKey) -> ScreenLock | None:
        """Return the screen lock with the machine, task and owner of ``key``."""
        return await self.store.read(key._replace(kind=LockKind.LIVE_SCREEN), ScreenLock)

    async def get_machine_status(self, machine_id: str, snapshot: KeySnapshot) -> MachineStatus:
        """For hints only: an unreadable status counts as empty, so that it never blocks the machine."""
        status_keys = {build_status_key(machine_id)} & snapshot.keys
        statuses, _ = await self.store.read_entries(status_keys, MachineStatus)
        return statuses[0] if statuses else MachineStatus()

    async def evaluate(self, lock: MachineLock, snapshot: KeySnapshot) -> LockAction:
        """Compare a lock with its task's state. This makes no request to Sai, so a scheduler can call it."""
        status = await self.store.get_task_status(lock.task)
        match lock:
            case ReservedLock() | ActiveLock():
                return lock.evaluate(status, time.time())
            case SessionLock():
                has_ended = await self._has_session_ended(lock, status)
                is_orphaned = has_ended or await self.is_idle(lock, snapshot)
                return LockAction.DELETE if is_orphaned else LockAction.KEEP
            case ScreenLock():
                return LockAction.ABORT if await self._is_screen_orphaned(lock, status) else LockAction.KEEP
            case _:
                assert_never(lock)

    async def list_orphaned(self, snapshot: KeySnapshot) -> list[MachineLock]:
        """Return the readable locks that need cleanup, now or at their ``next_cleanup_at``."""
        locks, _ = await self.read_all(snapshot.lock_keys)
        return [lock for lock in locks if await self.evaluate(lock, snapshot) is not LockAction.KEEP]

    async def is_idle(self, lock: SessionLock, snapshot: KeySnapshot) -> bool:
        """Whether no task has used the session lock's machine for its ``idle_timeout``."""
        if snapshot.list_locks(lock.machine_id) != [lock.key]:
            return False
        status_keys = {build_status_key(lock.machine_id)} & snapshot.keys
        statuses, errors = await self.store.read_entries(status_keys, MachineStatus)
        used_at = max(lock.written_at, statuses[0].used_at if statuses else 0)
        return not errors and time.time() > used_at + lock.idle_timeout

    async def _has_session_ended(self, lock: SessionLock, hold_status: TaskStatus) -> bool:
        release_status = await self.store.get_task_status(lock.release_task)
        if release_status.state == DELETED_STATE:
            # Until a mapped task is expanded, its only instance has the map index -1.
            unexpanded = lock.release_task.model_copy(update={"map_index": -1})
            release_status = await self.store.get_task_status(unexpanded)
        return has_session_ended(hold_status, release_status)

    async def _is_screen_orphaned(self, screen: ScreenLock, status: TaskStatus) -> bool:
        try:
            lock = await self.read_active_lock(screen.key)
        except UnreadableEntryError:
            # The active lock exists and its deadline is unknown, so the task's state decides.
            has_turn_ended = screen.has_owner_ended(status)
        else:
            is_aborting = lock is not None and lock.evaluate(status, time.time()) is LockAction.ABORT
            has_turn_ended = lock is None or lock.turn_id != screen.turn_id or is_aborting
        return has_turn_ended or not screen.is_open(time.time() - GRACE_PERIOD_SECONDS)

    async def _record_use(self, lock: ActiveLock, has_start_failed: bool) -> None:
        key, now = build_status_key(lock.machine_id), time.time()
        try:
            status = await self.store.read(key, MachineStatus) or MachineStatus()
        except UnreadableEntryError:
            status = MachineStatus(acquired_by=lock.owner_id, acquired_at=lock.written_at)
        status.used_at = now
        if has_start_failed and now > status.cooldown_until:
            is_consecutive = now < status.cooldown_until + MAX_COOLDOWN_SECONDS
            status.start_failures = status.start_failures + 1 if is_consecutive else 1
            cooldown = MIN_COOLDOWN_SECONDS * 2 ** (status.start_failures - 1)
            status.cooldown_until = now + min(cooldown, MAX_COOLDOWN_SECONDS)
        await self.store.write(key, status)


@dataclass(frozen=True, slots=True)
class CoordinationContext(ClientContext):
    """A task's access to Sai and to the shared state, on a worker or in a triggerer."""

    store: CoordinationStore
    #: Returns the client of another connection, to abort a turn that was started through that connection.
    get_client: Callable[[str], SaiClient]

    @property
    def locks(self) -> LockManager:
        return LockManager(self.store)
