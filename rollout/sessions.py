"""One episode's conversation with its policy: in tokens, or in messages if the policy is an endpoint."""

import time
from collections.abc import Awaitable, Callable, Sequence

import numpy as np
import orjson

from envs.messages import Message, Tool, encode_message
from rollout.policy.openai.prompt_truncation import OllamaResponse, TruncationDetector
from rollout.rendering.renderer import Renderer
from rollout.types import (
    NO_TOKENS,
    Completion,
    EndpointRequest,
    EndpointResponse,
    GroupSpec,
    Request,
    StopReason,
    Tokens,
    Turn,
)

type TokenGenerateFunction = Callable[[Request], Awaitable[Completion]]
type ChatGenerateFunction = Callable[[EndpointRequest], Awaitable[EndpointResponse | str]]
"""An endpoint's `generate`. A string result is the endpoint's error message for a context overflow."""


class ContextOverflowError(Exception):
    """A context with no tokens left for another completion."""


class TokenSession:
    def __init__(
        self,
        generate: TokenGenerateFunction,
        tools: Sequence[Tool],
        renderer: Renderer,
        max_tokens: int,
        max_context: int,
        spec: GroupSpec,
        retry_needs_max_tokens: bool = False,
        min_first_tokens: int = 1,
    ) -> None:
        self._generate, self._tools, self._renderer, self._spec = generate, tools, renderer, spec
        self._max_tokens, self._max_context = max_tokens, max_context
        self._min_first_tokens, self._min_retry_tokens = min_first_tokens, max_tokens if retry_needs_max_tokens else 1
        self._since_version: int | None = None
        self._tool_call_count = 0
        self.tokens = NO_TOKENS

    async def generate_turn(self, messages: Sequence[Message], seed: int) -> tuple[Message, Turn]:
        """Append `messages` to the context, sample a completion with `seed`, and return its message and turn."""
        renderer = self._renderer
        new_tokens = (
            renderer.render_continuation(self.tokens, messages)
            if len(self.tokens)
            else renderer.render_prompt(messages, self._tools)
        )
        context = np.concatenate([self.tokens, new_tokens])
        token_limit = min(self._max_tokens, self._max_context - len(context))
        follows_tool_result = bool(messages and messages[-1].call)
        min_later_tokens = 1 if follows_tool_result else self._min_retry_tokens
        if token_limit < (min_tokens := min_later_tokens if len(self.tokens) else self._min_first_tokens):
            raise ContextOverflowError(describe_context_overflow(len(context), self._max_context, min_tokens))
        request = Request(context, token_limit, seed, self._spec.id, self._since_version, self._spec.temperature)
        completion = await self._generate(request)
        if self._since_version is None:
            self._since_version = completion.first_version
        self.tokens = np.concatenate([context, completion.tokens])
        message, reasoning_tokens = renderer.parse_completion(
            completion.tokens, self._tools, self._tool_call_count, follows_tool_result=follows_tool_result
        )
        self._tool_call_count += len(message.tool_calls)
        stop_reason = get_stop_reason(renderer, completion.tokens, token_limit, self._max_tokens)
        metadata = completion.logprobs, completion.first_version, completion.last_version
        return message, Turn(len(context), len(self.tokens), stop_reason, reasoning_tokens, time.time(), *metadata)


class ChatSession:
    tokens = NO_TOKENS

    def __init__(self, generate: ChatGenerateFunction, tools: Sequence[Tool]) -> None:
        self._generate = generate
        self._tools = orjson.dumps(tools) if tools else None
        self._history: list[bytes] = []
        self._truncation_detector = TruncationDetector()

    async def generate_turn(self, messages: Sequence[Message], seed: int) -> tuple[Message, Turn]:
        """Append `messages` to the history, request a completion, and return its message and turn."""
        self._history += [orjson.dumps(encode_message(message, "request")) for message in messages]
        # `seed` is not sent: some providers reject it, and it can crash vLLM's CPU server.
        response = await self._generate(EndpointRequest(b"[%b]" % b",".join(self._history), self._tools))
        if isinstance(response, str):
            raise ContextOverflowError(response)
        if isinstance(response, OllamaResponse) and self._truncation_detector.detect_truncation(messages, response):
            raise ContextOverflowError(describe_prompt_truncation(response.turn.start))
        self._history.append(response.echo)
        return response.message, response.turn


def get_stop_reason(renderer: Renderer, tokens: Tokens, token_limit: int, max_tokens: int) -> StopReason:
    """Return why the completion `tokens` ended. `token_limit` is below `max_tokens` if the context limited it."""
    if renderer.has_stop_token(tokens):
        return StopReason.DONE
    return StopReason.MAX_TOKENS if token_limit == max_tokens else StopReason.MAX_CONTEXT


def describe_prompt_truncation(token_count: int) -> str:
    return f"Ollama truncated the prompt to {token_count} tokens. Increase OLLAMA_CONTEXT_LENGTH."


def describe_context_overflow(token_count: int, max_context: int, reserved_tokens: int) -> str:
    if token_count >= max_context:
        return f"the prompt has {token_count} tokens, but must be shorter than the context length ({max_context})"
    return (
        f"the prompt has {token_count} tokens, so a completion of {reserved_tokens} does not fit the context length "
        f"({max_context}). Set sampling.max_tokens to at most {max_context - token_count}, or raise policy.max_context"
    )
