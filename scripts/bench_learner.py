"""Check the learner's gradient, and time the learner and the embedded engine against a `transformers` baseline.

The model and the tokens are random, so neither Ray nor a download is needed. All rows have the same length, so the
baseline needs no padding. Times are medians after a warm-up. The last line of output is JSON.
"""

import os
import sys
from pathlib import Path

from rollout.runtime import TENSOR_ENVIRONMENT

# The allocator reads its settings at process start. Re-executing before the slow imports avoids repeating them.
if __name__ == "__main__" and not TENSOR_ENVIRONMENT.keys() <= os.environ.keys():
    os.execve(sys.executable, sys.orig_argv, TENSOR_ENVIRONMENT | os.environ)
sys.path.append(str(Path(__file__).parent))  # PYTHONSAFEPATH, one of those settings, omits this directory.

import argparse
import asyncio
import json
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from bench_model import count_linear_flops, find_fastest_matmul, make_module, repeat_matmul, time_functions
from bench_options import SIZES, Options, parse_positive_int
from torch import Tensor
from torch.nn.functional import cross_entropy

from rollout.model import tree_attention
from rollout.model.language_model import LanguageModel, resolve_dtype
from rollout.policy.base import PolicySpec
from rollout.policy.embedded import EmbeddedPolicy
from rollout.settings import PolicySettings, SamplingSettings
from rollout.types import Request
from trainer.data.packing import pack_samples
from trainer.data.samples import TrainingSample
from trainer.learner.distributed import DistributedContext
from trainer.learner.learner import Learner
from trainer.losses.grpo import GrpoLoss
from trainer.settings import TrainerSettings

type Results = dict[str, Any]

BASELINE_BATCH_TOKENS = {"cpu": [1024, 2048, 4096], "cuda": [4096, 8192, 16384, 32768]}
UNSHARED_TOKENS = {"cpu": 2048, "cuda": 32768}
# Under this loss a ratio below the clip is a constant weight: every token has a gradient, whatever the rounding.
LOSS_SETTINGS = TrainerSettings(loss="cispo")


def make_learner(options: Options, dtype: torch.dtype) -> Learner:
    settings = LOSS_SETTINGS.model_copy(update={"micro_batch_tokens": options.micro_batch_tokens})
    model = LanguageModel(make_module(options, dtype))
    return Learner(model, dtype, settings, GrpoLoss(settings), 1.0, DistributedContext(options.device))


def make_samples(options: Options, **changes: int) -> list[TrainingSample]:
    workload = Options(**vars(options) | changes)
    rng, vocab_size = np.random.default_rng(0), int(SIZES[workload.size][1])
    positions = np.arange(workload.reply_tokens) + workload.prompt_tokens
    samples = []
    for group in range(workload.groups):
        prompt = [group % vocab_size, *rng.integers(vocab_size, size=workload.prompt_tokens - 1)]
        for completion in rng.integers(vocab_size, size=(workload.group_size, workload.reply_tokens)):
            tokens = np.array([*prompt, *completion], np.int32)
            samples.append(TrainingSample.from_positions(tokens, positions, 0.0, rng.normal()))
    return samples


def run_learner_backward(learner: Learner, samples: list[TrainingSample]) -> None:
    learner.compute_gradients(samples, sum(len(sample.positions) for sample in samples))


def run_baseline_backward(module: Any, samples: list[TrainingSample], rows: int) -> None:
    """Accumulate the CISPO gradient in batches of `rows`. With no mask, attention uses its fastest kernel."""
    length = len(samples[0].positions)
    for start in range(0, len(samples), rows):
        batch = samples[start : start + rows]
        tokens_BT = torch.from_numpy(np.stack([sample.tokens for sample in batch])).to(module.device, torch.long)
        advantages_B = torch.tensor([float(sample.advantages[-1]) for sample in batch], device=module.device)
        logits = module(input_ids=tokens_BT[:, :-1], use_cache=False, logits_to_keep=length).logits
        losses = cross_entropy(logits.flatten(0, 1).float(), tokens_BT[:, -length:].flatten(), reduction="none")
        (losses.view(-1, length).mean(1) @ advantages_B * (1 - LOSS_SETTINGS.clip_low) / len(samples)).backward()


def call_on_new_thread[T](function: Callable[[], T]) -> T:
    """Call `function` on a new thread, whose OpenMP team ends with it and so cannot slow the engine's team down."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def check_gradient(options: Options) -> Results:
    """Return the gradient's error relative to the float32 baseline. In bfloat16, the limit is twice the baseline's."""
    samples = make_samples(options, groups=min(options.groups, 2), group_size=min(options.group_size, 3))

    def compute_baseline(dtype: torch.dtype) -> list[Tensor]:
        run_baseline_backward(module := make_module(options, dtype), samples, 1)
        return [parameter.grad.flatten() for parameter in module.parameters()]

    def compute_actual(dtype: torch.dtype) -> list[Any]:
        run_learner_backward(learner := make_learner(options, dtype), samples)
        return [master.grad for master in learner.master_weights.values()]

    def measure_error(gradient: Iterable[Tensor]) -> float:
        differences = [(actual - expected).norm() for actual, expected in zip(gradient, exact_gradient, strict=True)]
        return (torch.stack(differences).norm() / torch.nn.utils.get_total_norm(exact_gradient)).item()

    exact_gradient, results = compute_baseline(torch.float32), {}
    for dtype in dict.fromkeys([torch.float32, options.dtype]):
        error = measure_error(compute_actual(dtype))
        limit = 1e-3 if dtype == torch.float32 else 2 * measure_error(compute_baseline(dtype))
        if not error <= limit:
            sys.exit(
                f"The learner's gradient is wrong in {dtype}: its relative error is {error:.3g}, over {limit:.3g}."
            )
        results[str(dtype).removeprefix("torch.")] = {"error": error, "limit": limit}
    return results


def count_model_flops(module: Any, samples: list[TrainingSample]) -> int:
    """Return the FLOPs of the linear layers, once per distinct token of `samples`; no attention or recomputation."""
    (batch,) = pack_samples(samples, sys.maxsize, use_trees=True)
    return count_linear_flops(module, batch.input_count, len(np.unique(batch.source_indices)))


def find_fastest_row_count(options: Options, module: Any, samples: list[TrainingSample]) -> int:
    """Return the number of rows per micro-batch at which the baseline `module` is fastest."""
    width, seconds = len(samples[0].inputs), {}
    for rows in sorted(
        {min(max(1, tokens // width), len(samples)) for tokens in BASELINE_BATCH_TOKENS[options.device]}
    ):
        with suppress(torch.OutOfMemoryError):
            backward = partial(run_baseline_backward, module, samples[:rows], rows)
            seconds[rows] = time_functions(options, backward)[0] / rows
    return min(seconds, key=seconds.__getitem__)


def time_learner(options: Options) -> Results:
    """Time the learner, alternating with the fastest matrix multiplication at equal FLOPs, and with the baseline."""
    samples, learner = make_samples(options), make_learner(options, options.dtype)
    model_flops = count_model_flops(learner.model.module, samples)
    burst_rate, flops, matmul = find_fastest_matmul(options)
    matmul_count = max(1, model_flops // flops)
    functions = [partial(run_learner_backward, learner, samples), partial(repeat_matmul, matmul, matmul_count)]
    if not options.no_peer:
        functions[0]()  # The learner's memory must be allocated before the baseline's batch size is chosen.
        module = make_module(options, options.dtype)
        rows = find_fastest_row_count(options, module, samples)
        functions.append(partial(run_baseline_backward, module, samples, rows))
    seconds, matrix_seconds, *padded = time_functions(options, *functions)
    rate, matrix_rate = model_flops / seconds, matmul_count * flops / matrix_seconds
    results = {"seconds": seconds, "tflops": rate / 1e12, "matrix_tflops": matrix_rate / 1e12}
    results |= {"share_of_matrix_rate": rate / matrix_rate, "share_of_best_burst": rate / burst_rate}
    return results | (
        {"padded_seconds": padded[0], "padded_rows": rows, "speedup": padded[0] / seconds} if padded else {}
    )


def time_engine(options: Options) -> Results:
    prompts = np.stack([sample.tokens[: options.prompt_tokens] for sample in make_samples(options)])

    def save_and_time_baseline(directory: str) -> float | None:
        module = make_module(options, options.dtype)
        module.save_pretrained(directory)
        tokens = torch.from_numpy(prompts).to(options.device, torch.long)
        sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": options.reply_tokens}
        generate = partial(module.generate, tokens, attention_mask=torch.ones_like(tokens), **sampling)
        return None if options.no_peer else time_functions(options, torch.inference_mode()(generate))[0]

    async def generate_batch(policy: EmbeddedPolicy) -> None:
        batch = time.monotonic_ns()  # New group ids in each call prevent prefix cache hits.
        requests = (
            Request(prompt, options.reply_tokens, row, f"{batch}-{row // options.group_size}")
            for row, prompt in enumerate(prompts)
        )
        completions = await asyncio.gather(*map(policy.generate, requests))
        assert {len(completion.tokens) for completion in completions} == {options.reply_tokens}

    with tempfile.TemporaryDirectory() as directory, asyncio.Runner() as runner:
        baseline = call_on_new_thread(partial(save_and_time_baseline, directory))
        settings = PolicySettings(model=directory, backend="embedded")
        renderer = SimpleNamespace(stop_tokens=frozenset())
        policy = EmbeddedPolicy(PolicySpec(settings, SamplingSettings(temperature=1), renderer, options.device))
        (seconds,) = time_functions(options, lambda: runner.run(generate_batch(policy)))
        runner.run(policy.close())
    results = {"seconds": seconds, "tokens_per_second": len(prompts) * options.reply_tokens / seconds}
    return results | ({"generate_seconds": baseline, "speedup": baseline / seconds} if baseline else {})


def time_packing(options: Options) -> Results:
    """Time the learner on rows with no common prefix: as token trees, and as rows with the model's SDPA attention."""
    learner, results = make_learner(options, options.dtype), {}

    def run_backward(samples: list[TrainingSample], *, use_trees: bool) -> None:
        learner.model.supports_tree_attention = use_trees
        learner.model.module.set_attn_implementation(tree_attention.IMPLEMENTATION if use_trees else "sdpa")
        run_learner_backward(learner, samples)

    for width in options.row_tokens:
        rows, length = max(1, UNSHARED_TOKENS[options.device] // width), min(options.reply_tokens, width)
        samples = make_samples(
            options, groups=rows, group_size=1, prompt_tokens=width + 1 - length, reply_tokens=length
        )
        functions = (partial(run_backward, samples, use_trees=use_trees) for use_trees in (True, False))
        tree, plain = time_functions(options, *functions)
        results[str(width)] = {"rows": rows, "tree_seconds": tree, "plain_seconds": plain, "time_ratio": tree / plain}
    return results


BENCHMARKS = {
    "gradient": check_gradient,
    "learner": time_learner,
    "engine": time_engine,
    "packing": time_packing,
}


def parse_options() -> Options:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1.5b")
    parser.add_argument("--only", choices=BENCHMARKS, nargs="+", default=list(BENCHMARKS))
    parser.add_argument("--groups", type=parse_positive_int, default=32 if has_gpu else 8)
    parser.add_argument("--group-size", type=parse_positive_int, default=8)
    parser.add_argument("--prompt-tokens", type=parse_positive_int, default=215)
    parser.add_argument("--reply-tokens", type=parse_positive_int, default=32)
    parser.add_argument(
        "--row-tokens", type=parse_positive_int, nargs="+", default=[256, 4000], help="row lengths for `packing`"
    )
    parser.add_argument(
        "--micro-batch-tokens", type=parse_positive_int, help="for the learner; by default as in training"
    )
    parser.add_argument("--repeats", type=parse_positive_int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="skip the `transformers` baselines")
    device = "cuda" if has_gpu else "cpu"
    return parser.parse_args(namespace=Options(device=device, dtype=resolve_dtype("auto", device)))


def main() -> None:
    options = parse_options()
    transformers.logging.disable_progress_bar()
    results: Results = {}
    for name, benchmark in BENCHMARKS.items():
        if name in options.only:
            results[name] = call_on_new_thread(partial(benchmark, options))
            print(f"{name}: {results[name]}", flush=True)
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    setup = {"hardware": hardware, "torch": torch.__version__, "transformers": transformers.__version__}
    print(json.dumps({"setup": vars(options) | setup} | results, default=str))


if __name__ == "__main__":
    main()
