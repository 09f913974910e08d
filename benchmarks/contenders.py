"""The triggers that are compared, as Airflow stores them: a class path and kwargs."""

import time
from typing import Any

from benchmarks.server import API_KEY

POLL_INTERVAL_SECONDS = 3
SAI = "SaiTurnTrigger"
SAI_WITH_LOCK = "SaiTurnTrigger, with the operator's arguments"
HTTP_SENSOR = "HttpSensorTrigger"
HTTP_EVENT = "HttpEventTrigger"
DBT = "DbtCloudRunJobTrigger"
BARE_HTTPX = "httpx transport only"
RAW_STREAMS = "Raw asyncio streams"
IDLE = "A trigger that only sleeps"
PEERS = (HTTP_SENSOR, HTTP_EVENT, DBT)

SerializedTrigger = tuple[str, dict[str, Any]]


def build_triggers(contender: str, turns: list[dict[str, str]]) -> list[SerializedTrigger]:
    """Build one trigger for each ``POST /message`` response in ``turns``."""
    return [_build_trigger(contender, turn, index) for index, turn in enumerate(turns)]


def _build_trigger(contender: str, turn: dict[str, str], index: int) -> SerializedTrigger:
    turn_id, deadline = turn["turnId"], time.time() + 3600
    sai_classpath = "airflow_provider_sai.triggers.sai.SaiTurnTrigger"
    http_module = "airflow.providers.http.triggers.http"
    return {
        SAI: (sai_classpath, {"turn_id": turn_id}),
        SAI_WITH_LOCK: (
            sai_classpath,
            {
                "turn_id": turn_id,
                "deadline": deadline,
                "owned": True,
                "own_session_id": turn["sessionId"],
                "machine_id": turn["machineId"],
                "ticket": f"{index:032}",
                "relay_approvals": True,
            },
        ),
        HTTP_SENSOR: (
            f"{http_module}.HttpSensorTrigger",
            {"endpoint": f"/pending/{turn_id}", "poke_interval": POLL_INTERVAL_SECONDS},
        ),
        HTTP_EVENT: (
            f"{http_module}.HttpEventTrigger",
            {
                "endpoint": f"/v1/agents/turns/{turn_id}",
                "headers": {"Authorization": f"Bearer {API_KEY}"},
                "response_check_path": "benchmarks.inside.turn_check.has_ended",
                "poll_interval": POLL_INTERVAL_SECONDS,
            },
        ),
        DBT: (
            "airflow.providers.dbt.cloud.triggers.dbt.DbtCloudRunJobTrigger",
            {
                "conn_id": "dbt_cloud_default",
                "run_id": index,
                "account_id": 1,
                "end_time": deadline,
                "poll_interval": POLL_INTERVAL_SECONDS,
            },
        ),
        RAW_STREAMS: (
            "benchmarks.inside.baselines.RawStreamsTrigger",
            {
                "turn_id": turn_id,
                "poll_interval": POLL_INTERVAL_SECONDS,
                "delay": index * POLL_INTERVAL_SECONDS / 1000,
            },
        ),
        BARE_HTTPX: (
            "benchmarks.inside.baselines.BareHttpxTrigger",
            {
                "turn_id": turn_id,
                "poll_interval": POLL_INTERVAL_SECONDS,
                "delay": index * POLL_INTERVAL_SECONDS / 1000,
            },
        ),
        IDLE: ("benchmarks.inside.baselines.IdleTrigger", {}),
    }[contender]


def build_probe_trigger(samples_path: object) -> SerializedTrigger:
    return "benchmarks.inside.probe.ProbeTrigger", {
        "samples_path": str(samples_path),
        "interval": POLL_INTERVAL_SECONDS,
    }
