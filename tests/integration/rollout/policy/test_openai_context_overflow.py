"""Detection of a context overflow at an endpoint, and the episode that results."""

import pytest
from endpoint_episodes import CODING_OPTIONS, CORRECT, INCORRECT, run_episode
from mock_endpoint import make_completion, make_error_response, make_tool_call_completion

from envs.errors import EpisodeError
from envs.tasks import Task


def test_context_overflow_keeps_earlier_turns():
    row, _ = run_episode(
        [make_completion(INCORRECT), make_error_response(400, "This model's maximum context length is 9 tokens")]
    )
    assert [message["role"] for message in row["messages"]] == ["system", "user", "assistant"]
    assert (row["metadata"]["stop_reason"], row["metadata"]["error"]) == ("max_context", "The context was full.")


@pytest.mark.parametrize(
    "rejection",
    [
        lambda _: make_error_response(400, "Input length (9 tokens) exceeds the maximum allowed length (8 tokens)"),
        lambda _: make_error_response(400, "Provider returned error", metadata={"raw": "prompt is too long"}),
        lambda _: make_error_response(
            500, "the request exceeds the available context size", type="exceed_context_size_error"
        ),
    ],
    ids=["SGLang", "OpenRouter", "llama.cpp"],
)
def test_context_overflow_is_detected_in_each_server_format(rejection):
    row, server = run_episode([make_completion(INCORRECT), rejection])
    assert (row["metadata"]["stop_reason"], len(server.bodies)) == ("max_context", 2)


def test_context_overflow_is_detected_with_one_character_api_key():
    row, _ = run_episode(
        [make_completion(INCORRECT), lambda _: make_error_response(400, "This exceeds the maximum context length")],
        api_key="x",
    )
    assert row["metadata"]["stop_reason"] == "max_context"


def test_context_overflow_before_agent_finishes_still_runs_check():
    task = Task(task_id="t", prompt="Go", extra={"check": {"command": "test -e a"}})
    responses = [
        make_tool_call_completion(("write_file", {"file_path": "a", "content": ""})),
        lambda _: make_error_response(400, "prompt is too long"),
    ]
    metadata = run_episode(responses, {"name": "coding"}, task)[0]["metadata"]
    assert (metadata["stop_reason"], metadata["reward"], metadata["step_rewards"]) == ("max_context", 1, [1])


def add_prompt_usage(response, prompt_tokens, fingerprint="fp_ollama"):
    return response | {"usage": {"prompt_tokens": prompt_tokens}, "system_fingerprint": fingerprint}


@pytest.mark.parametrize(
    ("fingerprint", "prompt_tokens", "expected"),
    [
        ("fp_ollama", 2051, ("max_context", [0])),
        ("fp_ollama", 4000, ("max_context", [0])),
        ("fp_ollama", 4090, ("done", [0, 1])),
        ("fp_ollama", 0, ("done", [0, 1])),
        (None, 30, ("done", [0, 1])),
    ],
)
def test_ollama_prompt_that_did_not_grow_ends_the_episode(fingerprint, prompt_tokens, expected):
    first = add_prompt_usage(make_completion(INCORRECT), 4000, fingerprint)
    metadata = run_episode([first, add_prompt_usage(make_completion(CORRECT), prompt_tokens, fingerprint)])[0][
        "metadata"
    ]
    assert (metadata["stop_reason"], metadata["step_rewards"]) == expected


def test_ollama_truncation_of_the_first_prompt_fails_the_episode():
    with pytest.raises(EpisodeError, match="OLLAMA_CONTEXT_LENGTH"):
        run_episode(
            [add_prompt_usage(make_completion(CORRECT), 2051)], task=Task(task_id="t", prompt="word " * 5000, gold="1")
        )


def test_ollama_template_that_omits_tools_or_old_reasoning_is_not_truncation():
    call = ("write_file", {"file_path": "a", "content": ""})
    responses = [
        make_tool_call_completion(call, reasoning="so " * 300),
        make_tool_call_completion(call),
        make_completion("Done"),
    ]
    row, _ = run_episode(list(map(add_prompt_usage, responses, [1000, 500, 250])), **CODING_OPTIONS)
    assert (row["metadata"]["stop_reason"], row["metadata"]["turns"]) == ("done", 3)
