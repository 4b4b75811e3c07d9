"""The host paths that a sandbox sees, read-only and at their own locations."""

import functools
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

type Mounts = Mapping[Path, Path | None]
"""Each symlink with its target, and each file or directory with None."""


@functools.cache
def list_system_mounts() -> Mounts:
    """Return mounts for programs and libraries only: /usr/src may contain projects, and /etc credentials."""
    programs = ("bin", "sbin", "lib", "lib32", "lib64")
    paths = [Path(parent, name) for parent in ("/", "/usr", "/usr/local") for name in programs]
    paths += [Path(parent, name) for parent in ("/usr", "/usr/local") for name in ("libexec", "include", "share")]
    paths += [Path("/etc/alternatives"), Path("/etc/ld.so.cache"), *Path("/etc").glob("java*")]
    return {path: path.readlink() if path.is_symlink() else None for path in paths if path.exists()}


def resolve_mounts(paths: Iterable[Path]) -> Mounts:
    """Return the mounts, besides the system's, that make those of the absolute `paths` that exist reachable."""
    mounts: dict[Path, Path | None] = {}
    for path in filter(os.path.exists, paths):
        resolved, pending_parts = Path("/"), list(reversed(path.parts))
        while pending_parts:
            if (child := Path(os.path.normpath(resolved / pending_parts.pop()))).is_symlink():
                mounts[child] = target = child.readlink()
                pending_parts += reversed(target.parts)
            else:
                resolved = child
        mounts[resolved] = None
    system_mounts = list_system_mounts()
    return {
        path: target
        for path, target in sorted(mounts.items())
        if path not in system_mounts and not any(parent in mounts or parent in system_mounts for parent in path.parents)
    }


def build_mount_options(mounts: Mounts) -> list[str]:
    options = (("--symlink", target, path) if target else ("--ro-bind", path, path) for path, target in mounts.items())
    return [str(argument) for option in options for argument in option]


def build_staging_command(bwrap: str, mounts: Mounts) -> list[str]:
    """Return a command prefix for root, after which any user can reach `mounts`, even those under /root."""
    private_ancestors = {
        path: ancestor for path, target in mounts.items() if not target and (ancestor := _find_private_ancestor(path))
    }
    if not private_ancestors:
        return []
    tmpfs_options = [option for path in set(private_ancestors.values()) for option in ("--tmpfs", str(path))]
    # `--dir` creates the parents with mode 755. Those of a bind mount would get 700.
    parent_options = [option for path in private_ancestors for option in ("--dir", str(path.parent))]
    bind_options = build_mount_options(dict.fromkeys(private_ancestors))
    # bubblewrap drops CAP_KILL, without which its death would not signal a child of another user. The shell keeps it.
    shell = ["sh", "-c", '"$@"; exit $?', "sh"]
    return [bwrap, "--die-with-parent", "--dev-bind", "/", "/", *tmpfs_options, *parent_options, *bind_options, *shell]


def _find_private_ancestor(path: Path) -> Path | None:
    """Return the outermost ancestor of `path` that other users cannot traverse."""
    return next((parent for parent in reversed(path.parents) if not parent.stat().st_mode & stat.S_IXOTH), None)
