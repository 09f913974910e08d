"""
``SaiSession``: a task group that locks one machine and one Sai session for its tasks.

The imports inside functions keep the client and the state machine from loading when a Dag is parsed.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self

from airflow.sdk import BaseOperator, Context, TaskGroup, XComArg
from airflow.sdk.exceptions import XComNotFound

from airflow_provider_sai._airflow import runtime
from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.operators import session_graph
from airflow_provider_sai.operators.arguments import validate_at_parse_time
from airflow_provider_sai.operators.base import BaseSaiTask
from airflow_provider_sai.operators.session_graph import Task, get_mapped_group_id

if TYPE_CHECKING:
    from airflow_provider_sai.coordination.store import TaskRef
    from airflow_provider_sai.execution.settings import SessionContext, SessionLockSettings, TaskSettings

HOLD_TASK_ID, RELEASE_TASK_ID = "hold", "release"


class SaiSession(TaskGroup):
    """
    Locks a computer from before its first task until after its last, so that no other task uses it meanwhile.

    Its Sai tasks run on that computer, one at a time, in one Sai session. It adds the setup task ``hold``,
    which waits in the queue, and the teardown task ``release``. Use it in a ``with`` block.

    Branches and trigger rules work as in a ``TaskGroup``. Where ``hold`` would change their result, it does
    nothing, and the first Sai task that runs locks the computer instead.

    :param machine_id: A computer's id, or a list from which the first available one is locked. Templated.
    :param sai_conn_id: The connection of ``hold``, and the default for the group's tasks. Templated.
    :param idle_timeout: The lock expires when no Sai task has used it for this long. Seconds or a timedelta.
    :param queue_timeout: The maximum time to wait for a computer.
    :param priority_weight: The session's priority in the queue.
    :param kwargs: The arguments of ``TaskGroup``.
    """

    def __init__(
        self,
        group_id: str,
        *,
        machine_id: str | Sequence[str] | XComArg | None = None,
        sai_conn_id: str | None = None,
        idle_timeout: float | timedelta = timedelta(minutes=30),
        queue_timeout: float | timedelta | None = None,
        priority_weight: int | None = None,
        default_args: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        connection = {} if sai_conn_id is None else {"sai_conn_id": sai_conn_id}
        kwargs["default_args"] = {**(default_args or {}), **connection}
        super().__init__(group_id, **kwargs)
        hold_arguments: dict[str, Any] = {
            "machine_id": machine_id,
            "queue_timeout": queue_timeout,
            "priority_weight": priority_weight,
        }
        # With prefix_group_id=False, two sessions would otherwise have the same task ids.
        prefix = "" if self.prefix_group_id else f"{group_id}_"
        parents: dict[str, Any] = {"task_group": self, "dag": self.dag}
        hold = SaiHoldOperator(
            task_id=prefix + HOLD_TASK_ID,
            idle_timeout=idle_timeout,
            **{name: value for name, value in hold_arguments.items() if value is not None},
            **parents,
        )
        release = SaiReleaseOperator(task_id=prefix + RELEASE_TASK_ID, hold_task_id=hold.task_id, **parents)
        hold.release_task_id = release.as_teardown(setups=hold).task_id

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        super().__exit__(error_type, error, traceback)  # type: ignore[no-untyped-call]
        if error_type is not None:
            return
        if next(iter(self), None) is None:
            raise SaiInvalidRequestError(f"SaiSession {self.group_id!r} has no tasks. Add one, or remove it.")
        hold = next(iter(self.children.values()))
        session_graph.connect_sessions(hold)

    def __iter__(self) -> Iterator[Any]:
        # Airflow finds a group's roots and leaves by iteration. If it saw hold and release, an edge to the
        # group would attach to those two, and change the result of the other tasks' trigger rules.
        return itertools.islice(super().__iter__(), 2, None)  # type: ignore[no-untyped-call]


class SaiHoldOperator(BaseSaiTask):
    """The setup task of a ``SaiSession``. It acquires the lock, and returns the machine and session ids."""

    template_fields: Sequence[str] = ("sai_conn_id", "machine_id")
    operator_extra_links: Any = ()
    release_task_id: str
    #: See ``session_graph.connect_sessions``.
    locks_on_demand = False

    def __init__(
        self,
        *,
        idle_timeout: float | timedelta,
        machine_id: str | Sequence[str] | XComArg | None = None,
        sai_conn_id: str = "sai_default",
        deferrable: bool = True,
        poll_interval: float | timedelta = 3,
        queue_timeout: float | timedelta = timedelta(hours=24),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        #: The upstream and downstream task id of each edge that ``connect_sessions`` added.
        self.added_edges: list[tuple[str, str]] = []
        self.idle_timeout = idle_timeout
        self.machine_id = machine_id
        self.sai_conn_id = sai_conn_id
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self.queue_timeout = queue_timeout
        validate_at_parse_time(self.task_id, vars(self), self.template_fields, None)

    def prepare_template(self) -> None:
        # Airflow calls this after the Dag file has run. Without it, edges that are added after the "with"
        # block would be ignored, and hold could lock a machine before its session's upstream tasks have run.
        session_graph.connect_sessions(self)
        session_graph.validate_no_deadlock(self)

    def build_settings(self, context: Context, arguments: Mapping[str, Any]) -> TaskSettings:
        from airflow_provider_sai.execution.settings import SessionLockSettings

        if self.render_error:
            raise self.render_error
        return SessionLockSettings(
            **{name: arguments[name] for name in ("idle_timeout", "poll_interval", "queue_timeout")},
            machine_ids=arguments["machine_id"] or [],
            load_sessions=build_session_loader(self, context),
        )

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        if not self.locks_on_demand:
            return super().execute_complete(context, event)
        self.log.info("The machine is locked by the session's first Sai task that runs, not by this task.")
        return None


class SaiReleaseOperator(BaseOperator):
    """The teardown task of a ``SaiSession``. It releases the lock, whatever the states of the other tasks."""

    ui_color = BaseSaiTask.ui_color

    def __init__(self, *, hold_task_id: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.hold_task_id = hold_task_id

    def execute(self, context: Context) -> None:
        from airflow_provider_sai._airflow import database
        from airflow_provider_sai.coordination.lock_manager import LockManager
        from airflow_provider_sai.coordination.store import CoordinationStore
        from airflow_provider_sai.execution.session_lock import release_session_lock
        from airflow_provider_sai.utils.concurrency import run_in_background

        hold_task = database.build_task_ref(context["ti"]).model_copy(update={"task_id": self.hold_task_id})
        locks = LockManager(CoordinationStore(database))
        if run_in_background(release_session_lock(locks, hold_task)).result():
            self.log.info("The session's machine is released.")
        else:
            self.log.warning(
                "Airflow's database is unreachable. Orphan cleanup will delete the session lock."
            )


def build_session_loader(operator: Task, context: Context) -> Callable[[], SessionContext] | None:
    """Return a function that loads the sessions that affect a running task, or None if its Dag has none."""
    if not (operator.has_dag() and session_graph.list_holds(operator.dag.tasks)):
        return None
    return cache(partial(_load_sessions, operator.dag.get_task(operator.task_id), context))


def _load_sessions(task: Task, context: Context) -> SessionContext:
    from airflow_provider_sai.execution.settings import DependentSession, OwnSession, SessionContext

    dependents = [
        DependentSession(hold=_build_task_ref(other, context), can_share_lock=can_share_lock)
        for other, can_share_lock in session_graph.find_dependent_sessions(task)
        # From outside a mapped task group, no single map index is this task's session.
        if get_mapped_group_id(other) in (None, get_mapped_group_id(task))
    ]
    if (hold := session_graph.find_hold(task)) is None:
        return SessionContext(None, dependents)
    upstream_lock_ids = {
        other.task_id: _read_lock_ids(other, context)
        for other in task.get_flat_relatives(upstream=True)
        if session_graph.is_machine_task(other) and session_graph.find_hold(other) is hold
    }
    own_session = OwnSession(
        hold=_build_task_ref(hold, context),
        release=_build_task_ref(hold.dag.get_task(hold.release_task_id), context),
        can_acquire=task is hold or hold.locks_on_demand,
        has_parallel_tasks=task is not hold and session_graph.has_parallel_tasks(task, hold),
        upstream_lock_ids=upstream_lock_ids,
        load_settings=partial(_load_hold_settings, hold, context),
        find_unfinished_prerequisites=partial(_find_unfinished_prerequisites, task, hold, context),
    )
    return SessionContext(own_session, dependents)


def _build_task_ref(task: Task, context: Context) -> TaskRef:
    """In a mapped task group, the reference has the running task's map index."""
    from airflow_provider_sai._airflow import database

    running_task = database.build_task_ref(context["ti"])
    map_index = running_task.map_index if get_mapped_group_id(task) else -1
    return running_task.model_copy(update={"task_id": task.task_id, "map_index": map_index})


def _read_lock_ids(task: Task, context: Context) -> set[str]:
    from airflow_provider_sai.execution.session_lock import SESSION_LOCK_XCOM

    try:
        # Unlike ti.xcom_pull, this selects the relevant map indexes inside a mapped task group.
        value = XComArg(task, SESSION_LOCK_XCOM).resolve(context)
    except XComNotFound:
        return set()
    return {value} if isinstance(value, str) else set(filter(None, value or ()))


def _load_hold_settings(hold: Task, context: Context) -> SessionLockSettings:
    from airflow_provider_sai.execution.settings import SessionLockSettings

    rendered_hold, hold_context = hold.prepare_for_execution(), context.copy()
    rendered_hold.render_template_fields(hold_context)
    settings = rendered_hold.resolve_settings(hold_context, {})
    if not isinstance(settings, SessionLockSettings):
        raise settings.validation_error
    return settings


def _find_unfinished_prerequisites(task: Task, hold: Task, context: Context) -> list[str]:
    from airflow_provider_sai.coordination.store import ENDED_STATES

    ti: Any = context["ti"]
    group_id, prerequisites = get_mapped_group_id(hold), session_graph.find_prerequisites(task, hold)
    task_ids = {other.task_id for other in prerequisites}
    same_index_ids = {
        other.task_id for other in prerequisites if group_id and get_mapped_group_id(other) == group_id
    }
    states = {
        **runtime.read_task_states(ti, task_ids - same_index_ids, None),
        # Until a mapped task is expanded, its only instance has the map index -1.
        **runtime.read_task_states(ti, same_index_ids, -1),
        **runtime.read_task_states(ti, same_index_ids, ti.map_index),
    }
    return sorted(task_id for task_id, state in states.items() if state not in ENDED_STATES - {"restarting"})
