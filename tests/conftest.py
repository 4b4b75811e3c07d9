import os
import signal
from contextlib import ExitStack

import hypothesis
import pytest
import ray
from fork_server import HAS_VLLM_CPU, run_fork_server

from envs.tasks import write_tasks
from rollout.cluster.connection import connect_to_ray

# A shell's background job ignores Ctrl-C, and so would every command that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tests run in parallel, so OpenMP must not spin on a shared core, and actors must not have a lower priority.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", RAY_worker_niceness="0")
if HAS_VLLM_CPU:  # Even with `enforce_eager`, each engine would compile a few of vLLM's helper functions to C++.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    import tiny  # It imports torch, which must come after OMP_WAIT_POLICY is set.

    return tiny.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_tasks(tmp_path_factory):
    import tiny

    path = tmp_path_factory.mktemp("tasks") / "tasks.jsonl"
    write_tasks(tiny.make_tasks(5), path)
    return path


@pytest.fixture(scope="session")
def fork_server_variables():
    with run_fork_server() as variables:
        yield variables


@pytest.fixture(scope="module")
def forked_workers(fork_server_variables):
    """Run the drivers, actors and engines that this module starts in forks of the fork server."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in fork_server_variables.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def shared_ray_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def cluster(shared_ray_stack, forked_workers):
    """Connect to the Ray that all tests of this process share, and start it if it is not running."""
    if not ray.is_initialized():
        shared_ray_stack.enter_context(connect_to_ray(num_cpus=1))  # A tiny model is fastest on one thread.


@pytest.fixture(scope="module")
def no_cluster(shared_ray_stack):
    """Stop the shared Ray, for a module that starts its own or must start none."""
    shared_ray_stack.close()
