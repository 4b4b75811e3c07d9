"""The tokens of a stored conversation, as an episode would have them had it sampled the assistant's messages."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from envs.errors import InputError
from envs.messages import Message, Tool
from rollout.rendering.renderer import Renderer
from rollout.rendering.tool_parsers import PROBE_TOOL
from rollout.types import Tokens


def render_conversation(
    renderer: Renderer,
    messages: Sequence[Message],
    target_indices: Sequence[int],
    tools: Sequence[Tool],
    warn: Callable[[str], None],
) -> tuple[Tokens, NDArray[np.bool_]]:
    """Return the tokens of `messages` up to the last of `target_indices`, and the mask of the targets' tokens.

    The messages before the first target are the episode's prompt. `warn` is called if a target loses a part.
    """
    messages, start = list(map(renderer.extract_reasoning, messages)), target_indices[0]
    parts, is_target = [renderer.render_prompt(messages[:start], tools)], [False]
    for index in range(start, target_indices[-1] + 1):
        if (message := messages[index]).role != "assistant":
            continue
        if len(parts) > 1:
            parts.append(renderer.render_continuation(parts[-1], messages[start:index]))
            is_target.append(False)
        follows_tool_result, start = bool(messages[index - 1].call), index + 1
        parts.append(renderer.render_completion(message, follows_tool_result=follows_tool_result))
        is_target.append(index in target_indices)
        if is_target[-1] and (message.tool_calls or message.reasoning):
            parsed, _ = renderer.parse_completion(
                parts[-1],
                (tools or [PROBE_TOOL]) if message.tool_calls else (),
                follows_tool_result=follows_tool_result,
            )
            _check_round_trip(message, parsed, index, warn)
        elif is_target[-1] and not message.content.strip():
            warn("Empty assistant messages are trained on")
    return np.concatenate(parts), np.repeat(is_target, list(map(len, parts)))


def _check_round_trip(message: Message, parsed: Message, index: int, warn: Callable[[str], None]) -> None:
    """Raise `InputError` if `parsed`, which an episode reads from the tokens of `message`, lacks one of its calls."""
    for call in message.tool_calls:
        if call.parse_arguments() is None:
            raise InputError(f"message {index + 1}: arguments must be a JSON object, got {call.arguments!r:.60}")
    expected, actual = ([call.name for call in item.tool_calls] for item in (message, parsed))
    if actual != expected:
        raise InputError(f"message {index + 1}: of the tool calls {expected}, the model's chat template keeps {actual}")
    if (message.reasoning or "").strip() and not parsed.reasoning:
        warn("Messages are trained without their reasoning, which the template disables (see policy.template_args)")
    if message.content.strip() and not parsed.content.strip() and message.content.strip() != parsed.reasoning:
        warn("Messages are trained without their content, which the chat template omits beside a tool call")
