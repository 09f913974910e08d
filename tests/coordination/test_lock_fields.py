"""The fields of the lock that is built for a submission."""

import pytest

from airflow_provider_sai.execution.machine_lock import build_required_lock
from tests.execution.builders import NOW, build_state, build_try


@pytest.mark.parametrize(("session_id", "expected"), [("own", "own"), ("of_replayed_turn", None)])
def test_follow_up_lock_has_own_session_id_only_if_sent_to_that_session(session_id, expected):
    submission_fields = {
        "machine_id": "m1",
        "session_id": session_id,
        "submitted_at": NOW,
        "blocked_turn_ids": ["t"],
    }
    state = build_state(state_fields={"sessions": {"m1": "own"}}, **submission_fields)
    lock = build_required_lock(build_try(state))
    assert lock.own_session_id == expected
