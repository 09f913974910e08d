"""
Abort one turn, and no other.

``POST /abort`` identifies only a session, and misses a message that is not delivered yet. So the turn is read
before each abort, and counts as aborted only when its record is final.
"""

import asyncio
import enum
import shlex
import time
from collections.abc import Awaitable, Callable, Sequence

from airflow_provider_sai.client.client import ClientContext, compute_backoff
from airflow_provider_sai.client.errors import SaiApiError, SaiError, SaiUnavailableError, is_turn_not_found
from airflow_provider_sai.client.models import Turn
from airflow_provider_sai.coordination.events import TurnTriggerArgs
from airflow_provider_sai.coordination.lock_manager import CoordinationContext
from airflow_provider_sai.coordination.receipts import record_abort_reason
from airflow_provider_sai.utils.concurrency import start_task_once
from airflow_provider_sai.utils.text import format_log_line

#: How long a task tries to abort its turn. After that, orphan cleanup continues.
ABORT_TIMEOUT_SECONDS = 45
# An account has 20 aborts an hour. A rejected abort is not counted here, but increases the delay.
MAX_ABORT_COUNT = 5
ABORT_EFFECT_SECONDS = 10
# A transient error is logged only after this time. It is short, since a killed worker has only seconds left.
WARNING_DELAY_SECONDS = 2

CLEANUP_CONTINUES = "Airflow keeps trying to abort it."

type Callback = Callable[[], Awaitable[None]]


class AbortAction(enum.Enum):
    #: The turn no longer works, or it is not owned.
    NONE = enum.auto()
    #: The message has no session yet, so an abort would miss it.
    AWAIT_DELIVERY = enum.auto()
    ABORT = enum.auto()


def is_owned_turn(turn: Turn | None, is_owned: bool, own_session_id: str | None) -> bool:
    """
    Whether a task may abort ``turn``.

    :param is_owned: The task is known to have started the turn, or has generated its idempotency key.
    :param own_session_id: A session that the task created. Any turn in it is owned.
    """
    return is_owned or bool(turn and own_session_id and turn.session_id == own_session_id)


def select_abort_action(turn: Turn, is_owned: bool, own_session_id: str | None) -> AbortAction:
    if not turn.working or (turn.session_id and not is_owned_turn(turn, is_owned, own_session_id)):
        return AbortAction.NONE
    return AbortAction.ABORT if turn.session_id else AbortAction.AWAIT_DELIVERY


async def abort_turn_with_reason(
    context: CoordinationContext, args: TurnTriggerArgs, reason: str | None = None
) -> None:
    """Like ``abort_turn``, but first write ``reason``, by default ``args.abort_reason``, to the receipt."""

    async def store_reason() -> None:
        if args.abort_reason:
            await record_abort_reason(context.store, args.turn_id, reason or args.abort_reason)

    await abort_turn(context, args, store_reason)


async def abort_turn(
    context: ClientContext, args: TurnTriggerArgs, before_abort: Callback | None = None
) -> None:
    """Abort the turn if it is owned. Returns within ``ABORT_TIMEOUT_SECONDS``, and continues if cancelled."""
    if args.can_be_owned:
        task = start_task_once((abort_turn, args.turn_id), lambda: _retry_abort(context, args, before_abort))
        await asyncio.wait([task], timeout=ABORT_TIMEOUT_SECONDS)


async def abort_once(context: ClientContext, turn: Turn) -> Turn:
    """Abort a turn whose action is ``AbortAction.ABORT``, and return it as last read."""
    await _post_abort(context, turn)
    deadline, poll_count = time.time() + ABORT_EFFECT_SECONDS, 0
    while (turn := await context.call(context.client.get_turn, turn.turn_id)).working:
        if time.time() > deadline:
            break
        poll_count += 1
        await asyncio.sleep(compute_backoff(poll_count, 0.25, 2))
    return turn


async def abort_session(context: ClientContext, own_session_id: str | None) -> str:
    """Abort the task's own session, if its turn can't be identified or read. Describe the result."""
    if own_session_id is None:
        return f"A message may have reached Sai in a session that this task does not own. {CLEANUP_CONTINUES}"
    try:
        result = await context.call(context.client.abort, own_session_id)
    except SaiError as error:
        return f"Its session {own_session_id} could not be aborted, so the turn may still run. {error}"
    if result.aborted:
        return f"A turn was running in its session {own_session_id}, and was aborted."
    return f"No turn was running in its session {own_session_id}. An undelivered message may still start one."


def build_cli_command(name: str, conn_id: str, turn_id: str) -> str:
    return shlex.join(["airflow", "sai", name, "--conn-id", conn_id, turn_id])


def build_abort_hint(conn_id: str, turn_id: str) -> str:
    return f"To abort it, run: {build_cli_command('stop', conn_id, turn_id)}"


def format_api_error(error: SaiError, secret_locations: Sequence[str] | None) -> str:
    """Secrets can't be redacted without the turn, so a response body that could quote one is omitted."""
    has_secrets = secret_locations != []
    return format_log_line(error.without_body if has_secrets and isinstance(error, SaiApiError) else error)


async def _post_abort(context: ClientContext, turn: Turn) -> bool:
    assert turn.session_id
    return (await context.client.abort(turn.session_id)).aborted


async def _retry_abort(context: ClientContext, args: TurnTriggerArgs, before_abort: Callback | None) -> None:
    started_at = next_abort_at = time.time()
    abort_count = rejection_count = poll_count = 0
    has_warned = False
    while time.time() < started_at + ABORT_TIMEOUT_SECONDS:
        warning = None
        try:
            turn = await context.client.get_turn(args.turn_id)
            action = select_abort_action(turn, args.is_owned, args.own_session_id)
            if action is AbortAction.NONE:
                was_attempted = abort_count + rejection_count > 0
                _log_result(context, turn, was_attempted=was_attempted)
                if turn.ended or turn.working or not was_attempted:
                    return
            elif action is AbortAction.AWAIT_DELIVERY:
                warning = "its message is not delivered yet, and will be aborted when it is"
            elif before_abort:
                await before_abort()
                before_abort = None
                continue  # The store can be slow, so the turn is read again before the abort.
            elif abort_count < MAX_ABORT_COUNT and time.time() >= next_abort_at:
                poll_count = 0
                try:
                    is_accepted = await _post_abort(context, turn)
                except SaiError as error:
                    rejection_count += 1
                    delay = compute_backoff(rejection_count, 1, ABORT_TIMEOUT_SECONDS, error)
                    next_abort_at = time.time() + delay
                    raise
                abort_count += 1
                next_abort_at = time.time() + (ABORT_EFFECT_SECONDS if is_accepted else abort_count)
            elif abort_count > 1:
                warning = "it is still running after an abort"
        except SaiError as error:
            if is_turn_not_found(error):
                return
            is_early = time.time() < started_at + WARNING_DELAY_SECONDS
            is_brief = is_early and isinstance(error, SaiUnavailableError)
            warning = None if is_brief else format_api_error(error, args.secret_locations).rstrip(".")
        if warning and not has_warned:
            has_warned, hint = True, build_abort_hint(context.conn_id, args.turn_id)
            message = f"Turn {args.turn_id} is not aborted yet and may still run: {warning}."
            context.log.warning("%s %s", message, hint)
        poll_count += 1
        await asyncio.sleep(compute_backoff(poll_count, 0.25, max(1, args.poll_interval)))


def _log_result(context: ClientContext, turn: Turn, *, was_attempted: bool) -> None:
    if turn.working:
        context.log.warning("Turn %s was started elsewhere, so it is left running.", turn.turn_id)
    elif turn.reason_code == "aborted":
        context.log.info("Turn %s is aborted.", turn.turn_id)
    elif turn.ended or not was_attempted:
        context.log.info("Turn %s had finished its work (%s).", turn.turn_id, format_log_line(turn.status))
