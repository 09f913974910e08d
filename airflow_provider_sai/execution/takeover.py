"""Offer a blocked turn's live screen to a user, and resume with a follow-up message afterwards."""

import time

from airflow_provider_sai.client import errors
from airflow_provider_sai.client.message import FOLLOW_UP, Message, build_chained_key
from airflow_provider_sai.client.models import Answer, Approval
from airflow_provider_sai.coordination.events import (
    QueueTriggerArgs,
    ScreenTriggerArgs,
    TakeoverAnswered,
    TriggerArgs,
)
from airflow_provider_sai.coordination.locks import ScreenLock
from airflow_provider_sai.coordination.screens import close_screen
from airflow_provider_sai.coordination.store import LockKind
from airflow_provider_sai.execution.approvals import show_request
from airflow_provider_sai.execution.failures import NextPhase
from airflow_provider_sai.execution.forms import build_takeover_request
from airflow_provider_sai.execution.machine_lock import (
    build_lock_key,
    build_required_lock,
    is_locked_by_first_run,
    reacquire_machine,
)
from airflow_provider_sai.execution.redaction import resolve_secrets
from airflow_provider_sai.execution.submission import render_message, submit_follow_up
from airflow_provider_sai.execution.summary import build_summary, fetch_final_events, update_turn_history
from airflow_provider_sai.execution.task_try import TaskTry
from airflow_provider_sai.utils.secrets import Secrets
from airflow_provider_sai.utils.text import format_log_line

MAX_FOLLOW_UPS = 3
FIRST_RUN_POLL_SECONDS = 30


async def handle_blocked_turn(task_try: TaskTry) -> QueueTriggerArgs | NextPhase | None:
    """Return None if the task fails as blocked."""
    submission = task_try.submission
    if submission.is_replayed:
        return await _replay_follow_up(task_try)
    is_timed_out = submission.abort_reason or time.time() >= task_try.try_deadline
    if not submission.offers_screen or is_timed_out or len(submission.blocked_turn_ids) >= MAX_FOLLOW_UPS:
        return None
    _encrypt_secrets(task_try)
    task_try.start_takeover(_build_request(task_try))
    await update_turn_history(task_try, "blocked")
    return NextPhase()


async def handle_takeover(task_try: TaskTry) -> TriggerArgs | NextPhase:
    pending, event = task_try.pending_approval, task_try.event
    if isinstance(event, TakeoverAnswered) and not pending.answer:
        task_try.record_answer(Answer(response=event.answer), event.answered_by or "a user", event.at)
    deadline = min(pending.answer_deadline, task_try.try_deadline)
    if not pending.answer and time.time() < deadline:
        return await _offer_screen(task_try, deadline)
    await revoke_live_links(task_try)
    if pending.answer and pending.answer.response == "yes":
        return await _resume_task(task_try)
    return _end_takeover(task_try, "gave_up" if pending.answer else "unanswered")


async def revoke_live_links(task_try: TaskTry) -> None:
    await close_screen(task_try.context, build_lock_key(task_try, task_try.machine_id, LockKind.LIVE_SCREEN))


async def _offer_screen(task_try: TaskTry, deadline: float) -> ScreenTriggerArgs | NextPhase:
    if not (await reacquire_machine(task_try) and (lock := build_required_lock(task_try))):
        task_try.log.warning("Another task has used the machine, so its screen is not offered.")
        await revoke_live_links(task_try)
        return _end_takeover(task_try, "computer_lost")
    pending, screen = task_try.pending_approval, ScreenLock.from_active_lock(lock, time.time(), deadline)
    # An answer may have arrived while the task waited for a retry.
    stored = await task_try.locks.read_screen_lock(screen.key)
    if not (stored and stored.answer and pending.is_notified):
        await task_try.locks.write(screen)
    task_try.save()
    if pending.shown_in_try != task_try.state.current_try.number:
        await fetch_final_events(task_try)
        await show_request(task_try, _build_request(task_try))
    owner_id, poll_interval = task_try.state.id, task_try.settings.poll_interval
    return ScreenTriggerArgs(owner_id=owner_id, lock=screen, deadline=deadline, poll_interval=poll_interval)


async def _resume_task(task_try: TaskTry) -> TriggerArgs | NextPhase:
    if isinstance(request := await render_message(task_try), QueueTriggerArgs):
        return request
    if time.time() >= task_try.try_deadline:
        return _end_takeover(task_try, "unanswered")
    if not await reacquire_machine(task_try):
        return _end_takeover(task_try, "computer_lost")
    task_try.close_approval("carried_on", save=False)
    await update_turn_history(task_try, "carried_on")
    task_try.start_follow_up()
    return await submit_follow_up(task_try, request)


def _end_takeover(task_try: TaskTry, outcome: str) -> NextPhase:
    task_try.submission.offers_screen = False
    task_try.close_approval(outcome)
    return NextPhase()


def _build_request(task_try: TaskTry) -> Approval:
    summary = build_summary(task_try)
    evidence = " ".join(check.evidence for check in summary.evidence if check.evidence and not check.passed)
    description = (summary.last_words or evidence) if task_try.redactor.is_complete else None
    description = description or "Sai stopped before the task was done."
    return build_takeover_request(task_try.airflow.ref.key_hash, description, task_try.airflow.screen_url)


def _encrypt_secrets(task_try: TaskTry) -> None:
    """A follow-up's record does not echo the first message, so the locations can no longer refer to it."""
    state, turn, api_key = task_try.state, task_try.turn, task_try.client.api_key
    secrets, is_complete = resolve_secrets(turn, state.secret_locations or [], api_key)
    explicit, _ = resolve_secrets(turn, state.output_secret_locations, api_key)
    if is_complete:
        inferred = frozenset(secrets - explicit)
        task_try.store_secret_locations(Message(template=""), Secrets(frozenset(explicit), inferred))


async def _replay_follow_up(task_try: TaskTry) -> QueueTriggerArgs | NextPhase | None:
    """The run that started the turn may have sent a follow-up. If so, that is the business key's result."""
    state, blocked_turn_id = task_try.state, task_try.turn_id
    if isinstance(request := await render_message(task_try), QueueTriggerArgs):
        return request
    deadline = min(task_try.try_deadline, state.current_try.started_at + task_try.settings.queue_timeout)
    if request.idempotency_key is None or time.time() >= deadline:
        return None
    if await is_locked_by_first_run(task_try):
        task_try.log.info("The run that started turn %s is waiting for a manual takeover.", blocked_turn_id)
        return task_try.build_delay_args(time.time() + FIRST_RUN_POLL_SECONDS)
    try:
        next_key = build_chained_key(request.idempotency_key, state.key_number + 1)
        turn = await task_try.context.look_up_key(next_key)
    except errors.TRANSIENT_ERRORS as error:
        task_try.log.warning("Can't look up the turn's follow-up yet. %s", format_log_line(error))
        return task_try.build_delay_args(task_try.record_error(error))
    except errors.SaiApiError:
        return None
    if turn is None or turn.template != FOLLOW_UP:
        return None
    _encrypt_secrets(task_try)
    task_try.start_follow_up()
    follow_up = task_try.submission
    follow_up.turn_id, follow_up.is_replayed, follow_up.active_in_try = turn.turn_id, True, None
    task_try.log.info("Turn %s was resumed in turn %s.", blocked_turn_id, turn.turn_id)
    return NextPhase()
