from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from learners import (
    compute_flat_gradient,
    compute_reference_gradient,
    count_trained_tokens,
    export_buckets,
    fill_advantages,
    make_learner,
    make_random_samples,
    run_train_step,
)

from envs.errors import RolloutError
from rollout.model import tree_attention
from rollout.model.language_model import LanguageModel
from trainer.data.packing import pack_samples
from trainer.data.samples import TrainingSample
from trainer.learner.logprobs import compute_token_logprobs
from trainer.learning_rate import get_default_learning_rate
from trainer.losses.base import LossOutput


class CrossEntropyLoss:
    needs_reference = False

    def __call__(self, inputs):
        return LossOutput(-inputs.logprobs, {"target_probability": inputs.logprobs.exp()})


@torch.no_grad()
def compute_reference_logprobs(module, samples):
    return torch.cat([tiny.compute_reference_logprobs(module, sample.tokens, sample.positions) for sample in samples])


def test_learner_minimizes_custom_loss_and_reports_its_metrics():
    learner = make_learner(loss_function=CrossEntropyLoss(), learning_rate=1e-2, micro_batch_tokens=10)
    # Cross-entropy ignores the advantages, and the first tokens differ, so a loss of 0 is attainable.
    samples = [
        TrainingSample.from_positions(np.arange(first, first + 8, dtype=np.int32), range(2, 8), 0.0)
        for first in (0, 10, 20)
    ]
    initial_logprobs = compute_reference_logprobs(tiny.make_model(), samples)
    first, *_, last = (run_train_step(learner, samples) for _ in range(15))
    assert first["loss"] == pytest.approx(-initial_logprobs.mean().item(), rel=1e-4)
    assert first["target_probability"] == pytest.approx(initial_logprobs.exp().mean().item(), rel=1e-4)
    assert last["loss"] < 0.1
    assert last["target_probability"] > 0.9


@pytest.mark.parametrize("max_tokens", [1, 1000])
def test_advantages_that_differ_within_a_sample_weight_their_tokens(max_tokens):
    rng = np.random.default_rng(0)
    samples = [
        replace(sample, advantages=rng.normal(size=len(sample.tokens)).astype(np.float32))
        for sample in make_random_samples(0)
    ]
    actual = compute_flat_gradient(make_learner(micro_batch_tokens=max_tokens), samples)
    assert actual.norm() > 0.1
    torch.testing.assert_close(actual, compute_reference_gradient(tiny.make_model(), samples))


@pytest.mark.parametrize("loss", ["cispo", "gspo"])
def test_gradient_does_not_depend_on_micro_batch_size(loss):
    samples = make_random_samples(1)
    accumulated, single_pass = (
        compute_flat_gradient(make_learner(loss=loss, micro_batch_tokens=size), samples) for size in (1, 1000)
    )
    torch.testing.assert_close(accumulated, single_pass)
    assert not torch.allclose(single_pass, compute_flat_gradient(make_learner(), samples), atol=1e-3)


def test_omitting_zero_advantage_samples_preserves_gradient():
    samples, learner = make_random_samples(1), make_learner()
    all_samples = samples + fill_advantages(make_random_samples(2), 0)
    actual = compute_flat_gradient(learner, samples, count_trained_tokens(all_samples))
    torch.testing.assert_close(actual, compute_flat_gradient(learner, all_samples))


def test_train_step_without_trained_tokens_returns_no_nan():
    sample = TrainingSample.from_positions(np.arange(5, dtype=np.int32), np.zeros(0, np.int64), [], 1.0)
    expected = {"loss": 0, "computed_tokens": 0, "grad_norm": 0, "learning_rate": 5e-5}
    assert make_learner().train_step([sample], 0) == expected


def test_bfloat16_gradient_is_close_to_float32_gradient():
    samples = [
        replace(sample, advantages=-abs(sample.advantages), sampler_logprobs=sample.sampler_logprobs - 4)
        for sample in make_random_samples(3)
    ]
    expected, actual = (
        compute_flat_gradient(make_learner(dtype=dtype), samples) for dtype in (torch.float32, torch.bfloat16)
    )
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_master_weights_accumulate_updates_below_bfloat16_precision():
    learner, samples = make_learner(dtype=torch.bfloat16, learning_rate=1e-6), make_random_samples(0)
    for _ in range(3):
        run_train_step(learner, samples)
    assert learner.model.module.model.norm.weight.eq(1).all()
    assert (learner.master_weights["model.norm.weight"] - 1).abs().median().item() == pytest.approx(3e-6, rel=0.1)


def test_train_step_clips_gradient_and_rejects_non_finite_gradient():
    learner, samples = make_learner(max_grad_norm=0.01), make_random_samples(0)
    assert run_train_step(learner, samples)["grad_norm"] > 0.1
    clipped_norm = torch.nn.utils.get_total_norm([master.grad for master in learner.master_weights.values()])
    assert clipped_norm.item() == pytest.approx(0.01, rel=1e-3)
    checksum = export_buckets(learner, 0)[0].checksum
    with pytest.raises(RolloutError, match="not finite"):
        run_train_step(learner, fill_advantages(samples, float("nan")))
    assert export_buckets(learner, 0)[0].checksum == checksum


def test_kl_penalty_reduces_divergence_from_initial_model():
    learner, samples = make_learner(kl_coefficient=1, learning_rate=1e-4), make_random_samples(0)
    assert learner.compute_gradients(samples, count_trained_tokens(samples))["kl"] == pytest.approx(0, abs=1e-7)
    learner.master_weights["model.norm.weight"] *= 1.5
    learner.copy_master_weights()
    divergences = [run_train_step(learner, fill_advantages(samples, 0))["kl"] for _ in range(5)]
    assert divergences[-1] < divergences[0] / 2


def test_logprob_gap_counts_only_on_policy_tokens():
    learner, (first, second) = make_learner(), make_random_samples(0, 2)
    exact_logprobs = compute_reference_logprobs(tiny.make_model(), [first]).numpy()
    on_policy = TrainingSample.from_positions(first.tokens, first.positions, exact_logprobs + 0.25)
    off_policy = replace(second, is_on_policy=False)
    assert learner.compute_gradients([on_policy, off_policy], 1)["logprob_gap"] == pytest.approx(0.25, abs=1e-4)
    assert "logprob_gap" not in learner.compute_gradients([off_policy], 1)


def test_activation_checkpointing_saves_fewer_tensors_and_preserves_gradient():
    samples, saved_bytes, gradients = make_random_samples(0), [], []

    def count_bytes(tensor):
        saved_bytes[-1] += tensor.nbytes
        return tensor

    for recompute in (False, True):
        saved_bytes.append(0)
        with torch.autograd.graph.saved_tensors_hooks(count_bytes, lambda tensor: tensor):
            gradients.append(compute_flat_gradient(make_learner(recompute=recompute), samples))
    assert saved_bytes[1] < saved_bytes[0] / 5
    torch.testing.assert_close(*gradients)


def test_layer_with_large_attention_scores_supports_trees_without_precision_loss():
    """A key bias, as in Qwen2, adds hundreds to every score, so bfloat16 would round their differences away."""
    module = tiny.make_model(attention_bias=True)
    attention = module.model.layers[0].self_attn
    with torch.no_grad():  # The last rotary pair has the lowest frequency, so it barely depends on the position.
        attention.k_proj.bias[15::32] = attention.q_proj.bias[15::32] = 40
        attention.q_proj.weight[15::32] = attention.k_proj.weight[15::32] = 0
    [batch] = pack_samples(make_random_samples(0, count=12), 999, use_trees=True)
    expected = compute_reference_logprobs(module, batch.samples)
    model = LanguageModel(module.bfloat16())
    assert (model.supports_tree_attention, [layer.needs_fused_kernel for layer in model.layers]) == (
        True,
        [True, False],
    )

    def measure_error():
        return (compute_token_logprobs(model, batch, batch.compute_hidden_states(model), 1) - expected).abs().mean()

    assert measure_error() < 0.03
    model.layers = [tree_attention.Layer(None, needs_fused_kernel=False)] * 2
    assert measure_error() > 0.03


def test_default_learning_rate_decreases_with_parameter_count():
    parameter_counts = 134_515_008, 1_500_000_000, 70_000_000_000
    rates = [get_default_learning_rate(count, has_adapter=False) for count in parameter_counts]
    assert rates == pytest.approx([5e-5, 4.5e-6, 1e-6])
    learners = make_learner(), make_learner(lora_rank=4), make_learner(lora_rank=4, learning_rate=1e-7)
    assert [learner.optimizer.defaults["lr"] for learner in learners] == pytest.approx([5e-5, 5e-4, 1e-7])
