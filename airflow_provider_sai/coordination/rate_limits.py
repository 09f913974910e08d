"""Keep one process within Sai's hourly rate limits."""

import time
from collections import deque

from airflow_provider_sai.coordination.events import RateLimitedCall, RequeueReason

HOUR_SECONDS = 3600.0
# A paid account's limits on POST /new-session and POST /message.
SESSIONS_PER_HOUR, MESSAGES_PER_HOUR = 200, 600
# Fractions of the hourly /events reads. Busy checks leave the last tenth for approvals.
PROGRESS_SHARE = 0.5
PROGRESS_BURST_SHARE = 0.1
BUSY_CHECK_SHARE = 0.9
# If a probing task reports no result within this time, the next task can probe.
PROBE_TIMEOUT_SECONDS = 20


class EventBudget:
    """Allocates the hourly reads of ``/events``, which has the API's tightest rate limit."""

    def __init__(self, per_hour: int) -> None:
        self.per_hour = per_hour
        self.reader_count = 0
        self._read_times: deque[float] = deque()
        self._blocked_until = self._progress_blocked_until = 0.0
        # A leaky bucket: each progress read advances this time by one interval.
        self._drained_at = 0.0

    def try_consume_for_approval(self) -> bool:
        return self._try_consume(max_share=1)

    def try_consume_for_busy_check(self) -> bool:
        return self._try_consume(BUSY_CHECK_SHARE)

    def try_consume_for_progress(self) -> bool:
        now = time.time()
        if now < self._progress_blocked_until or self._get_burst_usage() >= 1:
            return False
        if is_consumed := self._try_consume(PROGRESS_SHARE + PROGRESS_BURST_SHARE):
            self._drained_at = max(now, self._drained_at) + self._seconds_per_progress_read
        return is_consumed

    def get_progress_interval(self) -> float:
        """Return the seconds between one reader's progress reads that give all readers an equal share."""
        return 0 if self._get_burst_usage() < 0.5 else self.reader_count * self._seconds_per_progress_read

    def get_max_busy_check_interval(self, busy_machine_count: int) -> float:
        """Return the seconds between checks of one busy machine at which the budget lasts the whole hour."""
        return max(30, busy_machine_count * HOUR_SECONDS / (self.per_hour * PROGRESS_SHARE))

    def record_rate_limit(self, retry_after: float | None) -> None:
        """After an HTTP 429, leave the account's remaining reads to the other clients that use them."""
        self._blocked_until = time.time() + (retry_after or 0)
        self._progress_blocked_until = time.time() + HOUR_SECONDS

    @property
    def _seconds_per_progress_read(self) -> float:
        return HOUR_SECONDS / (self.per_hour * PROGRESS_SHARE)

    def _get_burst_usage(self) -> float:
        burst_read_count = (self._drained_at - time.time()) / self._seconds_per_progress_read
        return burst_read_count / (self.per_hour * PROGRESS_BURST_SHARE)

    def _try_consume(self, max_share: float) -> bool:
        now = time.time()
        while self._read_times and self._read_times[0] <= now - HOUR_SECONDS:
            self._read_times.popleft()
        if now < self._blocked_until or len(self._read_times) >= self.per_hour * max_share:
            return False
        self._read_times.append(now)
        return True


class RateLimitGate:
    """Blocks a queue's tasks that need a rate-limited call, and then lets one task at a time probe it."""

    def __init__(self) -> None:
        self._blocked_until: dict[RateLimitedCall, float] = {}
        self._probe_until: dict[RateLimitedCall, float] = {}
        #: For each call, the ``owner_id`` of the probing task and the deadline for its result.
        self._probes: dict[RateLimitedCall, tuple[str, float]] = {}

    def block_call(self, reason: RequeueReason) -> None:
        if call := reason.call:
            self._blocked_until[call] = max(reason.until, self._blocked_until.get(call, 0))
            self._probe_until[call] = max(reason.probe_until, self._probe_until.get(call, 0))

    def get_blocked_until(self, call: RateLimitedCall) -> float:
        return self._blocked_until.get(call, 0)

    def find_blocked_call(self, calls: set[RateLimitedCall]) -> RateLimitedCall | None:
        now = time.time()
        for call in sorted(calls & self._blocked_until.keys()):
            _, probe_deadline = self._probes.get(call, (None, 0))
            if now < max(self._blocked_until[call], probe_deadline):
                return call
        return None

    def start_probes(self, owner_id: str, calls: set[RateLimitedCall]) -> None:
        for call in calls:
            if time.time() < self._probe_until.get(call, 0):
                self._probes[call] = (owner_id, time.time() + PROBE_TIMEOUT_SECONDS)

    def end_probes(self, owner_id: str) -> None:
        self._probes = {call: probe for call, probe in self._probes.items() if probe[0] != owner_id}
