"""Benchmark the agent environment: concurrent function agents, and the start of a sandboxed command.

The agents, the proxy and a scripted policy share this process, as the first two share an env worker. Every function
agent is running before the policy answers any. Each workload runs in its own process. The last line is JSON.
"""

import argparse
import asyncio
import json
import resource
import subprocess
import sys
import time
from typing import Any

import aiohttp
import numpy as np
import psutil
from bench_options import parse_positive_int

from envs.settings import EnvSettings
from envs.tasks import Task
from rollout.model.loading import open_model
from rollout.proxy.runner import AgentEpisodeRunner
from rollout.settings import PolicySettings
from rollout.types import Completion, GroupSpec, Request

CALLS_PER_EPISODE = 3
_SHELL_AGENT = r"""body='{"messages": [{"role": "user", "content": "Hi"}]}'
exec 9<>/dev/tcp/127.0.0.1/${ANTHROPIC_BASE_URL##*:}
printf 'POST /v1/chat/completions HTTP/1.0\r\nx-api-key: %s\r\nContent-Length: %s\r\n\r\n%s' \
    $OPENAI_API_KEY ${#body} "$body" >&9
grep -o 'Answer: 42' <&9"""
WORKLOADS: dict[str, dict[str, Any]] = {
    "openai_client": {"agent": f"{__file__}:run_openai_agent"},
    "aiohttp": {"agent": f"{__file__}:run_aiohttp_agent"},
    "command": {"command": _SHELL_AGENT},
}


async def run_openai_agent(messages: list[Any], client: Any) -> str:
    for _ in range(CALLS_PER_EPISODE):
        reply = (await client.chat.completions.create(model="policy", messages=messages)).choices[0].message.content
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Check it."}]
    return reply


async def run_aiohttp_agent(messages: list[Any], base_url: str, api_key: str) -> str:
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}) as http:
        for _ in range(CALLS_PER_EPISODE):
            async with http.post(f"{base_url}/chat/completions", json={"messages": messages}) as response:
                reply = (await response.json())["choices"][0]["message"]
            messages += [reply, {"role": "user", "content": "Check it."}]
    return reply["content"]


def _get_cpu_seconds() -> float:
    return sum(psutil.Process().cpu_times()[:4])


async def measure_workload(name: str, episode_count: int) -> dict[str, float]:
    renderer, _ = open_model(PolicySettings().resolve_model_path())
    tokens = np.array([*renderer.encode("Answer: 42"), renderer.tokenizer.eos_token_id], np.int32)
    spec = EnvSettings(name="agent", **WORKLOADS[name]).spec
    task = spec.prepare_task(Task(task_id="t", prompt="What is 20 + 22?", gold="42"))
    runner = AgentEpisodeRunner(spec.create_factory([task]).make_env, renderer, 16, 2048, seed=0)
    barrier, concurrent_bytes = asyncio.Barrier(1), 0

    async def generate(request: Request) -> Completion:
        nonlocal concurrent_bytes
        if await barrier.wait() == 0:
            concurrent_bytes = max(concurrent_bytes, psutil.Process().memory_info().rss)
        return Completion(tokens, np.zeros(len(tokens), np.float32), 0, 0)

    await runner.run_group(GroupSpec("warm-up", task, 1), generate)
    barrier = asyncio.Barrier(1 if name == "command" else episode_count)
    idle_bytes, start_cpu_seconds, start_time = concurrent_bytes, _get_cpu_seconds(), time.perf_counter()
    group = await runner.run_group(GroupSpec("measured", task, episode_count), generate)
    seconds, cpu_seconds = time.perf_counter() - start_time, _get_cpu_seconds() - start_cpu_seconds
    if any(episode.reward != 1 for episode in group.episodes):
        raise RuntimeError(f"an episode of the workload {name} did not score 1")
    return {
        "episodes": episode_count,
        "episodes_per_second": round(episode_count / seconds, 1),
        "cpu_ms_per_episode": round(1000 * cpu_seconds / episode_count, 2),
        "added_worker_mb": round((concurrent_bytes - idle_bytes) / 2**20, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=parse_positive_int, default=1000, help="the number of function agents")
    parser.add_argument("--commands", type=parse_positive_int, default=200, help="the number of command episodes")
    parser.add_argument("--workload", choices=WORKLOADS, help="by default, all")
    options = parser.parse_args()
    if name := options.workload:
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        print(
            json.dumps(asyncio.run(measure_workload(name, options.commands if name == "command" else options.agents)))
        )
        return
    results = {}
    for name in WORKLOADS:
        results[name] = json.loads(subprocess.check_output([sys.executable, *sys.argv, "--workload", name]))
        print(name, results[name], flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
