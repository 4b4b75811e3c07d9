"""Benchmark `rollout collect` with three reward functions against the same collection with none.

The endpoint of `bench_collect.py` has no latency and every episode has three attempts, so each episode makes nine
calls and nothing hides their cost. `reply` has three functions of one reply, in our and verl's signatures. `group`
replaces one by a function in TRL's signature, so whole groups are dispatched. The runs are interleaved, and each metric
is a median. CPU time is the total of the command's processes, including startup. The last output line is JSON.
"""

import argparse
import multiprocessing
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil
from bench_collect import fetch_first_request_time, format_metrics, run_commands, serve_endpoint

from envs.quant_desk import generate_tasks
from envs.tasks import write_tasks
from rollout.bench.sweep import compute_medians
from rollout.dump.reader import read_rows

SOURCE = r"""
import re

def check_format(reply, task):
    return float(bool(re.fullmatch(r'\{"answer": ".*"\}', reply)))

def count_words(reply, token_count):
    return {"score": -0.001 * token_count, "words": len(reply.split())}

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return float(ground_truth in solution_str)

def rank_lengths(completions, **kwargs):
    return [sum(len(other) > len(text) for other in completions) / len(completions) for text in completions]
"""
FUNCTIONS = {
    "none": [],
    "reply": ["check_format", "count_words", "compute_score"],
    "group": ["check_format", "count_words", "rank_lengths"],
}


def read_cpu_seconds() -> dict[int, float]:
    """Return the CPU time of each process of the running command, by pid."""
    seconds, server_pids = {}, {process.pid for process in multiprocessing.active_children()}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.pid not in server_pids:
                seconds[process.pid] = sum(process.cpu_times()[:2])
    return seconds


def measure_collection(name: str, url: str, options: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        task_count = write_tasks(generate_tasks(options.per_family, seed=0), directory / "tasks.jsonl")
        (directory / "rewards.py").write_text(SOURCE)
        command: list[object] = [Path(sys.executable).with_name("rollout"), "collect", "--out", directory / "run"]
        command += ["--env.tasks", directory / "tasks.jsonl", "--env.reply", "json", "--group-size", 8]
        command += ["--policy.base-url", url, "--policy.model", "m"]
        command += [f"--env.rewards={directory}/rewards.py:{function}" for function in FUNCTIONS[name]]
        cpu_seconds: dict[int, float] = {}
        with ThreadPoolExecutor(1) as executor:
            run = executor.submit(run_commands, [command])
            while not wait([run], timeout=0.25).done:
                cpu_seconds |= read_cpu_seconds()
        peak_memory = run.result()
        terms = [row["metadata"]["reward_terms"] for row in read_rows(directory / "run")]
        assert sum(row.keys() >= set(FUNCTIONS[name]) for row in terms) == task_count * 8
        end_time = max(shard.stat().st_ctime for shard in directory.glob("run/data/*"))
        rate = len(terms) / (end_time - fetch_first_request_time(url))
    metrics = {"per_second": rate, "cpu_seconds": sum(cpu_seconds.values()), "peak_gb": peak_memory}
    return {f"{name}_{metric}": value for metric, value in metrics.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-family", type=int, default=30, help="the number of tasks of each of the 36 families")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        server = multiprocessing.Process(target=serve_endpoint, args=(listener,), daemon=True)
        server.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        runs = [
            {key: value for name in FUNCTIONS for key, value in measure_collection(name, url, options).items()}
            for _ in range(options.repeats)
        ]
    medians = compute_medians(runs)
    ratios = {
        f"{name}_ratio": medians[f"{name}_per_second"] / medians["none_per_second"] for name in ("reply", "group")
    }
    print(format_metrics(medians | ratios))


if __name__ == "__main__":
    main()
