"""``POST /judge`` and ``GET /judge/{id}``: validation, idempotency and the response."""

from typing import Any

from ..records import JudgementRecord
from ..state.account import Account, generate_id
from ..state.turn import Turn
from ..state.verdicts import combine_verdicts, evaluate_criterion
from .http_types import HttpError, HttpRequest, HttpResponse, build_json_response
from .validation import require, validate_criteria, validate_idempotency_key

_MAX_TURNS = 20
_FIELDS = ("turns", "criteria", "task", "judges", "idempotency_key")


def post_judge(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    body = request.get_json_object()
    _validate_body(body)
    key = body.get("idempotency_key")
    if key in account.judgements_by_key:
        return build_json_response(
            _build_response(account.judgements_by_key[key]) | {"idempotent_replay": True}
        )
    turns = _find_turns(account, body["turns"], now)
    criteria = body["criteria"]
    checks = [{"check": criteria, "returnEvidence": True}] if isinstance(criteria, str) else criteria
    results = [evaluate_criterion(check, turns, account.verdict_scripts) for check in checks]
    judgement = JudgementRecord(
        id=generate_id("judgement"),
        turn_ids=body["turns"],
        task=body.get("task", turns[0].message.text),
        criteria=results,
        verdict=combine_verdicts(results),
        idempotency_key=key,
        created_at=now,
    )
    account.judgements[judgement.id] = judgement
    if key is not None:
        account.judgements_by_key[key] = judgement
    return build_json_response(_build_response(judgement))


def get_judgement(account: Account, request: HttpRequest, now: float) -> HttpResponse:
    if judgement := account.judgements.get(request.path_params[0]):
        return build_json_response(_build_response(judgement))
    raise HttpError(404, "judgement_not_found", "This account has no such judgement.")


def _validate_body(body: dict[str, Any]) -> None:
    for name in body:
        require(name in _FIELDS, f"Unknown field {name!r}.")
    turn_ids = body.get("turns")
    require(
        isinstance(turn_ids, list)
        and 1 <= len(turn_ids) <= _MAX_TURNS
        and all(isinstance(turn_id, str) and turn_id for turn_id in turn_ids),
        f"turns must be a list of 1 to {_MAX_TURNS} turn ids.",
    )
    validate_criteria(body.get("criteria"), "criteria")
    if "task" in body:
        require(isinstance(body["task"], str) and body["task"].strip(), "task must be a non-empty string.")
    validate_idempotency_key(body)
    judges = body.get("judges", {})
    require(
        isinstance(judges, dict) and judges.keys() <= {"criteria", "transitions", "probe"},
        "judges must be an object with criteria, transitions or probe.",
    )
    if judges.get("transitions") or judges.get("probe"):
        raise HttpError(400, "not_supported", "Only the criteria judge is available.")


def _find_turns(account: Account, turn_ids: list[str], now: float) -> list[Turn]:
    if unknown_ids := [turn_id for turn_id in turn_ids if turn_id not in account.turns]:
        raise HttpError(404, "turn_not_found", f"This account has no turn {unknown_ids[0]}.")
    turns = [account.advance_turn(account.turns[turn_id], now) for turn_id in turn_ids]
    if len({turn.session_id for turn in turns}) > 1:
        raise HttpError(400, "mixed_sessions", "The turns belong to more than one session.")
    for turn in turns:
        if turn.get_final_result(now) is None:
            raise HttpError(409, "turn_not_finished", f"{turn.id} is {turn.get_status(now)}.")
        if account.readings.unrecorded_turns == "rejected" and not turn.message.records_trajectory:
            raise HttpError(409, "trajectory_not_recorded", f"{turn.id} was sent without recordTrajectory.")
    return turns


def _build_response(judgement: JudgementRecord) -> dict[str, Any]:
    check_count = len(judgement.criteria)
    passed_count = sum(result["verdict"] == "passed" for result in judgement.criteria)
    return {
        "judgementId": judgement.id,
        "verdict": judgement.verdict,
        "summary": f"Checks passed: {passed_count}/{check_count}.",
        "task": judgement.task,
        "criteria": judgement.criteria,
        "turns": judgement.turn_ids,
        "usage": {"inputTokens": 4_000 * len(judgement.turn_ids), "outputTokens": 100 * check_count},
        "researchPreview": True,
    }
