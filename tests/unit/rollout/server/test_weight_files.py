import asyncio
import os

import numpy as np
import pytest
import tiny
import torch
from fastapi import HTTPException
from safetensors.torch import save_file, save_model

from envs.errors import InputError
from rollout.model.state_dict import get_untied_state_dict
from rollout.policy.base import PolicySpec, make_policy
from rollout.preflight import build_episode_runner
from rollout.server.weight_files import read_weights
from rollout.settings import PolicySettings, RolloutSettings
from rollout.types import Request

NORM_WEIGHT_NAME = "model.norm.weight"


@pytest.fixture
def read_policy_weights(tiny_model, tmp_path):
    return lambda path, **policy: read_weights(path, [tmp_path], PolicySettings(model=tiny_model, **policy))


@pytest.mark.parametrize(
    "save_weights",
    [
        lambda model, directory: model.save_pretrained(directory, max_shard_size="100KB"),
        lambda model, directory: save_model(model, directory / "head.safetensors"),
        lambda model, directory: save_file(
            {name: tensor.clone() for name, tensor in model.state_dict().items()}, directory / "both.safetensors"
        ),
    ],
    ids=["shards", "only the head", "both names"],
)
def test_read_weights_accepts_tied_head_under_any_name(read_policy_weights, tmp_path, save_weights):
    save_weights(model := tiny.make_model(seed=1), tmp_path)
    torch.testing.assert_close(read_policy_weights(tmp_path), get_untied_state_dict(model), atol=0, rtol=0)


def test_read_weights_accepts_experts_in_state_dict_format(tmp_path):
    (model := tiny.make_model("qwen3_moe")).save_pretrained(tmp_path, save_original_format=False)
    actual = read_weights(tmp_path, [tmp_path], PolicySettings(model=str(tmp_path)))
    torch.testing.assert_close(actual, get_untied_state_dict(model), atol=0, rtol=0)


def test_policy_samples_from_adapter_saved_by_peft(read_policy_weights, tiny_model, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    (adapted := get_peft_model(tiny.make_model(), config)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="lora_alpha of 8"):
        read_policy_weights(tmp_path, lora_rank=4, lora_alpha=8)
    settings = RolloutSettings(policy={"model": tiny_model, "backend": "embedded", "dtype": "float32", "lora_rank": 4})

    async def sample_completion():
        policy = make_policy(PolicySpec(settings.policy, settings.sampling, build_episode_runner(settings).renderer))
        await policy.update_weights(tiny.make_weight_receiver(read_policy_weights(tmp_path, lora_rank=4), 1))
        return await policy.generate(Request(np.array([1, 2], np.int32), 4, 0, "group"))

    completion = asyncio.run(sample_completion())
    expected = tiny.compute_reference_logprobs(
        adapted, [1, 2, *completion.tokens], 2 + np.arange(len(completion.tokens)), 0.7
    )
    np.testing.assert_allclose(completion.logprobs, expected.detach(), atol=1e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({NORM_WEIGHT_NAME: None}, f"missing tensor {NORM_WEIGHT_NAME}"),
        ({"model.layers.2.input_layernorm.weight": torch.ones(64)}, "has no tensor 'model.layers.2"),
        ({NORM_WEIGHT_NAME: torch.ones(3)}, "must have the shape"),
        ({NORM_WEIGHT_NAME: torch.ones(64, dtype=torch.int8)}, "must have a float dtype"),
        ({"lm_head.weight": torch.ones(tiny.VOCAB_SIZE, 64)}, "is tied to"),
    ],
)
def test_read_weights_rejects_mismatched_tensors(read_policy_weights, tmp_path, change, cause):
    state = get_untied_state_dict(tiny.make_model()) | change
    save_file({name: tensor for name, tensor in state.items() if tensor is not None}, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=cause):
        read_policy_weights(tmp_path)


def test_read_weights_rejects_unreadable_files(read_policy_weights, tmp_path):
    tiny.make_model().save_pretrained(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 100_000)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name in (".", "config.json", "pipe", "loop", "absent", "\0", "long" * 100):
        with pytest.raises(InputError):
            read_policy_weights(tmp_path / name)


def test_read_weights_rejects_paths_outside_allowed_directories(read_policy_weights, tiny_model, tmp_path):
    (tmp_path / "directory").symlink_to(tiny_model)
    (tmp_path / "shard.safetensors").symlink_to(f"{tiny_model}/model.safetensors")
    for name in (".", "directory", "shard.safetensors", os.path.relpath(tiny_model, tmp_path), f"{tmp_path}-absent"):
        with pytest.raises(HTTPException, match="403"):
            read_policy_weights(tmp_path / name)
