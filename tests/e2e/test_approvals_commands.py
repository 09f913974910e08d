"""``airflow sai answer``, ``stop`` and ``release``, run as subprocesses."""

import json
import math
import re
import shlex
import subprocess

import pytest

from tests.e2e.approval_steps import (
    CHOICE_APPROVAL,
    COMMAND_APPROVAL,
    list_approval_outcomes,
    start_approval_task,
    wait_for_answer_command,
)
from tests.e2e.scenarios import start_endless_turn

pytestmark = [pytest.mark.concurrent, pytest.mark.slow]


def run_cli(stack, *arguments, **env):
    command = stack.home.build_command(*arguments)
    return subprocess.run(command, env=stack.home.env | env, capture_output=True, text=True, timeout=300)


def test_choice_placeholders_are_rejected_with_yes_and_ignored_with_no(stack):
    task, machine_id = start_approval_task(stack, CHOICE_APPROVAL, dag_id="approval_blocking_continue")
    command = wait_for_answer_command(task, CHOICE_APPROVAL)

    rejected = run_cli(stack, *command)
    denied = run_cli(stack, *["No" if argument == "yes" else argument for argument in command])

    assert (rejected.returncode, denied.returncode) == (1, 0)
    assert "ANSWER_1" in rejected.stderr.splitlines()[-1]
    task.wait_for_state("success")
    assert stack.list_turns(machine_id)[0].answers == [(CHOICE_APPROVAL.title, "no", None)]


def test_yes_to_choice_requires_picks_and_no_fails_task(stack):
    task, machine_id = start_approval_task(stack, CHOICE_APPROVAL, dag_id="approval_blocking")
    command = wait_for_answer_command(task, CHOICE_APPROVAL)

    result = run_cli(stack, *command[: command.index("--pick")])

    assert result.returncode == 1
    assert "--pick" in result.stderr.splitlines()[-1]
    assert run_cli(stack, "sai", "answer", command[4], "no").returncode == 0
    assert task.wait_for_state("failed").get_xcom("sai_turn")["reason"] == "denied"
    assert [(turn.aborted, turn.answers) for turn in stack.list_turns(machine_id)] == [(True, [])]


def test_answer_uses_connection_from_environment_and_rejects_second_answer(stack):
    task, machine_id = start_approval_task(stack, COMMAND_APPROVAL, dag_id="approval_blocking")
    arguments = wait_for_answer_command(task, COMMAND_APPROVAL)
    command = ["from_env" if argument == "sai_default" else argument for argument in arguments]
    env = {"AIRFLOW_CONN_FROM_ENV": json.dumps(stack.emulator.connection())}

    first, second = run_cli(stack, *command, **env), run_cli(stack, *command, **env)

    assert (first.returncode, second.returncode) == (0, 1)
    assert "409" in second.stderr.splitlines()[-1]
    assert "Traceback" not in second.stderr
    assert stack.list_turns(machine_id)[0].answers == [(COMMAND_APPROVAL.title, "yes", None)]
    assert list_approval_outcomes(task.wait_for_state("success")) == [
        (COMMAND_APPROVAL.title, "approved", "the command line")
    ]


def test_stop_aborts_turn_and_fails_task(stack):
    task, turn = start_endless_turn(stack, "approval")

    result = run_cli(stack, "sai", "stop", f" {turn.id} ")

    assert result.returncode == 0
    assert re.search(rf"{turn.id}.*\baborted\b", result.stdout)
    assert task.wait_for_state("failed").get_xcom("sai_turn")["reason"] == "aborted"


def test_stop_of_ended_turn_does_not_abort_next_turn(stack):
    machine_id = stack.add_machine()
    ended_id = stack.emulator.start_foreign_turn(machine_id, 0)
    running_id = stack.emulator.start_foreign_turn(machine_id, math.inf)

    result = run_cli(stack, "sai", "stop", ended_id)

    assert re.search(rf"{ended_id}.*\bsucceeded\b", result.stdout)
    assert stack.emulator.get_turn(running_id).status == "running"
    assert stack.list_requests("abort", machine_id) == []


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [(["unknown"], "turn_not_found"), (["--conn-id", "missing", "unknown"], "missing")],
)
def test_stop_reports_unknown_turn_or_connection(stack, arguments, expected_text):
    result = run_cli(stack, "sai", "stop", *arguments)

    assert result.returncode == 1
    assert expected_text in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_release_allows_reexecution_of_failed_turn_with_same_key(stack):
    machine_id = stack.add_machine()
    stack.emulator.script(when=machine_id, fail="agent_error")
    task = (
        stack.trigger_dag("keyed_blocking", machine_id=machine_id).get_task("work").wait_for_state("failed")
    )
    command = shlex.split(re.search("airflow (sai release .*)", task.get_xcom("sai_turn")["error"])[1])

    assert run_cli(stack, *command).returncode == 0

    task.clear()
    assert task.wait_for_state("success", 2).get_xcom() == stack.list_turns(machine_id)[1].output
    rejected = run_cli(stack, "sai", "release", task.get_xcom("sai_turn_id"))
    assert (rejected.returncode, "succeeded" in rejected.stderr.splitlines()[-1]) == (1, True)
