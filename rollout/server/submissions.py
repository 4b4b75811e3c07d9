"""Validation of a submission, and its conversion to group specs."""

import pickle
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fastapi import HTTPException

from envs.errors import InputError
from envs.mixture import add_label, group_by_label, remove_label
from envs.support.json_io import normalize_keys
from envs.task_files.columns import ColumnMapping
from envs.task_files.reader import is_native_row
from envs.tasks import Task
from rollout.server.event_queue import SubmittedGroup
from rollout.server.schemas import Submission
from rollout.settings import RolloutSettings
from rollout.types import GroupSpec, derive_seed


class SubmissionParser:
    def __init__(self, settings: RolloutSettings, tasks: Iterable[Task]) -> None:
        self._settings, self._tasks = settings, {task.task_id: task for task in tasks}
        self._env_specs = {label: env.spec for label, env in settings.env.components.items()}
        self._columns = {
            label: ColumnMapping(spec.settings.columns, spec.tasks_have_prompts, spec.column_inference)
            for label, spec in self._env_specs.items()
        }

    def parse_submission(self, submission: Submission) -> list[SubmittedGroup]:
        items, size = submission.tasks, submission.group_size or self._settings.group_size
        ids = [uuid.uuid4().hex for _ in items] if submission.ids is None else submission.ids
        if not len(items) == len(ids) == len(set(ids)):
            raise InputError(f"ids must have one unique id per task, got {len(ids)} ({len(set(ids))} unique).")
        checks_groups = any(spec.checks_groups_at_start for spec in self._env_specs.values())
        if checks_groups and self._settings.group_size == 1 < size:
            reason = "a server started with group_size 1 does not verify that a group's episodes share their problem"
            raise InputError(f"group_size must be 1, got {size}: {reason}.")
        groups = []
        for index, (group_id, item) in enumerate(zip(ids, items, strict=True)):
            try:
                task = self._get_loaded_task(item) if isinstance(item, str) else self._parse_inline_task(item)
                task_bytes = len(pickle.dumps(task))  # A pickling error in a later RPC would count as a worker failure.
                groups.append(SubmittedGroup(GroupSpec(group_id, task, size), derive_seed(task, size), task_bytes))
            except (ValueError, RecursionError) as error:
                raise InputError(f"tasks.{index}: {error}") from None
        if any(isinstance(item, dict) for item in items):
            for label, tasks in group_by_label(group.spec.task for group in groups).items():
                self._env_specs[label].check_submitted_tasks(list(map(remove_label, tasks)))
        return groups

    def _get_loaded_task(self, task_id: str) -> Task:
        if task_id not in self._tasks:
            raise ValueError(f"the server has no task {task_id!r:.60}")
        return self._tasks[task_id]

    def _parse_inline_task(self, original_row: dict[str, Any]) -> Task:
        original_row = dict(original_row)
        label = "" if "" in self._env_specs else str(original_row.pop("label", ""))
        if not (spec := self._env_specs.get(label)):
            raise ValueError(f"label must be one of {', '.join(self._env_specs)}, got {label!r:.60}")
        if spec.settings.sandbox == "none":
            raise HTTPException(403, "Inline tasks can run commands, so they are rejected when env.sandbox is none.")
        row, columns = normalize_keys(original_row.items()), self._columns[label]
        columns.check_mapped_columns(row)
        conventions = columns.create_conventions(lambda: [row])
        task = columns.build_task(row, conventions)
        task = spec.prepare_task(replace(task, is_free_text=not is_native_row(row, task)))
        columns.check_prepared_gold(task, conventions)
        task = replace(task, row=original_row if spec.keeps_rows else None)
        return add_label(task if task.task_id else replace(task, task_id=f"{derive_seed(task):016x}"), label)
