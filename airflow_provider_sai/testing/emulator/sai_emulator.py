"""``SaiEmulator``: the public interface for configuration, scripting and inspection."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import EllipsisType
from typing import Any, Self

import httpx

from .endpoints.rate_limits import RateLimiter
from .endpoints.routes import ENDPOINTS
from .network.faults import Fault, FaultInjector
from .network.gateway import Gateway, RequestCallback
from .network.server import HOST, Server, TlsFiles
from .network.transports import App, Transport
from .records import JudgementRecord, RequestRecord, SessionRecord, TurnRecord, Upload
from .scripts import SAMPLE, Ask, Script, Step, VerdictScript
from .settings import Machine, Plan, Readings, require_one_of, require_seconds
from .state.account import Account
from .state.approvals import STATUS_BY_RESPONSE
from .state.turn import Turn


class SaiEmulator:
    """
    The Sai API for one account, without an agent. All methods are thread-safe.

    :param latency: Delay of each response, in seconds.
    :param port: 0 selects a free port, which is reused after ``stop`` and ``start``.
    :param tls: A certificate file and its key file.
    :param clock: The time source for turns, rate limits and faults. Override it to simulate time.
    :param turn_duration: Duration in seconds of a turn whose script sets no ``duration``.
    :param rate_limits: True for the plan's limits, False for none, or overrides:
        ``{endpoint: (calls, seconds)}``.
    :param keep_requests: Maximum length of ``requests``; ``None`` for no limit. It does not affect ``count``.
    :param seed: Random seed for faults that have a ``rate``.
    """

    def __init__(
        self,
        machines: Iterable[str | Machine] = ("m1",),
        *,
        plan: Plan = "paid",
        api_key: str = "sapi_emulator",
        readings: Readings | None = None,
        latency: float = 0.0,
        port: int = 0,
        tls: TlsFiles | None = None,
        clock: Callable[[], float] = time.time,
        turn_duration: float = 0.2,
        rate_limits: bool | Mapping[str, tuple[int, float]] = True,
        keep_requests: int | None = 50_000,
        seed: int = 0,
    ) -> None:
        require_one_of("plan", plan, ("paid", "free"))
        require_seconds(latency=latency, turn_duration=turn_duration)
        self._account = Account(
            plan, readings or Readings(), RateLimiter(plan, rate_limits), clock, turn_duration
        )
        self._gateway = Gateway(
            self._account, FaultInjector(seed), api_key, latency, deque(maxlen=keep_requests)
        )
        self._port = port
        self._tls = tls
        self._server: Server | None = None
        self.app = App(self._gateway)
        for machine in [machines] if isinstance(machines, str | Machine) else machines:
            self.add_machine(machine)

    # Server lifecycle

    def start(self) -> Self:
        if self._server is None:
            self._server = Server(self._gateway, self._port, self._tls)
            self._port = self._server.port
            self._account.origin = self.url
        return self

    def stop(self) -> None:
        """Close the listening socket and all connections. Records are kept, and turns keep running."""
        if self._server is not None:
            self._server.stop()
            self._server = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def create_transport(self) -> httpx.AsyncBaseTransport:
        """Return an in-process ``httpx.AsyncClient`` transport. It accepts any host, without ``start``."""
        return Transport(self._gateway)

    @property
    def url(self) -> str:
        if not self._port:
            raise RuntimeError("The emulator has no URL yet: call start(), or use it in a with block.")
        return f"{'https' if self._tls else 'http'}://{HOST}:{self._port}"

    @property
    def api_key(self) -> str:
        """The only accepted API key. Setting it revokes the previous key."""
        return self._gateway.api_key

    @api_key.setter
    def api_key(self, key: str) -> None:
        self._gateway.api_key = key

    def connection(self, **extra: Any) -> dict[str, Any]:
        """Return an Airflow connection to the emulator, for the JSON in ``AIRFLOW_CONN_SAI_DEFAULT``."""
        return {"conn_type": "sai", "host": self.url, "password": self.api_key, "extra": extra}

    # Scripting

    def add_machine(self, machine: str | Machine, **settings: Any) -> None:
        """Add a machine, or reconfigure the one with the same id. ``settings`` are ``Machine`` arguments."""
        with self._account.lock:
            self._account.add_machine(Machine(machine, **settings) if isinstance(machine, str) else machine)

    def script(
        self,
        when: str | None = None,
        *,
        times: int | None = 1,
        output: Any = SAMPLE,
        blocked: str | None = None,
        until_screen_is_used: bool = False,
        user_checks_pass: bool = False,
        fail: str | None = None,
        error_code: str | None = None,
        raw_answer: str | None = None,
        output_errors: Sequence[str] | None = None,
        evidence: Sequence[Mapping[str, Any]] | None = None,
        duration: float | None = None,
        start_delay: float = 0,
        finalizing: float = 0,
        status: str | None = None,
        approvals: Sequence[Ask] = (),
        progress: Sequence[str] | None = None,
        steps: Sequence[Step] | int | None = None,
        reply: str | None = None,
        queued: bool = False,
    ) -> None:
        """
        Script a future turn. A rejected or replayed message consumes no script.

        :param when: Substring that the rendered message must contain. The oldest matching script is used.
        :param times: Number of messages that the script applies to; ``None`` for no limit.
        :param output: Returned without validation. A callable receives the ``TurnRecord`` when the turn ends.
        :param blocked: The final response of an agent that needs user action. Every check fails; without
            checks, the turn succeeds with ``output``, as in Sai.
        :param until_screen_is_used: Later messages in the session are also blocked, until a user has used a
            live link or the test has called ``use_screen``. The next turn then returns ``output``.
        :param user_checks_pass: With ``blocked``, only the provider's ``sai_finished`` check fails, in the
            turn and at the judge. An empty list satisfies "every invoice has a total", for example.
        :param fail: Any reason code. Defaults to ``agent_error`` if ``error_code`` is set.
        :param duration: Running time in seconds. ``math.inf`` runs until an abort or ``finish_turn``.
        :param start_delay: Seconds until delivery. Until then ``sessionId`` is null and abort has no effect.
        :param finalizing: Seconds for which the turn has the status ``finalizing``.
        :param status: Reported instead of ``running``.
        :param progress: The progress messages. Defaults to the titles of ``steps``.
        :param reply: Respond with this text and start no turn.
        :param queued: Respond as if the message had been merged into an external turn.
        """
        script = Script(
            output=output,
            blocked=blocked,
            until_screen_is_used=until_screen_is_used,
            user_checks_pass=user_checks_pass,
            fail=fail or ("agent_error" if error_code else None),
            error_code=error_code,
            raw_answer=raw_answer,
            output_errors=output_errors,
            evidence=evidence,
            duration=duration,
            start_delay=start_delay,
            finalizing=finalizing,
            status=status,
            approvals=approvals,
            progress=progress,
            steps=steps,
            reply=reply,
            queued=queued,
        )
        with self._account.lock:
            self._account.scripts.add(script, when, times)

    def script_judge(
        self,
        when: str | None = None,
        *,
        verdict: str = "failed",
        evidence: str | None = None,
        times: int | None = None,
    ) -> None:
        """
        Override the verdict of ``POST /judge`` for matching criteria.

        Without a script, a criterion fails if the last judged turn was ``blocked`` or has no final answer, or
        if an approval was denied or expired and the criterion has its title or is ``sai_nothing_denied``.
        Otherwise it passes.

        :param when: Substring that the criterion must contain. The oldest matching script is used.
        :param verdict: ``failed``, ``unverifiable`` or ``passed``.
        :param evidence: Returned for a sentence, and for a check with ``returnEvidence``.
        :param times: Number of criteria that the script applies to; ``None`` for no limit.
        """
        with self._account.lock:
            self._account.verdict_scripts.add(VerdictScript(verdict, evidence), when, times)

    def add_file(self, path: str, content: bytes | str | None, machine_id: str | None = None) -> None:
        """
        Write a file on ``machine_id``, or on all machines. ``content=None`` deletes the file.

        ``~`` is the home directory. The modification time is the current time, so a task rejects a file that
        is added after its turn has ended.
        """
        with self._lock_and_get_time() as now:
            require_one_of("machine_id", machine_id, (None, *self._account.machines))
            for machine in self._account.machines.values():
                if machine_id in (None, machine.settings.id):
                    machine.write_file(path, content.encode() if isinstance(content, str) else content, now)

    def set_block_runner(self, runner: Callable[[str, str], dict[str, Any]]) -> None:
        """Call ``runner(machine_id, code)`` for each block's ``result`` or ``error``, instead of the disk."""
        self._account.block_runner = runner

    def fault(
        self,
        endpoint: str = "*",
        kind: int | str = 503,
        *,
        times: int | EllipsisType | None = ...,
        rate: float | None = None,
        seconds: float | None = None,
        retry_after: float | str | None = None,
        body: Any = None,
    ) -> None:
        """
        Inject a fault into future requests.

        :param endpoint: ``*``, or a name from ``ENDPOINTS``, such as ``message``, ``turn`` or ``events``.
        :param kind: An HTTP status, ``reset``, ``hang`` or ``html``: the request has no effect. With
            ``truncated`` or ``lost_answer`` it is processed, and its response is truncated or dropped.
        :param times: Number of affected requests: 1 by default, unlimited with ``None``, ``rate`` or
            ``seconds``.
        :param rate: The probability that a request is affected.
        :param seconds: Duration of the fault, from the current time.
        :param retry_after: The ``Retry-After`` header.
        :param body: The response body: JSON data, or a string that is sent verbatim.
        """
        require_one_of("endpoint", endpoint, ("*", *ENDPOINTS))
        require_seconds(seconds=seconds)
        if times is ...:
            times = 1 if rate is None and seconds is None else None
        with self._lock_and_get_time() as now:
            expires_at = math.inf if seconds is None else now + seconds
            self._gateway.faults.add(Fault(endpoint, kind, times, rate, expires_at, retry_after, body))

    def clear_faults(self) -> None:
        with self._account.lock:
            self._gateway.faults.clear()

    def add_request_callback(self, callback: RequestCallback) -> None:
        """
        Call ``callback(request, phase)`` "before" each request is handled, and "after", before the response.

        ``callback`` runs on the server thread, and blocks the emulator until it returns.
        """
        self._gateway.callbacks.append(callback)

    # Actions from outside the API

    def deliver_turn(self, turn_id: str) -> None:
        """Skip the remaining ``start_delay`` of a turn."""
        with self._lock_and_get_time() as now:
            self._get_current_turn(turn_id, now).skip_start_delay(now)

    def finish_turn(self, turn_id: str) -> None:
        """End a turn immediately with its scripted outcome, skipping delays and approvals."""
        with self._lock_and_get_time() as now:
            self._get_current_turn(turn_id, now).finish(now)

    def answer(self, turn_id: str, response: str = "yes", selections: list[list[str]] | None = None) -> None:
        """Answer a turn's pending approval, including a link-only one, as a user of Sai's app would."""
        require_one_of("response", response, STATUS_BY_RESPONSE)
        with self._lock_and_get_time() as now:
            turn = self._get_current_turn(turn_id, now)
            if turn.pending_approval is None:
                raise LookupError(
                    f"{turn_id=} has no pending approval: its status is {turn.get_status(now)}."
                )
            turn.answer_approval(response, selections, now)

    def abort(self, turn_id: str) -> None:
        """Abort a running turn, as a user of Sai's app would."""
        with self._lock_and_get_time() as now:
            if (turn := self._get_current_turn(turn_id, now)).is_running:
                turn.abort(now)

    def use_screen(self, machine_id: str) -> None:
        """Unblock the sessions of ``machine_id``, as a user would through a live link."""
        with self._account.lock:
            self._account.machines[machine_id].use_screen()

    def lose_lease(self, machine_id: str) -> None:
        """Close the control lease with reason ``lock_lost``, as Sai does when the machine disconnects."""
        with self._lock_and_get_time() as now:
            self._account.machines[machine_id].close_lease("lock_lost", now)

    def start_foreign_turn(
        self,
        machine_id: str,
        duration: float = math.inf,
        *,
        another_key: bool = False,
        session_id: str | None = None,
        approvals: Sequence[Ask] = (),
    ) -> str:
        """
        Start an external turn on ``machine_id`` in a new session, and return the turn id.

        :param another_key: The turn belongs to another API key or the desktop app, so this key's current
            session is unchanged.
        :param session_id: Use this idle session of the machine instead of a new one.
        """
        with self._lock_and_get_time() as now:
            require_one_of("machine_id", machine_id, self._account.machines)
            machine = self._account.machines[machine_id]
            require_one_of("session_id", session_id, (None, *(session.id for session in machine.sessions)))
            if session_id is None:
                session = self._account.open_session(machine, now, uses_other_key=another_key)
            else:
                session = self._account.sessions[session_id]
                if (
                    latest_turn := self._account.get_latest_turn(session, now)
                ) and latest_turn.ended_at is None:
                    raise ValueError(f"session_id={session_id!r} is busy with {latest_turn.id}.")
            return self._account.add_turn(
                session, None, Script(duration=duration, approvals=approvals), now
            ).id

    # Inspection

    @property
    def turns(self) -> list[TurnRecord]:
        """All turns, including external ones, in submission order."""
        with self._lock_and_get_time() as now:
            return [
                self._account.advance_turn(turn, now).to_record(now) for turn in self._account.turns.values()
            ]

    def get_turn(self, turn_id: str) -> TurnRecord:
        with self._lock_and_get_time() as now:
            return self._get_current_turn(turn_id, now).to_record(now)

    @property
    def judgements(self) -> list[JudgementRecord]:
        """Every judgement, oldest first. ``requests`` and ``count`` also have replayed and rejected calls."""
        with self._account.lock:
            return list(self._account.judgements.values())

    @property
    def sessions(self) -> list[SessionRecord]:
        with self._account.lock:
            return [session.to_record() for session in self._account.sessions.values()]

    def get_live_links(self, machine_id: str) -> list[str]:
        """Return the live links of ``machine_id`` that are neither expired nor revoked."""
        with self._lock_and_get_time() as now:
            tokens = self._account.machines[machine_id].get_valid_link_tokens(now)
            return [f"{self._account.origin}/live#{token}" for token in tokens]

    @property
    def uploads(self) -> list[Upload]:
        with self._account.lock:
            return list(self._account.uploads.values())

    @property
    def requests(self) -> list[RequestRecord]:
        with self._account.lock:
            return list(self._gateway.requests)

    def count(self, endpoint: str = "*", status: int | None = None) -> int:
        """Return the number of requests to ``endpoint``, or of its responses with ``status``."""
        require_one_of("endpoint", endpoint, ("*", *ENDPOINTS))
        endpoints = ENDPOINTS if endpoint == "*" else (endpoint,)
        with self._account.lock:
            if status is None:
                return sum(self._gateway.request_counts[name] for name in endpoints)
            return sum(self._gateway.response_counts[name, status] for name in endpoints)

    @contextmanager
    def _lock_and_get_time(self) -> Iterator[float]:
        with self._account.lock:
            yield self._account.clock()

    def _get_current_turn(self, turn_id: str, now: float) -> Turn:
        if turn_id not in self._account.turns:
            raise LookupError(f"The emulator has no turn with {turn_id=}.")
        return self._account.advance_turn(self._account.turns[turn_id], now)
