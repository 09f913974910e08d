"""Sai's rate limits, with sliding windows."""

import math
from collections import deque
from collections.abc import Mapping

from ..settings import Plan, require_one_of
from .http_types import HttpError

_HOUR_SECONDS = 3600.0
_PAID_LIMITS = {
    "message": (600, _HOUR_SECONDS),
    "new-session": (200, _HOUR_SECONDS),
    "events": (1200, _HOUR_SECONDS),
    "upload": (30, _HOUR_SECONDS),
    "abort": (20, _HOUR_SECONDS),
    "approve": (20, 60.0),
    "lease": (30, _HOUR_SECONDS),
    "block": (3000, _HOUR_SECONDS),
    "judge": (120, _HOUR_SECONDS),
    "live": (120, _HOUR_SECONDS),
    "revoke-live": (120, _HOUR_SECONDS),
}
_FREE_LIMITS = _PAID_LIMITS | {"message": (60, _HOUR_SECONDS), "new-session": (20, _HOUR_SECONDS)}


class RateLimiter:
    def __init__(self, plan: Plan, setting: bool | Mapping[str, tuple[int, float]]) -> None:
        self._limits = {} if setting is False else dict(_FREE_LIMITS if plan == "free" else _PAID_LIMITS)
        if not isinstance(setting, bool):
            for endpoint in setting:
                require_one_of("Each key of rate_limits", endpoint, _PAID_LIMITS)
            self._limits.update(setting)
        self._expiries: dict[str, deque[float]] = {endpoint: deque() for endpoint in self._limits}

    def consume(self, endpoint: str, now: float) -> None:
        """Count a call to ``endpoint``, or raise HTTP 429. A rate-limited call is not counted."""
        if endpoint not in self._limits:
            return
        max_calls, window_seconds = self._limits[endpoint]
        expiries = self._expiries[endpoint]
        while expiries and expiries[0] <= now:
            expiries.popleft()
        if len(expiries) >= max_calls:
            message = f"Too many {endpoint} requests: {max_calls} are allowed in {window_seconds:g} s."
            http_error = (
                HttpError(429, "rate_limited", message)
                if endpoint in ("lease", "block")
                else HttpError(429, message)
            )
            http_error.response.headers["retry-after"] = str(
                math.ceil(expiries[0] - now if expiries else window_seconds)
            )
            raise http_error
        expiries.append(now + window_seconds)

    def refund(self, endpoint: str) -> None:
        if endpoint in self._limits:
            self._expiries[endpoint].pop()
