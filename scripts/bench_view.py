"""Benchmark of `rollout view` on a large training run: the time from launch to each view, in headless Chromium.

The rows are Quant Desk's prompts with three synthetic attempts each. The last output line is JSON.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from playwright.sync_api import sync_playwright

from envs.messages import Message
from envs.quant_desk import SYSTEM_PROMPT, generate_tasks
from envs.tasks import Task
from rollout.bench.sweep import compute_medians
from rollout.dump.rows import encode_json_lines
from rollout.dump.writer import DumpWriter
from rollout.run.directory import open_run
from rollout.types import NO_TOKENS, Episode, Group, StopReason, Turn
from trainer.settings import TrainSettings

GROUP_SIZE, GROUPS_PER_STEP = 10, 10
METRIC_NAMES = "reward valid_rate signal_rate entropy logprob_gap staleness tokens_per_second wait_seconds step_seconds"
VIEWS = {
    "tasks": ("view=tasks", "th:has-text('Episodes')"),
    "episodes": ("view=episodes&sort=reward", "th:has-text('Completions')"),
    "group": ("view=group&file=part-000000.jsonl&line=1", ".episodes"),
    "search": ("view=episodes&search=answer", "tbody tr"),
}


def make_episode(task: Task, rng: random.Random) -> Episode:
    messages = task.build_prompt_messages(SYSTEM_PROMPT)
    for _ in range(3):
        completion = Message("assistant", json.dumps({"answer": str(rng.randrange(10_000))}))
        messages += completion, Message("user", "Incorrect. Try a different answer.")
    turns = [Turn(200, 210, StopReason.DONE, 0, 0, reward=rng.random()) for _ in range(3)]
    return Episode(NO_TOKENS, turns, messages[:-1], (), rng.random(), StopReason.DONE, 0)


def make_run(directory: Path, episode_count: int) -> None:
    steps = episode_count // (GROUP_SIZE * GROUPS_PER_STEP)
    tasks, rng = list(generate_tasks(100, seed=0)), random.Random(0)
    with open_run(directory, "train", TrainSettings(group_size=GROUP_SIZE, steps=steps, traces=False), tasks) as run:
        writer = DumpWriter(run, episode_count)
        for step in range(steps):
            for slot, task in enumerate(rng.sample(tasks, GROUPS_PER_STEP)):
                episodes = [make_episode(task, rng) for _ in range(GROUP_SIZE)]
                writer.add_group(Group(f"step-{step + 1}-{slot}", task, episodes), step * GROUPS_PER_STEP + slot)
            writer.commit_shard()
    lines = ({"step": step + 1} | {name: rng.random() for name in METRIC_NAMES.split()} for step in range(steps))
    (directory / "metrics.jsonl").write_bytes(encode_json_lines(*lines))


def measure_load_times(browser: Any, directory: Path) -> dict[str, float]:
    command = [str(Path(sys.executable).with_name("rollout")), "view", str(directory / "run"), "--port", "0"]
    environment = os.environ | {"XDG_CACHE_HOME": str(directory / "cache")}
    with browser.new_page() as page:
        start_time = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
            try:
                assert server.stdout
                page.goto(url := server.stdout.readline().split()[-1])
                page.wait_for_selector("figure svg")
                seconds = {"open": time.monotonic() - start_time}
                for name, (fragment, selector) in VIEWS.items():
                    start_time = time.monotonic()
                    page.goto(f"{url}/#{fragment}")
                    page.wait_for_selector(selector)
                    seconds[name] = time.monotonic() - start_time
            finally:
                server.terminate()
    return {name: round(value, 2) for name, value in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_name, sync_playwright() as playwright:
        make_run((directory := Path(temporary_name)) / "run", options.episodes)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        first_open_seconds = measure_load_times(browser, directory)["open"]
        samples = [measure_load_times(browser, directory) for _ in range(3)]
        print(json.dumps({"first_open": first_open_seconds, **compute_medians(samples)}))


if __name__ == "__main__":
    main()
