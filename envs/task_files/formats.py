"""Readers that yield the rows of a task file, one for each format."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from envs.errors import InputError
from envs.support.json_io import MAX_LINE_BYTES, build_unique_dict, normalize_keys, parse_json, read_lines, read_records
from envs.task_files.cells import Row
from envs.task_files.columns import ColumnMapping
from envs.task_files.tables import detect_encoding, is_table, read_table

MAX_JSON_BYTES = 256 * 2**20
BATCH_ROWS = 256

Rows = Iterator[tuple[str, Row]]
"""Each row with its location, as the suffix of the path in a message: ":12" or ": row 12"."""


def read_file_rows(path: Path, columns: ColumnMapping) -> Rows:
    match suffix := path.suffix.lower():
        case ".jsonl" | ".ndjson" | "":
            yield from _read_json_lines(path)
        case ".json":
            yield from _read_json(path, columns)
        case ".csv" | ".tsv" | ".txt":
            encoding = detect_encoding(path)
            if suffix != ".txt" or (columns.inference != "none" and is_table(path, encoding, columns)):
                yield from ((f":{line}", row) for line, row in read_table(path, encoding, columns))
            else:
                yield from (
                    (f":{line}", {"prompt": text.strip()}) for line, text in read_lines(path, encoding=encoding)
                )
        case ".parquet":
            yield from _read_parquet(path)
        case ".md":
            yield "", read_markdown(path, path.name)
        case _:
            path.stat()
            raise InputError(
                f"{path}: tasks are read from .jsonl, .json, .csv, .tsv, .parquet, .txt, .md or a directory; "
                "save it in one of those formats"
            )


def _read_json_lines(path: Path) -> Rows:
    return ((f":{line}", row) for line, row in read_records(path, normalizes_keys=False))


def _read_json(path: Path, columns: ColumnMapping) -> Rows:
    _check_size(path, MAX_JSON_BYTES)
    # pandas and datasets also write JSON Lines with this suffix.
    head = [*islice((text for _, line in read_lines(path, MAX_JSON_BYTES) if (text := line.strip())), 2)]
    if len(head) == 2 and head[0].startswith("{") and head[0].endswith("}") and head[1].startswith("{"):
        yield from _read_json_lines(path)
        return
    location = ""
    try:
        items = _get_task_items(parse_json(_read_text(path, MAX_JSON_BYTES)), columns) if head else []
        for number, item in enumerate(items, 1):
            location = f": item {number}"
            yield location, item if isinstance(item, dict) else {"prompt": item}
    except ValueError as error:
        raise InputError(f"{path}{location}: {error}") from None


def _get_task_items(value: object, columns: ColumnMapping) -> list[object]:
    """Return the tasks in the JSON `value`: the list itself, the object's only list, or the object as one task."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        raise ValueError(f"the JSON must be a list of tasks, got {value!r:.60}")
    fields = normalize_keys(value.items())
    list_keys = [name for name, item in fields.items() if isinstance(item, list)]
    if not list_keys or fields.keys() & {*columns.prompt_names, *columns.gold_names}:
        return [value]
    if len(list_keys) > 1:
        raise ValueError(f"the object contains several lists, {list_keys!r:.200}; keep only the list of tasks")
    return fields[list_keys[0]]


def _read_parquet(path: Path) -> Rows:
    # Importing pyarrow takes longer than printing the command's help.
    import pyarrow as pa
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        try:
            yield from read_arrow_rows(
                pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20).iter_batches(BATCH_ROWS)
            )
        except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            raise InputError(f"{path}: cannot be read as Parquet: {error}") from None


def read_arrow_rows(batches: Iterable[Any]) -> Rows:
    """Yield the rows of `batches`, which are Arrow record batches or tables."""
    number = 0
    for batch in batches:
        names = build_unique_dict((name, None) for name in batch.schema.names)
        for cells in zip(*map(_convert_array, batch.columns), strict=True):
            number += 1
            yield f": row {number}", dict(zip(names, cells, strict=True))


def _convert_array(array: Any) -> list[Any]:
    if array.type == "float32":  # A direct cast of the float32 0.1 to float64 would give 0.10000000149.
        array = array.cast("string").cast("float64")
    # `maps_as_pydicts` makes the conversion of any type ten times slower.
    return array.to_pylist(maps_as_pydicts="strict" if "map<" in str(array.type) else None)


def read_markdown(path: Path, task_id: str) -> Row:
    prompt = _read_text(path, MAX_LINE_BYTES).strip()
    if not prompt:
        raise InputError(f"{path}: the file is empty")
    return {"task_id": os.fsencode(task_id).decode(errors="replace"), "prompt": prompt}


def _check_size(path: Path, max_bytes: int) -> None:
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path}: larger than {max_bytes // 2**20} MiB; a .jsonl file may have any size")


def _read_text(path: Path, max_bytes: int) -> str:
    _check_size(path, max_bytes)
    return "".join(line for _, line in read_lines(path, max_bytes))
