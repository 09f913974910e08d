"""``SaiSession`` locks a machine for the exclusive use of its tasks."""

import math
import re

import pytest

from tests.e2e import messages
from tests.e2e.harness import wait_until
from tests.e2e.scenarios import start_session

pytestmark = pytest.mark.concurrent


def list_message_prefixes(stack, machine_id):
    """Return the first word of each message that was sent to the machine."""
    return [turn.message.split()[0] for turn in stack.list_turns(machine_id)]


def test_task_of_other_dag_is_queued_until_session_ends(stack):
    run, machine_id, release_file = start_session(stack)
    other = stack.trigger_dag("plain_deferred", machine_id=machine_id).get_task("work")
    other.wait_for_log(messages.LOG_MACHINE_IN_SESSION)
    status = stack.home.run_command("sai", "status")
    release_file.touch()

    run.wait_for_state("success")
    other.wait_for_state("success")

    sign_in, export, later = stack.list_turns(machine_id)
    assert list_message_prefixes(stack, machine_id) == ["Sign", "Export", "Do"]
    assert sign_in.session_id == export.session_id != later.session_id
    lock_line, queue_line = status[status.index(machine_id) :].splitlines()[:2]
    assert re.search(rf"{messages.CLI_SESSION_LOCK}.*session\.portal\.hold.*{run.run_id}", lock_line)
    assert re.search(rf"{messages.CLI_QUEUE_HEAD}.*plain_deferred\.work.*{other.run.run_id}", queue_line)
    assert stack.list_lock_keys(machine_id) == []


@pytest.mark.slow
def test_task_cleared_after_session_fails_until_whole_group_is_cleared(stack):
    machine_id = stack.add_machine()
    run = stack.trigger_dag("session", machine_id=machine_id).wait_for_state("success")
    export = run.get_task("portal.export")

    for cleared_names in (["export"], ["hold", "export", "release"]):
        next_try = export.try_number + 1
        run.clear_tasks(*(f"portal.{name}" for name in cleared_names))
        assert (
            export.wait_for_state("failed", try_number=next_try).get_xcom("sai_turn")["reason"] == "hold_lost"
        )
        run.wait_for_state("failed")
    assert list_message_prefixes(stack, machine_id) == ["Sign", "Export"]
    assert stack.list_lock_keys(machine_id) == []

    run.clear()
    export.wait_for_state("success", try_number=4)
    assert list_message_prefixes(stack, machine_id) == ["Sign", "Export"] * 2


@pytest.mark.slow
def test_session_lock_is_cleaned_up_if_release_task_cannot_run(stack):
    run, machine_id, _ = start_session(stack)

    run.get_task("portal.release").set_state("failed")

    wait_until(lambda: not stack.list_lock_keys(machine_id), "cleanup of the session lock")
    run.set_state("failed")


@pytest.mark.slow
def test_portals_example_locks_machine_for_each_map_index(stack):
    run = stack.trigger_dag("portals").wait_for_state("success", timeout=600)

    for map_index in range(3):
        steps = [
            run.get_task(f"portal.session.{name}", map_index) for name in ("sign_in", "export", "sign_out")
        ]
        turn_ids = [step.get_xcom("sai_turn_id") for step in steps]
        machine_turn_ids = [turn.id for turn in stack.list_turns(steps[0].get_xcom("sai_machine_id"))]
        assert machine_turn_ids[machine_turn_ids.index(turn_ids[0]) :][:3] == turn_ids
    assert run.get_task("count").get_xcom() == 6


@pytest.mark.slow
def test_session_that_depends_on_outside_tasks_on_its_machine_runs(stack):
    machine_id = stack.add_machine()

    stack.trigger_dag("session_with_outside_tasks", machine_id=machine_id).wait_for_state(
        "success", timeout=400
    )

    before, *in_session = stack.list_turns(machine_id)
    assert list_message_prefixes(stack, machine_id) == ["before", "sign_in", "between", "export"]
    assert len({turn.session_id for turn in in_session} - {before.session_id}) == 1
    assert stack.list_lock_keys(machine_id) == []


@pytest.mark.long
def test_session_after_branch_redacts_its_secret_and_rejects_a_partial_clear(stack):
    machine_id, text = stack.add_machine(), "Typed session-canary"
    stack.emulator.script(f"export on {machine_id}", duration=math.inf, progress=[text], output=text)
    run = stack.trigger_dag("session_after_branch", machine_id=machine_id)
    export = run.get_task("portal.export")
    turn_id = export.wait_for_xcom("sai_turn_id")
    export.wait_for_log(f"{messages.LOG_PROGRESS_PREFIX}Typed")
    logs = [path.read_text() for path in export.list_log_files()]
    stack.emulator.finish_turn(turn_id)
    run.wait_for_state("success")

    assert len({turn.session_id for turn in stack.list_turns(machine_id)}) == 1
    assert (len(stack.list_turns(machine_id)), stack.list_lock_keys(machine_id)) == (3, [])
    assert "session-canary" not in str([logs, stack.database.select_rows("variable")])
    for task in (export, run.get_task("sensor")):
        tab = stack.api.http.get(task.tab_path).text
        assert (task.get_xcom(), "Typed ***" in tab) == ("Typed ***", True)
        assert "session-canary" not in str([task.get_xcoms(), task.read_log(), tab])

    run.clear_tasks("portal.export")
    assert export.wait_for_state("failed", try_number=2).get_xcom("sai_turn")["reason"] == "hold_lost"
