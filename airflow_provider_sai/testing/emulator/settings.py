"""Configuration of the emulated account: machines, plan, and behaviour that Sai does not specify."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

Plan = Literal["paid", "free"]

USER_ID = "user_emulator"


def require_one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def require_seconds(**durations: float | None) -> None:
    for name, value in durations.items():
        if value is not None and not (isinstance(value, int | float) and value >= 0):
            raise ValueError(f"{name} must be a number of seconds, 0 or more, not {value!r}.")


@dataclass(frozen=True)
class Machine:
    """
    A machine of the emulated account.

    :param online: A message wakes an offline ``cloud`` machine; an offline ``own`` machine rejects it.
    :param start_delay: Seconds from the first message until the machine can start a turn.
    :param fails_to_start: Every turn on the machine fails with ``machine_unavailable``.
    :param allows_code: Whether direct control is enabled on an ``own`` machine.
    """

    id: str
    kind: Literal["cloud", "own"] = "cloud"
    online: bool = True
    start_delay: float = 0
    fails_to_start: bool = False
    name: str | None = None
    os: Literal["windows", "linux", "macOS", "android"] | None = "windows"
    allows_code: bool = True

    def __post_init__(self) -> None:
        require_one_of("kind", self.kind, ("cloud", "own"))
        require_one_of("os", self.os, ("windows", "linux", "macOS", "android", None))
        require_seconds(start_delay=self.start_delay)


@dataclass(frozen=True)
class Readings:
    """
    Options for behaviour that Sai's documentation does not specify.

    :param busy_machine: Whether a message for a machine in use by another session waits, or gets HTTP 409.
    :param replaced_session: Whether a session accepts messages after ``/new-session`` has replaced it.
    :param refused_messages_count: Whether HTTP 409 responses and replays count against the rate limit.
    :param schema_limit: The value of the documented "32 KB", in bytes of compact JSON.
    :param updated_at: A session's ``updatedAt`` changes with each event (``events``), also while it is idle
        (``restless``), or only when it receives a message (``still``).
    :param expired_approval: Whether a turn skips the step and continues when its approval expires, or fails.
    :param has_live_url: Whether the response includes ``liveUrl``, which some servers omit.
    :param unrecorded_turns: Whether ``POST /judge`` accepts a turn sent without ``recordTrajectory``, or
        responds with 409 ``trajectory_not_recorded``.
    """

    busy_machine: Literal["wait", "conflict"] = "wait"
    replaced_session: Literal["open", "closed"] = "open"
    refused_messages_count: bool = True
    schema_limit: int = 32_768
    updated_at: Literal["events", "restless", "still"] = "events"
    expired_approval: Literal["goes_on", "ends"] = "goes_on"
    has_live_url: bool = True
    unrecorded_turns: Literal["judged", "rejected"] = "judged"

    def __post_init__(self) -> None:
        require_one_of("busy_machine", self.busy_machine, ("wait", "conflict"))
        require_one_of("replaced_session", self.replaced_session, ("open", "closed"))
        require_one_of("schema_limit", self.schema_limit, (32_000, 32_768))
        require_one_of("updated_at", self.updated_at, ("events", "restless", "still"))
        require_one_of("expired_approval", self.expired_approval, ("goes_on", "ends"))
        require_one_of("unrecorded_turns", self.unrecorded_turns, ("judged", "rejected"))
