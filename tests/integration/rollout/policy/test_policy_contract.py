"""The contract that every `TokenPolicy` must satisfy."""

import asyncio
from dataclasses import dataclass

import numpy as np
import pytest
import tiny
import torch
from weight_streams import SEPARATE_DEVICE, SHARED_DEVICE, make_streamer, stream_to_policy

from envs.errors import InputError
from rollout.model.loading import open_model
from rollout.model.state_dict import get_untied_state_dict
from rollout.policy.base import ChatPolicy, PolicySpec, TokenPolicy, make_policy
from rollout.settings import PolicySettings, SamplingSettings
from rollout.types import Request
from rollout.weight_transfer.base import ReplicaLocation, WeightMismatchError

TEMPERATURE = 0.7
STOP_TOKENS = [258, 7, 8, 9, 10, 11]
PROMPT = np.arange(20, 300, dtype=np.int32)  # Longer than one of vLLM's cache blocks.
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SAMPLERS = [
    "embedded",
    pytest.param("embedded cuda", marks=[pytest.mark.gpu, needs_gpu]),
    pytest.param("vllm", marks=pytest.mark.vllm),
    pytest.param("vllm cuda", marks=[pytest.mark.gpu, needs_gpu, pytest.mark.vllm]),
    pytest.param("vllm 2", marks=pytest.mark.vllm),
]
on_every_backend = pytest.mark.parametrize("harness", [*SAMPLERS, "scripted"], indirect=True, scope="module")


class StateDictReceiver:
    """A transport that has only the members of `WeightReceiver`, and no buckets."""

    byte_count = 0

    def __init__(self, version, state):
        self.version = version
        self.receive_tensors = lambda expected: {name: state[name] for name in expected}


@dataclass
class Harness:
    policy: TokenPolicy
    runner: asyncio.Runner
    has_model: bool

    def generate(self, *requests):
        async def generate_all():
            return await asyncio.gather(*map(self.policy.generate, requests))

        return self.runner.run(generate_all())

    def make_next_weights(self, module):
        return tiny.make_weight_receiver(module.state_dict(), self.policy.version + 1)

    def update_weights(self, module):
        self.runner.run(self.policy.update_weights(self.make_next_weights(module)))

    def compute_logprob_diff(self, module, request, completion):
        """Return the mean absolute difference from the log-probabilities of `module`, or from 0 if scripted."""
        tokens = np.concatenate([request.tokens, completion.tokens])
        positions = np.arange(len(request.tokens), len(tokens))
        with torch.no_grad():
            expected = tiny.compute_reference_logprobs(module, tokens, positions, TEMPERATURE).numpy()
        return np.abs(completion.logprobs - expected * self.has_model).mean()


@pytest.fixture(scope="module")
def harness(request, tmp_path_factory, forked_workers):
    backend, _, variant = request.param.partition(" ")
    directory = tmp_path_factory.mktemp("model")
    tiny.save_model(directory)
    # None of these sampling defaults may apply.
    (directory / "generation_config.json").write_text(
        f'{{"do_sample": true, "top_k": 2, "repetition_penalty": 2.0, "eos_token_id": {STOP_TOKENS}}}'
    )
    settings = PolicySettings(
        model=str(directory),
        backend=backend,
        max_context=1024,
        tensor_parallel_size=2 if variant == "2" else 1,
        vllm={"max_num_seqs": 16} | (tiny.SMALL_GPU_CACHE if variant == "cuda" else {}),
        replies=["one reply", "another which is somewhat longer", "a third"],
        delay=0.05,
    )
    device = "cuda" if variant == "cuda" or (backend == "vllm" and torch.cuda.is_available()) else "cpu"
    spec = PolicySpec(settings, SamplingSettings(temperature=TEMPERATURE), open_model(settings)[0], device)

    async def create_policy():
        return make_policy(spec)

    with asyncio.Runner() as runner:
        policy = runner.run(create_policy())
        yield Harness(policy, runner, has_model=backend != "scripted")
        runner.run(policy.close())


def make_requests(count, max_tokens=24, group="g"):
    return [Request(PROMPT, max_tokens, seed, group) for seed in range(count)]


@on_every_backend
class TestTokenPolicy:
    def test_backend_implements_only_the_token_protocol(self, harness):
        assert isinstance(harness.policy, TokenPolicy)
        assert not isinstance(harness.policy, ChatPolicy)

    def test_logprobs_match_model_at_configured_temperature(self, harness):
        assert harness.policy.version == 0
        for request, completion in zip(requests := make_requests(6), harness.generate(*requests), strict=True):
            assert (completion.tokens.dtype, completion.logprobs.dtype) == (np.int32, np.float32)
            assert harness.compute_logprob_diff(tiny.make_model(), request, completion) < 0.05

    def test_completion_ends_at_any_stop_token_or_max_tokens(self, harness):
        completions = harness.generate(*make_requests(48))
        for completion in completions:
            assert len(completion.tokens) == len(completion.logprobs) <= 24
            assert not set(completion.tokens[:-1]) & set(STOP_TOKENS)
            assert completion.tokens[-1] in STOP_TOKENS or len(completion.tokens) == 24
        last_tokens = {completion.tokens[-1] for completion in completions}
        assert last_tokens - set(STOP_TOKENS)
        assert len(last_tokens & set(STOP_TOKENS)) >= 1 + harness.has_model

    def test_generate_completes_all_prompts_that_exceed_one_forward_pass(self, harness):
        requests = [Request(np.roll(np.tile(PROMPT, 3), seed), 2, seed, f"g{seed}") for seed in range(12)]
        completions = harness.generate(*requests)
        diffs = [
            harness.compute_logprob_diff(tiny.make_model(), *pair) for pair in zip(requests, completions, strict=True)
        ]
        assert np.mean(diffs) < 0.05

    def test_completion_is_determined_by_seed(self, harness):
        first, repeated, other = (harness.generate(make_requests(2, 8)[seed])[0].tokens.tolist() for seed in (0, 0, 1))
        assert first == repeated != other

    def test_second_turn_logprobs_match_model_on_full_context(self, harness):
        [first] = harness.generate(*make_requests(1))
        context = np.concatenate([PROMPT, first.tokens, PROMPT[:9]])
        request = Request(context, 16, 5, "g", first.first_version)
        assert harness.compute_logprob_diff(tiny.make_model(), request, *harness.generate(request)) < 0.05

    def test_repeated_prompt_after_update_does_not_use_stale_cache(self, harness):
        [request] = make_requests(1)
        harness.generate(request)
        harness.update_weights(module := tiny.make_model(seed=1))
        [completion] = harness.generate(request)
        assert completion.first_version == completion.last_version == harness.policy.version > 0
        assert harness.compute_logprob_diff(module, request, completion) < 0.05

    def test_update_weights_accepts_any_weight_receiver(self, harness):
        module, version = tiny.make_model(seed=3), harness.policy.version + 1
        harness.runner.run(harness.policy.update_weights(StateDictReceiver(version, module.state_dict())))
        [request] = make_requests(1)
        [completion] = harness.generate(request)
        assert completion.first_version == harness.policy.version == version
        assert harness.compute_logprob_diff(module, request, completion) < 0.05

    def test_update_of_only_tied_embedding_changes_output_head(self, harness):
        harness.update_weights(module := tiny.make_model())
        module.lm_head.weight.data[:20] *= 3  # These rows are not in the prompt.
        harness.update_weights(module)
        for request, completion in zip(requests := make_requests(4), harness.generate(*requests), strict=True):
            assert harness.compute_logprob_diff(module, request, completion) < 0.05

    def test_requests_in_flight_continue_across_update(self, harness):
        old_version, weights = harness.policy.version, harness.make_next_weights(tiny.make_model())

        async def main():
            running = asyncio.gather(*map(harness.policy.generate, make_requests(48, max_tokens=200)))
            await asyncio.sleep(0.01)
            await harness.policy.update_weights(weights)
            return await running

        versions = {(completion.first_version, completion.last_version) for completion in harness.runner.run(main())}
        assert (old_version, old_version + 1) in versions
        assert versions <= {(old_version, old_version), (old_version, old_version + 1)}

    def test_cancelled_request_does_not_affect_other_requests(self, harness):
        async def main():
            cancelled, remaining = (
                asyncio.create_task(harness.policy.generate(request)) for request in make_requests(2)
            )
            await asyncio.sleep(0.001)
            cancelled.cancel()
            return await remaining

        assert harness.compute_logprob_diff(tiny.make_model(), make_requests(2)[1], harness.runner.run(main())) < 0.05

    def test_corrupt_or_incomplete_weights_are_rejected_without_effect(self, harness):
        old_version, weights = harness.policy.version, harness.make_next_weights(tiny.make_model(seed=2))
        weights.buckets[0].chunks[-2].data[0] ^= 1
        with pytest.raises(WeightMismatchError, match="checksum"):
            harness.runner.run(harness.policy.update_weights(weights))
        if harness.has_model:
            state = tiny.make_model(seed=2).state_dict()
            del state["model.norm.weight"]
            with pytest.raises(InputError, match=r"lack model\.norm\.weight"):
                harness.runner.run(harness.policy.update_weights(tiny.make_weight_receiver(state, old_version + 1)))
        assert harness.policy.version == old_version
        assert (
            harness.compute_logprob_diff(tiny.make_model(), *make_requests(1), *harness.generate(*make_requests(1)))
            < 0.05
        )


@pytest.mark.parametrize("harness", SAMPLERS[2:], indirect=True, scope="module")
def test_vllm_samples_from_streamed_weights(harness, tiny_model, tmp_path, monkeypatch):
    spec, state = harness.policy._spec, {}
    streamer = make_streamer(state.items, tiny_model, tmp_path, monkeypatch, spec.device)
    # NCCL needs a GPU for each process.
    for seed, device_id in enumerate([SHARED_DEVICE, None, *[SEPARATE_DEVICE, None] * (spec.device == "cpu")], 4):
        module = tiny.make_model(seed=seed)
        state.update(get_untied_state_dict(module))
        location = device_id and ReplicaLocation(device_id, spec.settings.tensor_parallel_size)
        weights = harness.runner.run(stream_to_policy(streamer, harness.policy, location))
        [completion] = harness.generate(request := make_requests(1)[0])
        assert completion.first_version == weights.version
        assert weights.byte_count == sum(tensor.nbytes for tensor in state.values())
        assert harness.compute_logprob_diff(module, request, completion) < 0.05
    harness.update_weights(tiny.make_model())
