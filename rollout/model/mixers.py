"""Recurrent and convolutional token mixers on a token tree.

A gated delta network or a short convolution runs once on the nodes, with its kernels redirected to `TreeKernels`.
Any other mixer runs on the root-to-leaf paths, as padded rows.
Shapes: N nodes, R rows, T tokens of a row, E hidden size.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding
from torch.nn.utils.rnn import pad_sequence

from rollout.model.token_tree import TokenTree
from rollout.model.transformers_internals import get_attention_implementation
from rollout.model.tree_attention import IMPLEMENTATION, run_with_recomputation
from rollout.model.tree_kernels import Kernel, TreeKernels

LAYER_TYPES = {"linear_attention", "conv", "mamba"}
MIN_BATCH_TOKENS = 2048
"""A batch of paths has up to this many tokens, or twice the tree's node count if that is more."""
_KERNEL_MIXERS = {
    "Lfm2MoeShortConv",
    "Lfm2ShortConv",
    "Qwen3NextGatedDeltaNet",
    "Qwen3_5GatedDeltaNet",
    "Qwen3_5MoeGatedDeltaNet",
}
"""The classes that mix tokens only in `_TREE_KERNELS`, to which they pass their keyword arguments."""
_TREE_KERNELS: dict[str, Kernel] = {
    "causal_conv1d_fn": TreeKernels.apply_convolution,
    "torch_chunk_gated_delta_rule": TreeKernels.apply_delta_rule,
}

type MixerFunction = Callable[[Any, Callable[..., Tensor], Tensor], Tensor]
"""Maps (a mixer, its original `forward`, hidden_1NE) to output_1NE."""


def find_mixers(module: nn.Module) -> list[Any]:
    """Return the submodules of `module` that own a 1D convolution, as gated delta networks and Mamba layers do."""
    return [layer for layer in module.modules() if any(isinstance(child, nn.Conv1d) for child in layer.children())]


def enable_tree_inputs(mixer: Any, config: Any) -> None:
    """Make `mixer` require a `MixerFunction` as the argument `tree_mixer` while `config` selects tree attention."""
    mixer.forward = partial(_forward_mixer, mixer, mixer.forward, config)
    if type(mixer).__name__ in _KERNEL_MIXERS:
        _wrap_kernels(type(mixer).__module__)


def create_mixer_function(tree: TokenTree, device: torch.device) -> MixerFunction:
    """Return the function for all nodes of `tree`."""
    kernels, get_path_function = TreeKernels(tree, device), cache(partial(_create_path_function, tree, device))

    def mix_tokens(mixer: Any, forward: Callable[..., Tensor], hidden_1NE: Tensor) -> Tensor:
        if type(mixer).__name__ in _KERNEL_MIXERS:
            return forward(hidden_1NE, tree_kernels=kernels)
        return get_path_function()(forward, hidden_1NE[0])[None]

    return mix_tokens


@cache
def _wrap_kernels(module_name: str) -> None:
    """Make the kernels of the Python module `module_name` accept `tree_kernels`. Calls without it are unchanged."""
    module = sys.modules[module_name]
    for name in _TREE_KERNELS.keys() & vars(module).keys():
        setattr(module, name, partial(_call_kernel, name, getattr(module, name)))


def _call_kernel(name: str, kernel: Kernel, /, *arguments: Any, **options: Any) -> Any:
    if tree_kernels := options.pop("tree_kernels", None):
        return _TREE_KERNELS[name](tree_kernels, kernel, *arguments, **options)
    return kernel(*arguments, **options)


def _create_path_function(tree: TokenTree, device: torch.device) -> Callable[..., Tensor]:
    """Return a function of (a causal function of hidden_RTE, hidden_NE). Only one batch of paths saves activations."""
    runs = sorted(tree.find_runs(), key=lambda run: -tree.positions[run[1] - 1])
    batches: list[tuple[Tensor, Tensor]] = []
    output_nodes: list[int] = []
    while runs:
        width = tree.positions[runs[0][1] - 1] + 1
        row_count = max(MIN_BATCH_TOKENS, 2 * len(tree)) // width
        paths, output_indices = [], []
        for row, (start, stop) in enumerate(runs[:row_count]):
            paths.append(torch.from_numpy(np.flatnonzero(tree.build_ancestor_mask(stop - 1, stop))))
            # A node is on many paths. Its output is read from the path that ends with its run.
            output_indices += [row * width + position for position in tree.positions[start:stop]]
            output_nodes += range(start, stop)
        batches.append((pad_sequence(paths, batch_first=True).to(device), torch.tensor(output_indices, device=device)))
        del runs[:row_count]
    node_order_N = torch.tensor(output_nodes).argsort().to(device)

    def mix_paths(forward: Callable[[Tensor], Tensor], hidden_NE: Tensor) -> Tensor:
        def mix_batch(nodes_RT: Tensor, output_indices: Tensor) -> Tensor:
            return embedding(output_indices, forward(embedding(nodes_RT, hidden_NE)).flatten(0, 1))

        outputs = [mix_batch(*batches[0]), *(run_with_recomputation(mix_batch, *batch) for batch in batches[1:])]
        return embedding(node_order_N, torch.cat(outputs))

    return mix_paths


def _forward_mixer(
    mixer: Any, forward: Callable[..., Tensor], config: Any, /, *arguments: Any, **options: Any
) -> Tensor:
    if get_attention_implementation(config) != IMPLEMENTATION:
        return forward(*arguments, **options)
    [hidden_1NE] = arguments or [options.pop("hidden_states")]
    # The tree is an argument, not an attribute, because activation checkpointing repeats the call later.
    tree_mixer, _ = options.pop("tree_mixer"), options.pop("tree_attention")
    if names := [name for name, value in options.items() if isinstance(value, (Tensor, tuple))]:
        raise NotImplementedError(f"The mixer arguments {names} cannot be gathered along the paths of a token tree.")
    return tree_mixer(mixer, partial(forward, **options), hidden_1NE)
