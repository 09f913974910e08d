"""Approvals and provider reason codes, as reported by the first run and by every replay."""

import math
from unittest import mock

import pytest

from airflow_provider_sai import SaiHook, SaiInvalidRequestError, SaiTurnSensor
from airflow_provider_sai._airflow import database
from airflow_provider_sai.migrations import build_refusal_key
from airflow_provider_sai.testing import Ask, Readings
from tests.tasks.test_approvals import start_task_with_approval, wait_for_hitl_request
from tests.tasks.test_replays import (
    KEY_ARGUMENTS,
    REJECTS_UNRECORDED,
    get_reason,
    release_turn,
    send_without_digests,
)

PAYMENT_APPROVAL = Ask("Pay?", after=10)
parametrize_judge_modes = pytest.mark.parametrize("unrecorded_turns", ["judged", "rejected"])


def get_result(task):
    return task.state, get_reason(task)


def list_outcomes(task):
    return [approval["outcome"] for approval in task.xcom["sai_turn"]["approvals"]]


def wait_for_approval(simulated_airflow):
    simulated_airflow.wait_until(
        lambda: simulated_airflow.sai.turns and simulated_airflow.sai.turns[0].status == "needs_input"
    )
    return simulated_airflow.sai.turns[0].id


def test_replay_reports_the_first_runs_approvals(deferred_airflow):
    task = start_task_with_approval(
        deferred_airflow, Ask("Pay?", expires_in=100), Ask("Email?"), **KEY_ARGUMENTS
    )
    task.submit_response("Approve", by="treasurer")
    wait_for_hitl_request(deferred_airflow, task, 2).submit_response(
        "Approve for the rest of this turn", by="clerk"
    )
    deferred_airflow.wait_for_tasks()
    deferred_airflow.sleep(1000)
    replay = deferred_airflow.run_task(**KEY_ARGUMENTS)
    assert (replay.state, list_outcomes(replay)) == ("success", ["approved", "approved_task"])
    assert replay.xcom["sai_turn"]["approvals"] == task.xcom["sai_turn"]["approvals"]
    assert deferred_airflow.sai.count("judge") == 0


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("skip", "skip", ("skipped", "denied")),
        ("fail", "skip", ("skipped", "denied")),
        ("skip", "fail", ("failed", "denied")),
        ("fail", "continue", ("failed", "denied")),
        ("continue", "continue", ("success", None)),
        ("continue", "fail", ("failed", "denied")),
        ("continue", "skip", ("skipped", "denied")),
    ],
)
def test_replay_applies_its_own_on_denied(simulated_airflow, first, second, expected):
    simulated_airflow.sai.script(approvals=[PAYMENT_APPROVAL])
    original = simulated_airflow.run_task(on_approval=lambda _: "no", on_denied=first, **KEY_ARGUMENTS)
    replay = simulated_airflow.run_task(on_denied=second, safe_to_repeat=True, retries=1, **KEY_ARGUMENTS)
    assert get_result(replay) == expected
    assert list_outcomes(replay) == ["denied"]
    assert len(simulated_airflow.sai.turns) == 1
    assert get_result(simulated_airflow.run_task(on_denied=first, **KEY_ARGUMENTS)) == get_result(original)


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        ({"duration": math.inf}, {"turn_timeout": 30}, "timeout"),
        ({"approvals": [PAYMENT_APPROVAL]}, {"approval_timeout": 30}, "approval_timeout"),
        ({"approvals": [Ask("Pay?", expires_in=30)]}, {}, "approval_timeout"),
        ({"approvals": [PAYMENT_APPROVAL]}, {"on_approval": "fail"}, "approval_required"),
    ],
)
def test_replay_reports_abort_reason(simulated_airflow, script, arguments, expected):
    simulated_airflow.sai.script(**script)
    reasons = [
        get_reason(simulated_airflow.run_task(**arguments, **KEY_ARGUMENTS)),
        get_reason(simulated_airflow.run_task(**KEY_ARGUMENTS)),
    ]
    assert (reasons, simulated_airflow.sai.turns[0].aborted) == ([expected] * 2, True)


@pytest.mark.parametrize(
    ("aborted_by", "script", "expected"),
    [
        ("trigger", {"duration": math.inf}, "timeout"),
        ("trigger", {"approvals": [Ask("Pay?", after=20, expires_in=20)]}, "approval_timeout"),
        ("monitor", {"duration": math.inf}, "timeout"),
    ],
)
def test_reason_is_stored_by_whichever_process_aborts(simulate, aborted_by, script, expected):
    simulated_airflow = simulate(run_orphan_monitor=aborted_by == "monitor")
    simulated_airflow.sai.script(**script)
    task = simulated_airflow.start_task(turn_timeout=100, **KEY_ARGUMENTS)
    simulated_airflow.wait_until_polling(task)
    simulated_airflow.paused_dag_ids.add("dag")
    if aborted_by == "monitor":
        simulated_airflow.restart_triggerers(0)
    simulated_airflow.wait_until(lambda: simulated_airflow.sai.turns[0].aborted)
    task.mark_state("failed")
    simulated_airflow.paused_dag_ids.clear()
    assert get_reason(simulated_airflow.run_task(**KEY_ARGUMENTS)) == expected


@pytest.mark.parametrize("answer", ["yes", "no"])
def test_receipt_is_written_before_the_answer_or_abort_reaches_sai(simulated_airflow, answer):
    receipts_at_request = []

    def read_receipts(request, phase):
        if request.endpoint in ("approve", "abort") and phase == "before":
            receipts_at_request.extend(
                value for key, value in simulated_airflow.variables.items() if "receipts" in key
            )

    simulated_airflow.sai.add_request_callback(read_receipts)
    simulated_airflow.sai.script(approvals=[PAYMENT_APPROVAL])
    simulated_airflow.run_task(on_approval=lambda _: answer, **KEY_ARGUMENTS)
    assert f'"response":"{answer}"' in receipts_at_request[0]


@parametrize_judge_modes
@pytest.mark.parametrize("keep_store", [True, False])
@pytest.mark.parametrize("stage", ["not shown", "shown", "answered"])
def test_approval_that_expires_in_an_outage_fails_every_run(simulate, unrecorded_turns, stage, keep_store):
    simulated_airflow = simulate(readings=Readings(unrecorded_turns=unrecorded_turns))
    simulated_airflow.sai.script(approvals=[Ask("Pay?", after=20, expires_in=60)])
    task = simulated_airflow.start_task(**KEY_ARGUMENTS)
    simulated_airflow.wait_until_polling(task) if stage == "not shown" else wait_for_hitl_request(
        simulated_airflow, task
    )
    simulated_airflow.sai.fault("*", 503, seconds=300)
    if stage == "answered":
        task.submit_response("Approve")
    simulated_airflow.sleep(200)
    task.clear(keep_store)
    simulated_airflow.wait_for_tasks()
    assert [turn.status for turn in simulated_airflow.sai.turns] == ["succeeded"]
    for run in (task, simulated_airflow.run_task(**KEY_ARGUMENTS)):
        assert (get_result(run), list_outcomes(run)) == (("failed", "approval_timeout"), ["expired"])
        assert "may have been executed" in str(run.error)


def test_succeeded_turn_can_be_released_only_if_its_approval_was_denied(deferred_airflow):
    deferred_airflow.sai.script(approvals=[PAYMENT_APPROVAL], times=2)
    task = deferred_airflow.start_task(**KEY_ARGUMENTS)
    deferred_airflow.sai.answer(wait_for_approval(deferred_airflow), "no")
    deferred_airflow.wait_for_tasks()
    assert "airflow sai release" in str(task.error)
    release_turn(deferred_airflow)
    assert deferred_airflow.run_task(on_approval=lambda _: "yes", **KEY_ARGUMENTS).state == "success"
    with pytest.raises(SaiInvalidRequestError, match="succeeded"):
        release_turn(deferred_airflow, 1)


@pytest.mark.parametrize("failure", ["reported as missing", "undecryptable"])
@pytest.mark.parametrize("entry", ["receipt", "flag of 0.2.0"])
def test_unreadable_receipt_is_not_treated_as_missing(deferred_airflow, entry, failure):
    deferred_airflow.sai.script(approvals=[PAYMENT_APPROVAL] if entry == "receipt" else [])
    first = deferred_airflow.run_task(on_approval="deny", **KEY_ARGUMENTS)
    deferred_airflow.run_task("Replace the session's events.", session_id=first.xcom["sai_session_id"])
    if entry != "receipt":
        deferred_airflow.variables[build_refusal_key(first.xcom["sai_turn_id"])] = "denied"
    (key,) = [key for key in deferred_airflow.variables if "/line/" not in key]
    recovers_at, read_variable = deferred_airflow.loop.wall_time() + 600, database.read_variable

    def read_or_fail(name):
        if name != key or deferred_airflow.loop.wall_time() > recovers_at:
            return read_variable(name)
        return "gAAAAA" if failure == "undecryptable" else None

    with mock.patch.object(database, "read_variable", read_or_fail):
        replay = deferred_airflow.run_task(**KEY_ARGUMENTS)
    assert (get_result(replay), replay.try_number) == (("failed", "denied"), 1)


@pytest.mark.parametrize(
    ("response", "on_denied", "expected", "outcome"),
    [
        ("no", "fail", ("failed", "denied"), "denied"),
        ("no", "skip", ("skipped", "denied"), "denied"),
        ("no", "continue", ("success", None), "closed_elsewhere"),
        ("yes", "fail", ("success", None), "closed_elsewhere"),
    ],
)
@pytest.mark.parametrize("delay", [0, 30], ids=["between polls", "while shown"])
@pytest.mark.parametrize("key", [{}, KEY_ARGUMENTS], ids=["no key", "user key"])
def test_answer_in_sais_app_is_verified_by_the_judge(
    simulated_airflow, key, delay, response, on_denied, expected, outcome
):
    simulated_airflow.sai.script(approvals=[PAYMENT_APPROVAL])
    task = simulated_airflow.start_task(on_denied=on_denied, **key)
    turn_id = wait_for_approval(simulated_airflow)
    simulated_airflow.sleep(delay)
    simulated_airflow.sai.answer(turn_id, response)
    simulated_airflow.wait_for_tasks()
    for run in [task, *([simulated_airflow.run_task(on_denied=on_denied, **key)] if key else [])]:
        assert (get_result(run), list_outcomes(run)) == (expected, [outcome])
    assert simulated_airflow.sai.count("judge") == (on_denied != "continue")


@pytest.mark.parametrize("cause", ["rejected", "unverifiable", "no credit"])
def test_answer_in_sais_app_that_the_judge_cannot_verify_is_unchecked(simulate, cause):
    simulated_airflow = simulate(readings=Readings(**REJECTS_UNRECORDED if cause == "rejected" else {}))
    simulated_airflow.sai.script_judge(verdict="unverifiable")
    if cause == "no credit":
        simulated_airflow.sai.fault("judge", 402, times=None)
    task = start_task_with_approval(simulated_airflow, PAYMENT_APPROVAL, **KEY_ARGUMENTS)
    simulated_airflow.sai.answer(task.xcom["sai_turn_id"])
    simulated_airflow.wait_for_tasks()
    assert [get_reason(task), get_reason(simulated_airflow.run_task(**KEY_ARGUMENTS))] == [
        "criteria_unchecked"
    ] * 2
    assert "get_turn" in str(task.error)


def test_completed_link_needs_no_judge(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, Ask("Connect", link_only=True), **KEY_ARGUMENTS)
    deferred_airflow.sai.answer(task.xcom["sai_turn_id"])
    deferred_airflow.wait_for_tasks()
    assert task.state == "success"
    assert deferred_airflow.run_task(**KEY_ARGUMENTS).state == "success"
    assert deferred_airflow.sai.count("judge") == 0


@pytest.mark.parametrize(("response", "expected"), [("yes", None), ("no", "denied")])
@pytest.mark.parametrize("delay", [0, 30], ids=["between polls", "while shown"])
def test_answer_through_the_hook_needs_no_judge(simulated_airflow, response, expected, delay):
    simulated_airflow.sai.script(approvals=[PAYMENT_APPROVAL])
    task = simulated_airflow.start_task(**KEY_ARGUMENTS)
    turn_id = wait_for_approval(simulated_airflow)
    simulated_airflow.sleep(delay)
    simulated_airflow.loop.run_until_complete(SaiHook().aapprove(f"{turn_id}-approval-1", response))
    simulated_airflow.wait_for_tasks()
    assert [get_reason(task), get_reason(simulated_airflow.run_task(**KEY_ARGUMENTS))] == [expected] * 2
    assert simulated_airflow.sai.count("judge") == 0
    assert [key for key in simulated_airflow.variables if "/answers/" in key] == []


@pytest.mark.parametrize("cause", [503, 429, "later turn in the session"])
def test_denial_during_triggerer_outage_is_detected_when_events_are_unavailable(deferred_airflow, cause):
    deferred_airflow.sai.script(approvals=[PAYMENT_APPROVAL])
    task = deferred_airflow.start_task(new_session=False)
    deferred_airflow.wait_until_polling(task)
    deferred_airflow.restart_triggerers(0)
    deferred_airflow.sai.answer(wait_for_approval(deferred_airflow), "no")
    deferred_airflow.sleep(200)
    if isinstance(cause, int):
        deferred_airflow.sai.fault("events", cause, seconds=900)
    else:
        deferred_airflow.sai.script(steps=9, duration=1)
        deferred_airflow.loop.run_until_complete(SaiHook().asend_message("Next."))
    deferred_airflow.restart_triggerers()
    deferred_airflow.wait_for_tasks()
    assert get_result(task) == ("failed", "denied")


@pytest.mark.parametrize(("response", "expected"), [("yes", None), ("no", "denied")])
def test_replay_without_a_receipt_runs_the_first_runs_checks(deferred_airflow, response, expected):
    deferred_airflow.sai.script(approvals=[PAYMENT_APPROVAL])
    send_without_digests(deferred_airflow)
    deferred_airflow.sai.answer(deferred_airflow.sai.turns[0].id, response)
    deferred_airflow.sleep(100)
    assert get_reason(deferred_airflow.run_task(**KEY_ARGUMENTS)) == expected


def test_approval_given_under_an_earlier_release_does_not_expire_in_a_replay(deferred_airflow):
    deferred_airflow.sai.script(approvals=[Ask("Pay?", expires_in=200)])
    send_without_digests(deferred_airflow)
    deferred_airflow.sai.answer(deferred_airflow.sai.turns[0].id)
    deferred_airflow.sleep(1000)
    assert deferred_airflow.run_task(**KEY_ARGUMENTS).state == "success"


def test_receipt_contains_no_secret(deferred_airflow):
    deferred_airflow.sai.script(approvals=[Ask("Use hunter2-secret?")])
    snapshots = []
    deferred_airflow.sai.add_request_callback(
        lambda request, phase: snapshots.append(str(deferred_airflow.variables))
    )
    arguments = {"secret_inputs": {"password": "hunter2-secret"}, "on_approval": lambda _: "yes"}
    deferred_airflow.run_task("Use {{password}}.", **arguments, **KEY_ARGUMENTS)
    assert ("Use ***?" in snapshots[-1], any("hunter2" in text for text in snapshots)) == (True, False)


def test_replay_reports_that_a_link_request_was_stopped(deferred_airflow):
    task = start_task_with_approval(
        deferred_airflow, Ask("Connect", link_only=True), on_denied="skip", **KEY_ARGUMENTS
    )
    task.submit_response("Stop the turn")
    deferred_airflow.wait_for_tasks()
    replay = deferred_airflow.run_task(on_denied="skip", **KEY_ARGUMENTS)
    assert get_result(task) == get_result(replay) == ("failed", "approval_required")


def test_replay_after_manual_takeover_reports_approvals(deferred_airflow):
    deferred_airflow.sai.script(approvals=[PAYMENT_APPROVAL], blocked="Sign in.")
    task = wait_for_hitl_request(
        deferred_airflow, deferred_airflow.start_task(on_blocked="ask", **KEY_ARGUMENTS)
    )
    task.submit_response("Approve")
    wait_for_hitl_request(deferred_airflow, task, 2).submit_response("Carry on")
    deferred_airflow.wait_for_tasks()
    replay = deferred_airflow.run_task(on_blocked="ask", **KEY_ARGUMENTS)
    assert (replay.state, list_outcomes(replay)) == ("success", ["approved", "carried_on"])
    assert deferred_airflow.sai.count("judge") == 0


@pytest.mark.parametrize("outage_seconds", [0, 300])
def test_sensor_reports_a_denial_from_the_receipt(deferred_airflow, outage_seconds):
    task = start_task_with_approval(deferred_airflow, PAYMENT_APPROVAL, **KEY_ARGUMENTS)
    deferred_airflow.sai.answer(task.xcom["sai_turn_id"], "no")
    deferred_airflow.wait_for_tasks()
    deferred_airflow.database.unavailable_until = deferred_airflow.loop.wall_time() + outage_seconds
    sensor = deferred_airflow.start_operator_task(SaiTurnSensor, turn_id=task.xcom["sai_turn_id"])
    deferred_airflow.wait_for_tasks()
    assert (deferred_airflow.sai.turns[0].status, get_result(sensor)) == ("succeeded", ("failed", "denied"))


def test_approved_turn_succeeds_despite_malformed_events(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, Ask("Pay?", after=40))
    task.submit_response("Approve")
    deferred_airflow.wait_until(lambda: deferred_airflow.sai.turns[0].status == "running")
    deferred_airflow.sai.fault("events", 200, body={"unexpected": True}, times=None)
    deferred_airflow.wait_for_tasks()
    assert (task.state, len(deferred_airflow.sai.judgements)) == ("success", 1)


@pytest.mark.parametrize("finalizing", [0, 20])
@pytest.mark.parametrize("new_session", [True, False])
def test_approval_between_polls_is_detected_when_next_task_reuses_session(simulate, new_session, finalizing):
    simulated_airflow = simulate(readings=Readings(**REJECTS_UNRECORDED))
    simulated_airflow.sai.script(approvals=[Ask("Pay?", after=10.5, expires_in=0.1)], finalizing=finalizing)
    task = simulated_airflow.start_task(new_session=new_session, **KEY_ARGUMENTS)
    simulated_airflow.wait_until_polling(task)
    simulated_airflow.start_task("Next.", new_session=False)
    task.is_blocked = True
    simulated_airflow.sleep(300)
    task.is_blocked = False
    simulated_airflow.wait_for_tasks()
    assert (len(simulated_airflow.sai.sessions), task.hitl_requests) == (1, [])
    assert (get_reason(task), list_outcomes(task)) == ("approval_timeout", ["expired"])
    assert task.xcom["sai_turn"]["usage"]["cost_usd"] > 0


def test_rate_limited_events_are_retried_if_judge_rejects_turn(simulate):
    simulated_airflow = simulate(readings=Readings(**REJECTS_UNRECORDED))
    simulated_airflow.sai.script(approvals=[Ask("Pay?", after=10.5, expires_in=0.1)])
    simulated_airflow.sai.fault("events", 429, seconds=900)
    assert get_reason(simulated_airflow.run_task()) == "approval_timeout"


def test_replay_without_receipt_or_events_calls_judge(deferred_airflow):
    deferred_airflow.sai.script(approvals=[Ask("Pay?", expires_in=1)])
    send_without_digests(deferred_airflow)
    deferred_airflow.run_task("Next.", new_session=False)
    assert get_reason(deferred_airflow.run_task(**KEY_ARGUMENTS)) == "denied"
