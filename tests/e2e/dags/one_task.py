"""Dags with one Sai task, ``work``, on ``params.machine_id``. Each has a deferred and a blocking variant."""

from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

from airflow_provider_sai import SaiStructuredTaskOperator

VARIANTS = {
    "plain": {},
    "keyed": {"idempotency_key": "job for {{ params.machine_id }}"},
    "turn_timeout": {"turn_timeout": 3},
    "execution_timeout": {"execution_timeout": timedelta(seconds=45)},
    "sibling": {},
}

for variant, arguments in VARIANTS.items():
    for mode in ("deferred", "blocking"):
        with DAG(f"{variant}_{mode}", params={"machine_id": ""}, dagrun_timeout=timedelta(hours=1)):
            SaiStructuredTaskOperator(
                task_id="work",
                message="Do the job on {{machine}}.",
                inputs={"machine": "{{ params.machine_id }}"},
                machine_id="{{ params.machine_id }}",
                deferrable=mode == "deferred",
                poll_interval=1,
                retries=1,
                retry_delay=timedelta(0),
                **arguments,
            )
            if variant == "sibling":
                EmptyOperator(task_id="sibling")
