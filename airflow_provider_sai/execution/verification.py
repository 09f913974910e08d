"""
Determine an ended turn's reason code, and succeed only on what is proven.

Sai reports success after a denied step, and a replayed turn was checked against another task's criteria. What
the turn's record does not prove is evaluated with ``POST /judge``.
"""

import itertools
import json
import math
import time
from collections.abc import Mapping
from typing import TypeGuard

from airflow_provider_sai.client import errors
from airflow_provider_sai.client.message import (
    FINISHED_CHECK,
    MAX_CHECK_LENGTH,
    MAX_CHECKS,
    SENTENCE_ID,
    Criteria,
)
from airflow_provider_sai.client.models import Approval, CriterionVerdict, Turn
from airflow_provider_sai.coordination.events import QueueTriggerArgs
from airflow_provider_sai.coordination.receipts import (
    APPROVAL_FAILURE_REASONS,
    ClosedApproval,
    Receipt,
    build_answer_key,
    is_released,
    read_receipt,
    write_receipt,
)
from airflow_provider_sai.coordination.store import StoreError
from airflow_provider_sai.execution.failures import RetryMode, TryFailure
from airflow_provider_sai.execution.receipts import (
    ApprovalHistory,
    add_result,
    build_approval_history,
    get_abort_reason,
    has_receipt_data,
)
from airflow_provider_sai.execution.state import CriterionResult, ExecutionState
from airflow_provider_sai.execution.summary import decrypt_checks
from airflow_provider_sai.execution.task_try import TaskTry
from airflow_provider_sai.utils.stored import hash_text
from airflow_provider_sai.utils.text import format_duration, format_log_line

#: What ``verify_turn`` raises if it can succeed later. A rejected API key may be in rotation.
RETRYABLE_ERRORS = (*errors.TRANSIENT_ERRORS, errors.SaiAuthError, StoreError)

# The judge's idempotency key is a hash of the checks' texts, so a changed text is billed again.
NO_DENIAL_ID = "sai_nothing_denied"
NO_DENIAL_CHECK = "Sai left out no step because its request for approval was denied or had expired."


def get_failure_reason(state: ExecutionState, turn: Turn, *, is_timed_out: bool = False) -> str | None:
    """Return why an ended turn fails its task without the judge, or None if it does not."""
    abort_reason = state.submission.abort_reason or ("timeout" if is_timed_out else None)
    if abort_reason in APPROVAL_FAILURE_REASONS or (abort_reason and turn.reason_code == "aborted"):
        return abort_reason
    if turn.status == "succeeded":
        return "output_invalid" if state.observation.schema_errors else None
    failed_ids = {check.id for check in turn.evidence if not check.passed}
    is_unfinished = state.submission.has_only_default_check or FINISHED_CHECK["id"] in failed_ids
    if turn.reason_code == "criteria_not_met" and is_unfinished:
        return "blocked"
    return turn.reason_code or "unknown"


async def verify_turn(task_try: TaskTry) -> str | None:
    """Return why the turn fails its task, or None. Also completes its approvals and writes its receipt."""
    state = task_try.state
    submission = task_try.submission
    observation = task_try.observation
    turn = task_try.turn
    if submission.is_verified:
        return get_failure_reason(state, turn)
    events = observation.events or submission.final_events
    if events is None and turn.status == "succeeded" and _is_outage(observation.events_error):
        raise observation.events_error
    has_key = state.business_key_hash is not None
    has_no_approvals = events and not events.requests and not has_receipt_data(submission)
    is_uneventful = has_no_approvals and turn.status == "succeeded"
    needs_receipt = has_key and (submission.is_replayed or not is_uneventful)
    receipt = await read_receipt(task_try.store, turn.turn_id) if needs_receipt else Receipt()
    if has_key and receipt.allows_release(turn):
        observation.is_released = await is_released(task_try.store, turn.turn_id)
    deadline = min(task_try.turn_deadline, submission.lock_deadline or math.inf)
    is_timed_out = time.time() >= deadline and not submission.is_replayed

    history = await build_approval_history(task_try, receipt)
    submission.abort_reason = get_abort_reason(task_try, receipt, history.approvals)
    reason = get_failure_reason(state, turn, is_timed_out=is_timed_out)
    if reason is None and (receipt.reason == "blocked" or observation.is_released):
        reason = receipt.reason
    if reason is None:
        reason = await _judge_turn(task_try, history, lacks_events=events is None and not receipt.is_final)
    submission.approvals = history.approvals

    if has_key and (updated := add_result(receipt, state, turn, reason)) != receipt:
        await write_receipt(task_try.store, turn.turn_id, receipt := updated)
    observation.can_be_released = has_key and receipt.allows_release(turn)
    submission.is_verified = reason is None
    if history.answered_ids:
        task_try.save()  # The answers are deleted only when both the state and the receipt have them.
        for approval_id in history.answered_ids:
            await task_try.store.delete(build_answer_key(approval_id))
    return reason


def retry_verification(task_try: TaskTry, error: Exception) -> QueueTriggerArgs:
    """Return a delay after a transient error, or fail the try if such errors have lasted too long."""
    settings, submission, now = task_try.settings, task_try.submission, time.time()
    submission.ended_at = submission.ended_at or task_try.observation.ended_at or now
    retry_at = task_try.record_error(error)
    timeout = settings.queue_timeout if isinstance(error, errors.SaiRateLimitError) else settings.turn_timeout
    started_at = max(submission.ended_at, task_try.state.current_try.started_at)
    message = f"Sai turn {task_try.turn_id} has ended, but its approvals and checks could not be verified"
    if retry_at > min(task_try.try_deadline, started_at + timeout):
        raise TryFailure(
            "criteria_unchecked",
            f"{message}: criteria_unchecked. {format_log_line(error)}",
            RetryMode.SAME_KEY,
            "Inspect what the agent did before you run the work again.",
        )
    delay = format_duration(retry_at - now)
    task_try.log.warning("%s yet. %s Retrying in %s.", message, format_log_line(error), delay)
    return task_try.build_delay_args(retry_at)


def _is_outage(error: Exception | None) -> TypeGuard[errors.SaiApiError]:
    """Events can stay rate-limited or malformed for hours, so in those cases the judge is used instead."""
    is_transient = isinstance(error, errors.SaiUnavailableError | errors.SaiAuthError)
    return is_transient and not isinstance(error, errors.SaiUnreadableError)


async def _judge_turn(task_try: TaskTry, history: ApprovalHistory, *, lacks_events: bool) -> str | None:
    """:param lacks_events: The turn's events are unavailable, so it may have had an unknown approval."""
    reason = await _judge_approvals(task_try, history, lacks_events=lacks_events)
    if reason in APPROVAL_FAILURE_REASONS:
        task_try.submission.abort_reason = reason
    return reason or await _judge_criteria(task_try)


async def _judge_approvals(task_try: TaskTry, history: ApprovalHistory, *, lacks_events: bool) -> str | None:
    submission, observation = task_try.submission, task_try.observation
    accepts_denial = task_try.settings.on_denied == "continue"
    unverified = {
        f"sai_approval_{number}": approval
        for number, approval in enumerate(history.approvals, 1)
        if approval.outcome == "closed_elsewhere"
        and (
            approval.approval_id in history.overdue_ids - set(history.answered_ids)
            or not (accepts_denial or approval.approval_id in submission.verified_approval_ids)
        )
    }
    checks = {
        id_: build_step_check(approval, history.requests.get(approval.approval_id))
        for id_, approval in unverified.items()
    }
    if lacks_events and not accepts_denial:
        checks[NO_DENIAL_ID] = NO_DENIAL_CHECK
    verdicts = await _evaluate_checks(task_try, checks, optional_id=NO_DENIAL_ID)
    is_skipped = verdicts.get(NO_DENIAL_ID) not in (None, "passed", "failed")
    if is_skipped and isinstance(observation.events_error, errors.SaiRateLimitError):
        raise observation.events_error  # The judge can't replace the events, which become available later.
    reasons = {"denied"} if verdicts.get(NO_DENIAL_ID) == "failed" else set()
    for check_id, approval in unverified.items():
        verdict, is_overdue = verdicts[check_id], approval.approval_id in history.overdue_ids
        if verdict == "passed":
            submission.verified_approval_ids += [approval.approval_id] if approval.approval_id else []
        # An earlier release stored no answers, so for its turns an expiry alone proves nothing.
        elif is_overdue and (verdict == "failed" or not submission.predates_digests):
            approval.outcome = "expired"
            reasons.add("approval_timeout")
        elif verdict == "failed":
            approval.outcome = "denied"
            reasons.add("denied")
        else:
            observation.has_unverified_approval = True
            reasons.add("criteria_unchecked")
    return next((r for r in ("denied", "approval_timeout", "criteria_unchecked") if r in reasons), None)


def build_step_check(approval: ClosedApproval, request: Approval | None) -> str:
    """The request's text can come from a web page, so it is quoted."""
    texts = [approval.title, *((request.command, request.description) if request else ())]
    quoted = ", ".join(f'"{format_log_line(text, 250)}"' for text in texts if text)
    step = quoted or json.dumps(approval.approval_id)
    return (
        f"Sai carried out the step for which it asked this approval: {step}. It was not denied or left out."
    )


async def _judge_criteria(task_try: TaskTry) -> str | None:
    submission, finished_id = task_try.submission, str(FINISHED_CHECK["id"])
    # For a turn without digests, a passed check with the same id is the best available proof.
    evidence = task_try.turn.evidence if submission.predates_digests else []
    passed_ids = {check.id or SENTENCE_ID for check in evidence if check.passed}
    check_ids = [check_id for check_id in submission.unsent_check_ids if check_id not in passed_ids]
    if not check_ids:
        return None
    texts = decrypt_checks(task_try)
    checks = {check_id: texts[check_id] for check_id in check_ids if check_id in texts}
    verdicts = await _evaluate_checks(task_try, checks, optional_id=finished_id)
    if verdicts.get(finished_id) == "failed":
        return "blocked"
    if "failed" in verdicts.values():
        return "criteria_not_met"
    is_proven = all(verdicts.get(check_id) == "passed" for check_id in check_ids if check_id != finished_id)
    return None if is_proven else "criteria_unchecked"


async def _evaluate_checks(task_try: TaskTry, checks: dict[str, str], *, optional_id: str) -> dict[str, str]:
    """
    Return the judge's verdict for each check, and add the checks to the turn's evidence.

    :param optional_id: A check that does not fail the task if the judge can't evaluate it.
    """
    results: dict[str, CriterionVerdict] = {}
    for check_ids, criteria in _split_into_requests(checks):
        results |= await _call_judge(task_try, check_ids, criteria)
    redact, verdicts = task_try.redactor, {}
    for check_id, result in results.items():
        verdict = verdicts[check_id] = result.verdict or "unverifiable"
        evidence = redact(result.evidence) if redact.is_complete else None
        if verdict not in ("passed", "failed"):
            evidence = " ".join(filter(None, ("The judge could not evaluate it.", evidence)))
            if check_id == optional_id:
                task_try.log.warning("The check %s is skipped. %s", check_id, format_log_line(evidence))
                continue
        text = None if verdict == "passed" else redact(checks[check_id])
        check = CriterionResult(
            id=check_id, passed=text is None, score=result.score, evidence=evidence, check=text
        )
        task_try.observation.judged_checks.append(check)
    return verdicts


def _split_into_requests(checks: Mapping[str, str]) -> list[tuple[list[str], Criteria]]:
    """Return the ids and the criteria of each request. A text that is too long for a list is sent alone."""
    long_ids = [check_id for check_id, text in checks.items() if len(text) > MAX_CHECK_LENGTH]
    requests: list[tuple[list[str], Criteria]] = [([check_id], checks[check_id]) for check_id in long_ids]
    short_ids = [check_id for check_id, text in checks.items() if len(text) <= MAX_CHECK_LENGTH]
    for ids in itertools.batched(short_ids, MAX_CHECKS, strict=False):
        criteria = [{"id": id_, "check": checks[id_], "returnEvidence": True} for id_ in ids]
        requests.append((list(ids), criteria))
    return requests


async def _call_judge(
    task_try: TaskTry, check_ids: list[str], criteria: Criteria
) -> dict[str, CriterionVerdict]:
    """Return a verdict for each check id. It is ``unverifiable`` if the judge rejects the turn."""
    turn_ids = [*task_try.submission.blocked_turn_ids, task_try.turn_id]
    # Every try and every replay gets the first verdict, and it is billed once.
    key = f"airflow-judge-{hash_text(json.dumps([turn_ids, criteria]))}"
    try:
        judgement = await task_try.call(task_try.client.judge_turns, turn_ids, criteria, key)
    except errors.SaiApiError as error:
        # The judge is a research preview, so a server may not have the route.
        if isinstance(error, RETRYABLE_ERRORS) and error.status != 404:
            raise
        rejected = CriterionVerdict(verdict="unverifiable", evidence=format_log_line(error))
        return dict.fromkeys(check_ids, rejected)
    if isinstance(criteria, str):
        return {check_ids[0]: CriterionVerdict(verdict=judgement.verdict, evidence=judgement.summary)}
    results = {result.id: result for result in judgement.criteria}
    missing = CriterionVerdict(verdict="unverifiable", evidence="The judge returned no verdict for it.")
    return {check_id: results.get(check_id, missing) for check_id in check_ids}
