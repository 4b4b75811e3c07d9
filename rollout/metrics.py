"""Per-episode statistics and their means, for training, collection, evaluation, the dataset card and the viewer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from rollout.proxy.tree import compute_branch_rate
from rollout.types import Group, StopReason

TERM_PREFIX = "reward/"
_LOGGED_STATS = ["reward", "first_attempt_reward", "valid_rate", "cut_rate", "success_rate", "branch_rate"]
_TRUNCATION_BY_STOP_REASON = {StopReason.DONE: [False], StopReason.MAX_TOKENS: [True], StopReason.FILTERED: [True]}


class EpisodeStats(NamedTuple):
    """The statistics of one episode, None where unknown. The field names and their order are those of `eval.json`."""

    first_attempt_reward: float | None
    reward: float | None
    valid_rate: float | None
    cut_rate: float | None
    """The fraction of completions that are truncated."""
    attempts: int
    tokens: int | None
    """The number of sampled tokens, including reasoning."""


def compute_episode_stats(
    reward: float | None,
    step_rewards: Iterable[float | None],
    valid: Sequence[bool] | None,
    truncated: Sequence[bool] | None,
    token_count: int | None,
    *,
    has_attempts: bool,
) -> EpisodeStats:
    """Return the statistics of an episode. `step_rewards`, `valid` and `truncated` have an entry for each turn."""
    scored_steps: list[float | None] = [score for score in step_rewards if score is not None]
    attempt_scores = scored_steps if has_attempts and scored_steps else [reward]
    valid_rate = sum(valid) / len(valid) if valid else None
    truncation_rate = sum(truncated) / len(truncated) if truncated else None
    return EpisodeStats(attempt_scores[0], reward, valid_rate, truncation_rate, len(attempt_scores), token_count)


def compute_row_stats(
    metadata: Mapping[str, Any], usage: Mapping[str, Any] | None, *, has_attempts: bool
) -> EpisodeStats:
    """Return the statistics of the row with `metadata` and `usage`, in which any field may be missing."""
    reward, step_rewards, truncated = metadata.get("reward"), metadata.get("step_rewards"), metadata.get("truncated")
    if not truncated and metadata.get("turns") == 1:
        truncated = _TRUNCATION_BY_STOP_REASON.get(metadata.get("stop_reason", ""))
    tokens = None if usage is None else (usage.get("completion_tokens") or 0) + (usage.get("reasoning_tokens") or 0)
    return compute_episode_stats(
        reward, step_rewards or (), metadata.get("valid"), truncated, tokens, has_attempts=has_attempts
    )


def is_row_correct(metadata: Mapping[str, Any], *, is_first_attempt: bool = False) -> bool | None:
    """Return whether the row with `metadata`, or its first attempt, solved its task. None if no grader scored it."""
    if "correct" in metadata:
        verdict, step_verdicts = metadata["correct"], metadata["step_correct"]
    else:  # A row of an earlier release.
        rewards = [metadata["reward"], *metadata["step_rewards"]]
        verdict, *step_verdicts = (None if reward is None else reward >= 1 for reward in rewards)
    return next((item for item in step_verdicts if item is not None), verdict) if is_first_attempt else verdict


class RunningMeans:
    """Means by name, in constant memory. If `is_exact`, they equal `statistics.fmean` for any order of the values."""

    def __init__(self, *, is_exact: bool = False) -> None:
        self._is_exact = is_exact
        self.totals: dict[str, Any] = defaultdict(int)
        self.counts: dict[str, int] = defaultdict(int)

    def add_values(self, named_values: Iterable[tuple[str, float | None]]) -> None:
        """Add each value in `named_values` that is not None to the mean of its name."""
        for name, value in named_values:
            if value is not None:
                self.totals[name] += Fraction(value) if self._is_exact else value
                self.counts[name] += 1

    def add_stats(self, stats: EpisodeStats) -> None:
        self.add_values(zip(stats._fields, stats, strict=True))

    def add_terms(self, terms: Mapping[str, float] | None) -> None:
        if terms:
            self.add_values((TERM_PREFIX + name, value) for name, value in terms.items())

    def compute_means(self) -> dict[str, float]:
        return {name: float(self.totals[name]) / count for name, count in self.counts.items() if count}


class RolloutMetrics:
    """The rollout metrics of a training step or a collection."""

    def __init__(self, has_attempts_by_label: Mapping[str, bool] = {"": True}) -> None:
        self._has_attempts_by_label, self._means = has_attempts_by_label, RunningMeans()
        self._negative_logprob_sum = 0.0
        """The sum over sampled tokens. Its mean estimates the policy's entropy."""
        self.episode_count = 0

    @property
    def sampled_tokens(self) -> int:
        return self._means.totals["tokens"]

    def add_groups(self, groups: Iterable[Group]) -> RolloutMetrics:
        for group in groups:
            has_attempts = self._has_attempts_by_label[group.task.label]
            for episode in group.episodes:
                step_rewards, valid, truncated, token_count = [], [], [], 0
                for turn in episode.turns:
                    step_rewards.append(None if episode.reward is None else turn.reward)
                    valid.append(turn.valid)
                    truncated.append(turn.truncated)
                    token_count += turn.end - turn.start
                    if len(turn.logprobs):
                        self._negative_logprob_sum -= float(turn.logprobs.sum())
                stats = compute_episode_stats(
                    episode.reward, step_rewards, valid, truncated, token_count, has_attempts=has_attempts
                )
                self._means.add_stats(stats)
                self._means.add_values([("success_rate", episode.correct)])
                self._means.add_terms(episode.terms)
                if episode.is_agent_driven:
                    self._means.add_values([("branch_rate", compute_branch_rate(episode))])
                self.episode_count += 1
        return self

    def compute_means(self) -> dict[str, float]:
        """Return the metrics by name. Omit the rewards if no episode was scored, and the rates if none was added."""
        means = self._means.compute_means()
        metrics = {name: means[name] for name in _LOGGED_STATS if name in means}
        metrics |= {name: mean for name, mean in means.items() if name.startswith(TERM_PREFIX)}
        if self.episode_count:
            metrics["entropy"] = self._negative_logprob_sum / max(1, self.sampled_tokens)
        return metrics | {"sampled_tokens": self.sampled_tokens}


def compute_step_metrics(groups: Sequence[Group], has_attempts_by_label: Mapping[str, bool]) -> dict[str, float]:
    """Return the rollout metrics of `groups`, and in a mixture those of each label among them."""
    metrics = RolloutMetrics(has_attempts_by_label).add_groups(groups).compute_means()
    for label in filter(None, has_attempts_by_label):
        if subset := [group for group in groups if group.task.label == label]:
            metrics |= prefix_metrics(label, RolloutMetrics(has_attempts_by_label).add_groups(subset).compute_means())
    return metrics


def prefix_metrics(label: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"env/{label}/{name}": value for name, value in metrics.items()}
