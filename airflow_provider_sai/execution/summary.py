"""Report a try: in the log, the XComs, the turn history, the metrics and the archive."""

import contextlib
import time
from collections.abc import Iterator

from airflow_provider_sai.client.errors import SaiError
from airflow_provider_sai.client.message import FINISHED_CHECK, SENTENCE_ID, Criteria, list_criteria
from airflow_provider_sai.client.models import Events, Turn, Usage
from airflow_provider_sai.coordination.history import (
    TurnHistoryEntry,
    compute_masks_digest,
    read_turn_events,
    record_turn,
)
from airflow_provider_sai.coordination.receipts import APPROVAL_FAILURE_REASONS
from airflow_provider_sai.execution.failures import (
    FailedResult,
    RetryMode,
    SucceededResult,
    TryFailure,
    build_output_hint,
)
from airflow_provider_sai.execution.state import CriterionResult, TurnSource, TurnSummary, UsageSummary
from airflow_provider_sai.execution.task_try import TaskTry
from airflow_provider_sai.utils.secrets import decrypt_value, encrypt_value
from airflow_provider_sai.utils.text import format_duration, format_log_line

MAX_FINAL_RESPONSE_LENGTH = 10_000
# With these reasons, a turn that Sai reports as succeeded is not known to have done the work.
_UNPROVEN_REASONS = frozenset({"blocked", "criteria_not_met", "criteria_unchecked"})


async def report_success(task_try: TaskTry) -> SucceededResult:
    await _publish_result(task_try, None, None)
    return SucceededResult(task_try.observation.output)


async def report_failure(
    task_try: TaskTry, failure: TryFailure, *, should_skip: bool = False
) -> FailedResult:
    turn, is_retryable = task_try.observation.turn, failure.retry_mode is not RetryMode.NEVER
    output_hint = ""
    is_approved = task_try.submission.abort_reason not in APPROVAL_FAILURE_REASONS
    if turn and turn.status == "succeeded" and is_approved:
        output_hint = f"\n{build_output_hint(task_try.context.conn_id, turn.turn_id)}"
        can_run_again = failure.retry_mode is RetryMode.NEW_TURN or failure.reason == "clear_or_retry"
        if not (can_run_again or failure.reason in _UNPROVEN_REASONS):
            prefix = "" if is_retryable else "Not retried. "
            failure.remediation = f"{prefix}The work was done, so do not run it again."
    message = failure.format_error(has_retries_left=task_try.airflow.has_retries_left) + output_hint
    message = task_try.airflow.redact_text(message)
    await _publish_result(task_try, failure.reason, message)
    return FailedResult(failure.reason, message, is_retryable, task_try.redactor(turn), should_skip)


@contextlib.contextmanager
def log_reporting_errors(task_try: TaskTry) -> Iterator[None]:
    """A task's output, or its own error, takes precedence over an error in recording it."""
    try:
        yield
    except Exception as error:
        task_try.log.warning("Could not record the end of this try: %s", format_log_line(error))


def publish_turn_ids(task_try: TaskTry, log_prefix: str | None) -> None:
    """Log the turn once in each try, and push its ids to XCom whenever they change."""
    state, submission, turn_id = task_try.state, task_try.submission, task_try.turn_id
    previous = state.current_try.published_ids
    current = f"{turn_id} {submission.session_id} {state.secret_locations}"
    if previous == current:
        return
    if log_prefix and not (previous and previous.startswith(f"{turn_id} ")):
        machine_id = submission.machine_id or "unknown"
        task_try.log.info("%s turn %s on machine %s.", log_prefix, turn_id, machine_id)
    state.current_try.published_ids = current
    source = TurnSource(conn_id=task_try.context.conn_id, secret_locations=state.secret_locations or [])
    task_try.airflow.push_xcom("sai_source", source.model_dump())
    for name, value in submission.model_dump(include={"turn_id", "session_id", "machine_id"}).items():
        if value:
            task_try.airflow.push_xcom(f"sai_{name}", value)


async def update_turn_history(task_try: TaskTry, reason: str | None = None) -> None:
    """:param reason: The task's result for the turn, once it has ended."""
    state, submission, turn = task_try.state, task_try.submission, task_try.observation.turn
    if not (submission.turn_id and submission.submitted_at) or submission.is_replayed:
        return
    entry = TurnHistoryEntry(
        turn_id=submission.turn_id,
        task=task_try.airflow.ref,
        region=task_try.airflow.region,
        conn_id=task_try.context.conn_id,
        machine_id=submission.machine_id,
        try_number=state.current_try.number,
        started_at=submission.submitted_at,
        has_business_key=state.business_key_hash is not None,
        masks_digest=compute_masks_digest(state.secret_locations or []),
    )
    if turn and turn.ended:
        entry.ended_at, entry.reason = task_try.observation.ended_at or time.time(), reason
        entry.turn_result, entry.cost_usd = turn.reason_code or turn.status, state.cost_usd
    submission.is_in_history = await record_turn(task_try.store, entry)


async def fetch_final_events(task_try: TaskTry) -> None:
    """Read an ended turn's events, which have its cost, its final response and its approvals."""
    submission, observation, turn = task_try.submission, task_try.observation, task_try.observation.turn
    if turn is None or not turn.ended or observation.events:
        return
    # /events is rate-limited, so the trigger's read suffices unless an error or the judge needs their text.
    needs_text = turn.status == "failed" or submission.unsent_check_ids or observation.schema_errors
    if needs_text or submission.final_events is None or submission.final_events.requests:
        try:
            observation.events = await read_turn_events(task_try.context, turn)
        except SaiError as error:
            observation.events_error = error


def build_summary(task_try: TaskTry) -> TurnSummary:
    """Return the summary without ``reason`` and ``error``."""
    state, submission, observation = task_try.state, task_try.submission, task_try.observation
    redact, events, now = task_try.redactor, observation.events, time.time()
    status = "not_sent" if submission.submitted_at is None and submission.turn_id is None else "unknown"
    turn = observation.turn or Turn.model_validate({"turn_id": "", "status": status})
    turn = redact(turn.model_copy(update={"output": None}))
    summary = TurnSummary(
        turn_id=submission.turn_id,
        session_id=submission.session_id,
        machine_id=submission.machine_id,
        status=turn.status,
        error_code=turn.error_code,
        evidence=_list_criterion_results(task_try, turn),
        output_errors=observation.schema_errors or turn.output_errors,
        usage=UsageSummary.model_validate(turn.usage or Usage(), from_attributes=True),
        approvals=submission.approvals,
        files=observation.files,
        replayed=submission.is_replayed,
        queued_seconds=round(now - (state.current_try.queued_at or now), 1),
    )
    if submission.submitted_at is not None:
        summary.queued_seconds = round(submission.queued_seconds, 1)
        if not submission.is_replayed:
            elapsed_seconds = (observation.ended_at or now) - submission.submitted_at
            summary.working_seconds = round(max(0.0, elapsed_seconds - submission.approval_wait_seconds), 1)
    if state.cost_usd is not None and not submission.is_replayed:
        summary.usage.cost_usd = state.cost_usd
    # Sai's record has no output for a turn whose checks failed, so the final response replaces it.
    has_failed_check = turn.reason_code in ("criteria_not_met", "criteria_unchecked")
    has_failed_check |= not all(check.passed for check in observation.judged_checks)
    if events and events.text and has_failed_check:
        summary.last_words = redact(events.text)[:MAX_FINAL_RESPONSE_LENGTH]
    if events and turn.status == "failed" and redact.is_complete and (step := _find_failed_step(events)):
        summary.failed_step = format_log_line(redact(step))
    return summary


def encrypt_checks(criteria: Criteria | None, api_key: str) -> str | None:
    texts = {check["id"]: check["check"] for check in list_criteria(criteria) if check != FINISHED_CHECK}
    return encrypt_value(texts, api_key) if texts else None


def decrypt_checks(task_try: TaskTry) -> dict[str, str]:
    """Return the text of each check by id. The user's checks are missing if the API key has changed."""
    encrypted = task_try.submission.encrypted_checks
    user_texts = decrypt_value(encrypted, task_try.client.api_key) if encrypted else None
    texts = {FINISHED_CHECK["id"]: FINISHED_CHECK["check"]} | (user_texts or {})
    return {str(check_id or SENTENCE_ID): str(text) for check_id, text in texts.items()}


def format_summary(summary: TurnSummary) -> list[str]:
    """Return the log lines for the end of a try."""
    if summary.turn_id is None:
        return []
    outcome = f"failed ({summary.reason})" if summary.reason else "succeeded"
    timing = "It was started elsewhere."
    if summary.working_seconds is not None:
        queued, worked = map(format_duration, (summary.queued_seconds or 0, summary.working_seconds))
        timing = f"Queued {queued}, worked {worked}."
    lines = [f"Turn {summary.turn_id} {outcome}. {timing}"]
    for check in summary.evidence:
        score = "" if check.score is None else f" ({check.score:g})"
        name = f"Check {check.id}" if check.id else "The check"
        lines.append(f"{name} {'passed' if check.passed else 'FAILED'}{score}. {check.evidence or ''}")
    if summary.failed_step:
        lines.append(f"The last step that failed: {summary.failed_step}")
    if files := summary.files:
        directory = files[0].url.rpartition("/")[0]
        lines.append(f"Files: {len(files)}, with {sum(file.size for file in files):,} bytes, in {directory}")
    if (usage := summary.usage).input_tokens is not None:
        cost = "" if usage.cost_usd is None else f", about ${usage.cost_usd:.4f}"
        lines.append(
            f"Tokens: {usage.input_tokens:,} in, {usage.output_tokens or 0:,} out{cost}. "
            "Sai does not count the model calls for the output and the checks, so the bill is higher."
        )
    return [format_log_line(line) for line in lines]


async def _publish_result(task_try: TaskTry, reason: str | None, error: str | None) -> None:
    observation = task_try.observation
    with log_reporting_errors(task_try):
        await update_turn_history(task_try, reason or "succeeded")
        summary = build_summary(task_try)
        summary.reason, summary.error = reason, error
        if reason == "download_failed" and not task_try.airflow.get_xcom_error(observation.output):
            summary.output = task_try.redactor(observation.output)
        for line in format_summary(summary):
            task_try.log.info("%s", line)
        if reason and summary.turn_id:
            task_try.log.info("To inspect the turn, open the task's Sai tab: %s", task_try.airflow.tab_url)
        await task_try.airflow.publish_summary(summary, observation.turn, task_try.redactor)


def _list_criterion_results(task_try: TaskTry, turn: Turn) -> list[CriterionResult]:
    """The judge's result for a check replaces Sai's."""
    judged_checks = task_try.observation.judged_checks
    judged_ids = {check.id for check in judged_checks}
    results = [
        CriterionResult(id=item.id, passed=item.passed, score=item.score, evidence=item.evidence)
        for item in turn.evidence
        if item.id not in judged_ids
    ]
    for result in results:
        if not result.passed:
            result.check = task_try.redactor(decrypt_checks(task_try).get(result.id or SENTENCE_ID))
    return [*results, *judged_checks]


def _find_failed_step(events: Events) -> str | None:
    title = description = None
    for event in events.events:
        if event.type == "tool-input-available":
            title = event.input.get("title") if isinstance(event.input, dict) else None
        elif event.type == "tool-output-error" and event.error_text:
            description = f"{title}: {event.error_text}" if title else event.error_text
    return description
