"""
The Sai tab of a task instance, and its screenshots.

A URL identifies only a task instance. Its XComs identify the turn. Users can edit XComs and the task state
store through the REST API, so the XComs are verified against the audit log, which users can't edit.
"""

import asyncio
import hashlib
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlencode
from uuid import UUID

from fastapi import APIRouter, Depends, Header, HTTPException, Path, Query, Request, Response
from pydantic import ValidationError

from airflow_provider_sai._airflow import api_server, audit_log, runtime
from airflow_provider_sai.client.errors import SaiError, SaiNotFoundError
from airflow_provider_sai.coordination.abort import format_api_error
from airflow_provider_sai.coordination.history import TurnHistoryEntry, compute_masks_digest
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.execution.redaction import UNKNOWN_SECRET_LOCATION, TurnRedactor, find_turn_secrets
from airflow_provider_sai.execution.state import TurnSource, TurnSummary
from airflow_provider_sai.plugins import forecast, web
from airflow_provider_sai.plugins.report import (
    ENDED_TASK_STATES,
    TabContext,
    TurnReport,
    WaitStatus,
    has_recording,
    render_report,
)
from airflow_provider_sai.utils.stored import StoredModel

INVALID_XCOMS_NOTICE = (
    "These XComs are invalid: {}. Either they were edited, or an XCom backend stores them outside Airflow's "
    "database, where the API server does not read them."
)
UNVERIFIED_TURN_NOTICE = (
    "The turn is not read from Sai, because Airflow's audit log does not confirm that it belongs to this "
    "task. Either a user wrote an XCom of this task, or the audit log was cleaned."
)
NOT_A_SAI_TASK = WaitStatus("This is not a Sai task", "Airflow 3.3 shows this tab on every task.")

router = APIRouter(dependencies=[Depends(web.require_dag_reader)])


class TryXComs(StoredModel):
    """The XComs of one try. The field names are their keys."""

    sai_turn_id: str | None = None
    sai_source: TurnSource | None = None
    sai_turn: TurnSummary | None = None

    @property
    def turn_id(self) -> str | None:
        return self.sai_turn.turn_id if self.sai_turn else self.sai_turn_id


@dataclass(frozen=True)
class SelectedTry:
    task: TaskRef
    region: str | None
    number: int
    state: str | None
    xcoms: TryXComs
    invalid_xcom_keys: list[str]
    all_try_numbers: list[int]

    @property
    def turn_tag(self) -> str:
        """Part of a screenshot's URL, so that a cache never returns the screenshot of another turn."""
        return _compute_digest(self.xcoms.turn_id)


def parse_xcoms(values: dict[str, Any]) -> tuple[TryXComs, list[str]]:
    """Return the valid XComs, and the keys of the invalid ones."""
    try:
        return TryXComs.model_validate(values), []
    except ValidationError as error:
        invalid_keys = sorted({str(details["loc"][0]) for details in error.errors()})
        return TryXComs.model_validate(values | dict.fromkeys(invalid_keys)), invalid_keys


def select_try(
    dag_id: str,
    run_id: str,
    task_id: str,
    map_index: web.MapIndex = -1,
    region_id: UUID | None = None,
    region_index: Annotated[int | None, Query(ge=-1, lt=2**31)] = None,
    try_number: int | None = None,
) -> SelectedTry | None:
    index = map_index if region_id is None or region_index is None else region_index
    tries = api_server.read_tries(dag_id, run_id, task_id, index, region_id, list(TryXComs.model_fields))
    if not tries:
        return None
    number = try_number if try_number in tries else max(tries)
    if try_number is None and tries[number] == ("up_for_retry", {}):
        # The pending retry has no data yet, so show the try that failed.
        number = max(tries.keys() - {number}, default=number)
    state, values = tries[number]
    task = TaskRef(dag_id=dag_id, run_id=run_id, task_id=task_id, map_index=map_index)
    region = f"region_id={region_id}&region_index={index}" if region_id else None
    return SelectedTry(task, region, number, state, *parse_xcoms(values), sorted(tries))


RequestedTry = Annotated[SelectedTry | None, Depends(select_try)]


@router.get(web.TASK_PATH + "/")
async def show_task_tab(
    request: Request, selected: RequestedTry, if_none_match: Annotated[str | None, Header()] = None
) -> Response:
    if selected is None:
        return await _render_tab(
            TurnReport(notices=["Airflow has no such task instance."]), TabContext(), 404
        )
    history = await asyncio.to_thread(_list_task_turns, selected)
    wait_status = await _read_wait_status(selected)
    source = await asyncio.to_thread(_verify_source, selected, history)
    etag = f'"{_compute_digest((selected, history, wait_status, source))}"'
    if if_none_match == etag:
        return Response(status_code=304, headers=web.HEADERS)

    xcoms, is_degraded = selected.xcoms, False
    report = TurnReport(xcoms.turn_id, xcoms.sai_turn, selected.state, wait_status)
    if selected.invalid_xcom_keys:
        report.notices.append(INVALID_XCOMS_NOTICE.format(", ".join(selected.invalid_xcom_keys)))
    if xcoms.turn_id and source:
        is_degraded = not await _fetch_turn(report, xcoms.turn_id, source)
    elif xcoms.turn_id and xcoms.sai_source:
        report.notices.append(UNVERIFIED_TURN_NOTICE)
    is_final = not is_degraded and (report.turn is None or report.turn.ended)
    query: dict[str, Any] = {**request.query_params, "try_number": selected.number, "tag": selected.turn_tag}
    tab = TabContext(
        try_number=selected.number,
        all_try_numbers=selected.all_try_numbers,
        screenshot_query=f"?{urlencode(query)}",
        etag=etag if is_final else "",
        is_degraded=is_degraded,
        turns=history,
    )
    return await _render_tab(report, tab)


@router.get(web.TASK_PATH + "/screenshots/{index}.jpg")
async def get_screenshot(selected: RequestedTry, index: Annotated[int, Path(ge=0)], tag: str) -> Response:
    source = None
    if selected and tag == selected.turn_tag:
        history = await asyncio.to_thread(_list_task_turns, selected)
        source = await asyncio.to_thread(_verify_source, selected, history)
    if not (selected and selected.xcoms.turn_id and source):
        raise HTTPException(404, "This try has no such turn.")
    try:
        async with asyncio.timeout(web.REQUEST_TIMEOUT_SECONDS):
            jpeg = await web.create_hook(source.conn_id).aget_screenshot(selected.xcoms.turn_id, index)
    except SaiNotFoundError:
        raise HTTPException(404, f"Sai has no screenshot at index={index}.") from None
    except SaiError, TimeoutError:
        raise HTTPException(502, f"The request to Sai for the screenshot at index={index} failed.") from None
    headers = web.HEADERS | {"Cache-Control": "private, max-age=300"}
    return Response(jpeg, media_type="image/jpeg", headers=headers)


async def _fetch_turn(report: TurnReport, turn_id: str, source: TurnSource) -> bool:
    """Add the turn and its steps to ``report``, or a notice. Return False if a retry could succeed."""
    hook = web.create_hook(source.conn_id)
    try:
        async with asyncio.timeout(web.REQUEST_TIMEOUT_SECONDS):
            turn = await hook.aget_turn(turn_id)
            secrets = find_turn_secrets(turn, runtime.get_masked_values(), runtime.is_sensitive_name).all
            redactor = TurnRedactor(
                turn, source.secret_locations, hook.client.api_key, secrets, runtime.redact_text
            )
            await asyncio.to_thread(report.add_turn, turn, redactor)
            steps = (await hook.aget_trajectory(turn_id)).steps if has_recording(turn) else []
            await asyncio.to_thread(report.add_steps, steps, redactor)
    except SaiNotFoundError:
        report.notices.append("Sai no longer has this turn, or the connection now uses another account.")
    except (SaiError, TimeoutError) as error:
        if isinstance(error, SaiError):
            cause = runtime.redact_text(format_api_error(error, source.secret_locations))
        else:
            cause = f"The request timed out after {web.REQUEST_TIMEOUT_SECONDS} s."
        report.notices.append(f"The API server could not read from Sai. {cause}")
        return False
    return True


async def _read_wait_status(selected: SelectedTry) -> WaitStatus | None:
    task = selected.task
    if not selected.xcoms.turn_id and not await asyncio.to_thread(api_server.is_sai_task, task):
        return NOT_A_SAI_TASK
    if selected.state in ENDED_TASK_STATES:
        return None
    statuses = await forecast.read_wait_statuses(dag_id=task.dag_id, run_id=task.run_id, task_id=task.task_id)
    return statuses.get((task.task_id, task.map_index))


def _list_task_turns(selected: SelectedTry) -> list[TurnHistoryEntry]:
    """Return the turns of all tries, oldest first."""
    task, region = selected.task, selected.region
    since = api_server.get_run_creation_time(task.dag_id, task.run_id) or 0
    entries = audit_log.list_turns(
        since, [task.dag_id], run_id=task.run_id, task_id=task.task_id, map_index=task.map_index
    )
    return [entry for entry in reversed(entries) if region is None or entry.region in (None, region)]


def _verify_source(selected: SelectedTry, history: list[TurnHistoryEntry]) -> TurnSource | None:
    """
    Return the connection and the secret locations for the turn, or None if it may belong to another task.

    If only the secret locations are unverified, the result causes the turn's text to be withheld.

    :param history: It lacks the turns of replays, sensors and release 0.1.0.
    """
    turn_id, source = selected.xcoms.turn_id, selected.xcoms.sai_source
    if not (turn_id and source):
        return None
    try_entries = [entry for entry in history if entry.try_number == selected.number and entry.masks_digest]
    entry = next((entry for entry in history if entry.turn_id == turn_id), None)
    if entry is None:
        return source if not try_entries and _has_unedited_xcoms(selected) else None
    has_verified_locations = entry.masks_digest == compute_masks_digest(source.secret_locations) or (
        entry not in try_entries and _has_unedited_xcoms(selected)
    )
    locations = source.secret_locations if has_verified_locations else [UNKNOWN_SECRET_LOCATION]
    return TurnSource(conn_id=entry.conn_id, secret_locations=locations)


def _has_unedited_xcoms(selected: SelectedTry) -> bool:
    run_created_at = api_server.get_run_creation_time(selected.task.dag_id, selected.task.run_id) or 0
    return audit_log.are_xcoms_unedited(selected.task, selected.number, run_created_at)


async def _render_tab(report: TurnReport, tab: TabContext, status_code: int = 200) -> Response:
    return web.build_html_response(await asyncio.to_thread(render_report, report, tab), status_code)


def _compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
