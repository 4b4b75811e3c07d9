"""Packing samples into micro-batches: token trees if the model supports them, else padded rows."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.model.language_model import LanguageModel
from rollout.model.token_tree import ROOT, TokenTree
from trainer.data.samples import TrainingSample


@dataclass(frozen=True)
class MicroBatch:
    samples: list[TrainingSample]
    inputs: TokenTree | Tensor
    source_indices: NDArray[np.int64]
    """For each trained token of each sample, the index of the input whose hidden state predicts it."""

    @property
    def input_count(self) -> int:
        return len(self.inputs) if isinstance(self.inputs, TokenTree) else self.inputs.numel()

    def gather_trained(self, field: Literal["tokens", "advantages", "sampler_logprobs"]) -> NDArray[Any]:
        """Return the value of the samples' array `field` for each trained token, in order."""
        return np.concatenate([getattr(sample, field)[sample.positions] for sample in self.samples])

    def compute_hidden_states(self, model: LanguageModel) -> Tensor:
        """Return the last hidden state of `model` for each input."""
        if isinstance(self.inputs, TokenTree):
            return model.forward_tree(self.inputs)
        return model.forward_sequences(self.inputs).flatten(0, 1)


def partition_samples(samples: Iterable[TrainingSample], count: int, use_trees: bool) -> list[list[TrainingSample]]:
    """Split `samples` into `count` lists of about equal compute. Samples with a common prefix mostly stay together."""
    ordered = sorted((sample for sample in samples if len(sample.positions)), key=_get_token_sort_key)
    costs = np.array([len(sample.inputs) for sample in ordered], float)
    if use_trees:
        costs[1:] -= _get_prefix_lengths(ordered)[1:]
    midpoints = costs.cumsum() - costs / 2
    boundaries = np.searchsorted(midpoints, costs.sum() * np.arange(1, count) / count).tolist()
    return [ordered[start:stop] for start, stop in pairwise([0, *boundaries, len(ordered)])]


class _Span(NamedTuple):
    """The range of sorted samples in a micro-batch."""

    start: int
    stop: int
    input_count: int


def pack_samples(
    samples: Iterable[TrainingSample], max_tokens: int, use_trees: bool, *, is_balanced: bool = False
) -> Iterator[MicroBatch]:
    """Yield micro-batches of `samples` with at most `max_tokens` inputs, or else with a single sample.

    In a tree, one shared prefix does not count, since a long prompt would be recomputed for each completion.
    If `is_balanced`, the limit is the lowest that gives as few micro-batches, and the largest comes first, so that
    the others fit in the blocks that it leaves in the allocator's cache.
    """
    ordered = [sample for sample in samples if len(sample.positions)]
    ordered.sort(key=_get_token_sort_key if use_trees else lambda sample: -len(sample.inputs))
    lengths, prefix_lengths = [len(sample.inputs) for sample in ordered], _get_prefix_lengths(ordered)
    find_spans = partial(_find_tree_spans, lengths, prefix_lengths) if use_trees else partial(_find_row_spans, lengths)
    spans = find_spans(max_tokens)
    if is_balanced and len(spans) > 1:
        limit = bisect_left(range(max_tokens), True, key=lambda limit: len(find_spans(limit)) <= len(spans))
        spans = sorted(find_spans(limit), key=lambda span: -span.input_count)
    for start, stop, _ in spans:
        members = ordered[start:stop]
        yield _build_tree(members, [0, *prefix_lengths[start + 1 : stop]]) if use_trees else _build_rows(members)


def _find_tree_spans(lengths: list[int], prefix_lengths: list[int], max_tokens: int) -> list[_Span]:
    starts: list[int] = []
    sizes: list[int] = []
    for index, (length, prefix_length) in enumerate(zip(lengths, prefix_lengths, strict=True)):
        if sizes and sizes[-1] + length - prefix_length <= max(max_tokens + prefix_length, sizes[-1]):
            sizes[-1] += length - prefix_length
        else:
            starts.append(index)
            sizes.append(length)
    return list(map(_Span, starts, [*starts[1:], len(lengths)], sizes))


def _find_row_spans(lengths: list[int], max_tokens: int) -> list[_Span]:
    spans, start = [], 0
    while start < len(lengths):
        stop = min(len(lengths), start + max(1, max_tokens // lengths[start]))
        spans.append(_Span(start, stop, (stop - start) * lengths[start]))
        start = stop
    return spans


def _build_tree(samples: list[TrainingSample], prefix_lengths: list[int]) -> MicroBatch:
    tree, path, source_indices = TokenTree(), np.zeros(0, np.int64), []
    for sample, prefix_length in zip(samples, prefix_lengths, strict=True):
        first_node, parent = len(tree), int(path[prefix_length - 1]) if prefix_length else ROOT
        tree.append_run(sample.inputs[prefix_length:].tolist(), parent)
        path = np.append(path[:prefix_length], np.arange(first_node, len(tree)))
        source_indices.append(path[sample.positions - 1])
    return MicroBatch(samples, tree, np.concatenate(source_indices))


def _build_rows(samples: list[TrainingSample]) -> MicroBatch:
    width = len(samples[0].inputs)
    # A causal model needs no mask for right padding.
    inputs = np.stack([np.pad(sample.inputs, (0, width - len(sample.inputs))) for sample in samples])
    source_indices = np.concatenate([row * width + sample.positions - 1 for row, sample in enumerate(samples)])
    return MicroBatch(samples, torch.from_numpy(inputs).long(), source_indices)


def _get_token_sort_key(sample: TrainingSample) -> bytes:
    """Return `sample.inputs` as bytes. This order makes common prefixes adjacent, and tree nodes depth first."""
    return sample.inputs.tobytes()


def _get_prefix_lengths(samples: list[TrainingSample]) -> list[int]:
    """Return the number of leading inputs that each of `samples` has in common with the previous one."""
    lengths = [0] if samples else []
    for first, second in pairwise(sample.inputs for sample in samples):
        mismatches = np.flatnonzero(first[: len(second)] != second[: len(first)])
        lengths.append(int(mismatches[0]) if len(mismatches) else min(len(first), len(second)))
    return lengths
