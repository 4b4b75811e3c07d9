"""Validation and normalization of a Quant Desk task from a file or a request."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from envs.rewards.answer_extraction import find_marked_answer
from envs.rewards.graders import DEFAULT_GRADER, make_grader
from envs.tasks import Task


def prepare_task(task: Task, find_answer: Callable[[str], str | None] = find_marked_answer) -> Task:
    """Return `task` with a grader, the final answer as gold, and no extras. Raise `ValueError` if ungradable."""
    if task.gold is None:
        if task.grader is not None:
            raise ValueError("the task has a grader but no gold")
        return replace(task, extra={})
    if task.grader is None and task.gold.isdecimal() and not task.alternatives:  # An integer needs no validation.
        return replace(task, grader=dict(DEFAULT_GRADER), extra={})
    if task.grader is not None:
        with suppress(ValueError):
            return _replace_gold(task, task.gold)
    answer = find_answer(task.gold)
    if answer == "":
        raise ValueError(f"gold ends with an incomplete final answer: {task.gold[-60:]!r}")
    return _replace_gold(task, answer or task.gold.strip())


def _replace_gold(task: Task, gold: str) -> Task:
    if make_grader(task.grader, gold)(gold) != 1:
        raise ValueError(f"gold {gold!r:.60} does not score 1 with the task's grader")
    # A dataset's aliases include strings such as "$", which are no reason to reject the task.
    alternatives = tuple(text for text in task.alternatives if _is_gradable(task, text))
    return replace(task, gold=gold, alternatives=alternatives, grader=task.grader or dict(DEFAULT_GRADER), extra={})


def _is_gradable(task: Task, gold: str) -> bool:
    try:
        return make_grader(task.grader, gold)(gold) == 1
    except ValueError:
        return False
