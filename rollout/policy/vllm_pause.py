"""Pausing a vLLM engine for several independent reasons. Requests in flight are kept."""

import asyncio
from typing import Any, Literal

type PauseReason = Literal["weights", "learner"]


class PauseController:
    """The engine samples while no reason is held. `acquire` and `release` are idempotent."""

    def __init__(self, engine: Any, *, releases_cache: bool = False) -> None:
        """With `releases_cache`, a pause for the learner frees the KV cache. Requests in flight then recompute it."""
        self._engine, self._lock = engine, asyncio.Lock()
        self._reasons: set[PauseReason] = set()
        self._releases_cache, self._has_cache = releases_cache, True

    async def acquire(self, reason: PauseReason) -> None:
        async with self._lock:
            if not self._reasons:
                await self._engine.pause_generation(mode="keep", clear_cache=False)
            self._reasons.add(reason)
            if reason == "learner" and self._releases_cache and self._has_cache:
                await self._engine.release_kv_cache_memory()
                self._has_cache = False

    async def release(self, reason: PauseReason) -> None:
        async with self._lock:
            if self._reasons == {reason}:
                # Waking up also resumes the engine, so it must wait for the last reason.
                await (self._engine.resume_generation() if self._has_cache else self._engine.wake_up(["kv_cache"]))
                self._has_cache = True
            self._reasons.discard(reason)
