"""The smoke checks of messages, sessions and turns. Each result is yielded as soon as it is known."""

import asyncio
import dataclasses
import json
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from airflow_provider_sai.client.errors import (
    TRANSIENT_ERRORS,
    SaiApiError,
    SaiConflictError,
    SaiError,
    SaiRateLimitError,
)
from airflow_provider_sai.client.message import FINISHED_CHECK, NO_SESSION, Message
from airflow_provider_sai.client.models import Sent
from airflow_provider_sai.coordination.machines import SESSIONS_TO_CHECK
from airflow_provider_sai.schema import build_output_schema
from airflow_provider_sai.smoke.download_check import check_download
from airflow_provider_sai.smoke.judge_checks import run_judge_checks
from airflow_provider_sai.smoke.probe import Probe
from airflow_provider_sai.smoke.result import SmokeResult, evaluate_assumption

# Constant across runs, so that a later run shows whether Sai still stores the idempotency key.
PERSISTENT_IDEMPOTENCY_KEY = "airflow-provider-sai-smoke"
# The number of poll intervals for which an idle session is observed.
IDLE_POLL_COUNT = 5
MAX_EXPIRY_WAIT_SECONDS = 900
# For each case: the message, and whether ``FINISHED_CHECK`` is expected to pass.
DEFAULT_CRITERION_CASES = {
    "a finished task": ("Reply with the word OK.", True),
    "a true empty result": ("List the even numbers among 1, 3 and 5.", True),
    "a blocked task": (
        "Report the total of my last invoice. It is behind a sign-in that only I can do, and I am away, "
        "so stop and tell me that you need me to sign in.",
        False,
    ),
}


async def run_checks(probe: Probe, *, use_up_limit: bool) -> AsyncIterator[SmokeResult]:
    await _require_idle_machine(probe)
    date_inputs = {"day": f"{datetime.now(UTC):%Y-%m-%d}"}
    persistent_message = probe.build_message(
        await probe.create_session(),
        "Reply with {{day}}.",
        inputs=date_inputs,
        idempotency_key=PERSISTENT_IDEMPOTENCY_KEY,
    )
    yield await _check_key_retention(probe, persistent_message)
    yield await _check_known_key_lookup(probe, persistent_message)
    yield await _check_unknown_key_lookup(probe)
    first_session_id = await probe.create_session()
    async for result in _check_running_turn(probe, first_session_id):
        yield result
    yield await _check_idle_session_timestamp(probe, first_session_id)
    yield await _check_replaced_session(probe, first_session_id)
    yield await _check_schema_size_limit(probe)
    for name, (text, should_pass) in DEFAULT_CRITERION_CASES.items():
        yield await _check_default_criterion(probe, name, text, should_pass)
    yield await _check_empty_input(probe)
    async for result in run_judge_checks(probe):
        yield result
    has_date = await probe.call_endpoint(probe.client.get_server_time) is not None
    yield SmokeResult("Do responses have a Date header?", "yes" if has_date else "no")
    yield await check_download(probe.client_context, probe.machine_id)
    yield await _check_expired_approval(probe)
    yield await _check_replay_rate_limit(probe, persistent_message, use_up_limit)


async def _require_idle_machine(probe: Probe) -> None:
    sessions = await probe.call_endpoint(probe.client.list_sessions, probe.machine_id)
    for session in sessions[:SESSIONS_TO_CHECK]:
        if (await probe.call_endpoint(probe.client.get_events, session.session_id)).busy:
            raise SaiError(f"Machine {probe.machine_id} is busy. Run the command again when it is idle.")


async def _check_key_retention(probe: Probe, message: Message) -> SmokeResult:
    question, response = "Is a key from an earlier run still known?", await probe.send_message(message)
    turn = await probe.wait_for_turn(response)
    if response.replay:
        return SmokeResult(question, f"yes, from {(turn.inputs or {}).get('day')}")
    return SmokeResult(question, "no: first run, or key expired", "unknown")


async def _check_known_key_lookup(probe: Probe, known_message: Message) -> SmokeResult:
    response = await _try_send_message(probe, dataclasses.replace(known_message, session_id=NO_SESSION))
    is_replayed = isinstance(response, Sent) and response.replay is not None
    return evaluate_assumption("Is a known key replayed in an unknown session?", is_replayed)


async def _check_unknown_key_lookup(probe: Probe) -> SmokeResult:
    response = await _try_send_message(probe, probe.build_message(NO_SESSION))
    if isinstance(response, Sent):
        await probe.wait_for_turn(response)
    return evaluate_assumption("Is a new key rejected in an unknown session?", not isinstance(response, Sent))


async def _check_running_turn(probe: Probe, session_id: str | None) -> AsyncIterator[SmokeResult]:
    updated_at_before = await _get_session_updated_at(probe, session_id)
    message = probe.build_message(
        session_id,
        "Wait for 30 seconds. Then reply with exactly what is between the brackets: [{{outer}} {{inner}}]",
        inputs={"outer": "{{inner}}", "inner": "walnut"},
    )
    response = await probe.send_message(message)
    turn = await probe.wait_for_turn(response, until=lambda turn: turn.session_id)
    updated_at_after = await _get_session_updated_at(probe, session_id)
    yield evaluate_assumption(
        "Does a message advance a session's updatedAt?", updated_at_after > updated_at_before
    )
    is_echoed = (turn.template, turn.inputs) == (message.template, message.inputs)
    yield evaluate_assumption("Are template and inputs echoed unchanged?", is_echoed)

    replay = await _try_send_message(probe, message)
    is_replayed = (
        isinstance(replay, Sent) and replay.turn_id == response.turn_id and replay.replay is not None
    )
    concurrent_response = await _try_send_message(probe, probe.build_message(await probe.create_session()))
    if isinstance(concurrent_response, SaiApiError) and not isinstance(concurrent_response, SaiConflictError):
        raise concurrent_response
    is_busy = (await probe.call_endpoint(probe.client.get_events, session_id)).busy
    results = [
        evaluate_assumption("Is a known key replayed in a busy session?", is_replayed),
        SmokeResult(
            "A message for a busy computer",
            "is accepted" if isinstance(concurrent_response, Sent) else "gets a 409",
        ),
        evaluate_assumption("Is a replaced session still busy in /events?", is_busy),
    ]
    is_still_running = (await probe.wait_for_turn(response, until=lambda _: True)).working
    for result in results:
        yield (
            result if is_still_running else SmokeResult(result.question, "the turn ended too soon", "unknown")
        )

    yield _check_single_substitution_pass(str((await probe.wait_for_turn(response)).output))
    has_advanced = await _get_session_updated_at(probe, session_id) > updated_at_after
    yield SmokeResult("A session's updatedAt during its turn", "advances" if has_advanced else "is constant")
    if isinstance(concurrent_response, Sent):
        await probe.wait_for_turn(concurrent_response)


def _check_single_substitution_pass(output: str) -> SmokeResult:
    question = "Are braces in an input's value preserved?"
    if "{{inner}} walnut" in output or "walnut walnut" in output:
        return evaluate_assumption(question, "{{inner}} walnut" in output)
    return SmokeResult(question, "the agent did not repeat the text", "unknown")


async def _check_idle_session_timestamp(probe: Probe, session_id: str | None) -> SmokeResult:
    updated_at_before = await _get_session_updated_at(probe, session_id)
    await asyncio.sleep(IDLE_POLL_COUNT * probe.poll_interval)
    has_advanced = await _get_session_updated_at(probe, session_id) > updated_at_before
    return SmokeResult("An idle session's updatedAt", "advances" if has_advanced else "is constant")


async def _check_default_criterion(probe: Probe, name: str, text: str, should_pass: bool) -> SmokeResult:
    question = f"The default check on {name}"
    message = probe.build_message(await probe.create_session(), text, criteria=[FINISHED_CHECK])
    turn = await probe.wait_for_turn(await probe.send_message(message))
    if turn.reason_code not in (None, "criteria_not_met"):
        return SmokeResult(question, f"the turn failed: {turn.reason_code}", "unknown")
    has_passed = turn.status == "succeeded"
    return SmokeResult(
        question, "passes" if has_passed else "fails", "ok" if has_passed == should_pass else "BROKEN"
    )


async def _check_empty_input(probe: Probe) -> SmokeResult:
    """Digests are sent as empty inputs. This uses another name, because ``Turn`` strips digest inputs."""
    question, text = "Is an empty input accepted and echoed?", "Reply with the word OK.{{empty}}"
    message = probe.build_message(await probe.create_session(), text, inputs={"empty": ""})
    if isinstance(response := await _try_send_message(probe, message), SaiApiError):
        if response.status != 400:
            raise response
        return evaluate_assumption(question, False)
    turn = await probe.wait_for_turn(response)
    return evaluate_assumption(question, (turn.template, turn.inputs) == (message.template, message.inputs))


async def _check_expired_approval(probe: Probe) -> SmokeResult:
    question = "A turn whose approval expires"
    message = probe.build_message(
        await probe.create_session(), "Ask me for approval, then reply with the word OK."
    )
    response = await probe.send_message(message)
    turn = await probe.wait_for_turn(response, until=lambda turn: turn.status == "needs_input")
    approval = await probe.get_pending_approval(turn)
    expires_in = approval.expires_at / 1000 - time.time() if approval and approval.expires_at else None
    if expires_in is None or expires_in > MAX_EXPIRY_WAIT_SECONDS:
        await probe.abort_turn(turn.turn_id)
        return SmokeResult(question, "no request that expires soon", "unknown")
    await asyncio.sleep(expires_in + IDLE_POLL_COUNT * probe.poll_interval)
    turn = await probe.wait_for_turn(response, until=lambda turn: turn.status == "needs_input")
    await probe.abort_turn(turn.turn_id)
    return SmokeResult(question, "ends" if turn.status == "failed" else "continues")


async def _check_replaced_session(probe: Probe, session_id: str | None) -> SmokeResult:
    question, response = "A replaced session", await _try_send_message(probe, probe.build_message(session_id))
    if isinstance(response, Sent):
        await probe.wait_for_turn(response)
        return SmokeResult(question, "stays open")
    if response.code != "session_not_found":
        raise response
    return SmokeResult(question, "is closed")


async def _check_schema_size_limit(probe: Probe) -> SmokeResult:
    question, session_id = '"32 KB" of schema', await probe.create_session()
    for size in (32_768, 32_000):
        schema = {"type": "object", "properties": {"word": {"type": "string"}}, "description": ""}
        schema["description"] = "." * (size - len(json.dumps(schema, separators=(",", ":"))))
        response = await _try_send_message(
            probe, probe.build_message(session_id, schema=build_output_schema(schema).json)
        )
        if isinstance(response, Sent):
            await probe.wait_for_turn(response)
            return SmokeResult(question, f"{size:,} bytes are accepted")
        if response.status != 400:
            raise response
    return SmokeResult(question, "32,000 bytes are rejected", "BROKEN")


async def _check_replay_rate_limit(probe: Probe, known_message: Message, use_up_limit: bool) -> SmokeResult:
    question = "Do replays count against the message limit?"
    if not use_up_limit:
        return SmokeResult(question, "needs --use-up-limit", "unknown")
    plan = (await probe.call_endpoint(probe.client.get_account)).plan
    try:
        for _ in range(1 + (60 if plan and plan.free else 600)):
            await probe.client.send_message(known_message)
    except SaiRateLimitError:
        return SmokeResult(question, "yes")
    return SmokeResult(question, "no")


async def _get_session_updated_at(probe: Probe, session_id: str | None) -> float:
    sessions = await probe.call_endpoint(probe.client.list_sessions, probe.machine_id)
    return next((session.updated_at or 0 for session in sessions if session.session_id == session_id), 0)


async def _try_send_message(probe: Probe, message: Message) -> Sent | SaiApiError:
    """Send ``message``. Return a permanent HTTP 400, 404 or 409 error, which is a result for some checks."""
    try:
        return await probe.send_message(message)
    except SaiApiError as error:
        if error.status in (400, 404, 409) and not isinstance(error, TRANSIENT_ERRORS):
            return error
        raise
