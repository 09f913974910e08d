"""Dags with one Sai task, ``work``, without retries, on ``params.conn_id`` and ``params.machine_id``."""

import os
import signal
import time
from pathlib import Path
from typing import Annotated

from airflow.sdk import DAG
from pydantic import AfterValidator

from airflow_provider_sai import SaiStructuredTaskOperator


def kill_worker_once(marker_path):
    """The output is a path. If that file exists, delete it and kill the worker during validation."""
    if Path(marker_path).exists():
        Path(marker_path).unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return marker_path


def shut_down_worker(context):
    """Notifiers run after the Required Action is created, and before the task defers."""
    if not context["task_state_store"].get("was_shut_down"):
        context["task_state_store"].set("was_shut_down", True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)


VARIANTS = {
    "keyed_payment": {"idempotency_key": "payment on {{ params.machine_id }}"},
    "killed_at_collection": {"output_schema": Annotated[str, AfterValidator(kill_worker_once)]},
    "shutdown_at_approval": {"notifiers": shut_down_worker},
    "paused_after_link": {"turn_timeout": 45},
}

for dag_id, arguments in VARIANTS.items():
    with DAG(dag_id, params={"machine_id": "", "conn_id": "sai_default"}):
        SaiStructuredTaskOperator(
            task_id="work",
            message="Pay on {{machine}}.",
            inputs={"machine": "{{ params.machine_id }}"},
            machine_id="{{ params.machine_id }}",
            sai_conn_id="{{ params.conn_id }}",
            poll_interval=1,
            **arguments,
        )
