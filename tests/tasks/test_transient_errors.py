"""Transient errors do not change a task's result."""

import itertools
import math

import pytest

from airflow_provider_sai import SaiTaskRetryableError

FAULTS = [500, 502, 503, 429, "reset", "hang", "html", "truncated"]


def has_succeeded_on_first_try(simulated_airflow, task):
    return (task.state, task.try_number, len(simulated_airflow.sai.turns)) == ("success", 1, 1)


@pytest.mark.parametrize("fault", FAULTS)
def test_outage_during_polling_consumes_no_retry(simulated_airflow, fault):
    task = simulated_airflow.start_task()
    simulated_airflow.wait_until_polling(task)
    simulated_airflow.sai.fault("*", fault, seconds=3000)
    simulated_airflow.wait_for_tasks()
    assert has_succeeded_on_first_try(simulated_airflow, task)
    assert len(task.log.find_lines("Can't read turn")) == 1


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("endpoint", ["*", "sessions", "new-session", "message"])
def test_outage_during_submission_consumes_no_retry(simulated_airflow, endpoint, fault):
    simulated_airflow.sai.fault(endpoint, fault, seconds=1200)
    assert has_succeeded_on_first_try(simulated_airflow, simulated_airflow.run_task())


def test_outage_between_trigger_event_and_resume_consumes_no_retry(deferred_airflow):
    task = deferred_airflow.start_task()
    deferred_airflow.wait_until_polling(task)
    deferred_airflow.wait_until(lambda: task.state == "scheduled")
    deferred_airflow.sai.fault("*", 503, seconds=900)
    deferred_airflow.wait_for_tasks()
    assert has_succeeded_on_first_try(deferred_airflow, task)
    assert task.worker_seconds < 15


def test_retry_after_contact_lost_resumes_same_turn(simulated_airflow):
    task = simulated_airflow.start_task(turn_timeout=100, retries=1, retry_delay=3600, safe_to_repeat=True)
    simulated_airflow.wait_until_polling(task)
    simulated_airflow.sai.fault("*", "reset", seconds=2000)
    simulated_airflow.wait_for_tasks()
    assert (task.state, task.try_number, len(simulated_airflow.sai.turns)) == ("success", 2, 1)
    assert (task.error.reason, type(task.error)) == ("contact_lost", SaiTaskRetryableError)


def test_submission_without_response_until_deadline_is_retried_with_same_key(simulated_airflow):
    simulated_airflow.sai.fault("message", 503, seconds=400)
    task = simulated_airflow.run_task(turn_timeout=100, retries=1, retry_delay=600)
    keys = {
        request.body["options"]["idempotency_key"]
        for request in simulated_airflow.sai.requests
        if request.endpoint == "message"
    }
    assert (task.state, task.try_number, len(keys), task.error.reason) == ("success", 2, 1, "contact_lost")


def test_rotated_api_key_is_reloaded_from_connection(simulated_airflow):
    task = simulated_airflow.start_task()
    simulated_airflow.wait_until_polling(task)
    simulated_airflow.sai.api_key = "sapi_rotated"
    simulated_airflow.sleep(120)
    simulated_airflow.save_connection()
    simulated_airflow.wait_for_tasks()
    assert has_succeeded_on_first_try(simulated_airflow, task)
    assert simulated_airflow.sai.count("turn", 401)


def test_long_retry_after_on_submission_does_not_occupy_worker(deferred_airflow):
    deferred_airflow.sai.fault("message", 429, retry_after=1800)
    task = deferred_airflow.run_task()
    rejected_at, accepted_at = (
        request.at for request in deferred_airflow.sai.requests if request.endpoint == "message"
    )
    assert has_succeeded_on_first_try(deferred_airflow, task)
    assert 1800 <= accepted_at - rejected_at < 1815
    assert task.worker_seconds < 3
    assert deferred_airflow.sai.count("new-session") == 1


def test_polling_honors_retry_after_seconds(simulated_airflow):
    task = simulated_airflow.start_task()
    simulated_airflow.wait_until_polling(task)
    simulated_airflow.sai.fault("turn", 429, body={"error": "Slow down.", "retryAfterSeconds": 45})
    simulated_airflow.wait_for_tasks()
    polls = [request for request in simulated_airflow.sai.requests if request.endpoint == "turn"]
    assert [
        next_poll.at - poll.at >= 45 for poll, next_poll in itertools.pairwise(polls) if poll.status == 429
    ] == [True]


def test_result_does_not_depend_on_progress_events(simulated_airflow):
    simulated_airflow.sai.script(duration=1800)
    simulated_airflow.sai.fault("events", 429, times=None)
    assert has_succeeded_on_first_try(simulated_airflow, simulated_airflow.run_task())
    # One progress read, plus one final read each by the trigger and the worker.
    assert simulated_airflow.sai.count("events") <= 3


def test_progress_lines_are_logged_once_and_escaped(simulated_airflow):
    lines = [f"line {index}" for index in range(20)]
    simulated_airflow.sai.script(duration=600, progress=["a\nERROR \x1b[31m::group::b", *lines])
    task = simulated_airflow.run_task()
    logged_lines = task.log.find_lines("Sai: ")
    assert logged_lines[0] == "Sai: a ERROR \\x1b[31m: :group::b"
    assert logged_lines[1:15] == [f"Sai: {line}" for line in lines[:14]]
    assert len(logged_lines) == len(set(logged_lines))


def test_triggerer_restart_repeats_at_most_five_progress_lines(deferred_airflow):
    deferred_airflow.sai.script(duration=1000, progress=[f"line {index}" for index in range(100)])
    task = deferred_airflow.start_task()
    deferred_airflow.sleep(800)
    assert task.state == "deferred"
    deferred_airflow.restart_triggerers()
    deferred_airflow.wait_for_tasks()
    logged_lines = task.log.find_lines("Sai: line")
    assert len(set(logged_lines)) > 90
    assert len(logged_lines) - len(set(logged_lines)) <= 5


@pytest.mark.slow
@pytest.mark.parametrize("events_per_hour", [40, 400])
def test_triggerer_stays_within_events_per_hour(simulate, events_per_hour):
    machines = [f"m{index}" for index in range(30)]
    simulated_airflow = simulate(machines=machines, extras={"events_per_hour": events_per_hour})
    simulated_airflow.sai.script(duration=math.inf, times=None)
    tasks = [
        simulated_airflow.start_task(machine_id=machine_id, turn_timeout=9000, poll_interval=15)
        for machine_id in machines
    ]
    simulated_airflow.sleep(3600)
    assert events_per_hour / 3 < simulated_airflow.sai.count("events") <= events_per_hour
    assert sum(bool(task.log.find_lines("Sai: ")) for task in tasks) >= min(30, events_per_hour / 3)


def test_event_polling_backs_off_while_needs_input_has_no_approval(simulated_airflow):
    simulated_airflow.sai.script(status="needs_input", duration=1800)
    assert has_succeeded_on_first_try(simulated_airflow, simulated_airflow.run_task())
    assert simulated_airflow.sai.count("events") < 25
    assert simulated_airflow.sai.count("events") > 2
