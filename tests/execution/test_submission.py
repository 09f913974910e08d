"""Handling of Sai's response to a submission: rejections, replays and turn ownership."""

import pytest

from airflow_provider_sai import SaiApiError, SaiConflictError, SaiNotFoundError, SaiRateLimitError, Sent
from airflow_provider_sai.coordination.events import MachineReservation, RequeueReason
from airflow_provider_sai.execution.failures import TryFailure
from airflow_provider_sai.execution.idempotency import attach_sent_turn
from airflow_provider_sai.execution.machine_lock import classify_rejection
from airflow_provider_sai.execution.settings import MessageRequest
from tests.execution.builders import NOW, build_state, build_try, build_turn, freeze_time

BUSY, UNAVAILABLE = RequeueReason(machine_id="m"), RequeueReason(machine_id="m", is_unavailable=True)


def get_rejection_result(error, call="message", idle_through=None, sessions=None, **settings):
    reservation = MachineReservation(machine_id="m", expires_at=0, idle_through=idle_through)
    state = build_state(state_fields={"sessions": sessions or {}})
    try:
        with freeze_time():
            return classify_rejection(build_try(state, **settings), error, call, reservation)
    except TryFailure as failure:
        return failure.reason


@pytest.mark.parametrize(
    ("error", "arguments", "expected"),
    [
        (
            SaiRateLimitError("", retry_after=60),
            {"call": "upload"},
            RequeueReason(call="upload", until=NOW + 60, probe_until=NOW + 660),
        ),
        (SaiConflictError("session_busy"), {"idle_through": 1}, BUSY),
        (SaiConflictError("It could not take the message."), {}, BUSY),
        (SaiConflictError("It could not take the message."), {"idle_through": 1}, UNAVAILABLE),
        (SaiConflictError("The computer is offline."), {}, UNAVAILABLE),
        (SaiConflictError("", code="storage_quota_exceeded"), {"call": "upload"}, "storage_quota_exceeded"),
        (SaiApiError("", code="session_machine_mismatch"), {}, RequeueReason()),
        (
            SaiApiError("", code="session_machine_mismatch"),
            {"machine_ids": ["m"]},
            "session_machine_mismatch",
        ),
        (SaiNotFoundError("", code="session_not_found"), {"sessions": {"m": "s"}}, BUSY),
        (SaiNotFoundError("", code="session_not_found"), {}, "session_not_found"),
        (SaiApiError("An error without a code."), {}, "refused"),
    ],
)
def test_rejection_requeues_task_or_fails_try(error, arguments, expected):
    assert get_rejection_result(error, **arguments) == expected


def build_replay(session_id, template="Pay."):
    return Sent(turn_id="t", replay=build_turn(session_id=session_id, template=template))


@pytest.mark.parametrize(
    ("sent", "is_resend", "expected"),
    [
        (Sent(turn_id="t"), False, "owned"),
        (build_replay("own"), True, "owned"),
        (build_replay("other"), False, "replayed"),
        (build_replay(None), False, "replayed"),
        (build_replay(None), True, "undetermined"),
        (build_replay("other", "Pay twice."), False, "key_conflict"),
        (Sent(turn_id="t", queued=True), False, "joined_other_turn"),
        (Sent(reply="Which portal?"), False, "no_turn"),
    ],
)
def test_response_to_user_supplied_key_determines_turn_ownership(sent, is_resend, expected):
    state = build_state(
        state_fields={"business_key_hash": "h", "sessions": {"m": "own"}}, machine_id="m", submitted_at=1
    )
    try:
        attach_sent_turn(build_try(state), sent, MessageRequest(template="Pay."), is_resend=is_resend)
        ownership = (
            "owned" if state.owns_turn else "replayed" if state.submission.is_replayed else "undetermined"
        )
    except TryFailure as failure:
        ownership = failure.reason
    assert ownership == expected
