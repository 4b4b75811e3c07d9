"""Simple tasks that the default model can learn in minutes, and on which no constant answer scores well.

`python scripts/skills.py FILE` writes a mixture of them and Quant Desk's families, with a test split.
"""

import argparse
import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from envs.quant_desk import generate_tasks
from envs.quant_desk.families.family import ANSWER_INSTRUCTION
from envs.tasks import Task, write_tasks

type Skill = Callable[[random.Random], tuple[str, int]]
ITEMS = "bolts nuts screws nails hinges pipes valves cables clamps springs gears belts".split()  # noqa: SIM905


def generate_table_problem(rng: random.Random) -> tuple[str, int]:
    stock = dict(zip(rng.sample(ITEMS, 6), rng.sample(range(10, 100), 6), strict=True))
    key = rng.choice(list(stock))
    rows = "\n".join(f"{item}: {amount}" for item, amount in stock.items())
    return f"Stock list:\n{rows}\nHow many {key} are in stock?", stock[key]


def generate_last_reading_problem(rng: random.Random) -> tuple[str, int]:
    readings = rng.sample(range(10, 100), 4)
    return f"A meter showed {', '.join(map(str, readings))}, in that order. What was the last reading?", readings[-1]


def generate_field_problem(rng: random.Random) -> tuple[str, int]:
    values = dict(zip(("order", "dock", "truck"), rng.sample(range(10, 100), 3), strict=True))
    key = rng.choice(list(values))
    note = "Order {order} leaves from dock {dock} on truck {truck}.".format(**values)
    return f"{note} What is the number of the {key}?", values[key]


SKILLS: dict[Skill, str] = {
    generate_table_problem: "table",
    generate_last_reading_problem: "last",
    generate_field_problem: "field",
}
"""Each problem generator, with the name that is its tasks' domain and id prefix."""
SKILL_FRACTION = 1 / 3
"""The fraction of the mixture's training tasks that are skill tasks."""
TRAIN_TASKS_PER_SKILL, TEST_TASKS_PER_SKILL = 120, 12


def generate_skill_tasks(skill: Skill, count: int, rng: random.Random, name: str = "") -> list[Task]:
    """Return `count` tasks of `skill` with distinct prompts. `name` is needed if `skill` is not in `SKILLS`."""
    name = name or SKILLS[skill]
    golds: dict[str, int] = {}
    while len(golds) < count:
        golds.update([skill(rng)])
    make_task = partial(Task, domain=name, grader={"type": "int"})
    return [
        make_task(task_id=f"{name}-{number}", prompt=f"{question} {ANSWER_INSTRUCTION}", gold=str(gold))
        for number, (question, gold) in enumerate(golds.items())
    ]


def split_skill_tasks(skills: dict[Skill, str], seed: int) -> tuple[list[Task], list[Task]]:
    """Return the training tasks and the test tasks of `skills` for `seed`."""
    rng, count = random.Random(seed), TEST_TASKS_PER_SKILL + TRAIN_TASKS_PER_SKILL
    task_lists = [generate_skill_tasks(skill, count, rng, name) for skill, name in skills.items()]
    test_tasks = [replace(task, split="test") for tasks in task_lists for task in tasks[:TEST_TASKS_PER_SKILL]]
    return [task for tasks in task_lists for task in tasks[TEST_TASKS_PER_SKILL:]], test_tasks


def build_mixture(seed: int) -> tuple[list[Task], list[Task], list[Task]]:
    """Return the training tasks, the skills' test tasks and Quant Desk's test tasks for `seed`."""
    skill_train_tasks, skill_test_tasks = split_skill_tasks(SKILLS, seed)
    desk_test_tasks = list(generate_tasks(1, seed, "test"))
    instances = round(len(skill_train_tasks) * (1 / SKILL_FRACTION - 1) / len(desk_test_tasks))
    return [*skill_train_tasks, *generate_tasks(instances, seed)], skill_test_tasks, desk_test_tasks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file
    print(f"Wrote {write_tasks((task for part in build_mixture(0) for task in part), file)} tasks to {file}")
