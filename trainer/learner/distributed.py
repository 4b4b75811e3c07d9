"""The learner's process group: FSDP2 sharding and collective operations. A single rank needs neither."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rollout.cluster.rendezvous import StoreAddress, connect_to_store, select_network_interface
from rollout.model.transformers_internals import find_decoder_layers

type ForwardFunction = Callable[[Callable[[], Tensor]], Tensor]
"""Runs a closure inside the forward pass of the FSDP root. It is a collective operation."""


@dataclass(frozen=True)
class DistributedContext:
    device: str = "cpu"
    rank: int = 0
    world_size: int = 1

    def get_shard_slice(self, shape: torch.Size) -> slice:
        """Return this rank's slice of a flattened tensor of `shape`. FSDP splits dimension 0 into equal chunks."""
        row_count, row_size = shape[0] if shape else 1, math.prod(shape[1:])
        rows_per_rank = math.ceil(row_count / self.world_size)
        return slice(*(min(index * rows_per_rank, row_count) * row_size for index in (self.rank, self.rank + 1)))

    def all_gather_scalars(self, *values: float) -> Tensor:
        """Return a float64 matrix with one row for each rank: the `values` that it passed."""
        matrix = torch.zeros(self.world_size, len(values), dtype=torch.float64)
        matrix[self.rank] = torch.tensor(values, dtype=torch.float64)
        if self.world_size > 1:
            dist.all_reduce(matrix := matrix.to(self.device))
        return matrix.cpu()

    def all_gather_shards(self, shard: Tensor, shape: torch.Size) -> Tensor:
        """Return the tensor of `shape` of which each rank passes its `shard`."""
        shard_size = replace(self, rank=0).get_shard_slice(shape).stop
        shards = shard.new_empty(self.world_size, shard_size)
        dist.all_gather(list(shards), nn.functional.pad(shard.flatten(), (0, shard_size - shard.numel())))
        return shards.flatten()[: shape.numel()].view(shape)

    def shard_model(self, module: Any) -> ForwardFunction:
        """Move `module` to the device, sharded over the ranks, which then all-gather one layer at a time."""
        root = _RootModule(module)
        if self.world_size == 1:
            return root.to(self.device)
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = dist.init_device_mesh(self.device, (self.world_size,))
        precision = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        full_shapes = get_full_shapes(module)
        for unit in (*find_decoder_layers(module), root):
            for parameter in filter(full_shapes.__contains__, unit.parameters()):  # `fully_shard` takes full tensors.
                parameter.data = self.all_gather_shards(parameter.data, full_shapes.pop(parameter))
            # Without resharding, weights gathered by a forward-only pass would miss the next update.
            fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        return root


class _RootModule(nn.Module):
    """The FSDP root. The model's backbone and head are called separately, so only this forward pass spans both."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()


def get_full_shapes(module: nn.Module) -> dict[Tensor, torch.Size]:
    """Return the full shape of each parameter of `module` that holds only this rank's rows, until `shard_model`.

    The dictionary is an attribute of `module`, so a deep copy has its own.
    """
    return vars(module).setdefault("full_shapes", {})


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of `tensor`, as a view."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()  # type: ignore[attr-defined]


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` unsharded. This is a collective operation, so all ranks must call it."""
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()  # type: ignore[attr-defined]


def join_process_group(context: DistributedContext, host: str, address: StoreAddress, timeout: float) -> None:
    """Join the process group whose store is at `address`. `host` is this node's address."""
    select_network_interface(host)
    backend, duration = "nccl" if context.device == "cuda" else "gloo", timedelta(seconds=timeout)
    store = connect_to_store(address, timeout)
    dist.init_process_group(backend, store=store, rank=context.rank, world_size=context.world_size, timeout=duration)
