"""Validate the body of ``POST /message`` against the documented limits, and render its template."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from ..output.schemas import InvalidSchemaError, Schema, compile_schema
from .http_types import HttpError

_STRUCTURING_OPTIONS = ("output_schema", "inputs", "success_criteria")
_OPTIONS = (*_STRUCTURING_OPTIONS, "idempotency_key", "recordTrajectory", "thinkingLevel")
_THINKING_LEVELS = ("off", "low", "medium", "high", "xhigh")
_FIELD_TYPES = {
    "machineId": (str, "a string"),
    "sessionId": (str, "a string"),
    "model": (str, "a string"),
    "autonomous": (bool, "true or false"),
    "attachments": (list, "a list"),
    "options": (dict, "an object"),
}
_PLACEHOLDER = re.compile(r"\{\{\s*([\w.-]+)\s*\}\}")
_DIGEST_INPUT_NAME = re.compile(r"sai_digest_[a-z0-9_]+")
_CHECK_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(frozen=True)
class Message:
    """A validated message."""

    text: str
    body: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    schema: Schema | None = None
    is_structured: bool = False

    @property
    def records_trajectory(self) -> bool:
        return bool(self.options.get("recordTrajectory"))

    @property
    def user_inputs(self) -> dict[str, Any]:
        inputs = self.options.get("inputs", {})
        return {name: value for name, value in inputs.items() if not self._is_digest_input(name)}

    @property
    def user_template(self) -> str:
        return _PLACEHOLDER.sub(
            lambda match: "" if self._is_digest_input(match[1]) else match[0], self.body["message"]
        )

    def _is_digest_input(self, name: str) -> bool:
        return bool(_DIGEST_INPUT_NAME.fullmatch(name)) and self.options.get("inputs", {}).get(name) == ""


def parse_message(body: dict[str, Any], schema_limit: int) -> Message:
    _validate_fields(body)
    options = body.get("options", {})
    _validate_options(options)
    is_structured = any(name in options for name in _STRUCTURING_OPTIONS)
    text = _render_template(body["message"], options.get("inputs", {})) if is_structured else body["message"]
    schema = (
        _compile_output_schema(options["output_schema"], schema_limit) if "output_schema" in options else None
    )
    return Message(text, body, options, schema, is_structured)


def require(condition: object, error_message: str) -> None:
    if not condition:
        raise HttpError(400, error_message)


def _is_bounded_string(value: object, max_length: int) -> bool:
    return isinstance(value, str) and 1 <= len(value) <= max_length


def _validate_fields(body: dict[str, Any]) -> None:
    require(isinstance(body.get("message"), str) and body["message"].strip(), "message is required.")
    require(body.get("wait") is False, "The emulator has no event stream: send wait: false.")
    for name, (expected_type, type_description) in _FIELD_TYPES.items():
        require(
            name not in body or isinstance(body[name], expected_type), f"{name} must be {type_description}."
        )
    for name in _OPTIONS:
        require(name not in body, f"{name} belongs inside options.")


def _validate_options(options: dict[str, Any]) -> None:
    for name in options:
        require(name in _OPTIONS, f"Unknown option {name!r}.")
    validate_idempotency_key(options)
    if "recordTrajectory" in options:
        require(isinstance(options["recordTrajectory"], bool), "recordTrajectory must be true or false.")
    if "thinkingLevel" in options:
        levels = ", ".join(_THINKING_LEVELS)
        require(options["thinkingLevel"] in _THINKING_LEVELS, f"thinkingLevel must be one of {levels}.")
    if "success_criteria" in options:
        validate_criteria(options["success_criteria"], "success_criteria")


def validate_idempotency_key(fields: dict[str, Any]) -> None:
    if "idempotency_key" in fields:
        require(
            _is_bounded_string(fields["idempotency_key"], 255),
            "idempotency_key must have 1 to 255 characters.",
        )


def validate_criteria(criteria: object, field_name: str) -> None:
    if not isinstance(criteria, list):
        require(
            _is_bounded_string(criteria, 4_000),
            f"{field_name} must have 1 to 4,000 characters, or be a list.",
        )
        return
    require(1 <= len(criteria) <= 20, f"{field_name} must have 1 to 20 checks.")
    for check in criteria:
        require(
            isinstance(check, dict) and check.keys() <= {"id", "check", "returnEvidence"},
            "A check is an object with id, check and returnEvidence.",
        )
        require(
            isinstance(check.get("id"), str) and _CHECK_ID.fullmatch(check["id"]),
            "A check's id must be 1 to 64 letters, digits, _ or -.",
        )
        require(_is_bounded_string(check.get("check"), 1_000), "A check must have 1 to 1,000 characters.")
        require(isinstance(check.get("returnEvidence", False), bool), "returnEvidence must be true or false.")
    require(len({check["id"] for check in criteria}) == len(criteria), "Two checks have the same id.")


def _render_template(template: str, inputs: object) -> str:
    if not isinstance(inputs, dict):
        raise HttpError(400, "inputs must be an object.")
    for name, value in inputs.items():
        require(isinstance(value, str | int | float), f"Input {name!r} must be a string, number or boolean.")
    placeholders = set(_PLACEHOLDER.findall(template))
    if missing := sorted(placeholders - inputs.keys()):
        raise HttpError(400, "invalid_template", f"Placeholders without an input: {', '.join(missing)}.")
    if unused := sorted(inputs.keys() - placeholders):
        raise HttpError(400, "invalid_template", f"Inputs without a placeholder: {', '.join(unused)}.")
    rendered_inputs = {
        name: value if isinstance(value, str) else json.dumps(value) for name, value in inputs.items()
    }
    return _PLACEHOLDER.sub(lambda match: rendered_inputs[match[1]], template)


def _compile_output_schema(schema: object, max_bytes: int) -> Schema:
    text = json.dumps(schema, separators=(",", ":"), ensure_ascii=False)
    size = len(text.encode(errors="replace"))
    try:
        if not isinstance(schema, dict):
            raise InvalidSchemaError("it must be an object")
        if size > max_bytes:
            raise InvalidSchemaError(f"it has {size:,} bytes, and the limit is {max_bytes:,}")
        return compile_schema(text)
    except InvalidSchemaError as error:
        raise HttpError(400, "invalid_output_schema", f"output_schema was refused: {error}.") from None
