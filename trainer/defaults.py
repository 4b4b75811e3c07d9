"""The training defaults that depend on the model or on the run that is resumed."""

import math
from collections.abc import Sequence
from typing import Any

from envs.support.storage import PathOrUri
from envs.tasks import Task
from rollout.defaults import LARGE_MODEL_PARAMETERS, apply_defaults, choose_sampling_defaults, count_parameters
from rollout.run.resume import read_resumed_manifest, read_stored_values
from trainer.learning_rate import get_default_learning_rate
from trainer.settings import TrainSettings

_GROUP_SIZE, _EPISODES_PER_STEP, _STEPS = 8, 256, 500
_LEARNING_RATE = "trainer.learning_rate"
_SINGLE_ATTEMPT_GROUP_SIZE = 24
_RETRY_SETTINGS = ("trainer.retry", "group_size")
_PERSISTENT_SETTINGS = ("trainer.warmup_steps", "trainer.schedule", "trainer.keep_checkpoints", "eval.temperature")
"""Adjustable settings that a resumed run keeps: a reset would change its updates, or delete checkpoints or `best/`."""


def resolve_training_defaults(settings: TrainSettings, out: PathOrUri, tasks: Sequence[Task] = ()) -> TrainSettings:
    """Return `settings` with the defaults for its model and training `tasks`, or the values of the run in `out`."""
    parameter_count = count_parameters(settings.policy)
    defaults: dict[str, Any] = {}
    if parameter_count >= LARGE_MODEL_PARAMETERS:
        group_size = settings.group_size if settings.is_set("group_size") else _GROUP_SIZE
        groups_per_step = math.ceil(_EPISODES_PER_STEP / group_size)
        defaults = {"steps": _STEPS, "group_size": group_size, "trainer.groups_per_step": groups_per_step}
        defaults |= choose_sampling_defaults(settings)
    if settings.trainer.teacher:  # Only at 1 do the teacher's advantages vanish for a policy that equals it.
        defaults["sampling.temperature"] = 1.0
    if not read_resumed_manifest(out):  # A run of an earlier release continues with all retries.
        defaults |= _choose_retry_defaults(settings, tasks, is_large=parameter_count >= LARGE_MODEL_PARAMETERS)
    defaults |= read_stored_values(out, [*defaults, _LEARNING_RATE, *_RETRY_SETTINGS, *_PERSISTENT_SETTINGS])
    if not defaults.get(_LEARNING_RATE):  # An earlier release stored null for the default.
        defaults[_LEARNING_RATE] = get_default_learning_rate(parameter_count, bool(settings.policy.lora_rank))
    return apply_defaults(settings, defaults, parameter_count)


def _choose_retry_defaults(settings: TrainSettings, tasks: Sequence[Task], *, is_large: bool) -> dict[str, Any]:
    """Return the defaults of `_RETRY_SETTINGS`. The tokens that retries no longer cost go to more first attempts."""
    trainer, labels = settings.trainer, settings.env.stateless_attempt_labels
    if not (labels and trainer.credit == "attempt" and trainer.uses_reward):
        return {}
    components = settings.env.components
    has_attempts_set = any(components[label].is_set("attempts") for label in labels)
    retry = trainer.retry or ("always" if is_large or has_attempts_set else "never")
    defaults: dict[str, Any] = {"trainer.retry": retry}
    # A task that only `env.rewards` scores has one attempt.
    can_retry = all(task.gold is not None or components[task.label].grader for task in tasks)
    if retry == "never" and not is_large and labels == components.keys() and can_retry:
        defaults["group_size"] = _SINGLE_ATTEMPT_GROUP_SIZE
    return defaults
