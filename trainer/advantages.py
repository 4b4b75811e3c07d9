"""Group-relative advantages. They are computed here once, for the training samples, the dump and task priorities."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.types import Episode, Group, Turn, is_abandoned, split_attempts

type AdvantageEstimator = Callable[[Sequence[float]], Sequence[float]]
"""Maps the rewards of one comparison group to their advantages."""

_STD_EPSILON = 1e-4
MAX_TEACHER_ADVANTAGE = 20.0
"""The bound on the teacher's advantage, in nats, so that one token cannot dominate a batch."""


class ScoredSegment(NamedTuple):
    """Consecutive turns that share one reward and one advantage: an attempt, or a whole episode."""

    episode_index: int
    turn_slice: slice
    reward: float


class TeacherTerm(NamedTuple):
    """The share of a teacher in each token's advantage. The default has no teacher."""

    weight: float = 0.0
    temperature: float = 1.0
    """The sampler's."""

    def compute_token_advantages(self, turn: Turn) -> NDArray[np.float32]:
        """Return the advantage of each token of `turn`, whose own advantage must be set.

        A teacher's log-probability divided by the temperature equals that of the tempered teacher, up to a normalizer.
        That does not depend on the sampled token, so it is a baseline and leaves the expected gradient unchanged.
        """
        advantages = np.full(len(turn.logprobs), turn.advantage, np.float32)
        if not self.weight:
            return advantages
        assert turn.teacher_logprobs is not None, "the teacher has not scored this turn"
        log_ratios = turn.teacher_logprobs / self.temperature - turn.logprobs
        teacher_advantages = log_ratios.clip(-MAX_TEACHER_ADVANTAGE, MAX_TEACHER_ADVANTAGE)
        return (1 - self.weight) * advantages + self.weight * teacher_advantages


class GroupAdvantages(NamedTuple):
    group: Group
    """The group, with `Turn.advantage` set."""
    segments: list[ScoredSegment]
    reward_variance: float
    """The largest variance of the rewards in any comparison group."""
    teacher_term: TeacherTerm = TeacherTerm()

    @property
    def trained_episode_count(self) -> int:
        """The number of episodes with a nonzero advantage."""
        return sum(any(map(self._has_advantage, episode.turns)) for episode in self.group.episodes)

    def _has_advantage(self, turn: Turn) -> bool:
        if turn.advantage is None or not self.teacher_term.weight:
            return bool(turn.advantage)
        return bool(self.teacher_term.compute_token_advantages(turn).any())


def compute_grpo_advantages(rewards: Sequence[float], scale: bool = True) -> list[float]:
    """Return `rewards` minus their mean, divided by their standard deviation if `scale`. Equal rewards give 0."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, std = statistics.mean(rewards), (statistics.stdev(rewards) + _STD_EPSILON if scale else 1)
    return [(reward - mean) / std for reward in rewards]


def compute_advantages(
    group: Group, *, by_attempt: bool, estimator: AdvantageEstimator | None = compute_grpo_advantages
) -> GroupAdvantages:
    """Apply `estimator` to the episodes of `group`, or if `by_attempt` to its first attempts, its second, and so on.

    Without an `estimator` all advantages are 0, and episodes may be unscored.
    """
    is_scored = all(episode.reward is not None for episode in group.episodes)
    assert is_scored or not estimator, f"group {group.id} has an unscored episode"
    comparison_groups = _split_by_attempt(group) if by_attempt else [_score_episodes(group)]
    turns = [list(episode.turns) for episode in group.episodes]
    for segments in comparison_groups:
        advantages = estimator([segment.reward for segment in segments]) if estimator else [0.0] * len(segments)
        for (episode_index, turn_slice, _), advantage in zip(segments, advantages, strict=True):
            segment_turns = turns[episode_index][turn_slice]
            turns[episode_index][turn_slice] = [turn._replace(advantage=float(advantage)) for turn in segment_turns]
    episodes = [episode._replace(turns=turns[index]) for index, episode in enumerate(group.episodes)]
    return GroupAdvantages(
        group._replace(episodes=episodes),
        [segment for segments in comparison_groups for segment in segments],
        max(statistics.pvariance([segment.reward for segment in segments]) for segments in comparison_groups),
    )


def _score_episodes(group: Group) -> list[ScoredSegment]:
    """Return a segment for each episode. If rewards are negative, an abandoned episode gets the group's lowest."""
    rewards = [0.0 if episode.reward is None else episode.reward for episode in group.episodes]
    lowest = min(rewards)
    return [
        ScoredSegment(index, slice(0, len(episode.turns)), lowest if lowest < 0 and _is_abandoned(episode) else reward)
        for index, (episode, reward) in enumerate(zip(group.episodes, rewards, strict=True))
    ]


def _is_abandoned(episode: Episode) -> bool:
    return is_abandoned(episode.stop_reason, [turn.reward for turn in episode.turns], [episode.turns[-1].valid])


def _split_by_attempt(group: Group) -> list[list[ScoredSegment]]:
    """Return the n-th attempts of all episodes, for each n. An attempt ends with a scored turn, or has reward 0."""
    comparison_groups: list[list[ScoredSegment]] = []
    for episode_index, episode in enumerate(group.episodes):
        for attempt_index, turn_slice in enumerate(split_attempts(episode.turns)):
            if attempt_index == len(comparison_groups):
                comparison_groups.append([])
            reward = episode.turns[turn_slice.stop - 1].reward or 0.0
            comparison_groups[attempt_index].append(ScoredSegment(episode_index, turn_slice, reward))
    return comparison_groups
