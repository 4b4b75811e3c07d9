"""Linear layers with weights packed once into oneDNN's layout, instead of at every call."""

import torch
from torch import nn

from rollout.model.torch_internals import can_pack_weights, create_packed_linear

MIN_FLOAT32_ELEMENTS = 2**16
"""For a smaller float32 weight, oneDNN is up to four times slower than MKL, and its kernel cache wastes memory."""


def prepack_linear_layers(module: nn.Module) -> None:
    """Pack the CPU weights of the linear layers of `module`. Call it again whenever they change."""
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu and can_pack_weights(layer.weight.dtype):
            if layer.weight.dtype == torch.float32 and layer.weight.numel() < MIN_FLOAT32_ELEMENTS:
                continue
            layer.forward = create_packed_linear(layer.weight, layer.bias)  # type: ignore[method-assign, assignment]
