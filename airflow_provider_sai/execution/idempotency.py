"""Keep a unit of work from running twice: business keys, replays, attachment digests and unreported turns."""

import dataclasses
import hashlib
import time
from decimal import Decimal
from typing import Any

from airflow_provider_sai import migrations
from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.client.message import (
    FINISHED_CHECK,
    Criteria,
    Message,
    build_attachments_digest,
    build_check_digest,
    find_attachments_digest,
    list_criteria,
)
from airflow_provider_sai.client.models import Sent, Turn
from airflow_provider_sai.coordination.peer_queues import read_live_queues
from airflow_provider_sai.coordination.store import KeySnapshot, run_best_effort
from airflow_provider_sai.execution.failures import (
    INSPECT_MACHINE,
    NOT_RETRYABLE,
    NOTHING_SENT,
    TryFailure,
    build_conflict_remediation,
)
from airflow_provider_sai.execution.settings import MessageRequest
from airflow_provider_sai.execution.state import ExecutionState, UnreportedTurn, build_unreported_key
from airflow_provider_sai.execution.task_try import ExecutionContext, TaskTry
from airflow_provider_sai.utils.secrets import Secrets, TextRedactor
from airflow_provider_sai.utils.stored import hash_text
from airflow_provider_sai.utils.text import format_log_line

# A lookup can count against the message limit. Behind this many queued tasks, it waits for a reservation.
MAX_QUEUE_DEPTH = 100


def record_business_key(state: ExecutionState, key: str | None) -> None:
    if (key_hash := key and hash_text(key)) == state.business_key_hash:
        return
    if state.submission.submitted_at is not None:
        raise TryFailure(
            "invalid_request",
            "idempotency_key has changed since this task first sent its message.",
            remediation="Not retried, because the work could be done twice. Use a key that is stable.",
        )
    state.business_key_hash, state.key_number = key_hash, 0


async def should_look_up_key(task_try: TaskTry, request: MessageRequest, snapshot: KeySnapshot) -> bool:
    """A lookup of the business key lets a replay finish without a machine and without a session."""
    state, reservation = task_try.state, task_try.reservation
    if reservation:
        # Another run can have used the key meanwhile. With nothing to prepare, the POST itself detects that.
        needs_session = task_try.settings.needs_new_session and reservation.machine_id not in state.sessions
        return reservation.is_replay_only or needs_session or bool(list_pending_uploads(state, request))
    if state.current_try.unused_key_number == state.key_number:
        return False
    queues = await read_live_queues(task_try.store, snapshot)
    return sum(queue.entry_count for queue in queues) < MAX_QUEUE_DEPTH


def is_key_collision(state: ExecutionState, replay: Turn, *, is_resend: bool) -> bool:
    """Whether the generated key was used by an earlier task instance that had the same identity."""
    if state.business_key_hash or state.current_try.number > 1 or state.submission.blocked_turn_ids:
        return False
    return not is_resend or len({state.own_session_id, replay.session_id} - {None}) > 1


def attach_sent_turn(
    task_try: TaskTry, sent: Sent, request: MessageRequest, *, is_resend: bool
) -> Secrets | None:
    """
    Attach the turn that Sai's response names, and return its secrets if they can be determined.

    :param is_resend: An earlier POST with this key got no response.
    """
    submission = task_try.submission
    if sent.turn_id is None or sent.queued:
        # A second POST would get the same response, and the turn, if there is one, is not owned.
        task_try.discard_submission()
        raise _build_no_turn_failure(sent)
    task_try.observation.turn = sent.replay
    if sent.replay:
        secrets = _accept_replay(task_try, sent.replay, request, is_resend=is_resend)
    else:
        secrets, submission.is_started_here = request.secrets, True
        submission.submitted_at, submission.active_in_try = time.time(), task_try.state.current_try.number
        submission.has_only_default_check = request.criteria == [FINISHED_CHECK]
    task_try.attach_turn(sent)
    return secrets


def _accept_replay(
    task_try: TaskTry, replay: Turn, request: MessageRequest, *, is_resend: bool
) -> Secrets | None:
    state, submission, secrets = task_try.state, task_try.submission, match_replayed_turn(replay, request)
    submission.is_started_here = state.business_key_hash is None
    if is_resend and secrets is not None and state.locked_machine_id:
        # The machine was idle when this task locked it, so a running turn there is from the earlier POST.
        # So is any turn in the session of its SaiSession.
        is_in_session = replay.session_id and replay.session_id == state.locked_session_id
        is_on_machine = replay.working and replay.machine_id == state.locked_machine_id
        submission.is_started_here |= bool(is_in_session or is_on_machine)
    if state.business_key_hash and not submission.blocked_turn_ids:
        submission.unsent_check_ids = list_unsent_check_ids(request.criteria, replay.digests)
        submission.predates_digests = not replay.digests
    if state.owns_turn:
        return secrets
    # Until a turn is delivered, it does not show whether it is in the task's session.
    can_be_owned = is_resend and replay.session_id is None
    if not can_be_owned:
        submission.submitted_at, submission.is_replayed = time.time(), True
        submission.active_in_try = submission.session_id = None
        submission.is_kept_for_download = submission.offers_screen = False
    if secrets is None:
        task_try.observation.turn = None
        if not can_be_owned:
            task_try.discard_submission()
        raise TryFailure(
            "key_conflict",
            f"idempotency_key already belongs to turn {replay.turn_id}, which has another message, other "
            f"inputs or other attachments. {'' if can_be_owned else NOTHING_SENT}",
            remediation=build_conflict_remediation(replay, task_try.context.conn_id),
        )
    return secrets


def _build_no_turn_failure(sent: Sent) -> TryFailure:
    if sent.turn_id is None:
        reply = format_log_line(sent.reply or "(nothing)")
        return TryFailure("no_turn", f"Sai replied, but started no turn: {reply}", remediation=NOT_RETRYABLE)
    return TryFailure(
        "joined_other_turn",
        f"Sai added the message to turn {sent.turn_id}, which another sender started. It is left running.",
        remediation=f"Not retried, because the agent may act on the message. {INSPECT_MACHINE}",
    )


def match_replayed_turn(turn: Turn, request: MessageRequest) -> Secrets | None:
    """
    Compare the two as the agent reads them, and return None if they differ in more than their secrets.

    Otherwise return the secrets with the turn's values at the same locations, such as an old password.
    """
    # A turn without digests does not show its attachments.
    if find_attachments_digest(turn.digests) not in (None, find_attachments_digest(request.digests)):
        return None
    secrets, legacy = _match_message(turn, request, request.secrets), request.legacy_rendering
    return secrets or (_match_message(turn, legacy, request.secrets) if legacy else None)


def _match_message(turn: Turn, message: Message, secrets: Secrets) -> Secrets | None:
    turn_texts, message_texts = _normalize_texts(turn), _normalize_texts(message)
    if turn_texts.keys() != message_texts.keys():
        return None
    redactor = TextRedactor(secrets.all, whole_words=True)
    explicit, inferred = set(secrets.explicit), set(secrets.inferred)
    for name, text in message_texts.items():
        spans = redactor.find_spans(text)
        bounds = [0, *(bound for span in spans for bound in span), len(text)]
        literals = [text[start:end] for start, end in zip(bounds[0::2], bounds[1::2], strict=True)]
        if (old_values := _split_at_literals(turn_texts[name], literals)) is None:
            return None
        for (start, end), old_value in zip(spans, old_values, strict=True):
            (inferred if text[start:end] in secrets.inferred else explicit).add(old_value)
    return Secrets(frozenset(explicit), frozenset(inferred))


def _normalize_texts(message: Message | Turn) -> dict[str, str]:
    inputs = {name: _normalize_input(value) for name, value in (message.inputs or {}).items()}
    # A message without inputs is sent in either form, depending on its schema and criteria.
    if message.template == "{{message}}" and inputs.keys() == {"message"}:
        return {"": inputs["message"]}
    return {"": (message.template or "").strip(), **inputs}


def _normalize_input(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{Decimal(repr(value)).normalize():f}"
    # A password that was saved with a trailing newline is the same input as its successor without one.
    return str(value).strip()


def _split_at_literals(text: str, literals: list[str]) -> list[str] | None:
    """Return the substrings between ``literals``, or None unless ``text`` consists of them in that order."""
    if len(literals) == 1:
        return [] if text == literals[0] else None
    first, *middle, last = literals
    if len(text) < len(first) + len(last) or not (text.startswith(first) and text.endswith(last)):
        return None
    values, rest = [], text[len(first) : len(text) - len(last)]
    for literal in middle:
        if (index := rest.find(literal, 1)) < 0:
            return None
        values.append(rest[:index])
        rest = rest[index + len(literal) :]
    return [*values, rest]


def build_check_digests(criteria: Criteria | None) -> list[str]:
    return list(dict.fromkeys(build_check_digest(check["check"]) for check in list_criteria(criteria)))


def list_unsent_check_ids(criteria: Criteria | None, sent_digests: list[str]) -> list[str]:
    """Return the ids of the task's checks, ``sai_finished`` included, whose text the turn was not sent."""
    texts = {check["id"]: check["check"] for check in [FINISHED_CHECK, *list_criteria(criteria)] if criteria}
    return [str(id_) for id_, text in texts.items() if build_check_digest(str(text)) not in sent_digests]


def build_upload_key(path: Any) -> str:
    """The path is hashed, since it can contain an input or credentials."""
    return hash_text(str(path))


def list_pending_uploads(state: ExecutionState, request: MessageRequest) -> list[Any]:
    paths = {build_upload_key(path): path for path in request.files}
    return [path for key, path in paths.items() if key not in state.uploads]


def add_digests(state: ExecutionState, request: MessageRequest) -> MessageRequest:
    """Return ``request`` with its digests, if it has a business key. Blocks."""
    if request.idempotency_key is None or migrations.has_unhashed_uploads(state.uploads, state.upload_hashes):
        return request
    # Sorted by name, so that a reordered list is the same work, and swapped contents are not.
    paths = sorted(request.files, key=lambda path: path.name)
    hashes = [state.upload_hashes.get(build_upload_key(path)) or _hash_attachment(path) for path in paths]
    digests = [build_attachments_digest(hashes), *build_check_digests(request.criteria)]
    return dataclasses.replace(request, digests=digests)


def matches_uploads(state: ExecutionState, request: MessageRequest) -> bool:
    """Whether the attachments of ``request`` have the content that was uploaded. Blocks."""
    hashes = {
        _hash_attachment(path) if path.is_file() else state.upload_hashes.get(build_upload_key(path))
        for path in request.files
    }
    return hashes == set(state.upload_hashes.values())


def read_attachment(path: Any) -> bytes:
    try:
        return bytes(path.read_bytes())
    except PermissionError:
        raise SaiInvalidRequestError(f"This worker may not read the attachment {str(path)!r}.") from None


def _hash_attachment(path: Any) -> str:
    return hashlib.sha256(read_attachment(path)).hexdigest()


async def write_unreported_turn(task_try: TaskTry) -> None:
    """For a task without a business key. If its try dies, a clear delivers the output and repeats no work."""
    airflow, task_try.state.has_unreported_copy = task_try.airflow, True
    await task_try.store.write(
        build_unreported_key(airflow.ref, airflow.region),
        UnreportedTurn(task=airflow.ref, state=task_try.state),
        "A Sai turn that its task has not reported yet. Without this, a clear could repeat the work.",
    )


async def read_unreported_turn(context: ExecutionContext) -> ExecutionState | None:
    key = build_unreported_key(context.airflow.ref, context.airflow.region)
    entry = await context.store.read_if_listed(key, UnreportedTurn)
    return entry.state if entry else None


async def delete_unreported_turn(context: ExecutionContext) -> None:
    key = build_unreported_key(context.airflow.ref, context.airflow.region)
    if not await run_best_effort(context.store.delete(key)):
        context.log.warning("The Variable %s is not deleted, so repeating the work takes two clears.", key)
