"""Ctrl-C and SIGTERM, sent as terminals, Kubernetes and Slurm send them."""

import os
import signal
from contextlib import suppress

import psutil
import pytest
from processes import ROLLOUT, filter_running_processes, list_descendants, read_records, start_process, wait_until

from rollout.dump.reader import read_rows


def send_ctrl_c(pid):
    os.killpg(pid, signal.SIGINT)


def send_sigterm_to_driver(pid):
    os.kill(pid, signal.SIGTERM)


def send_sigterm_to_every_process(pid):
    for process in [psutil.Process(pid), *list_descendants(pid)]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()


def stop_command(process, send_signal):
    """Return the lines of standard error, once the command and all its descendants have exited."""
    assert process.poll() is None, process.stderr.read()
    children = list_descendants(process.pid)
    send_signal(process.pid)
    lines = process.communicate(timeout=120)[1].splitlines()
    wait_until(lambda: not filter_running_processes(children), 20)
    assert (process.returncode, lines[-1]) == (130 if send_signal is send_ctrl_c else 143, "Stopped."), lines
    return lines


@pytest.mark.parametrize(
    ("backend", "send_signal"),
    [
        ("embedded", send_ctrl_c),
        ("embedded", send_sigterm_to_every_process),
        pytest.param("vllm", send_ctrl_c, marks=pytest.mark.vllm),
    ],
)
def test_train_saves_last_step_on_signal_and_leaves_no_process(backend, send_signal, tiny_model, tiny_tasks, tmp_path):
    """Use an empty home directory, and a working directory with modules named like the project's packages."""
    (tmp_path / "envs").mkdir()
    for name in ("envs/__init__.py", "trainer.py", "rollout.py", "tokenizers.py"):
        (tmp_path / name).write_text("raise SystemExit('imported from the working directory')")
    flags = ["--policy.model", tiny_model, "--env.tasks", tiny_tasks, "--sampling.max-tokens", 1, "--steps", 10_000]
    options = {"cwd": tmp_path, "env": os.environ | {"HOME": str(tmp_path)}}
    with start_process(ROLLOUT, "train", *flags, "--policy.backend", backend, **options) as process:
        wait_until(lambda: process.poll() or len(read_records(*tmp_path.glob("runs/*/metrics.jsonl"))) >= 3, 300)
        lines = stop_command(process, send_signal)
    [out] = tmp_path.glob("runs/train-*")
    assert lines[-2].endswith(f"--out {out.relative_to(tmp_path)}")
    expected_prefixes = ("Starting ", "To resume", "step ", "Stopp", "Replacing a failed")
    assert [line for line in lines if not line.startswith(expected_prefixes)] == []
    assert (tmp_path / ".ray/auth_token").stat().st_mode & 0o777 == 0o600
    last_step = read_records(out / "metrics.jsonl")[-1]["step"]
    assert [path.name for path in out.glob("checkpoints/step-*")] == [f"step-{last_step:06d}"]
    assert (out / "model/model.safetensors").exists()


def test_collect_stores_finished_episodes_on_sigterm(tiny_model, tmp_path):
    flags = ["--policy.model", tiny_model, "--policy.backend", "scripted", "--policy.delay", 0.3, "--concurrency", 16]
    with start_process(ROLLOUT, "collect", *flags, "--out", tmp_path) as process:
        lines = [process.stderr.readline() for _ in range(3)]
        assert lines[-1].startswith("episode "), lines
        lines = stop_command(process, send_sigterm_to_driver)
    assert [line for line in lines if not line.startswith(("episode ", "To resume", "Stopped"))] == []
    assert 0 < len(list(read_rows(tmp_path))) < 36 * 8
