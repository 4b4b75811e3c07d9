import subprocess
import sys

import psutil
import pytest
from processes import filter_running_processes, list_descendants, start_process, wait_until

from envs.support.subprocesses import clean_up_if_killed, start_command_with_reaper

SCRIPT = """
import subprocess, sys, time
from pathlib import Path
from envs.support.subprocesses import *

directory = Path(sys.argv[1])
{}
print(flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize(
    ("setup", "keeps_directory"),
    [
        ("reaper = kill_process_group_on_exit(); subprocess.Popen(['sleep', '600'])", True),
        ("server = start_command_with_reaper('sleep 600', grace_seconds=1)", True),
        ("(block := clean_up_if_killed([subprocess.Popen(['sleep', '600']).pid], directory)).__enter__()", False),
    ],
)
def test_reaper_kills_children_when_parent_gets_sigkill(setup, keeps_directory, tmp_path):
    (directory := tmp_path / "it's a directory").mkdir()
    with start_process(sys.executable, "-c", SCRIPT.format(setup), directory, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        wait_until(lambda: "sleep" in [child.name() for child in list_descendants(parent.pid)], 10)
        children = list_descendants(parent.pid)
    wait_until(lambda: not filter_running_processes(children), 10)
    assert directory.exists() == keeps_directory


def test_command_reaper_sends_sigterm_and_then_sigkill():
    command = "trap 'echo terminated' TERM; echo ready; while true; do sleep 0.05; done 2>/dev/null"
    with start_command_with_reaper(command, grace_seconds=1, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.stdin.close()
        assert (process.stdout.read(), process.wait()) == (b"terminated\n", -9)


def test_clean_up_if_killed_does_nothing_on_normal_exit(tmp_path):
    with start_process("sleep", 600) as process:
        with clean_up_if_killed([process.pid], tmp_path):
            pass
        assert filter_running_processes([psutil.Process(process.pid)])
    assert tmp_path.exists()
