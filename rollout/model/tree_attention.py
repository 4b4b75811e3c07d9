"""Blockwise attention over token trees, registered as an attention implementation of `transformers`.

A block attends only to the ancestors of its nodes, so the cost depends on a tree's depth, not on the batch size.
Shapes: H query heads, G key heads, Q queries, K keys, D head size, R rows of a batch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rollout.model.token_tree import ROOT, TokenTree

IMPLEMENTATION = "token_tree"
BLOCK_NODES = 128
KEY_MULTIPLE = 32
"""Key counts are padded to a multiple of this, because on a CPU each new shape compiles a kernel."""
_SHORT_CONTEXT = 1024

type AttentionFunction = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]
"""Maps (layer_index, query_HQD, key_GQD, value_GQD, scoring) to output_QHD."""


class Scoring(NamedTuple):
    """The parameters that convert the dot products of queries and keys to attention weights."""

    scale: float
    soft_cap: float | None = None
    sinks_H: Tensor | None = None
    """For each head, an extra score in the softmax whose value vector is zero."""

    @property
    def has_cap_or_sinks(self) -> bool:
        return self.soft_cap is not None or self.sinks_H is not None


class Layer(NamedTuple):
    window: int | None
    """The size of the sliding window, or None for full attention."""
    needs_fused_kernel: bool = True
    """Whether the scores must be computed in float32, as the fused kernel does."""


class Block[Tree: TokenTree]:
    """A range of a tree's nodes as queries, with their keys and attention mask."""

    def __init__(self, tree: Tree, start: int, stop: int, *, is_compact: bool) -> None:
        """Use as keys the nodes that some query attends to if `is_compact`, else all nodes before `stop`."""
        self.tree, self.start, self.stop = tree, start, stop
        self._mask_QK = tree.build_ancestor_mask(start, stop)
        self.keys: NDArray[np.intp] = np.flatnonzero(self._mask_QK.any(0)) if is_compact else np.arange(stop)
        if is_compact:
            self._mask_QK = self._mask_QK[:, self.keys]
        self._biases: dict[int | None, Tensor] = {}

    def __len__(self) -> int:
        return self.stop - self.start

    def pad_keys(self) -> Self:
        """Append masked keys up to a multiple of `KEY_MULTIPLE`, and return this block."""
        padding = 0, -len(self.keys) % KEY_MULTIPLE
        self.keys, self._mask_QK = np.pad(self.keys, padding), np.pad(self._mask_QK, ((0, 0), padding))
        return self

    def compute_attention(
        self, query_HQD: Tensor, key: Tensor, value: Tensor, scoring: Scoring, layer: Layer
    ) -> Tensor:
        head_count, query_count, head_size = query_HQD.shape
        key_head_count, window = len(key), layer.window
        # The query heads that share a key head become more queries of one head, so that no key is copied.
        query = query_HQD.reshape(key_head_count, -1, head_size)
        if window not in self._biases:
            self._biases[window] = build_bias(self.get_mask(window), query).repeat(head_count // key_head_count, 1)
        output = apply_attention(query[None], key[None], value[None], self._biases[window], scoring, layer)
        return output.reshape(head_count, query_count, -1).transpose(0, 1)

    def get_mask(self, window: int | None) -> NDArray[np.bool_]:
        if window is None:
            return self._mask_QK
        positions = np.array(self.tree.positions[: self.stop])
        return self._mask_QK & (positions[self.start :, None] - positions[self.keys] < window)


class Chain:
    """Consecutive nodes from a root, which form an ordinary causal sequence and need no quadratic mask."""

    def __init__(self, start: int, stop: int) -> None:
        self.keys = np.arange(start, stop)

    def __len__(self) -> int:
        return len(self.keys)

    def compute_attention(
        self, query_HQD: Tensor, key: Tensor, value: Tensor, scoring: Scoring, layer: Layer
    ) -> Tensor:
        # On a CPU, the kernel is 10% faster with a key head for each query head than with shared ones.
        key, value = (tensor.repeat_interleave(len(query_HQD) // len(tensor), 0)[None] for tensor in (key, value))
        query, window = query_HQD[None], layer.window
        if scoring.has_cap_or_sinks:
            return _compute_unfused_chain(query, key, value, scoring, window or len(self))[0].transpose(0, 1)
        run_kernel = partial(scaled_dot_product_attention, scale=scoring.scale)
        if window is None or window >= len(self):
            return run_kernel(query, key, value, is_causal=True)[0].transpose(0, 1)
        distances = np.arange(_SHORT_CONTEXT)[:, None] + window - np.arange(window + _SHORT_CONTEXT)
        band, outputs = build_bias((distances >= 0) & (distances < window), query), []
        for index, chunk in enumerate(query.split(_SHORT_CONTEXT, dim=2)):
            start, stop = index * _SHORT_CONTEXT - window, index * _SHORT_CONTEXT + chunk.shape[2]
            key_slice, bias = slice(max(0, start), stop), band[: chunk.shape[2], max(0, -start) : stop - start]
            outputs.append(run_kernel(chunk, key[:, :, key_slice], value[:, :, key_slice], bias))
        return torch.cat(outputs, dim=2)[0].transpose(0, 1)


def apply_attention(
    query_RGQD: Tensor, key: Tensor, value: Tensor, bias: Tensor, scoring: Scoring, layer: Layer
) -> Tensor:
    if scoring.has_cap_or_sinks:
        return run_with_recomputation(_compute_unfused_attention, query_RGQD, key, value, bias, scoring)
    # On a CPU, matmuls are up to 3 times as fast as the fused kernel, but autograd saves their scores.
    if (
        layer.needs_fused_kernel
        or not query_RGQD.is_cpu
        or (query_RGQD.requires_grad and key.shape[2] > _SHORT_CONTEXT)
    ):
        return scaled_dot_product_attention(query_RGQD, key, value, bias, scale=scoring.scale)
    query = query_RGQD * scoring.scale
    # oneDNN packs the right operand at every call, so with few queries they are that operand instead of the keys.
    scores = (key @ query.mT).mT + bias if query.shape[2] <= 32 else (query @ key.mT).add_(bias)
    return scores.softmax(-1) @ value


def run_with_recomputation(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call `function`, and recompute its intermediate tensors in the backward pass instead of saving them."""
    return checkpoint(function, *arguments, use_reentrant=False) if torch.is_grad_enabled() else function(*arguments)


def apply_sinks(output_RHQD: Tensor, logsumexp_RHQ: Tensor, sinks_H: Tensor) -> Tensor:
    """Rescale `output_RHQD` as if exp(`sinks_H`) were added to its softmax denominator, exp(`logsumexp_RHQ`)."""
    return (output_RHQD * (logsumexp_RHQ - sinks_H[:, None]).sigmoid()[..., None]).to(output_RHQD.dtype)


def _compute_unfused_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scoring: Scoring) -> Tensor:
    """Compute attention with float32 scores, because the fused kernel supports neither a soft cap nor sinks."""
    scores, soft_cap = (query.float() * scoring.scale) @ key.float().mT, scoring.soft_cap
    scores = (scores if soft_cap is None else (scores / soft_cap).tanh() * soft_cap) + bias
    output = scores.softmax(-1).to(value.dtype) @ value
    if scoring.sinks_H is None:
        return output
    logsumexp_RHQ = scores.logsumexp(-1).reshape(len(query), len(scoring.sinks_H), -1)
    return apply_sinks(output.reshape(*logsumexp_RHQ.shape, -1), logsumexp_RHQ, scoring.sinks_H).view_as(output)


def _compute_unfused_chain(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, window: int) -> Tensor:
    """Compute causal attention with the mask and the scores of only `BLOCK_NODES` queries in memory at a time."""

    def compute_chunk(chunk: Tensor, start: int) -> Tensor:
        first_key, stop = max(0, start - window + 1), start + chunk.shape[2]
        distances = np.arange(start, stop)[:, None] - np.arange(first_key, stop)
        bias = build_bias((distances >= 0) & (distances < window), chunk)
        return _compute_unfused_attention(chunk, key[:, :, first_key:stop], value[:, :, first_key:stop], bias, scoring)

    chunks = enumerate(query.split(BLOCK_NODES, dim=2))
    return torch.cat([run_with_recomputation(compute_chunk, chunk, index * BLOCK_NODES) for index, chunk in chunks], 2)


def build_bias(mask: NDArray[np.bool_], like: Tensor) -> Tensor:
    """Return 0 where `mask` is true and -inf elsewhere, with the dtype and device of `like`."""
    return like.new_full(mask.shape, -torch.inf).masked_fill_(torch.from_numpy(mask).to(like.device), 0)


def split_into_blocks[T: TokenTree](tree: T, start: int, stop: int, *, is_compact: bool) -> Iterator[Block[T]]:
    """Yield blocks of at most `BLOCK_NODES` that cover the nodes from `start` to `stop`."""
    for block_start in range(start, stop, BLOCK_NODES):
        yield Block(tree, block_start, min(block_start + BLOCK_NODES, stop), is_compact=is_compact)


def split_into_segments(tree: TokenTree) -> Iterator[Block | Chain]:
    """Yield a chain for each long run from a root of `tree`, and compact blocks for the other nodes."""
    next_node = 0
    for start, stop in tree.find_runs():
        if tree.parents[start] == ROOT and stop - start > _SHORT_CONTEXT:
            yield from map(Block.pad_keys, split_into_blocks(tree, next_node, start, is_compact=True))
            yield Chain(start, next_node := stop)
    yield from map(Block.pad_keys, split_into_blocks(tree, next_node, len(tree), is_compact=True))


def compute_blockwise_attention(
    blocks: Sequence[Block | Chain],
    query_HQD: Tensor,
    key_values: Iterable[tuple[Tensor, Tensor]],
    scoring: Scoring,
    layer: Layer,
) -> Tensor:
    """Return output_QHD for the concatenated queries of `blocks`. `key_values` has each block's keys and values."""
    queries = query_HQD.split([len(block) for block in blocks], dim=1)
    inputs = zip(blocks, queries, key_values, strict=True)
    return torch.cat(
        [block.compute_attention(query, key, value, scoring, layer) for block, query, (key, value) in inputs]
    )


def _forward_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    *,
    tree_attention: AttentionFunction,
    **options: Any,
) -> tuple[Tensor, None]:
    if mask is not None:
        raise NotImplementedError(f"Tree attention cannot apply the custom mask of {type(module).__name__}.")
    scoring = Scoring(options.get("scaling") or query.shape[-1] ** -0.5, options.get("softcap"), options.get("s_aux"))
    # A compiled layer gets an attention function for that layer alone. Reading its index would specialize the graph.
    layer_index = 0 if torch.compiler.is_compiling() else module.layer_idx
    return tree_attention(layer_index, query[0], key[0], value[0], scoring)[None], None


AttentionInterface.register(IMPLEMENTATION, _forward_attention)
