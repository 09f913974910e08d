"""Abort a task's turn: through a trigger while the try continues, from the worker, or after a clear."""

import asyncio
import contextlib
import time

from airflow_provider_sai.client.errors import TRANSIENT_ERRORS, SaiError, SaiUnreadableError
from airflow_provider_sai.coordination.abort import (
    CLEANUP_CONTINUES,
    abort_session,
    abort_turn,
    build_abort_hint,
)
from airflow_provider_sai.coordination.events import (
    AbortAttempted,
    QueueTriggerArgs,
    TriggerArgs,
    TurnTriggerArgs,
)
from airflow_provider_sai.coordination.store import StoreError
from airflow_provider_sai.execution import idempotency
from airflow_provider_sai.execution.failures import (
    NOTHING_SENT,
    RetryMode,
    TryFailure,
    build_output_hint,
    describe_abort_reason,
)
from airflow_provider_sai.execution.machine_lock import build_required_lock
from airflow_provider_sai.execution.poller import read_turn
from airflow_provider_sai.execution.session_lock import SESSION_LOCK_XCOM
from airflow_provider_sai.execution.state import ExecutionState, Phase
from airflow_provider_sai.execution.task_try import TaskTry
from airflow_provider_sai.utils.text import format_log_line

# A worker that can't reach Sai, although the trigger may, resumes this many times to confirm the abort.
MAX_ERRORS_AFTER_DEADLINE = 3
# After a denial or a clear, a rejected abort is retried for this long. Sai's limit on aborts is hourly.
ABORT_RETRY_TIMEOUT_SECONDS = 3 * 3600


async def abort_through_trigger(task_try: TaskTry) -> TurnTriggerArgs:
    """Return a trigger that aborts the turn, or fail the try if that was attempted and is not confirmed."""
    submission, turn, now = task_try.submission, task_try.observation.turn, time.time()
    reason = submission.abort_reason or "timeout"
    submission.abort_requested_at = submission.abort_requested_at or now
    task_try.close_approval("unanswered")
    message = f"Sai turn {task_try.turn_id} {describe_abort_reason(reason, submission.approvals)}."
    if turn and turn.session_id and not task_try.state.can_abort_turn:
        raise TryFailure(reason, f"{message} It was started elsewhere, so it is left running.")
    args = task_try.build_turn_args()
    if not isinstance(task_try.event, AbortAttempted):
        args.deadline = now
        return args
    message = f"{message} {_describe_unconfirmed_abort(task_try)}"
    retry_deadline = min(task_try.try_deadline, submission.abort_requested_at + ABORT_RETRY_TIMEOUT_SECONDS)
    can_read_again = turn is None and task_try.state.current_try.error_count < MAX_ERRORS_AFTER_DEADLINE
    if not (can_read_again or (reason in ("denied", "cleared") and now < retry_deadline)):
        raise TryFailure(reason if turn else "contact_lost", message, RetryMode.SAME_KEY)
    task_try.log.warning("%s Retrying.", message)
    args.deadline, args.relay_approvals = task_try.record_error(task_try.observation.read_error), False
    return args


async def abort_from_worker(task_try: TaskTry) -> str:
    """Abort any turn that this task may have running, and return a description of the result."""
    if task_try.state.phase is Phase.SUBMITTING and (description := await _resolve_submission(task_try)):
        return description
    turn_id, observation = task_try.submission.turn_id, task_try.observation
    if isinstance(observation.read_error, SaiUnreadableError):
        return await abort_session(task_try.context, task_try.state.own_session_id)
    if turn_id is None or (observation.turn and observation.turn.ended):
        return ""
    await abort_turn(task_try.context, task_try.build_turn_args())
    if not await _try_read_turn(task_try):
        return ""
    if (turn := observation.turn) and turn.ended:
        return f"Turn {turn_id} has ended ({turn.reason_code or turn.status})."
    if not task_try.state.can_abort_turn:
        return f"Turn {turn_id} was started elsewhere, so it is left running."
    return f"Turn {turn_id} is not aborted. {_describe_unconfirmed_abort(task_try)}"


def should_abort_on_failure(state: ExecutionState, failure: TryFailure, *, has_retries_left: bool) -> bool:
    """Whether a failing try must abort its turn, or can leave it running for the retry to poll."""
    was_attempted = state.submission.abort_reason is not None and failure.reason != "stopped"
    if was_attempted or failure.reason in ("turn_not_found", "output_undeliverable"):
        return False
    return failure.retry_mode is RetryMode.NEVER or not has_retries_left or failure.reason == "contact_lost"


async def resolve_cleared_turn(task_try: TaskTry) -> TriggerArgs | bool:
    """Return whether this try delivers the cleared try's turn, or a trigger while that is not known."""
    state = task_try.state
    try:
        unreported = state.has_unreported_copy and await idempotency.read_unreported_turn(task_try.context)
        is_unreported = bool(unreported)
        if state.phase is Phase.SUBMITTING and is_unreported:
            await _find_submitted_turn(task_try)
    except (*TRANSIENT_ERRORS, StoreError) as error:
        return _wait_for_cleared_turn(task_try, error)
    if state.phase is Phase.SUBMITTING and state.locked_machine_id is None:
        # With a lock, this is left to the cleanup that precedes the new submission.
        task_try.log.warning("The task was cleared. %s", await abort_from_worker(task_try))
    elif state.submission.turn_id and await _try_read_turn(task_try):
        turn = state.observation.turn
        if (turn is None or turn.working) and state.owns_turn and state.phase is not Phase.AWAITING_TAKEOVER:
            task_try.request_abort("cleared")
            return await abort_through_trigger(task_try)
        if is_unreported and turn and turn.status == "finalizing":
            return _wait_for_cleared_turn(task_try, RuntimeError("Sai is finalizing it."))
    task_try.airflow.close_form("Closed: the task was cleared")
    state.current_try.error_count = 0
    if is_unreported and state.observation.turn and state.observation.turn.status == "succeeded":
        return True
    if is_unreported:
        await idempotency.delete_unreported_turn(task_try.context)
    return False


async def adopt_unreported_turn(task_try: TaskTry) -> None:
    """After a clear, fail the try unless the task still requests the work that its unreported turn did."""
    state, turn = task_try.state, task_try.turn
    assert task_try.settings.render_message
    request = await asyncio.to_thread(task_try.settings.render_message)
    blocked_ids = state.submission.blocked_turn_ids
    first_turn = await task_try.call(task_try.client.get_turn, blocked_ids[0]) if blocked_ids else turn
    has_same_files = await asyncio.to_thread(idempotency.matches_uploads, state, request)
    if not has_same_files or idempotency.match_replayed_turn(first_turn, request) is None:
        raise TryFailure(
            "output_undeliverable",
            f"Sai turn {turn.turn_id} of the previous try succeeded and was never reported, but the task's "
            f"message, inputs or attachments have changed since: output_undeliverable. {NOTHING_SENT} "
            "A second clear sends the new message.",
        )
    task_try.log.warning(
        "Turn %s succeeded, but the previous try ended before it reported that. This try delivers its "
        "output. To repeat the work, clear the task again.",
        turn.turn_id,
    )
    if state.session_lock:
        # Later tasks of a SaiSession compare this with their own session lock.
        task_try.airflow.push_xcom(SESSION_LOCK_XCOM, state.session_lock.owner_id)
    state.max_tries = task_try.airflow.max_tries


def _describe_unconfirmed_abort(task_try: TaskTry) -> str:
    conn_id, turn_id, turn = task_try.context.conn_id, task_try.turn_id, task_try.observation.turn
    if turn and not turn.working:
        return f"Its work has ended, but Sai is finalizing it. {build_output_hint(conn_id, turn_id)} later."
    error = task_try.observation.read_error
    status = f"Its status is {format_log_line(turn.status)}" if turn else f"Sai is unreachable ({error})"
    return f"{status}, and it may still run. {CLEANUP_CONTINUES} {build_abort_hint(conn_id, turn_id)}"


async def _find_submitted_turn(task_try: TaskTry) -> bool:
    """
    After a POST without a response, look up its key, and attach its turn if one started.

    Return False if the key is not known here. Raises ``SaiApiError`` if the lookup fails.
    """
    if (lock := build_required_lock(task_try)) is None:
        return True  # The message was only a lookup, which can't start a turn.
    if (key := lock.get_idempotency_key((await task_try.client.get_settings()).api_key)) is None:
        return False
    turn, submission = await task_try.context.look_up_key(key), task_try.submission
    if turn and lock.matches_turn(turn) and (turn.working or not task_try.state.business_key_hash):
        submission.turn_id, submission.is_started_here, submission.encrypted_key = turn.turn_id, True, None
    return True


async def _resolve_submission(task_try: TaskTry) -> str | None:
    """Return None if the POST without a response started a turn, and otherwise what is known about it."""
    try:
        if not await _find_submitted_turn(task_try):
            return await abort_session(task_try.context, task_try.state.own_session_id)
    except SaiError:
        # A turn in the task's session can be another sender's, so the session is not aborted unchecked.
        return f"The message may have started a turn. {CLEANUP_CONTINUES}"
    if task_try.submission.turn_id:
        return None
    return "Sai has no running turn for its message. If the message still arrives, Airflow aborts the turn."


async def _try_read_turn(task_try: TaskTry) -> bool:
    """Return False if the turn can never be read."""
    with contextlib.suppress(TryFailure):
        await read_turn(task_try)
        return True
    return False


def _wait_for_cleared_turn(task_try: TaskTry, error: Exception) -> QueueTriggerArgs:
    message = f"The result of the previous try is not known yet. {format_log_line(error)}"
    if time.time() >= task_try.submission_deadline:
        remediation = "Not retried, because the work could be done twice. Clear the task again later."
        raise TryFailure("contact_lost", f"{message} {NOTHING_SENT}", remediation=remediation)
    task_try.log.warning("%s", message)
    return task_try.build_delay_args(task_try.record_error(error))
