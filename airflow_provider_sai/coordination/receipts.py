"""
What a later try or run must know about a turn, and Sai's turn record does not contain.

Each entry is an Airflow Variable with the format version in its key. A failed read raises ``StoreError``, and
never counts as a missing entry.
"""

import contextlib
import math
import time
from datetime import UTC, datetime
from typing import Annotated, Self

from pydantic import Field

from airflow_provider_sai import migrations
from airflow_provider_sai.client.models import Answer, Approval, Turn
from airflow_provider_sai.coordination.store import CoordinationStore, UnreadableEntryError, run_best_effort
from airflow_provider_sai.utils.stored import StoredModel, hash_text
from airflow_provider_sai.utils.text import format_log_line

ANSWER_PREFIX = "sai/v1/answers/"
RELEASED_PREFIX = "sai/v1/released/"

#: A step was not approved, so the task fails even if the turn succeeded without that step.
APPROVAL_FAILURE_REASONS = frozenset({"denied", "approval_timeout", "approval_required"})
#: The provider's own reasons for aborting a turn. Sai reports all of them as ``aborted``.
ABORT_REASONS = APPROVAL_FAILURE_REASONS | {"timeout"}
# The time for an abort to reach Sai before an approval expires there.
EXPIRY_MARGIN_SECONDS = 1


class ClosedApproval(StoredModel):
    approval_id: str | None = None
    title: str | None = None
    type: str | None = None
    response: str | None = None
    selections: list[list[str]] | None = None
    by: str | None = None
    at: str | None = None
    outcome: str = "unanswered"


class PendingApproval(StoredModel):
    """The approval that a turn awaits, or the provider's own request for a manual takeover."""

    approval_id: str
    title: str | None = None
    type: str | None = None
    is_link_only: Annotated[bool, Field(alias="link_only")] = False
    has_questions: bool = False
    is_takeover: Annotated[bool, Field(alias="at_screen")] = False
    #: The time after this does not count toward ``turn_timeout``.
    requested_at: Annotated[float, Field(alias="asked_at")]
    answer_deadline: Annotated[float, Field(alias="answer_by")]
    expires_at: float | None = None
    #: The number of the try that showed it. A retry has no Required Action, and must show it again.
    shown_in_try: int | None = None
    is_notified: Annotated[bool, Field(alias="notified")] = False
    #: Stored until Sai has accepted it.
    answer: Answer | None = None
    answered_by: str | None = None
    answered_at: float | None = None
    #: Why the previous answer was rejected.
    rejection_message: Annotated[str | None, Field(alias="problem")] = None
    #: When a trigger observed that it was no longer pending, which can be long before a worker was free.
    closed_at: Annotated[float | None, Field(alias="gone_at")] = None

    @classmethod
    def from_approval(cls, approval: Approval, timeout: float, now: float) -> Self:
        pending = cls(
            approval_id=approval.approval_id,
            title=approval.title and format_log_line(approval.title, 200),
            type=approval.approval_type,
            is_link_only=approval.is_link_only,
            has_questions=bool(approval.questions),
            requested_at=now,
            answer_deadline=now + timeout,
            expires_at=approval.expires_at and approval.expires_at / 1000,
        )
        pending.answer_deadline = min(pending.answer_deadline, pending.expiry_deadline)
        return pending

    @property
    def expiry_deadline(self) -> float:
        """The time from which the approval counts as expired."""
        return self.expires_at - EXPIRY_MARGIN_SECONDS if self.expires_at else math.inf

    def is_expired(self, now: float) -> bool:
        """Sai does not report how an approval closed, so one that was not seen closed in time has expired."""
        return (self.closed_at or now) >= self.expiry_deadline

    def to_closed(self, outcome: str) -> ClosedApproval:
        """The result omits the answer's selections, which the caller must redact."""
        return ClosedApproval(
            approval_id=self.approval_id,
            title=self.title,
            type=self.type,
            response=self.answer.response if self.answer else None,
            by=self.answered_by,
            at=_format_time(self.answered_at or time.time()),
            outcome=outcome,
        )


class Receipt(StoredModel):
    """The approvals of one turn that has a business key, and the provider's own reason for failing it."""

    reason: str | None = None
    approvals: list[ClosedApproval] = []
    #: As in ``Submission``.
    verified_approval_ids: list[str] = []
    #: The approval that the turn awaited, with its answer if one was about to be sent.
    pending: PendingApproval | None = None
    #: The task that started the turn has evaluated its end, so no replay changes ``reason``.
    is_final: bool = False

    def allows_release(self, turn: Turn) -> bool:
        """Whether ``turn`` failed, or succeeded at Sai without proof that it did the work."""
        return turn.status == "failed" or (turn.ended and self.reason not in (None, "timeout"))


def build_receipt_key(turn_id: str) -> str:
    return f"sai/v1/receipts/{hash_text(turn_id)[:32]}"


async def read_receipt(store: CoordinationStore, turn_id: str) -> Receipt:
    """Return an empty receipt if the turn has none."""
    if receipt := await store.read_if_listed(build_receipt_key(turn_id), Receipt):
        return receipt
    key = migrations.build_refusal_key(turn_id)
    reason = await store.read_text(key) if await store.list_keys(key) else None
    if reason not in (None, *APPROVAL_FAILURE_REASONS):
        raise UnreadableEntryError(key, reason)
    return Receipt(reason=reason)


async def write_receipt(store: CoordinationStore, turn_id: str, receipt: Receipt) -> None:
    description = f"Approvals and outcome of Sai turn {turn_id}. Replays of its business key need it."
    await store.write(build_receipt_key(turn_id), receipt, description)


async def record_abort_reason(store: CoordinationStore, turn_id: str, reason: str) -> None:
    """Store ``reason`` unless the receipt has one. This is best-effort, so that the abort always proceeds."""

    async def update_receipt() -> None:
        receipt = await read_receipt(store, turn_id)
        if receipt.reason is None:
            receipt.reason = reason
            await write_receipt(store, turn_id, receipt)

    await run_best_effort(update_receipt())


def build_release_key(turn_id: str) -> str:
    """The key exists if a user has allowed the work of the failed turn to be repeated."""
    return RELEASED_PREFIX + hash_text(turn_id)[:32]


async def mark_released(store: CoordinationStore, turn_id: str) -> None:
    description = f"Allows the business key of Sai turn {turn_id} to start a new turn. Do not delete it."
    await store.write_text(build_release_key(turn_id), datetime.now(UTC).isoformat(), description)


async def is_released(store: CoordinationStore, turn_id: str) -> bool:
    return bool(await store.list_keys(build_release_key(turn_id)))


def build_answer_key(approval_id: str) -> str:
    """The value is a ``ClosedApproval`` from the hook or the CLI, which do not know the approval's turn."""
    return ANSWER_PREFIX + hash_text(approval_id)[:32]


def get_answer_outcome(response: str, status: str | None) -> str:
    """:param status: Sai's status for the answer, if it returned one."""
    return status or ("denied" if response == "no" else "approved")


async def try_write_answer(
    store: CoordinationStore, approval_id: str, response: str, status: str | None, answered_by: str
) -> None:
    """Sai does not report an answer from the hook or the CLI. Without this entry, the task asks the judge."""
    answer = ClosedApproval(
        approval_id=approval_id,
        response=response,
        by=answered_by,
        at=_format_time(time.time()),
        outcome=get_answer_outcome(response, status),
    )
    description = "An answer to a Sai approval. The task that polls the turn reads and deletes it."
    # Not only StoreError: a script that uses the hook may have no Airflow database at all.
    with contextlib.suppress(Exception):
        await store.write(build_answer_key(approval_id), answer, description)


def _format_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="seconds")
