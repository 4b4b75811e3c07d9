"""The Python API: submit tasks, stream finished groups, update weights."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, Self

from envs.errors import InputError
from envs.tasks import Task
from rollout.cluster.connection import connect_to_ray
from rollout.cluster.dispatcher import Dispatcher
from rollout.cluster.env_worker_pool import EnvWorkerPool
from rollout.cluster.judge_costs import JudgeCosts
from rollout.cluster.placement import Placement, place_actors
from rollout.cluster.policy_pool import PolicyPool
from rollout.cluster.replica_route import DriverRoute, ReplicaClients
from rollout.cluster.reservation import GpuReservation
from rollout.episode_runner import EpisodeRunner, GenerateFunction
from rollout.policy.base import PolicySpec
from rollout.policy.validation import read_api_key
from rollout.preflight import build_episode_runner
from rollout.settings import RolloutSettings
from rollout.types import Completion, EndpointStatus, Group, GroupSpec, Request
from rollout.weight_transfer.base import StreamSource, WeightSource, WeightSyncStats, WeightUpdate
from rollout.weight_transfer.direct import publish_update
from rollout.weight_transfer.object_store import StateDictSource, stage_update

if TYPE_CHECKING:
    from torch import Tensor


_EPISODES_PER_REPLICA = 256

log = logging.getLogger(__name__)


class RolloutService:
    """Env workers and policy replicas on Ray. Use it in a `with` block.

    Call `submit` and `stream` from one thread, and run one weight update at a time. They wrap `dispatcher`, which the
    trainer, the collector and the HTTP server use directly.
    """

    def __init__(
        self,
        settings: RolloutSettings | None = None,
        *,
        runner: EpisodeRunner | None = None,
        placement: Placement | None = None,
        spent: float = 0.0,
        lockstep: bool = False,
        create_policy_pool: Callable[..., PolicyPool] = PolicyPool,
    ) -> None:
        """Start the actors, and Ray if there is no cluster to join.

        `runner`, `placement` and `create_policy_pool` replace the defaults. `spent` counts towards `policy.max_cost`.
        With `lockstep`, a worker sends its requests in batches that do not depend on timing.
        """
        self.settings = settings = settings or RolloutSettings()
        self.runner = runner or build_episode_runner(settings)
        self.version = 0
        """The version of the weights that the replicas sample from."""
        self.spent, self.lockstep = spent, lockstep
        self._submitted_count = 0
        self._api_key = read_api_key(settings.policy)
        self._unread_ids: set[str] = set()
        self._replica_clients = ReplicaClients(self.runner.timeout)
        with ExitStack() as stack:
            stack.enter_context(connect_to_ray())
            self.placement = placement = placement or place_actors(settings.policy)
            location = settings.policy.base_url or f"{placement.replicas} {placement.backend} replica(s)"
            log.info("Starting %s on %s", settings.policy.model, location)

            def reserve_gpus(role: str, gpus: float, actor_count: int) -> list[GpuReservation]:
                arguments = role, gpus, 1, placement.gpus, settings.node_timeout
                return [stack.enter_context(closing(GpuReservation(*arguments))) for _ in range(actor_count)]

            reservations = reserve_gpus(PolicyPool.role, placement.policy.gpus, placement.replicas)
            self.policy_pool = create_policy_pool(
                reservations, placement.policy, self._build_policy_spec, settings.env.timeout
            )
            reservations = reserve_gpus(EnvWorkerPool.role, 0, settings.env.workers)
            judge_costs = JudgeCosts(settings.policy.max_cost, lambda: self.spent)
            self._judge_costs = judge_costs if settings.env.has_judge else None
            self._workers = EnvWorkerPool(reservations, self.runner, lockstep=lockstep, judge_costs=self._judge_costs)
            self.concurrency = settings.concurrency or get_default_concurrency(settings, placement)
            self.dispatcher = Dispatcher(
                self._workers,
                self.policy_pool,
                self.concurrency,
                lambda task: self.runner.get_component(task.label).runs_agent,
            )
            stack.callback(self.dispatcher.close)
            stack.callback(lambda: self.dispatcher.run_coroutine(self.policy_pool.close()))
            self.dispatcher.run_coroutine(self.policy_pool.wait_until_ready())
            self.dispatcher.run_coroutine(self._workers.wait_until_ready())
            self._stack = stack.pop_all()

    @property
    def replicas(self) -> list[Any]:
        """The policy actors that are ready now."""
        return [actor.handle for actor in self.policy_pool.ready_actors]

    def submit(
        self, tasks: Iterable[Task], group_size: int | None = None, ids: Iterable[str] | None = None
    ) -> list[str]:
        """Queue a group for each of `tasks` and return their ids immediately. The same id gives the same seeds."""
        tasks = list(tasks)
        size = self.settings.group_size if group_size is None else group_size
        ids = [f"group-{self._submitted_count + index}" for index in range(len(tasks))] if ids is None else list(ids)
        if size < 1:
            raise InputError(f"group_size must be at least 1, got {size}.")
        if not len(tasks) == len(ids) == (count := len(set(ids) - self._unread_ids)):
            raise InputError(
                "ids must have one unique id per task, and none of an unread group: "
                f"got {len(ids)} id(s), of which {count} are usable, for {len(tasks)} task(s)."
            )
        self._submitted_count += len(ids)
        self._unread_ids.update(ids)
        self.dispatcher.submit_specs([GroupSpec(id, task, size) for id, task in zip(ids, tasks, strict=True)])
        return ids

    def stream(self) -> Iterator[Group]:
        """Yield groups as they finish, until every submitted one has been read. More may be submitted meanwhile.

        A group that fails permanently raises `RolloutError`; another call continues with the remaining groups.
        """
        while self._unread_ids:
            [(spec, outcome)] = self.dispatcher.take_results(1)
            self._unread_ids.remove(spec.id)
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome

    def cancel(self, ids: Iterable[str]) -> set[str]:
        """Cancel the queued or running groups among `ids`, and return their ids. A finished one is still streamed."""
        requested_ids = set(ids)
        cancelled_ids = self.dispatcher.cancel_groups(lambda spec: spec.id in requested_ids)
        self._unread_ids -= cancelled_ids
        return cancelled_ids

    def create_generate_function(self, spec: GroupSpec) -> GenerateFunction:
        """Return the policy's `generate` for the group `spec`, whose episodes run on an event loop of this process."""
        route = DriverRoute(self.policy_pool, self._replica_clients, spec)
        return lambda request: self.dispatcher.await_coroutine(route.generate(request))

    def check_health(self) -> None:
        """Raise the cause if the service has failed permanently."""
        self.policy_pool.check_health()
        self._workers.check_health()

    def get_endpoint_status(self) -> EndpointStatus | None:
        if self.placement.backend != "openai":
            return None
        statuses = self.policy_pool.call_replicas(lambda actor: actor.get_endpoint_status.remote())
        return next(iter(self.dispatcher.run_coroutine(statuses)), None)

    def read_busy_seconds(self) -> float:
        """Return for how long the busiest replica had a request since the last call. Infinite if none is ready."""
        calls = self.policy_pool.call_replicas(lambda actor: actor.read_utilization.remote())
        return max((stats.busy_seconds for stats in self.dispatcher.run_coroutine(calls)), default=math.inf)

    def sync_judge_cost(self) -> float:
        """Return what the judges have spent since this service started, which `spent` does not include."""
        costs = self._judge_costs
        return self.dispatcher.run_coroutine(costs.sync_workers(self._workers.ready_actors)) if costs else 0.0

    def update_weights(self, state_dict: Mapping[str, "Tensor"]) -> int:
        """Load the `state_dict` of a `transformers` model on every replica, and return the new policy version."""
        for name in (name for name, tensor in state_dict.items() if not tensor.isfinite().all()):
            raise InputError(f"state_dict[{name!r}] must contain only finite numbers, but has NaN or infinity.")
        version = self.version + 1
        self.sync_weights(StateDictSource(state_dict), version)
        return version

    def sync_weights(self, source: WeightSource, version: int) -> WeightSyncStats:
        """Load the weights of `source` on every replica as `version`, and return the cost on the slowest."""
        start_time = time.monotonic()
        update: WeightUpdate
        if isinstance(source, StreamSource) and self.placement.backend == "vllm" and not self.settings.policy.lora_rank:
            update = publish_update(source, version, self.replicas)
        else:
            update = stage_update(source, version, self.replicas)
        stats = self.dispatcher.run_coroutine(self.policy_pool.update_weights(update))
        log.debug("Synced version %d in %.3f s. The slowest replica: %s", version, time.monotonic() - start_time, stats)
        self.version = version
        return stats

    def generate_on_each_replica(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Return the completions of `requests` from each ready replica."""
        return self.dispatcher.run_coroutine(
            self.policy_pool.call_replicas(lambda actor: actor.generate.remote(requests))
        )

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _build_policy_spec(self) -> PolicySpec:
        placement, sampling, renderer = self.placement, self.settings.sampling, self.runner.renderer
        resolved = self.settings.policy.resolve_model_path().model_copy(
            update={"backend": placement.backend, "max_context": self.runner.max_context}
        )
        return PolicySpec(
            resolved,
            sampling,
            renderer,
            "cpu",
            placement.policy.gpus,
            self._api_key,
            self.spent,
            has_learner=placement.ranks > 0,
        )


def get_default_concurrency(settings: RolloutSettings, placement: Placement) -> int:
    if placement.backend == "openai":
        return 4 * settings.policy.max_requests
    return placement.replicas * max(_EPISODES_PER_REPLICA, 2 * settings.group_size)
