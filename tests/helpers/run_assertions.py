"""Options for training runs of the tiny model, and assertions on the finished runs."""

import io
import itertools
import json
from statistics import mean

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import tiny
import torch
from learners import make_learner, run_train_step

from envs.quant_desk import score_completion
from envs.support.storage import list_directory, resolve_location
from rollout.dump.reader import list_shards, read_rows
from trainer.advantages import compute_grpo_advantages
from trainer.data.samples import TrainingSample
from trainer.data.task_sampler import iterate_shuffled_tasks


def make_training_options(model, tasks, steps, **trainer):
    return {
        "steps": steps,
        "group_size": 8,
        "env": {"tasks": str(tasks), "system_prompt": "", "attempts": 3},
        "policy": {"model": model, "backend": "embedded", "dtype": "float32"},
        "sampling": {"max_tokens": 1, "temperature": 1},
        "trainer": {"learning_rate": 2e-4, "groups_per_step": 3, "focus": False} | trainer,
    }


def format_flags(options, prefix="--"):
    for name, value in options.items():
        yield from format_flags(value, f"{prefix}{name}.") if isinstance(value, dict) else [f"{prefix}{name}={value}"]


def assert_run_is_consistent(out, settings):
    """Assert that the task order, metrics, dump and weights of the run in `out` are consistent with one another."""
    run_directory = resolve_location(out)
    steps = [json.loads(line) for line in (run_directory / "metrics.jsonl").read_bytes().splitlines()]
    assert [step["step"] for step in steps] == list(range(1, settings.steps + 1))
    assert max(step["staleness"] for step in steps) <= (settings.trainer.max_staleness or 0)
    assert not (run_directory / "failures.jsonl").exists()
    rows, group_size = list(read_rows(run_directory)), settings.group_size
    session_ids = [f"session_{n:06d}" for n in range(settings.steps * settings.trainer.groups_per_step * group_size)]
    assert [row["metadata"]["session_id"] for row in rows] == session_ids
    assert [path.name for path in list_directory(run_directory / "traces")] == [f"{name}.jsonl" for name in session_ids]
    shuffled_tasks = iterate_shuffled_tasks(settings.env.load_tasks(), settings.seed, (0, -1))
    for row, task in zip(rows, (task for _, task in shuffled_tasks for _ in range(group_size)), strict=False):
        rewards = [score_completion(task, message["content"]) for message in row["messages"][1::2]]
        assert (row["metadata"]["task_id"], row["metadata"]["reward"]) == (task.task_id, max(rewards))
    _assert_dump_reproduces_weights(run_directory, settings, steps, rows)


def _assert_dump_reproduces_weights(run_directory, settings, steps, rows):
    """Assert that a new learner that is trained on the dump has the metrics `steps`, and ends at `model/`."""
    learner = make_learner(**settings.trainer.model_dump(exclude={"ranks"}))
    batches = itertools.batched(rows, settings.trainer.groups_per_step * settings.group_size)
    for step, batch, shard in zip(steps, batches, list_shards(run_directory, "tokens").values(), strict=True):
        rewards = [row["metadata"]["step_rewards"] for row in batch]
        assert mean(map(max, rewards)) == pytest.approx(step["reward"])
        samples = list(_build_samples(pq.read_table(io.BytesIO(shard.read_bytes())).to_pylist(), rewards, settings))
        if any(sample.advantages.any() for sample in samples):
            assert run_train_step(learner, samples)["grad_norm"] == pytest.approx(step["grad_norm"], rel=0.02)
    saved_state = safetensors.torch.load((run_directory / "model/model.safetensors").read_bytes())
    saved, initial = (
        torch.cat([state[name].flatten() for name in learner.master_weights])
        for state in (saved_state, tiny.make_model().state_dict())
    )
    assert (torch.cat(list(learner.master_weights.values())) - saved).norm() < 0.002 * (saved - initial).norm()


def _build_samples(episodes, rewards, settings):
    """Yield a sample for each attempt in `episodes`, given their `rewards`. Each attempt is one token."""
    groups = itertools.batched(range(len(rewards)), settings.group_size)
    for group, attempt in itertools.product(groups, range(settings.env.attempts)):
        group_indices = [index for index in group if len(rewards[index]) > attempt]
        advantages = compute_grpo_advantages([rewards[index][attempt] for index in group_indices])
        for index, advantage in zip(group_indices, advantages, strict=True):
            episode = episodes[index]
            positions = np.flatnonzero(episode["mask"])[[attempt]]
            logprobs = np.float32(episode["logprobs"])[positions]
            yield TrainingSample.from_positions(np.int32(episode["token_ids"]), positions, logprobs, advantage)
