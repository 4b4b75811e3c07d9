"""Seeded instances of every family, in splits that share no prompt."""

import hashlib
from collections.abc import Iterator
from itertools import count
from typing import Literal

from envs.errors import InputError
from envs.quant_desk.families import FAMILIES
from envs.quant_desk.families.family import AmbiguousInstanceError, Family
from envs.quant_desk.families.seeded_random import SeededRandom
from envs.tasks import Task

Split = Literal["train", "test"]

TEST_SPLIT_MODULUS = 4
"""The divisor of every test prompt's hash. A prompt's split is therefore independent of the seed."""
MAX_DRAWS = 2000
"""The number of consecutive draws without a new prompt after which a family is exhausted."""


def generate_tasks(instances: int, seed: int, split: Split = "train") -> Iterator[Task]:
    """Yield `instances` tasks per family in round-robin order, so that a smaller count gives a prefix."""
    if instances < 1:
        raise InputError(f"instances must be at least 1, got {instances}")
    if split not in ("train", "test"):
        raise InputError(f"split must be train or test, got {split!r}")
    streams = [generate_family_tasks(family, seed, split) for family in FAMILIES]
    return (next(stream) for _ in range(instances) for stream in streams)


def generate_family_tasks(family: Family, seed: int, split: Split) -> Iterator[Task]:
    """Yield tasks of `family` with distinct prompts. Raise `InputError` when `split` is exhausted."""
    rng = SeededRandom(f"{family.id}/{split}/{seed}")
    prompt_hashes: set[int] = set()
    for number in count(1):
        prompt, gold = _draw_new_instance(family, rng, split, prompt_hashes)
        yield Task(
            task_id=family.id if (split, number) == ("train", 1) else f"{family.id}-{split}-{number}",
            split=split,
            domain=family.domain,
            difficulty=family.difficulty,
            prompt=prompt,
            gold=gold,
            grader=dict(family.grader),
        )


def _draw_new_instance(family: Family, rng: SeededRandom, split: Split, prompt_hashes: set[int]) -> tuple[str, str]:
    for _ in range(MAX_DRAWS):
        try:
            prompt, gold = family.draw_instance(rng)
        except AmbiguousInstanceError:
            continue
        digest = int.from_bytes(hashlib.sha256(prompt.encode()).digest()[:8])
        if digest not in prompt_hashes and (digest % TEST_SPLIT_MODULUS == 0) == (split == "test"):
            prompt_hashes.add(digest)
            return prompt, gold
    raise InputError(
        f"{family.id} exhausted its distinct {split} prompts after {len(prompt_hashes):,}; lower instances"
    )
