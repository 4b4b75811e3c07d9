"""Runs that a release stored must open in every later release. Never regenerate an archive; add one for fields release.

`fixtures/format-1.tar.xz` was written by commit 7fecbc2, with `train.toml` and the one-layer `base-model` in it:

- `train-full` and `train-lora` were killed after step 3, so they have the checkpoint of step 2 and a journal.
- `expected/NAME.safetensors` are the weights that the same commit reached by resuming them to step 3.
- `collect` is a finished dump of six tasks, of which two have the split `test`.
"""

import tarfile
from pathlib import Path

import pytest
import torch
from fastapi.testclient import TestClient
from processes import read_records
from repository import ROOT
from safetensors.torch import load_file

from envs.quant_desk import score_completion
from rollout.collect import collect
from rollout.dump.export import export_dump
from rollout.dump.reader import read_rows
from rollout.settings import RolloutSettings
from rollout_cli.config import load_settings
from rollout_cli.viewer.app import make_app
from trainer.loop import train
from trainer.settings import TrainSettings

ARCHIVE = ROOT / "tests" / "fixtures" / "format-1.tar.xz"
RUN_NAMES = ["train-full", "train-lora", "collect"]
ROW_COUNT = 24


@pytest.fixture(autouse=True)
def extract_stored_runs(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize(("name", "policy"), [("train-full", {}), ("train-lora", {"lora_rank": 2})])
def test_train_resumes_stored_run_with_same_weights_and_rows(cluster, name, policy):
    stored_rows, stored_metrics = list(read_rows(name)), read_records(Path(name, "metrics.jsonl"))
    checkpoint_weights, expected = (
        load_file(path) for path in (f"{name}/model/model.safetensors", f"expected/{name}.safetensors")
    )
    replayed = {}

    def record_weights(step, *_):
        if step == 4:  # With `checkpoint_every=1`, step 3 is the latest in `model/`.
            replayed.update(
                {key: tensor.clone() for key, tensor in load_file(f"{name}/model/model.safetensors").items()}
            )

    overrides = TrainSettings(steps=4, policy=policy, trainer={"checkpoint_every": 1})
    train(load_settings(TrainSettings, Path("train.toml"), overrides), name, record_weights)

    before, after, reference = (
        torch.cat([state[key].flatten() for key in expected]) for state in (checkpoint_weights, replayed, expected)
    )
    assert (after - reference).norm() < 0.01 * (reference - before).norm()
    rows, metrics = list(read_rows(name)), read_records(Path(name, "metrics.jsonl"))
    assert (rows[:ROW_COUNT], len(rows)) == (stored_rows, ROW_COUNT + 8)
    assert (metrics[:3], metrics[3]["step"]) == (stored_metrics, 4)
    assert [record["step"] for record in read_records(Path(name, "eval.jsonl"))] == [0, 2, 4]
    assert not Path(name, "rolled_back").exists()


def test_collect_resumes_stored_dump_and_samples_only_added_task(cluster):
    stored_rows = list(read_rows("collect"))
    with Path("tasks.jsonl").open("a") as file:
        file.write('{"task_id": "added", "prompt": "Question 6?", "gold": "1", "grader": "int"}\n')
    collect(load_settings(RolloutSettings, Path("train.toml")), "collect")
    rows = list(read_rows("collect"))
    assert rows[:ROW_COUNT] == stored_rows
    assert [row["metadata"]["task_id"] for row in rows[ROW_COUNT:]] == ["added"] * 4


@pytest.mark.parametrize("name", RUN_NAMES)
def test_export_writes_solved_training_episodes_of_stored_run(name):
    [task, *_] = load_settings(RolloutSettings, Path("train.toml")).env.load_tasks()
    metadata = [row["metadata"] for row in read_rows(name)]
    solved_count = sum(
        fields["reward"] == 1 and fields["completed"] and fields["split"] == "train" for fields in metadata
    )
    export_dump(Path(name), Path("sft.jsonl"))
    examples = read_records(Path("sft.jsonl"))
    assert len(examples) == solved_count > 10
    assert {
        score_completion(task, message["content"]) for example in examples for message in example["completion"]
    } == {1}


@pytest.mark.parametrize("name", RUN_NAMES)
def test_viewer_shows_every_episode_of_stored_run(name):
    client = TestClient(make_app(Path(name)))
    listing = client.get("/api/episodes").json()
    rewards = [row["metadata"]["reward"] for row in read_rows(name)]
    assert sorted(row["reward"] for row in listing["rows"]) == sorted(rewards)
    first = listing["rows"][0]
    group = client.get("/api/group", params={"file": first["file"], "line": first["line"], "tokens": True}).json()
    assert [bool(episode["tokens"] and episode["pieces"]) for episode in group["rows"]] == [True] * 4
    evaluations = [] if name == "collect" else ["step-000000", "step-000002"]
    assert client.get("/api/run").json()["sources"] == evaluations
