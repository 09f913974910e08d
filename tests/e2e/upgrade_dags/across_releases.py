"""Dags for every release, so with public names only. Each worker execution logs the provider's path."""

from datetime import timedelta

from airflow.sdk import DAG, task

import airflow_provider_sai
from airflow_provider_sai import SaiStructuredTaskOperator, SaiTurnSensor


def log_provider_path(context):
    # Airflow also calls pre_execute when a deferred task resumes.
    context["task"].log.info(f"Provider in use: {airflow_provider_sai.__file__}")


COMMON_ARGUMENTS = {
    "pre_execute": log_provider_path,
    "poll_interval": 1,
    "retries": 1,
    "retry_delay": timedelta(0),
}

for dag_id, idempotency_key in {"job": None, "keyed_job": "job/{{ params.name }}"}.items():
    with DAG(dag_id, params={"name": "", "machine_id": ""}):
        SaiStructuredTaskOperator(
            task_id="work",
            message="Do the {{name}} job.",
            inputs={"name": "{{ params.name }}"},
            machine_id="{{ params.machine_id }}",
            idempotency_key=idempotency_key,
            **COMMON_ARGUMENTS,
        )

with DAG("sensor", params={"turn_id": ""}):
    SaiTurnSensor(task_id="work", turn_id="{{ params.turn_id }}", **COMMON_ARGUMENTS)

# Release 0.1.0 has no SaiSession.
if hasattr(airflow_provider_sai, "SaiSession"):
    with (
        DAG("session", params={"machine_id": ""}),
        airflow_provider_sai.SaiSession("portal", machine_id="{{ params.machine_id }}"),
    ):
        sign_in, export = (
            SaiStructuredTaskOperator(task_id=name, message=f"Do the {name} job.", **COMMON_ARGUMENTS)
            for name in ("sign_in", "export")
        )
        # The test gives this pool a slot after the upgrade.
        sign_in >> task(lambda: None, task_id="intermediate", pool="after_upgrade")() >> export
