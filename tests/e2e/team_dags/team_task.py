from airflow.sdk import DAG

from airflow_provider_sai import SaiStructuredTaskOperator

with DAG("team_task"):
    SaiStructuredTaskOperator(task_id="work", message="Do the work.", retries=1, retry_delay=0)
