"""One task's wait in the queue, in a trigger or on a blocking worker: its trigger slot and its status log."""

import asyncio
import bisect
import contextlib
import heapq
import math
import shlex
import time
from collections.abc import Awaitable, Callable, Hashable

from airflow_provider_sai.client.client import (
    MALFORMED_RESPONSE_TIMEOUT_SECONDS,
    ClientContext,
    compute_backoff,
)
from airflow_provider_sai.client.errors import (
    TRANSIENT_ERRORS,
    SaiApiError,
    SaiConfigError,
    SaiError,
    SaiUnreadableError,
)
from airflow_provider_sai.coordination.events import (
    QueueEvent,
    QueueRejected,
    QueueTriggerArgs,
    RescheduleRequested,
    Wakeup,
)
from airflow_provider_sai.coordination.lock_manager import CoordinationContext
from airflow_provider_sai.coordination.machines import MachineTracker, QueueRejectedError
from airflow_provider_sai.coordination.queue import MachineQueue, QueueEntry, get_priority, get_queue
from airflow_provider_sai.coordination.rate_limits import HOUR_SECONDS, MESSAGES_PER_HOUR, SESSIONS_PER_HOUR
from airflow_provider_sai.coordination.store import (
    AWAITING_WORKER_STATES,
    LockKind,
    QueuePriority,
    StoreError,
)
from airflow_provider_sai.utils.concurrency import get_shared, start_task
from airflow_provider_sai.utils.text import format_duration, format_log_line

FIRST_STATUS_DELAY_SECONDS = 1
# Per ten positions, so that a task at the back of the queue does not log every change.
STATUS_INTERVAL_SECONDS = 30
MAX_MACHINES_IN_STATUS = 10
# After this many poll intervals, a blocking task checks whether it must free its worker.
POLLS_PER_WORKER_CHECK = 10
# During a brief outage, a secrets backend reports that the connection does not exist.
MAX_CONNECTION_READS = 3
MIN_RESCHEDULE_SECONDS = 30
# The most that the tasks of other Dag runs justify, because those can be cancelled at any time.
MAX_CROSS_RUN_RESCHEDULE_SECONDS = 1800
# A task's session can lock a machine at any time, and that lock expires if no task uses it.
MAX_SESSION_RESCHEDULE_SECONDS = 600


async def wait_for_machine(
    context: CoordinationContext, args: QueueTriggerArgs, max_queued_triggers: int | None = None
) -> QueueEvent:
    """
    Return ``Wakeup`` at ``args.deadline`` or after a delay, and otherwise the queue's result.

    :param max_queued_triggers: Beyond this many in the triggerer, one task is rescheduled. None on a worker.
    """
    try:
        async with asyncio.timeout(args.deadline - time.time()):
            if resume_at := args.delay_until or args.resend_at:
                await asyncio.sleep(resume_at - time.time())
                return Wakeup()
            queue = await _call_or_reject(context, args, lambda: get_queue(context))
            event = await _wait_in_queue(queue, QueueEntry(args, context), max_queued_triggers)
    except TimeoutError:
        return Wakeup()
    except QueueRejectedError as error:
        return QueueRejected(reason=error.reason, message=error.message)
    await queue.wait_until_idle()
    return event


async def _call_or_reject[T](
    context: ClientContext, args: QueueTriggerArgs, request: Callable[[], Awaitable[T]]
) -> T:
    """Retry ``request`` after a transient error. Raise ``QueueRejectedError`` for a permanent one."""
    error_count, well_formed_at = 0, time.time()
    while True:
        try:
            return await request()
        except SaiError as error:
            error_count += 1
            if not isinstance(error, SaiUnreadableError):
                well_formed_at = time.time()
            elif time.time() > well_formed_at + MALFORMED_RESPONSE_TIMEOUT_SECONDS:
                duration = format_duration(MALFORMED_RESPONSE_TIMEOUT_SECONDS)
                raise QueueRejectedError(
                    "answer_unreadable", f"Sai's responses have been malformed for {duration}. {error}"
                ) from error
            if isinstance(error, TRANSIENT_ERRORS):
                if error_count == 1:
                    context.log.warning("A request to Sai failed and is retried. %s", format_log_line(error))
            elif not isinstance(error, SaiConfigError) or error_count >= MAX_CONNECTION_READS:
                reason = (error.code or "refused") if isinstance(error, SaiApiError) else "invalid_request"
                raise QueueRejectedError(reason, str(error)) from error
            await asyncio.sleep(compute_backoff(error_count, args.poll_interval / 3, 60, error))


async def _wait_in_queue(queue: MachineQueue, entry: QueueEntry, max_slots: int | None) -> QueueEvent:
    limiter = get_shared(TriggerSlotLimiter, TriggerSlotLimiter)
    queue.apply_requeue_reason(entry.args)
    # The entry occupies a slot even while Sai is down and its machines can't be resolved.
    evicted = None if max_slots is None else limiter.acquire_slot(entry, max_slots)
    if evicted and not evicted.result.done():
        evicted.result.set_result(RescheduleRequested())
    tasks = [start_task(_enqueue_and_log(queue, entry, is_on_worker=max_slots is None), keep_context=True)]
    if entry.args.session_keys:
        tasks.append(start_task(_wait_for_session_lock(queue, entry.args)))
    try:
        await asyncio.wait([entry.result, *tasks], return_when=asyncio.FIRST_COMPLETED)
        event = next(future.result() for future in (entry.result, *tasks) if future.done())
        if isinstance(event, RescheduleRequested) and event.resume_at is None:
            position = queue.entries.get_position(entry)
            event.resume_at = limiter.reschedule_entry(entry, position, queue.seconds_per_task)
        return event
    finally:
        for task in tasks:
            task.cancel()
        queue.dequeue(entry)
        limiter.release_slot(entry)


async def _enqueue_and_log(queue: MachineQueue, entry: QueueEntry, *, is_on_worker: bool) -> QueueEvent:
    """Enqueue ``entry`` and log each change of its status. Return only if the task must free its worker."""
    args, context = entry.args, entry.context
    entry.machine_ids = await _call_or_reject(
        context, args, lambda: queue.inventory.select_machines(context.client, args)
    )
    queue.enqueue(entry)
    logged_status, worker_check_interval = "", POLLS_PER_WORKER_CHECK * args.poll_interval
    await asyncio.sleep(min(FIRST_STATUS_DELAY_SECONDS, worker_check_interval))
    while True:
        if (status := _format_status(queue, entry)) != logged_status:
            context.log.info("%s", logged_status := status)
        delay = STATUS_INTERVAL_SECONDS * math.ceil(queue.entries.get_position(entry) / 10)
        await asyncio.sleep(min(delay, worker_check_interval) if is_on_worker else delay)
        # Queued tasks could occupy all workers, while the owners of the locks need one to finish.
        with contextlib.suppress(StoreError):
            if is_on_worker and all(
                [await _is_worker_needed(queue, entry, machine_id) for machine_id in entry.machine_ids]
            ):
                return RescheduleRequested(resume_at=time.time())


async def _wait_for_session_lock(queue: MachineQueue, args: QueueTriggerArgs) -> QueueEvent:
    """Return when the task has a session lock to run under. This reuses the queue's key listing."""
    while True:
        await asyncio.sleep(args.poll_interval)
        lock_keys = queue.snapshot.lock_keys
        if any(key.kind == LockKind.SESSION and key.task_hash in args.session_keys for key in lock_keys):
            return Wakeup()


async def _is_worker_needed(queue: MachineQueue, entry: QueueEntry, machine_id: str) -> bool:
    """Whether another task needs a worker before ``machine_id`` can be released."""
    for key in queue.snapshot.list_locks(machine_id):
        if key.kind == LockKind.SESSION and key.owner_id != entry.args.session_lock_id:
            return True
        if key.kind == LockKind.ACTIVE and (lock := await entry.context.locks.read_active_lock(key)):
            return (await entry.context.store.get_task_status(lock.task)).state in AWAITING_WORKER_STATES
    return False


def _format_status(queue: MachineQueue, entry: QueueEntry) -> str:
    prefix = f"Position {queue.entries.get_position(entry)} in the queue"
    if queue.store_error:
        return f"{prefix}. {queue.store_error}"
    if queue.is_starved(entry):
        return (
            f"{prefix}. Other tasks go first while this Dag's tasks get no worker. Check whether the Dag is "
            "paused, its pool is full, or this run is at max_active_tasks."
        )
    delays = [(queue.rate_limits.get_blocked_until(call) - time.time(), call) for call in entry.args.calls]
    delay, call = max(delays, default=(0, "message"))
    if delay > 0:
        return f"{prefix}. POST /{call} is blocked for another {format_duration(delay)}."
    trackers = [queue.get_tracker(machine_id) for machine_id in entry.machine_ids[:MAX_MACHINES_IN_STATUS]]
    states = (f"{tracker.machine_id} ({_describe_machine(queue, entry, tracker)})" for tracker in trackers)
    sentences = [f"{prefix} for {', '.join(states)}."]
    if any(priority < entry.priority for priority, _ in queue.snapshot.queue_keys):
        sentences.append("Tasks that are queued in other processes may go first.")
    sentences += filter(None, (_describe_approval(tracker, entry.context.conn_id) for tracker in trackers))
    lock_keys = (key for tracker in trackers for key in queue.snapshot.list_locks(tracker.machine_id))
    sentences += (str(queue.lock_errors[key]) for key in lock_keys if key in queue.lock_errors)
    return " ".join(sentences)


def _describe_machine(queue: MachineQueue, entry: QueueEntry, tracker: MachineTracker) -> str:
    machine_id, session_lock_id = tracker.machine_id, entry.args.session_lock_id
    if queue.inventory.is_offline(machine_id):
        return "offline"
    if tracker.is_in_cooldown:
        return "unavailable"
    if queue.snapshot.get_session_lock_id(machine_id) not in (None, session_lock_id):
        return "locked by a session"
    if not queue.snapshot.is_free(machine_id, entry.args.owner_id, session_lock_id):
        return "busy"
    return "busy with an external turn" if tracker.busy_session_id else "being checked"


def _describe_approval(tracker: MachineTracker, conn_id: str) -> str | None:
    if (approval := tracker.pending_approval) is None:
        return None
    title = format_log_line(approval.title or "untitled", 100)
    command = shlex.join(["airflow", "sai", "answer", "--conn-id", conn_id, approval.approval_id, "no"])
    return format_log_line(
        f"On {tracker.machine_id}, session {tracker.busy_session_id} has the pending approval {title!r}. "
        f"Answer it in Sai's app, or deny it with: {command}"
    )


class TriggerSlotLimiter:
    """
    Limits the queued tasks in a triggerer, so that running turns and other providers always get a slot.

    Each Dag run gets an equal share, so a small run never waits for the rescheduled tasks of a large one.
    A rescheduled task keeps its priority, which depends on its first arrival.
    """

    def __init__(self) -> None:
        self._entries_by_run: dict[Hashable, list[QueueEntry]] = {}
        self._rescheduled_by_run: dict[Hashable, list[QueuePriority]] = {}
        self._resume_heap: list[tuple[float, QueuePriority, Hashable]] = []
        self._used_slot_count = 0

    def acquire_slot(self, entry: QueueEntry, max_slots: int) -> QueueEntry | None:
        """Return the entry that is evicted as a result, which can be ``entry`` itself."""
        bisect.insort(self._entries_by_run.setdefault(_build_run_key(entry), []), entry, key=get_priority)
        self._used_slot_count += 1
        if self._used_slot_count <= max_slots or not (runs := self._list_evictable_runs(max_slots)):
            return None
        evicted = max(runs, key=lambda entries: (len(entries), entries[-1].priority))[-1]
        self.release_slot(evicted)
        return evicted

    def release_slot(self, entry: QueueEntry) -> None:
        run_key = _build_run_key(entry)
        if entry in (entries := self._entries_by_run.get(run_key, [])):
            entries.remove(entry)
            self._used_slot_count -= 1
            if not entries:
                del self._entries_by_run[run_key]

    def reschedule_entry(self, entry: QueueEntry, position: int, seconds_per_task: float) -> float:
        """
        Return the time at which an evicted entry resumes. Nothing can resume it sooner, so this errs early.

        :param position: Among the entries that have a slot.
        """
        now, run_key = time.time(), _build_run_key(entry)
        self._remove_resumed_entries(now)
        rescheduled = self._rescheduled_by_run.setdefault(run_key, [])
        # The entry should resume in the middle of those that have a slot.
        run_slot_count = len(self._entries_by_run.get(run_key, ()))
        ahead_in_run = (1 + run_slot_count) / 2 + bisect.bisect_left(rescheduled, entry.priority)
        ahead_in_all_runs = position / 2 + sum(
            bisect.bisect_left(priorities, entry.priority) for priorities in self._rescheduled_by_run.values()
        )
        if _is_session_task(entry):
            ahead_in_all_runs = ahead_in_run
        estimated_wait = max(
            ahead_in_run * seconds_per_task,
            min(ahead_in_all_runs * seconds_per_task, 2 * MAX_CROSS_RUN_RESCHEDULE_SECONDS),
        )
        # Throughput can increase, so use half the estimated wait, capped at the time already queued.
        queued_seconds = now - entry.priority.arrived_at
        delay = min(estimated_wait / 2, queued_seconds) if estimated_wait < math.inf else queued_seconds / 2
        hourly_limit = SESSIONS_PER_HOUR if "new-session" in entry.args.calls else MESSAGES_PER_HOUR
        delay = max((ahead_in_run - hourly_limit) / hourly_limit * HOUR_SECONDS, delay)
        if entry.args.session_keys:
            delay = min(delay, MAX_SESSION_RESCHEDULE_SECONDS)
        resume_at = min(now + max(delay, MIN_RESCHEDULE_SECONDS), entry.args.deadline)
        bisect.insort(rescheduled, entry.priority)
        heapq.heappush(self._resume_heap, (resume_at, entry.priority, run_key))
        return resume_at

    def _remove_resumed_entries(self, now: float) -> None:
        while self._resume_heap and self._resume_heap[0][0] <= now:
            _, priority, run_key = heapq.heappop(self._resume_heap)
            self._rescheduled_by_run[run_key].remove(priority)
            if not self._rescheduled_by_run[run_key]:
                del self._rescheduled_by_run[run_key]

    def _list_evictable_runs(self, max_slots: int) -> list[list[QueueEntry]]:
        """
        A session's machine is idle while its tasks are rescheduled, so they get up to half of ``max_slots``.

        One task for each locked machine is never evicted, which also keeps the lock from expiring.
        """
        runs = self._entries_by_run.values()
        session_task_count = sum(len(entries) for entries in runs if _is_session_task(entries[0]))
        if session_task_count <= max_slots / 2:
            return [entries for entries in runs if not _is_session_task(entries[0])]
        return [entries for entries in runs if len(entries) > 1 or not entries[0].args.session_lock_id]


def _is_session_task(entry: QueueEntry) -> bool:
    return bool(entry.args.session_lock_id or entry.args.session_keys)


def _build_run_key(entry: QueueEntry) -> Hashable:
    """Equal for the tasks of one Dag run that have the same session and the same machines."""
    args, task = entry.args, entry.args.task
    run = (task.dag_id, task.run_id) if task else ()
    return (run, args.session_lock_id, tuple(args.session_keys), *args.machine_ids)
