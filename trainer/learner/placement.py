"""The placement of a learner that runs without a policy."""

from dataclasses import replace

import ray

from envs.errors import InputError
from rollout.cluster.placement import Placement, place_actors
from rollout.cluster.reservation import has_autoscaler
from rollout.settings import PolicySettings


def place_learner(ranks: int) -> Placement:
    """Return the placement of `ranks` ranks, each with a whole GPU if a policy would use one on this cluster."""
    placement = place_actors(PolicySettings(backend="scripted"), ranks)
    if not place_actors(PolicySettings()).policy.gpus:
        return placement
    if ranks > (gpu_count := int(ray.cluster_resources().get("GPU", 0))) and not has_autoscaler():
        raise InputError(f"trainer.ranks is {ranks} and each rank needs a GPU, but the cluster has {gpu_count}.")
    return replace(placement, learner=replace(placement.learner, gpus=1.0))
