"""Prioritized task sampling (`trainer.focus`): a task is kept in proportion to its recent reward variance."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self

from envs.support.storage import Location, report_corruption, write_json
from envs.tasks import Task
from trainer.advantages import GroupAdvantages

MIN_KEEP_PROBABILITY = 0.1
"""A task without variance is still sampled at this rate, since the policy may improve enough to learn from it."""
_TASK_DECAY, _FAMILY_DECAY = 0.75, 0.9
_FILE_NAME = "focus.json"

type DecayedSums = dict[str, tuple[float, float]]
"""For each key, the exponentially decayed sum of its variances, and the sum of their weights."""


@dataclass
class TaskPriorities:
    """A family is the tasks of one label, domain and difficulty. Its mean variance is the prior for its tasks."""

    tasks: DecayedSums = field(default_factory=dict)
    families: DecayedSums = field(default_factory=dict)

    @classmethod
    def from_checkpoint(cls, directory: Location) -> Self:
        """Read the priorities in the checkpoint `directory`. They are empty if it has none."""
        with report_corruption(path := directory / _FILE_NAME):
            return cls(**json.loads(path.read_bytes())) if path.exists() else cls()

    def write_checkpoint(self, directory: Location) -> None:
        write_json(directory / _FILE_NAME, vars(self))

    def record_groups(self, results: Iterable[GroupAdvantages]) -> None:
        for result in results:
            _add_variance(self.tasks, result.group.task.task_id, result.reward_variance, _TASK_DECAY)
            _add_variance(self.families, _get_family(result.group.task), result.reward_variance, _FAMILY_DECAY)

    def build_keep_probability(self, label: str = "") -> Callable[[Task], float]:
        """Return a function from a task with `label` to its expected variance over that of the label's best family."""
        families = {key: sums for key, sums in self.families.items() if not label or key.startswith(f"{label}/")}
        if not any(total for total, _ in families.values()):
            return lambda _: 1
        totals, weights = zip(*families.values(), strict=True)
        overall_mean = sum(totals) / sum(weights)
        highest = max(_estimate_variance(self.families, key, overall_mean) for key in families)

        def get_keep_probability(task: Task) -> float:
            prior = _estimate_variance(self.families, _get_family(task), overall_mean)
            return max(MIN_KEEP_PROBABILITY, _estimate_variance(self.tasks, task.task_id, prior) / highest)

        return get_keep_probability


def _add_variance(sums: DecayedSums, key: str, variance: float, decay: float) -> None:
    total, weight = sums.get(key, (0, 0))
    sums[key] = total * decay + variance, weight * decay + 1


def _estimate_variance(sums: DecayedSums, key: str, prior: float) -> float:
    """Return the weighted mean variance of `key`, in which `prior` counts as one group."""
    total, weight = sums.get(key, (0, 0))
    return (total + prior) / (weight + 1)


def _get_family(task: Task) -> str:
    return f"{task.label}/" * bool(task.label) + f"{task.domain}/{task.difficulty}"
