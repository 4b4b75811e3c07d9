"""The conversation of a request, normalized so that it does not depend on the API."""

from collections.abc import Callable, Iterable
from typing import Any

from envs.messages import Message, ToolCall


class MessageList:
    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.messages: list[Message] = []
        self._tool_calls: dict[str, ToolCall] = {}
        for message in messages:
            self._append(message)

    def add_text(self, role: str, content: str) -> None:
        """Add a system or user message. Chat templates move or reject a late system message, so it becomes a user's."""
        if role not in ("user", "system", "developer"):
            raise ValueError(f"role must be system, developer, user, assistant or tool, got {role!r:.60}")
        is_system = role != "user" and (not self.messages or self.messages[-1].role == "system")
        self.messages.append(Message("system" if is_system else "user", content))

    def add_assistant(self, content: str, reasoning: str, tool_calls: tuple[ToolCall, ...]) -> None:
        self._append(Message("assistant", content, reasoning or None, tool_calls))

    def add_tool_result(self, call_id: str, content: str, is_error: bool = False) -> None:
        if (call := self._tool_calls.get(call_id)) is None:
            raise ValueError(f"a tool result has the id {call_id!r:.60}, which is not that of an earlier tool call")
        self.messages.append(Message("tool", content, None, (), call, is_error))

    def _append(self, message: Message) -> None:
        self.messages.append(message)
        for call in message.tool_calls:
            self._tool_calls[call.id] = call


class IncrementalDecoder:
    """A cache of the last request's messages, so that a request that extends it decodes only its new items."""

    def __init__(self) -> None:
        self._prefix: list[Message] | None = None
        self._items: list[Any] = []
        self._conversation = MessageList()

    def decode_messages(
        self, prefix: list[Message], items: list[Any], add_items: Callable[[list[Any], MessageList], None]
    ) -> list[Message]:
        """Return `prefix` followed by the messages that `add_items` decodes from the JSON values `items`."""
        if prefix != self._prefix or items[: len(self._items)] != self._items:
            self._items, self._conversation = [], MessageList(prefix)
        self._prefix = None  # An invalid item leaves the conversation incomplete.
        add_items(new_items := items[len(self._items) :], self._conversation)
        self._items += new_items  # The other items are then freed with the request, while they are in the CPU's cache.
        # A later item could belong to the same assistant message.
        if (messages := self._conversation.messages) and messages[-1].role != "assistant":
            self._prefix = prefix
        return list(messages)
