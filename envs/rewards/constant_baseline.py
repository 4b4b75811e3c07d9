"""The constant-answer baseline: the rewards of answers that ignore the prompt."""

import json
from collections import Counter
from collections.abc import Sequence

import numpy as np

from envs.errors import InputError
from envs.rewards.exact_grader import ExactGrader
from envs.rewards.graders import Grader, make_grader
from envs.tasks import Task

MAX_GOLD_COUNT = 400
"""The number of most frequent golds used for selection. Every candidate is scored against all of them."""


def score_constant_answers(tasks: Sequence[Task], attempts: int) -> tuple[str, list[str], list[tuple[bool, float]]]:
    """Return the answer that solves the most `tasks`, `attempts` greedily selected answers, and per-task results.

    A result is whether the single answer solves the task, and the best score of the greedy answers.
    """
    best_answer, attempt_answers, graders = _select_answers(tasks, attempts)
    results = {grader: (grader(best_answer) >= 1, max(map(grader, attempt_answers))) for grader in set(graders)}
    return best_answer, attempt_answers, [results[grader] for grader in graders]


def find_best_constant_answers(tasks: Sequence[Task], attempts: int) -> list[tuple[str, float]]:
    """Return an answer for each of the `attempts`, with the mean episode reward on `tasks` up to that attempt."""
    _, attempt_answers, graders = _select_answers(tasks, attempts)
    best_scores = np.maximum.accumulate([[grader(answer) for grader in graders] for answer in attempt_answers])
    return list(zip(attempt_answers, best_scores.mean(1).tolist(), strict=True))


def _select_answers(tasks: Sequence[Task], attempts: int) -> tuple[str, list[str], list[Grader]]:
    """Return the best answer, the greedy answers, and each task's grader, shared if gold and spec are equal."""
    if any(task.gold is None for task in tasks):
        raise InputError("the constant-answer baseline requires a gold for every task, but a task has none")
    keys = [(task.gold or "", json.dumps(task.grader, sort_keys=True), task.alternatives) for task in tasks]
    counts = Counter(keys)
    graders = {key: _make_fast_grader(*key) for key in counts}
    frequent_keys, weights = zip(*counts.most_common(MAX_GOLD_COUNT), strict=True)
    candidates = list(dict.fromkeys([*map(str, range(101)), *(gold for gold, *_ in frequent_keys)]))
    scores = np.array([[graders[key](answer) for key in frequent_keys] for answer in candidates])
    best_answer = candidates[((scores >= 1) @ weights).argmax()]
    attempt_answers, best_scores = [], np.zeros(len(frequent_keys))
    for _ in range(attempts):
        index = (np.maximum(best_scores, scores) @ weights).argmax()
        best_scores = np.maximum(best_scores, scores[index])
        attempt_answers.append(candidates[index])
    return best_answer, attempt_answers, [graders[key] for key in keys]


def _make_fast_grader(gold: str, spec: str, alternatives: Sequence[str] = ()) -> Grader:
    """Return the grader of `gold` without algebra, which would take minutes for all pairs of candidates and golds."""
    if alternatives:
        graders = [_make_fast_grader(text, spec) for text in (gold, *alternatives)]
        return lambda answer: max(grader(answer) for grader in graders)
    grader = make_grader(json.loads(spec), gold)
    if isinstance(grader, ExactGrader):
        return lambda answer: float(grader.submit_answer(answer, use_algebra=False) is True)
    return grader
