"""The activations that soft caps, sinks and recurrent mixers save for the backward pass on a token tree."""

import pytest
import tiny
import torch

from rollout.model import mixers, tree_attention
from rollout.model.language_model import LanguageModel
from rollout.model.token_tree import TokenTree


def make_tree(prompt_length, completion_count, completion_length):
    tree = TokenTree()
    for token in range(completion_count):
        tree.add_tokens([300] * prompt_length + [token] * completion_length)
    return tree


def measure_saved_bytes(model, tree):
    """Return the size of the distinct tensors, other than parameters, that autograd saves for `tree`."""
    storages = {}

    def record_tensor(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda _: None):
        model.forward_tree(tree)
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.module.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in parameters)


@pytest.mark.parametrize("architecture", ["gemma2", "gpt_oss"])
def test_saved_activations_with_soft_cap_or_sinks_are_linear_in_length(architecture, monkeypatch):
    monkeypatch.setattr(tree_attention, "_SHORT_CONTEXT", 64)
    model = LanguageModel(tiny.make_model(architecture))
    short, long = (measure_saved_bytes(model, make_tree(length, 2, 8)) for length in (128, 512))
    assert short < long <= 4 * short


@pytest.mark.parametrize("uses_paths", [False, True])
def test_saved_activations_of_mixers_are_linear_in_node_count(uses_paths, monkeypatch):
    monkeypatch.setattr(mixers, "MIN_BATCH_TOKENS", 1)
    if uses_paths:
        monkeypatch.setattr(mixers, "_KERNEL_MIXERS", set())
    model = LanguageModel(tiny.make_model("lfm2"))
    small, large = (measure_saved_bytes(model, make_tree(size, size, 1)) for size in (16, 64))
    assert small < large <= 5 * small  # The total length of the paths grows by a factor of 15.


def test_saved_activations_of_delta_rule_are_linear_in_node_count():
    model = LanguageModel(tiny.make_model("qwen3_5_text"))
    small, large = (measure_saved_bytes(model, make_tree(16 * size, size, 1)) for size in (8, 32))
    assert small < large <= 5 * small


def test_delta_network_computes_a_shared_prompt_once():
    model, token_counts = LanguageModel(tiny.make_model("qwen3_5_text")), []
    for module in (model.module.model.layers[0].linear_attn.out_proj, model.module.model.layers[0].mlp):
        module.register_forward_hook(lambda _, __, output: token_counts.append(output.shape[:-1].numel()))
    with torch.no_grad():
        model.forward_tree(make_tree(215, 8, 31))  # A completion's last token is not an input.
    assert token_counts == [215 + 8 * 31] * 2
