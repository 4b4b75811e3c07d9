"""Parsers for tool calls. The delimiters and the syntax are inferred from a call that the chat template rendered."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from envs.messages import Tool, ToolCall, format_call_id, make_tool
from envs.support.json_io import build_unique_dict, parse_json
from rollout.rendering.tags import JSON_STRING, TAG, compile_literals
from rollout.rendering.tool_arguments import PARSE_ERRORS, convert_argument, evaluate_literal

PROBE_NAME = "probe_tool"
_PROBE_ARGUMENTS = {"key_a": "value_a", "key_b": "71", "key_c": 72}
PROBE_CALL = {
    "id": format_call_id(0),
    "type": "function",
    "function": {"name": PROBE_NAME, "arguments": _PROBE_ARGUMENTS},
}
_PROBE_PROPERTIES = {
    key: {"type": "string" if isinstance(value, str) else "integer", "description": "A value."}
    for key, value in _PROBE_ARGUMENTS.items()
}
_PROBE_PARAMETERS = {"type": "object", "properties": _PROBE_PROPERTIES, "required": ["key_a"]}
PROBE_TOOL = make_tool(PROBE_NAME, "A tool.", _PROBE_PARAMETERS)

_NAME = r"\s*+([\w.-]++)"
_NAME_AND_HEADER = re.compile(_NAME + "[^{]*+")
_UNQUOTED_KEY = re.compile(r'(?<=[{,])\s*+([^\s{}\[\],:"]++)\s*+:')
_UNESCAPED_STRING = re.compile(r"""=(['"])(.*?)(?:\1(?=,\s*+\w++=|\)(?:\]?\Z|,\s*+[\w.-]++\())|\Z)""", re.DOTALL)
_JSON_DECODER = json.JSONDecoder()

type ParsedCall = tuple[str, str]
"""A tool name and its arguments as JSON. A malformed call has an empty name, and its raw text as the arguments."""
type _RawCalls = Iterator[tuple[object, object]]
type _BodyParser = Callable[[str, Sequence[Tool]], _RawCalls]


class ToolParser(Protocol):
    def __call__(self, text: str, tools: Sequence[Tool], *, truncated: bool) -> tuple[str, list[ParsedCall]]:
        """Return the content of `text` outside its tool calls, and the calls. A truncated call is malformed."""


@dataclass(frozen=True)
class TaggedParser:
    """A parser for calls that follow `open_tag` and, unless it is empty, end with `close_tag`."""

    open_tag: str
    close_tag: str
    parse_body: _BodyParser

    def __call__(self, text: str, tools: Sequence[Tool], *, truncated: bool) -> tuple[str, list[ParsedCall]]:
        content_parts, calls, end = [], [], 0
        while (start := text.find(self.open_tag, end)) >= 0:
            content_parts.append(text[end:start])
            end = self.find_block_end(text, start + len(self.open_tag), (self.open_tag,))
            block = text[start:end]
            body = block.removeprefix(self.open_tag).removesuffix(self.close_tag)
            calls += (block.endswith(self.close_tag) and _validate_calls(self.parse_body(body, tools))) or [("", block)]
        return ("\n".join(filter(None, map(str.strip, [*content_parts, text[end:]]))) if calls else text), calls

    def find_block_end(self, text: str, start: int, open_tags: tuple[str, ...]) -> int:
        """Return the end of the block whose body begins at `start`. One of `open_tags` begins the next block."""
        if not self.close_tag:
            matches = compile_literals(*open_tags, skip_strings=True).finditer(text, start)
            return next((match.start() for match in matches if not match[1]), len(text))
        if (first_close := text.find(self.close_tag, start)) < 0:
            return len(text)
        # An argument may contain either tag, so the block extends to the last `close_tag` before the next block.
        next_block = compile_literals(*open_tags).search(text, first_close + len(self.close_tag))
        return text.rindex(self.close_tag, start, next_block.start() if next_block else None) + len(self.close_tag)


def _validate_calls(raw_calls: _RawCalls) -> list[ParsedCall]:
    """Return `raw_calls` with their arguments as JSON, or an empty list if any call is malformed."""
    calls = []
    try:
        for name, arguments in raw_calls:
            if not isinstance(name, str):
                return []
            calls.append((name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)))
        "".join(map("".join, calls)).encode()  # An escape in a literal may be a lone surrogate.
    except PARSE_ERRORS:
        return []
    return calls


def _parse_json_calls(name_key: str, arguments_key: str, body: str, tools: Sequence[Tool]) -> _RawCalls:
    value = parse_json(body)
    for call in value if isinstance(value, list) else [value]:
        yield call[name_key], next((call[key] for key in (arguments_key, "arguments", "parameters") if key in call), {})


def _parse_untagged_json(text: str, tools: Sequence[Tool], *, truncated: bool) -> tuple[str, list[ParsedCall]]:
    """Parse a completion that consists of JSON calls, separated by semicolons."""
    body = text.strip().removeprefix("<|python_tag|>").removesuffix(";")
    if not re.match(r'\{\s*("type":\s*"function",\s*)?"name"\s*:', body):
        return text, []
    body = re.sub(f"({JSON_STRING})|;", lambda match: match[1] or ",", body)
    return "", _validate_calls(_parse_json_calls("name", "arguments", f"[{body}]", tools)) or [("", text)]


def _parse_named_objects(prefix: str, suffix: str, quote: str, body: str, tools: Sequence[Tool]) -> _RawCalls:
    """Yield calls of the form `prefix`, name, object. With a `quote`, that delimits strings, and keys are unquoted."""
    if quote:
        body = "".join(
            json.dumps(part) if index % 2 else _UNQUOTED_KEY.sub(r'"\1":', re.sub(r"\bNone\b", "null", part))
            for index, part in enumerate(body.split(quote))
        )
    start = body.index(prefix)
    while start >= 0:
        header: Any = _NAME_AND_HEADER.match(body, start + len(prefix))
        end = _JSON_DECODER.raw_decode(body, header.end())[1]
        yield header[1], parse_json(body[header.end() : end])
        start = body.find(prefix, end) if prefix else -1
    if body[end:].split() != suffix.split():
        raise ValueError(f"the arguments must be followed by {suffix!r}")


def _parse_python_calls(body: str, tools: Sequence[Tool]) -> _RawCalls:
    """Yield the calls in the Python source `body`, which is parsed and never executed."""
    try:
        module: Any = ast.parse(body.strip())
    except SyntaxError:  # Some templates do not escape the quotes and newlines in a string.
        module = ast.parse(_UNESCAPED_STRING.sub(lambda match: f"={match[2]!r}", body.strip()))
    for statement in module.body:
        for node in getattr(statement.value, "elts", [statement.value]):
            call = getattr(node, "right", node)  # A name with a hyphen is parsed as a subtraction.
            if call.args:
                raise ValueError("a tool call must have keyword arguments only")
            name = ast.unparse(node).partition("(")[0].replace(" ", "")
            yield name, {keyword.arg: evaluate_literal(keyword.value) for keyword in call.keywords}


class _XmlCallParser:
    """A parser for calls with one element per argument, with the delimiters in `probe_body`."""

    def __init__(self, probe_body: str) -> None:
        delimiters = re.split(f"{PROBE_NAME}|key_[abc]|value_a|71|72", probe_body)
        prefix, after_name, string_open, between, _, _, number_open, after_values = delimiters
        index = between.rindex("<")
        value_close, self._key_open = between[:index].strip(), between[index:]
        self._padding = string_open[len(string_open.rstrip()) :]
        self._string_open = string_open.rstrip() if string_open != number_open else None
        self._allows_many_calls = bool(prefix.strip())
        name_close, call_close = after_name.removesuffix(self._key_open), after_values.partition(value_close)[2]
        prefix, name_close, key_open, value_close, call_close = (
            re.escape(text.strip()) for text in (prefix, name_close, self._key_open, value_close, call_close)
        )
        self._call_start = re.compile(rf"\s*+{prefix}{_NAME}\s*+{name_close}\s*+")
        self._argument = re.compile(
            rf'{key_open}([^<>"]++)((?:[^>]*+>){{{string_open.count(">")}}})'
            rf"(.*?){value_close}\s*+(?={key_open}|{call_close or '(?!)'}|\Z)",
            re.DOTALL,
        )
        self._call_end = re.compile(rf"(?:{call_close})?\s*+")

    def __call__(self, body: str, tools: Sequence[Tool]) -> _RawCalls:
        position = 0
        while position == 0 or (self._allows_many_calls and position < len(body)):
            match: Any = self._call_start.match(body, position)
            name, position, pairs = match[1], match.end(), []
            functions = (tool["function"] for tool in tools)
            schema: Any = next((function["parameters"] for function in functions if function["name"] == name), {})
            while match := self._argument.match(body, position):
                key, position = match[1].strip(), match.end()
                text = match[3].removeprefix(self._padding).removesuffix(self._padding)
                if text.startswith("<![CDATA[") and text.endswith("]]>"):
                    text = text.removeprefix("<![CDATA[").removesuffix("]]>")
                elif self._key_open in text:
                    raise ValueError(f"the argument {key!r} has no closing tag")
                pairs.append((key, text if match[2] == self._string_open else convert_argument(text, key, schema)))
            match = self._call_end.match(body, position)
            position = match.end()
            yield name, build_unique_dict(pairs)
        if position < len(body):
            raise ValueError(f"unexpected text at offset {position}")


@dataclass(frozen=True)
class ResponseTemplateParser:
    """A parser for the format that a tokenizer declares as its `response_template`."""

    tokenizer: Any

    def __call__(self, text: str, tools: Sequence[Tool], *, truncated: bool) -> tuple[str, list[ParsedCall]]:
        try:
            message = self.tokenizer.parse_response(text, prefix="", tools=list(tools))
        except (ValueError, KeyError, TypeError, RecursionError):
            return "", [("", text)]
        if not (raw_calls := message.get("tool_calls")):
            return text, []
        calls = _validate_calls((call["function"]["name"], call["function"]["arguments"]) for call in raw_calls)
        if truncated or not calls:
            calls[-1:] = [("", text)]
        return message.get("content") or "", calls


HERMES_PARSER = TaggedParser("<tool_call>", "</tool_call>", partial(_parse_json_calls, "name", "arguments"))


def infer_tool_parser(call_text: str, content_turn: str, tokenizer: Any) -> ToolParser | None:
    """Return a parser that recovers `PROBE_CALL` from `call_text`, its rendering, or None.

    The tags in `content_turn`, a rendered turn with no call, cannot open a call. The last candidate is the
    `response_template` of `tokenizer`, whose regular expressions need not run in linear time.
    """
    parsers: list[ToolParser] = [_parse_untagged_json, *_generate_tagged_parsers(call_text, content_turn)]
    if getattr(tokenizer, "response_template", None):
        parsers.append(ResponseTemplateParser(tokenizer))
    expected = [(PROBE_NAME, json.dumps(_PROBE_ARGUMENTS))]
    return next((parser for parser in parsers if parser(call_text, [PROBE_TOOL], truncated=False)[1] == expected), None)


def _generate_tagged_parsers(call_text: str, content_turn: str) -> Iterator[TaggedParser]:
    """Yield a parser for each syntax, with the delimiters in `call_text`."""
    before_name, _, after_name = call_text.rpartition(PROBE_NAME)
    before_name = before_name.rpartition(PROBE_NAME)[2]  # A header may also contain the name.
    open_tag = next((tag for tag in TAG.findall(before_name) if tag not in content_turn), before_name.strip())
    if not re.search(r"\w", open_tag):
        return  # Punctuation alone would also match ordinary text.
    prefix = before_name.partition(open_tag)[2]
    close_tag = ["", *TAG.findall(after_name.rpartition("72")[2])][-1]
    after_name = after_name.rpartition(close_tag)[0] if close_tag else after_name
    body = prefix + PROBE_NAME + after_name
    make_parser = partial(TaggedParser, open_tag, close_tag)
    if keys := re.search(rf'"(\w+)":\s*"{PROBE_NAME}"', body):
        arguments_key = re.search(r'"(\w+)":\s*\{\s*"key_a"', body)
        yield make_parser(partial(_parse_json_calls, keys[1], arguments_key[1] if arguments_key else "arguments"))
    yield make_parser(_parse_python_calls)
    quote = re.search(r"[{,]\s*key_a:\s*(\S+)value_a", body)
    suffix = after_name.rpartition("72")[2].partition("}")[2]
    yield make_parser(partial(_parse_named_objects, prefix.strip(), suffix, quote[1] if quote else ""))
    with suppress(ValueError):  # `body` lacks a delimiter.
        yield make_parser(_XmlCallParser(body))


def format_hermes_call(call: ToolCall) -> str:
    body = f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "arguments": {call.arguments}}}'
    return f"{HERMES_PARSER.open_tag}\n{body}\n{HERMES_PARSER.close_tag}"


def format_tool_prompt(tools: Sequence[Tool]) -> str:
    """Return a system prompt that lists `tools` and explains the Hermes format, for a model with no known format."""
    schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You have these tools:\n{schemas}\n\nTo use one, write this, and wait for the result:\n"
        f"{HERMES_PARSER.open_tag}\n"
        f'{{"name": "the tool\'s name", "arguments": {{"a parameter": "its value"}}}}\n{HERMES_PARSER.close_tag}'
    )
