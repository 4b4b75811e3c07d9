"""The adapter for Anthropic's Messages API."""

from typing import Any

import orjson

from envs.messages import Message, ToolCall, decode_content
from rollout.proxy.constraints import Constraints
from rollout.proxy.message_list import IncrementalDecoder, MessageList
from rollout.proxy.protocol import (
    ApiError,
    ContextLengthError,
    HistoryLookup,
    JsonObject,
    ModelRequest,
    Reply,
    decode_stop_sequences,
    decode_token_limit,
    decode_tool,
    encode_event,
    get_field,
    reject_fields,
)
from rollout.types import StopReason

KEEP_ALIVE_EVENT = encode_event({"type": "ping"})

_BILLING_PREFIX = "x-anthropic-billing-header:"
"""The start of a line in Claude Code's system prompt that changes with each request."""
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_TRUNCATION_REASONS = {StopReason.MAX_TOKENS: "max_tokens", StopReason.MAX_CONTEXT: "model_context_window_exceeded"}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


def decode_request(body: JsonObject, decoder: IncrementalDecoder, find_history: HistoryLookup) -> ModelRequest:
    reject_fields(body, "container", "mcp_servers")
    if (system_prompt := decode_content(body.get("system"))).startswith(_BILLING_PREFIX):
        system_prompt = system_prompt.partition("\n")[2]
    prefix = [Message("system", system_prompt)] if system_prompt else []
    messages = decoder.decode_messages(prefix, get_field(body, "messages", list), _add_items)
    if messages and messages[-1].role == "assistant":
        raise ValueError("prefilling is not supported: messages must end with a user message, got an assistant message")
    tools = []
    for tool in get_field(body, "tools", list, []):
        tool_type = get_field(tool, "type", str, "custom")
        tools.append(decode_tool("function" if tool_type == "custom" else tool_type, tool, "input_schema"))
    max_tokens, stop_sequences = decode_token_limit(body, "max_tokens"), decode_stop_sequences(body, "stop_sequences")
    return ModelRequest(messages, tools, _decode_constraints(body), max_tokens, stop_sequences)


def _add_items(items: list[Any], conversation: MessageList) -> None:
    for item in items:
        role, content = get_field(item, "role", str), item.get("content")
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else get_field(item, "content", list)
        if role == "assistant":
            _add_assistant_blocks(blocks, conversation)
        else:
            _add_user_blocks(role, blocks, conversation)


def _add_assistant_blocks(blocks: list[Any], conversation: MessageList) -> None:
    text_blocks, reasoning, calls = [], [], []
    for block in blocks:
        match get_field(block, "type", str):
            case "thinking":
                reasoning.append(get_field(block, "thinking", str))
            case "tool_use":
                arguments = orjson.dumps(get_field(block, "input", dict)).decode()
                calls.append(ToolCall(get_field(block, "id", str), get_field(block, "name", str), arguments))
            case _:
                text_blocks.append(block)
    conversation.add_assistant(decode_content(text_blocks), "\n".join(reasoning), tuple(calls))


def _add_user_blocks(role: str, blocks: list[Any], conversation: MessageList) -> None:
    text_blocks = []
    for block in blocks:
        if get_field(block, "type", str) == "tool_result":
            call_id, content = get_field(block, "tool_use_id", str), decode_content(block.get("content"))
            conversation.add_tool_result(call_id, content, block.get("is_error") is True)
        else:
            text_blocks.append(block)
    if text_blocks:
        conversation.add_text(role, decode_content(text_blocks))


def _decode_constraints(body: JsonObject) -> Constraints:
    tool_choice = get_field(body, "tool_choice", dict, {})
    if (choice_type := get_field(tool_choice, "type", str, "auto")) not in _TOOL_CHOICES:
        raise ValueError(f"tool_choice.type must be auto, none, any or tool, got {choice_type!r:.60}")
    output_format = get_field(body, "output_config", dict, {}).get("format") or body.get("output_format")
    return Constraints(
        _TOOL_CHOICES[choice_type],
        get_field(tool_choice, "name", str) if choice_type == "tool" else "",
        not tool_choice.get("disable_parallel_tool_use"),
        get_field(output_format, "schema", dict) if output_format else None,
    )


def encode_reply(reply: Reply, body: JsonObject) -> JsonObject:
    message, turn = reply.message, reply.turn
    blocks: list[JsonObject] = []
    # A client that did not enable thinking expects the text in the first block.
    if message.reasoning and isinstance(thinking := body.get("thinking"), dict) and thinking.get("type") != "disabled":
        blocks.append({"type": "thinking", "thinking": message.reasoning, "signature": reply.id})
    if message.content or not message.tool_calls:
        blocks.append({"type": "text", "text": message.content})
    for call in message.tool_calls:
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": orjson.Fragment(call.arguments)})
    stop_reason = "tool_use" if message.tool_calls else "stop_sequence" if reply.stop_sequence else "end_turn"
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "content": blocks,
        "stop_reason": _TRUNCATION_REASONS.get(turn.stop_reason, stop_reason),
        "stop_sequence": reply.stop_sequence,
        "usage": {"input_tokens": turn.start, "output_tokens": turn.end - turn.start},
    }


def encode_stream(reply: Reply, body: JsonObject) -> bytes:
    message = encode_reply(reply, body)
    final_fields = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    usage = message["usage"] | {"output_tokens": 0}
    started: JsonObject = message | dict.fromkeys(final_fields) | {"content": [], "usage": usage}
    events: list[JsonObject] = [{"type": "message_start", "message": started}]
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            empty_block = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": orjson.dumps(block["input"]).decode()}]
        else:
            names = [name for name in block if name != "type"]
            empty_block = block | dict.fromkeys(names, "")
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in names]
        events.append({"type": "content_block_start", "index": index, "content_block": empty_block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += {"type": "message_delta", "delta": final_fields, "usage": message["usage"]}, {"type": "message_stop"}
    return b"".join(map(encode_event, events))


def encode_error(error: ApiError) -> JsonObject:
    message = error.anthropic_message if isinstance(error, ContextLengthError) else str(error)
    error_type = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": message}}
