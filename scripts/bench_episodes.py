"""Benchmark full episodes on the `vllm` and `embedded` backends against a baseline loop over vLLM's `LLM.generate`.

The loop has the same engine arguments, prefix caching included. It samples a turn of every episode in one call, with no
seeds, and steps all their environments at once. Each side runs alone, in a separate process and with the same allocator
settings. Every repeat has new prompts. Run it where vLLM is installed. The last line is JSON.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from envs.base import StepResult
from envs.messages import Message
from envs.quant_desk import QuantDesk, generate_tasks
from envs.settings import EnvSettings
from envs.tasks import Task
from rollout.cluster.request_barrier import RequestBarrier
from rollout.episode_runner import EpisodeRunner
from rollout.policy.base import PolicySpec
from rollout.preflight import build_episode_runner
from rollout.runtime import TENSOR_ENVIRONMENT
from rollout.settings import PolicySettings, RolloutSettings
from rollout.types import Completion, Group, GroupSpec, Request


class Workload(NamedTuple):
    group_count: int
    group_size: int
    turns: int = 3
    max_tokens: int = 24
    delay: float = 0
    """The median seconds of an environment's step, which is log-normal with a sigma of 1."""
    log_lines: int = 0
    """The number of lines, of 20 tokens each, that are prepended to the prompt."""


WORKLOADS = {
    "quant_desk": Workload(8, 8),
    "uneven": Workload(8, 8, delay=0.5),
    "groups_of_2": Workload(12, 2),
    "groups_of_64": Workload(1, 64),
    "long_prompts": Workload(1, 8, log_lines=190),
    "tools": Workload(1, 8, turns=20, max_tokens=16),
    "gsm8k": Workload(2, 8, turns=1, max_tokens=256),
}
SIDES = "loop", "vllm", "embedded"
type GroupRunner = Callable[[Sequence[GroupSpec]], list[Group]]


def make_log_lines(count: int, rng: random.Random) -> str:
    return "".join(
        f"worker {rng.randint(10, 99)} finished batch {rng.randint(10**8, 10**9 - 1)} ok\n" for _ in range(count)
    )


class BenchmarkEnvironment(QuantDesk):
    """Quant Desk with a step delay. In the `tools` workload every observation is a log line, like a tool's output."""

    def __init__(self, task: Task) -> None:
        self._name, self._workload = task.extra["name"], Workload(*task.extra["workload"])
        super().__init__(task, self._workload.turns, reply="text" if self._name == "gsm8k" else "json")

    async def step(self, reply: Message, truncated: bool = False) -> StepResult:
        rng = random.Random()
        await asyncio.sleep(self._workload.delay * rng.lognormvariate(0, 1))
        result = await super().step(Message("assistant", "") if self._name == "tools" else reply)
        return replace(result, messages=[Message("user", make_log_lines(1, rng))]) if self._name == "tools" else result


class WorkloadRunner(EpisodeRunner):
    """A runner that takes `max_tokens` from the task's workload, so that one engine serves all workloads."""

    async def run_group(self, spec: GroupSpec, *arguments: Any) -> Group:
        limited = replace(self, max_tokens=Workload(*spec.task.extra["workload"]).max_tokens)
        return await EpisodeRunner.run_group(limited, spec, *arguments)


def make_specs(name: str, repeat: int, options: argparse.Namespace) -> list[GroupSpec]:
    workload, seed = WORKLOADS[name], f"{name}-{repeat}"
    if name == "gsm8k":
        tasks = EnvSettings(tasks=[options.gsm8k]).load_tasks()[repeat * workload.group_count :]
    else:
        tasks = list(generate_tasks(1, seed=100 * list(WORKLOADS).index(name) + repeat))[:: 36 // workload.group_count]
    extra, rng = {"name": name, "workload": tuple(workload)}, random.Random(seed)
    tasks = [
        replace(task, prompt=make_log_lines(workload.log_lines, rng) + task.prompt, extra=extra)
        for task in tasks[: workload.group_count]
    ]
    return [GroupSpec(f"{seed}-{index}", task, workload.group_size) for index, task in enumerate(tasks)]


@contextmanager
def start_service(settings: RolloutSettings, runner: EpisodeRunner) -> Iterator[GroupRunner]:
    from rollout.service import RolloutService

    def run_groups(specs: Sequence[GroupSpec]) -> list[Group]:
        service.submit([spec.task for spec in specs], specs[0].size, [spec.id for spec in specs])
        return list(service.stream())

    with RolloutService(settings, runner=runner) as service:
        yield run_groups


@contextmanager
def start_baseline(settings: RolloutSettings, runner: EpisodeRunner) -> Iterator[GroupRunner]:
    from rollout.policy.vllm import ENVIRONMENT, build_engine_arguments

    os.environ.update(ENVIRONMENT)
    from vllm import LLM, SamplingParams

    renderer = runner.renderer
    assert renderer
    policy = settings.policy.model_copy(update={"max_context": runner.max_context})
    engine = LLM(**build_engine_arguments(PolicySpec(policy, settings.sampling, renderer)))
    batch: list[tuple[Request, asyncio.Future[Completion]]] = []

    def sample_batch() -> None:
        parameters = SamplingParams(
            temperature=settings.sampling.temperature,
            max_tokens=batch[0][0].max_tokens,
            stop_token_ids=list(renderer.stop_tokens),
            logprobs=0,
            detokenize=False,
        )
        prompts = [{"prompt_token_ids": request.tokens.tolist()} for request, _ in batch]
        for (_, future), result in zip(batch, engine.generate(prompts, parameters, use_tqdm=False), strict=True):
            tokens = np.array(result.outputs[0].token_ids, np.int32)
            future.set_result(Completion(tokens, np.zeros(len(tokens), np.float32), 0, 0))
        batch.clear()

    async def generate(request: Request) -> Completion:
        if not batch:
            asyncio.get_running_loop().call_soon(sample_batch)
        batch.append((request, future := asyncio.get_running_loop().create_future()))
        return await future

    async def run_groups(specs: Sequence[GroupSpec]) -> list[Group]:
        barrier = RequestBarrier()
        generate_in_lockstep = partial(barrier.generate, generate)
        return await asyncio.gather(
            *(runner.run_group(spec, generate_in_lockstep, barrier.track_episode) for spec in specs)
        )

    yield lambda specs: asyncio.run(run_groups(specs))


def measure_side(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    backend = "embedded" if options.side == "embedded" else "vllm"
    settings = RolloutSettings.model_validate({"policy": {"model": options.model, "backend": backend}})
    runner, results = replace(WorkloadRunner(**vars(build_episode_runner(settings))), make_env=BenchmarkEnvironment), {}
    with (start_baseline if options.side == "loop" else start_service)(settings, runner) as run_groups:
        run_groups(make_specs("quant_desk", 99, options))
        for name in options.works:
            runs = []
            for repeat in range(options.repeats):
                specs, start_time = make_specs(name, repeat, options), time.monotonic()
                episodes = [episode for group in run_groups(specs) for episode in group.episodes]
                runs.append((time.monotonic() - start_time, sum(len(episode.logprobs) for episode in episodes)))
            seconds, tokens = (round(statistics.median(values), 2) for values in zip(*runs, strict=True))
            results[name] = {"seconds": seconds, "sampled_tokens": tokens}
            print(options.side, name, results[name], file=sys.stderr, flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=PolicySettings().model)
    parser.add_argument("--works", nargs="+", choices=WORKLOADS, default=["quant_desk", "uneven"])
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's test.jsonl, required for the gsm8k workload")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--side", choices=SIDES, help="run only this side")
    options = parser.parse_args()
    if "gsm8k" in options.works and not options.gsm8k:
        parser.error("--works gsm8k requires --gsm8k, the path of GSM8K's test.jsonl")
    if options.side:
        print(json.dumps(measure_side(options)))
        return
    environment = os.environ | TENSOR_ENVIRONMENT | {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    results_by_side = {}
    for side in SIDES:
        command = [sys.executable, __file__, *sys.argv[1:], "--side", side]
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
        results_by_side[side] = json.loads(next(line for line in output.splitlines() if line.startswith('{"')))
    for results in results_by_side.values():
        for name, result in results.items():
            result["speedup"] = round(results_by_side["loop"][name]["seconds"] / result["seconds"], 2)
    print(json.dumps(results_by_side))


if __name__ == "__main__":
    main()
