from datetime import timedelta

from airflow.sdk import DAG

from airflow_provider_sai import SaiStructuredTaskOperator

# Each delayed_copy test pauses its Dag, so each needs a separate Dag.
for dag_id in ("files", "delayed_copy_external_turn", "delayed_copy_user", "delayed_copy_none"):
    with DAG(dag_id, params={"machine_id": "", "output_directory": ""}):
        SaiStructuredTaskOperator(
            task_id="work",
            message="Fetch the file on {{ params.machine_id }}.",
            output_schema={"type": "string", "format": "sai-file"},
            download_to="{{ params.output_directory }}",
            machine_id="{{ params.machine_id }}",
            poll_interval=1,
            retries=1,
            # Long enough to expose a lock that orphan cleanup or the next queued task wrongly removes.
            retry_delay=timedelta(seconds=20),
        )
