"""A watchdog that fails calls to a dead engine. vLLM never completes a call that it was sending when it died."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

POLL_SECONDS = 1.0


class Watchdog:
    def __init__(self, is_dead: Callable[[], bool]) -> None:
        self._is_dead = is_dead
        self._callers: set[asyncio.Task[Any]] = set()
        self._poller: asyncio.Task[None] | None = None

    async def guard_call[T](self, call: Awaitable[T]) -> T:
        """Return the result of `call`, or raise RuntimeError within `POLL_SECONDS` of the engine's death."""
        caller = asyncio.current_task()
        assert caller
        self._callers.add(caller)
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll_engine())
        try:
            return await call
        except asyncio.CancelledError:
            if self._is_dead():
                raise RuntimeError("The vLLM engine's process died.") from None
            raise
        finally:
            self._callers.discard(caller)

    async def _poll_engine(self) -> None:
        while self._callers:
            await asyncio.sleep(POLL_SECONDS)
            for caller in self._callers if self._is_dead() else ():
                caller.cancel()
