"""The judge's verdicts. No model runs: a verdict is scripted, or derived from the turns' state."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..scripts import ScriptQueue, VerdictScript
from .results import is_failed_by_block
from .turn import Turn

_SCORES = {"passed": 0.95, "failed": 0.05, "unverifiable": 0.5}


def evaluate_criterion(
    check: Mapping[str, Any], turns: Sequence[Turn], scripts: ScriptQueue[VerdictScript]
) -> dict[str, Any]:
    """Return the entry of the response's ``criteria`` for ``check``."""
    script = scripts.consume(check["check"]) or _derive_verdict(check, turns)
    result = {name: check[name] for name in ("id", "check") if name in check}
    result |= {"verdict": script.verdict, "score": _SCORES[script.verdict]}
    if check.get("returnEvidence"):
        result["evidence"] = script.evidence or f"The emulator's verdict is {script.verdict}; no model ran."
    return result


def combine_verdicts(results: Sequence[Mapping[str, Any]]) -> str:
    verdicts = {result["verdict"] for result in results}
    return next(verdict for verdict in ("failed", "unverifiable", "passed") if verdict in verdicts)


def _derive_verdict(check: Mapping[str, Any], turns: Sequence[Turn]) -> VerdictScript:
    last_turn = turns[-1]
    if not (last_turn.result and last_turn.result.has_final_response):
        return VerdictScript("failed", "The last turn has no final answer.")
    if is_failed_by_block(check, last_turn.script):
        return VerdictScript("failed", f"The agent stopped for a user: {last_turn.script.blocked}")
    for turn in turns:
        for approval in turn.approvals:
            is_subject = check.get("id") == "sai_nothing_denied" or approval.ask.title in check["check"]
            if approval.status in ("denied", "expired") and is_subject:
                return VerdictScript("failed", f"The request {approval.ask.title!r} was {approval.status}.")
    return VerdictScript("passed")
