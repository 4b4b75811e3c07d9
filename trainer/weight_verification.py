"""Verifying at start-up, from their outputs, that the policy replicas sample from the learner's weights.

Rounding differences between a correct engine and the learner are large enough to hide one dropped update. So, besides
the version of each transfer, weight sync is tested once with a large perturbation.
"""

import time

import numpy as np

from rollout.service import RolloutService
from rollout.types import Completion, Request, Tokens, derive_seed
from rollout.weight_transfer.base import WeightMismatchError
from trainer.data.samples import TrainingSample
from trainer.learner.learner import Learner
from trainer.learner.probe import DiffsByPerturbation, Probes, measure_diffs_by_perturbation, perturb_weights
from trainer.learner.worker_group import LearnerGroup

_PERTURBED_VERSION = -1
_PROMPT_COUNT, _PROMPT_TOKENS, _COMPLETION_TOKENS = 8, 8, 6


def verify_weight_sync(service: RolloutService, learner: LearnerGroup, version: int) -> None:
    """Sync perturbed weights, then the true ones as `version`. Raise if a replica's outputs do not match either."""
    learner.call_on_ranks(perturb_weights)
    service.sync_weights(learner, _PERTURBED_VERSION)
    probes = sample_probes(service, learner, seed=0)  # Until here, a new replica needs the perturbed weights.
    learner.call_on_ranks(Learner.copy_master_weights)
    _check_replicas(learner, probes, is_perturbed=True)
    service.sync_weights(learner, version)
    _check_replicas(learner, sample_probes(service, learner, seed=0), is_perturbed=False)


def _check_replicas(learner: LearnerGroup, probes: Probes, *, is_perturbed: bool) -> None:
    for replica_index, diffs in enumerate(learner.call_on_ranks(measure_diffs_by_perturbation, probes)):
        if diagnosis := diagnose_weight_sync(diffs, is_perturbed):
            raise WeightMismatchError(f"Policy replica {replica_index} failed the test of weight updates: {diagnosis}.")


def diagnose_weight_sync(diffs: DiffsByPerturbation, is_perturbed: bool) -> str | None:
    """Describe the error in `diffs`. Return None if the synced weights fit twice as well as any alternative."""
    synced_diff = diffs[is_perturbed, is_perturbed]
    alternatives = {
        "the update was dropped": (not is_perturbed, not is_perturbed),
        "its output head is stale": (is_perturbed, not is_perturbed),
        "only its output head was updated": (not is_perturbed, is_perturbed),
    }
    best_diff, diagnosis = min((diffs[key], diagnosis) for diagnosis, key in alternatives.items() if key in diffs)
    if 2 * synced_diff < best_diff:
        return None
    if not 2 * best_diff < synced_diff:
        diagnosis = "its outputs match neither the old weights nor the new"
    return f"{diagnosis} (log-probabilities differ by {synced_diff:.3f})"


def sample_probes(service: RolloutService, learner: LearnerGroup, seed: int) -> Probes:
    """Return each replica's completions of random prompts from `seed`, on which even a collapsed policy has entropy."""
    shape = _PROMPT_COUNT, _PROMPT_TOKENS
    prompts = np.random.default_rng(seed).integers(service.runner.tokenizer.vocab_size, size=shape, dtype=np.int32)
    requests = [
        Request(prompt, _COMPLETION_TOKENS, derive_seed(seed, row), "probe") for row, prompt in enumerate(prompts)
    ]
    while not (completions_by_replica := service.generate_on_each_replica(requests)):
        learner.check_health()  # A new replica may be waiting for weights that were on the learner's failed node.
        time.sleep(0.5)
    return [list(map(_build_probe_sample, prompts, completions)) for completions in completions_by_replica]


def _build_probe_sample(prompt: Tokens, completion: Completion) -> TrainingSample:
    tokens = np.concatenate([prompt, completion.tokens])
    return TrainingSample.from_positions(tokens, np.arange(len(prompt), len(tokens)), completion.logprobs)
