"""Which machines a task can use, and whether an external turn is running on one."""

import asyncio
import math
import time
from dataclasses import dataclass

from airflow_provider_sai.client.client import SaiClient, compute_backoff
from airflow_provider_sai.client.errors import (
    TRANSIENT_ERRORS,
    SaiApiError,
    SaiAuthError,
    SaiRateLimitError,
    SaiUnavailableError,
    SaiUnreadableError,
)
from airflow_provider_sai.client.models import Approval, Machine, Session, Turn
from airflow_provider_sai.client.values import split_ids
from airflow_provider_sai.coordination.events import MachineReservation, QueueTriggerArgs
from airflow_provider_sai.coordination.locks import MachineStatus
from airflow_provider_sai.coordination.rate_limits import EventBudget

# A machine runs one turn at a time, so a busy session is among its most recently updated.
SESSIONS_TO_CHECK = 3
# For this long after a turn ends, its session is assumed to be idle.
ENDED_SESSION_TTL_SECONDS = 15
# After an authentication error, the queue waits this long for a new API key before its tasks fail.
KEY_ROTATION_TIMEOUT_SECONDS = 600
# A queue whose polls of a machine have failed for this long yields that machine to peer queues.
UNREACHABLE_AFTER_SECONDS = 30
# A machine is unavailable after it has rejected messages for this long.
UNAVAILABLE_AFTER_SECONDS = 120
# Rejections that are further apart than this are not consecutive.
REJECTION_TTL_SECONDS = 600
# After more consecutive rejections, all sessions are checked: the busy one's updatedAt may not advance.
MAX_REJECTIONS_BEFORE_FULL_CHECK = 2
MACHINE_LIST_TTL_SECONDS = 300
ONLINE_STATUS_TTL_SECONDS = 30
# A task is rejected only on the basis of a machine list that is at most this old.
FRESH_LIST_TTL_SECONDS = 1
# Sai lists only this many sessions of a machine, the newest first.
MAX_LISTED_SESSIONS = 20


class QueueRejectedError(Exception):
    """No machine can become available for a task."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason, self.message = reason, message


@dataclass(slots=True)
class MachineTracker:
    """Tracks one machine's availability with as few ``/events`` reads as possible."""

    machine_id: str
    next_poll_at: float = 0
    #: Until this time, a task that can use another machine does not get this one.
    cooldown_until: float = 0
    #: The session that was busy at the last poll, and its pending approval.
    busy_session_id: str | None = None
    pending_approval: Approval | None = None
    #: Sessions that were last updated at or before this time are known to be idle.
    _idle_through: float = -1
    #: The id of the session whose turn ended last, and the time.
    _ended_session: tuple[str | None, float] = (None, 0)
    _first_poll_failure_at: float = 0
    _busy_poll_count: int = 0
    _rejection_count: int = 0
    _should_check_all_sessions: bool = False
    #: The times of the first and the last of the consecutive "unavailable" rejections.
    _unavailable_period: tuple[float, float] = (0, 0)

    @property
    def is_unavailable(self) -> bool:
        first_at, last_at = self._unavailable_period
        is_recent = time.time() < last_at + REJECTION_TTL_SECONDS
        return is_recent and last_at - first_at >= UNAVAILABLE_AFTER_SECONDS

    @property
    def is_unreachable(self) -> bool:
        return 0 < self._first_poll_failure_at < time.time() - UNREACHABLE_AFTER_SECONDS

    @property
    def is_in_cooldown(self) -> bool:
        return time.time() < self.cooldown_until

    def apply_status(self, status: MachineStatus, reservation: MachineReservation | None = None) -> None:
        """Merge the observations of other processes."""
        self.cooldown_until = max(self.cooldown_until, status.cooldown_until)
        self._idle_through = max(self._idle_through, status.idle_through)
        if reservation and reservation.idle_through:
            self._idle_through = max(self._idle_through, reservation.idle_through)
        if reservation and reservation.ended_session_id:
            self._ended_session = (reservation.ended_session_id, time.time())

    def reset_poll_state(self) -> None:
        self.next_poll_at = self._busy_poll_count = self._first_poll_failure_at = 0
        self.busy_session_id = self.pending_approval = None

    def record_accepted_message(self) -> None:
        self._unavailable_period = (0, 0)

    def record_turn_end(self, turn: Turn) -> None:
        if turn.reason_code == "not_started":
            self._should_check_all_sessions = True
        elif turn.reason_code != "machine_unavailable":
            self._rejection_count = 0
            self.cooldown_until = self.next_poll_at = 0
            self._ended_session = (turn.session_id, time.time())

    def record_rejection(self, poll_interval: float, *, is_unavailable: bool) -> None:
        """Back off after a submission found the machine busy or unavailable."""
        now = time.time()
        # Concurrent rejections count once.
        self._rejection_count += now >= self.next_poll_at
        max_delay = 60 if is_unavailable else 300
        self.next_poll_at = now + compute_backoff(self._rejection_count or 1, poll_interval, max_delay)
        self._ended_session = (None, 0)
        self._should_check_all_sessions = (
            self._rejection_count > MAX_REJECTIONS_BEFORE_FULL_CHECK and not is_unavailable
        )
        if is_unavailable:
            first_at, last_at = self._unavailable_period
            self._unavailable_period = (first_at if now < last_at + REJECTION_TTL_SECONDS else now, now)
            self.cooldown_until = now + UNAVAILABLE_AFTER_SECONDS

    async def poll_availability(
        self, client: SaiClient, budget: EventBudget, poll_interval: float, max_interval: float
    ) -> MachineReservation | None:
        """Call ``check_availability`` and set ``next_poll_at``. Return None after a transient error."""
        self.next_poll_at = time.time() + poll_interval
        try:
            reservation = await self.check_availability(client, budget)
        except SaiApiError as error:
            self._first_poll_failure_at = self._first_poll_failure_at or time.time()
            awaits_new_key = time.time() < self._first_poll_failure_at + KEY_ROTATION_TIMEOUT_SECONDS
            if isinstance(error, TRANSIENT_ERRORS) or (isinstance(error, SaiAuthError) and awaits_new_key):
                self.next_poll_at = time.time() + max(poll_interval, error.retry_after or 0)
                return None
            # The error is permanent. Resume the task, so that its worker gets the error and reports it.
            return MachineReservation(machine_id=self.machine_id)
        self._first_poll_failure_at = 0
        self._busy_poll_count = 0 if reservation else self._busy_poll_count + 1
        delay = 0 if reservation else compute_backoff(self._busy_poll_count, poll_interval, max_interval)
        self.next_poll_at = time.time() + delay
        return reservation

    async def check_availability(self, client: SaiClient, budget: EventBudget) -> MachineReservation | None:
        """Return a reservation without ``expires_at``, or None if a session of the machine is busy."""
        session_id, ended_at = self._ended_session
        ended_session_id = session_id if time.time() - ended_at < ENDED_SESSION_TTL_SECONDS else None
        try:
            sessions = await client.list_sessions(self.machine_id)
            self.busy_session_id = await self._find_busy_session(client, budget, sessions, ended_session_id)
        except SaiUnreadableError:
            # Assume that the machine is idle. If it is not, Sai returns HTTP 409 or queues the message.
            self.busy_session_id = self.pending_approval = None
            return MachineReservation(machine_id=self.machine_id)
        if self.busy_session_id:
            return None
        self.pending_approval = None
        return MachineReservation(
            machine_id=self.machine_id, idle_through=self._idle_through, ended_session_id=ended_session_id
        )

    async def _find_busy_session(
        self, client: SaiClient, budget: EventBudget, sessions: list[Session], ended_session_id: str | None
    ) -> str | None:
        # A rejection means that a busy session was missed, possibly one that was assumed to be idle.
        idle_through = -1 if self._rejection_count or self._should_check_all_sessions else self._idle_through
        for session in sessions:
            if session.session_id == ended_session_id:
                idle_through = max(idle_through, session.updated_at or 0)
        updated_ids = [
            session.session_id
            for session in sessions
            if session.updated_at is None or session.updated_at > idle_through
        ]
        if not self._should_check_all_sessions:
            updated_ids = updated_ids[:SESSIONS_TO_CHECK]
        self._should_check_all_sessions = False
        for session_id in dict.fromkeys([self.busy_session_id, *updated_ids]):
            if not session_id or session_id == ended_session_id:
                continue
            # Without budget, assume idle. On a busy machine, Sai returns HTTP 409 or queues the message.
            if not budget.try_consume_for_busy_check():
                return None
            try:
                events = await client.get_events(session_id)
            except SaiRateLimitError as error:
                budget.record_rate_limit(error.retry_after)
                return None
            except SaiUnavailableError:
                raise
            except SaiApiError:
                continue
            if events.busy:
                self.pending_approval = events.approval
                return session_id
        self._idle_through = max((session.updated_at or 0 for session in sessions), default=0)
        return None


class MachineInventory:
    """The account's machine list, cached for all queue entries."""

    def __init__(self) -> None:
        self._machines: dict[str, Machine] = {}
        self._listed_at = -math.inf
        self._list_lock = asyncio.Lock()

    async def select_machines(self, client: SaiClient, args: QueueTriggerArgs) -> list[str]:
        """Return the ids of the machines to queue for. Raise ``QueueRejectedError`` if there is none."""
        try:
            return await self._resolve_machine_ids(client, args, MACHINE_LIST_TTL_SECONDS)
        except QueueRejectedError:
            return await self._resolve_machine_ids(client, args, FRESH_LIST_TTL_SECONDS)

    async def check_offline(self, client: SaiClient, machine_id: str) -> bool:
        """Like ``is_offline``, but refresh the list for a user's own machine. A cloud machine needs none."""
        machine = self._machines.get(machine_id)
        if machine and machine.kind == "own":
            await self._list_machines(client, ONLINE_STATUS_TTL_SECONDS)
        return self.is_offline(machine_id)

    def is_offline(self, machine_id: str) -> bool:
        return machine_id in self._machines and self._machines[machine_id].out_of_reach

    def get_offline_error(self, machine_ids: list[str]) -> QueueRejectedError | None:
        """Return an error if all of ``machine_ids`` are offline."""
        if not all(map(self.is_offline, machine_ids)):
            return None
        return QueueRejectedError(
            "machine_offline",
            f"machine_id={', '.join(machine_ids)!r} is offline, and Sai can start only cloud machines. "
            "Bring the machine online.",
        )

    async def _resolve_machine_ids(
        self, client: SaiClient, args: QueueTriggerArgs, max_age: float
    ) -> list[str]:
        account_ids = list(await self._list_machines(client, max_age))
        machine_ids = args.machine_ids
        if not machine_ids and not args.session_id:
            machine_ids = split_ids((await client.get_settings()).extras.machine_id)
        choices = f"The account's machines: {', '.join(account_ids[:20]) or 'none'}."
        if unknown_ids := [machine_id for machine_id in machine_ids if machine_id not in account_ids]:
            raise QueueRejectedError(
                "invalid_request", f"machine_id={unknown_ids[0]!r} does not exist. {choices}"
            )
        if args.session_id:
            machine_ids = await _find_session_machines(client, args, machine_ids or account_ids)
        elif not machine_ids:
            if len(account_ids) != 1:
                raise QueueRejectedError(
                    "invalid_request", f"Set machine_id on the task or the connection. {choices}"
                )
            machine_ids = account_ids
        if error := self.get_offline_error(machine_ids):
            raise error
        preferred_ids = [
            machine_id for machine_id in machine_ids if machine_id not in args.failed_machine_ids
        ]
        return preferred_ids or machine_ids

    async def _list_machines(self, client: SaiClient, max_age: float) -> dict[str, Machine]:
        async with self._list_lock:
            if time.time() - self._listed_at > max_age:
                self._machines = {machine.machine_id: machine for machine in await client.list_machines()}
                self._listed_at = time.time()
            return self._machines


async def _find_session_machines(
    client: SaiClient, args: QueueTriggerArgs, machine_ids: list[str]
) -> list[str]:
    """Return the machines that can have the session. Only a submission can locate an unlisted one."""
    candidate_ids = [
        machine_id for machine_id in machine_ids if machine_id not in args.machine_ids_without_session
    ]
    if not candidate_ids:
        raise QueueRejectedError(
            "session_not_found",
            f"session_id={args.session_id!r} was not found on any machine that this task can use. "
            "Check session_id and machine_id.",
        )
    if len(candidate_ids) == 1:
        return candidate_ids
    partially_listed_ids = []
    for machine_id in candidate_ids:
        sessions = await client.list_sessions(machine_id)
        if any(session.session_id == args.session_id for session in sessions):
            return [machine_id]
        if len(sessions) >= MAX_LISTED_SESSIONS:
            partially_listed_ids.append(machine_id)
    return partially_listed_ids or candidate_ids
