"""A bounded pool of keep-alive connections to one host."""

import asyncio
import functools
import ssl
import urllib.request
import zlib

import httpx

from airflow_provider_sai.client.errors import SaiConfigError
from airflow_provider_sai.client.responses import MAX_RESPONSE_BYTES, HttpResponse, build_too_large_error
from airflow_provider_sai.client.settings import ConnectionSettings, is_loopback
from airflow_provider_sai.utils.concurrency import get_shared, start_task

# 1,000 triggers that poll every 3 s need 67 connections at 200 ms latency.
MAX_CONNECTIONS = 96
IDLE_TIMEOUT_SECONDS = 60
# Simultaneous handshakes would block the event loop, and most of those connections would then be idle.
CONNECT_INTERVAL_SECONDS = 0.01


class ConnectionPool:
    """
    A LIFO pool of httpx transports with one connection each.

    httpx's own pool scans every connection and queued request on each request. From a few dozen of them, that
    costs more than the request itself. So requests queue here instead.
    """

    def __init__(self, settings: ConnectionSettings) -> None:
        self._proxy = _resolve_proxy(settings)
        self._ca_bundle = settings.extras.ca_bundle
        self._semaphore = asyncio.Semaphore(MAX_CONNECTIONS)
        self._idle: list[httpx.AsyncBaseTransport] = []
        self._min_idle_count = 0
        self._connect_lock = asyncio.Lock()
        self._has_ssl_context = False
        start_task(self._prune_transports())

    async def send_request(self, request: httpx.Request, timeout: float) -> HttpResponse:
        """``timeout`` includes reading the body, so that a slow stream can't block the caller."""
        async with self._semaphore:
            transport = self._idle.pop() if self._idle else await self._acquire_transport()
            self._min_idle_count = min(self._min_idle_count, len(self._idle))
            try:
                async with asyncio.timeout(timeout):
                    response = await _read_response(await transport.handle_async_request(request))
            except BaseException:
                # After a cancellation httpx can leak the connection, and the next request would block on it.
                await transport.aclose()
                raise
            self._idle.append(transport)
            return response

    async def _acquire_transport(self) -> httpx.AsyncBaseTransport:
        async with self._connect_lock:
            if not self._has_ssl_context:
                # The first transport loads the certificates, which would block the event loop.
                transport = await asyncio.to_thread(self._create_transport)
                self._has_ssl_context = True
                return transport
            if not self._idle:
                await asyncio.sleep(CONNECT_INTERVAL_SECONDS)
            return self._idle.pop() if self._idle else self._create_transport()

    def _create_transport(self) -> httpx.AsyncBaseTransport:
        limits = httpx.Limits(max_connections=1, keepalive_expiry=IDLE_TIMEOUT_SECONDS)
        try:
            return httpx.AsyncHTTPTransport(
                verify=_get_ssl_context(self._ca_bundle), limits=limits, proxy=self._proxy
            )
        except OSError as error:
            raise SaiConfigError(f"ca_bundle={self._ca_bundle!r} can't be read: {error}") from None
        except ImportError:
            raise SaiConfigError("A SOCKS proxy requires socksio. Run: pip install 'httpx[socks]'") from None
        except ValueError, httpx.InvalidURL:
            raise SaiConfigError("The proxy must be a URL such as http://proxy.example:3128.") from None

    async def _prune_transports(self) -> None:
        """Periodically close the transports that were idle for the whole interval."""
        try:
            while True:
                self._min_idle_count = len(self._idle)
                await asyncio.sleep(IDLE_TIMEOUT_SECONDS)
                await self._close_transports(self._min_idle_count)
        finally:
            await self._close_transports(len(self._idle))

    async def _close_transports(self, count: int) -> None:
        unused, self._idle[:count] = self._idle[:count], []
        for transport in unused:
            await transport.aclose()


async def _read_response(response: httpx.Response) -> HttpResponse:
    """Enforce the size limit. httpx would decompress a whole chunk, which can grow by a factor of 1,000."""
    is_compressed = "gzip" in response.headers.get("content-encoding", "")
    decompressor = zlib.decompressobj(16 + zlib.MAX_WBITS) if is_compressed else None
    content = bytearray()
    async for chunk in response.aiter_raw():
        max_length = MAX_RESPONSE_BYTES + 1 - len(content)
        content += decompressor.decompress(chunk, max_length) if decompressor else chunk
        if len(content) > MAX_RESPONSE_BYTES:
            raise build_too_large_error(bytes(content[:4096]))
    return HttpResponse(response.status_code, response.headers, bytes(content))


def get_pool(settings: ConnectionSettings) -> ConnectionPool:
    url, extras = settings.base_url, settings.extras
    key = (ConnectionPool, url.scheme, url.netloc, extras.proxy, extras.ca_bundle)
    return get_shared(key, lambda: ConnectionPool(settings))


@functools.cache
def _get_ssl_context(ca_bundle: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_bundle) if ca_bundle else httpx.create_ssl_context()


def _resolve_proxy(settings: ConnectionSettings) -> str | None:
    url, proxy = settings.base_url, settings.extras.proxy
    # A proxy variable must not route an unencrypted API key for a loopback address to another host.
    is_local = url.scheme == "http" and is_loopback(url.host)
    if not proxy and not is_local and not urllib.request.proxy_bypass(url.netloc.decode()):
        environment_proxies = urllib.request.getproxies()
        proxy = environment_proxies.get(url.scheme) or environment_proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
