"""A replay requires the same unit of work, acquires no machine, and succeeds only on verified criteria."""

import math

import pytest

from airflow_provider_sai import SaiHook
from airflow_provider_sai.testing import Ask, Readings
from tests.tasks.faults import is_key_lookup

KEY_ARGUMENTS = {"idempotency_key": "pay/7"}
SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}
REJECTS_UNRECORDED = {"unrecorded_turns": "rejected"}


def get_reason(task):
    return task.xcom["sai_turn"]["reason"]


def release_turn(simulated_airflow, index=0):
    simulated_airflow.loop.run_until_complete(SaiHook().arelease(simulated_airflow.sai.turns[index].id))


def send_without_digests(simulated_airflow, **arguments):
    """Send the message as releases up to 0.2.0 did."""
    simulated_airflow.loop.run_until_complete(
        SaiHook().asend_message("Do the work.", **KEY_ARGUMENTS, **arguments)
    )
    simulated_airflow.sleep(100)


def list_judged_texts(simulated_airflow):
    texts = []
    for judgement in simulated_airflow.sai.judgements:
        criteria = judgement.criteria
        texts += [criteria] if isinstance(criteria, str) else [item["check"] for item in criteria]
    return texts


@pytest.fixture
def write_files(tmp_path_factory):
    def write_attachments(contents):
        directory = tmp_path_factory.mktemp("attachments")
        for name, content in contents.items():
            (directory / name).write_text(content)
        return [directory / name for name in contents] or None

    return write_attachments


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"a.csv": "acme,100"}, {"a.csv": "globex,99999"}, "key_conflict"),
        ({"a.csv": "acme,100"}, {}, "key_conflict"),
        ({}, {"a.csv": "acme,100"}, "key_conflict"),
        ({"a.csv": "1"}, {"a.csv": "1", "b.csv": "1"}, "key_conflict"),
        ({"pay.csv": "1", "hold.csv": "2"}, {"pay.csv": "2", "hold.csv": "1"}, "key_conflict"),
        ({"monday.csv": "acme,100"}, {"tuesday.csv": "acme,100"}, None),
        ({"a.csv": "1", "b.csv": "2"}, {"b.csv": "2", "a.csv": "1"}, None),
    ],
    ids=["changed", "removed", "added", "duplicated", "swapped", "renamed", "reordered"],
)
def test_attachment_content_is_part_of_the_unit_of_work(
    simulated_airflow, write_files, first, second, expected
):
    simulated_airflow.run_task(attachments=write_files(first), **KEY_ARGUMENTS)
    replay = simulated_airflow.run_task(attachments=write_files(second), **KEY_ARGUMENTS)
    assert (get_reason(replay), len(simulated_airflow.sai.turns)) == (expected, 1)
    assert len(simulated_airflow.sai.uploads) == len(first)


def test_digests_change_neither_the_message_nor_the_hooks_turn(deferred_airflow, write_files):
    deferred_airflow.run_task(
        "Pay {{to}}.", inputs={"to": "Acme"}, attachments=write_files({"a.csv": "1"}), **KEY_ARGUMENTS
    )
    (sent,) = deferred_airflow.sai.turns
    turn = deferred_airflow.loop.run_until_complete(SaiHook().aget_turn(sent.id))
    assert (sent.message, turn.template, turn.inputs) == ("Pay Acme.", "Pay {{to}}.", {"to": "Acme"})


def test_key_sent_without_digests_replays_with_any_attachment(deferred_airflow, write_files):
    send_without_digests(deferred_airflow)
    replay = deferred_airflow.run_task(attachments=write_files({"a.csv": "1"}), **KEY_ARGUMENTS)
    assert (replay.state, len(deferred_airflow.sai.turns)) == ("success", 1)


def test_release_allows_a_corrected_attachment(deferred_airflow, write_files):
    deferred_airflow.sai.script(fail="agent_error")
    invalid, corrected = write_files({"a.csv": "acme;100"}), write_files({"a.csv": "acme,100"})
    deferred_airflow.run_task(attachments=invalid, **KEY_ARGUMENTS)
    assert "airflow sai release" in str(
        deferred_airflow.run_task(attachments=corrected, **KEY_ARGUMENTS).error
    )
    release_turn(deferred_airflow)
    reasons = [
        get_reason(deferred_airflow.run_task(attachments=files, **KEY_ARGUMENTS))
        for files in (corrected, corrected, invalid)
    ]
    assert (reasons, len(deferred_airflow.sai.turns)) == ([None, None, "key_conflict"], 2)


@pytest.mark.parametrize("is_added", [True, False], ids=["added", "removed"])
@pytest.mark.parametrize("option", [{"success_criteria": "It is paid."}, {"output_schema": SCHEMA}], ids=str)
def test_changed_criteria_or_schema_do_not_conflict_for_message_without_inputs(
    deferred_airflow, option, is_added
):
    deferred_airflow.sai.script(output={"id": "7"})
    deferred_airflow.run_task(**KEY_ARGUMENTS, **{} if is_added else option)
    replay = deferred_airflow.run_task(**KEY_ARGUMENTS, **option if is_added else {})
    assert (replay.state, len(deferred_airflow.sai.turns)) == ("success", 1)


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [("passed", None), ("failed", "criteria_not_met"), ("unverifiable", "criteria_unchecked")],
)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (None, {"new": "New."}),
        ({"old": "Old."}, {"old": "Old.", "new": "New."}),
        ({"same_id": "Old."}, {"same_id": "New."}),
        ("Old.", "New."),
    ],
    ids=["first criteria", "added check", "reworded check", "reworded sentence"],
)
def test_replay_judges_only_new_criteria(deferred_airflow, first, second, verdict, expected):
    deferred_airflow.run_task(success_criteria=first, **KEY_ARGUMENTS)
    deferred_airflow.sai.script_judge(when="New.", verdict=verdict)
    replays = [deferred_airflow.run_task(success_criteria=second, **KEY_ARGUMENTS) for _ in range(2)]
    assert [get_reason(replay) for replay in replays] == [expected] * 2
    assert list_judged_texts(deferred_airflow) == ["New."], "The second replay must reuse the first verdict."
    assert replays[0].xcom["sai_turn"]["evidence"][-1]["passed"] == (expected is None)
    assert deferred_airflow.run_task(success_criteria=first, **KEY_ARGUMENTS).state == "success"


@pytest.mark.parametrize("criteria", [None, False, "Paid.", {"a": "Paid.", "b": "Filed."}], ids=str)
def test_unchanged_criteria_are_not_judged_and_need_no_receipt(deferred_airflow, criteria):
    states = [deferred_airflow.run_task(success_criteria=criteria, **KEY_ARGUMENTS).state for _ in range(2)]
    assert (states, deferred_airflow.sai.count("judge")) == (["success"] * 2, 0)
    assert [key for key in deferred_airflow.variables if "/line/" not in key] == []


@pytest.mark.parametrize(("criteria", "expected"), [("Paid.", None), ({"new": "New."}, "criteria_unchecked")])
def test_turn_rejected_by_judge_succeeds_only_if_user_criteria_were_checked(simulate, criteria, expected):
    simulated_airflow = simulate(readings=Readings(**REJECTS_UNRECORDED))
    send_without_digests(simulated_airflow, success_criteria="Paid.")
    replay = simulated_airflow.run_task(success_criteria=criteria, **KEY_ARGUMENTS)
    assert (get_reason(replay), simulated_airflow.sai.count("judge", 409)) == (expected, 1)


@pytest.mark.parametrize("fault", [503, 429, "lost_answer", 401])
def test_transient_judge_error_changes_no_result(simulated_airflow, fault):
    simulated_airflow.run_task(**KEY_ARGUMENTS)
    simulated_airflow.sai.script_judge(when="New.")
    simulated_airflow.sai.fault("judge", fault, seconds=900)
    replay = simulated_airflow.run_task(success_criteria="New.", **KEY_ARGUMENTS)
    assert get_reason(replay) == "criteria_not_met"
    assert replay.try_number == 1
    assert len(simulated_airflow.sai.judgements) == 1


def test_judge_outage_fails_as_criteria_unchecked_and_names_get_turn(deferred_airflow):
    deferred_airflow.run_task(**KEY_ARGUMENTS)
    deferred_airflow.sai.fault("judge", 503, times=None)
    replay = deferred_airflow.run_task(success_criteria="New.", **KEY_ARGUMENTS)
    assert (get_reason(replay), "get_turn" in str(replay.error)) == ("criteria_unchecked", True)


LARGE_CRITERIA = {"long sentence": "x" * 4000, "20 checks": {f"c{n}": f"Check {n}." for n in range(20)}}


@pytest.mark.parametrize("is_blocked", [True, False])
@pytest.mark.parametrize(
    "criteria",
    [{"totals": "Every listed invoice has a total."}, "Every invoice has a total.", *LARGE_CRITERIA.values()],
    ids=["check", "sentence", *LARGE_CRITERIA],
)
def test_blocked_agent_fails_though_user_criteria_pass(simulated_airflow, criteria, is_blocked):
    simulated_airflow.sai.script(
        output=[], **{"blocked": "Sign in.", "user_checks_pass": True} if is_blocked else {}
    )
    tasks = [simulated_airflow.run_task(success_criteria=criteria, **KEY_ARGUMENTS) for _ in range(2)]
    assert [get_reason(task) for task in tasks] == ["blocked" if is_blocked else None] * 2
    assert all("The work was done" not in str(error) for task in tasks for error in task.errors)


def test_turn_judged_as_blocked_can_be_released(deferred_airflow):
    deferred_airflow.sai.script(blocked="Sign in.")
    send_without_digests(deferred_airflow)
    assert get_reason(deferred_airflow.run_task(**KEY_ARGUMENTS)) == "blocked"
    assert deferred_airflow.sai.turns[0].status == "succeeded"
    release_turn(deferred_airflow)
    assert deferred_airflow.run_task(**KEY_ARGUMENTS).state == "success"
    assert len(deferred_airflow.sai.turns) == 2


def test_replay_acquires_no_machine_and_opens_no_session(simulated_airflow):
    simulated_airflow.run_task(**KEY_ARGUMENTS)
    simulated_airflow.sai.script(duration=math.inf)
    simulated_airflow.wait_until_polling(simulated_airflow.start_task("Occupy the machine."))
    replay = simulated_airflow.start_task(**KEY_ARGUMENTS)
    simulated_airflow.wait_until(lambda: replay.is_finished, timeout=15)
    assert replay.state == "success"
    assert replay.trigger_names == []
    assert simulated_airflow.sai.count("new-session") == 2


def test_key_used_while_task_was_queued_opens_no_session(simulated_airflow):
    simulated_airflow.start_task("Occupy the machine.")
    tasks = [simulated_airflow.start_task(**KEY_ARGUMENTS) for _ in range(3)]
    simulated_airflow.wait_for_tasks()
    assert [task.state for task in tasks] == ["success"] * 3
    assert simulated_airflow.sai.count("new-session") == 2


@pytest.mark.parametrize("fault", [503, 429])
def test_transient_lookup_error_does_not_change_replay(simulated_airflow, fault):
    simulated_airflow.run_task(**KEY_ARGUMENTS)
    simulated_airflow.sai.fault("message", fault, seconds=600)
    replay = simulated_airflow.run_task(**KEY_ARGUMENTS)
    assert (replay.state, replay.try_number, simulated_airflow.sai.count("new-session")) == ("success", 1, 1)


def test_key_lookups_of_large_batch_do_not_exhaust_message_rate_limit(simulate):
    simulated_airflow = simulate(machines=["m1", "m2"])
    for index in range(700):
        simulated_airflow.start_task(idempotency_key=f"pay/{index}", machine_id=["m1", "m2"])
    simulated_airflow.sleep(600)
    assert sum(map(is_key_lookup, simulated_airflow.sai.requests)) < 300
    assert (simulated_airflow.sai.count("message", 429), len(simulated_airflow.sai.turns) > 10) == (0, True)


@pytest.mark.parametrize("inputs", [{"to": "Acme"}, {"to": "Acme Ltd"}], ids=["same", "reworded"])
def test_remediation_after_denial_never_suggests_another_key(deferred_airflow, inputs):
    deferred_airflow.sai.script(approvals=[Ask("Pay?")])
    first = deferred_airflow.run_task(
        "Pay {{to}}.", inputs={"to": "Acme"}, on_approval=lambda _: "no", **KEY_ARGUMENTS
    )
    replay = deferred_airflow.run_task("Pay {{to}}.", inputs=inputs, **KEY_ARGUMENTS)
    for task in (first, replay):
        remediation = str(task.error).partition("\n")[2].replace("this idempotency_key", "")
        assert ("key" in remediation, "airflow sai release" in remediation) == (False, True)
