"""Conversion of a row to supervised examples: one (prompt, completion) pair for each target completion."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from envs.messages import Tool
from envs.settings import EnvSettings
from rollout.dump.rows import list_branches, list_turn_indices
from rollout.dump.schema import Row, RowMetadata

Messages = list[dict[str, Any]]


class SftExample(NamedTuple):
    prompt: Messages
    completion: Messages
    """Exactly one assistant message: a longer completion would make tool results and feedback targets too."""
    tools: Sequence[Tool]

    @property
    def has_earlier_completion(self) -> bool:
        return any(message["role"] == "assistant" for message in self.prompt)


def make_examples(row: Row, env: EnvSettings, *, all_steps: bool = False) -> list[SftExample]:
    """Return the examples of `row`, each with its full context. In Quant Desk, a bare answer follows the task."""
    branches, turn_indices, spec = list_branches(row), list_turn_indices(row), env.spec
    examples = []
    # A failed attempt is indistinguishable from a step with no reward yet. Only summed rewards imply that all count.
    has_attempts = spec.has_attempts or not (all_steps or env.reward == "sum" or row.get("agent"))
    for turn in _select_target_turns(row["metadata"], has_attempts=has_attempts):
        branch_index, message_index = turn_indices[turn]
        messages, tools = branches[branch_index]["messages"], branches[branch_index]["tools"]
        completion = messages[message_index]
        is_independent = spec.has_stateless_attempts and not tools and _is_bare_answer(completion)
        prompt_length = turn_indices[0][1] if is_independent else message_index
        examples.append(SftExample(messages[:prompt_length], [completion], tools))
    return examples


def _select_target_turns(metadata: RowMetadata, *, has_attempts: bool) -> list[int]:
    """Return the indices of the valid, untruncated turns: those of the best attempt if `has_attempts`, else all."""
    turn_count, rewards = metadata["turns"], metadata["step_rewards"]
    valid, truncated = metadata.get("valid") or [True] * turn_count, metadata.get("truncated") or [False] * turn_count
    is_usable = [is_valid and not is_truncated for is_valid, is_truncated in zip(valid, truncated, strict=True)]
    turns = range(turn_count)
    if has_attempts and (scored_turns := [turn for turn in turns if rewards[turn] is not None]):
        correct = metadata.get("step_correct") or [False] * turn_count
        best_turn = max(scored_turns, key=lambda turn: (bool(correct[turn]), rewards[turn], is_usable[turn]))
        turns = range(max((turn + 1 for turn in scored_turns if turn < best_turn), default=0), best_turn + 1)
    return [turn for turn in turns if is_usable[turn]]


def _is_bare_answer(completion: dict[str, Any]) -> bool:
    """Return whether `completion` is only a JSON value. Reasoning and prose can refer to earlier attempts."""
    try:
        orjson.loads(completion["content"])
    except orjson.JSONDecodeError:
        return False
    return not completion.get("reasoning_content")
