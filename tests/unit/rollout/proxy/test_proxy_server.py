"""Keys, limits, invalid requests, retries and failures."""

import asyncio
import copy
import random
import stat
from contextlib import suppress
from pathlib import Path

import aiohttp
import pytest
from proxy_episodes import (
    ANTHROPIC_TOOL,
    CHAT_TOOL,
    RESPONSES_TOOL,
    TOOL_COMPLETION,
    USER,
    RecordingPolicy,
    assert_exact_tokens,
    connect_to_proxy,
    make_runner,
    post_json,
    request_reply,
    run_agent,
    run_http_agent,
)
from token_episodes import RUNNER, SPEC, load_trl_renderer

from envs.errors import CostLimitError, EpisodeError, InputError
from rollout.policy.base import PolicySpec
from rollout.policy.scripted import ScriptedPolicy
from rollout.proxy import chat_completions
from rollout.proxy.handlers import MAX_BODY_BYTES
from rollout.settings import PolicySettings, SamplingSettings
from rollout.types import StopReason

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
RETRY = {"x-stainless-retry-count": "1"}
LONG_MESSAGE = {"role": "user", "content": "x" * 4000}


def test_scripted_backend_is_served_on_a_private_unix_socket():
    async def agent(access):
        directories.append(directory := Path(access.socket_path).parent)
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        assert access.url.startswith("http://127.0.0.1:")
        async with connect_to_proxy(access, connector=aiohttp.UnixConnector(access.socket_path)) as http:
            return (await request_reply(http, USER))["content"]

    directories, policy = (
        [],
        ScriptedPolicy(PolicySpec(PolicySettings(replies=["3"]), SamplingSettings(), RUNNER.renderer)),
    )
    policy.renderer, policy.events = RUNNER.renderer, []
    assert run_agent(agent, policy, SPEC._replace(size=2)).reward == 1
    assert directories[0] == directories[1]
    assert not directories[0].exists()


def test_key_reaches_only_its_own_running_episode():
    async def agent(access):
        async with connect_to_proxy(access) as http:
            _, response = await post_json(http, {"input": "Hi."}, RESPONSES, {"Idempotency-Key": "same"})
            earlier_episodes.append((access.api_key, response["id"]))
            if len(earlier_episodes) == 2:
                expired_key, response_id = earlier_episodes[0]
                assert (await post_json(http, {"input": "Hi.", "previous_response_id": response_id}, RESPONSES))[
                    0
                ] == 400
                for key in (expired_key, "", "é"):
                    assert (await post_json(http, {"messages": [USER]}, headers={"Authorization": f"Bearer {key}"}))[
                        0
                    ] == 401
                assert (await post_json(http, {"reward": 1}, "/v1/reward"))[0] == 404
        return ""

    async def run_two_groups():
        return [await make_runner(agent, policy).run_group(SPEC, policy.generate) for _ in range(2)]

    earlier_episodes, policy = [], RecordingPolicy("3")
    assert [len(group.episodes[0].turns) for group in asyncio.run(run_two_groups())] == [1, 1]


def test_oversized_body_is_rejected_before_it_is_sent():
    async def generate_chunks():
        for _ in range(MAX_BODY_BYTES // 2**20 + 1):
            yield b" " * 2**20

    async def agent(access):
        reader, writer = await asyncio.open_unix_connection(access.socket_path)
        headers = f"Host: proxy\r\nx-api-key: {access.api_key}\r\nContent-Length: {MAX_BODY_BYTES + 1}"
        writer.write(f"POST {MESSAGES} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert b" 413 " in await reader.readuntil(b"request_too_large")
        writer.close()
        async with connect_to_proxy(access) as http, http.post(CHAT, data=generate_chunks()) as response:
            assert response.status == 413
        return ""

    with pytest.raises(EpisodeError, match="at most 16,777,216 bytes"):
        run_agent(agent, RecordingPolicy("3"))


def test_text_that_cannot_fit_is_not_tokenized(monkeypatch):
    async def agent(http):
        await post_json(http, {"messages": [{"role": "user", "content": "x" * 500_000}]})

    policy = RecordingPolicy("3")
    monkeypatch.setattr(policy.renderer, "encode", None)
    with pytest.raises(EpisodeError, match=r"completed no model call.*maximum context length is 4000"):
        run_http_agent(agent, policy)


INVALID_REQUESTS = [
    (CHAT, [], "expected an object"),
    (CHAT, {"messages": []}, "at least one message"),
    (CHAT, {"messages": [USER], "n": 2}, "n must be 1, got 2"),
    (CHAT, {"messages": [USER], "logprobs": True}, "logprobs is not supported"),
    (CHAT, {"messages": [USER], "max_tokens": 0}, "max_tokens must be at least 1"),
    (CHAT, {"messages": [USER], "tool_choice": "required"}, "tool_choice requires a tool"),
    (CHAT, {"messages": [{"role": "tool", "tool_call_id": "x", "content": ""}]}, "not that of an earlier tool call"),
    (CHAT, {"messages": [{"role": "user", "content": [{"text": "A"}, {"type": "image_url"}]}]}, "image_url"),
    (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
    (RESPONSES, {"input": "Hi.", "tools": [{"type": "web_search"}]}, "web_search"),
    (RESPONSES, {"input": "Hi.", "text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "JSON schema"),
    (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
    (MESSAGES, {"messages": [USER, {"role": "assistant", "content": "{"}]}, "prefilling is not supported"),
]


def test_invalid_and_unsupported_requests_are_a_400_that_names_the_cause():
    async def agent(http):
        for path, body, expected in INVALID_REQUESTS:
            status, response = await post_json(http, body, path)
            assert (status, expected in response["error"]["message"]) == (400, True), response
        async with http.post(CHAT, data=b"{\xff") as response:
            assert response.status == 400
        await request_reply(http, USER)

    assert len(run_http_agent(agent, RecordingPolicy("3"), max_turns=1).turns) == 1


def test_conversation_that_the_template_rejects_is_a_400():
    async def agent(http):
        assert (await post_json(http, {"messages": [USER, USER]}))[0] == 400

    with pytest.raises(EpisodeError, match="chat template rejects"):
        run_http_agent(agent, RecordingPolicy("3", renderer=load_trl_renderer("gemma3")))


def test_schema_reference_is_not_downloaded(tmp_path):
    (schema_path := tmp_path / "schema.json").write_text("{}")

    async def agent(access):
        output_format = {"type": "json_schema", "json_schema": {"schema": {"$ref": schema_path.as_uri()}}}
        async with connect_to_proxy(access) as http:
            _, body = await post_json(http, {"messages": [USER], "response_format": output_format})
        return body["error"]["message"]

    policy = RecordingPolicy("3")
    run_agent(agent, policy)
    assert "Unresolvable" in policy.events[0][1]


def list_fields(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from list_fields(value[key])


def test_request_with_any_field_replaced_gets_a_reply_or_a_400():
    part = {"type": "text", "text": "Hi."}
    function = {"name": "add", "arguments": "{}"}
    output_format = {"type": "json_schema", "schema": {"$schema": "x", "type": "object"}}
    bodies = {
        CHAT: {
            "messages": [
                {"role": "system", "content": [part]},
                {"role": "assistant", "reasoning": "R", "tool_calls": [{"id": "1", "function": function}]},
                {"role": "tool", "tool_call_id": "1", "content": "3"},
            ],
            "tools": [CHAT_TOOL],
            "tool_choice": {"type": "function", "function": {"name": "add"}},
            "response_format": {"type": "json_schema", "json_schema": output_format},
            "stop": ["x"],
            "stream_options": {"include_usage": True},
        },
        RESPONSES: {
            "input": [
                USER,
                {"type": "reasoning", "content": [part]},
                {"type": "function_call", "call_id": "1", **function},
                {"type": "function_call_output", "call_id": "1", "output": "3"},
            ],
            "tools": [RESPONSES_TOOL],
            "text": {"format": output_format},
            "previous_response_id": None,
        },
        MESSAGES: {
            "system": [part],
            "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "add", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [part]}]},
            ],
            "tools": [ANTHROPIC_TOOL],
            "tool_choice": {"type": "tool", "name": "add"},
            "thinking": {"type": "enabled"},
            "output_config": {"format": output_format},
        },
    }
    deep_value = []
    for _ in range(300):
        deep_value = [deep_value]

    async def agent(http):
        rng = random.Random(0)
        for path, original in bodies.items():
            body = copy.deepcopy(original) | {"model": "m", "stream": True}
            for container, key in list(list_fields(body)):
                value = container[key]
                for container[key] in rng.sample([None, 1, "", "x", [], [1], {}, {"a": deep_value}], 4):
                    async with http.post(path, json=body) as response:
                        statuses.add(response.status)
                        assert response.status in (200, 400), (path, key, container[key])
                container[key] = value

    statuses = set()
    run_http_agent(agent, RecordingPolicy(TOOL_COMPLETION), max_turns=1000)
    assert statuses == {200, 400}


@pytest.mark.parametrize(
    ("first_headers", "second_headers", "turn_count"),
    [
        ({}, RETRY, 1),
        ({"Idempotency-Key": "a"}, {"Idempotency-Key": "a"}, 1),
        ({"Idempotency-Key": "a"}, {"Idempotency-Key": "b"}, 2),
        ({}, {"x-stainless-retry-count": "0"}, 2),
    ],
)
@pytest.mark.parametrize("is_concurrent", [False, True])
def test_equal_request_is_sampled_again_unless_marked_as_a_retry(
    first_headers, second_headers, turn_count, is_concurrent
):
    async def agent(http):
        if is_concurrent:
            policy.gate.clear()
        first = asyncio.create_task(request_reply(http, USER, headers=first_headers))
        await (policy.has_request.wait() if is_concurrent else first)
        second = asyncio.create_task(request_reply(http, USER, headers=second_headers))
        await http.get("/v1/models")
        policy.gate.set()
        assert len({(await first)["content"], (await second)["content"]}) == turn_count

    policy = RecordingPolicy("first", "second")
    assert len(run_http_agent(agent, policy).turns) == turn_count


def test_disconnect_cancels_nothing_and_the_next_equal_request_gets_the_reply():
    async def agent(http):
        policy.gate.clear()
        request = asyncio.create_task(request_reply(http, USER))
        await policy.has_request.wait()
        request.cancel()
        for _ in range(2):  # The server sees the disconnect before these requests are answered.
            await http.get("/v1/models")
        policy.gate.set()
        assert [(await request_reply(http, USER))["content"] for _ in range(2)] == ["first", "second"]

    policy = RecordingPolicy("first", "second")
    assert_exact_tokens(run_http_agent(agent, policy), policy)


def test_call_that_is_running_when_the_agent_exits_is_not_a_turn():
    async def agent(http):
        await request_reply(http, USER)
        policy.gate.clear()
        policy.has_request.clear()
        request = asyncio.create_task(request_reply(http, USER))
        await policy.has_request.wait()
        request.cancel()

    policy = RecordingPolicy("3")
    assert (len(run_http_agent(agent, policy).turns), len(policy.requests)) == (1, 2)


def test_turn_limit_bounds_concurrent_calls_and_the_answer_is_scored():
    async def agent(http):
        results = await asyncio.gather(*(post_json(http, {"messages": [USER]}) for _ in range(5)))
        assert sorted(status for status, _ in results) == [200, 200, 200, 400, 400]
        return "3"

    policy = RecordingPolicy("3")
    episode = run_http_agent(agent, policy, max_turns=3)
    assert (episode.reward, episode.stop_reason) == (1, StopReason.MAX_TURNS)
    assert len({request.seed for request in policy.requests}) == len(episode.turns) == 3


@pytest.mark.parametrize(
    ("body", "max_turns", "stop_reason"),
    [
        ({"messages": [USER]}, 1, StopReason.MAX_TURNS),
        ({"messages": [LONG_MESSAGE]}, 2, StopReason.MAX_CONTEXT),
        ({"messages": [USER], "response_format": {"type": "json_object"}}, 2, StopReason.DONE),
    ],
)
def test_crash_after_an_error_that_the_policy_caused_is_scored(body, max_turns, stop_reason):
    async def agent(http):
        await request_reply(http, USER)
        assert (await post_json(http, body))[0] == 400
        raise EpisodeError("The agent exited with status 1.")

    policy = RecordingPolicy("3")
    episode = run_http_agent(agent, policy, max_turns=max_turns)
    assert (episode.reward, episode.stop_reason, policy.events) == (0, stop_reason, ["truncate_episode", "close"])


def test_crash_after_recovering_from_a_full_context_is_a_failure():
    async def agent(http):
        await post_json(http, {"messages": [LONG_MESSAGE]})
        await request_reply(http, USER)
        raise EpisodeError("The agent exited with status 1.", retryable=True)

    policy = RecordingPolicy("3")
    with pytest.raises(EpisodeError, match="status 1") as error:
        run_http_agent(agent, policy)
    assert (error.value.retryable, policy.events) == (True, ["close"])


def test_agent_without_a_model_call_is_a_failure():
    async def agent(http):
        return "Missing credentials."

    with pytest.raises(EpisodeError, match=r"t0: the agent completed no model call.*base URL.*Missing credentials"):
        run_http_agent(agent, RecordingPolicy("3"))


@pytest.mark.parametrize("error", [RuntimeError("replica"), CostLimitError("cost"), InputError("key")])
@pytest.mark.parametrize("reaction", ["answer", "crash"])
def test_policy_failure_fails_the_episode_whatever_the_agent_does(error, reaction):
    async def agent(http):
        await request_reply(http, USER)
        await post_json(http, {"messages": [LONG_MESSAGE]})
        with suppress(asyncio.CancelledError):
            await post_json(http, {"messages": [USER]})
            await asyncio.Event().wait()
        statuses.append((await post_json(http, {"messages": [USER]}))[0])
        if reaction == "crash":
            raise EpisodeError("The agent exited with status 1.")
        return "3"

    statuses, policy = [], RecordingPolicy("3", error, "3")
    with pytest.raises(type(error)) as raised:
        run_http_agent(agent, policy)
    assert (raised.value, policy.events, len(policy.requests), statuses) == (error, ["close"], 2, [410])


def test_internal_error_of_the_proxy_fails_the_episode(monkeypatch):
    async def agent(http):
        await post_json(http, {"messages": [USER]})
        return "3"

    monkeypatch.setattr(chat_completions, "encode_reply", None)
    with pytest.raises(TypeError, match="not callable"):
        run_http_agent(agent, RecordingPolicy("3"))


def test_invalid_request_does_not_affect_the_decoding_of_the_next():
    async def agent(http):
        reply = await request_reply(http, USER)
        assert (await post_json(http, {"messages": [USER, reply, USER, {"role": "other"}]}))[0] == 400
        await request_reply(http, USER, reply, USER)

    episode = run_http_agent(agent, RecordingPolicy("3"))
    assert (len(episode.messages), episode.branches) == (4, ())
