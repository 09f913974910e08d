"""Many tasks for the machines m1 and m2, and two tasks that this load must not block."""

from datetime import timedelta

from airflow.providers.standard.sensors.time_delta import WaitSensor
from airflow.sdk import DAG

from airflow_provider_sai import SaiStructuredTaskOperator

# With one retry, an unexpected failure appears as try_number 2 instead of as a failed run.
COMMON_ARGUMENTS = {"machine_id": ["m1", "m2"], "retries": 1, "retry_delay": 0}

for task_count in (12, 32):
    with DAG(f"both_modes_{task_count}"):
        for mode in ("deferred", "blocking"):
            SaiStructuredTaskOperator.partial(
                task_id=mode, deferrable=mode == "deferred", **COMMON_ARGUMENTS
            ).expand(message=[f"Job {mode} {index}." for index in range(task_count)])

for task_count in (26, 100):
    with DAG(f"queue_{task_count}"):
        SaiStructuredTaskOperator.partial(task_id="work", poll_interval=1, **COMMON_ARGUMENTS).expand(
            message=[f"Job {index}." for index in range(task_count)]
        )

with DAG("urgent"):
    SaiStructuredTaskOperator(task_id="work", message="Urgent job.", priority_weight=100, **COMMON_ARGUMENTS)

with DAG("other_provider"):
    WaitSensor(task_id="wait", time_to_wait=timedelta(seconds=10), deferrable=True)
