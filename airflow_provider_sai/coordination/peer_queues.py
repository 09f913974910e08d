"""
What the queues of different processes share through the store.

Each queue publishes its heads, so that tasks are served in one order across processes. A starved group has a
task that gets no worker, and no queue reserves a machine for that group.
"""

import dataclasses
import math
import time
import uuid
from collections.abc import Collection, Mapping
from typing import Annotated

from pydantic import Field

from airflow_provider_sai.coordination.events import RateLimitedCall
from airflow_provider_sai.coordination.store import (
    AWAITING_WORKER_STATES,
    ConcurrencyGroup,
    CoordinationStore,
    KeySnapshot,
    QueuePriority,
    TaskRef,
    UnreadableEntryError,
    build_queue_key,
    build_starvation_key,
)
from airflow_provider_sai.utils.stored import StoredModel

# A dead process's heads block its peers for this long. A live queue renews them after a third of it.
QUEUE_SNAPSHOT_TTL_SECONDS = 30
# The states that Airflow counts against max_active_tasks, and against max_active_tis_per_dagrun.
_ACTIVE_STATES = ("queued", "running")
_UNFINISHED_STATES = (*_ACTIVE_STATES, "deferred", "awaiting_input")


class QueueHead(StoredModel):
    """A queue's first entry for ``machine_ids``. Later entries of peer queues do not get those machines."""

    priority: Annotated[QueuePriority, Field(alias="rank")]
    machine_ids: list[str]
    session_lock_id: Annotated[str | None, Field(alias="within")] = None
    #: A rate limit on this call blocks the entry, so it precedes only the entries that need the same call.
    blocked_by: Annotated[RateLimitedCall | None, Field(alias="held_up_by")] = None
    blocked_until: Annotated[float, Field(alias="held_up_until")] = 0
    task: TaskRef | None = None


class QueueSnapshot(StoredModel):
    """What the queue of one triggerer or one blocking task publishes."""

    expires_at: float = 0
    entry_count: Annotated[int, Field(alias="waiting")]
    heads: Annotated[list[QueueHead], Field(alias="bids")]
    #: For each machine with an external turn, whether that turn has a pending approval.
    external_turns: Annotated[dict[str, bool], Field(alias="outside_work")] = {}


class StarvedTask(TaskRef):
    """A task that got no worker while a machine was reserved for it."""

    reserved_at: float | None = None


class QueuePublisher:
    def __init__(self) -> None:
        self._queue_id = uuid.uuid4().hex[:16]
        self._written_keys: set[str] = set()
        self._published = QueueSnapshot(entry_count=0, heads=[])
        self._renew_at = 0.0

    def exclude_own_keys(self, snapshot: KeySnapshot) -> KeySnapshot:
        peer_keys = [(priority, key) for priority, key in snapshot.queue_keys if self._queue_id not in key]
        return dataclasses.replace(snapshot, queue_keys=peer_keys)

    async def publish_queue(
        self, store: CoordinationStore, snapshot: KeySnapshot, queue: QueueSnapshot
    ) -> None:
        key = build_queue_key(self._queue_id, queue.heads[0].priority) if queue.heads else None
        previous = self._published
        has_changed = (queue.heads, queue.external_turns) != (previous.heads, previous.external_turns)
        if key and (has_changed or key not in snapshot.keys or time.time() >= self._renew_at):
            self._written_keys.add(key)
            queue.expires_at = time.time() + QUEUE_SNAPSHOT_TTL_SECONDS
            await store.write(key, queue)
            self._published, self._renew_at = queue, time.time() + QUEUE_SNAPSHOT_TTL_SECONDS / 3
        await self.delete_keys(store, except_key=key)

    async def delete_keys(self, store: CoordinationStore, except_key: str | None = None) -> None:
        for key in self._written_keys - {except_key}:
            await store.delete(key)
            self._written_keys.discard(key)


async def read_live_queues(store: CoordinationStore, snapshot: KeySnapshot) -> list[QueueSnapshot]:
    queues, _ = await store.read_entries((key for _, key in snapshot.queue_keys), QueueSnapshot)
    return [queue for queue in queues if queue.expires_at > time.time()]


async def find_preceding_head(
    store: CoordinationStore,
    snapshot: KeySnapshot,
    machine_id: str,
    priority: QueuePriority,
    calls: Collection[RateLimitedCall],
    session_lock_id: str | None,
) -> QueueHead | None:
    """Return a head of a peer queue that gets ``machine_id`` before an entry with ``priority``."""
    for peer_priority, key in snapshot.queue_keys:
        if peer_priority >= priority:
            break
        try:
            queue = await store.read(key, QueueSnapshot)
        except UnreadableEntryError:
            continue  # This affects only the order of tasks, never mutual exclusion.
        if queue is None:
            # The peer has replaced its key since the snapshot, and its new head can still come first.
            return QueueHead(priority=peer_priority, machine_ids=[machine_id])
        if time.time() > queue.expires_at:
            await store.delete(key)
            continue
        for head in queue.heads:
            is_competing = head.session_lock_id == session_lock_id and machine_id in head.machine_ids
            if is_competing and head.priority < priority and head.blocked_by in (None, *calls):
                return head
    return None


async def find_starved_groups(
    store: CoordinationStore,
    snapshot: KeySnapshot,
    enqueued_at: Mapping[str, float],
    *,
    should_delete_obsolete: bool = True,
) -> set[str]:
    """
    Return the starved groups among the keys of ``enqueued_at``.

    :param enqueued_at: For each concurrency group, when one of its tasks last entered the queue.
    :param should_delete_obsolete: Delete each ``StarvedTask`` entry whose task no longer awaits a worker.
    """
    starved_groups = set()
    for marked_group in snapshot.starved_groups:
        limits, key = ConcurrencyGroup.from_text(marked_group), build_starvation_key(marked_group)
        related_groups = {
            group: at
            for group, at in enqueued_at.items()
            if ConcurrencyGroup.from_text(group).shared_id == limits.shared_id
        }
        try:
            task = await store.read(key, StarvedTask) if related_groups else None
        except UnreadableEntryError:
            continue  # The group's next reservation replaces or deletes the entry.
        if task is None:
            continue
        state = (await store.get_task_status(task)).state
        # A running task deletes the entry itself, after it has tried to acquire the machine.
        if state not in (*AWAITING_WORKER_STATES, "running"):
            if should_delete_obsolete:
                await store.delete(key)
            continue
        # A task that was enqueued after the reservation had a worker. It can hold the slot that the starved
        # task needs, because deferred tasks count against some limits. Blocking it would be a deadlock.
        blocked = {group for group, at in related_groups.items() if at <= (task.reserved_at or math.inf)}
        if blocked - {marked_group} and state == "scheduled" and await _is_run_at_limit(store, task, limits):
            blocked &= {marked_group}
        starved_groups |= blocked
    return starved_groups


async def _is_run_at_limit(store: CoordinationStore, task: TaskRef, group: ConcurrencyGroup) -> bool:
    for limit, states, task_id in (
        (group.max_active_tasks, _ACTIVE_STATES, None),
        (group.max_active_tis_per_dagrun, _UNFINISHED_STATES, task.task_id),
    ):
        if limit and await store.count_run_tasks(task, states, task_id) >= limit:
            return True
    return False
