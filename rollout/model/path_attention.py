"""Attention over a token tree as variable-length causal sequences, for the learner on CUDA.

Each run of the tree is a sequence whose queries are its nodes, and whose keys are the path from the root to its last
node. Keys are gathered for one kernel call at a time and never saved, so memory is linear in the number of nodes.
Shapes: N nodes, R runs, Q queries, K gathered keys, H query heads, G key heads, D head size.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.model.device_copy import copy_to_device
from rollout.model.token_tree import ROOT, TokenTree
from rollout.model.torch_internals import FlashKernel, mark_dynamic
from rollout.model.tree_attention import Scoring, apply_sinks

MAX_FLASH_KEYS = 2**16
"""Gathered keys per FlashAttention call, besides its last run's."""
UNFUSED_QUERIES = 512


class PathAttention(NamedTuple):
    """An `AttentionFunction`. The tree is described only by tensors, so a compiled layer works for any tree."""

    key_nodes_K: Tensor
    offsets_2R: Tensor
    """The index of each run's first query and first key, followed by the totals."""
    host_offsets_2R: Tensor
    windows: Sequence[int | None]

    def __call__(self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        inputs = [tensor.transpose(0, 1).contiguous() for tensor in (query, key, value)]
        layout = [self.key_nodes_K, self.offsets_2R, self.host_offsets_2R]
        options = scoring.scale, scoring.soft_cap, self.windows[layer_index]
        return _compute_attention(*inputs, scoring.sinks_H, *layout, *options)[0]

    def select_layer(self, layer_index: int) -> "PathAttention":
        """Return the function that has the window of `layer_index` at every index."""
        return self._replace(windows=(self.windows[layer_index],) * len(self.windows))


def create_attention(tree: TokenTree, windows: Sequence[int | None], device: torch.device | str) -> PathAttention:
    """Return the attention function for all nodes of `tree`. `windows` has an entry for each layer."""
    starts: list[int] = []
    paths: list[NDArray[np.int64]] = []
    for start, stop in tree.find_runs():
        path = np.arange(start, stop)
        if (parent := tree.parents[start]) != ROOT:
            path = np.append(paths[bisect_right(starts, parent) - 1][: tree.positions[start]], path)
        starts.append(start)
        paths.append(path)
    offsets = np.array([[*starts, len(tree)], np.cumsum([0, *map(len, paths)])], np.int32)
    layout = copy_to_device(np.concatenate(paths), device), copy_to_device(offsets, device), torch.tensor(offsets)
    for tensor in layout:
        mark_dynamic(tensor, tensor.ndim - 1)
    return PathAttention(*layout, windows)


class _UnfusedKernel(NamedTuple):
    """The equivalent of `FlashKernel` for one sequence, with float32 scores. It supports any device and a soft cap."""

    scale: float
    soft_cap: float | None
    window: int | None

    def run_forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._mask_scores(self._compute_scores(_group_heads(query, key), _group_heads(key, key)))
        output = scores.softmax(-1) @ _group_heads(value, key)
        return _ungroup_heads(output).to(query.dtype), scores.logsumexp(-1).flatten(0, 1)

    def run_backward(self, *tensors: Tensor, logsumexp_HQ: Tensor) -> tuple[Tensor, ...]:
        grad, query, key, value, output = (_group_heads(tensor, tensors[2]) for tensor in tensors)
        scores = self._compute_scores(query, key)
        weights = (self._mask_scores(scores) - logsumexp_HQ.view(*scores.shape[:-1], 1)).exp()
        grad_scores = weights * (grad @ value.mT - (grad * output).sum(-1, keepdim=True)) * self.scale
        if self.soft_cap is not None:
            grad_scores *= 1 - (scores / self.soft_cap).square()
        grads = grad_scores @ key, (grad_scores.mT @ query).sum(1, True), (weights.mT @ grad).sum(1, True)
        return tuple(map(_ungroup_heads, grads))

    def _compute_scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = (query * self.scale) @ key.mT
        return scores if self.soft_cap is None else (scores / self.soft_cap).tanh() * self.soft_cap

    def _mask_scores(self, scores: Tensor) -> Tensor:
        query_count, key_count = scores.shape[-2:]
        mask_QK = scores.new_ones(query_count, key_count, dtype=torch.bool).tril(key_count - query_count)
        return scores.where(mask_QK.triu(key_count - query_count - (self.window or key_count) + 1), -torch.inf)


def _group_heads(tensor: Tensor, key_KGD: Tensor) -> Tensor:
    """Return `tensor` in float32 with the shape (G, heads per key head, tokens, D)."""
    return tensor.transpose(0, 1).unflatten(0, (key_KGD.shape[1], -1)).float()


def _ungroup_heads(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1).transpose(0, 1)


def _plan_calls(
    query: Tensor,
    value: Tensor,
    key_nodes_K: Tensor,
    offsets_2R: Tensor,
    host_offsets_2R: Tensor,
    scale: float,
    soft_cap: float | None,
    window: int | None,
) -> Iterator[tuple[FlashKernel | _UnfusedKernel, slice, Tensor]]:
    """Yield a kernel, its range of queries and the nodes of its keys, until all queries are covered."""
    offsets = host_offsets_2R.numpy()
    if soft_cap is None and FlashKernel.is_supported(query, value):
        first_runs = np.unique(offsets[1, :-1] // MAX_FLASH_KEYS, return_index=True)[1].tolist()
        for first, last in pairwise([*first_runs, offsets.shape[1] - 1]):
            call_offsets = offsets_2R[:, first : last + 1] - offsets_2R[:, first : first + 1]
            max_queries, max_keys = np.diff(offsets[:, first : last + 1]).max(1).tolist()
            queries, keys = (slice(*bounds) for bounds in offsets[:, [first, last]].tolist())
            kernel = FlashKernel(call_offsets[0], call_offsets[1], max_queries, max_keys, scale, window)
            yield kernel, queries, key_nodes_K[keys]
        return
    for (run_start, path_start), (run_stop, path_stop) in pairwise(offsets.T.tolist()):
        for start in range(run_start, run_stop, UNFUSED_QUERIES):
            stop, key_shift = min(start + UNFUSED_QUERIES, run_stop), path_stop - run_stop
            first_key = max(path_start, start + key_shift - window + 1) if window else path_start
            yield _UnfusedKernel(scale, soft_cap, window), slice(start, stop), key_nodes_K[first_key : stop + key_shift]


def _concatenate(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(tuple(parts), dim)).contiguous()


@torch.library.custom_op("rollout::path_attention", mutates_args=())
def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks_H: Tensor | None,
    key_nodes_K: Tensor,
    offsets_2R: Tensor,
    host_offsets_2R: Tensor,
    scale: float,
    soft_cap: float | None,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    """Return output_NHD and logsumexp_HN. A custom operator is opaque to `torch.compile`, which cannot trace this."""
    calls = _plan_calls(query, value, key_nodes_K, offsets_2R, host_offsets_2R, scale, soft_cap, window)
    results = [
        kernel.run_forward(query[queries], key.index_select(0, nodes), value.index_select(0, nodes))
        for kernel, queries, nodes in calls
    ]
    output, logsumexp_HN = (_concatenate(parts, dim) for dim, parts in enumerate(zip(*results, strict=True)))
    if sinks_H is None:
        return output, logsumexp_HN
    # With the sinks in both results, the kernels' backward pass is exact without a change.
    output = apply_sinks(output.transpose(0, 1), logsumexp_HN, sinks_H).transpose(0, 1).contiguous()
    return output, logsumexp_HN.logaddexp(sinks_H[:, None].float())


@torch.library.custom_op("rollout::path_attention_backward", mutates_args=())
def _compute_gradients(
    tensors: list[Tensor], scale: float, soft_cap: float | None, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    grad, output, logsumexp_HN, query, key, value, key_nodes_K, offsets_2R, host_offsets_2R = tensors
    calls = _plan_calls(query, value, key_nodes_K, offsets_2R, host_offsets_2R, scale, soft_cap, window)
    query_grads, totals = [], [tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (key, value)]
    for kernel, queries, nodes in calls:
        inputs = query[queries], key.index_select(0, nodes), value.index_select(0, nodes)
        query_grad, *path_grads = kernel.run_backward(
            grad[queries], *inputs, output[queries], logsumexp_HQ=logsumexp_HN[:, queries].contiguous()
        )
        query_grads.append(query_grad.to(query.dtype))
        for total, path_grad in zip(totals, path_grads, strict=True):
            total.index_add_(0, nodes, path_grad.float())
    return _concatenate(query_grads), totals[0].to(key.dtype), totals[1].to(value.dtype)


@_compute_attention.register_fake
def _allocate_outputs(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    node_count, head_count, _size = query.shape
    output = query.new_empty(node_count, head_count, value.shape[2])
    return output, query.new_empty(head_count, node_count, dtype=torch.float32)


@_compute_gradients.register_fake
def _allocate_gradients(tensors: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors[3:6])


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[3], *output, *inputs[:3], *inputs[4:7])
    ctx.options = inputs[7:]


def _run_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    sinks_H, output, logsumexp_HN, *inputs = ctx.saved_tensors
    grads = _compute_gradients([grad.contiguous(), output, logsumexp_HN, *inputs], *ctx.options)
    sinks_grad = None
    if sinks_H is not None:
        sinks_grad = -((sinks_H[:, None] - logsumexp_HN).exp() * (grad.float() * output).sum(-1).T).sum(1)
    return *grads, sinks_grad, *[None] * 6


_compute_attention.register_autograd(_run_backward, setup_context=_save_context)
