"""Loading a run's tasks, and their division into training and held-out tasks. It does not import torch."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from envs.errors import InputError
from envs.mixture import group_by_label, prefix_label
from envs.settings import EnvSettings
from envs.support.storage import PathOrUri, resolve_location
from envs.task_files.setting import format_sources
from envs.tasks import Task, is_held_out, partition_by_split
from rollout.dump.reader import read_splits
from rollout.evaluation.overlap import hash_problems, read_training_digests
from rollout.evaluation.task_selection import exclude_trained_by_label
from rollout.prompt_limit import reject_oversized_prompts
from rollout.run.manifest import read_manifest
from rollout.run.resume import restore_stored_defaults
from trainer.settings import TrainSettings

log = logging.getLogger(__name__)


class TaskPartition(NamedTuple):
    training: list[Task]
    held_out: list[Task]
    """The tasks to evaluate on. They are disjoint from `training`."""
    training_digests: set[str]
    """The problem digests of `training`, and of the tasks that `policy.model` is known to be trained on."""


class RunTasks(NamedTuple):
    loaded: list[Task]
    """The tasks of `env.tasks`, in any split."""
    partition: TaskPartition
    source: str
    """The origin of the partition's tasks, for error messages."""


def load_run_tasks(settings: TrainSettings, out: PathOrUri) -> RunTasks:
    """Load and partition the tasks of the run in `out`, and reject a prompt that is far too long."""
    settings = restore_stored_defaults(settings, out)
    partition = partition_tasks(settings, tasks := settings.env.load_tasks(), out)
    source = " or ".join(map(str, [*settings.env.tasks, *settings.eval.tasks]))
    reject_oversized_prompts(settings, [*partition.training, *partition.held_out], source)
    return RunTasks(tasks, partition, source)


def partition_tasks(settings: TrainSettings, tasks: Sequence[Task], out: PathOrUri | None = None) -> TaskPartition:
    """Partition `tasks` by split. One that has a row in the dump of the run in `out` stays a training task."""
    components, weights, tasks_by_label = settings.env.components, settings.env.weights, group_by_label(tasks)
    needs_rows = not all(weights.values()) or any(is_held_out(task.split) for task in tasks)
    trained_splits = _read_trained_splits(out) if needs_rows else {}
    training, candidates, digests = [], {}, read_training_digests(settings.policy.model)
    for label, env in components.items():
        subset = tasks_by_label[label]
        if weights[label] or any(task.task_id in trained_splits for task in subset):
            with prefix_label(label):
                label_training, candidates[label] = _split_tasks(env, subset, trained_splits)
            training += label_training
            digests |= hash_problems(label_training, env)
        else:
            candidates[label] = partition_by_split(subset)[1] or subset
        if sources := env.select_held_out_sources(settings.eval.tasks):
            components[label] = env.replace_tasks(sources)
            eval_tasks = components[label].load_tasks()
            candidates[label] = partition_by_split(eval_tasks)[1] or eval_tasks
    return TaskPartition(training, exclude_trained_by_label(candidates, digests, components), digests)


def _split_tasks(
    env: EnvSettings, tasks: Sequence[Task], trained_splits: Mapping[str, str]
) -> tuple[list[Task], list[Task]]:
    """Return the training and the held-out `tasks` of `env`. `trained_splits` has the split of each trained task."""
    # A task whose split differs from its row's was edited, which `open_run` reports.
    trained_ids = {
        task.task_id
        for task in tasks
        if is_held_out(task.split) and is_held_out(trained_splits.get(task.task_id, "train"))
    }
    if all(is_held_out(task.split) for task in tasks):
        if not trained_ids:
            source = format_sources(env.tasks) or env.name
            raise InputError(
                f"{source}: every task has a held-out split, such as {tasks[0].split!r:.60}, so there "
                'is nothing to train on. Add training tasks, or train on them anyway with --env.columns.split "".'
            )
        trained_ids = {task.task_id for task in tasks}
    if trained_ids:
        log.warning(
            "This run already trains on %d tasks with a held-out split. They remain training tasks and are not "
            "evaluated on; disregard any earlier held-out score of them. To hold them out, use a new --out directory",
            len(trained_ids),
        )
    training = [task for task in tasks if task.task_id in trained_ids or not is_held_out(task.split)]
    held_out = partition_by_split([task for task in tasks if task.task_id not in trained_ids])[1]
    if held_out:
        log.info("%d tasks are held out of training by their split", len(tasks) - len(training))
    return training, held_out


def _read_trained_splits(out: PathOrUri | None) -> dict[str, str]:
    """Return the split of each task that the run in `out` has trained on, by task id."""
    if out and ((path := resolve_location(out)) / "run.json").exists() and read_manifest(path)["command"] == "train":
        return read_splits(path)
    return {}
