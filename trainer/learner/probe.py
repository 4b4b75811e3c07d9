"""The learner's side of weight verification: log-probabilities of probe samples under each candidate set of weights."""

import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.model import lora
from trainer.data.packing import MicroBatch, pack_samples
from trainer.data.samples import TrainingSample
from trainer.learner.distributed import get_local_shard
from trainer.learner.learner import Learner
from trainer.learner.logprobs import compute_token_logprobs

type Probes = Sequence[Sequence[TrainingSample]]
"""The samples of each replica."""
type DiffsByPerturbation = dict[tuple[bool, bool], float]
"""Mean log-probability differences, keyed by whether the backbone is perturbed and whether the output head is."""

_NOISE_SCALE = 0.2


@torch.no_grad()
def perturb_weights(learner: Learner) -> None:
    """Apply fixed noise to the trained parameters of `learner`. `learner.copy_master_weights` restores them."""
    generator = torch.Generator().manual_seed(0)
    for shard in map(get_local_shard, learner.trained_parameters.values()):
        shard.mul_(1 + _NOISE_SCALE * torch.randn(shard.shape[-1:], generator=generator).to(shard))
    for layer in lora.find_adapted_layers(learner.model.module).values():
        # A new adapter's B is zero, so noise is added, sized to make its output `_NOISE_SCALE` of the base layer's.
        [lora_b], [scale] = layer.lora_B.values(), layer.scaling.values()
        shard = get_local_shard(lora_b.weight)
        row_norms = get_local_shard(layer.base_layer.weight).norm(dim=1, keepdim=True)
        noise = torch.randn(shard.shape, generator=generator).to(shard)
        shard += noise * row_norms * (_NOISE_SCALE / scale / math.sqrt(shard.shape[1] / 3))


@torch.no_grad()
def measure_logprob_diffs(learner: Learner, probes: Probes) -> list[float]:
    """Return, for each replica in `probes`, the mean absolute difference of its log-probabilities from `learner`'s."""
    return [_compute_diff(learner, batch, _compute_hidden(learner, batch)) for batch in _pack_probes(learner, probes)]


@torch.no_grad()
def measure_diffs_by_perturbation(learner: Learner, probes: Probes) -> list[DiffsByPerturbation]:
    """Return `measure_logprob_diffs` with the perturbation in the backbone, in the output head, in both and in neither.

    An adapter does not change the head, so it gets only the last two.
    """
    batches = _pack_probes(learner, probes)
    hidden_states = {False: [_compute_hidden(learner, batch) for batch in batches]}
    diffs_by_replica: list[DiffsByPerturbation] = [{} for _ in batches]

    def record_diffs(*, is_head_perturbed: bool) -> None:
        for is_body_perturbed, states in hidden_states.items():
            for diffs, batch, hidden in zip(diffs_by_replica, batches, states, strict=True):
                if is_body_perturbed == is_head_perturbed or not learner.has_adapter:
                    diffs[is_body_perturbed, is_head_perturbed] = _compute_diff(learner, batch, hidden)

    perturb_weights(learner)
    hidden_states[True] = [_compute_hidden(learner, batch) for batch in batches]
    record_diffs(is_head_perturbed=True)
    learner.copy_master_weights()
    record_diffs(is_head_perturbed=False)
    return diffs_by_replica


def _pack_probes(learner: Learner, probes: Probes) -> list[MicroBatch]:
    use_trees = learner.model.supports_tree_attention
    return [next(pack_samples(samples, sys.maxsize, use_trees=use_trees)) for samples in probes]


def _compute_hidden(learner: Learner, batch: MicroBatch) -> Tensor:
    return learner.forward(lambda: batch.compute_hidden_states(learner.model))


def _compute_diff(learner: Learner, batch: MicroBatch, hidden: Tensor) -> float:
    logprobs = learner.forward(lambda: compute_token_logprobs(learner.model, batch, hidden, learner.temperature))
    return float(abs(logprobs.cpu().numpy() - batch.gather_trained("sampler_logprobs")).mean())
