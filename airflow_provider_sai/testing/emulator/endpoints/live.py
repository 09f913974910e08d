"""Live screen endpoints: create and revoke links, and serve a stub page for the screen."""

import secrets
from importlib.resources import files

from .. import output
from ..state.account import Account
from .http_types import HttpError, HttpRequest, HttpResponse, build_json_response, omit_none

_LINK_TTL_SECONDS = 1800


def create_link(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    machine = account.get_machine(request.path_params[0], 404)
    is_starting = machine.ready_at is not None and machine.ready_at > now
    if is_starting or not account.is_online(machine):
        raise HttpError(409, "machine_not_running", "The computer is asleep or starting.")
    body = {"machineId": machine.settings.id, "width": 1280, "height": 800}
    body["websocketUrl"] = f"{account.origin.replace('http', 'ws', 1)}/ws?token=ws_{secrets.token_hex(16)}"
    if account.readings.has_live_url:
        token = f"live_{secrets.token_hex(16)}"
        machine.link_expiry_by_token[token] = now + _LINK_TTL_SECONDS
        body |= {
            "liveUrl": f"{account.origin}/live#{token}",
            "expiresAt": int((now + _LINK_TTL_SECONDS) * 1000),
        }
    return build_json_response(omit_none(body))


def revoke_links(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    machine = account.get_machine(request.path_params[0], 404)
    revoked_count = len(machine.get_valid_link_tokens(now))
    machine.link_expiry_by_token.clear()
    return build_json_response({"machineId": machine.settings.id, "revoked": revoked_count})


def get_page(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    page = files(output) / "screens" / "live.html"
    return HttpResponse(200, page.read_bytes(), "text/html; charset=utf-8")


def post_page(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    """Validate the page's link token. If the body has ``finish``, unblock the machine's sessions."""
    body = request.get_json_object()
    for machine in account.machines.values():
        if body.get("token") in machine.get_valid_link_tokens(now):
            if body.get("finish"):
                machine.use_screen()
            return build_json_response({"computer": machine.settings.id})
    raise HttpError(403, "This link has expired or was revoked.")
