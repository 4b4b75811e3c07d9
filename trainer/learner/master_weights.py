"""The float32 master copy of a model's trained parameters."""

from typing import Any

import torch
from torch import Tensor

from trainer.learner.distributed import DistributedContext, get_full_shapes


def create_master_weights(module: Any, dtype: torch.dtype, context: DistributedContext) -> dict[str, Tensor]:
    """Convert `module` to `dtype`, and return this rank's flattened float32 shard of each trained parameter."""
    master_weights = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            shard = parameter.detach().flatten()
            if parameter not in get_full_shapes(module):
                shard = shard[context.get_shard_slice(parameter.shape)]
            can_reuse_memory = shard.numel() == parameter.numel() and parameter.dtype != dtype
            master_weights[name] = shard.to(context.device, torch.float32, copy=not can_reuse_memory)
        parameter.data = parameter.data.to(dtype)
    module.config.dtype = dtype
    return master_weights
