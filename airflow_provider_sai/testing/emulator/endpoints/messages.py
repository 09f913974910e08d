"""``POST /message``: replay the message, reject it, merge it into a running turn, or start a turn."""

from ..scripts import Script
from ..state.account import Account
from ..state.machine import MachineState, Session
from ..state.turn import Turn
from .http_types import HttpError, HttpRequest, HttpResponse, build_json_response
from .serializers import serialize_turn, serialize_upload
from .validation import Message, parse_message, require

MODELS = {"emulator-fast": "Emulator Fast", "emulator-smart": "Emulator Smart"}
_MACHINE_UNAVAILABLE_SCRIPT = Script(fail="machine_unavailable")


def get_allowed_models(account: Account) -> list[str]:
    return ["auto"] if account.plan == "free" else list(MODELS)


def post_message(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    message = parse_message(request.get_json_object(), account.readings.schema_limit)
    if existing_turn := account.turns_by_key.get(message.options.get("idempotency_key", "")):
        _refund_if_uncounted(account)
        return build_json_response(
            serialize_turn(account.advance_turn(existing_turn, now), now) | {"idempotent_replay": True}
        )
    _validate_model(account, message.body.get("model", "auto"))
    _validate_attachments(account, message)
    machine, session = _resolve_destination(account, message)

    latest_turn = account.get_latest_turn(session, now) if session else None
    if latest_turn and latest_turn.ended_at is None:
        if not _can_join_turn(message, latest_turn):
            raise _build_conflict_error(
                account, "session_busy", "This session is in a turn. Send it again when it is idle."
            )
        return _accept_message(account, message, latest_turn, queued=True)
    if machine.settings.kind == "own" and not machine.settings.online:
        raise _build_conflict_error(account, "The agent could not take the message: the computer is offline.")
    if account.readings.busy_machine == "conflict" and machine.is_busy(now):
        raise _build_conflict_error(
            account, "The agent could not take the message: the computer is busy with another task."
        )

    script = (
        _MACHINE_UNAVAILABLE_SCRIPT if machine.settings.fails_to_start else session and session.blocked_script
    )
    script = script or account.scripts.consume(message.text) or Script()
    if script.reply is not None:
        return build_json_response({"handled": True, "reply": script.reply})
    session = session or account.open_session(machine, now)
    session.model = message.body.get("model", session.model)
    turn = account.add_turn(session, None if script.queued else message, script, now)
    return _accept_message(account, message, turn, queued=script.queued)


def _validate_model(account: Account, model: str) -> None:
    if model == "auto":
        return
    if model not in MODELS:
        raise HttpError(
            400, "unknown_model", f"No model is called {model!r}. Try one of: {', '.join(MODELS)}."
        )
    if model not in (allowed_model_ids := get_allowed_models(account)):
        raise HttpError(
            403, "model_not_allowed_for_plan", f"This plan lacks {model}.", allowedModels=allowed_model_ids
        )


def _validate_attachments(account: Account, message: Message) -> None:
    for attachment in message.body.get("attachments", ()):
        upload = account.uploads.get(str(attachment.get("fileId"))) if isinstance(attachment, dict) else None
        require(
            upload and attachment == serialize_upload(upload), "An attachment must be an answer of /upload."
        )


def _resolve_destination(account: Account, message: Message) -> tuple[MachineState, Session | None]:
    machine_id, session_id = message.body.get("machineId"), message.body.get("sessionId")
    if session_id is None:
        machine = account.get_machine(machine_id, 403)
        return machine, machine.current_session
    session = account.sessions.get(session_id)
    if session is None or (account.readings.replaced_session == "closed" and not session.active):
        raise HttpError(404, "session_not_found", "No open session has this id.")
    if machine_id is not None and account.get_machine(machine_id, 403) is not session.machine:
        raise HttpError(400, "session_machine_mismatch", "This session is on another computer.")
    return session.machine, session


def _can_join_turn(message: Message, running_turn: Turn) -> bool:
    needs_recording = message.records_trajectory and not running_turn.message.records_trajectory
    return not (message.is_structured or "thinkingLevel" in message.options or needs_recording)


def _accept_message(account: Account, message: Message, turn: Turn, *, queued: bool) -> HttpResponse:
    if queued:
        turn.joined.append(message.text)
    if key := message.options.get("idempotency_key"):
        account.turns_by_key[key] = turn
    body = {"sessionId": turn.session_id, "machineId": turn.machine_id, "queued": queued, "turnId": turn.id}
    return build_json_response(body, 202)


def _build_conflict_error(account: Account, error: str, message: str | None = None) -> HttpError:
    _refund_if_uncounted(account)
    return HttpError(409, error, message)


def _refund_if_uncounted(account: Account) -> None:
    if not account.readings.refused_messages_count:
        account.limits.refund("message")
