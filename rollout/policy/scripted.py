"""A policy with fixed completions and a configured delay, for tests and for measuring the service's overhead."""

import asyncio
import random
import time

import numpy as np

from rollout.policy.base import PolicySpec
from rollout.types import Completion, Request
from rollout.weight_transfer.base import WeightReceiver

MAX_CONCURRENT_REQUESTS = 256
"""The concurrency limit. It simulates an engine's batch size, so that more throughput requires more replicas."""


class ScriptedPolicy:
    def __init__(self, spec: PolicySpec) -> None:
        self.version = self.prompt_tokens = self.cached_tokens = 0
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS)
        self._delay, self._sigma = spec.settings.delay, spec.settings.delay_sigma
        self._resumed, self._pause_start, self._paused_seconds = asyncio.Event(), 0.0, 0.0
        self._resumed.set()
        eos = spec.renderer.tokenizer.eos_token_id
        self._completions = [np.array([*spec.renderer.encode(text), eos], np.int32) for text in spec.settings.replies]

    async def generate(self, request: Request) -> Completion:
        first_version = self.version
        delay_factor = random.Random(request.seed).lognormvariate(0, self._sigma) if self._sigma else 1
        async with self._semaphore:
            await self._sleep_unpaused(self._delay * delay_factor)
        tokens = self._completions[request.seed % len(self._completions)][: request.max_tokens]
        return Completion(tokens, np.zeros(len(tokens), np.float32), first_version, self.version)

    async def update_weights(self, weights: WeightReceiver) -> float:
        weights.receive_tensors({})  # Verifies the transfer.
        self.version = weights.version
        return 0

    async def set_paused(self, is_paused: bool) -> None:
        if is_paused:
            self._pause_start = time.monotonic()
            self._resumed.clear()
        else:
            self._paused_seconds += time.monotonic() - self._pause_start
            self._resumed.set()

    async def close(self) -> None:
        """Do nothing: this policy holds no resources."""

    async def _sleep_unpaused(self, seconds: float) -> None:
        """Sleep for `seconds`, not counting the time in which this policy is paused."""
        await self._resumed.wait()
        end_time = time.monotonic() - self._paused_seconds + seconds
        while True:
            await asyncio.sleep(seconds)
            await self._resumed.wait()
            if (seconds := end_time - (time.monotonic() - self._paused_seconds)) <= 0:
                return
