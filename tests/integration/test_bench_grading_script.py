import json
import sys

from processes import run_process
from repository import ROOT


def test_grading_benchmark_grades_every_generated_answer_correctly():
    result = run_process(sys.executable, ROOT / "scripts/bench_grading.py", "--grader", "ours", "--count", 100)
    report = json.loads(result.stdout)
    assert (report["false_positives"], report["false_negatives"]) == (0, 0)
