"""The adapter for OpenAI's Chat Completions API."""

from typing import Any

from envs.messages import decode_content, decode_tool_calls, encode_message
from rollout.proxy.constraints import Constraints
from rollout.proxy.message_list import IncrementalDecoder, MessageList
from rollout.proxy.protocol import (
    ApiError,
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

KEEP_ALIVE_EVENT = b": keep-alive\n\n"


def decode_request(body: JsonObject, decoder: IncrementalDecoder, find_history: HistoryLookup) -> ModelRequest:
    reject_fields(body, "logprobs", "audio", "functions", "logit_bias", "web_search_options")
    if get_field(body, "n", int, 1) != 1:
        raise ValueError(f"n must be 1, got {body['n']}. Send one request for each completion")
    messages = decoder.decode_messages([], get_field(body, "messages", list), _add_items)
    tools = [
        decode_tool(get_field(tool, "type", str, "function"), tool.get("function"))
        for tool in get_field(body, "tools", list, [])
    ]
    constraints = decode_constraints(body, get_field(body, "response_format", dict, {}))
    max_tokens = decode_token_limit(body, "max_completion_tokens") or decode_token_limit(body, "max_tokens")
    return ModelRequest(messages, tools, constraints, max_tokens, decode_stop_sequences(body, "stop"))


def _add_items(items: list[Any], conversation: MessageList) -> None:
    for item in items:
        role, content = get_field(item, "role", str), decode_content(item.get("content"))
        if role == "assistant":
            reasoning = decode_content(item.get("reasoning_content") or item.get("reasoning"))
            conversation.add_assistant(content, reasoning, decode_tool_calls(item.get("tool_calls") or ()))
        elif role == "tool":
            conversation.add_tool_result(get_field(item, "tool_call_id", str), content)
        else:
            conversation.add_text(role, content)


def decode_constraints(body: JsonObject, output_format: JsonObject) -> Constraints:
    """Return the constraints in `body` and `output_format`. The Responses API has the same fields, without nesting."""
    tool_choice: Any = body.get("tool_choice") or "auto"
    tool_name = ""
    if isinstance(tool_choice, dict) and tool_choice.get("type") == "function":
        tool_choice, tool_name = "required", get_field(tool_choice.get("function", tool_choice), "name", str)
    match get_field(output_format, "type", str, "text"):
        case "text":
            schema = None
        case "json_object":
            schema = {"type": "object"}
        case "json_schema":
            schema = get_field(output_format.get("json_schema", output_format), "schema", dict)
        case other:
            raise ValueError(f"the output format must be text, json_object or json_schema, got {other!r:.60}")
    return Constraints(tool_choice, tool_name, get_field(body, "parallel_tool_calls", bool, True), schema)


def encode_reply(reply: Reply, body: JsonObject) -> JsonObject:
    message, turn = encode_message(reply.message, "request"), reply.turn
    if reply.message.tool_calls:
        message["content"] = message["content"] or None
    if reply.message.reasoning:
        message["reasoning_content"] = reply.message.reasoning
    finish_reason = "length" if turn.truncated else "tool_calls" if reply.message.tool_calls else "stop"
    return {
        "id": f"chatcmpl-{reply.id}",
        "object": "chat.completion",
        "created": int(turn.finished_at),
        "model": body["model"],
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": turn.start,
            "completion_tokens": turn.end - turn.start,
            "total_tokens": turn.end,
            "completion_tokens_details": {"reasoning_tokens": turn.reasoning_tokens},
        },
    }


def encode_stream(reply: Reply, body: JsonObject) -> bytes:
    response: JsonObject = encode_reply(reply, body) | {"object": "chat.completion.chunk"}
    [choice], usage = response.pop("choices"), response.pop("usage")
    message = choice["message"]
    # Some clients order a message's parts by their first delta, so reasoning precedes content.
    deltas = [{name: message[name]} for name in ("role", "reasoning_content", "content") if message.get(name)]
    deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.get("tool_calls", ()))]
    if message["content"] == "":
        deltas[0]["content"] = ""
    chunks = [response | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append(response | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
    if isinstance(options := body.get("stream_options"), dict) and options.get("include_usage"):
        chunks.append(response | {"choices": [], "usage": usage})
    return b"".join(map(encode_event, chunks)) + b"data: [DONE]\n\n"


def encode_error(error: ApiError) -> JsonObject:
    return {"error": {"message": str(error), "type": "invalid_request_error", "param": None, "code": error.code}}
