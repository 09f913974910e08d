"""The Sai tab of a Dag run: its total cost, and one row for each Sai task, failures first."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastapi import APIRouter, Response

from airflow_provider_sai._airflow import api_server, audit_log
from airflow_provider_sai._airflow.api_server import TaskRow
from airflow_provider_sai.coordination.history import TurnHistoryEntry, TurnTotals
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.execution.state import TurnSummary
from airflow_provider_sai.plugins.forecast import read_wait_statuses
from airflow_provider_sai.plugins.overview import find_released_turn_ids
from airflow_provider_sai.plugins.report import Severity, WaitStatus
from airflow_provider_sai.plugins.task_tab import parse_xcoms
from airflow_provider_sai.plugins.web import RUN_PATH, DagReader, render_page

#: Rows are sorted in this order.
_SEVERITY_LABELS: dict[Severity, str] = {
    "danger": "failed",
    "warning": "to review",
    "info": "in progress",
    "neutral": "without a turn",
    "success": "succeeded",
}
_INACTIVE_STATE_LABELS = {
    None: "not scheduled",
    "skipped": "skipped",
    "upstream_failed": "upstream failed",
    "removed": "removed",
}

router = APIRouter()


class Outcome(NamedTuple):
    severity: Severity
    label: str
    note: str = ""


@dataclass
class TaskResult:
    row: TaskRow
    #: The turns of all tries, oldest first.
    turns: list[TurnHistoryEntry]
    outcome: Outcome

    @property
    def totals(self) -> TurnTotals:
        return TurnTotals.from_entries(self.turns)

    @property
    def duration_seconds(self) -> float:
        return sum(entry.ended_at - entry.started_at for entry in self.turns if entry.ended_at)


@router.get(RUN_PATH + "/")
async def show_run_tab(dag_id: str, run_id: str, user: DagReader) -> Response:
    wait_statuses = await read_wait_statuses(dag_id=dag_id, run_id=run_id)
    context = await asyncio.to_thread(_build_context, dag_id, run_id, wait_statuses)
    if context is None:
        return await render_page("error.html", 404, headline="Airflow has no such Dag run", message="")
    return await render_page("run.html", user=user, **context)


def _build_context(
    dag_id: str, run_id: str, wait_statuses: Mapping[tuple[str, int], WaitStatus]
) -> dict[str, Any] | None:
    if (created_at := api_server.get_run_creation_time(dag_id, run_id)) is None:
        return None
    entries = audit_log.list_turns(created_at, [dag_id], run_id=run_id)[::-1]
    entries_by_task = defaultdict[tuple[str, int], list[TurnHistoryEntry]](list)
    for entry in entries:
        entries_by_task[entry.task.task_id, entry.task.map_index].append(entry)
    results = []
    for row in api_server.list_run_tasks(dag_id, run_id):
        key = (row.task.task_id, row.task.map_index)
        xcoms, _ = parse_xcoms({"sai_turn": row.stored_value})
        turns = [entry for entry in entries_by_task[key] if entry.region in (None, row.region)]
        if missing_entry := _build_missing_entry(row.task, xcoms.sai_turn, turns):
            turns.append(missing_entry)
            entries.append(missing_entry)
        outcome = _classify_task(row.state, xcoms.sai_turn, turns, wait_statuses.get(key))
        results.append(TaskResult(row, turns, outcome))
    results.sort(key=_get_sort_key)
    return {
        "results": results,
        "totals": TurnTotals.from_entries(entries),
        "released_turn_ids": find_released_turn_ids(entry for entry in entries if entry.can_be_released),
        "severity": results[0].outcome.severity if results else "neutral",
        "headline": _format_headline(results),
    }


def _get_sort_key(result: TaskResult) -> tuple[int, str, int]:
    task = result.row.task
    return list(_SEVERITY_LABELS).index(result.outcome.severity), task.task_id, task.map_index


def _build_missing_entry(
    task: TaskRef, summary: TurnSummary | None, turns: list[TurnHistoryEntry]
) -> TurnHistoryEntry | None:
    """The turn history lacks the turns of release 0.1.0, and those that ``airflow db clean`` deleted."""
    if not (summary and summary.turn_id) or summary.working_seconds is None:
        return None
    if any(entry.turn_id == summary.turn_id for entry in turns):
        return None
    entry = TurnHistoryEntry(
        turn_id=summary.turn_id, task=task, conn_id="", started_at=0, ended_at=summary.working_seconds
    )
    entry.reason, entry.cost_usd = summary.reason or "succeeded", summary.usage.cost_usd
    return entry


def _classify_task(
    state: str | None, summary: TurnSummary | None, turns: list[TurnHistoryEntry], wait: WaitStatus | None
) -> Outcome:
    error = summary.error.partition("\n")[0] if summary and summary.error else ""
    if state in ("failed", "up_for_retry"):
        reason = (summary and summary.reason) or (turns and turns[-1].outcome) or "failed"
        note = f"It will be retried. {error}" if state == "up_for_retry" else error
        return Outcome("danger", "failed" if reason in ("succeeded", "carried_on") else reason, note)
    if state == "success" and summary:
        if any(approval.outcome == "denied" for approval in summary.approvals):
            return Outcome("warning", "succeeded", "It continued without a denied step.")
        if summary.reason:
            return Outcome("warning", "marked success", error)
        return Outcome("success", "replayed" if summary.replayed else "succeeded")
    if state == "success":
        return Outcome("warning", "marked success") if turns else Outcome("neutral", "no turn")
    if state is None or state in _INACTIVE_STATE_LABELS:
        return Outcome("neutral", _INACTIVE_STATE_LABELS[state], error)
    if wait:
        note = f"{wait.headline}. {wait.note}"
        if wait.needs_user:
            return Outcome("warning", "waiting for a user", note)
        return Outcome("info", "waiting", note)
    return Outcome("info", "working" if turns and turns[-1].outcome is None else state)


def _format_headline(results: list[TaskResult]) -> str:
    if not results:
        return "This run has no Sai tasks"
    counts = Counter(_SEVERITY_LABELS[result.outcome.severity] for result in results)
    breakdown = ", ".join(f"{count:,} {label}" for label, count in counts.items())
    return f"{len(results):,} Sai task{'s' if len(results) > 1 else ''}: {breakdown}"
