"""Isolation of tasks that crash their actor, without penalizing the tasks that share it.

One crash is no evidence, since nodes fail too. From its second crash, a task may share an actor with a quarter as many
tasks as at that crash. A task that crashes `_MAX_ISOLATED_CRASHES` times as an actor's only task is quarantined.
"""

import math
from collections import Counter
from collections.abc import Collection

from envs.errors import EpisodeError

_MAX_ISOLATED_CRASHES = 3


class PoisonTaskDetector:
    def __init__(self, role: str) -> None:
        self._role = role
        self._suspect_tasks: set[str] = set()
        self._max_colocated_tasks: dict[str, int] = {}
        self._isolated_crash_counts: Counter[str] = Counter()
        self._quarantine_causes: dict[str, str] = {}

    def can_colocate(self, task_id: str, running_ids: Collection[str]) -> bool:
        """Return whether an actor that is running the tasks `running_ids` may also run `task_id`."""
        if not (limits := self._max_colocated_tasks):
            return True
        colocated = {task_id, *running_ids}
        return task_id in running_ids or len(colocated) <= min(limits.get(id, math.inf) for id in colocated)

    def record_crash(self, task_ids: Collection[str], cause: str) -> bool:
        """Record that an actor failed while running `task_ids`. Return whether that is attributed to one task."""
        for task_id in task_ids:
            if task_id in self._suspect_tasks:
                self._max_colocated_tasks[task_id] = max(1, len(task_ids) // 4)
            self._suspect_tasks.add(task_id)
            self._isolated_crash_counts[task_id] += len(task_ids) == 1
            if self._isolated_crash_counts[task_id] == _MAX_ISOLATED_CRASHES:
                self.clear_suspect(task_id)
                self._quarantine_causes[task_id] = cause
        return len(task_ids) == 1

    def clear_suspect(self, task_id: str) -> None:
        if task_id in self._suspect_tasks:
            self._suspect_tasks.remove(task_id)
            self._max_colocated_tasks.pop(task_id, None)
            del self._isolated_crash_counts[task_id]

    def check_not_quarantined(self, task_id: str) -> None:
        if cause := self._quarantine_causes.get(task_id):
            reason = f"it crashed its {self._role} {_MAX_ISOLATED_CRASHES} times while running alone"
            raise EpisodeError(f"Task {task_id} is quarantined because {reason}: {cause}", retryable=True)
