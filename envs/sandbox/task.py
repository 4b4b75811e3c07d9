"""The fields of a coding task besides its prompt: starting files and a check."""

import dataclasses
from pathlib import PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from envs.errors import format_validation_errors
from envs.support.json_io import build_unique_dict, parse_json
from envs.tasks import Task

MAX_PATH_BYTES = 512


def _parse_mapping(value: Any) -> Any:
    """Return `value` as a dict if it encodes one: as JSON in CSV; as pairs, or with null absent keys, in Parquet."""
    if isinstance(value, str):
        value = parse_json(value)
    if isinstance(value, list) and all(isinstance(pair, tuple) for pair in value):
        value = build_unique_dict(value)
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _validate_paths(files: dict[str, str]) -> dict[str, str]:
    for name in files:
        path = PurePosixPath(name)
        if path.is_absolute() or not path.parts or ".." in path.parts or "\0" in name or name.endswith("/"):
            raise ValueError(f"{name!r:.80} is not the relative path of a file inside the workspace")
        if len(name.encode()) > MAX_PATH_BYTES or any(len(part.encode()) > 255 for part in path.parts):
            raise ValueError(f"the path {name!r:.80} is too long: at most {MAX_PATH_BYTES} bytes, 255 per component")
    files = build_unique_dict((str(PurePosixPath(name)), text) for name, text in files.items())
    if conflicts := files.keys() & {str(directory) for name in files for directory in PurePosixPath(name).parents}:
        raise ValueError(f"{min(conflicts)!r:.80} is both a file and a directory")
    return files


def _validate_command(command: str) -> str:
    if not command.strip() or "\0" in command or len(command.encode()) > 100_000:
        raise ValueError(f"a command must be non-blank, free of NUL characters and at most 100 KB, got {command!r:.80}")
    return command


Files = Annotated[dict[str, str], BeforeValidator(_parse_mapping), AfterValidator(_validate_paths)]
Command = Annotated[str, AfterValidator(_validate_command)]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _parse_fields(cls, value: Any) -> Any:
        return _parse_mapping(value)


class Case(_Record):
    command: Command | None = None
    stdin: str = ""
    stdout: str

    @model_validator(mode="after")
    def _require_output(self) -> Self:
        if not self.stdout.strip():
            raise ValueError(f"stdout must not be blank, got {self.stdout!r:.80}: a no-op program would pass")
        return self


class Check(_Record):
    command: Command | None = None
    files: Files = Field(default_factory=dict)
    cases: list[Case] = Field(default_factory=list)
    editable: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _require_commands(self) -> Self:
        if not self.command and not (self.cases and all(case.command for case in self.cases)):
            raise ValueError("command is required, unless there are cases and each has a command")
        return self


class TaskSetup(_Record):
    files: Files = Field(default_factory=dict)
    check: Check | None = None


def parse_setup(task: Task) -> TaskSetup:
    """Return the `files` and `check` of `task`. Raise `ValueError` with the cause if either is malformed."""
    fields = {key: task.extra.get(key) for key in TaskSetup.model_fields}
    fields = {key: (value.strip() or None) if isinstance(value, str) else value for key, value in fields.items()}
    if isinstance(fields["check"], str) and fields["check"] != "null" and not fields["check"].startswith("{"):
        fields["check"] = {"command": fields["check"]}
    try:
        return TaskSetup.model_validate({key: value for key, value in fields.items() if value != "null"})
    except ValidationError as error:
        raise ValueError(format_validation_errors(error.errors())) from None


def prepare_task(task: Task) -> Task:
    """Return `task` with only `files` and `check` in `extra`, validated and converted to JSON types."""
    return dataclasses.replace(task, extra=parse_setup(task).model_dump(exclude_defaults=True))


def is_scored(task: Task) -> bool:
    return parse_setup(task).check is not None
