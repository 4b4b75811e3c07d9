import math

import pytest
import torch

from trainer.losses.base import LossInputs
from trainer.losses.grpo import GrpoLoss, estimate_kl
from trainer.losses.policy_gradient import compute_ppo_loss
from trainer.settings import TrainerSettings


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected_loss", "expected_gradient"),
    [(1, 2, -2, -2), (1.5, 2, -2.6, 0), (0.5, 2, -1, -1), (0.5, -2, 1.6, 0), (1.5, -2, 3, 3)],
)
def test_ppo_loss_clips_only_ratios_that_improve_the_objective(ratio, advantage, expected_loss, expected_gradient):
    logprobs = torch.tensor([math.log(ratio) - 3], requires_grad=True)
    inputs = LossInputs(logprobs, torch.tensor([-3.0]), torch.tensor([float(advantage)]), [1])
    loss = compute_ppo_loss(inputs, clip_low=0.2, clip_high=0.3)
    loss.backward()
    assert (loss.item(), logprobs.grad.item()) == pytest.approx((expected_loss, expected_gradient), abs=1e-5)


@pytest.mark.parametrize(
    ("loss", "expected_gradient"),
    [
        ("clipped", [0, -0.605, 1, 0]),
        ("cispo", [-1.2, -0.8, 1, 0.8]),
        # The samples' ratios are the square roots of 2 * 0.605 and of 1 * 0.25: 1.1, and 0.5, which is clipped.
        ("gspo", [-1.1, -1.1, 0, 0]),
    ],
)
def test_policy_loss_gradient_matches_hand_computed_values(loss, expected_gradient):
    sampler_logprobs = torch.tensor([-3.0, -1, -2, -4])
    logprobs = (sampler_logprobs + torch.tensor([2, 0.605, 1, 0.25]).log()).requires_grad_()
    inputs = LossInputs(logprobs, sampler_logprobs, torch.tensor([1.0, 1, -1, -1]), [2, 2])
    GrpoLoss(TrainerSettings(loss=loss))(inputs).token_losses.sum().backward()
    assert logprobs.grad.tolist() == pytest.approx(expected_gradient, abs=1e-5)


def test_kl_estimate_is_unbiased():
    policy, reference = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.3, 0.3, 0.4])
    estimate = (policy * estimate_kl(policy.log(), reference.log())).sum()
    assert estimate.item() == pytest.approx((policy * (policy / reference).log()).sum().item())
