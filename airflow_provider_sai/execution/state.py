"""What a task stores about its one unit of work: its execution state, and the XComs that summarize it."""

import enum
import uuid
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, PrivateAttr

from airflow_provider_sai.client.errors import SaiError
from airflow_provider_sai.client.message import NO_SESSION, build_chained_key, build_generated_key
from airflow_provider_sai.client.models import Events, Items, Text, Turn
from airflow_provider_sai.coordination.abort import is_owned_turn
from airflow_provider_sai.coordination.events import FinalEvents
from airflow_provider_sai.coordination.receipts import ClosedApproval, PendingApproval
from airflow_provider_sai.coordination.store import TaskRef
from airflow_provider_sai.downloads.storage import CopiedFile, PartialFile
from airflow_provider_sai.utils.stored import StoredModel, hash_name

STATE_KEY = "sai_record"
STATE_VERSION = 1
SUMMARY_VERSION = 1
UNREPORTED_PREFIX = "sai/v1/unreported/"


class Phase(enum.Enum):
    """Derived from the state, and never stored. ``state_machine`` has the transitions."""

    #: No message is submitted, and the task needs a machine.
    QUEUED = enum.auto()
    #: The message was posted, but no response has identified its turn.
    SUBMITTING = enum.auto()
    POLLING = enum.auto()
    AWAITING_APPROVAL = enum.auto()
    #: An abort was requested, and the turn has not ended yet.
    ABORTING = enum.auto()
    #: The turn has ended, and its verification or its download is not complete.
    COLLECTING = enum.auto()
    #: The turn has ended at a step that needs a user, who can open the live screen.
    AWAITING_TAKEOVER = enum.auto()
    #: The output is accepted.
    DONE = enum.auto()


class Submission(StoredModel):
    """The state of one idempotency key. Each new key starts with a new instance."""

    machine_id: str | None = None
    session_id: str | None = None
    #: Set from just before the POST until Sai is known to have rejected it.
    submitted_at: Annotated[float | None, Field(alias="posted_at")] = None
    turn_id: str | None = None
    #: Whether the turn is known to result from this task's POST.
    is_started_here: Annotated[bool, Field(alias="started_here")] = False
    is_replayed: Annotated[bool, Field(alias="replayed")] = False
    #: The number of the last try that started the turn, or observed it before its end.
    active_in_try: Annotated[int | None, Field(alias="live_in_try")] = None
    deadline: float | None = None
    #: As in ``ActiveLock``.
    is_kept_for_download: Annotated[bool, Field(alias="keeps_computer")] = False
    offers_screen: bool = False
    encrypted_key: Annotated[str | None, Field(alias="sealed_key")] = None
    has_lease: bool = False
    #: The blocked turns that this message is a follow-up to, oldest first.
    blocked_turn_ids: Annotated[list[str], Field(alias="follows")] = []
    partial_file: Annotated[PartialFile | None, Field(alias="part_file")] = None
    #: When the turn's end was observed. It is stored if the task defers after that.
    ended_at: float | None = None
    #: As in ``PollEvent``. They detect a file that changed after the turn's work ended.
    last_working_at: float | None = None
    first_idle_at: float | None = None
    #: The deadline of the stored lock, which can be the ``execution_timeout`` of an earlier try.
    lock_deadline: Annotated[float | None, Field(alias="swept_from")] = None
    abort_reason: Annotated[str | None, Field(alias="stopping")] = None
    abort_requested_at: Annotated[float | None, Field(alias="stopping_since")] = None
    #: Whether ``FINISHED_CHECK`` was the message's only criterion.
    has_only_default_check: Annotated[bool, Field(alias="default_check")] = False
    #: The texts of the user's checks by id, encrypted with the API key. Sai's turn record has only the ids.
    encrypted_checks: Annotated[str | None, Field(alias="sealed_checks")] = None
    #: The task's checks that the turn was not sent with, and that the judge evaluates.
    unsent_check_ids: list[str] = []
    #: The replayed turn was sent without digests, by an earlier release or by the hook.
    predates_digests: bool = False
    #: Approvals that closed outside the task and are known not to be denials.
    verified_approval_ids: list[str] = []
    final_events: FinalEvents | None = None
    #: The turn has succeeded, and its approvals and checks are verified.
    is_verified: bool = False
    #: The progress events up to this cursor are in a log that Airflow keeps.
    cursor: str | int | None = None
    is_in_history: Annotated[bool, Field(alias="is_booked")] = False
    pending_approval: Annotated[PendingApproval | None, Field(alias="asked")] = None
    approvals: list[ClosedApproval] = []
    queued_seconds: float = 0
    approval_wait_seconds: Annotated[float, Field(alias="person_seconds")] = 0

    @property
    def is_lookup(self) -> bool:
        """Whether the message only looks up its key, and can't start a turn."""
        return self.session_id == NO_SESSION


class SessionLockRef(StoredModel):
    """The machine and the session that a ``SaiSession`` has locked for its tasks."""

    owner_id: Annotated[str, Field(alias="ticket")]
    machine_id: str
    #: None on a free plan's machine that has no session yet.
    session_id: str | None = None


class QueueRequirements(StoredModel):
    """The fields of a task's ``QueueTriggerArgs`` that the Sai page reads."""

    weight: int = 1
    machine_ids: list[str] = []
    calls: list[str] = ["message"]
    concurrency_group: Annotated[str, Field(alias="group")] = ""


class TryState(StoredModel):
    """The state that is reset for each try."""

    number: int
    started_at: float
    #: Transient errors since Sai last accepted a message or an answer. The backoff depends on it.
    error_count: Annotated[int, Field(alias="faults")] = 0
    #: Consecutive worker runs that could not render the message or read the connection.
    setup_error_count: Annotated[int, Field(alias="setup_faults")] = 0
    malformed_since: Annotated[float | None, Field(alias="unreadable_since")] = None
    expired_reservation_count: Annotated[int, Field(alias="lapsed_grants")] = 0
    lost_trigger_count: Annotated[int, Field(alias="lost_triggers")] = 0
    not_started_count: Annotated[int, Field(alias="not_started")] = 0
    form_count: Annotated[int, Field(alias="forms_shown")] = 0
    has_looked_up_key: Annotated[bool, Field(alias="looked_up_key")] = False
    #: The last ``key_number`` that a lookup found unused.
    unused_key_number: int | None = None
    queued_at: float | None = None
    queue_requirements: Annotated[QueueRequirements, Field(alias="place")] = Field(
        default_factory=QueueRequirements
    )
    #: The values that were last pushed to XCom, as one text.
    published_ids: Annotated[str | None, Field(alias="announced")] = None


class CriterionResult(StoredModel):
    id: str | None = None
    passed: bool = False
    score: float | None = None
    evidence: str | None = None
    #: The criterion's text, if it failed.
    check: str | None = None


@dataclass
class TurnObservation:
    """What this worker run has read about the turn. It can contain secrets, and is never stored."""

    turn: Turn | None = None
    #: Why ``turn`` could not be read.
    read_error: SaiError | None = None
    #: When the trigger observed the turn's end, which can be long before a worker was free.
    ended_at: float | None = None
    #: When the trigger observed a new approval.
    approval_requested_at: float | None = None
    events: Events | None = None
    events_error: SaiError | None = None
    judged_checks: list[CriterionResult] = field(default_factory=list)
    #: The judge could not tell whether an approval that closed outside the task was denied.
    has_unverified_approval: bool = False
    can_be_released: bool = False
    is_released: bool = False
    schema_errors: list[str] = field(default_factory=list)
    files: list[CopiedFile] = field(default_factory=list)
    is_accepted: bool = False
    output: Any = None


class ExecutionState(StoredModel):
    """Stored in Airflow's task state store. It reveals no message, input, output or business key."""

    version: int = STATE_VERSION
    #: The generated idempotency key is derived from it. It is also the ``owner_id`` of the task's locks.
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    #: A clear sets it to the last try's number plus ``retries``. Nothing else changes it.
    max_tries: int
    current_try: Annotated[TryState, Field(alias="this_try")]
    key_number: int = 0
    business_key_hash: str | None = None
    conn_id: str | None = None
    #: See ``redaction``. None until they are known.
    secret_locations: Annotated[list[str] | None, Field(alias="masks")] = None
    #: The locations of the secrets that are also redacted in the output.
    output_secret_locations: Annotated[list[str], Field(alias="output_masks")] = []
    #: Whether the locations also cover the secrets that other tasks sent into the turn's session.
    has_session_secrets: bool = False
    #: The ids of the sessions that the task created and can still use, by machine id.
    sessions: dict[str, str] = {}
    uploads: dict[str, dict[str, Any]] = {}
    #: The SHA-256 of each upload's content, under its key in ``uploads``.
    upload_hashes: dict[str, str] = {}
    #: Whether an ``UnreportedTurn`` was written. Only the Variable shows whether it still exists.
    has_unreported_copy: bool = False
    failed_machine_ids: Annotated[list[str], Field(alias="failed_machines")] = []
    #: Machines that are known not to have the task's ``session_id``.
    machine_ids_without_session: Annotated[list[str], Field(alias="without_session")] = []
    #: The machine on which the task may have an active lock.
    locked_machine_id: Annotated[str | None, Field(alias="claimed")] = None
    session_lock: Annotated[SessionLockRef | None, Field(alias="hold")] = None
    submission: Annotated[Submission, Field(alias="send")] = Field(default_factory=Submission)
    _observation: TurnObservation = PrivateAttr(default_factory=TurnObservation)

    @property
    def observation(self) -> TurnObservation:
        return self._observation

    def replace_submission(self, submission: Submission) -> None:
        """Also discard what was observed about the previous submission's turn."""
        self.submission, self._observation = submission, TurnObservation()

    @property
    def phase(self) -> Phase:
        submission, turn = self.submission, self.observation.turn
        if submission.turn_id is None:
            return Phase.QUEUED if submission.submitted_at is None else Phase.SUBMITTING
        if submission.pending_approval and submission.pending_approval.is_takeover:
            return Phase.AWAITING_TAKEOVER
        if turn and turn.ended:
            return Phase.DONE if self.observation.is_accepted else Phase.COLLECTING
        if submission.abort_reason:
            return Phase.ABORTING
        awaits_approval = turn and (submission.pending_approval or turn.status == "needs_input")
        return Phase.AWAITING_APPROVAL if awaits_approval else Phase.POLLING

    @property
    def cost_usd(self) -> float | None:
        if self.observation.events and self.observation.events.usage:
            return self.observation.events.usage.cost_usd
        return self.submission.final_events.cost_usd if self.submission.final_events else None

    @property
    def session_lock_id(self) -> str | None:
        return self.session_lock.owner_id if self.session_lock else None

    @property
    def locked_session_id(self) -> str | None:
        return self.session_lock.session_id if self.session_lock else None

    @property
    def own_session_id(self) -> str | None:
        return self.sessions.get(self.submission.machine_id) if self.submission.machine_id else None

    @property
    def owns_turn(self) -> bool:
        return is_owned_turn(self.observation.turn, self.submission.is_started_here, self.own_session_id)

    @property
    def can_abort_turn(self) -> bool:
        """A denial also aborts a turn that was started elsewhere, as the approval form states."""
        return self.owns_turn or self.submission.abort_reason == "denied"

    def build_key(self, business_key: str | None) -> str:
        return build_chained_key(business_key or build_generated_key(self.id), self.key_number)

    def was_cleared(self, max_tries: int) -> bool:
        return self.max_tries != max_tries

    def is_clear_ambiguous(self, try_number: int, max_tries: int, retries: int) -> bool:
        """
        Whether a try that looks like a retry could be a clear, and the two would do different work.

        If ``retries`` was lowered, a clear can give ``max_tries`` its previous value.
        """
        could_be_clear = self.current_try.number <= max_tries - retries < try_number
        has_generated_key = self.submission.submitted_at is not None and self.business_key_hash is None
        return not self.was_cleared(max_tries) and could_be_clear and has_generated_key


class UnreportedTurn(StoredModel):
    """A copy of a task's state, kept until its turn is reported, because a clear can drop the original."""

    task: TaskRef
    state: Annotated[ExecutionState, Field(alias="record")]


def build_unreported_key(task: TaskRef, region: str | None) -> str:
    """:param region: Identifies one iteration of a loop."""
    return f"{UNREPORTED_PREFIX}{task.key_hash}/{hash_name(region or '')}"


class TurnSource(StoredModel):
    """The ``sai_source`` XCom: the connection to read the turn through, and the locations of its secrets."""

    conn_id: str
    secret_locations: Annotated[
        list[Annotated[str, Field(pattern=r"^[^:]+(:[0-9]+:[0-9]+)?$")]], Field(alias="masks")
    ]


class UsageSummary(StoredModel):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None


class TurnSummary(StoredModel):
    """The ``sai_turn`` XCom. Its texts are redacted."""

    version: int = SUMMARY_VERSION
    turn_id: str | None = None
    session_id: str | None = None
    machine_id: str | None = None
    status: str
    reason: str | None = None
    error_code: str | None = None
    error: str | None = None
    evidence: Items[CriterionResult]
    output_errors: Items[Text]
    #: The agent's final response, if a check failed.
    last_words: str | None = None
    #: The last failed step of a failed turn, with its error.
    failed_step: str | None = None
    usage: UsageSummary = Field(default_factory=UsageSummary)
    approvals: Items[ClosedApproval]
    replayed: bool = False
    queued_seconds: float | None = None
    working_seconds: float | None = None
    archive: str | None = None
    files: Items[CopiedFile]
    #: The agent's output, with its remote paths, if the download failed.
    output: Any = None
