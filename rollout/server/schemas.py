"""The request and response bodies, from which the OpenAPI document is generated."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from envs.messages import encode_message
from rollout import types

MAX_GROUPS, MAX_GROUP_SIZE = 4096, 1024
MAX_TURNS, MAX_TIMEOUT_SECONDS = 10_000, 7 * 24 * 3600

GroupId = Annotated[str, Field(min_length=1, max_length=128)]
GroupSize = Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE, strict=True)]
IdList = Annotated[list[GroupId], Field(max_length=MAX_GROUPS)]


class _Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class Submission(_Schema):
    tasks: Annotated[list[str | dict[str, Any]], Field(min_length=1, max_length=MAX_GROUPS)]
    """The task of each group: the id of a task that the server loaded, or a task file row."""
    group_size: GroupSize | None = None
    """The number of episodes per group. By default, the server's `group_size`."""
    ids: IdList | None = None
    """The id of each group. It determines the group's seeds, and makes resubmission idempotent."""


class GroupIds(_Schema):
    ids: IdList


class OpenRequest(_Schema):
    id: GroupId = Field(default_factory=lambda: uuid.uuid4().hex)
    """The id of the group. It determines the group's seeds, and makes a retry idempotent."""
    group_size: GroupSize | None = None
    """The number of episodes. By default, the server's `group_size`."""
    max_turns: Annotated[int, Field(ge=1, le=MAX_TURNS, strict=True)] | None = None
    """The limit on the model calls of each episode. By default, the server's `env.max_turns`."""
    timeout: Annotated[float, Field(gt=0, le=MAX_TIMEOUT_SECONDS, strict=True)] | None = None
    """The seconds after which the group fails unless it is finished. By default, the server's `env.timeout`."""


class EpisodeId(_Schema):
    group_id: GroupId
    index: Annotated[int, Field(ge=0, lt=MAX_GROUP_SIZE, strict=True)]
    """The episode's index in the `episodes` of its group's event."""


class EpisodeAccess(EpisodeId):
    base_url: str
    """The base URL for an OpenAI client."""
    anthropic_base_url: str
    api_key: str
    """The agent's only credential. It is valid for this episode's model calls, until the episode ends."""


class FinishRequest(EpisodeId):
    reward: Annotated[float, Field(allow_inf_nan=False, strict=True)]
    answer: str = ""
    """The agent's final answer, whose conversation becomes branch 0. By default, that of the last reply does."""


class WeightFiles(_Schema):
    path: Annotated[str, Field(min_length=1, max_length=4096)]
    """A safetensors file on the server, or a directory of them, inside a directory passed to `--allow`."""


class PolicyInfo(_Schema):
    model: str
    temperature: float
    """The sampling temperature, which also applies to the log-probabilities."""
    version: int
    """0 for the initial weights, incremented by each update."""


class TaskSummary(_Schema):
    task_id: str
    split: str
    domain: str
    difficulty: str
    prompt: str


class Turn(_Schema):
    start: int
    end: int
    """The completion is `tokens[start:end]` of its branch."""
    branch: int
    """0 for the episode's own `tokens`, and otherwise `branches[branch - 1]`."""
    message_index: int | None
    """The completion's index in the `messages` of its branch. Null unless an agent drove the episode."""
    first_version: int
    last_version: int
    """The policy versions that sampled the first and the last token."""
    reward: float | None
    valid: bool
    stop_reason: types.StopReason


class Branch(_Schema):
    tokens: list[int]
    """The full context up to the last sampled token. Empty if the policy is an endpoint."""
    mask: list[int]
    """For each token, 1 if the policy sampled it. A token that branches share has a 1 in only the first of them."""
    logprobs: list[float]
    """For each token, the sampler's log-probability, or 0 where the mask is 0."""
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]


class Episode(Branch):
    branches: list[Branch]
    """An agent's conversations besides branch 0: subagents, summaries and edited histories."""
    turns: list[Turn]
    """The turns of all branches."""
    reward: float | None
    """The grader's score plus the weighted terms. Null if the task is unscored."""
    correct: bool | None = None
    """Whether the episode solved its task. Null if no grader scored it."""
    terms: dict[str, float] | None = None
    """The unweighted terms of `reward` by name, if the server has reward functions."""
    stop_reason: types.StopReason

    @classmethod
    def from_episode(cls, episode: types.Episode) -> Self:
        """Convert the arrays and messages of `episode`. The other fields of this schema and `Turn` are read by name."""
        turns_by_branch = defaultdict(list)
        for turn in episode.turns:
            turns_by_branch[turn.branch].append(turn)
        main, *branches = (
            _encode_branch(episode.get_branch(index), turns_by_branch[index])
            for index in range(1 + len(episode.branches))
        )
        fields = episode._asdict() | main | {"branches": branches, "correct": episode.correct}
        return cls.model_validate(fields, from_attributes=True, extra="ignore")


def _encode_branch(branch: types.Branch, turns: Sequence[types.Turn]) -> dict[str, Any]:
    """Return the fields of a `Branch`, whose mask selects the tokens of `turns`."""
    mask, logprobs = np.zeros(len(branch.tokens), int), np.zeros(len(branch.tokens))
    for turn in turns:
        span = slice(turn.start, turn.start + len(turn.logprobs))
        mask[span], logprobs[span] = 1, turn.logprobs
    arrays = {"tokens": branch.tokens.tolist(), "mask": mask.tolist(), "logprobs": logprobs.tolist()}
    return arrays | {"messages": list(map(encode_message, branch.messages)), "tools": list(branch.tools)}


class GroupResult(_Schema):
    id: str
    task_id: str
    status: Literal["finished", "failed", "cancelled"]
    episodes: list[Episode] = []
    """Empty unless the status is `finished`."""
    error: str | None = None
    """The cause, if the status is `failed`."""


class Event(GroupResult):
    cursor: str
    """Reading from this cursor acknowledges this event and all earlier ones."""


class EventPage(_Schema):
    events: list[Event]
    remaining: int
    """The number of submitted groups whose event comes after this page."""


class ErrorResponse(_Schema):
    detail: str
