import pytest

from airflow_provider_sai.testing import Ask

from .raw_client import START_TIME, get_error

QUESTIONS = [
    {"message": "Which?", "options": ["a", "b"]},
    {"message": "Also?", "options": [{"value": "x", "label": "X"}], "multiple": True, "allowOther": True},
    {"message": "Note?"},
]


def post_approve(api, session_id, response="yes", **fields):
    approval_id = api.get_events(session_id)["approval"]["approvalId"]
    return api.post("approve", json={"approvalId": approval_id, "response": response, **fields})


def test_pending_approval_pauses_turn(api, clock):
    api.sai.script(approvals=[Ask("Delete?", command="rm a", cwd="/data", after=20)])
    turn_id, session_id = api.start_turn()
    assert api.get_state(turn_id) == "running"
    clock.advance(1000)
    page = api.get_events(session_id)
    assert (api.get_state(turn_id), page["status"]) == ("needs_input", "needs_approval")
    assert page["approval"].items() >= {"title": "Delete?", "approvalType": "exec", "command": "rm a"}.items()
    assert api.get_events(session_id, since=page["cursor"])["approval"] == page["approval"]
    assert post_approve(api, session_id).json() == {"ok": True, "status": "approved"}
    clock.advance(1000)
    assert (api.get_state(turn_id), api.sai.get_turn(turn_id).ended_at) == ("succeeded", START_TIME + 1040)


def test_turn_continues_to_next_approval_after_denial(api):
    api.sai.script(duration=0, approvals=[Ask("One"), Ask("Two")])
    turn_id, session_id = api.start_turn()
    assert [post_approve(api, session_id, response).json()["status"] for response in ("no", "yes")] == [
        "denied",
        "approved",
    ]
    assert api.get_state(turn_id) == "succeeded"
    assert api.sai.get_turn(turn_id).answers == [("One", "no", None), ("Two", "yes", None)]


@pytest.mark.parametrize("autonomous", [False, True])
def test_auto_approval_skips_all_but_link_only_approvals(api, autonomous):
    api.sai.script(approvals=[Ask("One"), Ask("Two"), Ask("Connect", link_only=True)])
    _, session_id = api.start_turn(autonomous=autonomous)
    if not autonomous:
        assert post_approve(api, session_id, "task").json()["status"] == "approved_task"
    assert api.get_events(session_id)["approval"]["title"] == "Connect"


def test_link_only_approval_rejects_api_answer(api):
    api.sai.script(approvals=[Ask("Code", type="phone_verification", url="https://sai.example/x")])
    turn_id, session_id = api.start_turn()
    error_response = post_approve(api, session_id)
    assert (*get_error(error_response), error_response.json()["approvalUrl"]) == (
        409,
        "link_only",
        "https://sai.example/x",
    )
    api.sai.answer(turn_id)
    assert api.get_state(turn_id) == "running"


@pytest.mark.parametrize(
    ("close_approval", "status", "expected_state"),
    [
        (lambda api, record, clock: api.sai.answer(record.id), "approved", "running"),
        (lambda api, record, clock: clock.advance(30), "expired", "running"),
        (lambda api, record, clock: api.post_abort(record.session_id), "denied", "aborted"),
    ],
)
def test_answer_to_closed_approval_returns_409(api, clock, close_approval, status, expected_state):
    api.sai.script(approvals=[Ask("Pay?", expires_in=30)])
    turn_id, session_id = api.start_turn()
    approval = api.get_events(session_id)["approval"]
    assert approval["expiresAt"] == (START_TIME + 30) * 1000
    close_approval(api, api.sai.get_turn(turn_id), clock)
    assert (
        api.post("approve", json={"approvalId": approval["approvalId"], "response": "no"}).status_code == 409
    )
    assert (api.get_state(turn_id), api.sai.get_turn(turn_id).approvals) == (
        expected_state,
        [("Pay?", status)],
    )


@pytest.mark.parametrize(
    ("fields", "status"), [({"selections": [["a"], ["x", "own"], ["free"]]}, "approved"), ({}, "denied")]
)
def test_choice_without_selections_is_denied(api, fields, status):
    api.sai.script(approvals=[Ask("Pick", questions=QUESTIONS)])
    _, session_id = api.start_turn()
    assert api.get_events(session_id)["approval"]["questions"][0]["options"][0] == {
        "value": "a",
        "label": "a",
    }
    assert post_approve(api, session_id, **fields).json()["status"] == status


@pytest.mark.parametrize(
    ("questions", "selections"),
    [
        (QUESTIONS, [["c"], ["x"], ["n"]]),
        (QUESTIONS, [["a", "b"], ["x"], ["n"]]),
        (QUESTIONS, [[], ["x"], ["n"]]),
        (QUESTIONS, [["a"]]),
        (QUESTIONS, ["a", "x", "n"]),
        (None, [["a"]]),
    ],
)
def test_invalid_selection_returns_422_and_approval_stays_pending(api, questions, selections):
    api.sai.script(approvals=[Ask("Pick", questions=questions)])
    turn_id, session_id = api.start_turn()
    assert post_approve(api, session_id, selections=selections).status_code == 422
    assert (api.get_state(turn_id), api.sai.get_turn(turn_id).answers) == ("needs_input", [])


@pytest.mark.parametrize(("response", "status"), [("yes", 404), ("maybe", 400)])
def test_unknown_approval_id_or_invalid_response_is_rejected(api, response, status):
    assert api.post("approve", json={"approvalId": "nope", "response": response}).status_code == status
