"""The options and constants that the training benchmarks share. This module imports no torch."""

import argparse
import ctypes.util
import sys

Options = argparse.Namespace

PROMPT_TOKENS = 215
LEARNING_RATE = 1e-6
DIMENSIONS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SIZES = {  # The shapes of SmolLM2 and of Qwen2.5.
    "tiny": ("qwen2", 512, 64, 128, 2, 2, 1),
    "135m": ("llama", 49152, 576, 1536, 30, 9, 3),
    "360m": ("llama", 49152, 960, 2560, 32, 15, 5),
    "1.5b": ("qwen2", 151936, 1536, 8960, 28, 12, 2),
    "7b": ("qwen2", 152064, 3584, 18944, 28, 28, 4),
}


def find_tcmalloc() -> str:
    """Return the library for `LD_PRELOAD` with which TRL is fastest on a CPU, or exit."""
    return ctypes.util.find_library("tcmalloc_minimal") or sys.exit(
        "TRL is fastest with tcmalloc, which is missing. On Debian, install libtcmalloc-minimal4."
    )


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
