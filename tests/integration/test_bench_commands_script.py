import re
import sys

from processes import run_process
from repository import ROOT

COMMAND = sys.executable, ROOT / "scripts" / "bench_commands.py", "--task-counts", 36, "--commands"


def test_benchmark_prints_a_row_for_each_command():
    output = run_process(*COMMAND, "tasks", "grade", "serve-env").stdout
    assert re.findall(r"\| `rollout (.+)` \| \d+\.\d \|", output) == ["tasks", "grade", "serve-env"]


def test_benchmark_fails_with_the_output_of_a_failed_command():
    assert "rollout export did not print 'Wrote'" in run_process(*COMMAND, "export", status=1).stderr
