"""The dependencies, headers and responses that all routes share."""

import asyncio
import logging
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Query, Response
from pydantic import BeforeValidator

from airflow_provider_sai._airflow import database
from airflow_provider_sai._airflow.api_server import AuthorizedUser
from airflow_provider_sai.coordination.lock_manager import CoordinationContext, LockManager
from airflow_provider_sai.coordination.store import CoordinationStore
from airflow_provider_sai.hooks.sai import SaiHook, get_shared_client
from airflow_provider_sai.plugins.report import build_content_policy, render_template

RUN_PATH = "/dags/{dag_id}/runs/{run_id}"
TASK_PATH = RUN_PATH + "/tasks/{task_id}"
# Both are short, because a user is waiting and the page refreshes itself.
RETRY_TIMEOUT_SECONDS = 1
REQUEST_TIMEOUT_SECONDS = 10
HEADERS = {
    "Content-Security-Policy": build_content_policy(
        "img-src 'self'", "connect-src 'self'", "frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}

# Airflow does not substitute the placeholder in the URL of an unmapped task.
MapIndex = Annotated[
    int, Query(ge=-1, lt=2**31), BeforeValidator(lambda value: -1 if value == "{MAP_INDEX}" else value)
]
CurrentUser = Annotated[AuthorizedUser, Depends(AuthorizedUser)]

store = CoordinationStore(database)
locks = LockManager(store)


def require_dag_reader(dag_id: str, user: CurrentUser) -> AuthorizedUser:
    if not user.can_read_dag(dag_id):
        raise HTTPException(403, "You do not have permission to read this Dag's XComs.")
    return user


DagReader = Annotated[AuthorizedUser, Depends(require_dag_reader)]


def create_hook(conn_id: str) -> SaiHook:
    return SaiHook(conn_id, retry_for=RETRY_TIMEOUT_SECONDS)


def create_context(conn_id: str) -> CoordinationContext:
    client = create_hook(conn_id).client
    return CoordinationContext(conn_id, client, logging.getLogger(__name__), store, get_shared_client)


def build_html_response(body: bytes, status_code: int = 200) -> Response:
    return Response(body, status_code, HEADERS, media_type="text/html")


async def render_page(template_name: str, status_code: int = 200, **context: Any) -> Response:
    # In a thread, because the API server's event loop also serves the heartbeats of all workers.
    body = await asyncio.to_thread(render_template, template_name, **context)
    return build_html_response(body, status_code)
