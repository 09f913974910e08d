"""Acquire a machine for a task, directly or through the queue, and synchronize its lock with its state."""

import asyncio
import math
import random
import re
import time

from airflow_provider_sai.client import errors
from airflow_provider_sai.client.values import split_ids
from airflow_provider_sai.coordination.cleanup import clean_up_lock
from airflow_provider_sai.coordination.events import (
    MachineReservation,
    QueueRejected,
    QueueTriggerArgs,
    RateLimitedCall,
    RequeueReason,
)
from airflow_provider_sai.coordination.locks import (
    DOWNLOAD_TIMEOUT_SECONDS,
    PREPARATION_TIMEOUT_SECONDS,
    ActiveLock,
    LockAction,
    MachineStatus,
    SessionLock,
)
from airflow_provider_sai.coordination.machines import MachineTracker, QueueRejectedError
from airflow_provider_sai.coordination.peer_queues import find_preceding_head
from airflow_provider_sai.coordination.queue import get_queue
from airflow_provider_sai.coordination.store import (
    KeySnapshot,
    LockKey,
    LockKind,
    StoreError,
    build_starvation_key,
    build_status_key,
)
from airflow_provider_sai.execution.failures import (
    FIX_AND_CLEAR,
    NOT_RETRYABLE,
    NOTHING_SENT,
    RetryMode,
    TryFailure,
    build_lost_session_failure,
)
from airflow_provider_sai.execution.state import QueueRequirements
from airflow_provider_sai.execution.task_try import TaskTry
from airflow_provider_sai.utils.text import format_duration, format_log_line

# Tasks that start together race for the same machine. Each makes this many attempts before it queues.
MAX_ACQUIRE_ATTEMPTS = 3
CLEANUP_POLL_SECONDS = 10
# A reservation lasts twice as long after each expiry, so that a task can submit when workers are scarce.
MIN_RESERVATION_SECONDS, MAX_RESERVATION_SECONDS = 45, 1800
# It expires much sooner if the task is not even queued for a worker, as when its Dag is paused.
MIN_SCHEDULE_TIMEOUT_SECONDS = 15
# The time for a task to get a worker after the deadline of a manual takeover.
FOLLOW_UP_TIMEOUT_SECONDS = 600
# After an error, queued tasks submit one at a time for this long. Quota returns slowly after an HTTP 429.
RATE_LIMIT_PROBE_SECONDS, SERVER_ERROR_PROBE_SECONDS = 600, 10
# Sai gives neither of these HTTP 409 responses an error code.
_BUSY_PATTERN = re.compile("busy|another task|in use", re.IGNORECASE)
_UNAVAILABLE_PATTERN = re.compile("unavailable|not available|offline|unreachable|not running", re.IGNORECASE)


async def acquire_machine(
    task_try: TaskTry, *, needs_upload: bool = False
) -> MachineReservation | QueueTriggerArgs:
    """Lock the reserved machine, or a free one that no earlier task waits for. Otherwise enter the queue."""
    if isinstance(event := task_try.event, QueueRejected):
        message = f"{event.message} {NOTHING_SENT}"
        if event.reason in ("machine_unavailable", "answer_unreadable"):
            raise TryFailure(event.reason, message, RetryMode.SAME_KEY, FIX_AND_CLEAR)
        raise TryFailure(event.reason, message, remediation=NOT_RETRYABLE)
    result: MachineReservation | QueueTriggerArgs | RequeueReason | None = None
    if time.time() < task_try.try_deadline:
        try:
            snapshot = await task_try.store.get_snapshot()
            delay = await clean_up_cleared_try(task_try, snapshot)
            result = delay or await _lock_any_machine(task_try, snapshot, needs_upload)
            # Not earlier, or the next task of this concurrency group could get the machine first.
            if (key := build_starvation_key(task_try.airflow.concurrency_group)) in snapshot.keys:
                await task_try.store.delete(key)
        except StoreError as error:
            task_try.log.warning("%s %s The task is queued, and keeps retrying.", error, NOTHING_SENT)
    if isinstance(result, MachineReservation | QueueTriggerArgs):
        return result
    return enter_queue(task_try, result, needs_upload=needs_upload)


def build_queue_args(task_try: TaskTry, *, needs_upload: bool = False) -> QueueTriggerArgs:
    settings, state, current_try = task_try.settings, task_try.state, task_try.state.current_try
    arrived_at = current_try.queued_at or current_try.started_at
    multiplier = 2**current_try.expired_reservation_count
    calls: list[RateLimitedCall] = ["message", "new-session"] if settings.needs_new_session else ["message"]
    return QueueTriggerArgs(
        owner_id=state.id,
        arrived_at=arrived_at,
        deadline=min(task_try.try_deadline, arrived_at + settings.queue_timeout),
        weight=settings.priority_weight,
        task=task_try.airflow.ref,
        # A blocking task already has its worker, so it can't be starved.
        concurrency_group=task_try.airflow.concurrency_group if settings.deferrable else "",
        session_lock_id=state.session_lock_id,
        session_keys=settings.session_keys,
        poll_interval=settings.poll_interval,
        machine_ids=settings.machine_ids,
        session_id=settings.session_id,
        failed_machine_ids=state.failed_machine_ids,
        machine_ids_without_session=state.machine_ids_without_session,
        calls=[*calls, "upload"] if needs_upload else calls,
        machine_ids_with_session=list(state.sessions),
        reservation_seconds=min(MAX_RESERVATION_SECONDS, MIN_RESERVATION_SECONDS * multiplier),
        schedule_timeout=min(MAX_RESERVATION_SECONDS, MIN_SCHEDULE_TIMEOUT_SECONDS * multiplier),
        can_replay=state.business_key_hash is not None and not current_try.has_looked_up_key,
    )


def enter_queue(
    task_try: TaskTry, reason: RequeueReason | None = None, *, needs_upload: bool = False
) -> QueueTriggerArgs:
    """Return the arguments of the queue trigger, or fail the try if it has been queued for too long."""
    current_try = task_try.state.current_try
    if current_try.queued_at is None:
        current_try.queued_at = current_try.started_at
        machine_ids = " or ".join(task_try.settings.machine_ids[:10]) or "the machine"
        task_try.log.info("The task is queued. Its turn starts when %s is free.", machine_ids)
    args = build_queue_args(task_try, needs_upload=needs_upload)
    if time.time() >= args.deadline:
        limit = "execution_timeout" if args.deadline == task_try.try_deadline else "queue_timeout"
        raise TryFailure(
            "queue_timeout",
            f"{limit} elapsed after {format_duration(time.time() - args.arrived_at)} in the queue for a free "
            f"machine and for capacity under Sai's rate limits. {NOTHING_SENT}",
            RetryMode.SAME_KEY,
            f"Add machines or raise {limit}, then clear the task.",
        )
    args.requeue_reason = reason
    current_try.queue_requirements = QueueRequirements.model_validate(args.model_dump())
    return args


def classify_rejection(
    task_try: TaskTry,
    error: errors.SaiApiError,
    call: RateLimitedCall,
    reservation: MachineReservation | None,
) -> RequeueReason:
    """Return why the task is requeued after ``call`` failed, or fail the try if waiting can't help."""
    state = task_try.state
    machine_id = reservation.machine_id if reservation else state.locked_machine_id
    if isinstance(error, errors.TRANSIENT_ERRORS):
        retry_at, is_rate_limit = task_try.record_error(error), isinstance(error, errors.SaiRateLimitError)
        probe_seconds = RATE_LIMIT_PROBE_SECONDS if is_rate_limit else SERVER_ERROR_PROBE_SECONDS
        reason = RequeueReason(call=call, until=retry_at, probe_until=retry_at + probe_seconds)
    elif isinstance(error, errors.SaiConflictError) and call != "upload":
        was_idle = reservation is not None and reservation.idle_through is not None
        is_unavailable = was_idle or bool(_UNAVAILABLE_PATTERN.search(str(error)))
        is_busy = _BUSY_PATTERN.search(str(error))
        reason = RequeueReason(machine_id=machine_id, is_unavailable=is_unavailable and not is_busy)
    elif error.code == "session_machine_mismatch" and machine_id and len(task_try.settings.machine_ids) != 1:
        state.machine_ids_without_session.append(machine_id)
        reason = RequeueReason()
    elif error.code == "session_not_found" and machine_id in state.sessions:
        del state.sessions[machine_id]
        reason = RequeueReason(machine_id=machine_id)
    else:
        raise TryFailure(error.code or "refused", f"{error} No turn was started.", remediation=NOT_RETRYABLE)
    task_try.log.info("%s The task re-enters the queue at the same position.", format_log_line(error))
    return reason


def build_queue_delay(task_try: TaskTry, resume_at: float) -> QueueTriggerArgs:
    """Wait outside the queue, within ``queue_timeout``."""
    return task_try.build_delay_args(resume_at, enter_queue(task_try).deadline)


def build_required_lock(task_try: TaskTry) -> ActiveLock | None:
    """Return the lock that the task needs for a turn that may be working, a download or a takeover."""
    state, submission, turn = task_try.state, task_try.submission, task_try.observation.turn
    if not (submission.submitted_at and submission.machine_id) or submission.is_lookup:
        return None
    if submission.turn_id and not (state.can_abort_turn or state.own_session_id):
        return None
    lock = _build_lock(task_try, submission.machine_id)
    lock.is_kept_for_download, lock.offers_screen = submission.is_kept_for_download, submission.offers_screen
    if turn and not lock.is_needed_after(turn):
        return None
    lock.deadline = _get_lock_deadline(task_try)
    lock.approvers = [user["id"] for user in task_try.settings.approvers or ()]
    lock.is_submitted, lock.turn_id, lock.is_owned = True, submission.turn_id, state.can_abort_turn
    lock.own_session_id = state.own_session_id or state.locked_session_id
    if submission.blocked_turn_ids and submission.session_id != lock.own_session_id:
        lock.own_session_id = None  # A follow-up to a replayed turn goes to that turn's session.
    lock.key_number = None if state.business_key_hash else state.key_number
    lock.encrypted_key = None if submission.turn_id else submission.encrypted_key
    return lock


async def confirm_lock(task_try: TaskTry, *, is_resend: bool) -> bool:
    """
    Mark the lock as submitted, and return whether the task still has exclusive use of the machine.

    :param is_resend: The message was posted before. If its lock still exists, it is valid despite any rival.
    """
    if (lock := build_required_lock(task_try)) is None:
        return False
    task_try.state.locked_machine_id = lock.machine_id
    if is_resend and lock.key in (await task_try.store.get_snapshot()).lock_keys:
        await task_try.locks.write(lock)
    elif not await task_try.locks.acquire(lock):
        task_try.state.locked_machine_id = None
    return task_try.state.locked_machine_id is not None


async def reacquire_machine(task_try: TaskTry) -> bool:
    """Return whether no other task has used the machine since the turn, even if the lock has expired."""
    if (lock := build_required_lock(task_try)) is None:
        return False
    status = await task_try.store.read(build_status_key(lock.machine_id), MachineStatus) or MachineStatus()
    # Writes to the status can be reordered, so it can also name an earlier task.
    is_later = status.acquired_at > (task_try.submission.submitted_at or 0)
    was_used = status.acquired_by != task_try.state.id and is_later
    return not was_used and await confirm_lock(task_try, is_resend=True)


async def is_locked_by_first_run(task_try: TaskTry) -> bool:
    """Whether the run that started the replayed turn still locks its machine for a download or a takeover."""
    if (machine_id := task_try.submission.machine_id) is None:
        return False
    keys = (await task_try.store.get_snapshot()).list_locks(machine_id)
    locks = [await task_try.locks.read(key) for key in keys]
    active = [lock for lock in locks if isinstance(lock, ActiveLock) and lock.turn_id == task_try.turn_id]
    return any(lock.is_kept_for_download or lock.offers_screen for lock in active)


async def synchronize_lock(task_try: TaskTry, *, is_try_ending: bool = False) -> ActiveLock | None:
    """
    Write the lock that the state requires, and release one that it no longer does.

    :param is_try_ending: No trigger follows, so orphan cleanup must enforce an approval's deadline.
    """
    state, turn, pending = task_try.state, task_try.observation.turn, task_try.submission.pending_approval
    if lock := build_required_lock(task_try):
        task_try.submission.lock_deadline = lock.deadline
        is_unanswered = pending and not (pending.answer or pending.is_takeover)
        if pending and is_unanswered and (is_try_ending or not task_try.settings.deferrable):
            lock.answer_deadline = pending.answer_deadline
    machine_id = lock.machine_id if lock else None
    if state.locked_machine_id and state.locked_machine_id != machine_id:
        previous = _build_lock(task_try, state.locked_machine_id)
        if not await task_try.locks.release(previous, turn.reason_code if turn else None):
            return lock  # The trigger writes the new lock, and orphan cleanup deletes the previous one.
    state.locked_machine_id = machine_id
    if lock:
        await task_try.locks.renew(lock)
    return lock


def build_lock_key(task_try: TaskTry, machine_id: str, kind: LockKind) -> LockKey:
    return LockKey.from_ids(machine_id, task_try.airflow.ref, task_try.state.id, kind)


async def clean_up_cleared_try(task_try: TaskTry, snapshot: KeySnapshot) -> QueueTriggerArgs | None:
    """After a clear, the previous turn must end before a new one starts. Return a delay until it has."""
    task_hash, retry_at = task_try.airflow.ref.key_hash, None
    for key in list(snapshot.lock_keys):
        if key.task_hash != task_hash or key.owner_id == task_try.state.id or key.kind == LockKind.SESSION:
            continue
        if (lock := await task_try.locks.read(key)) and time.time() >= lock.next_cleanup_at:
            is_submitted = isinstance(lock, ActiveLock) and lock.is_submitted
            action = LockAction.ABORT if is_submitted else LockAction.DELETE
            await clean_up_lock(task_try.context, lock, action)
        if key in (await task_try.store.get_snapshot()).lock_keys:
            retry_at = max(time.time() + CLEANUP_POLL_SECONDS, lock.next_cleanup_at if lock else 0)
        else:
            snapshot.lock_keys.remove(key)
    if retry_at is None:
        return None
    task_try.log.warning("The turn of the cleared try is not aborted yet. The new turn waits for that.")
    return build_queue_delay(task_try, retry_at)


def _build_lock(task_try: TaskTry, machine_id: str) -> ActiveLock:
    return ActiveLock(
        machine_id=machine_id,
        owner_id=task_try.state.id,
        task=task_try.airflow.ref,
        conn_id=task_try.context.conn_id,
        written_at=time.time(),
        deadline=time.time() + PREPARATION_TIMEOUT_SECONDS,
        session_lock_id=task_try.state.session_lock_id,
    )


def _get_lock_deadline(task_try: TaskTry) -> float | None:
    submission, turn, now = task_try.submission, task_try.observation.turn, time.time()
    pending, remaining_seconds = submission.pending_approval, task_try.remaining_turn_seconds
    deadline = task_try.turn_deadline if submission.turn_id else task_try.submission_deadline
    if submission.turn_id and pending and remaining_seconds is not None:
        # An approval can close while no trigger or worker runs, so the lock's deadline stays finite.
        deadline = min(deadline, pending.answer_deadline + remaining_seconds)
    if pending and pending.is_takeover:
        return min(deadline, max(pending.answer_deadline, now) + FOLLOW_UP_TIMEOUT_SECONDS)
    if turn and not turn.working:
        return now + DOWNLOAD_TIMEOUT_SECONDS
    if submission.abort_reason:
        return now
    return None if deadline == math.inf else deadline


async def _lock_any_machine(
    task_try: TaskTry, snapshot: KeySnapshot, needs_upload: bool
) -> MachineReservation | RequeueReason | None:
    await _require_session_lock(task_try, snapshot)
    if reservation := task_try.reservation:
        if build_lock_key(task_try, reservation.machine_id, LockKind.RESERVED) in snapshot.lock_keys:
            result = await _lock_machine(task_try, snapshot, reservation.machine_id, reservation)
            return result or RequeueReason()
        task_try.log.info("The reservation of %s expired before a worker was free.", reservation.machine_id)
        task_try.state.current_try.expired_reservation_count += 1
    args = build_queue_args(task_try, needs_upload=needs_upload)
    for attempt in range(MAX_ACQUIRE_ATTEMPTS):
        if (machine_id := await _find_free_machine(task_try, args, snapshot, shuffle=attempt > 0)) is None:
            break
        if result := await _lock_machine(task_try, snapshot, machine_id, None):
            # The queue detects an external turn by itself. A RequeueReason would mean that it had missed one.
            return result if isinstance(result, MachineReservation) else None
        await asyncio.sleep(random.uniform(0, 0.1))
        snapshot = await task_try.store.get_snapshot()
    return None


async def _find_free_machine(
    task_try: TaskTry, args: QueueTriggerArgs, snapshot: KeySnapshot, *, shuffle: bool
) -> str | None:
    def is_free(machine_id: str) -> bool:
        return snapshot.is_free(machine_id, args.owner_id, args.session_lock_id)

    def has_own_lock(machine_id: str) -> bool:
        return any(key.owner_id == args.owner_id for key in snapshot.list_locks(machine_id))

    try:
        if not (requested_ids := args.machine_ids):
            requested_ids = split_ids((await task_try.client.get_settings()).extras.machine_id)
        if requested_ids and not args.session_id and not any(map(is_free, requested_ids)):
            return None
        inventory = (await get_queue(task_try.context)).inventory
        machine_ids = await inventory.select_machines(task_try.client, args)
    except errors.SaiError, QueueRejectedError:
        return None  # The queue retries, or reports the error.
    machine_ids = [machine_id for machine_id in machine_ids if not inventory.is_offline(machine_id)]
    # A lock from an earlier worker run comes first, since its turn may be running.
    for machine_id in sorted(
        filter(is_free, machine_ids), key=lambda id_: (not has_own_lock(id_), shuffle and random.random())
    ):
        if not has_own_lock(machine_id) and await find_preceding_head(
            task_try.store, snapshot, machine_id, args.priority, args.calls, args.session_lock_id
        ):
            continue
        if len(machine_ids) == 1:
            return machine_id
        if time.time() >= (await task_try.locks.get_machine_status(machine_id, snapshot)).cooldown_until:
            return machine_id
    return None


async def _lock_machine(
    task_try: TaskTry, snapshot: KeySnapshot, machine_id: str, reservation: MachineReservation | None
) -> MachineReservation | RequeueReason | None:
    """Return a reservation on success, a reason if the machine has an external turn, or None after a race."""
    lock = _build_lock(task_try, machine_id)
    is_locked = lock.key in snapshot.lock_keys
    if not (is_locked or await task_try.locks.acquire(lock)):
        return None
    task_try.state.locked_machine_id = machine_id
    if is_locked:
        return MachineReservation(machine_id=machine_id)  # If it is busy, that may be this task's turn.
    tracker = MachineTracker(machine_id)
    status = await task_try.locks.get_machine_status(machine_id, snapshot)
    tracker.apply_status(status, reservation)
    budget = (await get_queue(task_try.context)).budget
    if (idle := await task_try.call(tracker.check_availability, task_try.client, budget)) is None:
        task_try.log.info("Machine %s is busy with a turn that was started outside Airflow.", machine_id)
        return RequeueReason(machine_id=machine_id)
    status.idle_through, status.acquired_by = idle.idle_through or -1, task_try.state.id
    status.used_at = status.acquired_at = time.time()
    await task_try.store.write(build_status_key(machine_id), status)
    return idle


async def _require_session_lock(task_try: TaskTry, snapshot: KeySnapshot) -> None:
    if (ref := task_try.state.session_lock) is None:
        return
    expected = (ref.owner_id, LockKind.SESSION)
    keys = [key for key in snapshot.list_locks(ref.machine_id) if (key.owner_id, key.kind) == expected]
    # The key proves that the lock exists, even if its value is unreadable.
    locks, _ = await task_try.store.read_entries(keys, SessionLock)
    if not keys or (locks and await task_try.locks.is_idle(locks[0], snapshot)):
        raise build_lost_session_failure(f"Its lock on machine {ref.machine_id} has expired or was released.")
