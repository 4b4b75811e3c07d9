"""The `env` section of the settings. This module imports quickly, since `--help` is generated from it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self, override

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializationInfo,
    field_serializer,
    model_validator,
)

from envs.base import EnvironmentSpec, ReplySetting
from envs.errors import InputError
from envs.mixture import add_label, prefix_label
from envs.registry import create_spec, find_ignored_settings, get_setting_names, validate_environment_name
from envs.rewards.settings import RewardSettings, has_judge
from envs.support.plugins import PluginReference
from envs.support.settings_model import ADJUSTABLE, SettingsSection, reject_redacted, validate_url
from envs.task_files.setting import TaskSources, parse_task_sources
from envs.tasks import Task


def _parse_server_urls(value: Any) -> Any:
    """Return the distinct HTTP base URLs in `value`, a list or a comma-separated string of HTTP or WebSocket URLs."""
    entries = value if isinstance(value, list | tuple) else [value]
    urls = [re.sub("^ws", "http", url) for entry in entries for url in str(entry).replace(",", " ").split()]
    return list(dict.fromkeys(validate_url(url, "env.url", "http://localhost:8000", "/ws") for url in urls))


def _validate_search_url(url: str) -> str:
    return validate_url(url, "env.search_url", "http://localhost:8080", "/search")


def _validate_command(command: str) -> str:
    reject_redacted(command, "env.command")
    return command


def _validate_label(label: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", label):
        raise ValueError(f"a label of env.mixture must be 1 to 64 letters, digits, _, . or -, got {label!r:.80}")
    return label


def _validate_labels(mixture: list["ComponentSettings"]) -> list["ComponentSettings"]:
    for label, count in Counter(table.label for table in mixture).items():
        if count > 1:
            raise ValueError(f"each table of env.mixture needs its own label, but {count} have {label!r}")
    return mixture


class LimitSettings(SettingsSection):
    seconds: PositiveFloat = 30
    """The timeout of a command or a tool call, in seconds. An agent may be idle for ten times this."""
    memory_mb: PositiveInt = 2048
    """The total memory limit of a command's processes, in MiB."""
    file_mb: PositiveInt = 64
    """The maximum size of a file that the agent writes, in MiB. The workspace quota is four times this."""
    output_kb: PositiveInt = 16
    """The size to which a tool's output is truncated for the agent, in KiB."""

    @property
    def output_bytes(self) -> int:
        return self.output_kb * 1024


class EnvSettings(SettingsSection):
    name: Annotated[str, AfterValidator(validate_environment_name)] = "quant_desk"
    """The environment: `quant_desk`, `coding`, `agent`, `openenv`, or a custom class as `file.py:Class`."""
    url: Annotated[list[str], BeforeValidator(_parse_server_urls), ADJUSTABLE] = Field(default=[])
    """The URL of an OpenEnv server. For several, repeat the flag or use commas."""
    command: Annotated[Annotated[str, AfterValidator(_validate_command)] | None, ADJUSTABLE] = None
    """The shell command that runs the agent, once per episode, or that starts an OpenEnv server on `{port}`."""
    agent: PluginReference | None = None
    """The agent as an async function that runs in the env worker, `file.py:function`, instead of `command`."""
    allow: Annotated[list[str], ADJUSTABLE] = Field(default=[])
    """What the agent's command may use besides its own program: paths, environment variable names, or `network`."""
    tasks: TaskSources = Field(default=[])
    """A task file, a directory or a Hub dataset id; repeat the flag for several. In Python, also a list or dataset."""
    columns: Annotated[dict[str, str], ADJUSTABLE] = Field(default_factory=dict)
    """Maps task fields, such as `prompt` and `gold`, to the task file's column names."""
    reply: ReplySetting = "auto"
    """The completion format: one JSON action, or free text. `auto` is `json` only for tasks in Quant Desk's format."""
    grader: PluginReference | None = None
    """A custom grader that scores the full completion and decides success, as `file.py:function`."""
    rewards: list[RewardSettings] = Field(default=[])
    """Weighted reward functions, which are added to the grader's score and do not affect success."""
    attempts: PositiveInt = 3
    """Maximum scored attempts per episode. With `openenv` or a custom class: consecutive invalid actions or calls."""
    reward: Literal["last", "sum", "max"] = "last"
    """How step rewards are reduced to the episode reward, with `openenv` or a custom class."""
    seeds: Annotated[PositiveInt, ADJUSTABLE] = 100
    """The number of tasks to generate from seeds, if `openenv` or a custom class has no tasks and no task file."""
    system_prompt: str | None = None
    """Overrides the environment's system prompt. An empty string removes it."""
    tools: list[str] | None = None
    """The coding agent's tools: built-in names or `file.py:function`. By default, all six built-ins."""
    mcp: list[str] = Field(default=[])
    """MCP servers whose tools the policy may call: a stdio server's shell command, or a URL and any headers."""
    search_url: Annotated[Annotated[str, AfterValidator(_validate_search_url)] | None, ADJUSTABLE] = None
    """The URL of a SearXNG instance. It enables the `web_search` tool."""
    max_turns: PositiveInt = 30
    """Maximum turns per episode, in every environment except `quant_desk`."""
    sandbox: Literal["bubblewrap", "none"] = "bubblewrap"
    """The sandbox for the model's commands and an agent's. With `none`, they have all of your user's permissions."""
    limits: LimitSettings = LimitSettings()
    workers: Annotated[PositiveInt, ADJUSTABLE] = 1
    """The number of env worker actors."""
    timeout: Annotated[PositiveFloat, ADJUSTABLE] = 3600
    """The timeout of one environment call, and of an unresponsive actor, in seconds."""
    mixture: Annotated[list["ComponentSettings"], AfterValidator(_validate_labels)] = Field(default=[])
    """Several environments in one run: a table of `env` settings for each, with a `label` and a `weight`."""

    _infers_layouts: bool = PrivateAttr(default=True)

    @model_validator(mode="after")
    def _check_mixture_tasks(self) -> Self:
        if self.mixture and self.tasks:
            raise ValueError("env.tasks cannot be set beside env.mixture: set tasks in each of its tables")
        return self

    @field_serializer("mixture")
    def _serialize_mixture(self, mixture: list["ComponentSettings"], info: SerializationInfo) -> list[dict[str, Any]]:
        """Omit the unset fields, which are inherited."""
        return [component.model_dump(mode=info.mode, exclude_unset=True) for component in mixture]

    @property
    def components(self) -> dict[str, "EnvSettings"]:
        """The settings of each environment, by label. Without a mixture, this is the only one, and its label is empty.

        A table of the mixture inherits the settings that it does not set and that its environment reads.
        """
        if not self.mixture:
            return {"": self}
        components: dict[str, EnvSettings] = {}
        read_names: set[str] = set()
        for table in self.mixture:
            readable = get_setting_names(table.name if "name" in table.model_fields_set else self.name)
            inherited = readable - table.model_fields_set - {"mixture"}
            components[table.label] = table.model_copy(update={name: getattr(self, name) for name in inherited})
            read_names |= readable
        for name in find_ignored_settings(self, read_names):
            raise InputError(f"env.{name} is set, but no environment of env.mixture reads it.")
        return components

    @property
    def has_attempts_by_label(self) -> dict[str, bool]:
        return {label: env.spec.has_attempts for label, env in self.components.items()}

    @property
    def stateless_attempt_labels(self) -> set[str]:
        """The labels of the components that have several attempts, each of which is one independent completion."""
        return {label for label, env in self.components.items() if env.spec.has_stateless_attempts and env.attempts > 1}

    @property
    def has_judge(self) -> bool:
        return any(has_judge(env.rewards) for env in self.components.values())

    @property
    def weights(self) -> dict[str, float]:
        """The weight in training of each of `components`."""
        return {table.label: table.weight for table in self.mixture} or {"": 1}

    @property
    def infers_layouts(self) -> bool:
        """Whether task files are read with layout inference. False only to resume a run that was stored without it."""
        return self._infers_layouts

    def restore_defaults(self, reply: ReplySetting, infers_layouts: bool) -> "EnvSettings":
        """Return a copy with a stored run's `infers_layouts`, and with its `reply` if this one's is `auto`."""
        settings = self.model_copy(update={"reply": reply if self.reply == "auto" else self.reply})
        settings._infers_layouts = infers_layouts
        return settings

    def replace_tasks(self, sources: Path | Sequence[Path] | None) -> "EnvSettings":
        """Return a copy whose `tasks` are `sources`, if there are any."""
        return self.model_copy(update={"tasks": parse_task_sources(sources) or self.tasks})

    @property
    def spec(self) -> EnvironmentSpec:
        """The environment that `name` selects, with these settings. A mixture has one for each of `components`."""
        assert not self.mixture
        return create_spec(self)

    def stream_tasks(self, *, held_out: bool = False) -> Iterator[Task]:
        """Yield the tasks of each component, as `EnvironmentSpec.stream_tasks` does, with their labels."""
        if not self.mixture:
            return self.spec.stream_tasks(held_out=held_out)
        self.check_sources_hidden()
        return chain.from_iterable(env.stream_tasks(held_out=held_out) for env in self.components.values())

    def check_sources_hidden(self) -> None:
        """Raise `InputError` if model-written code in one table of the mixture could read the tasks of any table."""
        sources = [source for table in self.mixture for source in (*table.tasks, *table.eval_tasks)]
        for label, env in self.components.items():
            with prefix_label(label):
                env.spec.check_sources_hidden(sources)

    def load_tasks(self, file: Path | Sequence[Path] | None = None) -> list[Task]:
        """Return the tasks of `file`, by default those of `tasks` or else the environment's default tasks."""
        return list(self.replace_tasks(file).stream_tasks())

    def select_held_out_sources(self, sources: Path | Sequence[Path] | None) -> Sequence[Path]:
        """Return the separate sources of held-out tasks, given that `eval.tasks` is `sources`."""
        return parse_task_sources(sources)


class ComponentSettings(EnvSettings):
    label: Annotated[str, AfterValidator(_validate_label)]
    """The name of this environment in task ids, metrics and evaluations."""
    weight: Annotated[NonNegativeFloat, ADJUSTABLE] = 1
    """The relative number of groups in each training step. With 0, the tasks are only evaluated on."""
    eval_tasks: TaskSources = Field(default=[])
    """This environment's held-out tasks, as `eval.tasks` is for a single environment."""

    @model_validator(mode="after")
    def _check_shared_settings(self) -> Self:
        for name in sorted(self.model_fields_set & {"mixture", "workers", "timeout"}):
            raise ValueError(f"env.{name} applies to the whole run, so it cannot be set in a table of env.mixture")
        return self

    @override
    def stream_tasks(self, *, held_out: bool = False) -> Iterator[Task]:
        with prefix_label(self.label):
            for task in super().stream_tasks(held_out=held_out):
                yield add_label(task, self.label)

    @override
    def select_held_out_sources(self, sources: Path | Sequence[Path] | None) -> Sequence[Path]:
        if sources:
            raise InputError("eval.tasks cannot be set beside env.mixture: set eval_tasks in each of its tables.")
        return self.eval_tasks
