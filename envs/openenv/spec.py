"""The spec of an environment that OpenEnv servers host."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, override

from envs.base import EnvironmentFactory, EnvironmentSpec
from envs.errors import InputError
from envs.openenv.connection_pool import ConnectionPool
from envs.openenv.discovery import discover_servers, list_tasks
from envs.openenv.environment import OpenEnv, OpenEnvConfig
from envs.tasks import HELD_OUT_SPLITS, Task, add_seed

_LABEL_FIELDS = "task_id", "split", "domain", "difficulty"


class OpenEnvSpec(EnvironmentSpec):
    setting_names = frozenset({"url", "command", "limits", "max_turns", "reward", "seeds"})
    checks_groups_at_start = True

    @override
    def create_factory(self, tasks: Iterable[Task] = (), group_size: int = 1) -> EnvironmentFactory:
        self._check_server_settings()
        settings, checks_determinism = self.settings, group_size > 1
        info = discover_servers(settings, tasks, checks_determinism=checks_determinism)
        pool = ConnectionPool(settings.url, settings.command, settings.timeout, is_shared=settings.workers > 1)
        make_env = partial(OpenEnv, config=OpenEnvConfig(pool, info, settings, checks_determinism))
        return EnvironmentFactory(
            make_env, get_default_system_prompt=lambda _: info.system_prompt, reset_has_timeout=True
        )

    @override
    def prepare_task(self, task: Task) -> Task:
        """Add the non-default labels of `task` to `task.extra`, the arguments of `reset`. The gold is not sent."""
        task = add_seed(task)
        default = Task(task_id="", prompt="", split="" if "index" in task.extra else "train")
        labels = {name: getattr(task, name) for name in _LABEL_FIELDS if getattr(task, name) != getattr(default, name)}
        return replace(task, extra=labels | task.extra)

    @override
    def generate_tasks(self, *, held_out: bool) -> Iterator[Task]:
        self._check_server_settings()
        if tasks := list_tasks(self.settings, [*HELD_OUT_SPLITS * held_out, "train"]):
            ignores_split = self.settings.columns.get("split") == ""
            return (replace(task, split="train") if ignores_split else task for task in tasks)
        return super().generate_tasks(held_out=held_out)

    @override
    def get_problem_inputs(self, task: Task, *, with_derived_seed: bool) -> dict[str, Any]:
        inputs = super().get_problem_inputs(task, with_derived_seed=with_derived_seed)
        may_select_by_split = "split" in task.extra and (not task.prompt or "index" in task.extra)
        return inputs | {"split": task.extra["split"]} if may_select_by_split else inputs

    def _check_server_settings(self) -> None:
        url, command = self.settings.url, self.settings.command
        if bool(url) == bool(command):
            received = "both" if url else "neither"
            raise InputError(f"The openenv environment needs either env.url or env.command, got {received}.")
        if command and "{port}" not in command:
            raise InputError("env.command must contain {port}, the placeholder for the port to listen on.")
