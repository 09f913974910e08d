"""Each violation count of the chaos run's audit can be non-zero."""

import dataclasses
import math
from collections import Counter
from types import SimpleNamespace

import pytest

from airflow_provider_sai.testing import SaiEmulator
from tests.chaos.audit import (
    INTERNAL_LOCATIONS,
    MASKED_PROGRESS,
    Evidence,
    find_coverage_gaps,
    find_violations,
)
from tests.chaos.workload import CANARIES, Job, build_file_content

SUCCEEDED = {"status": "succeeded", "ended_at": 1}
FILE_URL = "file:///downloads/t20/a.pdf"
ABORTED = {"status": "failed", "reason_code": "aborted", "aborted": True, "ended_at": 1}


def build_running_turn(turn_id):
    sai = SaiEmulator()
    return dataclasses.replace(sai.get_turn(sai.start_foreign_turn("m1", math.inf)), id=turn_id)


def build_turn(job, turn_id, **fields):
    defaults = {"foreign": False, "inputs": {"job": job.work_id}, "output": f"output of {turn_id}"}
    defaults["session_id"] = "session"
    defaults["sent_at"] = number = int(turn_id[1:])
    fields["ended_at"] = fields.get("ended_at") and number + 0.5
    return dataclasses.replace(build_running_turn(turn_id), **defaults | fields)


def build_succeeded_job(task_id, turn_id, **fields):
    xcoms = {"sai_turn_id": turn_id, "return_value": f"output of {turn_id}"}
    return Job("run", task_id, state="success", xcoms=xcoms, **fields)


def build_approval_jobs(task_id, turn_id, status, reason=None):
    """Return a keyed task and its replay, and their turn."""
    summary = {"reason": reason, "approvals": [{"title": "Pay", "outcome": status}]}
    jobs = [build_succeeded_job(name, turn_id) for name in (task_id, f"{task_id}_replay")]
    for job in jobs:
        if reason:
            job.state, job.xcoms = "failed", {}
        job.xcoms["sai_turn"] = summary
    fields = ABORTED if status == "denied" else SUCCEEDED
    return jobs, build_turn(jobs[0], turn_id, approvals=[("Pay", status)], **fields)


def find_job(evidence, task_id):
    return next(job for job in evidence.jobs if job.task_id == task_id)


@pytest.fixture
def evidence():
    """Evidence without violations or coverage gaps."""
    plain, keyed = build_succeeded_job("plain", "t0"), build_succeeded_job("keyed", "t1")
    cleared = build_succeeded_job("stopped", "t3", stop_action="cleared")
    timed_out = Job("run", "times_out", state="failed")
    sign_in, sign_out = (
        build_succeeded_job("visit.session.sign_in", "t10"),
        build_succeeded_job("visit.session.sign_out", "t12"),
    )
    turns = [
        build_turn(plain, "t0", **SUCCEEDED),
        build_turn(keyed, "t1", **SUCCEEDED),
        build_turn(cleared, "t2", **ABORTED),
        build_turn(cleared, "t3", **SUCCEEDED),
        build_turn(timed_out, "t4", **ABORTED),
        build_running_turn("t5"),
        build_turn(sign_in, "t10", **SUCCEEDED),
        build_turn(sign_out, "t12", **SUCCEEDED),
    ]
    texts = {location: ["t0"] for location in INTERNAL_LOCATIONS} | {
        "log of a task": [f"{MASKED_PROGRESS}\n"]
    }
    texts["table log"] = ['{"event": "patch_task_instance"}']
    jobs = [plain, keyed, cleared, timed_out, build_succeeded_job("keyed_again", "t1"), sign_in, sign_out]
    jobs.append(download_job := build_succeeded_job("overwritten_file", "t20"))
    download_job.xcoms["return_value"] = {"turn": "t20", "file": FILE_URL}
    turns.append(build_turn(download_job, "t20", output={"turn": "t20", "file": "~/a.pdf"}, **SUCCEEDED))
    for approval_jobs, turn in (
        build_approval_jobs("approved", "t21", "approved"),
        build_approval_jobs("denied", "t22", "denied", "denied"),
        build_approval_jobs("expired", "t23", "expired", "approval_timeout"),
    ):
        jobs += approval_jobs
        turns.append(turn)
    files = {FILE_URL: build_file_content(download_job.work_id)}
    return Evidence(jobs, turns, texts, files=files, kill_counts=Counter(["api-server", "execution-api"]))


def count_violations(evidence):
    return {name: len(violations) for name, violations in find_violations(evidence).items() if violations}


def update_turn(evidence, index, **fields):
    evidence.turns[index] = dataclasses.replace(evidence.turns[index], **fields)


def test_valid_run_has_no_violations_or_coverage_gaps(evidence):
    assert count_violations(evidence) == {}
    assert find_coverage_gaps(evidence) == []


@pytest.mark.parametrize("job_index", [0, 2], ids=["generated key", "cleared once"])
def test_turn_above_limit_is_duplicate(evidence, job_index):
    evidence.turns.append(build_turn(evidence.jobs[job_index], "t6", **SUCCEEDED))
    assert count_violations(evidence) == {"duplicate turns": 1}


def test_turn_without_action_is_not_duplicate(evidence):
    evidence.turns.insert(0, build_turn(evidence.jobs[0], "t6", status="failed", acted=False, ended_at=1))
    assert count_violations(evidence) == {}


@pytest.mark.parametrize(
    ("job_index", "changes"),
    [
        pytest.param(0, {"xcoms": build_succeeded_job("keyed", "t1").xcoms}, id="another task's turn"),
        pytest.param(0, {"xcoms": {"sai_turn_id": "t0"}}, id="no output"),
        pytest.param(0, {"state": "failed"}, id="failed"),
        pytest.param(0, {"state": "deferred"}, id="unfinished"),
        pytest.param(
            2, {"xcoms": build_succeeded_job("stopped", "t2").xcoms}, id="success with an aborted turn"
        ),
        pytest.param(3, {"state": "success"}, id="success after a timeout"),
        pytest.param(3, {"xcoms": {"return_value": "unexpected"}}, id="failed with an output"),
    ],
)
def test_task_result_that_differs_from_turn_is_wrong_output(evidence, job_index, changes):
    evidence.jobs[job_index] = dataclasses.replace(evidence.jobs[job_index], **changes)
    assert count_violations(evidence) == {"wrong or lost outputs": 1}


def test_running_turn_of_finished_task_is_counted(evidence):
    evidence.turns[4] = build_turn(evidence.jobs[3], "t4", machine_id="m2")
    assert count_violations(evidence) == {"turns left running": 1}


def test_abort_of_external_turn_is_counted(evidence):
    update_turn(evidence, 5, **ABORTED)
    assert count_violations(evidence) == {"external turns aborted": 1}


def test_abort_of_new_turn_after_clear_is_counted(evidence):
    update_turn(evidence, 3, **ABORTED)
    assert count_violations(evidence) == {"external turns aborted": 1, "wrong or lost outputs": 1}


@pytest.mark.parametrize(
    ("canary", "location"),
    [
        ("key", "log of a task"),
        ("password", "table rendered_task_instance_fields"),
        ("input", "trigger kwargs"),
        ("output", "trigger events"),
        ("message", "state store"),
        ("password", "XComs"),
    ],
)
def test_canary_in_forbidden_location_is_leak(evidence, canary, location):
    evidence.texts.setdefault(location, []).append(f"... {CANARIES[canary]} ...")
    assert count_violations(evidence) == {"canaries leaked": 1}


def test_empty_evidence_has_coverage_gaps():
    assert len(find_coverage_gaps(Evidence([], [], {}))) == 10 + len(INTERNAL_LOCATIONS)


def test_queued_and_rejected_messages_during_owned_turn_are_counted(evidence):
    update_turn(evidence, 1, sent_at=0.25)
    evidence.rejected_messages = [
        SimpleNamespace(body={"machineId": "m1"}, at=sent_at) for sent_at in (2.25, 2.75)
    ]
    assert count_violations(evidence) == {"messages sent during an owned turn": 2}


@pytest.mark.parametrize(
    ("turn_index", "changes"), [(1, {"sent_at": 11, "ended_at": 11.5}), (7, {"machine_id": "m2"})]
)
def test_session_that_shares_or_changes_machine_is_counted(evidence, turn_index, changes):
    update_turn(evidence, turn_index, **changes)
    assert count_violations(evidence) == {"other tasks' turns during a session lock": 1}


def test_remaining_lock_is_counted(evidence):
    evidence.lock_keys = ["sai/v1/line/claims/a/b/c/taken"]
    assert count_violations(evidence) == {"locks left": 1}


@pytest.mark.parametrize("task_id", ["keyed_again", "denied_replay"])
def test_second_turn_for_idempotency_key_is_counted(evidence, task_id):
    evidence.turns.append(build_turn(find_job(evidence, task_id), "t6", **SUCCEEDED))
    assert count_violations(evidence) == {"duplicate turns": 1, "idempotency keys with a second turn": 1}


@pytest.mark.parametrize("files", [{}, {FILE_URL: b"Another vendor's statement"}], ids=["missing", "wrong"])
def test_missing_or_wrong_file_is_counted(evidence, files):
    evidence.files = files
    assert count_violations(evidence) == {"wrong or lost files": 1}


def test_overwritten_file_allows_download_failure_but_not_wrong_content(evidence):
    job = find_job(evidence, "overwritten_file")
    job.state, job.xcoms, evidence.files = "failed", {"sai_turn": {"reason": "download_failed"}}, {}
    assert count_violations(evidence) == {}
    evidence.files = {FILE_URL: b"Another vendor's statement"}
    assert count_violations(evidence) == {"wrong or lost files": 1}


@pytest.mark.parametrize("task_id", ["denied", "denied_replay", "expired", "expired_replay"])
def test_success_with_denied_or_expired_approval_is_counted(evidence, task_id):
    find_job(evidence, task_id).state = "success"
    assert count_violations(evidence) == {
        "successes on denied or expired turns": 1,
        "wrong or lost outputs": 1,
    }


def test_replay_without_approvals_of_first_run_is_counted(evidence):
    find_job(evidence, "approved_replay").xcoms["sai_turn"] = {"reason": None, "approvals": []}
    assert count_violations(evidence) == {"replays that differ from the first run": 1}


def test_replay_with_different_reason_is_counted(evidence):
    job = find_job(evidence, "denied_replay")
    job.xcoms["sai_turn"] = job.xcoms["sai_turn"] | {"reason": "aborted"}
    assert count_violations(evidence) == {
        "replays that differ from the first run": 1,
        "wrong or lost outputs": 1,
    }


def test_mark_with_even_seed_is_coverage_gap(evidence):
    evidence.uses_marks = False
    assert find_coverage_gaps(evidence) == ["a task was marked"]
