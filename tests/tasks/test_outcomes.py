"""The task state, turn count and try count for each turn outcome, in deferred and blocking mode."""

import math

import pytest
from pydantic import BaseModel, field_validator

from airflow_provider_sai import SaiTaskFailedError, SaiTaskRetryableError
from tests.tasks.assertions import assert_error_contains

TOTAL_SCHEMA = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}


def get_state_and_counts(simulated_airflow, task):
    return task.state, len(simulated_airflow.sai.turns), task.try_number


def test_success_pushes_output_and_turn_ids(simulated_airflow):
    simulated_airflow.sai.script(output={"total": 12.5})
    task = simulated_airflow.run_task(
        output_schema=TOTAL_SCHEMA, success_criteria={"seen": "The total was on the screen."}
    )
    (turn,) = simulated_airflow.sai.turns
    assert (task.state, task.output) == ("success", {"total": 12.5})
    assert [task.xcom[f"sai_{name}_id"] for name in ("turn", "session", "machine")] == [
        turn.id,
        turn.session_id,
        "m1",
    ]
    summary = task.xcom["sai_turn"]
    assert summary["status"] == "succeeded"
    assert summary["reason"] is None
    assert summary["evidence"][0]["passed"] is True
    assert summary["usage"]["cost_usd"] > 0
    assert summary["working_seconds"] == pytest.approx(60, abs=4)
    assert task.log.find_lines("Started", turn.id, "m1")
    assert task.log.find_lines("seen", "passed")
    assert task.log.find_lines(f"{summary['usage']['input_tokens']:,}", f"{summary['usage']['cost_usd']:.4f}")


def test_finalizing_turn_is_polled_until_output_is_ready(simulated_airflow):
    simulated_airflow.sai.script(output="late", finalizing=40)
    assert simulated_airflow.run_task().output == "late"


@pytest.mark.parametrize("safe_to_repeat", [False, True])
def test_machine_start_failure_is_retried_with_new_key(simulated_airflow, safe_to_repeat):
    simulated_airflow.sai.script(fail="machine_unavailable")
    task = simulated_airflow.run_task(retries=3, safe_to_repeat=safe_to_repeat)
    assert get_state_and_counts(simulated_airflow, task) == ("success", 2, 2)
    assert len({turn.idempotency_key for turn in simulated_airflow.sai.turns}) == 2
    assert isinstance(task.error, SaiTaskRetryableError)
    assert "will retry" in str(task.error)


@pytest.mark.parametrize(("times", "expected_try_count"), [(3, 1), (4, 2)])
def test_not_started_requeues_three_times_before_task_retry(simulated_airflow, times, expected_try_count):
    simulated_airflow.sai.script(fail="not_started", times=times)
    assert get_state_and_counts(simulated_airflow, simulated_airflow.run_task(retries=3)) == (
        "success",
        times + 1,
        expected_try_count,
    )


FAILURES_WITH_SIDE_EFFECTS = [
    ({"fail": "agent_error"}, "agent_error"),
    ({"fail": "output_invalid"}, "output_invalid"),
    ({"fail": "criteria_unchecked"}, "criteria_unchecked"),
    ({"output": {"total": "twelve"}}, "output_invalid"),
    ({"duration": math.inf}, "timeout"),
]


@pytest.mark.parametrize(("script", "reason"), FAILURES_WITH_SIDE_EFFECTS)
def test_turn_with_possible_side_effects_is_not_repeated(simulated_airflow, script, reason):
    simulated_airflow.sai.script(**script)
    task = simulated_airflow.run_task(output_schema=TOTAL_SCHEMA, retries=3, turn_timeout=100)
    assert get_state_and_counts(simulated_airflow, task) == ("failed", 1, 1)
    assert isinstance(task.error, SaiTaskFailedError)
    assert task.error.reason == task.xcom["sai_turn"]["reason"] == reason
    assert task.error.turn.turn_id == simulated_airflow.sai.turns[0].id
    turn_succeeded = "output" in script
    error_message = str(task.error).lower()
    assert "not retried" in error_message
    assert ("clear the task" in error_message) != turn_succeeded
    assert (f"get_turn({task.error.turn.turn_id!r})" in str(task.error)) == turn_succeeded


@pytest.mark.parametrize(("script", "reason"), FAILURES_WITH_SIDE_EFFECTS)
@pytest.mark.parametrize("argument_name", ["safe_to_repeat", "retry_on"])
def test_turn_is_repeated_in_new_session_when_allowed(simulated_airflow, script, reason, argument_name):
    simulated_airflow.sai.script(**script)
    retry_arguments = {argument_name: True if argument_name == "safe_to_repeat" else reason}
    task = simulated_airflow.run_task(
        output_schema=TOTAL_SCHEMA, retries=3, turn_timeout=100, **retry_arguments
    )
    assert get_state_and_counts(simulated_airflow, task) == ("success", 2, 2)
    assert len({turn.session_id for turn in simulated_airflow.sai.turns}) == 2


@pytest.mark.parametrize("safe_to_repeat", [False, True])
@pytest.mark.parametrize(
    "script",
    [
        {"fail": "criteria_not_met"},
        {"error_code": "insufficient_credits"},
        {"error_code": "free_computer_time_exhausted"},
        {"fail": "aborted"},
        {"fail": "unknown_future_reason"},
    ],
    ids=lambda script: next(iter(script.values())),
)
def test_non_retryable_reason_fails_even_when_safe_to_repeat(simulated_airflow, script, safe_to_repeat):
    simulated_airflow.sai.script(**script)
    task = simulated_airflow.run_task(
        retries=3, safe_to_repeat=safe_to_repeat, success_criteria="It is filed."
    )
    assert get_state_and_counts(simulated_airflow, task) == ("failed", 1, 1)
    assert next(iter(script.values())) in str(task.error)


def test_retry_on_adds_reasons_except_insufficient_credits(simulated_airflow):
    simulated_airflow.sai.script(fail="criteria_not_met")
    simulated_airflow.sai.script(error_code="insufficient_credits")
    task = simulated_airflow.run_task(
        retries=5,
        retry_on=["criteria_not_met", "agent_error", "insufficient_credits"],
        success_criteria="Filed.",
    )
    assert get_state_and_counts(simulated_airflow, task) == ("failed", 2, 2)


def test_last_try_reports_exhausted_retries(simulated_airflow):
    simulated_airflow.sai.script(fail="machine_unavailable", times=None)
    task = simulated_airflow.run_task(retries=1)
    assert get_state_and_counts(simulated_airflow, task) == ("failed", 2, 2)
    assert "no retries" in str(task.error)


def test_error_includes_failed_checks_schema_errors_and_raw_answer(simulated_airflow):
    evidence = [{"id": "all_listed", "passed": False, "score": 0.21, "evidence": "October was listed."}]
    simulated_airflow.sai.script(fail="criteria_not_met", evidence=evidence)
    simulated_airflow.sai.script(
        fail="output_invalid", raw_answer="No totals shown.", output_errors=["/0 lacks total"]
    )
    criteria_task = simulated_airflow.run_task(success_criteria={"all_listed": "All are listed."})
    assert_error_contains(criteria_task, "'all_listed'", "0.21", "October was listed.")
    schema_task = simulated_airflow.run_task(output_schema=TOTAL_SCHEMA)
    assert_error_contains(schema_task, "/0 lacks total", "No totals shown.")


def test_pydantic_model_validators_are_applied(simulated_airflow):
    class Bill(BaseModel):
        total: float

        @field_validator("total")
        @classmethod
        def validate_total(cls, total):
            assert total < 100, "too high"
            return total

    simulated_airflow.sai.script(output={"total": 5})
    simulated_airflow.sai.script(output={"total": 500})
    assert simulated_airflow.run_task(output_schema=Bill).output == {"total": 5}
    assert "too high" in str(simulated_airflow.run_task(output_schema=Bill).error)


@pytest.mark.parametrize("safe_to_repeat", [False, True])
def test_turn_not_found_fails_without_retry(simulated_airflow, safe_to_repeat):
    simulated_airflow.sai.fault(
        "turn", 404, times=None, body={"error": "turn_not_found", "message": "No such turn."}
    )
    task = simulated_airflow.run_task(retries=3, safe_to_repeat=safe_to_repeat)
    assert (*get_state_and_counts(simulated_airflow, task), task.error.reason) == (
        "failed",
        1,
        1,
        "turn_not_found",
    )


@pytest.mark.parametrize("safe_to_repeat", [False, True])
@pytest.mark.parametrize(
    ("status", "body"),
    [(400, {"error": "unknown_model"}), (401, {"error": "Revoked."}), (403, {"error": "spend_cap_reached"})],
)
def test_rejected_submission_fails_without_retry(simulated_airflow, status, body, safe_to_repeat):
    simulated_airflow.sai.fault("message", status, times=None, body=body)
    task = simulated_airflow.run_task(retries=3, safe_to_repeat=safe_to_repeat)
    assert get_state_and_counts(simulated_airflow, task) == ("failed", 0, 1)
    assert body["error"] in str(task.error)
    assert task.xcom["sai_turn"]["status"] == "not_sent"


@pytest.mark.parametrize("safe_to_repeat", [False, True])
def test_response_without_turn_fails_without_retry(simulated_airflow, safe_to_repeat):
    simulated_airflow.sai.script(reply="Which portal do you mean?")
    task = simulated_airflow.run_task(retries=3, safe_to_repeat=safe_to_repeat)
    assert get_state_and_counts(simulated_airflow, task) == ("failed", 0, 1)
    assert "Which portal do you mean?" in str(task.error)


@pytest.mark.parametrize("safe_to_repeat", [False, True])
def test_message_joined_to_other_turn_fails_without_abort(simulated_airflow, safe_to_repeat):
    simulated_airflow.sai.script(queued=True)
    task = simulated_airflow.run_task(retries=3, safe_to_repeat=safe_to_repeat)
    assert (task.state, task.try_number, task.error.reason) == ("failed", 1, "joined_other_turn")
    assert simulated_airflow.sai.count("abort") == 0


def test_invalid_request_sends_nothing_and_is_not_retried(simulated_airflow):
    task = simulated_airflow.run_task(
        "Open {{site}}.", inputs={"site": "{{ undefined_variable.x }}"}, retries=3
    )
    assert (task.state, task.try_number, task.error.reason) == ("failed", 1, "invalid_request")
    assert simulated_airflow.sai.count() == 0


@pytest.mark.parametrize(
    ("connection", "expected_message"), [({"password": "sapi_wrong"}, "401"), ({"password": ""}, "API key")]
)
def test_invalid_connection_fails_without_retry(simulated_airflow, connection, expected_message):
    simulated_airflow.save_connection(**connection)
    task = simulated_airflow.run_task(retries=3)
    assert get_state_and_counts(simulated_airflow, task) == ("failed", 0, 1)
    assert expected_message in str(task.error)


def test_queue_timeout_sends_nothing_and_retries(simulated_airflow):
    simulated_airflow.sai.start_foreign_turn("m1", duration=150)
    task = simulated_airflow.run_task(queue_timeout=100, retries=1)
    assert (task.state, task.try_number, simulated_airflow.sai.count("message")) == ("success", 2, 1)
    assert task.error.reason == "queue_timeout"
    assert task.error.turn is None


def test_deferred_and_blocking_modes_produce_same_xcoms_and_errors(simulate):
    def run_and_serialize(deferrable):
        with simulate(defaults={"deferrable": deferrable}) as simulated_airflow:
            simulated_airflow.sai.script(fail="criteria_not_met")
            tasks = [
                simulated_airflow.run_task(output_schema=TOTAL_SCHEMA, success_criteria="Done.")
                for _ in range(2)
            ]
        text = repr(
            [
                (
                    task.state,
                    task.output,
                    task.errors,
                    task.xcom | {"sai_turn": get_summary_without_durations(task)},
                )
                for task in tasks
            ]
        )
        for number, turn in enumerate(simulated_airflow.sai.turns):
            text = text.replace(turn.id, f"turn {number}").replace(turn.session_id, f"session {number}")
        return text

    assert run_and_serialize(True) == run_and_serialize(False)
    assert "criteria_not_met" in run_and_serialize(True)


def get_summary_without_durations(task):
    return {key: value for key, value in task.xcom["sai_turn"].items() if not key.endswith("_seconds")}
