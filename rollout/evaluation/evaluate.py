"""Running held-out tasks, and writing their scores beside the dump."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from envs.errors import RolloutError
from envs.mixture import group_by_label
from envs.rewards.constant_baseline import score_constant_answers
from envs.settings import EnvSettings
from envs.support.storage import PathOrUri, list_directory, resolve_location, write_json
from envs.tasks import Task
from rollout.collect import ProgressCallback, open_collection
from rollout.defaults import resolve_sampling_defaults
from rollout.evaluation.overlap import read_training_digests
from rollout.evaluation.scores import read_scores, summarize_scores
from rollout.evaluation.task_selection import exclude_mixture_training_tasks, select_eval_tasks
from rollout.preflight import build_episode_runner
from rollout.prompt_limit import reject_oversized_prompts
from rollout.run.directory import Run
from rollout.run.manifest import read_manifest
from rollout.run.resume import restore_stored_defaults
from rollout.settings import RolloutSettings


class ConstantBaseline(NamedTuple):
    """The best constant answers and their scores. Empty unless the environment uses the built-in graders."""

    guesses: dict[str, Any] | None
    scores: dict[str, dict[str, float]]
    """The baseline's scores, by task id."""

    @classmethod
    def from_tasks(cls, env: EnvSettings, tasks: Sequence[Task]) -> "ConstantBaseline":
        if env.mixture:
            components = env.components
            baselines = [cls.from_tasks(components[label], subset) for label, subset in group_by_label(tasks).items()]
            return cls(None, {task_id: scores for entry in baselines for task_id, scores in entry.scores.items()})
        if not env.spec.uses_builtin_graders:
            return cls(None, {})
        best_answer, answer_sequence, scores = score_constant_answers(tasks, env.attempts)
        scores_by_task = {
            task.task_id: {"guess_pass@1": float(is_solved), "guess_reward": reward}
            for task, (is_solved, reward) in zip(tasks, scores, strict=True)
        }
        return cls({"pass@1": best_answer, "reward": answer_sequence}, scores_by_task)


def evaluate(
    settings: RolloutSettings,
    out: PathOrUri,
    report: ProgressCallback = lambda *_: None,
    held_out: Path | Sequence[Path] | None = None,
) -> dict[str, Any]:
    """Collect episodes in `out`, and return the scores written to its `eval.json`. Failed episodes are only counted.

    `held_out` is a task file to run instead of `env.tasks`, which are then treated as the training tasks.
    """
    settings = restore_stored_defaults(settings, out)
    directory, training_digests = resolve_location(out), read_training_digests(settings.policy.model)
    stored_tasks = read_manifest(directory)["tasks"] if list_directory(directory / "data") else {}
    tasks, scored_tasks = [], []
    for label, env in settings.env.components.items():
        fingerprints = [value for key, value in stored_tasks.items() if not label or key.startswith(f"{label}/")]
        selected, scored = select_eval_tasks(env, env.select_held_out_sources(held_out), fingerprints, training_digests)
        tasks += selected
        scored_tasks += scored
    if settings.env.mixture:
        scored_tasks = exclude_mixture_training_tasks(settings.env, scored_tasks)
    if held_out:
        settings = settings.model_copy(update={"env": settings.env.replace_tasks(held_out)})
    reject_oversized_prompts(settings, tasks)
    settings = resolve_sampling_defaults(settings, out)
    runner = build_episode_runner(settings, tasks, purpose="evaluation")
    with open_collection(settings, tasks, runner, out, report) as collection:
        if collection.cost_limit.is_reached or not collection.stored_count:
            collection.check_complete()
        return save_scores(collection.run, scored_tasks, ConstantBaseline.from_tasks(settings.env, scored_tasks))


def save_scores(run: Run, tasks: Sequence[Task], baseline: ConstantBaseline) -> dict[str, Any]:
    """Write the scores of `tasks` in `run` to its `eval.json`, with those of `baseline`, and return them."""
    scored_ids = {task.task_id for task in tasks}
    excluded_ids = [task_id for task_id in run.task_numbers if task_id not in scored_ids]
    if not (task_scores := read_scores(run.path, excluded_ids).tasks):
        raise RolloutError(f"Every episode failed. The errors are in {run.path / 'failures.jsonl'}.")
    scores = {
        "model": run.settings.policy.model,
        "failed_episodes": len(tasks) * run.settings.group_size - sum(task.episode_count for task in task_scores),
        "guesses": baseline.guesses,
        **summarize_scores(task_scores, baseline.scores),
        "left_out": excluded_ids,
    }
    write_json(run.path / "eval.json", scores, indent=2)
    return scores
