"""
How a worker run ends, whether Airflow may retry, and the error messages.

An error states what happened, what became of the turn, whether Airflow retries, and what to do.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from airflow_provider_sai.client.errors import SaiError, SaiResponseTooLargeError
from airflow_provider_sai.client.message import FINISHED_CHECK
from airflow_provider_sai.client.models import OUT_OF_CREDIT_CODES, Turn
from airflow_provider_sai.coordination.abort import build_cli_command
from airflow_provider_sai.coordination.events import TriggerArgs
from airflow_provider_sai.coordination.receipts import ClosedApproval
from airflow_provider_sai.execution.state import TurnSummary
from airflow_provider_sai.utils.text import format_log_line

NOTHING_SENT = "Nothing was sent."
INSPECT_MACHINE = "Inspect the machine before you clear the task."
FIX_AND_CLEAR = "Fix the cause, then clear the task."
NOT_RETRYABLE = f"Not retried, because it would fail the same way. {FIX_AND_CLEAR}"

ABORT_DESCRIPTIONS = {
    "timeout": "exceeded turn_timeout or execution_timeout",
    "approval_timeout": "waited for an approval that was not answered in time",
    "approval_required": "requested an approval that on_approval does not allow",
    "denied": "requested an approval that was denied",
    "cleared": "belongs to a try that was cleared",
}
_VERIFICATION_DESCRIPTIONS = {
    "output_invalid": "its output does not match output_schema",
    "criteria_not_met": "it fails a check of this task",
    "criteria_unchecked": "the judge could not verify it",
}
_TAKEOVER_DESCRIPTIONS = {
    "gave_up": "{user} cancelled the manual takeover.",
    "unanswered": "The request for a manual takeover was not answered in time.",
    "carried_on": "A user resumed the task after a manual takeover, and Sai is still blocked.",
    "computer_lost": "Another task has used the machine since, so Sai can't resume from its screen.",
}
_NO_RETRY_CAUSES = {
    "denied": "the approval was denied.",
    "blocked": "Sai needs a user first. Complete that step on the machine.",
    "criteria_not_met": "the agent finished and has acted.",
    "criteria_unchecked": "the agent finished, and only its check did not. Inspect the result first.",
}


@dataclass(frozen=True)
class SucceededResult:
    output: Any


@dataclass(frozen=True)
class FailedResult:
    reason: str
    message: str
    is_retryable: bool
    #: Redacted.
    turn: Turn | None = None
    should_skip: bool = False


@dataclass(frozen=True)
class Reschedule:
    """The task waits without a trigger."""

    until: float


class NextPhase:
    """A step has changed the task's phase, and the next step runs in the same worker run."""


type RunResult = TriggerArgs | Reschedule | SucceededResult | FailedResult


class RetryMode(enum.Enum):
    NEVER = enum.auto()
    #: Nothing was sent, or the turn's result is unknown. The next try continues with the same key.
    SAME_KEY = enum.auto()
    NEW_TURN = enum.auto()


class TryFailure(Exception):
    """
    Ends a try.

    :param message: What happened, and what became of the turn.
    :param remediation: What the user should do if Airflow does not retry.
    """

    def __init__(
        self, reason: str, message: str, retry_mode: RetryMode = RetryMode.NEVER, remediation: str = ""
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.retry_mode = retry_mode
        self.remediation = remediation

    def format_error(self, *, has_retries_left: bool) -> str:
        if self.retry_mode is RetryMode.NEVER:
            return f"{self.message}\n{self.remediation or 'Not retried.'}"
        if not has_retries_left:
            return f"{self.message}\nNot retried, because no retries are left. {self.remediation}".rstrip()
        if self.retry_mode is RetryMode.NEW_TURN:
            return f"{self.message}\nAirflow will retry, with a new turn."
        return f"{self.message}\nAirflow will retry with the same key, so the work can't be done twice."


def build_malformed_failure(error: SaiError, turn_id: str | None) -> TryFailure:
    subject = f"turn {turn_id}" if turn_id else "the message"
    remediation = "Do not run the work again before you have read the turn's result in Sai's app."
    if not isinstance(error, SaiResponseTooLargeError):
        message = f"Sai's responses for {subject} are still malformed: answer_unreadable. {error}"
        return TryFailure("answer_unreadable", message, RetryMode.SAME_KEY, remediation)
    if error.code == "succeeded":
        message = f"Sai reports that {subject} succeeded, so the work was done: output_undeliverable. {error}"
        return TryFailure("output_undeliverable", message, remediation=f"Not retried. {remediation}")
    message = f"Sai's response for {subject} can't be read: answer_unreadable. {error}"
    return TryFailure("answer_unreadable", message, remediation=f"Not retried. {remediation}")


def build_lost_session_failure(cause: str) -> TryFailure:
    return TryFailure(
        "hold_lost",
        f"The SaiSession has lost the lock on its machine: hold_lost. {cause} {NOTHING_SENT}",
        remediation="Not retried, because another user may be signed in by now. Clear the whole task group.",
    )


def build_output_hint(conn_id: str, turn_id: str) -> str:
    return f"To read its output, call SaiHook({conn_id!r}).get_turn({turn_id!r}).output"


def describe_abort_reason(reason: str, approvals: Sequence[ClosedApproval]) -> str:
    user = approvals[-1].by if approvals and approvals[-1].response == "no" else None
    if user and reason == "approval_required":
        return f"waited for a user to complete a link, and {format_log_line(user)} chose to abort it"
    suffix = f" by {format_log_line(user)}" if user and reason == "denied" else ""
    return ABORT_DESCRIPTIONS[reason] + suffix


def describe_failed_turn(summary: TurnSummary, turn: Turn, reason: str) -> str:
    """Include every cause that Sai reported. ``summary`` and ``turn`` must be redacted already."""
    if reason in ABORT_DESCRIPTIONS:
        return _describe_aborted_turn(summary, turn, reason)
    if reason == "blocked":
        parts = [f"Sai turn {turn.turn_id} stopped before the task was done: {reason}."]
        last = summary.approvals[-1] if summary.approvals else None
        if last and last.type == "screen" and last.outcome in _TAKEOVER_DESCRIPTIONS:
            parts.append(_TAKEOVER_DESCRIPTIONS[last.outcome].format(user=format_log_line(last.by)))
    elif turn.status == "succeeded":
        parts = [f"Sai turn {turn.turn_id} succeeded, but {_VERIFICATION_DESCRIPTIONS[reason]}: {reason}."]
    else:
        error_code = f" ({turn.error_code})" if turn.error_code else ""
        parts = [f"Sai turn {turn.turn_id} failed: {reason}{error_code}."]
    for check in summary.evidence:
        if not check.passed:
            name = f"Check {check.id!r}" if check.id else "The check"
            result = f"{name} failed" if check.score is None else f"{name} scored {check.score:g}"
            parts.append(_format_sentence(f"{result}: {check.evidence}" if check.evidence else result))
            if check.check and check.id != FINISHED_CHECK["id"]:
                parts.append(_format_sentence(f"It required: {format_log_line(check.check, 300)}"))
    if summary.output_errors:
        parts.append(_format_sentence(f"Schema errors: {'; '.join(summary.output_errors)}"))
    if final_response := summary.last_words or turn.raw_answer:
        parts.append(_format_sentence(f"Sai's final response: {final_response}"))
    return " ".join(parts)


def build_conflict_remediation(turn: Turn, conn_id: str) -> str:
    if turn.status == "failed":
        command = build_cli_command("release", conn_id, turn.turn_id)
        return f"Not retried. That turn failed. Inspect what it did. To allow this message, run: {command}"
    return (
        "Not retried, because the work could be done twice. If this is the same unit of work, restore what "
        "was first sent to get that turn's result. Otherwise, the key lacks an id that distinguishes them."
    )


def build_remediation(
    reason: str, turn: Turn, conn_id: str, *, has_business_key: bool, can_be_released: bool
) -> str:
    # Never advise a new business key, which would bypass a denial or repeat a payment.
    rerun = "Clear the task to run it again."
    if has_business_key:
        rerun = "Every run with this idempotency_key gets this turn."
    if can_be_released:
        command = build_cli_command("release", conn_id, turn.turn_id)
        condition = "If that decision is reversed" if reason == "denied" else "If the work must be done again"
        rerun += f" {condition}, inspect what the agent did, and before you clear the task, run: {command}"
    cause = _NO_RETRY_CAUSES.get(reason, "the agent may already have acted.")
    if {reason, turn.error_code} & OUT_OF_CREDIT_CODES:
        cause = (
            "it would fail again until the account has credit. Add credit, and inspect what the agent did."
        )
    return f"Not retried, because {cause} {rerun}"


def _describe_aborted_turn(summary: TurnSummary, turn: Turn, reason: str) -> str:
    description = f"Sai turn {turn.turn_id} {describe_abort_reason(reason, summary.approvals)}"
    if (turn_result := turn.reason_code or turn.status) == "aborted":
        return f"{description}, and was aborted: {reason}."
    message = f"{description}, and ended ({turn_result}) before it could be aborted: {reason}."
    if reason == "approval_timeout":
        message += " Sai does not report an answer given in its app, so the step may have been executed."
    return message


def _format_sentence(text: str) -> str:
    line = format_log_line(text, 2000)
    return line if line[-1] in ".!?…" else f"{line}."
