"""The behaviour of the private APIs of `transformers` that `transformers_internals.py` relies on."""

import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AttentionInterface, AutoModelForCausalLM, core_model_loading, modeling_utils

from rollout.model import transformers_internals as internals
from rollout.model.language_model import build_meta_model


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "lfm2"])
def test_find_decoder_layers_returns_every_layer_in_order(architecture):
    module = tiny.make_model(architecture)
    assert internals.find_decoder_layers(module) == list(module.model.layers)


def test_get_attention_implementation_returns_the_value_that_was_set():
    module = tiny.make_model()
    assert internals.get_attention_implementation(module.config) == "sdpa"
    module.set_attn_implementation("eager")
    assert internals.get_attention_implementation(module.config) == "eager"


def test_override_attention_implementation_applies_to_layers_and_is_undone_after_an_error():
    def raise_error(*_, **__):
        raise LookupError("overridden")

    AttentionInterface.register("raising", raise_error)
    module, tokens = tiny.make_model(), torch.tensor([[1, 2]])
    expected = module(tokens).logits
    with (
        pytest.raises(LookupError, match="overridden"),
        internals.override_attention_implementation(module.config, "raising"),
    ):
        module(tokens)
    assert torch.equal(module(tokens).logits, expected)


@pytest.mark.parametrize(("architecture", "is_converted"), [("qwen3", False), ("qwen3_moe", True)])
def test_convert_to_checkpoint_layout_matches_save_pretrained(architecture, is_converted, tmp_path):
    module = tiny.make_model(architecture)
    module.save_pretrained(tmp_path)
    converted = internals.convert_to_checkpoint_layout(build_meta_model(module.config), dict(module.state_dict()))
    torch.testing.assert_close(converted, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)
    assert (converted.keys() != module.state_dict().keys()) == is_converted


def test_load_without_dispatch_leaves_each_tensor_on_its_device_and_restores_transformers(tmp_path):
    original = tiny.make_model("qwen3_moe").bfloat16()
    original.save_pretrained(tmp_path)
    functions = modeling_utils.accelerate_dispatch, core_model_loading._materialize_copy
    with internals.load_without_dispatch():
        device_map = {"": "cpu", "model.layers.0": "meta"}
        module = AutoModelForCausalLM.from_pretrained(
            tmp_path, dtype=torch.float32, device_map=device_map, use_kernels=False
        )
    assert functions == (modeling_utils.accelerate_dispatch, core_model_loading._materialize_copy)
    assert not any("forward" in vars(layer) for layer in module.modules())
    loaded = {name: tensor for name, tensor in module.state_dict().items() if not tensor.is_meta}
    expected = {name: tensor for name, tensor in original.float().state_dict().items() if ".layers.0." not in name}
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
