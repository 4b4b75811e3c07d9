"""`failures.jsonl`: the latest infrastructure error of each episode that has no row."""

import json

from envs.errors import EpisodeError, RolloutError
from envs.support.storage import report_corruption, write_file
from rollout.dump.rows import encode_json_lines, format_session_id, parse_session_number
from rollout.run.directory import Run

_MAX_STREAK_BY_RETRYABLE = {True: 16, False: 500}
"""Consecutive failures that stop a run. Non-retryable ones are fast, so a few invalid tasks can produce many."""
_MIN_STREAK_TASKS = 3
"""A streak over fewer tasks is no evidence that the other tasks fail."""


class FailureLog:
    def __init__(self, run: Run, is_stored: bytearray) -> None:
        """Load the records of `run`, and keep those whose episode number is in range and unset in `is_stored`."""
        self.path, self._min_streak_tasks = run.path / "failures.jsonl", min(_MIN_STREAK_TASKS, len(run.task_numbers))
        self._is_dirty = self.path.exists()
        records = {}
        for line_number, line in enumerate(self.path.read_bytes().splitlines() if self._is_dirty else (), 1):
            if line.strip():
                with report_corruption(f"{self.path}:{line_number}"):
                    record = json.loads(line)
                    records[parse_session_number(record["session_id"])] = record
        self.records = {number: record for number, record in records.items() if is_stored[number : number + 1] == b"\0"}
        self._streak_task_ids: list[str] = []
        self.last_error: EpisodeError | None = None

    def record_success(self, episode_number: int) -> None:
        self._streak_task_ids = []
        self._is_dirty |= self.records.pop(episode_number, None) is not None

    def record_failure(self, episode_number: int, task_id: str, error: EpisodeError) -> None:
        record = {"session_id": format_session_id(episode_number), "task_id": task_id}
        self.records[episode_number] = record | {"error": str(error), "retryable": error.retryable}
        self._streak_task_ids.append(task_id)
        self._is_dirty, self.last_error = True, error

    def check_failure_streak(self) -> None:
        """Raise RolloutError if too many consecutive episodes have failed."""
        failure_count = len(self._streak_task_ids)
        is_at_limit = self.last_error and failure_count >= _MAX_STREAK_BY_RETRYABLE[self.last_error.retryable]
        if is_at_limit and len(set(self._streak_task_ids)) >= self._min_streak_tasks:
            raise RolloutError(f"{failure_count} consecutive episodes failed. Last error: {self.last_error}")

    def write_records(self) -> None:
        if self._is_dirty and self.records:
            write_file(self.path, encode_json_lines(*self.records.values()))
        elif self._is_dirty:
            self.path.unlink(missing_ok=True)
        self._is_dirty = False
