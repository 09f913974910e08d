"""Archives, metrics and log messages that a task produces."""

from pathlib import Path

import pytest

from airflow_provider_sai._airflow import runtime
from airflow_provider_sai.testing import Ask, Step


@pytest.mark.parametrize("fail", [None, "agent_error"])
def test_trajectory_path_records_and_archives_each_turn(simulated_airflow, tmp_path, fail):
    simulated_airflow.sai.script(fail="machine_unavailable")
    simulated_airflow.sai.script(fail=fail, steps=3)
    task = simulated_airflow.run_task(trajectory_path=f"{tmp_path}/{{{{ ds }}}}", retries=1)
    archive_directory = Path(task.xcom["sai_turn"]["archive"].removeprefix("file://"))
    assert archive_directory.parent == tmp_path / "2027-01-01"
    assert len(list(archive_directory.parent.iterdir())) == 2
    assert (archive_directory / "index.html").is_file()
    assert len(list(archive_directory.rglob("*.jpg"))) >= 3


def test_archive_error_is_logged_and_starts_no_new_turn(simulated_airflow, tmp_path):
    (tmp_path / "regular_file").touch()
    task = simulated_airflow.run_task(
        trajectory_path=tmp_path / "regular_file", retries=2, safe_to_repeat=True
    )
    assert task.state == "success"
    assert len(simulated_airflow.sai.turns) == 1
    assert task.xcom["sai_turn"]["archive"] is None
    assert task.log.find_lines("could not be archived")


def test_metrics_report_outcomes_durations_tokens_and_rate_limits(simulated_airflow, mocker):
    incr_spy, timing_spy = mocker.spy(runtime.stats, "incr"), mocker.spy(runtime.stats, "timing")
    simulated_airflow.sai.script(fail="machine_unavailable")
    simulated_airflow.sai.fault("new-session", 429, retry_after=100)
    task = simulated_airflow.run_task(retries=1)
    counts = {call.args[0]: call.kwargs.get("count", 1) for call in incr_spy.call_args_list}
    usage = task.xcom["sai_turn"]["usage"]
    assert counts == {
        "sai.rate_limited": 1,
        "sai.turns.machine_unavailable": 1,
        "sai.turns.succeeded": 1,
        "sai.tokens.input": usage["input_tokens"],
        "sai.tokens.output": usage["output_tokens"],
    }
    timings = [(call.args[0], call.args[1].total_seconds()) for call in timing_spy.call_args_list]
    assert (timings[0][0], timings[-1][0]) == ("sai.queue_time", "sai.turn_time")
    assert (timings[0][1], timings[-1][1]) == (pytest.approx(105, abs=6), pytest.approx(62, abs=3))


@pytest.mark.parametrize("answered_in", ["Airflow", "Sai app"])
def test_each_progress_line_is_logged_once_across_an_approval(simulated_airflow, answered_in):
    lines = [f"line {index}" for index in range(20)]
    simulated_airflow.sai.script(duration=600, progress=lines, approvals=[Ask("Go on?", after=300)])
    task = simulated_airflow.start_task()
    simulated_airflow.wait_until(lambda: task.log.find_lines("Go on?"))
    simulated_airflow.sleep(100)
    if answered_in == "Airflow" and task.hitl_request:
        task.submit_response("Approve")
    else:
        simulated_airflow.sai.answer(simulated_airflow.sai.turns[0].id)
    simulated_airflow.wait_for_tasks()

    logged_lines = [line.removeprefix("Sai: ") for line in task.log.find_lines("Sai: ")]
    assert (logged_lines, len(logged_lines) > 15) == (lines[: len(logged_lines)], True)


def test_failure_log_contains_failed_step_and_tab_url(simulated_airflow):
    simulated_airflow.sai.script(
        fail="agent_error", steps=[Step("Press Pay", error="No such button"), Step("Look")]
    )
    task = simulated_airflow.run_task()

    assert task.log.find_lines("Press Pay: No such button")
    assert task.log.find_lines("http://127.0.0.1:9/dags/dag/runs/run/tasks/task_0/plugin/sai?try_number=1")


def test_error_names_user_who_stopped_turn_at_link_request(deferred_airflow):
    deferred_airflow.sai.script(approvals=[Ask("Connect the mailbox", link_only=True)])
    task = deferred_airflow.start_task()
    deferred_airflow.wait_until(lambda: task.hitl_request and task.state == "deferred")
    task.submit_response("Stop the turn", by="treasurer")
    deferred_airflow.wait_for_tasks()

    assert (task.error.reason, "treasurer" in str(task.error)) == ("approval_required", True)
    assert "on_approval" not in str(task.error)


def test_invalid_answer_is_reported_in_hitl_request_and_notification(deferred_airflow):
    deferred_airflow.sai.script(
        approvals=[Ask("Which?", questions=[{"message": "Format?", "options": ["csv"]}])]
    )
    notifications = []
    task = deferred_airflow.start_task(
        notifiers=lambda context: notifications.append(context["sai_approval_text"])
    )
    deferred_airflow.wait_until(lambda: task.hitl_request and task.state == "deferred")
    task.submit_response("Approve")
    deferred_airflow.wait_until(lambda: task.hitl_request)

    assert task.hitl_request["subject"] == "Answer rejected. Sai asks again: Which?"
    assert ["A choice needs an answer" in text for text in (*notifications, task.hitl_request["body"])] == [
        False,
        True,
        True,
    ]
