"""The request pipeline: recording, fault injection, authentication, rate limiting, dispatch and latency."""

import asyncio
import json
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from typing import NoReturn
from urllib.parse import parse_qsl

from ..endpoints.http_types import HttpError, HttpRequest, HttpResponse
from ..endpoints.routes import LIVE_PAGE_ENDPOINT, Route, find_route
from ..records import RequestRecord
from ..state.account import Account
from .faults import FaultInjector

type RequestCallback = Callable[[RequestRecord, str], object]

_LONG_POLL_INTERVAL_SECONDS = 0.05


def parse_request(
    method: str, path: bytes, query: bytes, headers: Iterable[tuple[bytes, bytes]], content: bytes
) -> HttpRequest:
    return HttpRequest(
        method,
        path.decode("latin-1"),
        dict(parse_qsl(query.decode("latin-1"))) if query else {},
        {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in headers},
        content,
    )


@dataclass(eq=False)
class Gateway:
    account: Account
    faults: FaultInjector
    api_key: str
    latency: float
    requests: deque[RequestRecord]
    request_counts: Counter[str] = field(default_factory=Counter)
    response_counts: Counter[tuple[str, int]] = field(default_factory=Counter)
    callbacks: list[RequestCallback] = field(default_factory=list)

    async def handle_request(self, request: HttpRequest) -> HttpResponse:
        route, request.path_params = find_route(request.method, request.path)
        record = self._record_request(route, request)
        self._run_callbacks(record, "before")
        with self.account.lock:
            fault = self.faults.consume(route.endpoint, self.account.clock())
        record.fault = fault.kind if fault else None
        if fault and not fault.is_request_processed:
            response = fault.build_response()
        else:
            response = await self._dispatch_request(route, request)
            if fault:
                fault.corrupt_response(response)
        if response.status:
            response.headers["date"] = formatdate(self.account.clock(), usegmt=True)
            record.status = response.status
            with self.account.lock:
                self.response_counts[route.endpoint, response.status] += 1
        self._run_callbacks(record, "after")
        # Latency is applied last, so that a request takes effect even if the client times out.
        if self.latency:
            await asyncio.sleep(self.latency)
        return response

    def _record_request(self, route: Route, request: HttpRequest) -> RequestRecord:
        if request.content and route.endpoint != "upload":
            with suppress(ValueError, RecursionError):
                request.body = json.loads(request.content, parse_constant=_reject_json_constant)
        with self.account.lock:
            record = RequestRecord(
                endpoint=route.endpoint,
                method=request.method,
                path=request.path,
                query=request.query,
                headers=request.headers,
                body=request.body,
                at=self.account.clock(),
            )
            self.requests.append(record)
            self.request_counts[route.endpoint] += 1
        return record

    def _run_callbacks(self, record: RequestRecord, phase: str) -> None:
        for callback in self.callbacks:
            callback(record, phase)

    async def _dispatch_request(self, route: Route, request: HttpRequest) -> HttpResponse:
        account = self.account
        try:
            if (
                route.endpoint != LIVE_PAGE_ENDPOINT
                and request.headers.get("authorization") != f"Bearer {self.api_key}"
            ):
                raise HttpError(401, "The API key is missing, unknown or revoked.")
            with account.lock:
                now = account.clock()
                account.limits.consume(route.endpoint, now)
                response = route.handler(account, request, now)
            elapsed_seconds = 0.0
            while elapsed_seconds < response.long_poll_seconds:
                await asyncio.sleep(_LONG_POLL_INTERVAL_SECONDS)
                elapsed_seconds += _LONG_POLL_INTERVAL_SECONDS
                with account.lock:
                    response = route.handler(account, request, account.clock())
        except HttpError as http_error:
            return http_error.response
        return response


def _reject_json_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
