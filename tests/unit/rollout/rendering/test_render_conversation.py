"""Stored conversations as tokens, with every chat template in the installed TRL package."""

import asyncio

import numpy as np
import pytest
import tiny
from tokenizers import AddedToken
from trl_templates import CALLS, IMAGE_ONLY_NAMES, NAMES, TOOLS, USER, load_renderer

from envs.errors import InputError
from envs.messages import Message
from rollout.rendering.conversation import render_conversation
from rollout.rendering.renderer import Renderer
from rollout.sessions import TokenSession
from rollout.types import Completion, GroupSpec

MESSAGES = [
    Message("system", "Be brief."),
    USER,
    Message("assistant", "", "Try it.", CALLS[:1]),
    Message("tool", "ran", call=CALLS[0]),
    Message("assistant", "It is 8.", "So 8."),
    Message("user", "No."),
    Message("assistant", "It is 9."),
]


def list_targets(tokens, mask):
    runs = np.split(np.arange(len(tokens)), np.flatnonzero(np.diff(mask)) + 1)
    return [tokens[run] for run in runs if mask[run[0]]]


def render_targets(renderer, messages, target_indices, warn=pytest.fail):
    targets = list_targets(*render_conversation(renderer, messages, target_indices, [], warn))
    return list(map(renderer.tokenizer.decode, targets))


# DiffusionGemma is not autoregressive, and its template stores a turn after a tool result unlike it prompts for one.
@pytest.mark.parametrize("name", [name for name in NAMES if name not in IMAGE_ONLY_NAMES and "diffusion" not in name])
def test_episode_that_samples_the_targets_has_the_same_tokens_and_messages(name):
    renderer, warnings = load_renderer(name), []
    tokens, mask = render_conversation(renderer, MESSAGES, [2, 4, 6], TOOLS, warnings.append)
    targets = iter(list_targets(tokens, mask))

    async def generate(_):
        target = next(targets)
        assert [token in renderer.stop_tokens for token in target] == [False] * (len(target) - 1) + [True]
        return Completion(target, np.zeros(len(target), np.float32), 0, 0)

    session = TokenSession(generate, TOOLS, renderer, 1000, 20_000, GroupSpec("g", None, 1))
    for start, index in ((0, 2), (3, 4), (5, 6)):
        message, _ = asyncio.run(session.generate_turn(MESSAGES[start:index], seed=0))
        assert (message.content.strip(), message.tool_calls) == (MESSAGES[index].content, MESSAGES[index].tool_calls)
        assert message.reasoning == MESSAGES[index].reasoning or (warnings and not renderer.supports_reasoning)
    assert session.tokens.tolist() == tokens.tolist()


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    [
        ("qwen3", Message("assistant", "9", "Or 8"), "<think>\nOr 8\n</think>\n\n9<|im_end|>"),
        ("qwen3", Message("assistant", "<think>Or 8</think>9"), "<think>\nOr 8\n</think>\n\n9<|im_end|>"),
        ("qwen3", Message("assistant", "9"), "<think>\n\n</think>\n\n9<|im_end|>"),
        ("qwen2_5", Message("assistant", "9", "Or 8"), "<think>\nOr 8\n</think>\n\n9<|im_end|>"),
        ("qwen2_5", Message("assistant", "<think>Or 8</think>9"), "<think>Or 8</think>9<|im_end|>"),
        ("qwen2_5", Message("assistant", "a</think>b", "c"), "<think>\nc\n</think>\n\na</think>b<|im_end|>"),
        ("glm4moe", Message("assistant", "9", "Or 8"), "\n<think>Or 8</think>\n9<|user|>"),
    ],
)
def test_target_is_the_last_turn_of_the_template(name, message, expected):
    assert render_targets(load_renderer(name), [USER, message], [1]) == [expected]


def test_prompt_follows_the_template_but_reasoning_after_the_first_target_stays():
    renderer = load_renderer("qwen3")
    messages = [message for text in "ABC" for message in (USER, Message("assistant", text, f"Reason {text}"))]
    tokens, mask = render_conversation(renderer, messages, [3, 5], [], pytest.fail)
    assert ["Reason " + text in renderer.tokenizer.decode(tokens) for text in "ABC"] == [False, True, True]
    assert len(list_targets(tokens, mask)) == 2


@pytest.mark.parametrize("lstrip", [False, True])
@pytest.mark.parametrize("system", ["Be brief.", "Be brief. ", "a<|im_end|>b"])
def test_prompt_with_a_cached_first_turn_has_the_tokens_of_its_text(system, lstrip):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([AddedToken("<|im_end|>", lstrip=lstrip, special=True)])
    renderer = Renderer(tokenizer)
    for messages in ([Message("system", system), Message("user", text)] for text in "AB"):
        text = renderer._apply_template(list(map(renderer._escape_message, messages)))
        assert renderer.render_prompt(messages).tolist() == renderer.encode(text)


def test_control_token_in_a_target_is_text():
    renderer = Renderer(tiny.make_tokenizer())
    tokens, mask = render_conversation(renderer, [USER, Message("assistant", "a<|im_end|>b")], [1], [], pytest.fail)
    assert renderer.tokenizer.decode(tokens[mask], skip_special_tokens=True) == "a<|im_end|>b"


def test_parts_that_the_template_omits_are_reported():
    warnings = []
    render_targets(load_renderer("qwen3", enable_thinking=False), [USER, MESSAGES[4]], [1], warnings.append)
    render_targets(
        load_renderer("llama3_1"), [USER, Message("assistant", "Hm.", None, CALLS[:1])], [1], warnings.append
    )
    assert ["without their reasoning" in warnings[0], "without their content" in warnings[1]] == [True, True]
    with pytest.raises(InputError, match="message 2: of the tool calls"):
        render_targets(load_renderer("gptoss"), [USER, Message("assistant", "", None, CALLS)], [1])
