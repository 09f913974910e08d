"""Format an approval as a Required Action form or as text, and parse a submitted form."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from airflow_provider_sai.client.models import Answer, Approval, Question, Response
from airflow_provider_sai.utils.text import format_log_line, quote_markdown

APPROVE, APPROVE_FOR_TURN, DENY = "Approve", "Approve for the rest of this turn", "Deny"
STOP = "Stop the turn"
RESUME, CANCEL = "Carry on", "Give up"
SCREEN_PREFIX = "airflow-screen-"
#: A hidden field that identifies the approval that a submitted form displayed.
APPROVAL_ID_PARAM = "sai_approval_id"
#: Followed by the question's number, the placeholder for a ``--pick`` value of ``airflow sai answer``.
PICK_PLACEHOLDER = "ANSWER_"

_RESPONSE_BY_OPTION: dict[str, Response] = {
    **dict.fromkeys((APPROVE, RESUME), "yes"),
    **dict.fromkeys((DENY, STOP, CANCEL), "no"),
    APPROVE_FOR_TURN: "task",
}
#: The response that is recorded when the provider closes a form, by the approval's outcome.
CLOSE_MESSAGES = {
    "closed_elsewhere": "Closed: answered elsewhere, or no longer needed",
    **dict.fromkeys(("unanswered", "expired"), "Closed: not answered in time"),
}
_DENIAL_EFFECTS = {
    "fail": "stops the turn and fails the task",
    "skip": "stops the turn and skips the task",
    "continue": "lets Sai continue without this step",
}


def build_form(
    approval: Approval, rejection: str | None, on_denied: str = "fail", approvers: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the fields of a Required Action. ``rejection`` is why the previous answer was rejected."""
    if is_takeover_request(approval):
        options = [RESUME, CANCEL]
    elif approval.is_link_only:
        options = [STOP]
    else:
        options = [APPROVE, DENY] if approval.questions else [APPROVE, APPROVE_FOR_TURN, DENY]
    params: dict[str, Any] = {}
    for number, question in enumerate(approval.questions, 1):
        params |= _build_question_params(f"question_{number}", question)
    params[APPROVAL_ID_PARAM] = _build_param(approval.approval_id, type="string", const=approval.approval_id)
    paragraphs = _build_paragraphs(approval, rejection, on_denied)
    if approvers:
        paragraphs.append(f"Allowed approvers: {quote_markdown(format_log_line(', '.join(approvers)))}")
    subject_prefix = "Answer rejected. Sai asks again" if rejection else "Sai asks"
    return {
        "subject": f"{subject_prefix}: {_format_title(approval)}",
        "body": "\n\n".join(paragraphs),
        "options": options,
        "params": params,
    }


def build_takeover_request(task_hash: str, description: str, screen_url: str) -> Approval:
    """The provider's own approval. Its id is constant for a task, so that Airflow 3.3 can reopen its form."""
    return Approval(
        approval_id=SCREEN_PREFIX + task_hash,
        title="Manual takeover required",
        description=description,
        approval_type="screen",
        approval_url=screen_url,
        questions=[],
    )


def is_takeover_request(approval: Approval) -> bool:
    return approval.approval_id.startswith(SCREEN_PREFIX)


def parse_answer(form: Mapping[str, Any]) -> Answer | None:
    """Return None if the chosen option is not one of the form's buttons."""
    response = _RESPONSE_BY_OPTION.get(next(iter(form.get("chosen_options") or []), ""))
    fields = form.get("params_input") or {}
    selections: dict[int, list[str]] = {}
    for name in sorted(fields):
        if match := re.fullmatch(r"question_(\d{1,3})(_other)?", name):
            values = fields[name] if isinstance(fields[name], list) else [fields[name]]
            texts = [str(value).strip() if match[2] else str(value) for value in values if value is not None]
            selections.setdefault(int(match[1]), []).extend(filter(None, texts))
    if response == "no" or not any(selections.values()):
        return response and Answer(response=response)
    ordered_selections = [selections[number] for number in sorted(selections)]
    return response and Answer(response=response, selections=ordered_selections)


def describe_approval(approval: Approval) -> str:
    """Describe an approval in one line, for logs and notifiers."""
    parts = [f"{label}: {text}" for label, text in _get_details(approval).items()]
    for number, question in enumerate(approval.questions, 1):
        parts.append(f"Question {number}: {question.message or ''} ({_describe_valid_answers(question)})")
    parts += [f"Screen: {approval.approval_url}"] if is_takeover_request(approval) else []
    # Truncate each part separately, so that a long description does not displace the command.
    return " | ".join(format_log_line(part, 2000) for part in parts)


def build_answer_instructions(approval: Approval, conn_id: str, on_denied: str = "fail") -> str:
    """Describe how to answer without the Required Action form."""
    if approval.is_link_only:
        return f"Complete it at {_get_http_url(approval) or 'the Sai app'}"
    argv = ["airflow", "sai", "answer", "--conn-id", conn_id, approval.approval_id, "yes"]
    if is_takeover_request(approval):
        return f"Then answer on Airflow's Sai page. Or, to resume ('no' cancels), run: {shlex.join(argv)}"
    for number in range(1, len(approval.questions) + 1):
        argv += ["--pick", f"{PICK_PLACEHOLDER}{number}"]
    argv += ["--continue"] if on_denied == "continue" else []
    command = format_log_line(shlex.join(argv))
    return f"To approve (or with 'no' to deny, which {_DENIAL_EFFECTS[on_denied]}), run: {command}"


def _format_title(approval: Approval) -> str:
    return format_log_line(approval.title or "Approval required", 200)


def _describe_valid_answers(question: Question) -> str:
    values = ", ".join(
        shlex.quote(option.value)
        + (f" for {option.label}" if option.label not in (None, option.value) else "")
        for option in question.options
    )
    if not values:
        return "any text"
    quantifier = "one or more" if question.multiple else "one"
    return f"{quantifier} of: {values}{', or any text' if question.allow_other else ''}"


def _get_details(approval: Approval) -> dict[str, str]:
    details = {
        "Request": approval.title,
        "Details": approval.description,
        "Command": approval.command,
        "Directory": approval.cwd,
    }
    return {label: text for label, text in details.items() if text}


def _build_paragraphs(approval: Approval, rejection: str | None, on_denied: str) -> list[str]:
    details = {"Why the previous answer was rejected": rejection} if rejection else {}
    details |= _get_details(approval)
    if approval.title == _format_title(approval):
        del details["Request"]
    paragraphs = [
        f"**{label}**\\\n{quote_markdown(text, exact=label in ('Command', 'Directory'))}"
        for label, text in details.items()
        if text.strip()
    ]
    if is_takeover_request(approval):
        # Relative to the UI's base, because a worker's [api] base_url is often not the one that browsers use.
        screen_path = "sai/dags/" + (approval.approval_url or "").partition("/sai/dags/")[2]
        return [
            *paragraphs,
            f"[Open the computer's screen]({screen_path})",
            f"Do the step there, and then press **{RESUME}**. **{CANCEL}** fails the task.",
        ]
    if approval.is_link_only:
        target = f"<{url}>" if (url := _get_http_url(approval)) else "the Sai app"
        return [*paragraphs, f"Complete this at {target}. The task then continues automatically."]
    return [*paragraphs, f"**{DENY}** {_DENIAL_EFFECTS[on_denied]}."]


def _get_http_url(approval: Approval) -> str | None:
    url = approval.approval_url or ""
    return quote(url, safe=":/?#@!$&*+,;=%") if url.startswith(("https://", "http://")) else None


def _build_question_params(name: str, question: Question) -> dict[str, Any]:
    title = format_log_line(question.message or name, 500)
    labels = {option.value: format_log_line(option.label or option.value, 200) for option in question.options}
    # Every field is optional, because Airflow also validates the fields when the user presses Deny.
    fields = {}
    schema: dict[str, Any]
    if labels and question.multiple:
        schema = {"type": ["array", "null"], "items": {"type": "string"}, "examples": list(labels)}
        fields[name] = _build_param(None, title=title, values_display=labels, **schema)
    elif labels:
        # Airflow looks up the label of the empty choice under "null", and then under "None".
        schema = {"type": ["string", "null"], "enum": [*labels, None]}
        choice_labels = {"None": "(no answer)"} | labels
        fields[name] = _build_param(None, title=title, values_display=choice_labels, **schema)
    if question.allow_other or not labels:
        text_title = "Other answer" if labels else title
        fields[f"{name}_other"] = _build_param(None, title=text_title, type=["string", "null"])
    return fields


def _build_param(value: Any, **schema: Any) -> dict[str, Any]:
    return {"value": value, "description": None, "schema": schema, "source": "task"}
