import pytest

from airflow_provider_sai.testing import Readings

from .raw_client import get_error


@pytest.mark.parametrize(
    ("plan", "endpoint", "max_calls", "window_seconds"),
    [
        ("paid", "message", 600, 3600),
        ("free", "message", 60, 3600),
        ("paid", "new-session", 200, 3600),
        ("free", "new-session", 20, 3600),
        ("paid", "events", 1200, 3600),
        ("paid", "upload", 30, 3600),
        ("paid", "abort", 20, 3600),
        ("paid", "approve", 20, 60),
    ],
)
def test_documented_rate_limit_is_enforced(start_emulator, plan, endpoint, max_calls, window_seconds):
    api = start_emulator(plan=plan)
    for _ in range(max_calls + 1):
        last_response = api.request("GET" if endpoint == "events" else "POST", endpoint)
    assert (last_response.status_code, last_response.headers["retry-after"]) == (429, str(window_seconds))
    assert api.sai.count(endpoint, 429) == 1


def test_window_slides_and_429_does_not_extend_it(start_emulator, clock):
    api = start_emulator(rate_limits={"new-session": (2, 100)})
    results = []
    for delay_seconds in (0, 40, 30, 30, 0):
        clock.advance(delay_seconds)
        response = api.post_new_session()
        results.append((response.status_code, response.headers.get("retry-after")))
    assert results == [(200, None), (200, None), (429, "30"), (200, None), (429, "40")]


@pytest.mark.parametrize(("is_counted", "status"), [(True, 429), (False, 202)])
def test_conflicts_and_replays_count_against_limit_only_if_configured(start_emulator, is_counted, status):
    api = start_emulator(
        rate_limits={"message": (3, 3600)}, readings=Readings(refused_messages_count=is_counted)
    )
    api.start_turn(options={"idempotency_key": "k"})
    assert api.post_message(options={"idempotency_key": "k"}).status_code == 200
    assert get_error(api.post_message(options={"inputs": {}})) == (409, "session_busy")
    assert [api.post_message().status_code for _ in range(2)] == [status, status]


def test_rate_limits_can_be_disabled(start_emulator):
    api = start_emulator(rate_limits=False)
    session_id = api.create_session()
    assert {api.post_abort(session_id).status_code for _ in range(21)} == {200}
