"""The route table and its handlers. A handler takes the account, a request and the time, and never blocks."""

import mimetypes
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urljoin

from ..output.screenshots import get_screenshot_jpeg
from ..records import Upload
from ..scripts import Step
from ..settings import USER_ID
from ..state.account import Account, generate_id
from ..state.approvals import STATUS_BY_RESPONSE
from ..state.machine import Session
from ..state.turn import Turn
from . import control, judge, live, serializers
from .http_types import PATH_PREFIX, HttpError, HttpRequest, HttpResponse, build_json_response, omit_none
from .messages import MODELS, get_allowed_models, post_message
from .validation import require

#: The only endpoint that requires no API key.
LIVE_PAGE_ENDPOINT = "live-page"
_MAX_UPLOAD_BYTES = 25 * 1024 * 1024
_MAX_LONG_POLL_SECONDS = 60
_MAX_LISTED_SESSIONS = 20


def get_turn(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    return build_json_response(serializers.serialize_turn(_get_requested_turn(account, request, now), now))


def get_trajectory(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    return build_json_response(serializers.serialize_trajectory(_get_requested_turn(account, request, now)))


def get_screenshot(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    turn, index = _get_requested_turn(account, request, now), int(request.path_params[1])
    if turn.message.records_trajectory and index < len(turn.steps) and turn.steps[index][1].screenshot:
        step = turn.steps[index][1]
    elif index == len(turn.steps) and serializers.has_final_screenshot(turn) and turn.result:
        step = Step("The screen when the turn ended", error=turn.result.raw_answer)
    else:
        raise _build_turn_not_found_error()
    return HttpResponse(200, get_screenshot_jpeg(step, index, final=index == len(turn.steps)), "image/jpeg")


def get_events(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    session = _get_session(account, request.query.get("sessionId"))
    wait = request.query.get("wait", "0")
    require(re.fullmatch(r"\d+(\.\d+)?", wait), "wait must be a number of seconds.")
    account.get_latest_turn(session, now)
    page = serializers.serialize_events(session, request.query.get("since", ""))
    response = build_json_response(page)
    if not page["events"] and page["status"] not in ("idle", "error"):
        response.long_poll_seconds = min(float(wait), _MAX_LONG_POLL_SECONDS)
    return response


def post_abort(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    turn = account.get_latest_turn(_get_session(account, request.get_json_object().get("sessionId")), now)
    if turn is None or not turn.is_running:
        return build_json_response(
            {"ok": True, "aborted": False, "reason": "Nothing is running in this session."}
        )
    turn.abort(now)
    return build_json_response({"ok": True, "aborted": True})


def post_approve(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    body = request.get_json_object()
    approval_id = body.get("approvalId")
    require(isinstance(approval_id, str), "approvalId is required.")
    require(body.get("response") in tuple(STATUS_BY_RESPONSE), "response must be yes, no or task.")
    turn = account.turns.get(str(approval_id).partition("-")[0])
    approvals = account.advance_turn(turn, now).approvals if turn else []
    approval = next((approval for approval in approvals if approval.id == approval_id), None)
    if turn is None or approval is None:
        raise HttpError(404, "No approval has this id.")
    if approval.ask.link_only:
        raise HttpError(
            409, "link_only", "A person must complete this in a browser.", approvalUrl=approval.url
        )
    if approval.status != "pending":
        raise HttpError(409, f"This approval is no longer pending: it is {approval.status}.")
    return build_json_response(
        {"ok": True, "status": turn.answer_approval(body["response"], body.get("selections"), now)}
    )


def post_new_session(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    body = request.get_json_object()
    require(body.get("channel") == "api", 'The emulator has only the channel "api".')
    machine = account.get_machine(body.get("machineId"), 404)
    if account.plan == "free" and machine.settings.kind == "cloud" and not machine.current_session:
        raise HttpError(404, "This computer has no conversation yet. Its first message starts one.")
    return build_json_response({"sessionId": account.open_session(machine, now).id})


def get_sessions(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    machine = account.get_machine(request.query.get("machineId"), 403)
    machine.advance(now)
    sessions = machine.sessions if request.query.get("channel") == "api" else []
    entries = [
        serializers.serialize_session(session, session.get_updated_at(account.readings, now))
        for session in sessions
    ]
    newest_first = sorted(entries, key=lambda session: session["updatedAt"])[::-1]
    return build_json_response({"sessions": newest_first[:_MAX_LISTED_SESSIONS]})


def post_upload(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    name = unquote(request.headers.get("x-filename", ""))
    require(name, "The x-filename header is required.")
    # Sai ignores the body of a request without a Content-Type header.
    require(
        request.content and "content-type" in request.headers, "The file is empty, or has no Content-Type."
    )
    if len(request.content) > _MAX_UPLOAD_BYTES:
        raise HttpError(413, "The file is larger than 25 MB.")
    file_id = generate_id("file")
    mime = mimetypes.guess_type(f"/{name}")[0] or "application/octet-stream"
    sanitized_name = PurePosixPath(re.sub(r"[^\w.-]", "_", name))
    path = f"uploads/{file_id}/{sanitized_name.stem}-{int(now * 1000)}{sanitized_name.suffix}"
    upload = Upload(file_id, name, mime, len(request.content), path, request.content)
    account.uploads[file_id] = upload
    return build_json_response(serializers.serialize_upload(upload))


def get_auth(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    return build_json_response({"ok": True, "userId": USER_ID, "authType": "apiKey"})


def get_machines(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    entries = [
        {
            "machineId": machine.settings.id,
            "name": machine.settings.name,
            "kind": machine.settings.kind,
            "online": account.is_online(machine),
            "canWake": machine.settings.kind == "cloud",
            "os": machine.settings.os,
        }
        for machine in account.machines.values()
    ]
    return build_json_response({"machines": [omit_none(entry) for entry in entries]})


def get_account(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    is_free = account.plan == "free"
    plan = {"id": account.plan, "title": f"Emulator ({account.plan})", "free": is_free, "unlimited": False}
    return build_json_response(
        {"userId": USER_ID, "plan": plan, "credits": None if is_free else {"usd": 100.0}}
    )


def get_models(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    allowed_model_ids = get_allowed_models(account)
    return build_json_response(
        {
            "models": [
                {"id": model_id, "name": name, "allowed": model_id in allowed_model_ids}
                for model_id, name in MODELS.items()
            ]
        }
    )


def _reject_unknown_route(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    raise HttpError(404, f"The emulator has no {request.method} {request.path}.")


def _get_requested_turn(account: Account, request: HttpRequest, now: float) -> Turn:
    if turn := account.turns.get(request.path_params[0]):
        return account.advance_turn(turn, now)
    raise _build_turn_not_found_error()


def _build_turn_not_found_error() -> HttpError:
    return HttpError(404, "turn_not_found", "This account has no such turn.")


def _get_session(account: Account, session_id: object) -> Session:
    require(isinstance(session_id, str) and session_id, "sessionId is required.")
    if session := account.sessions.get(str(session_id)):
        return session
    raise HttpError(403, "This session is not on this account.")


class Route(NamedTuple):
    endpoint: str
    handler: Callable[[Account, HttpRequest, float], HttpResponse]


_ROUTES = {
    re.compile(f"{method} {urljoin(PATH_PREFIX, path or endpoint)}"): Route(endpoint, handler)
    for endpoint, method, path, handler in (
        ("turn", "GET", "turns/([^/]+)", get_turn),
        ("trajectory", "GET", "turns/([^/]+)/trajectory", get_trajectory),
        ("screenshot", "GET", r"turns/([^/]+)/trajectory/screenshots/(\d{1,9})", get_screenshot),
        ("message", "POST", None, post_message),
        ("events", "GET", None, get_events),
        ("abort", "POST", None, post_abort),
        ("approve", "POST", None, post_approve),
        ("new-session", "POST", None, post_new_session),
        ("sessions", "GET", None, get_sessions),
        ("upload", "POST", None, post_upload),
        ("judge", "POST", None, judge.post_judge),
        ("judgement", "GET", "judge/([^/]+)", judge.get_judgement),
        ("auth", "GET", None, get_auth),
        ("machines", "GET", None, get_machines),
        ("account", "GET", None, get_account),
        ("models", "GET", None, get_models),
        ("open-control", "POST", "/v1/machines/([^/]+)/control", control.open_lease),
        ("block", "POST", "/v1/machines/([^/]+)/control/exec", control.execute_block),
        ("close-control", "DELETE", "/v1/machines/([^/]+)/control", control.close_lease),
        ("live", "POST", "machines/([^/]+)/live", live.create_link),
        ("revoke-live", "DELETE", "machines/([^/]+)/live", live.revoke_links),
        (LIVE_PAGE_ENDPOINT, "GET", "/live", live.get_page),
        (LIVE_PAGE_ENDPOINT, "POST", "/live", live.post_page),
    )
}
_UNKNOWN_ROUTE = Route("unknown", _reject_unknown_route)
ENDPOINTS = tuple(dict.fromkeys(route.endpoint for route in (*_ROUTES.values(), _UNKNOWN_ROUTE)))


def find_route(method: str, path: str) -> tuple[Route, tuple[str, ...]]:
    request_line = f"{method} {path}"
    for pattern, route in _ROUTES.items():
        if match := pattern.fullmatch(request_line):
            return route, tuple(map(unquote, match.groups()))
    return _UNKNOWN_ROUTE, ()
