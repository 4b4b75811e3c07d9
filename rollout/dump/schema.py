"""The published row format. The dataset card's features and the viewer's parser are derived from it."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict


class RowMetadata(TypedDict):
    """The fields up to `retryable` are those of the upstream format. A row of an earlier release may lack others."""

    prompt_id: str
    run_id: str
    session_id: str
    turns: int
    completed: bool
    tool_calls_count: int
    error: str | None
    retryable: bool
    task_id: str
    label: str | None
    split: str
    domain: str
    difficulty: str
    group_id: str
    reward: float | None
    step_rewards: list[float | None]
    valid: list[bool]
    truncated: list[bool]
    advantages: list[float | None]
    stop_reason: str
    policy_versions: list[list[int]]
    correct: bool | None
    step_correct: list[bool | None]
    reward_terms: dict[str, float]


class RowUsage(TypedDict):
    """Sums over turns, as an endpoint bills them: each turn's prompt is its full context."""

    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    total_tokens: int
    cost: float


class RowBranch(TypedDict):
    tools: Sequence[dict[str, Any]]
    messages: list[dict[str, Any]]


class RowAgent(TypedDict):
    """The fields of an agent's episode. Branch 0 is the row's own `tools` and `messages`; `branches` has the others."""

    reply: str
    turn_branches: list[int]
    turn_message_indices: list[int]
    branches: list[RowBranch]


class Row(TypedDict):
    prompt: str
    tools: Sequence[dict[str, Any]]
    messages: list[dict[str, Any]]
    metadata: RowMetadata
    usage: RowUsage
    agent: NotRequired[RowAgent]
