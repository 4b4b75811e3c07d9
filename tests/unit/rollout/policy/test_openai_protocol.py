import time
from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_endpoint import make_completion

from envs.messages import Message
from rollout.policy.openai.client import parse_retry_after
from rollout.policy.openai.protocol import (
    ContentFilterError,
    RetryableResponseError,
    build_request_fields,
    parse_response,
)
from rollout.settings import PolicySettings, SamplingSettings
from rollout.types import StopReason

JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "text"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["text", "thinking", "function", "name", "arguments"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def test_token_limit_field_name_depends_on_host():
    for url, name in (("https://api.openai.com/v1", "max_completion_tokens"), ("http://localhost/v1", "max_tokens")):
        assert build_request_fields(PolicySettings(base_url=url), SamplingSettings(max_tokens=9))[name] == 9


def test_legacy_function_call_is_parsed_as_tool_call():
    response = make_completion(None, "function_call", function_call={"name": "look", "arguments": '{"a": 1}'})
    [call] = parse_response(response, None, 0, None).message.tool_calls
    assert (call.name, call.parse_arguments()) == ("look", {"a": 1})


@pytest.mark.parametrize("text", ["Split at `</think>`.", 'text.split("</think>")', "Use <think> and </think>."])
def test_quoted_think_tag_does_not_end_reasoning(text):
    assert parse_response(make_completion(text), None, 0, None).message == Message("assistant", text)


@given(
    st.dictionaries(st.sampled_from(["content", "refusal", "reasoning", "tool_calls", "function_call"]), JSON_VALUES),
    st.sampled_from(["stop", "length", "tool_calls", "content_filter", "error", None, 1]),
)
def test_parse_response_rejects_any_message_or_returns_valid_types(fields, finish):
    try:
        message, turn, _ = parse_response({"choices": [{"message": fields, "finish_reason": finish}]}, None, 0, None)
    except (RetryableResponseError, ContentFilterError) as error:
        assert isinstance(error, ContentFilterError) == (finish == "content_filter")
    else:
        assert isinstance(message.content, str)
        assert finish in ("stop", "length", "tool_calls", None)
        assert turn.stop_reason is (StopReason.MAX_TOKENS if finish == "length" else StopReason.DONE)


def test_retry_after_accepts_http_date_and_ignores_invalid_value():
    assert 50 < parse_retry_after({"Retry-After": formatdate(time.time() + 100, usegmt=True)}) <= 100
    assert parse_retry_after({"Retry-After": "soon"}) == parse_retry_after({}) == 0


def test_retry_after_ms_is_in_milliseconds_and_falls_back_to_retry_after():
    assert parse_retry_after({"retry-after-ms": "1500", "Retry-After": "9"}) == 1.5
    assert parse_retry_after({"retry-after-ms": "soon", "Retry-After": "9"}) == 9
