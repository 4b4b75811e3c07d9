"""A real Ray cluster on loopback, whose nodes can be killed."""

import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from processes import filter_running_processes, kill_process_tree, list_descendants, wait_until

RAY = str(Path(sys.executable).with_name("ray"))
ADDRESS, JOBS_URL = "127.0.0.1:6379", "http://127.0.0.1:8265"


def require_loopback_only():
    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    assert interfaces == ["lo"], "These tests must run in a namespace with only loopback: use `make test-cluster`."


class Cluster:
    def __init__(self, directory, head_only_directory):
        self.directory, self.head_only_directory = Path(directory), head_only_directory
        self.nodes, self._started_count = [], 0
        self.environment = os.environ | {
            "PATH": f"{Path(RAY).parent}:{os.environ['PATH']}",
            "HOME": directory,
            "RAY_TMPDIR": directory,
            "RAY_ADDRESS": ADDRESS,
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
            "RAY_USAGE_STATS_ENABLED": "0",
            # A dead node is detected in seconds.
            "RAY_health_check_initial_delay_ms": "1000",
            "RAY_health_check_period_ms": "1000",
        }

    def start_head(self, *flags, **variables):
        self._start_node([], ["--head", *flags], variables)

    def add_node(self, gpus):
        """Start a node with `gpus` GPUs that cannot see `head_only_directory`, as if it shared no disk."""
        # Each node deletes and unpacks a job's working directory, which would break another node's workers.
        packages = self.directory / "ray/session_latest/runtime_resources"
        script = 'mount -t tmpfs tmpfs "$0" && mount -t tmpfs tmpfs "$1" && shift && exec "$@"'
        prefix = ["unshare", "--mount", "sh", "-c", script, self.head_only_directory, packages]
        self._start_node(prefix, ["--address", ADDRESS, "--num-gpus", gpus], {})

    def kill_node(self):
        kill_process_tree(self.nodes.pop())

    def find_actor_processes(self, class_name):
        """Return the processes of actors of `class_name`. A forked worker descends from this process, not its node."""
        processes = []
        for process in filter_running_processes(list_descendants(os.getpid())):
            with suppress(psutil.NoSuchProcess):
                processes += [process] * "".join(process.cmdline()).startswith(f"ray::{class_name}")
        return processes

    def _start_node(self, prefix, flags, variables):
        self._started_count += 1
        log_path, base_port = self.directory / f"node-{self._started_count}.log", 10_000 + 500 * self._started_count
        command = [*prefix, RAY, "start", "--block", "--node-ip-address", "127.0.0.1", "--num-cpus", 1, *flags]
        command += ["--min-worker-port", base_port + 2, "--max-worker-port", base_port + 499]
        command += ["--object-store-memory", 2**28]
        command += ["--disable-usage-stats", "--dashboard-agent-listen-port", 40_000 + self._started_count]
        with log_path.open("w") as file:
            options = {"stdout": file, "stderr": file, "env": self.environment | variables, "cwd": self.directory}
            self.nodes.append(node := subprocess.Popen([str(argument) for argument in command], **options))
        wait_until(lambda: "--block" in log_path.read_text() or node.poll() is not None)
        assert node.poll() is None, log_path.read_text()


@contextmanager
def run_cluster(head_only_directory):
    require_loopback_only()
    with tempfile.TemporaryDirectory() as directory:  # Ray's sockets need a short path.
        cluster = Cluster(directory, head_only_directory)
        try:
            yield cluster
        finally:
            while cluster.nodes:
                cluster.kill_node()
