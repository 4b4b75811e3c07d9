"""Benchmark `rollout collect` on a zero-latency local endpoint, against verifiers and a client that writes nothing.

Every completion is wrong, so each episode has three attempts. `rollout collect` writes rows and traces, and verifiers
its JSONL. Each is timed from its first request until its last episode is stored; our throughput including startup is
reported too. verifiers runs in the fastest of four configurations, and is installed into `.venv-peer` if that is
missing. The runs are interleaved, and each metric is a median. The last output line is JSON.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import Popen

import aiohttp
import psutil
import uvloop
from aiohttp import web

from envs.quant_desk import SYSTEM_PROMPT, generate_tasks
from envs.tasks import Task, write_tasks
from rollout.bench.sweep import compute_medians
from rollout.dump.reader import read_rows

ROOT = Path(__file__).resolve().parents[1]
PEER_VENV = ROOT / ".venv-peer"
PEER_PINS = "orjson", "verifiers==0.5.2", "renderers==0.4.1", "uvloop"
"""verifiers 0.5.2 fails to import with `renderers` 0.5.0."""
CORE_COUNT = len(os.sched_getaffinity(0))
PEER_CONFIGS = tuple(dict.fromkeys([(1, 8), (CORE_COUNT, 2), (CORE_COUNT, 4), (CORE_COUNT, 16)]))
"""The process count and the concurrency, which is low: verifiers' HTTP client slows down with each connection."""
PEER_DIVISOR = 12
"""The factor by which verifiers runs fewer episodes, so that both runs take about as long."""
ATTEMPTS = 3
MESSAGE = {"role": "assistant", "content": '{"answer": "none of these"}'}
USAGE = {"prompt_tokens": 200, "completion_tokens": 8, "total_tokens": 208}
CHOICE = {"index": 0, "message": MESSAGE, "finish_reason": "stop"}
COMPLETION = json.dumps(
    {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "choices": [CHOICE], "usage": USAGE}
).encode()


def serve_endpoint(listener: socket.socket) -> None:
    first_request_times: list[float] = []

    async def handle_completion(request: web.Request) -> web.Response:
        if not first_request_times:
            first_request_times.append(time.time())
        await request.read()
        return web.Response(body=COMPLETION, content_type="application/json")

    async def pop_first_request_time(request: web.Request) -> web.Response:
        return web.json_response(first_request_times.pop())

    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", handle_completion), web.get("/v1/first", pop_first_request_time)])
    web.run_app(app, sock=listener, print=None, access_log=None)


def fetch_first_request_time(url: str) -> float:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/first") as response:
        return json.load(response)


async def run_bare(url: str, tasks: list[Task], options: argparse.Namespace) -> float:
    episodes = (task for task in tasks for _ in range(options.group_size))

    async def run_episodes(session: aiohttp.ClientSession) -> None:
        for task in episodes:
            messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": task.prompt}]
            for _ in range(ATTEMPTS):
                body = {"model": "m", "messages": messages}
                async with session.post(f"{url}/chat/completions", json=body) as response:
                    completion = (await response.json())["choices"][0]["message"]
                messages += [completion, {"role": "user", "content": "Incorrect. Try a different answer."}]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(run_episodes(session) for _ in range(options.requests)))
    return time.time() - fetch_first_request_time(url)


def run_commands(commands: list[list[object]], env: dict[str, str] | None = None) -> float:
    """Run `commands` concurrently, and return the peak total memory of their process trees in gigabytes."""
    peak_memory = 0
    with ExitStack() as stack:
        running = [
            stack.enter_context(Popen(list(map(str, command)), stdout=sys.stderr, env=env)) for command in commands
        ]
        while alive := [process for process in running if process.poll() is None]:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                parents = [psutil.Process(process.pid) for process in alive]
                processes = [process for parent in parents for process in (parent, *parent.children(recursive=True))]
                peak_memory = max(peak_memory, sum(process.memory_full_info().pss for process in processes))
                alive[0].wait(2)
    assert not any(process.returncode for process in running)
    return peak_memory / 1e9


def run_ours(url: str, tasks: list[Task], options: argparse.Namespace, directory: Path) -> dict[str, float]:
    write_tasks(tasks, directory / "tasks.jsonl")
    flags = {
        "--env.tasks": directory / "tasks.jsonl",
        "--policy.base-url": url,
        "--policy.model": "m",
        "--policy.max-requests": options.requests,
        "--group-size": options.group_size,
        "--out": (out := directory / "run"),
    }
    start_time = time.time()
    executable = Path(sys.executable).with_name("rollout")
    peak_memory = run_commands([[executable, "collect", *itertools.chain(*flags.items())]])
    total_seconds = time.time() - start_time
    row_count = sum(row["metadata"]["turns"] == ATTEMPTS for row in read_rows(out))
    assert row_count == len(list((out / "traces").iterdir())) == len(tasks) * options.group_size
    seconds = max(shard.stat().st_ctime for shard in out.glob("data/*")) - fetch_first_request_time(url)
    return {
        "ours_per_second": row_count / seconds,
        "ours_per_second_with_start": row_count / total_seconds,
        "ours_peak_gb": peak_memory,
    }


def run_peer(
    workload: str, url: str, tasks: list[Task], group_size: int, peer_config: tuple[int, int], directory: Path
) -> dict[str, float]:
    processes, concurrency = peer_config
    commands: list[list[object]] = []
    for index in range(processes):
        write_tasks(tasks[index::processes], file := directory / f"tasks-{index}.jsonl")
        arguments = workload, url, file, group_size, concurrency, directory
        commands.append([PEER_VENV / "bin/python", ROOT / "scripts/bench_verifiers.py", *arguments])
    # A temporary HOME and a minimal environment hide the user's accounts and proxies, and leave no files behind.
    peak_memory = run_commands(commands, {"HOME": str(directory), "PYTHONPATH": str(ROOT), "PATH": os.environ["PATH"]})
    dumps = list(directory.glob("*/traces.jsonl"))
    row_count = sum(dump.read_bytes().count(b"\n") for dump in dumps)
    assert row_count == len(tasks) * group_size
    seconds = max(dump.stat().st_mtime for dump in dumps) - fetch_first_request_time(url)
    return {"peer_per_second": row_count / seconds, "peer_peak_gb": peak_memory}


def install_peer() -> None:
    """Install verifiers in a separate virtual environment, so that it gets the dependency versions it requires."""
    marker = PEER_VENV / f".installed-{'-'.join(PEER_PINS)}"
    if not marker.exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", PEER_VENV], check=True)
        subprocess.run([PEER_VENV / "bin/pip", "install", "--quiet", *PEER_PINS], check=True, stdout=sys.stderr)
        marker.touch()


def compare_throughput(url: str, options: argparse.Namespace, directory: Path) -> dict[str, float]:
    task_count = options.episodes // options.group_size
    tasks = list(generate_tasks(task_count // 36 + 1, seed=0))[:task_count]
    episodes, peer_tasks = task_count * options.group_size, tasks[: max(CORE_COUNT, task_count // PEER_DIVISOR)]

    def create_temp_directory() -> Path:
        return Path(tempfile.mkdtemp(dir=directory))

    def measure_peer(peer_config: tuple[int, int]) -> float:
        trial_tasks = peer_tasks[: max(CORE_COUNT, len(peer_tasks) // 2)]
        result = run_peer("attempts", url, trial_tasks, options.group_size, peer_config, create_temp_directory())
        print(f"verifiers, processes and concurrency {peer_config}: {result['peer_per_second']:.0f}/s", file=sys.stderr)
        return result["peer_per_second"]

    best_config, runs = max(PEER_CONFIGS, key=measure_peer), []
    for _ in range(options.repeats):
        run = {"bare_per_second": episodes / uvloop.run(run_bare(url, tasks, options))}
        run |= run_ours(url, tasks, options, create_temp_directory())
        run |= run_peer("attempts", url, peer_tasks, options.group_size, best_config, create_temp_directory())
        run["share_of_bare"] = run["ours_per_second"] / run["bare_per_second"]
        run["share_of_bare_with_start"] = run["ours_per_second_with_start"] / run["bare_per_second"]
        run["times_peer"] = run["ours_per_second"] / run["peer_per_second"]
        print(format_metrics(run), file=sys.stderr)
        runs.append(run)
    peer = {
        "peer_episodes": len(peer_tasks) * options.group_size,
        "peer_processes": best_config[0],
        "peer_concurrency": best_config[1],
    }
    return {"episodes": episodes, **peer, **compute_medians(runs)}


def format_metrics(metrics: dict[str, float]) -> str:
    return json.dumps({name: round(value, 3) for name, value in metrics.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--requests", type=int, default=64, help="concurrent requests of ours and the bare client")
    options = parser.parse_args()
    install_peer()
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener, tempfile.TemporaryDirectory() as directory:
        multiprocessing.Process(target=serve_endpoint, args=(listener,), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        print(format_metrics(compare_throughput(url, options, Path(directory))))


if __name__ == "__main__":
    main()
