"""Tiny, randomly initialized models of real architectures, and a tokenizer for them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from envs.tasks import Task
from rollout.weight_transfer.buckets import BucketReceiver, encode_buckets

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
VOCAB_SIZE = 320
SMALL_GPU_CACHE = {"kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.01}
"""Arguments with which a vLLM engine shares its GPU with other tests."""
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 258,
}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.3},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 32},
}


def make_model(architecture="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(architecture, **SIZES | ARCHITECTURES.get(architecture, {}) | overrides)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def make_longrope(**overrides):
    """Return config attributes for LongRoPE with an original context of 16 tokens."""
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "original_max_position_embeddings": 16}
    parameters = {"rope_type": "longrope", "rope_theta": 1e4} | factors | overrides
    return {"hidden_size": 128, "original_max_position_embeddings": 16, "rope_parameters": parameters}


def make_tokenizer(template=CHATML):
    """Return a byte tokenizer that also has a token per complete action, so a random model is sometimes rewarded."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    backend.add_tokens([format_action(f"{number % 2} ({number})") for number in range(VOCAB_SIZE - 259)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=template
    )


def save_model(directory, architecture="llama", **overrides):
    make_model(architecture, **overrides).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)
    return str(directory)


def make_weight_receiver(state, version):
    return BucketReceiver(version, list(encode_buckets(state.items(), version)))


def format_action(answer):
    return f'{{"answer": "{answer}"}}'


def make_tasks(count, gold="1"):
    return [Task(task_id=f"t{n}", prompt=f"Question {n}?", gold=gold, grader={"type": "int"}) for n in range(count)]


def compute_reference_logprobs(module, tokens, positions, temperature=1.0):
    """Return the log-probabilities of the tokens at `positions`, from one ordinary forward pass."""
    tokens, positions = torch.tensor(tokens).long().to(module.device), torch.tensor(positions)
    logits = module(input_ids=tokens[None], use_cache=False).logits[0].float() / temperature
    return logits.log_softmax(-1)[positions - 1, tokens[positions]]
