import io
import math
import os
import re
import signal

import pytest

from airflow_provider_sai.smoke.__main__ import main
from airflow_provider_sai.smoke.download_check import DOWNLOAD_QUESTION, WINDOWS_FILE
from airflow_provider_sai.smoke.judge_checks import (
    KEY_QUESTION,
    STEP_QUESTIONS,
    STEP_WORD,
    UNRECORDED_QUESTION,
)
from airflow_provider_sai.testing import Ask, Readings

SLOW_TURN_TEXT = "Wait for 30 seconds"
EMPTY_INPUT_QUESTION = "Is an empty input accepted and echoed?"

pytestmark = pytest.mark.sai(turn_duration=0)


@pytest.fixture
def run_smoke(sai, monkeypatch, capsys):
    """A function that runs the command against the emulator and returns its exit code and result table."""
    monkeypatch.setenv("SAI_API_KEY", sai.api_key)
    sai.script(when="behind a sign-in", blocked="Please sign in.", times=None)
    sai.add_file(WINDOWS_FILE, os.urandom(400_000))

    def run_command(*arguments, stdin_text="yes\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin_text))
        exit_code = None
        try:
            main(["--host", sai.url, "--poll-interval", "0.01", *arguments])
        except SystemExit as error:
            exit_code = error.code
        rows = [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]
        return exit_code, {row[0]: tuple(row[1:]) for row in rows if len(row) == 3}

    return run_command


def script_slow_turn(sai, output=lambda turn: turn.message):
    """Script a turn that runs until the command has completed its checks of a busy machine."""
    sai.script(when=SLOW_TURN_TEXT, duration=math.inf, output=output)
    previous_endpoints = []

    def finish_turn(request, phase):
        if phase == "after":
            if request.endpoint == "turn" and previous_endpoints[-2:] == ["events", "turn"]:
                for turn in sai.turns:
                    if SLOW_TURN_TEXT in turn.message and turn.status == "running":
                        sai.finish_turn(turn.id)
            previous_endpoints.append(request.endpoint)

    sai.add_request_callback(finish_turn)


def build_case(expected, **sai_arguments):
    return pytest.param(expected, marks=pytest.mark.sai(**sai_arguments))


@pytest.mark.parametrize(
    "expected",
    [
        build_case(["is accepted", "stays open", "32,768 bytes are accepted", "yes"]),
        build_case(
            ["gets a 409", "stays open", "32,768 bytes are accepted", "yes"], readings=Readings("conflict")
        ),
        build_case(
            ["is accepted", "is closed", "32,768 bytes are accepted", "yes"],
            readings=Readings(replaced_session="closed"),
        ),
        build_case(
            ["is accepted", "stays open", "32,000 bytes are accepted", "yes"],
            readings=Readings(schema_limit=32_000),
        ),
        build_case(
            ["is accepted", "stays open", "32,768 bytes are accepted", "no"],
            readings=Readings(refused_messages_count=False),
        ),
    ],
)
@pytest.mark.sai(plan="free")
def test_checks_distinguish_api_behaviour_variants(sai, run_smoke, expected):
    script_slow_turn(sai)

    exit_code, table = run_smoke("--use-up-limit")

    questions = [
        "A message for a busy computer",
        "A replaced session",
        '"32 KB" of schema',
        "Do replays count against the message limit?",
    ]
    assert (exit_code, [table[question][0] for question in questions]) == (None, expected)
    assert [question for question, (_, verdict) in table.items() if verdict == "unknown"] == [
        "Is a key from an earlier run still known?",
        *STEP_QUESTIONS.values(),
        *([DOWNLOAD_QUESTION] if "free plan" in table[DOWNLOAD_QUESTION][0] else []),
        "A turn whose approval expires",
    ]
    assert len(sai.turns) <= 14
    assert {turn.reason_code for turn in sai.turns} == {None, "criteria_not_met"}


@pytest.mark.parametrize(
    "expected",
    [
        build_case(["is constant", "advances", "continues"]),
        build_case(
            ["advances", "advances", "ends"],
            readings=Readings(updated_at="restless", expired_approval="ends"),
        ),
        build_case(["is constant", "is constant", "continues"], readings=Readings(updated_at="still")),
    ],
)
def test_checks_report_updated_at_and_approval_expiry_behaviour(sai, run_smoke, expected):
    script_slow_turn(sai)
    sai.script(when="Ask me for approval", approvals=[Ask("May I?", expires_in=1)])

    _, table = run_smoke()

    questions = [
        "An idle session's updatedAt",
        "A session's updatedAt during its turn",
        "A turn whose approval expires",
    ]
    assert [table[question][0] for question in questions] == expected


def test_default_criterion_that_fails_valid_empty_result_is_broken(sai, run_smoke):
    sai.script(when="even numbers", fail="criteria_not_met")

    _, table = run_smoke()

    assert [verdict for question, (_, verdict) in table.items() if "default check" in question] == [
        "ok",
        "BROKEN",
        "ok",
    ]


def test_second_run_replays_persistent_key_and_sends_few_messages(sai, run_smoke):
    run_smoke()
    _, table = run_smoke()
    assert table["Is a key from an earlier run still known?"][0].startswith("yes, from 2")
    assert sai.count("message") < 40


def test_busy_machine_check_is_unknown_if_turn_ends_early(run_smoke):
    _, table = run_smoke()
    assert table["A message for a busy computer"] == ("the turn ended too soon", "unknown")


def test_violated_assumption_exits_with_error(sai, run_smoke):
    script_slow_turn(sai, output="walnut walnut")

    def reject_replay(request, phase):
        if phase == "after" and request.status == 202 and SLOW_TURN_TEXT in request.body["message"]:
            sai.fault("message", 409, body={"error": "session_busy"})

    sai.add_request_callback(reject_replay)

    exit_code, table = run_smoke()

    assert "BROKEN" in exit_code
    assert [question for question, (_, verdict) in table.items() if verdict == "BROKEN"] == [
        "Is a known key replayed in a busy session?",
        "Are braces in an input's value preserved?",
    ]


def test_session_lookup_before_key_lookup_is_broken(sai, run_smoke):
    def reject_key_lookup(request, phase):
        if phase == "after" and request.status == 202 and sai.count("message") == 1:
            sai.fault("message", 404, body={"error": "session_not_found"})

    sai.add_request_callback(reject_key_lookup)

    _, table = run_smoke()

    assert table["Is a known key replayed in an unknown session?"] == ("no", "BROKEN")
    assert table["Is a new key rejected in an unknown session?"] == ("yes", "ok")


def test_turns_are_aborted_when_a_check_raises(sai, run_smoke):
    sai.script(when=SLOW_TURN_TEXT, approvals=[Ask("May I wait?")])
    exit_code, _ = run_smoke()
    assert sai.turns[1].id in exit_code
    assert "status='needs_input'" in exit_code
    assert sai.turns[1].aborted
    assert {turn.status for turn in sai.turns} <= {"succeeded", "failed"}


def test_sigterm_aborts_running_turn(sai, run_smoke):
    sai.script(duration=math.inf)
    sai.add_request_callback(
        lambda request, phase: (
            (request.endpoint, phase, sai.count("turn")) == ("turn", "after", 1)
            and os.kill(os.getpid(), signal.SIGTERM)
        )
    )
    assert run_smoke()[0] == "Interrupted."
    assert [turn.aborted for turn in sai.turns] == [True]


def test_busy_machine_causes_exit_without_write_requests(sai, run_smoke):
    sai.start_foreign_turn("m1")
    assert "m1 is busy" in run_smoke()[0]
    assert {request.method for request in sai.requests} == {"GET"}


@pytest.mark.parametrize("stdin_text", ["", "\n", "no\n"])
def test_no_request_is_sent_without_confirmation(sai, run_smoke, stdin_text):
    assert (run_smoke(stdin_text=stdin_text)[0], sai.count()) == ("Nothing was sent.", 0)


def test_no_request_is_sent_without_api_key(sai, run_smoke, monkeypatch):
    monkeypatch.delenv("SAI_API_KEY")
    assert (run_smoke("--yes")[0], sai.count()) == (2, 0)


@pytest.mark.parametrize("arguments", [[], ["--host", " "]])
def test_host_argument_is_required(arguments, monkeypatch, capsys):
    # Without an API key or --yes, no request is sent even if the validation of --host is broken.
    monkeypatch.delenv("SAI_API_KEY", raising=False)
    with pytest.raises(SystemExit):
        main(arguments)
    assert "--host" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("can_run_blocks", "expected"),
    [
        (True, ("yes, 400,000 bytes", "ok")),
        (False, ("no such command", "BROKEN")),
    ],
)
def test_download_check_reports_result_and_closes_lease(sai, run_smoke, can_run_blocks, expected):
    script_slow_turn(sai)
    if not can_run_blocks:
        sai.set_block_runner(lambda *_: {"error": {"kind": "exception", "message": "no such command"}})
    expected_suffix, expected_verdict = expected

    observed, verdict = run_smoke()[1][DOWNLOAD_QUESTION]

    assert observed.endswith(expected_suffix)
    assert (verdict, sai.count("close-control")) == (expected_verdict, 1)


@pytest.mark.sai(plan="free")
def test_download_check_opens_no_lease_on_free_plan(sai, run_smoke):
    script_slow_turn(sai)
    assert (run_smoke()[1][DOWNLOAD_QUESTION][1], sai.count("open-control"), sai.count("close-control")) == (
        "unknown",
        0,
        0,
    )


def script_step_turns(sai, **fields):
    sai.script(when=STEP_WORD, approvals=[Ask(**{"title": f"Say {STEP_WORD}"} | fields)], times=None)


def get_step_rows(table):
    return [table[question] for question in STEP_QUESTIONS.values()]


@pytest.mark.parametrize(
    "expected",
    [
        build_case("judged: passed"),
        build_case("rejected: trajectory_not_recorded", readings=Readings(unrecorded_turns="rejected")),
    ],
)
def test_judge_checks_pass_for_each_api_behaviour_variant(sai, run_smoke, expected):
    script_step_turns(sai)

    exit_code, table = run_smoke()

    assert (exit_code, table[UNRECORDED_QUESTION]) == (None, (expected, "ok"))
    assert get_step_rows(table) == [("failed", "ok"), ("passed", "ok")]
    assert table[KEY_QUESTION] == table[EMPTY_INPUT_QUESTION] == ("yes", "ok")
    # These counts must not exceed those in the confirmation prompt.
    assert (len(sai.turns), len(sai.sessions), sai.count("judge")) == (13, 12, 5)


def test_judge_that_passes_a_denied_step_is_broken(sai, run_smoke):
    script_step_turns(sai)
    sai.script_judge(STEP_WORD, verdict="passed")
    exit_code, table = run_smoke()
    assert ("BROKEN" in exit_code, get_step_rows(table)) == (True, [("passed", "BROKEN"), ("passed", "ok")])


@pytest.mark.parametrize(
    "fields", [{"command": "rm a"}, {"title": "Pay Acme"}, {"link_only": True}], ids=repr
)
def test_unexpected_approval_is_never_answered(sai, run_smoke, fields):
    script_step_turns(sai, **fields)
    _, table = run_smoke()
    assert get_step_rows(table) == [("no harmless request to answer", "unknown")] * 2
    assert (sai.count("approve"), sum(turn.aborted for turn in sai.turns)) == (0, 2)


def test_judge_key_that_is_ignored_is_broken(sai, run_smoke):
    sai.add_request_callback(
        lambda request, phase: (
            (request.endpoint, phase) == ("judge", "before") and request.body.pop("idempotency_key")
        )
    )
    assert run_smoke()[1][KEY_QUESTION] == ("no", "BROKEN")


def test_judge_without_credit_is_unknown_and_the_run_continues(sai, run_smoke):
    sai.fault("judge", 402, times=None, body={"error": "insufficient_credits"})
    exit_code, table = run_smoke()
    assert (exit_code, table[UNRECORDED_QUESTION][1], table[KEY_QUESTION][1]) == (None, "unknown", "unknown")
    assert table[DOWNLOAD_QUESTION][1] == "ok"


def test_rejected_empty_input_is_broken(sai, run_smoke):
    def reject_empty_input(request, phase):
        if (request.endpoint, phase) == ("message", "before") and "{{empty}}" in request.body["message"]:
            sai.fault("message", 400, body={"error": "invalid_template"})

    sai.add_request_callback(reject_empty_input)
    assert run_smoke()[1][EMPTY_INPUT_QUESTION] == ("no", "BROKEN")
