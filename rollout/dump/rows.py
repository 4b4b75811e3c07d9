"""Conversion of an episode to a row of the published format."""

import hashlib
from typing import Any

import orjson

from envs.messages import Message, encode_message
from rollout.dump.schema import Row, RowAgent, RowBranch
from rollout.types import Episode, Group, StopReason, infer_turn_indices

_ERROR_MESSAGES = {
    StopReason.MAX_TOKENS: "The last reply was cut at the token limit.",
    StopReason.MAX_CONTEXT: "The context was full.",
    StopReason.MAX_TURNS: "The episode reached the limit on turns.",
    StopReason.FILTERED: "The endpoint withheld the last reply.",
}


def format_session_id(episode_number: int) -> str:
    return f"session_{episode_number:06d}"


def parse_session_number(session_id: str) -> int:
    return int(str(session_id).removeprefix("session_"))


def make_row(episode: Episode, group: Group, run_id: str, task_number: int, episode_number: int) -> Row:
    task, turns = group.task, episode.turns
    prompt_tokens = sum(turn.start for turn in turns)
    total_tokens = sum(turn.end for turn in turns)
    reasoning_tokens = sum(turn.reasoning_tokens for turn in turns)
    prompt = task.prompt or next((message.content for message in episode.messages if message.role == "user"), "")
    messages = _list_sampled_messages(episode) if episode.is_agent_driven else episode.messages
    row: Row = {
        "prompt": prompt,
        "tools": episode.tools,
        "messages": [encode_message(message) for message in episode.messages],
        "metadata": {
            "prompt_id": f"prompt_{task_number:06d}_{hashlib.sha256(prompt.strip().encode()).hexdigest()[:12]}",
            "run_id": run_id,
            "session_id": format_session_id(episode_number),
            "turns": len(turns),
            "completed": episode.stop_reason is StopReason.DONE and not episode.error,
            "tool_calls_count": sum(len(message.tool_calls) for message in messages),
            "error": episode.error or _ERROR_MESSAGES.get(episode.stop_reason),
            "retryable": False,
            "task_id": task.task_id,
            "label": task.label or None,
            "split": task.split,
            "domain": task.domain,
            "difficulty": task.difficulty,
            "group_id": group.id,
            "reward": _round_value(episode.reward),
            "step_rewards": [_round_value(turn.reward) for turn in turns],
            "valid": [turn.valid for turn in turns],
            "truncated": [turn.truncated for turn in turns],
            "advantages": [_round_value(turn.advantage) for turn in turns],
            "stop_reason": episode.stop_reason,
            "policy_versions": [[turn.first_version, turn.last_version] for turn in turns],
            "correct": (correct := episode.correct),
            "step_correct": [None if correct is None else turn.is_correct for turn in turns],
            "reward_terms": {name: _round_value(value) for name, value in (episode.terms or {}).items()},
        },
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": total_tokens - prompt_tokens - reasoning_tokens,
            "reasoning_tokens": reasoning_tokens,
            "total_tokens": total_tokens,
            "cost": _round_value(sum(turn.cost for turn in turns)),
        },
    }
    if episode.is_agent_driven:
        row["agent"] = _encode_agent_fields(episode)
    return row


def has_agent_failure(row: Row) -> bool:
    """Return whether the episode of `row` had an `Episode.error`. The row's `error` may only describe a limit."""
    return row["metadata"]["error"] not in (None, *_ERROR_MESSAGES.values())


def list_branches(row: Row) -> list[RowBranch]:
    """Return the conversations of `row`, by branch index."""
    main: RowBranch = {"tools": row["tools"], "messages": row["messages"]}
    return [main, *agent["branches"]] if (agent := row.get("agent")) else [main]


def list_turn_indices(row: Row) -> list[tuple[int, int]]:
    """Return the branch index and the message index of each turn of `row`."""
    if agent := row.get("agent"):
        return list(zip(agent["turn_branches"], agent["turn_message_indices"], strict=True))
    return infer_turn_indices([message["role"] for message in row["messages"]], row["metadata"]["turns"])


def _list_sampled_messages(episode: Episode) -> list[Message]:
    return [episode.get_branch(branch).messages[index] for branch, index in episode.list_turn_indices()]


def _encode_agent_fields(episode: Episode) -> RowAgent:
    turn_indices = episode.list_turn_indices()
    return {
        "reply": episode.reply or "",
        "turn_branches": [branch for branch, _ in turn_indices],
        "turn_message_indices": [index for _, index in turn_indices],
        "branches": [
            {"tools": branch.tools, "messages": [encode_message(message) for message in branch.messages]}
            for branch in episode.branches
        ],
    }


def _round_value[Value: (float, float | None)](value: Value) -> Value:
    """Round `value` to the ten decimals that `datasets` keeps, so that every reader gets the same number."""
    return value and round(value, 10)


def encode_json_lines(*values: Any) -> bytes:
    """Encode `values` as JSON Lines. Escape Unicode's other line separators, on which some readers split."""
    data = b"".join([orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE) for value in values])
    if not data.isascii():
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data
