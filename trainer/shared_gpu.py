"""Sharing one GPU between vLLM and the learner: the division of its memory, and their alternation."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch

from envs.errors import InputError
from rollout.cluster.shared_policy_pool import SharedPolicyPool
from rollout.service import RolloutService
from rollout.settings import PolicySettings
from trainer.learner.learner import Learner
from trainer.learner.memory import measure_gpu_memory
from trainer.learner.worker_group import LearnerGroup, LearnerUnavailableError

_GIB = 2**30
_MIN_WORKSPACE_BYTES, _WORKSPACE_FRACTION = 3 * _GIB, 0.08
"""A replica's memory besides weights and cache. vLLM's batches, and so its activations, are larger on a larger GPU."""
_MIN_CACHE_BYTES = _GIB // 4

log = logging.getLogger(__name__)


class MemoryPlan(NamedTuple):
    engine_arguments: dict[str, Any]
    """For each replica. With `enable_sleep_mode`, it releases its cache while it is paused."""
    resume_bytes: float
    """The free memory that the paused replicas need to resume."""


def plan_memory(
    total_bytes: int, weight_bytes: int, free_bytes: int, activation_bytes: int, replicas: int
) -> MemoryPlan:
    """Divide the `free_bytes` that the idle learner leaves among `replicas`, each with a copy of `weight_bytes`.

    Releasing the cache takes time and discards the prefixes of unfinished episodes. So it is kept, at a smaller size,
    if the learner's `activation_bytes` take at most half of the memory that it could have.
    """
    workspace_bytes = max(_MIN_WORKSPACE_BYTES, int(_WORKSPACE_FRACTION * total_bytes))
    spare_bytes = free_bytes - replicas * (weight_bytes + workspace_bytes)
    if (missing_bytes := replicas * _MIN_CACHE_BYTES - spare_bytes) > 0:
        raise InputError(
            f"The GPU has {free_bytes / _GIB:.1f} GiB free beside the learner, and {replicas} vLLM replica(s) need "
            f"{(free_bytes + missing_bytes) / _GIB:.1f} GiB. Use policy.lora_rank, a smaller model or a second GPU."
        )
    releases_cache = activation_bytes > spare_bytes / 2
    cache_bytes = (spare_bytes if releases_cache else spare_bytes - activation_bytes) // replicas
    # With a fixed cache size vLLM does not profile free memory, and only requires this fraction of it at its start.
    arguments = {"kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": weight_bytes / total_bytes}
    resume_bytes = replicas * (workspace_bytes / 2 + cache_bytes * releases_cache)
    return MemoryPlan(arguments | {"enable_sleep_mode": releases_cache}, resume_bytes)


def measure_memory_plan(
    learner: LearnerGroup,
    settings: PolicySettings,
    replicas: int,
    load_teacher: Callable[[Learner], None] | None = None,
) -> MemoryPlan:
    """Wait for `learner` and its teacher to load, and plan its GPU. A size in `settings.vllm` takes precedence."""
    for failure_count in itertools.count(1):
        try:
            learner.wait_until_loaded()
            if load_teacher:
                learner.call_on_ranks(load_teacher)
            sizes = learner.call_on_ranks(_measure_sizes)
            break
        except LearnerUnavailableError as error:
            learner.restart_after_failure(error, failure_count)
    if sizes is None or settings.vllm.keys() & {"kv_cache_memory_bytes", "gpu_memory_utilization"}:
        return MemoryPlan({}, math.inf)
    plan = plan_memory(**sizes, replicas=replicas)
    cache_bytes, releases_cache = (plan.engine_arguments[key] for key in ("kv_cache_memory_bytes", "enable_sleep_mode"))
    log.info("vLLM's cache has %.1f GiB%s", cache_bytes / _GIB, ", released while the learner works" * releases_cache)
    return plan


def release_learner_memory(learner: LearnerGroup) -> None:
    """Free the memory that `learner` has cached, so that a new replica can start. A dead learner holds none."""
    with suppress(LearnerUnavailableError):
        learner.call_on_ranks(_release_cached_memory, math.inf)


@dataclass(frozen=True)
class SharedGpu:
    service: RolloutService
    """Its `policy_pool` is a `SharedPolicyPool`."""
    learner: LearnerGroup
    plan: MemoryPlan

    @contextmanager
    def pause_sampling(self) -> Iterator[None]:
        """Give the GPU to the learner in the block. After an error it keeps the GPU until `resume_sampling`."""
        self._set_paused(True)
        yield
        self.resume_sampling()

    def release_activations(self) -> None:
        """Free the learner's cached activations if vLLM needs their memory, to load weights or to resume."""
        start_time = time.monotonic()
        self.learner.call_on_ranks(_release_cached_memory, self.plan.resume_bytes)
        log.debug("Releasing the learner's memory took %.3f s", time.monotonic() - start_time)

    def resume_sampling(self) -> None:
        self.release_activations()
        self._set_paused(False)

    def _set_paused(self, is_paused: bool) -> None:
        pool = cast(SharedPolicyPool, self.service.policy_pool)
        start_time = time.monotonic()
        self.service.dispatcher.run_coroutine(pool.set_paused(is_paused))
        log.debug("%s sampling took %.3f s", "Pausing" if is_paused else "Resuming", time.monotonic() - start_time)


def _measure_sizes(learner: Learner) -> dict[str, int] | None:
    """Return the sizes that `plan_memory` takes, or None if Ray's GPU is not a CUDA device."""
    if learner.context.device != "cuda":
        return None
    weight_bytes = sum(parameter.nbytes for parameter in learner.model.module.parameters())
    return measure_gpu_memory(learner)._asdict() | {
        "total_bytes": torch.cuda.mem_get_info()[1],
        "weight_bytes": weight_bytes,
    }


def _release_cached_memory(learner: Learner, required_bytes: float) -> None:
    """Empty torch's cache of freed activations, unless `required_bytes` are free without that."""
    if learner.context.device == "cuda" and torch.cuda.mem_get_info()[0] < required_bytes:
        torch.cuda.empty_cache()
