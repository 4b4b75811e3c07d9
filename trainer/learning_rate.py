"""The default peak learning rate, and the rate of each step."""

import math

from trainer.settings import TrainerSettings


def get_default_learning_rate(parameter_count: int, has_adapter: bool) -> float:
    """Return 5e-5 up to a `parameter_count` of 135M, falling to 1e-6 at about 7B; ten times that if `has_adapter`."""
    return max(1e-6, 5e-5 * (135e6 / max(135e6, parameter_count))) * (10 if has_adapter else 1)


def get_default_sft_learning_rate(parameter_count: int, has_adapter: bool) -> float:
    """Return 1e-4 up to a `parameter_count` of 135M, falling with its square root; ten times that if `has_adapter`."""
    return 1e-4 * math.sqrt(135e6 / max(135e6, parameter_count)) * (10 if has_adapter else 1)


def compute_learning_rate(settings: TrainerSettings, step: int, last_step: int) -> float:
    """Return the rate of `step`, from 1 to `last_step`. It is never 0, so every step's episodes are trained on."""
    peak, warmup_steps = settings.learning_rate, settings.warmup_steps
    assert peak is not None, "resolve_training_defaults sets trainer.learning_rate"
    if step <= warmup_steps:
        return peak * (step / warmup_steps)
    progress = (step - 1 - warmup_steps) / (last_step - warmup_steps)
    return (
        peak
        * {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[settings.schedule]
    )
