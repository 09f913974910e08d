"""Evaluate an ended turn: accept its output, fail the try, or continue with a new turn."""

import enum
import functools
import json
import operator
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from airflow_provider_sai.client.models import OUT_OF_CREDIT_CODES
from airflow_provider_sai.coordination.events import QueueTriggerArgs
from airflow_provider_sai.coordination.receipts import APPROVAL_FAILURE_REASONS
from airflow_provider_sai.execution.downloads import download_files, finish_with_machine
from airflow_provider_sai.execution.failures import (
    NextPhase,
    RetryMode,
    TryFailure,
    build_remediation,
    describe_failed_turn,
)
from airflow_provider_sai.execution.machine_lock import synchronize_lock
from airflow_provider_sai.execution.redaction import resolve_secrets
from airflow_provider_sai.execution.settings import TaskSettings
from airflow_provider_sai.execution.state import ExecutionState
from airflow_provider_sai.execution.summary import build_summary, fetch_final_events, update_turn_history
from airflow_provider_sai.execution.takeover import handle_blocked_turn
from airflow_provider_sai.execution.task_try import TaskTry
from airflow_provider_sai.execution.verification import RETRYABLE_ERRORS, retry_verification, verify_turn
from airflow_provider_sai.utils.secrets import REDACTED, TextRedactor
from airflow_provider_sai.utils.text import format_log_line

if TYPE_CHECKING:
    from airflow_provider_sai.schema import OutputSchema

#: The agent did nothing.
NOT_STARTED_REASONS = frozenset({"machine_unavailable", "not_started"})
#: The agent may have acted, so a new turn needs ``safe_to_repeat``.
REPEATABLE_REASONS = frozenset({"agent_error", "output_invalid", "criteria_unchecked", "timeout"})
_RETRY_ON_REASONS = {"aborted", "blocked", "criteria_not_met", "output_undeliverable"}
#: Every reason and error code that a turn is known to end with.
KNOWN_REASONS = sorted(
    NOT_STARTED_REASONS
    | REPEATABLE_REASONS
    | APPROVAL_FAILURE_REASONS
    | OUT_OF_CREDIT_CODES
    | _RETRY_ON_REASONS
)

MAX_REQUEUES = 3
MAX_LOGGED_JSON_PATHS = 20


class FailureAction(enum.Enum):
    FAIL = enum.auto()
    #: Fail this try. The retry starts a new turn.
    RETRY = enum.auto()
    #: Start a new turn now, without using a retry.
    START_NEW_TURN = enum.auto()


async def collect_result(task_try: TaskTry) -> NextPhase | QueueTriggerArgs:
    await inspect_turn(task_try)
    try:
        reason = await verify_turn(task_try)
    except RETRYABLE_ERRORS as error:
        return retry_verification(task_try, error)
    if reason == "blocked" and (result := await handle_blocked_turn(task_try)):
        return result
    if reason is not None:
        await finish_with_machine(task_try)
        return await _handle_failed_turn(task_try, reason)
    if task_try.submission.is_kept_for_download or task_try.settings.download:
        # For sai_turn, if the download fails.
        task_try.observation.output, _ = _build_task_output(task_try, {})
    if isinstance(copies := await download_files(task_try), QueueTriggerArgs):
        return copies
    await finish_with_machine(task_try)
    deliver_output(task_try, {path: copy.url for path, copy in copies.items()})
    return NextPhase()


async def inspect_turn(task_try: TaskTry) -> None:
    """Validate the ended turn's output against the schema, and read its final events."""
    if task_try.turn.status == "succeeded" and (schema := task_try.settings.schema):
        task_try.observation.schema_errors = task_try.redactor(schema.find_errors(task_try.turn.output))
    await fetch_final_events(task_try)


def describe_failure(task_try: TaskTry, reason: str) -> str:
    turn = task_try.redactor(task_try.turn.model_copy(update={"output": None}))
    return describe_failed_turn(build_summary(task_try), turn, reason)


def deliver_output(task_try: TaskTry, urls: Mapping[str, str]) -> None:
    """:param urls: The URL that replaces each file's path in the output."""
    settings, redact = task_try.settings, task_try.redactor
    output, json_paths = _build_task_output(task_try, urls)
    if json_paths:
        omitted_count = len(json_paths) - MAX_LOGGED_JSON_PATHS
        listed = format_log_line(redact(", ".join(json_paths[:MAX_LOGGED_JSON_PATHS])))
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        task_try.log.warning("A secret in the output was replaced with *** at %s%s.", listed, suffix)
    model_error = settings.return_model and settings.schema and settings.schema.get_object_error(output)
    model_error = model_error and f"return_model can't build the object: {model_error}"
    error = model_error or task_try.airflow.get_xcom_error(output)
    if error:
        message = f"Sai turn {task_try.turn_id} succeeded, but XCom rejects its output: output_undeliverable."
        raise TryFailure("output_undeliverable", f"{message} In it, {format_log_line(redact(error))}.")
    task_try.accept_output(output)


def select_failure_action(
    settings: TaskSettings, state: ExecutionState, reason: str, error_code: str | None
) -> FailureAction:
    submission, codes = state.submission, {reason, error_code}
    if state.observation.is_released:
        return FailureAction.START_NEW_TURN
    # Before a follow-up, the blocked turn has acted.
    has_not_acted = reason in NOT_STARTED_REASONS and not submission.blocked_turn_ids
    # A replay sees another run's timeout as "aborted", and that run has continued with the next key.
    is_replayed_abort = submission.is_replayed and reason == "aborted"
    is_repeatable = reason in REPEATABLE_REASONS | NOT_STARTED_REASONS or is_replayed_abort
    was_cancelled = reason == "blocked" and any(item.outcome == "gave_up" for item in submission.approvals)
    is_allowed = has_not_acted or codes & settings.retry_on or (settings.safe_to_repeat and is_repeatable)
    if reason == "denied" or was_cancelled or codes & OUT_OF_CREDIT_CODES or not is_allowed:
        return FailureAction.FAIL
    # The turn failed in an earlier try, which already used a retry for it. Failing again would use two.
    if submission.active_in_try != state.current_try.number:
        return FailureAction.START_NEW_TURN
    has_requeues_left = state.current_try.not_started_count < MAX_REQUEUES
    can_requeue = has_not_acted and reason == "not_started" and has_requeues_left
    return FailureAction.START_NEW_TURN if can_requeue else FailureAction.RETRY


async def _handle_failed_turn(task_try: TaskTry, reason: str) -> NextPhase:
    state, submission, observation = task_try.state, task_try.submission, task_try.observation
    message = describe_failure(task_try, reason)
    failed_in_this_try = submission.active_in_try == state.current_try.number
    if failed_in_this_try and reason == "machine_unavailable" and submission.machine_id:
        state.failed_machine_ids.append(submission.machine_id)
    match select_failure_action(task_try.settings, state, reason, task_try.turn.error_code):
        case FailureAction.FAIL:
            remediation = build_remediation(
                reason,
                task_try.turn,
                task_try.context.conn_id,
                has_business_key=state.business_key_hash is not None,
                can_be_released=observation.can_be_released,
            )
            raise TryFailure(reason, message, remediation=remediation)
        case FailureAction.RETRY:
            raise TryFailure(reason, message, RetryMode.NEW_TURN, "Clear the task to run it again.")
    state.current_try.not_started_count += failed_in_this_try
    cause = "Its release" if observation.is_released else "That"
    task_try.log.info("%s %s allows a new turn.", message, cause)
    await synchronize_lock(task_try)
    await update_turn_history(task_try, reason)
    task_try.advance_key()
    return NextPhase()


def _build_task_output(task_try: TaskTry, urls: Mapping[str, str]) -> tuple[Any, list[str]]:
    turn, settings = task_try.turn, task_try.settings
    secrets, _ = resolve_secrets(turn, task_try.state.output_secret_locations, task_try.client.api_key)
    return build_output(turn.output, settings.schema, secrets | settings.secrets.explicit, urls)


def build_output(
    output: Any, schema: OutputSchema | None, secrets: Collection[str], urls: Mapping[str, str]
) -> tuple[Any, list[str]]:
    """Return plain JSON with defaults and URLs applied and secrets redacted, and the paths with a secret."""
    text, json_paths = json.dumps(schema.apply_defaults(output) if schema else output), list[str]()
    if schema and urls:
        root = [json.loads(text)]
        for json_path, path in schema.find_files(output):
            *parents, last = (0, *json_path)
            functools.reduce(operator.getitem, parents, root)[last] = urls[path]  # type: ignore[index]
        text = json.dumps(root[0])
    if not TextRedactor(secrets).find_spans(text):
        return json.loads(text), json_paths
    return _redact_json(json.loads(text), TextRedactor(secrets, whole_words=True), "", json_paths), json_paths


def _redact_json(value: Any, redact: TextRedactor, json_path: str, redacted_paths: list[str]) -> Any:
    if isinstance(value, list):
        items = enumerate(value)
        return [_redact_json(item, redact, f"{json_path}/{index}", redacted_paths) for index, item in items]
    if isinstance(value, dict):
        result = {}
        for key, item in value.items():
            name = _redact_json(key, redact, f"{json_path}/{redact(key)}", redacted_paths)
            while name != key and (name in result or name in value):
                name += "*"  # Two keys must not become one.
            result[name] = _redact_json(item, redact, f"{json_path}/{name}", redacted_paths)
        return result
    is_secret_number = type(value) in (int, float) and str(value) in redact.secrets
    redacted = redact(value) if isinstance(value, str) else REDACTED if is_secret_number else value
    if redacted is not value and redacted != value:
        redacted_paths.append(json_path or "/")
    return redacted
