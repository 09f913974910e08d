"""HTTP request, response and error types, shared by the transports and the handlers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

PATH_PREFIX = "/v1/agents/"


@dataclass(slots=True)
class HttpRequest:
    method: str
    path: str
    query: dict[str, str]
    headers: dict[str, str]
    content: bytes
    body: Any = None
    path_params: tuple[str, ...] = ()

    def get_json_object(self) -> dict[str, Any]:
        if not isinstance(self.body, dict):
            raise HttpError(400, "The body must be a JSON object.")
        return self.body


@dataclass(slots=True)
class HttpResponse:
    status: int
    content: bytes = b""
    content_type: str = "application/json"
    headers: dict[str, str] = field(default_factory=dict)
    long_poll_seconds: float = 0
    """For a long poll without new events: the handler is called again for up to this many seconds."""
    connection_fault: Literal["reset", "hang", "truncated"] | None = None
    """The connection failure to simulate instead of sending the complete response."""

    def encode_headers(self) -> list[tuple[bytes, bytes]]:
        headers = {"content-type": self.content_type, "content-length": str(len(self.content))} | self.headers
        return [(name.encode(), value.encode()) for name, value in headers.items()]


def build_json_response(body: object, status: int = 200) -> HttpResponse:
    return HttpResponse(status, json.dumps(body).encode())


def omit_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``fields`` without None values, because Sai omits unset optional fields."""
    return {name: value for name, value in fields.items() if value is not None}


class HttpError(Exception):
    """An error response. ``error`` is a code if ``message`` is set, and otherwise the description."""

    def __init__(self, status: int, error: str, message: str | None = None, **fields: Any) -> None:
        super().__init__(message or error)
        self.response = build_json_response(omit_none({"error": error, "message": message, **fields}), status)
