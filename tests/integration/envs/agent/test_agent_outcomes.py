"""Rewards, stored errors and token limits of function agents, through the real proxy and a mock endpoint."""

import aiohttp
import pytest
import token_episodes
from endpoint_episodes import run_episode, run_failing_episode
from mock_endpoint import USAGE, make_completion, make_error_response

from envs.errors import EpisodeError
from envs.settings import EnvSettings
from envs.tasks import Task
from rollout.crash_reporter import CrashReporter
from rollout.proxy.runner import AgentEpisodeRunner
from rollout.types import NO_TOKENS, Episode, Group, GroupSpec, StopReason

TASK = Task(task_id="t", prompt="What is 3 + 4?", gold="7")
ANSWER = make_completion("Answer: 7")


async def post_request(base_url, api_key, path="/chat/completions", **fields):
    body = {"messages": [{"role": "user", "content": TASK.prompt}], **fields}
    async with aiohttp.request("POST", base_url + path, json=body, headers={"x-api-key": api_key}) as response:
        return await response.json()


async def request_text(base_url, api_key, **fields):
    return (await post_request(base_url, api_key, **fields))["choices"][0]["message"]["content"]


def make_options(agent, **env_settings):
    return {"env": {"name": "agent", "agent": agent, **env_settings}, "task": TASK}


def test_scored_crash_stores_its_error_and_gives_reward_functions_an_empty_reply():
    async def agent(base_url, api_key):
        await post_request(base_url, api_key, "/embeddings")  # The agent recovers from this error.
        return int(await request_text(base_url, api_key))

    rewards = [{"function": lambda reply, task: float("Answer:" in reply)}]
    metadata = run_episode([ANSWER], **make_options(agent, rewards=rewards))[0]["metadata"]
    assert (metadata["reward"], metadata["valid"], metadata["completed"]) == (0, [False], False)
    assert "ValueError: invalid literal for int()" in metadata["error"]


def test_crash_on_an_error_response_is_no_reward():
    async def agent(base_url, api_key):
        await request_text(base_url, api_key)
        return await request_text(base_url, api_key, n=2)

    run_failing_episode(EpisodeError, "(?s)KeyError: 'choices'.*n must be 1", [ANSWER], **make_options(agent))


@pytest.mark.parametrize(("max_turns", "stop_reason"), [(1, "max_turns"), (5, "max_context")])
def test_agent_that_retries_a_rejected_call_forever_is_stopped_and_scored(max_turns, stop_reason):
    async def agent(base_url, api_key):
        for _ in range(100):
            await post_request(base_url, api_key)
        return "7"

    responses = [ANSWER, lambda _: make_error_response(400, "This model's maximum context length is 8 tokens.")]
    metadata = run_episode(responses, **make_options(agent, max_turns=max_turns))[0]["metadata"]
    assert (metadata["reward"], metadata["stop_reason"]) == (0, stop_reason)
    assert "kept repeating" in metadata["error"]


@pytest.mark.parametrize(
    ("agent_limit", "run_limit", "expected_reward"), [(10, None, 1), (10, 50, 1), (50, 10, 0), (None, 10, 0)]
)
def test_lower_token_limit_applies_and_only_the_run_limit_scores_zero(agent_limit, run_limit, expected_reward):
    async def agent(base_url, api_key):
        return await request_text(base_url, api_key, max_tokens=agent_limit)

    responses = [make_completion("Answer: 7", "length")]
    row, server = run_episode(responses, sampling={"max_tokens": run_limit}, **make_options(agent))
    assert (server.bodies[0]["max_tokens"], row["metadata"]["reward"]) == (USAGE["completion_tokens"], expected_reward)


@pytest.mark.parametrize(
    ("finish_reasons", "agent_limit", "expected"),
    [(["length", "stop"], None, True), (["stop", "length"], None, False), (["length", "length"], 10, False)],
)
def test_grader_and_reward_functions_get_the_same_truncation_flag(finish_reasons, agent_limit, expected):
    async def agent(base_url, api_key):
        answer = await request_text(base_url, api_key, max_tokens=agent_limit)
        await request_text(base_url, api_key, max_tokens=agent_limit)
        return answer

    def read_flag(reply, task, truncated):
        return float(truncated)

    responses = list(map(make_completion, ["Answer: 7", "Logged."], finish_reasons))
    row, _ = run_episode(responses, **make_options(agent, grader=read_flag, rewards=[{"function": read_flag}]))
    assert row["metadata"]["reward_terms"] == {"grader": expected, "read_flag": expected}


def test_first_reply_that_the_agents_long_prompt_truncates_is_no_reward():
    async def agent(base_url, api_key):
        return await request_text(base_url, api_key, messages=[{"role": "user", "content": "x" * 1000}])

    make_env = EnvSettings(name="agent", agent=agent).spec.create_factory([TASK]).make_env
    runner = AgentEpisodeRunner(make_env, token_episodes.RUNNER.renderer, 200, 1100, seed=0, max_reserved_tokens=200)
    spec = GroupSpec("g", TASK, 1)
    assert token_episodes.run_episode(["Answer: 7" + token_episodes.END], runner, spec)[0].reward == 1
    with pytest.raises(EpisodeError, match=r"first call, .* a completion of 200 does not fit"):
        token_episodes.run_episode(["Hmm. " * 30 + "Answer: 7" + token_episodes.END], runner, spec)


def test_token_limit_that_the_endpoint_rejects_is_dropped():
    async def agent(base_url, api_key):
        return await request_text(base_url, api_key, max_tokens=32_000)

    row, server = run_episode([make_error_response(400, "max_tokens is too large"), ANSWER], **make_options(agent))
    assert ([body.get("max_tokens") for body in server.bodies], row["metadata"]["reward"]) == ([32_000, None], 1)


def test_scored_crashes_are_logged_at_growing_intervals(caplog):
    episode = Episode(NO_TOKENS, [], [], (), 0, StopReason.DONE, 0)
    group, reporter = Group("g", TASK, [episode, episode._replace(error="KeyError: 'typo'")]), CrashReporter()
    for _ in range(20):
        reporter.report_crashes(group)
    first, second = caplog.messages
    assert ("1 of 2 episodes" in first, "10 of 20 episodes" in second) == (True, True)
    assert first.endswith("Task t: KeyError: 'typo'")
