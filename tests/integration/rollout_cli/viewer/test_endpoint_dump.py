"""The viewer's API on the dump of an endpoint's episodes, which have no tokens."""

import asyncio

import tiny
from fastapi.testclient import TestClient
from mock_endpoint import make_completion, serve_mock_endpoint

from rollout.dump.writer import DumpWriter
from rollout.policy.base import PolicySpec
from rollout.policy.openai.client import OpenAIPolicy
from rollout.preflight import build_episode_runner
from rollout.run.directory import open_run
from rollout.settings import RolloutSettings
from rollout.types import GroupSpec
from rollout_cli.viewer.app import make_app


async def collect_group(settings, directory):
    [task], policy = tiny.make_tasks(1), OpenAIPolicy(PolicySpec(settings.policy, settings.sampling, None, api_key="k"))
    group = await build_episode_runner(settings).run_group(GroupSpec("g", task, 2), policy.generate)
    await policy.close()
    with open_run(directory, "collect", settings, [task]) as run:
        (writer := DumpWriter(run, 2)).add_group(group, 0)
        writer.commit_shard()


def test_viewer_shows_endpoint_run_without_tokens(tmp_path, monkeypatch):
    def handle_request(body):
        is_retry = body["messages"][-2]["role"] == "assistant"
        return make_completion(tiny.format_action(1 if is_retry else 2), reasoning_content="Hidden thought")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serve_mock_endpoint(handle_request) as server:
        settings = RolloutSettings(policy={"base_url": server.url, "model": "m"}, group_size=2)
        asyncio.run(collect_group(settings, tmp_path / "run"))
    client = TestClient(make_app(tmp_path / "run"))
    run = client.get("/api/run").json()
    assert [run[key] for key in ("model", "episodes", "turns", "tokens")] == ["m", 2, 2, 20]
    assert client.get("/api/episodes", params={"search": "hidden thought"}).json()["total"] == 2
    group = client.get("/api/group", params={"file": "part-000000.jsonl", "line": 1, "tokens": True}).json()
    assert (group["has_tokens"], group["total"]) == (False, 2)
    completions = [message for message in group["rows"][0]["messages"] if "turn" in message]
    assert [(message["reasoning_content"], message["score"]) for message in completions] == [
        ("Hidden thought", 0),
        ("Hidden thought", 1),
    ]
