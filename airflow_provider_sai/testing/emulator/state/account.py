"""The state of the emulated account. Callers must acquire ``lock`` to read or modify it."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..endpoints.http_types import HttpError, omit_none
from ..endpoints.rate_limits import RateLimiter
from ..endpoints.validation import Message
from ..records import JudgementRecord, Upload
from ..scripts import Script, ScriptQueue, VerdictScript
from ..settings import Machine, Plan, Readings
from .machine import MachineState, Session
from .turn import Turn

_EXTERNAL_TURN_MESSAGE = "Work from outside"


def generate_id(prefix: str) -> str:
    """Return a random id, so that ids from a previous emulator run never collide with this run's."""
    return f"{prefix}_{secrets.token_hex(8)}"


@dataclass(eq=False)
class Account:
    plan: Plan
    readings: Readings
    limits: RateLimiter
    clock: Callable[[], float]
    turn_duration: float

    lock: threading.RLock = field(default_factory=threading.RLock)
    scripts: ScriptQueue[Script] = field(default_factory=ScriptQueue)
    verdict_scripts: ScriptQueue[VerdictScript] = field(default_factory=ScriptQueue)
    machines: dict[str, MachineState] = field(default_factory=dict)
    sessions: dict[str, Session] = field(default_factory=dict)
    turns: dict[str, Turn] = field(default_factory=dict)
    turns_by_key: dict[str, Turn] = field(default_factory=dict)
    judgements: dict[str, JudgementRecord] = field(default_factory=dict)
    judgements_by_key: dict[str, JudgementRecord] = field(default_factory=dict)
    uploads: dict[str, Upload] = field(default_factory=dict)
    #: Scheme, host and port of the live links.
    origin: str = "http://127.0.0.1"
    block_runner: Callable[[str, str], dict[str, Any]] | None = None

    def add_machine(self, settings: Machine) -> None:
        if settings.id in self.machines:
            self.machines[settings.id].configure(settings)
        else:
            self.machines[settings.id] = MachineState(settings)

    def get_machine(self, machine_id: object, status_if_unknown: int) -> MachineState:
        if machine_id is None:
            if len(self.machines) == 1:
                return next(iter(self.machines.values()))
            entries = [
                omit_none({"machineId": machine.settings.id, "name": machine.settings.name})
                for machine in self.machines.values()
            ]
            error_message = f"This account has {len(entries)} computers: name one with machineId."
            raise HttpError(400, error_message, machines=entries)
        if not isinstance(machine_id, str) or machine_id not in self.machines:
            raise HttpError(status_if_unknown, f"The computer {machine_id} is not on this account.")
        return self.machines[machine_id]

    def is_online(self, machine: MachineState) -> bool:
        if machine.settings.kind == "own":
            return machine.settings.online
        return machine.ready_at is not None or (machine.settings.online and self.plan != "free")

    def open_session(self, machine: MachineState, now: float, *, uses_other_key: bool = False) -> Session:
        session = Session(generate_id("cs"), machine, now, uses_other_key)
        self.sessions[session.id] = session
        machine.sessions.append(session)
        return session

    def add_turn(self, session: Session, message: Message | None, script: Script, now: float) -> Turn:
        """Append a turn to the queue of the session's machine. ``message=None`` creates an external turn."""
        machine = session.machine
        turn = Turn(
            id=generate_id("turn"),
            session_id=session.id,
            machine_id=machine.settings.id,
            message=message or Message(_EXTERNAL_TURN_MESSAGE, {"message": _EXTERNAL_TURN_MESSAGE}),
            script=script,
            default_duration=self.turn_duration,
            sent_at=now,
            ready_at=machine.wake(now) + script.start_delay,
            sent_to_busy_machine=machine.is_busy(now),
            is_external=message is None,
            ends_on_expiry=self.readings.expired_approval == "ends",
            index_in_session=len(session.turns),
        )
        self.turns[turn.id] = turn
        session.add_turn(turn)
        session.blocked_script = script if script.until_screen_is_used else None
        machine.enqueue_turn(turn)
        return turn

    def advance_turn(self, turn: Turn, now: float) -> Turn:
        if turn.ended_at is None:
            self.machines[turn.machine_id].advance(now)
            turn.expire_if_undelivered(now)
        return turn

    def get_latest_turn(self, session: Session, now: float) -> Turn | None:
        return self.advance_turn(session.latest_turn, now) if session.latest_turn else None
