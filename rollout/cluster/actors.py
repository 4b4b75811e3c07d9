"""The Ray actors: thin wrappers around a policy and around the episode loop."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any, cast
from weakref import WeakValueDictionary

import ray

from envs.errors import InputError
from envs.support.signals import unblock_sigterm
from envs.support.subprocesses import kill_process_group_on_exit
from rollout.call_monitor import SlowCall
from rollout.cluster.batched_rpc import BatchedRpcServer, KeyedMessages
from rollout.cluster.placement import get_actor_device
from rollout.cluster.rendezvous import select_network_interface
from rollout.cluster.replica_route import ReplicaAssignment, ReplicaClients, ReplicaRoute, RoutedGroup
from rollout.cluster.request_barrier import RequestBarrier
from rollout.cost_limit import exchange_judge_cost
from rollout.episode_runner import EpisodeRunner
from rollout.policy.base import ChatPolicy, PausablePolicy, PolicySpec, TokenPolicy, make_policy
from rollout.policy.utilization import UtilizationStats, UtilizationTracker
from rollout.runtime import raise_gc_threshold
from rollout.types import Completion, EndpointStatus, Group, GroupSpec, Request
from rollout.weight_transfer.base import ReplicaLocation, WeightSyncStats, format_phases, get_device_id
from rollout.weight_transfer.buckets import Bucket, BucketReceiver

_PAUSED_HEARTBEAT_SECONDS = 0.5
# The dispatcher bounds the work. Waiting calls could exhaust Ray's limit and block the call that they wait for.
_UNLIMITED = 1_000_000
# Task events are off because Ray would store a record of every call.


@ray.remote(max_concurrency=_UNLIMITED, enable_task_events=False)
class PolicyActor:
    async def load_policy(self, spec: PolicySpec) -> None:
        self._reaper = kill_process_group_on_exit()
        unblock_sigterm()
        if spec.has_learner:  # The learner may be on another node.
            select_network_interface(ray.util.get_node_ip_address())
        self._location = ReplicaLocation(get_device_id(), spec.settings.tensor_parallel_size)
        self._policy = make_policy(replace(spec, device=get_actor_device()))
        self._utilization = UtilizationTracker(self._policy)
        self._server = BatchedRpcServer(self._utilization.generate)
        if spec.settings.backend in ("openai", "scripted"):
            raise_gc_threshold()

    async def exchange_messages(self, client_id: str, requests: KeyedMessages) -> KeyedMessages:
        return await self._server.exchange_messages(client_id, requests)

    async def generate(self, requests: list[Request]) -> list[Completion]:
        assert isinstance(self._policy, TokenPolicy)
        return await asyncio.gather(*map(self._policy.generate, requests))

    async def prefetch_payload(self, payload: object) -> None:
        """Do nothing: Ray copies the argument `payload` to this node, where `load_buckets` will find it."""

    async def load_buckets(self, version: int, *buckets: Bucket) -> tuple[int, WeightSyncStats]:
        return await self.update_weights(BucketReceiver(version, list(buckets)))

    async def get_location(self) -> ReplicaLocation:
        return self._location

    async def update_weights(self, weights: Any) -> tuple[int, WeightSyncStats]:
        """Load a `WeightReceiver` or `StreamedWeights`. Return the policy's version afterwards, and the cost."""
        if not isinstance(self._policy, TokenPolicy):
            raise InputError("Cannot update weights: the openai backend does not support weight updates.")
        pause_seconds = await self._policy.update_weights(weights)
        phases = format_phases(getattr(weights, "phase_seconds", {}))
        return self._policy.version, WeightSyncStats(weights.byte_count, pause_seconds, phases)

    async def set_paused(self, is_paused: bool) -> None:
        """Pause or resume sampling. During a pause, heartbeats keep the requests in flight from timing out."""
        self._server.set_heartbeat(_PAUSED_HEARTBEAT_SECONDS if is_paused else None)
        await cast(PausablePolicy, self._policy).set_paused(is_paused)

    async def read_utilization(self) -> UtilizationStats:
        return self._utilization.read_stats()

    async def get_endpoint_status(self) -> EndpointStatus:
        assert isinstance(self._policy, ChatPolicy)
        return self._policy.get_endpoint_status()

    async def close(self) -> None:
        await self._policy.close()


@ray.remote(num_cpus=0, max_concurrency=_UNLIMITED, concurrency_groups={"monitor": 1}, enable_task_events=False)
class EnvWorker:
    async def start_server(self, runner: EpisodeRunner, *, lockstep: bool) -> None:
        unblock_sigterm()
        self._runner = runner
        self._barrier = RequestBarrier() if lockstep else None
        self._replica_clients = ReplicaClients(runner.timeout)
        self._routes: WeakValueDictionary[str, ReplicaRoute] = WeakValueDictionary()
        self._server = BatchedRpcServer(self._handle_request, heartbeat_seconds=runner.timeout / 4)
        raise_gc_threshold()

    async def exchange_messages(self, client_id: str, requests: KeyedMessages) -> KeyedMessages:
        return await self._server.exchange_messages(client_id, requests)

    @ray.method(concurrency_group="monitor")
    async def list_slow_calls(self, seconds: float) -> list[SlowCall]:
        """Return the calls older than `seconds`. This has its own thread, so a blocked event loop does not delay it."""
        return self._runner.call_monitor.list_slow_calls(seconds)

    @ray.method(concurrency_group="monitor")
    async def exchange_judge_cost(self, max_cost: float | None, spent_elsewhere: float) -> float:
        return exchange_judge_cost(max_cost, spent_elsewhere)

    async def _handle_request(self, request: tuple[GroupSpec, str] | RoutedGroup | ReplicaAssignment) -> Group | str:
        if not isinstance(request, RoutedGroup | ReplicaAssignment):
            return await self._run_group(*request)
        route = self._routes.setdefault(request.route_id, ReplicaRoute(self._replica_clients.send_request))
        if isinstance(request, ReplicaAssignment):
            return await route.use_replica(request.replica_name)
        return await self._runner.run_group(request.spec, route.generate)

    async def _run_group(self, spec: GroupSpec, replica_name: str) -> Group:
        generate = partial(self._replica_clients.send_request, replica_name)
        if barrier := self._barrier:
            return await self._runner.run_group(spec, partial(barrier.generate, generate), barrier.track_episode)
        return await self._runner.run_group(spec, generate)
