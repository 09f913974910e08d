"""
Clean up an orphaned lock: abort its turn, and then delete it.

Any process can do this at any time. A failed attempt is recorded in the lock, and the next attempt continues.
"""

import asyncio
import contextlib
import math
import time

from airflow_provider_sai.client import errors
from airflow_provider_sai.client.client import ClientContext, compute_backoff
from airflow_provider_sai.client.models import Turn
from airflow_provider_sai.coordination.abort import (
    AbortAction,
    abort_once,
    format_api_error,
    is_owned_turn,
    select_abort_action,
)
from airflow_provider_sai.coordination.history import record_orphaned_turn
from airflow_provider_sai.coordination.lock_manager import CoordinationContext, LockChangedError, LockManager
from airflow_provider_sai.coordination.locks import (
    ActiveLock,
    LockAction,
    MachineLock,
    ReservedLock,
    ScreenLock,
)
from airflow_provider_sai.coordination.peer_queues import StarvedTask
from airflow_provider_sai.coordination.receipts import record_abort_reason
from airflow_provider_sai.coordination.screens import revoke_links
from airflow_provider_sai.coordination.store import (
    KeySnapshot,
    LockKey,
    LockKind,
    StoreError,
    build_starvation_key,
)
from airflow_provider_sai.utils.text import format_log_line

# The delay between attempts. At the maximum, one turn that ignores aborts uses 12 of the 20 hourly aborts.
MIN_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS = 5, 300
# Other processes skip a lock for this long after its cleanup has started.
ATTEMPT_TIMEOUT_SECONDS = 40
# The cleanup command starts no attempt after this time. Locks that become due later wait for its next run.
COMMAND_DURATION_SECONDS = 20
# A POST /message without a response is considered undelivered after this time.
MAX_DELIVERY_DELAY_SECONDS = 60
MAX_UNANSWERED_LOOKUPS = 2


async def check_lock(context: CoordinationContext, key: LockKey, snapshot: KeySnapshot) -> None:
    """Clean up the lock if it is orphaned, or release it if its turn has ended while nothing polled it."""
    if (lock := await context.locks.read(key)) and time.time() >= lock.next_cleanup_at:
        await clean_up_lock(context, lock, await context.locks.evaluate(lock, snapshot))


async def clean_up_orphaned_locks(context: CoordinationContext) -> list[MachineLock]:
    """Make a few attempts for each orphaned lock, and return the locks that remain."""
    deadline = time.time() + COMMAND_DURATION_SECONDS
    while True:
        snapshot = await context.store.get_snapshot()
        due_at = {lock.key: lock.next_cleanup_at for lock in await context.locks.list_orphaned(snapshot)}
        # An error on one lock must not end the process while another lock's abort is in progress.
        checks = (check_lock(context, key, snapshot) for key in due_at)
        for error in await asyncio.gather(*checks, return_exceptions=True):
            if isinstance(error, StoreError):
                context.log.warning("%s", error)
            elif error:
                raise error
        remaining = await context.locks.list_orphaned(await context.store.get_snapshot())
        skipped = [lock for lock in remaining if due_at.get(lock.key) == lock.next_cleanup_at <= time.time()]
        next_at = min((lock.next_cleanup_at for lock in remaining if lock not in skipped), default=math.inf)
        if max(next_at, time.time()) > deadline:
            return remaining
        await asyncio.sleep(next_at - time.time())


async def clean_up_lock(context: CoordinationContext, lock: MachineLock, action: LockAction) -> None:
    """Apply ``action``, unless the lock has changed since it was evaluated."""
    locks = context.locks
    with contextlib.suppress(LockChangedError):
        match lock, action:
            case ScreenLock() as screen, _:
                if action is not LockAction.KEEP and (sai := await _select_connection(context, screen)):
                    await locks.require_unchanged(screen)
                    await revoke_links(sai, locks, screen)
            case _, LockAction.DELETE | LockAction.MARK_STARVED:
                await locks.require_unchanged(lock)
                if isinstance(lock, ReservedLock) and action is LockAction.MARK_STARVED:
                    starved_task = StarvedTask(**lock.task.model_dump(), reserved_at=lock.written_at)
                    await context.store.write(build_starvation_key(lock.concurrency_group), starved_task)
                await locks.discard(lock.key)
            case ActiveLock(is_submitted=True) as active, _:
                if sai := await _select_connection(context, active):
                    await _TurnCleanup(sai, locks, active, action).run()


async def _select_connection(context: CoordinationContext, lock: MachineLock) -> ClientContext | None:
    """
    Use the lock's connection or, if that no longer works, the connection of ``context``.

    With neither, only the error is stored, and the lock stays due for a process that has the connection.
    """
    if lock.conn_id == context.conn_id:
        return context
    client = context.get_client(lock.conn_id)
    try:
        await client.get_auth()
    except (errors.SaiConfigError, errors.SaiAuthError) as error:
        if context.conn_id:
            return context
        updated = lock.model_copy()
        updated.cleanup_error = _describe_error(lock, error)
        task_name = lock.task.display_name
        context.log.warning("This process can't abort the turn of %s. %s", task_name, updated.cleanup_error)
        await context.locks.replace(lock, updated)
        return None
    except errors.SaiApiError:
        pass  # The cleanup gets the same error, and records it.
    return ClientContext(lock.conn_id, client, context.log)


def _describe_error(lock: MachineLock, error: errors.SaiError) -> str:
    message = format_log_line(format_api_error(error, None), 300)
    if isinstance(error, errors.SaiConfigError | errors.SaiAuthError | errors.SaiForbiddenError):
        return f"{message} Fix the connection {lock.conn_id!r}, then run: airflow sai sweep"
    return message


class _TurnCleanup:
    """One attempt on an active lock with a submitted message. With ``KEEP``, it releases but never aborts."""

    def __init__(self, sai: ClientContext, locks: LockManager, lock: ActiveLock, action: LockAction) -> None:
        self._sai, self._locks, self._action = sai, locks, action
        self._should_abort = action is not LockAction.KEEP
        self._stored_lock, self._lock = lock, lock.model_copy()
        self._delivery_deadline = lock.written_at + MAX_DELIVERY_DELAY_SECONDS

    async def run(self) -> None:
        lock = self._lock
        if self._should_abort:
            lock.next_cleanup_at = time.time() + ATTEMPT_TIMEOUT_SECONDS
            await self._save_lock()
        elif not lock.turn_id and time.time() < self._delivery_deadline:
            return
        turn, api_error = None, None
        try:
            turn, can_abort_session = await self._find_turn()
            is_conditional = self._action is LockAction.ABORT_IF_AWAITING_APPROVAL
            if turn and is_conditional and turn.status != "needs_input":
                lock.answer_deadline, lock.next_cleanup_at = None, 0
                await self._save_lock()
                return
            can_release = await (self._end_turn(turn) if turn else self._end_session(can_abort_session))
        except errors.SaiError as error:
            can_release, api_error = errors.is_turn_not_found(error), error
        if can_release:
            await self._locks.require_unchanged(lock)
            await self._locks.release(lock, turn.reason_code if turn else None)
        elif self._should_abort:
            await self._schedule_retry(turn, api_error)
        elif turn and not lock.turn_id:
            lock.turn_id, lock.is_owned, lock.encrypted_key = turn.turn_id, True, None
            await self._save_lock()

    async def _find_turn(self) -> tuple[Turn | None, bool]:
        """
        After a POST without a response, the idempotency key still identifies the turn, if there is one.

        :return: The turn, and whether a lookup is impossible, so that only the session identifies the work.
        """
        sai, lock = self._sai, self._lock
        if lock.turn_id:
            return await sai.call(sai.client.get_turn, lock.turn_id), False
        if lock.encrypted_key:
            await sai.client.get_settings()  # Loads the API key.
        if (key := lock.get_idempotency_key(sai.client.api_key)) is None:
            return None, True
        try:
            turn = await sai.look_up_key(key)
        except errors.SaiApiError as error:
            if lock.own_session_id is None:
                raise
            # An abort can't be undone, so a busy session waits for a lookup that can still succeed. But if
            # responses keep getting lost, the same happened to the submission, and the turn is owned.
            are_responses_lost = error.status is None and lock.cleanup_attempts >= MAX_UNANSWERED_LOOKUPS
            should_retry = isinstance(error, errors.TRANSIENT_ERRORS) and not are_responses_lost
            if should_retry and (await sai.call(sai.client.get_events, lock.own_session_id)).busy:
                raise
            return None, not should_retry
        return (turn if turn and lock.matches_turn(turn) else None), False

    async def _end_turn(self, turn: Turn) -> bool:
        """Abort ``turn`` once, if the action requires it. Return whether the lock can be released."""
        sai, lock = self._sai, self._lock
        if self._should_abort and turn.working and lock.key_number is None:
            await self._record_abort_reason(turn)
        is_owned = lock.is_owned or lock.turn_id is None
        abort_action = select_abort_action(turn, is_owned, lock.own_session_id)
        if abort_action is AbortAction.ABORT and self._should_abort:
            if (turn := await abort_once(sai, turn)).working:
                return False
            sai.log.info("The orphaned turn %s of %s is aborted.", turn.turn_id, lock.task.display_name)
        elif turn.working:
            return abort_action is AbortAction.NONE
        elif lock.is_needed_after(turn):
            if not self._should_abort:
                return False
            if lock.is_kept_for_download and turn.status != "failed":
                with contextlib.suppress(errors.SaiError):  # Sai also ends an unused lease by itself.
                    await sai.client.close_control(lock.machine_id)
        if is_owned_turn(turn, is_owned, lock.own_session_id):
            await record_orphaned_turn(sai, self._locks.store, lock, turn)
        return True

    async def _record_abort_reason(self, turn: Turn) -> None:
        if self._action is LockAction.ABORT_IF_AWAITING_APPROVAL:
            await record_abort_reason(self._locks.store, turn.turn_id, "approval_timeout")
        elif time.time() > (self._lock.deadline or math.inf):
            await record_abort_reason(self._locks.store, turn.turn_id, "timeout")

    async def _end_session(self, can_abort: bool) -> bool:
        """
        Like ``_end_turn``, if no turn is known.

        :param can_abort: Whether a turn in ``own_session_id`` counts as the task's turn.
        """
        sai, lock, session_id = self._sai, self._lock, self._lock.own_session_id
        if can_abort and session_id and (await sai.call(sai.client.get_events, session_id)).busy:
            # The tasks of a SaiSession share a session, so the turn can belong to another active lock.
            keys = (await self._locks.store.get_snapshot()).list_locks(lock.machine_id)
            is_only_lock = [key for key in keys if key.kind == LockKind.ACTIVE] == [lock.key]
            return self._should_abort and is_only_lock and (await sai.client.abort(session_id)).aborted
        # A turn may have ended unobserved, and still need a download or a manual takeover.
        is_needed = not self._should_abort and (lock.is_kept_for_download or lock.offers_screen)
        return not is_needed and time.time() > self._delivery_deadline

    async def _schedule_retry(self, turn: Turn | None, error: errors.SaiError | None) -> None:
        lock = self._lock
        # An abort would miss an undelivered message, so such a turn is polled without backoff.
        lock.cleanup_attempts += turn is None or turn.session_id is not None
        attempts = max(1, lock.cleanup_attempts)
        delay = compute_backoff(attempts, MIN_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS, error)
        lock.next_cleanup_at = time.time() + delay
        if error is None and time.time() < self._delivery_deadline:
            lock.next_cleanup_at = min(lock.next_cleanup_at, self._delivery_deadline)
        lock.cleanup_error = _describe_error(lock, error) if error else None
        message = f"The turn of {lock.task.display_name} is not aborted yet, and the cleanup will be retried."
        self._sai.log.warning("%s", f"{message} {lock.cleanup_error}" if error else message)
        await self._save_lock()

    async def _save_lock(self) -> None:
        await self._locks.replace(self._stored_lock, self._lock)
        self._stored_lock = self._lock.model_copy()
