"""The direct control endpoints: leases and code blocks."""

import asyncio

import httpx
import pytest

from airflow_provider_sai.testing import Machine, SaiEmulator


class ControlClient:
    def __init__(self, **arguments):
        self.now = 0.0
        self.sai = SaiEmulator(clock=lambda: self.now, **arguments)

    def send_request(self, method, path_suffix="", **body):
        async def send_async():
            headers = {"authorization": f"Bearer {self.sai.api_key}"}
            async with httpx.AsyncClient(transport=self.sai.create_transport(), headers=headers) as client:
                return await client.request(
                    method, f"http://127.0.0.1/v1/machines/m1/control{path_suffix}", json=body or None
                )

        response = asyncio.run(send_async())
        return response.status_code, response.json() if response.content else None

    def execute_block(self, **body):
        return self.send_request("POST", "/exec", **{"code": "1 + 1"} | body)


def test_lease_is_shared_per_api_key_and_executes_no_code():
    control = ControlClient()
    assert control.execute_block()[1]["error"] == "control_not_open"
    assert [control.send_request("POST")[0] for _ in range(2)] == [201, 200]
    assert control.execute_block()[1]["error"] == {
        "kind": "exception",
        "message": "The emulator runs no code.",
    }
    assert [
        control.execute_block(**body)[0] for body in ({"cwd": "/"}, {"timeoutMs": 1}, {"code": "x" * 200_001})
    ] == [400] * 3
    assert [control.send_request("DELETE")[0] for _ in range(2)] == [204, 204]
    assert control.execute_block()[1]["reason"] == "closed"


@pytest.mark.parametrize(("has_queued_turn", "idle_timeout_seconds"), [(False, 600), (True, 120)])
def test_queued_turn_starts_after_lease_idle_timeout(has_queued_turn, idle_timeout_seconds):
    control = ControlClient()
    control.send_request("POST")
    turn_id = has_queued_turn and control.sai.start_foreign_turn("m1")
    control.now = idle_timeout_seconds - 1
    assert not (has_queued_turn and control.sai.get_turn(turn_id).acted)
    control.now = idle_timeout_seconds
    assert control.execute_block()[1]["reason"] == "idle_timeout"
    assert not has_queued_turn or control.sai.get_turn(turn_id).started_at == idle_timeout_seconds


def test_oversized_result_is_truncated_to_string():
    control = ControlClient()
    control.sai.set_block_runner(lambda machine_id, code: {"result": ["x" * 300_000]})
    control.send_request("POST")
    assert control.execute_block()[1]["result"] == '["' + "x" * 255_998


def test_closing_lease_deletes_free_plan_machine_and_disabled_control_is_rejected():
    control = ControlClient(plan="free")
    assert [control.send_request(method)[0] for method in ("POST", "DELETE", "POST")] == [201, 204, 404]
    own_machine_control = ControlClient(machines=[Machine("m1", kind="own", allows_code=False)])
    assert own_machine_control.send_request("POST")[1]["error"] == "own_computer_access_off"
