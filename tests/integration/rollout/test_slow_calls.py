import asyncio
import re
import time
from dataclasses import replace

import tiny
from processes import wait_until

from envs.quant_desk import QuantDesk
from rollout.cluster import env_worker_pool
from rollout.preflight import build_episode_runner
from rollout.service import RolloutService
from rollout.settings import RolloutSettings


def test_service_names_task_and_call_that_hang(cluster, tiny_model, monkeypatch, caplog):
    class HangingEnvironment(QuantDesk):
        async def reset(self):
            if self._task.task_id == "t0":
                await asyncio.Event().wait()
            return await super().reset()

        async def step(self, completion, truncated):
            if self._task.task_id == "t1":
                time.sleep(3)  # Blocks the event loop.
            if self._task.task_id == "t2":
                re.fullmatch("(a+)+b", "a" * 60)  # Holds the GIL.
            return await super().step(completion)

    monkeypatch.setattr(env_worker_pool, "SLOW_CALL_SECONDS", 0.4)
    settings = RolloutSettings(policy={"model": tiny_model, "backend": "scripted"}, env={"attempts": 1}, group_size=1)
    expected_messages = [
        "Task t0: the environment's reset has been running for",
        "Task t1: the environment's step has been running for",
        "unresponsive for 0.4 s while running the task(s) t2. The limit is env.timeout (3600 s).",
    ]
    with RolloutService(
        settings, runner=replace(build_episode_runner(settings), make_env=HangingEnvironment)
    ) as service:
        for task, message in zip(tiny.make_tasks(3), expected_messages, strict=True):
            ids = service.submit([task])
            wait_until(lambda message=message: message in caplog.text, 30)
            service.cancel(ids)
