"""The learner's memory: measurement, and the micro-batch size that follows from it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from trainer.learner.learner import Learner

MIN_TOKENS, EFFICIENT_TOKENS, MAX_TOKENS = 2048, 8192, 16384
"""Micro-batch sizes on a GPU. Below the first, checkpointing is faster than a smaller size; the last saturates it."""
_USABLE_FRACTION = 0.9
"""The remainder is for fragmentation and for the temporary tensors of the backward pass."""


class GpuMemory(NamedTuple):
    free_bytes: int
    """Free on the device once the optimizer state exists and torch's cache is empty."""
    activation_bytes: int
    """Needed by a micro-batch of `EFFICIENT_TOKENS` without activation checkpointing."""


def measure_gpu_memory(learner: Learner) -> GpuMemory:
    """Measure without compiling, and empty torch's cache. All ranks must call this, between steps."""
    activation_bytes = int(EFFICIENT_TOKENS * learner.bytes_per_token / _USABLE_FRACTION)
    torch.cuda.empty_cache()
    return GpuMemory(measure_free_bytes(learner), activation_bytes)


def measure_free_bytes(learner: Learner) -> int:
    """Return the GPU memory that `learner` can allocate now, less its optimizer state if that does not exist yet."""
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    limit = min(free_bytes + torch.cuda.memory_reserved(), total_bytes * torch.cuda.get_per_process_memory_fraction())
    state_bytes = 0 if learner.optimizer.state else 2 * sum(master.nbytes for master in learner.master_weights.values())
    return max(0, int(limit) - torch.cuda.memory_allocated() - state_bytes)


def measure_token_capacity(learner: Learner) -> int | None:
    """Return the size of the largest micro-batch that fits without activation checkpointing, or None on a CPU."""
    if learner.context.device == "cpu":
        return None
    return int(_USABLE_FRACTION / learner.bytes_per_token * measure_free_bytes(learner))


def get_default_micro_batch_tokens(token_capacity: int | None) -> int:
    """Return the default for `trainer.micro_batch_tokens`, which leaves some capacity for a shared prompt."""
    return 1024 if token_capacity is None else min(MAX_TOKENS, max(MIN_TOKENS, token_capacity * 7 // 8))


def measure_saved_bytes(run_forward: Callable[[], Tensor]) -> int:
    """Return the size of the distinct storages that autograd saves in `run_forward`, including parameters."""
    sizes: dict[torch.UntypedStorage, int] = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        output = run_forward()
    output.sum().backward()  # FSDP expects a backward pass after each forward pass that has a graph.
    return sum(sizes.values())
