"""GRPO's loss function: a policy-gradient loss, plus an optional KL penalty against the initial model."""

from dataclasses import dataclass

from torch import Tensor

from trainer.losses.base import LossInputs, LossOutput
from trainer.losses.policy_gradient import MAX_LOG_RATIO, POLICY_LOSSES
from trainer.settings import TrainerSettings


@dataclass(frozen=True)
class GrpoLoss:
    settings: TrainerSettings

    @property
    def needs_reference(self) -> bool:
        return self.settings.kl_coefficient > 0

    @property
    def skips_zero_advantages(self) -> bool:
        return not self.needs_reference

    def __call__(self, inputs: LossInputs) -> LossOutput:
        settings = self.settings
        losses = POLICY_LOSSES[settings.loss](inputs, settings.clip_low, settings.clip_high)
        if inputs.reference_logprobs is None:
            return LossOutput(losses, {})
        kl = estimate_kl(inputs.logprobs, inputs.reference_logprobs)
        return LossOutput(losses + settings.kl_coefficient * kl, {"kl": kl})


def estimate_kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Return the k3 estimate, never negative, of the KL divergence of `logprobs` from `reference_logprobs`."""
    log_ratio = (reference_logprobs - logprobs).clamp(max=MAX_LOG_RATIO)
    return log_ratio.exp() - log_ratio - 1
