"""An episode's files on the host, and the thread pools that operate on them."""

import asyncio
import errno
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from envs.errors import EpisodeError, RolloutError
from envs.sandbox.process import CommandResult
from envs.sandbox.sandbox import MB, MOUNT_POINT, NO_GRANTS, Grants, Overlay, Sandbox
from envs.sandbox.task import MAX_PATH_BYTES
from envs.sandbox.temp_directory import create_temp_directory, remove_path
from envs.tools import ToolError

MAX_READ_MB = 4
MIN_FREE_MB = 64
MIN_ENTRY_BYTES = 4096
"""The minimum size that a file or directory counts toward the disk quota, which bounds their number."""
_AGENT_ERRNOS = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EACCES, errno.ENAMETOOLONG}

# A command's timeout starts when it gets a thread, so each running command has about half a core or more.
COMMAND_THREADS = ThreadPoolExecutor(2 * (len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1), "command")
FILE_THREADS = ThreadPoolExecutor(8, "files")


@contextmanager
def convert_os_errors(name: str) -> Iterator[None]:
    """Convert an `OSError` that the agent can cause to a `ToolError` about `name`, which reveals no host path."""
    try:
        yield
    except OSError as error:
        if error.errno not in _AGENT_ERRNOS:
            raise
        raise ToolError(f"{name}: {error.strerror}") from None


class Workspace:
    """An episode's directory. Jobs are serialized and no process outlives its job, so path checks cannot race."""

    root: Path

    def __init__(self, sandbox: Sandbox, files: Mapping[str, str]) -> None:
        self.sandbox = sandbox
        self._starting_files = files
        self._exit_stack = ExitStack()
        self._job_lock = threading.Lock()
        self._is_closed = False

    async def run_job[T](self, job: Callable[[], T], executor: ThreadPoolExecutor = FILE_THREADS) -> T:
        """Return `job()`, run in `executor`. All methods except this and `close` block, so call them from a job."""

        def run_with_lock() -> T:
            with self._job_lock:
                if self._is_closed:
                    raise RuntimeError("a workspace job cannot run after close()")
                return job()

        return await asyncio.wrap_future(executor.submit(run_with_lock))

    async def close(self) -> None:
        def release_resources() -> None:
            with self._job_lock:
                self._exit_stack.close()

        self._is_closed = True
        await asyncio.shield(asyncio.wrap_future(FILE_THREADS.submit(release_resources)))

    def create_root(self) -> None:
        self.root = self._exit_stack.enter_context(create_temp_directory(self.sandbox.owner_ids[1])) / "workspace"
        self._reset_root()
        if violation := self._check_disk_quota():
            raise EpisodeError(f"with only the task's starting files, {violation}; increase env.limits.file_mb")

    @contextmanager
    def use_copy(self, files: Mapping[str, str]) -> Iterator[None]:
        """Point `root` at a temporary copy of the workspace, in which `files` replace any conflicting paths."""
        original_root, self.root = self.root, self.root.with_name("copy")
        try:
            # `cp -a` preserves symlinks and FIFOs. A file that the agent made unreadable is skipped.
            copy = subprocess.run(["cp", "-a", original_root, self.root], capture_output=True, env={}, check=False)
            self._require_free_space()
            if copy.returncode and b"Permission denied" not in copy.stderr:
                raise RolloutError(f"copying the workspace failed: {copy.stderr.decode(errors='replace'):.500}")
            self._install_files(files)
            yield
        finally:
            copy_root, self.root = self.root, original_root
            remove_path(copy_root)

    def run_command(
        self, command: Sequence[str], timeout: float | None = None, stdin: bytes = b"", overlay: Overlay | None = None
    ) -> CommandResult:
        if any("\0" in argument for argument in command):
            raise ToolError("an argument holds a NUL character")
        if any(len(argument.encode()) >= 2**17 for argument in command):
            raise ToolError("an argument is longer than the 128 KB that Linux allows")
        timeout = min(timeout or self.sandbox.limits.seconds, self.sandbox.limits.seconds)
        return self.run_program(command, timeout, stdin, overlay)

    def run_program(
        self,
        command: Sequence[str],
        timeout: float,
        stdin: bytes,
        overlay: Overlay | None = None,
        grants: Grants = NO_GRANTS,
        check_progress: Callable[[], str | None] = lambda: None,
    ) -> CommandResult:
        """Run `command` until it exits, exceeds a limit, or `check_progress` returns a reason to kill it."""

        def check_limits() -> str | None:
            return check_progress() or self._check_disk_quota()

        result = self.sandbox.run_command(
            command, self.root, timeout, stdin, lambda: self._is_closed, check_limits, overlay, grants
        )
        # The command may have changed the mode, and the next sandbox needs search permission on its directory.
        self.root.chmod(0o755)
        self._require_free_space()
        if violation := self._check_disk_quota():
            # Without a reset, every command could grow the workspace further before it is killed.
            self._reset_root()
            failure = f"failed: {violation}, so it was reset to its starting files"
            return CommandResult(result.output, failure, has_exceeded_limit=True)
        return result

    def resolve_path(self, name: str) -> Path:
        """Return the symlink-free host path of the agent's path `name`. Raise `ToolError` if it is outside `root`."""
        if "\0" in name or len(name.encode()) > MAX_PATH_BYTES:
            raise ToolError(f"a path has at most {MAX_PATH_BYTES} bytes and no NUL character")
        agent_path = Path(name)
        if agent_path.is_relative_to(MOUNT_POINT) and not agent_path.is_relative_to(self.root):
            agent_path = agent_path.relative_to(MOUNT_POINT)
        with suppress(RecursionError):
            path = Path(os.path.realpath(self.root / agent_path))
            # At a symlink loop, `realpath` stops and leaves the remaining components unresolved.
            if path.is_relative_to(self.root) and not any(map(Path.is_symlink, [path, *path.parents])):
                return path
        raise ToolError(f"{name} does not lead to a place inside the workspace")

    def read_file(self, name: str) -> bytes:
        with convert_os_errors(name), self._resolve_file(name).open("rb") as file:
            data = file.read(MAX_READ_MB * MB + 1)
        if len(data) > MAX_READ_MB * MB:
            raise ToolError(f"{name} is larger than {MAX_READ_MB} MB; use a command")
        return data

    def has_text(self, name: str, text: str) -> bool:
        """Return whether `name` is a readable file that contains exactly `text`."""
        with suppress(ToolError):
            return self.read_file(name) == text.encode()
        return False

    def write_file(self, name: str, data: bytes) -> None:
        if len(data) > self.sandbox.limits.file_mb * MB:
            raise ToolError(f"a file holds at most {self.sandbox.limits.file_mb} MB")
        with convert_os_errors(name):
            self._write_as_owner(self._resolve_file(name), data)

    def _resolve_file(self, name: str) -> Path:
        path = self.resolve_path(name)
        if path.exists() and not path.is_file():
            raise ToolError(f"{name} is not a regular file")
        return path

    def _write_as_owner(self, path: Path, data: bytes) -> None:
        for directory in reversed(path.parents):
            if not directory.exists():
                self.sandbox.create_directory(directory)
        path.write_bytes(data)
        os.chown(path, *self.sandbox.owner_ids)

    def _install_files(self, files: Mapping[str, str]) -> None:
        for name, text in files.items():
            path = self.root
            for part in Path(name).parts:
                if path.exists():
                    path.chmod(0o755)
                path /= part
                if path.is_symlink() or (path.exists() and (path == self.root / name or not path.is_dir())):
                    remove_path(path)
            self._write_as_owner(path, text.encode())
            path.chmod(0o755 if text.startswith("#!") else 0o644)

    def _reset_root(self) -> None:
        if self.root.exists():
            remove_path(self.root)
        self.sandbox.create_directory(self.root)
        self._install_files(self._starting_files)

    def _check_disk_quota(self) -> str | None:
        """Describe why the workspace is too large to keep, copy or search, if so. Sparse files count in full."""
        remaining_bytes = self.sandbox.directory_mb * MB
        pending_directories = [str(self.root)]
        while pending_directories:
            try:
                with os.scandir(pending_directories.pop()) as entries:
                    for entry in entries:
                        remaining_bytes -= MIN_ENTRY_BYTES
                        with suppress(FileNotFoundError):
                            remaining_bytes -= max(entry.stat(follow_symlinks=False).st_size - MIN_ENTRY_BYTES, 0)
                        if remaining_bytes < 0:
                            return f"the workspace held more than {self.sandbox.directory_mb} MB"
                        if len(os.fsencode(entry.path)) > len(bytes(self.root)) + 2 * MAX_PATH_BYTES:
                            return "the workspace was nested too deeply"
                        if entry.is_dir(follow_symlinks=False):
                            pending_directories.append(entry.path)
            except PermissionError:
                return "the workspace held a folder that cannot be listed"
            except OSError as error:
                # A running command may move or delete a directory during the scan.
                if error.errno not in _AGENT_ERRNOS:
                    raise
        return None

    def _require_free_space(self) -> None:
        """Raise `RolloutError` if the disk is full, so that the resulting failures are not attributed to the agent."""
        if shutil.disk_usage(self.root.parent).free < MIN_FREE_MB * MB:
            temp_root = self.root.parents[1]
            raise RolloutError(f"the disk of {temp_root} is full (under {MIN_FREE_MB} MB); free space or set TMPDIR")
