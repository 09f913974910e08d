"""A task's arguments, rendered and validated."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from airflow_provider_sai.client.errors import SaiError
from airflow_provider_sai.client.message import Message
from airflow_provider_sai.downloads.paths import DownloadSettings
from airflow_provider_sai.utils.secrets import Secrets

if TYPE_CHECKING:
    from airflow_provider_sai.coordination.store import TaskRef
    from airflow_provider_sai.schema import OutputSchema


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MessageRequest(Message):
    """The message before it has a machine. Its ``idempotency_key`` is the business key, if there is one."""

    #: Each a ``pathlib.Path`` or an ``ObjectStoragePath``, to upload and attach.
    files: Sequence[Any] = ()
    secrets: Secrets = field(default_factory=Secrets)
    #: The columns of an input row that no template uses.
    unused_inputs: Sequence[str] = ()
    #: The message as an earlier release rendered it. Its business key may have been sent with that text.
    legacy_rendering: Message | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TaskSettings:
    """The fields correspond to the operator's arguments. Durations are in seconds."""

    #: None if its template can't be rendered.
    conn_id: str | None = None
    #: Set if an argument is invalid. The other fields then have their defaults.
    validation_error: SaiError | None = None
    #: The message is never stored, so each worker run that submits it calls this. It blocks.
    render_message: Callable[[], MessageRequest] | None = None
    #: The secrets that template rendering has already found.
    secrets: Secrets = field(default_factory=Secrets)
    schema: OutputSchema | None = None
    return_model: bool = False
    machine_ids: list[str] = field(default_factory=list)
    session_id: str | None = None
    needs_new_session: bool = True
    #: Set if the Dag has a ``SaiSession``. It blocks.
    load_sessions: Callable[[], SessionContext] | None = None
    #: As in ``QueueTriggerArgs``.
    session_keys: list[str] = field(default_factory=list)
    priority_weight: int = 1
    safe_to_repeat: bool = False
    retry_on: frozenset[str] = frozenset()
    on_approval: Literal["ask", "deny", "fail"] | Callable[..., Any] = "ask"
    on_denied: Literal["fail", "skip", "continue"] = "fail"
    on_blocked: Literal["fail", "ask"] = "fail"
    shows_forms: bool = False
    approvers: list[dict[str, str]] | None = None
    notifiers: Sequence[Callable[..., Any]] = ()
    archive_root: Any = None
    #: Set if the schema has files.
    download: DownloadSettings | None = None
    deferrable: bool = True
    poll_interval: float = 3
    turn_timeout: float = 3600
    approval_timeout: float = 3600
    queue_timeout: float = 86400
    execution_timeout: float = math.inf


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SensorSettings(TaskSettings):
    turn_id: str


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SessionLockSettings(TaskSettings):
    """The settings of a ``SaiSession``'s ``hold`` task."""

    idle_timeout: float


@dataclass(frozen=True, kw_only=True)
class OwnSession:
    """The ``SaiSession`` that a task is in. Its functions block."""

    hold: TaskRef
    release: TaskRef
    #: False if the lock is for the ``hold`` task to acquire, and this is another task.
    can_acquire: bool
    has_parallel_tasks: bool
    #: By upstream task id, the ids of the session locks that its task instances ran under.
    upstream_lock_ids: dict[str, set[str]]
    load_settings: Callable[[], SessionLockSettings]
    #: Returns the ids of the unfinished tasks outside the session that must get the machine first.
    find_unfinished_prerequisites: Callable[[], list[str]]


@dataclass(frozen=True, kw_only=True)
class DependentSession:
    """A ``SaiSession`` that can't finish before the task does."""

    hold: TaskRef
    can_share_lock: bool


@dataclass(frozen=True)
class SessionContext:
    own: OwnSession | None
    dependents: list[DependentSession]
