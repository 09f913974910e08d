"""Adapters for the gateway: an ASGI app, and an in-process httpx transport."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any

import httpx

from .gateway import Gateway, parse_request

type Event = MutableMapping[str, Any]
type Receive = Callable[[], Awaitable[Event]]
type Send = Callable[[Event], Awaitable[None]]
type Disconnect = Callable[[Event, bool], None]
"""Closes the connection of an ASGI scope: with a TCP reset if the flag is True, otherwise gracefully."""

# Ends a ``hang`` fault for a client that has no read timeout.
_MAX_HANG_SECONDS = 300


def _build_connection_error(*, reset: bool) -> httpx.TransportError:
    if reset:
        return httpx.ReadError("Connection reset by the emulator")
    return httpx.RemoteProtocolError("The emulator closed the connection before the end of the body")


def _raise_connection_error(scope: Event, reset: bool) -> None:
    """Disconnect without a socket: ``httpx.ASGITransport`` propagates the exception to the client."""
    raise _build_connection_error(reset=reset)


class App:
    def __init__(self, gateway: Gateway, disconnect: Disconnect = _raise_connection_error) -> None:
        self._gateway = gateway
        self._disconnect = disconnect

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (content := await _read_body(receive)) is None:
            return
        request = parse_request(
            scope["method"], scope["raw_path"], scope["query_string"], scope["headers"], content
        )
        response = await self._gateway.handle_request(request)
        if response.connection_fault == "hang":
            with suppress(TimeoutError):
                await asyncio.wait_for(receive(), _MAX_HANG_SECONDS)
        elif response.connection_fault != "reset":
            is_truncated = response.connection_fault == "truncated"
            body = response.content[: len(response.content) // 2] if is_truncated else response.content
            await send(
                {
                    "type": "http.response.start",
                    "status": response.status,
                    "headers": response.encode_headers(),
                }
            )
            await send({"type": "http.response.body", "body": body, "more_body": is_truncated})
        if response.connection_fault:
            self._disconnect(scope, response.connection_fault != "truncated")
            # Wait for ``http.disconnect``; otherwise the server would respond with HTTP 500.
            await receive()


async def _read_body(receive: Receive) -> bytes | None:
    """Return the request body, or None if the client disconnected before sending all of it."""
    chunks = []
    while (event := await receive())["type"] == "http.request":
        chunks.append(event.get("body", b""))
        if not event.get("more_body"):
            return b"".join(chunks)
    return None


class Transport(httpx.AsyncBaseTransport):
    """Unlike ``httpx.ASGITransport``, this enforces the client's read timeout, which ends a ``hang``."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        path, _, query = request.url.raw_path.partition(b"?")
        parsed_request = parse_request(
            request.method, path, query, request.headers.raw, await request.aread()
        )
        try:
            async with asyncio.timeout(request.extensions.get("timeout", {}).get("read")):
                response = await self._gateway.handle_request(parsed_request)
                if response.connection_fault == "hang":
                    await asyncio.sleep(_MAX_HANG_SECONDS)
        except TimeoutError:
            raise httpx.ReadTimeout("The emulator did not respond within the read timeout") from None
        if response.connection_fault:
            raise _build_connection_error(reset=response.connection_fault != "truncated")
        return httpx.Response(
            response.status, headers=response.encode_headers(), stream=httpx.ByteStream(response.content)
        )
