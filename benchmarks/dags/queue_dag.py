"""Tasks that share one machine through the provider's queue."""

from airflow.sdk import DAG, task

from airflow_provider_sai import SaiStructuredTaskOperator

with DAG("queue", params={"count": 0}):

    @task
    def build_messages(params: dict[str, int]) -> list[str]:
        return [f"Do job {index}." for index in range(params["count"])]

    SaiStructuredTaskOperator.partial(task_id="work", machine_id="m1").expand(message=build_messages())
