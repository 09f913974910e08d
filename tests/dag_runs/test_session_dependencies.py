"""A ``SaiSession`` that depends on Sai tasks outside it, or locks its machine on demand."""

import pytest
from airflow.sdk import DAG, task, task_group
from airflow.sdk._shared import secrets_masker

from airflow_provider_sai import SaiInvalidRequestError, SaiSession, SaiStructuredTaskOperator
from tests.dag_runs.helpers import create_task, list_lock_keys

pytestmark = pytest.mark.sai(machines=["m1", "m2"], turn_duration=0)

SECRET = "hunter2-canary"
# queue_timeout turns a deadlock into a task failure.
DEFAULT_ARGS = {"machine_id": "{{ 'm1' }}", "queue_timeout": 15}


def list_sessions(sai):
    """Return each session's messages, in the order of the turns."""
    sessions = {}
    for turn in sai.turns:
        sessions.setdefault(turn.session_id, []).append(turn.message)
    return list(sessions.values())


def test_branch_into_session_runs_its_tasks_in_one_session_and_redacts_its_secret(sai, run_dag):
    sai.script(when="export", output=f"It was {SECRET}.")
    with DAG("branch") as dag:
        with SaiSession("portal", machine_id="m1") as portal:
            sign_in = SaiStructuredTaskOperator(
                task_id="sign_in", message="{{code}}", secret_inputs={"code": SECRET}
            )
            # dag.test() runs all tasks in one process, with one masker.
            sign_in >> task(secrets_masker.reset_secrets_masker)() >> create_task("export")
        task.branch(lambda: "portal.sign_in", task_id="choose")() >> portal

    run = run_dag(dag)

    assert (list_sessions(sai), list_lock_keys()) == ([[SECRET, "export"]], [])
    assert run["portal.export"].output == "It was ***."


@pytest.mark.slow
def test_skipped_session_locks_no_machine(sai, run_dag):
    with DAG("skipped") as dag:
        with SaiSession("portal", machine_id="m1") as portal:
            create_task("work")
        task.branch(lambda: None, task_id="choose")() >> portal

    assert (run_dag(dag).state, sai.count("new-session"), list_lock_keys()) == ("success", 0, [])


@pytest.mark.long
def test_mapped_session_locks_machine_of_its_map_index_on_demand(sai, run_dag):
    @task_group
    def visit(machine_id):
        with SaiSession("portal", machine_id=machine_id):
            create_task("sign_in", trigger_rule="none_failed") >> create_task("export")

    with DAG("mapped") as dag:
        visit.expand(machine_id=task(lambda: ["m1", "m2"], task_id="list_machines")())

    run = run_dag(dag)

    assert [export.xcoms["sai_machine_id"] for export in run.mapped("visit.portal.export")] == ["m1", "m2"]
    assert (list_sessions(sai), list_lock_keys()) == ([["sign_in", "export"]] * 2, [])


def add_indirect_upstream_task():
    with SaiSession("portal"):
        export = create_task("sign_in") >> create_task("export")
    (
        task(lambda: None, task_id="before")()
        >> create_task("outside")
        >> task(lambda: None, task_id="after")()
        >> export
    )


def add_upstream_session():
    with SaiSession("portal"):
        export = create_task("sign_in") >> create_task("export")
    with SaiSession("other") as other:
        (first := create_task("first")) >> create_task("second")
    task(lambda: None, task_id="before")() >> other
    first >> export


def add_task_between():
    with SaiSession("portal"):
        sign_in, export = create_task("sign_in"), create_task("export")
    sign_in >> create_task("between") >> export


def add_session_between():
    with SaiSession("portal"):
        sign_in, export = create_task("sign_in"), create_task("export")
    with SaiSession("other") as other:
        create_task("between")
    sign_in >> other >> export


def add_nested_session():
    with SaiSession("portal"):
        with SaiSession("nested") as nested:
            create_task("between")
        create_task("sign_in") >> nested >> create_task("export")


def add_task_between_on_other_machine():
    with SaiSession("portal"):
        sign_in, export = create_task("sign_in"), create_task("export")
    sign_in >> create_task("between", machine_id=["m1", "m2"]) >> export


@pytest.mark.slow
@pytest.mark.parametrize(
    ("add_tasks", "expected_sessions"),
    [
        (add_indirect_upstream_task, [["outside"], ["sign_in", "export"]]),
        (add_upstream_session, [["first", "second"], ["sign_in", "export"]]),
        (add_task_between, [["sign_in", "between", "export"]]),
        (add_session_between, [["sign_in", "between", "export"]]),
        (add_nested_session, [["sign_in", "between", "export"]]),
        (add_task_between_on_other_machine, [["sign_in", "export"], ["between"]]),
    ],
)
def test_session_that_depends_on_outside_task_runs(sai, run_dag, add_tasks, expected_sessions):
    with DAG(add_tasks.__name__, default_args=DEFAULT_ARGS) as dag:
        add_tasks()

    run = run_dag(dag)

    assert (run.errors, list_sessions(sai), list_lock_keys()) == ({}, expected_sessions, [])


def create_mutual_sessions(first_machine_id, second_machine_id):
    with DAG("mutual", default_args=DEFAULT_ARGS) as dag:
        tasks = []
        for name, machine_id in (("one", first_machine_id), ("two", second_machine_id)):
            with SaiSession(name, machine_id=machine_id, default_args={"machine_id": machine_id}):
                tasks.append(pair := (create_task("sign_in"), create_task("export")))
                pair[0] >> pair[1]
        tasks[0][0] >> tasks[1][1]
        tasks[1][0] >> tasks[0][1]
    return dag


def test_mutually_dependent_sessions_on_one_machine_fail_to_import(run_dag):
    with pytest.raises(SaiInvalidRequestError, match="'one' and 'two' depend on each other"):
        run_dag(create_mutual_sessions("m1", "m1"))


@pytest.mark.slow
def test_mutually_dependent_sessions_on_two_machines_run(sai, run_dag):
    run = run_dag(create_mutual_sessions("{{ 'm1' }}", "{{ 'm2' }}"))

    assert (run.errors, list_sessions(sai)) == ({}, [["sign_in", "export"]] * 2)


@pytest.mark.slow
def test_mutually_dependent_sessions_that_render_one_machine_fail_without_waiting(sai, run_dag):
    [error] = run_dag(create_mutual_sessions("{{ 'm1' }}", "{{ 'm1' }}")).errors.values()

    assert (error.reason, "depend on each other" in str(error)) == ("invalid_request", True)
    assert (list_sessions(sai), list_lock_keys()) == ([["sign_in"]], [])


@pytest.mark.slow
def test_first_task_with_one_success_does_not_wait_for_its_other_upstream_task(sai, run_dag):
    with DAG("one_success", default_args=DEFAULT_ARGS) as dag:
        with SaiSession("portal") as portal:
            create_task("work", trigger_rule="one_success")
        start = task(lambda: None, task_id="start")()
        late = start >> task(lambda: None, task_id="delay")() >> create_task("late")
        [start, late] >> portal

    assert (run_dag(dag).errors, list_sessions(sai)) == ({}, [["work"], ["late"]])
