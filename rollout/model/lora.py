"""A LoRA adapter on a `transformers` model, through peft, with its tensors named as in peft's files."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from envs.errors import InputError
from rollout.settings import PolicySettings

_ADAPTER, _PREFIX = "default", "base_model.model."


def find_target_layers(module: Any, skips_unsupported: bool = True) -> list[str]:
    """Return the names of the linear layers of `module`, other than the output head and MoE experts.

    With `skips_unsupported`, return only those whose adapters every supported version of vLLM applies.
    """
    excluded = {module.get_output_embeddings()}
    for layer in module.modules() if skips_unsupported else ():
        # vLLM 0.32 decodes latent attention with a copy of this weight.
        excluded.add(getattr(layer, "kv_b_proj", None))
        # Where keys are also values (Gemma 4), vLLM 0.32 adapts only the keys.
        if getattr(layer, "v_proj", True) is None:
            excluded.add(getattr(layer, "k_proj", None))
        # vLLM permutes the rows of these weights for its rotary embedding, but not those of their adapters.
        if type(layer).__name__ == "Llama4TextAttention":
            excluded |= {layer.q_proj, layer.k_proj}
    return [name for name, layer in module.named_modules() if type(layer) is nn.Linear and layer not in excluded]


def add_adapter(module: Any, settings: PolicySettings) -> None:
    """Adapt the linear layers of `module` that `find_target_layers` selects. Outputs are initially unchanged."""
    from peft import LoraConfig, inject_adapter_in_model  # A slow import, which only LoRA runs need.

    targets = find_target_layers(module, settings.skips_unsupported_layers)
    config = LoraConfig(r=settings.lora_rank, lora_alpha=settings.lora_alpha, target_modules=targets)
    try:
        inject_adapter_in_model(config, module, _ADAPTER).eval()
    except ValueError as error:
        raise InputError(f"policy.lora_rank: a LoRA adapter cannot be added to {settings.model}: {error}") from error


def find_adapted_layers(module: Any) -> dict[str, Any]:
    """Return the LoRA layers of `module` by name. The result is empty without an adapter."""
    return {name: layer for name, layer in module.named_modules() if hasattr(layer, "lora_A")}


def select_adapter_tensors(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Return the adapter's entries of `tensors`, named as in peft's files."""
    selected = ((name.replace(f".{_ADAPTER}.", "."), tensor) for name, tensor in tensors if ".lora_" in name)
    return {_PREFIX + name: tensor for name, tensor in selected}


def get_adapter_state(module: Any) -> dict[str, Tensor]:
    return select_adapter_tensors(module.named_parameters())


def serialize_adapter(tensors: Mapping[str, Tensor], settings: PolicySettings) -> dict[str, bytes]:
    """Return the files, by name, of a directory from which peft and vLLM load the adapter `tensors`."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": settings.model,
        "r": settings.lora_rank,
        "lora_alpha": settings.lora_alpha,
        # With only the last part of a name, peft would also adapt the layers of a tower.
        "target_modules": sorted({name.removeprefix(_PREFIX).partition(".lora_")[0] for name in tensors}),
    }
    return {
        "adapter_model.safetensors": safetensors.torch.save(dict(tensors), {"format": "pt"}),
        "adapter_config.json": json.dumps(config, indent=2).encode(),
    }


def merge_adapter(state: dict[str, Tensor], settings: PolicySettings) -> dict[str, Tensor]:
    """Return the state dict with the adapter in `state` merged into the base weights. `state` is modified."""
    for name in [name for name in state if name.endswith(".base_layer.weight")]:
        layer = name.removesuffix("base_layer.weight")
        down, up = (state.pop(f"{layer}lora_{side}.{_ADAPTER}.weight").float() for side in "AB")
        scale = settings.lora_alpha / len(down)
        state[name] = torch.addmm(state[name].float(), up, down, alpha=scale).to(state[name].dtype)
    return {name.replace(".base_layer.", "."): tensor for name, tensor in state.items()}


@contextmanager
def disable_adapter(module: Any) -> Iterator[None]:
    adapted = find_adapted_layers(module).values()
    for layer in adapted:
        layer.set_scale(_ADAPTER, 0)
    try:
        yield
    finally:
        for layer in adapted:
            layer.set_scale(_ADAPTER, 1)
