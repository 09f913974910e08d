"""The order of the queue, the reason that each task waits, and its estimated start time."""

import asyncio
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from airflow_provider_sai._airflow import api_server
from airflow_provider_sai.coordination.history import TurnHistoryEntry
from airflow_provider_sai.coordination.peer_queues import QueueHead
from airflow_provider_sai.coordination.rate_limits import HOUR_SECONDS, MESSAGES_PER_HOUR, SESSIONS_PER_HOUR
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.execution.state import ExecutionState, QueueRequirements
from airflow_provider_sai.plugins.fleet import (
    FleetSnapshot,
    MachineState,
    MachineView,
    read_fleet,
    read_unfinished_tasks,
)
from airflow_provider_sai.plugins.report import WaitStatus

#: The time from the end of one turn to the start of the next.
TURN_OVERHEAD_SECONDS = 5
MAX_NAMED_MACHINES = 3
RATE_LIMIT_LABELS = {"message": "messages", "new-session": "new sessions", "upload": "uploads"}


@dataclass
class QueuedTask:
    task: TaskRef
    region: str | None
    owner_id: str
    arrived_at: float
    requirements: QueueRequirements
    #: Those of the task, or else those of its connection.
    machine_ids: list[str]
    session_lock_id: str | None = None
    #: Why the task could not use a machine even if one were free.
    blocked_reason: str | None = None
    #: The position among all queued tasks, counted from 1.
    position: int = 0
    #: The number of earlier tasks that wait for the same machines.
    ahead_count: int = 0
    wait_reason: str = ""
    start_delay_seconds: float = math.inf

    @property
    def start_estimate(self) -> str:
        if self.start_delay_seconds == math.inf:
            return "unknown"
        minutes = round(self.start_delay_seconds / 60)
        if minutes >= 90:
            return f"in about {round(minutes / 60)} h"
        return f"in about {minutes} min" if minutes else "in under 1 min"


@dataclass
class TurnDurations:
    #: The median, by ``dag_id`` and ``task_id``.
    seconds_by_task: dict[tuple[str, str], float] = field(default_factory=dict)
    default_seconds: float = math.inf

    @classmethod
    def from_history(cls, entries: Iterable[TurnHistoryEntry]) -> Self:
        samples = defaultdict[tuple[str, str], list[float]](list)
        for entry in entries:
            if entry.ended_at:
                seconds = max(0, entry.ended_at - entry.started_at)
                samples[entry.task.dag_id, entry.task.task_id].append(seconds)
        medians = {key: statistics.median(durations) for key, durations in samples.items()}
        return cls(medians, statistics.median(medians.values()) if medians else math.inf)

    def estimate_seconds(self, task: TaskRef) -> float:
        turn_seconds = self.seconds_by_task.get((task.dag_id, task.task_id), self.default_seconds)
        return turn_seconds + TURN_OVERHEAD_SECONDS


async def read_wait_statuses(**filters: str) -> dict[tuple[str, int], WaitStatus]:
    """Return the status of the tasks that wait for a machine or a user, by ``task_id`` and ``map_index``."""
    tasks, _ = await asyncio.to_thread(read_unfinished_tasks, **filters)
    queue = {}
    if any(task.queued_at is not None for task in tasks):
        queue = {task.owner_id: task for task in await asyncio.to_thread(build_queue, await read_fleet())}
    statuses = {}
    for row, state in tasks:
        status = _build_queue_status(queue[state.id]) if state.id in queue else _build_approval_status(state)
        if status:
            statuses[row.task.task_id, row.task.map_index] = status
    return statuses


def build_queue(fleet: FleetSnapshot) -> list[QueuedTask]:
    """Return the queued tasks in order, with their estimates. Blocks."""
    queued = [(task, task.queued_at) for task in fleet.tasks if task.queued_at is not None]
    paused_dag_ids = api_server.find_paused_dags({task.row.task.dag_id for task, _ in queued})
    has_triggerer = api_server.has_triggerer()
    default_machine_ids: dict[str | None, list[str]] = {
        conn_id: account.default_machine_ids
        or [machine_id for machine_id, conn_ids in fleet.conn_ids_by_machine.items() if conn_id in conn_ids]
        for conn_id, account in fleet.accounts.items()
    }
    queue = []
    for (row, state), queued_at in queued:
        requirements = state.current_try.queue_requirements
        machine_ids = requirements.machine_ids or default_machine_ids.get(state.conn_id, [])
        task = QueuedTask(
            row.task, row.region, state.id, queued_at, requirements, machine_ids, state.session_lock_id
        )
        if row.task.dag_id in paused_dag_ids and row.state != "running":
            task.blocked_reason = "Its Dag is paused."
        elif row.state == "deferred" and not has_triggerer:
            task.blocked_reason = "No triggerer is running."
        elif requirements.concurrency_group in fleet.starved_groups:
            task.blocked_reason = (
                "Its Dag's tasks get no worker, so it is skipped. Check its pool and max_active_tasks."
            )
        queue.append(task)
    durations = TurnDurations.from_history(fleet.recent_turns)
    estimate_start_times(queue, fleet.machines, fleet.rate_limited_heads, durations, time.time())
    return queue


def estimate_start_times(
    queue: list[QueuedTask],
    machines: Mapping[str, MachineView],
    rate_limited_heads: Collection[QueueHead],
    durations: TurnDurations,
    now: float,
) -> None:
    """Sort ``queue`` and simulate it in place: each task gets whichever of its machines is free first."""
    queue.sort(key=lambda task: (-task.requirements.weight, task.arrived_at, task.owner_id))
    reserved_ids = {
        machine.task_lock.owner_id: machine.machine_id
        for machine in machines.values()
        if machine.task_lock and not machine.is_submitted
    }
    # By machine id and session lock id, because a session's tasks do not wait behind those outside it.
    delays: dict[tuple[str, str | None], float] = {}
    task_counts = Counter[tuple[str, str | None]]()
    for position, task in enumerate(queue, 1):
        task.position = position
        if machine_id := reserved_ids.get(task.owner_id):
            task.wait_reason = f"{machine_id} is reserved for it, and it is about to send its message."
            task.start_delay_seconds = 0
            continue
        candidates = [machines[machine_id] for machine_id in task.machine_ids if machine_id in machines]
        keys = [(machine.machine_id, task.session_lock_id) for machine in candidates]
        task.ahead_count = sum(task_counts[key] for key in keys)
        if task.blocked_reason or not candidates:
            task.wait_reason = task.blocked_reason or "Its computer is unknown. See the task log."
            continue
        for key, machine in zip(keys, candidates, strict=True):
            if key not in delays:
                delays[key] = _estimate_machine_delay(machine, task.session_lock_id, durations, now)
        best_key = min(keys, key=lambda key: (delays[key], task_counts[key]))
        head = next((head for head in rate_limited_heads if _shares_rate_limit(head, task)), None)
        hourly_limit = SESSIONS_PER_HOUR if "new-session" in task.requirements.calls else MESSAGES_PER_HOUR
        task.start_delay_seconds = max(
            delays[best_key],
            head.blocked_until - now if head else 0,
            task.ahead_count // hourly_limit * HOUR_SECONDS,
        )
        task.wait_reason = _format_wait_reason(
            candidates, task.ahead_count, head.blocked_by if head else None
        )
        delays[best_key] = task.start_delay_seconds + durations.estimate_seconds(task.task)
        task_counts[best_key] += 1


def _estimate_machine_delay(
    machine: MachineView, session_lock_id: str | None, durations: TurnDurations, now: float
) -> float:
    if machine.session_lock and machine.session_lock.owner_id != session_lock_id:
        return math.inf
    if machine.task_lock and machine.state in (MachineState.WORKING, MachineState.STARTING):
        elapsed_seconds = now - machine.busy_since
        # A turn that has exceeded its estimate probably needs much more time.
        return max(durations.estimate_seconds(machine.task_lock.task) - elapsed_seconds, elapsed_seconds / 4)
    return 0 if machine.state in (MachineState.FREE, MachineState.SESSION_LOCKED) else math.inf


def _shares_rate_limit(head: QueueHead, task: QueuedTask) -> bool:
    return head.blocked_by in task.requirements.calls and bool(set(head.machine_ids) & set(task.machine_ids))


def _format_wait_reason(machines: list[MachineView], ahead_count: int, rate_limited_call: str | None) -> str:
    free_machine = next((machine for machine in machines if machine.state is MachineState.FREE), None)
    if rate_limited_call:
        reason = f"Sai's rate limit on {RATE_LIMIT_LABELS[rate_limited_call]} is reached"
    elif free_machine and not ahead_count:
        reason = f"{free_machine.machine_id} has no task, and is being checked for external turns"
    elif len(machines) > MAX_NAMED_MACHINES:
        state_counts = Counter(machine.state.value for machine in machines)
        states = ", ".join(f"{count} {state}" for state, count in state_counts.items())
        reason = f"Of its {len(machines)} computers: {states}"
    else:
        reason = ", ".join(f"{machine.machine_id} is {machine.state.value}" for machine in machines)
    if not ahead_count:
        return f"{reason}."
    return f"{reason}. {ahead_count:,} {'task is' if ahead_count == 1 else 'tasks are'} ahead."


def _build_queue_status(task: QueuedTask) -> WaitStatus:
    note = task.wait_reason
    if task.start_delay_seconds != math.inf:
        note += f" Estimated start: {task.start_estimate}."
    return WaitStatus(f"Queued for a computer at position {task.ahead_count + 1:,}", note)


def _build_approval_status(state: ExecutionState) -> WaitStatus | None:
    approval = state.submission.pending_approval
    if approval is None or approval.answer:
        return None
    headline = "Sai is waiting for a user"
    note = f"{approval.title or 'Untitled request'}. Answer it under Required Actions, or see the task log."
    if approval.is_takeover:
        headline = "Sai needs a manual takeover"
        note = "Open the live screen from Required Actions or the Sai page."
    elif approval.rejection_message:
        headline = "The last answer was rejected, so Sai asks again"
        note = f"{approval.rejection_message} {note}"
    return WaitStatus(headline, note, needs_user=True)
