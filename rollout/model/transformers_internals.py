"""Every use of private names of `transformers`. `test_transformers_internals.py` checks that each still works."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from envs.support.attributes import replace_attributes


def find_decoder_layers(module: Any) -> list[nn.Module]:
    names = set(module._no_split_modules or ())
    # FSDP replaces a layer's class with a subclass of another name.
    return [layer for layer in module.modules() if names & {base.__name__ for base in type(layer).__mro__}]


def get_attention_implementation(config: Any) -> str:
    return config._attn_implementation


def override_attention_implementation(config: Any, name: str) -> AbstractContextManager[None]:
    """Set `name` temporarily, even for a model with custom attention code, which `set_attn_implementation` rejects."""
    return replace_attributes(config, _attn_implementation=name)


def convert_to_checkpoint_layout(module: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the state dict `tensors` of `module` with the names and shapes that `save_pretrained` would write."""
    from transformers.core_model_loading import revert_weight_conversion  # Slow for an importer that loads no model.

    return revert_weight_conversion(module, tensors)


@contextmanager
def load_without_dispatch() -> Iterator[None]:
    """Make the `device_map` of `from_pretrained` only select each tensor's device. One mapped to "meta" is not read.

    By default, it also adds offloading hooks, converts dtypes on the host, and reserves the model's size on a GPU as
    one block, which cannot be released in part.
    """
    from transformers import core_model_loading, modeling_utils  # Slow for an importer that loads no model.

    def copy_tensor(tensor: Any, device: Any = None, dtype: Any = None) -> Tensor:
        if device == "meta" and hasattr(tensor, "get_shape"):  # Indexing a safetensors slice causes a read-ahead.
            return torch.empty(tensor.get_shape(), dtype=dtype, device=device)
        return tensor[...].to(device=device).to(dtype=dtype)

    with (
        replace_attributes(modeling_utils, accelerate_dispatch=lambda *_: None),
        replace_attributes(modeling_utils, caching_allocator_warmup=lambda *_: None),
        replace_attributes(core_model_loading, _materialize_copy=copy_tensor),
    ):
        yield
