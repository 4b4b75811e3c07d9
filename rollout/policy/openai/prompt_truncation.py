"""Detection of Ollama's silent prompt truncation from `usage.prompt_tokens`.

Other servers are not checked: some exclude cached tokens from that count, or route turns to different tokenizers.
"""

from collections.abc import Sequence

from envs.messages import Message
from rollout.types import EndpointResponse

_MIN_TOKENS_PER_WORD = 0.9


class OllamaResponse(EndpointResponse):
    """A response with Ollama's `system_fingerprint`. `turn.start` counts all prompt tokens, cached or not."""


class TruncationDetector:
    """A running lower bound on the token count of one conversation's prompt."""

    def __init__(self) -> None:
        self._word_count = 0
        self._reasoning_bytes = 0
        """An upper bound on the tokens of echoed reasoning, which a template may omit from a later prompt."""
        self._baselines: dict[str, float] = {}
        """Tokens beyond the word count in earlier prompts, by last role, which can determine if tools are rendered."""

    def detect_truncation(self, new_messages: Sequence[Message], response: OllamaResponse) -> bool:
        """Return whether the prompt of `response` was truncated. Call once per turn, with its `new_messages`."""
        self._word_count += sum(
            len(message.content.split()) for message in new_messages if message.role in ("user", "tool")
        )
        last_role = new_messages[-1].role if new_messages else "assistant"
        excess_tokens = response.turn.start - self._word_count * _MIN_TOKENS_PER_WORD
        baseline = self._baselines.get(last_role, 0)
        self._baselines[last_role] = max(baseline, excess_tokens - self._reasoning_bytes)
        if response.message.reasoning and response.message.tool_calls:
            self._reasoning_bytes += len(response.echo)
        return response.turn.start > 0 and excess_tokens < baseline
