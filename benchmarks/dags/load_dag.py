"""Task instances that stay scheduled, to which the benchmark attaches 1,000 triggers and the probe."""

from airflow.sdk import DAG

from benchmarks.inside.plain import PlainOperator

with DAG("load"):
    PlainOperator.partial(task_id="work", pool="no_slots").expand(message=[""] * 1001)
