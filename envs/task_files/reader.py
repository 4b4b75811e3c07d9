"""Conversion of rows to tasks, with the checks that span files."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from envs.errors import InputError
from envs.task_files.cells import Row, is_blank, normalize_row
from envs.task_files.columns import ColumnMapping, Inference
from envs.task_files.sources import read_source_rows
from envs.tasks import Task

_NATIVE_FORMAT_COLUMNS = {"task_id", "prompt", "gold", "grader"}
_ID_ENCODER = json.JSONEncoder(sort_keys=True, default=str, check_circular=False)


def read_tasks(
    paths: Path | Sequence[Path],
    prepare: Callable[[Task], Task],
    columns: Mapping[str, str] = {},
    requires_prompts: bool = True,
    inference: Inference = "questions",
    keeps_rows: bool = False,
) -> Iterator[Task]:
    """Yield the tasks of `paths`: files, directories or Hub ids. Raise `InputError` with an invalid row's location.

    `prepare` is the environment's check: it raises `ValueError`, or returns the task with only the extras it needs.
    A task without an id is assigned one after `prepare`. `columns` maps field names to the file's column names.
    If `keeps_rows`, each task has its original `row`.
    """
    sources = [paths] if isinstance(paths, Path) else list(dict.fromkeys(paths))
    mapping = ColumnMapping(columns, requires_prompts, inference)
    task_ids: set[str] = set()
    digest_counts: dict[str, int] = {}
    # The first row with (True) and without (False) a gold, or a prompt or extras.
    gold_locations: dict[bool, str] = {}
    content_locations: dict[bool, str] = {}
    file_number, last_file = 0, None
    for path in sources:
        id_locations: dict[str, str] = {}
        conventions = mapping.create_conventions(partial(_read_rows, path, mapping))
        for location, original_row, split in read_source_rows(path, mapping, has_siblings=len(sources) > 1):
            if all(map(is_blank, original_row.values())):
                continue
            try:
                row = normalize_row(original_row)
                if (file := (path, _get_file_name(location))) != last_file:
                    file_number, last_file, id_locations = file_number + 1, file, {}
                    mapping.check_mapped_columns(row)
                task = mapping.build_task(row, conventions, split)
                if (has_gold := task.gold is not None) not in gold_locations:
                    gold_locations[has_gold] = path.name + location
                if len(gold_locations) > 1:
                    raise ValueError(
                        f"there is a gold at {gold_locations[True]} but none at {gold_locations[False]}; "
                        "give every task a gold, or none"
                    )
                # If prompts are optional, a footer such as "Total" would be parsed as a task with only an id.
                has_content = bool(task.prompt) or not all(map(is_blank, task.extra.values()))
                if has_content not in content_locations:
                    content_locations[has_content] = path.name + location
                if len(content_locations) > 1:
                    raise ValueError(
                        f"the row at {content_locations[False]} has only an id, unlike the one at "
                        f"{content_locations[True]}; remove it, or give it a seed"
                    )
                is_native = is_native_row(row, task)
                task = prepare(task)
                mapping.check_prepared_gold(task, conventions)
                task_id = task.task_id or _derive_task_id(task, digest_counts)
                if task_id in id_locations:
                    raise ValueError(f"task_id {task_id!r:.60} is already used at {path.name}{id_locations[task_id]}")
            except ValueError as error:
                raise InputError(f"{path}{location}: {error}") from None
            id_locations[task_id] = location
            while task_id in task_ids:  # Each file or split may number its rows from 0.
                task_id += f"@{file_number}"
            task_ids.add(task_id)
            # Nothing else refers to `task` yet, and `dataclasses.replace` would add a tenth to the loading time.
            object.__setattr__(task, "task_id", task_id)
            object.__setattr__(task, "is_free_text", not is_native)
            object.__setattr__(task, "row", original_row if keeps_rows else None)
            yield task
        if not id_locations:
            raise InputError(f"{path}: contains no tasks")


def is_native_row(row: Row, task: Task) -> bool:
    """Return whether the normalized `row`, whose unprepared task is `task`, is in Quant Desk's format."""
    # `write_tasks` writes these columns for any task, with the default grader unless the task named one.
    return row.keys() >= _NATIVE_FORMAT_COLUMNS and task.grader not in (None, {"type": "exact"})


def _get_file_name(location: str) -> str:
    """Return `location` without its line, row or item number, which leaves the file or split within the source."""
    return location.rpartition(":")[0]


def _read_rows(path: Path, mapping: ColumnMapping) -> Iterator[Row]:
    return (row for _, row, _ in read_source_rows(path, mapping, has_siblings=False))


def _derive_task_id(task: Task, digest_counts: dict[str, int]) -> str:
    """Return a hash of the content of `task`, which is independent of the row's position and of unused columns."""
    content = _ID_ENCODER.encode([task.history, task.prompt, task.gold, task.extra])
    digest = hashlib.sha256(content.encode()).hexdigest()[:16]
    count = digest_counts[digest] = digest_counts.get(digest, 0) + 1
    return digest if count == 1 else f"{digest}-{count}"
