"""A snapshot of all machines and unfinished tasks. It never calls Sai's rate-limited ``/events``."""

import asyncio
import contextlib
import enum
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from pydantic import ValidationError

from airflow_provider_sai._airflow import api_server, audit_log
from airflow_provider_sai._airflow.api_server import TaskRow
from airflow_provider_sai.client.errors import SaiConfigError, SaiError
from airflow_provider_sai.client.models import Machine
from airflow_provider_sai.client.values import split_ids
from airflow_provider_sai.coordination.abort import format_api_error
from airflow_provider_sai.coordination.history import TurnHistoryEntry
from airflow_provider_sai.coordination.locks import (
    ActiveLock,
    LockAction,
    MachineLock,
    ReservedLock,
    ScreenLock,
    SessionLock,
)
from airflow_provider_sai.coordination.peer_queues import QueueHead, find_starved_groups, read_live_queues
from airflow_provider_sai.coordination.store import UnreadableEntryError
from airflow_provider_sai.execution.state import ExecutionState, Phase
from airflow_provider_sai.plugins import web
from airflow_provider_sai.plugins.report import Severity
from airflow_provider_sai.utils.concurrency import get_shared, start_task_once

HISTORY_SECONDS = 30 * 86_400
MAX_SAMPLED_TURNS = 500
ACCOUNT_CACHE_SECONDS = 30
ACCOUNT_REFRESH_TIMEOUT_SECONDS = 0.3


class MachineState(enum.Enum):
    """The Sai page sorts machines in this order."""

    AWAITING_USER = "waiting for a user"
    STOPPING = "stopping"
    WORKING = "working"
    STARTING = "starting a task"
    SESSION_LOCKED = "locked by a session"
    UNREADABLE_LOCK = "locked by an unreadable lock"
    EXTERNAL_TURN = "busy with an external turn"
    OFFLINE = "offline"
    FREE = "free"


_SEVERITIES: dict[MachineState, Severity] = {
    MachineState.AWAITING_USER: "warning",
    MachineState.STOPPING: "danger",
    MachineState.UNREADABLE_LOCK: "danger",
    MachineState.OFFLINE: "danger",
    MachineState.FREE: "success",
}


@dataclass
class MachineView:
    machine_id: str
    name: str | None = None
    state: MachineState = MachineState.FREE
    note: str = ""
    task_lock: ActiveLock | ReservedLock | None = None
    #: The region of the task that owns ``task_lock``, and when that task started to use the machine.
    region: str | None = None
    busy_since: float = 0
    session_lock: SessionLock | None = None
    approval_title: str | None = None
    awaits_takeover: bool = False

    @property
    def active_lock(self) -> ActiveLock | None:
        return self.task_lock if isinstance(self.task_lock, ActiveLock) else None

    @property
    def is_submitted(self) -> bool:
        return bool(self.active_lock and self.active_lock.is_submitted)

    @property
    def severity(self) -> Severity:
        return _SEVERITIES.get(self.state, "info")


@dataclass
class CachedAccount:
    """The machines of one connection."""

    machines: list[Machine] = field(default_factory=list)
    #: For a task that sets no ``machine_id``.
    default_machine_ids: list[str] = field(default_factory=list)
    error: str | None = "Sai has not responded yet."
    is_configured: bool = True
    refreshed_at: float = 0


class UnfinishedTask(NamedTuple):
    row: TaskRow
    state: ExecutionState

    @property
    def queued_at(self) -> float | None:
        """None unless the task is in the queue."""
        return self.state.current_try.queued_at if self.state.phase is Phase.QUEUED else None


@dataclass
class FleetSnapshot:
    machines: dict[str, MachineView]
    accounts: dict[str, CachedAccount]
    dag_ids_by_connection: dict[str, set[str]]
    conn_ids_by_machine: dict[str, set[str]]
    tasks: list[UnfinishedTask]
    unreadable_task_count: int
    rate_limited_heads: list[QueueHead]
    starved_groups: set[str]
    recent_turns: list[TurnHistoryEntry]
    lock_errors: list[UnreadableEntryError]


def read_unfinished_tasks(**filters: str) -> tuple[list[UnfinishedTask], int]:
    """Return the unfinished tasks, and the number of those whose execution state is unreadable. Blocks."""
    tasks, rows = [], api_server.list_unfinished_tasks(**filters)
    for row in rows:
        with contextlib.suppress(ValidationError):
            tasks.append(UnfinishedTask(row, ExecutionState.model_validate(row.stored_value)))
    # Until a new try saves its state, the stored state is that of the previous try.
    current_tasks = [task for task in tasks if task.state.current_try.number == task.row.try_number]
    return current_tasks, len(rows) - len(tasks)


async def read_fleet(extra_conn_ids: Collection[str] = ()) -> FleetSnapshot:
    snapshot = await web.store.get_snapshot()
    locks, lock_errors = await web.locks.read_all(snapshot.lock_keys)
    queues = await read_live_queues(web.store, snapshot)
    tasks, unreadable_task_count = await asyncio.to_thread(read_unfinished_tasks)
    since = time.time() - HISTORY_SECONDS
    recent_turns = await asyncio.to_thread(audit_log.list_turns, since, limit=MAX_SAMPLED_TURNS)

    dag_ids_by_connection = _group_dags_by_connection([*locks, *recent_turns], tasks, extra_conn_ids)
    accounts = await _get_accounts(dag_ids_by_connection)
    queued_tasks = [task for task in tasks if task.queued_at is not None]
    conn_ids_by_machine = _group_connections_by_machine(accounts, locks, queued_tasks)
    listed = {machine.machine_id: machine for account in accounts.values() for machine in account.machines}
    external_turns = dict(item for queue in queues for item in queue.external_turns.items())
    tasks_by_owner = {task.state.id: task for task in tasks}
    machines = {}
    for machine_id in sorted(conn_ids_by_machine):
        machine_locks = [lock for lock in locks if lock.machine_id == machine_id]
        active = _find_lock(machine_locks, ActiveLock)
        machines[machine_id] = describe_machine(
            listed.get(machine_id) or Machine(machine_id=machine_id),
            machine_locks,
            tasks_by_owner.get(active.owner_id) if active else None,
            is_orphaned=active is not None and await web.locks.evaluate(active, snapshot) is LockAction.ABORT,
            has_unreadable_lock=any(key in lock_errors for key in snapshot.list_locks(machine_id)),
            external_turn_needs_input=external_turns.get(machine_id),
        )

    groups = {task.state.current_try.queue_requirements.concurrency_group: 0.0 for task in queued_tasks}
    return FleetSnapshot(
        machines,
        accounts,
        dag_ids_by_connection,
        conn_ids_by_machine,
        tasks,
        unreadable_task_count,
        rate_limited_heads=[head for queue in queues for head in queue.heads if head.blocked_by],
        starved_groups=await find_starved_groups(web.store, snapshot, groups, should_delete_obsolete=False),
        recent_turns=recent_turns,
        lock_errors=list(lock_errors.values()),
    )


def describe_machine(
    machine: Machine,
    locks: Sequence[MachineLock],
    task: UnfinishedTask | None,
    *,
    is_orphaned: bool,
    has_unreadable_lock: bool,
    external_turn_needs_input: bool | None,
) -> MachineView:
    """
    :param task: The owner of the machine's active lock, if its execution state is readable.
    :param is_orphaned: Whether orphan cleanup will abort the active lock's turn.
    :param external_turn_needs_input: None if no queue has observed an external turn on the machine.
    """
    view = MachineView(machine.machine_id, machine.name, session_lock=_find_lock(locks, SessionLock))
    view.task_lock = lock = _find_lock(locks, ActiveLock) or _find_lock(locks, ReservedLock)
    screen = _find_lock(locks, ScreenLock)
    if lock:
        approval = task.state.submission.pending_approval if task else None
        view.region = task.row.region if task else None
        view.busy_since = (task and task.state.submission.submitted_at) or lock.written_at
        view.awaits_takeover = bool(
            screen and screen.answer_deadline and not (screen.deadline or screen.answer)
        )
        awaits_approval = (view.active_lock and view.active_lock.answer_deadline) or (
            approval and not approval.answer and not approval.is_takeover
        )
        if is_orphaned and view.is_submitted:
            view.state, view.note = MachineState.STOPPING, "Its task has ended or timed out."
            if lock.cleanup_attempts:
                view.note += f" Failed abort attempts: {lock.cleanup_attempts}."
        elif view.awaits_takeover or awaits_approval:
            view.state = MachineState.AWAITING_USER
            view.approval_title = approval.title if approval else None
        else:
            view.state = MachineState.WORKING if view.is_submitted else MachineState.STARTING
    elif screen:
        view.state, view.note = MachineState.STOPPING, "Its live screen links are being revoked."
    elif has_unreadable_lock:
        view.state = MachineState.UNREADABLE_LOCK
    elif view.session_lock:
        view.state = MachineState.SESSION_LOCKED
    elif machine.out_of_reach:
        view.state, view.note = MachineState.OFFLINE, "Sai can't start a user's own computer."
    elif external_turn_needs_input is not None:
        view.state = MachineState.EXTERNAL_TURN
        if external_turn_needs_input:
            view.note = "The external turn is waiting for a user. Answer it in Sai's app."
    if cleanup_error := next((lock.cleanup_error for lock in locks if lock.cleanup_error), None):
        view.note = f"{view.note} The last cleanup attempt failed: {cleanup_error}".lstrip()
    return view


def _find_lock[Lock: MachineLock](locks: Sequence[MachineLock], lock_type: type[Lock]) -> Lock | None:
    return next((lock for lock in reversed(locks) if isinstance(lock, lock_type)), None)


def _group_dags_by_connection(
    entries: list[MachineLock | TurnHistoryEntry], tasks: list[UnfinishedTask], extra_conn_ids: Iterable[str]
) -> dict[str, set[str]]:
    dag_ids = defaultdict[str, set[str]](set, {conn_id: set() for conn_id in extra_conn_ids})
    for entry in entries:
        dag_ids[entry.conn_id].add(entry.task.dag_id)
    for row, state in tasks:
        if state.conn_id:
            dag_ids[state.conn_id].add(row.task.dag_id)
    return dag_ids


def _group_connections_by_machine(
    accounts: dict[str, CachedAccount], locks: list[MachineLock], queued_tasks: list[UnfinishedTask]
) -> dict[str, set[str]]:
    conn_ids = defaultdict[str, set[str]](set)
    for conn_id, account in accounts.items():
        for machine in account.machines:
            conn_ids[machine.machine_id].add(conn_id)
    for lock in locks:
        conn_ids[lock.machine_id].add(lock.conn_id)
    # If Sai did not list an account's machines, use those that its queued tasks request.
    for _, state in queued_tasks:
        if state.conn_id and (account := accounts[state.conn_id]).error:
            for machine_id in state.current_try.queue_requirements.machine_ids or account.default_machine_ids:
                conn_ids[machine_id].add(state.conn_id)
    return conn_ids


async def _get_accounts(conn_ids: Iterable[str]) -> dict[str, CachedAccount]:
    """Refresh expired accounts in the background, so that a slow response does not delay the page."""
    cache: dict[str, CachedAccount] = get_shared(_get_accounts, dict)
    accounts = {conn_id: cache.setdefault(conn_id, CachedAccount()) for conn_id in conn_ids}
    refreshes = [
        start_task_once((_refresh_account, conn_id), partial(_refresh_account, conn_id, account))
        for conn_id, account in accounts.items()
        if time.time() > account.refreshed_at + ACCOUNT_CACHE_SECONDS
    ]
    if refreshes:
        await asyncio.wait(refreshes, timeout=ACCOUNT_REFRESH_TIMEOUT_SECONDS)
    return accounts


async def _refresh_account(conn_id: str, account: CachedAccount) -> None:
    hook = web.create_hook(conn_id)
    try:
        account.default_machine_ids = split_ids((await hook.client.get_settings()).extras.machine_id)
        account.machines = await hook.alist_machines()
        account.error, account.is_configured = None, True
    except SaiError as error:
        account.error = format_api_error(error, None)
        account.is_configured = not isinstance(error, SaiConfigError)
    account.refreshed_at = time.time()
