"""A fine-tuning step of `rollout sft` beside one of TRL's `SFTTrainer` with packing, on the same conversations.

Each workload is one batch. TRL runs in this process, with our allocator settings, at several pack lengths and
micro-batch sizes, of which the fastest counts. Our step is timed in the driver, so it includes Ray's overhead.
"""

import os
import sys
from pathlib import Path

from rollout.runtime import TENSOR_ENVIRONMENT

# The allocator reads its settings at process start.
if __name__ == "__main__" and not TENSOR_ENVIRONMENT.keys() <= os.environ.keys():
    os.execve(sys.executable, sys.orig_argv, TENSOR_ENVIRONMENT | os.environ)
sys.path.append(str(Path(__file__).parent))  # PYTHONSAFEPATH, one of those settings, omits this directory.

import argparse
import json
import math
import random
import re
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from bench_options import LEARNING_RATE, Options, parse_positive_int
from datasets import Dataset, disable_progress_bars
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from rollout.cluster.connection import connect_to_ray
from rollout.model.language_model import resolve_dtype
from rollout.settings import PolicySettings
from trainer.sft.loop import fine_tune
from trainer.sft.settings import SftSettings

type Rows = list[dict[str, Any]]

TRL_LAYOUTS = {"shared": [(1, 1), (1, 2), (2, 1)], "none": [(1, 4), (2, 2), (4, 1)]}
"""For each workload, pairs of a pack length, in multiples of the shortest, and the packs in a micro-batch."""
MIN_PACK_TOKENS = 256


class StepTimer(TrainerCallback):
    """Times from the end of one step, or the start of training, to the end of the next, collation included."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.times = [time.monotonic()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times.append(time.monotonic())


class BenchmarkFinished(Exception):
    """Ends our run before its checkpoint."""


def make_rows(options: Options, tokenizer: Any, system_tokens: int) -> Rows:
    """Return a batch of conversations of random words. Their lengths are within 50% of those in `options`."""
    texts, rng = (tokenizer.decode([token]) for token in range(len(tokenizer))), random.Random(0)
    words = [text for text in texts if re.fullmatch(" [a-z]+", text)] or list("abcdefgh")

    def make_message(role: str, token_count: float) -> dict[str, str]:
        return {"role": role, "content": "".join(rng.choices(words, k=math.ceil(token_count))).strip()}

    system = [make_message("system", system_tokens)] if system_tokens else []
    return [
        {
            "prompt": [*system, make_message("user", options.user_tokens * rng.uniform(0.5, 1.5))],
            "completion": [make_message("assistant", options.assistant_tokens * rng.uniform(0.5, 1.5))],
        }
        for _ in range(options.batch_size)
    ]


def measure_ours(options: Options, rows: Rows, directory: Path) -> dict[str, float]:
    """Return the token counts and the fastest step of `rollout sft` on `rows`, after a warm-up step."""
    records = []

    def record_step(step: int, last_step: int, metrics: dict[str, float]) -> None:
        records.append(metrics | {"time": time.monotonic()})
        if step == last_step:
            raise BenchmarkFinished

    values = {"data": rows, "batch_size": len(rows), "steps": 1 + options.repeats, "eval": {"fraction": 0}}
    values |= {"policy": {"model": options.model}, "trainer": {"learning_rate": LEARNING_RATE}}
    with suppress(BenchmarkFinished):
        fine_tune(SftSettings.model_validate(values), directory, record_step)
    seconds = min(after["time"] - before["time"] for before, after in pairwise(records))
    return {name: records[-1][name] for name in ("tokens", "trained_tokens", "computed_tokens")} | {"seconds": seconds}


def measure_trl(options: Options, workloads: dict[str, Rows], tokenizer: Any, directory: Path) -> dict[str, Any]:
    """Return the seconds of the fastest step in each of `TRL_LAYOUTS`, by workload. All share a warm optimizer."""
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)

    def time_step(rows: Rows, pack_tokens: int, micro_batch_size: int, step_count: int) -> float:
        config = SFTConfig(
            directory,
            packing=True,
            max_length=pack_tokens,
            per_device_train_batch_size=micro_batch_size,
            gradient_accumulation_steps=len(rows),  # An epoch ends the step, so each step has all of `rows`.
            max_steps=step_count,
            lr_scheduler_type="constant",
            use_cpu=True,
            bf16=resolve_dtype("auto", "cpu") == torch.bfloat16,  # Emulated bfloat16 would slow TRL down.
            gradient_checkpointing=False,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        arguments = {
            "processing_class": tokenizer,
            "optimizers": (optimizer, None),
            "callbacks": [timer := StepTimer()],
        }
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), **arguments)
        trainer.remove_callback(PrinterCallback)
        assert sum(map(len, trainer.train_dataset["input_ids"])) == sum(count_tokens(rows)), "TRL truncated a row"
        trainer.train()
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # Each trainer adds its own autocast.
        return min(after - before for before, after in pairwise(timer.times))

    def count_tokens(rows: Rows) -> list[int]:
        return [len(tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]) for row in rows]

    results: dict[str, Any] = {}
    for name, rows in workloads.items():
        min_tokens = max(MIN_PACK_TOKENS, *count_tokens(rows))
        if not results:  # This allocates the optimizer's state and the memory of the largest micro-batch.
            time_step(rows[:2], min_tokens, 2, step_count=1)
        results[name] = {
            f"{size} x {factor * min_tokens}": time_step(rows, factor * min_tokens, size, options.repeats)
            for factor, size in TRL_LAYOUTS[name]
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=PolicySettings().model)
    defaults = {"batch-size": 12, "system-tokens": 384, "user-tokens": 32, "assistant-tokens": 48, "repeats": 1}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=parse_positive_int, default=default)
    options = parser.parse_args()
    disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    workloads = {
        "shared": make_rows(options, tokenizer, options.system_tokens),
        "none": make_rows(options, tokenizer, 0),
    }
    with tempfile.TemporaryDirectory() as directory:
        with connect_to_ray(num_gpus=0):
            ours = {name: measure_ours(options, rows, Path(directory, name)) for name, rows in workloads.items()}
        trl = measure_trl(options, workloads, tokenizer, Path(directory, "trl"))
    results = {
        name: ours[name] | {"trl_seconds": trl[name], "speedup": min(trl[name].values()) / ours[name]["seconds"]}
        for name in workloads
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
