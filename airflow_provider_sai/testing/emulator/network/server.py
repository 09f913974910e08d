"""Serve the emulator on a loopback socket, with uvicorn in a background thread."""

import asyncio
import socket
import struct
import threading
from concurrent.futures import Future
from contextlib import suppress
from os import PathLike

import uvicorn

from .gateway import Gateway
from .transports import App, Event, Receive, Send

HOST = "127.0.0.1"
type TlsFiles = tuple[str | PathLike[str], str | PathLike[str]]

_ZERO_LINGER = struct.pack("ii", 1, 0)


class Server(uvicorn.Server):
    """A uvicorn server that starts in the constructor and runs until ``stop``."""

    def __init__(self, gateway: Gateway, port: int, tls: TlsFiles | None) -> None:
        self._app = App(gateway, self._disconnect)
        config = uvicorn.Config(
            self._serve_request,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="warning",
            access_log=False,
            # Exceeds the clients' keep-alive timeout, so the server never closes a connection being reused.
            timeout_keep_alive=600,
            ssl_certfile=tls[0] if tls else None,
            ssl_keyfile=tls[1] if tls else None,
        )
        # Raise errors for an invalid certificate or a port in use in the caller's thread.
        config.load()
        listener = socket.create_server((HOST, port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().__init__(config)
        self.port: int = listener.getsockname()[1]
        self._stop_event = asyncio.Event()
        self._running_loop: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(target=self.run, args=([listener],), name="sai-emulator", daemon=True)
        self._thread.start()
        self._loop = self._running_loop.result(timeout=60)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stop_event.set)
        self._thread.join()

    async def main_loop(self) -> None:
        """Wait for ``stop``. uvicorn's own main loop and shutdown poll at intervals, which slows tests."""
        self._running_loop.set_result(asyncio.get_running_loop())
        await self._stop_event.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)

    async def _serve_request(self, scope: Event, receive: Receive, send: Send) -> None:
        # Shutdown cancels pending requests, and uvicorn would log each as an unhandled exception.
        with suppress(asyncio.CancelledError):
            await self._app(scope, receive, send)

    def _disconnect(self, scope: Event, reset: bool) -> None:
        for connection in list(self.server_state.connections):
            transport = connection.transport
            if transport.is_closing() or transport.get_extra_info("peername") != scope["client"]:
                continue
            if reset:
                raw_socket = transport.get_extra_info("socket")
                raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ZERO_LINGER)
                transport.abort()
            else:
                transport.close()
