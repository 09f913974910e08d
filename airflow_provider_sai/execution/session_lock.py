"""Find or acquire the ``SaiSession`` lock that a task runs under: a machine, and one session on it."""

import asyncio
import dataclasses
import math
import random
import time
import uuid

from airflow_provider_sai.client import errors
from airflow_provider_sai.coordination.events import QueueTriggerArgs, RateLimitedCall
from airflow_provider_sai.coordination.lock_manager import LockManager
from airflow_provider_sai.coordination.locks import SessionLock, has_session_ended
from airflow_provider_sai.coordination.machines import QueueRejectedError
from airflow_provider_sai.coordination.queue import get_queue
from airflow_provider_sai.coordination.store import (
    KeySnapshot,
    LockKey,
    LockKind,
    StoreError,
    TaskRef,
    run_best_effort,
)
from airflow_provider_sai.execution.failures import (
    NOT_RETRYABLE,
    NOTHING_SENT,
    Reschedule,
    SucceededResult,
    TryFailure,
    build_lost_session_failure,
)
from airflow_provider_sai.execution.machine_lock import (
    acquire_machine,
    build_queue_args,
    build_queue_delay,
    classify_rejection,
    enter_queue,
)
from airflow_provider_sai.execution.settings import OwnSession, SessionContext
from airflow_provider_sai.execution.state import SessionLockRef
from airflow_provider_sai.execution.task_try import TaskTry
from airflow_provider_sai.utils.text import format_log_line

#: The XCom in which a task stores the id of the session lock that it ran under.
SESSION_LOCK_XCOM = "sai_hold"
# A lock that is still provisional after this time was left by a worker that crashed.
PROVISIONAL_LOCK_SECONDS = 60
MAX_PREREQUISITE_POLL_SECONDS = 120


class _LockRaceError(Exception):
    """Another task is acquiring the same session lock, or has just deleted it."""


async def run_hold_task(task_try: TaskTry) -> SucceededResult | QueueTriggerArgs | Reschedule:
    if not isinstance(entered := await enter_session(task_try), TaskTry):
        return entered
    assert task_try.state.session_lock
    return SucceededResult(task_try.state.session_lock.model_dump())


async def release_session_lock(locks: LockManager, hold_task: TaskRef) -> bool:
    """Return False after a ``StoreError``, in which case orphan cleanup deletes the lock."""

    async def delete_locks() -> None:
        for key in _list_lock_keys(await locks.store.get_snapshot(), hold_task):
            await locks.store.delete(key)

    return await run_best_effort(delete_locks())


async def enter_session(task_try: TaskTry) -> TaskTry | QueueTriggerArgs | Reschedule:
    """If the task runs under a session lock, set ``state.session_lock``, and return a try on its machine."""
    settings, state = task_try.settings, task_try.state
    state.session_lock = None
    sessions = await asyncio.to_thread(settings.load_sessions) if settings.load_sessions else None
    if sessions is None or not (sessions.own or sessions.dependents):
        return task_try
    lock: SessionLock | QueueTriggerArgs | Reschedule | None
    try:
        snapshot = await task_try.store.get_snapshot()
        hold_tasks = [session.hold for session in sessions.dependents]
        unlocked_keys = [task.key_hash for task in hold_tasks if not _list_lock_keys(snapshot, task)]
        queued_try = task_try.with_settings(dataclasses.replace(settings, session_keys=unlocked_keys))
        if sessions.own:
            lock = await _find_or_acquire_lock(queued_try, sessions, sessions.own, snapshot)
        elif (lock := await _find_shared_lock(task_try, sessions, snapshot)) is None:
            return queued_try
    except _LockRaceError:
        return build_queue_delay(task_try, time.time() + random.uniform(0, settings.poll_interval))
    except QueueRejectedError as error:
        raise TryFailure(error.reason, error.message) from None
    except (StoreError, *errors.TRANSIENT_ERRORS) as error:
        task_try.log.warning("%s %s The task keeps retrying.", format_log_line(error), NOTHING_SENT)
        return build_queue_delay(task_try, task_try.record_error(error))
    if not isinstance(lock, SessionLock):
        return lock
    if lock.machine_id not in (settings.machine_ids or [lock.machine_id]):
        message = f"This task's machine_id excludes {lock.machine_id}, which its SaiSession has locked."
        raise TryFailure("invalid_request", f"{message} {NOTHING_SENT}", remediation=NOT_RETRYABLE)
    if sessions.own:
        _validate_upstream_locks(sessions.own, lock.owner_id)
        task_try.airflow.push_xcom(SESSION_LOCK_XCOM, lock.owner_id)
    # A session that this task created now belongs to the lock, or is unused.
    state.sessions.clear()
    state.session_lock = SessionLockRef(
        owner_id=lock.owner_id, machine_id=lock.machine_id, session_id=lock.session_id
    )
    return apply_session_lock(task_try)


def apply_session_lock(task_try: TaskTry) -> TaskTry:
    """Return a try whose settings name the machine and the session of ``state.session_lock``."""
    if (lock := task_try.state.session_lock) is None:
        return task_try
    session_id = task_try.settings.session_id or lock.session_id
    settings = dataclasses.replace(task_try.settings, machine_ids=[lock.machine_id], needs_new_session=False)
    return task_try.with_settings(dataclasses.replace(settings, session_id=session_id))


async def create_session(task_try: TaskTry, machine_id: str) -> None:
    try:
        task_try.state.sessions[machine_id] = await task_try.call(task_try.client.new_session, machine_id)
    except errors.SaiNotFoundError as error:
        # Sai returns 404 for a free plan's machine with no session yet. If it has one, a gateway sent it.
        if any(session.active for session in await task_try.call(task_try.client.list_sessions, machine_id)):
            raise errors.SaiUnavailableError(str(error), status=error.status) from None
    task_try.save()


def _list_lock_keys(snapshot: KeySnapshot, hold_task: TaskRef) -> list[LockKey]:
    return snapshot.list_task_locks(hold_task.key_hash, LockKind.SESSION)


async def _find_or_acquire_lock(
    task_try: TaskTry, sessions: SessionContext, session: OwnSession, snapshot: KeySnapshot
) -> SessionLock | QueueTriggerArgs | Reschedule:
    settings, store = task_try.settings, task_try.store
    if lock := await _find_lock(task_try, snapshot, session.hold):
        return lock
    if session.can_acquire:
        if task_ids := await asyncio.to_thread(session.find_unfinished_prerequisites):
            return _wait_for_prerequisites(task_try, task_ids)
        statuses = [await store.get_task_status(task) for task in (session.hold, session.release)]
        if has_session_ended(*statuses):
            raise build_lost_session_failure("Its hold task did not succeed, or its release task has run.")
    lock_settings = dataclasses.replace(
        await asyncio.to_thread(session.load_settings),
        deferrable=settings.deferrable,
        execution_timeout=settings.execution_timeout,
        session_keys=settings.session_keys + ([session.hold.key_hash] if session.has_parallel_tasks else []),
    )
    task_try = task_try.with_settings(lock_settings)
    if lock := await _find_shared_lock(task_try, sessions, snapshot):
        return lock
    _validate_upstream_locks(session, None)
    if not session.can_acquire:
        raise build_lost_session_failure("Its lock has expired or was released.")
    return await _acquire_lock(task_try, session, lock_settings.idle_timeout)


async def _find_lock(task_try: TaskTry, snapshot: KeySnapshot, hold_task: TaskRef) -> SessionLock | None:
    """Return a session's lock, unless it has expired. It stays valid after a clear of the ``hold`` task."""
    for key in _list_lock_keys(snapshot, hold_task):
        lock = await task_try.store.read(key, SessionLock)
        if lock is None or time.time() < (lock.deadline or -math.inf):
            raise _LockRaceError
        if lock.deadline is None and not await task_try.locks.is_idle(lock, snapshot):
            return lock
        await task_try.store.delete(key)
    return None


async def _find_shared_lock(
    task_try: TaskTry, sessions: SessionContext, snapshot: KeySnapshot
) -> SessionLock | None:
    """Return the lock of a session that waits for this task, if such sessions lock all of its machines."""
    locks = {
        lock.machine_id: (lock, session)
        for session in sessions.dependents
        if (lock := await _find_lock(task_try, snapshot, session.hold))
    }
    if not locks:
        return None
    inventory = (await get_queue(task_try.context)).inventory
    machine_ids = await inventory.select_machines(task_try.client, build_queue_args(task_try))
    if not locks.keys() >= set(machine_ids):
        return None
    candidates = (locks[machine_id] for machine_id in machine_ids)
    lock, session = max(candidates, key=lambda pair: pair[1].can_share_lock)
    if not session.can_share_lock:
        raise TryFailure(
            "invalid_request",
            f"This SaiSession and that of {session.hold.task_id!r} depend on each other, and both need "
            f"machine_id={lock.machine_id!r}, so neither could finish. {NOTHING_SENT}",
            remediation="Not retried. Merge them, run one after the other, or give them different machines.",
        )
    task_try.log.info(
        "The SaiSession of %r has locked machine %s and waits for this task, so this task runs in it.",
        session.hold.task_id,
        lock.machine_id,
    )
    return lock


async def _acquire_lock(
    task_try: TaskTry, session: OwnSession, idle_timeout: float
) -> SessionLock | QueueTriggerArgs:
    call: RateLimitedCall = "message"
    reservation = None
    try:
        if isinstance(result := await acquire_machine(task_try), QueueTriggerArgs):
            return result
        call, reservation = "new-session", result
        if reservation.machine_id not in task_try.state.sessions:
            await create_session(task_try, reservation.machine_id)
    except errors.SaiApiError as error:
        return enter_queue(task_try, classify_rejection(task_try, error, call, reservation))
    lock = SessionLock(
        machine_id=reservation.machine_id,
        owner_id=uuid.uuid4().hex,
        task=session.hold,
        conn_id=task_try.context.conn_id,
        written_at=time.time(),
        deadline=time.time() + PROVISIONAL_LOCK_SECONDS,
        idle_timeout=idle_timeout,
        session_id=task_try.state.sessions.get(reservation.machine_id),
        release_task=session.release,
    )
    # Two tasks of one session can be doing this on two machines. At least one sees the other's key.
    await task_try.locks.write(lock)
    if _list_lock_keys(await task_try.store.get_snapshot(), session.hold) != [lock.key]:
        await task_try.locks.discard(lock.key)
        raise _LockRaceError
    lock.deadline = None
    await task_try.locks.write(lock)
    task_try.log.info("Machine %s is locked for this session's tasks.", lock.machine_id)
    return lock


def _validate_upstream_locks(session: OwnSession, lock_id: str | None) -> None:
    """Reject a lock that is newer than the upstream tasks' work, as after a clear of only this task."""
    for task_id, lock_ids in sorted(session.upstream_lock_ids.items()):
        if lock_ids - {lock_id}:
            raise build_lost_session_failure(f"The task {task_id!r} ran under an earlier lock.")


def _wait_for_prerequisites(task_try: TaskTry, task_ids: list[str]) -> Reschedule:
    names, current_try, now = format_log_line(", ".join(task_ids)), task_try.state.current_try, time.time()
    task_try.log.info("The SaiSession locks no machine until these upstream tasks have finished: %s.", names)
    delay = min((now - current_try.started_at) / 10, MAX_PREREQUISITE_POLL_SECONDS)
    # As for any upstream task, this wait does not count toward queue_timeout.
    current_try.queued_at = now + max(delay, task_try.airflow.min_reschedule_seconds)
    return Reschedule(current_try.queued_at)
