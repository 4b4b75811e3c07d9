"""Deterministic batching of generation requests, so that a run can be repeated bit for bit.

An engine's rounding depends on which requests share a batch, and that usually depends on timing.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from rollout.sessions import TokenGenerateFunction
from rollout.types import Completion, Request


class RequestBarrier:
    """A barrier that blocks each request until every running episode has one, then releases them in seed order."""

    def __init__(self) -> None:
        self._episode_count = 0
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []

    @contextmanager
    def track_episode(self) -> Iterator[None]:
        self._episode_count += 1
        try:
            yield
        finally:
            self._episode_count -= 1
            asyncio.get_running_loop().call_soon(self._release_if_complete)

    async def generate(self, generate: TokenGenerateFunction, request: Request) -> Completion:
        loop = asyncio.get_running_loop()
        self._waiters.append((request.seed, released := loop.create_future()))
        loop.call_soon(self._release_if_complete)  # By then the episodes that started with this one are counted.
        await released
        return await generate(request)

    def _release_if_complete(self) -> None:
        if len(self._waiters) >= self._episode_count:
            self._waiters = [(seed, future) for seed, future in self._waiters if not future.cancelled()]
        if len(self._waiters) >= self._episode_count:
            batch, self._waiters = sorted(self._waiters, key=lambda waiter: waiter[0]), []
            for _, future in batch:
                future.set_result(None)
