"""Request each approval from whoever decides it, and deliver the answer to Sai."""

import enum
import time
from collections.abc import Mapping
from typing import Any

import pendulum

from airflow_provider_sai.client import errors
from airflow_provider_sai.client.models import Answer, Approval
from airflow_provider_sai.coordination.events import (
    FormSubmitted,
    PollEvent,
    TakeoverAnswered,
    TurnTriggerArgs,
    Wakeup,
    has_approval_closed,
)
from airflow_provider_sai.coordination.receipts import PendingApproval, get_answer_outcome
from airflow_provider_sai.coordination.store import StoreError
from airflow_provider_sai.execution.failures import NextPhase
from airflow_provider_sai.execution.forms import APPROVAL_ID_PARAM, describe_approval, parse_answer
from airflow_provider_sai.execution.poller import log_progress
from airflow_provider_sai.execution.receipts import store_approvals
from airflow_provider_sai.execution.settings import TaskSettings
from airflow_provider_sai.execution.state import TryState
from airflow_provider_sai.execution.task_try import TaskTry
from airflow_provider_sai.utils.text import format_log_line


class AnswerError(enum.Enum):
    """Why Sai did not accept an answer."""

    EXPIRED = enum.auto()
    NOT_PENDING = enum.auto()
    #: Sai may have no such approval, but a gateway can also return 404.
    NOT_FOUND = enum.auto()
    INVALID_ANSWER = enum.auto()
    TRANSIENT = enum.auto()


def classify_answer_error(error: Exception) -> AnswerError:
    if isinstance(error, errors.SaiConflictError):
        is_expired = "expired" in str(error) and "answered" not in str(error)
        return AnswerError.EXPIRED if is_expired else AnswerError.NOT_PENDING
    if type(error) is errors.SaiApiError and error.status in (400, 422):
        return AnswerError.INVALID_ANSWER
    return AnswerError.NOT_FOUND if isinstance(error, errors.SaiNotFoundError) else AnswerError.TRANSIENT


def apply_resume_event(task_try: TaskTry) -> None:
    """Record what happened to the approval while the task was deferred."""
    event, submission = task_try.event, task_try.submission
    is_log_kept = task_try.airflow.keeps_trigger_logs
    if is_log_kept and isinstance(event, PollEvent) and event.turn_id == submission.turn_id:
        submission.cursor = event.cursor or submission.cursor
    has_closed = has_approval_closed(event)
    match event, submission.pending_approval:
        case FormSubmitted(form=form), _:
            _record_form(task_try, form)
        case PollEvent(at=at) | TakeoverAnswered(at=at), PendingApproval() as pending if has_closed:
            pending.shown_in_try, pending.closed_at = None, pending.closed_at or at
            if isinstance(event, PollEvent) and event.status == "running" and not pending.answer:
                task_try.close_stale_approval()  # Now, so that a later abort does not count as its denial.
        case Wakeup(status="needs_input", at=at), _:
            task_try.observation.approval_requested_at = at
    if (answered := submission.pending_approval) and answered.answer and not answered.is_takeover:
        _abort_if_denied(task_try)


async def handle_approval(task_try: TaskTry) -> TurnTriggerArgs | NextPhase:
    """Read the pending approval, have it decided, and deliver the answer once there is one."""
    submission, pending = task_try.submission, task_try.submission.pending_approval
    if pending and pending.is_expired(time.time()):
        task_try.close_stale_approval()
    elif pending and pending.answer:
        return await _deliver_answer(task_try, pending, pending.answer)
    elif task_try.turn.working:  # Otherwise it is finalizing, and its end shows the approval's outcome.
        try:
            approval = await _read_approval(task_try)
        except errors.SaiError as error:
            return _retry_read(task_try, error)
        if pending and (approval is None or approval.approval_id != pending.approval_id):
            task_try.close_stale_approval()
        if approval and not submission.abort_reason:
            return await _decide_approval(task_try, approval)
    return NextPhase() if submission.abort_reason else task_try.build_turn_args()


async def show_request(task_try: TaskTry, request: Approval) -> None:
    """Show the pending approval's redacted request to the approvers."""
    pending, current_try = task_try.pending_approval, task_try.state.current_try
    should_notify = not pending.is_notified
    await task_try.airflow.request_approval(request, pending.rejection_message, notify=should_notify)
    pending.shown_in_try, pending.is_notified = current_try.number, True
    current_try.form_count += 1


def get_approval_abort_reason(settings: TaskSettings, pending: PendingApproval, now: float) -> str | None:
    """Return the reason for which the turn must be aborted because of this approval, if there is one."""
    if pending.answer and pending.is_link_only:
        return "approval_required"  # The only button of its form aborts the turn.
    if pending.answer:
        return "denied" if pending.answer.response == "no" and settings.on_denied != "continue" else None
    if settings.on_approval == "fail" or (settings.on_approval == "deny" and pending.is_link_only):
        return "approval_required"
    return "approval_timeout" if now >= pending.answer_deadline else None


def read_form_answer(
    form: Mapping[str, Any], pending: PendingApproval, current_try: TryState
) -> Answer | None:
    """Return a submitted form's answer, unless the form showed another approval than the pending one."""
    approval_id = (form.get("params_input") or {}).get(APPROVAL_ID_PARAM)
    # A REST caller can omit the id, which is safe only while the task has shown a single form.
    is_only_form = approval_id is None and current_try.number == 1 and current_try.form_count == 1
    return parse_answer(form) if approval_id == pending.approval_id or is_only_form else None


def _retry_read(task_try: TaskTry, error: errors.SaiError) -> TurnTriggerArgs | NextPhase:
    """The trigger resumes the task once it has read the approval itself."""
    pending = task_try.submission.pending_approval
    if pending and time.time() >= pending.answer_deadline:
        task_try.close_approval("unanswered", "approval_timeout")
        return NextPhase()
    resume_at = pending.answer_deadline if pending else None
    return task_try.build_turn_args(not_before=task_try.record_error(error), resume_at=resume_at)


async def _read_approval(task_try: TaskTry) -> Approval | None:
    if task_try.turn.status != "needs_input" or task_try.turn.session_id is None:
        return None
    session_id, cursor = task_try.turn.session_id, task_try.submission.cursor
    events = await task_try.call(task_try.client.get_events, session_id, cursor)
    log_progress(task_try.log, events, task_try.redactor)
    task_try.submission.cursor = events.cursor
    return events.approval


async def _decide_approval(task_try: TaskTry, approval: Approval) -> TurnTriggerArgs | NextPhase:
    observation, redacted = task_try.observation, task_try.redactor(approval)
    if is_new := task_try.submission.pending_approval is None:
        task_try.open_approval(redacted, observation.approval_requested_at or time.time())
    pending, observation.approval_requested_at = task_try.pending_approval, None
    if reason := get_approval_abort_reason(task_try.settings, pending, time.time()):
        task_try.log.info("Sai requests an approval. %s", describe_approval(redacted))
        task_try.close_approval("unanswered", reason)
        return NextPhase()
    can_use_policy = is_new and not pending.is_link_only
    if can_use_policy and (answer := await task_try.airflow.apply_approval_policy(approval)):
        task_try.record_answer(answer, "on_approval", time.time())
        _abort_if_denied(task_try)
        return NextPhase()
    if pending.shown_in_try != task_try.state.current_try.number:
        task_try.save()  # So that an answer is valid even if this worker shuts down first.
        await show_request(task_try, redacted)
    args = task_try.build_turn_args(resume_at=pending.answer_deadline)
    args.approval_id, args.answer_deadline = pending.approval_id, pending.answer_deadline
    return args


async def _deliver_answer(
    task_try: TaskTry, pending: PendingApproval, answer: Answer
) -> TurnTriggerArgs | NextPhase:
    if pending.has_questions and answer.response != "no" and not answer.selections:
        # Sai would count this as a denial.
        _reject_answer(task_try, "A choice needs an answer to each question.")
        return NextPhase()
    try:
        await store_approvals(task_try)
        arguments = (pending.approval_id, answer.response, answer.selections)
        result = await task_try.call(task_try.client.approve, *arguments)
    except (errors.SaiError, StoreError) as error:
        if not await _resolve_rejection(task_try, error):
            task_try.log.warning("Sai has not accepted the stored answer yet. %s", format_log_line(error))
            retry_at = min(task_try.record_error(error), pending.expiry_deadline)
            args = task_try.build_turn_args(resume_at=retry_at)
            args.approval_id = pending.approval_id
            return args
    else:
        task_try.state.current_try.error_count = 0
        outcome = get_answer_outcome(answer.response, result.status)
        should_abort = outcome == "denied" and task_try.settings.on_denied != "continue"
        task_try.close_approval(outcome, "denied" if should_abort else None)
    has_next_step = task_try.submission.pending_approval or task_try.submission.abort_reason
    return NextPhase() if has_next_step else task_try.build_turn_args()


async def _resolve_rejection(task_try: TaskTry, error: Exception) -> bool:
    """Close the approval or reject its answer, as ``error`` requires. Return False if it is transient."""
    match classify_answer_error(error):
        case AnswerError.EXPIRED:
            task_try.close_approval("expired", "approval_timeout")
        case AnswerError.INVALID_ANSWER:
            _reject_answer(task_try, str(error))
        case AnswerError.NOT_PENDING:
            task_try.close_stale_approval()
        case AnswerError.NOT_FOUND if await _is_approval_gone(task_try):
            task_try.close_stale_approval()
        case _:
            return False
    return True


async def _is_approval_gone(task_try: TaskTry) -> bool:
    try:
        approval = await _read_approval(task_try)
    except errors.SaiError:
        return False
    return approval is None or approval.approval_id != task_try.pending_approval.approval_id


def _record_form(task_try: TaskTry, form: Mapping[str, Any]) -> None:
    if (pending := task_try.submission.pending_approval) is None or pending.answer is not None:
        task_try.log.warning("Ignored an answer to a request that is no longer pending.")
    elif (answer := read_form_answer(form, pending, task_try.state.current_try)) is None:
        _reject_answer(task_try, "It was not submitted on this request's form, with all of its fields.")
    else:
        user, responded_at = form.get("responded_by_user") or {}, form.get("responded_at")
        answered_at = pendulum.parse(str(responded_at)).timestamp() if responded_at else time.time()  # type: ignore[union-attr]
        task_try.record_answer(answer, user.get("name") or user.get("id") or "a user", answered_at)


def _abort_if_denied(task_try: TaskTry) -> None:
    if reason := get_approval_abort_reason(task_try.settings, task_try.pending_approval, time.time()):
        task_try.close_approval("denied", reason)


def _reject_answer(task_try: TaskTry, message: str) -> None:
    pending = task_try.pending_approval
    pending.rejection_message = format_log_line(task_try.airflow.redact_text(message))
    pending.answer = pending.answered_by = pending.answered_at = pending.shown_in_try = None
    pending.is_notified = False  # Airflow has told the user that the answer was accepted.
    task_try.log.warning("The answer was rejected, so a user is asked. %s", pending.rejection_message)
