"""Selection of the tasks that a model is evaluated on."""

import logging
from collections.abc import Collection, Mapping, Sequence, Set
from pathlib import Path

from envs.mixture import group_by_label, prefix_label
from envs.settings import EnvSettings
from envs.task_files.sources import is_hub_id
from envs.tasks import Task, is_held_out, partition_by_split
from rollout.evaluation.overlap import exclude_trained, hash_problems, select_untrained
from rollout.run.manifest import compute_task_fingerprint

_TRAINING_SCORE_HINT = 'To score them as training tasks, pass their file as --env.tasks with --env.columns.split "".'

log = logging.getLogger(__name__)


def select_eval_tasks(
    env: EnvSettings,
    held_out: Path | Sequence[Path] | None,
    stored_fingerprints: Collection[str],
    training_digests: Set[str] = frozenset(),
) -> tuple[list[Task], list[Task]]:
    """Return the tasks of one environment in an evaluation's dump, and the subset to score.

    `held_out` is a task file separate from `env.tasks`. `stored_fingerprints` are those of its tasks in the dump.
    `training_digests` are those of the tasks that the model is known to be trained on.
    """

    def includes_stored_tasks(tasks: list[Task]) -> bool:
        return not stored_fingerprints or set(map(compute_task_fingerprint, tasks)).issuperset(stored_fingerprints)

    training: list[Task] = []
    if env.tasks or held_out:
        training, _, scored = partition_by_split(tasks := env.load_tasks(held_out))
    elif includes_stored_tasks(tasks := list(env.stream_tasks(held_out=True))):
        # Only a task that an OpenEnv server lists has an index, and that server may have no held-out split.
        scored = [task for task in tasks if "index" not in task.extra or is_held_out(task.split)]
        if not scored:
            log.warning("No held-out split is selected, so the server's split %s is scored", tasks[0].split)
    else:
        log.info("The stored episodes are not of the held-out tasks, so the training tasks are scored")
        tasks, scored = env.load_tasks(), []
    if held_out:
        sources = [path for path in env.tasks if path.exists() or is_hub_id(path)]
        env_tasks = env.load_tasks(sources) if sources or (not env.tasks and env.spec.has_builtin_tasks) else []
        training, scored = partition_by_split(env_tasks)[0], scored or tasks
        env = env.replace_tasks(held_out)
    if not scored:
        if training_digests and (count := len(tasks) - len(select_untrained(tasks, training_digests, env))):
            log.warning(
                "%d of these %d tasks are training tasks of the model: the score is not held out", count, len(tasks)
            )
        return tasks, tasks
    scored = exclude_trained(scored, hash_problems(training, env) | training_digests, env, _TRAINING_SCORE_HINT)
    if len(scored) < len(tasks):
        log.info("Evaluating on the %d of %d tasks that are held out", len(scored), len(tasks))
    return scored if includes_stored_tasks(scored) else tasks, scored


def exclude_mixture_training_tasks(env: EnvSettings, scored: Sequence[Task]) -> list[Task]:
    """Return `scored` without the held-out tasks that any table of the mixture `env` trains on."""
    components, tasks_by_label, digests, held_out = env.components, group_by_label(scored), set[str](), {}
    for table in env.mixture:
        if table.weight and ((component := components[table.label]).tasks or component.spec.has_builtin_tasks):
            digests |= hash_problems(partition_by_split(component.load_tasks())[0], component)
        tasks = tasks_by_label[table.label]
        if not table.weight or table.eval_tasks or any(is_held_out(task.split) for task in tasks):
            held_out[table.label] = tasks
    untrained_ids = {task.task_id for task in exclude_trained_by_label(held_out, digests, components)}
    return [task for task in scored if task.label not in held_out or task.task_id in untrained_ids]


def exclude_trained_by_label(
    held_out: Mapping[str, Sequence[Task]], digests: Collection[str], components: Mapping[str, EnvSettings]
) -> list[Task]:
    """Return the `held_out` tasks of each label in `components` whose problem is not in the training `digests`."""
    untrained = []
    for label, tasks in held_out.items():
        with prefix_label(label):
            untrained += exclude_trained(tasks, digests, components[label])
    return untrained
