"""The `vllm` extra as GPU users install it. Its engine needs CUDA, so a mock with its signatures receives the calls."""

import asyncio
import inspect
import re
from importlib.metadata import version
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest
import tiny
import torch
from doc_examples import ROOT
from processes import ROLLOUT, read_records, run_process
from run_assertions import format_flags, make_training_options

from rollout.model.loading import open_model
from rollout.policy.base import PolicySpec
from rollout.policy.vllm import ENVIRONMENT, VllmPolicy
from rollout.policy.vllm_internals import LOGPROBS_KEY
from rollout.settings import PolicySettings, SamplingSettings
from rollout.types import Request

pytestmark = pytest.mark.vllm_latest


@pytest.fixture(autouse=True)
def set_vllm_environment(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def test_extra_installs_pinned_vllm():
    [pinned] = re.findall("^vllm==(.*)", (ROOT / "requirements/constraints.txt").read_text(), re.M)
    assert version("vllm") == pinned


@pytest.mark.parametrize("lora_rank", [None, 8])
@pytest.mark.parametrize("gpu_fraction", [0.3, 1])
def test_policy_calls_match_engine_signatures(lora_rank, gpu_fraction, tiny_model, monkeypatch):
    from vllm import AsyncLLMEngine
    from vllm.outputs import CompletionOutput, RequestOutput

    async def generate(*_, **__):
        output = CompletionOutput(0, "", [7], -0.5, [], finish_reason="stop")
        fields = {"num_cached_tokens": 1, "kv_transfer_params": {LOGPROBS_KEY: np.float32(-0.5).tobytes()}}
        yield RequestOutput("0", None, [1, 2], None, [output], finished=True, **fields)

    engine, engine_arguments = create_autospec(AsyncLLMEngine, instance=True), []
    engine.generate.side_effect = generate
    assert isinstance(AsyncLLMEngine.errored, property)
    engine.errored = False
    inspect.signature(AsyncLLMEngine.from_engine_args).bind("arguments", usage_context=None)
    monkeypatch.setattr(
        AsyncLLMEngine, "from_engine_args", lambda arguments, **_: engine_arguments.append(arguments) or engine
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30))
    settings = PolicySettings(model=tiny_model, backend="vllm", dtype="bfloat16", lora_rank=lora_rank, max_context=1024)
    settings.vllm["enable_sleep_mode"] = gpu_fraction < 1
    policy = VllmPolicy(PolicySpec(settings, SamplingSettings(), open_model(settings)[0], "cuda", gpu_fraction))
    weights = tiny.make_weight_receiver({name: torch.zeros(shape) for name, shape in policy._loader._shapes.items()}, 1)

    async def update_and_generate():
        await policy.update_weights(weights)
        completion = await policy.generate(Request(np.int32([1, 2]), 4, 0, "group"))
        await policy.set_paused(True)
        await policy.set_paused(False)
        await policy.close()
        return completion

    completion = asyncio.run(update_and_generate())
    assert (completion.tokens.tolist(), completion.logprobs.tolist(), completion.first_version) == ([7], [-0.5], 1)
    engine_arguments[0].enable_sleep_mode = False  # It is rejected without a GPU.
    assert engine_arguments[0].create_model_config().logprobs_mode == "processed_logprobs"
    calls = engine.pause_generation, engine.resume_generation, engine.release_kv_cache_memory, engine.wake_up
    assert [call.await_count for call in calls] == ([2, 1, 1, 1] if gpu_fraction < 1 else [2, 2, 0, 0])


def test_train_runs_on_the_libraries_that_vllm_pins(tiny_model, tiny_tasks, tmp_path):
    run_process(
        ROLLOUT, "train", *format_flags(make_training_options(tiny_model, tiny_tasks, steps=2)), "--out", tmp_path
    )
    steps = read_records(tmp_path / "metrics.jsonl")
    assert [step["policy_version"] for step in steps] == [1, 2]
    assert max(step["logprob_gap"] for step in steps) < 1e-3
