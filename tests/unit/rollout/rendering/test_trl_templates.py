"""Round trips through every chat template in the installed TRL package."""

import asyncio
import json
import os
import re

import numpy as np
import pytest
from jinja2 import TemplateError
from token_episodes import encode_tokens
from trl_templates import CALLS, IMAGE_ONLY_NAMES, NAMES, TOOLS, USER, load_renderer

from envs.errors import InputError
from envs.messages import THINK_OPEN, Message, encode_message
from rollout.sessions import TokenSession
from rollout.types import Completion, GroupSpec


def render_messages(renderer, messages, tools=None, add_generation_prompt=False):
    """Return the template's output after the first user message."""
    conversation = [encode_message(USER)]
    for message in messages:
        aliases = dict.fromkeys(("reasoning", "thinking"), message.reasoning) if message.reasoning else {}
        conversation.append(encode_message(message) | aliases)
    text = renderer.tokenizer.apply_chat_template(
        conversation, tools, tokenize=False, add_generation_prompt=add_generation_prompt, **renderer._template_args
    )
    return text.partition(USER.content)[2]


def split_completion(renderer, messages, tools=None):
    """Return the tokens that a model would sample for `messages[0]`, and the text that follows them."""
    prompt = render_messages(renderer, [], tools, add_generation_prompt=True)
    if prompt.rstrip().endswith(renderer._format.reasoning_close):
        messages = [message._replace(reasoning=None) for message in messages]
    text = render_messages(renderer, messages, tools, add_generation_prompt=len(messages) > 1)
    prefix = re.sub("<[^>]*$", "", os.path.commonprefix([prompt, text]))  # noqa: RUF071
    text = text.removeprefix(prefix)
    if prompt.rstrip().endswith("<think>") and "</think>" not in text:
        text = "</think>" + text
    tokens = encode_tokens(renderer, text)
    end = next((index + 1 for index, token in enumerate(tokens) if token in renderer.stop_tokens), len(tokens))
    return tokens[:end], renderer.tokenizer.decode(tokens[end:])


def check_content_round_trip(renderer):
    completion, _ = split_completion(renderer, [Message("assistant", "It is 9.", "Maybe 8.")])
    text = renderer.tokenizer.decode(completion)
    message, reasoning_tokens = renderer.parse_completion(completion)
    expected_reasoning = "Maybe 8." if "Maybe 8." in text else None
    assert (message.content.strip(), message.reasoning) == ("It is 9.", expected_reasoning)
    assert bool(reasoning_tokens) == bool(expected_reasoning)
    if expected_reasoning:
        message, _ = renderer.parse_completion(encode_tokens(renderer, text[: text.index("8.") + 1]))
        assert (message.content, message.reasoning) == (THINK_OPEN, "Maybe 8")
    if renderer.has_stop_token(completion):
        history = render_messages(renderer, [Message("assistant", "It is 9."), USER], add_generation_prompt=True)
        # The sampled tags replace as many of the template's, which may differ between the last and an earlier turn.
        sampled_tag_count = text.partition("It is 9.")[2].count(">")
        expected = history.partition("It is 9.")[2].split(">", sampled_tag_count)[-1]
        assert renderer.tokenizer.decode(renderer.render_continuation(completion, [USER])) == expected


def check_call_round_trip(renderer, calls):
    results = [Message("tool", "ran", call=call) for call in calls]
    completion, expected = split_completion(renderer, [Message("assistant", "", "Try it.", calls), *results], TOOLS)
    text = renderer.tokenizer.decode(completion)
    message, _ = renderer.parse_completion(completion, TOOLS)
    assert (message.content, message.tool_calls) == ("", calls)
    assert renderer.tokenizer.decode(renderer.render_continuation(completion, results)) == expected

    message, _ = renderer.parse_completion(encode_tokens(renderer, text[: text.index("-3") + 2]), TOOLS)
    assert [call.name for call in message.tool_calls] == [""]
    if "Try it." in text:
        call_text = text[text.index("Try it.") :].partition(renderer._format.reasoning_close)[2]
        call_text = call_text.partition(renderer._format.reasoning_close)[0]
        message, _ = renderer.parse_completion(encode_tokens(renderer, text.partition("Try it.")[0] + call_text), TOOLS)
        assert (message.content, message.tool_calls) == (THINK_OPEN, ())


@pytest.mark.parametrize("name", [name for name in NAMES if name not in IMAGE_ONLY_NAMES])
def test_rendered_turn_is_parsed_and_continued(name):
    renderer = load_renderer(name)
    check_content_round_trip(renderer)
    try:
        transcript = render_messages(renderer, [Message("assistant", "", tool_calls=CALLS[:1])], TOOLS)
        prompt = renderer.tokenizer.apply_chat_template([encode_message(USER)], TOOLS, tokenize=False)
    except (TemplateError, TypeError):  # The template rejects the call, or takes its arguments only as a string.
        transcript = prompt = ""
    assert bool(renderer.tool_parser) == ("run-code" in transcript and "run-code" in prompt)
    if renderer.tool_parser:
        check_call_round_trip(renderer, CALLS[:1] if name.startswith(("gptoss", "llama3")) else CALLS)


@pytest.mark.parametrize("name", sorted(IMAGE_ONLY_NAMES))
def test_template_that_omits_string_content_is_rejected(name):
    with pytest.raises(InputError, match="chat template"):
        load_renderer(name)


@pytest.mark.parametrize(
    ("name", "template_args", "expected"),
    [
        *((name, {}, True) for name in ("smollm3", "gptoss", "qwen3", "deepseek_r1_distill_v2", "mistral_large_4")),
        *((name, {}, False) for name in ("qwen2_5", "llama3_1", "gemma3", "gemma4_v10", "qwen3_5_nothink")),
        ("gemma4_v10", {"enable_thinking": True}, True),
        ("smollm3", {"enable_thinking": False}, False),
    ],
)
def test_supports_reasoning_follows_template_and_its_arguments(name, template_args, expected):
    assert load_renderer(name, **template_args).supports_reasoning == expected


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v2"])
def test_reasoning_is_separated_if_template_omits_it_from_an_answer(name):
    renderer = load_renderer(name)
    message, _ = renderer.parse_completion(encode_tokens(renderer, "<|channel>thought\nOr 8\n<channel|>9<turn|>"))
    assert message.content == "9"
    assert message.reasoning.endswith("Or 8")


def test_reasoning_opened_only_after_tool_result_is_separated():
    renderer = load_renderer("gemma4_v5", enable_thinking=True)
    texts = iter(
        ['<|tool_call>call:run-code{code:<|"|>x<|"|>}<tool_call|><|tool_response>', "Or 8\n<channel|>9<turn|>"]
    )

    async def generate(request):
        tokens = encode_tokens(renderer, next(texts))
        return Completion(tokens, np.zeros(len(tokens), np.float32), 0, 0)

    session = TokenSession(generate, TOOLS, renderer, max_tokens=100, max_context=5000, spec=GroupSpec("g", None, 1))
    [call] = asyncio.run(session.generate_turn([USER], seed=0))[0].tool_calls
    message, turn = asyncio.run(session.generate_turn([Message("tool", "ran", call=call)], seed=0))
    assert (message, turn.reasoning_tokens) == (Message("assistant", "9", "Or 8"), 6)


def test_call_with_recipient_after_channel_is_parsed():
    renderer = load_renderer("gptoss")
    text = (
        "<|channel|>analysis<|message|>Run it.<|end|><|start|>assistant<|channel|>commentary<|message|>Running.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.run-code <|constrain|>json<|message|>"
        '{"code": "x"}<|call|>'
    )
    message, _ = renderer.parse_completion(encode_tokens(renderer, text), TOOLS, first_call_index=1)
    assert message == Message("assistant", "Running.", "Run it.", CALLS[1:])


@pytest.mark.parametrize(
    ("name", "text", "expected_start"),
    [
        ("gptoss", "<|channel|>final<|message|>9<|return|>", "<|start|>user"),
        ("gptoss", "<|channel|>final<|message|>9", "<|end|><|start|>user"),
        ("olmo3_instruct", "9</s>", "\n<|im_start|>user"),
    ],
)
def test_exactly_one_token_ends_a_turn(name, text, expected_start):
    renderer = load_renderer(name)
    continuation = renderer.render_continuation(encode_tokens(renderer, text), [USER])
    assert renderer.tokenizer.decode(continuation).startswith(expected_start)


def test_calls_separated_by_semicolons_each_get_a_result():
    renderer = load_renderer("llama3_1")
    text = "; ".join(json.dumps({"name": "run-code", "parameters": {"code": code}}) for code in ("a; b", "c"))
    completion = encode_tokens(renderer, text + "<|eot_id|>")
    calls = renderer.parse_completion(completion, TOOLS)[0].tool_calls
    assert [call.parse_arguments() for call in calls] == [{"code": "a; b"}, {"code": "c"}]
    continuation = renderer.render_continuation(completion, [Message("tool", "ran", call=call) for call in calls])
    assert renderer.tokenizer.decode(continuation).count("ran") == 2
