"""Export of a dump's episodes for supervised fine-tuning."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from envs.errors import InputError
from envs.settings import EnvSettings
from envs.support.atomic_write import write_atomically
from envs.support.storage import Location
from envs.tasks import is_held_out
from rollout.dump.reader import read_rows
from rollout.dump.rows import encode_json_lines
from rollout.dump.schema import Row, RowMetadata
from rollout.dump.sft_examples import SftExample, make_examples
from rollout.metrics import is_row_correct
from rollout.run.directory import check_overwrite
from rollout.run.manifest import read_environments, read_manifest

_RUN_ENTRIES = {
    *("run.json", "README.md", "metrics.jsonl", "failures.jsonl", "cost.json", "tokenizer.json", "eval.json"),
    *("eval.jsonl", "data", "traces", "tokens", "eval", "checkpoints", "model", "adapter", "best"),
}
_FULL_REWARD = 1
_WRITTEN = "written"

log = logging.getLogger(__name__)


class _RowSummary(NamedTuple):
    """The result of the first pass for one row."""

    task_id: str
    is_held_out: bool
    skip_reason: str | None
    reward: float
    turn_count: int
    session_id: str
    has_terms: bool
    has_tools: bool
    has_earlier_completion: bool
    omitted_step_count: int


class EpisodeSelection:
    """The episodes of a dump that are worth imitating."""

    def __init__(self, directory: Location, min_reward: float | None, *, best: bool, all_steps: bool) -> None:
        """Select from the rows that `directory` has now. Raise `InputError` if none qualifies."""
        self._directory, self._all_steps = directory, all_steps
        self.manifest = manifest = read_manifest(directory)
        self._environments = read_environments(manifest)
        eval_labels = {
            table["label"] for table in manifest["settings"]["env"].get("mixture", ()) if table.get("weight") == 0
        }
        summaries = [
            _summarize_row(row, self._get_environment(row), eval_labels, min_reward, best=best, all_steps=all_steps)
            for row in read_rows(directory)
        ]
        # Every row of a training run is of a training task, whatever its split.
        skips_held_out = manifest["command"] != "train"
        if skips_held_out and summaries and all({row.task_id: row.is_held_out for row in summaries}.values()):
            log.warning(
                "Every task of %s is held out. Do not evaluate a model trained on its episodes on them", directory
            )
            skips_held_out = False
        self._statuses = _assign_statuses(summaries, skips_held_out=skips_held_out, best=best)
        self.counts = Counter({_WRITTEN: 0})
        """The number of episodes that are `written`, and of those with each skip reason."""
        self.counts.update(self._statuses)
        self.summaries = [row for row, status in zip(summaries, self._statuses, strict=True) if status == _WRITTEN]
        if not self.summaries:
            raise InputError(f"{directory} has no episode to export{format_exclusions(self.counts)}.")
        if omitted_count := sum(summary.omitted_step_count for summary in self.summaries):
            log.warning("%d steps other than the best are not exported. To export them, add --all-steps", omitted_count)
        max_reward = max((summary.reward for summary in self.summaries if not summary.has_terms), default=0)
        if min_reward is None and max_reward > _FULL_REWARD:
            log.warning(
                "Rewards reach %g, so 1 may not mean success. Set --min-reward to the success threshold", max_reward
            )

    def read_examples(self) -> Iterator[tuple[RowMetadata, SftExample]]:
        """Yield each example of the selected episodes, with its episode's metadata."""
        # `zip` ignores the rows that an active run has appended since the first pass.
        for status, row in zip(self._statuses, read_rows(self._directory), strict=False):
            if status == _WRITTEN:
                for example in make_examples(row, self._get_environment(row), all_steps=self._all_steps):
                    yield row["metadata"], example

    def _get_environment(self, row: Row) -> EnvSettings:
        return self._environments[row["metadata"].get("label") or ""]


def export_dump(
    directory: Location,
    out: Path,
    min_reward: float | None = None,
    best: bool = False,
    overwrite: bool = False,
    all_steps: bool = False,
) -> Counter[str]:
    """Write a line to `out` for each target completion. Return the episode counts: `written`, and by skip reason."""
    if isinstance(directory, Path):
        run_path, output_path = directory.resolve(), out.resolve()
        if any(output_path.is_relative_to(run_path / entry) for entry in _RUN_ENTRIES):
            raise InputError(f"--out must not be a part of the dump in {directory}, got {out}.")
    check_overwrite(out, overwrite=overwrite)
    selection = EpisodeSelection(directory, min_reward, best=best, all_steps=all_steps)
    # `datasets` needs the same keys on every line. A trainer that reads `messages` trains on every assistant message.
    has_tools = any(summary.has_tools for summary in selection.summaries)
    has_messages = not any(summary.has_earlier_completion for summary in selection.summaries)
    with write_atomically(out) as temporary_path, temporary_path.open("wb") as file:
        for _, example in selection.read_examples():
            line: dict[str, object] = {"prompt": example.prompt, "completion": example.completion}
            if has_messages:
                line["messages"] = example.prompt + example.completion
            if has_tools:
                line["tools"] = example.tools
            file.write(encode_json_lines(line))
    return selection.counts


def format_exclusions(counts: Counter[str]) -> str:
    reasons = [f"{count} {reason}" for reason, count in counts.items() if reason != _WRITTEN]
    return f" (skipped: {', '.join(reasons)})" if reasons else ""


def _summarize_row(
    row: Row, env: EnvSettings, eval_labels: set[str], min_reward: float | None, *, best: bool, all_steps: bool
) -> _RowSummary:
    metadata = row["metadata"]
    skip_reason = _get_skip_reason(metadata, min_reward, best=best)
    examples = [] if skip_reason else make_examples(row, env, all_steps=all_steps)
    return _RowSummary(
        metadata["task_id"],
        is_held_out(metadata.get("split", "train")) or metadata.get("label") in eval_labels,
        skip_reason or (None if examples else "with no valid completion"),
        metadata["reward"] or 0,
        metadata["turns"],
        metadata["session_id"],
        has_terms=bool(metadata.get("reward_terms")),
        has_tools=any(example.tools for example in examples),
        has_earlier_completion=any(example.has_earlier_completion for example in examples),
        omitted_step_count=len(make_examples(row, env, all_steps=True)) - len(examples) if examples else 0,
    )


def _get_skip_reason(metadata: RowMetadata, min_reward: float | None, *, best: bool) -> str | None:
    if not metadata["completed"]:
        return "not completed"
    if (reward := metadata["reward"]) is None:
        return "unscored" if best or min_reward is not None else None
    if min_reward is None:
        if is_row_correct(metadata) is not False:
            return None
        is_stated = metadata.get("reward_terms") or reward >= _FULL_REWARD
        return "incorrect" if is_stated else "with a reward below 1, the default --min-reward"
    return None if reward >= min_reward else "below --min-reward"


def _assign_statuses(summaries: list[_RowSummary], *, skips_held_out: bool, best: bool) -> list[str]:
    """Return `written` or a skip reason for each row. `best` keeps a task's highest reward, then its fewest turns."""
    reasons = ["held out" if skips_held_out and row.is_held_out else row.skip_reason for row in summaries]
    if best:
        candidates = [(index, row) for index, row in enumerate(summaries) if not reasons[index]]
        candidates.sort(key=lambda pair: (-pair[1].reward, pair[1].turn_count, pair[1].session_id))
        best_indices: dict[str, int] = {}
        for index, row in candidates:
            if best_indices.setdefault(row.task_id, index) != index:
                reasons[index] = "not the best of their task"
    return [reason or _WRITTEN for reason in reasons]
