"""
What Airflow has stored must open in every later release.

The literals here are format version 1. Never edit them: add the next version's beside them.
"""

import time

import pytest
from airflow.sdk._shared.module_loading import import_string

from airflow_provider_sai import SaiHook
from airflow_provider_sai.coordination.events import parse_event
from airflow_provider_sai.coordination.locks import ActiveLock
from airflow_provider_sai.coordination.receipts import Receipt, build_answer_key, build_receipt_key
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.execution.session_secrets import build_secrets_key
from airflow_provider_sai.execution.state import ExecutionState, build_unreported_key
from tests.simulation.task import roundtrip_serde

TURN_TRIGGER = (
    "airflow_provider_sai.triggers.sai.SaiTurnTrigger",
    {
        "version": 1,
        "sai_conn_id": "other",
        "turn_id": "t",
        "poll_interval": 2.5,
        "deadline": 9.0,
        "owned": True,
        "own_session_id": "s",
        "machine_id": "m",
        "ticket": "id",
        "relay_approvals": True,
        "approval_id": "a",
        "wake_at": 8.0,
        "close_form": "Closed",
        "not_before": 7.0,
        "masks": ["password", "@:3:9"],
    },
)
QUEUE_TRIGGER = (
    "airflow_provider_sai.triggers.sai.SaiQueueTrigger",
    {
        "version": 1,
        "sai_conn_id": "other",
        "ticket": "id",
        "arrived_at": 1.0,
        "deadline": 9.0,
        "poll_interval": 2.5,
        "machine_ids": ["m", "n"],
        "session_id": "s",
        "avoid": ["n"],
        "calls": ["message", "upload"],
        "has_session_on": ["m"],
        "grant_seconds": 240.0,
        "setback": {"call": "upload", "until": 5.0, "probe_until": 6.0, "machine_id": "m"},
        "resend_at": 6.0,
        "may_replay": True,
        "close_form": "Closed",
        "own_session_id": "s",
        "owned": True,
    },
)
EVENT = {
    "kind": "granted",
    "at": 1.0,
    "turn_id": "t",
    "status": "running",
    "reason": "r",
    "detail": "d",
    "grant": {
        "machine_id": "m",
        "expires_at": 2.0,
        "idle_through": 3.0,
        "ended_session_id": "s",
        "replay_only": True,
    },
}
STATE = {
    "version": 1,
    "id": "id",
    "max_tries": 0,
    "key_number": 1,
    "business_key_hash": "h",
    "masks": ["password"],
    "sessions": {"m1": "s"},
    "uploads": {"h": {"fileId": "f"}},
    "failed_machines": ["m2"],
    "this_try": {
        "number": 1,
        "started_at": 1.0,
        "faults": 1,
        "lapsed_grants": 1,
        "lost_triggers": 1,
        "not_started": 1,
        "forms_shown": 1,
        "looked_up_key": True,
        "queued_at": 2.0,
        "announced": "t s []",
    },
    "send": {
        "machine_id": "m1",
        "session_id": "s",
        "posted_at": 3.0,
        "turn_id": "t",
        "started_here": True,
        "replayed": False,
        "live_in_try": 1,
        "deadline": 9.0,
        "stopping": None,
        "approvals": [{"title": "A"}],
        "queued_seconds": 1.0,
        "person_seconds": 2.0,
        "asked": {
            "approval_id": "a",
            "title": "B",
            "type": "choice",
            "link_only": False,
            "has_questions": True,
            "asked_at": 4.0,
            "answer_by": 8.0,
            "expires_at": 8.0,
            "shown_in_try": 1,
            "notified": True,
            "answer": {"response": "yes", "selections": [["x"]]},
            "answered_by": "finance",
            "answered_at": 5.0,
            "problem": "p",
        },
    },
}


def is_subset(stored, loaded):
    if isinstance(stored, dict):
        return all(is_subset(value, loaded[name]) for name, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(loaded) and all(map(is_subset, stored, loaded, strict=True))
    return stored == loaded


@pytest.mark.parametrize(("path", "kwargs"), [TURN_TRIGGER, QUEUE_TRIGGER])
def test_trigger_kwargs_round_trip_through_airflow_serializer(path, kwargs):
    class_path, serialized = import_string(path)(**roundtrip_serde(kwargs)).serialize()
    # Release 0.1.0 gave a queue trigger two fields for aborting a turn. The task's lock has them now.
    unused_names = ("owned", "own_session_id") if path == QUEUE_TRIGGER[0] else ()
    expected = {name: value for name, value in kwargs.items() if name not in unused_names}
    assert (class_path, is_subset(expected, roundtrip_serde(serialized))) == (path, True)


def test_version_1_state_and_event_load_without_loss():
    assert is_subset(STATE, ExecutionState.model_validate(STATE).model_dump(mode="json"))
    # Each kind of event has only some of the sample's fields.
    events = [parse_event(EVENT | {"version": 1, "kind": kind}) for kind in ("ended", "refused", "granted")]
    fields = {name: value for event in events for name, value in event.model_dump(mode="json").items()}
    assert is_subset(EVENT, fields)


def test_task_with_version_1_state_finishes_its_turn(deferred_airflow):
    sent = deferred_airflow.loop.run_until_complete(SaiHook().asend_message("Do the work."))
    task = deferred_airflow.start_task()
    submission = {
        "turn_id": sent.turn_id,
        "posted_at": time.time(),
        "deadline": time.time() + 600,
        "asked": None,
    }
    task.state_store["sai_record"] = STATE | {"send": STATE["send"] | submission}
    deferred_airflow.wait_for_tasks()
    assert (task.state, len(deferred_airflow.sai.turns)) == ("success", 1)


def test_formats_of_newer_release_are_rejected(deferred_airflow):
    with pytest.raises(ValueError, match="newer"):
        import_string(TURN_TRIGGER[0])(**TURN_TRIGGER[1] | {"version": 2})
    task = deferred_airflow.start_task(retries=2)
    task.state_store["sai_record"] = {"version": 2}
    deferred_airflow.wait_for_tasks()
    assert (task.error.reason, task.try_number, deferred_airflow.sai.count()) == ("record_unreadable", 1, 0)


LOCK_KEY = "sai/v1/line/claims/ca0df2c95aa144c1/1ae9ec5c45c1934f/id/taken"
LOCK = {
    "kind": "taken",
    "machine_id": "m1",
    "ticket": "id",
    "task": {"dag_id": "d", "run_id": "r", "task_id": "t", "map_index": 2, "max_tries": 1},
    "conn_id": "other",
    "at": 1.0,
    "deadline": 9.0,
    "patience": 15.0,
    "group": "g",
    "posted": True,
    "turn_id": "t",
    "owned": True,
    "own_session_id": "s",
    "key_number": 1,
    "sealed_key": "k",
    "answer_by": 8.0,
    "keeps": True,
    "within": "h",
    "idle_timeout": 1800.0,
    "ends_with": {"dag_id": "d", "run_id": "r", "task_id": "release"},
    "sweeps": 2,
    "next_sweep_at": 7.0,
}


def test_version_1_lock_loads_without_loss_and_keeps_its_key():
    lock = ActiveLock.model_validate(LOCK)
    assert (is_subset(LOCK, lock.model_dump(mode="json")), str(lock.key)) == (True, LOCK_KEY)


def test_digests_sent_with_a_business_key_do_not_change(deferred_airflow, tmp_path):
    (attachment := tmp_path / "batch.csv").write_text("acme,100")
    deferred_airflow.run_task(idempotency_key="pay/7", attachments=attachment, success_criteria="Paid.")
    names = deferred_airflow.sai.turns[0].options["inputs"].keys()
    assert {
        "sai_digest_files_4f46d9fb9428eda5b74e3392d5d7a99a",
        "sai_digest_check_9d5a902af6ab62009c2607a141a40f86",
    } <= names


def test_keys_of_receipts_and_related_variables_do_not_change():
    task = TaskRef(dag_id="dag", run_id="run", task_id="pay")
    assert build_receipt_key("turn_1") == "sai/v1/receipts/98129b81e680c6127cd83eb39e847621"
    assert build_answer_key("ap_1") == "sai/v1/answers/848b7477689c7aa91f726a4998c3c32f"
    assert build_unreported_key(task, None) == "sai/v1/unreported/8e3b6b2892663a1e/e3b0c44298fc1c14"
    assert build_secrets_key("m1") == "sai/v1/secrets/ca0df2c95aa144c1"


def test_version_1_receipt_loads_without_loss():
    stored = {
        "reason": "denied",
        "approvals": [{"approval_id": "ap_1", "title": "Pay?", "by": "treasurer", "outcome": "denied"}],
        "verified_approval_ids": ["ap_0"],
        "pending": {"approval_id": "ap_2", "asked_at": 1.0, "answer_by": 2.0, "answer": {"response": "yes"}},
        "is_final": True,
    }
    assert Receipt.model_validate(stored).model_dump(exclude_defaults=True) == stored
