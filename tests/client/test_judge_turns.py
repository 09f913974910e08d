"""``SaiHook.judge_turns``, over real HTTP."""

import asyncio
import math

import pytest

from airflow_provider_sai import (
    SaiApiError,
    SaiConflictError,
    SaiHook,
    SaiInvalidRequestError,
    SaiNotFoundError,
    SaiRateLimitError,
)
from airflow_provider_sai._airflow import runtime
from airflow_provider_sai.testing import Readings

pytestmark = pytest.mark.sai(turn_duration=0)


@pytest.fixture
def hook(sai):
    return SaiHook(retry_for=0)


@pytest.fixture
def turn_id(hook):
    return hook.send_message("List the invoices.").turn_id


@pytest.mark.parametrize(
    ("criteria", "expected_id"),
    [
        ("Each has a total.", None),
        ({"totals": "Each has a total."}, "totals"),
        ([{"id": "totals", "check": "Each has a total."}], "totals"),
    ],
    ids=["sentence", "mapping", "list"],
)
def test_each_form_of_criteria_is_judged(sai, hook, turn_id, criteria, expected_id):
    judgement = hook.judge_turns(turn_id, criteria)
    [record], [result] = sai.judgements, judgement.criteria
    assert (judgement.judgement_id, judgement.verdict, record.turn_ids) == (record.id, "passed", [turn_id])
    assert (result.id, result.check, result.verdict) == (expected_id, "Each has a total.", "passed")
    assert (record.task, judgement.usage.input_tokens > 0) == ("List the invoices.", True)


@pytest.mark.parametrize("verdict", ["failed", "unverifiable"])
def test_negative_verdict_is_returned_with_its_evidence(sai, hook, turn_id, verdict):
    sai.script_judge("total", verdict=verdict, evidence="No total was read.")
    judgement = hook.judge_turns(turn_id, "Each has a total.")
    assert (judgement.verdict, judgement.criteria[0].evidence) == (verdict, "No total was read.")


def test_async_variant_judges_several_turns_against_task(sai, hook, turn_id):
    turn_ids = (turn_id, hook.send_message("Go on.").turn_id)
    asyncio.run(hook.ajudge_turns(turn_ids, "It is done.", task="List all invoices."))
    assert [(record.turn_ids, record.task) for record in sai.judgements] == [
        (list(turn_ids), "List all invoices.")
    ]


def test_only_explicit_idempotency_key_replays_across_calls(hook, turn_id):
    keys = (None, None, "k", "k")
    judgement_ids = [
        hook.judge_turns(turn_id, "It is done.", idempotency_key=key).judgement_id for key in keys
    ]
    assert (len(set(judgement_ids)), judgement_ids[2]) == (3, judgement_ids[3])


@pytest.mark.parametrize("fault", ["lost_answer", "truncated", 503])
def test_retry_after_transient_error_is_billed_once(sai, turn_id, fault):
    sai.fault("judge", fault)
    assert SaiHook().judge_turns(turn_id, "It is done.").verdict == "passed"
    assert (sai.count("judge"), len(sai.judgements)) == (2, 1)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"turn_ids": []}, r"turn_ids\D+0\b"),
        ({"turn_ids": [f"turn_{index}" for index in range(21)]}, r"turn_ids\D+21\b"),
        ({"turn_ids": [None]}, "turn_ids"),
        ({"turn_ids": " "}, "turn_ids"),
        ({"criteria": ""}, "criteria"),
        ({"criteria": {}}, "criteria"),
        ({"criteria": None}, "criteria"),
        ({"task": " "}, "task"),
        ({"idempotency_key": "k" * 256}, "idempotency_key"),
    ],
)
def test_invalid_argument_is_rejected_before_any_request(sai, hook, arguments, expected_message):
    with pytest.raises(SaiInvalidRequestError, match=expected_message):
        hook.judge_turns(**{"turn_ids": "turn_1", "criteria": "It is done."} | arguments)
    assert sai.count() == 0


def test_rejection_has_type_and_code_and_is_not_retried(sai, hook, turn_id):
    running_turn_id = sai.start_foreign_turn("m1", math.inf)
    cases = [
        (["unknown"], SaiNotFoundError, "turn_not_found"),
        ([running_turn_id], SaiConflictError, "turn_not_finished"),
        ([turn_id, running_turn_id], SaiApiError, "mixed_sessions"),
    ]
    for turn_ids, expected_type, expected_code in cases:
        with pytest.raises(expected_type) as exc_info:
            SaiHook().judge_turns(turn_ids, "It is done.")
        assert exc_info.value.code == expected_code
    assert sai.count("judge") == len(cases)


@pytest.mark.sai(readings=Readings(unrecorded_turns="rejected"))
def test_unrecorded_turn_is_rejected_if_server_requires_trajectory(hook, turn_id):
    with pytest.raises(SaiConflictError) as exc_info:
        hook.judge_turns(turn_id, "It is done.")
    assert exc_info.value.code == "trajectory_not_recorded"
    recorded_turn_id = hook.send_message("List the invoices.", record_trajectory=True).turn_id
    assert hook.judge_turns(recorded_turn_id, "It is done.").verdict == "passed"


@pytest.mark.sai(rate_limits={"judge": (1, 3600)})
def test_rate_limit_error_has_retry_after(hook, turn_id):
    hook.judge_turns(turn_id, "It is done.")
    with pytest.raises(SaiRateLimitError) as exc_info:
        hook.judge_turns(turn_id, "It is done.")
    assert 3000 < exc_info.value.retry_after <= 3600


def test_unknown_verdict_and_malformed_fields_are_tolerated(sai, hook, turn_id):
    body = {"verdict": "partial", "criteria": [7, {"id": "a", "score": "high"}], "usage": "none"}
    sai.fault("judge", 200, body=body)
    judgement = hook.judge_turns(turn_id, "It is done.")
    assert (judgement.verdict, [(criterion.id, criterion.score) for criterion in judgement.criteria]) == (
        "partial",
        [("a", None)],
    )


@pytest.mark.parametrize("secret", ["fig-Tree-77", "fig\\Tree'\"77"])
def test_masked_secret_in_criteria_is_redacted_from_errors(sai, hook, turn_id, monkeypatch, secret):
    monkeypatch.setattr(runtime, "get_masked_values", lambda: {secret})
    sai.fault("judge", 400, body={"error": f"Invalid check: typed {secret}"})
    with pytest.raises(SaiApiError, match=r"typed \*\*\*"):
        hook.judge_turns(turn_id, {"typed": f"The agent typed {secret}"})
