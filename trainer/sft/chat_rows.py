"""Conversion of a row of chat data, in the layouts of TRL, OpenAI, ShareGPT and Alpaca, to a conversation."""

import json
from collections import deque
from typing import Any, NamedTuple

from envs.messages import ROLES, Message, Tool, decode_content, decode_messages, format_call_id
from envs.support.json_io import normalize_keys, parse_json
from envs.task_files.cells import Row, convert_to_text, is_blank, parse_container
from rollout.rendering.turn_format import REASONING_KEYS

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "instruction", "question", "input")
_COMPLETION_COLUMNS = ("completion", "response", "output", "answer")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_ROLE_ALIASES = {"model": "assistant", "function_call": "assistant"} | dict.fromkeys(
    ("function", "function_response", "observation", "ipython"), "tool"
)


class Conversation(NamedTuple):
    messages: list[Message]
    target_indices: list[int]
    """The indices of the assistant messages to train on, in ascending order."""
    tools: list[Tool]
    template_args: dict[str, Any]


def parse_conversation(row: Row) -> Conversation:
    """Return the conversation in `row`, whose keys are lowercase. Raise `ValueError` if it is invalid."""
    cells = {name: value for name, value in row.items() if not is_blank(value)}
    if isinstance(metadata := cells.get("metadata"), dict) and "step_rewards" in metadata:
        raise ValueError("this is a row of a run, with its failed attempts; set --data to the run's directory")
    column, items, first_target = _list_message_items(cells)
    items = _normalize_items(column, items)
    messages = decode_messages(column, items)
    # An assistant's greeting answers no prompt, so a rollout never samples it.
    first_target = max(first_target, next((index for index, item in enumerate(items) if item["role"] == "user"), 1))
    targets = [
        index
        for index, item in enumerate(items)
        if index >= first_target and item["role"] == "assistant" and item["weight"]
    ]
    if not targets:
        raise ValueError(f"{column} has no assistant message to train on: one after a prompt, with a weight of 1")
    system_column = _find_column(cells, _SYSTEM_COLUMNS)
    if system_column and (system := Message("system", decode_content(cells[system_column]))) not in messages:
        messages, targets = [system, *messages], [index + 1 for index in targets]
    if not isinstance(template_args := _parse_json_cell(cells.get("chat_template_kwargs", {})), dict):
        raise ValueError(f"chat_template_kwargs must be an object, got {template_args!r:.60}")
    template_args = {name: value for name, value in template_args.items() if value is not None}
    return Conversation(messages, targets, _parse_tools(cells.get("tools", cells.get("functions", []))), template_args)


def _parse_json_cell(value: Any) -> Any:
    """Return `parse_container(value)`. Raise `ValueError` for a Python literal that JSON cannot hold, such as a set."""
    if (container := parse_container(value)) is not value:
        try:
            json.dumps(container)
        except TypeError as error:
            raise ValueError(f"{value!r:.60} has no JSON equivalent: {error}") from None
    return container


def _find_column(cells: Row, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in cells), None)


def _list_message_items(cells: Row) -> tuple[str, list[Any], int]:
    """Return the name of the columns with the messages in `cells`, those messages, and the length of the prompt."""
    prompt_column, completion_column = _find_column(cells, PROMPT_COLUMNS), _find_column(cells, _COMPLETION_COLUMNS)
    column = _find_column(cells, MESSAGE_COLUMNS)
    if column and not (prompt_column == "prompt" and completion_column == "completion"):
        if not isinstance(items := _parse_json_cell(cells[column]), list):
            raise ValueError(f"{column} must be a list of messages, got {items!r:.60}")
        return column, items, 0
    if not (prompt_column and completion_column):
        raise ValueError(f"expected messages, or a prompt and a completion, but only {list(cells)!r:.200} have values")
    prompt = _parse_cell(prompt_column, cells[prompt_column], "user")
    if prompt_column == "instruction" and "input" in cells:
        prompt = [{"role": "user", "content": f"{cells['instruction']}\n\n{convert_to_text('input', cells['input'])}"}]
    if not isinstance(history := _parse_json_cell(cells.get("history", [])), list):
        raise ValueError(f"history must be a list of messages or of [prompt, completion] pairs, got {history!r:.60}")
    for item in reversed(history):
        is_pair = isinstance(item, list) and len(item) == 2
        prompt[:0] = [{"role": "user", "content": item[0]}, {"role": "gpt", "content": item[1]}] if is_pair else [item]
    completion = _parse_cell(completion_column, cells[completion_column], "assistant")
    if reasoning_column := _find_column(cells, REASONING_KEYS):
        completion[0] = {"reasoning_content": cells[reasoning_column]} | completion[0]
    return f"{prompt_column} and {completion_column}", [*prompt, *completion], len(prompt)


def _parse_cell(column: str, value: Any, role: str) -> list[Any]:
    """Return the messages in the cell `value`, or else its text as one message of `role`."""
    # The text of a JSON answer can have a key such as "role", so a string must encode a list of whole messages.
    items = [value] if isinstance(value, dict) else parse_container(value)
    if isinstance(items, list) and items and all(map(_is_message, items)):
        return list(_parse_json_cell(value) if isinstance(value, str) else items)
    return [{"role": role, "content": convert_to_text(column, value)}]


def _is_message(item: Any) -> bool:
    keys = {str(key).strip().lower() for key in item} if isinstance(item, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls", "function_call"})


def _normalize_items(column: str, items: list[Any]) -> list[dict[str, Any]]:
    """Return `items` in OpenAI's format. A tool result with no id answers the first call that has no result yet."""
    normalized, call_count = [], 0
    pending_calls: deque[dict[str, Any]] = deque()
    for number, item in enumerate(items, 1):
        try:
            message = _normalize_message(item)
            if message["role"] == "assistant":
                pending_calls = deque(message.get("tool_calls", ()))
                for call in pending_calls:
                    call["id"], call_count = call["id"] or format_call_id(call_count), call_count + 1
            elif message["role"] == "tool":
                if not pending_calls:
                    raise ValueError("a tool result must follow an assistant message with a call that has no result")
                calls = [call for call in pending_calls if call["id"] == message.get("tool_call_id")]
                calls += [call for call in pending_calls if call["function"]["name"] == message.get("name")]
                pending_calls.remove(call := [*calls, *pending_calls][0])
                message["tool_call_id"] = call["id"]
        except ValueError as error:
            raise ValueError(f"{column}: message {number}: {error}") from None
        normalized.append(message)
    return normalized


def _normalize_message(item: Any) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise ValueError(f'expected an object such as {{"role": "user", "content": "..."}}, got {item!r:.60}')
    # A table gives each message a null for the keys that only other messages have.
    message = {key: value for key, value in normalize_keys(item.items()).items() if value is not None}
    role_name = str(message.get("role", message.get("from", ""))).strip().lower()
    message["role"] = role = ROLES.get(role_name) or _ROLE_ALIASES.get(role_name, role_name)
    if (weight := message.get("weight", 1)) not in (0, 1, "0", "1"):
        raise ValueError(f"weight must be 0 or 1, got {weight!r:.60}")
    message["weight"] = int(weight)
    if "value" in message:
        message.setdefault("content", message.pop("value"))
    calls = message.pop("content", None) if role_name == "function_call" else message.get("function_call")
    if calls := _parse_json_cell(message.pop("tool_calls", None) or calls):
        message["tool_calls"] = list(map(_normalize_call, calls if isinstance(calls, list) else [calls]))
    reasoning = [message[key] for key in REASONING_KEYS if message.get(key)][:1]
    content = message.get("content")
    if isinstance(content, list) and role == "assistant":
        thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in REASONING_KEYS]
        reasoning += [part.get(part["type"]) or part.get("text") for part in thoughts]
        message["content"] = [part for part in content if part not in thoughts]
    elif isinstance(content, int | float):
        message["content"] = convert_to_text("content", content)
    if reasoning:
        message |= {"reasoning_content": "\n".join(map(decode_content, reasoning)), "content": message.get("content")}
    return message


def _normalize_call(call: Any) -> dict[str, Any]:
    call = normalize_keys(call.items()) if isinstance(call, dict) else {"function": call}
    function = call.get("function") or call
    if not isinstance(function, dict) or (function := normalize_keys(function.items())).get("name") is None:
        raise ValueError(f"a tool call needs a name and arguments, got {function!r:.60}")
    arguments = function.get("arguments") or function.get("parameters") or {}
    return {"id": call.get("id"), "function": {"name": function["name"], "arguments": arguments}}


def _parse_tools(value: Any) -> list[Tool]:
    try:
        tools = parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        tools = _parse_json_cell(value)
        if not isinstance(tools, list):
            raise ValueError(f"tools: {error}") from None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"tools must be a list of function schemas, got {tools!r:.60}")
    for index, tool in enumerate(tools := list(tools)):
        if "function" not in tool:
            tools[index] = {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
        if not (isinstance(function := tools[index]["function"], dict) and function.get("name")):
            raise ValueError(f"each of tools needs a function with a name, got {tool!r:.60}")
    return tools
