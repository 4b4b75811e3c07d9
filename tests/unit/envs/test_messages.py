"""Round trips of conversations through `encode_message`, JSON text and `decode_messages`."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.messages import Message, ToolCall, decode_messages, encode_message, format_call_id

TEXT = st.text(st.characters(exclude_categories=["Cs"]), max_size=8)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda values: st.lists(values, max_size=2) | st.dictionaries(TEXT, values, max_size=2),
    max_leaves=3,
)
# A row stores parsed arguments, so only `json.dumps` formatting round-trips as text. Other text is stored unchanged.
ARGUMENTS = (
    st.dictionaries(TEXT, JSON_VALUES, max_size=2).map(json.dumps)
    | st.sampled_from(["", "[1,2]", '{"a":', '{"a":1,"a":2}', '{"a":1e999}', '{"a":' + "9" * 30 + "}"])
    | TEXT.map("<{}>".format)
)


@st.composite
def draw_conversation(draw):
    """Return messages of every role, in which each tool call has a unique id and a result."""
    messages, call_count = [], 0
    for role in draw(st.lists(st.sampled_from(["system", "user", "assistant"]), min_size=1, max_size=4)):
        if role != "assistant":
            messages.append(Message(role, draw(TEXT)))
            continue
        functions = draw(st.lists(st.tuples(TEXT, ARGUMENTS), max_size=2))
        calls = [ToolCall(format_call_id(index), *function) for index, function in enumerate(functions, call_count)]
        call_count += len(calls)
        messages.append(Message(role, draw(TEXT), draw(TEXT) or None, tuple(calls)))
        messages += [Message("tool", draw(TEXT), call=call, is_error=draw(st.booleans())) for call in calls]
    return messages


@pytest.mark.parametrize(
    ("target", "dropped_fields"),
    [("task", {}), ("row", {"is_error": False}), ("request", {"is_error": False, "reasoning": None})],
)
@settings(derandomize=True, max_examples=60, deadline=None)
@given(messages=draw_conversation())
def test_decode_messages_restores_every_field_that_the_target_encodes(target, dropped_fields, messages):
    encoded = [encode_message(message, target) for message in messages]
    expected = [message._replace(**dropped_fields) for message in messages]
    assert decode_messages("messages", encoded) == expected
    assert decode_messages("messages", json.dumps(encoded)) == expected


@pytest.mark.parametrize(("target", "expected"), [("task", '{"a":1}'), ("request", '{"a":1}'), ("row", '{"a": 1}')])
def test_round_trip_reformats_object_arguments_only_for_a_row(target, expected):
    message = Message("assistant", "", tool_calls=(ToolCall("c1", "run", '{"a":1}'),))
    [decoded] = decode_messages("messages", [encode_message(message, target)])
    assert decoded.tool_calls[0].arguments == expected
