"""The fine-tuning defaults that depend on the model, on the size of the data, or on the run that is resumed."""

import math
from typing import Any

from envs.support.storage import PathOrUri
from rollout.defaults import LARGE_MODEL_PARAMETERS, apply_defaults
from rollout.run.resume import read_stored_values
from trainer.learning_rate import get_default_sft_learning_rate
from trainer.sft.settings import SftSettings

_MIN_BATCH_SIZE, _SMALL_MODEL_BATCH_SIZE, _LARGE_MODEL_BATCH_SIZE = 8, 16, 128
_STEPS_PER_EPOCH = 32
_LARGE_MODEL_CONTEXT = 32768
_CPU_MICRO_BATCH_TOKENS = 2048


def resolve_max_context(settings: SftSettings, parameter_count: int, model_context: int | None) -> SftSettings:
    """Return `settings` with the default `policy.max_context`, and with none above `model_context`."""
    max_context = settings.policy.max_context
    if parameter_count >= LARGE_MODEL_PARAMETERS and not settings.is_set("policy.max_context"):
        max_context = _LARGE_MODEL_CONTEXT
    return settings.replace_value("policy.max_context", min(max_context, model_context or max_context))


def resolve_micro_batch(settings: SftSettings, parameter_count: int, *, has_gpus: bool) -> SftSettings:
    """Double a small model's micro-batch on a CPU, where no policy needs memory. Each recomputes the shared prefix."""
    if has_gpus or parameter_count >= LARGE_MODEL_PARAMETERS:
        return settings
    return apply_defaults(settings, {"trainer.micro_batch_tokens": _CPU_MICRO_BATCH_TOKENS}, 0)


def resolve_schedule(settings: SftSettings, out: PathOrUri, parameter_count: int, example_count: int) -> SftSettings:
    """Return `settings` with a batch size, `steps` and a learning rate schedule: the defaults, or those of `out`."""

    def apply_stored(settings: SftSettings, defaults: dict[str, Any], *other_names: str) -> SftSettings:
        return apply_defaults(settings, defaults | read_stored_values(out, [*defaults, *other_names]), 0)

    is_large = parameter_count >= LARGE_MODEL_PARAMETERS
    max_batch_size = _LARGE_MODEL_BATCH_SIZE if is_large else _SMALL_MODEL_BATCH_SIZE
    batch_size = min(max_batch_size, max(_MIN_BATCH_SIZE, example_count // _STEPS_PER_EPOCH))
    settings = apply_stored(settings, {"batch_size": batch_size})
    epochs = settings.epochs or (3 if example_count < 5_000 else 2 if example_count < 50_000 else 1)
    steps = {"steps": math.ceil(epochs * math.ceil(example_count / (settings.batch_size or batch_size)))}
    settings = apply_defaults(settings, steps, 0) if settings.epochs else apply_stored(settings, steps)
    interval = max(20, math.ceil(settings.steps / 10))
    defaults = {
        "trainer.learning_rate": get_default_sft_learning_rate(parameter_count, bool(settings.policy.lora_rank)),
        "trainer.warmup_steps": settings.steps // 20,
        "trainer.checkpoint_every": min(interval, 200),
        "eval.every": interval,
    }
    return apply_stored(settings, defaults, "trainer.schedule", "trainer.keep_checkpoints")
