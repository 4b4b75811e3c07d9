"""Joining an existing Ray cluster, or starting a private one that uses only loopback."""

import logging
import os
import secrets
import shlex
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from envs.errors import RolloutError
from envs.support.redaction import Redactor
from envs.support.signals import block_sigterm, raise_on_sigterm
from envs.support.subprocesses import clean_up_if_killed
from rollout.cluster import ray_internals

_MAX_START_ATTEMPTS = 4
"""Ray's timeout for starting the raylet is 30 seconds, and is not configurable."""
_DAEMON_DEFAULTS = {
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_agent_register_timeout_ms": "120000",
    "RAY_worker_register_timeout_seconds": "300",
    # Metrics export, and jemalloc's per-thread caches and arenas in the daemons, make memory grow with wall time.
    "RAY_enable_metrics_collection": "0",
    "MALLOC_CONF": "narenas:1,tcache:false",
}
_TOKEN_VARIABLES = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}

log = logging.getLogger(__name__)


@contextmanager
def connect_to_ray(**resources: Any) -> Iterator[None]:
    """Connect to Ray for the duration of the block. `resources` are passed to `ray.init` for a private cluster."""
    with ExitStack() as stack:
        stack.enter_context(raise_on_sigterm())
        if not ray.is_initialized():
            with ray_internals.override_driver_setup(shlex.join(Redactor().redact_arguments(sys.orig_argv))):
                _initialize_ray(stack, resources)
            stack.enter_context(raise_on_sigterm())  # Replaces the native handler of `ray.init`, which exits.
        yield


def get_log_directory() -> str:
    """Return the directory where this node's actors, and the engines that they start, write their logs."""
    context = ray.get_runtime_context()
    return str(Path(context.get_temp_dir(), context.get_session_name(), "logs"))


def _initialize_ray(stack: ExitStack, resources: dict[str, Any]) -> None:
    job_config = ray_internals.DriverPathJobConfig()
    options: dict[str, Any] = {"job_config": job_config, "log_to_driver": False, "logging_level": logging.ERROR}
    # When one actor fails, the calls on its peers are abandoned. Ray would print a traceback for each.
    if (name := "RAY_IGNORE_UNHANDLED_ERRORS") not in os.environ:
        os.environ[name] = "1"
        stack.callback(os.environ.pop, name, None)
    if (address := ray_internals.find_cluster_address()) in (None, "local"):
        _start_private_cluster(stack, options | resources)
        return
    stack.callback(ray.shutdown)
    try:
        ray.init(**options)
    except (ConnectionError, RuntimeError, TimeoutError) as error:
        raise RolloutError(f"Cannot join the Ray cluster at {address}: {_format_cause(error)}") from error


def _start_private_cluster(stack: ExitStack, options: dict[str, Any]) -> None:
    # Even with usage statistics off, Ray's head queries the cloud metadata addresses unless its HOME has this file.
    home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollout-ray-")))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    if ray_internals.is_token_auth_enabled() and not os.environ.keys() & _TOKEN_VARIABLES:
        (home / ".ray").mkdir(0o700)
        shutil.copy(_create_auth_token(), home / ".ray")
    worker_variables = {"HOME": str(Path.home()), "MALLOC_CONF": os.environ.get("MALLOC_CONF", "")}
    daemon_variables = {name: os.environ.get(name, value) for name, value in _DAEMON_DEFAULTS.items()} | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        # The actors have a runtime environment, so they cannot use prestarted workers.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps the node on loopback.
    }
    stack.enter_context(ray_internals.override_import_time_flags())
    stack.enter_context(ray_internals.skip_startup_imports())
    stack.callback(_stop_private_cluster, home)
    for attempt in range(1, _MAX_START_ATTEMPTS + 1):
        try:
            # Slurm and systemd send SIGTERM to every process. Ray and the learner must outlive it to save the run.
            with _override_environment(daemon_variables), block_sigterm(), ray_internals.disable_monitoring_daemons():
                ray.init("local", include_dashboard=False, runtime_env={"env_vars": worker_variables}, **options)
            break
        except Exception as error:  # Ray raises a bare Exception for a timeout.
            _stop_private_cluster(home)
            if attempt == _MAX_START_ATTEMPTS:
                raise RolloutError(f"Ray failed to start {attempt} times: {_format_cause(error)}") from error
            log.warning("Starting Ray again: %s", _format_cause(error))
    # Ray's daemons die with this process, but the raylet's agents would keep retrying their calls for minutes.
    agent_pids = [process.pid for process in _find_cluster_processes(home) if _is_ray_agent(process)]
    stack.enter_context(clean_up_if_killed(agent_pids, home))


def _stop_private_cluster(home: Path) -> None:
    """Disconnect and kill the processes of the cluster in `home`, also after a failed start."""
    processes = _find_cluster_processes(home)
    ray_internals.shutdown_without_sigterm()  # The daemons block SIGTERM.
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _find_cluster_processes(home: Path) -> set[psutil.Process]:
    """Return the daemons whose HOME is `home`, with their agents and workers."""
    processes = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.environ().get("HOME") == str(home):
                processes |= {process, *process.children(recursive=True)}
    return processes


def _is_ray_agent(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "agent" in " ".join(process.cmdline()[:3]).lower()
    return False


@contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set `variables` within the block, and restore all of `os.environ` afterwards."""
    original = os.environ.copy()
    try:
        os.environ.update(variables)
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


def _create_auth_token() -> Path:
    """Return the path of the token that excludes other local users. Ray would log a line if it created the token."""
    path = Path.home() / ".ray" / "auth_token"
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, suppress(FileExistsError):
            print(secrets.token_hex(32), end="", file=file, flush=True)
            path.hardlink_to(file.name)  # Atomic, so concurrent first runs all use one complete token.
    return path


def _format_cause(error: Exception) -> str:
    return " ".join(str(error).split())[:500] or type(error).__name__
