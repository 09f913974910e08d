"""Dags for the lock tests. The run's params select the machines."""

import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowRescheduleException

from airflow_provider_sai import SaiSession, SaiStructuredTaskOperator

COMMON_ARGUMENTS = {"machine_id": "{{ params.machine_id }}", "poll_interval": 1}

# With this retry_delay, no code of the task runs after a crash.
for mode in ("deferred", "blocking"):
    with DAG(f"late_retry_{mode}", params={"machine_id": "", "fallback_machine_id": ""}):
        SaiStructuredTaskOperator(
            task_id="work",
            message="Do the job on {{ params.machine_id }}.",
            machine_id="{{ params.machine_id }},{{ params.fallback_machine_id }}",
            deferrable=mode == "deferred",
            poll_interval=1,
            retries=1,
            retry_delay=timedelta(hours=1),
        )

with DAG("paused", params={"machine_id": ""}):
    for index in range(3):
        SaiStructuredTaskOperator(task_id=f"work_{index}", message="Do the paused job.", **COMMON_ARGUMENTS)

with DAG("one_active_task", params={"machine_id": "", "release_file": ""}, max_active_tasks=1):

    @task(priority_weight=0)
    def occupy_slot(params):
        while params["release_file"] and not Path(params["release_file"]).exists():
            time.sleep(0.2)

    # With the higher priority_weight it runs first, and is deferred when occupy_slot starts.
    SaiStructuredTaskOperator(task_id="work", message="Do the job.", **COMMON_ARGUMENTS)
    occupy_slot()

with DAG("late_approval", params={"machine_id": ""}):
    SaiStructuredTaskOperator(
        task_id="work",
        message="Do the job on {{ params.machine_id }}.",
        approval_timeout=5,
        **COMMON_ARGUMENTS,
    )

with (
    DAG("session", params={"machine_id": "", "release_file": ""}, default_args={"poll_interval": 1}),
    SaiSession("portal", machine_id="{{ params.machine_id }}"),
):

    @task
    def wait_for_release_file(params):
        if params["release_file"] and not Path(params["release_file"]).exists():
            raise AirflowRescheduleException(datetime.now(UTC) + timedelta(seconds=5))

    sign_in = SaiStructuredTaskOperator(task_id="sign_in", message="Sign in on {{ params.machine_id }}.")
    export = SaiStructuredTaskOperator(task_id="export", message="Export on {{ params.machine_id }}.")
    sign_in >> wait_for_release_file() >> export
