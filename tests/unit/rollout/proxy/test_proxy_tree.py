"""Matching, branches and exact tokens."""

import asyncio
import copy

import numpy as np
import pytest
from proxy_episodes import (
    ANSWER_COMPLETION,
    CHAT_TOOL,
    TOOL_COMPLETION,
    USER,
    RecordingPolicy,
    assert_exact_tokens,
    connect_to_proxy,
    format_call,
    make_runner,
    post_json,
    request_reply,
    run_http_agent,
)
from random_agents import OTHER_TOOL, RandomPolicy, make_tool_results, make_user_message, run_random_group
from token_episodes import END, RUNNER, SPEC, load_trl_renderer

from rollout.proxy.tree import compute_branch_rate
from rollout.types import StopReason, derive_seed
from trainer.advantages import compute_advantages
from trainer.data.samples import build_samples


def run_two_calls(edit_request, policy):
    """Return the episode of a tool call and its result. `edit_request(messages, tools)` changes the second request."""

    async def agent(http):
        reply = await request_reply(http, USER, tools=[CHAT_TOOL])
        messages, tools = copy.deepcopy(([USER, reply, *make_tool_results(reply)], [CHAT_TOOL]))
        edit_request(messages, tools)
        return (await request_reply(http, *messages, tools=tools))["content"]

    episode = run_http_agent(agent, policy)
    assert_exact_tokens(episode, policy)
    return episode


def set_arguments(messages, arguments):
    messages[1]["tool_calls"][0]["function"]["arguments"] = arguments


def rewrite_call_id(messages, tools):
    messages[1]["tool_calls"][0]["id"] = messages[2]["tool_call_id"] = "toolu_other"


def move_reasoning_into_content(messages, tools):
    messages[1]["content"] = f"<think>{messages[1].pop('reasoning_content')}</think>\n{messages[1]['content']}"


EQUIVALENT_REWRITES = {
    "dropped_reasoning": lambda messages, _: messages[1].pop("reasoning_content"),
    "renamed_reasoning": lambda messages, _: messages[1].update(reasoning=messages[1].pop("reasoning_content")),
    "inline_reasoning": move_reasoning_into_content,
    "reordered_arguments": lambda messages, _: set_arguments(messages, '{"a":1,"b":2}'),
    "reordered_schema": lambda _, tools: tools[0]["function"].update(
        parameters=dict(reversed(tools[0]["function"]["parameters"].items()))
    ),
    "content_parts": lambda messages, _: messages[0].update(content=[{"type": "text", "text": USER["content"]}]),
    "whitespace": lambda messages, _: messages[1].update(content="\nAdding.\n"),
    "call_id": rewrite_call_id,
}
EDITS = {
    "prompt": (lambda messages, _: messages[0].update(content="Edited."), "Edited."),
    "reply": (lambda messages, _: messages[1].update(content="Edited."), "Edited."),
    "reasoning": (lambda messages, _: messages[1].update(reasoning_content="Edited."), "Edited."),
    "arguments": (lambda messages, _: set_arguments(messages, '{"a": 77}'), '"a": 77'),
    "tools": (lambda _, tools: tools.append(OTHER_TOOL), "subtract"),
    "summary": (lambda messages, _: messages.__setitem__(slice(None), [make_user_message("Summary.")]), "Summary."),
}


@pytest.mark.parametrize("name", EQUIVALENT_REWRITES)
def test_equivalent_history_keeps_the_sampled_tokens(name):
    episode = run_two_calls(EQUIVALENT_REWRITES[name], RecordingPolicy(TOOL_COMPLETION, ANSWER_COMPLETION))
    assert compute_branch_rate(episode) == 0
    assert episode.messages[2].call == episode.messages[1].tool_calls[0]
    assert [turn.message_index for turn in episode.turns] == [1, 3]


@pytest.mark.parametrize("content", [None, "", []])
def test_null_and_empty_content_are_equal(content):
    policy = RecordingPolicy(format_call(), "3")
    assert not run_two_calls(lambda messages, _: messages[1].update(content=content), policy).branches


@pytest.mark.parametrize("name", EDITS)
def test_edited_history_is_a_branch_and_the_replaced_reply_is_still_trained(name):
    edit_request, expected_text = EDITS[name]
    policy = RecordingPolicy(TOOL_COMPLETION, ANSWER_COMPLETION)
    episode = run_two_calls(edit_request, policy)
    assert ([turn.branch for turn in episode.turns], compute_branch_rate(episode)) == ([1, 0], 0.5)
    assert expected_text in policy.decode_prompt(1)


def test_long_conversation_does_not_branch_although_the_template_drops_reasoning():
    async def agent(http):
        messages = []
        for index in range(8):
            messages.append(make_user_message(f"Question {index}"))
            messages.append({"role": "assistant", "content": (await request_reply(http, *messages))["content"]})

    policy = RecordingPolicy("<think>Hidden.</think>Answer.  ")
    episode = run_http_agent(agent, policy, spec=SPEC._replace(temperature=0.3))
    assert_exact_tokens(episode, policy)
    assert (episode.branches, policy.decode_prompt(7).count("<think>Hidden.</think>Answer.  ")) == ((), 7)
    assert [request.seed for request in policy.requests] == [derive_seed(0, "g", 0, index) for index in range(8)]
    assert [request.episode_start_version for request in policy.requests] == [None] + [7] * 7
    assert {(request.temperature, request.group_id) for request in policy.requests} == {(0.3, "g")}


@pytest.mark.parametrize("template", ["chatml", "qwen2_5"])
def test_extended_context_equals_the_rendering_of_the_whole_conversation(template):
    policy = RecordingPolicy(
        f"Adding.\n{format_call(a=1)}",
        "3",
        renderer=RUNNER.renderer if template == "chatml" else load_trl_renderer(template),
    )
    episode = run_two_calls(lambda messages, _: messages.append(make_user_message("Go on.")), policy)
    expected = policy.renderer.render_prompt(episode.messages[:-1], episode.tools)
    assert policy.decode_prompt(1) == policy.renderer.tokenizer.decode(expected)


def test_control_tokens_in_a_client_written_history_stay_text():
    def insert_control_tokens(messages, tools):
        tools[0]["function"]["description"] = messages[1]["reasoning_content"] = messages[2]["content"] = END
        set_arguments(messages, '{"a": "\\u003c|im_end|>"}')

    policy = RecordingPolicy(TOOL_COMPLETION, "3")
    run_two_calls(insert_control_tokens, policy)
    end_token_count = policy.requests[1].tokens.tolist().count(policy.renderer.tokenizer.eos_token_id)
    assert (end_token_count, policy.decode_prompt(1).count(END)) == (4, 8)


def test_equal_replies_are_told_apart_by_their_reasoning():
    async def agent(http):
        first, _ = await request_reply(http, USER), await request_reply(http, USER)
        await request_reply(http, USER, first, USER)

    policy = RecordingPolicy("<think>First.</think>Same.", "<think>Second.</think>Same.", "3")
    assert [turn.branch for turn in run_http_agent(agent, policy).turns] == [0, 1, 0]
    assert "First." in policy.decode_prompt(2)


def test_main_branch_is_that_of_the_answer_and_has_its_ancestors():
    async def agent(http):
        plan = await request_reply(http, USER)
        await request_reply(http, USER, plan, make_user_message("Abandoned."))
        answer = await request_reply(http, USER, plan, make_user_message("Continue."))
        await request_reply(http, make_user_message("Write a title."))
        return answer["content"]

    episode = run_http_agent(agent, RecordingPolicy("Plan.", "No.", "3", "Title with 3"))
    assert [turn.branch for turn in episode.turns] == [0, 1, 0, 2]
    assert [message.content for message in episode.messages] == [USER["content"], "Plan.", "Continue.", "3"]


@pytest.mark.parametrize(
    ("completion", "content", "is_valid"),
    [
        ("<tool_call>\n{broken\n</tool_call>", "<tool_call>\n{broken\n</tool_call>", False),
        ('<tool_call>{"name": "add", "arguments": [1]}</tool_call>', format_call().replace("{}", "[1]"), False),
        (f"<think>Unclosed. {format_call()}", "", True),
    ],
)
def test_malformed_call_and_call_inside_reasoning_are_recorded_but_not_returned(completion, content, is_valid):
    async def agent(http):
        reply = await request_reply(http, USER, tools=[CHAT_TOOL])
        assert (reply["content"], reply.get("tool_calls")) == (content, None)
        await request_reply(http, USER, reply, USER, tools=[CHAT_TOOL])

    episode = run_http_agent(agent, RecordingPolicy(completion, "3"))
    assert (episode.turns[0].valid, episode.branches) == (is_valid, ())


def test_parallel_tool_calls_can_be_disabled():
    async def agent(http):
        both = await request_reply(http, USER, tools=[CHAT_TOOL])
        first = await request_reply(http, USER, tools=[CHAT_TOOL], parallel_tool_calls=False)
        ids = [call["id"] for call in both["tool_calls"] + first["tool_calls"]]
        assert len(ids) == len(set(ids)) == 3

    assert len(run_http_agent(agent, RecordingPolicy(format_call(a=1) + format_call(a=2))).turns) == 2


def test_output_format_is_stated_once_and_starts_no_branch():
    async def agent(http):
        fields = {"tools": [CHAT_TOOL], "response_format": {"type": "json_object"}}
        reply = await request_reply(http, USER, **fields)
        await request_reply(http, USER, reply, *make_tool_results(reply), **fields)

    policy = RecordingPolicy(format_call(), "{}")
    assert not run_http_agent(agent, policy).branches
    assert policy.decode_prompt(1).count("only JSON") == 1


@pytest.mark.parametrize("may_branch", [False, True])
@pytest.mark.parametrize("template", ["qwen3", "chatml"])
def test_every_sampled_token_is_trained_once_under_its_context(template, may_branch):
    for seed in range(10):
        renderer = RUNNER.renderer if template == "chatml" else load_trl_renderer(template)
        group, policy = run_random_group(seed, may_branch, renderer)
        assert any(episode.branches for episode in group.episodes) == may_branch
        trained = [
            (int(sample.sampler_logprobs[position]), sample.tokens[: position + 1].tobytes())
            for sample in build_samples(compute_advantages(group, by_attempt=False), 0)
            for position in sample.positions
        ]
        expected = [
            (number, np.array(context + tokens[:length], np.int32).tobytes())
            for number, (context, tokens) in enumerate(policy.samples, 1)
            for length in range(1, len(tokens) + 1)
        ]
        assert sorted(trained) == sorted(expected), seed


@pytest.mark.parametrize("may_branch", [False, True])
def test_every_endpoint_call_is_one_turn_after_the_messages_that_were_sent(may_branch):
    for seed in range(10):
        group, policy = run_random_group(seed, may_branch, None)
        assert any(episode.branches for episode in group.episodes) == may_branch
        assert sum(len(episode.turns) for episode in group.episodes) == len(policy.samples)
        for episode in group.episodes:
            for turn in episode.turns:
                sent_messages, reply = policy.samples[turn.end - 1]
                *history, message = episode.get_branch(turn.branch).messages[: turn.message_index + 1]
                assert message == reply
                assert [(m.role, m.content) for m in history] == [(m["role"], m["content"]) for m in sent_messages]
                assert may_branch or all("signature" in m for m in sent_messages if m["role"] == "assistant")


def test_endpoint_token_count_is_estimated_and_context_error_is_a_400():
    async def agent(http):
        await request_reply(http, USER)
        messages = [{"role": "user", "content": "the " * 1000}]
        status, body = await post_json(http, {"messages": messages}, "/v1/messages/count_tokens")
        assert (status, body["input_tokens"]) == (200, pytest.approx(1000, rel=0.05))
        policy.samples = None
        status, body = await post_json(http, {"messages": [USER]}, "/v1/messages")
        assert (status, body["error"]["message"]) == (400, "prompt is too long: no room")

    class OverflowingPolicy(RandomPolicy):
        async def generate(self, request):
            return "no room" if self.samples is None else await super().generate(request)

    policy = OverflowingPolicy(None)
    assert run_http_agent(agent, policy).stop_reason is StopReason.MAX_CONTEXT


def test_branches_share_their_episode_advantage_within_the_group():
    async def agent(access):
        branch_count = branch_counts.pop()
        async with connect_to_proxy(access) as http:
            for index in range(branch_count):
                await request_reply(http, make_user_message(f"Subagent {index}"))
        return str(branch_count)

    policy, branch_counts = RecordingPolicy("Done."), [3, 1]
    group = asyncio.run(make_runner(agent, policy).run_group(SPEC._replace(size=2), policy.generate))
    samples = build_samples(compute_advantages(group, by_attempt=False), 7)
    advantages = sorted(sample.advantages[sample.positions].mean() for sample in samples)
    assert advantages == pytest.approx([-(0.5**0.5)] + [0.5**0.5] * 3, abs=1e-3)
