"""Deadlines of a try, and the decisions of the turn poller."""

import math

import pytest

from airflow_provider_sai import Answer, SaiUnavailableError, SaiUnreadableError
from airflow_provider_sai.coordination.abort import AbortAction, select_abort_action
from airflow_provider_sai.coordination.events import TurnTriggerArgs
from airflow_provider_sai.execution.failures import TryFailure
from airflow_provider_sai.execution.machine_lock import enter_queue
from airflow_provider_sai.execution.poller import get_approval_poll_interval, needs_worker
from tests.execution.builders import (
    NOW,
    build_pending_approval,
    build_state,
    build_try,
    build_turn,
    freeze_time,
)


@pytest.mark.parametrize(
    ("execution_timeout", "pending_approval", "expected_deadline"),
    [
        (math.inf, None, 500),
        (400, None, 400),
        (math.inf, build_pending_approval(), math.inf),
        (900, build_pending_approval(), 900),
        (900, build_pending_approval(answer=Answer(response="yes")), 500),
    ],
)
def test_pending_approval_suspends_turn_timeout_but_not_execution_timeout(
    execution_timeout, pending_approval, expected_deadline
):
    state = build_state(deadline=500, pending_approval=pending_approval)
    assert build_try(state, execution_timeout=execution_timeout).turn_deadline == expected_deadline


def test_consecutive_malformed_responses_fail_try_after_timeout():
    task_try = build_try(build_state())
    for now, error_type in [
        (NOW, SaiUnreadableError),
        (NOW + 200, SaiUnavailableError),
        (NOW + 400, SaiUnreadableError),
    ]:
        with freeze_time(now):
            assert task_try.record_error(error_type("")) > now
    with freeze_time(NOW + 701), pytest.raises(TryFailure) as exc_info:
        task_try.record_error(SaiUnreadableError(""))
    assert exc_info.value.reason == "answer_unreadable"


@pytest.mark.parametrize("parameter_name", ["queue_timeout", "execution_timeout"])
def test_queue_timeout_failure_names_exceeded_parameter(parameter_name):
    task_try = build_try(build_state(try_fields={"queued_at": 1}), **{parameter_name: 100})
    with freeze_time(50):
        assert enter_queue(task_try, needs_upload=True).calls == ["message", "new-session", "upload"]
    with freeze_time(101), pytest.raises(TryFailure, match=f"^{parameter_name}") as exc_info:
        enter_queue(task_try)
    assert exc_info.value.reason == "queue_timeout"


@pytest.mark.parametrize(
    ("approval_id", "status", "expected"),
    [
        (None, "running", False),
        (None, "finalizing", False),
        (None, "failed", True),
        ("a", "needs_input", False),
        ("a", "running", True),
    ],
)
def test_poll_resumes_worker_when_turn_ends_or_approval_closes(approval_id, status, expected):
    trigger_args = TurnTriggerArgs(turn_id="t", approval_id=approval_id)
    assert needs_worker(trigger_args, build_turn(status)) is expected


@pytest.mark.parametrize(
    ("approval_id", "read_count", "expected_seconds"),
    [(None, 0, 0), (None, 1, 6), ("a", 0, 3), ("a", 5000, 120)],
)
def test_approval_poll_interval_increases_with_read_count(approval_id, read_count, expected_seconds):
    trigger_args = TurnTriggerArgs(turn_id="t", approval_id=approval_id)
    assert get_approval_poll_interval(trigger_args, read_count) == expected_seconds


@pytest.mark.parametrize(
    ("trigger_args", "observed_turn", "expected_action"),
    [
        ({"is_owned": True}, build_turn(session_id="s"), AbortAction.ABORT),
        ({"is_owned": True}, build_turn(), AbortAction.AWAIT_DELIVERY),
        ({"is_owned": True}, build_turn("finalizing", session_id="s"), AbortAction.NONE),
        ({"own_session_id": "s"}, build_turn(session_id="s"), AbortAction.ABORT),
        ({"own_session_id": "s"}, build_turn(session_id="other"), AbortAction.NONE),
    ],
)
def test_only_running_delivered_owned_turn_is_aborted(trigger_args, observed_turn, expected_action):
    args = TurnTriggerArgs(turn_id="t", **trigger_args)
    assert select_abort_action(observed_turn, args.is_owned, args.own_session_id) is expected_action
