"""One optimizer step on a batch of groups, whose gradient can begin with the groups that finish first."""

import time
from collections.abc import Callable, Sequence

from rollout.types import Group
from trainer.advantages import GroupAdvantages
from trainer.data.samples import TrainingSample, build_samples
from trainer.learner.worker_group import LearnerGroup


class PolicyUpdate:
    def __init__(
        self,
        learner: LearnerGroup,
        compute_advantages: Callable[[Group], GroupAdvantages],
        version: int,
        min_prefetch_groups: float,
        score_groups: Callable[[list[Group]], list[Group]] | None = None,
    ) -> None:
        """Prepare an update of the policy `version`, which prefetches at least `min_prefetch_groups` at a time.

        `score_groups` adds the teacher's log-probabilities.
        """
        self._score_groups = score_groups
        self._learner, self._compute_advantages = learner, compute_advantages
        self._version, self._min_prefetch_groups = version, min_prefetch_groups
        self._advantages: dict[str, GroupAdvantages] = {}
        self._sent_ids: set[str] = set()
        self._token_count = self._sample_count = 0
        self.learn_seconds = self.teacher_seconds = 0.0

    def compute_advantages(self, groups: Sequence[Group]) -> list[GroupAdvantages]:
        """Return the advantages of `groups`. Those of each group are computed once."""
        new_groups = [group for group in groups if group.id not in self._advantages]
        if self._score_groups:
            start_time = time.monotonic()
            new_groups = self._score_groups(new_groups)
            self.teacher_seconds += time.monotonic() - start_time
        self._advantages |= {group.id: self._compute_advantages(group) for group in new_groups}
        return [self._advantages[group.id] for group in groups]

    def prefetch_gradients(self, groups: Sequence[Group]) -> None:
        """Accumulate the gradient of those `groups` that are new, if there are enough."""
        if len(groups) - len(self._sent_ids) >= self._min_prefetch_groups and (samples := self._take_samples(groups)):
            start_time = time.monotonic()
            self._learner.prefetch_gradients(samples)
            self.learn_seconds += time.monotonic() - start_time

    def apply_gradients(self, groups: Sequence[Group], learning_rate: float) -> dict[str, float]:
        """Take an optimizer step at `learning_rate` on all `groups`, unless the gradient is zero. Return metrics."""
        samples = self._take_samples(groups)
        episode_counts = [result.trained_episode_count for result in self.compute_advantages(groups)]
        metrics: dict[str, float] = {"trained_episodes": sum(episode_counts)}
        if groups:
            metrics["signal_rate"] = sum(map(bool, episode_counts)) / len(groups)
        if self._sample_count:
            start_time = time.monotonic()
            metrics |= self._learner.train_step(samples, self._token_count, learning_rate)
            metrics["learn_seconds"] = self.learn_seconds + time.monotonic() - start_time
        return metrics

    def _take_samples(self, groups: Sequence[Group]) -> list[TrainingSample]:
        """Return the samples of those `groups` that the learner has not received, and count them as received."""
        advantages = self.compute_advantages([group for group in groups if group.id not in self._sent_ids])
        samples = [sample for result in advantages for sample in build_samples(result, self._version)]
        self._sent_ids.update(group.id for group in groups)
        self._token_count += sum(len(sample.positions) for sample in samples)
        if self._learner.loss_function.skips_zero_advantages:  # The skipped samples still count as tokens.
            samples = [sample for sample in samples if sample.advantages.any()]
        self._sample_count += len(samples)
        return samples
