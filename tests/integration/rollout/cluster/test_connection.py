"""A private Ray cluster whose start times out."""

import sys
from pathlib import Path

from processes import run_process

SCRIPT = """
import itertools, os, sys, psutil, ray
from pathlib import Path
from ray._private import services
from envs.errors import RolloutError
from rollout.cluster import connection

failure_count, connection._MAX_START_ATTEMPTS = int(sys.argv[1]), 2
calls, get_node = itertools.count(1), services.get_node

def time_out_after_starting_daemons(*arguments):
    if next(calls) <= failure_count:
        raise Exception("The current node timed out\\nduring startup.")
    return get_node(*arguments)

services.get_node = time_out_after_starting_daemons
try:
    with connection.connect_to_ray():
        print(ray.get(ray.remote(lambda: Path.home()).remote()))
        assert ray.get(ray.remote(lambda: os.getenv("MALLOC_CONF")).remote()) == os.getenv("MALLOC_CONF", "")
        print(ray._private.state.jobs()[0]["Entrypoint"].split()[-1])
except RolloutError as error:
    print(error)
assert not ray.is_initialized()
children = psutil.Process().children(recursive=True)
psutil.wait_procs(children, 10)
print(len(psutil.Process().children(recursive=True)), "children")
"""
WARNING = "Starting Ray again: The current node timed out during startup.\n"


def test_connect_retries_timed_out_start_with_user_home_and_redacted_entrypoint():
    result = run_process(sys.executable, "-c", SCRIPT, 1, "--policy.extra-body.api_key", "sk-123")
    assert (result.stdout, result.stderr) == (f"{Path.home()}\n'<redacted>'\n0 children\n", WARNING)


def test_connect_reports_repeated_timeout_in_one_line_and_leaves_no_daemon():
    result = run_process(sys.executable, "-c", SCRIPT, 2)
    expected = "Ray failed to start 2 times: The current node timed out during startup.\n0 children\n"
    assert (result.stdout, result.stderr) == (expected, WARNING)
