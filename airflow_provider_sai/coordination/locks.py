"""The four kinds of machine lock, and when each is orphaned. Times are epoch seconds."""

import enum
import math
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from airflow_provider_sai.client.message import build_chained_key, build_generated_key
from airflow_provider_sai.client.models import Turn
from airflow_provider_sai.coordination.store import (
    AWAITING_WORKER_STATES,
    DELETED_STATE,
    ENDED_STATES,
    LockKey,
    LockKind,
    TaskRef,
    TaskStatus,
)
from airflow_provider_sai.utils.secrets import decrypt_value
from airflow_provider_sai.utils.stored import StoredModel

# A task's own trigger or worker has this long to act on a deadline first. It also covers clock skew.
GRACE_PERIOD_SECONDS = 15
# The time for a task to upload its attachments before it submits its message.
PREPARATION_TIMEOUT_SECONDS = 1800
# The time for a task to download its files, which can include an hourly rate limit and a retry delay.
DOWNLOAD_TIMEOUT_SECONDS = 7200


class LockAction(enum.Enum):
    """What orphan cleanup does with a lock."""

    KEEP = enum.auto()
    DELETE = enum.auto()
    #: Delete a reservation whose task gets no worker, and skip its concurrency group until it has had one.
    MARK_STARVED = enum.auto()
    #: Abort the turn, or revoke the live links, and then delete the lock.
    ABORT = enum.auto()
    ABORT_IF_AWAITING_APPROVAL = enum.auto()


class BaseLock(StoredModel):
    # Any process can rewrite a lock, and must keep the fields of a newer release.
    model_config = ConfigDict(extra="allow")

    kind: LockKind
    machine_id: str
    #: ``ExecutionState.id`` of the task.
    owner_id: Annotated[str, Field(alias="ticket")]
    task: TaskRef
    conn_id: str
    #: When the owner last wrote the lock.
    written_at: Annotated[float, Field(alias="at")]
    #: The lock expires at this time, even if its task is still active.
    deadline: float | None = None
    #: ``owner_id`` of the session lock that the task runs under.
    session_lock_id: Annotated[str | None, Field(alias="within")] = None
    #: The number of failed cleanup attempts.
    cleanup_attempts: Annotated[int, Field(alias="sweeps")] = 0
    next_cleanup_at: Annotated[float, Field(alias="next_sweep_at")] = 0
    #: The error of the last attempt, for the Sai page and ``airflow sai status``.
    cleanup_error: Annotated[str | None, Field(alias="sweep_error")] = None

    @model_serializer(mode="wrap")
    def _serialize_with_kind(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        # exclude_defaults would omit the discriminator, and Airflow would store an enum with its class path.
        return {**serialize(self), "kind": self.kind.value}

    @property
    def key(self) -> LockKey:
        return LockKey.from_ids(self.machine_id, self.task, self.owner_id, self.kind)

    def is_expired(self, now: float) -> bool:
        return now > (self.deadline or math.inf) + GRACE_PERIOD_SECONDS

    def has_owner_ended(self, status: TaskStatus) -> bool:
        max_tries = (self.task.max_tries, status.max_tries)
        was_cleared = None not in max_tries and max_tries[0] != max_tries[1]
        return status.state in ENDED_STATES or was_cleared


class ReservedLock(BaseLock):
    """Reserves a machine for a queued task until that task gets a worker."""

    kind: Literal[LockKind.RESERVED] = LockKind.RESERVED
    #: How long the task can stay "scheduled" before its ``concurrency_group`` counts as starved.
    schedule_timeout: Annotated[float, Field(alias="patience")] = 0
    concurrency_group: Annotated[str, Field(alias="group")] = ""

    def evaluate(self, status: TaskStatus, now: float) -> LockAction:
        is_active = status.state in (*AWAITING_WORKER_STATES, "deferred", "running")
        if self.has_owner_ended(status) or not is_active:
            return LockAction.DELETE
        schedule_deadline = self.written_at + self.schedule_timeout
        is_progressing = status.state in ("queued", "running") or now < schedule_deadline
        if is_progressing and not self.is_expired(now):
            return LockAction.KEEP
        return LockAction.MARK_STARVED if status.state in AWAITING_WORKER_STATES else LockAction.DELETE


class ActiveLock(BaseLock):
    """The lock of a task that uses the machine. It has all that another process needs to abort the turn."""

    kind: Literal[LockKind.ACTIVE] = LockKind.ACTIVE
    #: Whether a message may have reached Sai.
    is_submitted: Annotated[bool, Field(alias="posted")] = False
    turn_id: str | None = None
    #: See ``is_owned_turn``.
    is_owned: Annotated[bool, Field(alias="owned")] = False
    own_session_id: str | None = None
    #: The index in the chain of keys that are generated from ``owner_id``. None for a business key.
    key_number: int | None = None
    #: A business key, encrypted with the API key. It is stored only until ``turn_id`` is known.
    encrypted_key: Annotated[str | None, Field(alias="sealed_key")] = None
    #: The turn is aborted if it still awaits an approval at this time.
    answer_deadline: Annotated[float | None, Field(alias="answer_by")] = None
    #: The lock is kept after a successful turn, until its files are downloaded.
    is_kept_for_download: Annotated[bool, Field(alias="keeps")] = False
    #: The lock is kept after a failed check, for a manual takeover.
    offers_screen: bool = False
    #: The ids of the users who can open the live screen. If empty, Airflow's permissions alone decide.
    approvers: list[str] = []

    def evaluate(self, status: TaskStatus, now: float) -> LockAction:
        is_orphaned = self.has_owner_ended(status) or self.is_expired(now)
        if not self.is_submitted:
            return LockAction.DELETE if is_orphaned or status.state != "running" else LockAction.KEEP
        if is_orphaned:
            return LockAction.ABORT
        is_answer_overdue = now > (self.answer_deadline or math.inf) + GRACE_PERIOD_SECONDS
        return LockAction.ABORT_IF_AWAITING_APPROVAL if is_answer_overdue else LockAction.KEEP

    def is_needed_after(self, turn: Turn) -> bool:
        """Whether the machine must stay locked: for the turn itself, a download or a manual takeover."""
        can_be_blocked = not turn.ended or turn.reason_code == "criteria_not_met"
        awaits_download = self.is_kept_for_download and turn.status != "failed"
        return turn.working or awaits_download or (self.offers_screen and can_be_blocked)

    def get_idempotency_key(self, api_key: str) -> str | None:
        """Return None for a business key that is not stored, or is encrypted with another API key."""
        if self.key_number is not None:
            return build_chained_key(build_generated_key(self.owner_id), self.key_number)
        return decrypt_value(self.encrypted_key, api_key) if self.encrypted_key else None

    def matches_turn(self, turn: Turn) -> bool:
        """A business key can also identify another run's turn, on another machine or in another session."""
        if self.key_number is not None:
            return True
        session_ids = {self.own_session_id, turn.session_id} - {None}
        return turn.machine_id == self.machine_id and len(session_ids) <= 1


class SessionLock(BaseLock):
    """The lock of a ``SaiSession``, whose ``hold`` task is ``task``. With a deadline, it is provisional."""

    kind: Literal[LockKind.SESSION] = LockKind.SESSION
    #: None on a free plan's machine that has no session yet.
    session_id: Annotated[str | None, Field(alias="own_session_id")] = None
    #: The lock expires after this many seconds without a task.
    idle_timeout: float = 0
    release_task: Annotated[TaskRef, Field(alias="ends_with")]


def has_session_ended(hold_status: TaskStatus, release_status: TaskStatus) -> bool:
    """The ``hold`` task succeeds when its session starts. A mapped ``release`` task may not exist yet."""
    has_hold_failed = hold_status.state in ENDED_STATES - {"success", "restarting"}
    return has_hold_failed or release_status.state in ENDED_STATES - {DELETED_STATE, "restarting"}


class ScreenLock(BaseLock):
    """Blocks other tasks while a user may have a live link. It gets a ``deadline`` when revocation starts."""

    kind: Literal[LockKind.LIVE_SCREEN] = LockKind.LIVE_SCREEN
    turn_id: str | None = None
    approvers: list[str] = []
    #: Set if the task awaits a manual takeover, and None if the user only watches.
    answer_deadline: Annotated[float | None, Field(alias="answer_by")] = None
    #: An answer from the Sai page or the CLI, which do not use the task's Required Action.
    answer: Literal["yes", "no"] | None = None
    answered_by: str | None = None

    @classmethod
    def from_active_lock(cls, lock: ActiveLock, now: float, answer_deadline: float | None = None) -> Self:
        return cls(
            machine_id=lock.machine_id,
            owner_id=lock.owner_id,
            task=lock.task,
            conn_id=lock.conn_id,
            written_at=now,
            session_lock_id=lock.session_lock_id,
            turn_id=lock.turn_id,
            approvers=lock.approvers,
            answer_deadline=answer_deadline,
        )

    def is_open(self, now: float) -> bool:
        """Whether a new live link can be created."""
        return self.deadline is None and self.answer is None and now < (self.answer_deadline or math.inf)


type MachineLock = Annotated[
    ReservedLock | ActiveLock | SessionLock | ScreenLock, Field(discriminator="kind")
]


class MachineStatus(StoredModel):
    """What the last task on a machine observed, for the next one."""

    #: Sessions that were last updated at or before this time are known to be idle.
    idle_through: float = -1
    used_at: float = 0
    #: ``owner_id`` of the last task that was about to submit a message on this machine.
    acquired_by: Annotated[str | None, Field(alias="taken_by")] = None
    acquired_at: Annotated[float, Field(alias="taken_at")] = 0
    start_failures: int = 0
    #: Until this time, a task that can use another machine does not get this one.
    cooldown_until: Annotated[float, Field(alias="passed_over_until")] = 0
