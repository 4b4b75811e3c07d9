"""Writing a dump with exactly-once semantics across crashes.

An episode's trace and tokens are written first. The atomic write of the shard of rows is the commit: on resume,
traces and tokens that belong to no committed row are deleted.
"""

import re
import time
from typing import Any

from envs.support.storage import BatchFileWriter, Location, list_directory, write_file
from rollout.dump.dataset_card import DumpTotals, format_dataset_card
from rollout.dump.reader import list_shards, read_shard
from rollout.dump.repair import TraceRepairer
from rollout.dump.rows import encode_json_lines, make_row, parse_session_number
from rollout.dump.schema import Row
from rollout.dump.traces import build_trace_events
from rollout.run.directory import Run, roll_back
from rollout.types import Episode, Group

_COMMIT_SECONDS = 2
_COMMIT_BYTES = 32 * 2**20
_TRACE_NAME = re.compile(r"session_(\d+)\.jsonl")


class DumpWriter:
    def __init__(self, run: Run, episode_count: int, tokenizer: Any = None, kept_shards: int | None = None) -> None:
        """Open the dump of `run`, whose episode numbers are below `episode_count`.

        Move the shards numbered `kept_shards` and above to `rolled_back/`.
        """
        self._run, self.backend = run, ""
        self.totals = DumpTotals()
        self.is_stored = bytearray(episode_count)
        """For each episode number, whether the dump had its row when it was opened."""
        self._uncommitted: list[tuple[bytes, Row, Episode | None]] = []
        self._buffered_bytes, self._committed_at = 0, time.monotonic()
        if kept_shards is not None:
            entries = ((kind, *shard) for kind in ("data", "tokens") for shard in list_shards(run.path, kind).items())
            roll_back(run.path, [f"{kind}/{path.name}" for kind, number, path in entries if number >= kept_shards])
        if tokenizer and not (run.path / "tokenizer.json").exists():
            write_file(run.path / "tokenizer.json", tokenizer.backend_tokenizer.to_str().encode())
        shards = list_shards(run.path)
        self._next_shard = max(shards, default=-1) + 1
        repairer = TraceRepairer(run)
        for shard in shards.values():
            for row in read_shard(shard):
                self.is_stored[parse_session_number(row["metadata"]["session_id"])] = 1
                self.totals.add_row(row)
                repairer.repair_trace(row, shard)
        repairer.close()
        self._traces = BatchFileWriter(run.path / "traces")
        self._remove_orphans(shards)
        self._write_card()

    def add_group(self, group: Group, group_number: int) -> None:
        """Buffer the rows of `group` and write its traces. Episode numbers start at `group_number * group_size`."""
        run, settings, task_id = self._run, self._run.settings, group.task.task_id
        task_number, entries = run.task_numbers[task_id], []
        for number, episode in enumerate(group.episodes, group_number * settings.group_size + group.first):
            if any(self.is_stored[number : number + 1]):
                continue
            row = make_row(episode, group, run.id, task_number, number)
            if settings.traces:
                session_id = row["metadata"]["session_id"]
                events = build_trace_events(episode, session_id, task_id, self.backend, settings.policy.model)
                self._traces.add_file(f"{session_id}.jsonl", encode_json_lines(*events))
            line = encode_json_lines(row)
            entries.append((line, row, episode if len(episode.tokens) else None))
            self._buffered_bytes += len(line)
        self._uncommitted += entries  # In one statement, so that an interrupt never commits a part of a group.

    @property
    def is_commit_due(self) -> bool:
        return time.monotonic() - self._committed_at >= _COMMIT_SECONDS or self._buffered_bytes >= _COMMIT_BYTES

    def commit_shard(self, shard_number: int | None = None) -> None:
        """Write the buffered rows as shard `shard_number`, by default the one after the last."""
        self._committed_at = time.monotonic()
        if not (batch := self._uncommitted):
            return
        # The shard number advances only when the buffer is cleared, so an interrupted commit can be retried.
        self._next_shard = self._next_shard if shard_number is None else shard_number
        name = f"part-{self._next_shard:06d}"
        self._traces.flush()
        self._run.check_fencing_token()
        if token_episodes := [(row["metadata"]["session_id"], episode) for _, row, episode in batch if episode]:
            from rollout.dump.tokens import encode_token_shard  # pyarrow is a large import, unused with an endpoint.

            write_file(self._run.path / "tokens" / f"{name}.parquet", encode_token_shard(token_episodes))
        write_file(self._run.path / "data" / f"{name}.jsonl", b"".join(line for line, _, _ in batch))
        self._uncommitted, self._next_shard, self._buffered_bytes = [], self._next_shard + 1, 0
        for _, row, _ in batch:
            self.totals.add_row(row)
        self._write_card()

    def _write_card(self) -> None:
        if self.totals.row_count:
            write_file(self._run.path / "README.md", format_dataset_card(self._run, self.totals).encode())

    def _remove_orphans(self, row_shards: dict[int, Location]) -> None:
        for number, path in list_shards(self._run.path, "tokens").items():
            if number not in row_shards:
                path.unlink()
        for entry in list_directory(self._run.path / "traces"):
            if (match := _TRACE_NAME.fullmatch(entry.name)) and not any(
                self.is_stored[int(match[1]) : int(match[1]) + 1]
            ):
                entry.unlink()
