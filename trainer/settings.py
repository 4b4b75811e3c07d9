"""The settings of a training run: the rollout settings, and those of the trainer and of evaluation."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from envs.errors import InputError
from envs.support.settings_model import ADJUSTABLE, SettingsSection, validate_url
from envs.task_files.setting import TaskSources
from rollout.settings import RolloutSettings


def is_url(name: str) -> bool:
    return "://" in name


def _validate_teacher(name: str) -> str:
    hint = ". Use the environment variable ROLLOUT_TEACHER_API_KEY"
    example = "http://localhost:8000/v1"
    return validate_url(name, "trainer.teacher", example, "/completions", hint) if is_url(name) else name


class TrainerSettings(SettingsSection):
    groups_per_step: PositiveInt = 4
    """The number of groups, one for each task, in a step's batch. For large models, enough for 256 episodes."""
    learning_rate: Annotated[PositiveFloat | None, ADJUSTABLE] = None
    """AdamW's peak learning rate. By default 5e-5 up to 135M parameters, falling to 1e-6 at 7B; 10x with LoRA."""
    warmup_steps: Annotated[NonNegativeInt, ADJUSTABLE] = 0
    """The number of steps over which the learning rate rises linearly to its peak."""
    schedule: Annotated[Literal["constant", "linear", "cosine"], ADJUSTABLE] = "constant"
    """The learning rate after the warm-up: `constant`, or a `linear` or `cosine` decay towards 0 at `steps`."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1
    """The L2 norm to which the gradient is clipped."""
    loss: Literal["clipped", "cispo", "gspo"] = "clipped"
    """The policy loss: `clipped` (PPO), `cispo` or `gspo`."""
    scale_advantages: bool = True
    """Whether advantages are divided by the standard deviation of their group's rewards."""
    credit: Literal["episode", "attempt"] = "attempt"
    """Credit assignment: `attempt` compares the n-th attempts of a group, and `episode` its episodes' rewards."""
    retry: Literal["never", "always"] | None = None
    """Whether training retries a wrong answer: `always`, or for a small model `never` unless `env.attempts` is set."""
    mask_truncated: bool = False
    """Whether truncated completions are excluded from the loss. Their rewards still count in the group's baseline."""
    focus: Annotated[bool, ADJUSTABLE] = True
    """Prioritized task sampling: tasks with a higher recent reward variance are sampled more often."""
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The probability ratio's lower clip bound is `1 - clip_low`."""
    clip_high: PositiveFloat = 0.2
    """The probability ratio's upper clip bound is `1 + clip_high`."""
    kl_coefficient: NonNegativeFloat = 0
    """The coefficient of the KL penalty against the initial model."""
    teacher: Annotated[Annotated[str, Field(min_length=1), AfterValidator(_validate_teacher)] | None, ADJUSTABLE] = None
    """The model to distill: a Hub id, a directory or a vLLM server's URL. On resume, only its location may change."""
    teacher_weight: Annotated[float, Field(gt=0, le=1)] = 1
    """The weight of the teacher's advantage. The reward's has `1 - teacher_weight`, so at 1 no reward is needed."""
    max_staleness: Annotated[NonNegativeInt | None, ADJUSTABLE] = None
    """A trained episode's maximum age in policy versions. By default 2 on several GPUs, 1 with vLLM on one, else 0."""
    micro_batch_tokens: Annotated[PositiveInt | None, ADJUSTABLE] = None
    """Distinct tokens per micro-batch besides a shared prompt. By default 1024; on a GPU what fits, up to 16384."""
    ranks: Annotated[PositiveInt, ADJUSTABLE] = 1
    """The number of learner processes. Each holds a shard of the model, on one GPU if there are any."""
    recompute: Annotated[bool | None, ADJUSTABLE] = None
    """Activation checkpointing. By default, on for a micro-batch that does not fit, and with several CPU ranks."""
    max_logprob_gap: Annotated[PositiveFloat, ADJUSTABLE] = 0.15
    """The run stops if the mean sampler-learner log-probability difference exceeds this in 3 consecutive steps."""
    patience: Annotated[PositiveInt, ADJUSTABLE] = 20
    """The run stops after this many consecutive steps in which all advantages are zero."""
    checkpoint_every: Annotated[PositiveInt, ADJUSTABLE] = 20
    """The number of steps between checkpoints."""
    keep_checkpoints: Annotated[PositiveInt, ADJUSTABLE] = 1
    """The number of most recent checkpoints to keep. Above 1, each also contains its `model/`."""

    @property
    def uses_reward(self) -> bool:
        return self.teacher is None or self.teacher_weight < 1


class EvalSettings(SettingsSection):
    tasks: TaskSources = Field(default=[])
    """Held-out tasks. By default, those of `env.tasks` whose split is `test` or `validation`, if it has others too."""
    every: Annotated[PositiveInt, ADJUSTABLE] = 20
    """The number of steps between held-out evaluations. One also runs before the first step and after the last."""
    group_size: Annotated[PositiveInt, ADJUSTABLE] = 4
    """The number of episodes per held-out task."""
    temperature: Annotated[Annotated[float, Field(ge=0, le=2)] | None, ADJUSTABLE] = None
    """The temperature of evaluations during training. 0 is greedy decoding. By default, `sampling.temperature`."""


class TrainSettings(RolloutSettings):
    DEFAULT_ACTION_MAX_TOKENS: ClassVar[int] = 24

    group_size: PositiveInt = 12
    """The number of episodes per task. 24 if `trainer.retry` is `never`; 8 for large models and in other commands."""
    steps: Annotated[PositiveInt, ADJUSTABLE] = 54
    """The step at which training ends. 500 for large models."""
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], ADJUSTABLE] = Field(default=[])
    """The experiment trackers that also receive the metrics: `tensorboard`, `wandb`, or both."""
    trainer: TrainerSettings = TrainerSettings()
    eval: EvalSettings = EvalSettings()

    def check_trainable(self) -> None:
        """Raise `InputError` for settings that are valid for collection but not for training."""
        sampling = self.sampling
        if self.policy.backend == "scripted" or self.policy.is_endpoint:
            received = "an endpoint (policy.base_url)" if self.policy.is_endpoint else "policy.backend scripted"
            raise InputError(
                f"Completions from {received} cannot be trained on, since it accepts no weight updates. "
                "Use policy.backend embedded or vllm, or run `collect`."
            )
        if not any(self.env.weights.values()):
            raise InputError("env.mixture needs a table with a weight above 0 to train on, but every weight is 0.")
        if self.trainer.teacher is None and (weight := self.trainer.teacher_weight) < 1:
            raise InputError(f"trainer.teacher_weight is {weight:g}, but trainer.teacher is not set.")
        if self.group_size < 2 and self.trainer.uses_reward:
            raise InputError(
                f"group_size must be at least 2 to compute group-relative advantages, got {self.group_size}."
            )
        if sampling.temperature < 0.01:
            raise InputError(
                "sampling.temperature must be at least 0.01 in training, so that a group's episodes differ, "
                f"got {sampling.temperature:g}."
            )
        if sampling.top_p < 1 or sampling.top_k is not None:
            received = f"sampling.top_p {sampling.top_p}" if sampling.top_p < 1 else f"sampling.top_k {sampling.top_k}"
            raise InputError(
                f"{received} cannot be used in training: the learner's log-probabilities would differ from the "
                "sampler's. Leave sampling.top_p at 1 and sampling.top_k unset."
            )
