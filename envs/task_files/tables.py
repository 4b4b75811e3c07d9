"""The reader of CSV and TSV files, exported from a spreadsheet or handwritten."""

import csv
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from envs.errors import InputError
from envs.support.json_io import MAX_LINE_BYTES, normalize_keys, read_lines
from envs.task_files.cells import Row, normalize_row
from envs.task_files.columns import ColumnMapping

MAX_HEADER_LINE = 20
ENCODING_SAMPLE_BYTES = 16 * 2**20
QUOTING_HINT = 'put a cell with a separator, a quote or a line break in "quotes", and double the quotes within it'

_AMBIGUOUS_NUMBER = re.compile(r"[-+]?(?:[1-9]\d{0,2}\.\d{3}|\d+,\d+)")

log = logging.getLogger(__name__)
csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


def detect_encoding(path: Path) -> str:
    """Return the encoding of `path`: that of its byte-order mark, else UTF-8 if valid, else Windows-1252."""
    from bs4.dammit import UnicodeDammit  # Deferred, to keep the import of the settings fast.

    with path.open("rb") as file:
        sample = file.read(ENCODING_SAMPLE_BYTES)
    if len(sample) == ENCODING_SAMPLE_BYTES:
        sample = sample[: sample.rfind(b"\n")]  # The sample must not end inside a character.
    encoding = UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252"]).original_encoding or "utf-8"
    if not encoding.startswith("utf"):
        log.warning("%s is not UTF-8, and is read as %s. If that is wrong, save it as UTF-8", path, encoding)
    return encoding


def is_table(path: Path, encoding: str, columns: ColumnMapping) -> bool:
    """Return whether the .txt file `path` has a header or tab-separated cells, and not one prompt on each line."""
    head = [line for _, line in islice(read_lines(path, encoding=encoding), MAX_HEADER_LINE) if line.strip()]
    candidates = _find_header_candidates(head, "\t,;|", columns)
    return any(
        number == 1 == len(names) or len(columns.all_names.intersection(names)) > 1 or (separator == "\t" and names[1:])
        for number, separator, names in candidates
    ) or (len(head) > 1 and all("\t" in line.strip() for line in head))


def read_table(path: Path, encoding: str, columns: ColumnMapping) -> Iterator[tuple[int, Row]]:
    """Yield each row of `path` below the header, with its first line number. Cells are stripped."""
    lines = (line for _, line in read_lines(path, encoding=encoding))
    head = list(islice(lines, MAX_HEADER_LINE))
    if not any(map(str.strip, head)):
        return
    header_line, separator, header = _find_header(path, encoding, head, columns)
    reader = csv.reader(chain(head[header_line:], lines), delimiter=separator, skipinitialspace=True, strict=True)
    line = header_line
    try:
        names = list(map(str.strip, next(csv.reader([head[line - 1]], delimiter=separator, skipinitialspace=True))))
        empty_row = dict.fromkeys(filter(None, names), "")
        normalize_keys((name, "") for name in names if name)  # Reject a duplicate name at the header's line.
        line += 1
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells[len(header) :]):
                raise ValueError(f"the row has more cells than the header's {len(header)}; {QUOTING_HINT}")
            row = empty_row | {name: cell for name, cell in zip(names, cells, strict=False) if name}
            if separator == ";" and columns.gold_suffix != "list":
                _check_golds(normalize_row(row), columns)
            # Concatenated files repeat their header.
            if _normalize_header(cells) != header:
                yield line, row
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{line}: not valid CSV: {error}; {QUOTING_HINT}") from None
    except ValueError as error:
        raise InputError(f"{path}:{line}: {error}") from None


def _find_header(path: Path, encoding: str, head: list[str], columns: ColumnMapping) -> tuple[int, str, list[str]]:
    """Return the header's line number, separator and names. Earlier lines are a title, which may contain "Task"."""
    separators = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|"
    cell_lines = {number for separator in separators for number in _find_continuation_lines(path, encoding, separator)}
    head = ["" if number in cell_lines else line for number, line in enumerate(head, 1)]
    header, header_score = None, 0
    for candidate in _find_header_candidates(head, separators, columns):
        score = max(1, len(columns.all_names.intersection(candidate[2])))
        # Below a line with two known names, a line that needs another separator is a row.
        if header is None or (score > header_score and (header_score == 1 or candidate[1] == header[1])):
            header, header_score = candidate, score
    if header:
        return header
    lines = _split_lines(head, separators)
    number, _, names = next((line for line in lines if len(line[2]) > 1), lines[0])
    message = f"no header: a column must be named task_id, seed or prompt; the columns are {names!r:.200}"
    if columns.requires_prompts:
        message = columns.format_no_prompt_error(names)
    raise InputError(f"{path}:{number}: {message}")


def _split_lines(head: list[str], separators: str) -> list[tuple[int, str, list[str]]]:
    """Return the line number, the separator and the normalized cells of each line of `head` under each separator."""
    return [
        (number, separator, _normalize_header(next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])))
        for number, line in enumerate(head, 1)
        for separator in separators
    ]


def _find_header_candidates(
    head: list[str], separators: str, columns: ColumnMapping
) -> list[tuple[int, str, list[str]]]:
    return [line for line in _split_lines(head, separators) if not columns.header_names.isdisjoint(line[2])]


def _find_continuation_lines(path: Path, encoding: str, separator: str) -> Iterator[int]:
    """Yield the numbers of the lines near the start of `path` that continue a validly quoted cell."""
    lines = (line for _, line in read_lines(path, encoding=encoding))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while (previous_line := reader.line_num) < MAX_HEADER_LINE:
        with suppress(csv.Error):  # A title may have an unbalanced quote.
            if next(reader, None) is None:
                return
            yield from range(previous_line + 2, reader.line_num + 1)


def _check_golds(row: Row, columns: ColumnMapping) -> None:
    """Reject golds like 1.250, 1,250 and 12,5 in `row`: semicolon files come from locales with a decimal comma."""
    for name in (*columns.gold_names, *columns.inferred_gold_names):
        if _AMBIGUOUS_NUMBER.fullmatch(row.get(name, "")):
            raise ValueError(
                f"gold {row[name]!r} is ambiguous in a file with semicolons; write 1250, 1.2500 or the list 12, 5"
            )


def _normalize_header(cells: list[str]) -> list[str]:
    """Return `cells` as lowercase column names, without trailing empty ones."""
    names = [cell.strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
