"""A policy's busy time and prefix cache hits."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from rollout.policy.base import ChatPolicy, TokenPolicy


class UtilizationStats(NamedTuple):
    busy_seconds: float
    """The time in which at least one request was in flight."""
    prompt_tokens: int
    cached_tokens: int


class UtilizationTracker:
    def __init__(self, policy: TokenPolicy | ChatPolicy, clock: Callable[[], float] = time.monotonic) -> None:
        self._policy, self._clock = policy, clock
        self._in_flight_count, self._busy_since, self._busy_seconds = 0, 0.0, 0.0
        self._last_totals = UtilizationStats(0, 0, 0)

    async def generate(self, request: Any) -> Any:
        if not self._in_flight_count:
            self._busy_since = self._clock()
        self._in_flight_count += 1
        try:
            return await self._policy.generate(request)
        finally:
            self._in_flight_count -= 1
            if not self._in_flight_count:
                self._busy_seconds += self._clock() - self._busy_since

    def read_stats(self) -> UtilizationStats:
        """Return the increase of each counter since the previous call."""
        busy_seconds = self._busy_seconds + (self._clock() - self._busy_since if self._in_flight_count else 0)
        # A `ChatPolicy` has no token counters.
        prompt_tokens, cached_tokens = (getattr(self._policy, name, 0) for name in ("prompt_tokens", "cached_tokens"))
        totals = UtilizationStats(busy_seconds, prompt_tokens, cached_tokens)
        previous, self._last_totals = self._last_totals, totals
        return UtilizationStats._make(new - old for new, old in zip(totals, previous, strict=True))
