"""The result of an ended turn: its output or failure, and the evidence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..endpoints.validation import Message
from ..output.samples import SampleGenerationError, generate_sample
from ..output.schemas import Schema
from ..output.scripted_output import serialize_output
from ..records import TurnRecord
from ..scripts import SAMPLE, Script

NEVER_STARTED_REASONS = ("machine_unavailable", "not_started")
_FINISHED_CHECK_ID = "sai_finished"
_REASONS_WITH_FINAL_RESPONSE = (None, "output_invalid", "criteria_not_met", "criteria_unchecked")
_RAW_ANSWER_BY_REASON = {
    "aborted": "The turn was stopped.",
    "agent_error": "The agent could not finish the task.",
    "criteria_not_met": "The result did not pass every check.",
    "criteria_unchecked": "The checks could not be run.",
    "machine_unavailable": "The computer did not start.",
    "not_started": "The message was not picked up in time.",
    "output_invalid": "I finished, but could not find every value that was asked for.",
}


@dataclass(frozen=True)
class Result:
    output: Any = None
    reason_code: str | None = None
    raw_answer: str | None = None
    error_code: str | None = None
    evidence: Sequence[Mapping[str, Any]] = ()
    output_errors: Sequence[str] | None = None
    final_response: str | None = None

    @property
    def has_final_response(self) -> bool:
        """True if the agent produced a final response, even if it failed validation or a check."""
        return self.reason_code in _REASONS_WITH_FINAL_RESPONSE

    @property
    def text(self) -> str:
        return self.final_response or (
            self.output if isinstance(self.output, str) else self.raw_answer or "Done."
        )


def build_failed_result(reason: str) -> Result:
    return Result(reason_code=reason, raw_answer=_RAW_ANSWER_BY_REASON.get(reason, "The turn failed."))


def is_failed_by_block(check: Mapping[str, Any], script: Script) -> bool:
    """Return True if ``script`` is blocked and ``check`` detects that."""
    detects_block = not script.user_checks_pass or check.get("id") == _FINISHED_CHECK_ID
    return script.blocked is not None and detects_block


def build_scripted_result(script: Script, message: Message, read_turn: Callable[[], TurnRecord]) -> Result:
    if script.blocked is None:
        return _build_result(script, message, read_turn)
    criteria = message.options.get("success_criteria", [])
    checks = [{"check": criteria}] if isinstance(criteria, str) else criteria
    if any(is_failed_by_block(check, script) for check in checks):
        script = replace(script, fail=script.fail or "criteria_not_met")
    elif script.output is SAMPLE and message.schema is None:
        script = replace(script, output=script.blocked)
    return replace(_build_result(script, message, read_turn), final_response=script.blocked)


def _build_result(script: Script, message: Message, read_turn: Callable[[], TurnRecord]) -> Result:
    evidence = _build_evidence(message, script) if script.evidence is None else script.evidence
    if script.fail is not None:
        default_errors = ["/ must match the schema"] if script.fail == "output_invalid" else None
        return Result(
            reason_code=script.fail,
            raw_answer=script.raw_answer or build_failed_result(script.fail).raw_answer,
            error_code=script.error_code,
            evidence=evidence,
            output_errors=script.output_errors or default_errors,
        )
    if script.output is not SAMPLE:
        try:
            output = script.output(read_turn()) if callable(script.output) else script.output
            return Result(serialize_output(output), evidence=evidence)
        except Exception as error:
            # If it propagated on the server thread, the test would only see HTTP 500 responses.
            return Result(reason_code="agent_error", raw_answer=f"The scripted output raised {error!r}.")
    if message.schema is None:
        return Result(f"Sample answer to {read_turn().id}. The emulator runs no agent.", evidence=evidence)
    return _build_sample_result(message.schema, evidence)


def _build_sample_result(schema: Schema, evidence: Sequence[Mapping[str, Any]]) -> Result:
    try:
        output = generate_sample(schema)
        errors = schema.get_errors(output)
    except SampleGenerationError as error:
        errors = [f"/ {error}"]
    if not errors:
        return Result(output, evidence=evidence)
    remediation = (
        "The emulator could not make up data for this schema. Script one with sai.script(output=...)."
    )
    return Result(reason_code="output_invalid", raw_answer=remediation, output_errors=errors)


def _build_evidence(message: Message, script: Script) -> list[dict[str, Any]]:
    criteria, reason = message.options.get("success_criteria"), script.fail
    if criteria is None or reason not in (None, "criteria_not_met"):
        return []
    if isinstance(criteria, str):
        return [{"passed": reason is None, "evidence": _format_evidence(reason is None)}]
    entries = []
    for check in criteria:
        if script.blocked is None:
            passed = reason is None or check is not criteria[-1]
        else:
            passed = not is_failed_by_block(check, script)
        entry = {"id": check["id"], "passed": passed, "score": 0.95 if passed else 0.21}
        entries.append(
            entry | {"evidence": _format_evidence(passed)} if check.get("returnEvidence") else entry
        )
    return entries


def _format_evidence(passed: bool) -> str:
    return f"The emulator {'passed' if passed else 'failed'} this check without judging it."
