"""Quant Desk episodes in verifiers: the baseline of `bench_collect.py` and `bench_proxy.py`, run in `.venv-peer`.

It is configured for speed. verifiers' built-in harnesses start a process for every turn; this one runs the full episode
in-process, over persistent connections. Nothing is displayed, logged or uploaded. The workload `attempts` grades three
attempts; `agent` runs the agent of `bench_proxy.py` and grades its answer.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvloop
import verifiers.v1 as vf
from bench_proxy_agent import get_session, run_agent
from verifiers.v1.cli.run import run_episodes
from verifiers.v1.configs.cli.run import RunnerConfig
from verifiers.v1.runtimes import ProgramResult

from envs.base import StepResult
from envs.messages import Message
from envs.quant_desk import QuantDesk
from envs.tasks import Task

__all__ = ["DeskHarness", "DeskTaskset"]  # verifiers discovers plugin classes through `__all__`.


class DeskConfig(vf.TasksetConfig):
    file: Path
    workload: str


class DeskData(vf.TaskData):
    info: dict[str, Any]
    workload: str


class DeskTask(vf.Task[DeskData, vf.State, vf.TaskConfig]):
    pass


class DeskTaskset(vf.Taskset[DeskTask, DeskConfig]):
    def load(self) -> Iterator[DeskTask]:
        for row in map(json.loads, self.config.file.read_text().splitlines()):
            data = DeskData(name=row["task_id"], prompt=row.pop("prompt"), info=row, workload=self.config.workload)
            yield DeskTask(data, self.config.task)


class DeskHarness(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: DeskData
    ) -> ProgramResult:
        env = QuantDesk(Task(prompt=data.prompt, **data.info))
        if data.workload == "agent":
            step = await env.step(Message("assistant", await run_agent(data.prompt, endpoint, secret)))
        else:
            step = await run_attempts(env, endpoint, secret)
        trace.record_reward("best", step.episode_reward, 1.0)
        return ProgramResult(exit_code=0, stdout="", stderr="")


async def run_attempts(env: QuantDesk, base_url: str, api_key: str) -> StepResult:
    messages: list[dict[str, str]] = []
    observations, headers = await env.reset(), {"Authorization": f"Bearer {api_key}"}
    while observations:
        messages += ({"role": message.role, "content": message.content} for message in observations)
        body = {"model": "m", "messages": messages}
        async with get_session().post(f"{base_url}/chat/completions", json=body, headers=headers) as response:
            completion = (await response.json())["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": completion})
        observations = (step := await env.step(Message.from_completion(completion))).messages
    return step


async def main(
    workload: str, url: str, tasks_path: str, group_size: str, concurrency: str, output_directory: str
) -> None:
    taskset = {"id": "bench_verifiers", "file": tasks_path, "workload": workload}
    config = {
        "env": {"taskset": taskset, "agent": {"runtime": {"type": "subprocess"}}},
        "model": "m",
        "client": {"type": "eval", "base_url": url, "api_key_var": "NO_KEY"},
        "num_rollouts": group_size,
        "max_concurrent": concurrency,
        "output_dir": output_directory,
    }
    async with get_session():
        episodes = await run_episodes(RunnerConfig.model_validate(config))
    assert all(episode.ok for episode in episodes)
    assert {trace.num_turns for episode in episodes for trace in episode.traces} == {3}, episodes[0]


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
