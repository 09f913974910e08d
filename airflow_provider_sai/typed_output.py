"""
The XCom of a task with ``return_model=True``. It is stored as JSON, and deserialized to the typed object.

Airflow's serializer would dump the object, which loses aliases, masks a ``SecretStr``, and derives the class
path from the Dag file. This class stores Sai's JSON and the task's ids, and reads the type from that task.
Every task process imports this module, and stored XComs contain the class path.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

from airflow.sdk import get_current_context

_producers: list[Any] = []


class TypedOutput(Sequence[Any]):
    """A sequence, so that Airflow can count the items when a later task maps over them."""

    __version__: ClassVar[int] = 1

    def __init__(self, dag_id: str, task_id: str, value: Any) -> None:
        self.dag_id, self.task_id, self.value = dag_id, task_id, value

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, index: Any) -> Any:
        return self.value[index]

    def serialize(self) -> dict[str, Any]:
        return dict(vars(self))

    @staticmethod
    def deserialize(data: dict[str, Any], version: int) -> Any:
        """A task of another Dag can't resolve the type, and gets the plain JSON."""
        from airflow_provider_sai.schema import build_output_schema

        source = find_output_type(data["dag_id"], data["task_id"])
        return data["value"] if source is None else build_output_schema(source).build_object(data["value"])


def add_producer(task: Any) -> None:
    """Called during Dag parsing, which precedes any XCom read in a task process."""
    _producers.append(task)


def find_output_type(dag_id: str, task_id: str) -> Any:
    """``airflow dags test`` parses a file twice, each time with new classes. Prefer the running Dag's."""
    tasks = [task for task in _producers if (task.dag_id, task.task_id) == (dag_id, task_id)]
    with suppress(RuntimeError):  # No task is running.
        tasks += [task for task in tasks if task.dag is get_current_context()["dag"]]
    return getattr(tasks[-1], "partial_kwargs", vars(tasks[-1])).get("output_schema") if tasks else None
