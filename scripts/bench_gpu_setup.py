"""The first worker of `bench_gpu.py`: it saves the random model, and measures the matrix multiplication rate."""

import math
from functools import partial
from typing import Any

import torch
import transformers
from bench_gpu_report import Report, Setup
from bench_gpu_workloads import CHAT_TEMPLATE, select_workloads
from bench_model import count_linear_flops, find_fastest_matmul, make_module, repeat_matmul, time_functions
from bench_options import PROMPT_TOKENS, Options
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollout.model.language_model import resolve_dtype

_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_MATMUL_SECONDS = 0.25


def build_tokenizer(vocab_size: int) -> Any:
    """Return a tokenizer that encodes each byte as one token, and decodes every id below `vocab_size`."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġ{index:x}" for index in range(len(tokens), vocab_size - len(_SPECIAL_TOKENS))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )


def measure_matrix_rate(options: Options) -> float:
    """Return the sustained FLOP/s of the fastest matrix multiplication."""
    burst_rate, flops, matmul = find_fastest_matmul(options)
    count = math.ceil(_MATMUL_SECONDS * burst_rate / flops)
    return count * flops / time_functions(options, partial(repeat_matmul, matmul, count))[0]


def run_worker(options: Options, report: Report) -> None:
    options.dtype, options.repeats = resolve_dtype("auto", options.device), 2
    module = make_module(options, options.dtype)
    tokenizer = build_tokenizer(module.config.vocab_size)
    module.config.eos_token_id = module.generation_config.eos_token_id = tokenizer.eos_token_id
    module.save_pretrained(options.model)
    tokenizer.save_pretrained(options.model)

    flops_by_workload = {}
    for workload in select_workloads(options):
        # An episode's last token is no input, and the episodes of a group share their prompt and its last logits.
        input_count = workload.group_count * PROMPT_TOKENS + sum(workload.list_completion_tokens())
        output_count = workload.group_count + sum(workload.list_reply_tokens())
        counts = input_count - workload.episode_count, output_count - workload.episode_count
        flops_by_workload[workload.name] = count_linear_flops(module, *counts)
    gpu = torch.cuda.get_device_properties(0) if options.device == "cuda" else None
    hardware, gpu_uuid = (gpu.name, f"GPU-{gpu.uuid}") if gpu else (f"{torch.get_num_threads()} CPU threads", None)
    dtype = str(options.dtype).removeprefix("torch.")
    report(Setup(hardware, gpu_uuid, dtype, measure_matrix_rate(options) / 1e12, flops_by_workload))
