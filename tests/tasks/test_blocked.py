"""A turn that stops because it needs a user fails the task, although Sai reports it as succeeded."""

import pytest

from airflow_provider_sai import SaiHook, SaiTurnSensor
from airflow_provider_sai.client.message import FINISHED_CHECK
from tests.tasks.assertions import assert_error_contains

INVOICES_SCHEMA = {"type": "object", "properties": {"invoices": {"type": "array"}}, "required": ["invoices"]}
FINAL_RESPONSE = "I reached a sign-in page."


def test_turn_blocked_at_sign_in_fails_and_quotes_final_response(simulated_airflow):
    simulated_airflow.sai.script(blocked=FINAL_RESPONSE, output={"invoices": []})
    task = simulated_airflow.run_task(
        output_schema=INVOICES_SCHEMA, retries=2, safe_to_repeat=True, retry_on="criteria_not_met"
    )
    assert (task.state, task.try_number, task.error.reason) == ("failed", 1, "blocked")
    assert FINAL_RESPONSE in str(task.error)
    summary = task.xcom["sai_turn"]
    assert_error_contains(task, "sai_finished", "0.21", summary["evidence"][0]["evidence"])
    assert (summary["last_words"], summary["evidence"][0]["id"]) == (FINAL_RESPONSE, "sai_finished")


def test_valid_empty_result_succeeds(simulated_airflow):
    simulated_airflow.sai.script(output={"invoices": []})
    task = simulated_airflow.run_task(output_schema=INVOICES_SCHEMA)
    (check,) = simulated_airflow.sai.turns[0].options["success_criteria"]
    assert (task.output, check["id"], check["returnEvidence"]) == ({"invoices": []}, "sai_finished", True)


def test_blocked_turn_is_retried_when_listed_in_retry_on(simulated_airflow):
    simulated_airflow.sai.script(blocked=FINAL_RESPONSE)
    task = simulated_airflow.run_task(retries=1, retry_on="blocked")
    assert (task.state, len(simulated_airflow.sai.turns)) == ("success", 2)


@pytest.mark.parametrize(
    ("criteria", "expected"),
    [
        (False, None),
        ("Done.", [FINISHED_CHECK, {"id": "success_criteria", "check": "Done.", "returnEvidence": True}]),
        ({"a": "Done."}, [FINISHED_CHECK, {"id": "a", "check": "Done."}]),
    ],
)
def test_finished_check_is_sent_with_user_criteria(deferred_airflow, criteria, expected):
    deferred_airflow.run_task(success_criteria=criteria)
    assert deferred_airflow.sai.turns[0].options.get("success_criteria") == expected


def test_criteria_unchecked_error_includes_final_response(simulated_airflow):
    simulated_airflow.sai.script(blocked="Paid, with the reference 81.", fail="criteria_unchecked")
    task = simulated_airflow.run_task()
    assert task.error.reason == "criteria_unchecked"
    assert "Paid, with the reference 81." in str(task.error)


def test_blocked_turn_is_detected_without_evidence_or_events(simulated_airflow):
    simulated_airflow.sai.script(blocked=FINAL_RESPONSE, evidence=[])
    simulated_airflow.sai.fault("events", 429, times=None)
    assert simulated_airflow.run_task().error.reason == "blocked"


def test_replay_and_sensor_report_blocked_turn(deferred_airflow):
    deferred_airflow.sai.script(blocked=FINAL_RESPONSE)
    first_task = deferred_airflow.run_task(idempotency_key="list/1")
    other_tasks = [
        deferred_airflow.start_task(idempotency_key="list/1"),
        deferred_airflow.start_operator_task(SaiTurnSensor, turn_id=first_task.xcom["sai_turn_id"]),
    ]
    deferred_airflow.wait_for_tasks()
    assert [(task.error.reason, FINAL_RESPONSE in str(task.error)) for task in other_tasks] == [
        ("blocked", True)
    ] * 2


def test_final_response_of_later_turn_is_not_attributed_to_blocked_turn(deferred_airflow):
    deferred_airflow.sai.script(blocked=FINAL_RESPONSE)
    deferred_airflow.sai.script(output="Another turn's answer.", steps=7)
    first_task = deferred_airflow.run_task(idempotency_key="list/1")
    deferred_airflow.loop.run_until_complete(
        SaiHook().asend_message("Next.", session_id=first_task.xcom["sai_session_id"])
    )
    replay = deferred_airflow.run_task(idempotency_key="list/1")
    assert (replay.error.reason, replay.xcom["sai_turn"]["last_words"]) == ("blocked", None)
