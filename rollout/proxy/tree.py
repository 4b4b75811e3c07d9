"""The model calls of one episode, as a tree in which a call's context extends its parent's.

Requests are matched on messages, never on tokens: a prefix tree of normalized messages leads to the calls whose reply
ends each prefix. A match only selects a call's context, which is stored as it was sent to the policy. A wrong match
therefore cannot change the context that a token is trained under.
"""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import orjson

from envs.messages import THINK_OPEN, Message, Tool
from rollout.types import NO_TOKENS, Branch, Episode, Tokens, Turn


@dataclass(eq=False, slots=True)
class Call:
    """One sampled reply, and what its call added to the context of `parent`."""

    parent: "Call | None"
    tools: Sequence[Tool]
    client_messages: list[Message]
    """The new messages as the client sent them, and then the reply."""
    messages: list[Message]
    """`client_messages` as the policy saw them, with `instruction`."""
    instruction: str
    """The text of the request's constraints."""
    turn: Turn
    tokens: Tokens
    """The tokens of `messages`."""
    endpoint_state: Any = None
    reached_client_limit: bool = False
    """Whether the reply has the request's own `max_tokens`, so that the agent chose its truncation."""
    has_children: bool = False

    @property
    def reply(self) -> Message:
        return self.messages[-1]


def list_path(call: Call | None) -> list[Call]:
    """Return the ancestors of `call`, oldest first, and then `call`."""
    path = []
    while call:
        path.append(call)
        call = call.parent
    return path[::-1]


def join_tokens(path: list[Call]) -> Tokens:
    return np.concatenate([NO_TOKENS, *[call.tokens for call in path]])


@dataclass(eq=False, slots=True)
class _Node:
    children: dict[Hashable, "_Node"] = field(default_factory=dict)
    reasonings: set[str] = field(default_factory=set)
    """The reasoning texts with which this node's message has been seen."""
    calls: list[Call] = field(default_factory=list)


class Match(NamedTuple):
    parent: Call | None
    """The call that a request extends. None if its messages must be rendered from the start."""
    new_messages: list[Message]
    node: _Node


class _Lookup(NamedTuple):
    root: _Node
    messages: list[Message]
    call_node: _Node
    call: Call


class CallTree:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        """In the order in which they finished."""
        self._roots: dict[bytes, _Node] = {}
        self._canonical_arguments: dict[str, str] = {}
        self._last_lookup: _Lookup | None = None
        """The last successful match, from which the lookup of a longer conversation resumes."""

    def match_request(self, messages: list[Message], tools: Sequence[Tool]) -> Match:
        """Return the call whose conversation is `messages` up to their last assistant message, with equal `tools`."""
        root = node = self._roots.setdefault(orjson.dumps(tools, option=orjson.OPT_SORT_KEYS), _Node())
        length = next(
            (len(messages) - i for i, message in enumerate(reversed(messages)) if message.role == "assistant"), 0
        )
        parent, start = None, 0
        if (last := self._last_lookup) and last.root is root and messages[: len(last.messages)] == last.messages:
            node, parent, start = last.call_node, last.call, len(last.messages)
        for index in range(start, length):
            message = _normalize_message(messages[index])
            if not (child := node.children.get(self._make_key(node, message))):
                return Match(None, messages, root)
            node = child
            parent = _select_call(node.calls, message, parent) if node.calls else parent
        if not (parent and parent in node.calls):
            return Match(None, messages, root)
        self._last_lookup = _Lookup(root, messages[:length], node, parent)
        # The client may have rewritten the calls' ids, which some templates and all endpoints pair with the results.
        sampled_calls = dict(zip(messages[length - 1].tool_calls, parent.reply.tool_calls, strict=True))
        new_messages = [
            message._replace(call=sampled_calls.get(message.call, message.call)) if message.call else message
            for message in messages[length:]
        ]
        return Match(parent, new_messages, node)

    def add_call(self, match: Match, call: Call) -> None:
        """Store `call`, which answers the request of `match`, and set its turn's `message_index`."""
        node = match.node
        for index, message in enumerate(map(_normalize_message, call.client_messages), 1):
            is_reply = index == len(call.client_messages)
            key = self._make_key(node, message._replace(reasoning=None) if is_reply else message)
            node = node.children.get(key) or node.children.setdefault(key, _Node())
            if message.reasoning:
                node.reasonings.add(message.reasoning)
        node.calls.append(call)
        message_index = len(call.messages) - 1
        if parent := call.parent:
            parent.has_children = True
            message_index += (parent.turn.message_index or 0) + 1
        call.turn = call.turn._replace(message_index=message_index)
        self.calls.append(call)

    def find_final_call(self, answer: str) -> Call:
        """Return the last call whose reply equals `answer`, else the last that overlaps it, else the last of all."""
        answer = answer.strip()

        def rank_call(call: Call) -> tuple[bool, bool]:
            content = call.reply.content.strip()
            has_text = bool(content and answer)
            return has_text and content == answer, has_text and (content in answer or answer in content)

        return max(reversed(self.calls), key=rank_call)

    def build_branches(self, final_call: Call) -> tuple[list[Branch], list[Turn]]:
        """Return a branch for each leaf, and a turn for each call, in the first branch that contains it.

        The first branch contains `final_call`.
        """
        leaves = [call for call in self.calls if not call.has_children]
        paths = list(map(list_path, leaves))
        main_index = max(index for index, path in enumerate(paths) if final_call in path)
        paths.insert(0, paths.pop(main_index))
        branch_indices = {call: index for index, path in reversed(list(enumerate(paths))) for call in path}
        branches = [
            Branch(join_tokens(path), [message for call in path for message in call.messages], path[0].tools)
            for path in paths
        ]
        return branches, [call.turn._replace(branch=branch_indices[call]) for call in self.calls]

    def _make_key(self, parent: _Node, message: Message) -> Hashable:
        """Return the key of `message` among the children of `parent`. Dropped reasoning matches; edited does not."""
        if call := message.call:
            return message.content, call.name, self._canonicalize_arguments(call.arguments)
        calls = tuple([(call.name, self._canonicalize_arguments(call.arguments)) for call in message.tool_calls])
        key = message.role, message.content, calls
        if message.reasoning and (child := parent.children.get(key)) and message.reasoning not in child.reasonings:
            return *key, message.reasoning
        return key

    def _canonicalize_arguments(self, arguments: str) -> str:
        """Return `arguments` with sorted keys, and with numbers as floats, since JavaScript writes 1.0 as 1."""
        if (canonical := self._canonical_arguments.get(arguments)) is None:
            try:
                canonical = json.dumps(json.loads(arguments, parse_int=float), sort_keys=True)
            except (ValueError, RecursionError):
                canonical = arguments
            self._canonical_arguments[arguments] = canonical
        return canonical


def _normalize_message(message: Message) -> Message:
    """Return an assistant `message` without outer whitespace, and with a leading think block as its reasoning."""
    if message.role != "assistant":
        return message
    content, reasoning = message.content.strip(), message.reasoning and message.reasoning.strip()
    if content.startswith(THINK_OPEN):
        _, content, reasoning, *_ = Message.from_completion(content)
    elif content is message.content and reasoning is message.reasoning:
        return message
    return message._replace(content=content, reasoning=reasoning)


def _select_call(calls: list[Call], message: Message, parent: Call | None) -> Call:
    """Return the one of `calls`, whose replies have equal keys, that the client most likely received as `message`."""
    if len(calls) == 1:
        return calls[0]
    call_ids = [call.id for call in message.tool_calls]

    def rank_call(call: Call) -> tuple[bool, ...]:
        has_same_reasoning = bool(message.reasoning) and call.reply.reasoning == message.reasoning
        has_same_ids = call_ids == [tool_call.id for tool_call in call.reply.tool_calls]
        return has_same_reasoning, has_same_ids, call.parent is parent

    return max(reversed(calls), key=rank_call)


def compute_branch_rate(episode: Episode) -> float:
    """Return the share of the calls of `episode` that started a branch besides the first."""
    return len(episode.branches) / len(episode.turns)
