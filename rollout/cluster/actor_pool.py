"""A fixed-size pool of actors of one role, which replaces those that fail. All methods run on one event loop."""

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from envs.errors import RolloutError
from rollout.cluster.poison_tasks import PoisonTaskDetector
from rollout.cluster.ray_errors import create_fatal_error, describe_error, get_root_cause
from rollout.cluster.reservation import GpuReservation
from rollout.types import GroupSpec
from rollout.weight_transfer.base import WeightMismatchError

_MAX_START_ATTEMPTS, _START_BACKOFF_SECONDS = 5, 60
"""After this many failed starts the pool fails, unless it has other actors. Then the slot retries with backoff."""
_MAX_CONSECUTIVE_FAILURES = 16
"""Plus two per actor, since a node failure affects many. Failures that are attributed to a task do not count."""
START_TIMEOUT_SECONDS = 3600

log = logging.getLogger(__name__)


@dataclass(eq=False)
class PooledActor:
    name: str
    handle: Any
    client: Any = None
    episode_count: int = 0
    task_counts: Counter[str] = field(default_factory=Counter)
    group_counts: Counter[str] = field(default_factory=Counter)
    failed: asyncio.Event = field(default_factory=asyncio.Event)


class ActorPool:
    role: str
    has_group_affinity = False

    def __init__(self, reservations: Sequence[GpuReservation]) -> None:
        self.ready_actors: list[PooledActor] = []
        self._reservations = reservations
        self._starting_slots = set(range(len(reservations)))
        self._stalled_slots: set[int] = set()
        """The slots that have no node, or whose actor repeatedly fails to start."""
        self._poison_detector = PoisonTaskDetector(self.role)
        self._consecutive_failures, self._has_started = 0, False
        self._failure: Exception | None = None
        self._acquire_lock, self._changed = asyncio.Lock(), asyncio.Event()

    def create_actor(self, name: str, scheduling_strategy: Any) -> Any:
        raise NotImplementedError

    async def initialize_actor(self, actor: PooledActor) -> None:
        """Initialize the new `actor`. It receives work as soon as this returns."""
        raise NotImplementedError

    async def supervise_actors(self) -> None:
        try:
            await asyncio.gather(*map(self._supervise_slot, range(len(self._reservations))))
        except Exception as error:
            self._fail_pool(f"Starting the {self.role} failed", error)

    async def wait_until_ready(self) -> None:
        """Wait for the actors to start. If one is ready, do not wait for those that have no node."""
        while not self._failure and (self._starting_slots or not self.ready_actors):
            await self._wait_for_change()
        self.check_health()

    def check_health(self) -> None:
        if self._failure:
            raise self._failure

    async def acquire_actor(self, spec: GroupSpec, previous: PooledActor | None = None) -> PooledActor:
        """Wait in FIFO order for an actor that may run `spec`, and return it. The caller must call `release_actor`.

        With group affinity, the `previous` actor of `spec` is preferred, even though it was released.
        """
        task_id = spec.task.task_id
        async with self._acquire_lock:
            while True:
                self.check_health()
                self._poison_detector.check_not_quarantined(task_id)
                if actor := self._select_actor(spec, previous):
                    break
                await self._wait_for_change()
        actor.episode_count += spec.size
        actor.task_counts[task_id] += 1
        actor.group_counts[spec.id] += 1
        return actor

    def release_actor(self, actor: PooledActor, spec: GroupSpec) -> None:
        actor.episode_count -= spec.size
        for counts, key in ((actor.task_counts, spec.task.task_id), (actor.group_counts, spec.id)):
            counts[key] -= 1
            if not counts[key]:
                del counts[key]
        self._changed.set()

    def record_success(self, spec: GroupSpec) -> None:
        self._consecutive_failures = 0
        self._poison_detector.clear_suspect(spec.task.task_id)

    def mark_failed(self, actor: PooledActor, cause: str) -> None:
        if actor.failed.is_set():
            return
        actor.failed.set()
        self.ready_actors.remove(actor)
        self._consecutive_failures += not self._poison_detector.record_crash(actor.task_counts, cause)
        if (count := self._consecutive_failures) >= _MAX_CONSECUTIVE_FAILURES + 2 * len(self._reservations):
            self._fail_pool(f"{count} {self.role}s failed with no episode finished. The last error", cause)
        else:
            log.warning("Replacing a failed %s: %s", self.role, cause)
        self._changed.set()

    def _select_actor(self, spec: GroupSpec, previous: PooledActor | None) -> PooledActor | None:
        """Return the least loaded eligible actor. Eligibility is checked lazily: a pool may have 1,000 actors."""
        group_id, by_load = spec.id, sorted(self.ready_actors, key=attrgetter("episode_count"))
        candidates = by_load if self.has_group_affinity else []
        preferred = [actor for actor in candidates if actor is previous or group_id in actor.group_counts]
        task_id, can_colocate = spec.task.task_id, self._poison_detector.can_colocate
        return next((actor for actor in chain(preferred, by_load) if can_colocate(task_id, actor.task_counts)), None)

    async def _supervise_slot(self, slot: int) -> None:
        reservation, attempt = self._reservations[slot], 0
        while not self._failure:
            name, attempt = f"{self.role} {slot} {uuid.uuid4().hex[:8]}", attempt + 1
            actor = PooledActor(name, self.create_actor(name, reservation.get_scheduling_strategy()))
            try:
                await self._wait_for_node(slot, actor)
                async with asyncio.timeout(START_TIMEOUT_SECONDS):
                    await self.initialize_actor(actor)
                self.ready_actors.append(actor)
                self._starting_slots.discard(slot)
                self._changed.set()
                self._has_started, attempt = True, 0
                await actor.failed.wait()
            except (RayError, TimeoutError, WeightMismatchError) as error:
                self._handle_start_failure(slot, attempt, error)
            finally:
                ray.kill(actor.handle)
            await asyncio.sleep(_START_BACKOFF_SECONDS * (attempt >= _MAX_START_ATTEMPTS))

    def _handle_start_failure(self, slot: int, attempt: int, error: Exception) -> None:
        """Retry or fail. Once any actor has started, the settings are valid and `error` may be transient."""
        has_died = isinstance(error, RayError) and not isinstance(error, RayTaskError)
        if (attempt >= _MAX_START_ATTEMPTS and self._is_last_slot(slot)) or not (has_died or self._has_started):
            self._fail_pool(f"Starting the {self.role} failed", error)
        else:
            log.warning("Starting the %s again: %s", self.role, describe_error(error))
        if attempt >= _MAX_START_ATTEMPTS:
            self._mark_stalled(slot)
        self._changed.set()

    def _is_last_slot(self, slot: int) -> bool:
        return len(self._stalled_slots | {slot}) == len(self._reservations)

    def _mark_stalled(self, slot: int) -> None:
        self._starting_slots.discard(slot)
        self._stalled_slots.add(slot)
        self._changed.set()

    async def _wait_for_node(self, slot: int, actor: PooledActor) -> None:
        scheduled = asyncio.wrap_future(actor.handle.__ray_ready__.remote().future())
        try:
            while not (await asyncio.wait([scheduled], timeout=1))[0]:
                if self._reservations[slot].is_waiting(essential=self._is_last_slot(slot)):
                    self._mark_stalled(slot)
            self._starting_slots.add(slot)
            self._stalled_slots.discard(slot)
            await scheduled
        finally:
            scheduled.cancel()

    def _fail_pool(self, summary: str, cause: BaseException | str) -> None:
        if isinstance(cause, BaseException):
            cause = root if isinstance(root := get_root_cause(cause), RolloutError) else describe_error(cause)
        if not self._failure:
            self._failure = cause if isinstance(cause, RolloutError) else create_fatal_error(summary, cause)
        self._changed.set()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
