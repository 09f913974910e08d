"""Tasks that share one machine through an Airflow pool."""

from airflow.sdk import DAG, task

from benchmarks.inside.plain import PlainOperator

with DAG("pool", params={"count": 0}):

    @task
    def build_messages(params: dict[str, int]) -> list[str]:
        return [f"Do job {index}." for index in range(params["count"])]

    PlainOperator.partial(task_id="work", pool="one_slot").expand(message=build_messages())
