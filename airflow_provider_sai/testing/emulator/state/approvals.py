"""An approval request: its JSON representation and the validation of answers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..endpoints.http_types import HttpError, omit_none
from ..scripts import Ask

STATUS_BY_RESPONSE = {"yes": "approved", "task": "approved_task", "no": "denied"}


@dataclass
class Approval:
    id: str
    ask: Ask
    requested_at: float
    status: str = "pending"

    @property
    def expires_at(self) -> float:
        return math.inf if self.ask.expires_in is None else self.requested_at + self.ask.expires_in

    @property
    def url(self) -> str | None:
        return self.ask.url or (f"https://sai.example/approvals/{self.id}" if self.ask.link_only else None)

    @property
    def questions(self) -> list[dict[str, Any]]:
        return [_normalize_question(question) for question in self.ask.questions or ()]

    def to_json(self) -> dict[str, Any]:
        return omit_none(
            {
                "approvalId": self.id,
                "title": self.ask.title,
                "description": self.ask.description,
                "approvalType": self.ask.type,
                "isLinkOnly": self.ask.link_only,
                "command": self.ask.command,
                "cwd": self.ask.cwd,
                "questions": self.questions or None,
                "approvalUrl": self.url,
                "expiresAt": int(self.expires_at * 1000) if math.isfinite(self.expires_at) else None,
            }
        )

    def get_resulting_status(self, response: str, selections: object) -> str:
        """Return the status after ``response``. Raise HTTP 422 if ``selections`` is invalid."""
        is_choice = self.ask.type == "choice"
        if selections is None:
            return "denied" if is_choice else STATUS_BY_RESPONSE[response]
        if not is_choice:
            raise HttpError(422, "Only a choice takes selections.")
        questions = self.questions
        if not isinstance(selections, list) or len(selections) != len(questions):
            raise HttpError(422, f"selections must have one list for each of the {len(questions)} questions.")
        for question_number, (question, selected_values) in enumerate(
            zip(questions, selections, strict=True), start=1
        ):
            _validate_selection(question_number, question, selected_values)
        return STATUS_BY_RESPONSE[response]


def _normalize_question(question: Mapping[str, Any]) -> dict[str, Any]:
    options = [
        {"value": option, "label": option} if isinstance(option, str) else option
        for option in question.get("options", ())
    ]
    return {"multiple": False, "allowOther": False, **question, "options": options}


def _validate_selection(question_number: int, question: dict[str, Any], selected_values: object) -> None:
    if not (
        isinstance(selected_values, list)
        and selected_values
        and all(isinstance(value, str) and value for value in selected_values)
    ):
        raise HttpError(422, f"Question {question_number} needs a list of one or more values.")
    if len(selected_values) > 1 and not question["multiple"]:
        raise HttpError(422, f"Question {question_number} takes only one value.")
    option_values = [option["value"] for option in question["options"]]
    if option_values and not question["allowOther"]:
        for value in selected_values:
            if value not in option_values:
                raise HttpError(422, f"{value!r} is not an option of question {question_number}.")
