"""Aggregation of a dump's rows into task scores, and of those into a run's report or a comparison of two runs."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from envs.errors import InputError
from envs.settings import EnvSettings
from envs.support.settings_model import ADJUSTABLE
from envs.support.storage import Location, report_corruption
from rollout.dump.reader import read_rows
from rollout.dump.schema import Row
from rollout.evaluation.confidence_intervals import (
    DIFFERENCE_PSEUDO_COUNTS,
    PROPORTION_PSEUDO_COUNTS,
    PseudoCounts,
    compute_pass_at_k,
    estimate_mean,
)
from rollout.metrics import TERM_PREFIX, RunningMeans, compute_row_stats, is_row_correct
from rollout.run.manifest import read_environments, read_manifest
from rollout.types import is_abandoned

LABELS = ("label", "domain", "difficulty")
_COUNT_SCORES = ("attempts", "tokens")

type Report = dict[str, Any]
"""A summary under `all`, and under each of `LABELS` a summary for each value. Only a mixture has `label`."""


class TaskScores(NamedTuple):
    task_id: str
    pairing_key: tuple[str, int]
    """The task's fingerprint, and the number of earlier tasks with the same one."""
    label: str
    domain: str
    difficulty: str
    episode_count: int
    scores: dict[str, float]


class RunScores(NamedTuple):
    tasks: list[TaskScores]
    """The tasks that have a scored episode, in task file order."""
    missing_count: int
    """The number of episodes that failed or have not run."""
    settings: dict[str, Any]
    """The settings, other than the model, that affect scores."""


class _TaskAccumulator:
    """Running totals over the scored rows of one task."""

    def __init__(self) -> None:
        self._means = RunningMeans(is_exact=True)  # Row order varies between runs, and must not affect scores.
        self._solved_count = self._graded_count = self.episode_count = 0

    def add_row(self, row: Row, *, has_attempts: bool) -> None:
        metadata = row["metadata"]
        self._means.add_stats(compute_row_stats(metadata, row["usage"], has_attempts=has_attempts))
        self._means.add_terms(metadata.get("reward_terms"))
        if not has_attempts:
            gave_up = is_abandoned(metadata["stop_reason"], metadata["step_rewards"], metadata.get("valid") or ())
            self._means.add_values([("gave_up", gave_up)])
        if (is_correct := is_row_correct(metadata, is_first_attempt=has_attempts)) is not None:
            self._graded_count += 1
            self._solved_count += is_correct
        self.episode_count += 1
        domain, difficulty = metadata.get("domain", "general"), metadata.get("difficulty", "unrated")
        self.labels = metadata.get("label") or "", domain, difficulty

    def compute_scores(self, k_values: list[int]) -> dict[str, float]:
        """Return pass@k for the `k_values` up to the graded row count, the terms, and the other complete means."""
        count, means = self._graded_count, self._means.compute_means()
        scores = {f"pass@{k}": compute_pass_at_k(k, count, self._solved_count) for k in k_values if k <= count}
        is_complete = {name: self._means.counts[name] == self.episode_count for name in means}
        return scores | {name: means[name] for name in means if is_complete[name] or name.startswith(TERM_PREFIX)}


def read_scores(directory: Location, excluded_ids: Iterable[str] = ()) -> RunScores:
    """Return the scores of the tasks of the dump in `directory`, except those in `excluded_ids`."""
    manifest = read_manifest(directory)
    if manifest["command"] == "train":
        raise InputError(f"{directory} is a training run. Its evaluations, if any, are in {directory / 'eval'}.")
    has_attempts_by_label = {label: env.spec.has_attempts for label, env in read_environments(manifest).items()}
    accumulators, row_counts = defaultdict[str, _TaskAccumulator](_TaskAccumulator), Counter[str]()
    for row in read_rows(directory):
        row_counts[task_id := row["metadata"]["task_id"]] += 1
        if row["metadata"]["reward"] is not None:
            accumulators[task_id].add_row(row, has_attempts=has_attempts_by_label[row["metadata"].get("label") or ""])
    group_size = manifest["settings"]["group_size"]
    k_values = sorted({group_size, *(2**power for power in range(group_size.bit_length()))})
    tasks, missing_count, occurrences, excluded_ids = [], 0, Counter[str](), set(excluded_ids)
    for task_id, fingerprint in manifest["tasks"].items():
        if task_id not in excluded_ids:
            missing_count += group_size - row_counts[task_id]
            if accumulator := accumulators.get(task_id):
                key, scores = (fingerprint, occurrences[fingerprint]), accumulator.compute_scores(k_values)
                tasks.append(TaskScores(task_id, key, *accumulator.labels, accumulator.episode_count, scores))
            occurrences[fingerprint] += 1
    if not all("cut_rate" in task.scores for task in tasks):  # A mean over only some tasks would be biased.
        for task in tasks:
            task.scores.pop("cut_rate", None)
    return RunScores(tasks, missing_count, _select_score_settings(manifest["settings"]))


def summarize_scores(tasks: Sequence[TaskScores], baseline_scores: Mapping[str, Mapping[str, float]]) -> Report:
    """Return the report on `tasks`. `baseline_scores` has the scores of the constant answers, by task id."""
    proportions = _find_proportion_scores(tasks)

    def summarize_subset(subset: Sequence[TaskScores]) -> dict[str, Any]:
        summary: dict[str, Any] = {"tasks": len(subset), "episodes": sum(task.episode_count for task in subset)}
        for name, values in _collect_columns(task.scores for task in subset).items():
            pseudo_counts = PROPORTION_PSEUDO_COUNTS if name in proportions else ()
            summary[name] = estimate_mean(values, pseudo_counts, 0 if name in _COUNT_SCORES else -math.inf)
        baseline_columns = _collect_columns(baseline_scores.get(task.task_id, {}) for task in subset)
        # In a mixture, a mean over only some environments would not be comparable with the policy's scores.
        return summary | {
            name: fmean(values) for name, values in baseline_columns.items() if len(values) == len(subset)
        }

    return _summarize_by_label(tasks, summarize_subset)


def pair_runs(before: Location, after: Location) -> tuple[list[RunScores], list[tuple[TaskScores, TaskScores]]]:
    """Return the scores of both runs, and their common tasks. Those are paired by content: files may reuse ids."""
    runs = [read_scores(directory, read_excluded_ids(directory)) for directory in (before, after)]
    old = {task.pairing_key: task for task in runs[0].tasks}
    if not (pairs := [(old[task.pairing_key], task) for task in runs[1].tasks if task.pairing_key in old]):
        raise InputError(f"{before} and {after} have no scored task in common.")
    return runs, pairs


def compare_runs(before: Location, after: Location) -> Report:
    """Return the score changes from `before` to `after`."""
    runs, task_pairs = pair_runs(before, after)
    old, common = {task.pairing_key: task for task, _ in task_pairs}, [task for _, task in task_pairs]
    proportions = _find_proportion_scores([task for run in runs for task in run.tasks])

    def summarize_subset(subset: Sequence[TaskScores]) -> dict[str, Any]:
        summary: dict[str, Any] = {"tasks": len(subset)}
        columns = _collect_columns(_pair_values(old[task.pairing_key].scores, task.scores) for task in subset)
        for name, pairs in columns.items():
            summary[name] = _estimate_change(pairs, DIFFERENCE_PSEUDO_COUNTS if name in proportions else ())
        return summary

    setting_pairs = _pair_values(*(run.settings for run in runs))
    return _summarize_by_label(common, summarize_subset) | {
        "unpaired": [len(run.tasks) - len(common) for run in runs],
        "missing": [run.missing_count for run in runs],
        "differences": {name: pair for name, pair in setting_pairs.items() if pair[0] != pair[1]},
    }


def read_excluded_ids(directory: Location) -> list[str]:
    """Return the ids of the training tasks of the collection in `directory`, if it has been evaluated."""
    with report_corruption(path := directory / "eval.json"):
        return json.loads(path.read_bytes()).get("left_out", []) if path.exists() else []


def _find_proportion_scores(tasks: Sequence[TaskScores]) -> set[str]:
    """Return the names of the scores that are proportions. A reward is one if it is in [0, 1] and reaches a bound."""

    def is_proportion(name: str, values: list[float]) -> bool:
        return "reward" not in name or (0 <= min(values) <= max(values) <= 1 and bool({0, 1} & set(values)))

    columns = _collect_columns(task.scores for task in tasks)
    return {name for name, values in columns.items() if is_proportion(name, values)} - set(_COUNT_SCORES)


def _collect_columns(records: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    columns = defaultdict(list)
    for record in records:
        for name, value in record.items():
            columns[name].append(value)
    return columns


def _summarize_by_label(tasks: Sequence[TaskScores], summarize: Callable[[Sequence[TaskScores]], Any]) -> Report:
    report = {"all": summarize(tasks)}
    for label in LABELS if tasks[0].label else LABELS[1:]:
        subsets = _collect_columns({getattr(task, label): task} for task in tasks)
        report[label] = {name: summarize(subsets[name]) for name in sorted(subsets)}
    return report


def _pair_values(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {name: (old[name], value) for name, value in new.items() if name in old}


def _estimate_change(pairs: list[tuple[float, float]], pseudo_counts: PseudoCounts) -> dict[str, Any]:
    changes = [round(new - old, 9) for old, new in pairs]
    before, after = map(fmean, zip(*pairs, strict=True))
    counts = {"up": sum(change > 0 for change in changes), "down": sum(change < 0 for change in changes)}
    return {"before": before, "after": after, **estimate_mean(changes, pseudo_counts), **counts}


def _select_score_settings(settings: dict[str, Any]) -> dict[str, Any]:
    names = [name for name, field in EnvSettings.model_fields.items() if ADJUSTABLE not in field.metadata]
    env = {f"env.{name}": value for name, value in settings["env"].items() if name in names}
    return env | {f"sampling.{name}": value for name, value in settings["sampling"].items()}
