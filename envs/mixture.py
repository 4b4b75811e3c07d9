"""The labels of a mixture's tasks. Outside its own environment, a task's id is `label/id`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from envs.errors import InputError
from envs.tasks import Task


def add_label(task: Task, label: str) -> Task:
    return replace(task, label=label, task_id=f"{label}/{task.task_id}") if label else task


def remove_label(task: Task) -> Task:
    """Return `task` as its environment would see it outside a mixture."""
    return replace(task, label="", task_id=task.task_id.removeprefix(f"{task.label}/")) if task.label else task


@dataclass(frozen=True)
class ComponentTasks:
    """A view of the `tasks` that have `label`, without it. It copies nothing, since `tasks` may be on disk."""

    tasks: Iterable[Task]
    label: str

    def __iter__(self) -> Iterator[Task]:
        return (remove_label(task) for task in self.tasks if task.label == self.label)


@contextmanager
def prefix_label(label: str) -> Iterator[None]:
    """Name the table `label` in an `InputError` from the block, unless `label` is empty."""
    try:
        yield
    except InputError as error:
        if not label:
            raise
        raise InputError(f"env.mixture: {label}: {error}") from None


def group_by_label(tasks: Iterable[Task]) -> defaultdict[str, list[Task]]:
    tasks_by_label = defaultdict(list)
    for task in tasks:
        tasks_by_label[task.label].append(task)
    return tasks_by_label
