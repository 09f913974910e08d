"""Unexpected field values are tolerated, gateway errors are retried, and malformed responses fail."""

import functools
import json

import pytest
from hypothesis import given, settings

from airflow_provider_sai.testing import Ask, Step
from tests.simulation import SimulatedAirflow
from tests.tasks.json_strategies import EDGE_CASE_JSON, EDGE_CASE_TEXT, replace_lone_surrogates
from tests.tasks.test_approvals import get_approval_answers, start_task_with_approval

HTML_ERROR_PAGE = "<html><h1>No</h1></html>"


def build_turn_json(turn_id="turn", **fields):
    return json.dumps({"turnId": turn_id, "status": "succeeded", "output": "Done."} | fields)


def test_lone_surrogate_in_output_or_session_title_is_tolerated(simulated_airflow):
    simulated_airflow.sai.fault(
        "sessions", 200, times=None, body={"sessions": [{"sessionId": "old", "title": "Hi \ud83d"}]}
    )
    simulated_airflow.sai.fault(
        "turn", 200, times=None, body=build_turn_json(output="Done \ud83d, \\ud83d \U0001f600")
    )
    task = simulated_airflow.run_task(queue_timeout=100, turn_timeout=100)
    assert task.output == "Done \ufffd, \\ud83d \U0001f600"


@pytest.mark.parametrize(
    "unexpected_fields",
    [
        {"evidence": [{"id": 7, "passed": True, "score": "high", "evidence": {"a": 1}}, None, "x"]},
        {"evidence": {"id": "a"}, "output_errors": [{"keyword": "type"}], "trajectory": "none"},
        {"usage": {"inputTokens": 10**25, "outputTokens": 1.5, "costUsd": float("nan")}},
        {"usage": [], "inputs": ["a"], "template": 5, "recordTrajectory": "maybe", "raw_answer": []},
    ],
)
def test_unexpected_metadata_value_does_not_prevent_output_delivery(simulated_airflow, unexpected_fields):
    simulated_airflow.sai.fault("turn", 200, times=None, body=build_turn_json(**unexpected_fields))
    assert simulated_airflow.run_task(turn_timeout=100).output == "Done."


def test_non_string_command_is_shown_in_hitl_request(deferred_airflow):
    task = start_task_with_approval(deferred_airflow, Ask(5, command=["rm", "-r"]))
    assert '["rm", "-r"]' in task.hitl_request["body"]


@settings(derandomize=True, deadline=None, max_examples=120)
@given(output=EDGE_CASE_JSON, evidence=EDGE_CASE_JSON, title=EDGE_CASE_TEXT)
def test_arbitrary_json_output_is_delivered_or_reported_undeliverable(output, evidence, title):
    with SimulatedAirflow(turn_duration=5) as simulated_airflow:
        sessions = [{"sessionId": "old", "title": title, "updatedAt": evidence}]
        simulated_airflow.sai.fault("sessions", 200, times=None, body={"sessions": sessions})
        checks = [evidence, {"id": evidence, "passed": True, "score": evidence, "evidence": title}]
        simulated_airflow.sai.script(output=output, evidence=checks, steps=[Step(title, error=title)])
        task = simulated_airflow.run_task(queue_timeout=60, turn_timeout=60)
    if task.state == "success":
        assert task.output == replace_lone_surrogates(output)
    else:
        assert (task.error.reason, "succeeded" in str(task.error)) == ("output_undeliverable", True)
    assert "\\u0000" not in json.dumps(task.xcom["sai_turn"]).replace("\\\\", "")


@pytest.mark.parametrize("body", ["{}", "not JSON", '{"turnId": "turn", "status": null}'])
def test_persistently_malformed_turn_response_fails_task(simulated_airflow, body):
    simulated_airflow.sai.script(duration=3000)
    task = simulated_airflow.start_task()
    simulated_airflow.wait_until_polling(task)
    simulated_airflow.sai.fault("turn", 200, times=None, body=body)
    simulated_airflow.wait_until(lambda: task.is_finished, timeout=900)
    assert (task.error.reason, simulated_airflow.sai.turns[0].aborted) == ("answer_unreadable", True)


@pytest.mark.parametrize(
    ("endpoint", "expected_state"), [("machines", "failed"), ("message", "failed"), ("sessions", "success")]
)
def test_persistently_malformed_response_does_not_block_submission_indefinitely(
    simulated_airflow, endpoint, expected_state
):
    simulated_airflow.sai.fault(endpoint, 200, times=None, body="{}")
    task = simulated_airflow.start_task()
    simulated_airflow.wait_until(lambda: task.is_finished, timeout=900)
    assert task.state == expected_state
    assert task.xcom["sai_turn"]["reason"] == (None if expected_state == "success" else "answer_unreadable")


def test_temporarily_malformed_responses_are_retried(simulated_airflow):
    task = simulated_airflow.start_task()
    simulated_airflow.wait_until_polling(task)
    simulated_airflow.sai.fault("*", 200, seconds=100, body="{}")
    simulated_airflow.wait_for_tasks()
    assert (task.state, task.try_number) == ("success", 1)


@pytest.mark.parametrize(
    ("build_output", "expected_limit"),
    [
        (lambda: '"' + "x" * 17_000_000 + '"', "16 MB"),
        *(
            (functools.partial(lambda depth: "[" * depth + "]" * depth, depth), "100 levels")
            for depth in (101, 100_000)
        ),
    ],
)
def test_response_above_size_or_depth_limit_fails_without_retry(
    deferred_airflow, build_output, expected_limit
):
    deferred_airflow.sai.fault(
        "turn", 200, times=None, body=build_turn_json().replace('"Done."', build_output())
    )
    task = deferred_airflow.run_task(retries=2)
    assert task.error.reason == "output_undeliverable"
    assert task.try_number == 1
    assert deferred_airflow.sai.count("turn") == 2
    assert expected_limit in str(task.error)
    assert "succeeded" in str(task.error)


GATEWAY_RESPONSES = [
    (404, HTML_ERROR_PAGE),
    (404, {"error": "Not Found"}),
    (404, {"message": "no route"}),
    (400, HTML_ERROR_PAGE),
    (401, HTML_ERROR_PAGE),
    (403, HTML_ERROR_PAGE),
    (409, HTML_ERROR_PAGE),
    (302, ""),
    (200, HTML_ERROR_PAGE),
]


@pytest.mark.parametrize(("status", "body"), GATEWAY_RESPONSES)
@pytest.mark.parametrize("endpoint", ["machines", "sessions", "new-session", "upload", "message", "turn"])
def test_gateway_error_is_transient(deferred_airflow, tmp_path, endpoint, status, body):
    deferred_airflow.sai.start_foreign_turn("m1", duration=0)
    deferred_airflow.sai.fault(endpoint, status, seconds=700, body=body)
    (tmp_path / "a.txt").write_text("a")
    task = deferred_airflow.run_task(attachments=tmp_path / "a.txt")
    external_turn, owned_turn = deferred_airflow.sai.turns
    assert task.state == "success"
    assert task.try_number == 1
    assert owned_turn.session_id != external_turn.session_id


def test_gateway_404_on_new_session_does_not_reuse_existing_session(deferred_airflow):
    deferred_airflow.sai.start_foreign_turn("m1", duration=0)
    deferred_airflow.sai.fault("new-session", 404, seconds=100, body={"error": "No upstream for this path."})
    deferred_airflow.run_task()
    assert len({turn.session_id for turn in deferred_airflow.sai.turns}) == 2


@pytest.mark.parametrize(
    ("status", "body"), [*GATEWAY_RESPONSES, (404, {"error": "No upstream for this path."})]
)
def test_approval_response_is_resent_after_gateway_error(deferred_airflow, status, body):
    task = start_task_with_approval(deferred_airflow)
    deferred_airflow.sai.fault("approve", status, seconds=300, body=body)
    task.submit_response("Approve")
    deferred_airflow.wait_for_tasks()
    assert task.state == "success"
    assert get_approval_answers(deferred_airflow) == [("Pay?", "yes")]
    assert len(task.hitl_requests) == 1
