"""
Differential tests: a Dag has the same task states with a ``SaiSession`` as with a ``TaskGroup``.

Airflow's scheduling and branch operators run. Other tasks are set to the state that ends their ``task_id``.
"""

import datetime
import itertools

import pytest
from airflow.providers.standard.operators.datetime import BranchDateTimeOperator
from airflow.providers.standard.operators.python import BranchPythonOperator, ShortCircuitOperator
from airflow.sdk import DAG, BaseOperator, TaskGroup, TriggerRule, task, task_group
from airflow.sdk.definitions import dag as dag_module
from airflow.utils.state import TaskInstanceState

from airflow_provider_sai import SaiSession, SaiStructuredTaskOperator

RULES = [rule.value for rule in TriggerRule if rule is not TriggerRule.ALL_DONE_SETUP_SUCCESS]
STATES = ("success", "failed", "skipped")
DAG_IDS = (f"differential_{number}" for number in itertools.count())


def create_task(task_id, trigger_rule="all_success", **arguments):
    """Create a task that succeeds, unless ``task_id`` ends with the name of another state."""
    return SaiStructuredTaskOperator(task_id=task_id, message="Work", trigger_rule=trigger_rule, **arguments)


def create_branch(choice, task_id="branch"):
    return BranchPythonOperator(task_id=task_id, python_callable=lambda: choice)


@pytest.fixture
def assert_same_states(run_dag, monkeypatch):
    """Return a function that runs ``add_tasks`` with both group classes and returns the equal task states."""
    run_task, violations = dag_module._run_task, []

    def set_state(*, ti, task, **options):
        if task.inherits_from_skipmixin or task.task_id == "items":
            return run_task(ti=ti, task=task, **options)
        violations.extend(find_lock_violations(ti, task))
        ti.set_state(
            TaskInstanceState(next((state for state in STATES if task.task_id.endswith(state)), "success"))
        )
        return None

    def get_states(add_tasks, group_class):
        with DAG(next(DAG_IDS)) as dag:
            add_tasks(group_class)
        dag.validate()
        run = run_dag(dag)
        return {"run": run.state} | {
            name: state
            for name, state in run.states.items()
            if not name.partition("[")[0].endswith(("hold", "release"))
        }

    def compare_states(add_tasks):
        expected = get_states(add_tasks, TaskGroup)
        assert (get_states(add_tasks, SaiSession), violations) == (expected, [])
        return expected

    monkeypatch.setattr(dag_module, "_run_task", set_state)
    # dag.test() sleeps for a second after each pass that schedules no task.
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    return compare_states


def find_lock_violations(ti, task):
    """Yield a violation if ``task`` runs while its session lock is neither held nor acquirable on demand."""
    if not isinstance(group := task.task_group, SaiSession) or not isinstance(
        task, SaiStructuredTaskOperator
    ):
        return
    lock_task, release_task, *_ = group.children.values()
    states = {
        other.task_id: other.state
        for other in ti.get_dagrun().get_task_instances()
        if other.map_index == ti.map_index
    }
    valid_lock_task_states = (
        ("success", "scheduled") if getattr(lock_task, "locks_on_demand", False) else ("success",)
    )
    if states[lock_task.task_id] not in valid_lock_task_states or states[release_task.task_id] is not None:
        yield task.task_id, states[lock_task.task_id], states[release_task.task_id]


@pytest.mark.parametrize(
    "choice",
    [
        "portal.work",
        *(
            pytest.param(choice, marks=pytest.mark.slow)
            for choice in ("portal", ["portal.work", "other"], "portal.second", "other", None)
        ),
    ],
    ids=str,
)
def test_branch_selects_same_tasks_as_with_task_group(assert_same_states, choice):
    def add_tasks(group_class):
        with group_class("portal") as portal:
            [create_task("work"), create_task("second")] >> create_task("join", "none_failed")
        create_branch(choice) >> [portal, other := create_task("other")]
        [portal, other] >> create_task("end", "none_failed_min_one_success")

    is_chosen = choice in ("portal.work", "portal", ["portal.work", "other"])
    assert assert_same_states(add_tasks)["portal.work"] == ("success" if is_chosen else "skipped")


def test_first_task_accepts_none_failed_min_one_success(assert_same_states):
    def add_tasks(group_class):
        upstream = [create_task("success"), create_task("skipped")]
        with group_class("portal"):
            upstream >> create_task("work", "none_failed_min_one_success")

    assert assert_same_states(add_tasks)["portal.work"] == "success"


@pytest.mark.slow
@pytest.mark.parametrize(
    "upstream_states", [*itertools.combinations_with_replacement(STATES, 2), ()], ids=str
)
def test_trigger_rules_on_first_tasks_match_task_group(assert_same_states, upstream_states):
    def add_tasks(group_class):
        upstream = [create_task(f"upstream_{index}_{state}") for index, state in enumerate(upstream_states)]
        for rule in RULES:
            with group_class(f"{rule}_group") as group:
                create_task("first", rule) >> create_task("last")
            upstream >> group

    assert_same_states(add_tasks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("upstream_state", "first_state"),
    [*((state, "success") for state in STATES), ("success", "failed"), ("success", "skipped")],
)
def test_trigger_rules_on_inner_last_and_downstream_tasks_match_task_group(
    assert_same_states, upstream_state, first_state
):
    def add_tasks(group_class):
        upstream = create_task(upstream_state)
        with group_class("plain") as plain:
            create_task(first_state)
        upstream >> plain >> [create_task(f"{rule}_after", rule) for rule in RULES]
        for rule in RULES:
            with group_class(f"{rule}_group") as group:
                create_task(first_state) >> create_task("inner", rule) >> create_task("last", rule)
            upstream >> group

    assert_same_states(add_tasks)


def create_short_circuit_builder(ignores_rules):
    def add_tasks(group_class):
        check = ShortCircuitOperator(
            task_id="check", python_callable=bool, ignore_downstream_trigger_rules=ignores_rules
        )
        with group_class("direct") as direct:
            create_task("first") >> create_task("last", "all_done")
        with group_class("indirect") as indirect:
            create_task("first") >> create_task("last")
        with group_class("partial"):
            [create_task("unchecked"), check >> create_task("checked")] >> create_task("last", "none_failed")
        check >> direct >> create_task("between", "all_done") >> indirect

    return add_tasks


def add_branch_edge_inside_block(group_class):
    branch = create_branch("portal.work")
    with group_class("portal"):
        branch >> create_task("work")


def add_branch_edge_after_block(group_class):
    with group_class("portal"):
        work = create_task("work")
    create_branch(None) >> work


def add_branch_through_xcom_arg(group_class):
    choice = task.branch(lambda: "portal.work", task_id="choose")()
    with group_class("portal"):
        create_task("work", inputs=choice)


def add_datetime_branch(group_class):
    with group_class("portal") as portal:
        create_task("work")
    BranchDateTimeOperator(
        task_id="branch",
        follow_task_ids_if_true="portal.work",
        follow_task_ids_if_false="other",
        target_lower=datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC),
        target_upper=None,
    ) >> [portal, create_task("other")]


def add_branch_into_nested_groups(group_class):
    with TaskGroup("plain") as plain, group_class("outer"):
        with group_class("inner") as inner:
            create_task("work")
        inner >> create_task("last")
        create_task("second")
    create_branch("plain.outer.inner.work") >> plain >> create_task("end", "one_success")


def add_inner_branch_that_selects_no_task(group_class):
    with group_class("portal"):
        create_task("first", "all_done") >> create_branch(None) >> create_task("work")
        create_task("a") >> create_task("b") >> create_task("c") >> create_task("d")


def add_branch_as_last_task(group_class):
    with group_class("portal") as portal:
        create_branch("after")
        create_task("a") >> create_task("b") >> create_task("c")
    portal.children["portal.branch"] >> [create_task("after"), create_task("other")]


def add_inner_edges_after_block(group_class):
    with group_class("portal") as portal:
        first, last = create_task("failed"), create_task("last", "one_failed")
    first >> last
    create_task("before") >> portal >> create_task("after")


def add_failure_parallel_to_running_task(group_class):
    with group_class("portal"):
        long_chain = create_task("a", "all_done") >> create_task("b") >> create_task("c") >> create_task("d")
        [create_task("failed"), long_chain] >> create_task("last")


def add_outside_task_between_inner_tasks(group_class):
    with group_class("portal"):
        first, last = create_task("first"), create_task("last")
    create_task("skipped") >> first >> create_task("between", "all_done") >> last


def add_teardowns(group_class):
    upstream = create_task("failed")
    with group_class("paired") as paired:
        sign_in = create_task("sign_in")
        sign_in >> create_task("work") >> create_task("sign_out").as_teardown(setups=sign_in)
    with group_class("unpaired") as unpaired:
        create_task("work") >> create_task("sign_out").as_teardown()
    upstream >> [paired, unpaired]


def create_mapped_group_builder(source_task_id, end_rule):
    def add_tasks(group_class):
        @task_group
        def row(item):
            branch = task.branch(lambda item: item and "row.portal.work", task_id="choose")(item)
            with group_class("portal") as portal:
                create_task("work") >> create_task("last")
            with group_class("plain") as plain:
                create_task("work")
            branch >> portal >> plain

        items = task(lambda: [True, None], task_id=source_task_id)()
        row.expand(item=items) >> create_task("end", end_rule)

    return add_tasks


@pytest.mark.slow
@pytest.mark.parametrize(
    "add_tasks",
    [
        pytest.param(create_short_circuit_builder(True), id="short_circuit_ignores_rules"),
        pytest.param(create_short_circuit_builder(False), id="short_circuit_respects_rules"),
        add_branch_edge_inside_block,
        add_branch_edge_after_block,
        add_branch_through_xcom_arg,
        add_datetime_branch,
        add_branch_into_nested_groups,
        add_inner_branch_that_selects_no_task,
        add_branch_as_last_task,
        add_inner_edges_after_block,
        add_failure_parallel_to_running_task,
        add_outside_task_between_inner_tasks,
        add_teardowns,
        pytest.param(create_mapped_group_builder("items", "none_failed"), id="mapped_group"),
        pytest.param(create_mapped_group_builder("failed", "all_done"), id="mapped_group_whose_source_fails"),
    ],
)
def test_task_states_match_task_group_for_dag_structure(assert_same_states, add_tasks):
    assert_same_states(add_tasks)


@pytest.mark.usefixtures("run_dag")
def test_session_does_not_lock_before_any_first_task_can_run():
    with DAG("late") as dag, SaiSession("portal"):
        first, second = create_task("first"), create_task("second")
    BaseOperator(task_id="one", dag=dag) >> first
    BaseOperator(task_id="other", dag=dag) >> second

    dag.resolve_template_files()

    lock_task = dag.get_task("portal.hold")
    assert (lock_task.downstream_task_ids, lock_task.locks_on_demand) == ({"portal.release"}, True)
