import datetime
import math

import pydantic
import pytest

from airflow_provider_sai.testing import Machine

from .raw_client import START_TIME, get_error

CHECKS = [{"id": "a", "check": "A?"}, {"id": "b", "check": "B?", "returnEvidence": True}]


def test_turn_status_changes_from_running_to_finalizing_to_succeeded(api, clock):
    api.sai.script(output="42", finalizing=5)
    turn_id, session_id = api.start_turn()
    clock.advance(59)
    assert [api.get_turn(turn_id)[key] for key in ("status", "sessionId", "usage")] == [
        "running",
        session_id,
        None,
    ]
    clock.advance(1)
    assert [api.get_turn(turn_id)[key] for key in ("status", "output")] == ["finalizing", None]
    assert api.get_events(session_id)["status"] == "idle"
    clock.advance(5)
    assert [api.get_turn(turn_id)[key] for key in ("status", "output", "reason_code")] == [
        "succeeded",
        "42",
        None,
    ]
    assert api.get_turn(turn_id)["usage"]["inputTokens"] > 0


def test_timestamps_are_scheduled_times_not_read_times(api, clock):
    api.sai.script(start_delay=7, duration=10)
    api.start_turn()
    clock.advance(1000)
    (record,) = api.sai.turns
    assert (record.sent_at, record.started_at, record.ended_at) == (
        START_TIME,
        START_TIME + 7,
        START_TIME + 17,
    )


def test_only_structured_turn_has_template_inputs_and_evidence(api, clock):
    plain_turn_id, _ = api.start_turn("Keep {{this}}")
    clock.advance(60)
    structured_turn_id, _ = api.start_turn("Pay {{payee}}", {"inputs": {"payee": "Acme"}})
    assert not {"template", "inputs", "evidence"} & api.get_turn(plain_turn_id).keys()
    record = api.get_turn(structured_turn_id)
    assert (record["template"], record["inputs"], record["evidence"]) == (
        "Pay {{payee}}",
        {"payee": "Acme"},
        [],
    )
    assert [turn.message for turn in api.sai.turns] == ["Keep {{this}}", "Pay Acme"]


@pytest.mark.parametrize(
    ("fail", "passed"),
    [(None, [True, True]), ("criteria_not_met", [True, False]), ("criteria_unchecked", [])],
)
def test_evidence_is_consistent_with_reason_code(api, fail, passed):
    api.sai.script(fail=fail, duration=0)
    evidence = api.get_turn(api.start_turn(options={"success_criteria": CHECKS})[0])["evidence"]
    assert [entry["passed"] for entry in evidence] == [entry["score"] >= 0.5 for entry in evidence] == passed
    assert ["evidence" in entry for entry in evidence] == [False, True][: len(passed)]


def test_string_criterion_has_one_evidence_entry_without_id_or_score(api):
    api.sai.script(duration=0)
    (entry,) = api.get_turn(api.start_turn(options={"success_criteria": "It is done."})[0])["evidence"]
    assert entry.keys() == {"passed", "evidence"}


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            {"error_code": "insufficient_credits"},
            {"reason_code": "agent_error", "error_code": "insufficient_credits"},
        ),
        ({"fail": "brand_new", "raw_answer": "Why"}, {"reason_code": "brand_new", "raw_answer": "Why"}),
        ({"fail": "output_invalid", "output_errors": ["/a bad"]}, {"output_errors": ["/a bad"]}),
    ],
)
def test_scripted_failure_fields_are_returned(api, script, expected):
    api.sai.script(duration=0, **script)
    record = api.get_turn(api.start_turn(options={"inputs": {}})[0])
    assert record.items() >= {"status": "failed", "output": None, **expected}.items()
    assert api.sai.turns[0].acted


@pytest.mark.parametrize("reason", ["machine_unavailable", "not_started"])
def test_turn_that_fails_before_start_is_never_delivered(api, clock, reason):
    api.sai.script(fail=reason)
    turn_id, _ = api.start_turn()
    assert api.get_state(turn_id) == "running"
    clock.advance(60)
    assert (api.get_state(turn_id), api.get_turn(turn_id)["sessionId"], api.sai.get_turn(turn_id).acted) == (
        reason,
        None,
        False,
    )


def test_oldest_script_matching_rendered_message_is_used(api):
    api.sai.script("Acme", output="acme", times=2, duration=0)
    api.sai.script(output="other", times=None, duration=0)
    for payee in ("Bolt", "Acme", "Acme", "Acme", "Bolt"):
        api.start_turn("Pay {{payee}}", {"inputs": {"payee": payee}})
    assert [turn.output for turn in api.sai.turns] == ["other", "acme", "acme", "other", "other"]


@pytest.mark.parametrize("output", [None, {"wrong": 1}, "text"])
def test_scripted_output_is_not_validated_against_schema(api, output):
    api.sai.script(output=output, duration=0)
    record = api.get_turn(api.start_turn(options={"output_schema": {"type": "object", "required": ["n"]}})[0])
    assert (record["status"], record["output"]) == ("succeeded", output)


def test_output_callable_receives_turn_record_and_can_return_model(api):
    class Bill(pydantic.BaseModel):
        payee: str
        due: datetime.date
        turns: int

    api.sai.script(
        duration=0,
        output=lambda record: Bill(payee=record.inputs["payee"], due="2026-09-04", turns=len(api.sai.turns)),
    )
    turn_id, _ = api.start_turn("{{payee}}", {"inputs": {"payee": "Acme"}})
    assert api.get_turn(turn_id)["output"] == {"payee": "Acme", "due": "2026-09-04", "turns": 1}


def test_exception_in_output_callable_fails_turn_and_is_reported(api):
    api.sai.script(duration=0, output=lambda record: record.inputs["typo"])
    record = api.get_turn(api.start_turn()[0])
    assert record["reason_code"] == "agent_error"
    assert "KeyError('typo')" in record["raw_answer"]


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ({"duration": math.inf}, "running"),
        ({"duration": math.inf, "status": "unknown_status"}, "unknown_status"),
        ({"finalizing": math.inf}, "finalizing"),
        ({"start_delay": math.inf}, "running"),
    ],
)
def test_turn_with_infinite_delay_ends_only_on_finish(api, clock, script, status):
    api.sai.script(output="late", **script)
    turn_id, _ = api.start_turn()
    clock.advance(1e6)
    assert api.get_state(turn_id) == status
    api.sai.finish_turn(turn_id)
    assert (api.get_state(turn_id), api.get_turn(turn_id)["output"]) == ("succeeded", "late")


def test_abort_applies_to_current_turn_of_session(api, clock):
    first_turn_id, session_id = api.start_turn()
    clock.advance(60)
    second_turn_id, _ = api.start_turn()
    assert api.post_abort(session_id).json() == {"ok": True, "aborted": True}
    assert (api.get_state(first_turn_id), api.get_state(second_turn_id)) == ("succeeded", "aborted")
    assert [turn.aborted for turn in api.sai.turns] == [False, True]


def test_abort_has_no_effect_on_finalizing_turn(api, clock):
    api.sai.script(finalizing=5)
    turn_id, session_id = api.start_turn()
    clock.advance(61)
    assert api.post_abort(session_id).json()["aborted"] is False
    clock.advance(4)
    assert api.get_state(turn_id) == "succeeded"


def test_abort_has_no_effect_on_undelivered_turn(api):
    api.sai.script(start_delay=math.inf)
    turn_id, session_id = api.start_turn()
    assert (api.get_turn(turn_id)["sessionId"], api.post_abort(session_id).json()["aborted"]) == (None, False)
    api.sai.deliver_turn(turn_id)
    assert (api.get_turn(turn_id)["sessionId"], api.get_state(turn_id), api.sai.get_turn(turn_id).acted) == (
        session_id,
        "running",
        True,
    )


def test_machine_start_delay_applies_only_to_first_turn(start_emulator, clock):
    api = start_emulator(machines=[Machine("m1", start_delay=120)])
    api.start_turn()
    clock.advance(500)
    api.start_turn()
    assert [turn.started_at - turn.sent_at for turn in api.sai.turns] == [120, 0]


def test_machine_that_fails_to_start_consumes_no_script_and_can_be_reconfigured(start_emulator, clock):
    api = start_emulator(machines=[Machine("m1", fails_to_start=True)])
    api.sai.script(output="mine", duration=0)
    failed_turn_id, _ = api.start_turn()
    clock.advance(60)
    api.sai.add_machine("m1")
    assert (api.get_state(failed_turn_id), api.get_turn(api.start_turn()[0])["output"]) == (
        "machine_unavailable",
        "mine",
    )


def test_unknown_turn_id_with_encoded_slash_returns_404(api):
    assert get_error(api.get("turns/a%2Fb")) == (404, "turn_not_found")


@pytest.mark.parametrize(
    ("check_ids", "expected_state", "expected_results"),
    [
        (None, "succeeded", [True]),
        (["totals"], "succeeded", [True]),
        (["sai_finished", "totals"], "criteria_not_met", [False, True]),
    ],
)
def test_user_checks_pass_fails_only_sai_finished(api, check_ids, expected_state, expected_results):
    api.sai.script(blocked="Sign in", user_checks_pass=True, output=[])
    criteria = [{"id": check_id, "check": "x"} for check_id in check_ids] if check_ids else "A sentence"
    turn_id, _ = api.start_turn(options={"success_criteria": criteria})
    api.sai.finish_turn(turn_id)
    assert api.get_state(turn_id) == expected_state
    assert [entry["passed"] for entry in api.get_turn(turn_id)["evidence"]] == expected_results
