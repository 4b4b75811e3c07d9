"""Choosing the tasks of each step of a mixture: each environment gets its share, from its own shuffled epochs."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, batched, chain, pairwise

from envs.mixture import group_by_label
from envs.tasks import Task
from rollout.types import derive_seed
from trainer.data.task_priorities import TaskPriorities
from trainer.data.task_sampler import TaskSampler
from trainer.state import TaskPosition, TrainState

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def allocate_groups(weights: Sequence[float], group_count: int, step: int) -> list[int]:
    """Divide the `group_count` groups of `step` in proportion to `weights`, by systematic sampling.

    Each count is its exact share rounded up or down. The offset is equidistributed over steps, so no share is biased.
    """
    offset, totals = step * _GOLDEN_RATIO % 1, [0, *accumulate(weights)]
    bounds = [math.floor(total / totals[-1] * group_count + offset) for total in totals]
    return [end - start for start, end in pairwise(bounds)]


class MixtureSampler:
    """A `TaskSampler` for each label. Priorities apply within a label, so they do not change the shares.

    A position is the flattened (label hash, epoch, sort key) of each label's latest task. Labels can therefore be
    added, reordered and reweighted on resume.
    """

    def __init__(
        self, weights: Mapping[str, float], tasks: Sequence[Task], seed: int, state: TrainState, *, is_prioritized: bool
    ) -> None:
        self.priorities, self._step = TaskPriorities(), state.step
        self._positions, ahead = _decode_positions(state.place), list(map(_decode_positions, state.ahead))
        self._samplers: dict[int, TaskSampler] = {}
        self._weights: list[float] = []
        for label, label_tasks in sorted(group_by_label(tasks).items()):
            place = self._positions.get(key := derive_seed(label), TrainState.place)
            label_state = TrainState(place=place, ahead=tuple(entry[key] for entry in ahead if key in entry))
            self._samplers[key] = TaskSampler(label_tasks, seed, label_state, is_prioritized=is_prioritized)
            self._weights.append(weights[label])

    def sample_tasks(self, count: int) -> list[tuple[TaskPosition, Task]]:
        """Return the `count` tasks of the next step, with their positions."""
        self._step += 1
        entries, counts = [], allocate_groups(self._weights, count, self._step)
        for (key, sampler), label_count in zip(self._samplers.items(), counts, strict=True):
            sampler.priorities = self.priorities
            for position, task in sampler.sample_tasks(label_count):
                self._positions[key] = position
                entries.append((_encode_positions(self._positions), task))
        return entries


def _encode_positions(positions: Mapping[int, TaskPosition]) -> TaskPosition:
    return tuple(chain.from_iterable((key, *position) for key, position in sorted(positions.items())))


def _decode_positions(position: TaskPosition) -> dict[int, TaskPosition]:
    return {} if position == TrainState.place else {entry[0]: entry[1:] for entry in batched(position, 3)}
