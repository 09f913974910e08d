"""The body of ``POST /message``: its template, success criteria, digests and idempotency key."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_sai.client.errors import SaiInvalidRequestError
from airflow_provider_sai.client.values import InputValue, unwrap_numpy_scalar, validate_flag, validate_text
from airflow_provider_sai.utils.stored import hash_text

MAX_KEY_LENGTH = 255
MAX_UPLOAD_BYTES = 25 * 1024 * 1024
MAX_SENTENCE_LENGTH = 4_000
MAX_CHECKS = 20
MAX_CHECK_LENGTH = 1_000
THINKING_LEVELS = ("off", "low", "medium", "high", "xhigh")

INPUT_NAME_PATTERN = r"[A-Za-z_][A-Za-z0-9_]*"
_CHECK_ID = re.compile("[A-Za-z0-9_-]{1,64}")
PLACEHOLDER = re.compile(rf"\{{\{{ *({INPUT_NAME_PATTERN}) *\}}\}}")
_ATTACHMENTS_PREFIX, _CHECK_PREFIX = "sai_digest_files_", "sai_digest_check_"
_DIGEST_NAME = re.compile(f"({_ATTACHMENTS_PREFIX}|{_CHECK_PREFIX})[0-9a-f]{{32}}")

SENTENCE_ID = "success_criteria"
#: Sent with the user's criteria, because Sai reports success for a turn that stopped at a sign-in page.
FINISHED_CHECK = {
    "id": "sai_finished",
    "check": (
        "Sai carried the task out. It did not give up, and it did not stop to wait for a person, as at a "
        "sign-in page, a captcha or a request for a code. Finding that there is nothing to report or nothing "
        "to do counts as carrying it out, and so does leaving out a step that a person declined."
    ),
    "returnEvidence": True,
}
#: Sent after a manual takeover. A replay identifies a follow-up turn by this text, so it must not change.
FOLLOW_UP = (
    "A person has now been at the screen, for the step at which you stopped. Look at the screen, and carry "
    "on with the task from there. Do not repeat anything that is already done. Answer for the whole task."
)
#: A nonexistent session. A message to it replays a known idempotency key, and never starts a turn.
NO_SESSION = "airflow-key-lookup"

Criteria = str | list[dict[str, Any]]
type CriteriaSource = str | Mapping[str, str] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True, repr=False)
class Message:
    """Build ``template`` and ``inputs`` with :func:`build_structured_template`."""

    template: str
    inputs: dict[str, InputValue] = field(default_factory=dict)
    schema: dict[str, Any] | None = None
    criteria: Criteria | None = None
    idempotency_key: str | None = None
    machine_id: str | None = None
    session_id: str | None = None
    model: str | None = None
    thinking_level: str | None = None
    autonomous: bool | None = None
    record_trajectory: bool = False
    attachments: Sequence[Mapping[str, Any]] = ()
    #: Hashes of what a turn does not echo: the attachments and each check's text. With a user-supplied
    #: idempotency key, each is sent as the name of an empty input. That leaves the agent's prompt unchanged,
    #: and Sai echoes the names, so a replay can compare them without stored state.
    digests: Sequence[str] = ()

    def build_body(self) -> dict[str, Any]:
        options = {
            "inputs": self.inputs | dict.fromkeys(self.digests, "") or None,
            "output_schema": self.schema,
            "success_criteria": self.criteria,
            "idempotency_key": self.idempotency_key,
            "thinkingLevel": self.thinking_level,
            "recordTrajectory": self.record_trajectory or None,
        }
        fields = {
            "message": self.template + build_placeholders(self.digests),
            "wait": False,
            "machineId": self.machine_id,
            "sessionId": self.session_id,
            "model": self.model,
            "autonomous": self.autonomous,
            "attachments": list(self.attachments) or None,
            "options": _drop_nulls(options),
        }
        return _drop_nulls(fields)


def build_attachments_digest(content_hashes: Iterable[str]) -> str:
    return _ATTACHMENTS_PREFIX + _compute_digest(" ".join(content_hashes))


def build_check_digest(check_text: str) -> str:
    return _CHECK_PREFIX + _compute_digest(check_text.strip())


def find_attachments_digest(digests: Iterable[str]) -> str | None:
    return next((digest for digest in digests if digest.startswith(_ATTACHMENTS_PREFIX)), None)


def find_digests(inputs: Mapping[str, Any]) -> list[str]:
    return [name for name, value in inputs.items() if value == "" and _DIGEST_NAME.fullmatch(name)]


def build_placeholders(digests: Iterable[str]) -> str:
    return "".join(f"{{{{{digest}}}}}" for digest in digests)


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def normalize_checks(criteria: Any) -> list[dict[str, Any]]:
    """Convert ``{id: check}`` or a list of checks to the API's format, without validating their texts."""
    if isinstance(criteria, Mapping):
        checks = [{"id": check_id, "check": text} for check_id, text in criteria.items()]
        criteria = [criteria] if {"id", "check"} <= criteria.keys() else checks
    if not isinstance(criteria, (list, tuple)) or not all(isinstance(check, Mapping) for check in criteria):
        raise SaiInvalidRequestError(
            "success_criteria must be a string, {id: check}, or a list of {'id': ..., 'check': ...}."
        )
    if not 1 <= len(criteria) <= MAX_CHECKS:
        raise SaiInvalidRequestError(
            f"success_criteria has {len(criteria)} checks; Sai accepts 1 to {MAX_CHECKS}."
        )
    seen_ids = set()
    for check in criteria:
        check_id = check.get("id")
        if not isinstance(check_id, str) or not _CHECK_ID.fullmatch(check_id):
            raise SaiInvalidRequestError(f"Check id {check_id!r} must be 1 to 64 letters, digits, _ or -.")
        if check_id in seen_ids:
            raise SaiInvalidRequestError(f"Two checks have the id {check_id!r}.")
        seen_ids.add(check_id)
        if unknown_keys := check.keys() - {"id", "check", "returnEvidence"}:
            raise SaiInvalidRequestError(
                f"The check {check_id!r} has the key {unknown_keys.pop()!r}; "
                "Sai accepts only id, check and returnEvidence."
            )
        validate_flag(f"returnEvidence of the check {check_id!r}", check.get("returnEvidence", False))
    return [dict(check) for check in criteria]


def validate_criteria(criteria: Any) -> Criteria:
    if isinstance(criteria, str):
        return validate_text("success_criteria", criteria, MAX_SENTENCE_LENGTH)
    return validate_check_texts(normalize_checks(criteria))


def validate_check_texts(checks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for check in checks:
        validate_text(f"The check {check['id']!r}", check.get("check"), MAX_CHECK_LENGTH)
    return checks


def list_criteria(criteria: Criteria | None) -> list[dict[str, Any]]:
    """Return ``criteria`` as a list of checks. A sentence gets the id ``SENTENCE_ID``."""
    if isinstance(criteria, str):
        return [{"id": SENTENCE_ID, "check": criteria, "returnEvidence": True}]
    return criteria or []


def add_finished_check(criteria: Criteria | None, *, is_required: bool) -> Criteria:
    """
    Prepend ``FINISHED_CHECK`` to the user's checks, if the result is within Sai's limits.

    :param is_required: Raise if it is not, instead of returning ``criteria`` unchanged.
    """
    checks = list_criteria(criteria)
    if any(check["id"] == FINISHED_CHECK["id"] for check in checks):
        return checks
    if len(checks) < MAX_CHECKS and all(len(check["check"]) <= MAX_CHECK_LENGTH for check in checks):
        return [FINISHED_CHECK, *checks]
    if is_required:
        raise SaiInvalidRequestError(
            f"on_blocked='ask' adds a check, so success_criteria can have at most {MAX_CHECKS - 1} checks, "
            f"or be a string of at most {MAX_CHECK_LENGTH:,} characters."
        )
    return criteria or []


def build_lookup_message(key: str) -> Message:
    """Return a message that replays the turn of ``key``, if there is one, and never starts a turn."""
    return Message(template="Do nothing.", idempotency_key=key, session_id=NO_SESSION)


def build_structured_template(
    parts: Sequence[str], inputs: Mapping[str, InputValue], *, has_options: bool
) -> tuple[str, dict[str, InputValue]]:
    """
    Return the template and the inputs to send. In ``parts``, text alternates with input names.

    The result is always a structured message, because Sai merges a plain one into the running turn.
    Literal braces are sent as the value of an input, which Sai does not substitute again.
    """
    texts, used_inputs = parts[0::2], {name: inputs[name] for name in parts[1::2]}
    if not used_inputs:
        text = validate_text("message", "".join(texts))
        return (text, {}) if has_options and "{{" not in text else ("{{message}}", {"message": text})
    braces_input = "open_braces"
    while braces_input in used_inputs:
        braces_input += "_"
    if any("{{" in text for text in texts):
        used_inputs[braces_input] = "{{"
    template = "".join(
        f"{{{{{part}}}}}" if index % 2 else part.replace("{{", f"{{{{{braces_input}}}}}")
        for index, part in enumerate(parts)
    )
    return validate_text("message", template), used_inputs


def split_at_inputs(text: str, inputs: Mapping[str, Any]) -> list[str]:
    """Split text into alternating text and input names. Other braces stay in the text."""
    parts, start = [], 0
    for match in PLACEHOLDER.finditer(text):
        if match[1] in inputs:
            parts += [text[start : match.start()], match[1]]
            start = match.end()
    return [*parts, text[start:]]


def validate_placeholders(parts: Sequence[str], inputs: Mapping[str, Any]) -> None:
    """Reject a ``{{name}}`` without an input. If ``inputs`` is empty, the message is not a template."""
    for text in parts[0::2]:
        if inputs and (match := re.search(rf"\{{\{{({INPUT_NAME_PATTERN})\}}\}}", text)):
            raise SaiInvalidRequestError(
                f"message has the placeholder {match[0]}, but no input of that name."
            )


def validate_inputs_used(inputs: Mapping[str, Any], used_names: set[str]) -> None:
    if unused := [name for name in inputs if name not in used_names]:
        raise SaiInvalidRequestError(
            f"The input {unused[0]!r} is unused. Add {{{{{unused[0]}}}}} to the message, or remove it."
        )


def validate_idempotency_key(key: Any) -> str:
    text = str(key) if type(unwrap_numpy_scalar(key)) is int else key
    return validate_text("idempotency_key", text, MAX_KEY_LENGTH)


def validate_thinking_level(level: Any) -> str:
    if (normalized := str(level).strip().lower()) not in THINKING_LEVELS:
        raise SaiInvalidRequestError(
            f"thinking_level must be one of {', '.join(THINKING_LEVELS)}, not {level!r}."
        )
    return normalized


def validate_upload_size(name: str, size: int) -> None:
    if size == 0:
        raise SaiInvalidRequestError(f"The attachment {name!r} is empty.")
    if size > MAX_UPLOAD_BYTES:
        raise SaiInvalidRequestError(f"The attachment {name!r} has {size:,} bytes; the limit is 25 MB.")


def _drop_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def build_generated_key(state_id: str) -> str:
    return f"airflow-{state_id}"


def build_chained_key(first_key: str, number: int) -> str:
    """Return the ``number``-th key after ``first_key``. Every run with that first key gets the same chain."""
    if number == 0:
        return first_key
    suffix = f":sai-retry-{number}"
    is_within_limit = len(first_key.encode()) + len(suffix) <= MAX_KEY_LENGTH
    return (first_key if is_within_limit else hash_text(first_key)) + suffix
