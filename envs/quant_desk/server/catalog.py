"""The served tasks, and their lookup by id, split, index or seed."""

import random
from collections.abc import Iterable

from envs.errors import InputError
from envs.quant_desk.server.schemas import TaskEntry, TaskSelector
from envs.tasks import Task, is_held_out


class RequestError(Exception):
    """A well-formed request that cannot be executed."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class TaskCatalog:
    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = list(tasks)
        if not self._tasks:
            raise InputError("There are no tasks to serve.")
        self._tasks_by_id = {task.task_id: task for task in self._tasks}
        self.splits: dict[str, list[Task]] = {}
        for task in self._tasks:
            if task.gold is None:
                raise InputError(
                    f"Task {task.task_id!r:.60} has no gold, so its answers would have no reward. "
                    "Add a gold to every task, or set --env.columns.gold to the name of the column."
                )
            self.splits.setdefault(task.split, []).append(task)
        self._default_tasks = [task for task in self._tasks if not is_held_out(task.split)] or self._tasks
        """The tasks for a reset with no `split`. A trainer that sends only seeds must not get held-out tasks."""

    def get_split(self, name: str | None) -> list[Task]:
        """Return the tasks of the split `name`, or all tasks if it is None."""
        if name is None:
            return self._tasks
        if name not in self.splits:
            raise RequestError(f"There is no split {name!r:.60}. The splits are {list(self.splits)!r:.200}.", 404)
        return self.splits[name]

    def get_task(self, split: str | None, index: int) -> Task:
        tasks = self.get_split(split)
        if not 0 <= index < len(tasks):
            raise RequestError(f"index must be from 0 to {len(tasks) - 1}, got {index!r:.60}.")
        return tasks[index]

    def select_task(self, selector: TaskSelector) -> Task:
        if selector.task_id is not None:
            if selector.task_id not in self._tasks_by_id:
                raise RequestError(f"There is no task {selector.task_id!r:.60}.", 404)
            return self._tasks_by_id[selector.task_id]
        if selector.index is not None:
            return self.get_task(selector.split, selector.index)
        tasks = self._default_tasks if selector.split is None else self.get_split(selector.split)
        return random.choice(tasks) if selector.seed is None else tasks[selector.seed % len(tasks)]


def format_prompt(task: Task) -> str:
    """Return the prompt of `task`, or its transcript if it is a conversation, since an observation is one string."""
    if not task.history:
        return task.prompt
    return "\n\n".join(f"{message.role}: {message.content}" for message in task.build_prompt_messages(""))


def build_task_entry(task: Task) -> TaskEntry:
    return TaskEntry(
        task_id=task.task_id,
        split=task.split,
        domain=task.domain,
        difficulty=task.difficulty,
        prompt=format_prompt(task),
    )
