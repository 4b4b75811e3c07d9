"""The sum of the judges' costs over the env workers, so that `policy.max_cost` applies to all of them together."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress

from ray.exceptions import RayError

from rollout.cluster.actor_pool import ActorPool, PooledActor

_POLL_INTERVAL_SECONDS, _TIMEOUT_SECONDS = 0.25, 10


class JudgeCosts:
    def __init__(self, max_cost: float | None, get_other_cost: Callable[[], float]) -> None:
        """`get_other_cost` returns the policy's cost, plus all costs before a resume."""
        self._max_cost, self._get_other_cost = max_cost, get_other_cost
        self._costs: dict[str, float] = {}
        """The last reported cost of each worker, dead ones included, by actor name."""

    async def sync_workers(self, actors: Iterable[PooledActor]) -> float:
        """Exchange costs with each of `actors`, and return the total of all judges."""
        await asyncio.gather(*map(self._sync_worker, actors))
        return sum(self._costs.values())

    async def poll_workers(self, pool: ActorPool) -> None:
        while self._max_cost is not None:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            await self.sync_workers(pool.ready_actors)

    async def _sync_worker(self, actor: PooledActor) -> None:
        other_cost = self._get_other_cost() + sum(cost for name, cost in self._costs.items() if name != actor.name)
        with suppress(RayError, TimeoutError):  # The dispatcher replaces a dead or unresponsive worker.
            response = actor.handle.exchange_judge_cost.remote(self._max_cost, other_cost)
            cost = await asyncio.wait_for(response, _TIMEOUT_SECONDS)
            self._costs[actor.name] = max(cost, self._costs.get(actor.name, 0.0))
