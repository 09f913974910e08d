"""
The edges and dependencies of a ``SaiSession``, which is identified by its ``hold`` task.

A session deadlocks if it keeps its machine locked while it waits for a task that needs that machine.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from airflow.sdk import TriggerRule

from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.client.values import split_ids
from airflow_provider_sai.operators.base import BaseSaiTask

#: An operator, mapped or not.
type Task = Any


def is_hold(task: Task) -> bool:
    return isinstance(task, BaseSaiTask) and hasattr(task, "release_task_id")


def list_holds(tasks: Iterable[Task]) -> list[Task]:
    return [task for task in tasks if is_hold(task)]


def iter_enclosing_holds(task: Task) -> Iterator[Task]:
    """Yield the sessions that contain ``task``, innermost first."""
    group = task.task_group
    while group:
        # A session's hold is its first child.
        if is_hold(first_child := next(iter(group.children.values()), None)):
            yield first_child
        group = group.parent_group


def find_hold(task: Task) -> Task | None:
    return next(iter_enclosing_holds(task), None)


def get_session_tasks(hold: Task) -> dict[str, Task]:
    """Return the session's tasks by id, without any ``hold`` or ``release``."""
    return {task.task_id: task for task in hold.task_group}


def is_machine_task(task: Task) -> bool:
    """Whether ``task`` sends a message, and so needs a machine."""
    is_sai_task = issubclass(getattr(task, "operator_class", type(task)), BaseSaiTask)
    return is_sai_task and "machine_id" in task.template_fields and not is_hold(task)


def find_relative_ids(
    dag: Any, task_ids: Iterable[str], *, upstream: bool, excluded_id: str = ""
) -> set[str]:
    """Return all upstream or downstream task ids of ``task_ids``, on paths without ``excluded_id``."""
    relative_ids, pending_ids = {excluded_id}, list(task_ids)
    while pending_ids:
        new_ids = dag.task_dict[pending_ids.pop()].get_direct_relative_ids(upstream) - relative_ids
        relative_ids |= new_ids
        pending_ids += new_ids
    return relative_ids - {excluded_id}


def find_intermediate_ids(dag: Any, task_ids: Collection[str]) -> set[str]:
    """Return the ids of the tasks that are downstream of one of ``task_ids`` and upstream of another."""
    return find_relative_ids(dag, task_ids, upstream=True) & find_relative_ids(dag, task_ids, upstream=False)


def find_prerequisites(task: Task, hold: Task) -> list[Task]:
    """Return the tasks outside the session that must finish before ``task`` acquires the session lock."""
    dag, tasks = hold.dag, get_session_tasks(hold)
    own_upstream_ids = find_relative_ids(dag, [task.task_id], upstream=True)
    later_ids = tasks.keys() - own_upstream_ids - {task.task_id}
    required_ids = find_relative_ids(dag, later_ids, upstream=True, excluded_id=task.task_id)
    # A task that depends on the session can't finish before it.
    required_ids -= _find_session_relative_ids(dag, tasks, upstream=False)
    if task is hold:
        required_ids -= own_upstream_ids
    machine_ids = _get_literal_machine_ids(hold)
    prerequisites = [
        other
        for other in map(dag.task_dict.get, sorted(required_ids))
        if is_machine_task(other) and _can_overlap(machine_ids, _get_literal_machine_ids(other))
    ]
    # The upstream tasks of hold produce the XComs in the session's arguments.
    return prerequisites if task is hold else [*prerequisites, *hold.upstream_list]


def find_dependent_sessions(task: Task) -> list[tuple[Task, bool]]:
    """
    Return the sessions that may lock a machine and then wait for ``task``, or for the session that it is in.

    Each is paired with whether its lock can be shared. Two sessions that partially overlap must not share a
    lock, because they may have signed in as different users.
    """
    own_hold = find_hold(task)
    task_ids = set(get_session_tasks(own_hold)) if own_hold else {task.task_id}
    downstream_holds = _find_enclosing_holds(task.dag, find_relative_ids(task.dag, task_ids, upstream=False))
    upstream_holds = _find_enclosing_holds(
        task.dag, _find_session_relative_ids(task.dag, task_ids, upstream=True)
    )
    outer_holds = {hold.task_id: hold for hold in iter_enclosing_holds(task)}
    candidates = outer_holds | {
        task_id: hold for task_id, hold in downstream_holds.items() if task_id in upstream_holds
    }
    return [
        (hold, own_hold is None or _is_contained(own_hold, hold))
        for hold in candidates.values()
        if not (own_hold and _is_contained(hold, own_hold))
    ]


def has_parallel_tasks(task: Task, hold: Task) -> bool:
    """Whether another Sai task instance of the session can run at the same time as ``task``."""
    ordered_ids = {
        *find_relative_ids(task.dag, [task.task_id], upstream=True),
        *find_relative_ids(task.dag, [task.task_id], upstream=False),
    }
    machine_task_ids = {other.task_id for other in hold.task_group if is_machine_task(other)}
    is_mapped = task.is_mapped or get_mapped_group_id(task) != get_mapped_group_id(hold)
    return is_mapped or machine_task_ids - ordered_ids != {task.task_id}


def get_mapped_group_id(task: Task) -> str | None:
    return next((group.group_id for group in task.iter_mapped_task_groups()), None)


def validate_no_deadlock(hold: Task) -> None:
    """Reject two sessions that depend on each other and name the same single machine."""
    if len(machine_ids := _get_literal_machine_ids(hold)) != 1:
        return
    dag, task_ids = hold.dag, get_session_tasks(hold)
    upstream_holds = _find_enclosing_holds(dag, find_relative_ids(dag, task_ids, upstream=True))
    downstream_holds = _find_enclosing_holds(dag, find_relative_ids(dag, task_ids, upstream=False))
    for task_id in sorted(upstream_holds.keys() & downstream_holds.keys()):
        other = upstream_holds[task_id]
        is_contained = _is_contained(hold, other) or _is_contained(other, hold)
        if _get_literal_machine_ids(other) == machine_ids and not is_contained:
            raise SaiInvalidRequestError(
                f"The SaiSessions {hold.task_group.group_id!r} and {other.task_group.group_id!r} depend on "
                f"each other, and both need machine_id={min(machine_ids)!r}, so neither could finish. "
                "Merge them, run one after the other, or give them different machines."
            )


def _find_enclosing_holds(dag: Any, task_ids: Iterable[str]) -> dict[str, Task]:
    return {
        hold.task_id: hold for task_id in task_ids for hold in iter_enclosing_holds(dag.task_dict[task_id])
    }


def _find_session_relative_ids(dag: Any, task_ids: Iterable[str], *, upstream: bool) -> set[str]:
    """Return ``task_ids`` and their upstream or downstream tasks, with each session as a single node."""
    relative_ids, new_ids = set[str](), set(task_ids)
    while new_ids:
        new_ids = (new_ids | find_relative_ids(dag, new_ids, upstream=upstream)) - relative_ids
        relative_ids |= new_ids
        holds = _find_enclosing_holds(dag, new_ids).values()
        new_ids = {task_id for hold in holds for task_id in get_session_tasks(hold)} - relative_ids
    return relative_ids


def _is_contained(inner: Task, outer: Task) -> bool:
    """Whether the session ``inner`` is ``outer``, is nested in it, or runs between two of its tasks."""
    if any(hold is outer for hold in iter_enclosing_holds(inner)):
        return True
    inner_ids, outer_ids = get_session_tasks(inner).keys(), get_session_tasks(outer).keys()
    is_between = inner_ids <= find_intermediate_ids(inner.dag, outer_ids)
    return is_between and outer_ids.isdisjoint(find_intermediate_ids(inner.dag, inner_ids))


def _get_literal_machine_ids(task: Task) -> set[str]:
    """Return an empty set if the machines are not known until run time."""
    task = find_hold(task) or task
    value = task.partial_kwargs.get("machine_id") if task.is_mapped else task.machine_id
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) and "{" not in item for item in items):
        return set()
    return {machine_id for item in items for machine_id in split_ids(item)}


def _can_overlap(first_ids: set[str], second_ids: set[str]) -> bool:
    return not (first_ids and second_ids and first_ids.isdisjoint(second_ids))


def connect_sessions(hold: Task) -> None:
    """
    Add the edges of the outermost session around ``hold`` and of all sessions in it, replacing earlier ones.

    The edges must not change any task's final state. An edge from ``hold`` counts in a task's trigger rule,
    and a branch skips a ``hold`` that it did not select, so ``hold`` runs first only if that has no effect.
    Otherwise the session locks on demand: ``hold`` does nothing, and the first Sai task acquires the lock.
    """
    *_, outermost = iter_enclosing_holds(hold)
    holds = list_holds(outermost.task_group.iter_tasks())
    holds.sort(key=lambda nested_hold: len(list(iter_enclosing_holds(nested_hold))))
    for nested_hold in holds:
        for upstream_id, downstream_id in nested_hold.added_edges:
            hold.dag.task_dict[upstream_id].downstream_task_ids.discard(downstream_id)
            hold.dag.task_dict[downstream_id].upstream_task_ids.discard(upstream_id)
        nested_hold.added_edges = []
    for nested_hold in holds:
        _connect_session(nested_hold)


def _connect_session(hold: Task) -> None:
    tasks, release = get_session_tasks(hold), hold.dag.task_dict[hold.release_task_id]
    roots = list(hold.task_group.get_roots())
    shared_upstream = _find_shared_upstream(hold, tasks, roots)
    hold.locks_on_demand = shared_upstream is None
    # A branch would skip a direct downstream release. Linked to a setup, release would extend its scope.
    awaited = {task_id: task for task_id, task in tasks.items() if not task.inherits_from_skipmixin}
    leaves = [task for task in awaited.values() if task.downstream_task_ids.isdisjoint(awaited)]
    if shared_upstream is not None:
        hold.is_setup, hold.is_teardown, hold.trigger_rule = True, False, TriggerRule.ALL_SUCCESS
        _add_edges(hold, shared_upstream, [hold])
        _add_edges(hold, [hold], roots)
        _add_edges(hold, leaves, [release])
        return
    hold.is_setup, hold.is_teardown, hold.trigger_rule = False, False, TriggerRule.ALL_SUCCESS
    groups = hold.iter_mapped_task_groups()
    if expansion_sources := [task for group in groups for task in group.iter_mapped_dependencies()]:
        _add_edges(hold, expansion_sources, [hold])
        # hold is a leaf here, so unless it is a teardown it fails the Dag run whenever a source fails.
        hold.as_teardown()
    # With no setup upstream, a teardown waits only for its direct upstream tasks.
    _add_edges(hold, [*leaves, *(task for task in awaited.values() if not task.is_setup)], [release])


def _find_shared_upstream(hold: Task, tasks: dict[str, Task], roots: list[Task]) -> list[Task] | None:
    """Return the upstream tasks for ``hold``, or None if the session must lock on demand."""
    if any(root.trigger_rule != TriggerRule.ALL_SUCCESS for root in roots):
        return None
    if any(task.trigger_rule == TriggerRule.ALWAYS for task in tasks.values()):
        return None
    upstream_ids = [root.upstream_task_ids - {hold.task_id} for root in roots]
    shared_ids = min(upstream_ids, key=len, default=set[str]())
    if not all(shared_ids <= ids for ids in upstream_ids):
        # No root is guaranteed to be ready once the common upstream tasks have finished.
        return None
    shared_upstream = [hold.dag.task_dict[task_id] for task_id in sorted(shared_ids)]
    if any(task.inherits_from_skipmixin for task in shared_upstream):
        return None
    if not shared_upstream:
        return []
    # If a setup task does not succeed, Airflow runs no task between it and its teardown.
    scope = [hold.dag.task_dict[task_id] for task_id in find_intermediate_ids(hold.dag, tasks) | tasks.keys()]
    return shared_upstream if all(_is_skipped_with_roots(task, tasks) for task in scope) else None


def _is_skipped_with_roots(task: Task, tasks: dict[str, Task]) -> bool:
    if task.is_teardown:
        setup_ids = {upstream.task_id for upstream in task.upstream_list if upstream.is_setup}
        return bool(setup_ids) and setup_ids <= tasks.keys()
    return bool(task.trigger_rule == TriggerRule.ALL_SUCCESS)


def _add_edges(hold: Task, upstream_tasks: list[Task], downstream_tasks: list[Task]) -> None:
    for task in downstream_tasks:
        existing_ids = set(task.upstream_task_ids)
        task.set_upstream(upstream_tasks)
        hold.added_edges += [(task_id, task.task_id) for task_id in task.upstream_task_ids - existing_ids]
