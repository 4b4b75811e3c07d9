"""Host-to-device copies that do not synchronize with the device."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def copy_to_device(array: ArrayLike | Tensor, device: torch.device | str) -> Tensor:
    """Return `array` on `device`. A copy to CUDA uses pinned memory, so it does not wait for the queued kernels."""
    tensor = torch.as_tensor(array)
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
