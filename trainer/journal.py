"""The write-ahead log since the last checkpoint: each sampled group, and each committed step.

A learner that starts from the checkpoint replays those steps on the stored groups, without sampling them again.
The keys of a stored episode are the field names of `Episode`, `Turn`, `Message` and `ToolCall`.
"""

import json
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import orjson
from pydantic import TypeAdapter

from envs.support.storage import Location, append_file, list_directory, read_json_lines, report_corruption, write_file
from envs.tasks import Task
from rollout.run.directory import Run
from rollout.types import Episode, Group
from trainer.checkpoint import read_latest_state
from trainer.state import TrainState

_EPISODES = TypeAdapter(list[Episode])


def format_group_id(step: int, slot: int) -> str:
    return f"step-{step}-{slot}"


def parse_group_id(group_id: str) -> tuple[int, int]:
    """Return the step of `group_id`, and its slot in that step's batch."""
    _, step, slot = group_id.split("-")
    return int(step), int(slot)


class Journal:
    def __init__(self, run: Run, tasks: Sequence[Task]) -> None:
        """Open the journal of `run`, and rewrite `metrics.jsonl` to hold exactly the committed steps."""
        self._run, self._tasks = run, {task.task_id: task for task in tasks}
        self._directory, self._metrics_path = run.path / "checkpoints" / "journal", run.path / "metrics.jsonl"
        self.saved_state = read_latest_state(run.path)
        """The state in the latest checkpoint."""
        self.state = self.saved_state
        """The state after the last committed step."""
        self._group_files: defaultdict[int, list[Location]] = defaultdict(list)
        for path in list_directory(self._directory):
            if "-groups-" in path.name:
                self._group_files[int(path.name.split("-")[1])].append(path)
        lines = self._metrics_path.read_bytes().splitlines(keepends=True) if self._metrics_path.exists() else []
        del lines[self.saved_state.step :]
        while (path := self._get_commit_path(self.state.step + 1)).exists():
            with report_corruption(path):
                record = json.loads(path.read_bytes())
                self.state = TrainState.from_record(record)
                lines.append(_encode_line(record["metrics"]))
                self._group_files[self.state.step] = [self._directory / name for name in record["files"]]
        if lines or self._metrics_path.exists():
            write_file(self._metrics_path, b"".join(lines))

    def read_metrics(self) -> list[dict[str, float]]:
        return read_json_lines(self._metrics_path)

    def write_groups(self, groups: Sequence[Group]) -> None:
        records_by_step = defaultdict(list)
        for group in groups:
            record = {"id": group.id, "task_id": group.task.task_id, "episodes": group.episodes}
            records_by_step[parse_group_id(group.id)[0]].append(record)
        for step, records in records_by_step.items():
            path = self._directory / f"step-{step:06d}-groups-{uuid.uuid4().hex}.json"
            write_file(path, orjson.dumps(records, lambda fields: fields._asdict(), orjson.OPT_SERIALIZE_NUMPY))
            self._group_files[step].append(path)

    def replace_groups(self, step: int, groups: Sequence[Group]) -> None:
        """Store `groups` as those that the commit of `step` lists. The earlier files remain until `mark_saved`."""
        self._group_files.pop(step, None)
        self.write_groups(groups)

    def read_groups(self, step: int) -> list[Group]:
        """Return the stored groups of `step`, in slot order.

        Only the first copy of a group counts: a process whose run was taken over may still write some.
        """
        groups: dict[str, Group] = {}
        for path in self._group_files.get(step, ()):
            with report_corruption(path):
                for record in orjson.loads(path.read_bytes()):
                    episodes = _EPISODES.validate_python(record["episodes"])
                    groups.setdefault(record["id"], Group(record["id"], self._tasks[record["task_id"]], episodes))
        return sorted(groups.values(), key=lambda group: parse_group_id(group.id))

    def discard_groups(self, step: int) -> None:
        for path in self._group_files.pop(step, ()):
            path.unlink()

    def commit_step(self, state: TrainState, metrics: Mapping[str, float]) -> None:
        """Record the step that ends in `state`, with its `metrics`. From then on the step survives any crash."""
        self._run.check_fencing_token()
        files = [path.name for path in self._group_files[state.step]]
        write_file(
            self._get_commit_path(state.step), _encode_line(asdict(state) | {"files": files, "metrics": metrics})
        )
        append_file(self._metrics_path, _encode_line(metrics))
        self.state = state

    def mark_saved(self) -> None:
        """Delete the entries up to `state`, for which a checkpoint has just been committed."""
        self.saved_state = self.state
        for path in list_directory(self._directory):
            if (step := int(path.name.removesuffix(".json").split("-")[1])) <= self.saved_state.step:
                self._group_files.pop(step, None)
                path.unlink()

    def _get_commit_path(self, step: int) -> Location:
        return self._directory / f"step-{step:06d}.json"


def _encode_line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"
