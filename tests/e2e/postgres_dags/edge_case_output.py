"""A mapped Sai task, and a task that pulls its outputs."""

import json

from airflow.sdk import DAG, task

from airflow_provider_sai import SaiStructuredTaskOperator


@task
def build_cases(params):
    return [{"message": f"Case {index}.", "machine_id": f"pc{index}"} for index in range(params["count"])]


@task(trigger_rule="all_done")
def pull_outputs(ti, params):
    return json.dumps([ti.xcom_pull("work", map_indexes=index) for index in range(params["count"])])


with DAG("edge_case_output", params={"count": 0}):
    work = SaiStructuredTaskOperator.partial(task_id="work", deferrable=False, poll_interval=0.2)
    work.expand_kwargs(build_cases()) >> pull_outputs()
