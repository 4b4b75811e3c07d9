"""Train the default model to read a value from a small table, which no constant answer can do.

The script writes the tasks, and evaluates on held-out ones before and after training. The last line of output is JSON.
"""

import argparse
import json
import random
import time
from collections.abc import Sequence
from pathlib import Path

from skills import generate_skill_tasks, generate_table_problem

from envs.tasks import Task, write_tasks
from rollout.metrics import RolloutMetrics
from rollout.service import RolloutService
from rollout.settings import PolicySettings
from rollout_cli.config import load_settings
from rollout_cli.progress import ProgressDisplay
from trainer.advantages import compute_grpo_advantages
from trainer.loop import train
from trainer.settings import TrainSettings

CONFIG_PATH = Path(__file__).parents[1] / "configs" / "table.toml"
TEST_TASKS, TRAIN_TASKS = 200, 1000


def evaluate_model(settings: TrainSettings, model: str, tasks: Sequence[Task]) -> float:
    """Return the mean first-attempt reward of `model` on `tasks`, sampled as in training."""
    policy = settings.policy.model_copy(update={"model": model})
    with RolloutService(settings.model_copy(update={"policy": policy})) as service:
        service.submit(tasks, group_size=2)
        return RolloutMetrics().add_groups(service.stream()).compute_means()["first_attempt_reward"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the directory for the tasks and the run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="auto", choices=["auto", "embedded", "vllm"])
    parser.add_argument("--shuffle-rewards", action="store_true", help="as a control, shuffle each group's rewards")
    options = parser.parse_args()

    rng = random.Random(options.seed)
    tasks = generate_skill_tasks(generate_table_problem, TEST_TASKS + TRAIN_TASKS, rng)
    held_out_tasks, train_file = tasks[:TEST_TASKS], options.out / "train.jsonl"
    write_tasks(tasks[TEST_TASKS:], train_file)
    overrides = {"seed": options.seed, "env": {"tasks": train_file}, "policy": PolicySettings(backend=options.backend)}
    settings = load_settings(TrainSettings, CONFIG_PATH, TrainSettings.model_validate(overrides))

    def estimate_advantages(rewards: Sequence[float]) -> list[float]:
        return compute_grpo_advantages(rng.sample(rewards, len(rewards)) if options.shuffle_rewards else rewards)

    before = evaluate_model(settings, settings.policy.model, held_out_tasks)
    start_time = time.monotonic()
    with ProgressDisplay("step", resume_command="run the same command") as progress:
        train(settings, options.out / "run", progress.report_progress, estimate_advantages)
    seconds = round(time.monotonic() - start_time)
    after = evaluate_model(settings, str((options.out / "run" / "model").resolve()), held_out_tasks)
    print(json.dumps({"before": before, "after": after, "training_seconds": seconds}))


if __name__ == "__main__":
    main()
