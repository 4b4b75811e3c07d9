import asyncio
from types import SimpleNamespace

import numpy as np

from rollout.policy.base import PolicySpec
from rollout.policy.scripted import MAX_CONCURRENT_REQUESTS, ScriptedPolicy
from rollout.settings import PolicySettings, SamplingSettings
from rollout.types import Request


def test_scripted_policy_limits_concurrent_requests():
    async def main():
        renderer = SimpleNamespace(tokenizer=SimpleNamespace(eos_token_id=0), encode=lambda _: [1])
        policy = ScriptedPolicy(PolicySpec(PolicySettings(), SamplingSettings(), renderer))
        calls = [
            asyncio.create_task(policy.generate(Request(np.zeros(1), 4, 0, "g")))
            for _ in range(MAX_CONCURRENT_REQUESTS + 1)
        ]
        await calls[0]
        assert sum(call.done() for call in calls) == MAX_CONCURRENT_REQUESTS
        await calls[-1]

    asyncio.run(main())
