"""Result types of ``run_dag``."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TaskResult:
    """The state of a task instance after its last try."""

    task_id: str
    map_index: int
    state: str | None
    tries: int
    error: BaseException | None
    xcoms: dict[str, Any] = field(repr=False)

    @property
    def output(self) -> Any:
        return self.xcoms.get("return_value")


@dataclass(frozen=True, repr=False)
class DagResult:
    """A finished run. ``run["task_id"]`` is one task, and ``run.mapped("task_id")`` a mapped one."""

    state: str
    tasks: list[TaskResult]
    #: The URI of each asset event.
    assets: list[str]

    def __getitem__(self, task_id: str) -> TaskResult:
        first_instance, *_ = self._get_instances(task_id)
        if first_instance.map_index >= 0:
            raise KeyError(f"task_id={task_id!r} is mapped. Use mapped({task_id!r}).")
        return first_instance

    def mapped(self, task_id: str) -> list[TaskResult]:
        """Return the instances of the mapped task ``task_id``, ordered by map index."""
        return [task for task in self._get_instances(task_id) if task.map_index >= 0]

    @property
    def succeeded(self) -> bool:
        """True if ``state`` is ``success``. A failed ``assert run.succeeded`` prints the task errors."""
        return self.state == "success"

    @property
    def states(self) -> dict[str, str | None]:
        """Task states, keyed by ``task_id`` or ``task_id[map_index]``."""
        return {_format_instance_name(task): task.state for task in self.tasks}

    @property
    def errors(self) -> dict[str, BaseException]:
        return {_format_instance_name(task): task.error for task in self.tasks if task.error}

    def __repr__(self) -> str:
        return f"<run {self.state}: {self.errors or self.states}>"

    def _get_instances(self, task_id: str) -> list[TaskResult]:
        if instances := [task for task in self.tasks if task.task_id == task_id]:
            return instances
        task_ids = ", ".join(dict.fromkeys(task.task_id for task in self.tasks))
        raise KeyError(f"{task_id=} is not in the Dag run. Available task ids: {task_ids}.")


def _format_instance_name(task: TaskResult) -> str:
    return task.task_id if task.map_index < 0 else f"{task.task_id}[{task.map_index}]"
