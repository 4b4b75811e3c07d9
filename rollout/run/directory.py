"""A run's output directory, which one process at a time may write to."""

import errno
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from envs.errors import InputError, RolloutError
from envs.support.storage import (
    Location,
    PathOrUri,
    list_directory,
    move_path,
    read_json_lines,
    resolve_location,
    write_file,
)
from envs.tasks import Task
from rollout.run.manifest import Manifest, build_manifest, read_manifest, redact_evaluation_manifests, write_manifest
from rollout.run.resume import find_incompatible_changes, has_results
from rollout.settings import RolloutSettings


@dataclass(frozen=True)
class Run:
    path: Location
    id: str
    settings: RolloutSettings
    task_numbers: dict[str, int]
    """Each task's index among all tasks that the run has had. Adding tasks changes no index."""
    fencing_token: bytes
    """The random value that this process wrote to `.claim` when it opened the run."""

    def check_fencing_token(self) -> None:
        """Raise if a newer process has opened the run. Call before each commit: an object store has no locks."""
        if not has_fencing_token(self.path, self.fencing_token):
            raise RolloutError(f"Another process has taken over the run in {self.path}, so this process stops.")


def has_fencing_token(directory: Location, fencing_token: bytes) -> bool:
    try:
        return (directory / ".claim").read_bytes() == fencing_token
    except (FileNotFoundError, PermissionError):
        return False


def resolve_output_location(out: PathOrUri) -> Location:
    """Resolve `out`. Raise InputError if it is in a Ray job's copy of the working directory, which Ray deletes."""
    location = resolve_location(out)
    if isinstance(location, Path):
        is_relative_in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and not location.is_absolute()
        if is_relative_in_job or "/runtime_resources/working_dir_files/" in str(location.resolve()):
            raise InputError(
                "A Ray job's working directory is temporary. "
                f"--out must be a URI or an absolute path outside it, got {location}."
            )
    return location


def check_overwrite(path: Location, overwrite: bool) -> None:
    """Raise InputError if `path` is an existing file and `overwrite` is false."""
    if not overwrite and (path.is_file() if isinstance(path, Path) else path.exists()):
        raise InputError(f"{path} already exists. Set --out to another path, or add --overwrite to replace it.")


def format_timestamp() -> str:
    return datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")


def roll_back(directory: Location, names: Iterable[str]) -> None:
    """Move the entries `names` of `directory` to its `rolled_back/`, so that stored results are never deleted."""
    destination = directory / "rolled_back" / format_timestamp()
    for name in names:
        move_path(directory / name, destination / name)


@contextmanager
def open_run(
    out: PathOrUri, command: str, settings: RolloutSettings, tasks: Iterable[Task], extra_keys: Mapping[str, Any] = {}
) -> Iterator[Run]:
    """Start a run in `out` if it is empty or missing, or resume the run in it. Add `extra_keys` to `run.json`."""
    if isinstance(directory := resolve_output_location(out), Path):
        directory = directory.resolve()
    try:
        with _acquire_lock(directory):
            yield _start_run(directory, command, settings, tasks, extra_keys)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RolloutError(
            f"The disk of {directory} is full. Stored results are intact: free space, then rerun the command to resume."
        ) from error


def _acquire_lock(directory: Location) -> AbstractContextManager[object]:
    manifest_path = directory / "run.json"
    if directory.exists() and not manifest_path.exists() and (not directory.is_dir() or list_directory(directory)):
        raise InputError(f"{directory} exists and is not a run directory. Set --out to a new or empty directory.")
    if not isinstance(directory, Path):
        return nullcontext()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process holds the lock of the run in {directory}.") from None


def _start_run(
    directory: Location, command: str, settings: RolloutSettings, tasks: Iterable[Task], extra_keys: Mapping[str, Any]
) -> Run:
    """Write the manifest and a new fencing token to the locked `directory`."""
    failure_count = len(read_json_lines(directory / "failures.jsonl", allow_partial_line=True))
    manifest = {**build_manifest(command, f"run_{format_timestamp()}", settings, tasks, failure_count), **extra_keys}
    if (directory / "run.json").exists():
        manifest = _merge_stored_manifest(directory, manifest, settings)
    redact_evaluation_manifests(directory)
    write_manifest(directory, manifest)
    write_file(directory / ".claim", fencing_token := uuid.uuid4().hex.encode())
    task_numbers = {task_id: number for number, task_id in enumerate(manifest["tasks"])}
    return Run(directory, manifest["run_id"], settings, task_numbers, fencing_token)


def _merge_stored_manifest(directory: Location, manifest: Manifest, settings: RolloutSettings) -> Manifest:
    """Return `manifest` with the stored run's id and task order. Restart an incompatible run that has no results."""
    stored = read_manifest(directory)
    if not (changes := find_incompatible_changes(directory, stored, manifest, type(settings))):
        return manifest | {"run_id": stored["run_id"], "tasks": stored["tasks"] | manifest["tasks"]}
    if has_results(directory):
        message = f"Cannot resume the run in {directory}. Undo these changes, or set --out to a new directory:"
        raise InputError("\n  ".join([message, *changes]))
    # With no shard or checkpoint, the changes conflict with no result, and may fix what prevented one.
    for name in ("failures.jsonl", "tokenizer.json"):
        (directory / name).unlink(missing_ok=True)
    roll_back(directory, [name for name in ("eval.jsonl", "eval", "best") if (directory / name).exists()])
    return manifest | {"failures": 0}
