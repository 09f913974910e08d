import math

import pytest

from airflow_provider_sai.testing import Step


def get_progress_messages(page):
    return [event["data"]["text"] for event in page["events"] if event["type"] == "data-progress"]


def test_progress_is_emitted_over_time_and_cursor_skips_delivered_events(api, clock):
    api.sai.script(progress=["one", "two", "three"], output="Answer")
    _, session_id = api.start_turn()
    first_page = api.get_events(session_id)
    clock.advance(60)
    second_page = api.get_events(session_id, since=first_page["cursor"])
    assert (get_progress_messages(first_page), first_page["status"], first_page["text"]) == (
        ["one"],
        "running",
        "",
    )
    assert (get_progress_messages(second_page), second_page["status"], second_page["text"]) == (
        ["two", "three"],
        "idle",
        "Answer",
    )
    assert second_page["events"][-1] == {"type": "finish"}


def test_new_turn_resets_cursor_and_adds_to_session_usage(api):
    api.sai.script(progress=["again"], duration=0, times=2)
    first_page = api.get_events(api.start_turn()[1])
    second_page = api.get_events(api.start_turn()[1], since=first_page["cursor"])
    assert get_progress_messages(second_page) == ["again"]
    assert second_page["sessionUsage"]["costUsd"] == 2 * second_page["usage"]["costUsd"] > 0


def test_failed_step_keeps_turn_running_and_failed_turn_sets_error_status(api, clock):
    api.sai.script(
        steps=[Step("Click", error="No button")], error_code="insufficient_credits", raw_answer="Broke"
    )
    _, session_id = api.start_turn()
    page = api.get_events(session_id)
    assert (page["status"], page["events"][-1]) == (
        "running",
        {"type": "tool-output-error", "errorText": "No button"},
    )
    clock.advance(60)
    page = api.get_events(session_id)
    assert page["status"] == "error"
    assert {"type": "error", "errorText": "Broke", "code": "insufficient_credits"} in page["events"]


def test_long_poll_blocks_until_next_event_and_counts_once_against_rate_limit(start_emulator):
    api = start_emulator(rate_limits={"events": (2, 3600)})
    api.sai.script(duration=math.inf)
    turn_id, session_id = api.start_turn()
    with api.start_long_poll(session_id) as long_poll:
        assert api.get_state(turn_id) == "running"
        assert not long_poll.done()
        api.sai.finish_turn(turn_id)
        assert long_poll.result()["status"] == "idle"


def test_long_poll_without_new_events_returns_empty_page(api):
    _, session_id = api.start_turn()
    page = api.get_events(session_id, since=api.get_events(session_id)["cursor"], wait=0.1)
    assert (page["status"], page["events"]) == ("running", [])


def test_long_poll_on_idle_session_returns_immediately(api):
    # ``wait`` exceeds the client's 30-second timeout, so a blocking long poll would fail the test.
    assert api.get_events(api.create_session(), wait=60)["status"] == "idle"


@pytest.mark.parametrize(("params", "status"), [({"sessionId": "cs_gone"}, 403), ({}, 400)])
def test_events_require_known_session_id(api, params, status):
    assert api.get("events", params=params).status_code == status
