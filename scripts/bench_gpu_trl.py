"""TRL's sides of `bench_gpu.py`: GRPOTrainer with colocated vLLM, and then the tree learner on its samples.

All of them share one engine, and one model in float32 with its AdamW state.
"""

import gc
import os
import random
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from bench_gpu_report import Measurement, Report, Step, compute_durations, compute_mean_step
from bench_gpu_trl_tree import TreeLearner
from bench_gpu_workloads import FEEDBACK, Workload, select_workloads
from bench_model import read_clock
from bench_options import LEARNING_RATE, PROMPT_TOKENS, Options
from bench_trl import StepTimer, build_config, configure_engine
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOTrainer

from rollout.model.loading import open_model
from rollout.policy.vllm import ENVIRONMENT
from rollout.settings import PolicySettings

_MAX_CONTEXT = 2048
_ENGINE_MEMORY_FRACTION = 0.15
"""Of 80 GB, this holds the weights and twice the KV cache of the largest workload. The learner gets the rest."""


class Rollouts:
    """The `rollout_func` and the reward function of one workload. They record when each phase of a step ends."""

    def __init__(self, options: Options, workload: Workload) -> None:
        self._workload, self._device = workload, options.device
        self.renderer = open_model(PolicySettings(model=str(options.model)))[0]
        self.tasks = {task.prompt: task for task in workload.build_tasks()}
        self.sync_end_times: list[float] = []
        self.sampling_end_times: list[float] = []
        self.reward_end_times: list[float] = []
        self.last_batch: dict[str, list[list[Any]]] = {}

    def sample_episodes(self, prompts: Sequence[str], trainer: Any) -> dict[str, list[list[Any]]]:
        """Sample each attempt of all episodes in one engine call, as TRL's own tool loop does."""
        from vllm import SamplingParams

        self.sync_end_times.append(read_clock(self._device))
        tasks = [self.tasks[prompt] for prompt in prompts]
        lengths = [task.extra["lengths"][index % self._workload.group_size] for index, task in enumerate(tasks)]
        prompt_ids = [self.renderer.render_prompt(task.build_prompt_messages("")).tolist() for task in tasks]
        feedback = self.renderer.render_continuation(np.zeros(1, np.int32), [FEEDBACK]).tolist()
        batch = {name: [list[Any]() for _ in tasks] for name in ("completion_ids", "logprobs", "env_mask")}
        for attempt, limits in enumerate(zip(*lengths, strict=True)):
            suffix = feedback if attempt < self._workload.attempts - 1 else []
            contexts = map(list.__add__, prompt_ids, batch["completion_ids"])
            results = trainer.vllm_generation.llm.generate(
                [{"prompt_token_ids": context} for context in contexts],
                [SamplingParams(max_tokens=limit, ignore_eos=True, logprobs=0, detokenize=False) for limit in limits],
                use_tqdm=False,
            )
            for result, tokens, logprobs, mask in zip(results, *batch.values(), strict=True):
                [output] = result.outputs
                tokens += [*output.token_ids, *suffix]
                logprobs += [top[token].logprob for token, top in zip(output.token_ids, output.logprobs, strict=True)]
                logprobs += [0.0] * len(suffix)
                mask += [1] * len(output.token_ids) + [0] * len(suffix)
        self.last_batch = batch | {"prompt_ids": prompt_ids}
        self.sampling_end_times.append(read_clock(self._device))
        return self.last_batch

    def compute_rewards(self, completions: Sequence[str], **_: Any) -> list[float]:
        self.reward_end_times.append(read_clock(self._device))
        return [random.random() for _ in completions]


def measure_colocated(
    options: Options, model: Any, optimizer: Any, workload: Workload, micro_batch_tokens: int
) -> tuple[Measurement, dict[str, list[list[Any]]]]:
    """Train with the most rows that fit in `micro_batch_tokens`. Return the measurement and the last step's batch."""
    max_completion_tokens, episode_count = max(workload.list_completion_tokens()), workload.episode_count
    max_rows = max(1, micro_batch_tokens // (PROMPT_TOKENS + max_completion_tokens))
    row_count = max(count for count in range(1, max_rows + 1) if episode_count % count == 0)
    for name in "RANK", "LOCAL_RANK", "WORLD_SIZE":  # Each trainer sets them for vLLM, so the next one would use DDP.
        os.environ.pop(name, None)
    config = build_config(
        options.directory / "trl",
        options.device,
        episode_count=episode_count,
        micro_batch_size=row_count,
        max_steps=options.warmup_steps + options.steps,
        num_generations=workload.group_size,
        max_completion_length=max_completion_tokens,
        pad_to_multiple_of=None,  # Every step has the same shapes, so cuDNN's cache of graphs needs no padding.
        use_liger_kernel=options.liger and options.device == "cuda" and bool(find_spec("liger_kernel")),
        use_vllm=True,
        vllm_gpu_memory_utilization=_ENGINE_MEMORY_FRACTION,
        vllm_max_model_length=_MAX_CONTEXT,
        vllm_importance_sampling_correction=False,
    )
    rollouts, timer = Rollouts(options, workload), StepTimer(options.device)
    GRPOTrainer(
        model,
        rollouts.compute_rewards,
        config,
        Dataset.from_dict({"prompt": list(rollouts.tasks)}),
        processing_class=rollouts.renderer.tokenizer,
        callbacks=[timer],
        optimizers=(optimizer, None),
        rollout_func=rollouts.sample_episodes,
    ).train()

    steps, sampled_tokens = [], sum(map(sum, rollouts.last_batch["env_mask"]))
    for index in range(options.warmup_steps, config.max_steps):
        start, end = timer.end_times[index - 1 : index + 1]
        sync, sampling = compute_durations([start, rollouts.sync_end_times[index], rollouts.sampling_end_times[index]])
        steps.append(Step(end - start, sampling, end - rollouts.reward_end_times[index], sync, sampled_tokens))
    interval = timer.end_times[options.warmup_steps - 1], timer.end_times[-1]
    configuration = f"GRPOTrainer, colocated vLLM, {row_count} rows per micro-batch, Liger {config.use_liger_kernel}"
    return Measurement("trl", workload.name, steps, interval, configuration), rollouts.last_batch


def measure_tree(
    options: Options, learner: TreeLearner, colocated: Measurement, batch: dict[str, list[list[Any]]], token_budget: int
) -> Measurement:
    """Time `learner` on `batch`, and form a step from that and the sampling and sync of `colocated`."""
    end_times = []
    for _ in range(options.warmup_steps + options.steps):
        learner.train_step(batch, token_budget)
        end_times.append(read_clock(options.device))
    end_times, mean = end_times[options.warmup_steps - 1 :], compute_mean_step(colocated.steps)
    steps = [
        mean._replace(step_seconds=mean.sampling_seconds + seconds + mean.sync_seconds, learning_seconds=seconds)
        for seconds in compute_durations(end_times)
    ]
    configuration = (
        f"AsyncGRPOTrainer's learner plus the sampling and sync of trl, token_budget {token_budget}, {learner.kernel}"
    )
    return Measurement("trl-tree", colocated.workload, steps, (end_times[0], end_times[-1]), configuration)


def retry_out_of_memory[T](measure: Callable[[int], T], model: Any, micro_batch_tokens: int) -> T:
    """Return `measure(micro_batch_tokens)`, and halve that argument after each out-of-memory error."""
    while True:
        model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        try:
            return measure(micro_batch_tokens)
        except torch.OutOfMemoryError:
            print(f"TRL ran out of memory with {micro_batch_tokens} tokens per micro-batch", flush=True)
            if (micro_batch_tokens := micro_batch_tokens // 2) < _MAX_CONTEXT:
                raise


def run_worker(options: Options, report: Report) -> None:
    os.environ.update(ENVIRONMENT | {"TRL_EXPERIMENTAL_SILENCE": "1"} | os.environ)
    configure_engine(options.device)
    model = AutoModelForCausalLM.from_pretrained(str(options.model), dtype=torch.float32).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    retry = partial(retry_out_of_memory, model=model, micro_batch_tokens=options.trl_micro_batch_tokens)
    results = []
    for workload in select_workloads(options):
        results.append(retry(partial(measure_colocated, options, model, optimizer, workload)))
        report(results[-1][0])
    if "trl-tree" in options.sides:
        learner = TreeLearner(model, optimizer)
        for colocated, batch in results:
            report(retry(partial(measure_tree, options, learner, colocated, batch)))
