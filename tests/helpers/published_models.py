"""Tiny random models in the layouts of published checkpoints: their config nesting, tensor names and chat templates."""

import importlib.util
import json
import re
from pathlib import Path
from typing import NamedTuple

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file


class Layout(NamedTuple):
    architecture: str
    template: str
    """The name of a chat template that TRL ships."""
    config: dict
    renamings: tuple = ()
    """Substitutions from the names in the state dict of `architecture` to the published ones."""
    unused_names: tuple = ()
    """Published tensors that `transformers` does not load."""


_TEXT = {name: value for name, value in tiny.SIZES.items() if not name.endswith("token_id")} | {"vocab_size": 384}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
_INTERLEAVED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_LLAVA_RENAMINGS = (r"^model\.language_model", "language_model.model"), ("^lm_head", "language_model.lm_head")
_LLAVA_RENAMINGS += ((r"^model\.", ""),)
_QWEN3_5_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
_QWEN3_5_TEXT = _TEXT | tiny.ARCHITECTURES["qwen3_5_text"] | {"mtp_num_hidden_layers": 1}
_QWEN3_5_TEXT |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN3_5_TEXT["rope_parameters"] = _QWEN3_5_ROPE | {"mrope_section": [2, 1, 1]}
_QWEN3_5_EXPERTS = tiny.ARCHITECTURES["qwen3_moe"] | {"shared_expert_intermediate_size": 64}
_QWEN3_5_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 64}
_GEMMA4_TEXT = _TEXT | _INTERLEAVED | {"global_head_dim": 64, "final_logit_softcapping": 30.0}
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 1, "head_dim": 32, "position_embedding_size": 16}
_GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "head_dim": 64}
_GPT_OSS["max_position_embeddings"] = 131072
_LLAMA4 = {"num_local_experts": 2, "intermediate_size_mlp": 64, "attention_chunk_size": 32, "no_rope_layers": [1, 0]}

LAYOUTS = {
    "qwen3_5": Layout(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5_nothink",
        {"text_config": _QWEN3_5_TEXT | {"tie_word_embeddings": True}, "vision_config": _QWEN3_5_VISION}
        | {"tie_word_embeddings": True},
        unused_names=("mtp.fc.weight",),
    ),
    "qwen3_5_moe": Layout(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_nothink",
        {"text_config": _QWEN3_5_TEXT | _QWEN3_5_EXPERTS, "vision_config": _QWEN3_5_VISION},
        unused_names=("mtp.fc.weight",),
    ),
    # As E2B and E4B: per-layer embeddings, layers that reuse earlier keys and values, and an audio tower.
    "gemma4": Layout(
        "Gemma4ForConditionalGeneration",
        "gemma4",
        {
            "text_config": _GEMMA4_TEXT
            | {"num_hidden_layers": 4, "layer_types": _INTERLEAVED["layer_types"] * 2, "num_kv_shared_layers": 2}
            | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 384, "use_double_wide_mlp": True},
            "vision_config": _GEMMA4_VISION | {"use_clipped_linears": True},
            "audio_config": {"hidden_size": 32, "num_hidden_layers": 1, "output_proj_dims": 32},
        },
        unused_names=("model.language_model.layers.3.self_attn.k_proj.weight",),
    ),
    # As 26B-A4B: experts, and global layers whose keys are also their values.
    "gemma4_moe": Layout(
        "Gemma4ForConditionalGeneration",
        "gemma4",
        {
            "text_config": _GEMMA4_TEXT
            | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
            | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
            | {"use_bidirectional_attention": "vision"},
            "vision_config": _GEMMA4_VISION,
            "audio_config": None,
        },
    ),
    "gpt_oss": Layout("GptOssForCausalLM", "gptoss", _TEXT | _INTERLEAVED | _GPT_OSS),
    "gemma3": Layout(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        {"text_config": _TEXT | _INTERLEAVED, "vision_config": _VISION},
        (*_LLAVA_RENAMINGS, ("^vision_tower", "vision_tower.vision_model")),
    ),
    "mistral3": Layout(
        "Mistral3ForConditionalGeneration",
        "mistral_medium_3_5",
        {
            "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 32},
            "tie_word_embeddings": False,
        },
        _LLAVA_RENAMINGS,
    ),
    "llama4": Layout(
        "Llama4ForConditionalGeneration",
        "llama3_1",
        {
            "text_config": _TEXT | _LLAMA4,
            "vision_config": _VISION
            | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32, "image_size": 56},
        },
    ),
}
_CONTROL_TOKEN = re.compile(r"<\|[^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?INST]")


def make_tokenizer(name):
    """Return a tokenizer with the chat template of the layout `name`. Without TRL, as beside vLLM, it is ChatML."""
    if not (trl := importlib.util.find_spec("trl")):
        return tiny.make_tokenizer()
    template = Path(trl.origin).with_name("chat_templates").joinpath(f"{LAYOUTS[name].template}.jinja").read_text()
    tokenizer, control_tokens = tiny.make_tokenizer(template), sorted(set(_CONTROL_TOKEN.findall(template)))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": control_tokens})
    return tokenizer


def get_model_class(name):
    return getattr(transformers, LAYOUTS[name].architecture)


def save_checkpoint(directory, name):
    """Write a bfloat16 checkpoint in the layout `name` to `directory`, without `save_pretrained`'s conversions."""
    layout, model_class, tokenizer = LAYOUTS[name], get_model_class(name), make_tokenizer(name)
    tokenizer.save_pretrained(directory)
    config = {"architectures": [layout.architecture], "model_type": model_class.config_class.model_type}
    (directory / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"} | layout.config))
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.eos_token_id}))
    if "vision_config" in layout.config:
        (directory / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    torch.manual_seed(0)
    module = model_class(transformers.AutoConfig.from_pretrained(directory))
    tensors = {key: torch.ones(8, 8) for key in layout.unused_names}
    for key, tensor in module.state_dict().items():
        if key == "lm_head.weight" and module.config.tie_word_embeddings:
            continue
        for pattern, replacement in layout.renamings:
            key = re.sub(pattern, replacement, key)
        tensors[key] = tensor.bfloat16().contiguous()
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return str(directory)


def read_tensors(directory):
    return load_file(Path(directory, "model.safetensors"), backend="pread")


def list_vllm_options(name):
    """Return the policy settings, without and with LoRA, in which vLLM's CPU build runs the layout `name`."""
    options = {"backend": "vllm", "dtype": "bfloat16" if name.startswith("qwen3_5") else "float32"}
    has_experts = "experts" in json.dumps(LAYOUTS[name].config)  # With LoRA, their kernel needs a GPU.
    return [options] if has_experts else [options, options | {"lora_rank": 8}]
