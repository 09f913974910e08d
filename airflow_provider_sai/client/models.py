"""
Models of Sai's responses. Parsing is lenient, so that a change in the API does not invalidate a response.

Unknown fields and values are kept. A malformed optional field is treated as missing.
"""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    OnErrorOmit,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel

from airflow_provider_sai.client.message import build_placeholders, find_digests


def _coerce_to_text(value: Any) -> Any:
    if value is None:
        return None
    # These texts are stored in Airflow's database, and PostgreSQL rejects NUL.
    return value.replace("\0", "\ufffd") if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


T = TypeVar("T")
#: A list that omits malformed items. In a `type` statement, Pydantic would ignore the default.
Items = Annotated[list[OnErrorOmit[T]], Field(default_factory=list)]
#: Any other JSON value is serialized to text, so that it can still be displayed.
Text = Annotated[str, BeforeValidator(_coerce_to_text)]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Number = Annotated[float, Field(gt=-(2**53), lt=2**53)]
Response = Literal["yes", "no", "task"]

ENDED_STATUSES = ("succeeded", "failed")
OUT_OF_CREDIT_CODES = frozenset({"insufficient_credits", "free_computer_time_exhausted"})


class ApiModel(BaseModel):
    # The API mixes camelCase and snake_case, so both are accepted.
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        extra="allow",
        defer_build=True,
        hide_input_in_errors=True,
    )

    @model_validator(mode="wrap")
    @classmethod
    def _drop_malformed_fields(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return validate(data)
        except ValidationError as error:
            if not isinstance(data, dict):
                raise
            malformed = {detail["loc"][0] for detail in error.errors() if detail["loc"]}
            return validate({name: value for name, value in data.items() if name not in malformed})


class Usage(ApiModel):
    """Sai's model calls in a turn. Only ``/events`` reports a cost, which is less than the billed amount."""

    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cost_usd: Number | None = None


class Evidence(ApiModel):
    """The result of one success check. If the criteria are a string, it has no ``id`` or ``score``."""

    id: Text | None = None
    passed: bool = False
    score: Number | None = None
    evidence: Text | None = None


class TrajectoryInfo(ApiModel):
    recorded: bool = False


class Turn(ApiModel):
    """One message and its result. It echoes ``template`` and ``inputs``, secrets included."""

    turn_id: Text
    status: Text
    session_id: Text | None = None
    machine_id: Text | None = None
    output: Any = Field(default=None, repr=False)
    reason_code: Text | None = None
    error_code: Text | None = None
    raw_answer: Text | None = Field(default=None, repr=False)
    output_errors: Items[Text]
    evidence: Items[Evidence]
    usage: Usage | None = None
    record_trajectory: bool = False
    trajectory: TrajectoryInfo | None = None
    template: str | None = Field(default=None, repr=False)
    inputs: dict[str, Any] | None = Field(default=None, repr=False)
    #: See ``Message.digests``. They are moved here from ``template`` and ``inputs``.
    digests: list[str] = Field(default=[], repr=False, exclude=True)

    def model_post_init(self, context: Any, /) -> None:
        if self.inputs and (digests := find_digests(self.inputs)):
            self.digests = digests
            self.inputs = {name: value for name, value in self.inputs.items() if name not in digests}
            for digest in digests:
                self.template = self.template and self.template.replace(build_placeholders([digest]), "")

    @property
    def ended(self) -> bool:
        """Whether the turn is final."""
        return self.status in ENDED_STATUSES

    @property
    def working(self) -> bool:
        """Whether the turn occupies its machine. True for an unknown status."""
        return not self.ended and self.status != "finalizing"


class Sent(ApiModel):
    """The response to a message: a new turn, the ``replay`` of an earlier one, or only a ``reply``."""

    turn_id: Text | None = None
    session_id: Text | None = None
    machine_id: Text | None = None
    queued: bool = False
    reply: Text | None = None
    replay: Turn | None = None

    @classmethod
    def from_replay(cls, turn: Turn) -> Self:
        return cls(turn_id=turn.turn_id, session_id=turn.session_id, machine_id=turn.machine_id, replay=turn)


class CriterionVerdict(ApiModel):
    """The judge's result for one criterion. If the criteria are a string, it may have no ``id``."""

    id: Text | None = None
    check: Text | None = None
    verdict: Text | None = None
    score: Number | None = None
    evidence: Text | None = None


class Judgement(ApiModel):
    """The response of ``POST /judge``. Each ``verdict`` is ``passed``, ``failed`` or ``unverifiable``."""

    verdict: Text
    judgement_id: Text | None = None
    summary: Text | None = None
    criteria: Items[CriterionVerdict]
    usage: Usage | None = None


class Step(ApiModel):
    """One recorded step. ``screenshot`` only indicates that one exists; fetch it by ``index``."""

    index: Count
    final: bool = False
    timestamp: Text | None = None
    title: Text | None = None
    rationale: Text | None = None
    code: Text | None = None
    error: Text | None = None
    screenshot: Text | None = None


class Trajectory(ApiModel):
    """A turn's steps. Sai lists at most 500."""

    turn_id: Text | None = None
    steps: Items[Step]


class Session(ApiModel):
    """``active`` marks the API key's current session, not a busy one. Times are epoch milliseconds."""

    session_id: Text
    title: Text | None = None
    updated_at: Number | None = None
    active: bool = False


class Option(ApiModel):
    value: Text
    label: Text | None = None


class Question(ApiModel):
    message: Text | None = None
    options: Items[Option]
    multiple: bool = False
    allow_other: bool = False


class Approval(ApiModel):
    """A request that pauses the turn. Its text is untrusted: it can come from a page that the agent read."""

    approval_id: Text
    title: Text | None = None
    description: Text | None = None
    approval_type: Text | None = None
    is_link_only: bool = False
    command: Text | None = None
    cwd: Text | None = None
    questions: Items[Question]
    approval_url: Text | None = None
    expires_at: Number | None = None


class Answer(BaseModel):
    """
    An answer to an :class:`Approval`.

    :param response: ``yes``, ``no``, or ``task`` (yes, also for the turn's later approvals).
    :param selections: For a choice: one list of values for each question.
    """

    model_config = ConfigDict(extra="forbid", defer_build=True)

    response: Response
    selections: list[list[str]] | None = None


class _ApprovalList(ApiModel):
    approvals: Items[Approval]


class Event(ApiModel):
    type: Text | None = None
    data: Any = None
    input: Any = Field(default=None, repr=False)
    error_text: Text | None = None


class Events(ApiModel):
    """The events of a session's latest turn since a cursor."""

    status: Text
    session_id: Text | None = None
    events: Items[Event]
    text: Text | None = None
    cursor: str | int | None = None
    approval: Approval | None = None
    usage: Usage | None = None
    session_usage: Usage | None = None

    @property
    def requests(self) -> list[Approval]:
        """Every approval that the turn has requested, pending or not."""
        payloads = [event.data for event in self.events if event.type == "data-approval-request"]
        return _ApprovalList.model_validate({"approvals": payloads}).approvals

    @property
    def busy(self) -> bool:
        return self.status not in ("idle", "error")


class BlockErrorInfo(ApiModel):
    kind: Text | None = None
    message: Text | None = None


class Block(ApiModel):
    """The result of code that ran under direct control."""

    result: Any = Field(default=None, repr=False)
    error: BlockErrorInfo | None = None


class LiveScreen(ApiModel):
    """``live_url`` grants control of the machine for 30 minutes, so never log or store it."""

    # Sai also sends a socket URL, with a token that can't be revoked.
    model_config = ConfigDict(extra="ignore")

    machine_id: Text | None = None
    #: Some servers omit it.
    live_url: str | None = Field(default=None, repr=False)
    expires_at: Number | None = None


class Approved(ApiModel):
    status: Text | None = None


class Aborted(ApiModel):
    aborted: bool = False
    reason: Text | None = None


class Upload(ApiModel):
    """An uploaded file, for a message's ``attachments``."""

    path: Text | None = None
    name: Text | None = None
    mime: Text | None = None
    size: Count | None = None
    file_id: Text | None = None

    def as_attachment(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_unset=True)


class Auth(ApiModel):
    user_id: Text
    auth_type: Text | None = None


class Machine(ApiModel):
    """``online`` is also true for a hibernated machine, and is independent of whether it is busy."""

    machine_id: Text
    name: Text | None = None
    kind: Text | None = None
    online: bool | None = None
    os: Text | None = None

    @property
    def out_of_reach(self) -> bool:
        """Whether a user-owned machine is offline. A message can start only a cloud machine."""
        return self.kind == "own" and self.online is False


class Plan(ApiModel):
    id: Text | None = None
    title: Text | None = None
    free: bool = False
    unlimited: bool = False


class Credits(ApiModel):
    usd: Number | None = None


class Account(ApiModel):
    user_id: Text
    plan: Plan | None = None
    credits: Credits | None = None


class Model(ApiModel):
    id: Text
    name: Text | None = None
    allowed: bool | None = None


class SessionList(ApiModel):
    sessions: list[OnErrorOmit[Session]]


class MachineList(ApiModel):
    machines: list[OnErrorOmit[Machine]]


class ModelList(ApiModel):
    models: list[OnErrorOmit[Model]]
