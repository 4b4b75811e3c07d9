"""The fields and messages that `OpenAIPolicy` sends."""

import pytest
from aiohttp import web
from endpoint_episodes import API_KEY, CORRECT, INCORRECT, run_episode, run_failing_episode
from mock_endpoint import make_completion, make_error_response

from envs.errors import InputError
from envs.messages import Message, ToolCall
from envs.tasks import Task

TEMPERATURE_REJECTIONS = [
    "Unsupported value: 'temperature' does not support 0.7 with this model. Only the default (1) value is supported.",
    "Unsupported parameter: 'temperature' is not supported with this model.",
    "litellm.UnsupportedParamsError: O-series models don't support temperature=0.7. Only temperature=1 is supported.",
]
TOKEN_LIMIT_REJECTION = (
    "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
)


def make_reasoning_model(temperature_rejection=TEMPERATURE_REJECTIONS[0]):
    def handle_request(body):
        if "max_tokens" in body:
            return make_error_response(400, TOKEN_LIMIT_REJECTION)
        return make_error_response(400, temperature_rejection) if "temperature" in body else make_completion(INCORRECT)

    return handle_request


def test_request_contains_conversation_and_settings():
    options = {"reasoning_effort": "low", "extra_body": {"temperature": "null", "min_p": 0.1}}
    row, server = run_episode([make_completion(INCORRECT), make_completion(CORRECT)], **options)
    first, second = server.bodies
    assert first.keys() == {"model", "messages", "reasoning_effort", "min_p"}
    assert (first["model"], first["reasoning_effort"], server.keys) == ("m", "low", {f"Bearer {API_KEY}"})
    assert second["messages"] == row["messages"][:-1]
    assert (row["metadata"]["step_rewards"], row["usage"]["total_tokens"]) == ([0, 1], 220)


def test_request_includes_history_tool_calls_and_omits_earlier_reasoning():
    call = ToolCall("c1", "look", "{}")
    history = (Message("user", "Look"), Message("assistant", "", tool_calls=(call,)), Message("tool", "1", call=call))
    task = Task(task_id="t", prompt="So?", gold="1", history=history)
    _, server = run_episode([make_completion(f"<think>Hm</think>{INCORRECT}"), make_completion(CORRECT)], task=task)
    _, _, call_message, result, _, completion, _ = server.bodies[1]["messages"]
    assert (call_message["tool_calls"][0]["id"], result["tool_call_id"], completion["content"]) == (
        "c1",
        "c1",
        INCORRECT,
    )


def test_task_without_gold_sends_one_request_and_is_unscored():
    row, server = run_episode([make_completion("Hello.")], task=Task(task_id="t", prompt="Hi"))
    assert [body["messages"] for body in server.bodies] == [[{"role": "user", "content": "Hi"}]]
    assert (row["metadata"]["reward"], row["metadata"]["completed"]) == (None, True)


@pytest.mark.parametrize("rejection", TEMPERATURE_REJECTIONS)
def test_reasoning_model_with_any_name_receives_only_supported_fields(rejection):
    row, server = run_episode([make_reasoning_model(rejection)], group_size=8, sampling={"max_tokens": 99})
    accepted = [body for body in server.bodies if body.keys() == {"model", "messages", "max_completion_tokens"}]
    assert [body["max_completion_tokens"] for body in accepted] == [99] * 8 * row["metadata"]["turns"]
    assert len(server.bodies) - len(accepted) <= 2 * 8
    assert "default temperature (0.7)" in server.client_status.last_error


@pytest.mark.parametrize("options", [{"sampling": {"temperature": 0.7}}, {"extra_body": {"temperature": 0.7}}])
def test_explicit_temperature_is_never_dropped(options):
    message = r"does not accept temperature 0\.7"
    _, server = run_failing_episode(InputError, message, [make_reasoning_model()], **options)
    assert [body["temperature"] for body in server.bodies] == [0.7]


def test_token_limit_is_renamed_once_and_never_dropped():
    def handle_request(body):
        [name] = body.keys() & {"max_tokens", "max_completion_tokens"}
        return make_error_response(400, f"Unrecognized request argument supplied: {name}")

    with pytest.raises(InputError, match=r"rejects every request.*max_completion_tokens"):
        run_episode([handle_request], sampling={"max_tokens": 99})


def test_secret_in_extra_body_reaches_the_endpoint_and_no_error_message():
    extra_body = {"auth": {"user": 'hush"1'}, "extra_headers": {"X-Api-Key": "hush-hush-2"}}
    responses = [lambda body: web.json_response({"input": body | {"messages": []}}, status=422)]
    error, server = run_failing_episode(InputError, "extra_headers", responses, extra_body=extra_body)
    assert "hush" not in str(error)
    assert server.bodies[0].items() >= extra_body.items()
