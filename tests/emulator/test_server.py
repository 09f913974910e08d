import json
import math
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from airflow_provider_sai.testing import Ask, Machine, Readings, SaiEmulator

COMMAND = [sys.executable, "-m", "airflow_provider_sai.testing"]


def test_only_current_api_key_is_accepted(api):
    assert api.get("auth").json()["ok"] is True
    api.sai.api_key = "sapi_new"
    assert (api.post_message().status_code, api.sai.turns) == (401, [])
    assert api.get("auth", headers={"Authorization": "Bearer sapi_new"}).status_code == 200


def test_keep_requests_limits_records_but_not_counts(start_emulator):
    api = start_emulator(keep_requests=2)
    api.get("turns/gone")
    api.get("nowhere", params={"a": "b c"})
    api.start_turn("Hello")
    assert [
        (request.endpoint, request.method, request.query, request.body, request.status)
        for request in api.sai.requests
    ] == [
        ("unknown", "GET", {"a": "b c"}, None, 404),
        ("message", "POST", {}, {"message": "Hello", "wait": False}, 202),
    ]
    assert (api.sai.count(), api.sai.count("turn"), api.sai.count(status=404)) == (3, 1, 2)


def test_request_callback_runs_before_and_after_handler(api):
    calls = []
    api.sai.add_request_callback(
        lambda request, phase: calls.append((phase, request.status, len(api.sai.turns)))
    )
    api.start_turn()
    assert calls == [("before", None, 0), ("after", 202, 1)]


def test_concurrent_messages_with_same_idempotency_key_start_one_turn(api):
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: api.post_message(options={"idempotency_key": "k"}), range(8)))
    assert sorted(response.status_code for response in responses) == [200] * 7 + [202]
    assert len(api.sai.turns) == 1


def test_stop_closes_long_polls_and_restart_preserves_url_and_turns(api):
    turn_id, session_id = api.start_turn()
    with api.start_long_poll(session_id) as long_poll:
        api.sai.stop()
        assert isinstance(long_poll.exception(), httpx.ReadError | httpx.RemoteProtocolError)
    with pytest.raises(httpx.ConnectError):
        api.get("auth")
    api.sai.start()
    assert api.get_state(turn_id) == "running"


def test_start_raises_if_port_is_in_use(api):
    with pytest.raises(OSError, match="in use"):
        SaiEmulator(port=api.base_url.port).start()


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda sai: SaiEmulator(plan="pro"), "plan must be"),
        (lambda sai: SaiEmulator(rate_limits={"messages": (1, 1)}), "rate_limits"),
        (lambda sai: Readings(busy_machine="409"), "busy_machine"),
        (lambda sai: Machine("m", kind="laptop"), "kind must be"),
        (lambda sai: sai.url, "call start"),
        (lambda sai: sai.script(duration=-1), "duration"),
        (lambda sai: sai.script(finalizing=math.nan), "finalizing"),
        (lambda sai: sai.script(times=0), "times"),
        (lambda sai: sai.script(approvals=Ask("One")), "list of Ask"),
        (lambda sai: sai.script(progress="line"), "progress must be"),
        (lambda sai: sai.fault("turns"), "endpoint must be"),
        (lambda sai: sai.fault(kind="timeout"), "kind"),
        (lambda sai: sai.fault(rate=20), "rate"),
        (lambda sai: sai.count("messages"), "endpoint must be"),
        (lambda sai: sai.finish_turn("turn_x"), "no turn"),
        (lambda sai: sai.answer(sai.start_foreign_turn("m1")), "no pending approval"),
    ],
)
def test_invalid_argument_raises_descriptive_error(invalid_call, expected_message):
    with pytest.raises((ValueError, TypeError, LookupError, RuntimeError), match=expected_message):
        invalid_call(SaiEmulator())


def test_cli_serves_until_sigterm():
    arguments = ["--machines", "a, b", "c", "--api-key", "sapi_x", "--busy-machine", "conflict"]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            first_line, notice_line, _, export_line = (process.stdout.readline() for _ in range(4))
            connection = json.loads(shlex.split(export_line)[1].removeprefix("AIRFLOW_CONN_SAI_DEFAULT="))
            url = f"{connection['host']}/v1/agents/machines"
            page = httpx.get(
                url, headers={"Authorization": "Bearer sapi_x"}, trust_env=False, timeout=30
            ).json()
        finally:
            process.terminate()
    assert first_line == f"Sai emulator at {connection['host']}\n"
    assert "runs no agent" in notice_line
    assert [machine["machineId"] for machine in page["machines"]] == ["a", "b", "c"]
    assert process.returncode == 0


def test_cli_reports_missing_certificate_path(tmp_path):
    missing_path = str(tmp_path / "gone.pem")
    process = subprocess.run(
        [*COMMAND, "--certfile", missing_path, "--keyfile", missing_path], capture_output=True, text=True
    )
    assert (process.returncode, missing_path in process.stderr, "Traceback" in process.stderr) == (
        2,
        True,
        False,
    )
