"""The rows of a source of conversations: a run, or any source that tasks can be read from."""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from envs.errors import InputError
from envs.support.storage import Location, resolve_location
from envs.task_files.cells import Row, is_blank
from envs.task_files.columns import ColumnMapping
from envs.task_files.setting import MemorySource
from envs.task_files.sources import read_source_rows
from rollout.dump.export import EpisodeSelection, format_exclusions
from trainer.sft.chat_rows import MESSAGE_COLUMNS, PROMPT_COLUMNS
from trainer.sft.settings import SftSettings

log = logging.getLogger(__name__)


class SourceRow(NamedTuple):
    location: str
    """The file and line, for error messages."""
    cells: Row
    split: str = "train"
    """The split that applies if `cells` has none."""
    task_fingerprint: str | None = None
    """That of the episode's task, if the source is a run."""


class _ChatColumns(ColumnMapping):
    """Identifies the header of a table."""

    def format_no_prompt_error(self, column_names: Collection[str]) -> str:
        return f"no column is named {' or '.join(self.prompt_names)}; the columns are {list(column_names)!r:.200}"


def read_source(path: Path, settings: SftSettings, *, has_siblings: bool) -> Iterator[SourceRow]:
    """Yield the non-blank rows of `path`. If it `has_siblings`, a file's name gives its split."""
    location = path if isinstance(path, MemorySource) else resolve_location(path)
    if not isinstance(location, Path) or Path(location, "run.json").exists():
        yield from _read_run(location, settings)
        return
    columns = _ChatColumns({"prompt": "+".join([*MESSAGE_COLUMNS, *PROMPT_COLUMNS])})
    is_empty = True
    for suffix, cells, split in read_source_rows(location, columns, has_siblings):
        if not all(map(is_blank, cells.values())):
            is_empty = False
            yield SourceRow(f"{path}{suffix}", cells, split)
    if is_empty:
        raise InputError(f"{path}: contains no conversations")


def _read_run(directory: Location, settings: SftSettings) -> Iterator[SourceRow]:
    """Yield the lines that `rollout export` would write for the run in `directory`."""
    selection = EpisodeSelection(directory, settings.min_reward, best=settings.best, all_steps=settings.all_steps)
    log.info("Using %d episodes of %s%s", len(selection.summaries), directory, format_exclusions(selection.counts))
    for metadata, example in selection.read_examples():
        location, fingerprint = (
            f"{directory}: {metadata['session_id']}",
            selection.manifest["tasks"][metadata["task_id"]],
        )
        yield SourceRow(location, example._asdict(), task_fingerprint=fingerprint)
