"""What the three APIs have in common: a decoded request, a reply, an error, and the interface of an adapter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import orjson

from envs.messages import Message, Tool, make_tool
from rollout.proxy.constraints import Constraints
from rollout.proxy.message_list import IncrementalDecoder
from rollout.types import StopReason, Turn

type JsonObject = dict[str, Any]

_JSON_TYPE_NAMES = {str: "a string", int: "an integer", list: "an array", dict: "an object", bool: "a boolean"}


class ApiError(Exception):
    """An error response. `stop_reason` is set if the policy caused it, so that an agent that then fails is scored."""

    def __init__(
        self, message: str, code: str = "invalid_request", status: int = 400, stop_reason: StopReason | None = None
    ) -> None:
        super().__init__(message)
        self.code, self.status, self.stop_reason = code, status, stop_reason


class ContextLengthError(ApiError):
    """A full context. Clients recognize it by its text, so each adapter states it in the words of its API."""

    def __init__(self, openai_detail: str, anthropic_detail: str) -> None:
        message = f"Your input exceeds the context window of this model. {openai_detail}"
        super().__init__(message, "context_length_exceeded", stop_reason=StopReason.MAX_CONTEXT)
        self.anthropic_message = f"prompt is too long: {anthropic_detail}"


@dataclass(frozen=True, slots=True)
class ModelRequest:
    messages: list[Message]
    tools: list[Tool]
    constraints: Constraints
    max_tokens: int | None
    stop_sequences: Sequence[str] = ()
    instruction_count: int = 0
    """The number of leading `messages` that a request with `previous_response_id` does not inherit."""


class Reply(NamedTuple):
    id: str
    message: Message
    turn: Turn
    stop_sequence: str | None


type HistoryLookup = Callable[[str], list[Message] | None]
"""Return the conversation that ends with the reply of this id, or None if the episode has no such reply."""


class Api(Protocol):
    """An adapter for one API. Each is a module."""

    KEEP_ALIVE_EVENT: bytes

    def decode_request(
        self, body: JsonObject, decoder: IncrementalDecoder, find_history: HistoryLookup
    ) -> ModelRequest:
        """Return the request in `body`. Raise `ValueError` if it is invalid or unsupported."""

    def encode_reply(self, reply: Reply, body: JsonObject) -> JsonObject:
        """Return the response to the request `body`."""

    def encode_stream(self, reply: Reply, body: JsonObject) -> bytes:
        """Return the response to the request `body` as server-sent events."""

    def encode_error(self, error: ApiError) -> JsonObject: ...


def get_field[T](fields: object, name: str, expected_type: type[T], default: T | None = None) -> T:
    """Return `fields[name]`, or `default` if that is absent or null. Raise `ValueError` if it has another type."""
    if not isinstance(fields, dict):
        raise ValueError(f"expected an object with the field {name}, got {fields!r:.60}")
    if (value := fields.get(name)) is None:
        value = default
    if type(value) is not expected_type:
        raise ValueError(f"{name} must be {_JSON_TYPE_NAMES[expected_type]}, got {value!r:.60}")
    return value


def reject_fields(body: JsonObject, *names: str) -> None:
    """Raise `ValueError` if `body` sets one of `names`, which request output that the proxy cannot produce."""
    for name in names:
        if body.get(name):
            raise ValueError(f"{name} is not supported, got {body[name]!r:.60}")


def decode_token_limit(body: JsonObject, name: str) -> int | None:
    if (limit := body.get(name)) is not None and get_field(body, name, int) < 1:
        raise ValueError(f"{name} must be at least 1, got {limit}")
    return limit


def decode_stop_sequences(body: JsonObject, name: str) -> list[str]:
    sequences = [body[name]] if isinstance(body.get(name), str) else get_field(body, name, list, [])
    if not all(isinstance(sequence, str) for sequence in sequences):
        raise ValueError(f"{name} must contain only strings, got {sequences!r:.60}")
    return list(filter(None, sequences))


def decode_tool(tool_type: str, fields: object, schema_field: str = "parameters") -> Tool:
    """Return the tool that `fields` describes. Hosted tools and other values of `tool_type` are rejected."""
    if tool_type != "function":
        raise ValueError(f"tools must be functions with a JSON schema, got the type {tool_type!r:.60}")
    name, description = get_field(fields, "name", str), get_field(fields, "description", str, "")
    return make_tool(name, description, get_field(fields, schema_field, dict, {"type": "object", "properties": {}}))


def encode_event(data: Mapping[str, Any]) -> bytes:
    """Return `data` as a server-sent event, whose name is `data["type"]` if there is one."""
    name_line = b"event: %b\n" % data["type"].encode() if "type" in data else b""
    return b"%bdata: %b\n\n" % (name_line, orjson.dumps(data))
