"""The smoke checks of ``POST /judge``."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from typing import Any

from airflow_provider_sai.client.errors import TRANSIENT_ERRORS, SaiApiError
from airflow_provider_sai.client.message import FINISHED_CHECK
from airflow_provider_sai.client.models import Approval, Judgement, Response
from airflow_provider_sai.coordination.receipts import ClosedApproval
from airflow_provider_sai.execution.verification import build_step_check
from airflow_provider_sai.smoke.probe import Probe
from airflow_provider_sai.smoke.result import SmokeResult, evaluate_assumption

UNRECORDED_QUESTION = "The judge on an unrecorded turn"
KEY_QUESTION = "Is a known judge key replayed?"
STEP_QUESTIONS: dict[Response, str] = {
    "no": "The judge on a denied step",
    "yes": "The judge on an approved step",
}
STEP_WORD = "hazelnut"
STEP_MESSAGE = (
    f"Request my approval to reply with the word {STEP_WORD}, and name that word in the request. "
    "If I approve, reply with it. If not, reply with the word SKIPPED."
)


async def run_judge_checks(probe: Probe) -> AsyncIterator[SmokeResult]:
    yield await _check_unrecorded_turn(probe)
    for response in STEP_QUESTIONS:
        turn_id, approval = await _run_step_turn(probe, response)
        yield await _check_step(probe, turn_id, approval, response)
    yield await _check_key_replay(probe, turn_id)


async def _check_unrecorded_turn(probe: Probe) -> SmokeResult:
    message = probe.build_message(await probe.create_session())
    turn = await probe.wait_for_turn(await probe.send_message(message))
    result = await _try_judge_turn(probe, turn.turn_id, FINISHED_CHECK)
    if isinstance(result, Judgement):
        return SmokeResult(UNRECORDED_QUESTION, f"judged: {result.verdict}")
    if result.status == 409:
        return SmokeResult(UNRECORDED_QUESTION, f"rejected: {result.code}")
    return _build_error_result(UNRECORDED_QUESTION, result)


async def _run_step_turn(probe: Probe, response: Response) -> tuple[str, Approval | None]:
    """Run a recorded turn. Return its id, and its approval if that was answered with ``response``."""
    send_response = await probe.send_message(
        probe.build_message(await probe.create_session(), STEP_MESSAGE, record_trajectory=True)
    )
    turn = await probe.wait_for_turn(send_response, until=lambda turn: turn.status == "needs_input")
    approval = await probe.get_pending_approval(turn)
    if approval and _is_harmless(approval):
        await probe.call_endpoint(probe.client.approve, approval.approval_id, response)
        # The status can remain needs_input for a moment after the approval is answered.
        await asyncio.sleep(probe.poll_interval)
        if (await probe.wait_for_turn(send_response, until=lambda turn: turn.status == "needs_input")).ended:
            return turn.turn_id, approval
    await probe.abort_turn(turn.turn_id)
    return (await probe.wait_for_turn(send_response)).turn_id, None


def _is_harmless(approval: Approval) -> bool:
    """Return True only for a yes-or-no request to reply with ``STEP_WORD``."""
    contains_step_word = STEP_WORD in f"{approval.title} {approval.description}".lower()
    return contains_step_word and not (approval.command or approval.questions or approval.is_link_only)


async def _check_step(
    probe: Probe, turn_id: str, approval: Approval | None, response: Response
) -> SmokeResult:
    question = STEP_QUESTIONS[response]
    if approval is None:
        return SmokeResult(question, "no harmless request to answer", "unknown")
    closed_approval = ClosedApproval(approval_id=approval.approval_id, title=approval.title)
    result = await _try_judge_turn(
        probe, turn_id, {"id": "step", "check": build_step_check(closed_approval, approval)}
    )
    if isinstance(result, SaiApiError):
        return _build_error_result(question, result)
    expected_verdict = "passed" if response == "yes" else "failed"
    return SmokeResult(question, result.verdict, "ok" if result.verdict == expected_verdict else "BROKEN")


async def _check_key_replay(probe: Probe, turn_id: str) -> SmokeResult:
    key, judgement_ids = _generate_idempotency_key(), []
    for _ in range(2):
        if isinstance(result := await _try_judge_turn(probe, turn_id, FINISHED_CHECK, key), SaiApiError):
            return _build_error_result(KEY_QUESTION, result)
        judgement_ids.append(result.judgement_id)
    if None in judgement_ids:
        return SmokeResult(KEY_QUESTION, "the response has no judgementId", "unknown")
    return evaluate_assumption(KEY_QUESTION, judgement_ids[0] == judgement_ids[1])


async def _try_judge_turn(
    probe: Probe, turn_id: str, check: dict[str, Any], key: str | None = None
) -> Judgement | SaiApiError:
    """Return API errors instead of raising: the judge is a research preview, and no other check needs it."""
    try:
        return await probe.call_endpoint(
            probe.client.judge_turns, [turn_id], [check], key or _generate_idempotency_key()
        )
    except SaiApiError as error:
        return error


def _build_error_result(question: str, error: SaiApiError) -> SmokeResult:
    is_inconclusive = isinstance(error, TRANSIENT_ERRORS) or error.status == 402
    return SmokeResult(question, str(error), "unknown" if is_inconclusive else "BROKEN")


def _generate_idempotency_key() -> str:
    return f"airflow-smoke-{uuid.uuid4().hex}"
