"""Conversion of an episode to a trace, in version 3 of the pi coding agent's event format."""

import time
from functools import lru_cache
from typing import Any

from envs.messages import Message, encode_arguments
from rollout.types import Episode, StopReason, Turn

_STOP_REASONS = {StopReason.DONE: "stop", StopReason.FILTERED: "error"}
_HISTORY_TURN = Turn(0, 0, StopReason.DONE, 0, 0)
"""The placeholder for an assistant message that is only context."""


def build_trace_events(
    episode: Episode, session_id: str, task_id: str, provider: str, model: str
) -> list[dict[str, Any]]:
    """Return the trace of `episode`. Branches are nested, since `teich` concatenates all top-level messages."""
    turns = dict(zip(episode.list_turn_indices(), episode.turns, strict=False))

    def add_branch(chain: _EventChain, branch_index: int) -> None:
        branch = episode.get_branch(branch_index)
        if branch.tools:
            chain.add_custom_event("tools", "teich-available-tools", {"tools": branch.tools})
        for index, message in enumerate(branch.messages):
            if message.role == "system":
                chain.add_custom_event(index, "teich-system-prompt", {"systemPrompt": message.content})
                continue
            if turn := turns.get((branch_index, index)):
                chain.set_time(turn.finished_at)
            if message.role == "assistant":
                body = _encode_assistant_message(message, turn or _HISTORY_TURN, provider, model)
            else:
                body = _encode_input_message(message)
            body["timestamp"] = chain.milliseconds
            chain.add_event("message", index, {"message": body})

    main = _EventChain(session_id, episode.started_at)
    header = {"type": "session", "version": 3, "id": session_id, "timestamp": main.timestamp}
    main.add_event("model_change", "model", {"provider": provider, "modelId": model})
    main.add_event("session_info", "info", {"name": task_id})
    add_branch(main, 0)
    for index in range(1, len(episode.branches) + 1):
        add_branch(nested := _EventChain(f"{session_id}_branch{index}", episode.started_at), index)
        main.add_custom_event(f"branch{index}", "rollout-branch", {"branch": index, "events": nested.events})
    if episode.is_agent_driven:
        main.add_custom_event("reply", "rollout-reply", {"reply": episode.reply or ""})
    return [header | {"cwd": "/workspace", "harness": "pi"}, *main.events]


class _EventChain:
    """A list of events, each the child of the previous one."""

    def __init__(self, id_prefix: str, seconds: float) -> None:
        self._id_prefix = id_prefix
        self._parent_id: str | None = None
        self.events: list[dict[str, Any]] = []
        self.set_time(seconds)

    def set_time(self, seconds: float) -> None:
        self.milliseconds = int(seconds * 1000)
        self.timestamp = f"{_format_whole_seconds(self.milliseconds // 1000)}.{self.milliseconds % 1000:03d}Z"

    def add_event(self, kind: str, label: object, fields: dict[str, Any]) -> None:
        parent_id, self._parent_id = self._parent_id, f"{self._id_prefix}_{label}"
        self.events.append(
            {"type": kind, "id": self._parent_id, "parentId": parent_id, "timestamp": self.timestamp, **fields}
        )

    def add_custom_event(self, label: object, custom_type: str, data: dict[str, Any]) -> None:
        self.add_event("custom", label, {"customType": custom_type, "data": data})


def _encode_input_message(message: Message) -> dict[str, Any]:
    content = [{"type": "text", "text": message.content}]
    if not (call := message.call):
        return {"role": "user", "content": content}
    return {
        "role": "toolResult",
        "toolCallId": call.id,
        "toolName": call.name,
        "content": content,
        "isError": message.is_error,
    }


def _encode_assistant_message(message: Message, turn: Turn, provider: str, model: str) -> dict[str, Any]:
    blocks: list[dict[str, Any]] = []
    if message.reasoning:
        blocks.append({"type": "thinking", "thinking": message.reasoning})
    if message.content:
        blocks.append({"type": "text", "text": message.content})
    for call in message.tool_calls:
        # The format requires an object. The prefix prevents `teich` from parsing the text again.
        if not isinstance(arguments := encode_arguments(call), dict):
            arguments = {"error": f"Unparsed: {arguments}"}
        blocks.append({"type": "toolCall", "id": call.id, "name": call.name, "arguments": arguments})
    stop_reason = _STOP_REASONS.get(turn.stop_reason, "length")
    return {
        "role": "assistant",
        "content": blocks,
        "api": "openai-completions",
        "provider": provider,
        "model": model,
        "usage": {
            "input": turn.start,
            "output": turn.end - turn.start,
            "cacheRead": 0,
            "cacheWrite": 0,
            "totalTokens": turn.end,
            "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0, "total": turn.cost},
        },
        "stopReason": "toolUse" if message.tool_calls and stop_reason == "stop" else stop_reason,
    }


@lru_cache(maxsize=256)
def _format_whole_seconds(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))
