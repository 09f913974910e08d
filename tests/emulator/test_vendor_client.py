"""Test the emulator with Simular's SDK, so that it can't share a misreading of the API with our client."""

import math

import pytest
import sai as sdk

from airflow_provider_sai.testing import Ask, Machine, SaiEmulator

SCHEMA = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}


@pytest.fixture
def emulator():
    with SaiEmulator([Machine("m1", name="Desk")], turn_duration=0.01) as emulator:
        yield emulator


@pytest.fixture
def client(emulator):
    with sdk.Sai(emulator.api_key, base_url=emulator.url) as client:
        yield client


@pytest.fixture
def session(client):
    return client.sessions.create()


def test_sdk_reads_machines_account_and_models(client):
    assert [
        (machine.id, machine.name, machine.kind, machine.online) for machine in client.machines.list()
    ] == [("m1", "Desk", "cloud", True)]
    assert (client.account.get().free, client.account.get().credits_usd) == (False, 100)
    assert [model.allowed for model in client.models.list()] == [True, True]


def test_sdk_runs_message_with_all_options(emulator, client, session, tmp_path):
    (tmp_path / "März 2026.csv").write_text("a,b")
    result = session.run(
        "Total for {{vendor}}",
        inputs={"vendor": "Acme"},
        output_schema=SCHEMA,
        success_criteria=[sdk.Check("right", "The total is right.", return_evidence=True)],
        idempotency_key="k",
        record_trajectory=True,
        autonomous=True,
        model=client.models.list()[0].id,
        attachments=[client.files.upload(tmp_path / "März 2026.csv")],
        timeout=30,
    )
    assert result.ok
    assert isinstance(result.record.output["total"], float)
    assert [(entry.id, entry.passed, bool(entry.evidence)) for entry in result.record.evidence] == [
        ("right", True, True)
    ]
    assert result.usage.input_tokens == result.record.usage.input_tokens > 0
    assert [step.final for step in client.turns.trajectory(result.record)] == [False, False, False, True]
    assert client.turns.screenshot(result.record, 0).startswith(b"\xff\xd8\xff")
    assert (emulator.turns[0].message, emulator.uploads[0].name) == ("Total for Acme", "März 2026.csv")


def test_sdk_streams_progress_and_final_response(emulator, session):
    emulator.script(progress=["one", "two"], output="Done")
    events = [(event.kind, event.text) for event in session.send("Go").events()]
    assert events == [("step", "one"), ("step", "two"), ("message", "Done"), ("finished", None)]


@pytest.mark.parametrize(
    "script",
    [{}, {"fail": "criteria_not_met"}, {"fail": "output_invalid"}, {"error_code": "insufficient_credits"}],
)
def test_sdk_replay_result_equals_original_result(emulator, session, script):
    emulator.script(**script)
    original, replayed = (session.run("Go", inputs={}, idempotency_key="k", timeout=30) for _ in range(2))
    assert (original.record.replayed, replayed.record.replayed, original.ok) == (False, True, not script)
    for field in ("ok", "status", "text", "error", "error_code"):
        assert getattr(original, field) == getattr(replayed, field)


def test_sdk_answers_approvals(emulator, session):
    emulator.script(
        approvals=[Ask("Run?", command="ls"), Ask("Pick", questions=[{"message": "?", "options": ["a"]}])]
    )

    def answer_approval(approval):
        return (
            ("yes", [[approval.questions[0]["options"][0]["value"]]]) if approval.type == "choice" else "no"
        )

    assert session.run("Go", on_approval=answer_approval, timeout=30).ok
    assert emulator.turns[0].answers == [("Run?", "no", None), ("Pick", "yes", [["a"]])]


def test_sdk_raises_with_url_for_link_only_approval(emulator, session):
    emulator.script(approvals=[Ask("Connect", link_only=True)])
    approval = session.run("Go", timeout=30).approval
    with pytest.raises(sdk.LinkOnlyApprovalError) as raised:
        session.respond(approval.id)
    assert approval.is_link_only
    assert raised.value.approval_url == approval.url is not None


def test_sdk_merges_message_into_running_turn_and_aborts_it(emulator, client, session):
    emulator.script(duration=math.inf)
    turn, merged_turn = session.send("Go"), session.send("Faster")
    assert (merged_turn.queued, merged_turn.id) == (True, turn.id)
    with pytest.raises(sdk.ConflictError) as raised:
        session.send("Other", output_schema=SCHEMA)
    assert raised.value.code == "session_busy"
    assert (session.abort(), session.abort(), client.turns.get(turn).reason_code) == (True, False, "aborted")


def test_sdk_handles_reply_without_turn(emulator, session):
    emulator.script(reply="Hello")
    turn = session.send("Hi")
    assert (turn.id, turn.wait().text) == (None, "Hello")


def test_sdk_starts_first_session_on_free_plan_and_reaches_rate_limit():
    with SaiEmulator(plan="free") as emulator, sdk.Sai(emulator.api_key, base_url=emulator.url) as client:
        session = client.sessions.create()
        assert session.id is None
        session.send("Go")
        assert session.id == emulator.sessions[0].id
        with pytest.raises(sdk.RateLimitError) as raised:
            [client.sessions.create("m1") for _ in range(20)]
        assert 3000 < raised.value.retry_after <= 3600


def test_sdk_raises_specific_error_types(emulator, client, session):
    with pytest.raises(sdk.BadRequestError) as template_error:
        session.send("{{a}}", inputs={})
    with pytest.raises(sdk.NotFoundError) as not_found_error:
        client.turns.get("a/b")
    assert (template_error.value.code, not_found_error.value.code) == ("invalid_template", "turn_not_found")
    emulator.api_key = "sapi_new"
    with pytest.raises(sdk.AuthenticationError):
        client.machines.list()


def test_sdk_creates_replays_and_reads_judgement(emulator, client, session):
    turn = session.run("Go", inputs={}, timeout=30).record
    emulator.script_judge("total", evidence="No total was read.")
    checks = [sdk.Check("done", "It is done."), sdk.Check("total", "It has a total.", return_evidence=True)]
    judgement, replay = (client.judge.create([turn], checks, idempotency_key="k") for _ in range(2))
    assert [(criterion.id, criterion.verdict, criterion.evidence) for criterion in judgement.criteria] == [
        ("done", "passed", None),
        ("total", "failed", "No total was read."),
    ]
    assert (judgement.ok, judgement.task, judgement.usage.input_tokens > 0) == (False, "Go", True)
    assert (replay.id, replay.replayed, judgement.replayed) == (judgement.id, True, False)
    assert client.judge.get(judgement.id) == judgement
    assert client.judge.create([turn], "It is done.").ok
    with pytest.raises(sdk.NotFoundError, match="judgement"):
        client.judge.get("unknown")
