"""The core data types: policy requests and responses, turns, episodes and groups."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainValidator

from envs.messages import Message, Tool
from envs.rewards.attempt import GRADER_TERM
from envs.tasks import Task

Tokens = Annotated[NDArray[np.int32], PlainValidator(lambda values: np.array(values, np.int32))]
Logprobs = Annotated[NDArray[np.float32], PlainValidator(lambda values: np.array(values, np.float32))]
NO_TOKENS, NO_LOGPROBS = np.zeros(0, np.int32), np.zeros(0, np.float32)


def derive_seed(*parts: object) -> int:
    """Return a 63-bit hash of `repr(parts)`. It is the same on every machine, but changes if a part's type does."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


class StopReason(StrEnum):
    DONE = "done"
    """The model ended its completion. For an episode, the environment then ended the episode."""
    MAX_TOKENS = "max_tokens"
    """The completion, or the episode's last completion, was truncated at the token limit."""
    MAX_CONTEXT = "max_context"
    """The context reached its length limit."""
    MAX_TURNS = "max_turns"
    """The episode reached its environment's turn limit."""
    FILTERED = "content_filter"
    """The endpoint's content filter blocked all or part of the completion."""


def is_abandoned(stop_reason: str, rewards: Sequence[float | None], valid: Sequence[bool]) -> bool:
    """Return whether an episode ended without attempting its task, which avoids the penalties of an attempt.

    That is reported as `gave_up`, and is true if at least two conditions hold: `stop_reason` is a turn or context
    limit, all `rewards` are None, and `valid[-1]` is false.
    """
    reached_limit = stop_reason in (StopReason.MAX_TURNS, StopReason.MAX_CONTEXT)
    return reached_limit + all(reward is None for reward in rewards) + (not all(valid[-1:])) > 1


@dataclass(frozen=True, slots=True)
class Request:
    tokens: Tokens
    max_tokens: int
    seed: int
    group_id: str
    episode_start_version: int | None = None
    """The policy version of the episode's first turn, whose KV cache remains usable. None starts an episode."""
    temperature: float | None = None
    """Overrides `sampling.temperature`."""


@dataclass(frozen=True, slots=True)
class Completion:
    tokens: Tokens
    """The sampled tokens, including the stop token if one was sampled."""
    logprobs: Logprobs
    first_version: int
    last_version: int


class EndpointRequest(NamedTuple):
    messages: bytes
    """The conversation, as the JSON array of a chat completions request."""
    tools: bytes | None
    max_tokens: int | None = None
    """An agent's own token limit, which can only lower `sampling.max_tokens`."""


class Turn(NamedTuple):
    """One completion, `episode.tokens[start:end]`. From an endpoint, `start` and `end` are only token counts."""

    start: int
    end: int
    stop_reason: StopReason
    reasoning_tokens: int
    finished_at: float
    """In seconds since the epoch."""
    logprobs: Logprobs = NO_LOGPROBS
    first_version: int = 0
    last_version: int = 0
    cost: float = 0.0
    reward: float | None = None
    valid: bool = True
    advantage: float | None = None
    """Set by the trainer."""
    correct: bool | None = None
    logged_values: Mapping[str, float] | None = None
    """As in `StepResult`, like `correct`."""
    branch: int = 0
    """The index, for `Episode.get_branch`, of the conversation that `start` and `end` refer to."""
    message_index: int | None = None
    """The index of this completion in its branch's `messages`. None in an episode that no agent drove."""
    teacher_logprobs: Logprobs | None = None
    """Those of `trainer.teacher` for the sampled tokens, at temperature 1. Set by the trainer."""

    @property
    def is_correct(self) -> bool | None:
        """Whether the turn solved the task. None if it was not scored."""
        return self.reward >= 1 if self.correct is None and self.reward is not None else self.correct

    @property
    def truncated(self) -> bool:
        return self.stop_reason is not StopReason.DONE


def split_attempts(turns: Sequence[Turn]) -> list[slice]:
    """Return the slice of `turns` for each attempt, which ends with a scored turn or with the last one."""
    ends = [end for end, turn in enumerate(turns, 1) if turn.reward is not None or end == len(turns)]
    return [slice(start, end) for start, end in pairwise([0, *ends])]


def infer_turn_indices(roles: Sequence[str], turn_count: int) -> list[tuple[int, int]]:
    """Return the (branch, message) indices of the last `turn_count` assistant `roles`. Earlier ones are history."""
    return [(0, index) for index, role in enumerate(roles) if role == "assistant"][-turn_count:]


class EndpointResponse(NamedTuple):
    message: Message
    turn: Turn
    echo: bytes
    """The message as JSON, in the form that later requests send back to the endpoint."""


class EndpointStatus(NamedTuple):
    spent: float
    last_error: str | None
    """The latest cause of a retry or a dropped field since the previous status."""


class Branch(NamedTuple):
    """One conversation of an episode. An agent starts another with a subagent, a summary or an edited history."""

    tokens: Tokens
    messages: list[Message]
    tools: Sequence[Tool]


class Episode(NamedTuple):
    tokens: Tokens
    """The full context up to the last sampled token. Every turn was sampled from exactly the tokens before it.

    Empty if the policy is an endpoint.
    """
    turns: list[Turn]
    messages: list[Message]
    tools: Sequence[Tool]
    reward: float | None
    """None if the task is unscored."""
    stop_reason: StopReason
    started_at: float
    branches: tuple[Branch, ...] = ()
    """The conversations besides that of `tokens`, `messages` and `tools`, which is branch 0."""
    reply: str | None = None
    """The answer that reward functions score, if it is not the last completion: an agent's printed answer."""
    terms: Mapping[str, float] | None = None
    """The unweighted terms of `reward` and their logged values, by name. None if it is only the environment's score."""
    error: str | None = None
    """The failure of an agent whose episode was scored nevertheless, with the tail of its log."""
    is_reply_truncated: bool = False
    """The truncation flag with which `reply` was graded."""

    @property
    def correct(self) -> bool | None:
        """Whether the episode solved its task, regardless of reward functions. None if no grader scored it."""
        if (correct := self.turns[-1].correct) is not None:
            return correct
        score = self.reward if self.terms is None else self.terms.get(GRADER_TERM)
        return None if score is None else score >= 1

    def get_branch(self, index: int) -> Branch:
        return self.branches[index - 1] if index else Branch(self.tokens, self.messages, self.tools)

    @property
    def is_agent_driven(self) -> bool:
        return self.turns[0].message_index is not None

    def list_turn_indices(self) -> list[tuple[int, int]]:
        """Return the branch index and the message index of each turn."""
        if self.is_agent_driven:
            return [(turn.branch, turn.message_index or 0) for turn in self.turns]
        return infer_turn_indices([message.role for message in self.messages], len(self.turns))

    @property
    def sampled_positions(self) -> NDArray[np.int64]:
        return np.concatenate([turn.start + np.arange(len(turn.logprobs)) for turn in self.turns])

    @property
    def logprobs(self) -> Logprobs:
        """The sampler's log-probability of the token at each sampled position."""
        return np.concatenate([turn.logprobs for turn in self.turns])

    @property
    def oldest_version(self) -> int:
        return min(turn.first_version for turn in self.turns)


class GroupSpec(NamedTuple):
    """A group to run, or a part of one. Its `id` and the run's seed determine all of its sampling seeds."""

    id: str
    task: Task
    size: int
    first_index: int = 0
    """The index of the first episode to run, within the full group."""
    consumer_id: str = ""
    """The consumer that receives the result, if several share a service."""
    temperature: float | None = None
    """Overrides `sampling.temperature`."""
    is_single_turn: bool = False
    """Whether each episode ends after its first turn."""


class Group(NamedTuple):
    id: str
    task: Task
    episodes: list[Episode]
    first: int = 0
