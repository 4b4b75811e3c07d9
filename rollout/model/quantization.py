"""Detection of quantized checkpoints, which only vLLM can sample from and which cannot be trained or updated."""

import json
from pathlib import Path

from safetensors import safe_open

from envs.errors import InputError
from rollout.model.loading import locate_checkpoint

_DEQUANTIZING_CONFIGS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
_UNQUANTIZED_DTYPES = {"F64", "F32", "F16", "BF16"}


def find_quantization(directory: Path) -> str | None:
    """Return the quantization method in `directory`'s config, else the dtype of a quantized weight, else None."""
    config = json.loads((directory / "config.json").read_bytes())
    for section in (config, config.get("text_config") or {}):
        if declared := section.get("quantization_config") or section.get("compression_config"):
            return str(declared.get("quant_method", "an unnamed method"))
    # ModelOpt and early GPTQ and AWQ checkpoints declare the method in a separate file.
    for path in sorted(directory.glob("*.safetensors")):
        with safe_open(path, "np") as file:
            dtypes = {file.get_slice(name).get_dtype() for name in file.keys() if name.endswith("weight")}  # noqa: SIM118
        if quantized := dtypes - _UNQUANTIZED_DTYPES:
            return f"{min(quantized)} weights"
    return None


def require_unquantized(model: str, operation: str) -> None:
    """Raise `InputError` if the checkpoint `model` is quantized. `operation` is the subject of the message."""
    if method := find_quantization(locate_checkpoint(model)):
        raise create_quantization_error(model, method, operation)


def create_quantization_error(model: str, method: str, operation: str) -> InputError:
    conversion = ""
    if config_class := _DEQUANTIZING_CONFIGS.get(method):
        conversion = (
            f"To write one, load the model in transformers with quantization_config={config_class}(dequantize=True) "
            "and save it, as in docs/models.md. "
        )
    return InputError(
        f"policy.model: {model} is quantized ({method}), but {operation} requires unquantized weights. "
        f"Use a bfloat16 checkpoint of the model. {conversion}"
        "A quantized one can only be sampled, with policy.backend vllm."
    )
