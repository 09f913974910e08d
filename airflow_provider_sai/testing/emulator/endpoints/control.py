"""Direct control endpoints: open a lease, execute a code block, close the lease."""

import json

from ..state.account import Account
from ..state.machine import LEASE_IDLE_TIMEOUT_SECONDS, MachineState
from .http_types import HttpError, HttpRequest, HttpResponse, build_json_response

_MAX_LEASE_WAIT_SECONDS = 180
_MAX_CODE_LENGTH = 200_000
_MAX_RESULT_LENGTH = 256_000


def open_lease(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    machine = _get_machine(account, request, now)
    settings = machine.settings
    if settings.os == "android":
        raise HttpError(400, "machine_not_supported", "This computer has no direct control.")
    if settings.kind == "own" and not settings.allows_code:
        raise HttpError(403, "own_computer_access_off", "Code is turned off on this computer.")
    if settings.fails_to_start or (settings.kind == "own" and not settings.online):
        raise HttpError(503, "machine_unavailable", "The computer can't be reached.")
    body = {"machineId": settings.id, "expiresAfterIdleSec": LEASE_IDLE_TIMEOUT_SECONDS}
    if machine.lease_used_at is not None:
        return build_json_response(body)
    if machine.is_busy(now) or machine.wake(now) > now:
        busy_response = HttpError(409, "machine_busy", "A turn holds the computer.").response
        busy_response.long_poll_seconds = _MAX_LEASE_WAIT_SECONDS
        return busy_response
    account.limits.consume("lease", now)
    machine.lease_used_at, machine.closed_reason = now, None
    return build_json_response(body, 201)


def execute_block(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    machine, body = _get_machine(account, request, now), request.get_json_object()
    code, timeout_ms = body.get("code"), body.get("timeoutMs", 120_000)
    is_valid = isinstance(code, str) and len(code) <= _MAX_CODE_LENGTH and timeout_ms in range(1000, 300_001)
    if not is_valid or body.keys() - {"code", "timeoutMs"}:
        raise HttpError(400, "invalid_body", "The body takes code and timeoutMs, within their limits.")
    if machine.lease_used_at is None:
        if machine.closed_reason:
            raise HttpError(410, "control_closed", "Open a new lease.", reason=machine.closed_reason)
        raise HttpError(404, "control_not_open", "This key has no lease on the computer.")
    machine.lease_used_at = now
    runner = account.block_runner
    block_result = (
        runner(machine.settings.id, str(code)) if runner else machine.disk.handle_block(str(code), now)
    )
    if len(text := json.dumps(block_result.get("result"), separators=(",", ":"))) > _MAX_RESULT_LENGTH:
        block_result["result"] = text[:_MAX_RESULT_LENGTH]
    return build_json_response(
        {"result": None, "logs": [], "observations": [], "variables": {}, "durationMs": 0} | block_result
    )


def close_lease(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    machine = _get_machine(account, request, now)
    if machine.lease_used_at is not None:
        machine.close_lease("closed", now)
        if account.plan == "free" and machine.settings.kind == "cloud":
            del account.machines[machine.settings.id]
    return HttpResponse(204)


def _get_machine(account: Account, request: HttpRequest, now: float) -> MachineState:
    if (machine := account.machines.get(request.path_params[0])) is None:
        raise HttpError(404, "machine_not_found", "This account has no such computer.")
    machine.advance(now)
    return machine
