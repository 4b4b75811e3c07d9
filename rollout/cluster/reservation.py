"""Reserving GPUs in a placement group, and waiting for them if the cluster may still get some."""

import logging
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from envs.errors import InputError, RolloutError
from rollout.cluster.ray_internals import is_placement_group_infeasible, list_autoscaler_node_types

_GRACE_SECONDS, _WARNING_INTERVAL_SECONDS = 3, 60

log = logging.getLogger(__name__)


class GpuReservation:
    """GPUs for the actors of one role, packed on as few nodes as possible. Ray reschedules them if a node fails."""

    def __init__(self, role: str, gpus_per_actor: float, actor_count: int, run_gpus: float, timeout: float) -> None:
        """Request the GPUs. `run_gpus` is the total that all roles of the run need."""
        self._role, self._gpus, self._run_gpus, self._timeout = role, gpus_per_actor * actor_count, run_gpus, timeout
        bundles = [{"GPU": gpus_per_actor}] * actor_count
        self._group = ray.util.placement_group(bundles, "PACK") if gpus_per_actor else None
        self._pending_since: float | None = None
        self._next_warning_time = self._deadline = 0.0

    def get_scheduling_strategy(self, actor_index: int = 0) -> Any:
        return PlacementGroupSchedulingStrategy(self._group, actor_index) if self._group else "SPREAD"

    def is_waiting(self, *, essential: bool) -> bool:
        """Return whether the GPUs have been unavailable for `_GRACE_SECONDS`, and warn if so. Poll about every second.

        Raise if the autoscaler cannot provide them, or if they have been `essential` for longer than the timeout.
        """
        state = ray.util.placement_group_table(self._group)["state"] if self._group else "CREATED"
        now = time.monotonic()
        self._pending_since = None if state == "CREATED" else self._pending_since or now
        if not essential or self._pending_since in (None, now):
            self._deadline = now + self._timeout
        if self._pending_since is None or now - self._pending_since < _GRACE_SECONDS:
            return False
        total, free = (resources.get("GPU", 0) for resources in (ray.cluster_resources(), ray.available_resources()))
        request = f"{self._gpus:g} GPU(s) for the {self._role}"
        details = f"The run needs {self._run_gpus:g} in total; the cluster has {total:g}, of which {free:g} are free."
        if state == "PENDING" and total < self._run_gpus and is_placement_group_infeasible(self._group):
            raise InputError(f"The autoscaler has no node type that can provide {request}. {details}")
        if now > self._deadline:
            raise RolloutError(f"Timed out after node_timeout ({self._timeout:g} s) waiting for {request}. {details}")
        if now >= self._next_warning_time:
            log.warning("Waiting for %s. %s", request, details)
            self._next_warning_time = now + _WARNING_INTERVAL_SECONDS
        return True

    def close(self) -> None:
        if self._group:
            ray.util.remove_placement_group(self._group)


def has_autoscaler() -> bool:
    """Return whether an autoscaler or KubeRay manages the cluster. Only they assign types to nodes."""
    if any(node["Labels"].get("ray.io/node-group") for node in ray.nodes()):
        return True
    return any(not node_type.startswith("node_") for node_type in list_autoscaler_node_types())
