"""The GRPO training loop: get a batch, compute advantages, update the policy, sync the weights, log the metrics.

`startup.py` creates the components, and `recovery.py` restarts a failed learner.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from math import inf

from envs.support.signals import defer_interrupts
from envs.support.storage import Location, PathOrUri
from rollout.collect import ProgressCallback
from rollout.metrics import compute_step_metrics
from rollout.service import RolloutService
from rollout.settings import RolloutSettings
from rollout.types import Group
from trainer.advantages import (
    AdvantageEstimator,
    GroupAdvantages,
    TeacherTerm,
    compute_advantages,
    compute_grpo_advantages,
)
from trainer.data.partition import RunTasks
from trainer.data.samples import mask_truncated_turns
from trainer.learning_rate import compute_learning_rate
from trainer.monitors import LogprobDiffMonitor, ZeroAdvantageMonitor
from trainer.notices import NoticeLogger
from trainer.policy_update import PolicyUpdate
from trainer.recovery import run_with_recovery, save_checkpoint
from trainer.settings import TrainSettings
from trainer.startup import TrainingComponents, start_training
from trainer.state import TrainState
from trainer.teacher.base import compute_teacher_metrics, score_groups
from trainer.teacher.held_out import measure_dump_kl
from trainer.trackers import prefix_eval_metrics

type Metrics = dict[str, float]


def train(
    settings: RolloutSettings,
    out: PathOrUri,
    report: ProgressCallback = lambda *_: None,
    advantages: AdvantageEstimator | None = None,
    on_start: Callable[[RolloutService], object] = lambda _: None,
    tasks: RunTasks | None = None,
) -> None:
    """Train until `settings.steps`, resuming the run in `out` if there is one.

    `report` receives the metrics of each step. `advantages` replaces GRPO's estimator. `on_start` receives the
    service, with which `report` may sample from the latest weights. `tasks` is a result of `load_run_tasks`.
    """
    settings = TrainSettings.model_validate(settings)  # `RolloutSettings` get the trainer's defaults.
    estimator = advantages or partial(compute_grpo_advantages, scale=settings.trainer.scale_advantages)
    with start_training(settings, out, tasks) as components:
        if components is not None:
            on_start(components.service)
            loop = GrpoLoop(components, estimator, report)
            run_with_recovery(components, loop.run_steps, loop.replay_step)


class GrpoLoop:
    def __init__(self, components: TrainingComponents, estimator: AdvantageEstimator, report: ProgressCallback) -> None:
        self._components, self._settings, self._report = components, components.settings, report
        self._journal, self._service, self._learner = components.journal, components.service, components.learner
        self._estimator = estimator if self._settings.trainer.uses_reward else None
        self._has_attempts_by_label, self._teacher = self._settings.env.has_attempts_by_label, components.teacher
        self._teacher_shares_gpu = bool(components.shared_gpu and self._teacher and self._teacher.runs_on_learner)
        self._pause_sampling = components.shared_gpu.pause_sampling if components.shared_gpu else nullcontext
        self._logprob_monitor = LogprobDiffMonitor(self._service, self._learner, self._settings.trainer.max_logprob_gap)
        self._advantage_monitor = ZeroAdvantageMonitor(self._settings.trainer.patience)
        self._notice_logger = NoticeLogger(components.path)

    def run_steps(self) -> None:
        """Run the steps after the journal's last, with checkpoints and evaluations between them."""
        if shared_gpu := self._components.shared_gpu:
            shared_gpu.resume_sampling()  # A learner that failed in a step has left it paused.
        while (step := self._journal.state.step + 1) <= self._settings.steps:
            if (step - 1) % self._settings.trainer.checkpoint_every == 0:
                save_checkpoint(self._components)
            self._evaluate_if_due()
            metrics = self._run_step(step)
            self._components.log_metrics(metrics)
            self._report(step, self._settings.steps, metrics)
            self._notice_logger.record_step(metrics)
            self._advantage_monitor.record_step(metrics)
        save_checkpoint(self._components)
        self._evaluate_if_due()

    def replay_step(self, groups: Sequence[Group], learning_rate: float) -> None:
        """Repeat a committed step's update on its stored `groups` at its `learning_rate`, for a restored learner."""
        update = self._create_update(is_replay=True)
        advantages = update.compute_advantages(groups)
        with self._pause_sampling():
            update.apply_gradients(groups, learning_rate)
        self._components.task_sampler.priorities.record_groups(advantages)

    def _run_step(self, step: int) -> Metrics:
        """Run `step` and return its metrics. Nothing is stored before the update, so a failed step can be retried."""
        components, version, start_time = self._components, self._journal.state.version, time.monotonic()

        update = self._create_update()
        self._service.read_busy_seconds()  # Discards the sampling since the last batch, such as an evaluation's.
        batch = components.buffer.get_batch(self._learner.check_health, update.prefetch_gradients)
        idle_fraction = max(0.0, 1 - self._service.read_busy_seconds() / (time.monotonic() - start_time))
        wait_seconds = time.monotonic() - start_time - update.learn_seconds - update.teacher_seconds
        rollout_metrics = compute_step_metrics(batch.groups, self._has_attempts_by_label)
        metrics = {"step": step, **rollout_metrics, "failed_groups": len(batch.errors)}
        metrics |= {"staleness": batch.staleness, "wait_seconds": wait_seconds}
        metrics["env_wait_seconds"] = idle_fraction * wait_seconds

        if not self._teacher_shares_gpu:  # Sampling continues and Ctrl-C works while an endpoint is unavailable.
            update.compute_advantages(batch.groups)
        learning_rate = compute_learning_rate(self._settings.trainer, step, self._settings.steps)
        with defer_interrupts():
            with self._pause_sampling():
                metrics |= update.apply_gradients(batch.groups, learning_rate)
                if "grad_norm" in metrics:
                    version += 1
                    metrics |= self._sync_weights(version)
            metrics["logprob_gap"] = self._logprob_monitor.record_step(step, metrics.get("logprob_gap"))

            advantages = update.compute_advantages(batch.groups)
            groups = [result.group for result in advantages]
            components.dump.write_step(step, batch.specs, groups, batch.errors)
            if self._teacher:  # A replay must not depend on the teacher, which may be down or nondeterministic.
                self._journal.replace_groups(step, groups)
                metrics |= compute_teacher_metrics(groups) | {"teacher_seconds": update.teacher_seconds}
            metrics |= {"policy_version": version, "step_seconds": time.monotonic() - start_time}
            metrics["tokens_per_second"] = metrics["sampled_tokens"] / metrics["step_seconds"]
            state = TrainState(step, version, batch.task_positions[-1], components.buffer.get_positions_after(step))
            self._journal.commit_step(state, metrics)
            components.task_sampler.priorities.record_groups(advantages)
        return metrics

    def _compute_advantages(self, group: Group) -> GroupAdvantages:
        by_attempt = self._settings.trainer.credit == "attempt" and self._has_attempts_by_label[group.task.label]
        advantages = compute_advantages(group, by_attempt=by_attempt, estimator=self._estimator)
        if self._teacher:
            term = TeacherTerm(self._settings.trainer.teacher_weight, self._settings.sampling.temperature)
            advantages = advantages._replace(teacher_term=term)
        return mask_truncated_turns(advantages) if self._settings.trainer.mask_truncated else advantages

    def _create_update(self, *, is_replay: bool = False) -> PolicyUpdate:
        # With its own GPUs, the learner would otherwise be idle until the batch's last group finishes.
        is_separate = self._service.placement.is_disaggregated
        prefetch_groups = self._settings.trainer.groups_per_step / 4 if is_separate else inf
        score = partial(score_groups, self._teacher, self._learner) if self._teacher and not is_replay else None
        version = self._journal.state.version
        return PolicyUpdate(self._learner, self._compute_advantages, version, prefetch_groups, score)

    def _sync_weights(self, version: int) -> Metrics:
        if shared_gpu := self._components.shared_gpu:
            shared_gpu.release_activations()
        start_time = time.monotonic()
        stats = self._service.sync_weights(self._learner, version)
        seconds = time.monotonic() - start_time
        return {"sync_seconds": seconds, "sync_bytes": stats.bytes, "pause_seconds": stats.pause_seconds}

    def _evaluate_if_due(self) -> None:
        evaluator, step = self._components.evaluator, self._journal.state.step
        if evaluator.is_due(step):
            record = evaluator.run_evaluation(step, self._service, self._learner, self._measure_teacher_kl)
            self._components.log_metrics(prefix_eval_metrics(record))

    def _measure_teacher_kl(self, directory: Location) -> Metrics:
        """Return `teacher_kl` on the dump in `directory`, if the run has a teacher."""
        if not self._teacher:
            return {}
        with self._pause_sampling() if self._teacher_shares_gpu else nullcontext():
            return measure_dump_kl(self._teacher, self._learner, directory)
