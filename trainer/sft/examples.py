"""The tokenized training and held-out examples of a fine-tuning run."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from envs.errors import InputError
from envs.task_files.cells import normalize_row
from envs.task_files.setting import format_sources
from envs.tasks import classify_split
from rollout.evaluation.overlap import hash_prompts
from rollout.rendering.conversation import render_conversation
from rollout.rendering.renderer import Renderer
from rollout.types import Tokens, derive_seed
from trainer.data.samples import TrainingSample
from trainer.sft.chat_rows import parse_conversation
from trainer.sft.settings import SftSettings
from trainer.sft.sources import SourceRow, read_source

_DEFAULT_HELD_OUT_FRACTION, _MAX_DEFAULT_HELD_OUT_PROMPTS = 0.05, 200
_MAX_PROMPT_FRACTION = 0.1
_LOG_INTERVAL_ROWS = 20_000

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Example:
    tokens: Tokens
    loss_mask: NDArray[np.bool_]
    split: str
    """`train`, `validation` or `test`."""
    prefix_key: int
    """A hash of the first message and the tools. Examples with the same key share a prefix."""
    prompt_key: int
    """A hash of the messages up to the first user message. Examples with the same key are held out together."""
    context_key: int
    """A hash of the messages before the last target."""
    content_key: int
    """A hash of the whole conversation. Unlike `tokens`, it does not depend on the date in a chat template."""
    problem_digests: tuple[str, ...]
    """The digests by which `select_untrained` recognizes the example's task."""

    def build_sample(self) -> TrainingSample:
        return TrainingSample.from_positions(self.tokens, np.flatnonzero(self.loss_mask), 0.0, is_on_policy=False)

    def absorb_prefix(self, other: "Example") -> bool:
        """Also train on the targets of `other` if it is a prefix of this example's prompt, and return whether it is."""
        length = len(other.tokens)
        if self.split != other.split or self.loss_mask[:length].any():
            return False
        if is_prefix := np.array_equal(self.tokens[:length], other.tokens):
            self.loss_mask[:length] = other.loss_mask
            self.content_key = _hash_values(other.content_key, self.content_key)
            self.problem_digests = tuple({*other.problem_digests, *self.problem_digests})
        return is_prefix


def load_examples(settings: SftSettings, renderer: Renderer) -> tuple[list[Example], list[Example]]:
    """Return the training and the held-out examples of `settings`. The two have no context in common."""
    examples = _read_examples(settings.data, settings, renderer)
    training = [example for example in examples if example.split == "train"]
    if not training:
        raise InputError(f"{format_sources(settings.data)}: no conversation is valid and has a training split.")
    if len(training) < len(examples):
        log.info("%d conversations are held out of training by their split", len(examples) - len(training))
    if settings.eval.data:
        examples = _read_examples(settings.eval.data, settings, renderer)
    held_out = [example for example in examples if example.split == "validation"]
    held_out = held_out or [example for example in examples if example.split == "test"]
    if not (held_out or settings.eval.data):
        return _split_by_prompt(training, settings.eval.fraction, settings.seed)
    held_out, training_keys = held_out or examples, {example.context_key for example in training}
    unseen = [example for example in held_out if example.context_key not in training_keys]
    if count := len(held_out) - len(unseen):
        log.warning("%d held-out conversations have the prompt of a training one, and are not evaluated on", count)
    return training, unseen


def hash_examples(examples: Sequence[Example]) -> str:
    return f"{_hash_values(*(example.content_key for example in examples)):016x}"


def _split_by_prompt(examples: list[Example], fraction: float | None, seed: int) -> tuple[list[Example], list[Example]]:
    """Hold out `fraction` of the prompts. A very common first message, as in few-shot data, is not a whole prompt."""
    counts, max_count = Counter(example.prompt_key for example in examples), _MAX_PROMPT_FRACTION * len(examples)
    keys = [item.prompt_key if counts[item.prompt_key] <= max_count else item.context_key for item in examples]
    shuffled_keys = sorted(set(keys), key=partial(derive_seed, seed, "held out"))
    default_count = min(_MAX_DEFAULT_HELD_OUT_PROMPTS, int(_DEFAULT_HELD_OUT_FRACTION * len(shuffled_keys)))
    held_out_keys = set(shuffled_keys[: default_count if fraction is None else int(fraction * len(shuffled_keys))])
    training = [example for example, key in zip(examples, keys, strict=True) if key not in held_out_keys]
    return training, [example for example, key in zip(examples, keys, strict=True) if key in held_out_keys]


def _read_examples(paths: Sequence[Path], settings: SftSettings, renderer: Renderer) -> list[Example]:
    """Return the examples in `paths`. Consecutive rows that continue one conversation, as in an export, become one."""
    examples: list[Example] = []
    warning_counts: Counter[str] = Counter()
    first_locations: dict[str, str] = {}

    @lru_cache(maxsize=16)
    def get_renderer(template_args: str) -> Renderer:
        return renderer.replace_template_args(json.loads(template_args))

    def record_warning(location: str, message: str) -> None:
        warning_counts[message] += 1
        first_locations.setdefault(message, location)

    for row_count, row in enumerate(_read_rows(paths, settings), 1):
        if row_count % _LOG_INTERVAL_ROWS == 0:
            log.info("Tokenized %d rows", row_count)
        try:
            example = _build_example(row, get_renderer, settings, partial(record_warning, row.location))
        except (ValueError, InputError) as error:
            if not settings.skip_invalid:
                raise InputError(f"{row.location}: {error}. To skip such rows, add --skip-invalid") from None
            record_warning(f"{row.location}: {error}", "Invalid rows are skipped")
            continue
        if examples and example.absorb_prefix(examples[-1]):
            examples.pop()
        examples.append(example)
    for message, count in warning_counts.items():
        log.warning(f"{message}: %d, such as at %s", count, first_locations[message])
    return examples


def _read_rows(paths: Sequence[Path], settings: SftSettings) -> Iterator[SourceRow]:
    for path in dict.fromkeys(paths):
        yield from read_source(path, settings, has_siblings=len(paths) > 1)


def _build_example(
    row: SourceRow, get_renderer: Callable[[str], Renderer], settings: SftSettings, warn: Callable[[str], None]
) -> Example:
    conversation = parse_conversation(cells := normalize_row(row.cells))
    messages, targets, tools, template_args = conversation
    renderer = get_renderer(json.dumps(template_args, sort_keys=True, default=str))
    tokens, loss_mask = render_conversation(renderer, messages, targets, tools, warn)
    if len(tokens) > (limit := settings.policy.max_context):
        raise ValueError(f"the conversation has {len(tokens)} tokens, more than policy.max_context ({limit})")
    prompt_length = next((index for index, message in enumerate(messages, 1) if message.role == "user"), 1)
    digests = [*hash_prompts(messages[: targets[-1]]), *filter(None, [row.task_fingerprint])]
    return Example(
        tokens,
        loss_mask,
        classify_split(str(cells.get("split") or row.split)),
        prefix_key=_hash_values(messages[0], tools),
        prompt_key=_hash_values(messages[:prompt_length], tools),
        context_key=_hash_values(messages[: targets[-1]], tools),
        content_key=_hash_values(conversation),
        problem_digests=tuple(digests),
    )


def _hash_values(*values: Any) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(values, default=str).encode())
