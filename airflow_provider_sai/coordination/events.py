"""
The arguments that a worker passes to a trigger, and the events with which the task resumes.

Airflow stores both in plain text, so they contain ids and epoch seconds, but no message text and no output.
"""

import math
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, RootModel

from airflow_provider_sai.coordination.locks import ActiveLock, ScreenLock
from airflow_provider_sai.coordination.receipts import PendingApproval
from airflow_provider_sai.coordination.store import QueuePriority, TaskRef
from airflow_provider_sai.utils.stored import StoredModel

TRIGGER_VERSION = 1
EVENT_VERSION = 1

#: The rate-limited endpoints that a submission can need.
RateLimitedCall = Literal["message", "new-session", "upload"]


class TurnTriggerArgs(StoredModel):
    """Poll a turn."""

    turn_id: str
    poll_interval: float = 3
    #: An owned turn is aborted at this time.
    deadline: float | None = None
    #: See ``is_owned_turn``.
    is_owned: Annotated[bool, Field(alias="owned")] = False
    own_session_id: str | None = None
    machine_id: str | None = None
    #: ``ExecutionState.id`` of the task.
    owner_id: Annotated[str | None, Field(alias="ticket")] = None
    #: Released when the turn no longer uses the machine.
    lock: Annotated[ActiveLock | None, Field(alias="claim")] = None
    #: Resume the task when an approval other than ``approval_id`` is pending, or that one no longer is.
    relay_approvals: bool = False
    approval_id: str | None = None
    #: The deadline for an answer to ``approval_id``.
    answer_deadline: Annotated[float | None, Field(alias="answer_by")] = None
    #: The timeout for a later approval.
    approval_timeout: float | None = None
    #: The remainder of ``turn_timeout`` after ``approval_id`` is closed.
    remaining_turn_seconds: float | None = None
    #: Written to the turn's receipt before an abort at ``deadline``. None if the turn needs no receipt.
    abort_reason: str | None = None
    #: Close the Required Action with this text first. Airflow does not allow a worker to do that.
    form_close_reason: Annotated[str | None, Field(alias="close_form")] = None
    resume_at: Annotated[float | None, Field(alias="wake_at")] = None
    not_before: float = 0
    #: See ``execution.redaction``. None if they are unknown, in which case no progress is logged.
    secret_locations: Annotated[list[str] | None, Field(alias="masks")] = []
    #: The progress events up to this cursor are already logged.
    cursor: str | int | None = None

    @property
    def can_be_owned(self) -> bool:
        return self.is_owned or self.own_session_id is not None


class RequeueReason(StoredModel):
    """Why a task re-entered the queue. It blocks either all tasks that need ``call``, or one machine."""

    call: RateLimitedCall | None = None
    until: float = 0
    #: Until this time, tasks that need ``call`` are released one at a time, so that one probes for all.
    probe_until: float = 0
    machine_id: str | None = None
    #: The machine rejected the message although it was not busy.
    is_unavailable: Annotated[bool, Field(alias="unavailable")] = False


class QueueTriggerArgs(StoredModel):
    """Queue for one of ``machine_ids``. If empty, for the connection's machines or the account's only one."""

    owner_id: Annotated[str, Field(alias="ticket")]
    arrived_at: float
    deadline: float
    weight: int = 1
    task: TaskRef | None = None
    #: Shared by tasks that get no worker for the same reason, such as a paused Dag or a full pool.
    concurrency_group: Annotated[str, Field(alias="group")] = ""
    #: ``owner_id`` of the session lock that the task runs under.
    session_lock_id: Annotated[str | None, Field(alias="within")] = None
    #: ``key_hash`` of some ``hold`` tasks. The task resumes when one of their sessions locks a machine.
    session_keys: list[str] = []
    poll_interval: float = 3
    machine_ids: list[str] = []
    session_id: str | None = None
    #: Machines that failed to start for this task.
    failed_machine_ids: Annotated[list[str], Field(alias="avoid")] = []
    #: Machines that are known not to have ``session_id``.
    machine_ids_without_session: Annotated[list[str], Field(alias="without_session")] = []
    #: Do not enter the queue, and resume the task at this time.
    delay_until: Annotated[float | None, Field(alias="pause_until")] = None
    #: Like ``delay_until``, after a message was submitted.
    resend_at: float | None = None
    calls: list[RateLimitedCall] = ["message"]
    #: Machines on which the task has already created a session.
    machine_ids_with_session: Annotated[list[str], Field(alias="has_session_on")] = []
    reservation_seconds: Annotated[float, Field(alias="grant_seconds")] = 120
    #: The duration of a reservation while the task is not even queued for a worker.
    schedule_timeout: Annotated[float, Field(alias="patience")] = 15
    requeue_reason: Annotated[RequeueReason | None, Field(alias="setback")] = None
    form_close_reason: Annotated[str | None, Field(alias="close_form")] = None
    #: Whether the task has a business key that it has not looked up yet.
    can_replay: Annotated[bool, Field(alias="may_replay")] = False

    @property
    def priority(self) -> QueuePriority:
        return QueuePriority(-self.weight, self.arrived_at, self.owner_id)


class ScreenTriggerArgs(StoredModel):
    """Wait for the answer to a manual takeover."""

    owner_id: Annotated[str, Field(alias="ticket")]
    lock: Annotated[ScreenLock, Field(alias="screen")]
    deadline: float
    poll_interval: float = 3
    form_close_reason: Annotated[str | None, Field(alias="close_form")] = None


TriggerArgs = TurnTriggerArgs | QueueTriggerArgs | ScreenTriggerArgs


def get_due_time(args: TriggerArgs) -> float:
    """Return the time by which the trigger must have acted."""
    times = (args.deadline, args.resume_at) if isinstance(args, TurnTriggerArgs) else (args.deadline,)
    return min((at for at in times if at is not None), default=math.inf)


class MachineReservation(StoredModel):
    """A machine for a task, and the state of its sessions when it was found idle."""

    machine_id: str
    expires_at: float = 0
    #: The newest ``updatedAt`` of its sessions. Only a session with a later one can have become busy since.
    idle_through: float | None = None
    ended_session_id: str | None = None
    #: The machine is busy. The task can only check whether its business key identifies the running turn.
    is_replay_only: Annotated[bool, Field(alias="replay_only")] = False


class FinalEvents(StoredModel):
    """From a turn's events, read before its machine was released and a later turn could replace them."""

    #: Every approval that the turn requested, with redacted titles.
    requests: list[PendingApproval] = []
    cost_usd: float | None = None


class BaseEvent(StoredModel):
    """Why a task runs on a worker. An event is only a hint: the worker reads the turn itself."""

    #: ``owner_id`` of the trigger's arguments.
    owner_id: Annotated[str | None, Field(alias="ticket")] = None


class TaskStarted(BaseEvent):
    kind: Literal["start"] = "start"


class MachineReserved(BaseEvent):
    kind: Literal["granted"] = "granted"
    reservation: Annotated[MachineReservation, Field(alias="grant")]


class QueueRejected(BaseEvent):
    """No machine can become available for the task."""

    kind: Literal["refused"] = "refused"
    reason: str
    message: Annotated[str, Field(alias="detail")]


class RescheduleRequested(BaseEvent):
    """The task must free its trigger or worker, and re-enter the queue at ``resume_at``."""

    kind: Literal["parked"] = "parked"
    resume_at: Annotated[float | None, Field(alias="at")] = None


class PollEvent(BaseEvent):
    """What a poller observed. Every field is None after a wait that polled no turn."""

    at: float | None = None
    turn_id: str | None = None
    status: str | None = None
    #: ``answer_unreadable`` if the poller stopped because Sai's responses stayed malformed.
    reason: str | None = None
    #: The progress events up to this cursor are logged.
    cursor: str | int | None = None
    #: The last poll that found the turn working, and the first that did not. Its work ended between them.
    last_working_at: float | None = None
    first_idle_at: float | None = None
    final_events: FinalEvents | None = None


class Wakeup(PollEvent):
    """A delay has elapsed, or something has changed that only the worker can handle."""

    kind: Literal["look"] = "look"


class TurnEnded(PollEvent):
    kind: Literal["ended"] = "ended"


class AbortAttempted(PollEvent):
    """The turn's deadline has passed. If the turn is owned, an abort was attempted."""

    kind: Literal["stop_tried"] = "stop_tried"


class TakeoverAnswered(BaseEvent):
    """A user answered a manual takeover on the Sai page or with the CLI."""

    kind: Literal["answered"] = "answered"
    at: float
    answer: Annotated[Literal["yes", "no"], Field(alias="status")]
    answered_by: Annotated[str | None, Field(alias="detail")] = None


class FormSubmitted(BaseEvent):
    """A user answered the task's Required Action. Airflow itself sends ``form``, so it has no stored kind."""

    kind: Literal["form"] = "form"
    form: dict[str, Any]


class TriggerLost(BaseEvent):
    """The trigger raised an exception, or no triggerer ran it before its timeout."""

    kind: Literal["trigger_lost"] = "trigger_lost"
    message: Annotated[str | None, Field(alias="detail")] = None


type QueueEvent = MachineReserved | QueueRejected | RescheduleRequested | Wakeup
type TurnEvent = Wakeup | TurnEnded | AbortAttempted
type ResumeEvent = (
    TaskStarted
    | MachineReserved
    | QueueRejected
    | RescheduleRequested
    | TurnEvent
    | TakeoverAnswered
    | FormSubmitted
    | TriggerLost
)


class _StoredEvent(RootModel[Any]):
    model_config = ConfigDict(defer_build=True, hide_input_in_errors=True)

    root: Annotated[ResumeEvent, Field(discriminator="kind")]


def parse_event(payload: dict[str, Any]) -> ResumeEvent:
    """:param payload: A trigger's event, or a user's answer to a Required Action."""
    if "chosen_options" in payload:
        return FormSubmitted(form=payload)
    return _StoredEvent.model_validate(payload).root


def has_approval_closed(event: ResumeEvent) -> bool:
    """Whether the trigger observed that the approval it was polling for is no longer pending."""
    if isinstance(event, AbortAttempted | TakeoverAnswered):
        return True
    return isinstance(event, PollEvent) and event.status not in (None, "needs_input")
