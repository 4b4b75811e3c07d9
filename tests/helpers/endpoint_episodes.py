"""Episodes run through `OpenAIPolicy` against a mock endpoint, without Ray."""

import asyncio
from contextlib import contextmanager

import pytest
import tiny
from aiohttp import web
from mock_endpoint import serve_mock_endpoint

from envs.tasks import Task
from rollout.dump.rows import make_row
from rollout.policy.base import PolicySpec
from rollout.policy.openai import client, transport
from rollout.preflight import build_episode_runner
from rollout.settings import RolloutSettings
from rollout.types import GroupSpec

CORRECT, INCORRECT, API_KEY = tiny.format_action(1), tiny.format_action(2), "sk-hush-hush"
CODING_OPTIONS = {"env": {"name": "coding"}, "task": Task(task_id="t", prompt="Write a.txt")}


def run_episode(responses, env=(), task=None, **options):
    """Return the first episode's row and the server, which sends `responses` in order and then repeats the last."""
    with _serve_responses(responses) as server:
        group = asyncio.run(_run_group(server, env, task, **options))
    return make_row(group.episodes[0], group, "run", 0, 0), server


def run_failing_episode(error_type, match, responses, **options):
    """Assert that `run_episode` would raise `error_type` matching `match`. Return the error and the server."""
    with _serve_responses(responses) as server, pytest.raises(error_type, match=match) as caught:
        asyncio.run(_run_group(server, **options))
    return caught.value, server


@contextmanager
def _serve_responses(responses):
    def handle_request(body):
        response = responses[min(len(server.bodies), len(responses)) - 1]
        return response(body) if callable(response) and not isinstance(response, web.Response) else response

    with serve_mock_endpoint(handle_request) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(transport, "INITIAL_BACKOFF_SECONDS", 0.0001)
        yield server


async def _run_group(server, env=(), task=None, group_size=1, sampling=(), api_key=API_KEY, **policy_options):
    settings = RolloutSettings(
        env=dict(env), sampling=dict(sampling), policy={"base_url": server.url, "model": "m"} | policy_options
    )
    policy = client.OpenAIPolicy(PolicySpec(settings.policy, settings.sampling, None, api_key=api_key))
    try:
        spec = GroupSpec("g", task or tiny.make_tasks(1)[0], group_size)
        return await build_episode_runner(settings).run_group(spec, policy.generate)
    finally:
        server.client_status = policy.get_endpoint_status()
        await policy.close()
