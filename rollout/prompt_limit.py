"""Rejection of a prompt that is far too long, without tokenizing all of it and without importing torch."""

import json
import math
from collections.abc import Callable, Iterable, Sized
from functools import cache, partial
from pathlib import Path

from envs.errors import InputError
from envs.task_files.setting import format_sources
from envs.tasks import Task
from rollout.settings import PolicySettings, RolloutSettings

_CHUNK_CHARACTERS = 2**14
_MARGIN = 1.25
"""The factor by which an estimate must exceed the limit, since chunk boundaries add tokens."""


def check_prompt_estimate(task: Task, encode: Callable[[str], Sized], max_context: float, source: str) -> None:
    """Raise `InputError` if the prompt of `task` is far above `max_context`. `encode` gets only a prefix of it."""
    if len(text := task.prompt.strip()) <= _CHUNK_CHARACTERS:
        return
    token_count = 0
    for start in range(0, len(text), _CHUNK_CHARACTERS):
        if (token_count := token_count + len(encode(text[start : start + _CHUNK_CHARACTERS]))) > _MARGIN * max_context:
            raise InputError(
                f"{source}: {task.task_id}: the prompt has {len(text)} characters, and more tokens than the context "
                f"length ({max_context})."
            )


def reject_oversized_prompts(settings: RolloutSettings, tasks: Iterable[Task], source: str = "") -> None:
    """Apply `check_prompt_estimate` to `tasks` from `source`. `build_episode_runner` has the exact check."""
    load_limits, components = cache(partial(_load_token_limits, settings.policy)), settings.env.components
    for task in () if settings.policy.is_endpoint else tasks:
        if len(task.prompt) > _CHUNK_CHARACTERS and (limits := load_limits()):
            check_prompt_estimate(task, *limits, source or format_sources(components[task.label].tasks) or "Tasks")


def _load_token_limits(policy: PolicySettings) -> tuple[Callable[[str], Sized], float] | None:
    """Return the model's tokenizer function and an upper bound on the context, or None if its files are unusable."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    def read_file(name: str) -> str:
        directory = Path(policy.model).expanduser()
        return (directory / name if directory.is_dir() else Path(hf_hub_download(policy.model, name))).read_text(
            "utf-8"
        )

    try:
        config, tokenizer = json.loads(read_file("config.json")), Tokenizer.from_str(read_file("tokenizer.json"))
        model_context = (config.get("text_config") or config).get("max_position_embeddings") or math.inf
    except Exception:  # `tokenizers` raises a bare Exception. `build_episode_runner` reports an invalid model.
        return None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer.encode, min(model_context, policy.max_context if policy.is_set("max_context") else math.inf)
