"""``SaiTurnSensor`` reports the result of a turn that it did not start."""

import math
from datetime import UTC, datetime

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_sai import SaiTaskFailedError, SaiTurnSensor
from airflow_provider_sai.testing import Ask


def start_sensor(simulated_airflow, turn_id, **arguments):
    return simulated_airflow.start_operator_task(SaiTurnSensor, turn_id=turn_id, **arguments)


def start_task_and_sensor(simulated_airflow, owner_arguments=None, **arguments):
    owner = simulated_airflow.start_task(**owner_arguments or {})
    simulated_airflow.wait_until_polling(owner)
    return owner, start_sensor(simulated_airflow, owner.xcom["sai_turn_id"], **arguments)


def test_sensor_returns_same_output_and_xcoms_as_operator(simulated_airflow):
    owner, sensor = start_task_and_sensor(simulated_airflow)
    simulated_airflow.wait_for_tasks()
    assert (sensor.state, sensor.output, sensor.xcom.keys()) == ("success", owner.output, owner.xcom.keys())
    assert sensor.xcom["sai_session_id"] == owner.xcom["sai_session_id"]


@pytest.mark.parametrize(
    ("script", "reason"),
    [({"fail": "machine_unavailable"}, "machine_unavailable"), ({"output": 5}, "output_invalid")],
)
def test_failed_turn_fails_sensor_without_retry(simulated_airflow, script, reason):
    simulated_airflow.sai.script(start_delay=30, **script)
    _, sensor = start_task_and_sensor(simulated_airflow, output_schema={"type": "object"}, retries=2)
    simulated_airflow.wait_for_tasks()
    assert (type(sensor.error), sensor.error.reason, sensor.try_number) == (SaiTaskFailedError, reason, 1)


def test_sensor_never_aborts_turn(simulated_airflow):
    turn_id = simulated_airflow.sai.start_foreign_turn("m1")
    timed_out, marked = (
        start_sensor(simulated_airflow, turn_id, timeout=100),
        start_sensor(simulated_airflow, turn_id),
    )
    simulated_airflow.sleep(200)
    assert not marked.is_finished
    marked.mark_state("failed")
    simulated_airflow.sleep(60)
    assert (timed_out.error.reason, simulated_airflow.sai.count("abort")) == ("timeout", 0)
    assert "left running" in str(timed_out.error)


def test_sensor_opens_no_hitl_request_and_redacts_secrets(simulated_airflow):
    simulated_airflow.sai.script(
        approvals=[Ask("Pay?", after=50)], progress=["Typing hunter22"] * 9, duration=100
    )
    _, sensor = start_task_and_sensor(
        simulated_airflow, {"message": "{{password}}", "inputs": {"password": "hunter22"}}
    )
    simulated_airflow.sleep(200)
    assert (sensor.hitl_requests, bool(sensor.log.find_lines("waiting for an approval"))) == ([], True)
    assert set(sensor.log.find_lines("Sai: Typing")) == {"Sai: Typing ***"}


def test_unknown_turn_or_invalid_api_key_fails_immediately(simulated_airflow):
    unknown = start_sensor(simulated_airflow, "../no such/turn?")
    simulated_airflow.sleep(10)
    simulated_airflow.save_connection(password="sapi_invalid")
    unauthorized = start_sensor(simulated_airflow, "turn")
    simulated_airflow.sleep(10)
    assert (unknown.error.reason, "401" in str(unauthorized.error)) == ("turn_not_found", True)


def test_soft_fail_skips_on_timeout(sai):
    class ContextStub(dict):
        try_number, max_tries, dag_id, task_id = 1, 0, "dag", "sensor"
        run_id, map_index, start_date = "run", -1, datetime.now(UTC)

        def set(self, key, value, retention=None):
            self[key] = value

        xcom_push = set

    turn_id = sai.start_foreign_turn("m1", math.inf)
    sensor = SaiTurnSensor(task_id="sensor", turn_id=turn_id, timeout=0.01, soft_fail=True, deferrable=False)
    with pytest.raises(AirflowSkipException, match=f"{turn_id}.*timeout"):
        sensor.execute({"ti": ContextStub(), "task_state_store": ContextStub()})
