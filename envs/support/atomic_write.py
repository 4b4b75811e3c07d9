"""Atomic file writes: a concurrent reader, or a run that resumes after a crash, never sees a partial file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from envs.errors import InputError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path to write. On success, fsync it and rename it to `path`."""
    # A rename would replace the device node or symlink itself.
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: cannot be written: not a regular file")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        _fsync_path(temporary_path)
        temporary_path.replace(path)
        _fsync_path(path.parent)  # Persist the rename before the caller deletes anything, such as an old checkpoint.
    finally:
        temporary_path.unlink(missing_ok=True)


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
