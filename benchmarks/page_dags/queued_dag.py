"""Sai task instances that stay scheduled, for which the benchmark stores 1,000 queued execution states."""

from airflow.sdk import DAG

from airflow_provider_sai import SaiStructuredTaskOperator

with DAG("queued"):
    SaiStructuredTaskOperator.partial(task_id="work", pool="no_slots").expand(message=["Go."] * 1000)
