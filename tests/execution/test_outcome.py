"""The failure reason of a finished turn, and the action that blocked_turn_ids it."""

import pytest

from airflow_provider_sai.execution.cancellation import should_abort_on_failure
from airflow_provider_sai.execution.failures import RetryMode, TryFailure
from airflow_provider_sai.execution.result import FailureAction, select_failure_action
from airflow_provider_sai.execution.settings import TaskSettings
from airflow_provider_sai.execution.verification import get_failure_reason
from tests.execution.builders import build_failed_turn, build_state, build_turn

FAIL, RETRY, NEW_TURN = FailureAction
SAFE_TO_REPEAT = {"safe_to_repeat": True}


@pytest.mark.parametrize(
    ("finished_turn", "submission_fields", "is_timed_out", "expected_reason"),
    [
        (build_turn("succeeded"), {}, False, None),
        (build_turn("succeeded"), {"abort_reason": "timeout"}, True, None),
        (build_turn("succeeded"), {"abort_reason": "denied"}, False, "denied"),
        (build_failed_turn("agent_error"), {"abort_reason": "approval_timeout"}, False, "approval_timeout"),
        (build_failed_turn("agent_error"), {"abort_reason": "timeout"}, True, "agent_error"),
        (build_failed_turn("aborted"), {}, False, "aborted"),
        (build_failed_turn("aborted"), {}, True, "timeout"),
        (build_failed_turn("criteria_not_met"), {}, False, "criteria_not_met"),
        (build_failed_turn("criteria_not_met"), {"has_only_default_check": True}, False, "blocked"),
        (build_failed_turn("criteria_not_met", evidence=[{"id": "sai_finished"}]), {}, False, "blocked"),
        (build_failed_turn(None), {}, False, "unknown"),
    ],
)
def test_failure_reason_depends_on_turn_and_abort_reason(
    finished_turn, submission_fields, is_timed_out, expected_reason
):
    assert (
        get_failure_reason(
            build_state(finished_turn, **submission_fields), finished_turn, is_timed_out=is_timed_out
        )
        == expected_reason
    )


@pytest.mark.parametrize(
    ("reason", "error_code", "settings", "overrides", "expected"),
    [
        ("agent_error", None, {}, {}, FAIL),
        ("agent_error", None, SAFE_TO_REPEAT, {}, RETRY),
        ("agent_error", None, SAFE_TO_REPEAT, {"active_in_try": None}, NEW_TURN),
        ("agent_error", "insufficient_credits", SAFE_TO_REPEAT, {}, FAIL),
        ("agent_error", "portal_down", {"retry_on": {"portal_down"}}, {}, RETRY),
        ("blocked", None, SAFE_TO_REPEAT, {}, FAIL),
        ("denied", None, {"retry_on": {"denied"}}, {}, FAIL),
        ("aborted", None, SAFE_TO_REPEAT, {}, FAIL),
        ("aborted", None, SAFE_TO_REPEAT, {"is_replayed": True, "active_in_try": None}, NEW_TURN),
        ("machine_unavailable", None, {}, {}, RETRY),
        ("not_started", None, {}, {"try_fields": {"not_started_count": 2}}, NEW_TURN),
        ("not_started", None, {}, {"try_fields": {"not_started_count": 3}}, RETRY),
    ],
)
def test_failed_turn_leads_to_failure_retry_or_new_turn(reason, error_code, settings, overrides, expected):
    state = build_state(**{"active_in_try": 1} | overrides)
    assert select_failure_action(TaskSettings(**settings), state, reason, error_code) is expected


@pytest.mark.parametrize(
    ("reason", "retry_mode", "has_retries_left", "abort_reason", "expected"),
    [
        ("worker_stopped", RetryMode.SAME_KEY, True, None, False),
        ("worker_stopped", RetryMode.SAME_KEY, False, None, True),
        ("contact_lost", RetryMode.SAME_KEY, True, None, True),
        ("invalid_request", RetryMode.NEVER, True, None, True),
        ("turn_not_found", RetryMode.NEVER, True, None, False),
        ("timeout", RetryMode.SAME_KEY, False, "timeout", False),
        ("stopped", RetryMode.NEVER, True, "timeout", True),
    ],
)
def test_failed_try_aborts_turn_unless_retry_will_resume_it(
    reason, retry_mode, has_retries_left, abort_reason, expected
):
    failure = TryFailure(reason, "", retry_mode)
    assert (
        should_abort_on_failure(
            build_state(abort_reason=abort_reason), failure, has_retries_left=has_retries_left
        )
        is expected
    )
