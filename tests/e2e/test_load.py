"""More tasks than machines, worker slots and triggerer capacity, on a separate Airflow deployment."""

import time
from pathlib import Path

import pytest

from airflow_provider_sai.testing import Ask, SaiEmulator
from tests.e2e import messages
from tests.e2e.approval_steps import submit_response, wait_for_hitl_request
from tests.e2e.harness import Stack, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("load")]

CONFIG = {"core.parallelism": 32, "core.max_active_tasks_per_dag": 128, "triggerer.capacity": 20}
RUN_TIMEOUT_SECONDS = 1200


@pytest.fixture(scope="module")
def load_stack(tmp_path_factory, pytestconfig):
    root, dag_directories = tmp_path_factory.mktemp("load"), [Path(__file__).parent / "load_dags"]
    database_cache = pytestconfig.cache.mkdir("airflow-database")
    with (
        SaiEmulator(["m1", "m2"], rate_limits=False, turn_duration=1) as sai,
        Stack.start(root, sai, database_cache, dag_directories, config=CONFIG) as stack,
    ):
        yield stack


def assert_each_task_ran_once(stack, run, turns):
    assert {(task.state, task.try_number) for task in run.list_tasks()} == {("success", 1)}
    assert len({turn.message for turn in turns}) == len(turns) == len(run.list_tasks())
    assert [turn.message for turn in turns if turn.sent_to_busy_machine] == []
    assert stack.emulator.count("message", 409) == 0
    assert stack.emulator.count("abort") == 0
    assert stack.list_lock_keys() == []


@pytest.mark.parametrize("task_count", [26, pytest.param(100, marks=pytest.mark.full_size)])
def test_queue_longer_than_triggerer_capacity_leaves_free_trigger_slots(load_stack, task_count):
    initial_turn_count = len(load_stack.list_turns("m1", "m2"))
    sai, approval = load_stack.emulator, Ask("Pay?")
    external_ids = [sai.start_foreign_turn(machine_id) for machine_id in ("m1", "m2")]
    sai.script(when="Urgent", approvals=[approval])
    run = load_stack.trigger_dag(f"queue_{task_count}")

    def are_tasks_queued():
        states = [row["state"] for row in load_stack.database.select_rows("current_task", "state", **run.key)]
        return states.count("up_for_reschedule") >= task_count // 2 and None not in states

    wait_until(are_tasks_queued, run.format_status, RUN_TIMEOUT_SECONDS)
    urgent = load_stack.trigger_dag("urgent").get_task("work")
    other = load_stack.trigger_dag("other_provider").get_task("wait")
    urgent.wait_for_log(messages.LOG_QUEUE_POSITION.format(position=1))
    assert "deferred" in other.wait_for_state("success").state_history
    sai.finish_turn(external_ids[0])
    hitl_request = wait_for_hitl_request(urgent, approval)
    [turn] = load_stack.list_turns("m1", "m2")[initial_turn_count:]
    print(f"The HITL request was created after {time.time() - turn.started_at:.0f} s.")
    submit_response(urgent, hitl_request, "Approve")
    sai.finish_turn(external_ids[1])

    run.wait_for_state("success", RUN_TIMEOUT_SECONDS)
    assert urgent.wait_for_state("success").get_xcom("sai_turn_id") == turn.id
    assert_each_task_ran_once(load_stack, run, load_stack.list_turns("m1", "m2")[initial_turn_count + 1 :])
    print(f"{sum(task.state_history.count('up_for_reschedule') for task in run.list_tasks())} reschedules.")


@pytest.fixture(scope="module")
def two_triggerers(load_stack):
    load_stack.airflow.triggerer.stop()
    for name in ("first", "second"):
        # Selecting one trigger per loop distributes the triggers over both triggerers.
        config = {"triggerer.capacity": 1000, "triggerer.max_trigger_to_select_per_loop": 1}
        load_stack.airflow.add_triggerer(name, config).start()


@pytest.mark.usefixtures("two_triggerers")
@pytest.mark.parametrize("count_per_mode", [12, pytest.param(32, marks=pytest.mark.full_size)])
def test_blocking_and_deferred_tasks_share_two_machines_with_two_triggerers(load_stack, count_per_mode):
    initial_turn_count = len(load_stack.list_turns("m1", "m2"))
    triggerer_ids = set()

    def has_run_finished():
        rows = load_stack.database.select_rows("trigger", "triggerer_id")
        triggerer_ids.update(row["triggerer_id"] for row in rows)
        return run.state in ("success", "failed")

    run = load_stack.trigger_dag(f"both_modes_{count_per_mode}")
    wait_until(has_run_finished, run.format_status, RUN_TIMEOUT_SECONDS)

    assert_each_task_ran_once(
        load_stack, run.wait_for_state("success"), load_stack.list_turns("m1", "m2")[initial_turn_count:]
    )
    assert len(triggerer_ids - {None}) == 2
