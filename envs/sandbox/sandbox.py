"""Isolation and resource limits for commands."""

import functools
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from envs.errors import InputError, RolloutError
from envs.sandbox.mounts import Mounts, build_mount_options, build_staging_command, list_system_mounts
from envs.sandbox.process import LAUNCHER, POLL_INTERVAL_SECONDS, CommandResult, supervise_command
from envs.sandbox.temp_directory import create_temp_directory
from envs.settings import LimitSettings

MB = 2**20
MAX_PROCESSES = 256
MOUNT_POINT = "/workspace"
ALTERNATE_MOUNT_POINT = "/task"
"""The workspace of a command that is granted host paths under `MOUNT_POINT`."""
OVERLAY_MOUNT_POINT = "/guard"
NOBODY_ID = 65534
ENVIRONMENT_VARIABLES = {
    "PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
    "HOME": "/tmp",
    "USER": "agent",
    "LANG": "C.UTF-8",
    "OMP_NUM_THREADS": "1",
    # Bytecode is matched to its source by size and integer mtime, so it can be stale after an edit in the same second.
    "PYTHONDONTWRITEBYTECODE": "1",
}
_REQUIREMENTS_HINT = (
    "Commands need Linux with bash, util-linux and bubblewrap 0.8 or newer (`apt install bubblewrap`), and "
    "unprivileged user namespaces, which a container or AppArmor may forbid. Under root they run as the user nobody, "
    'who must be able to reach TMPDIR. To run the model\'s commands with no protection, set env.sandbox = "none".'
)


class Overlay(NamedTuple):
    """A directory and environment variables that one command gets in addition to the workspace."""

    directory: Path
    writable_files: Sequence[str]
    """The rest of `directory` is read-only."""
    variables: Mapping[str, str]


class Grants(NamedTuple):
    """What one command gets from the host, in addition to the system's programs."""

    mounts: Mounts
    variables: Mapping[str, str]
    has_network: bool = False
    descriptors: Sequence[int] = ()


NO_GRANTS = Grants({}, {})


@dataclass(frozen=True, slots=True)
class Sandbox:
    kind: Literal["bubblewrap", "none"] = "bubblewrap"
    limits: LimitSettings = field(default_factory=LimitSettings)
    """`limits.seconds` is also the timeout of one call of a custom tool."""
    measurement_backoff: int = 5
    """The ratio of the interval between measurements of a command's total usage to the duration of one."""

    @property
    def directory_mb(self) -> int:
        """The size limit of the workspace, and separately of /tmp."""
        return 4 * self.limits.file_mb

    def verify_startup(self) -> None:
        """Raise `InputError` if this sandbox cannot run a command on this host."""
        try:
            if (result := self.run_in_empty_workspace(["bash", "-c", "true"])).failure:
                raise RolloutError(f"the probe command {result.failure}: {result.output.decode(errors='replace')}")
        except (OSError, RolloutError) as error:
            raise InputError(f"env.sandbox: {error}\n{_REQUIREMENTS_HINT}") from None

    def run_in_empty_workspace(
        self, command: Sequence[str], stdin: bytes = b"", grants: Grants = NO_GRANTS
    ) -> CommandResult:
        """Run `command` in a temporary workspace, with a timeout of 60 s."""
        with create_temp_directory(self.owner_ids[1]) as directory:
            self.create_directory(directory / "probe")
            return self.run_command(command, directory / "probe", 60, stdin, grants=grants)

    @property
    def owner_ids(self) -> tuple[int, int]:
        """The commands' uid and gid. Even with no capabilities, root owns /dev/null and is exempt from RLIMIT_NPROC."""
        if self.kind == "bubblewrap" and os.geteuid() == 0 and _is_nobody_mapped():
            return NOBODY_ID, NOBODY_ID
        return os.geteuid(), os.getegid()

    def get_workspace_path(self, directory: Path) -> str:
        """Return the path at which commands see the workspace in `directory`."""
        return str(directory) if self.kind == "none" else MOUNT_POINT

    def get_overlay_path(self, directory: Path) -> str:
        """Return the path at which a command sees the overlay in `directory`."""
        return str(directory) if self.kind == "none" else OVERLAY_MOUNT_POINT

    def create_directory(self, path: Path) -> None:
        path.mkdir()
        os.chown(path, *self.owner_ids)

    def run_command(
        self,
        command: Sequence[str],
        directory: Path,
        timeout: float,
        stdin: bytes = b"",
        is_cancelled: Callable[[], bool] = lambda: False,
        check_other_limits: Callable[[], str | None] = lambda: None,
        overlay: Overlay | None = None,
        grants: Grants = NO_GRANTS,
    ) -> CommandResult:
        """Run `command` in `directory`, and block until all its processes have exited or been killed."""
        start_time = time.monotonic()
        next_measurement_time = start_time + POLL_INTERVAL_SECONDS

        def check_limits(pid: int) -> str | None:
            nonlocal next_measurement_time
            now = time.monotonic()
            if is_cancelled() or now > start_time + timeout:
                return f"it ran for more than {timeout:g} s"
            if now < next_measurement_time:
                return None
            reason = self._check_total_usage(pid) or check_other_limits()
            # Measuring competes with the event loop for the GIL, so the interval grows with its duration.
            next_measurement_time = now + max(
                POLL_INTERVAL_SECONDS, self.measurement_backoff * (time.monotonic() - now)
            )
            return reason

        # A limit on address space, unlike one on data, would prevent Node, Go and Java from starting.
        prefix = ["prlimit", "--core=0", f"--data={self.limits.memory_mb * MB}", f"--fsize={self.limits.file_mb * MB}"]
        if self.kind != "none":
            prefix = [*self._build_bubblewrap_command(directory, overlay, grants), *prefix, *_build_nproc_option()]
        variables = {**ENVIRONMENT_VARIABLES, **grants.variables, **(overlay.variables if overlay else {})}
        command_line = [*prefix, *LAUNCHER, *command]
        return supervise_command(
            command_line, directory, variables, self.owner_ids, stdin, check_limits, grants.descriptors
        )

    def _check_total_usage(self, pid: int) -> str | None:
        """Describe the limit that the descendants of `pid` exceed in total, if any. Kernel limits are per process."""
        processes = psutil.Process(pid).children(recursive=True)
        if len(processes) > MAX_PROCESSES:
            return f"it had more than {MAX_PROCESSES} processes"
        if sum(map(_get_resident_bytes, processes)) > self.limits.memory_mb * MB:
            return f"it used more than {self.limits.memory_mb} MB of memory"
        return None

    def _build_bubblewrap_command(self, directory: Path, overlay: Overlay | None, grants: Grants) -> list[str]:
        if not (program := shutil.which("bwrap")):
            raise RolloutError("the sandbox cannot start: bwrap is not on PATH")
        uid, gid = self.owner_ids
        size = str(self.directory_mb * MB)
        is_occupied = any(path.is_relative_to(MOUNT_POINT) for path in grants.mounts)
        mount_point = ALTERNATE_MOUNT_POINT if is_occupied else MOUNT_POINT
        switch_user = ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
        return [
            *([*build_staging_command(program, grants.mounts), *switch_user] if uid != os.geteuid() else []),
            *(program, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
            *("--die-with-parent", "--as-pid-1", "--new-session", "--hostname", "sandbox"),
            *(["--share-net"] if grants.has_network else []),
            *build_mount_options(list_system_mounts()),
            *("--proc", "/proc", "--dev", "/dev"),
            *("--size", size, "--tmpfs", "/tmp", "--size", size, "--tmpfs", "/dev/shm"),
            *build_mount_options(grants.mounts),
            *("--bind", str(directory), mount_point, "--chdir", mount_point),
            *(_build_overlay_mounts(overlay) if overlay else []),
            *("--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/"),
        ]


def _build_overlay_mounts(overlay: Overlay) -> list[str]:
    mounts = ["--ro-bind", str(overlay.directory), OVERLAY_MOUNT_POINT]
    for name in overlay.writable_files:
        mounts += ["--bind", str(overlay.directory / name), f"{OVERLAY_MOUNT_POINT}/{name}"]
    return mounts


@functools.cache
def _is_nobody_mapped() -> bool:
    """Return whether the current user namespace maps `NOBODY_ID`; it may map only root."""
    ranges = [map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return any(first <= NOBODY_ID < first + count for first, _, count in ranges)


def _build_nproc_option() -> list[str]:
    """Return the `prlimit` option. Before Linux 5.14 there is none, as it would count processes outside the sandbox."""
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    return [f"--nproc={MAX_PROCESSES}"] if version >= (5, 14) else []


def _get_resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return int(process.memory_info().rss)
    return 0
