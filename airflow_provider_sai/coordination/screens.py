"""
Create and revoke live links to a machine's screen.

A link controls the machine for 30 minutes, so each is covered by a ``ScreenLock``. That lock blocks other
tasks, and orphan cleanup retries the revocation until Sai has confirmed it.
"""

import asyncio
import contextlib
import time
from typing import Literal

from airflow_provider_sai.client import errors
from airflow_provider_sai.client.client import ClientContext, compute_backoff
from airflow_provider_sai.coordination.events import ScreenTriggerArgs, TakeoverAnswered, Wakeup
from airflow_provider_sai.coordination.lock_manager import CoordinationContext, LockManager
from airflow_provider_sai.coordination.locks import ActiveLock, LockAction, ScreenLock
from airflow_provider_sai.coordination.store import LockKey, LockKind, StoreError
from airflow_provider_sai.utils.text import format_log_line

LINK_LIFETIME_SECONDS = 1800
MIN_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS = 5, 120


class ScreenClosedError(errors.SaiError):
    """The task no longer accepts a live link or an answer."""


async def create_live_link(context: CoordinationContext, screen: ScreenLock) -> str:
    """Return a new live link under a stored screen lock. Never log or store it."""
    await _require_open(context.locks, screen.key)
    url = (await context.call(context.client.live_screen, screen.machine_id)).live_url
    # A link that was created during a revocation may still be valid, so it must not be returned.
    await _require_open(context.locks, screen.key)
    scheme = (await context.client.get_settings()).base_url.scheme
    if not (url and url.startswith(("https://", f"{scheme}://"))):
        raise errors.SaiApiError("This Sai server returns no live link. Open the screen in Sai's app.")
    return url


async def create_watch_link(context: CoordinationContext, lock: ActiveLock) -> str:
    """Return a live link that is revoked when the turn no longer uses the machine."""
    screen = ScreenLock.from_active_lock(lock, time.time())
    if await context.locks.read_screen_lock(screen.key) is None and not await context.locks.acquire(screen):
        raise ScreenClosedError("The task no longer has a lock on the machine.")
    return await create_live_link(context, screen)


async def find_takeover_lock(locks: LockManager, task_hash: str) -> ScreenLock:
    """Return the screen lock of a task that awaits a manual takeover."""
    keys = (await locks.store.get_snapshot()).list_task_locks(task_hash, LockKind.LIVE_SCREEN)
    screen = await _require_open(locks, keys[0] if keys else None)
    state = (await locks.store.get_task_status(screen.task)).state
    if screen.answer_deadline is None or state not in ("deferred", "running"):
        raise ScreenClosedError("This task is not waiting for a manual takeover.")
    return screen


async def answer_takeover(
    locks: LockManager, screen: ScreenLock, answer: Literal["yes", "no"], answered_by: str
) -> None:
    """Answer without the task's Required Action. ``wait_for_takeover`` reads the answer from the lock."""
    screen.answer, screen.answered_by = answer, answered_by
    await locks.write(screen)


async def wait_for_takeover(
    context: CoordinationContext, args: ScreenTriggerArgs
) -> TakeoverAnswered | Wakeup:
    """Return after an answer or at the deadline, with the links revoked."""
    while (remaining_seconds := args.deadline - time.time()) > 0:
        with contextlib.suppress(StoreError):
            screen = await context.locks.read_screen_lock(args.lock.key)
            if screen is None or not screen.is_open(time.time()):
                break
        await asyncio.sleep(min(remaining_seconds, args.poll_interval))
    screen = await close_screen(context, args.lock.key)
    if screen is None or screen.answer is None:
        return Wakeup(at=time.time())
    return TakeoverAnswered(at=time.time(), answer=screen.answer, answered_by=screen.answered_by)


async def close_screen(context: CoordinationContext, key: LockKey) -> ScreenLock | None:
    """Revoke the links of a screen lock, if it exists, and return it. After an error, cleanup continues."""
    screen = None
    with contextlib.suppress(StoreError):
        if screen := await context.locks.read_screen_lock(key):
            await revoke_links(context, context.locks, screen)
    return screen


async def revoke_links(context: ClientContext, locks: LockManager, screen: ScreenLock) -> None:
    if screen.deadline is None:
        screen.deadline = time.time() + LINK_LIFETIME_SECONDS
        await locks.write(screen)
    try:
        await context.call(context.client.revoke_live_screen, screen.machine_id)
        context.log.info("The live links to machine %s are revoked.", screen.machine_id)
    except errors.SaiError as error:
        if time.time() < screen.deadline and not isinstance(error, errors.SaiNotFoundError):
            context.log.warning("The live links are not revoked yet. Retrying. %s", format_log_line(error))
            screen.cleanup_attempts += 1
            attempts = screen.cleanup_attempts
            delay = compute_backoff(attempts, MIN_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS, error)
            screen.next_cleanup_at = min(time.time() + delay, screen.deadline)
            await locks.write(screen)
            return
    await locks.discard(screen.key)


async def _require_open(locks: LockManager, key: LockKey | None) -> ScreenLock:
    screen = await locks.read_screen_lock(key) if key else None
    if screen and screen.is_open(time.time()):
        action = await locks.evaluate(screen, await locks.store.get_snapshot())
        if action is LockAction.KEEP:
            return screen
    raise ScreenClosedError("The live screen is closed. The task has continued, or was already answered.")
