"""Every use of Ray's private APIs. `test_ray_internals.py` checks each against the installed Ray."""

import json
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants, services, utils
from ray._private.node import Node
from ray._raylet import AuthenticationMode, get_authentication_mode  # type: ignore[attr-defined]
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.experimental import internal_kv
from ray.job_config import JobConfig

from envs.support.attributes import replace_attributes

_MINIMAL_AGENT = (
    "import runpy, sys, ray.dashboard.modules as agent_modules; agent_modules.__path__ = []; "
    "sys.modules['ray.dashboard.optional_deps'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0], None, '__main__')"
)
"""Runs the dashboard agent, which the raylet waits for, with none of its modules or optional dependencies."""


class DriverPathJobConfig(JobConfig):
    """A job whose workers import from the current directory only if the driver does.

    Ray puts it first on their `sys.path`, where a user's `envs` or `trainer.py` would shadow this project's packages.
    """

    def _serialize(self) -> bytes:
        driver_paths = {Path(entry).resolve() for entry in sys.path}
        paths: list[str] = self._py_driver_sys_path
        paths[:] = [path for path in paths if Path(path).resolve() in driver_paths]
        return super()._serialize()


def find_cluster_address() -> str | None:
    """Return the address that `ray.init()` would use, from `RAY_ADDRESS` or the last `ray start`."""
    return services.get_ray_address_from_environment(None, None)


def is_token_auth_enabled() -> bool:
    return get_authentication_mode() == AuthenticationMode.TOKEN


def override_driver_setup(entrypoint: str) -> AbstractContextManager[None]:
    """Make `ray.init` record `entrypoint` as the job's command line, and install no SIGTERM handler in Python."""
    return replace_attributes(utils, set_sigterm_handler=lambda _: None, get_entrypoint_name=lambda: entrypoint)


def override_import_time_flags() -> AbstractContextManager[None]:
    """Keep a new node on loopback, and disable the `uv run` hook. Ray reads both from the environment on import.

    The hook would copy the current directory and install its dependencies again for the workers.
    """
    return replace_attributes(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False)


def disable_monitoring_daemons() -> AbstractContextManager[None]:
    """Start a new node with no autoscaler, dashboard head or log monitor. Each takes a second to import Ray."""
    names = "start_monitor", "start_api_server", "start_log_monitor"
    return replace_attributes(Node, **dict.fromkeys(names, lambda *_, **__: None))


@contextmanager
def skip_startup_imports() -> Iterator[None]:
    """Start a new node with a minimal dashboard agent, and with `worker_launcher.py` in place of Ray's launcher."""
    build_command = services._build_python_executable_command_memory_profileable

    def build_agent_command(component: str, *arguments: Any, **options: Any) -> list[str]:
        is_dashboard_agent = component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT
        return (
            [sys.executable, "-Puc", _MINIMAL_AGENT]
            if is_dashboard_agent
            else build_command(component, *arguments, **options)
        )

    with (
        replace_attributes(ray_constants, SETUP_WORKER_FILENAME=str(Path(__file__).with_name("worker_launcher.py"))),
        replace_attributes(utils, get_dashboard_dependency_error=ImportError),
        replace_attributes(services, _build_python_executable_command_memory_profileable=build_agent_command),
    ):
        yield


def shutdown_without_sigterm() -> None:
    """Call `ray.shutdown` with SIGKILL for the daemons. By default it sends each SIGTERM and waits a second."""
    kill_all_processes = Node.kill_all_processes

    def kill_immediately(node: Node, **options: Any) -> None:
        kill_all_processes(node, **options | {"allow_graceful": False})

    with replace_attributes(Node, kill_all_processes=kill_immediately):
        ray.shutdown()


def list_autoscaler_node_types() -> list[str]:
    """Return the types of the active nodes in the autoscaler's last report."""
    status = json.loads(internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    return list(status.get("autoscaler_report", {}).get("active_nodes", ()))


def is_placement_group_infeasible(group: Any) -> bool:
    """Return whether the autoscaler has no node type for the placement `group`. Only its version 2 reports that."""
    status = GetClusterStatusReply.FromString(internal_kv.internal_kv_get_gcs_client().get_cluster_status(30))
    requests = status.autoscaling_state.infeasible_gang_resource_requests
    return any(group.id.hex() in request.details for request in requests)
