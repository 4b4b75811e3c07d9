"""Helpers to run commands in subprocesses, and to inspect their processes and output files."""

import json
import os
import site
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from fork_server import find_fork_pid
from repository import ROOT

ROLLOUT = str(Path(sys.executable).with_name("rollout"))
UV = str(Path(sys.executable).with_name("uv"))
OPENENV_BIN = ROOT / ".venv-openenv" / "bin"
"""The executables of the openenv package and schemathesis, which `make test-slow` installs."""
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run_process(*command, status=0, **options):
    result = subprocess.run(
        [str(argument) for argument in command], capture_output=True, text=True, check=False, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


@contextmanager
def start_process(*command, **options):
    """Start `command` as a process group leader, like a shell job, and kill it when the block exits."""
    process = subprocess.Popen(
        [str(argument) for argument in command], stderr=subprocess.PIPE, text=True, start_new_session=True, **options
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
        time.sleep(0.05)
    return value


def filter_running_processes(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def list_descendants(pid):
    """Return the descendants of `pid`. A fork from the fork server counts as a child of its launcher."""
    descendants = psutil.Process(pid).children(recursive=True)
    for fork_pid in filter(None, map(find_fork_pid, [pid, *(process.pid for process in descendants)])):
        with suppress(psutil.NoSuchProcess):
            descendants += [psutil.Process(fork_pid), *list_descendants(fork_pid)]
    return list(dict.fromkeys(descendants))


def kill_process_tree(process):
    """Send SIGKILL to the `Popen` object `process` and to its descendants, and wait for its exit."""
    if process.poll() is None:
        for member in [psutil.Process(process.pid), *list_descendants(process.pid)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def get_actor_pid(actor):
    import ray

    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))


def list_named_actors(role):
    import ray

    return [ray.get_actor(name) for name in sorted(ray.util.list_named_actors()) if name.startswith(role)]


def read_records(*paths):
    return [json.loads(line) for path in paths if path.exists() for line in path.read_bytes().split(b"\n")[:-1]]


def install_package(source, directory):
    """Install `source` with no constraints into a new environment in `directory`, and return its `rollout` command."""
    run_process(UV, "venv", "--python", sys.executable, directory, cwd=directory.parent)
    run_process(UV, "pip", "install", "--python", directory, source, cwd=directory.parent)
    return directory / "bin/rollout"


def install_without_dependencies(source, directory):
    """Install `source` like `install_package`, but reuse this environment's dependencies and their bytecode."""
    run_process(UV, "venv", "--python", sys.executable, directory, cwd=directory.parent)
    run_process(UV, "pip", "install", "--python", directory, "--no-deps", source, cwd=directory.parent)
    [packages] = directory.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    return directory / "bin/rollout"
