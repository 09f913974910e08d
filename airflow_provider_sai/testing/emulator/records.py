"""Snapshots of the emulator's state, for assertions. Timestamps come from its ``clock``."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Answer(NamedTuple):
    """A submitted answer to an approval."""

    title: str
    response: str
    selections: list[list[str]] | None = None


@dataclass(frozen=True)
class TurnRecord:
    """A snapshot of a turn. Read ``sai.turns`` again for its current state."""

    id: str
    session_id: str
    """The target session, even while the API reports ``sessionId`` as ``null``."""
    machine_id: str
    message: str
    """The template with ``inputs`` substituted, as the agent receives it."""
    template: str
    """Without the ``{{sai_digest_*}}`` placeholders that the provider appends under a business key."""
    inputs: dict[str, Any]
    """Without the provider's empty ``sai_digest_*`` inputs."""
    options: dict[str, Any]
    """As sent, like ``body``: both include the ``sai_digest_*`` inputs."""
    body: dict[str, Any] = field(repr=False)
    idempotency_key: str | None
    attachments: list[dict[str, Any]]
    status: str
    reason_code: str | None
    output: Any
    aborted: bool
    acted: bool
    """True if the turn started, so it may have had side effects."""
    answers: list[Answer]
    approvals: list[tuple[str, str]]
    """Each approval's title, with ``pending``, ``approved``, ``approved_task``, ``denied`` or ``expired``."""
    joined: list[str]
    """Unstructured messages that were merged into this turn."""
    foreign: bool
    """True for an external turn, which the code under test did not start."""
    sent_to_busy_machine: bool
    sent_at: float
    started_at: float | None
    ended_at: float | None
    """When the machine was released; the status ``finalizing`` starts at this time."""


@dataclass(frozen=True)
class JudgementRecord:
    """One billed ``POST /judge``. A rejected or replayed call creates none."""

    id: str
    turn_ids: list[str]
    task: str
    criteria: list[dict[str, Any]]
    """As in the response: ``check``, ``verdict``, ``score``, and ``id`` and ``evidence`` where set."""
    verdict: str
    idempotency_key: str | None
    created_at: float


@dataclass(frozen=True)
class SessionRecord:
    id: str
    machine_id: str
    active: bool
    """True if this is the API key's current session on the machine."""
    model: str | None
    turn_ids: list[str]
    created_at: float


@dataclass(frozen=True)
class Upload:
    file_id: str
    name: str
    """The submitted file name. The API responds with the last segment of ``path`` instead."""
    mime: str
    size: int
    path: str
    content: bytes = field(repr=False)


@dataclass(slots=True)
class RequestRecord:
    endpoint: str
    method: str
    path: str
    """Not percent-decoded."""
    query: dict[str, str]
    headers: dict[str, str] = field(repr=False)
    body: Any
    """The parsed JSON, if any. The content of a file is in ``sai.uploads``."""
    at: float
    status: int | None = None
    """``None`` until the request is handled, and permanently after a ``reset`` or ``hang`` fault."""
    fault: int | str | None = None
