"""The adapter for OpenAI's Responses API."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from envs.messages import Message, ToolCall, decode_content
from rollout.proxy import chat_completions
from rollout.proxy.message_list import IncrementalDecoder, MessageList
from rollout.proxy.protocol import (
    ApiError,
    HistoryLookup,
    JsonObject,
    ModelRequest,
    Reply,
    decode_token_limit,
    decode_tool,
    encode_event,
    get_field,
    reject_fields,
)

KEEP_ALIVE_EVENT = chat_completions.KEEP_ALIVE_EVENT


def decode_request(body: JsonObject, decoder: IncrementalDecoder, find_history: HistoryLookup) -> ModelRequest:
    reject_fields(body, "background", "conversation", "prompt", "top_logprobs")
    instructions = get_field(body, "instructions", str, "")
    history = [Message("system", instructions)] if instructions else []
    if previous_id := get_field(body, "previous_response_id", str, ""):
        if (previous := find_history(previous_id.removeprefix("resp_"))) is None:
            raise ApiError(f"Previous response with id {previous_id!r:.60} not found.", "previous_response_not_found")
        history += previous
    is_text = isinstance(body.get("input"), str)
    items = [{"role": "user", "content": body["input"]}] if is_text else get_field(body, "input", list, [])
    messages = decoder.decode_messages(history, items, partial(_add_items, find_history))
    tools = [decode_tool(get_field(tool, "type", str), tool) for tool in get_field(body, "tools", list, [])]
    output_format = get_field(get_field(body, "text", dict, {}), "format", dict, {})
    constraints = chat_completions.decode_constraints(body, output_format)
    max_tokens = decode_token_limit(body, "max_output_tokens")
    return ModelRequest(messages, tools, constraints, max_tokens, instruction_count=int(bool(instructions)))


def _resolve_item(item: Any, find_history: HistoryLookup) -> JsonObject:
    """Return `item`, or the output item that it refers to."""
    if get_field(item, "type", str, "item_reference") != "item_reference" or "role" in item:
        return item
    item_id = get_field(item, "id", str)
    reply_id = item_id.partition("_")[2].partition("_")[0]
    for message in (find_history(reply_id) or [])[-1:]:
        for output_item in _encode_items(reply_id, message, "completed"):
            if output_item["id"] == item_id:
                return output_item
    raise ValueError(f"input refers to the item {item_id!r:.60}, which is not an output of this episode")


def _add_items(find_history: HistoryLookup, items: list[Any], conversation: MessageList) -> None:
    """Add `items` to `conversation`. A reasoning item, a message and function calls form one assistant message."""
    reasoning: str | None = None
    content: str | None = None
    calls: list[ToolCall] = []

    def finish_assistant_message() -> None:
        nonlocal reasoning, content
        if reasoning or content is not None or calls:
            conversation.add_assistant(content or "", reasoning or "", tuple(calls))
        reasoning = content = None
        calls.clear()

    for item in (_resolve_item(raw_item, find_history) for raw_item in items):
        match item.get("type") or "message":
            case "reasoning":
                finish_assistant_message()
                reasoning = decode_content(item.get("content"))
            case "function_call":
                calls.append(ToolCall(*[get_field(item, name, str) for name in ("call_id", "name", "arguments")]))
            case "message" if item.get("role") == "assistant":
                if content is not None:
                    finish_assistant_message()
                content = decode_content(item.get("content"))
            case "message":
                finish_assistant_message()
                conversation.add_text(get_field(item, "role", str), decode_content(item.get("content")))
            case "function_call_output":
                finish_assistant_message()
                conversation.add_tool_result(get_field(item, "call_id", str), decode_content(item.get("output")))
            case other:
                raise ValueError(f"input has an item of the unsupported type {other!r:.60}")
    finish_assistant_message()


def _encode_items(reply_id: str, message: Message, status: str) -> list[JsonObject]:
    items: list[JsonObject] = []
    if message.reasoning:
        part: JsonObject = {"type": "reasoning_text", "text": message.reasoning}
        items.append({"id": f"rs_{reply_id}", "type": "reasoning", "summary": [], "content": [part]})
    if message.content or not message.tool_calls:
        part = {"type": "output_text", "text": message.content, "annotations": [], "logprobs": []}
        fields = {"role": "assistant", "status": status, "content": [part]}
        items.append({"id": f"msg_{reply_id}", "type": "message", **fields})
    for index, call in enumerate(message.tool_calls):
        fields = {"call_id": call.id, "name": call.name, "arguments": call.arguments, "status": "completed"}
        items.append({"id": f"fc_{reply_id}_{index}", "type": "function_call", **fields})
    return items


def encode_reply(reply: Reply, body: JsonObject) -> JsonObject:
    turn = reply.turn
    status = "incomplete" if turn.truncated else "completed"
    return {
        "id": f"resp_{reply.id}",
        "object": "response",
        "created_at": int(turn.finished_at),
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if turn.truncated else None,
        "output": _encode_items(reply.id, reply.message, status),
        **{name: body.get(name) for name in ("model", "instructions", "previous_response_id", "metadata", "text")},
        "tools": body.get("tools") or [],
        "tool_choice": body.get("tool_choice") or "auto",
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "usage": {
            "input_tokens": turn.start,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": turn.end - turn.start,
            "output_tokens_details": {"reasoning_tokens": turn.reasoning_tokens},
            "total_tokens": turn.end,
        },
    }


def encode_stream(reply: Reply, body: JsonObject) -> bytes:
    events = enumerate(_generate_events(encode_reply(reply, body)))
    return b"".join(
        encode_event({"type": f"response.{name}", "sequence_number": number, **fields})
        for number, (name, fields) in events
    )


def _generate_events(response: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    started: JsonObject = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": started}
    yield "in_progress", {"response": started}
    for index, item in enumerate(response["output"]):
        is_call = item["type"] == "function_call"
        empty_fields: JsonObject = {"arguments": ""} if is_call else {"content": []}
        empty_item = item | {"status": "in_progress"} | empty_fields
        yield "output_item.added", {"output_index": index, "item": empty_item}
        location = {"item_id": item["id"], "output_index": index}
        if is_call:
            yield "function_call_arguments.delta", location | {"delta": item["arguments"]}
            yield "function_call_arguments.done", location | {"name": item["name"], "arguments": item["arguments"]}
        else:
            [part] = item["content"]
            location["content_index"] = 0
            yield "content_part.added", location | {"part": part | {"text": ""}}
            yield f"{part['type']}.delta", location | {"delta": part["text"], "logprobs": []}
            yield f"{part['type']}.done", location | {"text": part["text"], "logprobs": []}
            yield "content_part.done", location | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def encode_error(error: ApiError) -> JsonObject:
    """Return `error` with the fields of both an error response and a stream's `error` event."""
    return chat_completions.encode_error(error) | {"type": "error", "code": error.code, "message": str(error)}
