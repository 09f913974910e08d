"""Read a turn once, or poll it until a worker is needed. Triggers and blocking tasks share the poller."""

import asyncio
import contextlib
import math
import time
from dataclasses import dataclass

from airflow_provider_sai.client import errors
from airflow_provider_sai.client.client import MALFORMED_RESPONSE_TIMEOUT_SECONDS, Logger, compute_backoff
from airflow_provider_sai.client.models import ENDED_STATUSES, Approval, Event, Events, Turn
from airflow_provider_sai.coordination.abort import abort_turn_with_reason, format_api_error
from airflow_provider_sai.coordination.events import (
    AbortAttempted,
    FinalEvents,
    PollEvent,
    ResumeEvent,
    TurnEnded,
    TurnEvent,
    TurnTriggerArgs,
    Wakeup,
)
from airflow_provider_sai.coordination.history import are_events_of_turn
from airflow_provider_sai.coordination.lock_manager import CoordinationContext
from airflow_provider_sai.coordination.locks import DOWNLOAD_TIMEOUT_SECONDS, ActiveLock
from airflow_provider_sai.coordination.queue import MachineQueue, get_queue
from airflow_provider_sai.coordination.receipts import PendingApproval
from airflow_provider_sai.execution.failures import TryFailure, build_malformed_failure
from airflow_provider_sai.execution.redaction import TurnRedactor
from airflow_provider_sai.execution.session_secrets import merge_session_secrets
from airflow_provider_sai.execution.task_try import TaskTry
from airflow_provider_sai.utils.concurrency import get_shared, start_task_once
from airflow_provider_sai.utils.text import format_log_line

KNOWN_STATUSES = ("running", "needs_input", "finalizing", *ENDED_STATUSES)
# After a restart all pollers start at once, so their first polls are staggered: this many in each interval.
POLLER_STARTS_PER_INTERVAL = 1000
TICKS_PER_INTERVAL = 60
MAX_ERROR_DELAY_SECONDS = 30
MAX_APPROVAL_POLL_SECONDS = 120
# The first read returns all events so far, which an earlier try or trigger may have logged.
MAX_FIRST_PROGRESS_LINES, MAX_PROGRESS_LINES = 5, 100


async def read_turn(task_try: TaskTry, event: ResumeEvent | None = None) -> None:
    """
    Set ``observation.turn``, or ``observation.read_error`` if the turn can't be read now.

    :param event: Shows whether the responses to the poller were already malformed for the whole timeout.
    """
    state, submission, observation = task_try.state, task_try.submission, task_try.observation
    try:
        turn = await task_try.call(task_try.client.get_turn, task_try.turn_id)
    except errors.SaiError as error:
        observation.turn, observation.read_error = None, error
        if errors.is_turn_not_found(error):
            raise TryFailure(
                "turn_not_found",
                f"Sai has no turn {task_try.turn_id} on this account: turn_not_found. Its result is unknown.",
                remediation="Not retried. Check that the API key is of the account that started it.",
            ) from error
        is_timed_out = isinstance(event, PollEvent) and event.reason == "answer_unreadable"
        if isinstance(error, errors.SaiUnreadableError if is_timed_out else errors.SaiResponseTooLargeError):
            raise build_malformed_failure(error, task_try.turn_id) from error
        return
    observation.turn, observation.read_error, state.current_try.malformed_since = turn, None, None
    submission.session_id = turn.session_id or submission.session_id
    submission.machine_id = turn.machine_id or submission.machine_id
    if state.secret_locations is None:
        task_try.store_secret_locations(turn, task_try.airflow.find_secrets(turn))
    await merge_session_secrets(task_try)
    task_try.mask_turn_secrets()


async def poll_turn(
    context: CoordinationContext, args: TurnTriggerArgs, progress_interval: float = 0
) -> TurnEvent:
    """
    Return when the turn ends, an approval opens or closes, or ``resume_at`` or the deadline is reached.

    :param progress_interval: The minimum number of seconds between two reads of progress events.
    """
    poller = TurnPoller(context, args, max(progress_interval, 2 * args.poll_interval))
    event_type: type[TurnEnded | Wakeup | AbortAttempted]
    try:
        async with asyncio.timeout(None if args.deadline is None else args.deadline - time.time()):
            await poller.run()
        event_type = TurnEnded if poller.observed.status in ENDED_STATUSES else Wakeup
        await poller.update_lock_deadlines()
    except TimeoutError:
        await abort_turn_with_reason(context, args)
        event_type = AbortAttempted
    finally:
        poller.unregister()
    poller.observed.at = time.time()
    return event_type(**dict(poller.observed))


def needs_worker(args: TurnTriggerArgs, turn: Turn) -> bool:
    """Whether the turn has ended, or no longer awaits the approval that is shown to a user."""
    return turn.ended or (args.approval_id is not None and turn.status != "needs_input")


def get_approval_poll_interval(args: TurnTriggerArgs, read_count: int) -> float:
    if args.approval_id is None and read_count == 0:
        return 0
    return min(args.poll_interval * 2.0 ** min(read_count, 16), MAX_APPROVAL_POLL_SECONDS)


def log_progress(
    log: Logger, events: Events, redact: TurnRedactor, max_lines: int = MAX_PROGRESS_LINES
) -> None:
    lines = list(filter(None, map(_format_progress, events.events))) if redact.is_complete else []
    if len(lines) > max_lines:
        log.info("Sai: (%d earlier lines omitted)", len(lines) - max_lines)
    for line in lines[-max_lines:]:
        log.info("Sai: %s", format_log_line(redact(line)))


def _format_progress(event: Event) -> str | None:
    if event.type == "data-progress" and isinstance(event.data, dict) and (text := event.data.get("text")):
        return str(text)
    if event.type in ("tool-output-error", "error") and event.error_text:
        return f"a step failed: {event.error_text}"
    return None


def _get_next_tick(previous_at: float, interval: float) -> float:
    """Return the next poll's time, rounded so that many pollers run together, which costs less CPU."""
    tick_seconds = interval / TICKS_PER_INTERVAL
    return round((previous_at + interval) / tick_seconds) * tick_seconds if tick_seconds else previous_at


@dataclass
class _StartScheduler:
    next_start_at: float = 0

    def reserve_delay(self, spacing_seconds: float) -> float:
        now = time.time()
        self.next_start_at = max(now, self.next_start_at + spacing_seconds)
        return self.next_start_at - now


class TurnPoller:
    def __init__(self, context: CoordinationContext, args: TurnTriggerArgs, progress_interval: float) -> None:
        self._context, self._args, self._progress_interval = context, args, progress_interval
        self.observed = PollEvent(turn_id=args.turn_id, cursor=args.cursor)
        self._queue: MachineQueue | None = None
        #: The lock that this poller must still release.
        self._lock: ActiveLock | None = None
        self._answer_deadline = args.answer_deadline
        self._approval_read_count, self._events_read_at = 0, 0.0

    async def run(self) -> None:
        args, log = self._args, self._context.log
        resume_at = math.inf if args.resume_at is None else args.resume_at
        next_poll_at, malformed_since, error_count = time.time(), time.time(), 0
        while time.time() < resume_at:
            try:
                if (queue := self._queue) is None:
                    queue = await self._register()
                    next_poll_at = time.time()
                if await self._poll(queue):
                    return
                if error_count > 2:
                    log.info("Sai responds again.")
                # A fixed rate, so that latency does not lengthen the interval.
                next_poll_at = max(_get_next_tick(next_poll_at, args.poll_interval), time.time())
                error_count = 0
            except errors.SaiError as error:
                if not (error_count and isinstance(error, errors.SaiUnreadableError)):
                    malformed_since = time.time()
                is_too_large = isinstance(error, errors.SaiResponseTooLargeError)
                if is_too_large or time.time() > malformed_since + MALFORMED_RESPONSE_TIMEOUT_SECONDS:
                    self.observed.reason = "answer_unreadable"
                if errors.is_turn_not_found(error) or self.observed.reason:
                    return
                if (error_count := error_count + 1) == 3:
                    cause = format_api_error(error, args.secret_locations)
                    log.warning("Can't read turn %s. Retrying. %s", args.turn_id, cause)
                delay = compute_backoff(error_count, args.poll_interval, MAX_ERROR_DELAY_SECONDS, error)
                next_poll_at = time.time() + delay
            await asyncio.sleep(min(next_poll_at, resume_at) - time.time())

    def unregister(self) -> None:
        if self._queue:
            self._queue.budget.reader_count -= 1
            if self._lock:
                self._queue.unregister_polled_lock(self._lock)

    async def update_lock_deadlines(self) -> None:
        """The task may get no worker for hours, as in a paused Dag, so orphan cleanup enforces these."""
        if self._lock is None:
            return
        args, lock = self._args, self._lock.model_copy()
        if self.observed.status == "needs_input":
            if self._answer_deadline:
                lock.answer_deadline = self._answer_deadline
                await self._context.locks.renew(lock)
        elif args.approval_id and args.remaining_turn_seconds is not None:
            lock.deadline = min(lock.deadline or math.inf, time.time() + args.remaining_turn_seconds)
            lock.answer_deadline = None
            await self._context.locks.renew(lock)

    async def _register(self) -> MachineQueue:
        queue = self._queue = await get_queue(self._context)
        queue.budget.reader_count += 1
        if lock := self._args.lock:
            self._lock = lock
            queue.register_polled_lock(lock)
        spacing_seconds = min(self._args.poll_interval, 3) / POLLER_STARTS_PER_INTERVAL
        delay = get_shared(_StartScheduler, _StartScheduler).reserve_delay(spacing_seconds)
        await asyncio.sleep(max(delay, self._args.not_before - time.time()))
        return queue

    async def _poll(self, queue: MachineQueue) -> bool:
        """Read the turn once, and return whether the worker is needed."""
        args, observed, requested_at = self._args, self.observed, time.time()
        turn = await self._context.client.get_turn(args.turn_id)
        if turn.working:
            observed.last_working_at, observed.first_idle_at = requested_at, None
        else:
            observed.first_idle_at = observed.first_idle_at or time.time()
        if not turn.working and (lock := self._lock):
            await self._read_final_events(turn)
            await self._release_machine(lock, turn)
            # Not earlier, so that ``unregister`` still sees the lock if the call above is cancelled.
            self._lock = None
            queue.unregister_polled_lock(lock, turn)
        if turn.status != observed.status:
            self._record_status(turn.status)
        if needs_worker(args, turn):
            return True
        if turn.status == "needs_input" and args.relay_approvals:
            return await self._poll_approval(turn, queue)
        if turn.status == "running" and turn.session_id and args.secret_locations is not None:
            interval = max(self._progress_interval, queue.budget.get_progress_interval())
            if time.time() - self._events_read_at >= interval and queue.budget.try_consume_for_progress():
                await self._read_events(turn, queue)
        return False

    async def _poll_approval(self, turn: Turn, queue: MachineQueue) -> bool:
        """Return whether a new approval is pending. Only ``/events`` shows that, and it is rate-limited."""
        args, interval = self._args, get_approval_poll_interval(self._args, self._approval_read_count)
        if time.time() - self._events_read_at < interval or not queue.budget.try_consume_for_approval():
            return False
        self._approval_read_count += 1
        if (events := await self._read_events(turn, queue)) is None or (approval := events.approval) is None:
            return False
        if approval.expires_at:
            start_task_once((TurnPoller, approval.approval_id), lambda: self._abort_before_expiry(approval))
        if (is_new := approval.approval_id != args.approval_id) and args.approval_timeout:
            self._answer_deadline = time.time() + args.approval_timeout
        return is_new

    async def _abort_before_expiry(self, approval: Approval) -> None:
        """After an expiry, Sai can skip the step and report success. No worker may be free at that time."""
        client, now = self._context.client, time.time()
        await asyncio.sleep(PendingApproval.from_approval(approval, 0, now).expiry_deadline - now)
        # After an error here, the worker finds the approval expired, and fails the task.
        with contextlib.suppress(errors.SaiError):
            turn = await client.get_turn(self._args.turn_id)
            if turn.status == "needs_input" and turn.session_id:
                pending = (await client.get_events(turn.session_id)).approval
                if pending and pending.approval_id == approval.approval_id:
                    await abort_turn_with_reason(self._context, self._args, "approval_timeout")

    async def _read_final_events(self, turn: Turn) -> None:
        """An approval can open and close between two polls. After an error, the worker reads the events."""
        if turn.status == "failed" or turn.session_id is None:
            return
        try:
            events = await self._context.call(self._context.client.get_events, turn.session_id)
        except errors.SaiError:
            return
        # A finalizing turn has no token count yet, but no other task has used its machine.
        is_latest = turn.usage is None and self.observed.last_working_at is not None and not events.busy
        if is_latest or are_events_of_turn(events, turn):
            locations = self._args.secret_locations
            redact = TurnRedactor(turn, locations or [], self._context.client.api_key)
            requests = [
                PendingApproval.from_approval(item, 0, time.time()) for item in redact(events.requests)
            ]
            if locations is None or not redact.is_complete:
                for request in requests:
                    request.title = None
            cost_usd = events.usage.cost_usd if events.usage else None
            self.observed.final_events = FinalEvents(requests=requests, cost_usd=cost_usd)

    async def _release_machine(self, lock: ActiveLock, turn: Turn) -> None:
        if lock.is_needed_after(turn):
            extended = lock.model_copy()
            extended.deadline = time.time() + DOWNLOAD_TIMEOUT_SECONDS
            await self._context.locks.renew(extended)
        else:
            await self._context.locks.release(lock, turn.reason_code)

    async def _read_events(self, turn: Turn, queue: MachineQueue) -> Events | None:
        """Read the new events, and log their progress lines."""
        client, cursor, locations = self._context.client, self.observed.cursor, self._args.secret_locations
        try:
            events = await client.get_events(turn.session_id, cursor) if turn.session_id else None
        except errors.SaiError as error:
            events = None
            if isinstance(error, errors.SaiRateLimitError):
                queue.budget.record_rate_limit(error.retry_after)
        self._events_read_at = time.time()
        if events:
            self.observed.cursor = events.cursor
            if locations is not None:
                max_lines = MAX_FIRST_PROGRESS_LINES if cursor is None else MAX_PROGRESS_LINES
                redact = TurnRedactor(turn, locations, client.api_key)
                log_progress(self._context.log, events, redact, max_lines)
        return events

    def _record_status(self, status: str) -> None:
        log, turn_id = self._context.log, self._args.turn_id
        if status not in KNOWN_STATUSES:
            log.warning("Turn %s has the unknown status %r. Polling continues.", turn_id, status)
        elif status == "finalizing":
            log.info("Turn %s is finalizing: Sai is computing the output.", turn_id)
        elif status == "needs_input" and not self._args.relay_approvals:
            log.info("Turn %s is waiting for an approval.", turn_id)
        self.observed.status, self._approval_read_count = status, 0
