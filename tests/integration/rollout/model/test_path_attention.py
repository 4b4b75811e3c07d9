from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.model import path_attention, tree_attention
from rollout.model.token_tree import ROOT, TokenTree
from rollout.model.torch_internals import FlashKernel
from rollout.model.tree_attention import Scoring

SCORING_OPTIONS = {"plain": (None, False), "soft_cap": (1.5, False), "sinks": (None, True), "both": (1.5, True)}


class EmulatedFlashKernel(FlashKernel):
    """FlashAttention's documented behaviour, on a CPU."""

    @staticmethod
    def is_supported(query, value):
        return True

    def run_forward(self, query, key, value):
        assert self.query_offsets.dtype == self.key_offsets.dtype == torch.int32
        assert all(tensor.is_contiguous() for tensor in (query, key, value, *self[:2]))
        assert [(offsets[0], offsets[-1]) for offsets in self[:2]] == [(0, len(query)), (0, len(key))]
        assert [offsets.diff().max() for offsets in self[:2]] == [self.max_query_count, self.max_key_count]
        kernel = path_attention._UnfusedKernel(self.scale, None, self.window)
        outputs, logsumexps = zip(
            *(kernel.run_forward(query[rows], key[keys], value[keys]) for rows, keys in self.list_sequences()),
            strict=True,
        )
        return torch.cat(outputs), torch.cat(logsumexps, 1)

    def run_backward(self, grad, query, key, value, output, logsumexp_HQ):
        run = path_attention._UnfusedKernel(self.scale, None, self.window).run_backward
        grads = [
            run(grad[rows], query[rows], key[keys], value[keys], output[rows], logsumexp_HQ=logsumexp_HQ[:, rows])
            for rows, keys in self.list_sequences()
        ]
        return [torch.cat(parts) for parts in zip(*grads, strict=True)]

    def list_sequences(self):
        return zip(*([slice(*bounds) for bounds in pairwise(offsets.tolist())] for offsets in self[:2]), strict=True)


def make_random_tree(seed, node_count, max_run_length=300):
    """Return a tree of runs with random parents, so that its numbering is rarely a preorder."""
    random, tree = np.random.default_rng(seed), TokenTree()
    while len(tree) < node_count:
        parent = random.choice([ROOT, len(tree) - 1, random.integers(ROOT, len(tree))], p=[0.1, 0.3, 0.6])
        tree.add_tokens(
            range(len(tree), min(node_count, len(tree) + random.integers(1, max_run_length + 1))), int(parent)
        )
    return tree


def make_random_inputs(node_count, device="cpu"):
    torch.manual_seed(node_count)
    return [torch.randn(node_count, heads, 32, device=device).transpose(0, 1) for heads in (6, 2, 2)]


def make_scoring(name, device="cpu"):
    soft_cap, has_sinks = SCORING_OPTIONS[name]
    return Scoring(0.3, soft_cap, torch.linspace(-2, 5, 6, device=device).requires_grad_() if has_sinks else None)


def compute_blockwise_reference(tree, window, query, key, value, scoring):
    blocks = list(tree_attention.split_into_blocks(tree, 0, len(tree), is_compact=False))
    key_values = [(key[:, : block.stop], value[:, : block.stop]) for block in blocks]
    return tree_attention.compute_blockwise_attention(blocks, query, key_values, scoring, tree_attention.Layer(window))


def assert_matches_blockwise_attention(tree, window, scoring, device="cpu", dtype=torch.float32, tolerance=1e-4):
    inputs = [tensor.to(dtype).float().requires_grad_() for tensor in make_random_inputs(len(tree), device)]
    output = path_attention.create_attention(tree, [window], device)(0, *(x.to(dtype) for x in inputs), scoring).float()
    expected = compute_blockwise_reference(tree, window, *inputs, scoring)
    inputs += [] if scoring.sinks_H is None else [scoring.sinks_H]
    compute_gradients = partial(torch.autograd.grad, inputs=inputs, grad_outputs=torch.randn_like(expected))
    pairs = zip((output, *compute_gradients(output)), (expected, *compute_gradients(expected)), strict=True)
    for actual, reference in pairs:
        assert (actual - reference).abs().max() <= tolerance * max(1, reference.abs().max())


@settings(max_examples=60)
@given(
    st.integers(0, 2**32),
    st.integers(1, 100),
    st.sampled_from([1, 20, 300]),
    st.sampled_from([None, 1, 5, 16, 17, 2**40]),
    st.sampled_from(list(SCORING_OPTIONS)),
    st.sampled_from([FlashKernel, EmulatedFlashKernel]),
)
def test_output_and_gradients_match_blockwise_attention(seed, node_count, max_run_length, window, scoring_name, kernel):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(path_attention, "UNFUSED_QUERIES", 16)
        patch.setattr(path_attention, "MAX_FLASH_KEYS", 50)
        patch.setattr(path_attention, "FlashKernel", kernel)
        tree = make_random_tree(seed, node_count, max_run_length)
        assert_matches_blockwise_attention(tree, window, make_scoring(scoring_name))


def test_many_branches_below_long_prefix_are_gathered_in_bounded_calls(monkeypatch):
    monkeypatch.setattr(path_attention, "FlashKernel", EmulatedFlashKernel)
    tree = TokenTree()
    tree.append_run([0] * 32_000, ROOT)
    for token in range(64):
        tree.append_run([token] * 8, 31_999)
    layout = path_attention.create_attention(tree, [None], "cpu")[:3]
    calls = list(path_attention._plan_calls(None, None, *layout, 1.0, None, None))
    assert sum(queries.stop - queries.start for _, queries, _ in calls) == len(tree)
    assert max(len(nodes) for *_, nodes in calls) <= path_attention.MAX_FLASH_KEYS + 32_008


def test_gathered_keys_are_not_saved_for_backward_pass():
    tree, saved_shapes = make_random_tree(0, 200, 10), []
    attention = path_attention.create_attention(tree, [None], "cpu")
    inputs = [tensor.requires_grad_() for tensor in make_random_inputs(200)]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved_shapes.append(tensor.shape), lambda _: None):
        attention(0, *inputs, make_scoring("plain"))
    assert len(attention.key_nodes_K) > 200
    assert [shape[0] for shape in saved_shapes if len(shape) == 3] == [200] * 4


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("scoring_name", SCORING_OPTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.03)])
def test_output_and_gradients_on_gpu_match_blockwise_attention(dtype, tolerance, scoring_name, window, monkeypatch):
    monkeypatch.setattr(path_attention, "MAX_FLASH_KEYS", 1000)
    tree, scoring = make_random_tree(0, 1500), make_scoring(scoring_name, "cuda")
    assert_matches_blockwise_attention(tree, window, scoring, "cuda", dtype, tolerance)
