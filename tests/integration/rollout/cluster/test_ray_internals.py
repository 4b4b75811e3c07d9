"""The contract between `rollout/cluster/ray_internals.py` and the installed Ray.

After a Ray upgrade, a failure here names the private behavior that has changed. `tests/cluster/test_autoscaler.py`
checks the autoscaler's reports against a real autoscaler.
"""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from processes import run_process
from ray._private import services, worker
from repository import ROOT

from rollout.cluster import ray_internals

SCRIPT = """
import json, os, signal, sys, ray
from pathlib import Path
from ray._private.node import Node
from rollout.cluster import connection, ray_internals

observed, graceful_flags, sigterm_handlers = {}, [], []
kill_process_type, install_handler = Node._kill_process_type, signal.signal

def record_kill(node, process_type, allow_graceful=False, **options):
    graceful_flags.append(allow_graceful)
    kill_process_type(node, process_type, allow_graceful=allow_graceful, **options)

def record_handler(number, handler):
    if number == signal.SIGTERM and getattr(handler, "__module__", "").startswith("ray."):
        sigterm_handlers.append(handler.__qualname__)
    return install_handler(number, handler)

Node._kill_process_type, signal.signal = record_kill, record_handler
ray._private.services.node_ip_address_from_perspective = lambda *_: sys.exit("Ray ignores ENABLE_RAY_CLUSTER.")
with connection.connect_to_ray(num_cpus=1):
    [job] = ray._private.state.jobs()
    worker_path, log_directory = ray.get(ray.remote(lambda: (sys.path, connection.get_log_directory())).remote())
    observed["node_addresses"] = [node["NodeManagerAddress"] for node in ray.nodes()]
    observed["recorded_api_key"] = job["Entrypoint"].split()[-1]
    observed["workers_import_from_cwd"] = os.getcwd() in worker_path
    observed["has_raylet_log"] = Path(log_directory, "raylet.out").is_file()
    observed["has_agents"] = any(map(connection._is_ray_agent, connection.psutil.Process().children(recursive=True)))
    observed["daemons"] = sorted(ray._private.worker._global_node.all_processes.keys() - {"reaper"})
    commands = [" ".join(process.cmdline()) for process in connection.psutil.Process().children()]
    observed["raylet_options"] = [option in " ".join(commands) for option in ("worker_launcher.py", "--minimal")]
    read_variable = ray.remote(lambda: os.environ["TEST_VALUE"])
    calls = [read_variable.options(runtime_env={"env_vars": {"TEST_VALUE": text}}) for text in ("a 'b'", "${HOME}")]
    observed["worker_variables"] = ray.get([call.remote() for call in calls])
    observed["is_infeasible"] = ray_internals.is_placement_group_infeasible(ray.util.placement_group([{"CPU": 1}]))
    report = json.dumps({"autoscaler_report": {"active_nodes": {"gpu": 1}}})
    ray.experimental.internal_kv._internal_kv_put(ray_internals.ray_constants.DEBUG_AUTOSCALING_STATUS, report)
    observed["node_types"] = ray_internals.list_autoscaler_node_types()
print(json.dumps(observed | {"graceful_flags": sorted(set(graceful_flags)), "sigterm_handlers": sigterm_handlers}))
"""


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    """Return what a driver observes of a private cluster. `-P` keeps the current directory off its `sys.path`."""
    command = [sys.executable, "-P", "-c", SCRIPT, "--policy.extra-body.api_key", "sk-123"]
    options = {"cwd": tmp_path_factory.mktemp("cwd"), "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    return json.loads(run_process(*command, **options).stdout)


@pytest.mark.parametrize(
    ("key", "expected", "dependency"),
    [
        ("node_addresses", ["127.0.0.1"], "ray_constants.ENABLE_RAY_CLUSTER"),
        ("recorded_api_key", "'<redacted>'", "utils.get_entrypoint_name"),
        ("sigterm_handlers", [], "utils.set_sigterm_handler"),
        ("workers_import_from_cwd", False, "JobConfig._serialize and _py_driver_sys_path"),
        ("graceful_flags", [False], "Node.kill_all_processes(allow_graceful=...)"),
        ("is_infeasible", False, "GetClusterStatusReply.autoscaling_state"),
        ("node_types", ["gpu"], "internal_kv and ray_constants.DEBUG_AUTOSCALING_STATUS"),
        ("has_raylet_log", True, "the layout of the session directory"),
        ("daemons", ["gcs_server", "raylet"], "the methods of Node that start its daemons"),
        ("raylet_options", [True, True], "SETUP_WORKER_FILENAME or utils.get_dashboard_dependency_error"),
        ("worker_variables", ["a 'b'", str(Path.home())], "the arguments or the path of setup_worker.py"),
        ("has_agents", True, "the process titles of the raylet's agents"),
    ],
)
def test_private_cluster_behaves_as_ray_internals_assumes(observed, key, expected, dependency):
    assert observed[key] == expected, f"Ray has changed {dependency}."


def test_override_import_time_flags_disables_uv_hook_and_restores_it(monkeypatch):
    monkeypatch.delenv("RAY_RUNTIME_ENV_HOOK", raising=False)
    monkeypatch.setattr(ray_internals.ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setattr("ray._private.runtime_env.uv_runtime_env_hook._get_uv_run_cmdline", lambda: ["uv", "run"])
    monkeypatch.setattr("ray._private.runtime_env.uv_runtime_env_hook.hook", lambda _: "modified")
    with ray_internals.override_import_time_flags():
        assert worker._maybe_modify_runtime_env({}, False) == {}, "Ray ignores RAY_ENABLE_UV_RUN_RUNTIME_ENV."
    assert worker._maybe_modify_runtime_env({}, False) == "modified"


@pytest.mark.parametrize(("variable", "expected"), [("127.0.0.1:1", "127.0.0.1:1"), ("local", "local"), ("", None)])
def test_find_cluster_address_reads_ray_address(variable, expected, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    monkeypatch.setattr(services, "find_bootstrap_address", lambda _: None)
    assert ray_internals.find_cluster_address() == expected, "Ray has changed get_ray_address_from_environment."


@pytest.mark.parametrize(("mode", "expected"), [("token", "True\n"), ("disabled", "False\n")])
def test_is_token_auth_enabled_follows_ray_auth_mode(mode, expected):
    script = "from rollout.cluster.ray_internals import is_token_auth_enabled; print(is_token_auth_enabled())"
    stdout = run_process(sys.executable, "-c", script, env=os.environ | {"RAY_AUTH_MODE": mode}).stdout
    assert stdout == expected, "Ray has changed get_authentication_mode."


def test_only_ray_internals_uses_private_ray_modules():
    pattern = re.compile(r"\bray\.(_[a-z]|core\b|experimental\b|autoscaler\b)")
    paths = [path for package in ("rollout", "rollout_cli", "trainer") for path in (ROOT / package).rglob("*.py")]
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["ray_internals.py"]
