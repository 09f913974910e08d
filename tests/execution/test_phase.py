"""The phase of an execution state, and detection of a cleared task instance."""

import pytest

from airflow_provider_sai.execution.state import ExecutionState, Phase
from tests.execution.builders import (
    build_failed_turn,
    build_pending_approval,
    build_state,
    build_try,
    build_turn,
)

SUBMITTED = {"submitted_at": 1, "turn_id": "t"}


@pytest.mark.parametrize(
    ("submission_fields", "observed_turn", "expected_phase"),
    [
        ({}, None, Phase.QUEUED),
        ({"submitted_at": 1}, None, Phase.SUBMITTING),
        (SUBMITTED, None, Phase.POLLING),
        (SUBMITTED, build_turn("finalizing"), Phase.POLLING),
        (SUBMITTED, build_turn("future_status"), Phase.POLLING),
        (SUBMITTED, build_turn("needs_input"), Phase.AWAITING_APPROVAL),
        (SUBMITTED | {"pending_approval": build_pending_approval()}, build_turn(), Phase.AWAITING_APPROVAL),
        (SUBMITTED | {"pending_approval": build_pending_approval()}, None, Phase.POLLING),
        (SUBMITTED | {"abort_reason": "timeout"}, None, Phase.ABORTING),
        (SUBMITTED | {"abort_reason": "denied"}, build_turn("needs_input"), Phase.ABORTING),
        (SUBMITTED | {"abort_reason": "timeout"}, build_turn("succeeded"), Phase.COLLECTING),
        (
            SUBMITTED | {"pending_approval": build_pending_approval()},
            build_failed_turn("aborted"),
            Phase.COLLECTING,
        ),
    ],
)
def test_phase_is_derived_from_execution_state(submission_fields, observed_turn, expected_phase):
    assert build_state(observed_turn, **submission_fields).phase is expected_phase


def test_done_phase_is_not_persisted_so_retry_reevaluates_turn():
    state = build_state(build_turn("succeeded", output="canary"), **SUBMITTED)
    build_try(state).accept_output("canary")
    serialized = state.model_dump_json()
    assert (state.phase, ExecutionState.model_validate_json(serialized).phase) == (Phase.DONE, Phase.POLLING)
    assert "canary" not in serialized


def test_next_idempotency_key_resets_phase_to_queued():
    state = build_state(build_failed_turn("not_started"), **SUBMITTED)
    build_try(state).advance_key()
    assert (state.phase, state.build_key("pay")) == (Phase.QUEUED, "pay:sai-retry-1")


@pytest.mark.parametrize(
    ("submission_fields", "key_hash", "counters", "is_cleared", "is_ambiguous"),
    [
        (SUBMITTED, None, (1, 3, 3), False, False),  # A resume.
        (SUBMITTED, None, (2, 3, 3), False, False),  # A retry.
        (SUBMITTED, None, (2, 4, 3), True, False),
        (SUBMITTED, None, (2, 3, 2), False, True),  # retries was lowered by one.
        (SUBMITTED, None, (3, 3, 1), False, True),  # Lowered by two; try 2 saved no state.
        (SUBMITTED, None, (2, 3, 1), False, False),  # A clear would have set max_tries to 2.
        (SUBMITTED, "hash", (2, 3, 2), False, False),
        ({}, None, (2, 3, 2), False, False),
    ],
)
def test_clear_is_distinguished_from_retry(submission_fields, key_hash, counters, is_cleared, is_ambiguous):
    state = build_state(state_fields={"business_key_hash": key_hash}, **submission_fields)
    assert (state.was_cleared(counters[1]), state.is_clear_ambiguous(*counters)) == (
        is_cleared,
        is_ambiguous,
    )
