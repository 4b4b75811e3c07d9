"""Training samples: the learner's only input. Shape: T tokens of one sequence."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollout.types import Episode, Logprobs, Tokens, Turn
from trainer.advantages import GroupAdvantages


@dataclass(frozen=True)
class TrainingSample:
    """One sequence. Every array has T entries, and an entry counts only where `loss_mask` is true."""

    tokens: Tokens
    loss_mask: NDArray[np.bool_]
    advantages: NDArray[np.float32]
    sampler_logprobs: Logprobs
    is_on_policy: bool = True
    """Whether every trained token was sampled from the learner's current weights."""

    @classmethod
    def from_positions(
        cls,
        tokens: Tokens,
        positions: Sequence[int] | NDArray[np.int64],
        sampler_logprobs: ArrayLike,
        advantages: ArrayLike = 0.0,
        is_on_policy: bool = True,
    ) -> Self:
        """Return the sample that trains on `tokens[positions]`, given values for those tokens or one for all."""
        mask_T, (advantages_T, logprobs_T) = np.zeros(len(tokens), np.bool_), np.zeros((2, len(tokens)), np.float32)
        mask_T[positions], advantages_T[positions], logprobs_T[positions] = True, advantages, sampler_logprobs
        return cls(tokens, mask_T, advantages_T, logprobs_T, is_on_policy)

    @classmethod
    def from_turns(cls, episode: Episode, turns: list[Turn], advantages: ArrayLike = 0.0, version: int = 0) -> Self:
        """Return the sample that trains the policy `version` on `turns`, which are in one branch of `episode`."""
        segment, tokens = episode._replace(turns=turns), episode.get_branch(turns[0].branch).tokens[: turns[-1].end]
        is_on_policy = segment.oldest_version == version
        return cls.from_positions(tokens, segment.sampled_positions, segment.logprobs, advantages, is_on_policy)

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        """The indices of the trained tokens."""
        return np.flatnonzero(self.loss_mask)

    @property
    def inputs(self) -> Tokens:
        """The prefix that the model must read to predict every trained token."""
        return self.tokens[: self.positions[-1]]


def mask_truncated_turns(advantages: GroupAdvantages) -> GroupAdvantages:
    """Return `advantages` without those of truncated turns, and of segments whose reward is that of such a turn."""
    episodes = [episode._replace(turns=list(episode.turns)) for episode in advantages.group.episodes]
    for episode_index, turn_slice, _ in advantages.segments:
        turns = (episode := episodes[episode_index]).turns[turn_slice]
        # An agent's reply need not be its last call. A crash has no reply, and its penalty must be trained on.
        has_reply = episode.reply is not None and not episode.error
        is_masked = episode.is_reply_truncated if has_reply else turns[-1].truncated
        episode.turns[turn_slice] = [
            turn._replace(advantage=None) if turn.truncated or is_masked else turn for turn in turns
        ]
    return advantages._replace(group=advantages.group._replace(episodes=episodes))


def build_samples(advantages: GroupAdvantages, version: int) -> list[TrainingSample]:
    """Return a sample for each branch of each segment in `advantages`. `version` is the learner's policy version.

    A turn whose advantage is None is not trained.
    """
    samples = []
    for episode_index, turn_slice, _ in advantages.segments:
        episode = advantages.group.episodes[episode_index]
        turns_by_branch = defaultdict(list)
        for turn in episode.turns[turn_slice]:
            if turn.advantage is not None:
                turns_by_branch[turn.branch].append(turn)
        for turns in turns_by_branch.values():
            token_advantages = np.concatenate(list(map(advantages.teacher_term.compute_token_advantages, turns)))
            samples.append(TrainingSample.from_turns(episode, turns, token_advantages, version))
    return samples
