"""A quantized checkpoint is accepted only for sampling on vLLM."""

import asyncio
import importlib.util
import json
import sys
from unittest.mock import MagicMock

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from envs.errors import InputError
from rollout.model.language_model import LanguageModel
from rollout.policy import vllm
from rollout.policy.base import PolicySpec
from rollout.preflight import build_episode_runner
from rollout.settings import PolicySettings, RolloutSettings, SamplingSettings
from trainer.loop import train
from trainer.settings import TrainSettings


def save_quantized(directory, method="fp8"):
    tiny.save_model(directory)
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": method}}))
    return str(directory)


def set_vllm_installed(monkeypatch, *, is_installed):
    find_spec = importlib.util.find_spec
    spec = MagicMock() if is_installed else None
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: spec if name == "vllm" else find_spec(name, *rest)
    )


@pytest.mark.parametrize("method", ["fp8", "mxfp4", "gptq", "awq", "bitsandbytes", "compressed-tensors"])
def test_train_rejects_quantized_model_before_creating_run_directory(method, tmp_path, tiny_tasks, monkeypatch):
    set_vllm_installed(monkeypatch, is_installed=True)
    policy = {"model": save_quantized(tmp_path / "base", method), "backend": "vllm"}
    with pytest.raises(InputError, match=rf"is quantized \({method}\), but training requires unquantized weights"):
        train(TrainSettings(policy=policy, env={"tasks": tiny_tasks}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("backend", "is_installed", "is_accepted"),
    [("vllm", True, True), ("auto", True, True), ("auto", False, False), ("embedded", True, False)],
)
def test_sampling_from_quantized_model_requires_vllm(backend, is_installed, is_accepted, tmp_path, monkeypatch):
    set_vllm_installed(monkeypatch, is_installed=is_installed)
    settings = RolloutSettings(policy={"model": save_quantized(tmp_path), "backend": backend})
    if is_accepted:
        assert build_episode_runner(settings).max_context == tiny.SIZES["max_position_embeddings"]
    else:
        with pytest.raises(InputError, match="the embedded engine requires unquantized weights"):
            build_episode_runner(settings)


@pytest.mark.parametrize(("dtype", "name"), [(torch.float8_e4m3fn, "F8_E4M3"), (torch.int8, "I8")])
def test_quantized_weights_without_a_config_entry_are_not_loaded(dtype, name, tmp_path):
    directory, key = tiny.save_model(tmp_path), "model.layers.1.mlp.up_proj.weight"
    state = load_file(tmp_path / "model.safetensors", backend="pread")
    save_file(state | {key: state[key].to(dtype), f"{key}_scale": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=rf"is quantized \({name} weights\)"):
        LanguageModel.from_pretrained(directory, torch.float32, "cpu")


def test_full_update_of_a_quantized_replica_is_rejected(tmp_path, monkeypatch):
    vllm_module = MagicMock()
    for name in ("vllm", "vllm.usage.usage_lib"):
        monkeypatch.setitem(sys.modules, name, vllm_module)
    monkeypatch.setattr(vllm, "ENVIRONMENT", {})
    policy = vllm.VllmPolicy(PolicySpec(PolicySettings(model=save_quantized(tmp_path)), SamplingSettings(), None))
    with pytest.raises(InputError, match="a full weight update requires unquantized weights"):
        asyncio.run(policy.update_weights(tiny.make_weight_receiver(tiny.make_model().state_dict(), 1)))
    assert policy.version == 0
    assert not vllm_module.AsyncLLMEngine.from_engine_args.return_value.mock_calls
