"""Incremental decoding: forward passes over the pending tokens of sequences whose earlier tokens are cached."""

import logging
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rollout.model.language_model import LanguageModel
from rollout.model.token_tree import ROOT
from rollout.model.tree_attention import Block, Scoring, split_into_blocks
from rollout.policy.embedded.kv_cache import CachedTree, allocate_cache_rows, build_attention_batches

FORWARD_TOKENS = 1024
MIN_COMPACT_RUN, MIN_NODES_PER_DEPTH = 8, 2.5
MAX_IDLE_TOKENS = 16384
"""The cache capacity retained for groups with no running request, in case another attempt follows."""

log = logging.getLogger(__name__)


@dataclass
class Cursor:
    """The decoding state of one sequence."""

    pending_tokens: list[int]
    cache_key: Hashable = None
    """Sequences with the same key share a prefix cache."""
    node: int = ROOT
    cache: Any = None
    context: list[int] = field(default_factory=list)
    """The tokens that `SequentialDecoder` has processed."""
    cache_hit_count: int = 0
    """The number of the last step's pending tokens that were already cached."""


class TreeDecoder:
    """A decoder with a tree for each group, so that a shared prompt, attempt or completion is computed once."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._trees: OrderedDict[Hashable, CachedTree] = OrderedDict()

    def advance_cursors(self, cursors: list[Cursor]) -> tuple[Tensor, list[int]]:
        """Process the pending tokens of `cursors`. Return their distinct last hidden states, and each cursor's row."""
        cached_counts: dict[CachedTree, int] = {}
        last_nodes = {}
        # Cursors with one pending token come last, so that their nodes form one block.
        for cursor in sorted(cursors, key=lambda cursor: len(cursor.pending_tokens) == 1):
            if cursor.cache_key not in self._trees:
                self._trees[cursor.cache_key] = CachedTree()
            self._trees.move_to_end(cursor.cache_key)
            tree = self._trees[cursor.cache_key]
            cached_count = cached_counts.setdefault(tree, len(tree))
            previous_size = len(tree)
            cursor.node = tree.add_tokens(cursor.pending_tokens, cursor.node)[-1]
            cursor.cache_hit_count = len(cursor.pending_tokens) - (len(tree) - previous_size)
            # Only keys and values are cached, so a node of an earlier step is recomputed for its hidden state.
            last_nodes[id(cursor)] = tree, cursor.node if cursor.node >= cached_count else tree.copy_node(cursor.node)
        cached_counts = {tree: cached_counts[tree] for tree in allocate_cache_rows(list(cached_counts))}
        self._evict_idle_trees(running_count=len(cached_counts))

        offsets, node_count = {}, 0
        for tree, cached_count in cached_counts.items():
            offsets[tree] = node_count - cached_count
            node_count += len(tree) - cached_count
        indices = [offsets[tree] + node for tree, node in (last_nodes[id(cursor)] for cursor in cursors)]
        unique_indices, rows = torch.tensor(indices).unique(return_inverse=True)
        hidden = torch.cat([self._forward_blocks(blocks) for blocks in _batch_new_blocks(cached_counts)])
        return hidden[unique_indices.to(hidden.device)], rows.tolist()

    def evict_other_trees(self, cursors: list[Cursor]) -> None:
        """Free the trees that `cursors` do not use. Few are reused after a weight update, and new memory is slow."""
        for key in self._trees.keys() - {cursor.cache_key for cursor in cursors}:
            del self._trees[key]

    def _forward_blocks(self, blocks: list[Block[CachedTree]]) -> Tensor:
        batches = build_attention_batches(blocks, self._model.device)
        sizes = [batch.node_count for batch in batches]

        def compute_attention(index: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            inputs = zip(batches, *(tensor.split(sizes, dim=1) for tensor in (query, key, value)), strict=True)
            layer = self._model.layers[index]
            return torch.cat([batch.compute_attention(index, part, kv, scoring, layer) for batch, part, *kv in inputs])

        return self._model.forward_nodes([(block.tree, block.start, block.stop) for block in blocks], compute_attention)

    def _evict_idle_trees(self, running_count: int) -> None:
        """Evict the least recently used trees beyond `MAX_IDLE_TOKENS`. A slab is freed with its last tree."""
        trees = list(self._trees.items())
        retained_slabs, remaining_tokens = {tree.slab for _, tree in trees[-running_count:]}, MAX_IDLE_TOKENS
        for key, tree in reversed(trees[:-running_count]):
            if tree.slab not in retained_slabs:
                if (remaining_tokens := remaining_tokens - tree.slab.row_count * tree.slab.capacity) < 0:
                    del self._trees[key]
                else:
                    retained_slabs.add(tree.slab)


def _split_new_nodes(tree: CachedTree, start: int) -> Iterator[Block[CachedTree]]:
    """Yield blocks for the nodes from `start`. A long run in a wide `tree` gathers its keys; the others use a mask."""
    for first, stop in tree.find_runs(start):
        is_long = stop - first >= MIN_COMPACT_RUN
        if is_long and first > MIN_NODES_PER_DEPTH * (tree.positions[first] + MIN_COMPACT_RUN * 8):
            yield from split_into_blocks(tree, start, first, is_compact=False)
            yield from split_into_blocks(tree, first, start := stop, is_compact=True)
    yield from split_into_blocks(tree, start, len(tree), is_compact=False)


def _batch_new_blocks(cached_counts: dict[CachedTree, int]) -> Iterator[list[Block[CachedTree]]]:
    """Yield the blocks of all uncached nodes, in batches of about `FORWARD_TOKENS` nodes."""
    batch: list[Block[CachedTree]] = []
    node_count = 0
    for tree, cached_count in cached_counts.items():
        for block in _split_new_nodes(tree, cached_count):
            if node_count >= FORWARD_TOKENS:
                yield batch
                batch, node_count = [], 0
            batch.append(block)
            node_count += len(block)
    yield batch


class SequentialDecoder:
    """A decoder for models without tree attention: one sequence at a time, with the cache of `transformers`."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def advance_cursors(self, cursors: list[Cursor]) -> tuple[Tensor, list[int]]:
        forward = self._forward_cached if self._is_cache_usable else self._forward_uncached
        return torch.stack([forward(cursor) for cursor in cursors]), list(range(len(cursors)))

    def _forward_cached(self, cursor: Cursor) -> Tensor:
        if cursor.cache is None:
            cursor.cache = self._model.create_cache()
        start = len(cursor.context)
        cursor.context += cursor.pending_tokens
        return self._model.forward_sequences(torch.tensor([cursor.pending_tokens]), cursor.cache, start)[0, -1]

    def _forward_uncached(self, cursor: Cursor) -> Tensor:
        cursor.context += cursor.pending_tokens
        return self._model.forward_sequences(torch.tensor([cursor.context]))[0, -1]

    @cached_property
    def _is_cache_usable(self) -> bool:
        """False if the model takes another type of cache (RWKV) or stores state in its layers (RecurrentGemma)."""
        tokens = list(range(10, 18))
        expected, cursor = self._forward_uncached(Cursor(tokens)), Cursor(tokens[:-1])
        try:
            self._forward_cached(cursor)
            self._forward_cached(Cursor(list(range(20, 27))))
            cursor.pending_tokens = tokens[-1:]
            if self._model.is_close(self._forward_cached(cursor), expected):
                return True
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):
            log.debug("The model does not accept a DynamicCache", exc_info=True)
        log.warning("%s has no usable cache, so each token recomputes its sequence", self._model.config.model_type)
        return False
