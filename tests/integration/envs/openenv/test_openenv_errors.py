"""A server's error fails the episode, and the model's error is feedback."""

import asyncio

import pytest
from mock_openenv_server import (
    DISCONNECT,
    FINAL_ACTION,
    echo_action,
    make_action,
    make_error,
    make_observation,
    run_mock_server,
)
from scripted_episodes import (
    create_runner,
    get_contents,
    make_tool_completion,
    run_episodes,
    run_task,
    script_completions,
)

from envs.errors import EpisodeError, InputError
from rollout.types import GroupSpec


def make_tool_error(error_type, message):
    return make_observation(0.1, error={"error_type": error_type, "message": message})


def make_error_result(message):
    return make_observation(0.1, result={"content": [{"type": "text", "text": message}], "is_error": True})


def make_validation_error(field_name):
    return make_error("VALIDATION_ERROR", errors=[{"loc": [field_name], "msg": "bad value"}])


def run_action(action, response, **fields):
    """Run a rewarded step whose observation has `fields`, then `action`, which gets `response`. Return the episode."""

    def handle_step(data):
        if data == {"type": "list_tools"}:
            return make_error("VALIDATION_ERROR")
        return make_observation(0.1, text="Next.", **fields) if "reward" in data else response

    with run_mock_server(handle_step) as server:
        return run_episodes(make_action(0.1), action, max_turns=2, **server.settings)[0]


def run_tool_call(response):
    tool_list = make_observation(tools=[{"name": "go"}])
    with run_mock_server(lambda action: tool_list if action["type"] == "list_tools" else response) as server:
        return run_episodes(make_tool_completion(("go", {})), "Done", **server.settings)[0]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (make_error("EXECUTION_ERROR", "No space left on device"), "No space left"),
        (make_error("EXECUTION_ERROR", "Error code: 429"), "429"),
        (make_error("EXECUTION_ERROR", ""), "failed in step"),
        (make_validation_error("text"), "text: bad value"),
        (make_observation(None, done=True, error="The judge answered 401"), "401"),
    ],
)
def test_server_error_after_reward_fails_episode(response, cause):
    with pytest.raises(EpisodeError, match=f"Task seed-0: .*{cause}") as exception_info:
        run_action("{}", response)
    assert exception_info.value.retryable


@pytest.mark.parametrize(
    ("action", "response"),
    [
        ("{}", make_validation_error("title")),
        ('{"text": 1}', make_validation_error("text")),
        ('{"type": []}', make_error("EXECUTION_ERROR", "unhashable type: 'list'")),
    ],
)
def test_malformed_action_is_invalid_turn(action, response):
    episode = run_action(action, response)
    assert ([turn.valid for turn in episode.turns], episode.reward) == ([True, False], 0.1)


def test_error_observation_with_reward_is_scored():
    assert run_action("{}", make_observation(-1, done=True, error="Illegal move")).reward == -1


def test_execution_error_is_illegal_move_only_if_legal_actions_excludes_action():
    response = make_error("EXECUTION_ERROR", "raised")
    assert not run_action('{"id": 3}', response, legal_actions=[1, 2]).turns[1].valid
    for action in ('{"id": 2}', '{"id": "2", "n": 9}', '{"id": 2.0}', '{"id": true, "n": 9}', '{"id": "left"}'):
        with pytest.raises(EpisodeError, match="raised"):
            run_action(action, response, legal_actions=[1, 2])


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (make_error("EXECUTION_ERROR", "Out of memory"), "Out of memory"),
        (make_tool_error("execution_error", "No space left"), "No space left"),
        (make_tool_error("timeout", "Tool 'go' timed out"), "timed out"),
        (make_tool_error("invalid_args", "Error calling tool 'go': 401 invalid API key"), "401"),
        (make_tool_error("invalid_args", "Invalid structured content returned by tool go"), "structured"),
        (make_tool_error("execution_error", "1 validation error for Verdict"), "Verdict"),
        (make_tool_error("execution_error", "helper() missing 1 required positional argument"), "helper"),
        (make_tool_error("transport_error", "Disconnected"), "lost an episode's state 5 times.*Disconnected"),
        (make_error_result("Error calling tool 'go': division by zero"), "division"),
    ],
)
def test_tool_failure_fails_episode(response, cause):
    with pytest.raises(EpisodeError, match=cause):
        run_tool_call(response)


@pytest.mark.parametrize(
    "response",
    [
        make_tool_error("execution_error", "1 validation error for call[go]"),
        make_tool_error("execution_error", "Game.go() got an unexpected keyword argument 'z'"),
        make_tool_error("invalid_args", "Invalid move"),
        make_error_result("The tests failed"),
    ],
)
def test_invalid_tool_call_is_returned_as_feedback(response):
    episode = run_tool_call(response)
    assert (get_contents(episode, "tool")[0][:7], episode.reward) == ("Error: ", 0.1)


def test_connection_of_failed_episode_is_not_reused():
    async def count_new_connections_after_failure(runner, spec):
        with pytest.raises(EpisodeError):
            await runner.run_group(spec, script_completions("{}"))
        initial_count = server.accepted_count
        await runner.run_group(spec, script_completions(FINAL_ACTION))
        return server.accepted_count - initial_count

    with run_mock_server(
        lambda action: echo_action(action) if action else make_error("EXECUTION_ERROR"), capacity=1
    ) as server:
        runner, tasks = create_runner(**server.settings)
        assert asyncio.run(count_new_connections_after_failure(runner, GroupSpec("g", tasks[0], 1))) == 1


def test_exception_in_reset_fails_only_its_episode():
    def handle_reset(data):
        return make_error("EXECUTION_ERROR", "Out of memory") if data["seed"] == 1 else make_observation(text="Problem")

    with run_mock_server(handle_reset=handle_reset) as server:
        runner, tasks = create_runner(**server.settings)
        with pytest.raises(EpisodeError, match=r"Task seed-1: .*Out of memory"):
            run_task(runner, tasks[1], FINAL_ACTION)


def test_exception_during_action_replay_restarts_episode():
    serialization_error = make_error("SESSION_ERROR", "Unable to serialize unknown type")
    responses = iter(
        [make_observation(0.1), serialization_error, make_error("EXECUTION_ERROR"), make_observation(1, done=True)]
    )
    with run_mock_server() as server:
        runner, tasks = create_runner(**server.settings)
        server.handle_step = lambda _: next(responses, DISCONNECT)
        [episode] = run_task(runner, tasks[0], "{}")
    assert [turn.reward for turn in episode.turns] == [1]


def test_discovery_rejects_server_that_fails_to_list_tools():
    response = make_observation(tools=[])
    response["data"]["observation"]["metadata"] = {"error_type": "list_tools_failed", "error": "Disconnected"}
    with run_mock_server(lambda _: response) as server, pytest.raises(InputError, match="list its tools: Disconnected"):
        create_runner(**server.settings)
