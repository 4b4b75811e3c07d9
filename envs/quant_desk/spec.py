"""The spec of Quant Desk."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, override

from envs.base import EnvironmentFactory, EnvironmentSpec, ReplySetting
from envs.errors import InputError
from envs.quant_desk.environment import QuantDesk, get_default_system_prompt, resolve_reply_mode
from envs.quant_desk.generator import generate_tasks
from envs.quant_desk.prepare import prepare_task
from envs.rewards.custom_grader import ScoringFunction, run_grader
from envs.rewards.json_answer import format_gold_answer
from envs.rewards.stored_golds import find_stored_gold
from envs.tasks import Task


class QuantDeskSpec(EnvironmentSpec):
    setting_names = frozenset({"reply", "grader"})
    tasks_have_prompts = True
    tasks_are_questions = True
    has_attempts = True
    has_stateless_attempts = True
    has_builtin_tasks = True

    @property
    @override
    def is_deterministic(self) -> bool:
        return not self.settings.grader

    @property
    @override
    def uses_builtin_graders(self) -> bool:
        return not (self.settings.grader or self.settings.rewards)

    @override
    def create_factory(self, tasks: Iterable[Task] = (), group_size: int = 1) -> EnvironmentFactory:
        settings = self.settings
        make_env = partial(QuantDesk, attempts=settings.attempts, system_prompt=settings.system_prompt)
        if settings.grader:
            grader = partial(run_grader, ScoringFunction("env.grader", settings.grader, tasks))
            return EnvironmentFactory(partial(make_env, grader=grader))
        modes = {resolve_reply_mode(task, settings.reply) for task in tasks}
        is_text_only = settings.reply == "text" or modes == {"text"}
        return EnvironmentFactory(
            partial(make_env, reply=settings.reply),
            get_default_system_prompt=partial(get_default_system_prompt, reply=settings.reply),
            is_scored=lambda task: task.gold is not None,
            format_gold_answer=None if is_text_only else partial(_format_gold_action, reply=settings.reply),
        )

    @override
    def prepare_task(self, task: Task) -> Task:
        if self.settings.grader:
            return task
        return prepare_task(task) if self.settings.infers_layouts else prepare_task(task, find_stored_gold)

    @override
    def generate_tasks(self, *, held_out: bool) -> Iterator[Task]:
        return generate_tasks(1, seed=0, split="test" if held_out else "train")

    @override
    def generate_benchmark_tasks(self, count: int) -> list[Task]:
        tasks: list[Task] = []
        with suppress(InputError):  # A family has no more distinct instances.
            tasks.extend(islice(generate_tasks(sys.maxsize, seed=0), count))
        return tasks

    @override
    def get_problem_inputs(self, task: Task, *, with_derived_seed: bool) -> dict[str, Any]:
        return {}


def _format_gold_action(task: Task, reply: ReplySetting) -> str | None:
    return format_gold_answer(task) if resolve_reply_mode(task, reply) == "json" else None
