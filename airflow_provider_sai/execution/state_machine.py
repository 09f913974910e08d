"""
Select and run a task's next steps. Every worker run starts in :func:`advance_task`, deferred or blocking.

    QUEUED → SUBMITTING → POLLING ⇄ AWAITING_APPROVAL → (ABORTING) → COLLECTING → (AWAITING_TAKEOVER) → DONE

A step returns the arguments of a trigger, changes the phase, or raises the ``TryFailure`` that ends the try.
From COLLECTING, a failed turn that may be repeated leads to QUEUED. From AWAITING_TAKEOVER, a follow-up leads
to SUBMITTING.
"""

import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from airflow_provider_sai.client.errors import TRANSIENT_ERRORS, SaiConfigError, SaiInvalidRequestError
from airflow_provider_sai.coordination.abort import abort_turn_with_reason
from airflow_provider_sai.coordination.events import (
    AbortAttempted,
    PollEvent,
    RescheduleRequested,
    ResumeEvent,
    TaskStarted,
    TriggerLost,
    TurnEnded,
    TurnTriggerArgs,
    Wakeup,
)
from airflow_provider_sai.coordination.receipts import APPROVAL_FAILURE_REASONS, read_receipt
from airflow_provider_sai.coordination.store import LockKind, StoreError, run_best_effort
from airflow_provider_sai.execution import cancellation, idempotency, summary
from airflow_provider_sai.execution.approvals import apply_resume_event, handle_approval
from airflow_provider_sai.execution.downloads import finish_with_machine
from airflow_provider_sai.execution.failures import (
    ABORT_DESCRIPTIONS,
    INSPECT_MACHINE,
    NOT_RETRYABLE,
    NOTHING_SENT,
    FailedResult,
    NextPhase,
    Reschedule,
    RetryMode,
    RunResult,
    SucceededResult,
    TryFailure,
    build_output_hint,
)
from airflow_provider_sai.execution.machine_lock import build_lock_key, build_required_lock, synchronize_lock
from airflow_provider_sai.execution.poller import read_turn
from airflow_provider_sai.execution.receipts import store_approvals
from airflow_provider_sai.execution.result import (
    collect_result,
    deliver_output,
    describe_failure,
    inspect_turn,
)
from airflow_provider_sai.execution.session_lock import run_hold_task
from airflow_provider_sai.execution.settings import SensorSettings, SessionLockSettings, TaskSettings
from airflow_provider_sai.execution.state import STATE_VERSION, ExecutionState, Phase, Submission, TryState
from airflow_provider_sai.execution.submission import resubmit_message, submit_message
from airflow_provider_sai.execution.takeover import handle_takeover, revoke_live_links
from airflow_provider_sai.execution.task_try import ExecutionContext, TaskTry
from airflow_provider_sai.execution.verification import get_failure_reason
from airflow_provider_sai.utils.text import format_duration, format_log_line

MAX_LOST_TRIGGERS = 3

type Step = Callable[[TaskTry], Awaitable[RunResult | NextPhase]]


class Executor(NamedTuple):
    """One way to do a task's work. Loading, locking, saving and reporting are the same for all."""

    steps: Mapping[Phase, Step]
    #: Updates the state from Sai and the clock before each step, so that the phase is current.
    refresh: Callable[[TaskTry], Awaitable[None]]
    #: Aborts the work from the worker, and returns a description of the result.
    abort: Callable[[TaskTry], Awaitable[str]]


async def _refresh_turn(task_try: TaskTry) -> None:
    submission, observation, event = task_try.submission, task_try.observation, task_try.event
    if submission.turn_id is None:
        return
    if isinstance(event, PollEvent) and event.turn_id == submission.turn_id:
        submission.last_working_at = event.last_working_at or submission.last_working_at
        submission.first_idle_at = submission.first_idle_at or event.first_idle_at
        submission.final_events = submission.final_events or event.final_events
    if not (observation.turn or observation.read_error):
        await read_turn(task_try, event)
    summary.publish_turn_ids(task_try, "Reattached to")
    if (turn := observation.turn) and not turn.working and build_required_lock(task_try) is None:
        await synchronize_lock(task_try)
    if turn and turn.ended:
        polled_at = event.at if isinstance(event, TurnEnded | AbortAttempted) else None
        observation.ended_at = submission.ended_at or polled_at
    elif task_try.state.phase is not Phase.AWAITING_TAKEOVER:
        if turn:
            submission.active_in_try = task_try.state.current_try.number
        # The triggerer's clock can be ahead of this one, so its event also counts.
        if time.time() >= task_try.turn_deadline or isinstance(event, AbortAttempted):
            task_try.request_abort("timeout")


async def _start_polling(task_try: TaskTry) -> TurnTriggerArgs:
    if (error := task_try.observation.read_error) is None:
        return task_try.build_turn_args()
    task_try.log.warning("Can't read the turn. Retrying. %s", format_log_line(error))
    return task_try.build_turn_args(not_before=task_try.record_error(error))


AGENT_EXECUTOR = Executor(
    steps={
        Phase.QUEUED: submit_message,
        Phase.SUBMITTING: resubmit_message,
        Phase.POLLING: _start_polling,
        Phase.AWAITING_APPROVAL: handle_approval,
        Phase.ABORTING: cancellation.abort_through_trigger,
        Phase.COLLECTING: collect_result,
        Phase.AWAITING_TAKEOVER: handle_takeover,
        Phase.DONE: summary.report_success,
    },
    refresh=_refresh_turn,
    abort=cancellation.abort_from_worker,
)
SESSION_LOCK_EXECUTOR = AGENT_EXECUTOR._replace(steps={Phase.QUEUED: run_hold_task})


def select_executor(settings: TaskSettings) -> Executor:
    return SESSION_LOCK_EXECUTOR if isinstance(settings, SessionLockSettings) else AGENT_EXECUTOR


async def advance_task(settings: TaskSettings, context: ExecutionContext, event: ResumeEvent) -> RunResult:
    """Run steps until the task must wait or has ended."""
    airflow, is_start = context.airflow, isinstance(event, TaskStarted)
    if airflow.stored_state is None and is_start and airflow.try_number > 1:
        try:
            # A clear drops the task state store on Airflow 3.4.
            unreported = await idempotency.read_unreported_turn(context)
        except StoreError as error:
            context.log.warning("%s %s The task is rescheduled.", error, NOTHING_SENT)
            return Reschedule(time.time() + airflow.min_reschedule_seconds)
        airflow.stored_state = unreported and unreported.model_dump(mode="json")
    stored = airflow.stored_state
    if (stored is None and not is_start) or (stored and stored["version"] > STATE_VERSION):
        return _build_missing_state_result(context, event)
    task_try = _load_try(settings, context, event)
    # On SQLite a trigger can get the id of one that was just deleted, and with it another task's event.
    if event.owner_id not in (None, task_try.state.id):
        task_try.event = Wakeup()
    reservation = task_try.reservation
    reservation_key = reservation and build_lock_key(task_try, reservation.machine_id, LockKind.RESERVED)
    try:
        return await _run_try(task_try)
    except TryFailure as failure:
        return await _fail_try(task_try, failure)
    except (SaiInvalidRequestError, SaiConfigError) as error:
        message = str(error) if task_try.submission.submitted_at else f"{error} {NOTHING_SENT}"
        return await _fail_try(task_try, TryFailure("invalid_request", message, remediation=NOT_RETRYABLE))
    except Exception as error:
        if not airflow.has_retries_left or airflow.is_final_error(error):
            await select_executor(settings).abort(task_try)
        await synchronize_lock(task_try, is_try_ending=True)
        raise
    finally:
        # By now the reservation has become an active lock, or is of no use.
        if reservation and reservation_key and not reservation.is_replay_only:
            await task_try.locks.discard(reservation_key)


async def interrupt_task(
    settings: TaskSettings, context: ExecutionContext, event: ResumeEvent, *, is_evicted: bool
) -> RunResult:
    """:param is_evicted: Only the worker is shutting down, so another worker continues."""
    task_try, airflow = _load_try(settings, context, event), context.airflow
    if not is_evicted:
        return await _fail_try(task_try, TryFailure("stopped", "The task was stopped."))
    if not settings.deferrable and airflow.has_retries_left:
        turn_id = task_try.submission.turn_id
        detail = f"Turn {turn_id} is left running for the retry." if turn_id else "The retry continues."
        failure = TryFailure("worker_stopped", f"The worker was shut down. {detail}", RetryMode.SAME_KEY)
        return await _fail_try(task_try, failure)
    context.log.warning("The worker is shutting down. The task continues on another, in the same try.")
    if (pending := task_try.submission.pending_approval) and not pending.answer:
        apply_resume_event(task_try)  # Airflow does not deliver an answer twice.
    await synchronize_lock(task_try, is_try_ending=True)
    task_try.state.current_try.published_ids = None  # A reschedule deletes the XComs.
    task_try.save()
    if settings.deferrable:
        return task_try.build_delay_args(time.time() + settings.poll_interval)
    return Reschedule(time.time() + airflow.min_reschedule_seconds)


async def abort_without_retry(settings: TaskSettings, context: ExecutionContext) -> None:
    """Abort a turn that was left running for a retry, after ``retry_policy`` has cancelled that retry."""
    if description := await select_executor(settings).abort(_load_try(settings, context, TaskStarted())):
        context.log.warning("No retry will follow. %s", description)


async def confirm_delivery(context: ExecutionContext) -> None:
    """Call this once Airflow has stored the task's output and its success."""
    if (context.airflow.stored_state or {}).get("has_unreported_copy"):
        await idempotency.delete_unreported_turn(context)


def _load_try(settings: TaskSettings, context: ExecutionContext, event: ResumeEvent) -> TaskTry:
    airflow = context.airflow
    current_try = TryState(number=airflow.try_number, started_at=time.time())
    stored = airflow.stored_state
    state = ExecutionState.model_validate(stored) if stored else _create_state(context, current_try)
    state.conn_id = context.conn_id
    if state.current_try.number != airflow.try_number:
        state.current_try = current_try
    return TaskTry(settings, state, context, event)


def _create_state(context: ExecutionContext, current_try: TryState) -> ExecutionState:
    state_id, max_tries = context.airflow.build_state_id(), context.airflow.max_tries
    return ExecutionState(id=state_id, max_tries=max_tries, current_try=current_try, conn_id=context.conn_id)


async def _run_try(task_try: TaskTry) -> RunResult:
    airflow = task_try.airflow
    if task_try.settings.validation_error:
        raise task_try.settings.validation_error
    stored = airflow.stored_state and ExecutionState.model_validate(airflow.stored_state)
    if stored and stored.is_clear_ambiguous(airflow.try_number, airflow.max_tries, airflow.retries):
        raise _build_ambiguous_clear_failure(task_try)
    apply_resume_event(task_try)
    if isinstance(task_try.event, TriggerLost):
        await _handle_lost_trigger(task_try, task_try.event)
    if task_try.state.was_cleared(airflow.max_tries):
        if not isinstance(resolution := await cancellation.resolve_cleared_turn(task_try), bool):
            task_try.save()
            return resolution
        task_try.event = TaskStarted()
        if resolution:
            await cancellation.adopt_unreported_turn(task_try)
        else:
            task_try.state = _create_state(task_try.context, task_try.state.current_try)

    while isinstance(result := await _run_step(task_try), NextPhase):
        pass
    if isinstance(result, TurnTriggerArgs):
        await run_best_effort(store_approvals(task_try))  # The receipt is written again when the turn ends.
    lock = await synchronize_lock(task_try)
    if isinstance(result, TurnTriggerArgs):
        result.lock = lock
        if not task_try.submission.is_in_history:
            await summary.update_turn_history(task_try)
    has_succeeded = isinstance(result, SucceededResult)
    with summary.log_reporting_errors(task_try) if has_succeeded else contextlib.nullcontext():
        task_try.save()
    return result


async def _run_step(task_try: TaskTry) -> RunResult | NextPhase:
    executor = select_executor(task_try.settings)
    await executor.refresh(task_try)
    if task_try.state.phase is Phase.QUEUED and isinstance(event := task_try.event, RescheduleRequested):
        delay = max((event.resume_at or 0) - time.time(), task_try.airflow.min_reschedule_seconds)
        task_try.log.info("The task is rescheduled for %s, and keeps its position.", format_duration(delay))
        return Reschedule(time.time() + delay)
    try:
        return await executor.steps[task_try.state.phase](task_try)
    except StoreError as error:
        # The step is repeated after a delay. It fails the try by itself once its own deadline has passed.
        task_try.log.warning("%s Retrying.", error)
        deadline = task_try.submission_deadline if task_try.state.phase is Phase.SUBMITTING else None
        return task_try.build_delay_args(task_try.record_error(error), deadline)


async def _fail_try(task_try: TaskTry, failure: TryFailure) -> FailedResult:
    state, has_retries_left = task_try.state, task_try.airflow.has_retries_left
    if not (state.observation.turn and state.observation.turn.ended):
        await run_best_effort(store_approvals(task_try))  # A store error must not delay the abort.
    if cancellation.should_abort_on_failure(state, failure, has_retries_left=has_retries_left):
        abort_result = await select_executor(task_try.settings).abort(task_try)
        failure.message = f"{failure.message} {abort_result}".rstrip()
    if state.phase is Phase.AWAITING_TAKEOVER:
        await revoke_live_links(task_try)
    will_resume = failure.retry_mode is RetryMode.SAME_KEY and has_retries_left
    if not will_resume:
        await finish_with_machine(task_try)
    await synchronize_lock(task_try, is_try_ending=True)
    if failure.reason in ("stopped", "contact_lost"):
        await summary.fetch_final_events(task_try)
    is_denied = failure.reason == "denied" and failure.retry_mode is RetryMode.NEVER
    should_skip = is_denied and task_try.settings.on_denied == "skip"
    result = await summary.report_failure(task_try, failure, should_skip=should_skip)
    with summary.log_reporting_errors(task_try):
        # A clear is one way to stop a task, and its user has not read the error.
        is_error_final = not will_resume and failure.reason != "stopped"
        if state.has_unreported_copy and _is_reported(state, is_error_final=is_error_final):
            await idempotency.delete_unreported_turn(task_try.context)
        if state.observation.turn and failure.retry_mode is RetryMode.NEW_TURN:
            task_try.advance_key()
        task_try.save()
    return result


def _is_reported(state: ExecutionState, *, is_error_final: bool) -> bool:
    """Whether the try's error tells the user the final result of the turn."""
    if (turn := state.observation.turn) is None or not turn.ended:
        return state.submission.submitted_at is None
    return turn.status == "failed" or is_error_final


async def _handle_lost_trigger(task_try: TaskTry, event: TriggerLost) -> None:
    state, submission = task_try.state, task_try.submission
    state.current_try.lost_trigger_count += 1
    is_running = submission.turn_id and state.phase is not Phase.AWAITING_TAKEOVER
    if is_running and (time.time() >= task_try.turn_deadline or submission.abort_reason):
        await abort_turn_with_reason(task_try.context, task_try.build_turn_args())
        task_try.event = AbortAttempted()
    elif state.current_try.lost_trigger_count > MAX_LOST_TRIGGERS:
        raise _build_trigger_failure(event)


def _build_trigger_failure(event: TriggerLost) -> TryFailure:
    return TryFailure("trigger_failed", f"The trigger keeps failing: {event.message}.", RetryMode.SAME_KEY)


def _build_missing_state_result(context: ExecutionContext, event: ResumeEvent) -> FailedResult:
    turn_id = event.turn_id if isinstance(event, PollEvent) else None
    hint = f" Its turn was {turn_id}. {build_output_hint(context.conn_id, turn_id)}" if turn_id else ""
    return FailedResult(
        "record_unreadable",
        "The task's entry in the task state store is missing, or is from a newer release of this provider, "
        f"so the result of its work is not known.\nNot retried. {INSPECT_MACHINE}{hint}",
        is_retryable=False,
    )


def _build_ambiguous_clear_failure(task_try: TaskTry) -> TryFailure:
    conn_id, turn_id = task_try.context.conn_id, task_try.submission.turn_id
    hint = f" If not, its turn was {turn_id}. {build_output_hint(conn_id, turn_id)}" if turn_id else ""
    return TryFailure(
        "clear_or_retry",
        "retries was lowered after this task first ran, so Airflow's database does not show whether this try "
        "is a clear or a retry. Neither the old output nor new work is safe.",
        remediation=f"Not retried. If you want the work done again, clear the task once more.{hint}",
    )


# A sensor only observes: POLLING → COLLECTING → DONE. It stores no state, and never aborts.


async def advance_sensor(
    settings: SensorSettings, context: ExecutionContext, event: ResumeEvent
) -> RunResult:
    task_try, is_start = _create_sensor_try(settings, context, event), isinstance(event, TaskStarted)
    try:
        await read_turn(task_try, event)
        turn = task_try.observation.turn
        error: Exception | None = task_try.observation.read_error
        if error and is_start and not isinstance(error, TRANSIENT_ERRORS):
            raise TryFailure("refused", str(error), remediation=NOT_RETRYABLE)
        summary.publish_turn_ids(task_try, "Watching" if is_start else None)
        if turn and turn.ended:
            try:
                return await _collect_sensor_result(task_try)
            except StoreError as store_error:
                error = store_error
        if isinstance(event, AbortAttempted) or time.time() >= task_try.turn_deadline:
            message = f"Sai turn {settings.turn_id} {ABORT_DESCRIPTIONS['timeout']}."
            raise TryFailure("timeout", f"{message} It was started elsewhere, so it is left running.")
        lost_count = isinstance(event, TriggerLost) and context.airflow.increment_counter("sai_lost_triggers")
        if isinstance(event, TriggerLost) and lost_count > MAX_LOST_TRIGGERS:
            raise _build_trigger_failure(event)
    except TryFailure as failure:
        return await summary.report_failure(task_try, failure)
    args = task_try.build_turn_args(not_before=task_try.record_error(error) if error else 0)
    args.relay_approvals = False
    return args


async def interrupt_sensor(
    settings: SensorSettings, context: ExecutionContext, *, is_evicted: bool
) -> FailedResult:
    message = f"The task was stopped. Turn {settings.turn_id} was started elsewhere, so it is left running."
    failure = TryFailure("stopped", message)
    if is_evicted and context.airflow.has_retries_left:
        failure = TryFailure("worker_stopped", "The worker was shut down.", RetryMode.SAME_KEY)
    return await summary.report_failure(_create_sensor_try(settings, context, TaskStarted()), failure)


def _create_sensor_try(settings: SensorSettings, context: ExecutionContext, event: ResumeEvent) -> TaskTry:
    current_try = TryState(number=context.airflow.try_number, started_at=context.airflow.started_at)
    submission = Submission(turn_id=settings.turn_id, deadline=current_try.started_at + settings.turn_timeout)
    state = ExecutionState(
        max_tries=context.airflow.max_tries, current_try=current_try, submission=submission
    )
    return TaskTry(settings, state, context, event)


async def _collect_sensor_result(task_try: TaskTry) -> SucceededResult:
    # The receipt makes the sensor report a denial or an expiry as the turn's own task did.
    receipt, submission = await read_receipt(task_try.store, task_try.turn_id), task_try.submission
    submission.approvals = receipt.approvals
    submission.abort_reason = receipt.reason if receipt.reason in APPROVAL_FAILURE_REASONS else None
    await inspect_turn(task_try)
    if reason := get_failure_reason(task_try.state, task_try.turn):
        remediation = "Not retried, because a turn's result never changes."
        raise TryFailure(reason, describe_failure(task_try, reason), remediation=remediation)
    deliver_output(task_try, {})
    return await summary.report_success(task_try)
