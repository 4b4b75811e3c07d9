"""Evaluation on held-out tasks during training, and selection of the best model.

Each evaluation is a separate run in `eval/step-N/`. It is complete once `eval.jsonl` has its record.
"""

import json
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from envs.support.signals import defer_interrupts
from envs.support.storage import (
    Location,
    list_directory,
    read_json_lines,
    report_corruption,
    write_file,
)
from envs.tasks import Task
from rollout.collect import Collection
from rollout.dump.reader import read_rows
from rollout.dump.rows import encode_json_lines
from rollout.evaluation.evaluate import ConstantBaseline, save_scores
from rollout.metrics import prefix_metrics
from rollout.run.directory import Run, open_run, roll_back
from rollout.run.manifest import compute_task_fingerprint
from rollout.service import RolloutService
from rollout.settings import RolloutSettings
from rollout.types import derive_seed
from trainer.learner.worker_group import LearnerGroup
from trainer.settings import TrainSettings

log = logging.getLogger(__name__)


class HeldOutEvaluator:
    def __init__(self, run: Run, settings: TrainSettings, tasks: Sequence[Task], finished_steps: int) -> None:
        """Open the evaluations of `run` on `tasks`, and roll back those of steps after `finished_steps`."""
        self._run, self._settings, self._tasks = run, settings, tasks
        self._records_path, self._best_score_path = run.path / "eval.jsonl", run.path / "best" / "score.json"
        stored_records = read_json_lines(self._records_path)
        with report_corruption(self._records_path):
            self.records = [record for record in stored_records if record["step"] <= finished_steps]
        if len(self.records) < len(stored_records):
            write_file(self._records_path, encode_json_lines(*self.records))
        self._started_step = finished_steps if self._get_directory(finished_steps).exists() else None
        # An interrupted evaluation restarts: its tasks may have changed, and replay need not reproduce its weights.
        names = [path.name for path in list_directory(run.path / "eval")]
        complete_names = {self._get_directory(record["step"]).name for record in self.records}
        roll_back(run.path, [f"eval/{name}" for name in names if name not in complete_names])

    def is_due(self, step: int) -> bool:
        is_scheduled = is_evaluation_scheduled(self._settings, step)
        is_complete = any(record["step"] == step for record in self.records)
        return bool(self._tasks) and (is_scheduled or step == self._started_step) and not is_complete

    def run_evaluation(
        self,
        step: int,
        service: RolloutService,
        learner: LearnerGroup,
        measure_teacher_kl: Callable[[Location], dict[str, float]],
    ) -> dict[str, Any]:
        """Return the record of `step`, whose weights `service` must hold throughout. All steps use the same seeds."""
        log.info("Evaluating on %d held-out tasks", len(self._tasks))
        with open_run(self._get_directory(step), "collect", self._build_settings(step, service), self._tasks) as run:
            collection = Collection(run, self._tasks, service.runner)
            collection.run_episodes(service, on_idle=learner.check_health)
            if collection.cost_limit.is_reached:
                collection.check_complete()
            scored_tasks = self._select_scored_tasks(run)
            scores = save_scores(run, scored_tasks, self._baseline) if scored_tasks else {}
        failed_count = len(self._tasks) * run.settings.group_size - collection.stored_count
        record: dict[str, Any] = {"step": step}
        if scores:
            record |= _select_means(scores["all"])
            for label, summary in scores.get("label", {}).items():
                record |= prefix_metrics(label, _select_means(summary))
            record |= {f"reward_{bound}": scores["all"]["reward"][bound] for bound in ("low", "high")}
        record |= {"failed_episodes": scores.get("failed_episodes", failed_count), **measure_teacher_kl(run.path)}
        with defer_interrupts():
            is_best = self._save_if_best(record, service, learner)
            self.records.append(record)
            write_file(self._records_path, encode_json_lines(*self.records))
        log.info("Held out, at step %d: %s%s", step, _format_summary(record), "  (the best so far)" * is_best)
        for label, summary in scores.get("label", {}).items():
            log.info("  %s: %s", label, _format_summary(_select_means(summary)))
        return record

    @cached_property
    def _baseline(self) -> ConstantBaseline:
        return ConstantBaseline.from_tasks(self._settings.env, self._tasks)

    def _select_scored_tasks(self, run: Run) -> Sequence[Task]:
        """Return the tasks that have a reward in `run`. Only distillation alone allows others."""
        if self._settings.trainer.uses_reward:
            return self._tasks
        is_scored = {row["metadata"]["task_id"]: row["metadata"]["reward"] is not None for row in read_rows(run.path)}
        # A task with only failed episodes has no row. If there is no row at all, `save_scores` reports that.
        default = not is_scored or any(is_scored.values())
        return [task for task in self._tasks if is_scored.get(task.task_id, default)]

    def _get_directory(self, step: int) -> Location:
        return self._run.path / "eval" / f"step-{step:06d}"

    def _build_settings(self, step: int, service: RolloutService) -> RolloutSettings:
        settings = self._settings
        fields = settings.model_dump(include=set(RolloutSettings.model_fields))
        fields["env"]["tasks"] = settings.eval.tasks or settings.env.tasks
        fields["policy"]["model"] += f" after {step} steps"
        fields["sampling"]["max_tokens"] = service.runner.max_tokens
        if settings.eval.temperature is not None:
            fields["sampling"]["temperature"] = settings.eval.temperature
        return RolloutSettings.model_validate(fields | {"group_size": settings.eval.group_size, "traces": False})

    def _save_if_best(self, record: dict[str, Any], service: RolloutService, learner: LearnerGroup) -> bool:
        """Save the model to `best/` and return True, unless `record` is no better than the best on the same tasks."""
        parts: list[object] = [sorted(map(compute_task_fingerprint, self._tasks))]
        if self._settings.eval.temperature not in (None, self._settings.sampling.temperature):
            parts.append(self._settings.eval.temperature)  # Scores at different temperatures are not comparable.
        tasks_digest = f"{derive_seed(*parts):x}"
        if self._best_score_path.exists():
            with report_corruption(self._best_score_path):
                best_record = json.loads(self._best_score_path.read_bytes())
                if best_record["tasks_digest"] == tasks_digest and not is_better_evaluation(record, best_record):
                    return False
        learner.save_model(service.runner.tokenizer, "best")
        write_file(self._best_score_path, encode_json_lines(record | {"tasks_digest": tasks_digest}))
        return True


def is_evaluation_scheduled(settings: TrainSettings, step: int) -> bool:
    """Return whether an evaluation follows `step`: step 0, each multiple of `eval.every`, and the last step."""
    return step % settings.eval.every == 0 or step >= settings.steps


def is_better_evaluation(new: dict[str, Any], old: dict[str, Any]) -> bool:
    """Return whether the record `new` has a higher reward than `old`, and no more failed episodes.

    If either has no reward, it must have a lower `teacher_kl` instead.
    """
    if new["failed_episodes"] > old["failed_episodes"]:
        return False
    if "reward" not in new or "reward" not in old:
        return new["teacher_kl"] < old["teacher_kl"]
    # If rewards are negative, an abandoned episode (`gave_up`) counts as the lower confidence bound, not as 0.
    lowest = min(0, *(record["reward_low"] or record["reward"] for record in (new, old)))
    new_score, old_score = (record["reward"] + record.get("gave_up", 0) * lowest for record in (new, old))
    return new_score > old_score


def _select_means(summary: dict[str, Any]) -> dict[str, Any]:
    return {name: score["mean"] if isinstance(score, dict) else score for name, score in summary.items()}


def _format_summary(record: dict[str, Any]) -> str:
    baseline = f" (constant guesses: {record['guess_reward']:.3f})" if "guess_reward" in record else ""
    failed = f"  {record['failed_episodes']} failed" if record.get("failed_episodes") else ""
    truncated = f"  truncated {record['cut_rate']:.0%}" if record.get("cut_rate") else ""
    solved = f"  pass@1 {record['pass@1']:.3f}" if "pass@1" in record else ""
    reward = f"reward {record['reward']:.3f}" if "reward" in record else ""
    teacher_kl = f"  teacher KL {record['teacher_kl']:.3f}" if "teacher_kl" in record else ""
    return f"{reward}{baseline}{solved}{teacher_kl}{truncated}{failed}".lstrip()
