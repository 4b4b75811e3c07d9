"""Learners of tiny models, and random training samples for them."""

from dataclasses import replace

import numpy as np
import tiny
import torch

from rollout.model import lora
from rollout.model.language_model import LanguageModel
from rollout.settings import PolicySettings
from rollout.weight_transfer.buckets import encode_buckets
from trainer.data.samples import TrainingSample
from trainer.learner.distributed import DistributedContext
from trainer.learner.learner import Learner
from trainer.losses.grpo import GrpoLoss
from trainer.settings import TrainerSettings


def make_learner(
    architecture="llama",
    dtype=torch.float32,
    temperature=1.0,
    context=DistributedContext(),
    lora_rank=None,
    loss_function=None,
    **options,
):
    model, settings = LanguageModel(tiny.make_model(architecture)), TrainerSettings(**options)
    if lora_rank:
        lora.add_adapter(model.module, PolicySettings(lora_rank=lora_rank))
    return Learner(model, dtype, settings, loss_function or GrpoLoss(settings), temperature, context)


def make_random_samples(seed, count=6):
    """Return `count` samples with random loss masks. Each shares a prefix of any length with an earlier one."""
    rng, samples = np.random.default_rng(seed), []
    for _ in range(count):
        prefix = samples[rng.integers(len(samples))].tokens if samples else np.zeros(0, np.int32)
        prefix = prefix[: rng.integers(len(prefix) * 3 // 2 + 1)]
        tokens = np.append(prefix, rng.integers(0, 4, rng.integers(2 * (len(prefix) < 2), 12))).astype(np.int32)
        positions = np.flatnonzero(rng.random(len(tokens) - 1) < 0.6) + 1
        logprobs = rng.normal(-6, 0.5, len(positions))
        samples.append(TrainingSample.from_positions(tokens, positions, logprobs, rng.normal()))
    return samples


def fill_advantages(samples, advantage):
    return [replace(sample, advantages=np.full_like(sample.advantages, advantage)) for sample in samples]


def count_trained_tokens(samples):
    return sum(len(sample.positions) for sample in samples)


def run_train_step(learner, samples):
    return learner.train_step(samples, count_trained_tokens(samples))


def compute_flat_gradient(learner, samples, token_count=None):
    learner.compute_gradients(samples, token_count or count_trained_tokens(samples))
    return torch.cat([master.grad.flatten() for master in learner.master_weights.values()]).cpu()


def compute_reference_gradient(module, samples, temperature=1.0):
    """Return the flat gradient of PPO's loss, from an ordinary forward pass of `module` on each of `samples`."""
    module.zero_grad()
    losses = []
    for sample in (sample for sample in samples if len(sample.positions)):
        logprobs = tiny.compute_reference_logprobs(module, sample.tokens, sample.positions, temperature)
        ratios = (logprobs - torch.tensor(sample.sampler_logprobs[sample.positions])).exp()
        advantages = torch.tensor(sample.advantages[sample.positions])
        objective = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        losses.append(-objective.sum() / count_trained_tokens(samples))
    torch.autograd.backward(losses)
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in module.parameters()]
    return torch.cat([gradient.flatten() for gradient in gradients])


def export_buckets(learner, version):
    return list(encode_buckets(learner.gather_policy_weights(), version))
