"""The KV cache of token trees. Trees of similar size share a slab, so that one attention call serves all of them.

Shapes: R rows of a slab, C its capacity, N nodes of a pass, G key heads, H query heads, Q queries, K keys, D head size.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rollout.model.token_tree import TokenTree
from rollout.model.tree_attention import KEY_MULTIPLE, Block, Layer, Scoring, apply_attention, build_bias

MAX_SLAB_TOKENS = 16384
_HEADROOM_TOKENS = 128
_MAX_BATCHED_QUERIES = 32
"""A block with more queries gets a separate attention call."""


class KVCacheSlab:
    def __init__(self, row_count: int, capacity: int) -> None:
        self.row_count, self.capacity = row_count, capacity
        self.layers: dict[int, list[Tensor]] = {}

    def get_buffers(self, layer_index: int, like: Sequence[Tensor]) -> list[Tensor]:
        """Return a layer's key and value buffers, each RGCD, allocated on first use for the GND tensors `like`."""
        if layer_index not in self.layers:  # Zeros, because an additive mask does not remove a NaN.
            self.layers[layer_index] = [
                kv.new_zeros(self.row_count, len(kv), self.capacity, kv.shape[2]) for kv in like
            ]
        return self.layers[layer_index]


class CachedTree(TokenTree):
    def __init__(self) -> None:
        super().__init__()
        self.slab, self.row = KVCacheSlab(0, 0), 0

    def move_to_row(self, slab: KVCacheSlab, row: int) -> None:
        for layer_index, buffers in self.slab.layers.items():
            cached = [buffer[self.row, :, : len(self)] for buffer in buffers]
            for buffer, tensor in zip(slab.get_buffers(layer_index, cached), cached, strict=True):
                buffer[row, :, : tensor.shape[1]] = tensor
        self.slab, self.row = slab, row


def allocate_cache_rows(trees: Sequence[CachedTree]) -> list[CachedTree]:
    """Give each of the running `trees` a row with capacity for its nodes, and return them ordered by slab and row.

    The layout depends only on `trees`, not on earlier ones, so a resumed run has the same rounding errors.
    """
    overflowing = {tree.slab for tree in trees if len(tree) > tree.slab.capacity}
    # Trees that arrived separately are consolidated once the attention calls saved outweigh the copy.
    is_fragmented = len({tree.slab for tree in trees}) > 2 * len(list(_group_by_size(trees))) + 2
    for size_class in _group_by_size(tree for tree in trees if is_fragmented or tree.slab in overflowing):
        slab = KVCacheSlab(len(size_class), _compute_capacity(size_class[-1]))
        for row, tree in enumerate(size_class):
            tree.move_to_row(slab, row)
    slab_indices = {slab: index for index, slab in enumerate(dict.fromkeys(tree.slab for tree in trees))}
    return sorted(trees, key=lambda tree: (slab_indices[tree.slab], tree.row))


def _compute_capacity(tree: TokenTree) -> int:
    return len(tree) + min(len(tree) // 2, 1024) + _HEADROOM_TOKENS


def _group_by_size(trees: Iterable[CachedTree]) -> Iterator[list[CachedTree]]:
    size_class: list[CachedTree] = []
    for tree in sorted(trees, key=len):
        slab_tokens = (len(size_class) + 1) * _compute_capacity(tree)
        if size_class and (len(tree) > _compute_capacity(size_class[0]) or slab_tokens > MAX_SLAB_TOKENS):
            yield size_class
            size_class = []
        size_class.append(tree)
    if size_class:
        yield size_class


class AttentionBatch:
    """Blocks on adjacent rows of one slab, with their queries padded to the same count."""

    def __init__(self, blocks: list[Block[CachedTree]], device: torch.device) -> None:
        self._blocks, first_tree = blocks, blocks[0].tree
        self._slab, self._rows = first_tree.slab, slice(first_tree.row, first_tree.row + len(blocks))
        self._key_count = max(len(block.keys) for block in blocks)
        if not _is_compact(blocks[0]):
            self._key_count = min(self._slab.capacity, self._key_count + -self._key_count % KEY_MULTIPLE)
        self._key_indices = torch.from_numpy(blocks[0].keys).to(device) if _is_compact(blocks[0]) else None
        sizes = np.array([len(block) for block in blocks])
        self.node_count, self._width = int(sizes.sum()), int(sizes.max())
        rows_N = np.repeat(np.arange(len(blocks)), sizes)
        slots_N = np.concatenate([np.arange(block.start, block.stop) for block in blocks])
        columns_N = np.concatenate([np.arange(size) for size in sizes])
        self._cache_indices = torch.from_numpy(np.stack([rows_N + first_tree.row, slots_N])).to(device).unbind()
        self._output_indices_N = torch.from_numpy(rows_N * self._width + columns_N).to(device)
        # A block is padded by repeating its last query.
        self._columns_RQ = np.minimum(np.arange(self._width), sizes[:, None] - 1)
        query_indices_RQ = self._columns_RQ + (sizes.cumsum() - sizes)[:, None]
        self._query_indices = torch.from_numpy(query_indices_RQ).flatten().to(device)
        self._biases: dict[int | None, Tensor] = {}

    def compute_attention(
        self, layer_index: int, query_HND: Tensor, key_value: Sequence[Tensor], scoring: Scoring, layer: Layer
    ) -> Tensor:
        """Write the new keys and values `key_value`, each GND, to the cache, and return the output as NHD."""
        buffers, window = self._slab.get_buffers(layer_index, key_value), layer.window
        for buffer, tensor in zip(buffers, key_value, strict=True):
            buffer.transpose(1, 2).index_put_(self._cache_indices, tensor.transpose(0, 1))
        keys, values = (
            buffer[self._rows, :, : self._key_count]
            if self._key_indices is None
            else buffer[self._rows].index_select(2, self._key_indices)
            for buffer in buffers
        )
        head_count, (row_count, key_head_count, _, head_size) = len(query_HND), keys.shape
        if window not in self._biases:
            self._biases[window] = self._build_bias(window, query_HND).repeat(1, 1, head_count // key_head_count, 1)
        query = query_HND.index_select(1, self._query_indices) if row_count > 1 else query_HND
        query = query.unflatten(1, (row_count, -1)).transpose(0, 1).reshape(row_count, key_head_count, -1, head_size)
        output = apply_attention(query, keys, values, self._biases[window], scoring, layer)
        output = output.reshape(row_count, head_count, self._width, -1).transpose(1, 2).flatten(0, 1)
        return output.index_select(0, self._output_indices_N) if row_count > 1 else output

    def _build_bias(self, window: int | None, like: Tensor) -> Tensor:
        mask_RQK = np.zeros((len(self._blocks), self._width, self._key_count), np.bool_)
        for mask_QK, block, columns in zip(mask_RQK, self._blocks, self._columns_RQ, strict=True):
            mask_QK[:, : len(block.keys)] = block.get_mask(window)[columns]
        return build_bias(mask_RQK, like)[:, None]


def _is_compact(block: Block[CachedTree]) -> bool:
    return len(block.keys) < block.stop


def build_attention_batches(blocks: Iterable[Block[CachedTree]], device: torch.device) -> list[AttentionBatch]:
    batches: list[list[Block[CachedTree]]] = []
    for block in blocks:
        previous = batches[-1][-1] if batches else block
        is_adjacent = previous.tree.slab is block.tree.slab and previous.tree.row + 1 == block.tree.row
        if is_adjacent and all(
            len(item) <= _MAX_BATCHED_QUERIES and not _is_compact(item) for item in (previous, block)
        ):
            batches[-1].append(block)
        else:
            batches.append([block])
    return [AttentionBatch(batch, device) for batch in batches]
