"""A SQLite index of a dump: each row's byte offset, and the columns for filtering and sorting. It stores no text."""

import codecs
import hashlib
import os
import re
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import xxhash
from pydantic import ValidationError

from envs.errors import format_validation_errors
from envs.support.storage import Location, stat_files
from rollout.metrics import compute_row_stats
from rollout_cli.viewer.rows import LenientRow, SearchScope

SEARCH_SCOPES = get_args(SearchScope)
_SCHEMA = f"""
create table if not exists files (file primary key, file_stat, indexed_bytes, digest);
create table if not exists parse_errors (file, line, byte_offset, message, primary key (file, line)) without rowid;
-- Its rowid increases as rows are indexed, so an upper bound on it selects a snapshot.
create table if not exists episodes (
    file, line, byte_offset, task, label, domain, difficulty, group_id, step,
    reward, correct, first_attempt_reward, valid_rate, stop_reason, turns, tokens,
    primary key (file, line)
);
create index if not exists by_group on episodes (group_id);
create temporary table search_matches (file, line, {", ".join(SEARCH_SCOPES)}, primary key (file, line)) without rowid;
"""
_INSERT_EPISODE = f"insert into episodes values ({', '.join('?' * 16)})"
_TRAINING_GROUP_ID = re.compile(r"step-(\d{1,9})-\d+")
# Group 1 is an escaped backslash or a surrogate pair. Any other match is a lone surrogate, which pydantic rejects.
_SURROGATE_ESCAPE = re.compile(rb"\\(?:(\\|ud[89ab]\w\w\\ud[c-f]\w\w)|ud[89a-f]\w\w)", re.IGNORECASE)


class EpisodeIndex:
    """The database is in the user's cache directory, so a read-only or remote dump can be indexed too."""

    def __init__(self, location: Location, *, has_steps: bool, labels_without_attempts: Collection[str] = ()) -> None:
        self.location, self._has_steps = location, has_steps
        self._labels_without_attempts = sorted(labels_without_attempts)
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollout-service")
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = f"{location}\n{has_steps}\n{self._labels_without_attempts}\n{_SCHEMA}"
        name = hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
        self._database = sqlite3.connect(cache / f"{name}.sqlite", timeout=600, check_same_thread=False)
        self._database.row_factory = sqlite3.Row
        self._database.executescript(_SCHEMA)
        self._data_directory, self._search_text, self._searched_files = location, "", set[str]()
        self.version = ""
        """A digest that changes whenever the rows do."""

    def update_from_files(self) -> None:
        """Index the new and changed files. For a file that was only appended to, parse only the new lines."""
        current = {name: str(file_stat) for name, file_stat in self._stat_data_files().items()}
        indexed = {row["file"]: row["file_stat"] for row in self.run_query("select file, file_stat from files")}
        for name in sorted({name for name, _ in current.items() ^ indexed.items()}):
            with self._database:
                offset = self._count_unchanged_bytes(name) if name in current else 0
                for table in ("episodes", "parse_errors"):
                    self._database.execute(f"delete from {table} where file = ? and byte_offset >= ?", [name, offset])
                for table in ("files", "search_matches"):
                    self._database.execute(f"delete from {table} where file = ?", [name])
                self._searched_files.discard(name)
                if name in current:
                    self._index_file(name, current[name], offset)
        self.version = hashlib.sha256(repr(sorted(current.items())).encode()).hexdigest()[:16]

    def run_query(self, sql: str, parameters: Sequence[Any] = ()) -> list[dict[str, Any]]:
        return list(map(dict, self._database.execute(sql, parameters)))

    def read_row(self, record: dict[str, Any]) -> LenientRow:
        with (self._data_directory / record["file"]).open("rb") as file:
            file.seek(record["byte_offset"])
            return _parse_row(file.readline())

    def search_messages(self, text: str) -> None:
        """Fill the table `search_matches` with the episodes that contain `text`, ignoring case, and in which scopes."""
        # JSON may escape any other character, so only such a substring is certain to appear verbatim in the line.
        prefilter = max(re.findall("[a-z0-9 ]*", text := text.lower()), key=len).strip().encode()
        with self._database:
            if text != self._search_text:
                self._search_text, self._searched_files = text, set()
                self._database.execute("delete from search_matches")
            for name in {record["file"] for record in self.run_query("select file from files")} - self._searched_files:
                matches = [
                    (name, number, *(scope in scopes for scope in SEARCH_SCOPES))
                    for number, _, line in self._read_lines(name)
                    if prefilter in line.lower() and (scopes := _find_matching_scopes(line, text))
                ]
                self._database.executemany("insert into search_matches values (?, ?, ?, ?, ?, ?)", matches)
                self._searched_files.add(name)

    def _stat_data_files(self) -> dict[str, tuple[int, int]]:
        """Set the data directory, and return the size and modification time of each file of rows, by name."""
        location = self.location
        if isinstance(location, Path) and location.is_file():
            self._data_directory = location.parent
            return {location.name: (location.stat().st_size, location.stat().st_mtime_ns)}
        has_subdirectory = (location / "data").exists() or (location / "run.json").exists()
        self._data_directory = location / "data" if has_subdirectory else location
        return {
            name: stat for name, stat in stat_files(self._data_directory).items() if name.lower().endswith(".jsonl")
        }

    def _read_lines(self, name: str) -> Iterator[tuple[int, int, bytes]]:
        """Yield the number, byte offset and content of each line of the file `name`."""
        with (self._data_directory / name).open("rb") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                yield number, offset, line
                offset += len(line)

    def _count_unchanged_bytes(self, name: str) -> int:
        """Return the size of the complete lines indexed for the file `name`, or 0 if it no longer starts with them."""
        for record in self.run_query("select indexed_bytes, digest from files where file = ?", [name]):
            digest = xxhash.xxh3_64()
            for _, offset, line in self._read_lines(name):
                digest.update(line if offset < record["indexed_bytes"] else b"")
            return record["indexed_bytes"] if digest.hexdigest() == record["digest"] else 0
        return 0

    def _index_file(self, name: str, file_stat: str, start_offset: int) -> None:
        """Index the lines of the file `name` from `start_offset`. Record an invalid line as an error, and continue."""
        indexed_bytes, digest, execute = 0, xxhash.xxh3_64(), self._database.execute
        for number, offset, line in self._read_lines(name):
            if line.endswith(b"\n"):
                indexed_bytes += len(line)
                digest.update(line)
            if offset >= start_offset and not line.isspace():
                try:
                    execute(_INSERT_EPISODE, [name, number, offset, *self._compute_columns(_parse_row(line))])
                except ValidationError as error:
                    message = f"{name}:{number}: {format_validation_errors(error.errors()[:1])}"
                    execute("insert into parse_errors values (?, ?, ?, ?)", [name, number, offset, message])
        execute("insert into files values (?, ?, ?, ?)", [name, file_stat, indexed_bytes, digest.hexdigest()])

    def _compute_columns(self, row: LenientRow) -> tuple[Any, ...]:
        metadata, group_id = row.metadata, row.metadata.get("group_id")
        prompt_id = metadata.get("prompt_id") or hashlib.sha256(row.prompt_text.encode()).hexdigest()[:12]
        task = metadata.get("task_id") or prompt_id
        step = int(match[1]) if self._has_steps and (match := _TRAINING_GROUP_ID.fullmatch(group_id or "")) else None
        label = metadata.get("label") or ""
        stats = compute_row_stats(metadata, row.usage, has_attempts=label not in self._labels_without_attempts)
        labels = task, label or None, metadata.get("domain"), metadata.get("difficulty"), group_id or prompt_id, step
        scores = stats.reward, metadata.get("correct"), stats.first_attempt_reward, stats.valid_rate
        return *labels, *scores, row.stop_reason, len(row.turn_indices), stats.tokens


def _parse_row(line: bytes) -> LenientRow:
    line = _SURROGATE_ESCAPE.sub(lambda match: match[0] if match[1] else rb"\ufffd", line)
    return LenientRow.model_validate_json(line.removeprefix(codecs.BOM_UTF8))


def _find_matching_scopes(line: bytes, phrase: str) -> set[str]:
    try:
        scopes = {scope for scope, text in _parse_row(line).iterate_texts() if phrase in text.lower()}
    except ValidationError:
        return set()
    return {*scopes, "anywhere"} if scopes else set()
