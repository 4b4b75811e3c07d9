"""Loading and validation of safetensors files for the policy. The server imports this at its first update."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from fastapi import HTTPException
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig

from envs.errors import InputError
from envs.support.json_io import parse_json
from rollout.model import lora
from rollout.model.language_model import build_meta_model
from rollout.model.towers import is_tower_tensor
from rollout.settings import PolicySettings

_FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def read_weights(path: Path, allowed_directories: Sequence[Path], policy: PolicySettings) -> dict[str, Tensor]:
    """Return the state dict in `path`, a file or directory of shards inside the resolved `allowed_directories`."""
    tensors: dict[str, Tensor] = {}
    try:
        source = _resolve_allowed_path(path, allowed_directories)
        for file in sorted(source.glob("*.safetensors")) if source.is_dir() else [source]:
            if not (file := _resolve_allowed_path(file, allowed_directories)).is_file():
                raise InputError(f"{file} is not a regular file.")
            shard = load_file(file, backend="pread")  # With mmap, a truncated file would crash this process.
            if duplicates := shard.keys() & tensors.keys():
                raise InputError(f"{min(duplicates)!r:.200} is in more than one file.")
            tensors |= shard
        if policy.lora_rank and (config := source / "adapter_config.json").is_file():
            _check_lora_scale(
                parse_json(_resolve_allowed_path(config, allowed_directories).read_text()), policy.lora_alpha
            )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"The weights cannot be read: {error}") from None
    module = build_meta_model(AutoConfig.from_pretrained(policy.resolve_model_path().model))
    if policy.lora_rank:
        lora.add_adapter(module, policy)
    expected = lora.get_adapter_state(module) if policy.lora_rank else module.state_dict(keep_vars=True)
    tensors = {name: tensor for name, tensor in tensors.items() if not is_tower_tensor(module, name)}
    return _match_state_dict(tensors, expected)


def _resolve_allowed_path(path: Path, allowed_directories: Sequence[Path]) -> Path:
    if not any(map((resolved := path.resolve()).is_relative_to, allowed_directories)):
        raise HTTPException(403, f"{path} resolves outside the directories passed to --allow.")
    return resolved


def _check_lora_scale(config: object, alpha: int) -> None:
    """Check the adapter's `config` against `alpha`, since the tensors do not record the scaling factor."""
    options = config if isinstance(config, dict) else {}
    if options.get("lora_alpha") != alpha or options.get("use_rslora") or options.get("alpha_pattern"):
        raise InputError(f"The adapter needs a lora_alpha of {alpha} (policy.lora_alpha) in all layers, and no rsLoRA.")


def _match_state_dict(tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Validate `tensors` against `expected`. Return tied tensors once, under their first name in `expected`."""
    loaded: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        if (target := expected.get(name)) is None:
            raise InputError(f"The policy has no tensor {name!r:.200}. Expected names like {next(iter(expected))!r}.")
        if tensor.shape != target.shape:
            raise InputError(f"Tensor {name} must have the shape {tuple(target.shape)}, got {tuple(tensor.shape)}.")
        if target.is_floating_point() and tensor.dtype not in _FLOAT_DTYPES:
            raise InputError(f"Tensor {name} must have a float dtype of at least 16 bits, got {tensor.dtype}.")
        if (tied := loaded.setdefault(id(target), tensor)) is not tensor and not tied.equal(tensor.to(tied.dtype)):
            raise InputError(f"Tensor {name} must equal the tensor that it is tied to.")
    if missing_names := [name for name, target in expected.items() if id(target) not in loaded]:
        raise InputError(f"The weights are missing tensor {missing_names[0]}.")
    return {name: loaded.pop(id(target)) for name, target in expected.items() if id(target) in loaded}
