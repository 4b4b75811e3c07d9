"""A direct weight transfer by CUDA IPC, from this process to a vLLM engine on the same GPU."""

import asyncio

import numpy as np
import pytest
import tiny
import torch
from weight_streams import SHARED_DEVICE, make_streamer, stream_to_policy

from rollout.model.loading import open_model
from rollout.model.state_dict import get_untied_state_dict
from rollout.policy.base import PolicySpec, make_policy
from rollout.settings import PolicySettings, SamplingSettings
from rollout.types import Request
from rollout.weight_transfer.base import ReplicaLocation

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.vllm,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


def test_engine_samples_from_each_version_sent_by_cuda_ipc(tmp_path, monkeypatch):
    model, state = tiny.save_model(tmp_path / "model", head_dim=64), {}
    streamer = make_streamer(state.items, model, tmp_path, monkeypatch, "cuda")
    engine_arguments = tiny.SMALL_GPU_CACHE | {"enforce_eager": True, "max_num_seqs": 4}
    settings = PolicySettings(model=model, backend="vllm", dtype="bfloat16", max_context=256, vllm=engine_arguments)
    prompt = np.arange(20, 60, dtype=np.int32)

    async def measure_logprob_diff(policy, seed, location=None):
        module = tiny.make_model(seed=seed, head_dim=64)
        state.update(
            {name: tensor.to("cuda", torch.bfloat16) for name, tensor in get_untied_state_dict(module).items()}
        )
        await stream_to_policy(streamer, policy, location)
        completion = await policy.generate(Request(prompt, 16, seed, "group"))
        tokens = np.concatenate([prompt, completion.tokens])
        expected = tiny.compute_reference_logprobs(module, tokens, np.arange(len(prompt), len(tokens)))
        return np.abs(completion.logprobs - expected.detach().numpy()).mean()

    async def measure_versions():
        policy = make_policy(PolicySpec(settings, SamplingSettings(temperature=1), open_model(settings)[0], "cuda"))
        try:
            first_diff = await measure_logprob_diff(policy, 1, ReplicaLocation(SHARED_DEVICE, 1))
            return first_diff, await measure_logprob_diff(policy, 2)
        finally:
            await policy.close()

    assert max(asyncio.run(measure_versions())) < 0.1
