"""The runner of a mixture, which passes each group to the runner of its environment."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Self, override

from envs.mixture import remove_label
from rollout.episode_runner import EpisodeRunner, GenerateFunction
from rollout.types import Group, GroupSpec


@dataclass(frozen=True)
class MixtureRunner(EpisodeRunner):
    """The inherited fields are those that the components share, with the largest of their limits."""

    components: Mapping[str, EpisodeRunner] = field(default_factory=dict)

    @classmethod
    def from_components(cls, runners: Mapping[str, EpisodeRunner]) -> Self:
        largest = max(runners.values(), key=lambda runner: runner.max_tokens)
        shared = {name: getattr(largest, name) for name in ("renderer", "seed", "timeout", "call_monitor")}
        return cls(
            largest.make_env,
            max_tokens=largest.max_tokens,
            max_context=max(runner.max_context for runner in runners.values()),
            components={label: replace(runner, **shared) for label, runner in runners.items()},
            **shared,
        )

    @override
    def get_component(self, label: str) -> EpisodeRunner:
        return self.components[label]

    @override
    async def run_group(
        self,
        spec: GroupSpec,
        generate: GenerateFunction,
        episode_context: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> Group:
        component_spec = spec._replace(task=remove_label(spec.task))
        group = await self.components[spec.task.label].run_group(component_spec, generate, episode_context)
        return group._replace(task=spec.task)
