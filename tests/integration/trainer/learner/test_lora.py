import asyncio

import numpy as np
import pytest
import tiny
import torch
from learners import export_buckets, make_learner, make_random_samples, run_train_step
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

from rollout.model.loading import open_model
from rollout.policy.base import PolicySpec, make_policy
from rollout.settings import PolicySettings, SamplingSettings
from rollout.types import Request
from rollout.weight_transfer.buckets import BucketReceiver
from trainer.model_export import save_model

TOKENS = torch.arange(20, 40)[None]


def make_trained_learner(architecture="llama"):
    learner, samples = make_learner(architecture, lora_rank=4, learning_rate=3e-3), make_random_samples(0)
    for _ in range(2):
        run_train_step(learner, samples)
    return learner


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_saved_adapter_and_merged_model_reproduce_learner_logits(architecture, tiny_model, tmp_path):
    learner = make_trained_learner(architecture)
    save_model(learner, tiny.make_tokenizer(), PolicySettings(model=tiny_model, lora_rank=4), "model", tmp_path)
    if learner.model.supports_tree_attention:
        learner.model.module.set_attn_implementation("eager")
    expected = learner.model.module(TOKENS).logits
    assert (expected - tiny.make_model(architecture)(TOKENS).logits).abs().mean() > 0.005
    peft_model = PeftModel.from_pretrained(tiny.make_model(architecture), tmp_path / "adapter")
    for module in (peft_model, AutoModelForCausalLM.from_pretrained(tmp_path / "model")):
        module.set_attn_implementation("eager")
        torch.testing.assert_close(module(TOKENS).logits, expected, atol=2e-3, rtol=0)
    assert dict(learner.gather_policy_weights()).keys() == get_peft_model_state_dict(peft_model).keys()


def test_repeated_weight_syncs_send_only_adapter_and_preserve_base_weights(tiny_model):
    learner = make_trained_learner()
    settings = PolicySettings(model=tiny_model, backend="embedded", dtype="float32", lora_rank=4)
    prompt = np.arange(20, 40, dtype=np.int32)

    async def sync_and_generate():
        policy = make_policy(PolicySpec(settings, SamplingSettings(temperature=1), open_model(settings)[0]))
        for version in range(1, 101):
            await policy.update_weights(weights := BucketReceiver(version, export_buckets(learner, version)))
        assert weights.byte_count == sum(master.nbytes for master in learner.master_weights.values())
        return policy._model.module, await policy.generate(Request(prompt, 8, 0, "g"))

    policy_module, completion = asyncio.run(sync_and_generate())
    for module in (policy_module, learner.model.module):
        state = module.state_dict()
        base_state = {name.replace(".base_layer", ""): tensor for name, tensor in state.items() if "lora_" not in name}
        torch.testing.assert_close(base_state, dict(tiny.make_model().state_dict()), atol=0, rtol=0)
    learner.model.module.set_attn_implementation("eager")
    tokens = np.concatenate([prompt, completion.tokens])
    expected = tiny.compute_reference_logprobs(learner.model.module, tokens, np.arange(len(prompt), len(tokens)))
    np.testing.assert_allclose(completion.logprobs, expected.detach(), atol=1e-3)
