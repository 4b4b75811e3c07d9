"""The causal convolution and the gated delta rule of `transformers`, applied to a token tree.

Each function takes the kernel and its inputs for all nodes as one sequence, and rearranges them along the tree.
Shapes: N nodes, C channels, R rows, T tokens of a row.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from rollout.model.device_copy import copy_to_device
from rollout.model.token_tree import ROOT, TokenTree

CHUNK_TOKENS = 64
"""The delta rule's chunk size. A branch starts from the state at a chunk boundary, so nearby branches share a call."""
MAX_SEGMENT_CHUNKS = 8
"""The time of the backward pass of the PyTorch implementation is quadratic in the chunk count of one call."""

type Kernel = Callable[..., Any]


class _Segment(NamedTuple):
    """A row of a kernel call."""

    context: list[int]
    """The ancestors that precede `nodes` in the row. Their outputs are discarded."""
    nodes: range
    previous: int = ROOT
    """The node whose final recurrent state is the row's initial state."""


class _Layout:
    """The indices that gather `segments` from the nodes, each padded with zeros to its entry of `widths`."""

    def __init__(self, segments: Sequence[_Segment], widths: Sequence[int], device: torch.device) -> None:
        sources, targets = np.full(sum(widths), ROOT), np.empty(sum(len(segment.nodes) for segment in segments), int)
        for (context, nodes, _), offset in zip(segments, np.cumsum(widths) - widths, strict=True):
            start = offset + len(context)
            sources[offset : start + len(nodes)] = [*context, *nodes]
            targets[nodes.start : nodes.stop] = np.arange(start, start + len(nodes))
        self._sources, self._targets = copy_to_device(sources - ROOT, device), copy_to_device(targets, device)

    def gather_inputs(self, inputs_N: Tensor) -> Tensor:
        return _select_rows(pad(inputs_N, (0, 0) * (inputs_N.ndim - 1) + (1, 0)), self._sources)

    def gather_outputs(self, outputs: Tensor) -> Tensor:
        return _select_rows(outputs, self._targets)


class _Batch(NamedTuple):
    """A call of the delta rule."""

    row_count: int
    width: int
    state_indices_R: Tensor
    """Each row's initial state, as an index into the final states of the previous level."""


class TreeKernels:
    """The kernels for one forward pass on `tree`. Indices are computed on first use, and shared by all layers."""

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        self.get_convolution_layout = cache(lambda size: _plan_convolution(tree, size, device))
        self.get_recurrence_plan = cache(lambda: _plan_recurrence(tree, device))

    def apply_convolution(
        self, kernel: Kernel, inputs_1CN: Tensor, weight: Tensor, *arguments: Any, **options: Any
    ) -> Tensor:
        """Call `kernel` once, on a sequence in which each run of the tree follows its nearest ancestors."""
        layout = self.get_convolution_layout(weight.shape[-1])
        outputs_1CT = kernel(layout.gather_inputs(inputs_1CN[0].T).T[None], weight, *arguments, **options)
        return layout.gather_outputs(outputs_1CT[0].T).T[None]

    def apply_delta_rule(
        self, kernel: Kernel, *inputs_1N: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        """Call `kernel` on each level of segments in turn. Padding, where `g` and `beta` are 0, preserves the state."""
        layout, levels = self.get_recurrence_plan()
        sizes = [batch.row_count * batch.width for level in levels for batch in level]
        parts = zip(*(layout.gather_inputs(tensor[0]).split(sizes) for tensor in (*inputs_1N, g, beta)), strict=True)
        outputs, states = [], None
        for level in levels:
            final_states = []
            for batch in level:
                *inputs_RT, g_RT, beta_RT = (part.unflatten(0, (batch.row_count, -1)) for part in next(parts))
                options["initial_state"] = None if states is None else _select_rows(states, batch.state_indices_R)
                output_RT, state_R = kernel(*inputs_RT, g=g_RT, beta=beta_RT, **options | {"output_final_state": True})
                outputs.append(output_RT.flatten(0, 1))
                final_states.append(state_R)
            states = torch.cat(final_states)
        return layout.gather_outputs(torch.cat(outputs))[None], None


def _plan_convolution(tree: TokenTree, kernel_size: int, device: torch.device) -> _Layout:
    segments = [_Segment(_list_ancestors(tree, run[0], kernel_size - 1), range(*run)) for run in tree.find_runs()]
    return _Layout(segments, [kernel_size - 1 + len(segment.nodes) for segment in segments], device)


def _plan_recurrence(tree: TokenTree, device: torch.device) -> tuple[_Layout, list[list[_Batch]]]:
    """Return the batches of each level. A batch has segments of similar length, so at most half of it is padding."""
    depths = {ROOT: 0}
    groups: dict[int, dict[int, list[_Segment]]] = defaultdict(lambda: defaultdict(list))
    for segment in _split_runs(tree):
        depths[segment.nodes[-1]] = depths[segment.previous] + 1
        size_class = ((len(segment.context) + len(segment.nodes) - 1) // CHUNK_TOKENS).bit_length()
        groups[depths[segment.previous]][size_class].append(segment)
    levels: list[list[_Batch]] = []
    segments: list[_Segment] = []
    state_indices = {ROOT: 0}
    for group in groups.values():
        levels.append([])
        for rows in group.values():
            indices = copy_to_device([state_indices[row.previous] for row in rows], device)
            levels[-1].append(_Batch(len(rows), max(len(row.context) + len(row.nodes) for row in rows), indices))
        level_segments = [row for rows in group.values() for row in rows]
        state_indices = {segment.nodes[-1]: index for index, segment in enumerate(level_segments)}
        segments += level_segments
    widths = [batch.width for level in levels for batch in level for _ in range(batch.row_count)]
    return _Layout(segments, widths, device), levels


def _split_runs(tree: TokenTree) -> list[_Segment]:
    """Return segments that cover `tree`, parents first. Each starts at a chunk boundary, and ends where one starts."""
    runs = list(tree.find_runs())
    prefixes = [_list_ancestors(tree, start, tree.positions[start] % CHUNK_TOKENS + 1) for start, _ in runs]
    is_last = (np.array(tree.positions) + 1) % (MAX_SEGMENT_CHUNKS * CHUNK_TOKENS) == 0
    is_last[[prefix[0] for prefix in prefixes if prefix[0] != ROOT]] = True
    segments = []
    for (start, stop), (previous, *context) in zip(runs, prefixes, strict=True):
        for first, end in pairwise([start, *(start + 1 + np.flatnonzero(is_last[start : stop - 1])).tolist(), stop]):
            segments.append(_Segment(context, range(first, end), previous))
            previous, context = end - 1, []
    return segments


def _list_ancestors(tree: TokenTree, node: int, count: int) -> list[int]:
    """Return the `count` nodes that precede `node` on its path, left-padded with `ROOT`."""
    ancestors = [node := ROOT if node == ROOT else tree.parents[node] for _ in range(count)]
    return ancestors[::-1]


def _select_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return `tensor[indices]`. `embedding` has a faster backward pass, which is deterministic on CUDA."""
    return embedding(indices, tensor.flatten(1).contiguous()).unflatten(1, tensor.shape[1:])
