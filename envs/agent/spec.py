"""The spec of the agent environment."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, override

from envs.agent.command_agent import CommandAgent
from envs.agent.environment import Agent, AgentEpisode
from envs.agent.function_agent import FunctionAgent
from envs.base import EnvironmentFactory, EnvironmentSpec
from envs.errors import InputError
from envs.registry import create_spec
from envs.sandbox.checker import require_programs
from envs.sandbox.sandbox import Sandbox
from envs.sandbox.task import is_scored, parse_setup, prepare_task
from envs.tasks import Task

_GRADING_ENVIRONMENT = "quant_desk"
_AGENT_SETTINGS = ("command", "agent", "allow", "sandbox", "limits", "max_turns")
_MEASUREMENT_BACKOFF = 200
"""Hundreds of agents may run at once, and each measurement lists every process of the node."""


class AgentSpec(EnvironmentSpec):
    setting_names = frozenset({*_AGENT_SETTINGS, "reply", "grader"})
    tasks_have_prompts = True
    tasks_are_questions = True
    has_builtin_tasks = True

    @override
    def create_factory(self, tasks: Iterable[Task] = (), group_size: int = 1) -> EnvironmentFactory:
        settings, agent = self.settings, self._create_agent(self.settings.tasks)
        sandbox = Sandbox(settings.sandbox, settings.limits, _MEASUREMENT_BACKOFF if settings.command else 5)
        if agent.needs_workspace:
            sandbox.verify_startup()
            require_programs(sandbox, tasks)
        elif task := next((task for task in tasks if task.extra.get("files") or task.extra.get("check")), None):
            raise InputError(f"Task {task.task_id} has files or a check, so env.agent needs the parameter run_command.")
        if isinstance(agent, CommandAgent):
            agent.verify_startup(sandbox, {name for task in tasks for name in parse_setup(task).files})
        grading, system_prompt = self._grading_spec.create_factory(tasks), settings.system_prompt or ""
        return EnvironmentFactory(
            lambda task: AgentEpisode(task, agent, sandbox, grading.make_env(task), system_prompt),
            is_scored=lambda task: is_scored(task) or grading.is_scored(task),
            runs_agent=True,
        )

    @override
    def stream_tasks(self, *, held_out: bool = False) -> Iterator[Task]:
        self.check_sources_hidden(self.settings.tasks)  # These may be the tasks of `eval.tasks`.
        return super().stream_tasks(held_out=held_out)

    @override
    def check_sources_hidden(self, sources: Sequence[Path]) -> None:
        if self.settings.command:
            self._create_agent(sources)

    @override
    def prepare_task(self, task: Task) -> Task:
        setup = prepare_task(task).extra
        task = replace(task, gold=None, alternatives=(), grader=None, extra={}) if "check" in setup else task
        task = self._grading_spec.prepare_task(task)
        return replace(task, extra=task.extra | setup)

    @override
    def generate_tasks(self, *, held_out: bool) -> Iterator[Task]:
        return self._grading_spec.generate_tasks(held_out=held_out)

    @override
    def generate_benchmark_tasks(self, count: int) -> list[Task]:
        return self._grading_spec.generate_benchmark_tasks(count)

    @override
    def check_submitted_tasks(self, tasks: Sequence[Task]) -> None:
        if any(task.extra for task in tasks):
            self.create_factory(tasks)

    @override
    def read_sources(self) -> dict[str, bytes]:
        return CommandAgent(command, self.settings).read_sources() if (command := self.settings.command) else {}

    @override
    def get_problem_inputs(self, task: Task, *, with_derived_seed: bool) -> dict[str, Any]:
        return {"files": files} if (files := task.extra.get("files")) else {}

    @cached_property
    def _grading_spec(self) -> EnvironmentSpec:
        """The environment that grades an answer as the free text of a single attempt."""
        settings = self.settings
        defaults = {name: type(settings).model_fields[name].default for name in _AGENT_SETTINGS}
        reply = "text" if settings.reply == "auto" else settings.reply
        return create_spec(
            settings.model_copy(update=defaults | {"name": _GRADING_ENVIRONMENT, "attempts": 1, "reply": reply})
        )

    def _create_agent(self, hidden_sources: Sequence[Path]) -> Agent:
        settings = self.settings
        if settings.agent and not settings.command:
            if settings.allow:
                raise InputError("env.allow applies only to env.command: env.agent runs outside the sandbox.")
            return FunctionAgent(settings.agent, settings.timeout)
        if settings.agent or not (settings.command and settings.command.strip()):
            raise InputError(
                'The agent environment needs exactly one of env.command, such as "python my_agent.py", '
                "and env.agent, such as my_agent.py:run_agent."
            )
        agent = CommandAgent(settings.command, settings)
        if settings.sandbox != "none":
            agent.check_hidden(hidden_sources)
        return agent
