"""The three APIs, through the official clients."""

import asyncio

import anthropic
import openai
import pydantic
import pytest
from proxy_episodes import (
    ANSWER_COMPLETION,
    ANTHROPIC_TOOL,
    CHAT_TOOL,
    RESPONSES_TOOL,
    TOOL_COMPLETION,
    USER,
    RecordingPolicy,
    assert_exact_tokens,
    format_call,
    run_client_agent,
)

from rollout.proxy import handlers, server
from rollout.types import StopReason

THINKING = {"type": "enabled", "budget_tokens": 1024}


async def create_chat_completion(client, is_stream, **fields):
    if not is_stream:
        completion = await client.chat.completions.create(model="m", **fields)
        return completion.model_validate(completion.to_dict())
    async with client.chat.completions.stream(model="m", stream_options={"include_usage": True}, **fields) as stream:
        return await stream.get_final_completion()


async def create_response(client, is_stream, **fields):
    if not is_stream:
        response = await client.responses.create(model="m", **fields)
        return response.model_validate(response.to_dict())
    async with client.responses.stream(model="m", **fields) as stream:
        events = [event async for event in stream]
        response = await stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta") == response.output_text
    )
    return response


async def create_message(client, is_stream, **fields):
    fields = {"model": "m", "max_tokens": 8000} | fields
    if not is_stream:
        message = await client.messages.create(**fields)
        return message.model_validate(message.to_dict())
    async with client.messages.stream(**fields) as stream:
        return await stream.get_final_message()


APIS = {
    "chat": (openai, create_chat_completion, "messages"),
    "responses": (openai, create_response, "input"),
    "messages": (anthropic, create_message, "messages"),
}


def assert_one_tool_loop(episode, policy):
    assert_exact_tokens(episode, policy)
    assert (episode.reward, episode.branches, episode.stop_reason) == (1, (), StopReason.DONE)
    assert [message.role for message in episode.messages] == ["system", "user", "assistant", "tool", "assistant"]
    assert episode.tools == [CHAT_TOOL]
    assert TOOL_COMPLETION in policy.decode_prompt(1)
    assert [turn.reward for turn in episode.turns] == [None, 1]


@pytest.mark.parametrize("is_stream", [False, True])
def test_chat_completions_tool_loop(is_stream):
    async def agent(client):
        tool = CHAT_TOOL | {"function": CHAT_TOOL["function"] | {"strict": True}}
        messages = [{"role": "developer", "content": "Be brief."}, USER]
        completion = await create_chat_completion(client, is_stream, messages=messages, tools=[tool])
        [choice] = completion.choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Adding.")
        assert (choice.message.reasoning_content, call.function.arguments) == ("Use the tool.", '{"b": 2, "a": 1.0}')
        assert completion.usage.prompt_tokens == len(policy.requests[0].tokens)
        assert completion.usage.completion_tokens == len(policy.samples[0])
        messages += choice.message, {"role": "tool", "tool_call_id": call.id, "content": "3"}
        completion = await create_chat_completion(client, is_stream, messages=messages, tools=[tool])
        return completion.choices[0].message.content

    policy = RecordingPolicy(TOOL_COMPLETION, ANSWER_COMPLETION)
    assert_one_tool_loop(run_client_agent(agent, policy, openai), policy)


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("history", ["items", "item_reference", "previous_response_id"])
def test_responses_tool_loop(is_stream, history):
    async def agent(client):
        fields = {"instructions": "Be brief.", "tools": [RESPONSES_TOOL]}
        response = await create_response(client, is_stream, input=USER["content"], **fields)
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text, call.name) == ("Use the tool.", "Adding.", "add")
        assert response.usage.total_tokens == len(policy.requests[0].tokens) + len(policy.samples[0])
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
        references = [{"type": "item_reference", "id": item.id} for item in response.output]
        fields |= {
            "items": {"input": [USER, *response.output, result]},
            "item_reference": {"input": [USER, *references, result]},
            "previous_response_id": {"input": [result], "previous_response_id": response.id},
        }[history]
        return (await create_response(client, is_stream, **fields)).output_text

    policy = RecordingPolicy(TOOL_COMPLETION, ANSWER_COMPLETION)
    assert_one_tool_loop(run_client_agent(agent, policy, openai), policy)


def test_previous_response_id_does_not_inherit_instructions():
    async def agent(client):
        first = await client.responses.create(model="m", instructions="Old rule.", input="One.")
        await client.responses.create(model="m", instructions="New rule.", input="Two.", previous_response_id=first.id)
        with pytest.raises(openai.BadRequestError) as error:
            await client.responses.create(model="m", input="Three.", previous_response_id="resp_unknown")
        assert error.value.code == "previous_response_not_found"

    episode = run_client_agent(agent, RecordingPolicy("Yes."), openai)
    assert [message.content for message in episode.messages] == ["New rule.", "One.", "Yes.", "Two.", "Yes."]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("thinking", [THINKING, anthropic.omit])
def test_anthropic_tool_loop_with_changing_billing_line(is_stream, thinking):
    async def agent(client):
        def make_fields(number):
            texts = f"x-anthropic-billing-header: cch={number};", "Be brief."
            system = [{"type": "text", "text": text} for text in texts]
            return {"system": system, "messages": messages, "tools": [ANTHROPIC_TOOL], "thinking": thinking}

        messages = [USER]
        message = await create_message(client, is_stream, **make_fields(1))
        *blocks, text, call = message.content
        assert [block.thinking for block in blocks] == ["Use the tool."] * (thinking is THINKING)
        assert (message.stop_reason, text.text, call.input) == ("tool_use", "Adding.", {"a": 1, "b": 2})
        assert message.usage.output_tokens == len(policy.samples[0])
        result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "3"}]}
        messages += {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}
        count = await client.messages.count_tokens(model="m", **make_fields(2))
        message = await create_message(client, is_stream, **make_fields(3))
        assert count.input_tokens == message.usage.input_tokens == len(policy.requests[1].tokens)
        return message.content[-1].text

    policy = RecordingPolicy(TOOL_COMPLETION, ANSWER_COMPLETION)
    assert_one_tool_loop(run_client_agent(agent, policy, anthropic), policy)
    assert "billing" not in policy.decode_prompt(1)


@pytest.mark.parametrize("library", [openai, anthropic])
def test_models_are_listed(library):
    async def agent(client):
        [model] = [model async for model in client.models.list()]
        assert model.model_validate(model.to_dict()).id == "org/name"
        assert (await client.models.retrieve("gpt-5")).id == "gpt-5"
        await (client.chat.completions if library is openai else client.messages).create(
            model="any", messages=[USER], max_tokens=9
        )

    assert len(run_client_agent(agent, RecordingPolicy("3"), library, model="org/name").turns) == 1


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    ("api", "pattern"),
    [
        ("chat", "maximum context length is 4000 tokens"),
        ("responses", "exceeds the context window"),
        ("messages", r"prompt is too long: 40\d\d tokens > 3999 maximum"),
    ],
)
def test_full_context_is_a_400_that_the_agent_can_recover_from(api, pattern, is_stream):
    library, create, field = APIS[api]

    async def agent(client):
        with pytest.raises(library.BadRequestError, match=pattern) as error:
            await create(client, is_stream, **{field: [{"role": "user", "content": "x" * 4000}]})
        assert library is anthropic or error.value.code == "context_length_exceeded"
        assert error.value.request.headers["x-stainless-retry-count"] == "0"
        await create(client, is_stream, **{field: [USER]})
        return "3"

    episode = run_client_agent(agent, RecordingPolicy("3"), library, max_turns=1)
    assert (episode.reward, episode.stop_reason, len(episode.turns)) == (1, StopReason.DONE, 1)


def test_client_token_limit_truncates_and_cannot_exceed_the_run_limit():
    async def openai_agent(client):
        completion = await client.chat.completions.create(model="m", messages=[USER], max_completion_tokens=3)
        assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == ("333", "length")
        response = await client.responses.create(model="m", input="Go.", max_output_tokens=99)
        assert (response.output_text, response.incomplete_details.reason) == ("33333", "max_output_tokens")
        return "3"

    async def anthropic_agent(client):
        assert (await create_message(client, True, messages=[USER], max_tokens=2)).stop_reason == "max_tokens"
        long_message = {"role": "user", "content": "x" * 3978}
        message = await create_message(client, False, messages=[long_message])
        assert message.stop_reason == "model_context_window_exceeded"

    episode = run_client_agent(openai_agent, RecordingPolicy("3" * 9), openai, max_tokens=5)
    assert (episode.reward, episode.stop_reason) == (0, StopReason.MAX_TOKENS)
    episode = run_client_agent(anthropic_agent, RecordingPolicy("3" * 9), anthropic, max_tokens=5)
    assert episode.stop_reason is StopReason.MAX_CONTEXT


def test_stop_sequence_ends_the_turn_but_not_inside_reasoning():
    async def agent(client):
        message = await create_message(client, True, messages=[USER], stop_sequences=["never", "STOP"])
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("A ", "stop_sequence", "STOP")
        messages = [USER, {"role": "assistant", "content": message.content}, USER]
        await create_message(client, False, messages=messages)

    policy = RecordingPolicy("<think>STOP?</think>A STOP and never more", "3")
    episode = run_client_agent(agent, policy, anthropic)
    turn = episode.turns[0]
    assert policy.renderer.tokenizer.decode(episode.tokens[turn.start : turn.end]) == "<think>STOP?</think>A STOP"
    assert (len(turn.logprobs), turn.truncated, episode.branches) == (turn.end - turn.start, False, ())
    assert "A STOP<|im_end|>\n<|im_start|>user" in policy.decode_prompt(1)


class Answer(pydantic.BaseModel):
    total: int


@pytest.mark.parametrize("api", APIS)
def test_structured_output_is_requested_and_validated(api):
    library = APIS[api][0]

    async def parse_answer(client):
        if api == "chat":
            completion = await client.chat.completions.parse(model="m", messages=[USER], response_format=Answer)
            return completion.choices[0].message.parsed
        if api == "responses":
            return (await client.responses.parse(model="m", input=[USER], text_format=Answer)).output_parsed
        message = await client.messages.parse(model="m", messages=[USER], max_tokens=99, output_format=Answer)
        return message.parsed_output

    async def agent(client):
        for _ in range(2):
            with pytest.raises(library.BadRequestError, match="not JSON in the requested schema"):
                await parse_answer(client)
        return str((await parse_answer(client)).total)

    policy = RecordingPolicy("Three.", '{"total": "3"}', '{"total": 3}')
    episode = run_client_agent(agent, policy, library)
    assert (episode.reward, [turn.valid for turn in episode.turns]) == (1, [False, False, True])
    assert '"total"' in policy.decode_prompt(0)
    assert_exact_tokens(episode, policy)


@pytest.mark.parametrize(
    ("api", "tool", "tool_choice", "invalid_completion", "valid_completion"),
    [
        ("chat", CHAT_TOOL, "required", "3", format_call()),
        ("chat", CHAT_TOOL, "none", format_call(), "3"),
        ("chat", CHAT_TOOL, {"type": "function", "function": {"name": "add"}}, format_call("sub"), format_call()),
        ("responses", RESPONSES_TOOL, {"type": "function", "name": "add"}, format_call("sub"), format_call()),
        ("messages", ANTHROPIC_TOOL, {"type": "any"}, "3", format_call()),
        ("messages", ANTHROPIC_TOOL, {"type": "tool", "name": "add"}, format_call("sub"), format_call()),
    ],
)
def test_reply_that_violates_tool_choice_is_a_400(api, tool, tool_choice, invalid_completion, valid_completion):
    library, create, field = APIS[api]

    async def agent(client):
        fields = {field: [USER], "tools": [tool], "tool_choice": tool_choice}
        with pytest.raises(library.BadRequestError, match="tool_choice is"):
            await create(client, False, **fields)
        await create(client, False, **fields)

    episode = run_client_agent(agent, RecordingPolicy(invalid_completion, valid_completion), library)
    assert [turn.valid for turn in episode.turns] == [False, True]
    assert episode.messages[0].content.startswith(f"{USER['content']}\n\nReply with")


@pytest.fixture
def keep_alive_policy(monkeypatch):
    """Return a policy that replies only after the server has sent several keep-alives."""
    monkeypatch.setattr(handlers, "HEADER_DELAY_SECONDS", 0)
    monkeypatch.setattr(handlers, "KEEP_ALIVE_SECONDS", 0.001)
    policy, write, chunks = RecordingPolicy("3"), server.web.StreamResponse.write, []
    policy.gate.clear()

    async def write_and_count(response, data):
        await write(response, data)
        chunks.append(data)
        if len(chunks) == 3:
            policy.gate.set()

    monkeypatch.setattr(server.web.StreamResponse, "write", write_and_count)
    return policy


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_client_reads_a_reply_after_keep_alives(keep_alive_policy, api, is_stream):
    library, create, field = APIS[api]

    async def agent(client):
        assert '"3"' in (await create(client, is_stream, **{field: [USER]})).to_json(warnings=False)

    assert len(run_client_agent(agent, keep_alive_policy, library).turns) == 1


@pytest.mark.parametrize(
    ("api", "is_stream", "tool"),
    [("chat", False, CHAT_TOOL), ("responses", True, RESPONSES_TOOL), ("messages", True, ANTHROPIC_TOOL)],
)
def test_error_after_keep_alives_is_raised_by_the_client(keep_alive_policy, api, is_stream, tool):
    library, create, field = APIS[api]

    async def agent(client):
        tool_choice = {"type": "any"} if api == "messages" else "required"
        with pytest.raises(library.APIError if is_stream else library.BadRequestError, match="tool_choice is"):
            await create(client, is_stream, **{field: [USER]}, tools=[tool], tool_choice=tool_choice)

    assert len(run_client_agent(agent, keep_alive_policy, library).turns) == 1


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_client_retry_after_its_timeout_gets_the_first_sample(api):
    library, create, field = APIS[api]

    async def agent(client):
        async def release_policy_on_retry(request):
            if request.headers["x-stainless-retry-count"] != "0":
                request.extensions["timeout"] = {}
                policy.gate.set()

        http_client = library.DefaultAsyncHttpxClient(
            trust_env=False, event_hooks={"request": [release_policy_on_retry]}
        )
        async with client.with_options(http_client=http_client, timeout=library.Timeout(None, read=0.05)) as client:
            reply, _ = await asyncio.gather(create(client, False, **{field: [USER]}), policy.has_request.wait())
        assert "first" in reply.to_json()

    policy = RecordingPolicy("first", "second")
    policy.gate.clear()
    assert len(run_client_agent(agent, policy, library).turns) == len(policy.requests) == 1
