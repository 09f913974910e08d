"""A machine and its sessions. A machine runs one turn at a time, from a FIFO queue."""

import math
from collections import deque
from dataclasses import dataclass, field, replace

from ..records import SessionRecord
from ..scripts import Script
from ..settings import Machine, Readings
from .disk import Disk
from .turn import Turn

LEASE_IDLE_TIMEOUT_SECONDS = 600
# Applies while a turn is queued for the machine.
CONTENDED_LEASE_IDLE_TIMEOUT_SECONDS = 120


@dataclass(eq=False)
class Session:
    id: str
    machine: MachineState
    created_at: float
    uses_other_key: bool = False
    model: str | None = None
    turns: list[Turn] = field(default_factory=list)
    previous_model_call_count: int = 0
    previous_output_tokens: int = 0
    #: Reused for the session's next message, because the screen is unchanged since the blocked turn.
    blocked_script: Script | None = None

    @property
    def latest_turn(self) -> Turn | None:
        return self.turns[-1] if self.turns else None

    def get_updated_at(self, readings: Readings, now: float) -> float:
        turn = self.latest_turn
        if readings.updated_at == "restless" and (turn is None or turn.ended_at is not None):
            return now
        if turn is None:
            return self.created_at
        return turn.sent_at if readings.updated_at == "still" else turn.updated_at

    @property
    def active(self) -> bool:
        return self.machine.current_session is self

    def add_turn(self, turn: Turn) -> None:
        self.previous_model_call_count += self.latest_turn.model_call_count if self.latest_turn else 0
        self.previous_output_tokens += self.latest_turn.output_tokens if self.latest_turn else 0
        self.turns.append(turn)

    def to_record(self) -> SessionRecord:
        turn_ids = [turn.id for turn in self.turns]
        return SessionRecord(
            self.id, self.machine.settings.id, self.active, self.model, turn_ids, self.created_at
        )


class MachineState:
    def __init__(self, settings: Machine) -> None:
        self.sessions: list[Session] = []
        self._turn_queue: deque[Turn] = deque()
        self._available_at = -math.inf
        #: ``lease_used_at`` is None without an open lease; ``closed_reason`` describes the previous lease.
        self.lease_used_at: float | None = None
        self.closed_reason: str | None = None
        self.link_expiry_by_token: dict[str, float] = {}
        self.configure(settings)

    def configure(self, settings: Machine) -> None:
        self.settings = settings
        self.ready_at: float | None = None
        self.disk = Disk(settings.os)

    @property
    def current_session(self) -> Session | None:
        return next((session for session in reversed(self.sessions) if not session.uses_other_key), None)

    def is_busy(self, now: float) -> bool:
        self.advance(now)
        return bool(self._turn_queue) or self.lease_used_at is not None

    def wake(self, now: float) -> float:
        """Start the machine unless it is already started, and return the time at which it is ready."""
        if self.ready_at is None:
            self.ready_at = now + self.settings.start_delay
        return max(self.ready_at, now)

    def close_lease(self, reason: str, now: float) -> None:
        self.lease_used_at, self.closed_reason, self._available_at = None, reason, now

    def get_valid_link_tokens(self, now: float) -> list[str]:
        return [token for token, expires_at in self.link_expiry_by_token.items() if now < expires_at]

    def use_screen(self) -> None:
        for session in self.sessions:
            if session.blocked_script:
                session.blocked_script = replace(
                    session.blocked_script, blocked=None, until_screen_is_used=False
                )

    def write_file(self, path: str, content: bytes | None, now: float) -> None:
        """Write a file. A write from an ``output`` callable gets the turn's ``ended_at`` as its timestamp."""
        turn = self._turn_queue[0] if self._turn_queue else None
        if turn and turn.ended_at is not None and turn.result is None:
            now = turn.ended_at
        else:
            self.advance(now)
        self.disk.write_file(path, content, now)

    def enqueue_turn(self, turn: Turn) -> None:
        self._turn_queue.append(turn)

    def advance(self, now: float) -> None:
        """Advance the state to ``now``. Reads only the queue head, so completed turns add no cost."""
        if (used_at := self.lease_used_at) is not None:
            contended_expires_at = (
                max(used_at + CONTENDED_LEASE_IDLE_TIMEOUT_SECONDS, self._turn_queue[0].sent_at)
                if self._turn_queue
                else math.inf
            )
            if (expires_at := min(used_at + LEASE_IDLE_TIMEOUT_SECONDS, contended_expires_at)) > now:
                return
            self.close_lease("idle_timeout", expires_at)
        while self._turn_queue:
            turn = self._turn_queue[0]
            starts_at = max(turn.ready_at, self._available_at)
            if turn.is_undelivered and starts_at <= min(now, turn.delivery_deadline):
                turn.start(starts_at)
            turn.expire_if_undelivered(now)
            turn.advance(now)
            if turn.ended_at is None:
                return
            self._available_at = max(self._available_at, turn.ended_at)
            # An ``output`` callable that reads the emulator's state re-enters here and pops the turn.
            if self._turn_queue and self._turn_queue[0] is turn:
                self._turn_queue.popleft()
