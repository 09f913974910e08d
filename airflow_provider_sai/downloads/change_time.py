"""
Decide from a file's last change time whether it is still the file that a turn wrote.

Sai, the machine and Airflow have separate clocks. So each time is measured as an age on its own clock, and
converted to a ``TimeRange`` on Airflow's, whose width is the measurement error.
"""

import contextlib
import enum
import time
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from airflow_provider_sai.client.client import ClientContext
from airflow_provider_sai.client.errors import SaiNotFoundError, SaiUnreadableError
from airflow_provider_sai.client.models import Turn
from airflow_provider_sai.coordination.history import are_events_of_turn
from airflow_provider_sai.downloads.paths import DownloadError

#: A write that the turn started, such as a browser's download, can complete this long after its work ends.
TRAILING_WRITE_SECONDS = 5
#: Added to ``poll_interval``: the largest uncertainty about the turn's end that counts as normal polling.
MAX_POLL_DELAY_SECONDS = 30
# The Date header is truncated to whole seconds.
SERVER_TIME_RESOLUTION_SECONDS = 1


class TimeRange(NamedTuple):
    """The bounds of one instant, in epoch seconds on Airflow's clock."""

    earliest: float
    latest: float

    def subtract_age(self, max_age: float, resolution: float) -> TimeRange:
        """Return the instant that lies ``max_age - resolution`` to ``max_age`` seconds before this one."""
        return TimeRange(self.earliest - max_age, self.latest - max_age + resolution)


class ChangeOrder(enum.Enum):
    BEFORE_END = enum.auto()
    AFTER_END = enum.auto()
    #: Within the error of normal polling. The change is the turn's own, unless another turn followed.
    NEAR_END = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class TurnEnd:
    #: When the agent stopped working.
    work_end: TimeRange
    #: When the task observed the turn's success. No later change is the turn's own.
    observed_at: float
    poll_interval: float

    def classify_change(self, change_time: TimeRange) -> ChangeOrder:
        if change_time.latest < self.work_end.earliest:
            return ChangeOrder.BEFORE_END
        if change_time.earliest > min(self.observed_at, self.work_end.latest + TRAILING_WRITE_SECONDS):
            return ChangeOrder.AFTER_END
        uncertainty = max(change_time.latest, self.work_end.latest) - self.work_end.earliest
        is_near = uncertainty <= self.poll_interval + MAX_POLL_DELAY_SECONDS
        return ChangeOrder.NEAR_END if is_near else ChangeOrder.UNKNOWN

    def narrow_by_final_step(self, final_step: TimeRange) -> TurnEnd:
        """Intersect with the time of the trajectory's final step, unless it contradicts the polls."""
        earliest = max(self.work_end.earliest, final_step.earliest)
        latest = min(self.work_end.latest, final_step.latest)
        return replace(self, work_end=TimeRange(earliest, latest)) if earliest <= latest else self

    def narrow_by_session_update(self, update_time: TimeRange) -> TurnEnd:
        """
        Use the ``updatedAt`` of a session whose latest turn is this one, if it lies inside ``work_end``.

        Sai does not document what updates it. The submission time and the current time both lie outside.
        """
        earliest, latest = self.work_end
        is_inside = earliest < update_time.earliest and update_time.latest < latest
        return replace(self, work_end=update_time) if is_inside else self


class OverwriteGuard:
    """
    Rejects a file that may have been written after the turn. The machine lock excludes only Airflow tasks.

    It makes requests only if the task's polls do not determine whether the change preceded the turn's end.
    """

    def __init__(self, context: ClientContext, turn: Turn, machine_id: str, turn_end: TurnEnd) -> None:
        self._context, self._turn, self._machine_id, self._turn_end = context, turn, machine_id, turn_end
        #: None until ``_fetch_evidence`` has run.
        self._has_later_turn: bool | None = None

    async def validate_change_time(self, change_time: TimeRange) -> None:
        """Raise ``DownloadError`` if a file with this ``change_time`` may have been overwritten."""
        order = self._turn_end.classify_change(change_time)
        if order in (ChangeOrder.NEAR_END, ChangeOrder.UNKNOWN) and self._has_later_turn is None:
            await self._fetch_evidence()
            order = self._turn_end.classify_change(change_time)
        if order is ChangeOrder.AFTER_END:
            raise DownloadError("overwritten")
        if order is ChangeOrder.UNKNOWN:
            raise DownloadError("unknown_order")
        if order is ChangeOrder.NEAR_END and self._has_later_turn:
            raise DownloadError("later_turn")

    async def _fetch_evidence(self) -> None:
        context, turn = self._context, self._turn
        sessions = await context.call(context.client.list_sessions, self._machine_id)
        session = next((session for session in sessions if session.session_id == turn.session_id), None)
        is_latest_in_session = session is not None and are_events_of_turn(
            await context.call(context.client.get_events, session.session_id), turn
        )
        if (final_step_at := await self._fetch_final_step_time()) is not None:
            self._turn_end = self._turn_end.narrow_by_final_step(await self._convert_time(final_step_at))
        elif is_latest_in_session and session and session.updated_at:
            update_time = await self._convert_time(session.updated_at / 1000)
            self._turn_end = self._turn_end.narrow_by_session_update(update_time)
        # Sessions are listed newest first.
        self._has_later_turn = not (is_latest_in_session and session is sessions[0])

    async def _fetch_final_step_time(self) -> float | None:
        if self._turn.record_trajectory:
            with contextlib.suppress(SaiNotFoundError, SaiUnreadableError, ValueError):
                trajectory = await self._context.call(self._context.client.get_trajectory, self._turn.turn_id)
                steps = trajectory.steps
                if steps and steps[-1].final:
                    return datetime.fromisoformat(steps[-1].timestamp or "").timestamp()
        return None

    async def _convert_time(self, server_timestamp: float) -> TimeRange:
        """Convert from Sai's clock to Airflow's. Without a ``Date`` header, they are assumed to agree."""

        async def measure_age() -> TimeRange:
            requested_at = time.time()
            server_time = await self._context.client.get_server_time() or requested_at
            max_age = server_time + SERVER_TIME_RESOLUTION_SECONDS - server_timestamp
            return TimeRange(requested_at, time.time()).subtract_age(max_age, SERVER_TIME_RESOLUTION_SECONDS)

        return await self._context.call(measure_age)
