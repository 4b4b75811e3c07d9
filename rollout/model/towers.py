"""Multimodal checkpoints, of which only the language model is sampled and trained.

The model keeps the checkpoint's class, so that its tensors have the names that vLLM and peft expect.
"""

from typing import Any

import transformers


def has_towers(config: Any) -> bool:
    """Return whether `config` describes a decoder-only language model with vision or audio encoders."""
    if config.get_text_config() is config or config.is_encoder_decoder:
        return False
    return type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def select_auto_class(config: Any) -> Any:
    """Return the auto class for `config`. `AutoModelForCausalLM` renames some multimodal models, and lacks others."""
    return transformers.AutoModelForImageTextToText if has_towers(config) else transformers.AutoModelForCausalLM


def get_decoder(module: Any) -> Any:
    """Return the text model without its output head. For Llama 4, `module.get_decoder` returns a model with one."""
    decoder = module.get_decoder()
    has_head = decoder is module or isinstance(decoder, transformers.GenerationMixin)
    return getattr(decoder, "model", decoder) if has_head else decoder


def remove_towers(module: Any) -> Any:
    """Remove the encoders and projectors from `module`, and return it. Only the decoder and the output head remain."""
    if has_towers(module.config):
        _remove_other_members(module, {get_decoder(module), module.get_output_embeddings()})
    return module


def is_tower_tensor(module: Any, name: str) -> bool:
    """Return whether `name`, from a state dict or a peft file, lies in a submodule that `remove_towers` removed."""
    parent = module
    for part in name.removeprefix("base_model.model.").split(".")[:-1][:2]:
        if (parent := getattr(parent, part, False)) is None:
            return has_towers(module.config)
    return False


def _remove_other_members(parent: Any, kept_modules: set[Any]) -> None:
    for name, _ in list(parent.named_parameters(recurse=False)):
        setattr(parent, name, None)
    for name, child in list(parent.named_children()):
        if kept_modules.isdisjoint(child.modules()):
            setattr(parent, name, None)
        elif child not in kept_modules:
            _remove_other_members(child, kept_modules)
