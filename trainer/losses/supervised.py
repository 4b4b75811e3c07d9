"""The loss of supervised fine-tuning: the negative log-likelihood of the trained tokens."""

from trainer.losses.base import LossInputs, LossOutput


class SupervisedLoss:
    needs_reference = False
    skips_zero_advantages = False

    def __call__(self, inputs: LossInputs) -> LossOutput:
        return LossOutput(-inputs.logprobs, {})
