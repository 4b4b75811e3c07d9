"""Detection of evaluation tasks that are also training tasks, of this run or the one that produced the model."""

import hashlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from envs.errors import InputError
from envs.messages import Message
from envs.mixture import remove_label
from envs.settings import EnvSettings
from envs.task_files.setting import format_sources
from envs.tasks import Task
from rollout.dump.reader import read_rows
from rollout.dump.rows import list_turn_indices
from rollout.dump.schema import Row
from rollout.run.manifest import compute_task_fingerprint, read_manifest

TRAINING_DIGESTS_KEY = "training_digests"
"""The optional key of `run.json` with the problem digests of all tasks that the run's weights are trained on."""

log = logging.getLogger(__name__)


def hash_problem(task: Task, env: EnvSettings, *, with_derived_seed: bool = False) -> str:
    """Return a digest of the policy's input for `task`, ignoring its id, labels, gold, grader and white space."""
    messages = [(message.role, message.content) for message in task.build_prompt_messages("")]
    return _hash_input(messages, env.spec.get_problem_inputs(remove_label(task), with_derived_seed=with_derived_seed))


def hash_problems(tasks: Iterable[Task], env: EnvSettings) -> set[str]:
    """Return the digests of `tasks`. Include the id-derived seed where it is the only difference between tasks."""
    tasks_by_digest = defaultdict(list)
    for task in tasks:
        tasks_by_digest[hash_problem(task, env)].append(task)
    return {
        digest if len(equal_tasks) == 1 else hash_problem(task, env, with_derived_seed=True)
        for digest, equal_tasks in tasks_by_digest.items()
        for task in equal_tasks
    }


def hash_prompts(messages: Iterable[Message]) -> list[str]:
    """Return a digest of each user message in `messages` together with the earlier ones, ignoring white space.

    In fine-tuning data, a task's prompt can be any user message, and an environment may have added a system prompt.
    """
    digest, digests = hashlib.sha256(b"prompt"), []
    for message in messages:
        if message.role == "user":
            digest.update(f" {_remove_white_space(message.content)}".encode(errors="replace"))
            digests.append(digest.hexdigest()[:16])
    return digests


def select_untrained(tasks: Sequence[Task], digests: Collection[str], env: EnvSettings) -> list[Task]:
    """Return the `tasks` of which no problem digest, prompt digest or fingerprint is in `digests`.

    A prompt that different problems in `tasks` share, such as those of several seeds, identifies none of them.
    """
    keys = [(hash_problem(task, env), hash_prompts(task.build_prompt_messages(""))[-1]) for task in tasks]
    problem_counts = Counter(prompt for _, prompt in set(keys))

    def is_trained(task: Task, problem: str, prompt: str) -> bool:
        candidates = [problem, hash_problem(task, env, with_derived_seed=True), compute_task_fingerprint(task)]
        candidates += [prompt] if problem_counts[prompt] == 1 else []
        return any(candidate in digests for candidate in candidates)

    return [task for task, key in zip(tasks, keys, strict=True) if not is_trained(task, *key)]


def exclude_trained(held_out: Sequence[Task], digests: Collection[str], env: EnvSettings, hint: str = "") -> list[Task]:
    """Apply `select_untrained` to `held_out` and log the excluded count. If none remain, raise with `hint`."""
    untrained = select_untrained(held_out, digests, env)
    if held_out and not untrained:
        source = format_sources(env.tasks) or env.name
        raise InputError(f"{source}: every held-out task is a training task too. {hint}".strip())
    if len(untrained) < len(held_out):
        log.info("%d held-out tasks are training tasks too, and are not evaluated on", len(held_out) - len(untrained))
    return untrained


def read_training_digests(model: str) -> set[str]:
    """Return the digests of the training tasks, if `model` is a subdirectory of a run, such as `model/` or `best/`."""
    directory = Path(model).expanduser().resolve()
    if directory.match("checkpoints/step-*/model"):
        directory = directory.parents[1]
    if not (directory.is_dir() and (directory.parent / "run.json").is_file()):
        return set()
    try:
        manifest = read_manifest(directory.parent)
    except InputError as error:  # Another program's `run.json` does not prevent the use of a model.
        log.warning("The training tasks of %s are unknown: %s", model, error)
        return set()
    if TRAINING_DIGESTS_KEY in manifest or manifest["command"] != "train":
        return set(manifest.get(TRAINING_DIGESTS_KEY, ()))
    digests = set()
    for row in read_rows(directory.parent):
        if (task_fingerprint := manifest["tasks"][row["metadata"]["task_id"]]) not in digests:
            digests.update([task_fingerprint, *_hash_row(row)])
    return digests


def _hash_row(row: Row) -> Iterator[str]:
    """Yield candidate problem digests for the task of `row`, whose system message is a suffix of the row's."""
    if row.get("agent"):  # The agent wrote the messages, so only `prompt` is the task's.
        yield _hash_input([("user", row["prompt"])], {})
        return
    _, prompt_length = list_turn_indices(row)[0]
    prompt = [(message["role"], message["content"]) for message in row["messages"][:prompt_length]]
    paragraphs = prompt.pop(0)[1].split("\n\n") if prompt[0][0] == "system" else []
    yield _hash_input(prompt, {})
    for index in range(len(paragraphs)):
        yield _hash_input([("system", "".join(paragraphs[index:])), *prompt], {})


def _hash_input(messages: Sequence[tuple[str, str]], inputs: dict[str, Any]) -> str:
    text = json.dumps(_remove_white_space([messages, inputs]), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _remove_white_space(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _remove_white_space(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_remove_white_space(item) for item in value]
    return "".join(value.split()) if isinstance(value, str) else value
