"""Smoke-test a new cluster with a few training steps on vLLM, in each layout that its GPUs allow.

Every run verifies that the replicas sample from the learner's weights. Midway, a replica and a learner rank are killed,
and the run must still finish. The exit status is 1 if a layout fails.
"""

import argparse
import json
import logging
import sys
import tempfile
import time

import ray

from envs.errors import RolloutError
from envs.support.storage import resolve_location
from rollout.cluster.connection import connect_to_ray
from rollout.run.directory import format_timestamp
from trainer.loop import train
from trainer.settings import TrainSettings

STEPS = 5
LAYOUTS = ("one-rank", "lora", "tensor-parallel", "sharded", "two-nodes")


def build_layout_settings(name: str, model: str) -> TrainSettings:
    """Return the settings of layout `name`. It has one replica, so the run finishes only if that one is replaced."""
    max_node_gpus = max(int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"])
    policy = {"lora": {"lora_rank": 8}, "tensor-parallel": {"tensor_parallel_size": 2}}.get(name, {})
    ranks = {"sharded": 2, "two-nodes": max(2, max_node_gpus + 1)}.get(name, 1)
    return TrainSettings.model_validate(
        {
            "steps": STEPS,
            "group_size": 4,
            "policy": {"model": model, "backend": "vllm", "replicas": 1, "max_context": 2048} | policy,
            "trainer": {"learning_rate": 1e-6, "checkpoint_every": 2, "ranks": ranks, "max_staleness": 1},
        }
    )


def run_training(settings: TrainSettings, out: str) -> str:
    def kill_midway(step: int, *_: object) -> None:
        for role in ("policy replica 0", "learner rank 0") if step == 3 else ():
            ray.kill(*(ray.get_actor(name) for name in ray.util.list_named_actors() if name.startswith(role)))

    # These advantages make every step update the weights, whatever the rewards.
    train(settings, out, kill_midway, advantages=lambda rewards: [(-1.0) ** index for index in range(len(rewards))])
    steps = [json.loads(line) for line in (resolve_location(out) / "metrics.jsonl").read_bytes().splitlines()]
    gap, pause, sync = (max(step[name] for step in steps) for name in ("logprob_gap", "pause_seconds", "sync_seconds"))
    if gap > settings.trainer.max_logprob_gap:
        limit = f"trainer.max_logprob_gap ({settings.trainer.max_logprob_gap:g})"
        raise RolloutError(f"The log-probabilities of policy and learner differ by {gap:.3f}, more than {limit}.")
    return f"log-probability gap {gap:.3f}, sync {sync:.2f} s, pause {pause:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="Qwen/Qwen2.5-0.5B-Instruct", help="its number of attention heads must be even"
    )
    parser.add_argument("--out", help="a directory or URI for the runs, which is tested too; by default temporary")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, help="by default, those that the GPUs allow")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    has_failed = False
    with connect_to_ray(), tempfile.TemporaryDirectory() as temp_directory:
        gpu_count = ray.cluster_resources().get("GPU", 0)
        if not gpu_count and not options.layouts:
            sys.exit("The cluster has no GPU. Pass --layouts to wait for an autoscaler, or to use vLLM's CPU build.")
        for name in options.layouts or LAYOUTS:
            settings = build_layout_settings(name, options.model)
            required_gpus = settings.policy.tensor_parallel_size + settings.trainer.ranks
            # One replica and one rank can share a GPU.
            if required_gpus > max(gpu_count, 2) and not options.layouts:
                print(f"{name}: not run, as it needs {required_gpus} GPUs")
                continue
            directory, separator, query = (options.out or temp_directory).partition("?")
            out = f"{directory.rstrip('/')}/smoke-{name}-{format_timestamp()}{separator}{query}"
            start_time = time.monotonic()
            try:
                result = run_training(settings, out)
                print(f"{name}: passed in {time.monotonic() - start_time:.0f} s; at most: {result}", flush=True)
            except (RolloutError, OSError) as error:
                print(f"{name}: FAILED: {error}", flush=True)
                has_failed = True
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
