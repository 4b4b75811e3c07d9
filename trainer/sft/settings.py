"""The settings of supervised fine-tuning. They extend those of training, which the learner and the run read."""

from operator import attrgetter
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from envs.support.settings_model import ADJUSTABLE
from envs.task_files.setting import TaskSources
from trainer.settings import EvalSettings, TrainerSettings, TrainSettings

APPLICABLE_SETTINGS = (
    *("data", "epochs", "steps", "batch_size", "skip_invalid", "min_reward", "best", "all_steps"),
    *("seed", "trackers", "node_timeout", "eval.data", "eval.fraction", "eval.every"),
    *(f"policy.{name}" for name in ("model", "dtype", "lora_rank", "lora_alpha", "max_context", "template_args")),
    *(f"trainer.{name}" for name in ("learning_rate", "warmup_steps", "schedule", "weight_decay", "max_grad_norm")),
    *(f"trainer.{name}" for name in ("micro_batch_tokens", "ranks", "recompute")),
    *(f"trainer.{name}" for name in ("checkpoint_every", "keep_checkpoints")),
)
"""The settings that affect fine-tuning. It ignores the others."""
DERIVED = "derived"
"""The marker of a setting whose declared default is a placeholder, which `resolve_schedule` replaces."""


class SftTrainerSettings(TrainerSettings):
    learning_rate: Annotated[PositiveFloat | None, ADJUSTABLE] = None
    """AdamW's peak learning rate. By default 1e-4 up to 135M parameters, falling to 1.4e-5 at 7B; 10x with LoRA."""
    warmup_steps: Annotated[NonNegativeInt, ADJUSTABLE, DERIVED] = 0
    """The number of steps over which the learning rate rises linearly to its peak. By default, 5% of `steps`."""
    schedule: Annotated[Literal["constant", "linear", "cosine"], ADJUSTABLE] = "linear"
    """The learning rate after the warm-up: `constant`, or a `linear` or `cosine` decay towards 0 at `steps`."""
    micro_batch_tokens: Annotated[PositiveInt | None, ADJUSTABLE] = None
    """Distinct tokens per micro-batch besides a shared prompt. By default 1024 or 2048; on a GPU what fits."""
    checkpoint_every: Annotated[PositiveInt, ADJUSTABLE, DERIVED] = 20
    """The number of steps between checkpoints. By default, a tenth of `steps`, from 20 to 200."""


class SftEvalSettings(EvalSettings):
    data: TaskSources = Field(default=[])
    """Held-out conversations. By default, those of `data` with a held-out split, or else `eval.fraction` of it."""
    fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The fraction of the prompts in `data` to hold out. By default 0.05, and at most 200 prompts."""
    every: Annotated[PositiveInt, ADJUSTABLE, DERIVED] = 20
    """The number of steps between held-out evaluations. By default, a tenth of `steps`, and at least 20."""


class SftSettings(TrainSettings):
    data: TaskSources = Field(default=[])
    """The conversations: a file, a run's directory or URI, or a Hub dataset id. May be repeated."""
    epochs: Annotated[PositiveFloat | None, ADJUSTABLE] = None
    """The number of passes over the data. By default 3, or 2 from 5,000 conversations, or 1 from 50,000."""
    steps: Annotated[PositiveInt, ADJUSTABLE, DERIVED] = 1
    """The step at which training ends. By default, `epochs` determines it."""
    batch_size: PositiveInt | None = None
    """Conversations per step. By default 1/32 of the data, from 8 up to 16, or up to 128 for large models."""
    skip_invalid: bool = False
    """Whether invalid conversations, and those longer than `policy.max_context`, are skipped instead of an error."""
    min_reward: float | None = None
    """From a run, use only episodes with at least this reward. By default, a graded episode must be correct."""
    best: bool = False
    """From a run, use only the best episode of each task."""
    all_steps: bool = False
    """From a run of OpenEnv or a custom class, use every valid step. By default, only the highest-scoring step."""
    trainer: SftTrainerSettings = SftTrainerSettings()
    eval: SftEvalSettings = SftEvalSettings()

    def select_applicable(self) -> Self:
        """Return only the `APPLICABLE_SETTINGS` that are set, with a temperature that leaves the logits unscaled."""
        selected = type(self)().replace_value("sampling.temperature", 1.0)
        for name in filter(self.is_set, APPLICABLE_SETTINGS):
            selected = selected.replace_value(name, attrgetter(name)(self))
        return selected
