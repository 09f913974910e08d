"""``SaiSession`` in real Dag runs: its tasks, its dependencies and the example Dag."""

import threading
import time
from pathlib import Path

import pytest
from airflow.sdk import DAG, TaskGroup, task
from airflow.sdk.execution_time.supervisor import InProcessSupervisorComms

from airflow_provider_sai import SaiInvalidRequestError, SaiSession, SaiStructuredTaskOperator
from airflow_provider_sai.demo import scripts
from tests.dag_runs.helpers import create_task, list_lock_keys

EXAMPLE_DAG_PATH = Path(__file__).parents[2] / "example_dags/portals.py"

pytestmark = pytest.mark.sai(machines=["m1", "m2"], turn_duration=0)


@pytest.mark.slow
def test_example_uses_one_machine_and_session_per_row_when_rows_exceed_machines(sai, run_dag):
    scripts.script_portals(sai, duration=0)

    run = run_dag(EXAMPLE_DAG_PATH)

    assert (run.state, run["count"].output, list_lock_keys()) == ("success", 6, [])
    for machine_id in ("m1", "m2"):
        turns = [turn for turn in sai.turns if turn.machine_id == machine_id]
        for start_index in range(0, len(turns), 3):
            session_turns = turns[start_index : start_index + 3]
            assert [turn.message.split()[1] for turn in session_turns] == ["in", "the", "out"]
            assert len({turn.session_id for turn in session_turns}) == 1
    assert (len(sai.turns), sai.count("new-session")) == (9, 3)


def test_store_thread_does_not_use_thread_unsafe_dag_test_supervisor(sai, run_dag, mocker):
    thread_names, send = set(), InProcessSupervisorComms.send

    def record_thread_and_send(comms, msg):
        thread_names.add(threading.current_thread().name)
        return send(comms, msg)

    mocker.patch.object(InProcessSupervisorComms, "send", record_thread_and_send)
    with DAG("threads") as dag, SaiSession("session", machine_id="m1"):
        task(list_lock_keys)() >> create_task("Work")

    run = run_dag(dag)

    assert (run.state, len(run["session.list_lock_keys"].output), list_lock_keys()) == ("success", 1, [])
    assert "MainThread" in thread_names
    assert [name for name in thread_names if name.startswith("sai-")] == []


def test_example_signs_out_and_releases_lock_after_failed_export(sai, run_dag):
    sai.script(when="our open orders there", fail="agent_error")
    scripts.script_portals(sai, duration=0)

    run = run_dag(EXAMPLE_DAG_PATH, conf={"suppliers": ["Acme"]})

    assert (run.state, list_lock_keys()) == ("failed", [])
    assert sai.turns[-1].message == "Sign out of that portal."


def test_every_task_type_in_session_uses_session_lock(sai, run_dag):
    with (
        DAG("task_types", default_args={"machine_id": "m2, m1", "do_xcom_push": False}) as dag,
        SaiSession("s"),
    ):

        @task.sai
        def decorated():
            return "decorated"

        with TaskGroup("nested"):
            mapped = SaiStructuredTaskOperator.partial(task_id="mapped").expand(message=["one", "two"])
        (
            create_task("first", deferrable=False)
            >> mapped
            >> decorated()
            >> create_task("last", idempotency_key="last")
        )

    assert run_dag(dag).state == "success"
    first, *mapped_messages, third, last = (turn.message for turn in sai.turns)
    assert [first, sorted(mapped_messages), third, last] == ["first", ["one", "two"], "decorated", "last"]
    assert len({(turn.machine_id, turn.session_id) for turn in sai.turns}) == 1


def test_task_fails_with_hold_lost_after_idle_timeout(sai, run_dag):
    with DAG("idle") as dag, SaiSession("s", machine_id="m1", idle_timeout=5):
        (
            create_task("sign_in")
            >> task(lambda: time.sleep(5.5), task_id="sleep")()
            >> create_task("export", retries=2)
        )

    run = run_dag(dag)

    assert (run["s.export"].error.reason, run["s.export"].tries) == ("hold_lost", 1)
    assert ([turn.message for turn in sai.turns], list_lock_keys()) == (["sign_in"], [])


def test_tasks_in_session_with_same_idempotency_key_conflict(sai, run_dag):
    with DAG("conflict") as dag, SaiSession("s", machine_id="m1"):
        create_task("pay", idempotency_key="key") >> create_task("refund", idempotency_key="key")

    assert run_dag(dag)["s.refund"].error.reason == "key_conflict"


@pytest.mark.parametrize("argument", [{"machine_id": "m2"}, {"session_id": "cs_other"}])
def test_task_with_other_machine_or_session_id_fails_without_turn(sai, run_dag, argument):
    with DAG("mismatch") as dag, SaiSession("s", machine_id="m1"):
        create_task("work", **argument)

    assert next(iter(argument)) in str(run_dag(dag)["s.work"].error)
    assert (sai.turns, list_lock_keys()) == ([], [])


def test_lock_task_inherits_upstream_of_first_tasks_and_release_follows_last_tasks():
    with DAG("dependencies") as dag:
        before, only_for_b, after = create_task("before"), create_task("only_for_b"), create_task("after")
        with SaiSession("s") as session:
            before >> [create_task("a"), b := create_task("b")]
            only_for_b >> b >> create_task("c")
        session >> after
        with SaiSession("t", prefix_group_id=False):
            create_task("d")

    upstream = {task.task_id: task.upstream_task_ids for task in dag.tasks}
    assert (upstream["s.hold"], upstream["s.a"]) == ({"before"}, {"before", "s.hold"})
    assert (upstream["s.release"], upstream["after"]) == ({"s.hold", "s.a", "s.c"}, {"s.a", "s.c"})
    assert upstream["d"] == {"t_hold"}
    assert (dag.get_task("s.hold").is_setup, dag.get_task("s.release").is_teardown) == (True, True)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [({"idle_timeout": 0}, "idle_timeout"), ({"machine_id": []}, "machine_id"), ({}, "no tasks")],
)
def test_invalid_session_is_rejected_at_parse_time(arguments, expected_message):
    with (
        pytest.raises(SaiInvalidRequestError, match=expected_message),
        DAG("invalid"),
        SaiSession("s", **arguments),
    ):
        pass
