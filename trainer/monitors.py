"""Stopping a run that has no learning signal, or whose sampler and learner disagree."""

from envs.errors import RolloutError
from rollout.service import RolloutService
from rollout.weight_transfer.base import WeightMismatchError
from trainer.learner.probe import measure_logprob_diffs
from trainer.learner.worker_group import LearnerGroup
from trainer.weight_verification import sample_probes

_MAX_CONSECUTIVE_MISMATCHES = 3


class ZeroAdvantageError(RolloutError):
    """All advantages were zero for `trainer.patience` consecutive steps."""


class ZeroAdvantageMonitor:
    def __init__(self, max_steps: int) -> None:
        self._max_steps, self._step_count = max_steps, 0

    def record_step(self, metrics: dict[str, float]) -> None:
        """Raise `ZeroAdvantageError` if `metrics` are of the `max_steps`-th consecutive step without an advantage."""
        if "cut_rate" not in metrics:  # Every group failed, which `FailureLog` handles.
            return
        self._step_count = 0 if metrics["trained_episodes"] else self._step_count + 1
        if self._step_count == self._max_steps:
            cause = "the episodes of each group have had equal rewards"
            if "teacher_kl" in metrics:
                cause = "each token has been masked or has had the teacher's probability"
            raise ZeroAdvantageError(
                f"For {self._max_steps} steps (trainer.patience) {cause}, so all advantages are zero. "
                f"{_suggest_remedy(metrics)} A run with such a change needs a new --out."
            )


def _suggest_remedy(metrics: dict[str, float]) -> str:
    if "teacher_kl" in metrics and metrics["cut_rate"] <= 0.5:
        return "Use another trainer.teacher, or turn off trainer.mask_truncated."
    if metrics.get("reward") == 1:
        return "Every task is solved. Use harder tasks."
    if metrics["cut_rate"] > 0.5:
        return f"{metrics['cut_rate']:.0%} of completions are truncated. Raise sampling.max_tokens."
    if metrics["valid_rate"] < 0.5:
        return f"Only {metrics['valid_rate']:.0%} of completions are valid. Show the format in env.system_prompt."
    if metrics["reward"] == 0:
        return "Every reward is 0. Use easier tasks, a stronger model or a larger group_size."
    return (
        f"The policy's entropy is {metrics['entropy']:.3f}. If that is near 0, raise sampling.temperature or lower "
        "trainer.learning_rate; otherwise check the reward function."
    )


class LogprobDiffMonitor:
    """Stops the run if the sampler's and the learner's log-probabilities keep differing on on-policy tokens."""

    def __init__(self, service: RolloutService, learner: LearnerGroup, max_diff: float) -> None:
        self._service, self._learner, self._max_diff = service, learner, max_diff
        self._mismatch_count = 0
        self._probed_version: int | None = None
        self._probed_diff = 0.0

    def record_step(self, step: int, diff: float | None) -> float:
        """Check and return `diff`, the mean difference in `step`. If it is None, measure it on probe requests."""
        if diff is None:
            diff = self._measure_on_probes(step)
        self._mismatch_count = 0 if diff <= self._max_diff else self._mismatch_count + 1
        if self._mismatch_count == _MAX_CONSECUTIVE_MISMATCHES:
            raise WeightMismatchError(
                f"For {_MAX_CONSECUTIVE_MISMATCHES} steps the policy's log-probabilities have differed from the "
                f"learner's by more than trainer.max_logprob_gap ({self._max_diff:g}), now by {diff:.3f}: weight "
                "updates are not taking effect, or the engine computes a different model."
            )
        return diff

    def _measure_on_probes(self, step: int) -> float:
        """Return the largest difference of any replica. Weights that have passed are not probed again."""
        if self._probed_version != self._service.version or not self._probed_diff <= self._max_diff:
            probes = sample_probes(self._service, self._learner, seed=step)
            self._probed_diff = max(self._learner.call_on_ranks(measure_logprob_diffs, probes))
            self._probed_version = self._service.version
        return self._probed_diff
