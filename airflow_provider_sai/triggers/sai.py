"""
The triggers. Airflow stores their class paths and kwargs, so both must stay readable by later releases.

Airflow also calls ``on_kill`` for tasks that are not stopped: when a user answers an approval, and on 3.3
when a trigger moves to another triggerer. Orphan cleanup handles whatever ``on_kill`` misses.
"""

import abc
import asyncio
import math
import time
from collections.abc import AsyncIterator, Coroutine
from datetime import timedelta
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_sai import migrations, version_compat
from airflow_provider_sai._airflow import database, runtime, xcom
from airflow_provider_sai.coordination.abort import abort_turn
from airflow_provider_sai.coordination.cleanup import check_lock, clean_up_lock
from airflow_provider_sai.coordination.events import (
    EVENT_VERSION,
    TRIGGER_VERSION,
    AbortAttempted,
    QueueTriggerArgs,
    ResumeEvent,
    ScreenTriggerArgs,
    TakeoverAnswered,
    TriggerArgs,
    TurnTriggerArgs,
    has_approval_closed,
)
from airflow_provider_sai.coordination.lock_manager import CoordinationContext
from airflow_provider_sai.coordination.locks import LockAction
from airflow_provider_sai.coordination.queue_wait import wait_for_machine
from airflow_provider_sai.coordination.screens import close_screen, wait_for_takeover
from airflow_provider_sai.coordination.store import CoordinationStore, LockKind, run_best_effort
from airflow_provider_sai.execution.forms import CLOSE_MESSAGES
from airflow_provider_sai.execution.poller import poll_turn
from airflow_provider_sai.hooks.sai import SaiHook, get_shared_client
from airflow_provider_sai.utils.concurrency import start_task

# Airflow gives on_kill 30 s. The work continues after that, but its log lines are lost.
ON_KILL_TIMEOUT_SECONDS = 25
_ACTIVE_STATES = ("scheduled", "queued", "running", "deferred")
_MARKED_STATES = ("failed", "success", "skipped")
_STOPPED_MESSAGE = "Closed: the task was stopped"


class _SaiTrigger(BaseTrigger):
    args: TriggerArgs

    def __init__(self, sai_conn_id: str, version: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if version > TRIGGER_VERSION:
            raise ValueError("A newer airflow-provider-sai wrote this trigger. Upgrade the triggerer.")
        self.sai_conn_id = sai_conn_id

    def serialize(self) -> tuple[str, dict[str, Any]]:
        class_path = f"{type(self).__module__}.{type(self).__name__}"
        kwargs = {"version": TRIGGER_VERSION, "sai_conn_id": self.sai_conn_id, **self.args.model_dump()}
        return class_path, kwargs

    async def run(self) -> AsyncIterator[TriggerEvent]:
        not_before = time.time() + version_compat.MIN_DEFERRAL_SECONDS
        await self._close_form(self.args.form_close_reason)
        event = await self._wait_for_event()
        event.owner_id = self.args.owner_id
        if self.task_instance:
            await asyncio.sleep(not_before - time.time())
        payload = {"version": EVENT_VERSION} | event.model_dump(mode="json", exclude_none=True)
        yield TriggerEvent(payload)  # type: ignore[no-untyped-call]

    @abc.abstractmethod
    async def _wait_for_event(self) -> ResumeEvent: ...

    async def _close_form(self, reason: str | None) -> None:
        if reason and self.task_instance:
            await asyncio.to_thread(runtime.close_required_action, self.task_instance, reason)

    def _build_context(self) -> CoordinationContext:
        client, store = get_shared_client(self.sai_conn_id), CoordinationStore(database)
        return CoordinationContext(self.sai_conn_id, client, self.log, store, get_shared_client)


class SaiTurnTrigger(_SaiTrigger):
    """
    Polls a turn until it ends. The event has its ``turn_id`` and ``status``, but never its output.

    With only the arguments below, it only observes. The operator also passes the other fields of
    ``TurnTriggerArgs``, which make it enforce deadlines and abort the turn.

    :param turn_id: The turn to poll.
    :param sai_conn_id: A connection of type ``sai``.
    :param poll_interval: Seconds or a timedelta.
    """

    args: TurnTriggerArgs

    def __init__(
        self,
        turn_id: str,
        sai_conn_id: str = SaiHook.default_conn_name,
        poll_interval: float | timedelta = 3,
        *,
        version: int = TRIGGER_VERSION,
        **kwargs: Any,
    ) -> None:
        super().__init__(sai_conn_id, version)
        seconds = poll_interval.total_seconds() if isinstance(poll_interval, timedelta) else poll_interval
        self.args = TurnTriggerArgs(turn_id=turn_id, poll_interval=seconds, **kwargs)

    async def _wait_for_event(self) -> ResumeEvent:
        context = self._build_context()
        if self.args.lock is None and self.args.can_be_owned and self.task_instance:
            task = database.build_task_ref(self.task_instance).model_dump()
            kwargs = migrations.add_turn_trigger_lock(self.args.model_dump(), task, self.sai_conn_id)
            self.args = TurnTriggerArgs(**kwargs)
        if self.args.lock:
            await context.locks.renew(self.args.lock)  # The worker's write may have failed.
        event = await poll_turn(context, self.args)
        is_timed_out = isinstance(event, AbortAttempted) or time.time() >= (self.args.resume_at or math.inf)
        if self.args.approval_id and (has_approval_closed(event) or is_timed_out):
            # Now, since the task may end without another trigger.
            await self._close_form(CLOSE_MESSAGES["unanswered" if is_timed_out else "closed_elsewhere"])
        return event

    async def on_kill(self) -> None:
        if self.args.can_be_owned:
            await _run_shielded(self._abort_if_stopped())

    async def _abort_if_stopped(self) -> None:
        args, context = self.args, self._build_context()
        try:
            state, turn_id = await asyncio.to_thread(self._read_task_state)
        except Exception:
            self.log.warning("If the task was stopped, orphan cleanup aborts turn %s.", args.turn_id)
            return
        # A cleared task is soon active again, but Airflow has deleted its XComs.
        if state == "up_for_retry" or (state in _ACTIVE_STATES and turn_id == args.turn_id):
            return
        await abort_turn(context, args)
        if args.approval_id and state in _MARKED_STATES:
            await self._close_form(_STOPPED_MESSAGE)
        if args.lock:
            await run_best_effort(clean_up_lock(context, args.lock, LockAction.KEEP))

    def _read_task_state(self) -> tuple[str | None, str | None]:
        """Return the task instance's state, and the turn id in its XCom."""
        if self.task_instance is None:
            return None, None
        state = database.get_task_status(database.build_task_ref(self.task_instance)).state
        return state, xcom.read_xcom(self.task_instance, "sai_turn_id") if state in _ACTIVE_STATES else None


class SaiQueueTrigger(_SaiTrigger):
    """Waits in the queue for a machine. Takes the fields of ``QueueTriggerArgs``."""

    args: QueueTriggerArgs

    def __init__(self, sai_conn_id: str, *, version: int = TRIGGER_VERSION, **kwargs: Any) -> None:
        super().__init__(sai_conn_id, version)
        self.args = QueueTriggerArgs(**kwargs)

    async def _wait_for_event(self) -> ResumeEvent:
        # Under dag.test() there is no triggerer, and a trigger has no task instance.
        if self.task_instance is None:
            return await wait_for_machine(self._build_context(), self.args)
        if self.args.task is None:
            task = database.build_task_ref(self.task_instance).model_dump()
            self.args = QueueTriggerArgs(**migrations.add_queue_trigger_task(self.args.model_dump(), task))
        max_queued_triggers = max(1, database.get_triggerer_capacity() // 2)
        return await wait_for_machine(self._build_context(), self.args, max_queued_triggers)


class SaiScreenTrigger(_SaiTrigger):
    """Waits for the answer to a manual takeover. Takes the fields of ``ScreenTriggerArgs``."""

    args: ScreenTriggerArgs

    def __init__(self, sai_conn_id: str, *, version: int = TRIGGER_VERSION, **kwargs: Any) -> None:
        super().__init__(sai_conn_id, version)
        self.args = ScreenTriggerArgs(**kwargs)

    async def _wait_for_event(self) -> ResumeEvent:
        event = await wait_for_takeover(self._build_context(), self.args)
        if isinstance(event, TakeoverAnswered):
            await self._close_form(CLOSE_MESSAGES["closed_elsewhere"])
        elif time.time() >= self.args.deadline:
            await self._close_form(CLOSE_MESSAGES["unanswered"])
        return event

    async def on_kill(self) -> None:
        await _run_shielded(run_best_effort(self._revoke_links()))

    async def _revoke_links(self) -> None:
        """Revoke the links after an answer or a stop, without waiting for a worker."""
        context, lock = self._build_context(), self.args.lock
        if (state := (await context.store.get_task_status(lock.task)).state) in ("deferred", "running"):
            return  # The trigger has moved, or a worker has taken over.
        await close_screen(context, lock.key)
        await check_lock(context, lock.key._replace(kind=LockKind.ACTIVE), await context.store.get_snapshot())
        if state in _MARKED_STATES:
            await self._close_form(_STOPPED_MESSAGE)


async def _run_shielded(coroutine: Coroutine[Any, Any, object]) -> None:
    """Airflow 3.3 cancels ``on_kill`` after a second, so the work runs in its own asyncio task."""
    await asyncio.wait([start_task(coroutine, keep_context=True)], timeout=ON_KILL_TIMEOUT_SECONDS)


_TRIGGER_TYPES: dict[type, type[_SaiTrigger]] = {
    TurnTriggerArgs: SaiTurnTrigger,
    QueueTriggerArgs: SaiQueueTrigger,
    ScreenTriggerArgs: SaiScreenTrigger,
}


def build_trigger(args: TriggerArgs, sai_conn_id: str) -> BaseTrigger:
    return _TRIGGER_TYPES[type(args)](sai_conn_id=sai_conn_id, **args.model_dump())
