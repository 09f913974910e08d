"""Fault injection between the client and the API."""

import random
from dataclasses import dataclass
from typing import Any

from ..endpoints.http_types import HttpResponse, build_json_response
from ..scripts import require_times
from ..settings import require_one_of

_FAULT_KINDS = ("reset", "hang", "html", "truncated", "lost_answer")
_BAD_GATEWAY_HTML = (
    "<html><head><title>502 Bad Gateway</title></head><body><h1>Bad Gateway</h1></body></html>"
)


@dataclass(eq=False)
class Fault:
    endpoint: str
    kind: int | str
    remaining_uses: int | None
    rate: float | None
    expires_at: float
    retry_after: float | str | None
    body: Any

    def __post_init__(self) -> None:
        require_times(self.remaining_uses)
        if not (isinstance(self.kind, int) and 200 <= self.kind <= 599):
            require_one_of("kind, unless it is an HTTP status,", self.kind, _FAULT_KINDS)
        if self.rate is not None and not 0 <= self.rate <= 1:
            raise ValueError(f"rate must be between 0 and 1, not {self.rate!r}.")

    @property
    def is_request_processed(self) -> bool:
        return self.kind in ("truncated", "lost_answer")

    def corrupt_response(self, response: HttpResponse) -> None:
        response.connection_fault = "truncated" if self.kind == "truncated" else "reset"

    def build_response(self) -> HttpResponse:
        """Return the response to a request that the fault prevents from reaching its handler."""
        if self.kind in ("reset", "hang"):
            return HttpResponse(0, connection_fault="hang" if self.kind == "hang" else "reset")
        status = self.kind if isinstance(self.kind, int) else 502
        body = self.body
        if body is None:
            body = (
                _BAD_GATEWAY_HTML
                if self.kind == "html"
                else {"error": f"The emulator was told to answer {status}."}
            )
        response = (
            HttpResponse(status, body.encode(), "text/html")
            if isinstance(body, str)
            else build_json_response(body, status)
        )
        if self.retry_after is not None:
            response.headers["retry-after"] = str(self.retry_after).removesuffix(".0")
        return response


class FaultInjector:
    """The active faults. The oldest fault that matches a request is applied."""

    def __init__(self, seed: int) -> None:
        self._faults: list[Fault] = []
        self._random = random.Random(seed)

    def add(self, fault: Fault) -> None:
        self._faults.append(fault)

    def clear(self) -> None:
        self._faults.clear()

    def consume(self, endpoint: str, now: float) -> Fault | None:
        self._faults = [
            fault for fault in self._faults if fault.remaining_uses != 0 and now < fault.expires_at
        ]
        for fault in self._faults:
            if fault.endpoint in ("*", endpoint) and (
                fault.rate is None or self._random.random() < fault.rate
            ):
                if fault.remaining_uses is not None:
                    fault.remaining_uses -= 1
                return fault
        return None
