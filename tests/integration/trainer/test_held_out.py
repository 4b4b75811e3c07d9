"""Evaluation during training, with the best model and TensorBoard's events."""

import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import tiny
from processes import read_records
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from envs.tasks import write_tasks
from rollout.dump.reader import read_rows
from rollout.evaluation.evaluate import evaluate
from rollout.evaluation.scores import compare_runs
from rollout.settings import RolloutSettings
from trainer.learner.worker_group import LearnerGroup, LearnerUnavailableError
from trainer.loop import train
from trainer.settings import TrainSettings

TASKS = tiny.make_tasks(11)
TRAINING, HELD_OUT = TASKS[:5], [replace(task, split="Test") for task in TASKS[5:]]


@pytest.mark.usefixtures("cluster")
def test_training_evaluates_each_scheduled_step_once_and_saves_best_model(tiny_model, tmp_path, monkeypatch):
    """The run is asynchronous, learns for 20 steps and then unlearns. Its learner fails in one evaluation."""
    write_tasks([*TRAINING, *HELD_OUT], tmp_path / "tasks.jsonl")
    common_options = {"env": {"tasks": tmp_path / "tasks.jsonl", "system_prompt": "", "attempts": 1}}
    common_options |= {"sampling": {"max_tokens": 1, "temperature": 1}}
    policy = {"model": tiny_model, "backend": "embedded", "dtype": "float32"}
    options = {"learning_rate": 3e-3, "groups_per_step": 3, "max_staleness": 1, "patience": 99}
    settings = TrainSettings(
        steps=45,
        policy=policy,
        trainer=options,
        eval={"every": 20, "group_size": 16},
        trackers=["tensorboard"],
        **common_options,
    )
    out, steps, save_model = tmp_path / "run", [0], LearnerGroup.save_model
    pending_errors = [LearnerUnavailableError("injected failure")]

    def save_or_fail_once(learner, tokenizer, name):
        if name == "best" and steps[-1] == 20 and pending_errors:
            raise pending_errors.pop()
        save_model(learner, tokenizer, name)

    def estimate_advantages(rewards):
        return [reward - 0.5 if steps[-1] < 20 else -reward for reward in rewards]

    monkeypatch.setattr(LearnerGroup, "save_model", save_or_fail_once)
    train(settings, out, lambda step, *_: steps.append(step), estimate_advantages)

    records, metrics = read_records(out / "eval.jsonl"), read_records(out / "metrics.jsonl")
    assert ([record["step"] for record in records], pending_errors) == ([0, 20, 40, 45], [])
    assert all(0.5 < record["cut_rate"] <= 1 for record in records[:2])
    assert max(records[0]["reward"], records[-1]["reward"]) + 0.2 < records[1]["reward"]
    assert {row["metadata"]["task_id"] for row in read_rows(out)} == {task.task_id for task in TRAINING}
    for record, version in zip(records, [0, *(metrics[n - 1]["policy_version"] for n in (20, 40, 45))], strict=True):
        rows = list(read_rows(out / f"eval/step-{record['step']:06d}"))
        assert [row["metadata"]["policy_versions"] for row in rows] == [[[version, version]]] * 6 * 16
    assert compare_runs(out / "eval/step-000000", out / "eval/step-000020")["all"]["reward"]["mean"] > 0.2
    for row in read_rows(out):
        assert row["metadata"]["advantages"][0] in (row["metadata"]["reward"] - 0.5, -row["metadata"]["reward"])

    assert read_records(out / "best/score.json")[0]["step"] == 20
    best_settings = RolloutSettings(policy=policy | {"model": str(out / "best")}, group_size=16, **common_options)
    best_scores = evaluate(best_settings, tmp_path / "best")
    assert best_scores["all"]["reward"]["mean"] == pytest.approx(records[1]["reward"], abs=0.02)
    weights = [safetensors.torch.load_file(out / name / "model.safetensors") for name in ("best", "model")]
    assert not weights[0]["model.norm.weight"].equal(weights[1]["model.norm.weight"])

    # Simulate Ctrl-C in the last evaluation. The same command must repeat it, and delete no row.
    (out / "eval.jsonl").write_bytes(b"".join((out / "eval.jsonl").read_bytes().splitlines(keepends=True)[:-1]))
    shutil.copytree(out / "eval/step-000045/data", tmp_path / "before")
    train(settings, out)
    assert read_records(out / "eval.jsonl") == [pytest.approx(record, abs=0.02) for record in records]
    assert read_records(*out.glob("rolled_back/*/eval/step-000045/data/*")) == read_records(*tmp_path.glob("before/*"))
    accumulator = EventAccumulator(str(out / "tensorboard")).Reload()
    for tag, name, source in (("entropy", "entropy", metrics), ("eval/reward", "reward", records)):
        scalars = [(event.step, event.value) for event in accumulator.Scalars(tag)]
        assert scalars == [(record["step"], pytest.approx(record[name], abs=0.02)) for record in source]
