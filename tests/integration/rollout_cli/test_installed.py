"""The installed package, and the network activity of its Ray instance."""

import re
import sys

import pytest
from processes import LOOPBACK_ONLY, ROLLOUT, install_package, read_records, run_process
from repository import ROOT

pytestmark = pytest.mark.slow


def test_wheel_without_constraints_trains_default_model_in_empty_directory(tmp_path):
    run_process(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", ROOT)
    command = install_package(*tmp_path.glob("dist/*.whl"), tmp_path / "venv")
    (working_directory := tmp_path / "work").mkdir()
    run_process(command, "train", "--steps", 1, "--trainer.groups-per-step", 2, cwd=working_directory)
    steps = read_records(*working_directory.glob("runs/train-*/metrics.jsonl"))
    assert [step["step"] for step in steps] == [1]
    assert all(step["logprob_gap"] < 0.1 and step["valid_rate"] > 0.1 for step in steps)
    assert list(working_directory.glob("runs/train-*/model/model.safetensors"))


def test_git_install_without_constraints_trains_beside_users_envs_and_trainer(tiny_model, tiny_tasks, tmp_path):
    command = install_package(f"git+file://{ROOT}", tmp_path / "venv")
    (tmp_path / "envs").mkdir()
    for name in ("envs/__init__.py", "trainer.py"):
        (tmp_path / name).write_text("raise SystemExit('imported from the working directory')")
    run_process(command, "train", "--steps", 2, "--policy.model", tiny_model, "--env.tasks", tiny_tasks, cwd=tmp_path)
    assert len(read_records(*tmp_path.glob("runs/train-*/metrics.jsonl"))) == 2


def test_train_connects_and_listens_only_on_loopback(tiny_model, tiny_tasks, tmp_path):
    trace = [
        "strace",
        "--seccomp-bpf",
        "-f",
        "-e",
        "trace=connect,bind,sendto,sendmsg,sendmmsg",
        "-o",
        tmp_path / "trace",
    ]
    flags = ["--steps", 2, "--policy.model", tiny_model, "--env.tasks", tiny_tasks, "--out", tmp_path / "run"]
    flags += ["--trainer.ranks", 2]
    run_process(*LOOPBACK_ONLY, *trace, ROLLOUT, "train", *flags)
    syscalls = [line for line in (tmp_path / "trace").read_text().splitlines() if "sa_family=AF_INET" in line]
    assert len(syscalls) > 10
    assert [
        line for line in syscalls if "htons(53)" in line or not re.search(r'"(::ffff:)?127\.0\.0\.1"|"::1"', line)
    ] == []
