import pytest

from airflow_provider_sai.testing import Machine, Readings

from .raw_client import START_TIME, get_error


def test_messages_for_busy_machine_are_queued_and_run_in_order(api, clock):
    turn_ids = [api.start_turn(sessionId=api.create_session())[0] for _ in range(3)]
    assert [api.get_turn(turn_id)["sessionId"] is None for turn_id in turn_ids] == [False, True, True]
    clock.advance(1000)
    assert [(turn.started_at - START_TIME, turn.sent_to_busy_machine) for turn in api.sai.turns] == [
        (0, False),
        (60, True),
        (120, True),
    ]


@pytest.mark.parametrize(
    ("busy_seconds", "expected_state"), [(599, "succeeded"), (601, "not_started"), (1e9, "not_started")]
)
def test_undelivered_message_fails_after_600_seconds(api, clock, busy_seconds, expected_state):
    api.sai.start_foreign_turn("m1", busy_seconds)
    turn_id, _ = api.start_turn(sessionId=api.create_session())
    clock.advance(700)
    assert (api.get_state(turn_id), api.sai.get_turn(turn_id).acted) == (
        expected_state,
        expected_state == "succeeded",
    )


def test_queued_turn_starts_at_abort_time(api, clock):
    _, session_id = api.start_turn()
    queued_turn_id, _ = api.start_turn(sessionId=api.create_session())
    clock.advance(10)
    api.post_abort(session_id)
    clock.advance(5)
    assert api.sai.get_turn(queued_turn_id).started_at == START_TIME + 10


def test_busy_machine_conflict_returns_409_until_turn_is_finalizing(start_emulator, clock):
    api = start_emulator(machines=["m1", "m2"], readings=Readings(busy_machine="conflict"))
    api.sai.script(finalizing=30)
    first_turn_id, _ = api.start_turn(machineId="m1")
    session_id = api.create_session()
    status, error_message = get_error(api.post_message(sessionId=session_id))
    assert (status, "busy" in error_message, error_message == "session_busy") == (409, True, False)
    assert api.post_message(machineId="m2").status_code == 202
    clock.advance(60)
    assert (api.get_state(first_turn_id), api.post_message(sessionId=session_id).status_code) == (
        "finalizing",
        202,
    )


@pytest.mark.parametrize(("reading", "status"), [("open", 202), ("closed", 404)])
def test_replaced_session_accepts_messages_only_if_configured_open(start_emulator, reading, status):
    api = start_emulator(readings=Readings(replaced_session=reading))
    replaced_session_id = api.create_session()
    api.create_session()
    assert api.post_message(sessionId=replaced_session_id).status_code == status


def test_new_session_leaves_previous_turn_running_and_abortable(start_emulator):
    api = start_emulator(readings=Readings(replaced_session="closed"))
    turn_id, session_id = api.start_turn()
    api.create_session()
    assert (api.get_state(turn_id), api.get_events(session_id)["status"]) == ("running", "running")
    assert api.post_abort(session_id).json()["aborted"] is True


def test_sessions_are_sorted_by_updated_at_and_current_session_is_active(api, clock):
    _, busy_session_id = api.start_turn()
    clock.advance(1)
    current_session_id = api.create_session()

    def list_sessions():
        page = api.get("sessions", params={"machineId": "m1", "channel": "api"}).json()
        return [
            (entry["sessionId"], entry["active"], entry["updatedAt"] / 1000 - START_TIME)
            for entry in page["sessions"]
        ]

    assert list_sessions() == [(current_session_id, True, 1), (busy_session_id, False, 0)]
    clock.advance(100)
    assert list_sessions() == [(busy_session_id, False, 60), (current_session_id, True, 1)]
    assert api.get("sessions", params={"machineId": "m1"}).json() == {"sessions": []}


def test_external_turn_appears_in_sessions_and_events(api):
    turn_id = api.sai.start_foreign_turn("m1")
    (entry,) = api.get("sessions", params={"channel": "api"}).json()["sessions"]
    assert api.get_events(entry["sessionId"])["status"] == "running"
    api.sai.finish_turn(turn_id)
    assert api.get_events(entry["sessionId"])["status"] == "idle"
    assert [(record.id, record.turn_ids) for record in api.sai.sessions] == [(entry["sessionId"], [turn_id])]


def test_message_wakes_cloud_machine_but_not_own_machine(start_emulator):
    api = start_emulator(machines=[Machine("cloud", online=False), Machine("own", kind="own", online=False)])
    assert [api.post_message(machineId=machine_id).status_code for machine_id in ("cloud", "own")] == [
        202,
        409,
    ]
    assert [machine["online"] for machine in api.get("machines").json()["machines"]] == [True, False]


def test_free_plan_machine_is_offline_without_session_until_first_message(start_emulator):
    api = start_emulator(plan="free")

    def get_online_flag_and_session_status():
        return api.get("machines").json()["machines"][0]["online"], api.post_new_session().status_code

    assert get_online_flag_and_session_status() == (False, 404)
    api.start_turn()
    assert get_online_flag_and_session_status() == (True, 200)


def test_new_session_on_unknown_machine_returns_404(api):
    assert api.post_new_session("m9").status_code == 404
