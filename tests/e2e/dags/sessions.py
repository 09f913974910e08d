"""Dags for the tests of ``SaiSession``. Their tasks use ``params.machine_id``."""

from airflow.sdk import DAG, task

from airflow_provider_sai import SaiSession, SaiStructuredTaskOperator, SaiTurnSensor

DAG_ARGUMENTS = {
    "params": {"machine_id": ""},
    "default_args": {"machine_id": "{{ params.machine_id }}", "poll_interval": 1},
}


def create_task(task_id, **arguments):
    return SaiStructuredTaskOperator(
        **{"task_id": task_id, "message": task_id + " on {{ params.machine_id }}."} | arguments
    )


with DAG("session_with_outside_tasks", **DAG_ARGUMENTS):
    with SaiSession("portal", idle_timeout=60):
        sign_in, export = create_task("sign_in"), create_task("export")
        sign_in >> export
    task(lambda: None, task_id="start")() >> create_task("before") >> export
    sign_in >> create_task("between") >> export

with DAG("session_after_branch", **DAG_ARGUMENTS):
    with SaiSession("portal") as portal:
        sign_in = create_task("sign_in", message="sign_in {{code}}", secret_inputs={"code": "session-canary"})
        export = create_task("export", record_trajectory=True)
        [sign_in, create_task("open_app")] >> export
    task.branch(lambda: ["portal.sign_in", "portal.open_app"], task_id="choose")() >> portal
    SaiTurnSensor(task_id="sensor", turn_id=export.output["sai_turn_id"])
