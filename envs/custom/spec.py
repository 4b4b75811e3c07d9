"""The spec of an environment class that the user provides."""

from collections.abc import Iterable
from functools import partial
from typing import override

from envs.base import EnvironmentFactory, EnvironmentSpec
from envs.custom.environment import CustomEnvironment, load_environment_class
from envs.external_tools import load_tool_sources
from envs.tasks import Task
from envs.tools import EpisodeTools


class CustomSpec(EnvironmentSpec):
    setting_names = frozenset({"limits", "max_turns", "mcp", "reward", "search_url", "seeds"})

    @override
    def create_factory(self, tasks: Iterable[Task] = (), group_size: int = 1) -> EnvironmentFactory:
        plugin = load_environment_class(self.settings.name)
        sources = load_tool_sources(self.settings)
        make_env = partial(CustomEnvironment, plugin=plugin, settings=self.settings, sources=sources)
        return EnvironmentFactory(make_env, EpisodeTools(sources=sources).schemas)
