"""The tensors of a model that a weight update must contain."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def get_untied_state_dict(module: Any) -> dict[str, Tensor]:
    """Return the state dict of `module`, with a tied tensor under its first name only."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def get_tensor_shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
