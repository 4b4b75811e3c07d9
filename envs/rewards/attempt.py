"""The input of a grader or a reward function, and its result."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from envs.messages import THINK_CLOSE, THINK_OPEN, Message
from envs.tasks import Task

GRADER_TERM = "grader"
"""The name of the environment's own score among the terms of a reward."""


class SampledTokens(NamedTuple):
    """The tokens of an attempt. Its functions are None without token ids, as from an endpoint."""

    token_count: int = 0
    get_ids: Callable[[], list[int]] | None = None
    decode_text: Callable[[], str] | None = None
    policy_version: int = 0
    max_steps: int = 0
    """The `steps` setting in training."""


current_tokens: ContextVar[Callable[[], SampledTokens]] = ContextVar("current_tokens", default=SampledTokens)
"""A function that returns the tokens of the completion in `Environment.step`. The episode loop sets it."""


class Attempt(NamedTuple):
    """One attempt at `task`, or in an environment without attempts a whole episode."""

    task: Task
    prompt: Sequence[Message]
    """The messages before the episode's first completion."""
    messages: Sequence[Message]
    """The attempt's completions, and the messages between them. The last one has the reply."""
    truncated: bool
    get_tokens: Callable[[], SampledTokens]
    correct: bool | None = None
    """The grader's verdict, which only reward functions receive."""

    @property
    def reply(self) -> str:
        """The last completion without its reasoning. An unclosed think block contains no reply."""
        content = self.messages[-1].content
        return "" if content.lstrip().startswith(THINK_OPEN) else content

    @property
    def reasoning(self) -> str:
        return "\n".join(message.reasoning for message in self.messages if message.reasoning)

    @property
    def raw_reply(self) -> str:
        """The attempt's text with its reasoning: as it was sampled if there are token ids, else in think tags."""
        if decode_text := self.get_tokens().decode_text:
            return decode_text()
        return "\n".join(map(_join_reasoning, self.messages))


def _join_reasoning(message: Message) -> str:
    if not message.reasoning:
        return message.content
    if message.content == THINK_OPEN:  # The block is unclosed.
        return f"{THINK_OPEN}\n{message.reasoning}"
    return f"{THINK_OPEN}\n{message.reasoning}\n{THINK_CLOSE}\n{message.content}"


class Grade(NamedTuple):
    score: float | None
    """None if the function does not apply to the attempt."""
    correct: bool | None = None
    feedback: str | None = None
    logged_values: Mapping[str, Any] | None = None
    """The other numbers of a dict result, by key."""
    cost: float = 0.0
