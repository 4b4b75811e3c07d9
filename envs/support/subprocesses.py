"""Cleanup of child processes when this process exits, even by SIGKILL.

A reaper is a shell that reads from a pipe to this process. The kernel closes the pipe however this process exits, and
the reaper then kills its targets. Closing `stdin` of a returned `Popen`, or dropping the object, also triggers it.
"""

import os
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_REAPER_PROCESS_GROUP = [0]
"""To `kill`, the pid 0 means the caller's process group."""


def kill_process_group_on_exit() -> subprocess.Popen[bytes]:
    """Make this process a group leader, and return a reaper that sends SIGKILL to that group."""
    if os.getpgrp() != os.getpid():
        os.setpgrp()
    return _start_shell(_build_reaper_script(_REAPER_PROCESS_GROUP))


def start_command_with_reaper(command: str, grace_seconds: int, **options: Any) -> subprocess.Popen[bytes]:
    """Start the shell `command` in a new session, whose reaper sends SIGTERM, and SIGKILL `grace_seconds` later."""
    reaper = _build_reaper_script(_REAPER_PROCESS_GROUP, grace_seconds)
    script = f"exec 3<&0 </dev/null; ({reaper}) <&3 & exec sh -c {shlex.quote(command)} 3<&-"
    return _start_shell(script, start_new_session=True, **options)


def build_stdio_command_with_reaper(command: str, grace_seconds: int, log_path: str) -> list[str]:
    """Return the arguments that run the shell `command` with a reaper, for a library that owns its stdin and stdout.

    Start them in a new session, with the read end of the reaper's pipe as stderr. The command's own stderr is appended
    to `log_path`, which is then unlinked.
    """
    reaper = _build_reaper_script(_REAPER_PROCESS_GROUP, grace_seconds)
    script = f'exec 3<&2 2>>"$2"; rm "$2"; ({reaper}) <&3 >/dev/null 2>&1 & exec sh -c "$1" 3<&-'
    return ["sh", "-c", script, "sh", command, log_path]


def read_log_tail(descriptor: int) -> str:
    """Return the last ten lines of the open file `descriptor`."""
    tail = os.pread(descriptor, 4096, max(0, os.fstat(descriptor).st_size - 4096)).decode(errors="replace")
    return "\n".join(tail.splitlines()[-10:])


@contextmanager
def clean_up_if_killed(pids: Sequence[int], directory: Path) -> Iterator[None]:
    """Send SIGKILL to `pids` and remove `directory` if this process dies within the block."""
    script = f"{_build_reaper_script(pids)}; rm -rf {shlex.quote(str(directory))}"
    with _start_shell(script, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def remove_paths_on_exit(prefix: Path) -> None:
    """Recursively delete the paths that start with `prefix` when this process exits."""
    paths = f"{shlex.quote(str(prefix))}*"
    # The first attempt fails on read-only directories, and on those to which a dying process still writes.
    reaper = f"trap '' TERM; read line; rm -rf {paths} || {{ sleep 1; chmod -R u+rwX {paths}; rm -rf {paths}; }}"
    read_fd, _ = os.pipe()  # The write end stays open until this process exits.
    # The reaper is orphaned at once, because Ray kills the descendants of a worker together with it.
    script = f"exec 3<&0 >/dev/null 2>&1; ({reaper}) <&3 &"
    with os.fdopen(read_fd) as pipe:
        subprocess.run(["sh", "-c", script], stdin=pipe, cwd="/", start_new_session=True, check=True)


def _build_reaper_script(pids: Sequence[int], grace_seconds: int = 0) -> str:
    targets = " ".join(map(str, pids))
    terminate = f"kill {targets}; sleep {grace_seconds}; " if grace_seconds else ""
    return f"trap '' TERM; read line; {terminate}kill -9 {targets}"


def _start_shell(script: str, **options: Any) -> subprocess.Popen[bytes]:
    return subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, **options)
