"""On-policy distillation of SmolLM2-360M-Instruct into the default model, with no reward, on small sums.

Prints the held-out score and KL divergence before and after training, and the teacher's score on the same tasks.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from bench_options import parse_positive_int

from envs.support.storage import read_json_lines
from envs.tasks import Task, write_tasks
from rollout.cluster.connection import connect_to_ray
from rollout.evaluation.evaluate import evaluate
from rollout.settings import RolloutSettings
from trainer.loop import train
from trainer.settings import TrainSettings

TEST_TASK_COUNT, EVAL_GROUP_SIZE = 40, 2


def generate_sum_tasks() -> list[Task]:
    """Return each sum of a two-digit and a one-digit number once, in a fixed order. The first ones are held out."""
    pairs = [(first, second) for first in range(10, 50) for second in range(2, 10)]
    random.Random(0).shuffle(pairs)
    return [
        Task(
            task_id=f"sum-{index}",
            prompt=f"What is {first} + {second}?",
            gold=str(first + second),
            grader={"type": "exact"},
            split="test" if index < TEST_TASK_COUNT else "train",
        )
        for index, (first, second) in enumerate(pairs)
    ]


def run_benchmark(options: argparse.Namespace, directory: Path) -> None:
    write_tasks(generate_sum_tasks(), tasks_path := directory / "tasks.jsonl")
    common = {
        "seed": options.seed,
        "env": {"tasks": tasks_path, "reply": "text", "attempts": 1, "system_prompt": "Answer with only a number."},
        "sampling": {"max_tokens": 16, "temperature": 1},
    }
    training = {
        "steps": options.steps,
        "group_size": 2,
        "trainer": {"teacher": options.teacher, "groups_per_step": 8, "checkpoint_every": options.steps},
        "eval": {"every": options.steps, "group_size": EVAL_GROUP_SIZE},
    }
    teacher_evaluation = {"group_size": EVAL_GROUP_SIZE, "policy": {"model": options.teacher}}

    def report_step(step: int, step_count: int, metrics: dict[str, float]) -> None:
        values = {name: round(metrics[name], 3) for name in ("teacher_kl", "reward", "step_seconds")}
        print(f"step {step}/{step_count} {json.dumps(values)}", flush=True)

    with connect_to_ray():
        start_time = time.monotonic()
        train(TrainSettings.model_validate(common | training), directory / "run", report_step)
        seconds = time.monotonic() - start_time
        teacher = evaluate(RolloutSettings.model_validate(common | teacher_evaluation), directory / "teacher")["all"]
    print("| Model | Held-out pass@1 | Truncated | Held-out KL, nats per token |\n|---|---|---|---|")
    for record in read_json_lines(directory / "run" / "eval.jsonl"):
        scores = f"{record['pass@1']:.2f} | {record['cut_rate']:.0%} | {record['teacher_kl']:.2f}"
        print(f"| Student after {record['step']} steps | {scores} |")
    print(f"| Teacher | {teacher['pass@1']['mean']:.2f} | {teacher['cut_rate']['mean']:.0%} | 0 |")
    print(f"The best constant answer scores {teacher['guess_pass@1']:.2f}. Training took {seconds:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=parse_positive_int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a directory in which to keep the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := options.out or Path(temporary_directory)).mkdir(parents=True, exist_ok=True)
        run_benchmark(options, directory)


if __name__ == "__main__":
    main()
