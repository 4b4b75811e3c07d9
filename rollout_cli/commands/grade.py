import json
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from envs.base import ReplySetting
from envs.errors import InputError
from envs.settings import EnvSettings
from envs.support.json_io import read_records
from rollout_cli.parameters import TaskColumns, TaskFile


def grade(
    *,
    replies: Path,
    tasks: TaskFile = None,
    columns: TaskColumns = None,
    reply_format: Annotated[ReplySetting, Parameter(name="--env.reply")] = "auto",
) -> None:
    """Score completions, and print a {task_id, score} line for each.

    Args:
        replies: A JSONL file of {task_id, reply} lines.
        reply_format: The completion format: one JSON action, or free text. `auto` is `json` only for tasks in
            Quant Desk's format.
    """
    from envs.quant_desk import score_completion

    tasks_by_id = {task.task_id: task for task in EnvSettings(tasks=tasks or [], columns=columns or {}).load_tasks()}
    results = []
    for line_number, record in read_records(replies):
        source = f"{replies}:{line_number}"
        task_id, completion = str(record.get("task_id", "")).strip(), record.get("reply")
        if not task_id or not isinstance(completion, str):
            raise InputError(f'{source}: a line needs a "task_id" and a string "reply", got {record!r:.80}.')
        if (task := tasks_by_id.get(task_id)) is None:
            raise InputError(f"{source}: there is no task {task_id!r}. Pass its task file as --env.tasks.")
        if task.gold is None:
            raise InputError(f"{source}: task {task_id!r} has no gold to grade against.")
        results.append({"task_id": task_id, "score": score_completion(task, completion, reply_format)})
    for result in results:  # A separate loop, so that an invalid line leaves no partial output.
        print(json.dumps(result))
