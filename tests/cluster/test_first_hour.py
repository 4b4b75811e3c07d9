"""docs/first-hour.md, run verbatim from the wheel in an empty directory. A tiny model replaces the real one."""

import json
import os
import subprocess
import sys
import urllib.request

import pytest
import tiny
from doc_examples import ROOT, extract_code_blocks
from mock_endpoint import make_completion, serve_mock_endpoint
from processes import install_without_dependencies, read_records, run_process, start_process
from ray_nodes import RAY, run_cluster

pytestmark = pytest.mark.cluster
GSM8K = [
    {"question": f"Ann has {n} eggs and finds 3 more. How many now?", "answer": f"3+{n}\n#### {n + 3}"} for n in (4, 5)
]


def test_first_hour_commands_produce_documented_outputs(forked_workers, tmp_path, monkeypatch):
    run_process(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path / "dist", ROOT)
    bin_directory = install_without_dependencies(*tmp_path.glob("dist/*.whl"), tmp_path / "venv").parent
    (bin_directory / "ray").symlink_to(RAY)
    monkeypatch.setenv("PATH", f"{bin_directory}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for directory in (work_directory := tmp_path / "work", work_directory / "job"):
        # With more stop tokens, a random model's completions are as short as the real model's.
        tiny.save_model(directory / tiny.REAL_MODEL, eos_token_id=[258, *range(100, 130)])
    monkeypatch.chdir(work_directory)
    (work_directory / "gsm8k.jsonl").write_text("".join(json.dumps(row) + "\n" for row in GSM8K))

    stdout = ""
    with serve_mock_endpoint(lambda _: make_completion("So it is seven.\nAnswer: 7"), port=8000):
        for block in extract_code_blocks("docs/first-hour.md", "sh"):
            if block.startswith("rollout view"):
                with start_process(*block.split(), stdout=subprocess.PIPE) as viewer:
                    url = viewer.stdout.readline().split()[-1]
                    script, run_json = (
                        urllib.request.urlopen(f"{url}/{path}").read() for path in ("main.js", "api/run")
                    )
            elif "ray job submit" in block:
                with run_cluster(tmp_path) as cluster:
                    cluster.start_head()
                    run_process("bash", "-ec", block, env=cluster.environment)
            else:
                stdout += run_process("bash", "-ec", block).stdout

    for name, steps, eval_steps in (
        ("first", 10, [0, 5, 10]),
        ("sums", 3, [0, 3]),
        ("brief", 3, []),
        ("job", 2, [0, 2]),
    ):
        assert len(read_records(work_directory / f"runs/{name}/metrics.jsonl")) == steps
        assert [line["step"] for line in read_records(work_directory / f"runs/{name}/eval.jsonl")] == eval_steps
    assert (json.loads(run_json)["episodes"], b"overview" in script) == (10 * 4 * 24, True)
    assert all(text in stdout for text in ("reward by domain", "144 episodes of 36 tasks"))
    assert json.loads((work_directory / "runs/gsm8k/eval.json").read_text())["all"]["pass@1"]["mean"] == 0.5
    assert [line["messages"][1]["content"] for line in read_records(work_directory / "sft.jsonl")] == ["What is 3 + 4?"]

    # The other pages' snippets that read the outputs of these commands.
    (work_directory / "aufgaben.csv").write_text("Frage;Lösung\nWas ist 1 + 1?;2\n")
    snippets = [*extract_code_blocks("docs/dumps.md", "python"), *extract_code_blocks("docs/task-files.md", "python")]
    print_statement = "print(len(rows), len(traces), solved, tasks[0].gold)"
    assert run_process(bin_directory / "python", "-c", "\n".join([*snippets, print_statement])).stdout == "40 40 8 2\n"
