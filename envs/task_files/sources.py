"""The readers of a task source: a file, a directory, or a dataset on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any, NoReturn

from envs.errors import InputError
from envs.task_files.cells import Row
from envs.task_files.columns import ColumnMapping
from envs.task_files.formats import BATCH_ROWS, Rows, read_arrow_rows, read_file_rows, read_markdown
from envs.task_files.setting import DATA_SUFFIXES, FILE_SUFFIXES, MemorySource
from envs.tasks import Task, classify_split

SourceRows = Iterator[tuple[str, Row, str]]
"""Each row with its location, as in `Rows`, and the split that applies if the row has none."""

_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[^:/]*)(:(?P<split>[^:/]+))?)?")


def read_source_rows(path: Path, columns: ColumnMapping, has_siblings: bool) -> SourceRows:
    """Yield the rows of `path`. If it `has_siblings`, other sources of the same run, a file's name gives its split."""
    try:
        if isinstance(path, MemorySource):
            yield from _read_memory(path)
        elif is_hub_id(path) or (path / "dataset_dict.json").exists() or any(path.glob("data-00000-of-*.arrow")):
            yield from _read_dataset(path)
        elif path.is_dir():
            yield from _read_directory(path, columns)
        else:
            split = classify_split(path.stem) if has_siblings else "train"
            yield from ((location, row, split) for location, row in read_file_rows(path, columns))
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot be read: {error.strerror}") from None


def is_hub_id(path: Path) -> bool:
    """Return whether `path` is `owner/name[:config[:split]]`, and not a file name or a path in a local directory."""
    match = _HUB_ID.fullmatch(path.as_posix())
    return bool(match and not match["id"].lower().endswith(FILE_SUFFIXES) and not path.parent.exists())


def _read_dataset(path: Path) -> SourceRows:
    """Yield the rows of the Hub dataset `path`, or of the directory `path` that `save_to_disk` wrote."""
    import datasets  # Deferred: the import takes seconds.

    match = None if path.exists() else _HUB_ID.fullmatch(path.as_posix())
    try:
        if match:
            loaded = datasets.load_dataset(match["id"], match["config"] or None, split=match["split"])
        else:
            loaded = datasets.load_from_disk(str(path))
    except Exception as error:  # Network, authentication and format errors have no common base class.
        hint = "no such local path, and it cannot be loaded as the Hub dataset owner/name[:config[:split]]"
        raise InputError(f"{path}: {hint if match else 'cannot be loaded'}: {error}") from None
    yield from _read_splits(path, loaded, (match and match["split"]) or "train")


def _read_memory(source: MemorySource) -> SourceRows:
    if source.data is None:
        raise InputError(f"{source}: tasks in memory are not pickled with the settings; set them in this process")
    if isinstance(source.data, list):
        return ((location, row, "train") for location, row in _read_items(source, source.data))
    return _read_splits(source, source.data, "train")


def _read_items(path: Path, items: Iterable[Any]) -> Rows:
    """Yield the row of each `Task`, mapping or prompt in `items`, with the value types of a JSON file."""
    for number, item in enumerate(items, 1):
        row = (
            item.to_dict() if isinstance(item, Task) else dict(item) if isinstance(item, Mapping) else {"prompt": item}
        )
        try:
            row = json.loads(json.dumps(row, ensure_ascii=False, default=_encode_value).encode())
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path}: item {number}: cannot be converted to JSON: {error}") from None
        yield f": item {number}", row


def _encode_value(value: Any) -> Any:
    """Return a NumPy or torch `value` as built-in types, and a date, a decimal or a path as text."""
    if isinstance(value, date | Decimal | PurePath):
        return str(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"a value has the unsupported type {type(value).__name__}")
    return value.tolist()


def _read_splits(path: Path, loaded: Any, default_split: str) -> SourceRows:
    """Yield the rows of `loaded`, a `DatasetDict`, or a `Dataset` whose rows are in `default_split`."""
    for split, dataset in (loaded if isinstance(loaded, dict) else {default_split: loaded}).items():
        if dataset.format["type"] == "custom":  # The Arrow format would discard the function of `with_transform`.
            rows = _read_items(path, dataset)
        else:
            rows = read_arrow_rows(dataset.with_format("arrow").iter(BATCH_ROWS))
        try:
            yield from ((f": split {split}{location}", row, str(split)) for location, row in rows)
        except (ValueError, KeyError, OverflowError) as error:
            raise InputError(f"{path}: split {split} cannot be read: {error}") from None


def _read_directory(path: Path, columns: ColumnMapping) -> SourceRows:
    def raise_error(error: OSError) -> NoReturn:
        raise error

    files = []
    for directory, subdirectories, names in os.walk(path, onerror=raise_error):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        files += [Path(directory, name).relative_to(path) for name in names if not name.startswith(".")]
    files.sort()
    markdown_files = [file for file in files if file.suffix.lower() == ".md" and file.name.lower() != "readme.md"]
    data_files = [file for file in files if file.suffix.lower() in DATA_SUFFIXES]
    if data_files and all(file.stem.lower() in ("license", "changelog") for file in markdown_files):
        for file in data_files:
            split = classify_split(str(file.with_suffix(""))) if len(data_files) > 1 else "train"
            yield from ((f"/{file}{location}", row, split) for location, row in read_file_rows(path / file, columns))
    elif markdown_files:
        yield from ((f"/{file}", read_markdown(path / file, file.as_posix()), "train") for file in markdown_files)
    else:
        raise InputError(f"{path}: the directory has no .md task files and no {', '.join(DATA_SUFFIXES)} files")
