"""Minimal triggers, which approximate the lower bound on the cost of a trigger and of a poll."""

import asyncio
import functools
import json
import os
import re
import ssl
import time
from collections.abc import AsyncIterator
from typing import Any

import httpx
from airflow.triggers.base import BaseTrigger, TriggerEvent

MAX_CONNECTIONS = 32

_connection_semaphore = asyncio.Semaphore(MAX_CONNECTIONS)
_idle_streams: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
_idle_transports: list[httpx.AsyncHTTPTransport] = []
_connection = json.loads(os.environ["AIRFLOW_CONN_SAI_DEFAULT"])
_get_ssl_context = functools.cache(ssl.create_default_context)


class IdleTrigger(BaseTrigger):
    """Does nothing, and so measures Airflow's own cost per trigger."""

    def serialize(self) -> tuple[str, dict[str, Any]]:
        raise NotImplementedError("Baseline triggers are never stored in a database.")

    async def run(self) -> AsyncIterator[TriggerEvent]:
        yield await asyncio.Future()


class RawStreamsTrigger(IdleTrigger):
    """Polls with bytes on asyncio streams, and handles no error."""

    def __init__(self, turn_id: str, poll_interval: float, delay: float) -> None:
        super().__init__()
        self.turn_id, self.poll_interval, self.delay = turn_id, poll_interval, delay

    async def run(self) -> AsyncIterator[TriggerEvent]:
        next_poll_at = time.time() + self.delay
        while True:
            await asyncio.sleep(next_poll_at - time.time())
            if (status := (await self.get_json(f"/v1/agents/turns/{self.turn_id}"))["status"]) != "running":
                yield TriggerEvent(status)
                return
            next_poll_at += self.poll_interval

    async def get_json(self, path: str) -> Any:
        return await _get_json_over_streams(path)


class BareHttpxTrigger(RawStreamsTrigger):
    """Polls on httpx's lowest public layer, with a prebuilt request, no timeout and no model."""

    @functools.cached_property
    def request(self) -> httpx.Request:
        url = f"{_connection['host']}/v1/agents/turns/{self.turn_id}"
        return httpx.Request("GET", url, headers={"authorization": f"Bearer {_connection['password']}"})

    async def get_json(self, path: str) -> Any:
        async with _connection_semaphore:
            transport = (
                _idle_transports.pop()
                if _idle_transports
                else httpx.AsyncHTTPTransport(verify=_get_ssl_context())
            )
            body = await (await transport.handle_async_request(self.request)).aread()
            _idle_transports.append(transport)
        return json.loads(body)


async def _get_json_over_streams(path: str) -> Any:
    host, port = _connection["host"].removeprefix("https://").split(":")
    async with _connection_semaphore:
        reader, writer = (
            _idle_streams.pop()
            if _idle_streams
            else await asyncio.open_connection(host, port, ssl=_get_ssl_context())
        )
        writer.write(
            f"GET {path} HTTP/1.1\r\nhost: {host}\r\n"
            f"authorization: Bearer {_connection['password']}\r\n\r\n".encode()
        )
        headers = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", headers)[1]))
        _idle_streams.append((reader, writer))
    return json.loads(body)
