"""``POST /judge`` and ``GET /judge/{id}``."""

import math

import pytest

from airflow_provider_sai.testing import Ask, Readings

from .raw_client import get_error

FINISHED_CHECK = {"id": "sai_finished", "check": "Sai carried the task out."}
TOTALS_CHECK = {"id": "totals", "check": "Every listed invoice has a total."}


def run_turn(api, options=None, **script):
    api.sai.script(**script)
    turn_id, _ = api.start_turn("List invoices", options)
    api.sai.finish_turn(turn_id)
    return turn_id


def post_judge(api, turn_ids, criteria=(FINISHED_CHECK, TOTALS_CHECK), **fields):
    return api.post("judge", json={"turns": turn_ids, "criteria": criteria, **fields})


def get_verdicts(response):
    body = response.raise_for_status().json()
    return body["verdict"], [result["verdict"] for result in body["criteria"]]


def test_judgement_is_returned_stored_and_leaves_the_turn_unchanged(api):
    turn_id = run_turn(api)
    record = api.get_turn(turn_id)
    body = post_judge(api, [turn_id], [FINISHED_CHECK, TOTALS_CHECK | {"returnEvidence": True}]).json()
    assert (body["verdict"], body["turns"], body["task"]) == ("passed", [turn_id], "List invoices")
    assert [(result["id"], "evidence" in result) for result in body["criteria"]] == [
        ("sai_finished", False),
        ("totals", True),
    ]
    assert api.get(f"judge/{body['judgementId']}").json() == body
    assert get_error(api.get("judge/unknown")) == (404, "judgement_not_found")
    assert [(judgement.id, judgement.turn_ids, judgement.criteria) for judgement in api.sai.judgements] == [
        (body["judgementId"], [turn_id], body["criteria"])
    ]
    assert api.get_turn(turn_id) == record


@pytest.mark.parametrize(
    ("script", "expected_verdicts"),
    [
        ({"blocked": "Sign in"}, ("failed", ["failed", "failed"])),
        ({"blocked": "Sign in", "user_checks_pass": True}, ("failed", ["failed", "passed"])),
        ({"fail": "agent_error"}, ("failed", ["failed", "failed"])),
        ({"fail": "output_invalid"}, ("passed", ["passed", "passed"])),
    ],
)
def test_verdicts_depend_on_the_last_turn(api, script, expected_verdicts):
    turn_id = run_turn(api, **script)
    assert get_verdicts(post_judge(api, [turn_id])) == expected_verdicts
    assert get_verdicts(post_judge(api, [turn_id, run_turn(api)]))[0] == "passed"


@pytest.mark.parametrize(("response", "expected"), [("yes", "passed"), ("no", "failed"), (None, "failed")])
def test_criterion_naming_a_denied_or_expired_approval_fails(api, clock, response, expected):
    api.sai.script(approvals=[Ask("Pay Acme", expires_in=10)])
    turn_id, _ = api.start_turn()
    if response:
        api.sai.answer(turn_id, response)
    clock.advance(100)
    criteria = [FINISHED_CHECK, {"id": "paid", "check": "The step 'Pay Acme' was carried out."}]
    response = post_judge(api, [turn_id, run_turn(api)], criteria)
    assert get_verdicts(response) == (expected, ["passed", expected])


def test_scripted_verdict_overrides_the_derived_one(api):
    turn_id = run_turn(api, blocked="Sign in")
    api.sai.script_judge("invoice", verdict="unverifiable", evidence="No list was shown.", times=2)
    api.sai.script_judge(verdict="passed")
    assert get_verdicts(post_judge(api, [turn_id])) == ("unverifiable", ["passed", "unverifiable"])
    assert (
        post_judge(api, [turn_id], TOTALS_CHECK["check"]).json()["criteria"][0]["evidence"]
        == "No list was shown."
    )
    assert get_verdicts(post_judge(api, [turn_id])) == ("passed", ["passed", "passed"])
    with pytest.raises(ValueError, match="verdict must be one of"):
        api.sai.script_judge(verdict="ok")


def test_known_idempotency_key_returns_the_earlier_judgement(api):
    turn_id = run_turn(api)
    first_body = post_judge(api, [turn_id], idempotency_key="k").json()
    api.sai.script_judge()
    replay = post_judge(api, [turn_id], "Other criteria", idempotency_key="k").json()
    assert replay == first_body | {"idempotent_replay": True}
    assert post_judge(api, [turn_id], idempotency_key="other").json()["verdict"] == "failed"
    assert (api.sai.count("judge"), len(api.sai.judgements)) == (3, 2)


@pytest.mark.parametrize(
    "fields",
    [
        {"turns": []},
        {"turns": "turn_1"},
        {"turns": [1]},
        {"turns": [f"turn_{index}" for index in range(21)]},
        {"criteria": None},
        {"criteria": "x" * 4001},
        {"criteria": [TOTALS_CHECK, TOTALS_CHECK]},
        {"task": ""},
        {"idempotency_key": ["k"]},
        {"judges": {"probe": True}},
        {"judges": True},
        {"success_criteria": "x"},
    ],
)
def test_invalid_body_is_rejected(api, fields):
    body = {"turns": [run_turn(api)], "criteria": "Done", **fields}
    assert (api.post("judge", json=body).status_code, api.sai.judgements) == (400, [])


def test_turns_must_exist_have_ended_and_share_a_session(api, clock):
    first_id = run_turn(api)
    api.create_session()
    api.sai.script(finalizing=math.inf)
    second_id, _ = api.start_turn()
    assert get_error(post_judge(api, [first_id, "unknown"])) == (404, "turn_not_found")
    assert get_error(post_judge(api, [first_id, second_id])) == (400, "mixed_sessions")
    for expected_status in ("running", "finalizing"):
        assert api.get_state(second_id) == expected_status
        assert get_error(post_judge(api, [second_id])) == (409, "turn_not_finished")
        clock.advance(100)


def test_unrecorded_turn_returns_409_if_configured_rejected(start_emulator):
    api = start_emulator(readings=Readings(unrecorded_turns="rejected"))
    recorded_id = run_turn(api, {"recordTrajectory": True})
    assert post_judge(api, [recorded_id]).status_code == 200
    assert get_error(post_judge(api, [recorded_id, run_turn(api)])) == (409, "trajectory_not_recorded")


def test_rate_limit_is_120_calls_an_hour(api, clock):
    turn_id = run_turn(api)
    assert [post_judge(api, [turn_id]).status_code for _ in range(121)] == [200] * 120 + [429]
    clock.advance(3600)
    assert post_judge(api, [turn_id]).status_code == 200
