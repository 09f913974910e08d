"""The Sai page: machines, the queue, recent turns and totals, filtered by the user's permissions."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import astuple
from typing import Any

import pendulum
from fastapi import APIRouter, Response

from airflow_provider_sai._airflow import audit_log, database
from airflow_provider_sai._airflow.api_server import AuthorizedUser
from airflow_provider_sai.coordination.history import FAILED_EVENT, TURN_EVENTS, TurnHistoryEntry, TurnTotals
from airflow_provider_sai.coordination.lock_manager import describe_unreadable_lock
from airflow_provider_sai.coordination.receipts import RELEASED_PREFIX, build_release_key
from airflow_provider_sai.hooks.sai import SaiHook
from airflow_provider_sai.plugins.fleet import (
    HISTORY_SECONDS,
    FleetSnapshot,
    MachineState,
    MachineView,
    read_fleet,
)
from airflow_provider_sai.plugins.forecast import RATE_LIMIT_LABELS, build_queue
from airflow_provider_sai.plugins.web import CurrentUser, render_page

MAX_LISTED_TASKS = 100
MAX_LISTED_TURNS = 30

router = APIRouter()


@router.get("/")
async def show_overview(user: CurrentUser, zone: str = "UTC", only: str = "") -> Response:
    timezone = zone if zone in pendulum.timezones() else "UTC"
    fleet, history_context = await asyncio.gather(
        read_fleet([SaiHook.default_conn_name]),
        asyncio.to_thread(_build_history_context, user, timezone, only_failed=only == "failed"),
    )
    fleet_context = await asyncio.to_thread(_build_fleet_context, user, fleet)
    return await render_page("overview.html", user=user, now=time.time(), **fleet_context, **history_context)


def find_released_turn_ids(entries: Iterable[TurnHistoryEntry]) -> set[str]:
    """Blocks."""
    keys = set(database.list_variable_keys(RELEASED_PREFIX))
    return {entry.turn_id for entry in entries if build_release_key(entry.turn_id) in keys}


def _build_fleet_context(user: AuthorizedUser, fleet: FleetSnapshot) -> dict[str, Any]:
    accounts = {
        conn_id: account
        for conn_id, account in fleet.accounts.items()
        if any(map(user.can_read_dag, fleet.dag_ids_by_connection[conn_id]))
        or user.can_read_connection(conn_id)
    }
    machine_ids = {
        machine_id for machine_id, conn_ids in fleet.conn_ids_by_machine.items() if conn_ids & accounts.keys()
    }
    machines = [machine for machine in fleet.machines.values() if machine.machine_id in machine_ids]
    queue = [
        queued
        for queued in build_queue(fleet)
        if user.can_read_dag(queued.task.dag_id) or not machine_ids.isdisjoint(queued.machine_ids)
    ]
    readable_tasks = [queued for queued in queue if user.can_read_dag(queued.task.dag_id)]
    notices = [
        f"The computers of connection {conn_id} can't be listed. {account.error}"
        for conn_id, account in accounts.items()
        if account.error and (account.is_configured or fleet.dag_ids_by_connection[conn_id])
    ]
    notices += map(describe_unreadable_lock, fleet.lock_errors)
    if fleet.unreadable_task_count:
        notices.append(
            f"{fleet.unreadable_task_count:,} tasks store their execution state outside Airflow's database, "
            "so they are not listed in the queue."
        )
    rate_limits = {
        RATE_LIMIT_LABELS[head.blocked_by]: head.blocked_until
        for head in fleet.rate_limited_heads
        if head.blocked_by and not machine_ids.isdisjoint(head.machine_ids)
    }
    running_turn_ids = {task.state.submission.turn_id for task in fleet.tasks}
    running_turn_ids |= {machine.active_lock.turn_id for machine in machines if machine.active_lock}
    return {
        "machines": sorted(machines, key=_get_sort_key),
        "queue_length": len(queue),
        "listed_tasks": readable_tasks[:MAX_LISTED_TASKS],
        "hidden_task_count": len(queue) - len(readable_tasks),
        "rate_limits": rate_limits,
        "notices": notices,
        "running_turn_ids": running_turn_ids,
    }


def _get_sort_key(machine: MachineView) -> int:
    """``STARTING`` sorts as ``WORKING``, so that a tile does not move under the pointer between two tasks."""
    state = MachineState.WORKING if machine.state is MachineState.STARTING else machine.state
    return list(MachineState).index(state)


def _build_history_context(user: AuthorizedUser, timezone: str, *, only_failed: bool) -> dict[str, Any]:
    since = time.time() - HISTORY_SECONDS
    all_totals = audit_log.compute_totals(since, pendulum.today(timezone).timestamp())
    # Each value has the totals of today and of the whole period. The latter's cost decides the order.
    dag_ids = sorted(all_totals, key=lambda dag_id: (-all_totals[dag_id][1].cost_usd, dag_id))
    totals_by_dag = {dag_id: all_totals[dag_id] for dag_id in dag_ids if user.can_read_dag(dag_id)}
    events = [FAILED_EVENT] if only_failed else TURN_EVENTS
    recent_turns = audit_log.list_turns(since, totals_by_dag.keys(), events, MAX_LISTED_TURNS)
    return {
        "timezone": timezone,
        "totals_by_dag": totals_by_dag,
        "grand_totals": [
            TurnTotals(*map(sum, zip(*map(astuple, period), strict=True)))
            for period in zip(*totals_by_dag.values(), strict=True)
        ],
        "recent_turns": recent_turns,
        "released_turn_ids": find_released_turn_ids(recent_turns),
        "only_failed": only_failed,
    }
