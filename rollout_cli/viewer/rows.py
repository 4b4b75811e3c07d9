"""A lenient parser of the published row format, which also accepts third-party dumps."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_type_hints

import orjson
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetPydanticSchema, with_config

from rollout.dump.schema import RowMetadata, RowUsage
from rollout.types import infer_turn_indices

Count = Annotated[int, Field(ge=0, lt=2**40)]
SearchScope = Literal["completions", "prompts", "tools", "anywhere"]
type Lenient[T] = Annotated[
    T | Annotated[Any, AfterValidator(lambda _: None)] | None, Field(union_mode="left_to_right")
]
"""A `T`, or None if the value has another type."""

_CONFIG = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


def _derive_lenient_schema(record_type: type, **overrides: Any) -> GetPydanticSchema:
    """Return a schema for the TypedDict `record_type` in which it and each field not in `overrides` are lenient."""
    lenient: Any = Lenient
    fields = {name: lenient[Count if hint is int else hint] for name, hint in get_type_hints(record_type).items()}
    record = TypedDict(record_type.__name__, fields | overrides, total=False)  # type: ignore[misc]
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(lenient[with_config(_CONFIG)(record)]))


class _LenientModel(BaseModel):
    model_config = _CONFIG


class LenientFunction(_LenientModel):
    name: Lenient[str] = None
    arguments: Any = None


class LenientToolCall(LenientFunction):
    id: Lenient[str] = None
    function: Lenient[LenientFunction] = None


class LenientMessage(_LenientModel):
    role: str
    content: Any = None
    reasoning_content: Lenient[str] = None
    tool_calls: Lenient[list[LenientToolCall]] = None
    name: Lenient[str] = None
    tool_call_id: Lenient[str] = None

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        parts = self.content if isinstance(self.content, list) else [self.content]
        return "\n".join(_format_value(part.get("text", part) if isinstance(part, dict) else part) for part in parts)

    @property
    def calls(self) -> list[tuple[str, str]]:
        """Each tool call's name and formatted arguments."""
        functions = (call.function or call for call in self.tool_calls or ())
        return [(function.name or "", _format_arguments(function.arguments)) for function in functions]

    @property
    def full_text(self) -> str:
        if not (self.reasoning_content or self.tool_calls):
            return self.text
        return "\n".join(filter(None, [self.reasoning_content, self.text, self.call_text]))

    @property
    def call_text(self) -> str:
        return "\n".join(map("\n".join, self.calls)) if self.tool_calls else ""


class LenientBranch(_LenientModel):
    messages: list[LenientMessage]


class LenientAgent(_LenientModel):
    reply: Lenient[str] = None
    turn_branches: list[Count]
    turn_message_indices: list[Count]
    branches: list[LenientBranch]


class Conversation(NamedTuple):
    """One branch of an episode."""

    messages: list[LenientMessage]
    turns: dict[int, int]
    """The turn index of each message that was sampled in this branch, by message index."""
    parent: int | None = None
    """The index of the earlier branch that has the same first `shared_count` messages."""
    shared_count: int = 0


class LenientRow(_LenientModel):
    prompt: Lenient[str] = None
    messages: list[LenientMessage]
    metadata: Annotated[
        dict[str, Any], _derive_lenient_schema(RowMetadata, error=Any), AfterValidator(lambda fields: fields or {})
    ] = {}
    usage: Annotated[dict[str, Any] | None, _derive_lenient_schema(RowUsage)] = None
    agent: Lenient[LenientAgent] = None

    @property
    def prompt_text(self) -> str:
        return self.prompt or next((message.text for message in self.messages if message.role == "user"), "")

    @property
    def turn_indices(self) -> list[tuple[int, int]]:
        """The branch index and message index of each turn."""
        if self.agent:
            return list(zip(self.agent.turn_branches, self.agent.turn_message_indices, strict=False))
        roles = [message.role for message in self.messages]
        return infer_turn_indices(roles, len(self.metadata.get("step_rewards") or roles))

    @property
    def stop_reason(self) -> str:
        default = "unfinished" if self.metadata.get("completed") is False else "done"
        return self.metadata.get("stop_reason") or ("error" if self.metadata.get("error") else default)

    def list_conversations(self) -> list[Conversation]:
        branches = [self.messages, *(branch.messages for branch in (self.agent.branches if self.agent else ()))]
        conversations = [Conversation(messages, {}) for messages in branches]
        for turn, (branch, index) in enumerate(self.turn_indices):
            if branch < len(branches) and index < len(branches[branch]):
                conversations[branch].turns[index] = turn
        return list(_link_conversations(conversations)) if len(branches) > 1 else conversations

    def list_completions(self) -> list[LenientMessage]:
        conversations = self.list_conversations()
        by_turn = {turn: item.messages[index] for item in conversations for index, turn in item.turns.items()}
        return [by_turn[turn] for turn in sorted(by_turn)]

    def iterate_texts(self) -> Iterator[tuple[SearchScope, str]]:
        """Yield each searchable text with its scope. A sampled tool call is in both `completions` and `tools`."""
        for messages, turns, _, shared_count in self.list_conversations():
            for index, message in enumerate(messages[shared_count:], shared_count):
                scope: SearchScope = "tools" if message.role == "tool" else "prompts"
                yield "completions" if index in turns else scope, message.full_text
                if message.tool_calls:
                    yield "tools", message.call_text
        if self.agent and self.agent.reply:
            yield "completions", self.agent.reply

    def encode_branches(self) -> list[dict[str, Any]]:
        """Return the branches for the API, each without the messages that it shares with its parent."""
        return [
            {"parent": item.parent, "shared_count": item.shared_count, "messages": self._encode_messages(item)}
            for item in self.list_conversations()
        ]

    def _encode_messages(self, conversation: Conversation) -> list[dict[str, Any]]:
        """Return the unshared messages, each completion with its turn number, score, validity and advantage."""
        records, tool_names = [], dict[str, str | None]()
        for index, message in enumerate(conversation.messages):
            tool_names |= {call.id: (call.function or call).name for call in message.tool_calls or () if call.id}
            if index < conversation.shared_count:
                continue
            record = message.model_dump(include={"role", "reasoning_content"})
            record["name"] = message.name or tool_names.get(message.tool_call_id or "")
            if (turn := conversation.turns.get(index)) is not None:
                record["turn"] = turn + 1
                for key, field in (("score", "step_rewards"), ("valid", "valid"), ("advantage", "advantages")):
                    record[key] = values[turn] if turn < len(values := self.metadata.get(field) or ()) else None
            records.append(record | {"text": message.text, "calls": message.calls})
        return records


def _link_conversations(conversations: list[Conversation]) -> Iterator[Conversation]:
    """Yield `conversations`, each with the earlier one that shares its longest prefix before its first own turn."""
    # A prefix tree. A node is the (branch index, message index) at which its prefix first occurs.
    children: dict[tuple[Any, str, str], tuple[int, int]] = {}
    for branch, conversation in enumerate(conversations):
        node, parent, shared_count = None, None, 0
        first_turn_index = min(conversation.turns, default=len(conversation.messages))
        for index, message in enumerate(conversation.messages):
            node = children.setdefault((node, message.role, message.full_text), (branch, index))
            if node[0] != branch and index < first_turn_index:
                parent, shared_count = node[0], index + 1
        yield conversation._replace(parent=parent, shared_count=shared_count)


def _format_arguments(arguments: Any) -> str:
    """Format `arguments` one per line and unescaped, so that code is displayed and searched as it was written."""
    if isinstance(arguments, str):
        with suppress(orjson.JSONDecodeError):  # Arguments that are not JSON are displayed unchanged.
            arguments = orjson.loads(arguments)
    if not isinstance(arguments, dict):
        return _format_value(arguments)
    return "\n".join(
        f"{name}: {'null' if value is None else _format_value(value)}" for name, value in arguments.items()
    )


def _format_value(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
