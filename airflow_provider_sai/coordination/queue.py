"""
The queue for an account's machines, in one triggerer or one blocking task.

Entries make no requests. In each scheduling pass, the queue lists the store's keys once, and reserves each
unlocked machine for its first entry, unless a peer queue has an earlier one or an external turn is running.
"""

import asyncio
import bisect
import contextlib
import math
import time
from collections import deque
from collections.abc import Coroutine, Hashable
from operator import attrgetter
from typing import Any

from airflow_provider_sai.client.client import ClientContext
from airflow_provider_sai.client.errors import SaiError
from airflow_provider_sai.client.models import Turn
from airflow_provider_sai.coordination.cleanup import check_lock
from airflow_provider_sai.coordination.events import (
    MachineReservation,
    MachineReserved,
    QueueEvent,
    QueueRejected,
    QueueTriggerArgs,
    RateLimitedCall,
    RequeueReason,
    Wakeup,
)
from airflow_provider_sai.coordination.lock_manager import CoordinationContext
from airflow_provider_sai.coordination.locks import MachineLock, MachineStatus, ReservedLock
from airflow_provider_sai.coordination.machines import (
    ONLINE_STATUS_TTL_SECONDS,
    MachineInventory,
    MachineTracker,
)
from airflow_provider_sai.coordination.peer_queues import (
    QueueHead,
    QueuePublisher,
    QueueSnapshot,
    find_preceding_head,
    find_starved_groups,
)
from airflow_provider_sai.coordination.rate_limits import EventBudget, RateLimitGate
from airflow_provider_sai.coordination.store import (
    KeySnapshot,
    LockKey,
    LockKind,
    StoreError,
    UnreadableEntryError,
    build_status_key,
)
from airflow_provider_sai.utils.concurrency import get_shared, start_task

# Passes run at the first entry's poll_interval, up to this limit, so that published heads do not expire.
MAX_PASS_INTERVAL_SECONDS = 5
# Only entries up to this position look up their business key, because a lookup can count as a message.
MAX_KEY_LOOKUP_POSITION = 20
# An active or session lock is checked after this many passes; a reservation or a screen lock, after each.
PASSES_PER_LOCK_CHECK = 4
MAX_LOCK_CHECK_INTERVAL_SECONDS = 60
# The connection is read again after this time, so that new entries see an edit to it.
SETTINGS_TTL_SECONDS = 30

get_priority = attrgetter("priority")


class QueueEntry:
    def __init__(self, args: QueueTriggerArgs, context: CoordinationContext) -> None:
        self.args, self.context, self.priority = args, context, args.priority
        #: Replaced with the result of ``MachineInventory.select_machines`` before the entry is enqueued.
        self.machine_ids = args.machine_ids
        self.result: asyncio.Future[QueueEvent] = asyncio.get_running_loop().create_future()
        #: True while a ``ReservedLock`` is being acquired for the entry.
        self.is_reserving = False

    @property
    def bucket_key(self) -> Hashable:
        args = self.args
        lists = (tuple(self.machine_ids), tuple(args.calls), tuple(args.machine_ids_with_session))
        return (*lists, args.session_lock_id, args.concurrency_group, args.can_replay)

    def get_required_calls(self, machine_id: str) -> set[RateLimitedCall]:
        has_session = machine_id in self.args.machine_ids_with_session
        return set(self.args.calls) - ({"new-session"} if has_session else set())


class QueueEntries:
    """Entries with equal requirements form a sorted bucket, so that a pass examines only its head."""

    def __init__(self) -> None:
        self._buckets: dict[Hashable, list[QueueEntry]] = {}
        self._by_owner_id: dict[str, QueueEntry] = {}

    def __len__(self) -> int:
        return len(self._by_owner_id)

    def has_owner(self, owner_id: str) -> bool:
        return owner_id in self._by_owner_id

    def add(self, entry: QueueEntry) -> bool:
        """Return whether ``entry`` is the first of its bucket."""
        self._by_owner_id[entry.args.owner_id] = entry
        bucket = self._buckets.setdefault(entry.bucket_key, [])
        bisect.insort(bucket, entry, key=get_priority)
        return bucket[0] is entry

    def remove(self, entry: QueueEntry) -> bool:
        """Return whether ``entry`` was the first of its bucket."""
        if self._by_owner_id.get(entry.args.owner_id) is entry:
            del self._by_owner_id[entry.args.owner_id]
        if entry not in (bucket := self._buckets.get(entry.bucket_key, [])):
            return False
        was_first = bucket[0] is entry
        bucket.remove(entry)
        if not bucket:
            del self._buckets[entry.bucket_key]
        return was_first

    def list_heads(self) -> list[QueueEntry]:
        """Return the first entry of each bucket that is not about to be dequeued, sorted by priority."""
        heads = (
            next((entry for entry in bucket if not (entry.is_reserving or entry.result.done())), None)
            for bucket in self._buckets.values()
        )
        return sorted(filter(None, heads), key=get_priority)

    def list_bucket(self, entry: QueueEntry) -> list[QueueEntry]:
        return list(self._buckets.get(entry.bucket_key, ()))

    def list_all(self) -> list[QueueEntry]:
        return [entry for bucket in self._buckets.values() for entry in bucket]

    def get_position(self, entry: QueueEntry) -> int:
        """Return the 1-based position among the entries that compete for one of the same machines."""
        machine_ids = set(entry.machine_ids)
        return 1 + sum(
            bisect.bisect_left(bucket, entry.priority, key=get_priority)
            for bucket in self._buckets.values()
            if bucket[0].args.session_lock_id == entry.args.session_lock_id
            and not machine_ids.isdisjoint(bucket[0].machine_ids)
        )


class MachineQueue:
    def __init__(self, budget: EventBudget) -> None:
        self.budget, self.rate_limits = budget, RateLimitGate()
        self.inventory, self.entries = MachineInventory(), QueueEntries()
        #: The store's keys at the last pass, without this queue's own, or the error of that pass.
        self.snapshot = KeySnapshot()
        self.store_error: StoreError | None = None
        #: The locks that were unreadable at their last check.
        self.lock_errors: dict[LockKey, UnreadableEntryError] = {}
        self._trackers: dict[str, MachineTracker] = {}
        self._starved_groups: set[str] = set()
        #: For each concurrency group, when one of its tasks last entered the queue.
        self._enqueued_at: dict[str, float] = {}
        self._reservation_times: deque[float] = deque(maxlen=200)
        self._publisher = QueuePublisher()
        #: Locks whose turns are polled in this process. They need no check: the poller reports their end.
        self._polled_locks: list[LockKey] = []
        self._lock_checked_at: dict[LockKey, float] = {}
        self._background_tasks: dict[Hashable, asyncio.Task[None]] = {}
        self._wakeup = asyncio.Event()
        self._scheduler_task: asyncio.Task[None] | None = None

    @property
    def seconds_per_task(self) -> float:
        """Excludes the time since the last reservation, because a blockage says nothing about throughput."""
        times = self._reservation_times
        return (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else math.inf

    def get_tracker(self, machine_id: str) -> MachineTracker:
        if machine_id not in self._trackers:
            self._trackers[machine_id] = MachineTracker(machine_id)
        return self._trackers[machine_id]

    def is_starved(self, entry: QueueEntry) -> bool:
        return entry.args.concurrency_group in self._starved_groups

    def enqueue(self, entry: QueueEntry) -> None:
        self._enqueued_at[entry.args.concurrency_group] = time.time()
        if self.entries.add(entry):
            self._wakeup.set()
        if self._scheduler_task is None:
            self._reservation_times.clear()
            self._scheduler_task = start_task(self._run_scheduler(entry.context))
        if (reason := entry.args.requeue_reason) and reason.is_unavailable:
            self._reject_unschedulable_entries()

    def dequeue(self, entry: QueueEntry, event: QueueEvent | None = None) -> None:
        if self.entries.remove(entry):
            self._wakeup.set()
        if event and not entry.result.done():
            entry.result.set_result(event)

    async def wait_until_idle(self) -> None:
        """If the queue is empty, wait until its published keys are deleted. The process can exit next."""
        if self._scheduler_task and not self.entries:
            await asyncio.wait([self._scheduler_task], timeout=MAX_PASS_INTERVAL_SECONDS)

    def apply_requeue_reason(self, args: QueueTriggerArgs) -> None:
        """Record why a task that had a machine could not submit its message."""
        self.rate_limits.end_probes(args.owner_id)
        if (reason := args.requeue_reason) and reason.call:
            self.rate_limits.block_call(reason)
        elif reason and reason.machine_id:
            tracker = self.get_tracker(reason.machine_id)
            tracker.record_rejection(args.poll_interval, is_unavailable=reason.is_unavailable)

    def register_polled_lock(self, lock: MachineLock) -> None:
        self.rate_limits.end_probes(lock.owner_id)
        self.get_tracker(lock.machine_id).record_accepted_message()
        self._polled_locks.append(lock.key)

    def unregister_polled_lock(self, lock: MachineLock, turn: Turn | None = None) -> None:
        """:param turn: The lock's turn, if it no longer uses the machine."""
        self._polled_locks.remove(lock.key)
        if turn:
            self.get_tracker(lock.machine_id).record_turn_end(turn)
            self._wakeup.set()

    # The scheduling loop.

    async def _run_scheduler(self, context: CoordinationContext) -> None:
        try:
            # An entry can be enqueued while the published keys are being deleted.
            while self.entries:
                while self.entries:
                    self._wakeup.clear()
                    first = (self.entries.list_heads() or self.entries.list_all())[0]
                    context = first.context
                    interval = min(first.args.poll_interval, MAX_PASS_INTERVAL_SECONDS)
                    await self._run_with_error_handling(self._run_pass(context, interval))
                    poll_delays = (tracker.next_poll_at - time.time() for tracker in self._trackers.values())
                    timeout = min([interval, *(delay for delay in poll_delays if delay > 0)])
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(timeout):
                            await self._wakeup.wait()
                for task in self._background_tasks.values():
                    task.cancel()
                await self._run_with_error_handling(self._publisher.delete_keys(context.store))
        finally:
            self._scheduler_task = None

    async def _run_with_error_handling(self, coroutine: Coroutine[Any, Any, None]) -> None:
        try:
            await coroutine
        except StoreError as error:
            self.store_error = error
        except Exception as error:
            # Nothing awaits the queue's own tasks, so the entries would otherwise hang without an error.
            for entry in self.entries.list_all():
                self.dequeue(entry)
                if not entry.result.done():
                    entry.result.set_exception(error)

    def _start_background_task(self, key: Hashable, coroutine: Coroutine[Any, Any, None]) -> None:
        """A slow response about one machine must not delay the other machines."""
        task = self._background_tasks[key] = start_task(self._run_with_error_handling(coroutine))
        task.add_done_callback(lambda _: (self._background_tasks.pop(key), coroutine.close()))

    async def _run_pass(self, context: CoordinationContext, interval: float) -> None:
        full_snapshot = await context.store.get_snapshot()
        self.snapshot, self.store_error = self._publisher.exclude_own_keys(full_snapshot), None
        for priority, queue_key in self.snapshot.queue_keys[:]:
            if self.entries.has_owner(priority.owner_id):  # Its trigger has moved here from a dead triggerer.
                await context.store.delete(queue_key)
                self.snapshot.queue_keys.remove((priority, queue_key))
        heads = self.entries.list_heads()
        groups = {entry.args.concurrency_group for entry in self.entries.list_all()}
        self._enqueued_at = {group: self._enqueued_at[group] for group in groups}
        self._starved_groups = await find_starved_groups(context.store, self.snapshot, self._enqueued_at)
        for head in heads:
            if head.args.session_lock_id:
                await self._refresh_session_lock(head)
        for machine_id in dict.fromkeys(machine_id for head in heads for machine_id in head.machine_ids):
            tracker, lock_keys = self.get_tracker(machine_id), self.snapshot.list_locks(machine_id)
            if any(key.kind != LockKind.SESSION for key in lock_keys):
                tracker.reset_poll_state()  # A task has found the machine idle since the last poll.
            elif machine_id not in self._background_tasks and time.time() >= tracker.next_poll_at:
                self._start_background_task(machine_id, self._assign_machine(tracker))
            for key in lock_keys:
                if self._is_lock_check_due(key, heads[0], interval):
                    self._start_background_task(key, self._check_lock(context, key))
        listed_keys = self.snapshot.lock_keys
        self._lock_checked_at = {key: at for key, at in self._lock_checked_at.items() if key in listed_keys}
        self.lock_errors = {key: error for key, error in self.lock_errors.items() if key in listed_keys}
        await self._publisher.publish_queue(context.store, full_snapshot, self._build_queue_snapshot())

    def _build_queue_snapshot(self) -> QueueSnapshot:
        heads: list[QueueHead] = []
        covered: set[tuple[str, str | None, RateLimitedCall | None]] = set()
        for entry in self.entries.list_heads():
            lock_id = entry.args.session_lock_id
            call = self.rate_limits.find_blocked_call(set(entry.args.calls))
            machine_ids = [
                machine_id
                for machine_id in entry.machine_ids
                if covered.isdisjoint({(machine_id, lock_id, None), (machine_id, lock_id, call)})
                and self._can_use_machine(entry, tracker := self.get_tracker(machine_id))
                and not tracker.is_unreachable
            ]
            covered.update((machine_id, lock_id, call) for machine_id in machine_ids)
            if machine_ids:
                head = QueueHead(
                    priority=entry.priority,
                    machine_ids=machine_ids,
                    session_lock_id=lock_id,
                    blocked_by=call,
                    blocked_until=self.rate_limits.get_blocked_until(call) if call else 0,
                    task=entry.args.task,
                )
                heads.append(head)
        external_turns = {
            machine_id: tracker.pending_approval is not None
            for machine_id, tracker in self._trackers.items()
            if tracker.busy_session_id
        }
        return QueueSnapshot(entry_count=len(self.entries), heads=heads, external_turns=external_turns)

    # Existing locks.

    async def _refresh_session_lock(self, head: QueueEntry) -> None:
        """A session lock is not idle while one of its tasks is queued. If it is lost, resume those tasks."""
        store, machine_id = head.context.store, head.machine_ids[0]
        if self.snapshot.get_session_lock_id(machine_id) != head.args.session_lock_id:
            for entry in self.entries.list_bucket(head):
                self.dequeue(entry, Wakeup())
        elif len(self.snapshot.list_locks(machine_id)) == 1 and not self.is_starved(head):
            key = build_status_key(machine_id)
            with contextlib.suppress(UnreadableEntryError):
                status = await store.read(key, MachineStatus) or MachineStatus()
                status.used_at = time.time()
                await store.write(key, status)

    def _is_lock_check_due(self, key: LockKey, first: QueueEntry, pass_interval: float) -> bool:
        if key in self._polled_locks or key in self._background_tasks:
            self._lock_checked_at[key] = time.time()
            return False
        # A queue checks less often for each peer queue that precedes it.
        preceding_count = sum(priority < first.priority for priority, _ in self.snapshot.queue_keys)
        pass_count = 1 if key.kind in (LockKind.RESERVED, LockKind.LIVE_SCREEN) else PASSES_PER_LOCK_CHECK
        interval = min(pass_interval * (1 + preceding_count) * pass_count, MAX_LOCK_CHECK_INTERVAL_SECONDS)
        return time.time() >= self._lock_checked_at.setdefault(key, time.time()) + interval

    async def _check_lock(self, context: CoordinationContext, key: LockKey) -> None:
        self._lock_checked_at[key] = time.time()
        try:
            await check_lock(context, key, self.snapshot)
            self.lock_errors.pop(key, None)
        except UnreadableEntryError as error:
            self.lock_errors[key] = error

    # Assignment of machines to entries.

    async def _assign_machine(self, tracker: MachineTracker) -> None:
        if (entry := await self._find_next_entry(tracker)) is None:
            return
        context, machine_id = entry.context, tracker.machine_id
        with contextlib.suppress(SaiError):
            if await self.inventory.check_offline(context.client, machine_id):
                tracker.next_poll_at = time.time() + ONLINE_STATUS_TTL_SECONDS
                self._reject_offline_entries()
                return
        tracker.apply_status(await context.locks.get_machine_status(machine_id, self.snapshot))
        busy_count = sum(other.busy_session_id is not None for other in self._trackers.values())
        max_interval = self.budget.get_max_busy_check_interval(busy_count)
        if reservation := await tracker.poll_availability(
            context.client, self.budget, entry.args.poll_interval, max_interval
        ):
            # Entries can be added or removed during the poll.
            if entry := await self._find_next_entry(tracker):
                await self._reserve_machine(reservation, entry)
        elif tracker.pending_approval and (entry := self._find_replay_candidate(machine_id)):
            reservation = MachineReservation(machine_id=machine_id, is_replay_only=True)
            self.dequeue(entry, MachineReserved(reservation=reservation))

    async def _find_next_entry(self, tracker: MachineTracker) -> QueueEntry | None:
        """Return the next entry for a machine, or None if there is none or it is in a peer queue."""
        machine_id = tracker.machine_id
        session_lock_id = self.snapshot.get_session_lock_id(machine_id)
        # Each Dag run has a head. A peer that precedes one also precedes all later ones with the same calls.
        preceded_calls: list[set[RateLimitedCall]] = []
        for head in self.entries.list_heads():
            calls = head.get_required_calls(machine_id)
            if (
                head.args.session_lock_id != session_lock_id
                or not self._can_use_machine(head, tracker)
                or self.rate_limits.find_blocked_call(calls)
                or calls in preceded_calls
            ):
                continue
            if peer_head := await find_preceding_head(
                head.context.store, self.snapshot, machine_id, head.priority, calls, session_lock_id
            ):
                # Adopt the peer's rate limit, which applies to the whole account. Otherwise this queue
                # would publish its head as unblocked, and that head would block all later entries.
                until = max(peer_head.blocked_until, time.time() + MAX_PASS_INTERVAL_SECONDS)
                self.rate_limits.block_call(RequeueReason(call=peer_head.blocked_by, until=until))
                preceded_calls.append(calls)
                continue
            if head not in self.entries.list_heads():  # It was dequeued or got another machine meanwhile.
                return await self._find_next_entry(tracker)
            return head
        return None

    def _can_use_machine(self, entry: QueueEntry, tracker: MachineTracker) -> bool:
        if tracker.machine_id not in entry.machine_ids or self.is_starved(entry):
            return False
        return not tracker.is_in_cooldown or all(
            self.get_tracker(machine_id).is_in_cooldown or self.inventory.is_offline(machine_id)
            for machine_id in entry.machine_ids
        )

    def _find_replay_candidate(self, machine_id: str) -> QueueEntry | None:
        """Return an entry whose business key can identify the turn that awaits an approval on the machine."""
        for head in self.entries.list_heads():
            if (
                head.args.can_replay
                and machine_id in head.machine_ids
                and all(self.get_tracker(other_id).pending_approval for other_id in head.machine_ids)
                and self.entries.get_position(head) <= MAX_KEY_LOOKUP_POSITION
            ):
                return head
        return None

    async def _reserve_machine(self, reservation: MachineReservation, entry: QueueEntry) -> None:
        args, now = entry.args, time.time()
        assert args.task
        reservation.expires_at, entry.is_reserving = now + args.reservation_seconds, True
        self.rate_limits.start_probes(args.owner_id, entry.get_required_calls(reservation.machine_id))
        lock = ReservedLock(
            machine_id=reservation.machine_id,
            owner_id=args.owner_id,
            task=args.task,
            conn_id=entry.context.conn_id,
            written_at=now,
            deadline=reservation.expires_at,
            session_lock_id=args.session_lock_id,
            schedule_timeout=args.schedule_timeout,
            concurrency_group=args.concurrency_group,
        )
        try:
            if await entry.context.locks.acquire(lock):
                self.snapshot.lock_keys.append(lock.key)
                self._reservation_times.append(time.time())
                self.dequeue(entry, MachineReserved(reservation=reservation))
        finally:
            entry.is_reserving = False

    def _reject_offline_entries(self) -> None:
        for entry in self.entries.list_all():
            if error := self.inventory.get_offline_error(entry.machine_ids):
                self.dequeue(entry, QueueRejected(reason=error.reason, message=error.message))

    def _reject_unschedulable_entries(self) -> None:
        """Reject each entry whose online machines all reject messages persistently."""
        for entry in self.entries.list_all():
            online_ids = [
                machine_id for machine_id in entry.machine_ids if not self.inventory.is_offline(machine_id)
            ]
            if online_ids and all(self.get_tracker(machine_id).is_unavailable for machine_id in online_ids):
                message = (
                    f"machine_id={', '.join(online_ids)!r} rejects every message: machine_unavailable. "
                    "Check the machine in Sai's app."
                )
                self.dequeue(entry, QueueRejected(reason="machine_unavailable", message=message))


async def get_queue(context: ClientContext) -> MachineQueue:
    """Return the account's queue in this process. Connections with the same API key share one."""
    settings = await context.client.get_settings(SETTINGS_TTL_SECONDS)
    per_hour = settings.extras.events_per_hour
    queue = get_shared(
        (MachineQueue, settings.base_url, settings.api_key), lambda: MachineQueue(EventBudget(per_hour))
    )
    queue.budget.per_hour = per_hour
    return queue
