"""Submit a task's message exactly once: acquire a machine, prepare, save the state, and only then POST."""

import asyncio
import dataclasses
import hashlib
import time
import uuid
from typing import Any

from airflow_provider_sai.client import errors
from airflow_provider_sai.client.client import compute_backoff
from airflow_provider_sai.client.message import FOLLOW_UP, NO_SESSION, validate_upload_size
from airflow_provider_sai.client.models import Sent
from airflow_provider_sai.coordination.events import (
    MachineReservation,
    QueueTriggerArgs,
    RateLimitedCall,
    RequeueReason,
    TaskStarted,
    TriggerArgs,
)
from airflow_provider_sai.coordination.receipts import is_released
from airflow_provider_sai.coordination.store import StoreError
from airflow_provider_sai.execution import idempotency
from airflow_provider_sai.execution.downloads import validate_download
from airflow_provider_sai.execution.failures import (
    INSPECT_MACHINE,
    NOTHING_SENT,
    NextPhase,
    Reschedule,
    RetryMode,
    TryFailure,
)
from airflow_provider_sai.execution.machine_lock import (
    acquire_machine,
    classify_rejection,
    clean_up_cleared_try,
    confirm_lock,
    enter_queue,
    reacquire_machine,
)
from airflow_provider_sai.execution.redaction import decrypt_secrets
from airflow_provider_sai.execution.session_lock import (
    apply_session_lock,
    create_session,
    enter_session,
)
from airflow_provider_sai.execution.session_secrets import merge_session_secrets, share_session_secrets
from airflow_provider_sai.execution.settings import MessageRequest
from airflow_provider_sai.execution.state import Submission
from airflow_provider_sai.execution.summary import encrypt_checks, publish_turn_ids
from airflow_provider_sai.execution.task_try import MAX_RETRY_DELAY_SECONDS, TaskTry
from airflow_provider_sai.utils.secrets import Secrets, encrypt_value
from airflow_provider_sai.utils.text import format_duration, format_log_line

# With backoff, this is about three minutes.
MAX_SETUP_ERRORS = 6
_RESENDABLE_ERRORS = (*errors.TRANSIENT_ERRORS, errors.SaiConflictError)


async def submit_message(task_try: TaskTry) -> TriggerArgs | Reschedule | NextPhase:
    if isinstance(request := await render_message(task_try), QueueTriggerArgs):
        return request
    for path in idempotency.list_pending_uploads(task_try.state, request):
        await asyncio.to_thread(validate_attachment, path)
    replay = await _replay_business_key(task_try, request) if request.idempotency_key else None
    if replay and not isinstance(replay, RequeueReason):
        return replay
    if not isinstance(entered := await enter_session(task_try), TaskTry):
        return entered
    task_try = entered
    if isinstance(replay, RequeueReason):
        return _requeue_task(task_try, request, replay)
    if isinstance(reservation := await _prepare_machine(task_try, request), QueueTriggerArgs):
        return reservation
    session_id = task_try.settings.session_id or task_try.state.sessions.get(reservation.machine_id)
    _start_submission(task_try, request, Submission(machine_id=reservation.machine_id, session_id=session_id))
    _encrypt_business_key(task_try, request)
    try:
        is_locked = await confirm_lock(task_try, is_resend=False)
    except StoreError:
        is_locked = False
    if is_locked:
        return await _post_message(task_try, request, reservation)
    task_try.discard_submission()
    return _requeue_task(task_try, request)


async def resubmit_message(task_try: TaskTry) -> TriggerArgs | NextPhase:
    """POST with the same key, and bypass the queue, because the machine may be busy with this task's turn."""
    if isinstance(request := await render_message(task_try), QueueTriggerArgs):
        return request
    if not isinstance(task_try.event, TaskStarted) and time.time() >= task_try.submission_deadline:
        message = "The message got no response before the timeout, so it is not known whether a turn started."
        raise TryFailure("contact_lost", message, RetryMode.SAME_KEY, INSPECT_MACHINE)
    task_try = apply_session_lock(task_try)
    if task_try.submission.blocked_turn_ids:
        is_locked = await reacquire_machine(task_try)
    else:
        is_locked = await confirm_lock(task_try, is_resend=True)
    return await _post_message(task_try, request, None, is_lookup=not is_locked)


async def submit_follow_up(task_try: TaskTry, request: MessageRequest) -> TriggerArgs | NextPhase:
    """A follow-up needs the machine that the task has kept, so it never enters the queue."""
    _encrypt_business_key(task_try, request)
    if not await confirm_lock(task_try, is_resend=True):
        return task_try.build_delay_args(time.time() + task_try.settings.poll_interval)
    return await _post_message(task_try, request, MachineReservation(machine_id=task_try.machine_id))


async def render_message(task_try: TaskTry) -> MessageRequest | QueueTriggerArgs:
    """Return the task's message, or a delay after an error that may be transient."""
    current_try, is_submitted = task_try.state.current_try, task_try.submission.submitted_at is not None
    assert task_try.settings.render_message
    try:
        request = await asyncio.to_thread(task_try.settings.render_message)
        if task_try.reservation or is_submitted:
            await task_try.client.get_settings()
            current_try.setup_error_count = 0
    except Exception as error:
        # A secrets backend that is down reports "not found", so what succeeded in an earlier run is retried.
        is_final = task_try.airflow.is_final_error(error)
        succeeded_before = is_submitted or (current_try.queued_at and not is_final)
        if not succeeded_before or current_try.setup_error_count >= MAX_SETUP_ERRORS:
            raise
        current_try.setup_error_count += 1
        cause = format_log_line(task_try.redactor(str(error)))
        task_try.log.warning("Can't prepare the message. Retrying. %s", cause)
        poll_interval = task_try.settings.poll_interval
        delay = compute_backoff(current_try.setup_error_count, poll_interval, MAX_RETRY_DELAY_SECONDS)
        return task_try.build_delay_args(time.time() + delay)
    task_try.add_secrets(request.secrets.all)
    idempotency.record_business_key(task_try.state, request.idempotency_key)
    return request


def validate_attachment(path: Any) -> None:
    if not path.is_file():
        raise errors.SaiInvalidRequestError(f"The attachment {str(path)!r} is not a file on this worker.")
    validate_upload_size(path.name, path.stat().st_size)


async def _replay_business_key(
    task_try: TaskTry, request: MessageRequest
) -> TriggerArgs | NextPhase | RequeueReason | None:
    """Return None if the task now acquires a machine, and a ``RequeueReason`` if it must queue first."""
    state, reservation = task_try.state, task_try.reservation
    is_replay_only = bool(reservation and reservation.is_replay_only)
    state.current_try.has_looked_up_key |= is_replay_only
    try:
        snapshot = await task_try.store.get_snapshot()
        if delay := await clean_up_cleared_try(task_try, snapshot):
            return delay
        if not await idempotency.should_look_up_key(task_try, request, snapshot):
            return None
        if turn := await task_try.context.look_up_key(state.build_key(request.idempotency_key)):
            request = await asyncio.to_thread(idempotency.add_digests, state, request)
            _start_submission(task_try, request, Submission())
            return await _accept_response(task_try, request, Sent.from_replay(turn), is_resend=False)
    except StoreError as error:
        task_try.log.warning("%s %s", error, NOTHING_SENT)
        task_try.discard_submission()
        return RequeueReason()
    except errors.TRANSIENT_ERRORS as error:
        return classify_rejection(task_try, error, "message", reservation)
    except errors.SaiApiError, errors.SaiConfigError:
        pass  # The queue or the POST gets the same error, and retries or reports it.
    state.current_try.unused_key_number = state.key_number
    return RequeueReason() if is_replay_only else None


async def _prepare_machine(
    task_try: TaskTry, request: MessageRequest
) -> MachineReservation | QueueTriggerArgs:
    """Acquire a machine, upload the attachments and create a session."""
    settings, state = task_try.settings, task_try.state
    pending_uploads, reservation = idempotency.list_pending_uploads(state, request), None
    # If the call in progress is rate-limited, the queue blocks every task that needs that call.
    call: RateLimitedCall = "message"
    try:
        result = await acquire_machine(task_try, needs_upload=bool(pending_uploads))
        if isinstance(result, QueueTriggerArgs):
            return result
        reservation = result
        if settings.download:
            await validate_download(task_try, settings.download, reservation.machine_id)
        call = "upload"
        for path in pending_uploads:
            await _upload_attachment(task_try, path)
        if settings.needs_new_session and reservation.machine_id not in state.sessions:
            call = "new-session"
            await create_session(task_try, reservation.machine_id)
    except errors.SaiApiError as error:
        return _requeue_task(task_try, request, classify_rejection(task_try, error, call, reservation))
    return reservation


async def _upload_attachment(task_try: TaskTry, path: Any) -> None:
    content = await asyncio.to_thread(idempotency.read_attachment, path)
    key = idempotency.build_upload_key(path)
    upload = await task_try.call(task_try.client.upload, path.name, content)
    task_try.state.uploads[key] = upload.as_attachment()
    task_try.state.upload_hashes[key] = hashlib.sha256(content).hexdigest()
    task_try.save()


def _start_submission(task_try: TaskTry, request: MessageRequest, submission: Submission) -> None:
    submission.encrypted_checks = encrypt_checks(request.criteria, task_try.client.api_key)
    sent_digests = idempotency.build_check_digests(request.criteria)
    submission.unsent_check_ids = idempotency.list_unsent_check_ids(request.criteria, sent_digests)
    task_try.start_submission(submission)
    task_try.store_secret_locations(request, request.secrets)


def _encrypt_business_key(task_try: TaskTry, request: MessageRequest) -> None:
    if request.idempotency_key:
        # Without a response, only the key distinguishes the turn from another sender's in the same session.
        key = task_try.state.build_key(request.idempotency_key)
        task_try.submission.encrypted_key = encrypt_value(key, task_try.client.api_key)


async def _post_message(
    task_try: TaskTry,
    request: MessageRequest,
    reservation: MachineReservation | None,
    *,
    is_lookup: bool = False,
) -> TriggerArgs | NextPhase:
    """
    :param reservation: None if the message was posted before.
    :param is_lookup: Another task has locked the machine since, so this POST must not start a turn.
    """
    state, submission, is_resend = task_try.state, task_try.submission, reservation is None
    is_lookup = is_lookup or submission.is_lookup
    if not is_lookup:
        await share_session_secrets(task_try, request)
        if request.idempotency_key is None:
            await idempotency.write_unreported_turn(task_try)
    if submission.blocked_turn_ids:
        request = _build_follow_up(task_try, request)
    else:
        request = await asyncio.to_thread(idempotency.add_digests, state, request)
    upload_keys = map(idempotency.build_upload_key, request.files)
    message = dataclasses.replace(
        request,
        idempotency_key=state.build_key(request.idempotency_key),
        machine_id=submission.machine_id,
        session_id=NO_SESSION if is_lookup else submission.session_id,
        attachments=[state.uploads[key] for key in upload_keys if key in state.uploads],
    )

    async def send_message() -> Sent:
        nonlocal is_resend
        try:
            return await task_try.client.send_message(message)
        except errors.SaiUnavailableError:
            is_resend = True
            raise

    task_try.save()
    try:
        sent = await task_try.call(send_message)
    except errors.SaiApiError as error:
        is_follow_up = bool(submission.blocked_turn_ids)
        is_undetermined = is_resend and not errors.is_key_unused(error)
        if is_undetermined or (is_follow_up and isinstance(error, _RESENDABLE_ERRORS)):
            return _schedule_resend(task_try, error)
        if is_follow_up:
            task_try.revert_follow_up()
            raise _build_follow_up_failure(task_try.turn_id, None if is_lookup else error) from None
        task_try.discard_submission()
        if is_lookup and not isinstance(error, errors.TRANSIENT_ERRORS):
            return _requeue_task(task_try, request)
        return _requeue_task(task_try, request, classify_rejection(task_try, error, "message", reservation))
    return await _accept_response(task_try, request, sent, is_resend=is_resend)


def _build_follow_up(task_try: TaskTry, request: MessageRequest) -> MessageRequest:
    """The session already has the task's inputs and files. The turn can still quote their secrets."""
    state, api_key = task_try.state, task_try.client.api_key
    explicit = request.secrets.explicit | decrypt_secrets(state.output_secret_locations, api_key)
    inferred = request.secrets.inferred | decrypt_secrets(state.secret_locations or [], api_key)
    return dataclasses.replace(
        request,
        template=FOLLOW_UP,
        inputs={},
        files=(),
        digests=(),
        legacy_rendering=None,
        secrets=Secrets(explicit, inferred - explicit),
    )


def _build_follow_up_failure(turn_id: str, error: errors.SaiApiError | None) -> TryFailure:
    cause = error or "Another task has used the machine since."
    return TryFailure(
        "blocked",
        f"Sai turn {turn_id} stopped before the task was done, and could not be resumed: blocked. {cause}",
        remediation=f"Not retried, because the agent may already have acted. {INSPECT_MACHINE}",
    )


async def _accept_response(
    task_try: TaskTry, request: MessageRequest, sent: Sent, *, is_resend: bool
) -> TriggerArgs | NextPhase:
    submission, replay = task_try.submission, sent.replay
    if replay and idempotency.is_key_collision(task_try.state, replay, is_resend=is_resend):
        task_try.state.id = uuid.uuid4().hex
        task_try.discard_submission()
        return NextPhase()
    if replay and request.idempotency_key and not submission.blocked_turn_ids:
        is_other_work = not idempotency.match_replayed_turn(replay, request)
        if is_other_work and await is_released(task_try.store, replay.turn_id):
            task_try.log.info(
                "Turn %s was for other work, and its release allows a new turn.", replay.turn_id
            )
            task_try.advance_key()
            return NextPhase()
    if secrets := idempotency.attach_sent_turn(task_try, sent, request, is_resend=is_resend):
        task_try.store_secret_locations(replay or request, secrets)
    task_try.save()
    await merge_session_secrets(task_try, None if replay else request.secrets)
    if request.unused_inputs and not submission.blocked_turn_ids:
        names = format_log_line(", ".join(request.unused_inputs))
        task_try.log.info("These inputs are unused, and were not sent: %s.", names)
    if replay is None:
        publish_turn_ids(task_try, "Started new")
        return task_try.build_turn_args()
    task_try.mask_turn_secrets()
    if submission.is_replayed:
        publish_turn_ids(task_try, "Nothing was sent, because idempotency_key was used before. Replayed")
    return NextPhase()


def _schedule_resend(task_try: TaskTry, error: errors.SaiApiError) -> QueueTriggerArgs:
    if not isinstance(error, _RESENDABLE_ERRORS):
        message = f"{error} An earlier POST got no response, so a turn may have started."
        raise TryFailure(error.code or "refused", message, remediation=f"Not retried. {INSPECT_MACHINE}")
    retry_at = task_try.record_error(error)
    delay = format_duration(retry_at - time.time())
    task_try.log.warning("%s Sending again in %s, with the same key.", format_log_line(error), delay)
    return task_try.build_delay_args(retry_at, task_try.submission_deadline)


def _requeue_task(
    task_try: TaskTry, request: MessageRequest, reason: RequeueReason | None = None
) -> QueueTriggerArgs:
    pending_uploads = idempotency.list_pending_uploads(task_try.state, request)
    return enter_queue(task_try, reason, needs_upload=bool(pending_uploads))
