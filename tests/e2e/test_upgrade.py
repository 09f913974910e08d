"""The current code finishes the tasks, and respects the locks, that an earlier release left."""

import math
import re
import shutil
from pathlib import Path

import pytest

import airflow_provider_sai
from airflow_provider_sai.testing import SaiEmulator
from tests import releases
from tests.e2e import messages
from tests.e2e.approval_steps import (
    COMMAND_APPROVAL,
    list_answers,
    list_approval_outcomes,
    submit_response,
    wait_for_hitl_request,
)
from tests.e2e.harness import Stack, wait_until
from tests.e2e.scenarios import wait_until_polled

pytestmark = pytest.mark.slow

DAG_DIRECTORY = Path(__file__).parent / "upgrade_dags"
NEW_RELEASE_DIRECTORY = Path(airflow_provider_sai.__file__).parents[1]
MACHINE_IDS = ["early", "shared", "approval", "session"]
#: These keep their queue in the triggerer's memory, and have neither stored locks nor ``SaiSession``.
VERSIONS_WITHOUT_LOCKS = {"0.1.0"}


def start_job(stack, name, machine_id, dag_id="job", **script):
    stack.emulator.script(when=f"the {name} job", output=f"Output of the {name} job", **script)
    return stack.trigger_dag(dag_id, name=name, machine_id=machine_id).get_task("work")


def list_release_directories(task):
    """Return the directory from which the provider was imported, for each worker execution of ``task``."""
    return [Path(path).parents[1] for path in re.findall("Provider in use: (.*)", task.read_log())]


def list_lock_kinds(stack, machine_id):
    return [key.rpartition("/")[2] for key in stack.list_lock_keys(machine_id)]


def upgrade_provider(airflow, old_release_directory):
    """Stop Airflow, delete the old release so that Python imports the current code, and restart."""
    # The API servers stop last, because the other components call them during shutdown.
    for component in reversed(airflow.components.values()):
        component.stop()
    shutil.rmtree(old_release_directory)
    for component in airflow.components.values():
        component.start()
    airflow.wait_until_healthy()


class SessionScenario:
    """A ``SaiSession`` between its two Sai tasks, and a task that only the session lock keeps queued."""

    def __init__(self, stack):
        self.stack = stack
        stack.api.post("/pools", name="after_upgrade", slots=0)
        self.run = stack.trigger_dag("session", machine_id="session")
        self.sign_in = self.run.get_task("portal.sign_in").wait_for_state("success")
        self.run.get_task("portal.intermediate").wait_for_state("scheduled")
        self.queued_task = start_job(stack, "outside", "session").wait_for_state("deferred")

    def assert_machine_locked(self):
        assert list_lock_kinds(self.stack, "session") == ["held"]
        assert (self.queued_task.state, len(self.stack.list_turns("session"))) == ("deferred", 1)

    def assert_completes_before_queued_task(self, old_release_directory):
        self.stack.api.patch("/pools/after_upgrade", pool="after_upgrade", slots=1, include_deferred=False)
        export = self.run.wait_for_state("success").get_task("portal.export")
        tasks = [self.sign_in, export, self.queued_task.wait_for_state("success")]
        first, second, third = turns = self.stack.list_turns("session")
        assert [task.get_xcom("sai_turn_id") for task in tasks] == [turn.id for turn in turns]
        assert first.session_id == second.session_id != third.session_id
        assert {task.try_number for task in [*self.run.list_tasks(), self.queued_task]} == {1}
        assert not any(turn.aborted or turn.sent_to_busy_machine for turn in turns)
        assert [set(list_release_directories(task)) for task in tasks] == [
            {old_release_directory},
            {NEW_RELEASE_DIRECTORY},
            {old_release_directory, NEW_RELEASE_DIRECTORY},
        ]


@pytest.mark.parametrize("version", releases.COMMIT_BY_VERSION)
def test_deferred_tasks_and_locks_survive_upgrade(tmp_path, pytestconfig, version):
    old_directory, database_cache = tmp_path / "old", pytestconfig.cache.mkdir("airflow-database")
    env = releases.extract_release(old_directory, version)
    has_locks = version not in VERSIONS_WITHOUT_LOCKS
    with (
        SaiEmulator(MACHINE_IDS) as sai,
        Stack.start(tmp_path, sai, database_cache, [DAG_DIRECTORY], env=env) as stack,
    ):
        jobs = {
            "finished": start_job(stack, "finished", "early"),
            "approval": start_job(stack, "approval", "approval", "keyed_job", approvals=[COMMAND_APPROVAL]),
            "running": start_job(stack, "running", "shared", duration=math.inf),
        }
        turn_id = jobs["running"].wait_for_xcom("sai_turn_id")
        jobs["queued"] = start_job(stack, "queued", "shared")
        sensor = stack.trigger_dag("sensor", turn_id=turn_id).get_task("work")
        session = SessionScenario(stack) if has_locks else None
        hitl_request = wait_for_hitl_request(jobs["approval"], COMMAND_APPROVAL)
        finished_task = jobs["finished"].wait_for_state("success")
        deferred_tasks = [jobs["queued"], jobs["running"], jobs["approval"], sensor]
        trigger_ids = [task.wait_for_state("deferred")["trigger_id"] for task in deferred_tasks]
        triggers = [stack.database.select_rows("trigger", id=trigger_id)[0] for trigger_id in trigger_ids]
        assert [row["classpath"].rpartition(".")[2] for row in triggers] == [
            "SaiQueueTrigger",
            *["SaiTurnTrigger"] * 3,
        ]
        for task in [*deferred_tasks, finished_task]:
            assert set(list_release_directories(task)) == {old_directory}
        execution_counts = [len(list_release_directories(task)) for task in deferred_tasks]
        assert list_lock_kinds(stack, "shared") == (["taken"] if has_locks else [])
        if session:
            session.assert_machine_locked()
        lock_keys = stack.list_lock_keys("shared", "session")

        upgrade_provider(stack.airflow, old_directory)

        wait_until_polled(stack, turn_id)
        if session:
            # Orphan cleanup in the new code must not treat the old release's locks as orphaned.
            stack.home.run_command("sai", "sweep")
            assert set(stack.list_lock_keys("shared", "session")) == set(lock_keys)
            session.assert_machine_locked()
        assert [(task.state, task["trigger_id"]) for task in deferred_tasks] == [
            ("deferred", trigger_id) for trigger_id in trigger_ids
        ]
        assert (len(sai.turns), list_answers(stack, "approval")) == (4 if session else 3, [[]])
        submit_response(jobs["approval"], hitl_request, "Approve")
        sai.finish_turn(turn_id)

        for task, execution_count in zip(deferred_tasks, execution_counts, strict=True):
            assert task.wait_for_state("success").try_number == 1
            assert set(list_release_directories(task)[execution_count:]) == {NEW_RELEASE_DIRECTORY}
        for name, task in jobs.items():
            [turn] = [turn for turn in sai.turns if turn.message == f"Do the {name} job."]
            assert (task.get_xcom("sai_turn_id"), task.get_xcom()) == (turn.id, f"Output of the {name} job")
            assert (turn.aborted, turn.sent_to_busy_machine) == (False, False)
        assert (sensor.get_xcom("sai_turn_id"), sensor.get_xcom()) == (turn_id, "Output of the running job")
        assert list_answers(stack, "approval") == [[(COMMAND_APPROVAL.title, "yes")]]
        if session:
            session.assert_machine_locked()
            session.assert_completes_before_queued_task(old_directory)
        turn_count = 7 if session else 4
        assert (len(sai.turns), sai.count("message"), sai.count("abort")) == (turn_count, turn_count, 0)
        wait_until(lambda: not stack.list_lock_keys(), "all locks to be released")

        replay = stack.trigger_dag("keyed_job", name="approval", machine_id="approval").get_task("work")
        replay.wait_for_state("success")
        assert replay.get_xcom("sai_turn_id") == jobs["approval"].get_xcom("sai_turn_id")
        assert list_approval_outcomes(replay) == list_approval_outcomes(jobs["approval"])

        tab_html = stack.api.http.get(finished_task.tab_path).raise_for_status().text
        assert messages.TAB_TURN_SUCCEEDED in tab_html
        assert "Output of the finished job" in tab_html
        assert messages.TAB_XCOMS_MODIFIED not in tab_html
