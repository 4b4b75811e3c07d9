"""Conversion between messages and tokens, with any model's chat template.

An episode's context is append-only: the template renders the first prompt and the text between two completions,
and sampled tokens are never rendered again. A template that rewrites history, for example by dropping earlier
reasoning, therefore cannot change the context that a token was sampled from.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer, normalizers

from envs.errors import InputError
from envs.messages import THINK_OPEN, Message, Tool, ToolCall, encode_arguments, encode_message, format_call_id
from rollout.rendering.tags import TAG, remove_common_prefix
from rollout.rendering.tool_parsers import (
    HERMES_PARSER,
    PROBE_CALL,
    PROBE_NAME,
    PROBE_TOOL,
    ToolParser,
    format_hermes_call,
    format_tool_prompt,
    infer_tool_parser,
)
from rollout.rendering.turn_format import REASONING_KEYS, ReasoningBlock, infer_turn_format
from rollout.types import Tokens

# Unicode noncharacters, which are reserved for a program's internal use.
_ESCAPE_MARKER = "\ufdd0"
_PLACEHOLDER = "\ufdd1"
_PROBE_USER, _PROBE_ASSISTANT = Message("user", "Question?"), Message("assistant", _PLACEHOLDER)
_PROBE_RESULT = Message("tool", "probe_result", call=ToolCall(format_call_id(0), PROBE_NAME, "{}"))


class Renderer:
    def __init__(
        self, tokenizer: Any, stop_tokens: Iterable[int] = (), template_args: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer, self._declared_stop_tokens = tokenizer, tuple(stop_tokens)
        self._template_args = dict(template_args or {})
        template = tokenizer.get_chat_template()
        control_tokens = {
            token_id: token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1 and (token.special or token.content in template)
        }
        self._encoder = _build_escaping_encoder(tokenizer.backend_tokenizer, control_tokens.values())
        control_pattern = "|".join(map(re.escape, control_tokens.values())) or "(?!)"
        self._control_text = re.compile(control_pattern)
        self._control_start = re.compile(f"(?={control_pattern}).", re.DOTALL)
        self._prefix_token = next(iter(control_tokens.values()), "")

        _, user_content, prompt = self._apply_template([_PROBE_USER]).rpartition(_PROBE_USER.content)
        if not user_content:
            raise InputError("The model's chat template omits a message whose content is a string. Use a text model.")
        self._format = infer_turn_format(self._render_probe_turn, prompt, template)
        reasoning_close = self._format.reasoning_close
        transcript = self._apply_template([_PROBE_USER, _PROBE_ASSISTANT], add_generation_prompt=False)
        turn_suffix = transcript.partition(_PLACEHOLDER)[2].lstrip()
        # A token that also closes reasoning must not stop the sampling.
        end_of_turn = turn_suffix.removeprefix(reasoning_close)
        self._end_of_turn_ids = {token_id for token_id, text in control_tokens.items() if end_of_turn.startswith(text)}
        self._end_of_turn_text = min((control_tokens[token_id] for token_id in self._end_of_turn_ids), default="")
        self.stop_tokens = frozenset(
            {*self._declared_stop_tokens, tokenizer.eos_token_id, *self._end_of_turn_ids} - {None}
        )
        self._content_close = turn_suffix[: self._find_end_of_turn(turn_suffix)].strip()
        self._turn_close = match[0] if (match := TAG.match(prompt.lstrip())) else ""
        self._prompt_opens_reasoning = prompt.rstrip().endswith(self._format.reasoning_open)
        is_reasoning_disabled = prompt.rstrip().endswith(reasoning_close)
        self.supports_reasoning = self._format.is_reasoning_in_template and not is_reasoning_disabled
        """Whether completions may begin with reasoning."""
        self._has_system_role = False
        with suppress(InputError):
            self._has_system_role = _PLACEHOLDER in self._apply_template([Message("system", _PLACEHOLDER), _PROBE_USER])

    @cached_property
    def tool_parser(self) -> ToolParser | None:
        """The parser for the model's native tool format. If None, the system prompt describes tools and format."""
        try:
            prompt = self._apply_template([_PROBE_USER], [PROBE_TOOL])
        except InputError:
            return None
        turn = self._render_probe_turn(_PROBE_RESULT, content="", tool_calls=[PROBE_CALL])
        turn, result, _ = turn.partition(_PROBE_RESULT.content)
        if PROBE_NAME not in prompt or not result:
            return None
        content_turn = self._render_probe_turn(content=_PLACEHOLDER)
        call_text = remove_common_prefix(turn, content_turn)
        call_text = call_text[: self._find_end_of_turn(call_text)]
        header, name, remainder = call_text.partition(PROBE_NAME)
        call_text = header.rpartition(self._format.reasoning_close)[2] + name + remainder
        return infer_tool_parser(call_text, content_turn, self.tokenizer)

    @cached_property
    def _tool_result_opens_reasoning(self) -> bool:
        continuation = self._render_continuation((_PROBE_RESULT,), last_token=-1)
        return self._decode_tokens(continuation.tolist()).rstrip().endswith(self._format.reasoning_open)

    @cached_property
    def max_token_length(self) -> int:
        """An upper bound on the number of characters in one token."""
        return max(map(len, self._encoder.get_vocab()))

    def render_prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Tokens:
        """Return the prompt tokens for an episode's first completion, from its initial `messages` and `tools`."""
        return _render_prompt_cached(self, tuple(messages), json.dumps(tools))

    def render_continuation(self, completion: Tokens, messages: Sequence[Message]) -> Tokens:
        """Return the tokens that follow `completion`: the rest of its end of turn, `messages`, a generation prompt."""
        last_token = int(completion[-1]) if self.has_stop_token(completion) else -1
        return _render_continuation_cached(self, tuple(messages), last_token)

    def render_completion(self, message: Message, *, follows_tool_result: bool = False) -> Tokens:
        """Return the tokens that the model samples for the assistant `message`, up to and including a stop token.

        `follows_tool_result` selects the generation prompt. If that closes the reasoning, the reasoning is omitted.
        """
        escaped, follows_tool_result = self._escape_message(message), follows_tool_result and bool(self.tool_parser)
        if escaped.tool_calls and not self.tool_parser:
            [escaped] = _format_tools_as_text([escaped])
        context, prompt = _render_probe_context_cached(self, follows_tool_result)
        open_tag, close_tag = self._format.reasoning_open, self._format.reasoning_close
        reasoning = "" if prompt.rstrip().endswith(close_tag) else (escaped.reasoning or "").strip()
        fields = encode_message(escaped._replace(reasoning=None))
        fields |= dict.fromkeys(REASONING_KEYS, _PLACEHOLDER) if reasoning else {}
        tools = [PROBE_TOOL] if escaped.tool_calls or follows_tool_result else []
        transcript = self._apply_template([*context, fields], tools, add_generation_prompt=False)
        turn = transcript.partition(context[-1].content)[2]
        text = turn.removeprefix(prompt) if turn.startswith(prompt) else remove_common_prefix(turn, prompt)
        # A template may have no reasoning, or omit it from every stored turn although its generation prompt opens it.
        is_open = prompt.rstrip().endswith(open_tag)
        if reasoning and _PLACEHOLDER in text:
            text = text.replace(_PLACEHOLDER, reasoning, 1)
        elif reasoning or (is_open and not text.lstrip().startswith(close_tag)):
            text = text.lstrip().removeprefix(open_tag).lstrip().removeprefix(close_tag).lstrip()
            text = ("" if is_open else f"{open_tag}\n") + f"{reasoning}\n{close_tag}\n\n{text}"
        tokens = self._encode_suffix(text)
        if self.stop_tokens.isdisjoint(tokens):  # The stop token is the header of the next message.
            next_message = _PROBE_RESULT if escaped.tool_calls else _PROBE_USER
            tokens += [
                *_render_continuation_cached(self, (next_message,), -1).tolist()[:1],
                self.tokenizer.eos_token_id,
            ]
            tokens = tokens if tokens[-2] in self.stop_tokens else [*tokens[:-2], tokens[-1]]
        end = next((index for index, token in enumerate(tokens, 1) if token in self.stop_tokens), None)
        if end is None:
            raise InputError("the model's chat template ends an assistant message with no stop token")
        return np.array(tokens[:end], np.int32)

    def extract_reasoning(self, message: Message) -> Message:
        """Return `message` with a leading think block as its `reasoning`, if the template has a format for that."""
        can_extract = self._format.is_reasoning_in_template and message.role == "assistant" and not message.reasoning
        if not (can_extract and THINK_OPEN in message.content):
            return message
        return Message.from_completion(message.content)._replace(tool_calls=message.tool_calls)

    def replace_template_args(self, template_args: Mapping[str, Any]) -> "Renderer":
        """Return a renderer whose template also gets `template_args`."""
        if not template_args:
            return self
        return Renderer(self.tokenizer, self._declared_stop_tokens, {**self._template_args, **template_args})

    def has_stop_token(self, completion: Tokens) -> bool:
        return int(completion[-1]) in self.stop_tokens

    def parse_completion(
        self,
        completion: Tokens,
        tools: Sequence[Tool] = (),
        first_call_index: int = 0,
        *,
        follows_tool_result: bool = False,
    ) -> tuple[Message, int]:
        """Return the message in `completion` and its reasoning token count. Call ids start at `first_call_index`.

        `follows_tool_result` selects the generation prompt, which may have opened the reasoning.
        """
        truncated = not self.has_stop_token(completion)
        tokens = completion[: None if truncated else -1].tolist()
        text = self._decode_tokens(tokens)
        if self._tool_result_opens_reasoning if follows_tool_result else self._prompt_opens_reasoning:
            text = self._format.reasoning_open + text
        parser = (self.tool_parser or HERMES_PARSER) if tools else None
        content, blocks = self._format.split_reasoning(text, parser)
        tool_calls: tuple[ToolCall, ...] = ()
        if parser:
            content, calls = parser(content, tools, truncated=truncated)
            tool_calls = tuple(
                ToolCall(format_call_id(index), *call) for index, call in enumerate(calls, first_call_index)
            )
        content = self._format.remove_headers(content, self._content_close, has_calls=bool(tool_calls))
        reasoning = "\n".join(block.text for block in blocks).strip() if blocks else ""
        token_count = self._count_reasoning_tokens(tokens, text, blocks) if reasoning else 0
        return Message("assistant", content, reasoning or None, tool_calls), token_count

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`. Unescaped control token strings become control tokens."""
        return self._encoder.encode(text, add_special_tokens=False).ids

    def _decode_tokens(self, tokens: list[int]) -> str:
        return self._encoder.decode(tokens, skip_special_tokens=False)

    def _count_reasoning_tokens(self, tokens: list[int], text: str, blocks: list[ReasoningBlock]) -> int:
        """Return how many of `tokens`, decoded as `text`, are in `blocks`. All but a sole leading block are encoded."""
        if len(blocks) > 1 or text[: blocks[0].start].strip():
            block_text = "".join(block.open_tag + block.text + block.close_tag for block in blocks)
            return min(len(self.encode(block_text)), len(tokens))
        # The binary search decodes only the remaining range and the width of one tag, so its total time is linear.
        close_tag, low, high = blocks[0].close_tag, 0, len(tokens)
        while close_tag and high - low > 1:
            middle = (low + high) // 2
            window = self._decode_tokens(tokens[max(0, low - len(close_tag.encode())) : middle])
            low, high = (low, middle) if close_tag in window else (middle, high)
        return high

    def _render_prompt(self, messages: tuple[Message, ...], tools_json: str) -> Tokens:
        tools = self._escape_json(json.loads(tools_json))
        system_parts = [message.content for message in messages if message.role == "system"]
        conversation = [self._escape_message(message) for message in messages if message.role != "system"]
        system_prompt = self._escape_text("\n\n".join(system_parts))
        if tools and not self.tool_parser:
            system_prompt, tools = f"{system_prompt}\n\n{format_tool_prompt(tools)}".lstrip(), []
        if any(message.tool_calls for message in conversation) and not self.tool_parser:
            conversation = _format_tools_as_text(conversation)
        if not conversation:
            conversation.append(Message("user", system_prompt))
        elif system_prompt and self._has_system_role:
            conversation.insert(0, Message("system", system_prompt))
        elif system_prompt:
            conversation[0] = conversation[0]._replace(content=f"{system_prompt}\n\n{conversation[0].content}")
        return self._encode_prompt(self._apply_template(conversation, tools))

    def _encode_prompt(self, text: str) -> Tokens:
        """Return the tokens of `text`. Those of its first turn, often a long system prompt, are cached."""
        # No token spans a control token, but one may strip the white space before it.
        head = text.partition(self._end_of_turn_text)[0] if self._end_of_turn_text else ""
        head = "" if head[-1:].isspace() else head
        return np.array(_encode_cached(self, head) + self.encode(text[len(head) :]), np.int32)

    def _render_continuation(self, messages: tuple[Message, ...], last_token: int) -> Tokens:
        escaped = list(map(self._escape_message, messages))
        results = [message for message in escaped if message.call]
        if results and self.tool_parser:
            # Templates need the calls that the results belong to. Only the text from that turn's end is kept.
            arguments = f'{{"a": "{_PLACEHOLDER}"}}'
            calls = tuple(result.call._replace(arguments=arguments) for result in results if result.call)
            try:
                transcript = self._apply_template([_PROBE_USER, Message("assistant", "", tool_calls=calls), *escaped])
            except InputError:  # The template allows only one call in a turn.
                calls = calls[:1]
                transcript = self._apply_template([_PROBE_USER, Message("assistant", "", tool_calls=calls), *escaped])
            text = transcript.split(_PLACEHOLDER, len(calls))[-1]
            text = text[self._find_end_of_turn(text) :]
        else:
            if results:
                escaped = _format_tools_as_text(escaped)
            text = self._apply_template([_PROBE_USER, _PROBE_ASSISTANT, *escaped]).partition(_PLACEHOLDER)[2]
            if last_token in self.stop_tokens and self._content_close:
                text = text.lstrip().removeprefix(self._content_close)
            if last_token in self._end_of_turn_ids and self._turn_close and text.lstrip().startswith(self._turn_close):
                # A template may end an earlier turn with another token than the last turn. The sampled one is kept.
                text = text.replace(self._turn_close, self._decode_tokens([last_token]), 1)
        if last_token in self.stop_tokens and text.lstrip().startswith(stop_text := self._decode_tokens([last_token])):
            # Encoding from the sampled stop token preserves its effect on the whitespace that follows it.
            return np.array(self.encode(stop_text + text.lstrip().removeprefix(stop_text))[1:], np.int32)
        return np.array(self._encode_suffix(text), np.int32)

    def _render_probe_context(self, ends_with_result: bool) -> tuple[list[Message], str]:
        """Return a conversation that ends with a user message or a tool result, and the text that follows that."""
        context, tools = [_PROBE_USER], []
        if ends_with_result and (call := _PROBE_RESULT.call):
            context, tools = [_PROBE_USER, Message("assistant", "", tool_calls=(call,)), _PROBE_RESULT], [PROBE_TOOL]
        return context, self._apply_template(context, tools).partition(context[-1].content)[2]

    def _encode_suffix(self, text: str) -> list[int]:
        # Some tokenizers add a space before the first word of a text. A leading control token prevents that.
        return self.encode(self._prefix_token + text)[bool(self._prefix_token) :]

    def _find_end_of_turn(self, text: str) -> int:
        """Return the offset of the first stop token in `text`, or 0 if there is none."""
        offsets = (text.find(stop_text) for token in self.stop_tokens if (stop_text := self._decode_tokens([token])))
        return min((offset for offset in offsets if offset >= 0), default=0)

    def _escape_text(self, text: str) -> str:
        # The search skips to candidate characters, whereas the lookahead is tried at every offset.
        return self._control_start.sub(rf"\g<0>{_ESCAPE_MARKER}", text) if self._control_text.search(text) else text

    def _escape_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape_text(key): self._escape_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escape_json, value))
        return self._escape_text(value) if isinstance(value, str) else value

    def _escape_call(self, call: ToolCall) -> ToolCall:
        arguments = self._escape_json(encode_arguments(call))
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return ToolCall(self._escape_text(call.id), self._escape_text(call.name), text)

    def _escape_message(self, message: Message) -> Message:
        """Escape control tokens in `message`, and in the sampled tool name that some templates repeat in a result."""
        if message.reasoning or message.tool_calls:
            reasoning = message.reasoning and self._escape_text(message.reasoning)
            message = message._replace(
                reasoning=reasoning, tool_calls=tuple(map(self._escape_call, message.tool_calls))
            )
        if call := message.call:
            name = self._escape_text(call.name.replace(_PLACEHOLDER, ""))
            call = call._replace(id=self._escape_text(call.id), name=name)
        return message._replace(content=self._escape_text(message.content), call=call)

    def _render_probe_turn(self, *results: Message, **fields: Any) -> str:
        """Return the text after a user message: an assistant message with `fields`, then `results`. Empty on error."""
        conversation: list[Message | dict[str, Any]] = [_PROBE_USER, {"role": "assistant", **fields}, *results]
        tools = [PROBE_TOOL] if "tool_calls" in fields else []
        try:
            transcript = self._apply_template(conversation, tools, add_generation_prompt=bool(results))
        except InputError:
            return ""
        return transcript.rpartition(_PROBE_USER.content)[2]

    def _apply_template(
        self,
        messages: Sequence[Message | dict[str, Any]],
        tools: Sequence[Tool] = (),
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        conversation = [message if isinstance(message, dict) else encode_message(message) for message in messages]
        options = {"tools": tools or None, "tokenize": False, "add_generation_prompt": add_generation_prompt}
        try:
            return self.tokenizer.apply_chat_template(conversation, **options, **self._template_args)
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template rejects the conversation: {error}") from error


def _format_tools_as_text(messages: list[Message]) -> list[Message]:
    """Return `messages` with calls and results in the Hermes format, for a template that has no format of its own."""
    converted = []
    for is_assistant, run in groupby(messages, lambda message: message.role == "assistant"):
        if not is_assistant:
            converted.append(Message("user", "\n".join(map(_format_as_user_text, run))))
            continue
        for message in run:
            content = "\n".join(filter(None, [message.content, *map(format_hermes_call, message.tool_calls)]))
            converted.append(message._replace(content=content, tool_calls=()))
    return converted


def _format_as_user_text(message: Message) -> str:
    return f"<tool_response>\n{message.content}\n</tool_response>" if message.call else message.content


# The episodes of a group share their prompt, and feedback repeats across groups.
_render_prompt_cached = lru_cache(maxsize=512)(Renderer._render_prompt)
_render_continuation_cached = lru_cache(maxsize=512)(Renderer._render_continuation)
_encode_cached = lru_cache(maxsize=64)(Renderer.encode)
_render_probe_context_cached = lru_cache(maxsize=64)(Renderer._render_probe_context)


def _build_escaping_encoder(backend: Tokenizer, control_tokens: Iterable[str]) -> Tokenizer:
    """Return a copy of `backend` in which any of `control_tokens` is plain text if it contains `_ESCAPE_MARKER`.

    Control tokens are matched in the raw text, where the marker prevents a match. The normalizer then removes it.
    """
    encoder = Tokenizer.from_str(backend.to_str())
    encoder.no_truncation()
    encoder.no_padding()
    control_strings = set(control_tokens)
    encoder.add_tokens(
        [
            AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for token in encoder.get_added_tokens_decoder().values()
            if token.normalized and token.content in control_strings
        ]
    )
    steps = [normalizers.Replace(_ESCAPE_MARKER, ""), encoder.normalizer]
    encoder.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return encoder
