"""The emulator in a separate process, with TLS, routes for the peer triggers, and a request log."""

import asyncio
import json
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

import httpx
import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from airflow_provider_sai.testing import SaiEmulator
from airflow_provider_sai.testing.emulator.records import TurnRecord

API_KEY = "sapi_benchmark"
MESSAGE = "Sign in to the {{vendor}} portal and list the invoices dated in {{month}}."
INPUTS = {"vendor": "Acme", "month": "September 2026"}
# The minimal responses that mean "still running" to HttpSensorTrigger and to the dbt Cloud trigger.
PEER_RESPONSES = {"/pending/": (404, {}), "/api/v2/": (200, {"data": {"status": 3}})}


class Server:
    def __init__(self, certificate: Path, latency: float) -> None:
        self._sai = SaiEmulator(api_key=API_KEY, latency=latency, rate_limits=False, keep_requests=0)
        self._latency = latency
        self._polls: list[tuple[float, str]] = []
        self._connection_times: list[float] = []
        connection_times = self._connection_times

        class CountedProtocol(AutoHTTPProtocol):
            def connection_made(self, transport: asyncio.Transport) -> None:
                connection_times.append(time.time())
                super().connection_made(transport)

        config = uvicorn.Config(
            self._handle_request,
            interface="asgi3",
            http=CountedProtocol,
            lifespan="off",
            log_level="error",
            access_log=False,
            timeout_keep_alive=600,
            backlog=4096,
            ssl_certfile=certificate,
        )
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=config.backlog)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=uvicorn.Server(config).run, args=[[self._listener]], daemon=True).start()

    def get_address(self) -> str:
        return f"127.0.0.1:{self._listener.getsockname()[1]}"

    def get_request_log(self) -> tuple[list[tuple[float, str]], list[float]]:
        """Return the time and path of each poll, and the time at which each connection was opened."""
        return self._polls[:], self._connection_times[:]

    def add_script(self, **script: Any) -> None:
        self._sai.script(**script)

    def add_random_file(self, path: str, size: int) -> None:
        self._sai.add_file(path, os.urandom(size))

    def get_turns(self) -> list[TurnRecord]:
        return self._sai.turns

    def start_turns(self, count: int, **script: Any) -> list[dict[str, str]]:
        """Start ``count`` turns, each on its own machine, and return the ``POST /message`` responses."""
        self._sai.script(times=count, **script)

        async def start_turn(api: httpx.AsyncClient, machine_id: str) -> dict[str, str]:
            self._sai.add_machine(machine_id)
            options = {"inputs": INPUTS, "recordTrajectory": "steps" in script}
            body = {"message": MESSAGE, "wait": False, "machineId": machine_id, "options": options}
            return (await api.post("message", json=body)).raise_for_status().json()

        async def start_all_turns() -> list[dict[str, str]]:
            async with httpx.AsyncClient(
                transport=self._sai.create_transport(),
                base_url=f"https://{self.get_address()}/v1/agents",
                headers={"authorization": f"Bearer {API_KEY}"},
                timeout=None,
            ) as api:
                return await asyncio.gather(*(start_turn(api, f"pc-{index}") for index in range(count)))

        return asyncio.run(start_all_turns())

    async def _handle_request(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        path = scope["path"]
        response = next(
            (response for prefix, response in PEER_RESPONSES.items() if path.startswith(prefix)), None
        )
        if response or path.startswith("/v1/agents/turns/"):
            self._polls.append((time.time(), path))
        if response is None:
            await self._sai.app(scope, receive, send)
            return
        await asyncio.sleep(self._latency)
        status, payload = response
        body = json.dumps(payload).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})


class _Manager(BaseManager):
    pass


_Manager.register("Server", Server)


@contextmanager
def run_server_process(certificate: Path, latency: float) -> Iterator[Server]:
    with _Manager(ctx=multiprocessing.get_context("spawn")) as manager:
        yield manager.Server(certificate, latency)
