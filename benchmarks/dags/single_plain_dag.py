"""A single ``PlainOperator`` task, in a file that does not import the provider."""

from airflow.sdk import DAG

from benchmarks.inside.plain import PlainOperator

with DAG("single_plain"):
    PlainOperator(task_id="work", message="Do the job.")
