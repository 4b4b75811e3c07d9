"""Parsing and rendering of tool calls, with the model chat templates that TRL includes."""

import json

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from token_episodes import END, encode_tokens, load_trl_renderer

from envs.messages import Message, ToolCall, encode_message
from rollout.rendering.renderer import Renderer
from rollout.rendering.tool_arguments import convert_argument
from rollout.rendering.tool_parsers import HERMES_PARSER, TaggedParser

PROPERTIES = {"text": {"type": "string", "description": "A."}, "count": {"type": "integer", "description": "B."}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "note", "description": "Takes a note.", "parameters": PARAMETERS}}]
PROMPT_MESSAGES = [Message("user", "Go")]
STOP_TEXTS = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_coder": "<|im_end|>",
    "qwen3_5_nothink": "<|im_end|>",
    "glm4moe": "<|observation|>",
    "llama3_1": "<|eot_id|>",
    "mistral_nemo": "</s>",
    "mistral_large_4": "</s>",
    "lfm2_v2": "<|im_end|>",
    "olmo3_instruct": "<|im_end|>",
}


def apply_template(renderer, messages):
    conversation = [encode_message(message) for message in messages]
    return renderer.tokenizer.apply_chat_template(conversation, tools=TOOLS, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("name", STOP_TEXTS)
@given(
    text=st.sampled_from(["7", "true", "def f():\n    return {'a': \"é\"}", "a > b, <c>"]), count=st.integers(-9, 99)
)
def test_tool_call_and_result_round_trip_through_chat_template(name, text, count):
    renderer, arguments = load_trl_renderer(name, STOP_TEXTS[name]), {"text": text, "count": count}
    call = ToolCall("call00001", "note", json.dumps(arguments))
    result = Message("tool", "noted", call=call)
    transcript = apply_template(renderer, [*PROMPT_MESSAGES, Message("assistant", "", tool_calls=(call,)), result])
    prompt = renderer.tokenizer.decode(renderer.render_prompt(PROMPT_MESSAGES, TOOLS))
    assert prompt == apply_template(renderer, PROMPT_MESSAGES)
    assert transcript.startswith(prompt)
    completion_text, stop_text, continuation = transcript.removeprefix(prompt).partition(STOP_TEXTS[name])
    message, _ = renderer.parse_completion(completion := encode_tokens(renderer, completion_text + stop_text), TOOLS)
    assert [(tool_call.name, tool_call.parse_arguments()) for tool_call in message.tool_calls] == [("note", arguments)]
    assert not message.content
    assert renderer.tokenizer.decode(renderer.render_continuation(completion, [result])) == continuation

    truncated_message, _ = renderer.parse_completion(
        encode_tokens(renderer, completion_text[: completion_text.rindex(str(count))]), TOOLS
    )
    assert [tool_call.name for tool_call in truncated_message.tool_calls] == [""]


def test_tokenizer_response_template_is_used_as_parser():
    template = tiny.CHATML.replace(
        "{{ m.content }}",
        "{{ tools | tojson if loop.first }}{{ m.content }}"
        "{% for c in m.tool_calls %}@@{{ c.function.name }}{{ c.function.arguments | tojson }}$${% endfor %}",
    )
    tokenizer = tiny.make_tokenizer(template)
    assert Renderer(tokenizer).tool_parser is None
    field = {"open_pattern": r"@@(?P<name>\w+)(?=\{)", "close": "$$", "repeats": True, "content": "json"}
    field["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": field, "content": {}}}
    renderer, completion_text = Renderer(tokenizer), 'So@@note{"text": "a"}$$'
    expected = Message("assistant", "So", tool_calls=(ToolCall("call00001", "note", '{"text": "a"}'),))
    assert renderer.parse_completion(encode_tokens(renderer, completion_text + END), TOOLS)[0] == expected
    assert renderer.parse_completion(encode_tokens(renderer, completion_text[:-2]), TOOLS)[0].tool_calls[0].name == ""


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "smollm3"])
def test_template_without_tool_support_gets_tools_in_system_prompt(name):
    renderer = load_trl_renderer(name)
    prompt = renderer.tokenizer.decode(
        renderer.render_prompt([Message("system", "Be brief."), *PROMPT_MESSAGES], TOOLS)
    )
    assert renderer.tool_parser is None
    assert "Be brief.\n\nYou have these tools:\n" + json.dumps(TOOLS[0]["function"]) in prompt
    completion = encode_tokens(renderer, '<tool_call>{"name": "note", "arguments": {}}</tool_call>')
    message, _ = renderer.parse_completion(completion, TOOLS)
    result = Message("tool", "noted", call=message.tool_calls[0])
    continuation = renderer.tokenizer.decode(renderer.render_continuation(completion, [result]))
    assert "<tool_response>\nnoted\n</tool_response>" in continuation


def test_only_truncated_last_call_of_many_is_malformed():
    call_text = '<tool_call>\n{"name": "note", "arguments": {"text": "a"}}\n</tool_call>\n'
    content, calls = HERMES_PARSER(
        "Well. " + call_text * 30 + call_text.removesuffix("</tool_call>\n"), TOOLS, truncated=True
    )
    assert (content, [name for name, _ in calls]) == ("Well.", ["note"] * 30 + [""])


def test_tool_call_inside_reasoning_is_ignored():
    renderer, call = load_trl_renderer("qwen3"), '<tool_call>{"name": "note", "arguments": {}}</tool_call>'
    for completion_text in (f"<think>{call}</think>Done{END}", f"<think>{call}", f"Well <think>{call}</think>{END}"):
        assert renderer.parse_completion(encode_tokens(renderer, completion_text), TOOLS)[0].tool_calls == ()


@pytest.mark.parametrize("text", ["a <tool_call>", "a </tool_call>", "<tool_call>a</tool_call>", "a <think>b</think>"])
def test_tags_inside_argument_are_text(text):
    renderer = load_trl_renderer("qwen3")
    call_text = f"<tool_call>{json.dumps({'name': 'note', 'arguments': {'text': text}})}</tool_call>"
    message, _ = renderer.parse_completion(encode_tokens(renderer, call_text * 2 + END), TOOLS)
    assert [call.parse_arguments() for call in message.tool_calls] == [{"text": text}] * 2


@pytest.mark.parametrize(
    "call_template",
    [
        "<calls><begin>functions.{{ f.name }}:0<args>{{ f.arguments | tojson }}<end></calls>",
        "[ACT][{{ {'tool': f.name, 'input': f.arguments} | tojson }}][/ACT]",
        "<x:go><use {{ f.name }}>{% for k, v in f.arguments | items %}<p {{ k }}>{{ v }}</p>{% endfor %}</use></x:go>",
    ],
)
def test_call_format_of_unknown_model_is_inferred(call_template):
    body = "{{ tools | tojson if loop.first }}{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}"
    renderer = Renderer(
        tiny.make_tokenizer(tiny.CHATML.replace("{{ m.content }}", body + call_template + "{% endfor %}"))
    )
    message = Message("assistant", "So", tool_calls=(ToolCall("call00001", "note", '{"text": "1", "count": 2}'),))
    text = apply_template(renderer, [*PROMPT_MESSAGES, message]).split("assistant\n")[1].partition(END)[0]
    assert renderer.parse_completion(encode_tokens(renderer, text + END), TOOLS)[0] == message


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"oneOf": [{"type": "string"}, {"type": "object"}]}, "{'a': True}", {"a": True}),
        ({"type": ["string", "array"]}, '"a"', '"a"'),
        ({"type": ["string", "number"]}, "3", 3),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "404", "404"),
        ({"$ref": "#/$defs/Cycle"}, "true", "true"),
        ({"enum": ["5", 6]}, "5", "5"),
        ({"enum": ["5", 6]}, "6", 6),
        ({"const": "null"}, "null", "null"),
        ({"type": "integer"}, "many", "many"),
        (True, "[1]", [1]),
    ],
)
def test_unquoted_argument_gets_type_from_schema(schema, text, expected):
    definitions = {"Code": {"type": "string"}, "Cycle": {"anyOf": [{"$ref": "#/$defs/Cycle"}, {"type": "string"}]}}
    parameters = {"properties": {"value": schema}, "$defs": definitions}
    assert repr(convert_argument(text, "value", parameters)) == repr(expected)


def list_tool_parsers():
    stop_texts = STOP_TEXTS | {"gemma4": "<|tool_response>", "gptoss": "<|call|>", "minicpm5": END}
    return [load_trl_renderer(name, stop_text).tool_parser for name, stop_text in stop_texts.items()]


FRAGMENTS = [
    *["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<function_calls>", "</function_calls>", "<function=f>"],
    *["<parameter=", ">", "</parameter>", "<arg_key>", "<arg_value>", "</arg_value>", '{"name":', '"f"', "}", "[", "]"],
    *["f(", "a=", "'\\ud800'", ")", "1", "\0", ',"arguments":', "null", "='", '"', ";", '<|"|>', "{a:", "call:"],
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12))
def test_parsers_accept_any_completion_without_raising(fragments):
    for parser in list_tool_parsers():
        content, calls = parser("".join(fragments), TOOLS, truncated=False)
        assert json.dumps([content, calls], ensure_ascii=False).encode()
        assert calls or content == "".join(fragments)


@pytest.mark.parametrize("fragment", FRAGMENTS)
def test_long_repetitive_completion_yields_no_valid_call(fragment):
    # Quadratic work would exceed the test timeout.
    for parser in list_tool_parsers():
        text = (parser.open_tag if isinstance(parser, TaggedParser) else "") + fragment * 50_000
        assert not any(name for name, _ in parser(text, TOOLS, truncated=True)[1])
