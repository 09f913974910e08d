"""
The state that all Airflow processes share. Each entry is a Variable with ids and timestamps.

Listing keys costs one request, and reading a value costs one more. So the keys contain the data that is
needed most often.
"""

import asyncio
import enum
import functools
import logging
import os
from collections.abc import Awaitable, Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from pydantic import BaseModel, ValidationError

from airflow_provider_sai import migrations
from airflow_provider_sai.utils.stored import StoredModel, hash_name
from airflow_provider_sai.utils.text import format_log_line

#: Includes the format version.
KEY_PREFIX = "sai/v1/line/"
DEFAULT_DESCRIPTION = (
    "Temporary state of airflow-provider-sai. To inspect it, open the Sai page or run: airflow sai status"
)

#: The state of a task instance that does not exist.
DELETED_STATE = "gone"
#: Airflow reports a running task instance as "restarting" after a clear.
ENDED_STATES = frozenset(
    {DELETED_STATE, "success", "failed", "skipped", "upstream_failed", "removed", "restarting"}
)
AWAITING_WORKER_STATES = ("scheduled", "queued")

log = logging.getLogger(__name__)


class TaskRef(StoredModel):
    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1
    #: Airflow changes this only when a user clears the task instance.
    max_tries: int | None = None

    @property
    def display_name(self) -> str:
        index = f"[{self.map_index}]" if self.map_index >= 0 else ""
        return f"{self.dag_id}.{self.task_id}{index} in {self.run_id}" if self.dag_id else "a script"

    @property
    def key_hash(self) -> str:
        """Not derived from ``display_name``, which is ambiguous if an id contains a dot."""
        return hash_name(repr((self.dag_id, self.run_id, self.task_id, self.map_index)))


class TaskStatus(NamedTuple):
    state: str | None
    #: None in a worker or a trigger, which can't read it.
    max_tries: int | None = None


class LockKind(enum.StrEnum):
    RESERVED = "granted"
    ACTIVE = "taken"
    SESSION = "held"
    LIVE_SCREEN = "screen"


class LockKey(NamedTuple):
    machine_hash: str
    task_hash: str
    owner_id: str
    #: A ``LockKind``, or a kind from a newer release.
    kind: str

    @classmethod
    def from_ids(cls, machine_id: str, task: TaskRef, owner_id: str, kind: LockKind) -> Self:
        return cls(hash_name(machine_id), task.key_hash, owner_id, kind)

    def __str__(self) -> str:
        return f"{KEY_PREFIX}claims/{'/'.join(self)}"


class QueuePriority(NamedTuple):
    """The sort key of a queue entry. The lowest is served first."""

    negated_weight: int
    arrived_at: float
    owner_id: str


class ConcurrencyGroup(NamedTuple):
    """The limits under which Airflow assigns a worker to a task. It is stored as text."""

    #: Equal for the tasks that a paused Dag, a full pool or a limit on the whole Dag blocks together.
    shared_id: str
    run_hash: str = ""
    #: The limits that apply to each Dag run separately. 0 is no limit.
    max_active_tasks: int = 0
    max_active_tis_per_dagrun: int = 0

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(*migrations.split_concurrency_group(text))

    def __str__(self) -> str:
        return ".".join(map(str, self))


def build_queue_key(queue_id: str, head: QueuePriority) -> str:
    return f"{KEY_PREFIX}bids/{queue_id}/{head.negated_weight}/{head.arrived_at!r}/{head.owner_id}"


def build_status_key(machine_id: str) -> str:
    return f"{KEY_PREFIX}computers/{hash_name(machine_id)}"


def build_starvation_key(concurrency_group: str) -> str:
    """The value is a ``StarvedTask``. The group gets no reservation until that task has had a worker."""
    return f"{KEY_PREFIX}stalled/{concurrency_group}"


def build_cleanup_key(started_at: float, monitor_id: str) -> str:
    """The key exists while that monitor's ``airflow sai sweep`` runs. The value is unused."""
    return f"{KEY_PREFIX}cleanups/{started_at:.3f}/{monitor_id}"


@dataclass
class KeySnapshot:
    """One listing of the keys under ``KEY_PREFIX``."""

    keys: set[str] = field(default_factory=set)
    lock_keys: list[LockKey] = field(default_factory=list)
    #: The key of each queue with the priority of its first entry, sorted by that priority.
    queue_keys: list[tuple[QueuePriority, str]] = field(default_factory=list)
    starved_groups: list[str] = field(default_factory=list)
    #: The start time of each cleanup process, by key.
    cleanups: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_keys(cls, keys: list[str]) -> Self:
        snapshot = cls(set(keys))
        for key in keys:
            match key.removeprefix(KEY_PREFIX).split("/"):
                case ["claims", machine_hash, task_hash, owner_id, kind]:
                    snapshot.lock_keys.append(LockKey(machine_hash, task_hash, owner_id, kind))
                case ["bids", _, weight, at, owner_id] if _is_integer(weight) and _is_time(at):
                    snapshot.queue_keys.append((QueuePriority(int(weight), float(at), owner_id), key))
                case ["stalled", group] if group:
                    snapshot.starved_groups.append(group)
                case ["cleanups", started_at, _] if _is_time(started_at):
                    snapshot.cleanups[key] = float(started_at)
        snapshot.queue_keys.sort()
        return snapshot

    def list_locks(self, machine_id: str) -> list[LockKey]:
        machine_hash = hash_name(machine_id)
        return [key for key in self.lock_keys if key.machine_hash == machine_hash]

    def list_task_locks(self, task_hash: str, kind: LockKind) -> list[LockKey]:
        return [key for key in self.lock_keys if (key.task_hash, key.kind) == (task_hash, kind)]

    def get_session_lock_id(self, machine_id: str) -> str | None:
        keys = self.list_locks(machine_id)
        return next((key.owner_id for key in keys if key.kind == LockKind.SESSION), None)

    def is_free(self, machine_id: str, owner_id: str, session_lock_id: str | None) -> bool:
        """Whether the machine's only locks are those of ``owner_id`` and of ``session_lock_id``."""
        others = [(key.owner_id, key.kind) for key in self.list_locks(machine_id) if key.owner_id != owner_id]
        return others == ([(session_lock_id, LockKind.SESSION)] if session_lock_id else [])


def _is_integer(text: str) -> bool:
    return text.removeprefix("-").isdecimal()


def _is_time(text: str) -> bool:
    return text.replace(".", "", 1).isdecimal()


class StoreBackend(Protocol):
    """Airflow's database. Each call blocks, and raises ``OSError`` on an I/O error."""

    def list_variable_keys(self, prefix: str) -> list[str]: ...
    def read_variable(self, key: str) -> str | None: ...
    def write_variable(self, key: str, value: str, description: str) -> None: ...
    def delete_variable(self, key: str) -> None: ...
    def get_task_status(self, task: TaskRef) -> TaskStatus: ...
    def count_run_tasks(self, task: TaskRef, states: Collection[str], task_id: str | None) -> int: ...
    def has_active_owner(self, key: LockKey) -> bool: ...
    def require_global_variables(self) -> None: ...


class StoreError(Exception):
    """A request to Airflow's database failed. This is transient, and never means that a key is absent."""


class UnreadableEntryError(StoreError):
    """
    The key is listed, but this process can't read its value. Another process may be able to.

    :param value: The stored text, or None if Airflow reported it as "not found".
    """

    def __init__(self, key: LockKey | str, value: str | None = None) -> None:
        cause = "exists, but Airflow could not read it" if value is None else "can't be decrypted or parsed"
        super().__init__(
            f"The Variable {key} {cause}. If this persists, give all Airflow components the same "
            "[core] fernet_key and the same version of airflow-provider-sai."
        )
        self.value = value


async def run_best_effort(operation: Awaitable[object]) -> bool:
    """Run a store operation that is optional or is repeated later. Return False after a ``StoreError``."""
    try:
        await operation
    except StoreError as error:
        log.debug("A best-effort store operation failed: %s", error)
        return False
    return True


@dataclass(frozen=True)
class CoordinationStore:
    """Each method raises ``StoreError`` on an I/O error."""

    backend: StoreBackend

    async def get_snapshot(self) -> KeySnapshot:
        return KeySnapshot.from_keys(await self.list_keys(KEY_PREFIX))

    async def list_keys(self, prefix: str) -> list[str]:
        return await _call_backend(self.backend.list_variable_keys, prefix)

    async def read_text(self, key: str) -> str | None:
        """Airflow reports a failed read as "not found", so only a key listing proves absence."""
        value = await _call_backend(self.backend.read_variable, key)
        if value is None and key in await self.list_keys(key):
            raise UnreadableEntryError(key)
        return value

    async def read[Entry: BaseModel](self, key: LockKey | str, entry_type: type[Entry]) -> Entry | None:
        """Return None only if ``key`` does not exist. Raise ``UnreadableEntryError`` for an invalid value."""
        if (value := await self.read_text(str(key))) is None:
            return None
        try:
            return entry_type.model_validate_json(value)
        except ValidationError:
            raise UnreadableEntryError(key, value) from None

    async def read_if_listed[Entry: BaseModel](self, key: str, entry_type: type[Entry]) -> Entry | None:
        """For a key that is usually absent. A listing shows that without a call to a secrets backend."""
        return await self.read(key, entry_type) if await self.list_keys(key) else None

    async def read_entries[Key: (LockKey, str), Entry: BaseModel](
        self, keys: Iterable[Key], entry_type: type[Entry]
    ) -> tuple[list[Entry], dict[Key, UnreadableEntryError]]:
        """Return the readable entries, and the error for each unreadable one. Absent keys are omitted."""
        entries, errors = [], {}
        for key in keys:
            try:
                if entry := await self.read(key, entry_type):
                    entries.append(entry)
            except UnreadableEntryError as error:
                errors[key] = error
        return entries, errors

    async def write(
        self, key: LockKey | str, entry: StoredModel, description: str = DEFAULT_DESCRIPTION
    ) -> None:
        await self.write_text(str(key), entry.model_dump_json(exclude_defaults=True), description)

    async def write_text(self, key: str, value: str, description: str) -> None:
        await _call_backend(self.backend.write_variable, key, value, description)

    async def delete(self, key: LockKey | str) -> None:
        await _call_backend(self.backend.delete_variable, str(key))

    async def get_task_status(self, task: TaskRef) -> TaskStatus:
        """A script outside Airflow has empty ids and counts as running, so only its deadline applies."""
        if not task.dag_id:
            return TaskStatus("running")
        return await _call_backend(self.backend.get_task_status, task)

    async def count_run_tasks(self, task: TaskRef, states: Collection[str], task_id: str | None) -> int:
        """Count the task instances in ``states`` in the Dag run of ``task``: of ``task_id``, or of all."""
        return await _call_backend(self.backend.count_run_tasks, task, states, task_id)

    async def has_active_owner(self, key: LockKey) -> bool:
        """Needs direct database access, so a worker or a trigger can't call it."""
        return await _call_backend(self.backend.has_active_owner, key)


async def _call_backend[T](operation: Callable[..., T], *args: Any) -> T:
    try:
        return await asyncio.get_running_loop().run_in_executor(_get_executor(os.getpid()), operation, *args)
    except OSError as error:
        cause = format_log_line(repr(error), 300)
        raise StoreError(f"A request to Airflow's database failed: {cause}") from error


@functools.cache
def _get_executor(process_id: int) -> ThreadPoolExecutor:
    """One thread keeps the calls in order, even if their caller is cancelled. A fork needs its own."""
    return ThreadPoolExecutor(1, "sai-store")
