"""Rows of chat data, and their examples under the tiny model's tokenizer."""

import json
from functools import cache

import tiny

from rollout.rendering.renderer import Renderer
from trainer.sft.examples import load_examples
from trainer.sft.settings import SftSettings


@cache
def get_renderer():
    return Renderer(tiny.make_tokenizer())


def make_messages(*texts, system=None):
    """Return `texts` as alternating user and assistant messages."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + messages


def make_rows(count):
    """Return `count` conversations with one system prompt. Every third has two turns."""
    texts = [(f"Question {n}?", f"It is {n}.", "Sure?", "Yes.")[: 2 if n % 3 else 4] for n in range(count)]
    return [{"messages": make_messages(*conversation, system="Be brief.")} for conversation in texts]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def load_data(data, renderer=None, **settings):
    return load_examples(SftSettings(data=data, **settings), renderer or get_renderer())


def decode_targets(examples):
    return [get_renderer().tokenizer.decode(example.tokens[example.loss_mask]) for example in examples]


def list_arrays(examples):
    return [(example.tokens.tolist(), example.loss_mask.tolist()) for example in examples]
