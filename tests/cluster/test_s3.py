"""Runs whose directory is on a real S3 server."""

import json
import os
import shlex
import socket
import subprocess
from pathlib import Path

import pyarrow.fs
import pytest
import tiny
from fastapi.testclient import TestClient
from processes import (
    ROLLOUT,
    filter_running_processes,
    list_descendants,
    read_records,
    run_process,
    start_process,
    wait_until,
)
from ray_nodes import require_loopback_only
from repository import ROOT
from run_assertions import assert_run_is_consistent, format_flags, make_training_options
from sample_episodes import SETTINGS, TASKS, make_text_episode

from envs.errors import InputError, RolloutError
from envs.support.storage import list_directory, resolve_location
from envs.tasks import write_tasks
from rollout.dump.reader import list_shards, read_rows
from rollout.dump.writer import DumpWriter
from rollout.run.directory import open_run
from rollout.types import Group
from rollout_cli.viewer.app import make_app
from trainer.settings import TrainSettings

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("forked_workers")]
MINIO = ROOT / ".venv-s3/bin/minio"
SECRET = "not-a-real-secret"


@pytest.fixture(scope="module", autouse=True)
def s3_server(tmp_path_factory):
    require_loopback_only()
    variables = {
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache")),
    }
    directory = tmp_path_factory.mktemp("s3")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        command = [MINIO, "server", "--address", "127.0.0.1:9000"]
        command += ["--certs-dir", directory / "certs", directory / "data"]
        with start_process(*command, stdout=subprocess.DEVNULL, env=os.environ | {"HOME": str(directory)}):
            wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", 9000)) == 0)
            pyarrow.fs.FileSystem.from_uri(make_uri("") + "&allow_bucket_creation=true")[0].create_dir("runs")
            yield


def make_uri(name, bucket="runs"):
    return f"s3://{bucket}/{name}?endpoint_override=127.0.0.1:9000&scheme=http&region=us-east-1"


def run_and_kill_when(condition, *command):
    with start_process(*command) as process:
        wait_until(lambda: process.poll() is not None or condition())
        assert process.poll() is None, process.stderr.read()
        children = list_descendants(process.pid)
    wait_until(lambda: not filter_running_processes(children))


def assert_viewer_shows_run(uri):
    client, rows = TestClient(make_app(resolve_location(uri))), list(read_rows(uri))
    run = client.get("/api/run").json()
    assert (run["steps"], run["episodes"], len(run["evaluations"])) == (14, len(rows), 3)
    assert run["sources"] == ["step-000000", "step-000007", "step-000014"]
    assert client.get("/api/run", params={"known_version": run["version"]}).json() is None
    assert client.get("/api/tasks", params={"source": "step-000007"}).json()["total"] == 3
    page = client.get("/api/episodes", params={"search": rows[0]["prompt"], "scope": "prompts"}).json()
    assert page["total"] == sum(row["prompt"] == rows[0]["prompt"] for row in rows)
    group = client.get("/api/group", params={"file": "part-000013.jsonl", "line": 24, "tokens": True}).json()
    assert {bool(row["pieces"]) for row in group["rows"]} == {True}


def test_train_on_s3_resumes_after_kill_with_different_rank_count(tiny_model, tiny_tasks, tmp_path):
    options, out = make_training_options(tiny_model, tiny_tasks, 14, checkpoint_every=4), make_uri("train")
    write_tasks(tiny.make_tasks(8)[5:], held_out := tiny_tasks.with_name("held-out.jsonl"))
    command = [ROLLOUT, "train", *format_flags(options), "--out", out, "--eval.tasks", held_out, "--eval.every", 7]
    command += ["--trackers", "tensorboard"]
    run_and_kill_when(lambda: len(list_shards(resolve_location(out))) > 6, *command, "--trainer.ranks", 2)
    result = run_process(*command, cwd=tmp_path)
    assert "steps are already finished" in result.stderr
    summary_header, *_, model_line, _, compare_line, view_line = result.stdout.splitlines()
    assert summary_header.startswith("Held out")
    assert model_line == "The model is in s3://runs/train/model"
    assert run_process(ROLLOUT, *shlex.split(compare_line)[3:]).stdout.splitlines()[1].split()[:2] == ["pass@1", "3"]
    assert [json.loads(line)["step"] for line in (resolve_location(out) / "eval.jsonl").read_bytes().splitlines()] == [
        0,
        7,
        14,
    ]
    assert (resolve_location(out) / "best/model.safetensors").exists()
    assert len(list_directory(resolve_location(out) / "tensorboard")) == 1
    assert_viewer_shows_run(shlex.split(view_line)[-1])
    assert_run_is_consistent(out, TrainSettings(**options))
    assert [entry.name for entry in list_directory(resolve_location(out) / "checkpoints") if "step" in entry.name] == [
        "step-000014"
    ]
    assert not list(tmp_path.iterdir())


def test_collect_on_s3_resumes_after_kill_and_exports(tiny_model, tmp_path):
    out = make_uri("dump")
    command = [ROLLOUT, "collect", "--policy.model", tiny_model, "--policy.backend", "scripted", "--out", out]
    run_and_kill_when(lambda: list_shards(resolve_location(out)), *command, "--policy.delay", 0.3, "--concurrency", 16)
    assert "episodes are already stored" in run_process(*command).stderr
    sessions = sorted(f"{row['metadata']['session_id']}.jsonl" for row in read_rows(out))
    assert len(sessions) == 36 * 8
    assert sessions == [entry.name for entry in list_directory(resolve_location(out) / "traces")]
    run_process(ROLLOUT, "export", out, "--best", "--min-reward", 0, "--out", tmp_path / "sft.jsonl")
    assert len(read_records(tmp_path / "sft.jsonl")) == 36


def test_older_process_stops_when_another_opens_same_run():
    with open_run(make_uri("twice"), "collect", SETTINGS, TASKS) as older:
        writer = DumpWriter(older, 8)
        writer.add_group(Group("g", TASKS[0], [make_text_episode(TASKS[0])]), 0)
        with (
            open_run(Path(make_uri("twice")), "collect", SETTINGS, TASKS),
            pytest.raises(RolloutError, match="taken over"),
        ):
            writer.commit_shard()
    assert not list(read_rows(make_uri("twice")))
    with pytest.raises(InputError, match="not a run directory"), open_run(make_uri(""), "collect", SETTINGS, TASKS):
        pass


@pytest.mark.parametrize(
    ("bucket", "secret", "cause"), [("nosuch", SECRET, "NO_SUCH_BUCKET"), ("runs", "x", "ACCESS_DENIED")]
)
def test_collect_reports_s3_rejection_in_one_line(bucket, secret, cause):
    command = [ROLLOUT, "collect", "--policy.base-url", "http://127.0.0.1:9000/v1", "--out", make_uri("a", bucket)]
    stderr = run_process(*command, status=1, env=os.environ | {"AWS_SECRET_ACCESS_KEY": secret}).stderr
    assert (stderr.count("\n"), cause in stderr) == (1, True)
