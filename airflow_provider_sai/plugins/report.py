"""
Render HTML: the report of a turn, and the template environment that all pages share.

A worker imports this to write an archive, so it must not import FastAPI.
"""

import base64
import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import resources
from typing import Any, Literal, NamedTuple

import jinja2

from airflow_provider_sai.client.message import PLACEHOLDER
from airflow_provider_sai.client.models import Evidence, Step, Turn, Usage
from airflow_provider_sai.coordination.history import TurnHistoryEntry, TurnTotals
from airflow_provider_sai.execution.redaction import TurnRedactor
from airflow_provider_sai.execution.state import CriterionResult, TurnSummary, UsageSummary
from airflow_provider_sai.utils.text import escape_control_characters, format_duration

#: Each value is also a CSS class.
type Severity = Literal["success", "danger", "warning", "info", "neutral"]

MAX_LISTED_STEPS = 500
MAX_TEXT_LENGTH = 100_000
ENDED_TASK_STATES = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})
WITHHELD_NOTICE = (
    "The message and the agent's text are withheld, because their secrets can't be located and redacted. "
    "Sai did not echo them, the API key has changed, or the sai_source XCom was edited."
)

_STYLE_FILES = ("page.css", "player.css", "tables.css")
_SCRIPT_FILES = ("page.js", "player.js", "actions.js")
_TURN_TEXT_FIELDS = ("template", "inputs", "output", "raw_answer", "output_errors")
_STEP_TEXT_FIELDS = ("title", "rationale", "code", "error")
_FAILURE_HEADLINES = {
    "aborted": "The turn was aborted",
    "agent_error": "The agent could not finish",
    "answer_unreadable": "Sai's response is malformed",
    "approval_required": "Stopped at an approval that this task is not allowed to give",
    "approval_timeout": "An approval timed out",
    "blocked": "The agent stopped before the task was done",
    "contact_lost": "The connection to Sai was lost",
    "criteria_not_met": "The agent finished, but a check failed",
    "criteria_unchecked": "The agent finished, but the checks could not run",
    "denied": "An approval was denied",
    "download_failed": "The work was done, but a download failed",
    "free_computer_time_exhausted": "The account's free computer time is exhausted",
    "insufficient_credits": "The account is out of credits",
    "machine_unavailable": "The computer did not start",
    "not_started": "Sai did not start the turn",
    "output_invalid": "The output does not match the schema",
    "output_undeliverable": "The work was done, but its output could not be delivered",
    "timeout": "The turn timed out",
}
_NO_TURN = "This try has no Sai turn"
_AWAITING_WORKER = ("The task is waiting for a worker", "It requests a computer when it starts.")
_NOTHING_SENT = "It sent nothing to Sai in this try."
#: The headline and the note for a try without a turn, by task state.
_NO_TURN_TEXTS = {
    None: ("The task is not scheduled yet", "It is waiting for its upstream tasks or its Dag run."),
    "scheduled": _AWAITING_WORKER,
    "queued": _AWAITING_WORKER,
    "running": (f"{_NO_TURN} yet", "The task is starting. The turn appears here when it starts."),
    "up_for_retry": ("The task is waiting for its retry", "The last try ended before it recorded a turn."),
    "skipped": ("The task was skipped", _NOTHING_SENT),
    "upstream_failed": ("An upstream task failed", "This task did not run, and sent nothing to Sai."),
    "removed": ("The task is no longer in the Dag", _NOTHING_SENT),
    "failed": (_NO_TURN, "It failed, or was marked as failed, before it recorded a turn. See the task log."),
    "success": (_NO_TURN, "It was marked as a success, or it only locks a computer for a SaiSession."),
}


class WaitStatus(NamedTuple):
    """What a task waits for, or why it has no turn."""

    headline: str
    note: str
    needs_user: bool = False


class StatusBanner(NamedTuple):
    severity: Severity
    headline: str
    #: The reason code or the turn status, as it appears in logs.
    code: str | None = None
    #: The task's error message, if Sai's turn does not explain the failure.
    message: str = ""
    #: What happens next, or what the user can do.
    note: str = ""


@dataclass(frozen=True)
class TabContext:
    """The data that the task tab has and an archive lacks."""

    try_number: int | None = None
    all_try_numbers: Sequence[int] = ()
    screenshot_query: str = ""
    #: Empty while the turn can still change at Sai.
    etag: str = ""
    #: The request to Sai failed, so the browser keeps a more complete page if it has one.
    is_degraded: bool = False
    #: The turns of all tries, oldest first.
    turns: Sequence[TurnHistoryEntry] = ()


@dataclass
class TurnReport:
    """Text from Sai is added only through ``add_turn`` and ``add_steps``, which redact it."""

    turn_id: str | None = None
    #: None until the try has ended.
    summary: TurnSummary | None = None
    #: None in an archive.
    task_state: str | None = None
    wait_status: WaitStatus | None = None
    turn: Turn | None = None
    #: None if the steps were not read.
    steps: list[Step] | None = None
    #: Explanations of missing data.
    notices: list[str] = field(default_factory=list)

    def add_turn(self, turn: Turn, redactor: TurnRedactor) -> None:
        # An allowlist: a numeric secret must not redact a score or a step index, and a field that Sai adds
        # later could contain a secret.
        safe_fields = {"turn_id", "status", "session_id", "machine_id", "reason_code", "error_code", "usage"}
        evidence = [
            Evidence(
                passed=check.passed, score=check.score, **_redact_fields(check, ("id", "evidence"), redactor)
            )
            for check in turn.evidence
        ]
        self.turn = Turn(
            **turn.model_dump(include=safe_fields | {"record_trajectory", "trajectory"}),
            **_redact_fields(turn, _TURN_TEXT_FIELDS, redactor),
            evidence=evidence,
        )
        if not redactor.is_complete:
            self.notices.append(WITHHELD_NOTICE)

    def add_steps(self, steps: list[Step], redactor: TurnRedactor) -> None:
        self.steps = []
        for step in steps:
            texts = _redact_fields(step, _STEP_TEXT_FIELDS, redactor)
            if step.error:
                texts.setdefault("error", "The error message is withheld.")
            metadata = step.model_dump(include={"index", "final", "timestamp"})
            screenshot_path = step.screenshot and build_screenshot_path(step.index)
            self.steps.append(Step(**metadata, **texts, screenshot=screenshot_path))

    @property
    def checks(self) -> list[CriterionResult]:
        if self.summary and self.summary.evidence:
            return self.summary.evidence
        evidence = self.turn.evidence if self.turn else []
        return [CriterionResult.model_validate(check.model_dump(exclude={"check"})) for check in evidence]

    @property
    def schema_errors(self) -> list[str]:
        source = self.summary if self.summary and self.summary.output_errors else self.turn
        return source.output_errors if source else []

    @property
    def usage(self) -> UsageSummary | Usage | None:
        usages = (source.usage for source in (self.summary, self.turn) if source)
        return next((usage for usage in usages if usage and usage.input_tokens is not None), None)

    @property
    def has_truncated_steps(self) -> bool:
        if not self.steps or len(self.steps) < MAX_LISTED_STEPS:
            return False
        return not (self.steps[-1].final and self.steps[-1].index < MAX_LISTED_STEPS)


def has_recording(turn: Turn) -> bool:
    return turn.record_trajectory or bool(turn.trajectory and turn.trajectory.recorded)


def build_screenshot_path(index: int) -> str:
    """The path is relative to the page."""
    return f"screenshots/{index:04d}.jpg"


def render_report(report: TurnReport, tab: TabContext | None = None) -> bytes:
    """:param tab: None for an archive."""
    banner = _build_banner(report)
    return render_template(
        "report.html",
        report=report,
        turn=report.turn,
        summary=report.summary,
        banner=banner,
        initial_step=_select_initial_step(report.steps or [], banner.severity),
        tab=tab,
        totals=TurnTotals.from_entries(list(tab.turns if tab else ())),
        # A page that is opened from disk has no origin for 'self' to match.
        content_policy=None if tab else build_content_policy("img-src 'self' file:", "form-action 'none'"),
        split_message=_split_message,
        format_output=_format_output,
        max_steps=MAX_LISTED_STEPS,
    )


def render_template(template_name: str, **context: Any) -> bytes:
    return _get_environment().get_template(template_name).render(context).encode(errors="backslashreplace")


@functools.cache
def build_content_policy(*directives: str) -> str:
    """Return a Content-Security-Policy that allows only the inline style and script, and ``directives``."""
    hashes = (f"style-src {_hash_assets(_STYLE_FILES)}", f"script-src {_hash_assets(_SCRIPT_FILES)}")
    return "; ".join(("default-src 'none'", "base-uri 'none'", *hashes, *directives))


def _redact_fields(
    source: Turn | Step | Evidence, names: tuple[str, ...], redactor: TurnRedactor
) -> dict[str, Any]:
    return {name: redactor(getattr(source, name)) for name in names} if redactor.is_complete else {}


def _build_banner(report: TurnReport) -> StatusBanner:
    summary, turn, wait = report.summary, report.turn, report.wait_status
    if summary and (summary.reason or summary.error):
        message, _, note = (summary.error or "").partition("\n")
        if summary.status == "not_sent":
            return StatusBanner("danger", "Nothing was sent to Sai", summary.reason, message, note)
        has_details = report.schema_errors or report.checks or (turn and turn.raw_answer)
        if has_details and summary.reason in ("output_invalid", "blocked", turn and turn.reason_code):
            message = ""
        return _build_failure_banner(summary.reason, summary.error_code, message, note)
    # The turn can have resumed since the task saved its wait. During a takeover, the turn's status is failed.
    if wait and not (turn and wait.needs_user and turn.status not in ("needs_input", "failed")):
        return StatusBanner("warning" if wait.needs_user else "neutral", wait.headline, note=wait.note)
    if turn and turn.status == "failed":
        return _build_failure_banner(turn.reason_code, turn.error_code)
    if (turn and turn.status == "succeeded") or (summary and summary.status == "succeeded"):
        if report.task_state in ("failed", "up_for_retry"):
            return StatusBanner(
                "warning", "The turn succeeded, but this try failed", note="See the task log."
            )
        return _build_success_banner(summary)
    if turn:
        return _build_running_banner(turn.status, report.task_state)
    if report.turn_id or report.notices:
        return StatusBanner("warning", "The turn can't be read")
    headline, note = _NO_TURN_TEXTS.get(report.task_state, _NO_TURN_TEXTS["running"])
    return StatusBanner("neutral", headline, note=note)


def _build_success_banner(summary: TurnSummary | None) -> StatusBanner:
    if summary and summary.replayed:
        note = "Its idempotency_key was used before, so this is that turn's result, and nothing was sent."
        return StatusBanner("success", "Replayed an earlier turn that succeeded", note=note)
    approvals = summary.approvals if summary else []
    denials = "; ".join(
        f"{approval.title or 'Untitled request'} ({approval.by or 'unknown user'})"
        for approval in approvals
        if approval.outcome == "denied"
    )
    if denials:
        return StatusBanner(
            "warning", "The turn succeeded without a denied step", message=f"Denied: {denials}."
        )
    if any(approval.outcome == "carried_on" for approval in approvals):
        return StatusBanner("success", "The turn succeeded after a manual takeover")
    return StatusBanner("success", "The turn succeeded")


def _build_failure_banner(
    reason: str | None, error_code: str | None, message: str = "", note: str = ""
) -> StatusBanner:
    headlines = (_FAILURE_HEADLINES[code] for code in (error_code, reason) if code in _FAILURE_HEADLINES)
    codes = " · ".join(filter(None, (reason, error_code)))
    return StatusBanner("danger", next(headlines, "The turn failed"), codes, message, note)


def _build_running_banner(status: str, task_state: str | None) -> StatusBanner:
    if status == "finalizing":
        return StatusBanner("info", "Sai is generating the output and running the checks", status)
    if task_state in ENDED_TASK_STATES:
        return StatusBanner("warning", "This try has ended, but its turn is still running", status)
    if status == "needs_input":
        note = "The request is under Required Actions or in the task log."
        return StatusBanner("warning", "Sai is waiting for a user", status, note=note)
    return StatusBanner("info", "Sai is working", status)


def _select_initial_step(steps: list[Step], severity: Severity) -> int:
    """Return the index of the first step after a success, else of the last failed or the latest step."""
    if severity == "success":
        return 0
    failed_indexes = [index for index, step in enumerate(steps) if step.error and severity == "danger"]
    return max(failed_indexes, default=len(steps) - 1)


def _split_message(turn: Turn) -> Iterator[tuple[str, str | None]]:
    """Yield each part of the message as the agent read it, with the name of the input that it came from."""
    inputs, parts = turn.inputs or {}, PLACEHOLDER.split(turn.template or "")
    for index, part in enumerate(parts):
        if index % 2 == 0:
            yield part, None
        else:
            value = inputs.get(part, f"{{{{{part}}}}}")
            is_whole_message = parts == ["", part, ""]
            yield value if isinstance(value, str) else json.dumps(value), None if is_whole_message else part


def _format_output(output: Any) -> str:
    if isinstance(output, str):
        return output
    chunks, length = [], 0
    for chunk in json.JSONEncoder(indent=2, ensure_ascii=False).iterencode(output):
        chunks.append(chunk)
        if (length := length + len(chunk)) > MAX_TEXT_LENGTH:
            break
    return "".join(chunks)


def _truncate_text(text: str, limit: int = MAX_TEXT_LENGTH) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… [truncated at {limit:,} characters]"


@functools.cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("airflow_provider_sai.plugins", "assets"),
        auto_reload=False,
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    environment.filters |= {
        "truncate_text": _truncate_text,
        "format_usd": lambda amount: f"${amount:,.4f}" if 0 < amount < 1 else f"${amount:,.2f}",
        "format_duration": format_duration,
        "format_time": lambda seconds: datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds"),
        "format_count": lambda count, noun: f"{count:,} {noun}{'' if count == 1 else 's'}",
    }
    environment.globals |= {"style": _read_assets(_STYLE_FILES), "script": _read_assets(_SCRIPT_FILES)}
    return environment


def _read_assets(names: tuple[str, ...]) -> str:
    assets = resources.files("airflow_provider_sai.plugins") / "assets"
    return "".join((assets / name).read_text("utf-8") for name in names)


def _hash_assets(names: tuple[str, ...]) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(_read_assets(names).encode()).digest()).decode()}'"
