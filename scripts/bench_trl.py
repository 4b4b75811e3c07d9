"""The configuration of TRL's GRPOTrainer that the step benchmarks share."""

from pathlib import Path
from typing import Any

import torch
from bench_model import read_clock
from bench_options import LEARNING_RATE
from transformers import TrainerCallback
from trl import GRPOConfig

from rollout.model.language_model import resolve_dtype


class StepTimer(TrainerCallback):
    def __init__(self, device: str) -> None:
        self._device = device
        self.end_times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.end_times.append(read_clock(self._device))


def build_config(directory: Path, device: str, *, episode_count: int, micro_batch_size: int, **settings: Any) -> Any:
    """Return a config with one on-policy optimizer step per `episode_count` episodes, and with `settings`."""
    return GRPOConfig(
        directory,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=episode_count // micro_batch_size,
        use_cpu=device == "cpu",
        bf16=resolve_dtype("auto", device) == torch.bfloat16,  # Emulated bfloat16 would slow TRL down.
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        vllm_mode="colocate",
        **{"learning_rate": LEARNING_RATE} | settings,
    )


def configure_engine(device: str) -> None:
    """Make all trainers of this process use one colocated vLLM engine, which the first of them starts on `device`."""
    from trl.generation import vllm_generation
    from vllm import LLM

    engines: list[Any] = []

    def get_engine(**arguments: Any) -> Any:
        if not engines:
            # TRL has no setting for the smaller cache blocks that our vLLM backend uses on a CPU.
            engines.append(LLM(**arguments, **({"block_size": 32} if device == "cpu" else {})))
        return engines[0]

    vllm_generation.LLM = get_engine
