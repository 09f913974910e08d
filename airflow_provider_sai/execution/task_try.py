"""One try of a task on a worker: its dependencies, its deadlines, and the transitions of its state."""

import copy
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from airflow_provider_sai.client.client import MALFORMED_RESPONSE_TIMEOUT_SECONDS, compute_backoff
from airflow_provider_sai.client.errors import SaiResponseTooLargeError, SaiUnreadableError
from airflow_provider_sai.client.message import Message
from airflow_provider_sai.client.models import Answer, Approval, Sent, Turn
from airflow_provider_sai.coordination.events import (
    MachineReservation,
    MachineReserved,
    QueueTriggerArgs,
    ResumeEvent,
    TurnTriggerArgs,
)
from airflow_provider_sai.coordination.lock_manager import CoordinationContext
from airflow_provider_sai.coordination.receipts import ABORT_REASONS, PendingApproval
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.execution.failures import build_malformed_failure
from airflow_provider_sai.execution.forms import CLOSE_MESSAGES
from airflow_provider_sai.execution.redaction import TurnRedactor, locate_secrets
from airflow_provider_sai.execution.settings import TaskSettings
from airflow_provider_sai.execution.state import ExecutionState, Submission, TurnObservation, TurnSummary
from airflow_provider_sai.utils.secrets import Secrets, TextRedactor
from airflow_provider_sai.utils.text import format_log_line

MAX_RETRY_DELAY_SECONDS = 120


class AirflowTask(Protocol):
    """What the steps need from Airflow. ``operators.task_instance`` implements and documents it."""

    ref: TaskRef
    region: str | None
    concurrency_group: str
    try_number: int
    max_tries: int
    retries: int
    has_retries_left: bool
    keeps_trigger_logs: bool
    min_reschedule_seconds: float
    stored_state: Any

    @property
    def started_at(self) -> float: ...
    @property
    def screen_url(self) -> str: ...
    @property
    def tab_url(self) -> str: ...
    def build_state_id(self) -> str: ...
    def save_state(self, state: ExecutionState) -> None: ...
    def increment_counter(self, name: str) -> int: ...
    def push_xcom(self, key: str, value: Any) -> None: ...
    def get_xcom_error(self, output: Any) -> str | None: ...
    def to_storage_path(self, path: Any) -> Any: ...
    def is_final_error(self, error: Exception) -> bool: ...
    def find_secrets(self, turn: Turn) -> Secrets: ...
    def mask_value(self, secret: str) -> None: ...
    def redact_text(self, text: str) -> str: ...
    def close_form(self, reason: str) -> None: ...
    async def apply_approval_policy(self, approval: Approval) -> Answer | None: ...
    async def request_approval(self, approval: Approval, rejection: str | None, *, notify: bool) -> None: ...
    async def publish_summary(
        self, summary: TurnSummary, turn: Turn | None, redact: TurnRedactor
    ) -> None: ...


@dataclass(frozen=True)
class ExecutionContext(CoordinationContext):
    airflow: AirflowTask


class TaskTry:
    """Each step of the state machine takes this object, and changes the phase through its transitions."""

    def __init__(
        self, settings: TaskSettings, state: ExecutionState, context: ExecutionContext, event: ResumeEvent
    ) -> None:
        self.settings, self.state, self.context, self.event = settings, state, context, event
        self.client, self.call, self.log = context.client, context.call, context.log
        self.store, self.locks, self.airflow = context.store, context.locks, context.airflow

    def with_settings(self, settings: TaskSettings) -> Self:
        """Return a view of this try that has other settings and shares its state."""
        view = copy.copy(self)
        view.settings = settings
        return view

    def save(self) -> None:
        self.airflow.save_state(self.state)

    @property
    def submission(self) -> Submission:
        return self.state.submission

    @property
    def observation(self) -> TurnObservation:
        return self.state.observation

    @property
    def reservation(self) -> MachineReservation | None:
        return self.event.reservation if isinstance(self.event, MachineReserved) else None

    # Values that a phase guarantees.

    @property
    def machine_id(self) -> str:
        """From SUBMITTING on, unless the task only replays a turn."""
        return self._require(self.submission.machine_id, "machine_id")

    @property
    def turn_id(self) -> str:
        """From POLLING on."""
        return self._require(self.submission.turn_id, "turn_id")

    @property
    def turn(self) -> Turn:
        """In COLLECTING and DONE."""
        return self._require(self.observation.turn, "turn")

    @property
    def pending_approval(self) -> PendingApproval:
        """In AWAITING_TAKEOVER, and after ``open_approval``."""
        return self._require(self.submission.pending_approval, "pending_approval")

    def _require[T](self, value: T | None, name: str) -> T:
        if value is None:
            raise AssertionError(f"{name} is None in the phase {self.state.phase.name}.")
        return value

    # Deadlines, in epoch seconds.

    @property
    def try_deadline(self) -> float:
        return self.state.current_try.started_at + self.settings.execution_timeout

    @property
    def turn_deadline(self) -> float:
        """``turn_timeout`` is suspended while an approval is unanswered. ``execution_timeout`` is not."""
        pending = self.submission.pending_approval
        is_suspended = pending is not None and pending.answer is None
        return min(self.try_deadline, math.inf if is_suspended else self.submission.deadline or math.inf)

    @property
    def remaining_turn_seconds(self) -> float | None:
        """The remainder of ``turn_timeout`` while it is suspended."""
        pending, deadline = self.submission.pending_approval, self.submission.deadline
        return deadline - pending.requested_at if pending and deadline else None

    @property
    def submission_deadline(self) -> float:
        """The try fails if its POST still has no response at this time."""
        started_at = max(self.submission.submitted_at or 0, self.state.current_try.started_at)
        return min(self.try_deadline, started_at + self.settings.turn_timeout)

    # Transitions.

    def start_submission(self, submission: Submission) -> None:
        """QUEUED → SUBMITTING"""
        now, current_try = time.time(), self.state.current_try
        submission.submitted_at, submission.active_in_try = now, current_try.number
        submission.queued_seconds = now - (current_try.queued_at or now)
        submission.is_kept_for_download = self.settings.download is not None
        submission.offers_screen = self.settings.on_blocked == "ask"
        self.state.submission = submission

    def discard_submission(self) -> None:
        """SUBMITTING → QUEUED, if the message is known to have started no turn."""
        self.state.replace_submission(Submission())

    def attach_turn(self, sent: Sent) -> None:
        """SUBMITTING → POLLING"""
        submission, current_try = self.submission, self.state.current_try
        submission.turn_id, submission.encrypted_key = sent.turn_id, None
        submission.session_id = sent.session_id or submission.session_id
        submission.machine_id = sent.machine_id or submission.machine_id
        submission.deadline = (submission.submitted_at or time.time()) + self.settings.turn_timeout
        current_try.error_count, current_try.malformed_since = 0, None

    def open_approval(self, approval: Approval, requested_at: float) -> PendingApproval:
        """POLLING → AWAITING_APPROVAL"""
        pending = PendingApproval.from_approval(approval, self.settings.approval_timeout, requested_at)
        self.submission.pending_approval = pending
        return pending

    def record_answer(self, answer: Answer, answered_by: str, answered_at: float) -> None:
        pending = self.pending_approval
        self._resume_turn_timeout(pending)
        pending.answer, pending.answered_by, pending.answered_at = answer, answered_by, answered_at
        self.save()

    def close_approval(self, outcome: str, abort_reason: str | None = None, *, save: bool = True) -> None:
        """AWAITING_APPROVAL → POLLING, or ABORTING with ``abort_reason``. AWAITING_TAKEOVER → COLLECTING"""
        submission = self.submission
        submission.abort_reason = abort_reason or submission.abort_reason
        if (pending := submission.pending_approval) is None:
            return
        closed, details = pending.to_closed(outcome), ""
        if pending.answer:
            closed.selections = self.redactor(pending.answer.selections)
            details = f". {closed.by} answered {closed.response}"
            details += f" {closed.selections}" if closed.selections else ""
        else:
            self._resume_turn_timeout(pending)
            if pending.shown_in_try is not None:
                self.airflow.close_form(CLOSE_MESSAGES.get(outcome, "Closed"))
        if pending.is_link_only:
            submission.verified_approval_ids.append(pending.approval_id)
        self.log.info("%s", format_log_line(f"Approval '{closed.title}': {outcome}{details} at {closed.at}."))
        submission.approvals.append(closed)
        submission.pending_approval = None
        if save:
            self.save()

    def close_stale_approval(self) -> None:
        """Close an approval that is no longer pending at Sai. If it expired, the turn is aborted."""
        if (pending := self.submission.pending_approval) and pending.is_expired(time.time()):
            self.close_approval("expired", "approval_timeout")
        else:
            self.close_approval("closed_elsewhere")

    def request_abort(self, reason: str) -> None:
        """POLLING or AWAITING_APPROVAL → ABORTING. An earlier reason takes precedence."""
        self.submission.abort_reason = self.submission.abort_reason or reason

    def accept_output(self, output: Any) -> None:
        """COLLECTING → DONE"""
        self.observation.is_accepted, self.observation.output = True, output

    def advance_key(self) -> None:
        """COLLECTING → QUEUED, after a failed turn whose work may be repeated."""
        # The next turn gets a new session, so that it does not read the failed turn's messages.
        if self.state.owns_turn and self.submission.machine_id:
            self.state.sessions.pop(self.submission.machine_id, None)
        self.state.key_number += 1
        self.state.replace_submission(Submission())

    def start_takeover(self, request: Approval) -> None:
        """COLLECTING → AWAITING_TAKEOVER"""
        self.open_approval(request, time.time()).is_takeover = True
        self.submission.deadline = None

    def start_follow_up(self) -> None:
        """COLLECTING → SUBMITTING, with the next message in the blocked turn's session."""
        kept = {"machine_id", "session_id", "is_kept_for_download", "offers_screen", "encrypted_checks"}
        kept |= {"unsent_check_ids", "predates_digests"}
        kept |= {"approvals", "verified_approval_ids", "queued_seconds"}
        follow_up = Submission.model_validate(self.submission.model_dump(include=kept))
        follow_up.blocked_turn_ids = [*self.submission.blocked_turn_ids, self.turn_id]
        follow_up.submitted_at, follow_up.active_in_try = time.time(), self.state.current_try.number
        self.state.key_number += 1
        self.state.replace_submission(follow_up)

    def revert_follow_up(self) -> None:
        """SUBMITTING → POLLING of the blocked turn, which is then the task's last."""
        *earlier_ids, turn_id = self.submission.blocked_turn_ids
        self.state.key_number -= 1
        self.state.submission = Submission(turn_id=turn_id, approvals=self.submission.approvals)
        self.submission.blocked_turn_ids, self.submission.is_started_here = earlier_ids, True

    def _resume_turn_timeout(self, pending: PendingApproval) -> None:
        submission = self.submission
        waited_seconds = max(0, (pending.closed_at or time.time()) - pending.requested_at)
        submission.approval_wait_seconds += waited_seconds
        submission.deadline = submission.deadline and submission.deadline + waited_seconds
        pending.requested_at += waited_seconds

    # Waits.

    def record_error(self, error: BaseException | None) -> float:
        """Count a transient error, and return when to retry. Responses that stay malformed fail the try."""
        current_try, now = self.state.current_try, time.time()
        if isinstance(error, SaiUnreadableError):
            since = current_try.malformed_since = current_try.malformed_since or now
            is_timed_out = now > since + MALFORMED_RESPONSE_TIMEOUT_SECONDS
            if is_timed_out or isinstance(error, SaiResponseTooLargeError):
                raise build_malformed_failure(error, self.submission.turn_id)
        else:
            current_try.malformed_since = None
        current_try.error_count += 1
        min_delay = self.settings.poll_interval
        return now + compute_backoff(current_try.error_count, min_delay, MAX_RETRY_DELAY_SECONDS, error)

    def build_turn_args(self, *, not_before: float = 0, resume_at: float | None = None) -> TurnTriggerArgs:
        state, abort_reason = self.state, self.submission.abort_reason or "timeout"
        return TurnTriggerArgs(
            turn_id=self.turn_id,
            poll_interval=self.settings.poll_interval,
            deadline=None if self.turn_deadline == math.inf else self.turn_deadline,
            is_owned=state.can_abort_turn,
            own_session_id=state.own_session_id,
            machine_id=self.submission.machine_id,
            owner_id=state.id,
            relay_approvals=True,
            approval_timeout=self.settings.approval_timeout,
            remaining_turn_seconds=self.remaining_turn_seconds,
            abort_reason=abort_reason if state.business_key_hash and abort_reason in ABORT_REASONS else None,
            resume_at=resume_at,
            not_before=not_before,
            secret_locations=state.secret_locations,
            cursor=self.submission.cursor,
        )

    def build_delay_args(self, resume_at: float, deadline: float | None = None) -> QueueTriggerArgs:
        """Wait outside the queue. A task whose message may have arrived keeps its lock meanwhile."""
        current_try, is_submitted = self.state.current_try, self.submission.submitted_at is not None
        return QueueTriggerArgs(
            owner_id=self.state.id,
            arrived_at=current_try.queued_at or current_try.started_at,
            deadline=deadline or resume_at + MAX_RETRY_DELAY_SECONDS,
            delay_until=None if is_submitted else resume_at,
            resend_at=resume_at if is_submitted else None,
        )

    # Secrets.

    @property
    def redactor(self) -> TurnRedactor:
        locations, known_secrets = self.state.secret_locations or [], self.client.redactor.secrets
        turn, api_key = self.observation.turn, self.client.api_key
        return TurnRedactor(turn, locations, api_key, known_secrets, self.airflow.redact_text)

    def add_secrets(self, secrets: Iterable[str]) -> None:
        """Redact ``secrets`` from now on, in Sai's errors too."""
        self.client.redactor = TextRedactor({*self.client.redactor.secrets, *secrets})

    def mask_turn_secrets(self) -> None:
        """Add the secrets that the turn echoes, also to Airflow's log masker."""
        self.add_secrets(secrets := self.redactor.secrets)
        for secret in secrets:
            self.airflow.mask_value(secret)

    def store_secret_locations(self, message: Message | Turn, secrets: Secrets) -> None:
        """Other processes find the secrets through these locations."""
        self.state.secret_locations = locate_secrets(message, secrets.all, self.client.api_key)
        self.state.output_secret_locations = locate_secrets(message, secrets.explicit, self.client.api_key)
        self.state.has_session_secrets = False
