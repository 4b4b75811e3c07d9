"""Seeded kills on two nodes. CHAOS_KILLS is their number during collection; training gets a third as many."""

import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
import tiny
from processes import ROLLOUT, read_records, run_process, start_process, wait_until
from ray_nodes import run_cluster
from run_assertions import assert_run_is_consistent, format_flags, make_training_options

from envs.tasks import write_tasks
from rollout.dump.reader import read_rows
from trainer.settings import TrainSettings

KILL_COUNT = int(os.environ.get("CHAOS_KILLS", 6))
pytestmark = [pytest.mark.cluster, pytest.mark.timeout(300 + 30 * KILL_COUNT)]


@pytest.fixture(scope="module")
def cluster(forked_workers, tmp_path_factory):
    with run_cluster(tmp_path_factory.mktemp("head-disk")) as cluster:
        cluster.start_head("--num-gpus", 1, "--include-dashboard", "false")
        cluster.add_node(gpus=3)
        yield cluster


class Driver:
    def __init__(self, cluster, command, log_path):
        self._cluster, self._command = cluster, [str(argument) for argument in command]
        self.log_path, self.rng = log_path, random.Random(0)
        self.start_process()

    def start_process(self):
        with self.log_path.open("a") as file:
            self.process = subprocess.Popen(self._command, stdout=file, stderr=file, env=self._cluster.environment)

    def wait_while_running(self, condition):
        value = wait_until(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.log_path.read_text()
        return value

    def kill_target(self, target):
        if target == "driver":
            self.close()
            self.start_process()
        elif target == "node":
            self._cluster.kill_node()
            self._cluster.add_node(gpus=3)
        else:
            with suppress(psutil.NoSuchProcess):
                self.rng.choice(self.wait_while_running(lambda: self._cluster.find_actor_processes(target))).kill()

    def wait_for_success(self):
        status, output = self.process.wait(), self.log_path.read_text()
        assert (status, "Traceback" in output or "Unhandled error" in output) == (0, False), output
        return output

    def close(self):
        self.process.kill()
        self.process.wait()


def test_collect_under_kills_stores_same_rows_as_without(cluster, tiny_model, tmp_path):
    write_tasks(tiny.make_tasks(100 * KILL_COUNT), tmp_path / "tasks.jsonl")
    command = [ROLLOUT, "collect", "--env.tasks", tmp_path / "tasks.jsonl", "--group-size", 4, "--env.workers", 3]
    command += ["--policy.model", tiny_model, "--policy.backend", "scripted", "--policy.replicas", 2]
    command += [
        argument
        for reply in (tiny.format_action(1), tiny.format_action(2), "no")
        for argument in ("--policy.replies", reply)
    ]
    out = cluster.head_only_directory / "collect"
    with ExitStack() as stack:
        driver = Driver(cluster, [*command, "--policy.delay", 0.3, "--concurrency", 24, "--out", out], tmp_path / "log")
        stack.callback(driver.close)
        targets = ["node" if kill % 10 == 0 else ("EnvWorker", "PolicyActor")[kill % 2] for kill in range(KILL_COUNT)]
        for target in driver.rng.sample(targets, KILL_COUNT):
            shard_count = len(list(out.glob("data/*")))
            driver.wait_while_running(lambda shard_count=shard_count: len(list(out.glob("data/*"))) > shard_count)
            time.sleep(driver.rng.uniform(0, 1))
            driver.kill_target(target)
        assert "Replacing a failed" in driver.wait_for_success()
    run_process(*command, "--out", tmp_path / "baseline", env=cluster.environment)

    def read_sorted_rows(directory):
        rows = [row | {"metadata": row["metadata"] | {"run_id": None}} for row in read_rows(directory)]
        return sorted(rows, key=lambda row: row["metadata"]["session_id"])

    assert len(expected := read_sorted_rows(tmp_path / "baseline")) == 400 * KILL_COUNT
    assert read_sorted_rows(out) == expected
    assert len(list(out.glob("traces/*"))) == len(expected)
    assert not (out / "failures.jsonl").exists()


def test_train_under_kills_trains_each_group_once(cluster, tiny_model, tiny_tasks, tmp_path):
    targets = ["EnvWorker", "PolicyActor", "LearnerActor", "node", "driver"] * max(1, KILL_COUNT // 15)
    options = make_training_options(
        tiny_model, tiny_tasks, 8 * len(targets), ranks=2, max_staleness=1, checkpoint_every=4
    )
    out = cluster.head_only_directory / "train"
    command = [ROLLOUT, "train", *format_flags(options), "--env.workers", 2, "--policy.replicas", 2, "--out", out]
    with ExitStack() as stack:
        driver = Driver(cluster, command, tmp_path / "log")
        stack.callback(driver.close)
        for index, target in enumerate(driver.rng.sample(targets, len(targets))):
            step = 8 * index + driver.rng.randint(1, 4)
            driver.wait_while_running(lambda step=step: len(read_records(out / "metrics.jsonl")) >= step)
            time.sleep(driver.rng.uniform(0, 0.1))
            driver.kill_target(target)
        output = driver.wait_for_success()
    assert "Restarting the learner" in output
    assert_run_is_consistent(out, TrainSettings(**options))


def test_train_waits_for_new_node_after_all_gpus_fail(cluster, tiny_model, tiny_tasks, tmp_path):
    """The learner, the weights in transit and the only replica fail together, while the driver waits for groups."""
    options = make_training_options(tiny_model, tiny_tasks, 12, max_staleness=0)
    out = cluster.head_only_directory / "node-failure"
    head_gpu_group = "ray.util.placement_group([{'GPU': 1, 'node:__internal_head__': 0.1}])"
    script = f"import ray, time; ray.init(); ray.get({head_gpu_group}.ready()); print(flush=True); time.sleep(600)"
    with ExitStack() as stack:
        other_job = stack.enter_context(
            start_process(sys.executable, "-c", script, stdout=subprocess.PIPE, env=cluster.environment)
        )
        other_job.stdout.readline()
        command = [ROLLOUT, "train", *format_flags(options), "--policy.replicas", 1, "--out", out]
        stack.callback((driver := Driver(cluster, command, tmp_path / "log")).close)
        driver.wait_while_running(lambda: len(read_records(out / "metrics.jsonl")) >= 3)
        cluster.kill_node()
        driver.wait_while_running(lambda: "Waiting for 1 GPU(s)" in driver.log_path.read_text())
        cluster.add_node(gpus=3)
        driver.wait_for_success()
    assert_run_is_consistent(out, TrainSettings(**options))
