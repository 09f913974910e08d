"""Builders of turns and execution states for table-driven tests."""

import logging
from types import SimpleNamespace
from unittest import mock

from airflow_provider_sai.client.models import Turn
from airflow_provider_sai.coordination.events import TaskStarted
from airflow_provider_sai.coordination.receipts import PendingApproval
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.execution.settings import TaskSettings
from airflow_provider_sai.execution.state import ExecutionState, Submission, TryState
from airflow_provider_sai.execution.task_try import ExecutionContext, TaskTry

NOW = 1000.0


def build_turn(status="running", **fields):
    return Turn(turn_id="t", status=status, **fields)


def build_failed_turn(reason, **fields):
    return build_turn("failed", reason_code=reason, **fields)


def build_pending_approval(**fields):
    return PendingApproval(
        **{"approval_id": "a", "requested_at": NOW - 10, "answer_deadline": NOW + 10} | fields
    )


def build_state(observed_turn=None, *, state_fields=None, try_fields=None, **submission_fields):
    """Build the execution state of a first try that has read ``observed_turn``."""
    try_state = TryState(**{"number": 1, "started_at": 0} | (try_fields or {}))
    state = ExecutionState(
        **{"max_tries": 3, "current_try": try_state, "send": Submission(**submission_fields)}
        | (state_fields or {})
    )
    state.observation.turn = observed_turn
    return state


def build_try(state, **settings):
    """Return a try for decisions that make no request, so it has no client and no store."""
    airflow = SimpleNamespace(ref=TaskRef(dag_id="dag", run_id="run", task_id="task"), concurrency_group="")
    context = ExecutionContext("sai_default", None, logging.getLogger(__name__), None, None, airflow)
    return TaskTry(TaskSettings(**settings), state, context, TaskStarted())


def freeze_time(now=NOW):
    return mock.patch("time.time", return_value=now)
