"""``SaiHook``, over real HTTP."""

import asyncio
import json
import sys
import threading
import time
from email.utils import formatdate

import anyio
import pytest
import trustme

import airflow_provider_sai as provider
from airflow_provider_sai import SaiHook, SaiTurnTrigger
from airflow_provider_sai.client.pool import MAX_CONNECTIONS
from airflow_provider_sai.testing import Ask, Machine, SaiEmulator


@pytest.fixture
def create_hook(monkeypatch):
    def create(emulator, overrides=None, **extra):
        monkeypatch.setenv(
            "AIRFLOW_CONN_SAI_DEFAULT", json.dumps(emulator.connection(**extra) | (overrides or {}))
        )
        return SaiHook(retry_for=0)

    return create


def test_hook_calls_every_endpoint_of_turn_lifecycle(sai):
    hook = SaiHook()
    sai.script(approvals=[Ask("Pay?", command="pay")], duration=float("inf"), steps=3)
    assert hook.get_auth().user_id == hook.get_account().user_id
    assert "emulator-fast" in [model.id for model in hook.list_models()]
    (machine,) = hook.list_machines()
    session_id = hook.new_session(machine.machine_id)
    upload = hook.upload("a b.txt", b"text")
    sent = hook.send_message(
        "Read {{ name }}.",
        inputs={"name": "it"},
        session_id=session_id,
        attachments=[upload],
        record_trajectory=True,
    )
    assert [session.session_id for session in hook.list_sessions("m1") if session.active] == [session_id]
    assert hook.get_turn(sent.turn_id).status == "needs_input"
    approval = hook.get_events(session_id).approval
    assert hook.approve(approval.approval_id, "yes").status == "approved"
    assert hook.abort(session_id).aborted
    assert hook.get_turn(sent.turn_id).reason_code == "aborted"
    last_step = hook.get_trajectory(sent.turn_id).steps[-1]
    assert hook.get_screenshot(sent.turn_id, last_step.index).startswith(b"\xff\xd8")
    assert (sai.turns[0].message, sai.uploads[0].name) == ("Read it.", "a b.txt")


def test_async_and_blocking_calls_work_inside_running_event_loop(sai):
    async def call_both_variants():
        return await SaiHook().aget_auth(), SaiHook().get_auth()

    async_result, blocking_result = asyncio.run(call_both_variants())
    assert async_result == blocking_result


def test_send_message_retry_does_not_start_second_turn(sai):
    sai.fault("message", "lost_answer", times=2)
    assert SaiHook().send_message("Pay.").turn_id == sai.turns[0].id
    assert (len(sai.turns), sai.count("message")) == (1, 3)


def test_reused_idempotency_key_replays_earlier_turn(sai):
    first, second = (SaiHook().send_message("Pay.", idempotency_key="once") for _ in range(2))
    assert (first.replay, second.replay.turn_id) == (None, first.turn_id)


@pytest.mark.parametrize("fault", [500, "reset", "html", "truncated", "hang"])
def test_transient_error_is_retried(sai, create_hook, fault):
    create_hook(sai, request_timeout=1)
    sai.fault("machines", fault)
    assert SaiHook().list_machines()[0].machine_id == "m1"
    assert [request.fault for request in sai.requests] == [fault, None]


def test_cancelled_request_leaves_connection_pool_usable(sai, create_hook):
    hook, cancel_results = create_hook(sai, request_timeout=10), []

    async def cancel_request_after(tick_count):
        await hook.aget_auth()
        request = asyncio.create_task(hook.aget_auth())
        for _ in range(tick_count):
            await asyncio.sleep(0.0005)
        cancel_results.append(request.cancel())
        await asyncio.wait([request])
        return await hook.aget_auth()

    async def cancel_at_each_tick():
        return [await cancel_request_after(tick_count) for tick_count in range(30)]

    assert all(auth.user_id for auth in asyncio.run(cancel_at_each_tick()))
    assert any(cancel_results), "No request was in flight when it was cancelled."


def test_abort_is_not_retried(sai):
    sai.fault("abort", 503)
    with pytest.raises(provider.SaiUnavailableError):
        SaiHook().abort("session")
    assert sai.count("abort") == 1


@pytest.mark.parametrize(
    ("status", "body", "expected_type", "expected_code"),
    [
        (400, {"error": "unknown_model", "message": "No such model."}, provider.SaiApiError, "unknown_model"),
        (401, {"error": "The key is revoked."}, provider.SaiAuthError, None),
        (
            403,
            {"error": "spend_cap_reached", "scope": "day"},
            provider.SaiForbiddenError,
            "spend_cap_reached",
        ),
        (404, {"error": "turn_not_found"}, provider.SaiNotFoundError, "turn_not_found"),
        (404, {"error": "Not Found"}, provider.SaiUnavailableError, None),
        (404, "<html>", provider.SaiUnavailableError, None),
        (403, "<html>", provider.SaiUnavailableError, None),
        (409, {"error": "session_busy"}, provider.SaiConflictError, "session_busy"),
        (302, [], provider.SaiUnavailableError, None),
        (500, {"error": "Internal error.", "errorId": "e1"}, provider.SaiUnavailableError, None),
    ],
)
def test_error_response_maps_to_exception_type_and_code(sai, status, body, expected_type, expected_code):
    sai.fault("auth", status, body=body)
    with pytest.raises(provider.SaiApiError) as exc_info:
        SaiHook(retry_for=0).get_auth()
    assert (type(exc_info.value), exc_info.value.status, exc_info.value.code) == (
        expected_type,
        status,
        expected_code,
    )
    assert all(str(value).rstrip(".") in str(exc_info.value) for value in exc_info.value.body.values())
    assert exc_info.value.body == (body if isinstance(body, dict) else {})


@pytest.mark.parametrize(
    ("fault_options", "expected_seconds"),
    [
        ({"retry_after": 300}, 300),
        ({"body": {"retryAfterSeconds": 90}}, 90),
        ({}, 60),
        ({"retry_after": "soon"}, 60),
    ],
)
def test_retry_after_above_retry_for_raises_rate_limit_error(sai, fault_options, expected_seconds):
    sai.fault("auth", 429, **fault_options)
    with pytest.raises(provider.SaiRateLimitError) as exc_info:
        SaiHook(retry_for=30).get_auth()
    assert (exc_info.value.retry_after, sai.count()) == (expected_seconds, 1)


def test_retry_after_accepts_http_date(sai):
    sai.fault("auth", 429, retry_after=formatdate(time.time() + 600, usegmt=True))
    with pytest.raises(provider.SaiRateLimitError) as exc_info:
        SaiHook().get_auth()
    assert 500 < exc_info.value.retry_after <= 600


def test_models_accept_unknown_fields_unknown_values_and_nulls(sai):
    body = {
        "turnId": "t",
        "status": "future_status",
        "evidence": None,
        "recordTrajectory": None,
        "extra": "value",
    }
    sai.fault("turn", 200, body=body)
    turn = SaiHook().get_turn("t")
    assert (turn.status, turn.ended, turn.evidence, turn.extra) == ("future_status", False, [], "value")


def test_legacy_message_response_is_parsed(sai):
    sai.fault("message", 200, body={"error": "Which portal?"})
    sent = SaiHook().send_message("Go.")
    assert (sent.turn_id, sent.reply) == (None, "Which portal?")


@pytest.mark.parametrize("turn_id", ["..", "../auth", "a/b?c#d", "ü %41"])
def test_id_is_encoded_as_single_path_segment(sai, turn_id):
    with pytest.raises(provider.SaiNotFoundError) as exc_info:
        SaiHook().get_turn(turn_id)
    assert exc_info.value.code == "turn_not_found"


@pytest.mark.parametrize(
    "send_request",
    [
        lambda hook: hook.send_message("{{a}} {{b}}", inputs={"a": 1}),
        lambda hook: hook.send_message("Go.", inputs={"a": 1}),
        lambda hook: hook.send_message("Go.", output_schema={"type": 1}),
        lambda hook: hook.upload("empty", b""),
        lambda hook: hook.get_events("session", wait=61),
    ],
)
def test_invalid_request_is_rejected_before_it_is_sent(sai, send_request):
    with pytest.raises(provider.SaiInvalidRequestError):
        send_request(SaiHook())
    assert sai.count() == 0


@pytest.mark.sai(machines=[Machine("m1", name="Finance"), Machine("m2", kind="own", online=False)])
def test_connection_test_lists_account_and_machines(sai):
    is_successful, message = SaiHook().test_connection()
    assert is_successful
    assert all(
        expected_text in message
        for expected_text in ("user_emulator", "m1 (Finance)", "[offline]", "machine_id")
    )


@pytest.mark.parametrize(
    ("overrides", "extra", "expected_text"),
    [
        ({"password": "sapi_invalid"}, {}, "API key"),
        ({"password": ""}, {}, "password field"),
        ({}, {"machine_id": "m7"}, "m7"),
        ({}, {"ca_bundle": "missing.pem"}, "missing.pem"),
        ({}, {"proxy": "gopher://127.0.0.1"}, "proxy"),
    ],
)
def test_connection_test_reports_invalid_setting(sai, create_hook, overrides, extra, expected_text):
    is_successful, message = create_hook(sai, overrides, **extra).test_connection()
    assert not is_successful
    assert expected_text in message
    assert "sai_default" not in message  # Airflow tests a copy that has a random conn_id.


def test_connection_test_reports_unreachable_host_and_missing_connection(sai):
    sai.stop()
    for conn_id, expected_text in (("sai_default", sai.url), ("undefined", "'undefined'")):
        is_successful, message = SaiHook(conn_id).test_connection()
        assert not is_successful
        assert expected_text in message


@pytest.fixture
def private_ca(tmp_path):
    certificate_authority = trustme.CA()
    certificate_authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate_authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        server_pem := tmp_path / "server.pem"
    )
    with SaiEmulator(tls=(str(server_pem), str(server_pem)), turn_duration=0) as emulator:
        yield emulator, str(tmp_path / "ca.pem")


@pytest.fixture
def proxy():
    """Run a CONNECT proxy on loopback. Yield its URL and the list of requested targets."""
    targets, loop = [], asyncio.new_event_loop()

    async def forward_bytes(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        finally:
            writer.close()

    async def open_tunnel(reader, writer):
        targets.append((await reader.readuntil(b"\r\n\r\n")).split()[1].decode())
        upstream_reader, upstream_writer = await asyncio.open_connection(
            "127.0.0.1", targets[-1].rpartition(":")[2]
        )
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(
            forward_bytes(reader, upstream_writer),
            forward_bytes(upstream_reader, writer),
            return_exceptions=True,
        )

    async def serve_until_stopped(server, stop_event):
        async with server:
            await stop_event.wait()
            server.abort_clients()  # The hook keeps its connection open.

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        server, stop_event = runner.run(asyncio.start_server(open_tunnel, "127.0.0.1", 0)), asyncio.Event()
        thread = threading.Thread(
            target=loop.run_until_complete, args=[serve_until_stopped(server, stop_event)]
        )
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        thread.start()
        yield url, targets
        loop.call_soon_threadsafe(stop_event.set)
        thread.join()


def get_trigger_status(turn_id):
    async def get_first_status():
        return (await anext(SaiTurnTrigger(turn_id, poll_interval=0.05).run())).payload["status"]

    return asyncio.run(asyncio.wait_for(get_first_status(), 30))


def test_private_ca_is_trusted_only_with_ca_bundle(private_ca, create_hook):
    emulator, ca_bundle = private_ca
    with pytest.raises(provider.SaiUnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
        create_hook(emulator).get_auth()
    turn_id = create_hook(emulator, ca_bundle=ca_bundle).send_message("Go.").turn_id
    assert get_trigger_status(turn_id) == "succeeded"


@pytest.mark.parametrize("proxy_source", ["environment", "connection"])
def test_worker_and_trigger_use_same_proxy(private_ca, proxy, create_hook, monkeypatch, proxy_source):
    (emulator, ca_bundle), (url, targets) = private_ca, proxy
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("https_proxy", url if proxy_source == "environment" else "")
    hook = create_hook(emulator, ca_bundle=ca_bundle, proxy=url if proxy_source == "connection" else None)
    assert get_trigger_status(hook.send_message("Go.").turn_id) == "succeeded"
    assert targets == [emulator.url.removeprefix("https://")] * 2


def test_plain_http_request_does_not_send_api_key_to_environment_proxy(sai, proxy, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", proxy[0])
    assert SaiHook(retry_for=0).get_auth().user_id
    assert proxy[1] == []


def test_triggers_share_one_connection_lookup_and_bounded_pool(private_ca, create_hook, mocker):
    emulator, ca_bundle = private_ca
    turn_id = create_hook(emulator, ca_bundle=ca_bundle).send_message("Go.").turn_id
    lookups, connections = mocker.spy(SaiHook, "_read_settings"), mocker.spy(anyio, "connect_tcp")

    async def run_triggers():
        return await asyncio.gather(
            *(anext(SaiTurnTrigger(turn_id, poll_interval=0.01).run()) for _ in range(400))
        )

    assert {event.payload["status"] for event in asyncio.run(asyncio.wait_for(run_triggers(), 60))} == {
        "succeeded"
    }
    assert lookups.call_count == 1
    assert 0 < connections.call_count <= MAX_CONNECTIONS


def test_connection_accepts_http_uri(sai, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SAI_DEFAULT", sai.url.replace("//", f"//:{sai.api_key}@"))
    assert SaiHook().test_connection()[0]

    monkeypatch.setenv("AIRFLOW_CONN_SAI_DEFAULT", sai.url.replace("//", f"//{sai.api_key}@"))
    assert "sai://:KEY@" in SaiHook().test_connection()[1]


def test_socks_proxy_without_socksio_reports_install_command(sai, create_hook, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)

    is_successful, message = create_hook(sai, proxy=sai.url.replace("http", "socks5")).test_connection()

    assert (is_successful, "pip install 'httpx[socks]'" in message) == (False, True)
