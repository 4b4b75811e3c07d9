"""Validation of the policy settings and the API key, before any actor starts."""

import dataclasses
import importlib.util
import os
import re

from envs.errors import InputError
from envs.support.settings_model import suggest_name
from rollout.settings import PolicySettings

_ENDPOINT_SETTINGS = ("base_url", "reasoning_effort", "extra_body", "input_price", "output_price", "max_cost")
_RESERVED_ENGINE_ARGUMENTS = {
    "model": "set policy.model",
    "dtype": "set policy.dtype",
    "max_model_len": "set policy.max_context",
    "tensor_parallel_size": "set policy.tensor_parallel_size",
    "data_parallel_size": "set policy.replicas",
    "pipeline_parallel_size": "a replica is sharded by policy.tensor_parallel_size only",
    "distributed_executor_backend": "a replica runs on the GPUs assigned to its actor",
    "logprobs_mode": "training needs the log-probabilities of the sampling distribution",
    "generation_config": "only the sampling settings apply",
    "worker_extension_cls": "weight updates use it",
    "enable_lora": "set policy.lora_rank",
    "max_lora_rank": "set policy.lora_rank",
    "skip_tokenizer_init": "the engine receives only token ids",
}


def read_api_key(settings: PolicySettings) -> str:
    """Return the endpoint's API key, or "". Pass it to an actor as an argument: Ray logs an actor's environment."""
    if not (settings.is_endpoint and (name := settings.api_key_variable)):
        return ""
    key = os.environ.get(name, "").strip()
    if not key and settings.api_key_env:
        raise InputError(f"policy.api_key_env: the environment variable {name} is not set.")
    if not re.fullmatch("[!-~]*", key):
        raise InputError(f"The API key in {name} must contain only printable ASCII characters and no whitespace.")
    return key


def validate_endpoint_settings(settings: PolicySettings) -> None:
    if settings.base_url is None:
        raise InputError("The openai backend needs policy.base_url, such as http://localhost:8000/v1.")
    if (settings.input_price is None) != (settings.output_price is None):
        prices = f"{settings.input_price} and {settings.output_price}"
        raise InputError(f"Set both policy.input_price and policy.output_price, or neither; got {prices}.")
    if (settings.replicas or 1) > 1:
        raise InputError(
            f"policy.replicas must be 1 for an endpoint, because one client enforces its limits; got "
            f"{settings.replicas}. For more concurrent requests, set policy.max_requests."
        )
    for name in sorted(settings.extra_body.keys() & {"model", "messages", "tools", "stream", "n"}):
        raise InputError(f"policy.extra_body.{name} cannot be set: the client controls this field.")


def validate_local_settings(settings: PolicySettings, *, has_judge: bool = False) -> None:
    """Raise InputError if `settings` are invalid for a backend other than `openai`."""
    for name in _ENDPOINT_SETTINGS:
        if getattr(settings, name) not in (None, {}) and not (has_judge and name == "max_cost"):
            raise InputError(f"policy.{name} is a setting of the openai backend, not of {settings.backend}.")
    has_vllm = importlib.util.find_spec("vllm") is not None
    if settings.backend == "vllm" and not has_vllm:
        raise InputError("policy.backend is vllm, but vLLM is not installed. Install this package's `vllm` extra.")
    may_use_vllm = has_vllm and settings.backend in ("auto", "vllm")
    if (size := settings.tensor_parallel_size) > 1 and not may_use_vllm:
        raise InputError(f"policy.tensor_parallel_size above 1 needs the vllm backend, got {size}.")
    for name in sorted(settings.vllm.keys() & _RESERVED_ENGINE_ARGUMENTS.keys()):
        raise InputError(f"policy.vllm.{name} cannot be set: {_RESERVED_ENGINE_ARGUMENTS[name]}.")
    if settings.vllm and may_use_vllm:
        from vllm import AsyncEngineArgs

        valid_names = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
        for name in sorted(settings.vllm.keys() - valid_names):
            raise InputError(f"policy.vllm.{name} is not an engine argument of vLLM.{suggest_name(name, valid_names)}")


def validate_quantization(settings: PolicySettings, *, is_training: bool) -> None:
    """Raise InputError if `settings.model` is quantized and the learner or the embedded engine must load it."""
    from rollout.model.quantization import require_unquantized

    if is_training:
        require_unquantized(settings.model, "training")
    elif settings.backend == "embedded" or (settings.backend == "auto" and not importlib.util.find_spec("vllm")):
        require_unquantized(settings.model, "the embedded engine")
