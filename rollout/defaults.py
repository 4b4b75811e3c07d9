"""The sampling defaults that depend on the model. The fields' own defaults suit a model that runs on two cores."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from envs.support.storage import PathOrUri
from rollout.run.resume import read_stored_values
from rollout.settings import PolicySettings, RolloutSettings

LARGE_MODEL_PARAMETERS = 400_000_000
_TEXT_TOKENS, _REASONING_TOKENS, _PROMPT_TOKENS = 2048, 8192, 8192
_MAX_RESERVED_ATTEMPTS = 3

log = logging.getLogger(__name__)


def resolve_sampling_defaults[Settings: RolloutSettings](settings: Settings, out: PathOrUri) -> Settings:
    """Return `settings` with the sampling defaults of its model, or with the values of the run in `out`."""
    policy = settings.policy
    # The default model is known to be small, and counting imports the model's code, which takes a second.
    if policy.model == PolicySettings().model or policy.is_endpoint or policy.backend == "scripted":
        return settings
    if (parameter_count := count_parameters(policy)) < LARGE_MODEL_PARAMETERS:
        return settings
    defaults = choose_sampling_defaults(settings)
    return apply_defaults(settings, defaults | read_stored_values(out, defaults), parameter_count)


def count_parameters(policy: PolicySettings) -> int:
    """Return the parameter count of `policy.model` and its LoRA adapter, from the config alone.

    The result is 0 for an invalid config, which `build_episode_runner` reports.
    """
    import torch
    from transformers import AutoConfig

    from rollout.model import lora
    from rollout.model.language_model import build_meta_model
    from rollout.model.loading import get_model_directory

    directory = get_model_directory(policy.resolve_model_path().model, with_weights=False)
    with suppress(OSError, ValueError), torch.device("meta"):
        module = build_meta_model(AutoConfig.from_pretrained(directory, trust_remote_code=False))
        if policy.lora_rank:
            lora.add_adapter(module, policy)
        return module.num_parameters()
    return 0


def choose_sampling_defaults(settings: RolloutSettings) -> dict[str, Any]:
    """Return the defaults of a large model by setting name. The token limits fit any that `settings` has set."""
    from rollout.model.loading import open_model

    # These overrides leave the download of the weights, and the log message about LongRoPE, to `build_episode_runner`.
    policy = settings.policy.resolve_model_path().model_copy(update={"backend": "scripted", "max_context": 1})
    renderer, model_context = open_model(policy)
    max_tokens = settings.sampling.max_tokens or (_REASONING_TOKENS if renderer.supports_reasoning else _TEXT_TOKENS)
    attempts = max(env.attempts for env in settings.env.components.values())
    max_context = _PROMPT_TOKENS + min(attempts, _MAX_RESERVED_ATTEMPTS) * max_tokens
    if settings.is_set("policy.max_context"):
        max_context = settings.policy.max_context
    max_context = min(max_context, model_context or max_context)
    return {
        "sampling.temperature": 1.0,
        "sampling.max_tokens": min(max_tokens, max(1, max_context // 2)),
        "policy.max_context": max_context,
    }


def apply_defaults[Settings: RolloutSettings](
    settings: Settings, defaults: Mapping[str, Any], parameter_count: int
) -> Settings:
    """Return `settings` with `defaults` for the names that it has not set. Log them if the model is large."""
    chosen = {name: value for name, value in defaults.items() if value is not None and not settings.is_set(name)}
    if chosen and parameter_count >= LARGE_MODEL_PARAMETERS:
        texts = {name: f"{value:.3g}" if isinstance(value, float) else value for name, value in chosen.items()}
        values = ", ".join(f"{name} = {text}" for name, text in texts.items())
        log.info("Defaults for this run of a %.1fB model: %s", parameter_count / 1e9, values)
    for name, value in chosen.items():
        settings = settings.replace_value(name, value)
    return settings
