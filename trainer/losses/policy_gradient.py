"""Policy-gradient losses, unreduced. The probability ratio is clipped to `[1 - clip_low, 1 + clip_high]`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.losses.base import LossInputs

MAX_LOG_RATIO = 20
"""Keeps the exponential of an outlier from overflowing."""


def compute_ppo_loss(inputs: LossInputs, clip_low: float, clip_high: float) -> Tensor:
    """Return PPO's clipped surrogate loss."""
    ratio = _compute_ratio(inputs)
    return -torch.minimum(ratio * inputs.advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * inputs.advantages)


def compute_cispo_loss(inputs: LossInputs, clip_low: float, clip_high: float) -> Tensor:
    """Return CISPO's loss. The clipped ratio is only a weight, so a token outside the range keeps its gradient."""
    return -_compute_ratio(inputs).clamp(1 - clip_low, 1 + clip_high).detach() * inputs.advantages * inputs.logprobs


def compute_gspo_loss(inputs: LossInputs, clip_low: float, clip_high: float) -> Tensor:
    """Return GSPO's loss: PPO's, with the geometric mean of a sample's ratios for each of its tokens.

    Each token's gradient passes through its own log-probability (GSPO-token), so that it keeps its own advantage.
    """
    logprobs = inputs.logprobs.detach()
    sequence_inputs = inputs._replace(
        logprobs=_broadcast_sample_means(logprobs, inputs.sample_lengths) + (inputs.logprobs - logprobs),
        sampler_logprobs=_broadcast_sample_means(inputs.sampler_logprobs, inputs.sample_lengths),
    )
    return compute_ppo_loss(sequence_inputs, clip_low, clip_high)


POLICY_LOSSES = {"clipped": compute_ppo_loss, "cispo": compute_cispo_loss, "gspo": compute_gspo_loss}
"""The function for each value of `trainer.loss`. A new loss is listed here and in `TrainerSettings.loss`."""


def _broadcast_sample_means(values: Tensor, sample_lengths: Sequence[int]) -> Tensor:
    return torch.cat([part.mean().expand_as(part) for part in values.split(list(sample_lengths))])


def _compute_ratio(inputs: LossInputs) -> Tensor:
    return (inputs.logprobs - inputs.sampler_logprobs).clamp(max=MAX_LOG_RATIO).exp()
