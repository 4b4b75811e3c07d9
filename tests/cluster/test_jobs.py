"""Jobs on two nodes, of which the one with the (logical) GPUs cannot see the run directory."""

import json
import shutil
import sys

import pytest
from processes import read_records, run_process
from ray_nodes import JOBS_URL, RAY, run_cluster
from repository import ROOT
from run_assertions import assert_run_is_consistent, format_flags, make_training_options

from trainer.settings import TrainSettings

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster(forked_workers, tmp_path_factory):
    with run_cluster(tmp_path_factory.mktemp("head-disk")) as cluster:
        cluster.start_head("--num-gpus", 0)
        cluster.add_node(gpus=3)
        yield cluster


def submit_job(cluster, *command, status=0):
    arguments = [RAY, "job", "submit", "--address", JOBS_URL, "--working-dir", ".", "--", *command]
    return run_process(*arguments, status=status, cwd=ROOT, env=cluster.environment).stdout


def run_standalone_script(cluster, directory, script, *arguments, status=0):
    """Run a copy of `script` outside the repository, as `ray submit` does."""
    shutil.copy(ROOT / "scripts" / script, directory)
    return run_process(sys.executable, script, *arguments, status=status, cwd=directory, env=cluster.environment)


def test_train_job_on_two_ranks_resumes_as_standalone_script_on_one(cluster, tiny_model, tiny_tasks, tmp_path):
    out = cluster.head_only_directory / "train"
    options = make_training_options(tiny_model, tiny_tasks, 3, ranks=2, max_staleness=1)
    assert "step 3/3" in submit_job(
        cluster, "python", "scripts/train.py", "configs/laptop.toml", *format_flags(options), "--out", out
    )
    assert list(out.glob("checkpoints/step-000003/rank-1-of-2-*"))
    options = make_training_options(tiny_model, tiny_tasks, 5, ranks=1, max_staleness=1)
    result = run_standalone_script(cluster, tmp_path, "train.py", *format_flags(options), "--out", out)
    assert "on 2 embedded replica(s)" in result.stderr
    assert_run_is_consistent(out, TrainSettings(**options))


def test_collect_and_bench_run_as_jobs_and_standalone_scripts(cluster, tiny_model, tmp_path):
    policy = ["--policy.model", tiny_model, "--policy.backend", "scripted", "--group-size", 2]
    out = cluster.head_only_directory / "a"
    submit_job(cluster, "python", "scripts/collect.py", *policy, "--env.tasks", "tasks.jsonl", "--out", out)
    run_standalone_script(cluster, tmp_path, "collect.py", *policy)
    for shards in (out.glob("data/*"), tmp_path.glob("runs/collect-*/data/*")):
        assert len(read_records(*shards)) == 72

    sweep = ["--episodes", 16, "--sweep.replicas", 1, 2, "--out", cluster.head_only_directory / "bench"]
    assert "scripted (simulated)" in submit_job(cluster, "python", "scripts/bench.py", *policy, *sweep)
    points = json.loads((cluster.head_only_directory / "bench/bench.json").read_text())
    assert [(point["replicas"], point["episodes"]) for point in points] == [(1, 16), (2, 32)]
    assert points[1]["scaling"] == pytest.approx(
        points[1]["episodes_per_second"] / points[0]["episodes_per_second"] / 2
    )
    assert "episodes/s" in run_standalone_script(cluster, tmp_path, "bench.py", *policy, "--episodes", 2).stdout


@pytest.mark.parametrize("out", ["", "--out $PWD/runs"])
def test_train_job_rejects_output_in_temporary_working_directory(cluster, out):
    assert "working directory is temporary" in submit_job(
        cluster, "sh", "-c", f"python scripts/train.py {out}", status=1
    )


def test_collect_rejects_more_gpus_than_fixed_cluster_has(cluster, tiny_model, tmp_path):
    stderr = run_standalone_script(
        cluster, tmp_path, "collect.py", "--policy.model", tiny_model, "--policy.replicas", 4, status=2
    ).stderr
    assert "need 4 GPUs; the cluster's nodes have" in stderr
