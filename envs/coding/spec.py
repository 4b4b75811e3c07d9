"""The spec of the coding environment."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, override

from envs.base import EnvironmentFactory, EnvironmentSpec
from envs.coding.environment import CodingEnvironment, get_system_prompt
from envs.coding.tool_registry import BUILTIN_TOOLS, ToolRegistry
from envs.errors import InputError
from envs.external_tools import load_tool_sources
from envs.sandbox.checker import require_programs
from envs.sandbox.sandbox import Sandbox
from envs.sandbox.task import is_scored, prepare_task
from envs.tasks import Task
from envs.tools import EpisodeTools


class CodingSpec(EnvironmentSpec):
    setting_names = frozenset({"tools", "sandbox", "limits", "max_turns", "mcp", "search_url"})
    tasks_have_prompts = True
    has_attempts = True
    requires_task_file = True

    @property
    @override
    def is_deterministic(self) -> bool:
        return not (self.settings.mcp or self.settings.search_url)

    @override
    def create_factory(self, tasks: Iterable[Task] = (), group_size: int = 1) -> EnvironmentFactory:
        settings, tool_registry = self.settings, self._tool_registry
        sandbox = self._create_sandbox(tasks)
        sources = load_tool_sources(settings)
        episode_options = settings.attempts, settings.max_turns, settings.system_prompt, sources
        return EnvironmentFactory(
            lambda task: CodingEnvironment(task, tool_registry, sandbox, *episode_options),
            [*tool_registry.schemas, *EpisodeTools(sources=sources).schemas],
            get_default_system_prompt=lambda _: get_system_prompt(tool_registry),
            is_scored=lambda task: tool_registry.can_score or is_scored(task),
        )

    @override
    def prepare_task(self, task: Task) -> Task:
        prepared = prepare_task(task)
        return replace(prepared, extra=task.extra | prepared.extra) if self._tool_registry.reads_task else prepared

    @override
    def generate_tasks(self, *, held_out: bool) -> Iterator[Task]:
        raise InputError("The coding environment needs env.tasks: a file of prompts, or of tasks with checks.")

    @override
    def check_submitted_tasks(self, tasks: Sequence[Task]) -> None:
        self._create_sandbox(tasks)

    @override
    def get_problem_inputs(self, task: Task, *, with_derived_seed: bool) -> dict[str, Any]:
        return {"files": files} if (files := task.extra.get("files")) else {}

    @cached_property
    def _tool_registry(self) -> ToolRegistry:
        return ToolRegistry(BUILTIN_TOOLS if self.settings.tools is None else self.settings.tools)

    def _create_sandbox(self, tasks: Iterable[Task]) -> Sandbox:
        """Return a sandbox that starts, and that has the programs of the checks of `tasks`."""
        sandbox = Sandbox(self.settings.sandbox, self.settings.limits)
        sandbox.verify_startup()
        require_programs(sandbox, tasks)
        return sandbox
