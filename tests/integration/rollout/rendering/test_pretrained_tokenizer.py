"""Rendering with the tokenizer of a pretrained model from the Hugging Face Hub."""

from dataclasses import replace

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from token_episodes import RUNNER, encode_tokens, run_episode
from transformers import AutoTokenizer

from envs.messages import Message
from rollout.rendering.renderer import Renderer

PROMPT = [Message("system", "Be brief."), Message("user", "Hello")]
FEEDBACK = [Message("user", "Again.")]


@pytest.fixture(scope="module")
def pretrained_renderer():
    return Renderer(AutoTokenizer.from_pretrained(tiny.REAL_MODEL))


def test_incremental_rendering_equals_chat_template_output(pretrained_renderer):
    sampled = encode_tokens(pretrained_renderer, "Hi there<|im_end|>")
    tokens = [
        *pretrained_renderer.render_prompt(PROMPT),
        *sampled,
        *pretrained_renderer.render_continuation(sampled, FEEDBACK),
    ]
    conversation = [*PROMPT, Message("assistant", "Hi there"), *FEEDBACK]
    messages = [{"role": message.role, "content": message.content} for message in conversation]
    assert (
        tokens == pretrained_renderer.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )


@given(st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|", "\n", "user", " é"]), min_size=1))
def test_control_tokens_in_message_are_encoded_as_text(pretrained_renderer, fragments):
    text = "".join(fragments)
    for tokens in (
        pretrained_renderer.render_prompt([Message("user", text)]),
        pretrained_renderer.render_continuation(encode_tokens(pretrained_renderer, "Hi"), [Message("user", text)]),
    ):
        assert f"user\n{text}<|im_end|>" in pretrained_renderer.tokenizer.decode(tokens)
        assert tokens.tolist().count(pretrained_renderer.tokenizer.eos_token_id) == 2
        assert pretrained_renderer.tokenizer.convert_tokens_to_ids("<|endoftext|>") not in tokens


def test_episode_keeps_sampled_tokens_that_differ_from_canonical_encoding():
    tokenizer = AutoTokenizer.from_pretrained(tiny.REAL_MODEL)
    noncanonical_tokens = [*tokenizer.encode("hel"), *tokenizer.encode("lo"), tokenizer.eos_token_id]
    assert tokenizer.encode("hello") != noncanonical_tokens[:-1]
    episode, requests = run_episode([noncanonical_tokens], replace(RUNNER, renderer=Renderer(tokenizer)))
    assert episode.tokens[episode.sampled_positions].tolist() == noncanonical_tokens * 3
    assert requests[1].tokens[episode.turns[0].start : episode.turns[0].end].tolist() == noncanonical_tokens
