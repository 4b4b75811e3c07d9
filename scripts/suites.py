"""The task suites of the sample-efficiency benchmark. Results are comparable only while these tasks are unchanged.

mixture   Quant Desk's 36 families, and three skills that the default model can learn
hard      skills on which under 2% of the default model's first attempts succeed
feedback  skills whose feedback is informative: higher or lower, or the message of a failed assertion
"""

import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from skills import ITEMS, SKILL_FRACTION, build_mixture, split_skill_tasks

from envs.quant_desk import SYSTEM_PROMPT
from envs.rewards.json_answer import ANSWER_FORMAT, extract_json_answer
from envs.tasks import Task


class Suite(NamedTuple):
    training_tasks: list[Task]
    held_out_sets: list[tuple[float, list[Task]]]
    """The held-out score is the sum of each weight times the mean first-attempt score on its tasks."""
    target: float
    env: Mapping[str, Any] = {}
    """The `env` settings besides the tasks."""


def generate_suffix_problem(rng: random.Random) -> tuple[str, int]:
    suffix = rng.randrange(10, 100)
    return f"A ticket has the code {rng.randrange(100, 1000)}{suffix}. What are its last two digits?", suffix


def generate_concatenation_problem(rng: random.Random) -> tuple[str, int]:
    row, seat = rng.sample(range(10, 100), 2)
    rule = "A code is the row followed by the seat, with no space."
    return f"{rule} The row is {row} and the seat is {seat}. What is the code?", row * 100 + seat


def generate_column_problem(rng: random.Random) -> tuple[str, int]:
    table = {item: rng.sample(range(100, 1000), 3) for item in rng.sample(ITEMS, 5)}
    rows, key = "\n".join(", ".join(map(str, [item, *row])) for item, row in table.items()), rng.choice(list(table))
    return f"Item, ordered, shipped, returned:\n{rows}\nHow many {key} were returned?", table[key][-1]


def generate_successor_problem(rng: random.Random) -> tuple[str, int]:
    number = rng.randrange(100, 1000)
    return f"The last invoice had the number {number}. What is the number of the next invoice?", number + 1


def generate_queue_problem(rng: random.Random) -> tuple[str, int]:
    queue, index = rng.sample(range(100, 1000), 6), rng.randrange(5)
    question = f"A queue holds {', '.join(map(str, queue))}. Which number comes right after {queue[index]}?"
    return question, queue[index + 1]


def generate_program_problem(rng: random.Random) -> tuple[str, int]:
    values = rng.sample(range(10, 100), 5)
    return f"values = {values}\nvalues.reverse()\nresult = values[0]\nWhat is the result?", values[-1]


def grade_with_feedback(reply: str, task: Task) -> dict[str, Any]:
    try:
        answer, gold = int(extract_json_answer(reply)), int(task.gold or "")
    except ValueError:
        return {"score": 0, "feedback": f"Reply only {ANSWER_FORMAT}"}
    hint = f"The answer is {'higher' if gold > answer else 'lower'} than {answer}."
    assertion = f"AssertionError: expected {gold}, got {answer}"
    return {"score": float(answer == gold), "feedback": assertion if task.domain == "program" else hint}


def build_mixture_suite(seed: int) -> Suite:
    training_tasks, skill_tasks, desk_tasks = build_mixture(seed)
    return Suite(training_tasks, [(SKILL_FRACTION, skill_tasks), (1 - SKILL_FRACTION, desk_tasks)], target=0.2)


def build_hard_suite(seed: int) -> Suite:
    skills = {generate_suffix_problem: "suffix", generate_concatenation_problem: "code"}
    training_tasks, test_tasks = split_skill_tasks(skills | {generate_column_problem: "column"}, seed)
    return Suite(training_tasks, [(1, test_tasks)], target=0.2)


def build_feedback_suite(seed: int) -> Suite:
    skills = {generate_successor_problem: "successor", generate_queue_problem: "queue"}
    training_tasks, test_tasks = split_skill_tasks(skills | {generate_program_problem: "program"}, seed)
    env = {"grader": grade_with_feedback, "system_prompt": SYSTEM_PROMPT}
    return Suite(training_tasks, [(1, test_tasks)], target=0.5, env=env)


SUITES: dict[str, Callable[[int], Suite]] = {
    "mixture": build_mixture_suite,
    "hard": build_hard_suite,
    "feedback": build_feedback_suite,
}
"""The function that builds each suite from a seed. Each seed has its own training and held-out tasks."""
