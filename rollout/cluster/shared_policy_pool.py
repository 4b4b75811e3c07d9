"""Policy replicas that alternate with a learner on one GPU."""

import asyncio
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError

from rollout.cluster.actor_pool import PooledActor
from rollout.cluster.policy_pool import PolicyPool
from rollout.cluster.ray_errors import describe_error


class SharedPolicyPool(PolicyPool):
    """A replica starts only while the pool is not paused, since the learner's activations may fill the GPU."""

    def __init__(self, *arguments: Any, release_learner_memory: Callable[[], None] = lambda: None) -> None:
        super().__init__(*arguments)
        self._release_learner_memory = release_learner_memory
        self._gpu_lock, self._is_paused = asyncio.Lock(), False
        self._loaded_actors: list[PooledActor] = []
        """The replicas that hold GPU memory, including those that still wait for their first weights."""

    async def load_policy(self, actor: PooledActor) -> None:
        async with self._gpu_lock:
            await asyncio.to_thread(self._release_learner_memory)
            await super().load_policy(actor)
            self._loaded_actors.append(actor)

    async def set_paused(self, is_paused: bool) -> None:
        """Pause or resume every replica. Requests in flight are kept. Pausing waits for a replica that is starting."""
        if is_paused == self._is_paused:
            return
        if is_paused:
            await self._gpu_lock.acquire()
        self._is_paused = is_paused
        await asyncio.gather(*map(self._send_pause_state, list(self._loaded_actors)))
        if not is_paused:
            self._gpu_lock.release()

    async def _send_pause_state(self, actor: PooledActor) -> None:
        try:
            await asyncio.wait_for(actor.handle.set_paused.remote(self._is_paused), self._update_timeout)
        except (RayError, TimeoutError) as error:
            self._loaded_actors.remove(actor)
            if actor in self.ready_actors:
                self.mark_failed(actor, describe_error(error))
