"""Tasks whose XComs a test edits: one starts a turn, one replays it, and a sensor waits for it."""

from airflow.sdk import DAG

from airflow_provider_sai import SaiStructuredTaskOperator, SaiTurnSensor

with DAG("edited_xcoms", params={"machine_id": ""}, default_args={"deferrable": False, "poll_interval": 1}):
    send, replay = (
        SaiStructuredTaskOperator(
            task_id=task_id,
            message="Sign in on {{ params.machine_id }} with {{code}}.",
            secret_inputs={"code": "tab-canary"},
            idempotency_key="sign in on {{ params.machine_id }}",
            machine_id="{{ params.machine_id }}",
            record_trajectory=True,
        )
        for task_id in ("send", "replay")
    )
    send >> replay
    SaiTurnSensor(task_id="sensor", turn_id=send.output["sai_turn_id"])
