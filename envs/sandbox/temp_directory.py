"""Temporary directories. If their process is killed, its reaper removes them, or else the next process does."""

import fcntl
import functools
import os
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from envs.support.subprocesses import remove_paths_on_exit

_DIRECTORY_PREFIX = "rollout-coding-"


@contextmanager
def create_temp_directory(gid: int) -> Iterator[Path]:
    """Yield a directory that only this user can list and `gid` can traverse. A lock marks it as in use."""
    _remove_stale_directories()
    directory = Path(tempfile.mkdtemp(prefix=_reserve_prefix(tempfile.gettempdir()))).resolve()
    with _lock_directory(directory):
        try:
            if gid != os.getegid():
                os.chown(directory, -1, gid)
                directory.chmod(0o710)
            yield directory
        finally:
            remove_path(directory)


def remove_path(path: Path) -> None:
    """Delete `path` recursively. `shutil.rmtree` fails on very deep or read-only trees, which an agent can create."""
    if subprocess.run(["rm", "-rf", path], capture_output=True, check=False).returncode:
        subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True, check=False)
        subprocess.run(["rm", "-rf", path], capture_output=True, check=True)


@functools.cache
def _reserve_prefix(temp_root: str) -> str:
    """Return a name prefix, under which the directories in `temp_root` are removed when this process exits."""
    prefix = f"{_DIRECTORY_PREFIX}{secrets.token_hex(8)}-"
    remove_paths_on_exit(Path(temp_root, prefix))
    return prefix


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@functools.cache
def _remove_stale_directories() -> None:
    for directory in Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*"):
        with suppress(OSError, subprocess.CalledProcessError):
            # An empty directory may belong to a running process that has not locked it yet.
            if directory.lstat().st_uid == os.geteuid() and any(directory.iterdir()):
                with _lock_directory(directory):
                    remove_path(directory)
