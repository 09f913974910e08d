"""The routes for the pages' buttons and the live screen link, and the registration of all routes."""

import asyncio
import contextlib
import hmac
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Annotated, Literal
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from airflow_provider_sai._airflow import audit_log
from airflow_provider_sai._airflow.api_server import AuthorizedUser
from airflow_provider_sai.client.errors import SaiApiError, SaiError
from airflow_provider_sai.coordination import screens
from airflow_provider_sai.coordination.abort import abort_turn, format_api_error
from airflow_provider_sai.coordination.events import TurnTriggerArgs
from airflow_provider_sai.coordination.locks import ActiveLock, ScreenLock
from airflow_provider_sai.coordination.store import LockKind, TaskRef
from airflow_provider_sai.plugins import overview, run_tab, task_tab, web
from airflow_provider_sai.plugins.web import CurrentUser, DagReader, MapIndex, locks, store

SCREEN_FORBIDDEN_MESSAGE = "The live screen requires permission to answer this task's Required Actions."

router = APIRouter()


def register_routes(app: FastAPI) -> None:
    """Add all routes under ``/sai`` and their exception handlers. Each route requires Airflow's login."""
    app.add_exception_handler(401, _handle_unauthenticated)
    app.exception_handler(SaiError)(_handle_sai_error)
    for routes in (router, task_tab.router, run_tab.router, overview.router):
        app.include_router(routes, dependencies=[Depends(AuthorizedUser)])


@dataclass(frozen=True)
class TurnAction:
    """A POST request that has a valid CSRF token and refers to a turn of ``dag_id``."""

    user: AuthorizedUser
    dag_id: str
    run_id: str
    turn_id: str

    async def require_edit_permission(self) -> None:
        if not await asyncio.to_thread(self.user.can_edit_dag, self.dag_id):
            raise HTTPException(403, "You do not have permission to edit this Dag.")

    async def get_active_lock(self) -> ActiveLock:
        keys = [key for key in (await store.get_snapshot()).lock_keys if key.kind == LockKind.ACTIVE]
        active_locks, _ = await store.read_entries(keys, ActiveLock)
        for lock in active_locks:
            if (lock.task.dag_id, lock.turn_id) == (self.dag_id, self.turn_id):
                return lock
        raise HTTPException(409, "The turn no longer has a lock on a computer.")


async def _parse_action(dag_id: str, request: Request, user: DagReader) -> TurnAction:
    fields = dict(parse_qsl((await request.body()).decode(errors="replace")))
    if not hmac.compare_digest(fields.get("token", "").encode(), user.csrf_token.encode()):
        raise HTTPException(403, "The CSRF token is missing or invalid. Reload the page and try again.")
    return TurnAction(user, dag_id, fields.get("run_id", ""), fields.get("turn_id", ""))


VerifiedAction = Annotated[TurnAction, Depends(_parse_action)]


@router.get(web.TASK_PATH + "/screen")
async def open_takeover_screen(
    dag_id: str,
    run_id: str,
    task_id: str,
    user: CurrentUser,
    map_index: MapIndex = -1,
    sec_fetch_dest: Annotated[str, Header()] = "document",
) -> Response:
    """The target of the link in a manual takeover request."""

    async def create_link() -> str:
        # An image or a frame on another site must not consume the account's quota of live links.
        if sec_fetch_dest != "document" or not await asyncio.to_thread(user.can_answer, dag_id, ()):
            raise HTTPException(403, SCREEN_FORBIDDEN_MESSAGE)
        task = TaskRef(dag_id=dag_id, run_id=run_id, task_id=task_id, map_index=map_index)
        screen = await screens.find_takeover_lock(locks, task.key_hash)
        await _authorize_screen_action(user, screen, "screen_opened")
        return await screens.create_live_link(web.create_context(screen.conn_id), screen)

    return await _redirect_to_screen(create_link())


@router.post("/dags/{dag_id}/watch")
async def watch_screen(action: VerifiedAction) -> Response:
    async def create_link() -> str:
        lock = await action.get_active_lock()
        screen = await locks.read_screen_lock(lock.key)
        if screen and screen.answer_deadline:
            # Raises if the task no longer awaits the takeover.
            await screens.find_takeover_lock(locks, lock.task.key_hash)
        else:
            await action.require_edit_permission()
        await _authorize_screen_action(action.user, lock, "screen_opened")
        return await screens.create_watch_link(web.create_context(lock.conn_id), lock)

    return await _redirect_to_screen(create_link())


@router.post("/dags/{dag_id}/carry-on")
async def resume_task(action: VerifiedAction) -> Response:
    await _answer_takeover(action, "yes")
    return _build_json_response("Sai will resume the task.")


@router.post("/dags/{dag_id}/give-up")
async def cancel_task(action: VerifiedAction) -> Response:
    await _answer_takeover(action, "no")
    return _build_json_response("The task will fail.")


@router.post("/dags/{dag_id}/stop")
async def stop_turn(action: VerifiedAction) -> Response:
    await action.require_edit_permission()
    lock = await action.get_active_lock()
    await _record_action("stop", lock.task, action.user, action.turn_id)
    context = web.create_context(lock.conn_id)
    args = TurnTriggerArgs(turn_id=action.turn_id, is_owned=lock.is_owned, own_session_id=lock.own_session_id)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(web.REQUEST_TIMEOUT_SECONDS):
            await abort_turn(context, args)
    turn = await context.call(context.client.get_turn, action.turn_id)
    if turn.working:
        message = "The turn is still running. Mark its task as failed, so that Airflow retries the abort."
        return _build_json_response(message, 502)
    was_aborted = turn.reason_code == "aborted"
    return _build_json_response("The turn is stopped." if was_aborted else "The turn had already ended.")


@router.post("/dags/{dag_id}/release")
async def release_turn(action: VerifiedAction) -> Response:
    await action.require_edit_permission()
    # The turn must be in this Dag's history. Otherwise, permission to edit one Dag would extend to all.
    entries = await asyncio.to_thread(audit_log.list_turns, 0, [action.dag_id], run_id=action.run_id)
    entry = next((entry for entry in entries if entry.turn_id == action.turn_id), None)
    if entry is None:
        raise HTTPException(404, "The turn is not in the history of this Dag run.")
    await web.create_hook(entry.conn_id).arelease(entry.turn_id)
    await _record_action("release", entry.task, action.user, entry.turn_id)
    return _build_json_response("The turn is released. Clear its task instance to run it again.")


async def _answer_takeover(action: TurnAction, answer: Literal["yes", "no"]) -> None:
    lock = await action.get_active_lock()
    screen = await screens.find_takeover_lock(locks, lock.task.key_hash)
    await _authorize_screen_action(action.user, screen, "carry_on" if answer == "yes" else "give_up")
    await screens.answer_takeover(locks, screen, answer, action.user.name)


async def _authorize_screen_action(user: AuthorizedUser, lock: ActiveLock | ScreenLock, event: str) -> None:
    """The live screen gives full control of the machine, so it needs the same permission as an approval."""
    if not await asyncio.to_thread(user.can_answer, lock.task.dag_id, lock.approvers):
        raise HTTPException(403, SCREEN_FORBIDDEN_MESSAGE)
    await _record_action(event, lock.task, user, lock.turn_id)


async def _record_action(event: str, task: TaskRef, user: AuthorizedUser, turn_id: str | None) -> None:
    await asyncio.to_thread(audit_log.record_user_action, event, task, user.name, turn_id=turn_id)


async def _redirect_to_screen(live_url: Awaitable[str]) -> Response:
    """The request opens a new browser tab, so an error is returned as HTML."""
    try:
        return RedirectResponse(await live_url, 303, web.HEADERS | {"Referrer-Policy": "no-referrer"})
    except HTTPException as error:
        status_code, message = error.status_code, str(error.detail)
    except SaiError as error:
        status_code, message = _get_status_code(error), format_api_error(error, None)
    headline = "The live screen can't be opened"
    return await web.render_page("error.html", status_code, headline=headline, message=message)


async def _handle_sai_error(request: Request, error: SaiError) -> Response:
    return _build_json_response(format_api_error(error, None), _get_status_code(error))


async def _handle_unauthenticated(request: Request, error: Exception) -> Response:
    """Users often open a live screen link from a notification, before they have logged in."""
    if request.url.path.endswith("/screen") and "text/html" in request.headers.get("accept", ""):
        base_path = request.url.path.partition("/sai/dags/")[0]
        return RedirectResponse(f"{base_path}/api/v2/auth/login?{urlencode({'next': str(request.url)})}", 303)
    return _build_json_response("Not authenticated", 401)


def _get_status_code(error: SaiError) -> int:
    return 502 if isinstance(error, SaiApiError) else 409


def _build_json_response(message: str, status_code: int = 200) -> Response:
    return JSONResponse({"detail": message}, status_code, web.HEADERS)
