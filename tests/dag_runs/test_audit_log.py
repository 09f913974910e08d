"""The turn history in a real Airflow database: it is append-only, and each turn counts once."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import UTC, datetime
from unittest import mock

import pytest
from airflow import settings
from airflow.models.log import Log
from airflow.models.team import Team
from airflow.models.variable import Variable
from sqlalchemy import create_engine, delete, event, func, select
from sqlalchemy.orm import sessionmaker

from airflow_provider_sai._airflow import audit_log, database
from airflow_provider_sai.coordination.history import (
    FAILED_EVENT,
    OUTBOX_PREFIX,
    TurnHistoryEntry,
    TurnTotals,
    format_outbox_time,
)
from airflow_provider_sai.coordination.store import TaskRef
from tests.dag_runs.helpers import list_writes, record_statements
from tests.e2e.harness import servers

TASK = TaskRef(dag_id="payments", run_id="run", task_id="pay")
TODAY = 1_790_000_000
SINCE = TODAY - 30 * 86_400
# Rows as release 0.2.0 wrote them: one for each turn, backdated to the turn's start.
LEGACY_ROWS = [
    (
        "sai.turn_done",
        TODAY - 500,
        '{"version":1,"turn_id":"ended","task":{"dag_id":"payments","run_id":"run","task_id":"pay",'
        '"map_index":-1,"max_tries":1},"conn_id":"sai_default","machine_id":"m1","try_number":1,'
        '"started_at":1789999500.0,"ended_at":1789999560.0,"ending":"succeeded","reason":"succeeded",'
        '"cost_usd":0.25,"has_business_key":false}',
    ),
    (
        "sai.turn_started",
        TODAY - 100,
        '{"version":1,"turn_id":"turn","task":{"dag_id":"payments","run_id":"run","task_id":"pay",'
        '"map_index":-1,"max_tries":1},"conn_id":"sai_default","machine_id":"m1","try_number":2,'
        '"started_at":1789999900.0,"has_business_key":false}',
    ),
]


@pytest.fixture(scope="module")
def postgres_engine():
    with servers.run_postgres() as url:
        engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
        yield engine
        engine.dispose()


@pytest.fixture(autouse=True, params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def engine(request, run_dag):
    if request.param == "sqlite":
        yield settings.engine
        return
    engine = request.getfixturevalue("postgres_engine")
    tables = [model.__table__ for model in (Team, Variable, Log)]
    Log.metadata.create_all(engine, tables)
    with mock.patch.object(settings, "NonScopedSession", sessionmaker(engine)):
        yield engine
    Log.metadata.drop_all(engine, tables)


@pytest.fixture
def statements(engine):
    with record_statements(engine) as executed:
        yield executed


def write_update(sequence_number, turn_id="turn", task=TASK, started_at=TODAY, **fields):
    update = TurnHistoryEntry(turn_id=turn_id, task=task, conn_id="sai", started_at=started_at, **fields)
    key = f"{OUTBOX_PREFIX}{format_outbox_time(TODAY + sequence_number)}/{turn_id}"
    database.write_variable(key, update.model_dump_json(exclude_defaults=True), "")


def flush_update(sequence_number, **fields):
    write_update(sequence_number, **fields)
    audit_log.flush_turn_updates()


def list_rows():
    with database.open_session() as session:
        return session.execute(select(Log.id, Log.event, Log.dttm, Log.extra).order_by(Log.id)).all()


def list_turn_ids(**filters):
    return [entry.turn_id for entry in audit_log.list_turns(SINCE, **filters)]


def get_totals():
    return audit_log.compute_totals(SINCE, TODAY)[TASK.dag_id]


def test_flush_only_inserts_rows_with_current_time(statements):
    flushed_after = datetime.now(UTC)
    flush_update(1)
    [first_row] = list_rows()
    flush_update(2, turn_result="aborted", cost_usd=0.5)
    audit_log.record_user_action("release", TASK, "admin", turn_id="turn")

    rows = list_rows()
    assert rows[0] == first_row
    assert [row.event for row in rows] == ["sai.turn_started", "sai.turn_failed", "sai.release"]
    assert all(flushed_after <= row.dttm <= datetime.now(UTC) for row in rows)
    commands = {text.partition(" log ")[0] for text in list_writes(statements) if " log " in text}
    assert commands == {"INSERT INTO"}


def test_reads_include_pending_updates_and_write_nothing(statements):
    flush_update(1, try_number=1)
    write_update(2, turn_result="aborted", cost_usd=0.5)
    write_update(3, turn_id="new", started_at=TODAY + 3)
    statements.clear()

    entries, totals = audit_log.list_turns(SINCE), get_totals()

    assert list_writes(statements) == []
    assert [(entry.turn_id, entry.try_number, entry.outcome) for entry in entries] == [
        ("new", None, None),
        ("turn", 1, "aborted"),
    ]
    assert totals == (TurnTotals(2, 1, 0.5, 1),) * 2
    audit_log.flush_turn_updates()
    assert (audit_log.list_turns(SINCE), get_totals()) == (entries, totals)


@pytest.mark.parametrize("is_flushed", [False, True], ids=["pending", "flushed"])
def test_filters_apply_to_latest_state_of_each_turn(is_flushed):
    flush_update(1, turn_id="resumed", started_at=TODAY + 1, reason="blocked")
    write_update(2, turn_id="resumed", started_at=TODAY + 1, reason="carried_on")
    write_update(3, turn_id="expired", started_at=SINCE - 1, reason="timeout")
    write_update(4, turn_id="mapped", task=TASK.model_copy(update={"map_index": 0}), reason="timeout")
    write_update(5, turn_id="other", task=TASK.model_copy(update={"dag_id": "other"}), started_at=SINCE)
    if is_flushed:
        audit_log.flush_turn_updates()

    assert list_turn_ids() == ["resumed", "mapped", "other"]
    assert list_turn_ids(limit=2) == ["resumed", "mapped"]
    assert list_turn_ids(events=[FAILED_EVENT], limit=1) == ["mapped"]
    assert list_turn_ids(dag_ids=["other"]) == ["other"]
    assert list_turn_ids(dag_ids=["payments"], run_id="run", task_id="pay", map_index=-1) == ["resumed"]
    assert list_turn_ids(dag_ids=[]) == []
    assert get_totals() == (TurnTotals(2, 1, 0, 2),) * 2


def test_limit_selects_by_start_time_not_by_insert_time():
    for index, start_offset in enumerate([30, 40, 10, 20]):
        flush_update(index, turn_id=str(start_offset), started_at=TODAY + start_offset, reason="succeeded")

    assert list_turn_ids(limit=2) == ["40", "30"]


def test_turn_is_listed_if_worker_clock_is_ahead():
    started_at = time.time() + 600
    flush_update(1, started_at=started_at)

    assert len(audit_log.list_turns(started_at)) == 1


def test_order_of_updates_does_not_affect_result():
    updates = [
        {"started_at": TODAY - 10, "try_number": 1},
        {"started_at": TODAY - 10, "try_number": 1, "ended_at": TODAY, "reason": "blocked", "cost_usd": 0.25},
        {"started_at": TODAY - 10, "try_number": 2, "ended_at": TODAY, "reason": "carried_on"},
        {"started_at": TODAY + 5, "ended_at": TODAY + 9, "turn_result": "criteria_not_met", "cost_usd": 0.5},
    ]
    for index, order in enumerate(itertools.permutations(range(len(updates)))):
        for sequence_number in order:
            flush_update(sequence_number, turn_id=f"turn_{index}", **updates[sequence_number])

    assert [
        (entry.started_at, entry.ended_at, entry.try_number, entry.outcome, entry.cost_usd)
        for entry in audit_log.list_turns(SINCE)
    ] == [(TODAY - 10, TODAY, 1, "carried_on", 0.5)] * 24
    assert get_totals() == (TurnTotals(), TurnTotals(24, 0, 12, 0))


@pytest.mark.parametrize("task", [TASK, TaskRef(dag_id="", run_id="", task_id="")], ids=["task", "script"])
def test_repeated_update_inserts_no_row(task):
    for _ in range(2):
        flush_update(1, task=task, reason="blocked")
        flush_update(2, task=task, reason="carried_on")

    assert [row.event for row in list_rows()] == ["sai.turn_failed", "sai.turn_done"]
    assert list_turn_ids() == ["turn"]


def test_turn_survives_deletion_of_its_older_rows():
    flush_update(1, started_at=TODAY - 10, try_number=1, masks_digest="digest")
    flush_update(2, turn_result="aborted", cost_usd=0.5)
    entries = audit_log.list_turns(SINCE)
    with database.open_session() as session:
        session.execute(delete(Log).filter_by(id=session.scalar(select(func.min(Log.id)))))
    assert audit_log.list_turns(SINCE) == entries

    flush_update(3, reason="timeout")

    assert audit_log.list_turns(SINCE) == [entries[0].model_copy(update={"reason": "timeout"})]
    assert get_totals() == (TurnTotals(), TurnTotals(1, 1, 0.5, 0))


def test_legacy_rows_are_listed_and_replaced_by_later_updates():
    with database.open_session() as session:
        for event_name, started_at, extra in LEGACY_ROWS:
            row = Log(event_name, extra=extra, **TASK.model_dump())
            row.dttm = datetime.fromtimestamp(started_at, UTC)
            session.add(row)
    legacy_rows = list_rows()
    assert list_turn_ids() == ["turn", "ended"]
    assert get_totals() == (TurnTotals(), TurnTotals(2, 0, 0.25, 1))

    flush_update(1, turn_result="aborted", cost_usd=0.5)

    assert [(entry.try_number, entry.outcome) for entry in audit_log.list_turns(SINCE)] == [
        (2, "aborted"),
        (1, "succeeded"),
    ]
    assert get_totals() == (TurnTotals(), TurnTotals(2, 1, 0.75, 0))
    assert list_rows()[:2] == legacy_rows


def test_concurrent_flushes_count_each_turn_once(monkeypatch):
    monkeypatch.setattr(audit_log, "FLUSH_BATCH_SIZE", 3)
    for index, fields in itertools.product(range(20), [{}, {"reason": "timeout"}, {"cost_usd": 0.5}]):
        write_update(time.time() - TODAY, turn_id=f"turn_{index}", **fields)
    write_update(0, turn_id="first", cost_usd=1)  # Makes each batch end in the middle of a turn's updates.

    def flush_and_read_totals():
        audit_log.flush_turn_updates()
        return get_totals()

    with ThreadPoolExecutor(4) as executor:
        futures = [executor.submit(flush_and_read_totals) for _ in range(84)]

    assert [future.result() for future in futures] == [(TurnTotals(21, 20, 11, 0),) * 2] * 84
    assert database.list_variable_keys(OUTBOX_PREFIX) == []
    assert len(list_turn_ids()) == 21


def test_flush_between_queries_of_read_does_not_count_turn_twice(engine):
    flush_update(1)
    write_update(2, reason="timeout")
    flushes = []

    def flush_before_aggregation(connection, cursor, statement, *args):
        if "GROUP BY" in statement:
            flushes.append(executor.submit(audit_log.flush_turn_updates))
            wait(flushes, timeout=1)  # Without write-ahead logging, SQLite blocks it until the read ends.

    event.listen(engine, "before_cursor_execute", flush_before_aggregation)
    try:
        with ThreadPoolExecutor(1) as executor:
            totals = get_totals()
    finally:
        event.remove(engine, "before_cursor_execute", flush_before_aggregation)

    assert [flush.result() for flush in flushes] == [None]
    assert totals == (TurnTotals(1, 1, 0, 1),) * 2
