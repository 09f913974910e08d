"""
The turn history and user actions in Airflow's audit log, which is only appended to. Each call blocks.

A flush inserts one row for each turn that has changed. The row has the turn's complete entry, so that
``airflow db clean`` can delete older rows, and it names the row that it replaces. Queries use the rows that
are not replaced, and apply the updates that are still in the outbox.
"""

import contextlib
import itertools
import json
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from airflow.models.log import Log
from airflow.models.variable import Variable
from pydantic import ValidationError
from sqlalchemy import JSON, String, case, cast, delete, exists, func, select, type_coerce
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import Session, aliased

from airflow_provider_sai._airflow.database import decrypt_variable, open_session
from airflow_provider_sai.coordination.history import (
    OUTBOX_PREFIX,
    STARTED_EVENT,
    TURN_EVENTS,
    TurnHistoryEntry,
    TurnTotals,
    format_outbox_time,
)
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.version_compat import LOGS_TRUE_RUN_ID

FLUSH_BATCH_SIZE = 500
# No page shows older turns, so an update that no process has been able to read by then is useless.
UNREADABLE_RETENTION_SECONDS = 30 * 86_400
# A row is inserted after its turn starts, but a worker's clock can be this far ahead of the monitor's.
MAX_CLOCK_SKEW_SECONDS = 3600

_ENTRY_VERSION = TurnHistoryEntry.model_fields["version"].default
_TASK_COLUMNS = ("dag_id", "task_id", "run_id", "map_index")
# The fields in which two updates of a turn can contradict each other.
_OUTCOME_FIELDS = ("turn_result", "reason", "cost_usd")
_XCOM_WRITE_EVENTS = ("create_xcom_entry", "update_xcom_entry")


@dataclass
class _Revision:
    """A turn's current row, if it has one, with pending updates applied."""

    entry: TurnHistoryEntry
    row_id: int | None = None
    #: For each outcome field, the outbox time of the update that set it.
    update_times: dict[str, str] = field(default_factory=dict)
    has_changed: bool = False

    def apply_update(self, key: str, update: TurnHistoryEntry) -> None:
        """An update that arrives late, or twice, does not overwrite a newer outcome."""
        update_time = key.removeprefix(OUTBOX_PREFIX).partition("/")[0]
        outdated = [name for name, set_at in self.update_times.items() if set_at > update_time]
        update = update.model_copy(update=dict.fromkeys(outdated))
        entry = self.entry.merge_update(update)
        times = {name: update_time for name in _OUTCOME_FIELDS if getattr(update, name) is not None}
        times = self.update_times | times
        self.has_changed |= self.row_id is None or (entry, times) != (self.entry, self.update_times)
        self.entry, self.update_times = entry, times

    def build_row(self) -> Log:
        # "replaces" must come first: see _build_turn_conditions.
        extra = {"replaces": self.row_id, **self.entry.model_dump(exclude_none=True)}
        text = json.dumps(extra | {"update_times": self.update_times}, separators=(",", ":"))
        return _build_row(self.entry.event, self.entry.task, extra=text, try_number=self.entry.try_number)


def flush_turn_updates() -> None:
    """Move the oldest updates from the outbox to the audit log. Safe to call concurrently."""
    expiry_key = OUTBOX_PREFIX + format_outbox_time(time.time() - UNREADABLE_RETENTION_SECONDS)
    with open_session() as session:
        # The row locks serialize flushes, so that no row is replaced twice. In SQLite the first DELETE does.
        outbox = _read_outbox(session, for_update=True)
        due = ((key, update) for key, update in outbox if update or key < expiry_key)
        updates = {}
        for key, update in itertools.islice(due, FLUSH_BATCH_SIZE):
            if session.execute(delete(Variable).filter_by(key=key)).rowcount and update:
                updates[key] = update
        revisions = _build_revisions(session, updates)
        session.add_all([revision.build_row() for revision in revisions if revision.has_changed])


def list_turns(
    since: float,
    dag_ids: Collection[str] | None = None,
    events: Collection[str] = TURN_EVENTS,
    limit: int | None = None,
    **task_filters: Any,
) -> list[TurnHistoryEntry]:
    """
    Return the turns that started at or after ``since``, newest first.

    :param task_filters: Any of ``run_id``, ``task_id`` and ``map_index``.
    """
    with _open_snapshot() as session:
        pending, outdated_ids = _read_pending_turns(session, dag_ids, task_filters)
        started_at = _parse_extra(session)["started_at"].as_float()
        query = select(Log.extra).filter_by(**task_filters).where(Log.id.not_in(outdated_ids))
        query = query if dag_ids is None else query.where(Log.dag_id.in_(dag_ids))
        if limit:
            # started_at has no index. Any ``limit`` matching turns give a lower bound for it, and the rows of
            # ended turns are the fastest to find, because few of them are replaced.
            conditions = _build_turn_conditions(since, set(events) - {STARTED_EVENT})
            sample = query.with_only_columns(started_at).where(*conditions).order_by(Log.id.desc())
            start_times = session.scalars(sample.limit(limit)).all()
            since = max(since, min(start_times)) if len(start_times) == limit else since
        query = query.where(*_build_turn_conditions(since, events), started_at >= since)
        texts = session.scalars(query.order_by(started_at.desc()).limit(limit))
        entries = [entry for text in texts if (entry := _parse_entry(text))]
    entries += [entry for entry in pending if entry.started_at >= since and entry.event in events]
    return sorted(entries, key=lambda entry: entry.started_at, reverse=True)[:limit]


def compute_totals(since: float, today: float) -> dict[str, tuple[TurnTotals, TurnTotals]]:
    """Return each Dag's totals for the turns that started at or after ``today``, and ``since``."""
    with _open_snapshot() as session:
        pending, outdated_ids = _read_pending_turns(session, None, {})
        rows = select(Log.dag_id, Log.event, _parse_extra(session).label("extra"))
        rows = rows.where(*_build_turn_conditions(since), Log.id.not_in(outdated_ids))
        # OFFSET stops PostgreSQL from inlining the subquery, and so from parsing the JSON once per field.
        turn = (rows.offset(0) if _is_postgres(session) else rows).subquery().c
        started_at, cost = turn.extra["started_at"].as_float(), turn.extra["cost_usd"].as_float()
        is_today = case((started_at >= today, 1), else_=0).label("is_today")
        query = select(turn.dag_id, is_today, turn.event, func.count(), func.count(cost), func.sum(cost))
        query = query.where(started_at >= since).group_by(turn.dag_id, "is_today", turn.event)
        groups: list[Any] = list(session.execute(query))
    for entry in pending:
        if entry.started_at >= since:
            entry_sums = (entry.event, 1, entry.cost_usd is not None, entry.cost_usd)
            groups.append((entry.task.dag_id, entry.started_at >= today, *entry_sums))
    totals_by_dag = defaultdict[str, tuple[TurnTotals, TurnTotals]](lambda: (TurnTotals(), TurnTotals()))
    for dag_id, has_started_today, *sums in groups:
        today_totals, period_totals = totals_by_dag[dag_id]
        period_totals.add_turns(*sums)
        if has_started_today:
            today_totals.add_turns(*sums)
    return dict(totals_by_dag)


def record_user_action(action: str, task: TaskRef, user: str, **details: Any) -> None:
    with open_session() as session:
        session.add(_build_row(f"sai.{action}", task, owner=user, extra=json.dumps(details)))


def are_xcoms_unedited(task: TaskRef, try_number: int, run_created_at: float) -> bool:
    """
    Return True only if the audit log proves that no user wrote an XCom of ``task``.

    The XCom key in a row is not reliable, so a write of any key counts. ``airflow db clean`` deletes old rows
    first, so while the row of the try's start exists, no later write can be missing.
    """
    rows = select(Log.id).filter_by(dag_id=task.dag_id, task_id=task.task_id).limit(1)
    rows = rows.where(Log.dttm >= datetime.fromtimestamp(run_created_at, UTC))
    starts = rows.filter_by(event="running", run_id=task.run_id, try_number=try_number)
    writes = rows.where(Log.event.in_(_XCOM_WRITE_EVENTS))
    writes = writes.filter_by(run_id=task.run_id) if LOGS_TRUE_RUN_ID else writes
    with open_session() as session:
        return session.scalar(starts) is not None and session.scalar(writes) is None


@contextlib.contextmanager
def _open_snapshot() -> Iterator[Session]:
    """Without one snapshot for all queries, a concurrent flush could drop a turn or count it twice."""
    with open_session() as session:
        if session.get_bind().dialect.name == "sqlite":
            session.connection().exec_driver_sql("BEGIN")  # The driver begins a transaction only for a write.
        else:
            session.connection(execution_options={"isolation_level": "REPEATABLE READ"})
        yield session


def _read_outbox(session: Session, *, for_update: bool) -> Iterator[tuple[str, TurnHistoryEntry | None]]:
    """Yield each key, oldest first, with its update, or with None if this process can't read it."""
    query = select(Variable.key, Variable._val, Variable.is_encrypted).order_by(Variable.key)
    query = query.where(Variable.key.startswith(OUTBOX_PREFIX))
    for key, value, is_encrypted in session.execute(query.with_for_update() if for_update else query).all():
        update = _parse_entry(decrypt_variable(value, is_encrypted))
        yield key, update if update and update.version <= _ENTRY_VERSION else None


def _read_pending_turns(
    session: Session, dag_ids: Collection[str] | None, task_filters: dict[str, Any]
) -> tuple[list[TurnHistoryEntry], list[int]]:
    """Return the current entries of the turns that have updates in the outbox, and their outdated row ids."""
    updates = {
        key: update
        for key, update in _read_outbox(session, for_update=False)
        if update
        and (dag_ids is None or update.task.dag_id in dag_ids)
        and all(getattr(update.task, name) == value for name, value in task_filters.items())
    }
    revisions = _build_revisions(session, updates)
    row_ids = [revision.row_id for revision in revisions if revision.row_id is not None]
    return [revision.entry for revision in revisions], row_ids


def _build_revisions(session: Session, updates: dict[str, TurnHistoryEntry]) -> list[_Revision]:
    """Return one revision for each turn in ``updates``, whose keys are outbox keys."""
    stored: dict[tuple[str, str], _Revision] = {}
    for batch in itertools.batched(updates.values(), FLUSH_BATCH_SIZE, strict=False):
        query = select(Log.id, Log.extra).where(*_build_turn_conditions(since=0))
        for name in _TASK_COLUMNS:
            query = query.where(getattr(Log, name).in_({getattr(update.task, name) for update in batch}))
        for row_id, text in session.execute(query):
            if text and (entry := _parse_entry(text)):
                update_times = json.loads(text).get("update_times", {})
                stored[entry.task.key_hash, entry.turn_id] = _Revision(entry, row_id, update_times)
    revisions: dict[tuple[str, str], _Revision] = {}
    for key, update in updates.items():
        turn_key = (update.task.key_hash, update.turn_id)
        revisions.setdefault(turn_key, stored.get(turn_key) or _Revision(update)).apply_update(key, update)
    return list(revisions.values())


def _build_turn_conditions(since: float, events: Collection[str] = TURN_EVENTS) -> list[Any]:
    """Match the current row of each turn that may have started at or after ``since``."""
    later = aliased(Log)
    is_replaced = exists().where(
        *(getattr(later, name) == getattr(Log, name) for name in _TASK_COLUMNS),
        later.id > Log.id,
        later.event.in_(TURN_EVENTS),
        # A prefix comparison is several times faster than parsing the JSON.
        later.extra.startswith('{"replaces":' + type_coerce(Log.id, String) + ","),
    )
    earliest_insert = datetime.fromtimestamp(since - MAX_CLOCK_SKEW_SECONDS, UTC)
    return [Log.event.in_(events), Log.dttm >= earliest_insert, ~is_replaced]


def _build_row(event: str, task: TaskRef, **columns: Any) -> Log:
    row = Log(event, **task.model_dump(include=set(_TASK_COLUMNS)), **columns)
    row.run_id = task.run_id  # Log() would store the empty run_id of a script as NULL, which equals nothing.
    return row


def _is_postgres(session: Session) -> bool:
    return session.get_bind().dialect.name == "postgresql"


def _parse_extra(session: Session) -> Any:
    return cast(Log.extra, JSONB) if _is_postgres(session) else type_coerce(Log.extra, JSON)


def _parse_entry(text: str | None) -> TurnHistoryEntry | None:
    try:
        return TurnHistoryEntry.model_validate_json(text or "")
    except ValidationError:
        return None
