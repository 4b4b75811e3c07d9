"""Sampling of one reply in a call's context: in tokens, or in messages if the policy is an endpoint."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np
import orjson

from envs.errors import InputError
from envs.messages import THINK_OPEN, Message, encode_message, format_call_id
from rollout.policy.openai.prompt_truncation import OllamaResponse, TruncationDetector
from rollout.proxy.protocol import ApiError, ContextLengthError, ModelRequest
from rollout.proxy.tree import Call, join_tokens, list_path
from rollout.rendering.renderer import Renderer
from rollout.rendering.tool_parsers import format_hermes_call
from rollout.sessions import ChatGenerateFunction, TokenGenerateFunction, describe_prompt_truncation, get_stop_reason
from rollout.types import NO_TOKENS, EndpointRequest, GroupSpec, Request, StopReason, Tokens, Turn

_TYPICAL_TOKEN_BYTES, _TYPICAL_MAX_TOKEN_LENGTH = 4, 8


class _EndpointState(NamedTuple):
    messages: bytes
    """A call's new messages and its reply, as comma-separated JSON objects."""
    truncation_detector: TruncationDetector


class Sample(NamedTuple):
    message: Message
    """The reply as the client receives it."""
    turn: Turn
    stop_sequence: str | None
    tokens: Tokens = NO_TOKENS
    """The tokens of the new messages and of the reply."""
    endpoint_state: _EndpointState | None = None


@dataclass
class TokenSampler:
    generate: TokenGenerateFunction
    renderer: Renderer
    max_tokens: int
    max_context: int
    spec: GroupSpec
    _tool_call_indices: "count[int]" = field(default_factory=count, init=False)
    _last_sample: tuple[Tokens, Tokens] = field(default=(NO_TOKENS, NO_TOKENS), init=False)
    """The `tokens` of the last sample and the context that ends with them, so that its child need not join its path."""

    def count_tokens(self, parent: Call | None, messages: list[Message], request: ModelRequest) -> int:
        return (parent.turn.end if parent else 0) + len(self._render_messages(parent, messages, request))

    async def sample_reply(
        self, parent: Call | None, messages: list[Message], request: ModelRequest, seed: int
    ) -> Sample:
        """Sample with `seed` after the tokens of `parent` and then `messages`."""
        path, new_tokens = list_path(parent), self._render_messages(parent, messages, request)
        last_tokens, last_context = self._last_sample
        history = last_context if parent and parent.tokens is last_tokens else join_tokens(path)
        context = np.concatenate([history, new_tokens])
        if len(context) >= self.max_context:
            raise self._make_context_error(len(context))
        max_tokens = min(self.max_tokens, request.max_tokens or self.max_tokens)
        token_limit = min(max_tokens, self.max_context - len(context))
        start_version = path[0].turn.first_version if path else None
        completion = await self.generate(
            Request(context, token_limit, seed, self.spec.id, start_version, self.spec.temperature)
        )

        def parse_prefix(length: int) -> tuple[Message, int]:
            follows_tool_result = bool(messages and messages[-1].call)
            tokens = completion.tokens[:length]
            return self.renderer.parse_completion(tokens, request.tools, follows_tool_result=follows_tool_result)

        def has_stop_sequence(length: int) -> bool:
            return _find_stop_sequence(parse_prefix(length)[0], request.stop_sequences) is not None

        length = len(completion.tokens)
        if request.stop_sequences and has_stop_sequence(length):
            # The turn ends where an engine with stop sequences would have ended it.
            length = bisect_left(range(length), True, lo=1, key=has_stop_sequence)
        message, reasoning_tokens = parse_prefix(length)
        tokens = completion.tokens[:length]
        stop_reason = get_stop_reason(self.renderer, tokens, token_limit, max_tokens)
        metadata = completion.logprobs[:length], completion.first_version, completion.last_version
        turn = Turn(len(context), len(context) + length, stop_reason, reasoning_tokens, time.time(), *metadata)
        calls = tuple(call._replace(id=format_call_id(next(self._tool_call_indices))) for call in message.tool_calls)
        sample = _make_sample(message._replace(tool_calls=calls), turn, request)
        self._last_sample = np.concatenate([new_tokens, tokens]), np.concatenate([context, tokens])
        return sample._replace(tokens=self._last_sample[0])

    def _render_messages(self, parent: Call | None, messages: list[Message], request: ModelRequest) -> Tokens:
        # Tokenizing megabytes would block the worker, so text that cannot fit is rejected by its length.
        length = sum(
            len(message.content) + sum(len(call.arguments) for call in message.tool_calls) for message in messages
        )
        length += 0 if parent else len(orjson.dumps(request.tools))
        is_long = length > self.max_context * _TYPICAL_MAX_TOKEN_LENGTH
        if is_long and (min_token_count := length // self.renderer.max_token_length) >= self.max_context:
            raise self._make_context_error(min_token_count)
        try:
            if parent:
                return self.renderer.render_continuation(parent.tokens, messages)
            return self.renderer.render_prompt(messages, request.tools)
        except InputError as error:
            raise ApiError(str(error)) from None

    def _make_context_error(self, token_count: int) -> ContextLengthError:
        return ContextLengthError(
            f"This model's maximum context length is {self.max_context} tokens. "
            f"However, your messages resulted in {token_count} tokens.",
            f"{token_count} tokens > {self.max_context - 1} maximum",
        )


@dataclass
class EndpointSampler:
    generate: ChatGenerateFunction

    def count_tokens(self, parent: Call | None, messages: list[Message], request: ModelRequest) -> int:
        """Estimate the count from the size of the request, since the endpoint's tokenizer is unknown."""
        encoded = orjson.dumps([request.tools, *[encode_message(message, "request") for message in messages]])
        history_bytes = sum(len(call.endpoint_state.messages) for call in list_path(parent))
        return (history_bytes + len(encoded)) // _TYPICAL_TOKEN_BYTES

    async def sample_reply(
        self, parent: Call | None, messages: list[Message], request: ModelRequest, seed: int
    ) -> Sample:
        """Request a reply to the conversation of `parent` and then `messages`. Some providers reject a `seed`."""
        history = [call.endpoint_state.messages for call in list_path(parent)]
        encoded = [orjson.dumps(encode_message(message, "request")) for message in messages]
        tools = orjson.dumps(request.tools) if request.tools else None
        conversation = b"[%b]" % b",".join(history + encoded)
        response = await self.generate(EndpointRequest(conversation, tools, request.max_tokens))
        if isinstance(response, str):
            raise ContextLengthError(response, response)
        detector = parent.endpoint_state.truncation_detector if parent else TruncationDetector()
        if isinstance(response, OllamaResponse) and (detector := deepcopy(detector)).detect_truncation(
            messages, response
        ):
            detail = describe_prompt_truncation(response.turn.start)
            raise ContextLengthError(detail, detail)
        sample = _make_sample(response.message, response.turn, request)
        is_unchanged = sample.message == response.message
        echo = response.echo if is_unchanged else orjson.dumps(encode_message(sample.message, "request"))
        return sample._replace(endpoint_state=_EndpointState(b",".join([*encoded, echo]), detector))


def _find_stop_sequence(message: Message, sequences: Sequence[str]) -> str | None:
    """Return the one of `sequences` that occurs first in the content of `message`, or None."""
    found = [sequence for sequence in sequences if sequence in message.content]
    return min(found, key=message.content.index, default=None)


def _make_sample(message: Message, turn: Turn, request: ModelRequest) -> Sample:
    """Return `message` as the client receives it. A malformed tool call becomes text, so that no agent runs it."""
    if stop_sequence := _find_stop_sequence(message, request.stop_sequences):
        message = message._replace(content=message.content.partition(stop_sequence)[0], tool_calls=())
        turn = turn._replace(stop_reason=StopReason.DONE)
    calls, texts = [], [message.content.removesuffix(THINK_OPEN) if message.reasoning else message.content]
    for call in message.tool_calls:
        if call.name and call.parse_arguments() is not None:
            calls.append(call)
        else:
            texts.append(format_hermes_call(call) if call.name else call.arguments)
    if len(texts) > 1:
        turn = turn._replace(valid=False)
    calls = calls if request.constraints.allows_parallel_calls else calls[:1]
    message = message._replace(content="\n".join(filter(None, texts)), tool_calls=tuple(calls))
    return Sample(message, turn, stop_sequence)
