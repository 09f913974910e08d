"""The tasks of a ``SaiSession`` in the queue. ``tests/dag_runs`` covers tasks that depend on each other."""

import itertools
from types import SimpleNamespace

import pytest
from airflow.sdk._shared import secrets_masker

from airflow_provider_sai import SaiSession, SaiStructuredTaskOperator
from tests.tasks.test_queue import MACHINE_IDS, count_collisions, start_tasks
from tests.tasks.test_secrets import SECRET
from tests.tasks.test_session_secrets import assert_redacted


def create_session(simulated_airflow, task_arguments, **session_arguments):
    """Return the ``hold`` operator, and one parallel operator for each dict of ``task_arguments``."""
    with simulated_airflow.dag, SaiSession("portal", **session_arguments) as session:
        operators = [
            SaiStructuredTaskOperator(task_id=f"work_{index}", **{"message": "Export."} | arguments)
            for index, arguments in enumerate(task_arguments)
        ]
    return session.children["portal.hold"], operators


def start_on_demand(simulated_airflow, task_count, **arguments):
    task_arguments = [{"trigger_rule": "all_done", **arguments}] * task_count
    hold, operators = create_session(simulated_airflow, task_arguments, machine_id=MACHINE_IDS)
    simulated_airflow.task_by_id[hold.task_id] = SimpleNamespace(state="success", max_tries=0, run_id="run")
    return [simulated_airflow.start_prebuilt_task(operator) for operator in operators]


def get_session_turns(simulated_airflow):
    return [turn for turn in simulated_airflow.sai.turns if turn.message == "Export."]


def assert_ran_in_one_session(simulated_airflow, tasks):
    assert [(task.state, task.try_number) for task in tasks] == [("success", 1)] * len(tasks)
    assert len({(turn.machine_id, turn.session_id) for turn in get_session_turns(simulated_airflow)}) == 1
    assert count_collisions(simulated_airflow) == 0


@pytest.mark.parametrize(
    ("queued_count", "capacity"), [(60, 20), pytest.param(2048, 1000, marks=pytest.mark.slow)]
)
def test_session_tasks_are_not_rescheduled_behind_queued_tasks_of_their_run(simulate, queued_count, capacity):
    simulated_airflow = simulate(capacity=capacity, keep_requests=0)
    hold_operator, operators = create_session(simulated_airflow, [{}] * 3, machine_id="m1")
    hold = simulated_airflow.start_prebuilt_task(hold_operator)
    simulated_airflow.wait_for_tasks()
    queued = start_tasks(simulated_airflow, queued_count, machine_id="m1")
    simulated_airflow.wait_until(lambda: queued[-1].reschedule_count)

    tasks = [simulated_airflow.start_prebuilt_task(operator) for operator in operators]
    simulated_airflow.wait_until(lambda: all(task.is_finished for task in tasks), timeout=300)

    assert (hold.state, [task.reschedule_count for task in tasks]) == ("success", [0, 0, 0])
    assert_ran_in_one_session(simulated_airflow, tasks)


def test_session_with_more_tasks_than_triggerer_capacity_keeps_its_machine_busy(simulate):
    simulated_airflow = simulate(capacity=20)
    hold_operator, operators = create_session(simulated_airflow, [{}] * 40, machine_id="m1", idle_timeout=120)
    simulated_airflow.start_prebuilt_task(hold_operator)
    simulated_airflow.wait_for_tasks()

    tasks = [simulated_airflow.start_prebuilt_task(operator) for operator in operators]
    simulated_airflow.wait_for_tasks()

    assert_ran_in_one_session(simulated_airflow, tasks)
    assert any(task.reschedule_count for task in tasks)
    assert (
        max(
            next_turn.sent_at - previous_turn.ended_at
            for previous_turn, next_turn in itertools.pairwise(simulated_airflow.sai.turns)
        )
        < 60
    )


@pytest.mark.parametrize("deferrable", [True, False])
@pytest.mark.parametrize("start_gap", [0, 0.02, 0.1])
def test_parallel_tasks_on_free_machines_acquire_one_session_lock(simulate, deferrable, start_gap):
    simulated_airflow = simulate(machines=MACHINE_IDS)
    simulated_airflow.start_interval = start_gap

    tasks = start_on_demand(simulated_airflow, 6, deferrable=deferrable)
    simulated_airflow.wait_for_tasks()

    assert_ran_in_one_session(simulated_airflow, tasks)
    assert len(simulated_airflow.database.list_keys("claims")) == 1


def test_queued_task_joins_session_lock_that_a_parallel_task_acquires(simulate):
    simulated_airflow = simulate(machines=MACHINE_IDS)
    for machine_id, duration in zip(MACHINE_IDS, (100, 10_000, 10_000), strict=True):
        simulated_airflow.sai.start_foreign_turn(machine_id, duration)

    tasks = start_on_demand(simulated_airflow, 3)
    simulated_airflow.wait_until(lambda: all(task.is_finished for task in tasks), timeout=600)

    assert_ran_in_one_session(simulated_airflow, tasks)


def test_provisional_lock_of_crashed_worker_is_replaced(simulate, mocker):
    simulated_airflow = simulate(machines=MACHINE_IDS)
    write_variable = simulated_airflow.database.write_variable

    def crash_after_first_lock(key, value, description):
        write_variable(key, value, description)
        if key.endswith("/held") and task.try_number == 1:
            task.kill_worker()

    mocker.patch("airflow_provider_sai._airflow.database.write_variable", crash_after_first_lock)
    [task] = start_on_demand(simulated_airflow, 1, retries=1)
    simulated_airflow.wait_until(lambda: task.is_finished, timeout=300)

    assert (task.state, task.try_number, len(simulated_airflow.sai.turns)) == ("success", 2, 1)
    assert len(simulated_airflow.database.list_keys("claims")) == 1


def test_parallel_task_redacts_secret_of_task_that_failed(deferred_airflow):
    sign_in_arguments = {"message": "Sign in with {{code}}.", "secret_inputs": {"code": SECRET}}
    hold, operators = create_session(deferred_airflow, [sign_in_arguments, {}])
    deferred_airflow.sai.script(when="Sign in", fail="agent_error")
    deferred_airflow.sai.script(progress=[f"Typing {SECRET}"], output=f"It was {SECRET}.")

    for operator in (hold, *operators):
        task = deferred_airflow.start_prebuilt_task(operator)
        deferred_airflow.wait_for_tasks()
        secrets_masker.reset_secrets_masker()

    assert_redacted(task)
