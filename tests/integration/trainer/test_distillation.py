"""On-policy distillation on Ray, with a local teacher and with a mock endpoint."""

import json
import shutil
from statistics import mean

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny
from mock_teacher import serve_mock_teacher
from processes import read_records

from envs.errors import InputError
from rollout.preflight import build_episode_runner
from trainer.loop import train
from trainer.settings import TrainSettings
from trainer.teacher.opening import open_teacher

pytestmark = pytest.mark.usefixtures("cluster")
TEACHER = tiny.make_model("qwen3", seed=1)


def copy_run_at_step(last_step, source, destination):
    """Return a `report` callback that copies the run as a crash after `last_step` would leave it."""
    return lambda step, *_: step == last_step and shutil.copytree(source, destination)


def compute_reference_kl(shard):
    log_ratios = []
    for row in pq.read_table(shard).to_pylist():
        positions = np.flatnonzero(row["mask"])
        teacher_logprobs = tiny.compute_reference_logprobs(TEACHER, row["token_ids"], positions).detach().numpy()
        log_ratios += (np.array(row["logprobs"])[positions] - teacher_logprobs).tolist()
    return mean(log_ratios)


def assert_same_weights(first, second):
    first_weights, second_weights = ((run / "model/model.safetensors").read_bytes() for run in (first, second))
    assert first_weights == second_weights


def write_prompts(path, splits):
    path.write_text("".join(json.dumps({"prompt": f"Say {n}.", "split": name}) + "\n" for n, name in enumerate(splits)))
    return path


def test_sharded_local_teacher_alone_trains_on_unscored_tasks_and_resumes_exactly(tiny_model, tmp_path):
    settings = TrainSettings(
        steps=12,
        group_size=1,
        env={"tasks": write_prompts(tmp_path / "tasks.jsonl", ["train"] * 16 + ["test"] * 2)},
        policy={"model": tiny_model, "backend": "embedded", "dtype": "float32"},
        sampling={"max_tokens": 2},
        trainer={
            "teacher": tiny.save_model(tmp_path / "teacher", "qwen3", seed=1),
            "groups_per_step": 48,
            "learning_rate": 3e-3,
            "ranks": 2,
            "checkpoint_every": 8,
        },
        eval={"group_size": 64},
    )
    run, crashed = tmp_path / "run", tmp_path / "crashed"
    train(settings, run, copy_run_at_step(10, run, crashed))
    steps, (before, after) = read_records(run / "metrics.jsonl"), read_records(run / "eval.jsonl")
    assert steps[0]["teacher_kl"] == pytest.approx(compute_reference_kl(min(run.glob("tokens/*"))), abs=1e-4)
    assert before["teacher_kl"] == pytest.approx(compute_reference_kl(run / "eval/step-000000/tokens"), abs=1e-4)
    assert after["teacher_kl"] < 0.8 * before["teacher_kl"]
    assert json.loads((run / "best/score.json").read_text())["step"] == 12
    assert {(step["signal_rate"], "reward" in step) for step in steps} == {(1, False)}

    for teacher, message in ((None, "it was removed"), (tiny_model, "has other weights")):
        with pytest.raises(InputError, match=message):
            open_teacher(settings.replace_value("trainer.teacher", teacher), build_episode_runner(settings), crashed)
    train(settings, crashed)
    assert_same_weights(run, crashed)


def test_journal_replays_nondeterministic_endpoint_while_it_is_down(
    tiny_model, tiny_tasks, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("ROLLOUT_TEACHER_API_KEY", "sk-teacher-key")
    run, crashed = tmp_path / "run", tmp_path / "crashed"
    mixture = [{"label": label, "tasks": tiny_tasks, "system_prompt": ""} for label in ("a", "b")]
    with serve_mock_teacher(TEACHER, noise=0.2) as server:
        settings = TrainSettings(
            steps=3,
            group_size=3,
            env={"mixture": mixture},
            policy={"model": tiny_model, "backend": "embedded", "lora_rank": 4},
            sampling={"max_tokens": 1},
            trainer={"teacher": server.url, "teacher_weight": 0.5, "groups_per_step": 2, "max_staleness": 1},
        )

        def start_outage(_):
            server.faults += [None, (503, {"error": {"message": "restarting, sk-teacher-key"}})]

        train(settings, run, copy_run_at_step(3, run, crashed), on_start=start_outage)
    train(settings, crashed)
    assert_same_weights(run, crashed)
    steps = read_records(crashed / "metrics.jsonl")
    assert [step["policy_version"] for step in steps] == [1, 2, 3]
    assert steps[0]["env/a/teacher_kl"] != steps[0]["env/b/teacher_kl"]
    assert "restarting, [key]" in caplog.text
    assert not [path for path in run.rglob("*") if path.is_file() and b"sk-teacher-key" in path.read_bytes()]
