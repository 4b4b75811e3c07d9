"""Assignment of groups to env workers and policy replicas, with retries and backpressure."""

import asyncio
import logging
import queue
import sys
import threading
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

import uvloop

from envs.errors import EpisodeError
from envs.tasks import Task
from rollout.agent_verifier import AgentVerifier
from rollout.cluster.actor_pool import ActorPool, PooledActor
from rollout.cluster.batched_rpc import ActorUnavailableError, RemoteError, ReplicaError
from rollout.cluster.replica_route import ReplicaAssignment, RoutedGroup
from rollout.crash_reporter import CrashReporter
from rollout.types import Group, GroupSpec

_MAX_TRIES = 3

GroupOutcome = tuple[GroupSpec, Group | Exception]

log = logging.getLogger(__name__)


class Dispatcher:
    """An event loop on its own thread, so that groups run and actors are replaced while the caller is busy.

    Each `GroupSpec.consumer_id` has its own result queue. At most about `concurrency` episodes are running or unread,
    so a slow consumer slows the workers.
    """

    def __init__(
        self, workers: ActorPool, replicas: ActorPool, concurrency: int, runs_agent: Callable[[Task], bool]
    ) -> None:
        self._workers, self._replicas, self._runs_agent = workers, replicas, runs_agent
        self._pending: deque[GroupSpec] = deque()
        self._running: dict[asyncio.Task[None], GroupSpec] = {}
        self._results: defaultdict[str, queue.SimpleQueue[GroupOutcome]] = defaultdict(queue.SimpleQueue)
        self._free_capacity, self._changed = concurrency, asyncio.Event()
        self._crash_reporter, self.agent_verifier = CrashReporter(), AgentVerifier()
        self._loop = uvloop.new_event_loop()
        self._main_task = self._loop.create_task(self._dispatch_groups())
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=(self._main_task,), daemon=True)
        self._thread.start()

    def run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on the event loop of the actor pools, and return its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def await_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` like `run_coroutine`, from another event loop. Cancelling this cancels `coroutine`."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    def submit_specs(self, specs: Sequence[GroupSpec]) -> None:
        """Queue the groups or partial groups `specs`. `take_results` returns their outcomes."""
        self._loop.call_soon_threadsafe(self._enqueue_specs, specs)

    def take_results(self, max_count: int, timeout: float | None = None, consumer_id: str = "") -> list[GroupOutcome]:
        """Return up to `max_count` outcomes of `consumer_id` as soon as there is one, or none after `timeout` s."""
        outcomes: list[GroupOutcome] = []
        results = self._results[consumer_id]
        with suppress(queue.Empty):
            outcomes.append(results.get(timeout=timeout))
            while len(outcomes) < max_count:
                outcomes.append(results.get_nowait())
        self._loop.call_soon_threadsafe(self._release_capacity, sum(spec.size for spec, _ in outcomes))
        return outcomes

    def cancel_groups(self, predicate: Callable[[GroupSpec], bool]) -> set[str]:
        """Cancel the unfinished groups that match `predicate`, and return their ids. They will have no outcome."""
        return self.run_coroutine(self._cancel_groups(predicate))

    def cancel_consumer(self, consumer_id: str) -> None:
        """Cancel all groups of `consumer_id`, and discard its unread outcomes."""
        self.cancel_groups(lambda spec: spec.consumer_id == consumer_id)
        self.take_results(sys.maxsize, 0, consumer_id)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._main_task.cancel)
        self._thread.join()
        self._loop.close()

    def _enqueue_specs(self, specs: Sequence[GroupSpec]) -> None:
        self._pending.extend(specs)
        self._changed.set()

    async def _cancel_groups(self, predicate: Callable[[GroupSpec], bool]) -> set[str]:
        cancelled_ids = {spec.id for spec in self._pending if predicate(spec)}
        self._pending = deque(spec for spec in self._pending if not predicate(spec))
        for task, spec in list(self._running.items()):
            if predicate(spec):
                task.cancel()
                del self._running[task]
                self._release_capacity(spec.size)
                cancelled_ids.add(spec.id)
        return cancelled_ids

    def _release_capacity(self, episode_count: int) -> None:
        self._free_capacity += episode_count
        self._changed.set()

    async def _dispatch_groups(self) -> None:
        with suppress(asyncio.CancelledError):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._workers.supervise_actors())
                tasks.create_task(self._replicas.supervise_actors())
                while True:
                    while self._free_capacity <= 0 or not self._pending:
                        self._changed.clear()
                        await self._changed.wait()
                    spec = self._pending.popleft()
                    self._free_capacity -= spec.size
                    self._running[tasks.create_task(self._deliver_outcome(spec))] = spec
        remaining_tasks = asyncio.all_tasks() - {self._main_task}
        for task in remaining_tasks:
            task.cancel()
        await asyncio.gather(*remaining_tasks, return_exceptions=True)

    async def _deliver_outcome(self, spec: GroupSpec) -> None:
        outcome: Group | Exception
        try:
            outcome = await self.agent_verifier.verify_group(spec.task.label, self._run_group_with_retries(spec))
        except Exception as error:
            outcome = error
        if (task := asyncio.current_task()) and self._running.pop(task, None):
            if isinstance(outcome, Group):
                self._crash_reporter.report_crashes(outcome)
            self._results[spec.consumer_id].put((spec, outcome))

    async def _run_group_with_retries(self, spec: GroupSpec) -> Group:
        """Run `spec` up to `_MAX_TRIES` times. An actor failure does not count: the pools detect poison tasks."""
        failure_count = 0
        while True:
            try:
                if group := await self._run_group(spec):
                    return group
            except RemoteError as error:
                if (failure_count := failure_count + 1) == _MAX_TRIES:
                    message = f"Group {spec.id} of task {spec.task.task_id} failed {_MAX_TRIES} times: {error}"
                    raise EpisodeError(message, retryable=True) from None
                log.warning("Retrying a group after a failure: %s", error)

    async def _run_group(self, spec: GroupSpec) -> Group | None:
        """Return the finished group of `spec`, or None if its worker or its replica failed."""
        # A failover holds a worker while it waits for a replica. The same order everywhere prevents a deadlock.
        worker = await self._workers.acquire_actor(spec)
        try:
            run_group = self._run_with_failover if self._runs_agent(spec.task) else self._run_on_one_replica
            if group := await run_group(spec, worker):
                self._replicas.record_success(spec)
                self._workers.record_success(spec)
            return group
        except ActorUnavailableError as error:
            self._workers.mark_failed(worker, str(error))
            return None
        finally:
            self._workers.release_actor(worker, spec)

    async def _run_on_one_replica(self, spec: GroupSpec, worker: PooledActor) -> Group | None:
        replica = await self._replicas.acquire_actor(spec)
        try:
            return await worker.client.send_request((spec, replica.name))
        except ReplicaError as error:
            self._replicas.mark_failed(replica, str(error))
            return None
        finally:
            self._replicas.release_actor(replica, spec)

    async def _run_with_failover(self, spec: GroupSpec, worker: PooledActor) -> Group:
        """Run `spec` on `worker`, and assign it another replica whenever its replica fails."""
        route_id = uuid.uuid4().hex

        async def assign_replicas() -> None:
            while True:
                replica = await self._replicas.acquire_actor(spec)
                try:
                    cause = await worker.client.send_request(ReplicaAssignment(route_id, replica.name))
                    self._replicas.mark_failed(replica, cause)
                finally:
                    self._replicas.release_actor(replica, spec)

        try:
            async with asyncio.TaskGroup() as tasks:
                assignment_task = tasks.create_task(assign_replicas())
                group = await worker.client.send_request(RoutedGroup(route_id, spec))
                assignment_task.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return group
