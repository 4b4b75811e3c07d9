"""A benchmark of `rollout serve-env` against Quant Desk on the openenv package's server. The last line is JSON.

The stock server has its fastest configuration: async methods, so no call uses a thread, and capacity for every socket.
Both run on uvicorn with the same settings. An episode is a reset and three wrong answers, and sockets are opened before
timing starts. The client may be the bottleneck, so the server's CPU time is reported too.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
WRONG_STEP = json.dumps({"type": "step", "data": {"answer": "no idea"}})


def run_stock_server(capacity: int) -> None:
    """Serve up to `capacity` connections. This needs the virtual environment that has the openenv package."""
    import uvicorn
    from openenv.core import env_server as stock  # type: ignore[import-not-found]

    from envs.messages import Message
    from envs.quant_desk import QuantDesk, generate_tasks
    from envs.support.http_server import get_listener_url, open_listener

    tasks = list(generate_tasks(1, seed=0))

    class DeskAction(stock.Action):
        answer: str

    class DeskObservation(stock.Observation):
        prompt: str | None = None
        feedback: str | None = None

    class DeskEnvironment(stock.Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        reset = step = None
        state = stock.State()

        async def reset_async(self, seed: int = 0) -> DeskObservation:
            task = tasks[seed % len(tasks)]
            self._env = QuantDesk(task)
            return DeskObservation(prompt=task.prompt)

        async def step_async(self, action: DeskAction) -> DeskObservation:
            result = await self._env.step(Message("assistant", json.dumps({"answer": action.answer})))
            if result.done:
                return DeskObservation(reward=result.episode_reward, done=True)
            return DeskObservation(feedback=result.messages[0].content, reward=result.reward)

    app = stock.create_fastapi_app(DeskEnvironment, DeskAction, DeskObservation, max_concurrent_envs=capacity)
    listener = open_listener("127.0.0.1", 0)
    print(get_listener_url(listener), flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", ws_per_message_deflate=False)).run([listener])


@contextmanager
def start_server(*command: object) -> Iterator[tuple[str, int]]:
    """Run `command`, and yield the server's URL and process id."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            if not (line := process.stdout and process.stdout.readline()):
                sys.exit(f"{command[0]} did not start a server.")
            yield line.split()[-1], process.pid
        finally:
            process.kill()


async def measure_throughput(url: str, pid: int, socket_count: int, episode_count: int) -> dict[str, float]:
    import aiohttp
    import psutil

    async def run_episodes(socket: Any, seeds: range) -> None:
        for seed in seeds:
            for message in (json.dumps({"type": "reset", "data": {"seed": seed}}), *[WRONG_STEP] * 3):
                await socket.send_str(message)
                response = await socket.receive_str()
            if not json.loads(response)["data"].get("done"):
                raise RuntimeError(f"the episode did not end: {response}")

    process = psutil.Process(pid)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
        sockets = await asyncio.gather(*(client.ws_connect(f"{url}/ws") for _ in range(socket_count)))
        # The stock server sets a session up after it accepts the socket.
        await asyncio.gather(*(run_episodes(socket, range(1)) for socket in sockets))
        started_at, initial_cpu_seconds = time.perf_counter(), sum(process.cpu_times()[:2])
        seed_ranges = (range(index, episode_count, socket_count) for index in range(socket_count))
        await asyncio.gather(*map(run_episodes, sockets, seed_ranges))
        seconds, cpu_seconds = time.perf_counter() - started_at, sum(process.cpu_times()[:2]) - initial_cpu_seconds
        await asyncio.gather(*(socket.close() for socket in sockets))
    return {
        "episodes_per_second": episode_count / seconds,
        "server_cpu_ms_per_episode": 1000 * cpu_seconds / episode_count,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sockets", type=int, nargs="+", default=[1, 1000])
    parser.add_argument("--episodes", type=int, default=2000, help="episodes per repeat")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--python", type=Path, default=ROOT / ".venv-openenv/bin/python", help="a Python with openenv")
    parser.add_argument("--serve-stock", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve_stock:
        run_stock_server(options.serve_stock)
        return
    if (minimum := min(*options.sockets, options.episodes, options.repeats)) < 1:
        parser.error(f"--sockets, --episodes and --repeats must be at least 1, got {minimum}")
    if not options.python.exists():
        parser.error(f"--python {options.python} does not exist; `make .venv-openenv/.installed` installs it")

    from rollout_cli.commands.serve_env import raise_open_file_limit

    raise_open_file_limit()
    results = []
    # The stock server frees a slot shortly after its socket closes.
    capacity = 3 * max(options.sockets)
    with (
        start_server(Path(sys.executable).with_name("rollout"), "serve-env", "--port", 0) as our_server,
        start_server(options.python, __file__, "--serve-stock", capacity) as stock_server,
    ):
        for socket_count in options.sockets:
            # The servers alternate, so that a change in the machine's load affects both.
            counts = socket_count, options.episodes
            repeats = [
                [asyncio.run(measure_throughput(*server, *counts)) for server in (our_server, stock_server)]
                for _ in range(options.repeats)
            ]
            for name, runs in zip(("ours", "stock"), zip(*repeats, strict=True), strict=True):
                medians = {key: round(statistics.median(run[key] for run in runs), 3) for key in runs[0]}
                columns = (f"{key} {value}" for key, value in medians.items())
                print(f"{name:5} {socket_count:5} sockets", *columns, sep="  ")
                results.append({"server": name, "sockets": socket_count, **medians})
    print(json.dumps(results))


if __name__ == "__main__":
    main()
