"""The client for Sai's endpoints, and the retry policy that callers can apply to it."""

import asyncio
import email.utils
import functools
import math
import random
import time
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import quote, urlencode

import httpx
import tenacity

from airflow_provider_sai.client import models
from airflow_provider_sai.client.errors import (
    TRANSIENT_ERRORS,
    SaiApiError,
    SaiError,
    SaiInvalidRequestError,
    SaiResponseTooLargeError,
    SaiUnavailableError,
    SaiUnreadableError,
    is_key_unused,
)
from airflow_provider_sai.client.message import Criteria, Message, build_lookup_message, validate_upload_size
from airflow_provider_sai.client.pool import get_pool
from airflow_provider_sai.client.responses import HttpResponse, build_api_error, parse_response
from airflow_provider_sai.client.settings import API_PREFIX, ConnectionSettings
from airflow_provider_sai.utils.secrets import TextRedactor

MIN_UPLOAD_BYTES_PER_SECOND = 100_000
BLOCK_TIMEOUT_SECONDS = 300
# Added to request_timeout, because the judge responds only after its model calls.
JUDGE_TIMEOUT_SECONDS = 90
#: A malformed response counts as a transient error for this long.
MALFORMED_RESPONSE_TIMEOUT_SECONDS = 300
# After this time a worker leaves the retries to a trigger, which occupies no worker slot.
WORKER_RETRY_TIMEOUT_SECONDS = 4


class SaiClient:
    """
    Each method makes one request. To retry it, use ``call_with_retries``.

    :param load_settings: Reads the connection. Called on first use, and again after HTTP 401.
    :param on_rate_limit: Called with the endpoint of each HTTP 429.
    """

    def __init__(
        self,
        load_settings: Callable[[], Awaitable[ConnectionSettings]],
        on_rate_limit: Callable[[str], None] = lambda endpoint: None,
    ) -> None:
        self._load_settings = load_settings
        self._on_rate_limit = on_rate_limit
        self._settings: ConnectionSettings | None = None
        self._loaded_at = self._rejected_at = -math.inf
        self._load_lock = asyncio.Lock()
        #: Applied to each error message, because the response body can quote the request.
        self.redactor = TextRedactor()

    @property
    def api_key(self) -> str:
        """Empty until the connection has been read."""
        return self._settings.api_key if self._settings else ""

    async def get_settings(self, max_age: float = math.inf) -> ConnectionSettings:
        async with self._load_lock:
            if self._settings is None or time.time() - self._loaded_at > max_age:
                try:
                    self._settings = await self._load_settings()
                except SaiError:
                    # Airflow reports an unavailable secrets backend as a missing connection.
                    if self._settings is None:
                        raise
                self._loaded_at = time.time()
            return self._settings

    async def send_message(self, message: Message) -> models.Sent:
        response = await self._call_api("POST", "message", json=message.build_body())
        sent = parse_response(models.Sent, response)
        extra = sent.model_extra or {}
        if extra.get("idempotent_replay"):
            return models.Sent.from_replay(parse_response(models.Turn, response))
        # Older servers return a reply that starts no turn in the "error" field.
        if reply := sent.reply or extra.get("error"):
            sent.reply = self.redactor(str(reply))
        elif sent.turn_id is None and not extra.get("handled"):
            # A turn may have started, so this response must not count as a rejection.
            raise SaiUnreadableError("The response to POST /message has no turn id.", status=response.status)
        return sent

    async def get_turn(self, turn_id: str) -> models.Turn:
        """Read a turn. It is final once ``status`` is ``succeeded`` or ``failed``."""
        return parse_response(models.Turn, await self._call_api("GET", "turns", _encode_segment(turn_id)))

    async def judge_turns(
        self, turn_ids: Sequence[str], criteria: Criteria, idempotency_key: str, task: str | None = None
    ) -> models.Judgement:
        """Evaluate ended turns of one session against ``criteria``. Billed. Rate limit: 120/hour."""
        body = {"turns": list(turn_ids), "criteria": criteria, "idempotency_key": idempotency_key}
        body |= {} if task is None else {"task": task}
        response = await self._call_api("POST", "judge", json=body, extra_timeout=JUDGE_TIMEOUT_SECONDS)
        return parse_response(models.Judgement, response)

    async def get_trajectory(self, turn_id: str) -> models.Trajectory:
        """Read the steps of a turn that was sent with ``record_trajectory``."""
        response = await self._call_api("GET", "turns", f"{_encode_segment(turn_id)}/trajectory")
        return parse_response(models.Trajectory, response)

    async def get_screenshot(self, turn_id: str, index: int) -> bytes:
        """Return the JPEG screenshot that precedes step ``index``."""
        suffix = f"{_encode_segment(turn_id)}/trajectory/screenshots/{index:d}"
        response = await self._call_api("GET", "turns", suffix)
        if not response.content.startswith(b"\xff\xd8"):
            raise SaiUnavailableError(f"Screenshot {index} is not a JPEG.", status=response.status)
        return response.content

    async def new_session(self, machine_id: str) -> str:
        """
        Create a session, make it the API key's current one, and return its id.

        Rate limit: 200/hour, or 20/hour on a free plan.
        """
        body = {"machineId": machine_id, "channel": "api"}
        response = await self._call_api("POST", "new-session", json=body)
        return parse_response(models.Session, response).session_id

    async def list_sessions(self, machine_id: str) -> list[models.Session]:
        """List a machine's 20 newest sessions, including those of other API keys and of Sai's apps."""
        query = urlencode({"machineId": machine_id, "channel": "api"})
        response = await self._call_api("GET", "sessions", f"?{query}")
        return parse_response(models.SessionList, response).sessions

    async def get_events(
        self, session_id: str, since: str | int | None = None, wait: int = 0
    ) -> models.Events:
        """
        Read the progress, the pending approval and the cost. Rate limit: 1,200/hour.

        :param wait: Seconds to long-poll for a new event.
        """
        if not 0 <= wait <= 60:
            raise SaiInvalidRequestError(f"wait must be from 0 to 60 seconds, not {wait}.")
        query = {"sessionId": session_id, "wait": wait} | ({} if since is None else {"since": since})
        response = await self._call_api("GET", "events", f"?{urlencode(query)}", extra_timeout=wait)
        return parse_response(models.Events, response)

    async def approve(
        self, approval_id: str, response: models.Response, selections: list[list[str]] | None = None
    ) -> models.Approved:
        """Answer an approval. For a choice, ``yes`` without ``selections`` counts as a denial."""
        body: dict[str, Any] = {"approvalId": approval_id, "response": response}
        body |= {} if selections is None else {"selections": selections}
        return parse_response(models.Approved, await self._call_api("POST", "approve", json=body))

    async def abort(self, session_id: str) -> models.Aborted:
        """Abort the turn that the session is currently running. Rate limit: 20/hour."""
        response = await self._call_api("POST", "abort", json={"sessionId": session_id})
        return parse_response(models.Aborted, response)

    async def upload(self, name: str, content: bytes) -> models.Upload:
        """Upload a file of at most 25 MB, to attach to a message. Rate limit: 30/hour."""
        validate_upload_size(name, len(content))
        response = await self._call_api(
            "POST",
            "upload",
            content=content,
            headers={
                "x-filename": quote(name, safe="", errors="surrogateescape"),
                "content-type": "application/octet-stream",
            },
            extra_timeout=len(content) / MIN_UPLOAD_BYTES_PER_SECOND,
        )
        return parse_response(models.Upload, response)

    async def get_auth(self) -> models.Auth:
        """Identify the account that owns the API key."""
        return parse_response(models.Auth, await self._call_api("GET", "auth"))

    async def get_server_time(self) -> float | None:
        """Return Sai's clock in whole epoch seconds, or None without a valid ``Date`` header."""
        fields = email.utils.parsedate_tz((await self._call_api("GET", "auth")).headers.get("date"))
        return email.utils.mktime_tz(fields) if fields else None

    async def list_machines(self) -> list[models.Machine]:
        """List the account's machines."""
        return parse_response(models.MachineList, await self._call_api("GET", "machines")).machines

    async def get_account(self) -> models.Account:
        """Read the account's plan and credits."""
        return parse_response(models.Account, await self._call_api("GET", "account"))

    async def list_models(self) -> list[models.Model]:
        """List the models, and whether the plan allows each."""
        return parse_response(models.ModelList, await self._call_api("GET", "models")).models

    async def live_screen(self, machine_id: str) -> models.LiveScreen:
        """Create a link to a machine's live screen. Rate limit: 120/hour."""
        return parse_response(models.LiveScreen, await self._call_live_api("POST", machine_id))

    async def revoke_live_screen(self, machine_id: str) -> None:
        """Revoke all links to a machine's live screen, whoever created them. Rate limit: 120/hour."""
        await self._call_live_api("DELETE", machine_id)

    async def open_control(self, machine_id: str) -> None:
        """Lease a machine for direct control, unless this API key has the lease. Rate limit: 30/hour."""
        await self._call_control_api("POST", machine_id)

    async def run_block(self, machine_id: str, code: str) -> models.Block:
        """Run JavaScript under a lease. Rate limit: 3,000/hour."""
        body = {"code": code, "timeoutMs": BLOCK_TIMEOUT_SECONDS * 1000}
        response = await self._call_control_api(
            "POST", machine_id, "/exec", json=body, extra_timeout=BLOCK_TIMEOUT_SECONDS
        )
        return parse_response(models.Block, response)

    async def close_control(self, machine_id: str) -> None:
        """End a lease. On a free plan, this deletes the machine."""
        await self._call_control_api("DELETE", machine_id)

    async def _call_live_api(self, method: str, machine_id: str) -> HttpResponse:
        base_path = f"{API_PREFIX}/machines{_encode_segment(machine_id)}"
        return await self._call_api(method, "live", base_path=base_path)

    async def _call_control_api(
        self, method: str, machine_id: str, suffix: str = "", **options: Any
    ) -> HttpResponse:
        base_path = f"/v1/machines{_encode_segment(machine_id)}"
        return await self._call_api(method, f"control{suffix}", base_path=base_path, **options)

    async def _call_api(self, method: str, endpoint: str, suffix: str = "", **options: Any) -> HttpResponse:
        settings = self._settings or await self.get_settings()
        response = await _send_request(settings, method, endpoint + suffix, **options)
        if response.status == 401 and (new_settings := await self._reload_settings()) != settings:
            response = await _send_request(new_settings, method, endpoint + suffix, **options)
        if 200 <= response.status < 300:
            return response
        if response.status == 429:
            self._on_rate_limit(endpoint)
        raise build_api_error(method, endpoint, response, self.redactor)

    async def _reload_settings(self) -> ConnectionSettings:
        # All triggers get the same 401 at once, so they share one read of the connection.
        if time.time() - self._rejected_at > 1:
            self._rejected_at, self._loaded_at = time.time(), -math.inf
        return await self.get_settings(max_age=1)


async def _send_request(
    settings: ConnectionSettings,
    method: str,
    path: str,
    *,
    base_path: str = API_PREFIX,
    extra_timeout: float = 0,
    **options: Any,
) -> HttpResponse:
    url = f"{settings.base_url}{base_path}/{path}"
    # Each trigger polls one turn, and rebuilding its request would take a tenth of a poll's CPU time.
    build_request = _build_cached_request if path.startswith("turns/") else _build_request
    request = build_request(method, url, settings.api_key, **options)
    timeout = settings.extras.request_timeout + extra_timeout
    try:
        return await get_pool(settings).send_request(request, timeout)
    except TimeoutError:
        raise SaiUnavailableError(f"{settings.base_url} did not respond within {timeout:g} s.") from None
    except (httpx.HTTPError, OSError, zlib.error) as error:
        cause = str(error) or type(error).__name__
        raise SaiUnavailableError(f"Could not reach {settings.base_url}: {cause}") from error


def _build_request(
    method: str, url: str, api_key: str, headers: dict[str, str] | None = None, **body: Any
) -> httpx.Request:
    default_headers = {
        "authorization": f"Bearer {api_key}",
        "accept-encoding": "gzip",
        "user-agent": "airflow-provider-sai",
    }
    return httpx.Request(method, url, headers=default_headers | (headers or {}), **body)


_build_cached_request = functools.lru_cache(maxsize=2048)(_build_request)


def _encode_segment(identifier: str) -> str:
    if not identifier:
        raise SaiInvalidRequestError("The id is empty.")
    # Dots are encoded too, so that the id ".." can't address the parent path.
    return "/" + quote(identifier, safe="").replace(".", "%2E")


def compute_backoff(
    failure_count: int, min_delay: float, max_delay: float, error: BaseException | None = None
) -> float:
    """Return an exponential, jittered delay in seconds, of at least ``error.retry_after``."""
    delay = min(max_delay, min_delay * 2.0 ** min(failure_count - 1, 30)) * random.uniform(0.75, 1)
    return max(delay, (error.retry_after or 0) if isinstance(error, SaiApiError) else 0)


async def call_with_retries[T](request: Callable[[], Awaitable[T]], retry_timeout: float) -> T:
    """Retry ``request`` on transient errors, if the next attempt starts within ``retry_timeout`` seconds."""
    deadline = time.time() + retry_timeout

    # tenacity awaits only a coroutine function, and ``request`` is usually a lambda.
    async def run_attempt() -> T:
        return await request()

    def compute_delay(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        return compute_backoff(state.attempt_number, 0.2, 30, error)

    policy = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(TRANSIENT_ERRORS)
        & tenacity.retry_if_not_exception_type(SaiResponseTooLargeError),
        wait=compute_delay,
        stop=lambda state: time.time() + state.upcoming_sleep > deadline,
        reraise=True,
    )
    return await policy(run_attempt)


class Logger(Protocol):
    def info(self, msg: str, /, *args: Any) -> Any: ...
    def warning(self, msg: str, /, *args: Any) -> Any: ...


@dataclass(frozen=True, slots=True)
class ClientContext:
    """A task's access to Sai, on a worker or in a triggerer."""

    conn_id: str
    client: SaiClient
    #: The task's log.
    log: Logger

    async def call[T](self, endpoint: Callable[..., Awaitable[T]], *args: Any) -> T:
        return await call_with_retries(lambda: endpoint(*args), WORKER_RETRY_TIMEOUT_SECONDS)

    async def look_up_key(self, key: str) -> models.Turn | None:
        """Return the turn of an idempotency key, or None if it is unused. The request can't start a turn."""
        try:
            return (await self.call(self.client.send_message, build_lookup_message(key))).replay
        except SaiApiError as error:
            if is_key_unused(error):
                return None
            raise
