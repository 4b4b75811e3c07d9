"""Chat messages and tool calls, and their one conversion to and from OpenAI's JSON format."""

import json
from typing import Any, Literal, NamedTuple

import orjson

from envs.support.json_io import normalize_keys, parse_json

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
ROLES: dict[str, Literal["system", "user", "assistant", "tool"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
}


Tool = dict[str, Any]
"""A tool as OpenAI's API describes one: `{"type": "function", "function": {"name", "description", "parameters"}}`."""


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """The raw text from the model, which may be invalid JSON."""

    def parse_arguments(self) -> dict[str, Any] | None:
        """Return `arguments` as a dict, or None if they are not one JSON object."""
        try:
            value = parse_json(self.arguments)
        except ValueError:
            return None
        return value if isinstance(value, dict) else None


class Message(NamedTuple):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    call: ToolCall | None = None
    """The call that a tool message answers."""
    is_error: bool = False
    """Whether that call failed."""

    @classmethod
    def from_completion(cls, text: str) -> "Message":
        """Return `text` as an assistant message. A closed think block at its start becomes `reasoning`."""
        stripped = text.lstrip()
        if stripped.startswith(THINK_OPEN):
            reasoning, closing_tag, content = stripped.removeprefix(THINK_OPEN).partition(THINK_CLOSE)
            if closing_tag:
                return cls("assistant", content.lstrip(), reasoning.strip() or None)
        return cls("assistant", text)


def make_tool(name: str, description: str, parameters: dict[str, Any]) -> Tool:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def format_call_id(index: int) -> str:
    """Return an id for call number `index`. Some chat templates require nine letters and digits."""
    return f"call{index + 1:05d}"


def encode_message(message: Message, target: Literal["row", "request", "task"] = "row") -> dict[str, Any]:
    """Return `message` in OpenAI's format, with the optional fields that `target` takes.

    A `row` of a dump, which is also the input of a chat template, has parsed arguments and the tool's name with each
    result. A `request` to an endpoint has no reasoning. A `task` in a task file keeps `is_error`.
    """
    fields: dict[str, Any] = {"role": message.role}
    if call := message.call:
        fields = {"role": "tool", "tool_call_id": call.id} | ({"name": call.name} if target == "row" else {})
    if message.reasoning and target != "request":
        fields["reasoning_content"] = message.reasoning
    fields["content"] = message.content
    if message.tool_calls:
        fields["tool_calls"] = [
            _encode_call(call, index, is_row=target == "row") for index, call in enumerate(message.tool_calls)
        ]
    if message.is_error and target == "task":
        fields["is_error"] = True
    return fields


def _encode_call(call: ToolCall, index: int, *, is_row: bool) -> dict[str, Any]:
    function = {"name": call.name, "arguments": encode_arguments(call) if is_row else call.arguments}
    return {"id": call.id, "type": "function", **({"index": index} if is_row else {}), "function": function}


def encode_arguments(call: ToolCall) -> dict[str, Any] | str:
    """Return `call.arguments` as a dict, or as text if not an object or if JSON readers reject a number or depth."""
    parsed = call.parse_arguments() if call.name else None
    try:
        decoded = orjson.loads(call.arguments)
        orjson.dumps([[[[[[[[[decoded]]]]]]]]])  # Check the depth limit at the nesting level of a branch in a dump row.
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return call.arguments
    return decoded if parsed is not None and decoded == parsed else call.arguments


def decode_messages(column: str, value: object) -> list[Message]:
    """Decode `value`, a list of message dicts or its JSON text. A `ValueError` names `column`."""
    try:
        items = parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"{column}: {error}") from None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(f'{column} must be a list of messages such as {{"role": "user", "content": "..."}}')
    messages: list[Message] = []
    calls: dict[str, ToolCall] = {}
    for number, item in enumerate(items, 1):
        try:
            messages.append(_decode_message(normalize_keys(item.items()), calls))
        except ValueError as error:
            raise ValueError(f"{column}: message {number}: {error}") from None
        calls.update((call.id, call) for call in messages[-1].tool_calls)
    return messages


def _decode_message(item: dict[str, Any], calls: dict[str, ToolCall]) -> Message:
    role_name = item.get("role") or item.get("from")
    role = ROLES.get(str(role_name).strip().lower())
    if role is None:
        raise ValueError(f"role must be system, user, assistant or tool, got {role_name!r:.40}")
    if not item.keys() & {"content", "value", "tool_calls"}:
        raise ValueError(f"no content; its keys are {list(item)!r:.200}")
    call = calls.get(str(item.get("tool_call_id")))
    if role == "tool" and call is None:
        raise ValueError(f"tool_call_id {item.get('tool_call_id')!r:.60} is not the id of an earlier tool call")
    return Message(
        role,
        decode_content(item.get("content", item.get("value"))),
        decode_content(item.get("reasoning_content")) or None,
        decode_tool_calls(item.get("tool_calls") or []),
        call,
        item.get("is_error") is True,
    )


def decode_content(content: object) -> str:
    """Return the text of `content`: null, a string or a list of text parts. Otherwise raise `ValueError`."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ValueError(f"content must be text, got {content!r:.60}")
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise ValueError(f"content must be text, got the part {part!r:.60}")
    return "\n".join([part["text"] for part in content])


def decode_tool_calls(items: Any) -> tuple[ToolCall, ...]:
    try:
        fields = [(item["id"], item["function"]["name"], item["function"]["arguments"]) for item in items]
        return tuple(
            ToolCall(str(call_id), str(name), arguments if isinstance(arguments, str) else json.dumps(arguments))
            for call_id, name, arguments in fields
        )
    except (KeyError, TypeError):
        raise ValueError("each of tool_calls needs an id, and a function with a name and arguments") from None
