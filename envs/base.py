"""The environment interface: an `Environment` runs one episode, and an `EnvironmentSpec` describes its type."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from envs.messages import Message, Tool
from envs.task_files import read_tasks
from envs.task_files.columns import Inference
from envs.tasks import Task, add_seed, has_derived_seed

if TYPE_CHECKING:
    from envs.settings import EnvSettings

ReplySetting = Literal["auto", "json", "text"]

_FIRST_HELD_OUT_SEED = 10**9
SLOW_CALL_SECONDS = 60
"""The time after which a pending environment call is logged as a warning."""


@dataclass(frozen=True, slots=True)
class StepResult:
    """An environment's response to one completion."""

    reward: float | None
    """The score of this completion. None if it was not scored, as for a tool call."""
    episode_reward: float | None
    """The reward of the episode if it ends at this step. None if the task is unscored."""
    done: bool
    valid: bool = True
    """Whether the completion was a well-formed action."""
    messages: Sequence[Message] = ()
    """The policy's next input. It has the result of each tool call, in order, even if the episode is done."""
    reached_turn_limit: bool = False
    """Whether the episode is done because it reached a limit on turns."""
    correct: bool | None = None
    """Whether the task is solved at this step. None means that a reward of at least 1 is a success."""
    logged_values: Mapping[str, float] | None = None
    """The other numbers that a grader returned, by key."""


class Environment(Protocol):
    """One episode of one task. An instance is used once; an exception it raises is a failure, never a reward."""

    @property
    def tools(self) -> Sequence[Tool]:
        """The schemas of the tools that the policy may call."""

    async def reset(self) -> Sequence[Message]: ...

    async def step(self, completion: Message, truncated: bool = False) -> StepResult:
        """Score `completion`. If `truncated`, a token limit or a filter ended it before the policy did."""

    async def truncate_episode(self) -> StepResult:
        """End an episode whose context window cannot fit another completion, and score any unscored work."""

    async def close(self) -> None:
        """Release the episode's resources. This is always called, even if `reset` failed or was cancelled."""


@dataclass(frozen=True, slots=True)
class ProxyAccess:
    """The address of the model proxy, and the key of one episode."""

    url: str
    """The base URL on loopback, without `/v1`."""
    socket_path: str
    """The same server's Unix socket, for an agent in another network namespace."""
    api_key: str = field(repr=False)


class AgentEnvironment(Environment, Protocol):
    """An episode that the user's agent drives: after `reset` comes `run_agent`, then one `step` with its answer."""

    async def run_agent(self, access: ProxyAccess) -> str:
        """Run the agent, whose model calls go to `access`, and return its answer.

        Raise `AgentCrashError` if it ends without one. If the policy caused that, `truncate_episode` replaces `step`.
        """


@dataclass(frozen=True)
class EnvironmentFactory:
    """The constructor of a run's environments, and the properties of their episodes that are known in advance."""

    make_env: Callable[[Task], Environment]
    """The constructor, which is pickled and sent to the env workers."""
    tools: Sequence[Tool] = ()
    get_default_system_prompt: Callable[[Task], str] = lambda _: ""
    is_scored: Callable[[Task], bool] = lambda _: True
    reset_has_timeout: bool = False
    """Whether `reset` may wait for capacity, and so applies `env.timeout` itself."""
    format_gold_answer: Callable[[Task], str | None] | None = None
    """A function that returns the one short action that solves a task, or None if the task takes free text."""
    runs_agent: bool = False
    """Whether `make_env` returns an `AgentEnvironment`."""


class EnvironmentSpec(ABC):
    """All that the rest of the service knows about an environment type. `envs/registry.py` lists the subclasses.

    Only `create_factory` is required. The defaults suit a multi-step environment that draws its problem from a seed.
    """

    setting_names: ClassVar[frozenset[str]] = frozenset()
    """The fields of `EnvSettings` that this environment reads, besides `COMMON_SETTINGS` in `envs/registry.py`."""
    tasks_have_prompts: ClassVar[bool] = False
    """Whether each task must have a prompt. Otherwise `reset` may provide it."""
    tasks_are_questions: ClassVar[bool] = False
    """Whether columns such as `context`, `choices` and `solution` belong to the prompt or the gold."""
    has_attempts: ClassVar[bool] = False
    """Whether each scored step is a complete attempt at the task, which gets an advantage of its own."""
    has_stateless_attempts: ClassVar[bool] = False
    """Whether an attempt would get the same score as the first attempt of an episode."""
    has_builtin_tasks: ClassVar[bool] = False
    """Whether `generate_tasks` yields tasks with prompts, without contacting a server."""
    requires_task_file: ClassVar[bool] = False
    """Whether `generate_tasks` fails, so that tasks must come from `env.tasks` or from a request."""
    checks_groups_at_start: ClassVar[bool] = False
    """Whether only `create_factory`, given a `group_size` above 1, verifies that a group shares its problem."""

    def __init__(self, settings: EnvSettings) -> None:
        self.settings = settings

    @property
    def is_deterministic(self) -> bool:
        """Whether episodes run neither a server nor the user's code, so that a run can be repeated bit for bit."""
        return False

    @property
    def uses_builtin_graders(self) -> bool:
        """Whether `task.gold` and `task.grader` alone decide the reward, so that constant answers can be scored."""
        return False

    @property
    def keeps_rows(self) -> bool:
        """Whether tasks keep their original `row`, which only the user's reward code reads."""
        return bool(self.settings.grader) or not all(reward.builtin_name for reward in self.settings.rewards)

    @property
    def column_inference(self) -> Inference:
        return "none" if not self.settings.infers_layouts else "questions" if self.tasks_are_questions else "verl"

    @abstractmethod
    def create_factory(self, tasks: Iterable[Task] = (), group_size: int = 1) -> EnvironmentFactory:
        """Return the factory for a run. Raise `InputError` if `tasks` cannot run here in groups of `group_size`."""

    def stream_tasks(self, *, held_out: bool = False) -> Iterator[Task]:
        """Yield the tasks of `env.tasks`, or without a file the generated training or `held_out` tasks."""
        if paths := self.settings.tasks:
            columns, inference = self.settings.columns, self.column_inference
            return read_tasks(paths, self.prepare_task, columns, self.tasks_have_prompts, inference, self.keeps_rows)
        return self.generate_tasks(held_out=held_out)

    def prepare_task(self, task: Task) -> Task:
        """Return `task`, from a file or a request, ready to run. Raise `ValueError` if it is invalid."""
        return add_seed(task)

    def generate_tasks(self, *, held_out: bool) -> Iterator[Task]:
        """Yield the training tasks, or the `held_out` ones, of a run without a task file."""
        first_seed = _FIRST_HELD_OUT_SEED if held_out else 0
        seeds = range(first_seed, first_seed + self.settings.seeds)
        return (Task(task_id=f"seed-{seed}", prompt="", extra={"seed": seed}) for seed in seeds)

    def generate_benchmark_tasks(self, count: int) -> list[Task]:
        """Return up to `count` tasks with distinct prompts, or none if a benchmark must repeat the usual tasks."""
        return []

    def check_submitted_tasks(self, tasks: Sequence[Task]) -> None:  # noqa: B027 (optional)
        """Raise `InputError` if `tasks`, which arrive after `create_factory`, cannot run here."""

    def check_sources_hidden(self, sources: Sequence[Path]) -> None:  # noqa: B027 (optional)
        """Raise `InputError` if model-written code could read the task files `sources`."""

    def read_sources(self) -> dict[str, bytes]:
        """Return the user's code besides plugins, by name. A run does not resume if it has changed."""
        return {}

    def get_problem_inputs(self, task: Task, *, with_derived_seed: bool) -> dict[str, Any]:
        """Return the entries of `task.extra` that select its problem, for detecting overlap between task sets.

        A seed that `add_seed` derived for a task with a prompt counts only if `with_derived_seed`.
        """
        ignores_seed = not with_derived_seed and task.prompt and has_derived_seed(task)
        ignored = {"split", "seed"} if ignores_seed else {"split"}
        return {name: value for name, value in task.extra.items() if name not in ignored}
