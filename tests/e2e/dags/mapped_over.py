"""A Sai task whose output a later task maps over."""

from airflow.sdk import DAG, task

from airflow_provider_sai import SaiStructuredTaskOperator

with DAG("mapped_over", params={"machine_id": ""}):
    rows = SaiStructuredTaskOperator(
        task_id="work",
        message="List the rows on {{machine}}.",
        inputs={"machine": "{{ params.machine_id }}"},
        machine_id="{{ params.machine_id }}",
        output_schema={"type": "array"},
        poll_interval=1,
    )
    task(lambda row: row, task_id="process_row").expand(row=rows.output)
