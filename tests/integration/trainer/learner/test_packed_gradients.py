"""The learner's gradient on packed micro-batches, against one ordinary forward pass for each sample."""

from itertools import product

import pytest
import tiny
import torch
from learners import compute_flat_gradient, compute_reference_gradient, make_learner, make_random_samples

from rollout.model import mixers, tree_attention
from rollout.model.language_model import LanguageModel
from trainer.learner import logprobs
from trainer.learner.distributed import DistributedContext
from trainer.learner.learner import Learner
from trainer.losses.grpo import GrpoLoss
from trainer.settings import TrainerSettings


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_packed_gradient_equals_reference_gradient(architecture, monkeypatch):
    learner, reference = make_learner(architecture, temperature=0.7), tiny.make_model(architecture)
    reference.set_attn_implementation("eager")
    assert learner.model.supports_tree_attention

    # Each combination gets different samples, which also differ between architectures.
    first_seed = 100 * list(tiny.ARCHITECTURES).index(architecture)
    combinations = product([1, 25, 1000], [3, 256], [False, True])
    for seed, (max_tokens, chunk_size, is_fused) in enumerate(combinations, first_seed):
        monkeypatch.setattr(tree_attention, "BLOCK_NODES", chunk_size)
        monkeypatch.setattr(tree_attention, "_SHORT_CONTEXT", 2 if is_fused else 1000)
        monkeypatch.setattr(mixers, "MIN_BATCH_TOKENS", chunk_size)
        monkeypatch.setattr(logprobs, "CHUNK_LOGITS", chunk_size * tiny.VOCAB_SIZE)
        learner.settings = TrainerSettings(micro_batch_tokens=max_tokens)
        samples = make_random_samples(seed)
        expected = compute_reference_gradient(reference, samples, 0.7)
        assert (compute_flat_gradient(learner, samples) - expected).abs().max() <= 1e-5 * max(1, expected.abs().max())


@pytest.mark.parametrize("max_tokens", [1, 25, 1000])
def test_gradient_on_padded_rows_equals_reference_gradient(max_tokens):
    model = LanguageModel(tiny.make_model(attn_implementation="eager"))
    assert not model.supports_tree_attention
    settings, samples = TrainerSettings(micro_batch_tokens=max_tokens), make_random_samples(max_tokens)
    actual = compute_flat_gradient(Learner(model, torch.float32, settings, GrpoLoss(settings), 1.0), samples)
    torch.testing.assert_close(actual, compute_reference_gradient(tiny.make_model(), samples), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_5_text"])
def test_gradient_with_recomputed_layers_and_copied_reference_equals_reference_gradient(architecture, monkeypatch):
    """The KL penalty has no gradient at the initial weights, provided that the copied model is exact."""
    monkeypatch.setattr(mixers, "MIN_BATCH_TOKENS", 1)
    samples = make_random_samples(3, count=12)
    actual = compute_flat_gradient(make_learner(architecture, recompute=True, kl_coefficient=0.5), samples)
    expected = compute_reference_gradient(tiny.make_model(architecture), samples)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss", "qwen3_5_text"])
def test_gpu_gradient_equals_reference_gradient(architecture):
    samples = make_random_samples(0)
    actual = compute_flat_gradient(make_learner(architecture, context=DistributedContext("cuda")), samples)
    expected = compute_reference_gradient(tiny.make_model(architecture), samples)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
