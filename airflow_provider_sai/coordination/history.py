"""
The turn history: the outcome and cost of each turn, whichever try or process observed its end.

A task can't write to Airflow's audit log, so it writes each update to an outbox of Variables. The orphan
monitor flushes the outbox to the audit log. An entry has only ids, timestamps and amounts.
"""

import contextlib
import time
import uuid
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field

from airflow_provider_sai.client.client import ClientContext
from airflow_provider_sai.client.errors import SaiError
from airflow_provider_sai.client.models import Events, Turn
from airflow_provider_sai.coordination.locks import ActiveLock
from airflow_provider_sai.coordination.store import CoordinationStore, TaskRef, run_best_effort
from airflow_provider_sai.utils.stored import StoredModel, hash_text

#: Includes the format version.
OUTBOX_PREFIX = "sai/v1/turns/"
#: An audit log row's event classifies the outcome, so that SQL can count turns without parsing the row.
TURN_EVENTS = STARTED_EVENT, SUCCEEDED_EVENT, FAILED_EVENT = (
    "sai.turn_started",
    "sai.turn_done",
    "sai.turn_failed",
)
_INCOMPLETE_REASONS = ("denied", "approval_timeout", "approval_required", "blocked")


class TurnHistoryEntry(StoredModel):
    """One turn, or an update of it. In an update, None means that the writer does not know the value."""

    version: int = 1
    turn_id: str
    task: TaskRef
    #: Identifies a loop iteration, as the query string of the task instance's URL.
    region: str | None = None
    conn_id: str
    machine_id: str | None = None
    try_number: int | None = None
    started_at: float
    ended_at: float | None = None
    #: Sai's reason code, or else the turn's status.
    turn_result: Annotated[str | None, Field(alias="ending")] = None
    #: The task's result, which overrides ``turn_result``: ``succeeded``, ``carried_on`` or a failure reason.
    reason: str | None = None
    cost_usd: float | None = None
    has_business_key: bool | None = None
    #: Lets the task tab detect an edit of the secret locations in the ``sai_source`` XCom.
    masks_digest: str | None = None

    @property
    def outcome(self) -> str | None:
        return self.reason or self.turn_result

    @property
    def event(self) -> str:
        if self.outcome is None:
            return STARTED_EVENT
        return SUCCEEDED_EVENT if self.outcome in ("succeeded", "carried_on") else FAILED_EVENT

    @property
    def can_be_released(self) -> bool:
        if not self.has_business_key or self.event != FAILED_EVENT or self.turn_result is None:
            return False
        # Sai reports success for a turn that skipped a step, so the task's reason decides in that case.
        return self.turn_result != "succeeded" or self.reason in _INCOMPLETE_REASONS

    def merge_update(self, update: Self) -> Self:
        """Keep the earliest try and timestamps. For every other field, a value in ``update`` wins."""
        values = update.model_dump(exclude={"task"}, exclude_none=True, by_alias=False)
        for name, value in self.model_dump(include={"try_number", "started_at", "ended_at"}).items():
            if value is not None:
                values[name] = min(value, values.get(name, value))
        return self.model_copy(update=values)


def compute_masks_digest(secret_locations: list[str]) -> str:
    return hash_text(repr(secret_locations))[:32]


@dataclass
class TurnTotals:
    turn_count: int = 0
    failed_count: int = 0
    cost_usd: float = 0
    #: Includes the turns that are still running.
    unknown_cost_count: int = 0

    def add_turns(self, event: str, turn_count: int, known_cost_count: int, cost_usd: float | None) -> None:
        self.turn_count += turn_count
        self.failed_count += turn_count if event == FAILED_EVENT else 0
        self.cost_usd += cost_usd or 0
        self.unknown_cost_count += turn_count - known_cost_count

    @classmethod
    def from_entries(cls, entries: list[TurnHistoryEntry]) -> Self:
        totals = cls()
        for entry in entries:
            totals.add_turns(entry.event, 1, entry.cost_usd is not None, entry.cost_usd)
        return totals


def format_outbox_time(timestamp: float) -> str:
    """The width is fixed, so that outbox keys sort in chronological order."""
    return f"{timestamp:017.6f}"


async def record_turn(store: CoordinationStore, update: TurnHistoryEntry) -> bool:
    """Return whether ``update`` is in the outbox. The history is informational, so it never blocks a task."""
    key = f"{OUTBOX_PREFIX}{format_outbox_time(time.time())}/{uuid.uuid4().hex[:8]}"
    return await run_best_effort(store.write(key, update))


async def record_orphaned_turn(
    context: ClientContext, store: CoordinationStore, lock: ActiveLock, turn: Turn
) -> None:
    """Record the end of a turn that its task may never read."""
    events = None
    with contextlib.suppress(SaiError):  # /events is rate-limited, so the cost is optional.
        events = await read_turn_events(context, turn)
    update = TurnHistoryEntry(
        turn_id=turn.turn_id,
        task=lock.task,
        conn_id=lock.conn_id,
        machine_id=lock.machine_id,
        started_at=lock.written_at,
        ended_at=time.time(),
        turn_result=(turn.reason_code or turn.status) if turn.ended else None,
        cost_usd=events.usage.cost_usd if events and events.usage else None,
        has_business_key=lock.key_number is None,
    )
    await record_turn(store, update)


async def read_turn_events(context: ClientContext, turn: Turn) -> Events | None:
    """Return None if the session has had a later turn, which can happen even in a task's own session."""
    if turn.session_id is None:
        return None
    events = await context.call(context.client.get_events, turn.session_id)
    return events if are_events_of_turn(events, turn) else None


def are_events_of_turn(events: Events, turn: Turn) -> bool:
    """``/events`` reports a session's latest turn without its id, so only the token count identifies it."""
    if events.busy or events.usage is None:
        return False
    # If a session has had only one turn, its total usage equals that turn's.
    return any(
        usage and usage.output_tokens == events.usage.output_tokens
        for usage in (turn.usage, events.session_usage)
    )
