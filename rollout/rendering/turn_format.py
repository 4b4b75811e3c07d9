"""The delimiters of reasoning and content in an assistant turn, inferred from the chat template."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from typing import Any, NamedTuple

from envs.messages import THINK_CLOSE, THINK_OPEN
from rollout.rendering.tags import TAG, compile_literals, remove_common_prefix, slice_from_last_tag
from rollout.rendering.tool_parsers import PROBE_CALL, TaggedParser, ToolParser

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The keys under which chat templates and datasets have the reasoning of a message."""
_REASONING, _CONTENT = "probe_reasoning", "probe_content"
_REASONING_FIELDS = dict.fromkeys(REASONING_KEYS, _REASONING)
_REASONING_CLOSE_TAG = re.compile(r"[<\[]/[\w:]*(?:think|thought|reason)\w*[>\]]", re.IGNORECASE)
_SPLIT_TAG = re.compile(rf"""split\(['"]({TAG.pattern})['"]\)""")
_JSON_OBJECT_START = re.compile(r'\s*\{\s*"')

type RenderTurn = Callable[..., str]
"""Return the template's output after a user message, for the assistant message with the given fields."""


class ReasoningBlock(NamedTuple):
    start: int
    open_tag: str
    text: str
    close_tag: str
    """Empty if the completion ends inside the block."""


@dataclass(frozen=True)
class TurnFormat:
    reasoning_open: str
    reasoning_close: str
    is_reasoning_in_template: bool
    content_open: str
    """The end of the header that precedes the content, such as `<|message|>`."""
    separator: str
    """The text that starts each further message of a turn, such as `<|start|>assistant`."""

    def split_reasoning(self, text: str, parser: ToolParser | None) -> tuple[str, list[ReasoningBlock]]:
        """Return `text` without its reasoning, and the blocks of it. Tags inside a call of `parser` are arguments.

        `<think>` is recognized for every template, since a prompt can request it. An unclosed block leaves
        `THINK_OPEN` in the text, which tells an environment that the completion has no answer.
        """
        if self.reasoning_open not in text and THINK_OPEN not in text:
            return text, []
        tagged_parser = parser if isinstance(parser, TaggedParser) else None
        open_tags = (self.reasoning_open, THINK_OPEN, tagged_parser.open_tag if tagged_parser else "")
        pattern = compile_literals(*open_tags)
        parts, blocks, start, position = [], [], 0, 0
        while match := pattern.search(text, position):
            tag, is_first_match, position = match[0], position == start, match.end()
            if tagged_parser and tag == tagged_parser.open_tag:
                position = tagged_parser.find_block_end(text, position, open_tags)
                continue
            if tag == THINK_OPEN and not tagged_parser and is_first_match and _JSON_OBJECT_START.match(text, start):
                break  # The remainder is a JSON action or an untagged call, whose strings may contain the tag.
            if tag == THINK_OPEN and text.endswith(("`", "'", '"'), start, match.start()):
                continue  # The tag is quoted.
            close_tag = self.reasoning_close if tag == self.reasoning_open else THINK_CLOSE
            if (end := text.find(close_tag, position)) < 0:
                end, close_tag = len(text), ""
            parts += [text[start : match.start()], "" if close_tag else THINK_OPEN]
            blocks.append(ReasoningBlock(match.start(), tag, text[position:end], close_tag))
            start = position = end + len(close_tag)
        return ("".join([*parts, text[start:]]).lstrip() if blocks else text), blocks

    def remove_headers(self, text: str, content_close: str, *, has_calls: bool) -> str:
        """Return the content in `text`, which has no reasoning or calls, without headers and `content_close`."""
        if not (self.content_open or content_close):
            return text
        parts = []
        for message in text.split(self.separator) if self.separator else [text]:
            if self.content_open and self.content_open in message:
                parts.append(message.partition(self.content_open)[2])
            elif not (has_calls and self.separator):  # Otherwise `message` is the header of a call.
                parts.append(message)
        parts = [part.rstrip().removesuffix(content_close or self.reasoning_close).strip() for part in parts]
        return "\n".join(filter(None, parts))


def infer_turn_format(render_turn: RenderTurn, generation_prompt: str, template: str) -> TurnFormat:
    """Return the format of the Jinja source `template`, whose output after a user message is `generation_prompt`."""
    turn = render_turn(content=_CONTENT, **_REASONING_FIELDS)
    tags = _find_rendered_tags(turn, generation_prompt)
    # Some templates render reasoning only before a tool call.
    call_fields: dict[str, Any] = {"content": "", "tool_calls": [PROBE_CALL], **_REASONING_FIELDS}
    tags = tags or _find_rendered_tags(render_turn(**call_fields), generation_prompt)
    tags = tags or _find_source_tags(render_turn, template)
    open_tag, close_tag = tags or (THINK_OPEN, THINK_CLOSE)
    header = remove_common_prefix(render_turn(content=_CONTENT).partition(_CONTENT)[0], generation_prompt)
    header = header.rpartition(close_tag)[2].strip()
    separator = turn.partition(_REASONING)[2].partition(_CONTENT)[0].partition(close_tag)[2].strip()
    return TurnFormat(open_tag, close_tag, bool(tags), slice_from_last_tag(header), separator.removesuffix(header))


def _find_rendered_tags(turn: str, generation_prompt: str) -> tuple[str, str] | None:
    """Return the delimiters of the reasoning in `turn`, or None if it has none."""
    before, _, after = turn.partition(_REASONING)
    open_tag = remove_common_prefix(before, generation_prompt).strip() or slice_from_last_tag(before)
    after = after.partition(_CONTENT)[0].strip()
    close_tag = match[0] if (match := TAG.match(after)) else after
    if close_tag == THINK_CLOSE:
        return THINK_OPEN, THINK_CLOSE
    return (open_tag, close_tag) if open_tag and close_tag else None


def _find_source_tags(render_turn: RenderTurn, template: str) -> tuple[str, str] | None:
    """Return the delimiters for a `template` that renders no reasoning, but names them or removes what they enclose."""
    if match := _REASONING_CLOSE_TAG.search(template):
        return match[0].replace("/", ""), match[0]
    for open_tag, close_tag in permutations(sorted(set(_SPLIT_TAG.findall(template))), 2):
        turn = render_turn(content=f"{open_tag}{_REASONING}{close_tag}{_CONTENT}")
        if _CONTENT in turn and _REASONING not in turn:
            return open_tag, close_tag
    return (THINK_OPEN, THINK_CLOSE) if THINK_OPEN in template else None
