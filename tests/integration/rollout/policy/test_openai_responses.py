"""How `OpenAIPolicy` handles completions, stop reasons and tool calls."""

import pytest
from endpoint_episodes import CODING_OPTIONS, CORRECT, INCORRECT, run_episode, run_failing_episode
from mock_endpoint import make_completion, make_tool_call_completion

from envs.errors import EpisodeError


@pytest.mark.parametrize(
    "response",
    [
        make_completion(INCORRECT, reasoning=CORRECT),
        make_completion(INCORRECT, reasoning_content=CORRECT, reasoning=None),
        make_completion(f"<think>{CORRECT}</think>{INCORRECT}"),
        make_completion(f"{CORRECT}\n</think>\n\n{INCORRECT}"),
        make_completion([{"type": "text", "text": INCORRECT}], reasoning=CORRECT),
        make_completion(
            [{"type": "thinking", "thinking": [{"type": "text", "text": CORRECT}]}, {"type": "text", "text": INCORRECT}]
        ),
        make_completion(None, "length", usage=None, reasoning=CORRECT),
    ],
)
def test_reasoning_is_stored_and_not_graded(response):
    row, _ = run_episode([response], {"attempts": 1})
    is_truncated = response["usage"] is None
    assert row["messages"][-1] == {
        "role": "assistant",
        "reasoning_content": CORRECT,
        "content": "" if is_truncated else INCORRECT,
    }
    assert (row["metadata"]["reward"], row["metadata"]["stop_reason"]) == (0, "max_tokens" if is_truncated else "done")


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        *(
            (make_completion(CORRECT, reason), "done")
            for reason in ("eos", "eos_token", "end_turn", "stop_sequence", "STOP", None, "")
        ),
        *(
            (make_completion(CORRECT, reason), "max_tokens")
            for reason in ("max_tokens", "MAX_TOKENS", "model_length", "repetition")
        ),
        (make_completion(""), "done"),
        (make_completion(None), "done"),
        (make_completion(None, refusal="No."), "done"),
        ({"choices": [{"message": {"role": "assistant"}, "finish_reason": "stop"}]}, "done"),
        (make_completion(None, "length", reasoning="So"), "max_tokens"),
        (make_completion(None, usage={"completion_tokens": 99}, reasoning="So"), "max_tokens"),
        (make_completion("1", None, usage={"completion_tokens": 99}), "max_tokens"),
        (make_completion("1", usage={"completion_tokens": 99}), "done"),
    ],
    ids=str,
)
def test_valid_response_is_accepted_with_its_stop_reason(response, expected):
    row, server = run_episode([response], {"attempts": 1}, sampling={"max_tokens": 99})
    assert (row["metadata"]["stop_reason"], len(server.bodies)) == (expected, 1)


@pytest.mark.parametrize(
    "response",
    [
        {"choices": [{"message": {}}]},
        {"choices": [{"message": {}, "finish_reason": "stop"}]},
        {"choices": [{"message": None, "finish_reason": "stop"}]},
        make_completion(None, None),
        make_completion("", ""),
        make_completion(None, None, reasoning="So"),
        make_completion(None, "tool_calls"),
        make_completion(None, "tool_calls", tool_calls="run"),
        *(
            make_completion(CORRECT, finish)
            for finish in ("insufficient_system_resource", "network_error", "ABORT", "new", 0, [])
        ),
        *(make_completion(content) for content in (0, 7, False, {}, {"text": "1"}, ["1"], [{"text": 1}])),
    ],
    ids=str,
)
def test_malformed_response_is_retried_and_then_fails_episode(response):
    cost_options = {"max_cost": 100, "input_price": 1, "output_price": 1}
    error, server = run_failing_episode(EpisodeError, "failed 10 times", [response], **cost_options)
    assert (error.retryable, len(server.bodies)) == (True, 10)


@pytest.mark.parametrize("finish", ["content_filter", "content_filter: RECITATION", "SAFETY"])
def test_filtered_completion_is_billed_and_fails_episode_without_retry(finish):
    response = {"choices": [{"finish_reason": finish}], "usage": {"cost": 2}}
    error, server = run_failing_episode(EpisodeError, "content filter", [response])
    assert (error.retryable, len(server.bodies), server.client_status.spent) == (False, 1, 2)


def test_tool_calls_are_executed_and_sent_back_with_reasoning():
    write_call = ("write_file", {"file_path": "a.txt", "content": "é\n"})
    row, server = run_episode(
        [
            make_tool_call_completion(write_call, ("run_command", {"command": "cat a.txt"}), reasoning="so"),
            make_completion("Done"),
        ],
        **CODING_OPTIONS,
    )
    assistant, _, result = row["messages"][2:5]
    assert assistant["tool_calls"][0] == {
        "id": "id0",
        "type": "function",
        "index": 0,
        "function": {"name": write_call[0], "arguments": write_call[1]},
    }
    assert (result["role"], result["tool_call_id"], result["name"]) == ("tool", "id1", "run_command")
    assert "é" in result["content"]
    assert (row["metadata"]["tool_calls_count"], row["metadata"]["turns"], row["metadata"]["reward"]) == (2, 2, None)
    assert server.bodies[0]["tools"] == row["tools"]
    echoed = server.bodies[1]["messages"]
    assert (echoed[2]["reasoning"], echoed[4]["tool_call_id"]) == ("so", "id1")


@pytest.mark.parametrize(
    ("arguments", "finish"), [('{"command": "touch x', "stop"), ('{"command": "touch x"}', "length")]
)
def test_malformed_or_truncated_tool_call_is_not_executed_and_episode_continues(arguments, finish):
    responses = [
        make_tool_call_completion(("run_command", arguments), finish=finish),
        make_tool_call_completion(("run_command", {"command": "ls -A | wc -l"})),
    ]
    row, server = run_episode([*responses, make_completion("Done")], **CODING_OPTIONS)
    assert row["messages"][2]["tool_calls"][0]["function"]["arguments"] == arguments
    assert "0" in row["messages"][5]["content"]
    assert "1" not in row["messages"][5]["content"]
    assert server.bodies[1]["messages"][2]["tool_calls"][0]["function"]["arguments"].endswith("}")


def test_tool_call_at_token_limit_is_not_executed_despite_finish_reason():
    responses = [make_tool_call_completion(("write_file", {"file_path": "a", "content": "x"})), make_completion("Done")]
    row, _ = run_episode(responses, extra_body={"max_tokens": 10}, **CODING_OPTIONS)
    assert "could not be read" in row["messages"][3]["content"]
