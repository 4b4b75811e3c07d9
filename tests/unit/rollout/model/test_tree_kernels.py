"""Gated delta networks and short convolutions on a token tree, against an ordinary forward pass of each sequence."""

import numpy as np
import pytest
import tiny
import torch

from rollout.model import mixers, tree_kernels
from rollout.model.language_model import LanguageModel
from rollout.model.token_tree import TokenTree

DELTA_NETWORK = tiny.ARCHITECTURES["qwen3_5_text"] | {"linear_num_value_heads": 4}
EXPERTS = tiny.ARCHITECTURES["qwen3_moe"] | {"shared_expert_intermediate_size": 16}
OPTIONS = {
    "qwen3_5_text": DELTA_NETWORK,
    "qwen3_5_moe_text": DELTA_NETWORK | EXPERTS,
    "qwen3_next": DELTA_NETWORK | EXPERTS,
    "lfm2": {"conv_bias": True},
    "lfm2_moe": tiny.ARCHITECTURES["lfm2"] | tiny.ARCHITECTURES["qwen3_moe"],
}


def make_module(architecture):
    module = tiny.make_model(architecture, **OPTIONS[architecture])
    for name, parameter in module.named_parameters():
        if name.endswith("A_log"):  # With the default decay, a state would have no effect after a few tokens.
            parameter.data.fill_(-5)
    return module


def make_sequences():
    """Return sequences with two roots, nested branches, an extended leaf, and branches around chunk boundaries."""
    rng = np.random.default_rng(0)
    sequences = [rng.integers(0, 300, 200).tolist()]
    branches = [(0, 0, 70), (0, 1, 2), (0, 63, 1), (0, 64, 140), (0, 65, 70), (1, 70, 3), (4, 193, 5), (5, 130, 9)]
    for index, prefix_length, length in branches:
        sequences.append(sequences[index][:prefix_length] + rng.integers(0, 300, length).tolist())
    return sequences


def assert_tree_matches_sequences(architecture, device):
    model, reference = LanguageModel(make_module(architecture).to(device)), make_module(architecture)
    assert model.supports_tree_attention
    tree, sequences = TokenTree(), make_sequences()
    nodes = [node for tokens in sequences for node in tree.add_tokens(tokens)]
    actual = model.forward_tree(tree)[nodes].cpu()
    expected = torch.cat([reference.model(torch.tensor([tokens]), use_cache=False)[0][0] for tokens in sequences])
    tolerance = 1e-4 if device == "cpu" else 5e-3  # cuDNN's convolutions use TF32.
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    output_gradient = torch.randn_like(expected)
    torch.autograd.backward([actual, expected], [output_gradient] * 2)
    for (name, parameter), other in zip(
        model.module.model.named_parameters(), reference.model.parameters(), strict=True
    ):
        assert (parameter.grad.cpu() - other.grad).norm() <= tolerance * other.grad.norm(), name


@pytest.mark.parametrize("architecture", OPTIONS)
def test_outputs_and_gradients_match_reference(architecture, monkeypatch):
    monkeypatch.setattr(tree_kernels, "MAX_SEGMENT_CHUNKS", 3)
    monkeypatch.setattr(mixers, "_create_path_function", lambda *_: pytest.fail("The mixer ran on paths."))
    assert_tree_matches_sequences(architecture, "cpu")


def test_outputs_and_gradients_on_paths_match_reference(monkeypatch):
    monkeypatch.setattr(mixers, "_KERNEL_MIXERS", set())
    monkeypatch.setattr(mixers, "MIN_BATCH_TOKENS", 1)
    assert_tree_matches_sequences("qwen3_5_text", "cpu")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_outputs_and_gradients_match_reference():
    assert_tree_matches_sequences("qwen3_5_text", "cuda")


@pytest.mark.parametrize(
    ("sequences", "expected_shapes"),
    [
        ([[300] * 215 + [token] * 31 for token in range(8)], [(1, 192), (8, 54)]),
        ([[300] * 128, *([300] * length + [0] for length in range(128))], [(65, 64), (65, 64)]),
        ([[300] * 600, *([token] for token in range(100))], [(1, 512), (100, 1), (1, 88)]),
    ],
    ids=["shared_prompt", "branch_at_every_token", "uneven_lengths"],
)
def test_delta_rule_batches_segments_of_similar_length(sequences, expected_shapes):
    tree, shapes = TokenTree(), []
    for tokens in sequences:
        tree.add_tokens(tokens)

    def sum_prefixes(values, *, initial_state, **_):
        shapes.append(values.shape[:2])
        sums = values.cumsum(1) + (0 if initial_state is None else initial_state[:, None])
        return sums, sums[:, -1]

    ones = torch.ones(1, len(tree), 1)
    depths, _ = tree_kernels.TreeKernels(tree, ones.device).apply_delta_rule(sum_prefixes, ones, g=ones, beta=ones)
    assert (depths.flatten() - 1).tolist() == tree.positions
    assert shapes == expected_shapes
