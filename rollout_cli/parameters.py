"""The parameters that several commands share, with their help text."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from envs.support.auth import TOKEN_VARIABLE
from rollout.settings import RolloutSettings
from trainer.settings import TrainSettings

ConfigFile = Annotated[Path | None, Parameter(help="A TOML settings file. Flags override it.")]
RolloutFlags = Annotated[RolloutSettings, Parameter(name="*")]
TrainFlags = Annotated[TrainSettings, Parameter(name="*")]
RunOutput = Annotated[
    str | None,
    Parameter(help="The run's directory or URI. An existing run there is resumed. By default, a new one under runs/."),
]
Overwrite = Annotated[bool, Parameter(negative=(), help="Replace existing output files.")]
Host = Annotated[
    str,
    Parameter(help=f"The address to listen on. Except on loopback, set the environment variable {TOKEN_VARIABLE}."),
]
Port = Annotated[int, Parameter(help="The port to listen on. 0 selects a free port.")]
TaskFile = Annotated[
    list[Path] | None,
    Parameter(
        name="--env.tasks",
        help="A task file, a directory or a Hub dataset id. May be repeated. By default, the 36 built-in tasks.",
    ),
]
TaskColumns = Annotated[
    dict[str, str] | None, Parameter(name="--env.columns", help="Maps task fields to the task file's column names.")
]
