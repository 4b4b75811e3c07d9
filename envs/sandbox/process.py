"""Supervision of one command until it exits or exceeds a limit, and termination of all its processes."""

import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from envs.errors import RolloutError

MAX_OUTPUT_MB = 4
POLL_INTERVAL_SECONDS = 0.1

# The leading NUL byte distinguishes a failed command from a sandbox that failed to start. If this process dies before
# `--die-with-parent` takes effect, writing that byte fails and nothing runs. The shell remains as the sandbox's PID 1.
LAUNCHER = ["sh", "-c", r'printf "\0" && "$@"; exit $?', "sh"]

LimitCheck = Callable[[int], str | None]
"""A frequently polled callback that maps a command's process id to the reason to kill it, or to None."""


class CommandResult(NamedTuple):
    output: bytes
    failure: str | None
    """A description of the failure that completes "the command ...". None for exit status 0."""
    has_exceeded_limit: bool = False
    exit_status: int | None = None


def supervise_command(
    command: Sequence[str],
    cwd: Path,
    env: dict[str, str],
    owner_ids: tuple[int, int],
    stdin: bytes,
    check_limits: LimitCheck,
    pass_fds: Sequence[int] = (),
) -> CommandResult:
    """Run `command` until it exits or must be killed. Raise `RolloutError` if it fails before `LAUNCHER` starts."""
    with _start_process(command, cwd, env, owner_ids, stdin, pass_fds) as (process, pipe):
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        output = bytearray()
        while True:
            has_exited = process.poll() is not None
            if poller.poll(0 if has_exited else POLL_INTERVAL_SECONDS * 1000):
                output += (chunk := os.read(pipe, 2**20))
                has_exited = has_exited or not chunk
            if len(output) > MAX_OUTPUT_MB * 2**20:
                failure = f"was stopped: it printed more than {MAX_OUTPUT_MB} MB"
                return CommandResult(bytes(output), failure, has_exceeded_limit=True)
            if has_exited:
                status = process.wait()
                return CommandResult(bytes(output), f"exited with status {status}" if status else None, False, status)
            if reason := check_limits(process.pid):
                return CommandResult(bytes(output), f"was stopped: {reason}", has_exceeded_limit=True)


@contextmanager
def _start_process(
    command: Sequence[str],
    cwd: Path,
    env: dict[str, str],
    owner_ids: tuple[int, int],
    stdin: bytes,
    pass_fds: Sequence[int],
) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd, "rb", buffering=0) as pipe:
        with os.fdopen(write_fd, "wb") as writer, tempfile.TemporaryFile() as input_file:
            input_file.write(stdin)
            input_file.seek(0)
            # Only the owner of these descriptors can reopen them as /dev/stdin and /dev/stdout.
            os.fchown(input_file.fileno(), *owner_ids)
            os.fchown(write_fd, *owner_ids)
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=input_file,
                stdout=writer,
                stderr=writer,
                start_new_session=True,
                pass_fds=pass_fds,
            )
        try:
            if (first_byte := pipe.read(1)) != b"\0":
                error_output = (first_byte + pipe.read()).decode(errors="replace").strip()
                raise RolloutError(f"the sandbox cannot start: {error_output}")
            yield process, read_fd
        finally:
            # Otherwise the launcher could block on a full pipe while it reports the kill.
            pipe.close()
            _kill_process_tree(process)


def _kill_process_tree(process: subprocess.Popen[bytes]) -> None:
    """Kill the descendants of `process` before `process`: bubblewrap exits only once its sandbox has no process."""
    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
