"""Scripts, which define the behaviour of the emulated agent and judge."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .settings import require_one_of, require_seconds

SAMPLE: Any = ...
"""The default ``output``: generated sample data. A sentinel, because ``None`` is a valid scripted output."""

LINK_ONLY_TYPES = ("service_connect", "user_input", "phone_verification")


@dataclass(frozen=True)
class Ask:
    """
    An approval that the agent requests. The turn is paused until the approval is answered.

    :param type: The default becomes ``choice`` with ``questions``, or ``service_connect`` with ``link_only``.
    :param questions: In the API's format. An option may be a plain string.
    :param expires_in: Seconds after which the agent continues without an answer.
    :param after: Running time in seconds before the approval is requested.
    """

    title: str
    type: str = "exec"
    description: str | None = None
    command: str | None = None
    cwd: str | None = None
    questions: Sequence[Mapping[str, Any]] | None = None
    link_only: bool = False
    url: str | None = None
    expires_in: float | None = None
    after: float = 0

    def __post_init__(self) -> None:
        require_seconds(expires_in=self.expires_in, after=self.after)
        if self.type in LINK_ONLY_TYPES:
            object.__setattr__(self, "link_only", True)
        elif self.type == "exec" and (self.questions or self.link_only):
            object.__setattr__(self, "type", "service_connect" if self.link_only else "choice")


@dataclass(frozen=True)
class Step:
    """One step of a trajectory. With ``screenshot=False`` its screenshot URL is null."""

    title: str
    rationale: str | None = None
    code: str | None = None
    error: str | None = None
    screenshot: bool = True


@dataclass(frozen=True)
class Script:
    """The scripted behaviour of one turn. ``SaiEmulator.script`` documents the fields."""

    output: Any = SAMPLE
    blocked: str | None = None
    until_screen_is_used: bool = False
    user_checks_pass: bool = False
    fail: str | None = None
    error_code: str | None = None
    raw_answer: str | None = None
    duration: float | None = None
    start_delay: float = 0
    finalizing: float = 0
    status: str | None = None
    approvals: Sequence[Ask] = ()
    progress: Sequence[str] | None = None
    steps: Sequence[Step] | int | None = None
    evidence: Sequence[Mapping[str, Any]] | None = None
    output_errors: Sequence[str] | None = None
    reply: str | None = None
    queued: bool = False

    def __post_init__(self) -> None:
        require_seconds(duration=self.duration, start_delay=self.start_delay, finalizing=self.finalizing)
        if not isinstance(self.approvals, Sequence) or not all(
            isinstance(ask, Ask) for ask in self.approvals
        ):
            raise TypeError(f"approvals must be a list of Ask, not {self.approvals!r}.")
        if not isinstance(self.steps, int) and not all(isinstance(step, Step) for step in self.steps or ()):
            raise TypeError(f"steps must be an int or a list of Step, not {self.steps!r}.")
        if self.until_screen_is_used and self.blocked is None:
            raise ValueError("until_screen_is_used requires blocked to be set.")
        if self.user_checks_pass and self.blocked is None:
            raise ValueError("user_checks_pass requires blocked to be set.")
        if isinstance(self.progress, str):
            raise TypeError(f"progress must be a list of strings, not {self.progress!r}.")


@dataclass(frozen=True)
class VerdictScript:
    """The judge's result for one criterion."""

    verdict: str
    evidence: str | None = None

    def __post_init__(self) -> None:
        require_one_of("verdict", self.verdict, ("passed", "failed", "unverifiable"))


@dataclass(eq=False)
class _QueueEntry[T]:
    script: T
    when: str | None
    remaining_uses: int | None


class ScriptQueue[T]:
    """Pending scripts, matched by a substring of a message or criterion. The oldest match is used."""

    def __init__(self) -> None:
        self._entries: list[_QueueEntry[T]] = []

    def add(self, script: T, when: str | None, times: int | None) -> None:
        require_times(times)
        self._entries.append(_QueueEntry(script, when, times))

    def consume(self, text: str) -> T | None:
        for entry in self._entries:
            if entry.when is None or entry.when in text:
                if entry.remaining_uses is not None:
                    entry.remaining_uses -= 1
                    if not entry.remaining_uses:
                        self._entries.remove(entry)
                return entry.script
        return None


def require_times(times: int | None) -> None:
    if times is not None and not (isinstance(times, int) and times >= 1):
        raise ValueError(f"times must be 1 or more, or None for no limit, not {times!r}.")
