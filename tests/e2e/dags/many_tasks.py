"""Dags whose tasks share ``params.machine_ids``. Each task's job is ``<first machine id>/<index>.``"""

import time
from pathlib import Path

from airflow.sdk import DAG, task

from airflow_provider_sai import SaiStructuredTaskOperator

# With one retry, an unexpected failure appears as try_number 2 instead of as a failed run.
COMMON_ARGUMENTS = {
    "message": "Do the job {{job}}",
    "machine_id": "{{ params.machine_ids | join(',') }}",
    "retries": 1,
    "retry_delay": 0,
}

with DAG("mapped", params={"machine_ids": [], "count": 0}):

    @task
    def build_inputs(params):
        return [{"job": f"{params['machine_ids'][0]}/{index}."} for index in range(params["count"])]

    SaiStructuredTaskOperator.partial(task_id="work", poll_interval=1, **COMMON_ARGUMENTS).expand(
        inputs=build_inputs()
    )

with DAG("separate", params={"machine_ids": []}):
    for index in range(20):
        SaiStructuredTaskOperator(
            task_id=f"work_{index:02}",
            inputs={"job": f"{{{{ params.machine_ids[0] }}}}/{index}."},
            poll_interval=1,
            **COMMON_ARGUMENTS,
        )

with DAG("occupy_worker", params={"release_file": ""}):

    @task
    def occupy_slot(params):
        while not Path(params["release_file"]).exists():
            time.sleep(0.2)

    occupy_slot()

# The pool has no slots, so no worker starts these tasks. The test writes their deferrals.
with DAG("many_triggers"):
    SaiStructuredTaskOperator.partial(task_id="work", pool="no_slots").expand(message=["Wait."] * 201)
