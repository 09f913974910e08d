"""The result of one smoke check."""

from dataclasses import dataclass
from typing import Literal

type CheckVerdict = Literal["ok", "BROKEN", "unknown"]


@dataclass(frozen=True)
class SmokeResult:
    question: str
    observed: str
    #: BROKEN means that ``observed`` contradicts an assumption of the provider.
    verdict: CheckVerdict = "ok"


def evaluate_assumption(question: str, is_true: bool) -> SmokeResult:
    """Build the result of a yes-or-no ``question`` for which the provider assumes yes."""
    return SmokeResult(question, "yes" if is_true else "no", "ok" if is_true else "BROKEN")
