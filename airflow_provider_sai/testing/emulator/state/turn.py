"""
The lifecycle of a turn: undelivered, running (paused for each approval), finalizing, ended.

State is evaluated lazily: ``advance`` applies each transition up to ``now`` with its scheduled timestamp.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ..endpoints.http_types import omit_none
from ..endpoints.validation import Message
from ..records import Answer, TurnRecord
from ..scripts import Ask, Script, Step
from .approvals import Approval
from .results import NEVER_STARTED_REASONS, Result, build_failed_result, build_scripted_result
from .timeline import TimelineEntry, build_timeline

DELIVERY_TIMEOUT_SECONDS = 600.0


@dataclass(eq=False, kw_only=True)
class Turn:
    id: str
    session_id: str
    machine_id: str
    message: Message
    script: Script
    default_duration: float
    sent_at: float
    ready_at: float
    """The earliest delivery time, if the machine is available."""
    sent_to_busy_machine: bool
    is_external: bool
    ends_on_expiry: bool
    index_in_session: int

    started_at: float | None = None
    ended_at: float | None = None
    finalized_at: float = math.inf
    result: Result | None = None
    pending_approval: Approval | None = None
    approvals: list[Approval] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    joined: list[str] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    steps: list[tuple[float, Step]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.duration = self.default_duration if self.script.duration is None else self.script.duration
        self.updated_at = self.sent_at
        self.delivery_deadline = self.ready_at + DELIVERY_TIMEOUT_SECONDS
        if self.script.fail in NEVER_STARTED_REASONS:
            self.delivery_deadline, self.ready_at = self.ready_at + self.duration, math.inf
        self._is_auto_approved = bool(self.message.body.get("autonomous"))
        self._timeline: deque[TimelineEntry] = deque()
        # ``started_at`` plus the time spent waiting for approvals.
        self._effective_start = math.inf

    @property
    def is_undelivered(self) -> bool:
        return self.started_at is None and self.ended_at is None

    @property
    def is_running(self) -> bool:
        return self.started_at is not None and self.ended_at is None

    @property
    def model_call_count(self) -> int:
        return 0 if self.started_at is None else len(self.steps) + 1

    @property
    def output_tokens(self) -> int:
        """Varies with ``index_in_session``, because real turns rarely have equal token counts."""
        return self.model_call_count * (130 + self.index_in_session)

    def get_final_result(self, now: float) -> Result | None:
        return self.result if now >= self.finalized_at else None

    def get_status(self, now: float) -> str:
        if result := self.get_final_result(now):
            return "failed" if result.reason_code else "succeeded"
        if self.ended_at is not None:
            return "finalizing"
        return "needs_input" if self.pending_approval else self.script.status or "running"

    def skip_start_delay(self, now: float) -> None:
        if self.script.fail not in NEVER_STARTED_REASONS and self.ready_at > now:
            self.ready_at, self.delivery_deadline = now, now + DELIVERY_TIMEOUT_SECONDS

    def start(self, timestamp: float) -> None:
        self.started_at = self._effective_start = timestamp
        # A turn of infinite duration emits its events within ``default_duration``, and none afterwards.
        timeline_duration = next(filter(math.isfinite, (self.duration, self.default_duration)), 0)
        self._timeline = deque(build_timeline(self.script, timeline_duration))
        self._emit_event(timestamp, "start")

    def advance(self, now: float) -> None:
        while self.is_running:
            if self.pending_approval:
                if self.pending_approval.expires_at > now:
                    return
                self._close_approval("expired", expired_at := self.pending_approval.expires_at)
                if self.ends_on_expiry:
                    self._end_turn(expired_at, build_failed_result("agent_error"))
                    return
            due_at = self._effective_start + (
                min(self._timeline[0].offset_seconds, self.duration) if self._timeline else self.duration
            )
            if due_at > now:
                return
            if self._timeline:
                self._execute_action(self._timeline.popleft().action, due_at)
            else:
                self._end_turn(due_at, finalizing=self.script.finalizing)

    def expire_if_undelivered(self, now: float) -> None:
        if self.is_undelivered and self.delivery_deadline <= now:
            self._end_turn(
                self.delivery_deadline,
                None if self.script.fail in NEVER_STARTED_REASONS else build_failed_result("not_started"),
            )

    def answer_approval(self, response: str, selections: Any, now: float) -> str:
        assert self.pending_approval
        status = self.pending_approval.get_resulting_status(response, selections)
        self.answers.append(Answer(self.pending_approval.ask.title, response, selections))
        self._is_auto_approved |= status == "approved_task"
        self._close_approval(status, now)
        return status

    def abort(self, now: float) -> None:
        self._close_approval("denied", now)
        self._end_turn(now, build_failed_result("aborted"))

    def finish(self, now: float) -> None:
        """Skip the remaining delays and approvals, and end with the scripted outcome."""
        if self.is_undelivered and self.script.fail not in NEVER_STARTED_REASONS:
            self.start(now)
        if self.ended_at is None:
            self._close_approval("expired", now)
            for _, action in self._timeline:
                if not isinstance(action, Ask):
                    self._execute_action(action, now)
            self._end_turn(now)
        self.finalized_at = min(self.finalized_at, now)

    def to_record(self, now: float) -> TurnRecord:
        result = self.get_final_result(now) or Result()
        return TurnRecord(
            id=self.id,
            session_id=self.session_id,
            machine_id=self.machine_id,
            message=self.message.text,
            template=self.message.user_template,
            inputs=self.message.user_inputs,
            options=self.message.options,
            body=self.message.body,
            idempotency_key=self.message.options.get("idempotency_key"),
            attachments=self.message.body.get("attachments", []),
            status=self.get_status(now),
            reason_code=result.reason_code,
            output=result.output,
            aborted=result.reason_code == "aborted",
            acted=self.started_at is not None,
            answers=list(self.answers),
            approvals=[(approval.ask.title, approval.status) for approval in self.approvals],
            joined=list(self.joined),
            foreign=self.is_external,
            sent_to_busy_machine=self.sent_to_busy_machine,
            sent_at=self.sent_at,
            started_at=self.started_at,
            ended_at=self.ended_at,
        )

    def _execute_action(self, action: str | Step | Ask, timestamp: float) -> None:
        if isinstance(action, str):
            self._emit_event(timestamp, "data-progress", data={"text": action})
        elif isinstance(action, Step):
            self.steps.append((timestamp, action))
            if action.rationale:
                self._emit_event(timestamp, "reasoning-delta", delta=action.rationale)
            self._emit_event(
                timestamp,
                "tool-input-available",
                input=omit_none({"title": action.title, "code": action.code}),
            )
            if action.error:
                self._emit_event(timestamp, "tool-output-error", errorText=action.error)
        elif action.link_only or not self._is_auto_approved:
            self.pending_approval = Approval(
                f"{self.id}-approval-{len(self.approvals) + 1}", action, timestamp
            )
            self.approvals.append(self.pending_approval)
            self._emit_event(timestamp, "data-approval-request", data=self.pending_approval.to_json())

    def _close_approval(self, status: str, timestamp: float) -> None:
        if self.pending_approval:
            self.pending_approval.status = status
            self._effective_start += timestamp - self.pending_approval.requested_at
            self.pending_approval = None

    def _end_turn(self, timestamp: float, result: Result | None = None, finalizing: float = 0) -> None:
        self.ended_at = timestamp
        self._timeline.clear()
        self.result = result = result or build_scripted_result(
            self.script, self.message, lambda: self.to_record(timestamp)
        )
        self.finalized_at = timestamp + finalizing
        if result.has_final_response:
            self._emit_event(timestamp, "text-start")
            self._emit_event(timestamp, "text-delta", delta=result.text)
            self._emit_event(timestamp, "text-end")
        elif result.reason_code != "aborted":
            self._emit_event(timestamp, "error", errorText=result.raw_answer, code=result.error_code)
        self._emit_event(timestamp, "finish")

    def _emit_event(self, timestamp: float, event_type: str, **fields: Any) -> None:
        self.updated_at = timestamp
        self.events.append(omit_none({"type": event_type, **fields}))
