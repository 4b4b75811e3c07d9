"""Time a full GRPO step on the CPU, in this trainer and in TRL's GRPOTrainer.

Both get the same model, prompts, group size and token limit, and noise on the rewards gives every group nonzero
advantages. The prompts are the built-in tasks nearest to 215 tokens, so TRL needs almost no padding. The trainers run
sequentially, in separate processes. The last line of output is JSON.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench_options import LEARNING_RATE, PROMPT_TOKENS, find_tcmalloc

from envs.quant_desk import SYSTEM_PROMPT, score_completion
from envs.settings import EnvSettings
from envs.tasks import Task, write_tasks
from rollout.settings import PolicySettings
from trainer.advantages import compute_grpo_advantages
from trainer.settings import TrainSettings


def build_messages(task: Task) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": task.prompt}]


def select_tasks(options: argparse.Namespace) -> list[tuple[Task, int]]:
    from transformers import AutoTokenizer

    apply_template = AutoTokenizer.from_pretrained(options.model).apply_chat_template
    tasks = EnvSettings().load_tasks()
    prompts = [apply_template(build_messages(task), add_generation_prompt=True) for task in tasks]
    tasks_with_lengths = [(task, len(prompt["input_ids"])) for task, prompt in zip(tasks, prompts, strict=True)]
    return sorted(tasks_with_lengths, key=lambda pair: abs(pair[1] - PROMPT_TOKENS))[: options.prompts]


def run_rollout_trainer(options: argparse.Namespace, tasks: list[Task], directory: Path) -> list[float]:
    """Train on `tasks` in `directory`, and return the time at which each step ends."""
    from trainer.loop import train

    write_tasks(tasks, directory / "tasks.jsonl")
    steps = options.steps + 1
    settings = TrainSettings.model_validate(
        {
            "steps": steps,
            "group_size": options.group_size,
            "env": {"tasks": directory / "tasks.jsonl", "attempts": 1},
            "policy": {"model": options.model, "backend": options.backend},
            "sampling": {"max_tokens": options.max_tokens, "temperature": 1},
            # With prioritized sampling a step could contain a task twice, and so compute less than TRL's.
            "trainer": {"groups_per_step": len(tasks), "learning_rate": LEARNING_RATE, "checkpoint_every": steps}
            | {"focus": False},
        }
    )
    end_times = []

    def record_step(step: int, total: int, metrics: dict[str, float]) -> None:
        assert metrics["trained_episodes"] == len(tasks) * options.group_size
        end_times.append(time.perf_counter())
        print(json.dumps({name: round(value, 3) for name, value in metrics.items()}), file=sys.stderr)

    train(
        settings,
        directory / "run",
        record_step,
        lambda rewards: compute_grpo_advantages([reward + random.random() for reward in rewards]),
    )
    return end_times


def run_trl_trainer(options: argparse.Namespace, tasks: list[Task], directory: Path) -> list[float]:
    from bench_trl import StepTimer, build_config, configure_engine
    from datasets import Dataset
    from trl import GRPOTrainer

    def compute_rewards(completions: list[list[dict[str, str]]], task: list[int], **_: Any) -> list[float]:
        pairs = zip(task, completions, strict=True)
        return [score_completion(tasks[index], messages[0]["content"]) + random.random() for index, messages in pairs]

    config = build_config(
        directory,
        "cpu",
        episode_count=len(tasks) * options.group_size,
        micro_batch_size=options.trl_micro_batch,
        max_steps=options.steps + 1,
        num_generations=options.group_size,
        max_completion_length=options.max_tokens,
        use_vllm=options.side == "trl_vllm",
    )
    prompts = Dataset.from_list([{"prompt": build_messages(task), "task": index} for index, task in enumerate(tasks)])
    if config.use_vllm:
        configure_engine("cpu")
    timer = StepTimer("cpu")
    GRPOTrainer(options.model, compute_rewards, config, prompts, callbacks=[timer]).train()
    return timer.end_times


def time_steps(side: str, environment: dict[str, str]) -> list[float]:
    command = [sys.executable, __file__, *sys.argv[1:], "--side", side]
    environment = os.environ | environment | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds = [round(end - start, 3) for start, end in itertools.pairwise(json.loads(output.splitlines()[-1]))]
    print(f"{side}: {seconds} s per step, after one warm-up step")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=PolicySettings().model)
    parser.add_argument("--backend", default="embedded", choices=["embedded", "vllm"])
    parser.add_argument("--steps", type=int, default=3, help="the number of timed steps; their median is reported")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--trl-micro-batch", type=int, default=8)
    parser.add_argument("--trl-vllm", action="store_true", help="also time TRL sampling with vLLM")
    parser.add_argument("--side", choices=["ours", "trl", "trl_vllm"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    tasks, lengths = zip(*select_tasks(options), strict=True)
    if options.side:
        with tempfile.TemporaryDirectory() as directory:
            run_trainer = run_rollout_trainer if options.side == "ours" else run_trl_trainer
            print(json.dumps(run_trainer(options, list(tasks), Path(directory))))
        return

    tcmalloc = find_tcmalloc()
    ours, trl = (
        statistics.median(time_steps("ours", {})),
        statistics.median(time_steps("trl", {"LD_PRELOAD": tcmalloc})),
    )
    workload = {"backend": options.backend, "mean_prompt_tokens": statistics.mean(lengths)}
    results = {"seconds": ours, "trl_seconds": trl, "speedup": round(trl / ours, 2)}
    if options.trl_vllm:
        from rollout.policy.vllm import ENVIRONMENT

        trl = statistics.median(time_steps("trl_vllm", ENVIRONMENT | {"LD_PRELOAD": tcmalloc}))
        results |= {"trl_vllm_seconds": trl, "speedup_over_trl_vllm": round(trl / ours, 2)}
    print(json.dumps(workload | results))


if __name__ == "__main__":
    main()
