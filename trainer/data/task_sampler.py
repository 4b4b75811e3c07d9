"""Choosing the tasks of each step: a new shuffle in each epoch, filtered by the tasks' priorities."""

import itertools
from collections.abc import Iterator, Sequence

from envs.tasks import Task
from rollout.types import derive_seed
from trainer.data.task_priorities import TaskPriorities
from trainer.state import TaskPosition, TrainState


def iterate_shuffled_tasks(
    tasks: Sequence[Task], seed: int, after: TaskPosition
) -> Iterator[tuple[TaskPosition, Task]]:
    """Yield `tasks` with their positions, epoch after epoch, from the first position beyond `after`."""
    for epoch in itertools.count(after[0]):
        tasks_by_position = {(epoch, derive_seed(seed, epoch, task.task_id)): task for task in tasks}
        for position in sorted(tasks_by_position):
            if position > after:
                yield position, tasks_by_position[position]


class TaskSampler:
    def __init__(self, tasks: Sequence[Task], seed: int, state: TrainState, *, is_prioritized: bool) -> None:
        """Continue after `state`. The tasks that it had already chosen are kept, so their stored groups stay valid."""
        self.priorities = TaskPriorities()
        self._seed, self._is_prioritized, self._label = seed, is_prioritized, tasks[0].label
        self._chosen_positions, self._last_chosen = set(state.ahead), max(state.ahead, default=state.place)
        self._shuffled_tasks = iterate_shuffled_tasks(tasks, seed, state.place)

    def sample_tasks(self, count: int) -> list[tuple[TaskPosition, Task]]:
        """Return the next `count` tasks that pass the priority filter, with their positions."""
        priorities = self.priorities if self._is_prioritized else TaskPriorities()
        get_keep_probability = priorities.build_keep_probability(self._label)

        def is_kept(position: TaskPosition, task: Task) -> bool:
            if position <= self._last_chosen:
                return position in self._chosen_positions
            return derive_seed(self._seed, position) < 2**63 * get_keep_probability(task)

        return list(itertools.islice((entry for entry in self._shuffled_tasks if is_kept(*entry)), count))
