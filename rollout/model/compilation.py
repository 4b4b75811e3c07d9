"""Regional compilation and activation checkpointing of decoder layers. All layers of one kind share a compilation."""

import logging
import operator
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rollout.model.path_attention import PathAttention
from rollout.model.torch_internals import COMPILATION_ERRORS, compile_function, has_triton, mark_dynamic

MIN_COMPILED_TOKENS = 1024
"""Smaller inputs run eagerly, because kernels are tuned for the size with which they are first called."""

log = logging.getLogger(__name__)
_compile_once = cache(compile_function)
_failed_functions: set[Callable[..., Any]] = set()


def can_compile(device: torch.device | str) -> bool:
    # Triton builds its launchers with the system's C compiler, which slim images omit.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return torch.device(device).type == "cuda" and bool(compiler) and has_triton()


def compile_with_fallback(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` compiled, or eager once its compilation has failed.

    The failure of another result does not switch this one, since a checkpoint must repeat the same operations.
    """
    is_eager = function in _failed_functions

    def call_function(*arguments: Any, **options: Any) -> Any:
        nonlocal is_eager
        if not is_eager:
            try:
                return _compile_once(function)(*arguments, **options)
            except COMPILATION_ERRORS as error:
                log.warning("%s runs eagerly, because torch.compile failed: %.500s", function.__name__, error)
                _failed_functions.add(function)
                is_eager = True
        return function(*arguments, **options)

    return call_function


@contextmanager
def wrap_layers(layers: Sequence[nn.Module], *, is_compiled: bool, is_checkpointed: bool) -> Iterator[None]:
    """Run `layers` as requested in the block. FSDP's hooks stay outside, since only `forward` is replaced."""
    wrapped = layers if is_compiled or is_checkpointed else []
    run = partial(checkpoint, use_reentrant=False) if is_checkpointed else operator.call
    for index, layer in enumerate(wrapped):
        layer.forward = partial(_run_compiled, run, layer, index) if is_compiled else partial(run, layer.forward)
    try:
        yield
    finally:
        for layer in wrapped:
            del layer.forward


def _run_compiled(run: Callable[..., Any], layer: nn.Module, index: int, /, *arguments: Any, **options: Any) -> Any:
    attention = options.get("tree_attention")
    # MoE experts and the convolutions of mixers have 3D weights. Their control flow depends on the data.
    is_dense = all(parameter.ndim <= 2 for parameter in layer.parameters())
    if not (is_dense and arguments and isinstance(attention, PathAttention)):
        return run(_forward_layer, layer, *arguments, **options)
    forward, token_count = compile_with_fallback(_forward_layer), int(attention.host_offsets_2R[0, -1])
    options["tree_attention"] = attention.select_layer(index)

    def run_layer(hidden: Tensor, *others: Any) -> Any:
        if torch.is_grad_enabled() and not hidden.requires_grad:  # Else frozen embeddings cause a second compilation.
            hidden = hidden.detach().requires_grad_()
        _mark_token_dimensions([hidden, *others, *options.values()], token_count)
        return forward(layer, hidden, *others, **options)

    return run(run_layer, *arguments)


def _forward_layer(layer: nn.Module, /, *arguments: Any, **options: Any) -> Any:
    return type(layer).forward(layer, *arguments, **options)


def _mark_token_dimensions(values: Sequence[Any], token_count: int) -> None:
    for value in values:
        if type(value) is tuple:
            _mark_token_dimensions(value, token_count)
        elif isinstance(value, Tensor) and token_count in value.shape:
            mark_dynamic(value, value.shape.index(token_count))
