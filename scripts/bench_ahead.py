"""Simulate the speedup of asynchronous sampling (`trainer.max_staleness`). The last line of output is JSON.

The service, rollout buffer and journal are those of training. The policy is scripted, with a log-normal delay for each
of a step's 64 episodes. The learner sleeps for the mean time that a synchronous batch takes to sample. On separate
hardware sampling continues meanwhile; on a shared GPU it pauses, and unfinished episodes carry over to the next step.
"""

import argparse
import json
import tempfile
import time
from contextlib import closing
from typing import cast

import torch

from rollout.cluster.connection import connect_to_ray
from rollout.cluster.shared_policy_pool import SharedPolicyPool
from rollout.run.directory import open_run
from rollout.service import RolloutService
from trainer.data.rollout_buffer import RolloutBuffer
from trainer.data.task_sampler import TaskSampler
from trainer.journal import Journal
from trainer.settings import TrainSettings
from trainer.state import TrainState


def simulate_training(
    settings: TrainSettings, max_staleness: int, learn_seconds: float, *, is_shared: bool = False
) -> tuple[float, int]:
    """Return the mean seconds per step and the highest staleness, with a learner that takes `learn_seconds`."""
    tasks, staleness = settings.env.load_tasks(), 0
    sampler = TaskSampler(tasks, settings.seed, TrainState(), is_prioritized=False)
    with (
        tempfile.TemporaryDirectory() as directory,
        open_run(directory, "train", settings, tasks) as run,
        RolloutService(settings, create_policy_pool=SharedPolicyPool) as service,
        closing(RolloutBuffer(service, sampler, settings, journal := Journal(run, tasks), max_staleness)) as buffer,
    ):
        pool = cast(SharedPolicyPool, service.policy_pool)
        start_time = time.monotonic()
        for step in range(1, settings.steps + 1):
            batch = buffer.get_batch(on_idle=lambda: None)
            staleness = max(staleness, batch.staleness)
            service.dispatcher.run_coroutine(pool.set_paused(is_shared))
            time.sleep(learn_seconds)
            version = service.update_weights({"weight": torch.zeros(1)})
            service.dispatcher.run_coroutine(pool.set_paused(False))
            journal.commit_step(TrainState(step, version, batch.task_positions[-1]), {})
        return (time.monotonic() - start_time) / settings.steps, staleness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--delay", type=float, default=0.05, help="the median duration of an episode, in seconds")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    settings = TrainSettings.model_validate(
        {
            "steps": options.steps,
            "seed": options.seed,
            "group_size": 8,
            "env": {"attempts": 1},
            "policy": {"backend": "scripted", "delay": options.delay, "delay_sigma": 1},
            "trainer": {"groups_per_step": 8},
        }
    )
    with connect_to_ray():
        learn_seconds, _ = simulate_training(settings, 0, 0)
        rows = []
        for is_shared in (False, True):
            runs = [simulate_training(settings, limit, learn_seconds, is_shared=is_shared) for limit in range(3)]
            rows += [
                {"shared_gpu": is_shared, "max_staleness": max_staleness, "oldest": staleness}
                | {"seconds": round(seconds, 3), "speedup": round(runs[0][0] / seconds, 2)}
                for max_staleness, (seconds, staleness) in enumerate(runs)
            ]
    print(json.dumps({"learn_seconds": round(learn_seconds, 3), "runs": rows}))


if __name__ == "__main__":
    main()
