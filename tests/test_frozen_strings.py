"""
Strings that are stored in Airflow or sent to Sai. A changed one loses stored state, or repeats work.

Add to these literals, and never edit them.
"""

import hashlib
import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG

from airflow_provider_sai import SaiStructuredTaskOperator
from airflow_provider_sai.client.message import (
    FINISHED_CHECK,
    FOLLOW_UP,
    Message,
    build_chained_key,
    build_generated_key,
    build_lookup_message,
    build_structured_template,
)
from airflow_provider_sai.client.models import Approval
from airflow_provider_sai.coordination.events import (
    FinalEvents,
    MachineReservation,
    MachineReserved,
    PollEvent,
    QueueRejected,
    QueueTriggerArgs,
    RequeueReason,
    RescheduleRequested,
    ScreenTriggerArgs,
    TakeoverAnswered,
    TriggerLost,
    TurnTriggerArgs,
    parse_event,
)
from airflow_provider_sai.coordination.history import OUTBOX_PREFIX, TURN_EVENTS, TurnHistoryEntry
from airflow_provider_sai.coordination.locks import (
    ActiveLock,
    MachineStatus,
    ReservedLock,
    ScreenLock,
    SessionLock,
)
from airflow_provider_sai.coordination.peer_queues import QueueHead, QueueSnapshot, StarvedTask
from airflow_provider_sai.coordination.receipts import (
    ClosedApproval,
    PendingApproval,
    Receipt,
    build_release_key,
)
from airflow_provider_sai.coordination.store import (
    QueuePriority,
    TaskRef,
    build_cleanup_key,
    build_queue_key,
    build_starvation_key,
    build_status_key,
)
from airflow_provider_sai.downloads.storage import CopiedFile, PartialFile
from airflow_provider_sai.execution.forms import build_form, build_takeover_request, parse_answer
from airflow_provider_sai.execution.redaction import locate_secrets
from airflow_provider_sai.execution.session_secrets import MachineSecrets, SecretSet
from airflow_provider_sai.execution.settings import TaskSettings
from airflow_provider_sai.execution.state import (
    STATE_KEY,
    CriterionResult,
    ExecutionState,
    QueueRequirements,
    SessionLockRef,
    Submission,
    TryState,
    TurnSource,
    TurnSummary,
    UnreportedTurn,
    UsageSummary,
)
from airflow_provider_sai.operators.task_instance import TaskInstanceAdapter
from airflow_provider_sai.utils.secrets import decrypt_value

LOCK_FIELD_NAMES = "kind machine_id ticket task conn_id at deadline within sweeps next_sweep_at sweep_error"
STORED_FIELD_NAMES = {
    TaskRef: ("dag_id run_id task_id map_index max_tries"),
    ReservedLock: f"{LOCK_FIELD_NAMES} patience group",
    ActiveLock: (
        f"{LOCK_FIELD_NAMES} posted turn_id owned own_session_id key_number sealed_key answer_by keeps "
        "offers_screen approvers"
    ),
    SessionLock: f"{LOCK_FIELD_NAMES} own_session_id idle_timeout ends_with",
    ScreenLock: f"{LOCK_FIELD_NAMES} turn_id approvers answer_by answer answered_by",
    QueueHead: ("rank machine_ids within held_up_by held_up_until task"),
    QueueSnapshot: ("expires_at waiting bids outside_work"),
    MachineStatus: ("idle_through used_at taken_by taken_at start_failures passed_over_until"),
    StarvedTask: ("dag_id run_id task_id map_index max_tries reserved_at"),
    MachineReservation: ("machine_id expires_at idle_through ended_session_id replay_only"),
    MachineReserved: "kind ticket grant",
    QueueRejected: "kind ticket reason detail",
    RescheduleRequested: "kind ticket at",
    PollEvent: "ticket at turn_id status reason cursor last_working_at first_idle_at final_events",
    TakeoverAnswered: "kind ticket at status detail",
    TriggerLost: "kind ticket detail",
    CopiedFile: ("url size sha256"),
    PartialFile: ("of size sha256"),
    TurnHistoryEntry: (
        "version turn_id task region conn_id machine_id try_number started_at ended_at ending "
        "reason cost_usd has_business_key masks_digest"
    ),
    Receipt: ("reason approvals verified_approval_ids pending is_final"),
    UnreportedTurn: ("task record"),
    PendingApproval: (
        "approval_id title type link_only has_questions at_screen asked_at answer_by "
        "expires_at shown_in_try notified answer answered_by answered_at problem gone_at"
    ),
    FinalEvents: ("requests cost_usd"),
    Submission: (
        "machine_id session_id posted_at turn_id started_here replayed live_in_try deadline "
        "keeps_computer has_lease offers_screen follows part_file ended_at last_working_at "
        "first_idle_at sealed_key swept_from stopping stopping_since default_check "
        "sealed_checks unsent_check_ids predates_digests verified_approval_ids final_events "
        "is_verified cursor is_booked asked approvals queued_seconds person_seconds"
    ),
    SessionLockRef: ("ticket machine_id session_id"),
    QueueRequirements: ("weight machine_ids calls group"),
    TryState: (
        "number started_at faults setup_faults unreadable_since lapsed_grants lost_triggers "
        "not_started forms_shown looked_up_key unused_key_number queued_at place announced"
    ),
    ExecutionState: (
        "version id max_tries this_try key_number business_key_hash conn_id masks "
        "output_masks has_session_secrets sessions uploads upload_hashes has_unreported_copy "
        "failed_machines without_session claimed hold send"
    ),
    SecretSet: ("encrypted sessions pending_senders turn_id masks output_masks"),
    MachineSecrets: ("secret_sets"),
    TurnSource: ("conn_id masks"),
    ClosedApproval: ("approval_id title type response selections by at outcome"),
    CriterionResult: ("id passed score evidence check"),
    UsageSummary: ("input_tokens output_tokens cost_usd"),
    TurnSummary: (
        "version turn_id session_id machine_id status reason error_code error evidence "
        "output_errors last_words failed_step usage approvals replayed queued_seconds "
        "working_seconds archive files output"
    ),
    TurnTriggerArgs: (
        "turn_id poll_interval deadline owned own_session_id machine_id ticket claim "
        "relay_approvals approval_id answer_by approval_timeout remaining_turn_seconds "
        "abort_reason close_form wake_at not_before masks cursor"
    ),
    RequeueReason: ("call until probe_until machine_id unavailable"),
    QueueTriggerArgs: (
        "ticket arrived_at deadline weight task group within session_keys poll_interval "
        "machine_ids session_id avoid without_session pause_until calls has_session_on "
        "grant_seconds patience setback close_form resend_at may_replay"
    ),
    ScreenTriggerArgs: ("ticket screen deadline poll_interval close_form"),
}

ENCRYPTED_VALUE = (
    "gAAAAABrQOqmR4pi9P4rJRYQzo_uNFfj3A57btKQM0NBNu7V4IQlUrXvOXKVRyzWv1Kc-Rl9yUciDnYsF4FRZgY9CvqXs-P1-w=="
)


@pytest.mark.parametrize("model", STORED_FIELD_NAMES, ids=lambda model: model.__name__)
def test_stored_field_names_do_not_change(model):
    stored_names = {field.alias or name for name, field in model.model_fields.items()}
    assert stored_names == set(STORED_FIELD_NAMES[model].split())


def test_variable_keys_do_not_change():
    assert build_queue_key("q", QueuePriority(-2, 1.5, "id")) == "sai/v1/line/bids/q/-2/1.5/id"
    assert build_status_key("m1") == "sai/v1/line/computers/ca0df2c95aa144c1"
    assert build_starvation_key("g") == "sai/v1/line/stalled/g"
    assert build_cleanup_key(1, "id") == "sai/v1/line/cleanups/1.000/id"
    assert build_release_key("turn_1") == "sai/v1/released/98129b81e680c6127cd83eb39e847621"
    assert (OUTBOX_PREFIX, STATE_KEY) == ("sai/v1/turns/", "sai_record")
    assert set(TURN_EVENTS) >= {"sai.turn_started", "sai.turn_done", "sai.turn_failed"}


def test_idempotency_keys_do_not_change():
    assert build_chained_key(build_generated_key("id"), 0) == "airflow-id"
    assert build_chained_key("pay/7", 2) == "pay/7:sai-retry-2"
    assert build_chained_key("k" * 255, 1) == hashlib.sha256(b"k" * 255).hexdigest() + ":sai-retry-1"
    assert build_lookup_message("key").session_id == "airflow-key-lookup"


def test_texts_that_replays_compare_do_not_change():
    texts = json.dumps([FOLLOW_UP, FINISHED_CHECK]).encode()
    assert hashlib.sha256(texts).hexdigest()[:32] == "a354021ec9d4df364c36c4685d80816b"
    assert build_structured_template(["Pay."], {}, has_options=False) == ("{{message}}", {"message": "Pay."})
    assert build_structured_template(["{{ ", "a", ""], {"a": 1}, has_options=False) == (
        "{{open_braces}} {{a}}",
        {"a": 1, "open_braces": "{{"},
    )


def test_secret_locations_and_encryption_do_not_change():
    message = Message(template="Use hunter2 and {{pin}}.", inputs={"pin": "99887"})
    assert locate_secrets(message, {"hunter2", "99887"}, "sapi_key") == ["pin", "@:4:11"]
    assert locate_secrets(message, {"other secret"}, "sapi_key")[0].startswith("!")
    assert decrypt_value(ENCRYPTED_VALUE, "sapi_key") == ["hunter2"]


def test_button_labels_and_form_ids_do_not_change():
    responses = {
        "Approve": "yes",
        "Approve for the rest of this turn": "task",
        "Deny": "no",
        "Stop the turn": "no",
        "Carry on": "yes",
        "Give up": "no",
    }
    assert {label: parse_answer({"chosen_options": [label]}).response for label in responses} == responses
    assert list(build_form(Approval(approval_id="ap_1"), None)["params"]) == ["sai_approval_id"]
    assert build_takeover_request("task", "Blocked.", "").approval_id == "airflow-screen-task"


@pytest.mark.parametrize(
    "payload",
    [
        {"kind": "start"},
        {"kind": "granted", "grant": {"machine_id": "m1", "expires_at": 2.0, "replay_only": True}},
        {"kind": "refused", "reason": "machine_offline", "detail": "It is offline."},
        {"kind": "parked", "at": 1.0},
        {"kind": "ended", "at": 1.0, "turn_id": "t", "status": "succeeded"},
        {"kind": "look", "at": 1.0, "turn_id": "t", "status": "needs_input", "cursor": 3},
        {"kind": "stop_tried", "at": 1.0, "turn_id": "t"},
        {"kind": "answered", "at": 1.0, "status": "yes", "detail": "treasurer"},
        {"kind": "trigger_lost", "detail": "Trigger timeout"},
    ],
    ids=lambda payload: payload["kind"],
)
def test_event_kinds_do_not_change(payload):
    stored = payload | {"ticket": "id"}
    assert parse_event(stored | {"version": 1}).model_dump(exclude_unset=True) == stored


def test_lock_kinds_do_not_change():
    kinds = [
        lock_type.model_fields["kind"].default
        for lock_type in (ReservedLock, ActiveLock, SessionLock, ScreenLock)
    ]
    assert kinds == ["granted", "taken", "held", "screen"]


def test_generated_key_of_task_instance_does_not_change():
    with DAG("dag"):
        task = SaiStructuredTaskOperator(task_id="pay", message="Pay.", retries=2)
    started_at = datetime(2027, 1, 1, tzinfo=UTC)
    ti = SimpleNamespace(dag_id="dag", run_id="run", task_id="pay", map_index=3, try_number=1, max_tries=5)
    dag_run = SimpleNamespace(run_after=started_at, start_date=started_at)
    context = {"ti": ti, "dag_run": dag_run, "task_state_store": {}}

    assert (
        TaskInstanceAdapter(task, TaskSettings(deferrable=False), context).build_state_id()
        == "9d28826126b0b1326b63cce8177f4d60"
    )
