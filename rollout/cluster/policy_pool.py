"""The pool of policy replicas. A new replica loads the latest weights before it samples."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ray.exceptions import ObjectLostError, RayError

from envs.errors import RolloutError
from rollout.cluster.actor_pool import ActorPool, PooledActor
from rollout.cluster.actors import PolicyActor
from rollout.cluster.placement import ActorResources
from rollout.cluster.ray_errors import describe_error, get_root_cause
from rollout.cluster.reservation import GpuReservation
from rollout.policy.base import PolicySpec
from rollout.weight_transfer.base import (
    UPDATE_TIMEOUT_SECONDS,
    WeightMismatchError,
    WeightsUnavailableError,
    WeightSyncStats,
    WeightUpdate,
)


class PolicyPool(ActorPool):
    role = "policy replica"
    has_group_affinity = True  # The episodes of a group share a cached prefix.

    def __init__(
        self,
        reservations: Sequence[GpuReservation],
        resources: ActorResources,
        build_spec: Callable[[], PolicySpec],
        timeout: float,
    ) -> None:
        super().__init__(reservations)
        self._resources, self._build_spec, self._timeout = resources, build_spec, timeout
        self._update_timeout = max(timeout, UPDATE_TIMEOUT_SECONDS)
        self._latest_update: WeightUpdate | None = None
        self._update_replaced = asyncio.Event()

    def create_actor(self, name: str, scheduling_strategy: Any) -> Any:
        options = self._resources.get_actor_options()
        return PolicyActor.options(name=name, scheduling_strategy=scheduling_strategy, **options).remote()  # type: ignore[attr-defined]

    async def load_policy(self, actor: PooledActor) -> None:
        """Start the engine of the new `actor`."""
        await actor.handle.load_policy.remote(self._build_spec())

    async def initialize_actor(self, actor: PooledActor) -> None:
        await self.load_policy(actor)
        loaded_update = None
        while (update := self._latest_update) is not loaded_update:
            assert update
            update_replaced = self._update_replaced
            try:
                [call] = await asyncio.to_thread(update.send_to_replicas, [actor.handle])
                await asyncio.wait_for(_wait_for_load(call, update), self._update_timeout)
                loaded_update = update
            except (RayError, WeightsUnavailableError) as error:
                if not isinstance(get_root_cause(error), ObjectLostError | WeightsUnavailableError):
                    raise
                await update_replaced.wait()

    async def update_weights(self, update: WeightUpdate) -> WeightSyncStats:
        self.check_health()
        previous_update, actors = self._latest_update, list(self.ready_actors)
        self._set_latest_update(update)
        try:
            handles = [actor.handle for actor in actors]
            calls = dict(zip(handles, await asyncio.to_thread(update.send_to_replicas, handles), strict=True))
            stats = await self._call_actors(
                actors, lambda handle: _wait_for_load(calls[handle], update), self._update_timeout
            )
        except WeightsUnavailableError:
            raise
        except RolloutError:
            self._set_latest_update(previous_update)
            raise
        return max(stats, default=WeightSyncStats(0, 0))

    async def call_replicas(self, call: Callable[[Any], Any]) -> list[Any]:
        """Return `await call(handle)` for each ready replica. A replica that fails is replaced and has no result."""
        self.check_health()
        return await self._call_actors(self.ready_actors, call, self._timeout)

    def _set_latest_update(self, update: WeightUpdate | None) -> None:
        self._update_replaced.set()
        self._latest_update, self._update_replaced = update, asyncio.Event()

    async def _call_actors(
        self, actors: Sequence[PooledActor], call: Callable[[Any], Any], timeout: float
    ) -> list[Any]:
        async def call_replica(actor: PooledActor) -> list[Any]:
            try:
                return [await asyncio.wait_for(call(actor.handle), timeout)]
            except TimeoutError:
                self.mark_failed(actor, f"it was unresponsive for {timeout:g} s")
            except RayError as error:
                if isinstance(cause := get_root_cause(error), ObjectLostError):
                    raise WeightsUnavailableError("the node that held the new weights has failed") from None
                if isinstance(cause, RolloutError):
                    raise cause from None
                self.mark_failed(actor, describe_error(error))
            return []

        results = await asyncio.gather(*map(call_replica, actors), return_exceptions=True)
        for error in (result for result in results if isinstance(result, BaseException)):
            raise error
        return [value for result in results if isinstance(result, list) for value in result]

    async def close(self) -> None:
        with suppress(TimeoutError):
            calls = [actor.handle.close.remote() for actor in self.ready_actors]
            await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 5)


async def _wait_for_load(call: Any, update: WeightUpdate) -> WeightSyncStats:
    version, stats = await call
    if version != update.version:
        raise WeightMismatchError(
            f"A weight update was dropped: a policy replica is at version {version}, not {update.version}."
        )
    return stats
