import asyncio
import logging
import ssl

import httpx
import pytest

from airflow_provider_sai.testing import SaiEmulator

from .raw_client import RawClient

CONNECTION_FAULTS = [
    ("reset", httpx.TransportError, 0),
    ("lost_answer", httpx.TransportError, 1),
    ("truncated", httpx.RemoteProtocolError, 1),
]


def post_in_process(transport, read_timeout=30):
    async def post_async():
        async with httpx.AsyncClient(transport=transport, timeout=read_timeout) as client:
            return await client.post(
                "http://127.0.0.1/v1/agents/message",
                json={"message": "Do it", "wait": False},
                headers={"Authorization": "Bearer sapi_emulator"},
            )

    return asyncio.run(post_async())


@pytest.mark.parametrize("use_tls", [False, True])
@pytest.mark.parametrize(("kind", "expected_error", "expected_turn_count"), CONNECTION_FAULTS)
def test_connection_fault_closes_tcp_connection(
    certificate, caplog, use_tls, kind, expected_error, expected_turn_count
):
    authority, pem_path = certificate
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(ssl_context)
    with (
        SaiEmulator(tls=(pem_path, pem_path) if use_tls else None) as sai,
        RawClient(sai, ssl_context) as api,
    ):
        sai.fault("message", kind)
        with pytest.raises(expected_error) as raised:
            api.post_message()
        assert not isinstance(raised.value, httpx.TimeoutException)
        assert (len(sai.turns), sai.requests[0].fault) == (expected_turn_count, kind)
        assert api.get("auth").status_code == 200
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize(
    "transport", [SaiEmulator.create_transport, lambda sai: httpx.ASGITransport(sai.app)]
)
@pytest.mark.parametrize(("kind", "expected_error", "expected_turn_count"), CONNECTION_FAULTS)
def test_connection_fault_raises_transport_error_in_process(
    transport, kind, expected_error, expected_turn_count
):
    sai = SaiEmulator()
    sai.fault("message", kind)
    with pytest.raises(expected_error):
        post_in_process(transport(sai))
    assert len(sai.turns) == expected_turn_count
    assert post_in_process(transport(sai)).status_code == 202


def test_hang_fault_causes_read_timeout_and_starts_no_turn(api):
    api.sai.fault("message", "hang", times=2)
    with pytest.raises(httpx.ReadTimeout):
        api.post("message", json={"message": "Do it", "wait": False}, timeout=httpx.Timeout(30, read=0.05))
    with pytest.raises(httpx.ReadTimeout):
        post_in_process(api.sai.create_transport(), read_timeout=0.01)
    assert api.sai.turns == []


def test_request_is_processed_when_latency_exceeds_read_timeout():
    sai = SaiEmulator(latency=100)
    with pytest.raises(httpx.ReadTimeout):
        post_in_process(sai.create_transport(), read_timeout=0.01)
    assert len(sai.turns) == 1


def test_faults_apply_to_their_endpoint_in_order_until_consumed(api):
    api.sai.fault("auth", 429, times=2, retry_after=7.0, body={"error": "slow_down"})
    api.sai.fault("auth", "html")
    assert api.get("machines").status_code == 200
    rate_limited_response, _, html_response, _ = responses = [api.get("auth") for _ in range(4)]
    assert [response.status_code for response in responses] == [429, 429, 502, 200]
    assert (rate_limited_response.headers["retry-after"], rate_limited_response.json()) == (
        "7",
        {"error": "slow_down"},
    )
    assert html_response.text.startswith("<html>")


def test_fault_with_seconds_expires_after_duration(api, clock):
    api.sai.fault(seconds=300)
    clock.advance(299)
    assert [api.get(path).status_code for path in ("auth", "models")] == [503, 503]
    clock.advance(1)
    assert api.get("auth").status_code == 200


def test_unlimited_fault_applies_until_cleared(api):
    api.sai.fault(times=None)
    assert {api.get("auth").status_code for _ in range(3)} == {503}
    api.sai.clear_faults()
    assert api.get("auth").status_code == 200


def test_fault_with_rate_is_deterministic_for_seed(start_emulator):
    def collect_statuses(seed):
        api = start_emulator(seed=seed)
        api.sai.fault(rate=0.2)
        return [api.get("auth").status_code for _ in range(100)]

    status_codes = collect_statuses(1)
    assert status_codes == collect_statuses(1) != collect_statuses(2)
    assert 10 <= status_codes.count(503) <= 30
