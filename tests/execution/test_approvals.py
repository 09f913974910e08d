"""When an approval aborts a turn or expires, and how answers are read and delivered."""

import pytest

from airflow_provider_sai import Answer, SaiApiError, SaiConflictError, SaiNotFoundError, SaiUnavailableError
from airflow_provider_sai.execution.approvals import (
    AnswerError,
    classify_answer_error,
    get_approval_abort_reason,
    read_form_answer,
)
from airflow_provider_sai.execution.forms import APPROVAL_ID_PARAM, APPROVE
from airflow_provider_sai.execution.receipts import infer_external_abort_reason
from airflow_provider_sai.execution.settings import TaskSettings
from airflow_provider_sai.execution.state import TryState
from tests.execution.builders import (
    NOW,
    build_failed_turn,
    build_pending_approval,
    build_state,
    build_try,
    freeze_time,
)

YES, NO = Answer(response="yes"), Answer(response="no")


@pytest.mark.parametrize(
    ("settings", "approval_fields", "expected_reason"),
    [
        ({}, {}, None),
        ({}, {"answer_deadline": NOW}, "approval_timeout"),
        ({}, {"answer": YES, "answer_deadline": NOW}, None),
        ({}, {"answer": NO}, "denied"),
        ({"on_denied": "skip"}, {"answer": NO}, "denied"),
        ({"on_denied": "continue"}, {"answer": NO}, None),
        ({"on_denied": "continue"}, {"answer": NO, "is_link_only": True}, "approval_required"),
        ({"on_approval": "fail"}, {}, "approval_required"),
        ({"on_approval": "deny"}, {}, None),
        ({"on_approval": "deny"}, {"is_link_only": True}, "approval_required"),
    ],
)
def test_abort_reason_depends_on_approval_settings_and_answer(settings, approval_fields, expected_reason):
    approval = build_pending_approval(**approval_fields)
    assert get_approval_abort_reason(TaskSettings(**settings), approval, NOW) == expected_reason


@pytest.mark.parametrize(
    ("expires_at", "closed_at", "expected"),
    [
        (None, None, False),
        (NOW + 2, None, False),
        (NOW + 1, None, True),
        (NOW - 50, NOW - 60, False),
        (NOW - 50, NOW - 50, True),
    ],
)
def test_approval_expires_unless_it_closed_before_expires_at(expires_at, closed_at, expected):
    approval = build_pending_approval(expires_at=expires_at, closed_at=closed_at)
    assert approval.is_expired(NOW) is expected


@pytest.mark.parametrize(
    ("settings", "reason_code", "submission_fields", "expected"),
    [
        ({}, "aborted", {"pending_approval": build_pending_approval()}, True),
        ({}, "aborted", {}, False),
        ({}, "agent_error", {"pending_approval": build_pending_approval()}, False),
        ({}, "aborted", {"pending_approval": build_pending_approval(answer=YES)}, False),
        ({}, "aborted", {"pending_approval": build_pending_approval(expires_at=NOW)}, False),
        ({"execution_timeout": NOW}, "aborted", {"pending_approval": build_pending_approval()}, False),
        ({"on_denied": "continue"}, "aborted", {"pending_approval": build_pending_approval()}, False),
    ],
)
def test_abort_counts_as_denial_only_during_unanswered_approval(
    settings, reason_code, submission_fields, expected
):
    state = build_state(build_failed_turn(reason_code), **submission_fields)
    with freeze_time():
        assert (infer_external_abort_reason(build_try(state, **settings)) == "denied") is expected


@pytest.mark.parametrize(
    ("approval_id", "try_number", "form_count", "expected_answer"),
    [("a", 2, 5, YES), ("older", 1, 1, None), (None, 1, 1, YES), (None, 1, 2, None), (None, 2, 1, None)],
)
def test_form_response_applies_only_to_displayed_approval(
    approval_id, try_number, form_count, expected_answer
):
    form = {"chosen_options": [APPROVE], "params_input": {APPROVAL_ID_PARAM: approval_id}}
    try_state = TryState(number=try_number, started_at=0, form_count=form_count)
    assert read_form_answer(form, build_pending_approval(), try_state) == expected_answer


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (SaiConflictError("It has expired."), AnswerError.EXPIRED),
        (SaiConflictError("Already answered, or expired."), AnswerError.NOT_PENDING),
        (SaiNotFoundError("No such approval."), AnswerError.NOT_FOUND),
        (SaiApiError("Not an option.", status=422), AnswerError.INVALID_ANSWER),
        (SaiUnavailableError("Gateway error page.", status=400), AnswerError.TRANSIENT),
    ],
)
def test_answer_delivery_error_is_classified(error, expected):
    assert classify_answer_error(error) is expected
