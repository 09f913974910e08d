"""
The Airflow plugin: the pages, the links to them, and the listener that starts the orphan monitor.

Every Airflow process imports this module, a worker at each task start, so all other imports are lazy.
"""

import functools
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow.listeners import hookimpl
from airflow.sdk import BaseOperatorLink
from airflow.sdk.plugins_manager import AirflowPlugin

if TYPE_CHECKING:
    from fastapi import FastAPI
    from starlette.types import Receive, Scope, Send

_TAB_ROUTE = "sai"
_MONITORING_JOB_TYPES = ("SchedulerJob", "TriggererJob")
_ICON_TEMPLATE = (
    "data:image/svg+xml,<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24' fill='none' "
    "stroke='%23{color}' stroke-width='2' stroke-linecap='round' stroke-linejoin='round'><rect x='2' y='3' "
    "width='20' height='14' rx='2'/><path d='M8 21h8m-4-4v4M10 7l5 2-2 1-1 2z'/></svg>"
)


class SaiTurnLink(BaseOperatorLink):
    """Opens the task's Sai tab, which is valid in every task state, even if no message was submitted."""

    name = "Sai turn"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        # Relative, because a worker's [api] base_url often differs from the one that browsers use.
        url = build_tab_url(ti_key).removeprefix(_get_base_url(ti_key))
        # Airflow keeps showing the link of an earlier try, so the tab determines the selected try itself.
        return re.sub(r"[?&]try_number=\d+$", "", url)


def build_tab_url(ti: Any) -> str:
    # log_url already identifies the map index and the loop iteration.
    path, separator, query = str(ti.log_url).partition("?")
    return f"{path}/plugin/{_TAB_ROUTE}{separator}{query}"


def build_screen_url(ti: Any) -> str:
    """Return the URL that redirects an approver to the live screen. It contains no secret."""
    map_index = -1 if ti.map_index is None else ti.map_index
    task_path = f"dags/{ti.dag_id}/runs/{quote(ti.run_id, safe='')}/tasks/{ti.task_id}"
    return f"{_get_base_url(ti)}sai/{task_path}/screen?map_index={map_index}"


def _get_base_url(ti: Any) -> str:
    return str(ti.log_url).partition(f"dags/{ti.dag_id}/runs/")[0]


@functools.cache
def get_app() -> FastAPI:
    """Return the application that serves the routes under ``/sai``."""
    from fastapi import FastAPI

    from airflow_provider_sai.plugins.actions import register_routes

    app = FastAPI(openapi_url=None)
    register_routes(app)
    return app


class LazyApp:
    """Builds the application at the first request, so that only an API server imports the routes."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await get_app()(scope, receive, send)


class SaiListener:
    @hookimpl
    def on_starting(self, component: Any) -> None:
        if type(component).__name__ == "TaskRunnerMarker":
            # The task can read a typed output even if its own Dag file does not import the provider.
            from airflow_provider_sai._airflow import xcom
            from airflow_provider_sai.typed_output import TypedOutput

            xcom.allow_xcom_class(TypedOutput)
        elif hasattr(type(component), "job_type"):
            from sqlalchemy import event

            # This hook runs inside Job.__init__. The job's runner assigns job_type afterwards.
            if not event.contains(column := type(component).job_type, "set", _on_job_type_set):
                event.listen(column, "set", _on_job_type_set)


def start_monitor_in_api_server[App](app: App) -> App:
    """
    A middleware factory that adds no middleware. An API server calls no listener at startup.

    Each server process calls it once, after any fork, when it starts to serve.
    """
    _start_monitor()
    return app


def _on_job_type_set(job: Any, job_type: str, *_: Any) -> None:
    if job_type in _MONITORING_JOB_TYPES:
        _start_monitor()


def _start_monitor() -> None:
    from airflow_provider_sai.plugins.monitor import start_monitor

    start_monitor()


class SaiPlugin(AirflowPlugin):
    name = "sai"
    listeners = [SaiListener()]
    fastapi_apps = [{"name": "Sai", "app": LazyApp(), "url_prefix": "/sai"}]
    fastapi_root_middlewares = [{"name": "Sai orphan monitor", "middleware": start_monitor_in_api_server}]
    external_views = [
        {
            "name": "Sai",
            "destination": "nav",
            "url_route": "sai-computers",
            "href": "sai/",
            "nav_top_level": True,
            "icon": _ICON_TEMPLATE.format(color="6f84a8"),
            "icon_dark_mode": _ICON_TEMPLATE.format(color="c9d3e3"),
        },
        {
            "name": "Sai",
            "destination": "dag_run",
            "url_route": "sai-run",
            "href": "sai/dags/{DAG_ID}/runs/{RUN_ID}/",
        },
        {
            "name": "Sai",
            "destination": "task_instance",
            "url_route": _TAB_ROUTE,
            # Relative, so that it resolves against the UI's base URL.
            "href": "sai/dags/{DAG_ID}/runs/{RUN_ID}/tasks/{TASK_ID}/?map_index={MAP_INDEX}",
            # Unlike a class name, a field also matches subclasses. Airflow 3.3 ignores applies_to.
            "applies_to": {"task.template_fields": ["sai_conn_id"]},
        },
    ]
