"""Time each command as a subprocess, on a small and a large input, until it prints its result or is ready.

The tasks are word problems in a CSV file. `collect` and `eval` sample from a zero-latency local endpoint, and `train`
and `sft` are timed to the end of their first step. Each line of output is a row of a Markdown table.
"""

import argparse
import csv
import json
import multiprocessing
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench_collect import serve_endpoint

from rollout.settings import PolicySettings

ENDPOINT = "--env.tasks tasks.csv --policy.model m --policy.base-url {url} --group-size 2"
COMMANDS = {
    "--help": ("", "Usage"),
    "tasks": ("--instances {instances} --out generated.jsonl", "Wrote"),
    "grade": ("--env.tasks tasks.csv --replies replies.jsonl", '"score"'),
    "collect": (f"{ENDPOINT} --out collected", "The episodes are in"),
    "eval": (f"{ENDPOINT} --out evaluated", "The scores are in"),
    "compare": ("collected evaluated", "pass@1"),
    "export": ("collected --min-reward 0 --out exported.jsonl", "Wrote"),
    "serve-env": ("--env.tasks tasks.csv --port 0", "Serving"),
    "serve": ("--env.tasks tasks.csv --policy.model {model} --port 0", "http://"),
    "sft": ("--data chats.jsonl --policy.model {model} --out tuned", "step +1/"),
    "train": ("--env.tasks tasks.csv --policy.model {model} --out trained", "step +1/"),
}
"""The arguments of each command, and the pattern that ends its timing. `compare` and `export` read earlier dumps."""


def write_inputs(directory: Path, task_count: int) -> None:
    rng = random.Random(0)
    pairs = [(index + 10, rng.randrange(2, 10)) for index in range(task_count)]
    rows = [(f"t{a}", f"A depot has {a} crates of {b} parts. How many parts is that?", str(a * b)) for a, b in pairs]
    with (directory / "tasks.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "question", "answer"), *rows])
    with (directory / "replies.jsonl").open("w") as replies, (directory / "chats.jsonl").open("w") as chats:
        for task_id, question, answer in rows:
            reply = f"The depot has {answer} parts. The answer is \\boxed{{{answer}}}."
            print(json.dumps({"task_id": task_id, "reply": reply}), file=replies)
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
            print(json.dumps({"messages": messages}), file=chats)


def time_command(arguments: list[str], expected_output: str, directory: str) -> float:
    """Return the seconds until `rollout` with `arguments` prints a match of `expected_output`."""
    command, start_time, lines = [str(Path(sys.executable).with_name("rollout")), *arguments], time.monotonic(), []
    with subprocess.Popen(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout
        for line in process.stdout:
            if re.search(expected_output, line):
                process.kill()
                return time.monotonic() - start_time
            lines.append(line)
    sys.exit(f"rollout {arguments[0]} did not print {expected_output!r}:\n{''.join(lines)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", nargs="+", default=list(COMMANDS), choices=COMMANDS)
    parser.add_argument("--task-counts", nargs="+", type=int, default=[36, 18_000])
    parser.add_argument("--model", default=PolicySettings().model)
    options = parser.parse_args()
    seconds: dict[str, list[str]] = {name: [] for name in options.commands}
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        multiprocessing.Process(target=serve_endpoint, args=(listener,), daemon=True).start()
        values = {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/v1", "model": options.model}
        for task_count in options.task_counts:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
                write_inputs(Path(directory), task_count)
                for name in options.commands:
                    template, expected_output = COMMANDS[name]
                    arguments = [word.format(instances=task_count // 36, **values) for word in template.split()]
                    seconds[name].append(f"{time_command([name, *arguments], expected_output, directory):.1f}")
    for name, row in seconds.items():
        print(f"| `rollout {name}` | {' | '.join(row)} |")


if __name__ == "__main__":
    main()
