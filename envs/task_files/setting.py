"""The type of the settings that name tasks."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

from envs.support.settings_model import ADJUSTABLE
from envs.tasks import Task

DATA_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
"""The suffixes that are read in a directory, where .json and .txt files are often metadata or licences."""
FILE_SUFFIXES = (*DATA_SUFFIXES, ".json", ".txt", ".md", ".xlsx", ".xls", ".gz", ".zip", ".arrow")

_PATH_SYNTAX = re.compile(r"[\w.:@<>-]*|[~./].*|[\w .:@-]+/[\w ./:@=-]*")


class MemorySource(Path):
    """A list of tasks or a dataset, under a pseudo-path such as `<list>`. JSON and pickles have only that path."""

    data: Any = None

    @classmethod
    def from_data(cls, data: Any) -> Self:
        source = cls(f"<{type(data).__name__}>")
        source.data = data
        return source

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MemorySource) and self.data is other.data

    __hash__ = Path.__hash__

    def __deepcopy__(self, memo: object) -> Self:
        return self


def parse_task_sources(value: Any) -> list[Any]:
    """Return the sources in `value`: a path, a dataset, a list of those, or a list of tasks, rows or prompts."""
    if not isinstance(value, list | tuple):
        return [] if value is None else [_parse_source(value)]
    if any(isinstance(item, Task | Mapping) and not _is_dataset(item) for item in value) or _are_prompts(value):
        return [MemorySource.from_data(list(value))]
    return list(map(_parse_source, value))


def _parse_source(value: Any) -> Any:
    return MemorySource.from_data(value) if _is_dataset(value) else value


def _is_dataset(value: object) -> bool:
    datasets = sys.modules.get("datasets")  # The import takes seconds, and precedes the creation of any dataset.
    return datasets is not None and isinstance(value, datasets.Dataset | datasets.DatasetDict)


def _are_prompts(items: list[Any] | tuple[Any, ...]) -> bool:
    """Return whether `items` are strings, of which one cannot be a mistyped path and none is an existing path."""
    return (
        all(isinstance(item, str) for item in items)
        and not all(_PATH_SYNTAX.fullmatch(item) or item.lower().endswith(FILE_SUFFIXES) for item in items)
        and not any(map(os.path.exists, items))
    )


def _validate_sources(value: Any, validate_paths: ValidatorFunctionWrapHandler) -> list[Path]:
    sources = parse_task_sources(value)
    paths = validate_paths(sources)
    return [source if isinstance(source, MemorySource) else path for source, path in zip(sources, paths, strict=True)]


TaskSources = Annotated[list[Path], WrapValidator(_validate_sources), ADJUSTABLE]
"""Task files, directories, Hub dataset ids and tasks in memory. A single source needs no list."""


def format_sources(sources: Iterable[Path]) -> str:
    return ", ".join(map(str, sources))
