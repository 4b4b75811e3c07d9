"""The benchmarks' randomly initialized model, its FLOP count, and the device's matrix multiplication rate."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from bench_options import DIMENSIONS, SIZES, Options
from torch import Tensor
from torch.nn.functional import linear

MATRIX_SHAPES = {
    "tiny": [(64, 32, 48), (64, 64, 64)],
    "cpu": [(1024, 576, 1536), (1024, 1024, 1024), (4096, 1024, 1024), (2048, 2048, 2048)],
    "cuda": [(4096, 1536, 8960), (4096, 4096, 4096), (16384, 4096, 4096), (8192, 8192, 8192)],
}


def make_module(options: Options, dtype: torch.dtype) -> Any:
    """Return the model of `options.size` in `dtype`, with the same weights in every call."""
    architecture, *sizes = SIZES[options.size]
    shape = dict(zip(DIMENSIONS.split(), sizes, strict=True))
    config = transformers.AutoConfig.for_model(
        architecture,
        **shape,
        tie_word_embeddings=options.size != "7b",
        max_position_embeddings=32768,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(options.device):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    for parameter in module.parameters():  # Rotary frequencies stay in float32, as in a loaded model.
        parameter.data = parameter.data.to(dtype)
    module.config.dtype = dtype
    return module.eval()


def count_linear_flops(module: Any, input_count: int, output_count: int) -> int:
    """Return the training FLOPs of the linear layers: `input_count` tokens in the body, `output_count` in the head."""
    body = sum(layer.weight.numel() for layer in module.base_model.modules() if isinstance(layer, torch.nn.Linear))
    return 6 * (body * input_count + module.get_output_embeddings().weight.numel() * output_count)


def read_clock(device: str) -> float:
    """Return `time.monotonic()` once the queued work of `device` has finished."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()


def time_functions(options: Options, *functions: Callable[[], object]) -> list[float]:
    """Return the median seconds of each of `functions`. They alternate, so a drift in speed affects all equally."""

    def time_call(function: Callable[[], object]) -> float:
        start = time.monotonic()
        function()
        return read_clock(options.device) - start

    rounds = [[time_call(function) for function in functions] for _ in range(1 + options.repeats)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def repeat_matmul(matmul: Callable[[], Tensor], count: int) -> None:
    for _ in range(count):
        matmul()


def find_fastest_matmul(options: Options) -> tuple[float, int, Callable[[], Tensor]]:
    """Return the burst FLOP/s, the FLOP count and the function of the fastest of several matrix multiplications."""
    candidates = []
    for rows, inner, columns in MATRIX_SHAPES["tiny" if options.size == "tiny" else options.device]:
        left, right = (torch.randn(size, inner, device=options.device).to(options.dtype) for size in (rows, columns))
        for matmul in partial(linear, left, right), partial(torch.mm, left, right.T.contiguous()):
            flops = 2 * rows * inner * columns
            [seconds] = time_functions(options, partial(repeat_matmul, matmul, 10))
            candidates.append((10 * flops / seconds, flops, matmul))
    return max(candidates, key=lambda candidate: candidate[0])
