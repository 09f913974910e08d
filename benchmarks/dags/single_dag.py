"""A single Sai task."""

from airflow.sdk import DAG

from airflow_provider_sai import SaiStructuredTaskOperator

with DAG("single"):
    SaiStructuredTaskOperator(task_id="work", message="Do the job.", machine_id="m1")
