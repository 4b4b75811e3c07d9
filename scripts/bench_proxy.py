"""Benchmark the model proxy. The last output line is JSON.

latency: the median round trip of a call to a zero-latency policy with the default model's tokenizer, minus that of the
same request to a server that only parses its JSON. Each turn is a tool call and a new result of about 400 characters.
tokens: the tokens that the learner computes for a 30-turn agent, against one row for each call.
throughput: three-call episodes per second of `rollout collect --env.name agent` on a zero-latency endpoint, against
verifiers' interception server in the fastest of four configurations. Both run the same agent, grade its answer, store
the episode, and are timed from the first request. Ours runs with the default single env worker, and with one for each
core. verifiers is installed into `.venv-peer` if that is missing.
"""

import argparse
import itertools
import multiprocessing
import random
import socket
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import aiohttp
import bench_collect
import numpy as np
import orjson
import uvloop
from aiohttp import web

from envs.quant_desk import generate_tasks
from envs.tasks import Task, write_tasks
from rollout.dump.reader import read_rows
from rollout.model.token_tree import TokenTree
from rollout.proxy.handlers import MAX_BODY_BYTES
from rollout.proxy.runner import AgentEpisodeRunner
from rollout.proxy.server import serve_session
from rollout.proxy.session import ProxySession
from rollout.proxy.tree import compute_branch_rate
from rollout.rendering.renderer import Renderer
from rollout.settings import PolicySettings
from rollout.types import Completion, GroupSpec, Request

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
TOOLS = {
    "chat": {"type": "function", "function": {"name": "bash", "parameters": SCHEMA}},
    "responses": {"type": "function", "name": "bash", "parameters": SCHEMA},
    "messages": {"name": "bash", "input_schema": SCHEMA},
}
WORDS = ["file", "test", "line", "error", "value", "import", "return", "class", "passed", "failed", "module", "name"]
COMPLETION = (
    'I will read the next file.\n<tool_call>\n{"name": "bash", "arguments": {"command": "cat a.py"}}\n</tool_call>'
)
GROUP_SIZE = 8


def make_text(rng: random.Random, word_count: int = 65) -> str:
    return " ".join(rng.choices(WORDS, k=word_count))


def create_session(renderer: Renderer) -> ProxySession:
    tokens = np.array([*renderer.encode(COMPLETION), renderer.tokenizer.eos_token_id], np.int32)

    async def generate(request: Request) -> Completion:
        return Completion(tokens, np.zeros(len(tokens), np.float32), 0, 0)

    no_environment: Any = None
    runner = AgentEpisodeRunner(no_environment, renderer, 1024, 2**17, seed=0, max_turns=1000)
    return runner.create_proxy_session(GroupSpec("g", Task(task_id="t", prompt=""), 1), 0, generate)


def encode_body(api: str, history: list[Any]) -> bytes:
    return orjson.dumps({"model": "m", "input" if api == "responses" else "messages": history, "tools": [TOOLS[api]]})


def build_next_messages(api: str, response: dict[str, Any], result: str) -> list[Any]:
    """Return the reply in `response` and the `result` of its tool call, in the format of `api`."""
    if api == "chat":
        message = response["choices"][0]["message"]
        return [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}]
    if api == "responses":
        items = response["output"]
        return [*items, {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": result}]
    block = {"type": "tool_result", "tool_use_id": response["content"][-1]["id"], "content": result}
    return [{"role": "assistant", "content": response["content"]}, {"role": "user", "content": [block]}]


async def post_body(http: aiohttp.ClientSession, url: str, api_key: str, body: bytes) -> tuple[Any, float]:
    """Return the response to `body`, and the round trip in milliseconds."""
    start_time = time.perf_counter()
    async with http.post(url, data=body, headers={"x-api-key": api_key}, raise_for_status=True) as response:
        payload = await response.read()
    return orjson.loads(payload), (time.perf_counter() - start_time) * 1000


async def measure_latency(renderer: Renderer, episode_count: int) -> dict[str, float]:
    async def parse_request(request: web.Request) -> web.Response:
        orjson.loads(await request.read())
        return web.Response(body=b"{}", content_type="application/json")

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_post("/", parse_request)
    await (baseline := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(baseline, "127.0.0.1", 0).start()
    baseline_url, rng, times = f"http://127.0.0.1:{baseline.addresses[0][1]}/", random.Random(0), defaultdict(list)
    async with aiohttp.ClientSession() as http:
        for _, api in itertools.product(range(episode_count), PATHS):
            async with serve_session(session := create_session(renderer)) as access:
                history = [{"role": "user", "content": make_text(rng)}]
                for turn_index in range(105):
                    body = encode_body(api, history)
                    response, proxy_time = await post_body(http, access.url + PATHS[api], access.api_key, body)
                    _, baseline_time = await post_body(http, baseline_url, access.api_key, body)
                    history += build_next_messages(api, response, make_text(rng))
                    if 1 <= turn_index <= 5 or turn_index >= 100:
                        suffix = "short" if turn_index <= 5 else "100_turns"
                        times[f"{api}_added_ms_{suffix}"].append(proxy_time - baseline_time)
                        times[f"{api}_baseline_ms_{suffix}"].append(baseline_time)
            assert all(call.parent for call in session.tree.calls[1:])
    await baseline.cleanup()
    return {name: statistics.median(values) for name, values in times.items()}


async def measure_tokens(renderer: Renderer, name: str, compaction_interval: int) -> dict[str, float]:
    """Count the tokens of 30 turns. The agent replaces its history with a summary every `compaction_interval` turns."""
    rng = random.Random(0)
    prompt = [{"role": "system", "content": make_text(rng, 1000)}, {"role": "user", "content": make_text(rng)}]
    history = list(prompt)
    async with aiohttp.ClientSession() as http, serve_session(session := create_session(renderer)) as access:
        for turn_number in range(1, 31):
            body = encode_body("chat", history)
            response, _ = await post_body(http, access.url + PATHS["chat"], access.api_key, body)
            history += build_next_messages("chat", response, make_text(rng))
            if turn_number % compaction_interval == 0:
                history = [*prompt, {"role": "user", "content": make_text(rng, 200)}]
    episode, tree = session.build_episode(session.tree.calls[-1], None, 0), TokenTree()
    for index in range(len(episode.branches) + 1):
        tree.add_tokens(episode.get_branch(index).tokens.tolist())
    row_tokens = sum(turn.end for turn in episode.turns)
    return {
        f"{name}_tree_tokens": len(tree),
        f"{name}_row_tokens": row_tokens,
        f"{name}_times_fewer_tokens": row_tokens / len(tree),
        f"{name}_branch_rate": compute_branch_rate(episode),
    }


def measure_collect_rate(url: str, tasks: list[Task], worker_count: int, directory: Path) -> float:
    write_tasks(tasks, directory / "tasks.jsonl")
    flags = {
        "--env.name": "agent",
        "--env.agent": f"{Path(__file__).with_name('bench_proxy_agent.py')}:run_agent",
        "--env.tasks": directory / "tasks.jsonl",
        "--env.reply": "json",
        "--env.workers": worker_count,
        "--policy.base-url": url,
        "--policy.model": "m",
        "--group-size": GROUP_SIZE,
        "--out": (output_directory := directory / "run"),
    }
    executable = Path(sys.executable).with_name("rollout")
    bench_collect.run_commands([[executable, "collect", *itertools.chain(*flags.items())]])
    row_count = sum(row["metadata"]["turns"] == bench_collect.ATTEMPTS for row in read_rows(output_directory))
    assert row_count == len(tasks) * GROUP_SIZE
    end_time = max(shard.stat().st_ctime for shard in output_directory.glob("data/*"))
    return row_count / (end_time - bench_collect.fetch_first_request_time(url))


def measure_throughput(episode_count: int) -> dict[str, float]:
    bench_collect.install_peer()
    task_count, core_count = episode_count // GROUP_SIZE, bench_collect.CORE_COUNT
    tasks = list(generate_tasks(task_count // 36 + 1, seed=0))[:task_count]
    peer_tasks = tasks[: max(core_count, task_count // bench_collect.PEER_DIVISOR)]
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener, tempfile.TemporaryDirectory() as directory:
        multiprocessing.Process(target=bench_collect.serve_endpoint, args=(listener,), daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        default_rate, per_core_rate = (
            measure_collect_rate(url, tasks, worker_count, Path(tempfile.mkdtemp(dir=directory)))
            for worker_count in (1, core_count)
        )
        peer_runs = [
            bench_collect.run_peer("agent", url, peer_tasks, GROUP_SIZE, config, Path(tempfile.mkdtemp(dir=directory)))
            for config in bench_collect.PEER_CONFIGS
        ]
    peer_rate = max(run["peer_per_second"] for run in peer_runs)
    return {
        "ours_per_second": default_rate,
        "ours_worker_per_core_per_second": per_core_rate,
        "peer_per_second": peer_rate,
        "times_peer": default_rate / peer_rate,
        "times_peer_worker_per_core": per_core_rate / peer_rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = ["latency", "tokens", "throughput"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--latency-episodes", type=int, default=20)
    parser.add_argument("--episodes", type=int, default=6000, help="episodes of the throughput run")
    options = parser.parse_args()
    metrics = measure_throughput(options.episodes) if "throughput" in options.parts else {}
    if options.parts != ["throughput"]:
        from rollout.model.loading import open_model

        renderer, _ = open_model(PolicySettings(backend="scripted"))
        if "latency" in options.parts:
            metrics |= uvloop.run(measure_latency(renderer, options.latency_episodes))
        if "tokens" in options.parts:
            metrics |= uvloop.run(measure_tokens(renderer, "linear", compaction_interval=30))
            metrics |= uvloop.run(measure_tokens(renderer, "compacting", compaction_interval=10))
    print(bench_collect.format_metrics(metrics))


if __name__ == "__main__":
    main()
