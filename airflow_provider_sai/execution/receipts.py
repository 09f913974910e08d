"""Merge a task's approvals with the turn's receipt, its events, and answers given outside the task."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from airflow_provider_sai.client.models import Approval, Turn
from airflow_provider_sai.coordination.receipts import (
    ABORT_REASONS,
    APPROVAL_FAILURE_REASONS,
    ClosedApproval,
    PendingApproval,
    Receipt,
    build_answer_key,
    read_receipt,
    write_receipt,
)
from airflow_provider_sai.execution.idempotency import write_unreported_turn
from airflow_provider_sai.execution.state import ExecutionState, Submission
from airflow_provider_sai.execution.task_try import TaskTry

_CONFIRMED_OUTCOMES = ("approved", "approved_task", "denied")


@dataclass
class ApprovalHistory:
    approvals: list[ClosedApproval]
    #: Ids of approvals that closed unobserved and are past their expiry. They may have been answered in time.
    overdue_ids: set[str | None]
    #: Ids of approvals whose answer was stored by the hook or the CLI.
    answered_ids: list[str]
    #: The redacted requests from the turn's events, by id.
    requests: dict[str | None, Approval]


def has_receipt_data(submission: Submission) -> bool:
    is_own_abort = submission.abort_reason in ABORT_REASONS
    return bool(submission.approvals or submission.pending_approval or is_own_abort)


async def store_approvals(task_try: TaskTry) -> None:
    """Call this before an approval is answered or the turn is aborted: a clear can drop the task's state."""
    turn_id = task_try.submission.turn_id
    if turn_id is None or not has_receipt_data(task_try.submission):
        return
    if task_try.state.business_key_hash is None:
        await write_unreported_turn(task_try)
        return
    receipt = await read_receipt(task_try.store, turn_id)
    if not receipt.is_final and (updated := add_progress(receipt, task_try.state)) != receipt:
        await write_receipt(task_try.store, turn_id, updated)


def merge_approvals(*sources: Iterable[ClosedApproval]) -> list[ClosedApproval]:
    """Keep one entry for each approval: the one with the most certain outcome, and of those the first."""
    merged: dict[tuple[str | None, str | None], ClosedApproval] = {}
    for approval in (approval for source in sources for approval in source):
        # All takeover requests of one task have the same id.
        key = (approval.approval_id, approval.at if approval.type == "screen" else None)
        merged[key] = max(merged.get(key, approval), approval, key=_rank_certainty)
    return list(merged.values())


def _rank_certainty(approval: ClosedApproval) -> tuple[bool, bool, bool]:
    return approval.outcome in _CONFIRMED_OUTCOMES, approval.outcome == "expired", approval.by is not None


def add_progress(receipt: Receipt, state: ExecutionState) -> Receipt:
    """Return ``receipt`` with the approvals so far. A task that only replays adds only its own answers."""
    submission, pending, merged = state.submission, state.submission.pending_approval, receipt.model_copy()
    approvals = [approval for approval in submission.approvals if approval.by or not submission.is_replayed]
    merged.approvals = merge_approvals(receipt.approvals, approvals)
    merged.verified_approval_ids = sorted({*receipt.verified_approval_ids, *submission.verified_approval_ids})
    if pending and not pending.is_takeover and (pending.answer or not submission.is_replayed):
        merged.pending = pending.model_copy(deep=True)
        if merged.pending.answer:
            merged.pending.answer.selections = None  # They are redacted only when the approval is closed.
    elif merged.pending and merged.pending.approval_id in {a.approval_id for a in merged.approvals}:
        merged.pending = None
    is_own_abort = submission.abort_reason in ABORT_REASONS and state.can_abort_turn
    if is_own_abort and receipt.reason not in APPROVAL_FAILURE_REASONS:
        merged.reason = submission.abort_reason
    return merged


def add_result(receipt: Receipt, state: ExecutionState, turn: Turn, reason: str | None) -> Receipt:
    """Return ``receipt`` with an ended turn's approvals, and with ``reason`` unless Sai's record shows it."""
    merged = add_progress(receipt, state)
    merged.approvals, merged.pending = merge_approvals(merged.approvals, state.submission.approvals), None
    is_unproven = reason == "blocked" or state.observation.has_unverified_approval
    is_judged = turn.status == "succeeded" and is_unproven
    own_reason = reason if reason in ABORT_REASONS or is_judged else None
    if state.submission.is_replayed:
        merged.reason = receipt.reason if receipt.is_final else receipt.reason or own_reason
    else:
        merged.reason, merged.is_final = own_reason, bool(own_reason or merged.approvals)
    return merged


def get_abort_reason(task_try: TaskTry, receipt: Receipt, approvals: list[ClosedApproval]) -> str | None:
    """Return the reason from an ended turn's approvals and receipt, under this task's ``on_denied``."""
    submission, is_aborted = task_try.submission, task_try.turn.reason_code == "aborted"
    if submission.abort_reason in APPROVAL_FAILURE_REASONS:
        return submission.abort_reason
    # Another process stores its reason before an abort, which can fail. The turn's own task takes precedence.
    stored_reason = receipt.reason if submission.is_replayed or is_aborted else None
    outcomes = {approval.outcome for approval in approvals}
    if stored_reason in APPROVAL_FAILURE_REASONS and (stored_reason != "denied" or is_aborted):
        return stored_reason
    if (stored_reason == "denied" or "denied" in outcomes) and task_try.settings.on_denied != "continue":
        return "denied"
    if "expired" in outcomes:
        return "approval_timeout"
    return "timeout" if stored_reason == "timeout" else submission.abort_reason


async def build_approval_history(task_try: TaskTry, receipt: Receipt) -> ApprovalHistory:
    """Close the ended turn's pending approval, and add the approvals that the task did not observe."""
    submission, events, redact = task_try.submission, task_try.observation.events, task_try.redactor
    requests = [redact(request) for request in events.requests] if events else []
    timeout = task_try.settings.approval_timeout
    candidates = [PendingApproval.from_approval(request, timeout, time.time()) for request in requests]
    if events is None and submission.final_events:
        candidates = submission.final_events.requests
    unobserved = {pending.approval_id: pending for pending in (*candidates, receipt.pending) if pending}
    answers = await _read_answers(task_try, receipt, unobserved)
    if (pending := submission.pending_approval) and pending.approval_id in answers:
        task_try.close_approval(answers[pending.approval_id].outcome)
    if reason := infer_external_abort_reason(task_try):
        task_try.close_approval("denied" if reason == "denied" else "unanswered", reason)
    task_try.close_stale_approval()

    approvals = merge_approvals(receipt.approvals, submission.approvals)
    history = ApprovalHistory(approvals, set(), list(answers), {r.approval_id: r for r in requests})
    link_only_ids = [approval_id for approval_id, pending in unobserved.items() if pending.is_link_only]
    verified_ids = {*submission.verified_approval_ids, *receipt.verified_approval_ids}
    submission.verified_approval_ids = sorted({*verified_ids, *answers, *link_only_ids})
    known_ids = {approval.approval_id for approval in approvals}
    unknown = [pending for pending in unobserved.values() if pending.approval_id not in known_ids]
    approvals += [_close_unobserved(task_try, pending, history) for pending in unknown]
    for index, approval in enumerate(approvals):
        if approval.approval_id in answers:
            answer = answers[approval.approval_id]
            approvals[index] = answer.model_copy(update={"title": approval.title, "type": approval.type})
    return history


async def _read_answers(
    task_try: TaskTry, receipt: Receipt, unobserved_ids: Iterable[str]
) -> dict[str, ClosedApproval]:
    closed = merge_approvals(receipt.approvals, task_try.submission.approvals)
    pending = task_try.submission.pending_approval
    ids = {*unobserved_ids, *(approval.approval_id for approval in (*closed, pending) if approval)}
    ids -= {approval.approval_id for approval in closed if approval.by or approval.type == "screen"}
    read = task_try.store.read_if_listed
    answers = {id_: await read(build_answer_key(id_), ClosedApproval) for id_ in ids if id_}
    return {approval_id: answer for approval_id, answer in answers.items() if answer}


def infer_external_abort_reason(task_try: TaskTry) -> str | None:
    """If another process aborted the turn during an approval, return whether it was denied or timed out."""
    pending, observation, now = task_try.submission.pending_approval, task_try.observation, time.time()
    is_external_abort = task_try.turn.reason_code == "aborted" and not task_try.submission.abort_reason
    if not is_external_abort or (pending and (pending.answer or pending.is_expired(now))):
        return None
    ended_at, requested_at = observation.ended_at or now, observation.approval_requested_at
    timeout = task_try.settings.approval_timeout
    deadline = pending.answer_deadline if pending else requested_at and requested_at + timeout
    if deadline and deadline <= min(ended_at, task_try.try_deadline):
        return "approval_timeout"  # Orphan cleanup aborted it, because no worker was free at the deadline.
    # A denial from the CLI aborts the turn.
    is_denied = pending and ended_at < task_try.try_deadline and task_try.settings.on_denied != "continue"
    return "denied" if is_denied else None


def _close_unobserved(
    task_try: TaskTry, pending: PendingApproval, history: ApprovalHistory
) -> ClosedApproval:
    """Close an approval that ended while no worker or triggerer was polling the turn."""
    turn, is_replayed = task_try.turn, task_try.submission.is_replayed
    is_overdue = pending.is_expired(task_try.observation.ended_at or time.time())
    if turn.reason_code == "aborted":
        return pending.to_closed("expired" if is_overdue and not is_replayed else "unanswered")
    if is_overdue and is_replayed and turn.status == "succeeded":
        # A replay does not know when the turn ended, so the judge decides.
        history.overdue_ids.add(pending.approval_id)
        return pending.to_closed("closed_elsewhere")
    return pending.to_closed("expired" if is_overdue else "closed_elsewhere")
