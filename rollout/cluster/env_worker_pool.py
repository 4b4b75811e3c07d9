"""The pool of env workers, and the warning about an environment call that hangs."""

import asyncio
import logging
from collections.abc import Sequence
from itertools import islice
from typing import Any

from ray.exceptions import RayError

from envs.base import SLOW_CALL_SECONDS
from rollout.cluster.actor_pool import ActorPool, PooledActor
from rollout.cluster.actors import EnvWorker
from rollout.cluster.batched_rpc import BatchedRpcClient
from rollout.cluster.judge_costs import JudgeCosts
from rollout.cluster.reservation import GpuReservation
from rollout.episode_runner import EpisodeRunner

log = logging.getLogger(__name__)


class EnvWorkerPool(ActorPool):
    role = "env worker"

    def __init__(
        self,
        reservations: Sequence[GpuReservation],
        runner: EpisodeRunner,
        *,
        lockstep: bool,
        judge_costs: JudgeCosts | None = None,
    ) -> None:
        super().__init__(reservations)
        self._runner, self._lockstep, self._judge_costs = runner, lockstep, judge_costs

    def create_actor(self, name: str, scheduling_strategy: Any) -> Any:
        return EnvWorker.options(name=name, scheduling_strategy=scheduling_strategy).remote()  # type: ignore[attr-defined]

    async def initialize_actor(self, actor: PooledActor) -> None:
        await actor.handle.start_server.remote(self._runner, lockstep=self._lockstep)
        if self._judge_costs:
            await self._judge_costs.sync_workers([actor])
        actor.client = BatchedRpcClient(actor.handle.exchange_messages.remote, self._runner.timeout)

    async def supervise_actors(self) -> None:
        cost_polls = [self._judge_costs.poll_workers(self)] if self._judge_costs else []
        await asyncio.gather(super().supervise_actors(), self._warn_of_slow_calls(), *cost_polls)

    async def _warn_of_slow_calls(self) -> None:
        """Log a warning about a call that exceeds `SLOW_CALL_SECONDS`, and repeat it at growing intervals."""
        interval = poll_interval = SLOW_CALL_SECONDS / 4
        while True:
            await asyncio.sleep(interval)
            busy_actors = [actor for actor in self.ready_actors if actor.task_counts]
            if description := next(filter(None, await asyncio.gather(*map(_describe_slow_calls, busy_actors))), None):
                log.warning("%s. The limit is env.timeout (%g s).", description, self._runner.timeout)
                interval = min(max(2 * interval, SLOW_CALL_SECONDS), 5 * SLOW_CALL_SECONDS)
            else:
                interval = poll_interval


async def _describe_slow_calls(actor: PooledActor) -> str | None:
    try:
        calls = await asyncio.wait_for(actor.handle.list_slow_calls.remote(SLOW_CALL_SECONDS), SLOW_CALL_SECONDS)
    except RayError:  # The dispatcher replaces a dead worker.
        return None
    except TimeoutError:  # Native code holds the GIL, as a regular expression that backtracks does.
        task_ids = ", ".join(islice(actor.task_counts, 5)) + ", ..." * (len(actor.task_counts) > 5)
        return f"An env worker has been unresponsive for {SLOW_CALL_SECONDS:g} s while running the task(s) {task_ids}"
    if not calls:
        return None
    seconds, task_id, name = calls[0]
    others = f", as have {len(calls) - 1} other call(s)" * (len(calls) > 1)
    return f"Task {task_id}: the environment's {name} has been running for {seconds:.0f} s{others}"
