"""The interface of a teacher, and the scoring of sampled tokens with one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from envs.errors import InputError, RolloutError
from rollout.metrics import prefix_metrics
from rollout.types import Episode, Group, Logprobs, Turn
from trainer.data.samples import TrainingSample
from trainer.learner.worker_group import LearnerGroup

type TeacherIdentity = dict[str, Any]
"""What `run.json` stores to detect another teacher on resume."""

MIN_LOGPROB = -100.0
"""The lower bound of a teacher's log-probabilities, which keeps `teacher_kl` finite."""


class Teacher(Protocol):
    @property
    def identity(self) -> TeacherIdentity: ...

    @property
    def vocab_size(self) -> int:
        """The number of token ids that the teacher can read."""

    @property
    def runs_on_learner(self) -> bool:
        """Whether the teacher uses the learner's devices."""

    def compute_logprobs(self, samples: Sequence[TrainingSample], learner: LearnerGroup) -> list[Logprobs]:
        """Return the log-probabilities, at temperature 1, of the trained tokens of each of `samples`."""


def check_context_length(teacher_length: int | None, max_context: int) -> None:
    if teacher_length and teacher_length < max_context:
        raise InputError(
            f"trainer.teacher can score at most {teacher_length} tokens, but an episode can have {max_context}. "
            f"Set policy.max_context to {teacher_length} or less."
        )


def create_vocabulary_error(difference: str) -> InputError:
    return InputError(
        f"trainer.teacher has another vocabulary than policy.model: {difference}. Use a teacher of the same family."
    )


def create_identity_error(change: str) -> InputError:
    return InputError(
        f"trainer.teacher differs from the run's: {change}. Undo this change, or set --out to a new directory."
    )


def score_samples(teacher: Teacher, learner: LearnerGroup, samples: Sequence[TrainingSample]) -> list[Logprobs]:
    """Return `teacher.compute_logprobs` of `samples`, each of which must have a trained token, bounded below.

    A policy with a padded embedding can sample an id that the teacher lacks. It gets `MIN_LOGPROB`, and is read as 0.
    """
    readable = [replace(sample, tokens=sample.tokens * (sample.tokens < teacher.vocab_size)) for sample in samples]
    results = []
    for sample, logprobs in zip(samples, teacher.compute_logprobs(readable, learner) if samples else (), strict=True):
        if np.isnan(logprobs).any():
            raise RolloutError("trainer.teacher returned a log-probability of NaN. Check its weights and its dtype.")
        is_known = sample.tokens[sample.positions] < teacher.vocab_size
        results.append(np.where(is_known, logprobs.clip(MIN_LOGPROB), MIN_LOGPROB).astype(np.float32))
    return results


def score_groups(teacher: Teacher, learner: LearnerGroup, groups: Sequence[Group]) -> list[Group]:
    """Return `groups` with `Turn.teacher_logprobs` set. Each branch of each episode is scored as one sequence."""
    episodes = [episode for group in groups for episode in group.episodes]
    turns_by_branch: defaultdict[tuple[int, int], list[Turn]] = defaultdict(list)
    for index, episode in enumerate(episodes):
        for turn in episode.turns:
            if len(turn.logprobs):
                turns_by_branch[index, turn.branch].append(turn)
    samples = [TrainingSample.from_turns(episodes[index], turns) for (index, _), turns in turns_by_branch.items()]
    token_logprobs = {}
    for key, sample, logprobs in zip(turns_by_branch, samples, score_samples(teacher, learner, samples), strict=True):
        token_logprobs[key] = np.zeros(len(sample.tokens), np.float32)
        token_logprobs[key][sample.positions] = logprobs

    def score_turn(index: int, turn: Turn) -> Turn:
        logprobs = token_logprobs.get((index, turn.branch), turn.logprobs)
        return turn._replace(teacher_logprobs=logprobs[turn.start : turn.start + len(turn.logprobs)])

    scored_episodes = (
        episode._replace(turns=[score_turn(index, turn) for turn in episode.turns])
        for index, episode in enumerate(episodes)
    )
    return [group._replace(episodes=[next(scored_episodes) for _ in group.episodes]) for group in groups]


def compute_teacher_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Return `teacher_kl` of the scored `groups`, and in a mixture that of each label."""
    metrics = _estimate_kl([episode for group in groups for episode in group.episodes])
    for label in sorted({group.task.label for group in groups} - {""}):
        episodes = [episode for group in groups if group.task.label == label for episode in group.episodes]
        metrics |= prefix_metrics(label, _estimate_kl(episodes))
    return metrics


def _estimate_kl(episodes: Sequence[Episode]) -> dict[str, float]:
    turns = (turn for episode in episodes for turn in episode.turns)
    log_ratios = [turn.logprobs - turn.teacher_logprobs for turn in turns if turn.teacher_logprobs is not None]
    return {"teacher_kl": float(np.concatenate(log_ratios).mean())} if any(map(len, log_ratios)) else {}
