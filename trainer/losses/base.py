"""The interface between the learner and an algorithm. Every tensor has one entry for each trained token."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class LossInputs(NamedTuple):
    """The trained tokens of one micro-batch, sample after sample."""

    logprobs: Tensor
    """Under the current weights. Only this tensor has a gradient."""
    sampler_logprobs: Tensor
    advantages: Tensor
    sample_lengths: Sequence[int]
    """The number of trained tokens in each sample."""
    reference_logprobs: Tensor | None = None
    """Under the initial weights, if the loss function `needs_reference`."""


class LossOutput(NamedTuple):
    """The learner divides the sum of each tensor by the batch's sampled tokens, including those of skipped samples."""

    token_losses: Tensor
    token_metrics: dict[str, Tensor]
    """Values to log, under the same names in every call."""


class LossFunction(Protocol):
    """An instance is pickled to the learner's ranks."""

    @property
    def needs_reference(self) -> bool:
        """Whether the learner must compute `LossInputs.reference_logprobs`."""

    @property
    def skips_zero_advantages(self) -> bool:
        """Whether a sample whose advantages are all zero has no gradient, so that its forward pass can be skipped."""

    def __call__(self, inputs: LossInputs) -> LossOutput: ...
