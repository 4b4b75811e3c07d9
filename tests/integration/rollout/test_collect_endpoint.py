"""End-to-end collections on Ray, against a mock endpoint."""

import asyncio
import json
from pathlib import Path

import pytest
import ray
import tiny
from mock_endpoint import USAGE, make_completion, make_error_response, make_tool_call_completion, serve_mock_endpoint
from processes import list_named_actors, read_records

from envs.errors import CostLimitError, InputError, RolloutError
from envs.tasks import write_tasks
from rollout.collect import collect
from rollout.dump.reader import read_rows
from rollout.settings import RolloutSettings

pytestmark = pytest.mark.usefixtures("cluster")
CORRECT, INCORRECT = tiny.format_action(1), tiny.format_action(2)


def run_collection(server, directory, task_count=10, env=(), **policy):
    if not (directory / "tasks.jsonl").exists():
        write_tasks(tiny.make_tasks(task_count), directory / "tasks.jsonl")
    env = {"tasks": directory / "tasks.jsonl"} | dict(env)
    policy = {"base_url": server.url, "model": "m"} | policy
    collect(RolloutSettings(env=env, policy=policy, group_size=4), directory / "out")
    return list(read_rows(directory / "out"))


async def wait_until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.02)


def test_max_requests_applies_across_workers_and_429_adds_no_row(tmp_path):
    async def handle_request(body):
        await wait_until(lambda: server.max_in_flight >= 5)
        await asyncio.sleep(0.02)
        is_limited = any(body is early_body for early_body in server.bodies[:2])
        return make_error_response(429, headers={"Retry-After": "0.1"}) if is_limited else make_completion(INCORRECT)

    with serve_mock_endpoint(handle_request) as server:
        rows = run_collection(server, tmp_path, env={"workers": 2}, max_requests=5)
    assert (len(rows), len(server.bodies), server.max_in_flight) == (40, 122, 5)


def test_episode_is_stored_while_another_of_its_group_is_running(tmp_path):
    async def handle_request(body):
        if body is server.bodies[0]:
            await wait_until(lambda: len(read_records(*tmp_path.glob("out/data/*.jsonl"))) >= 3)
        return make_completion(CORRECT)

    with serve_mock_endpoint(handle_request) as server:
        assert len(run_collection(server, tmp_path, task_count=1)) == 4
    assert len(read_records(max(tmp_path.glob("out/data/*.jsonl")))) == 1


def test_cost_limit_stops_run_with_few_wasted_requests_and_applies_after_resume(tmp_path):
    with serve_mock_endpoint(lambda _: make_completion(INCORRECT, usage=USAGE | {"cost": 0.25})) as server:
        for _ in range(2):
            with pytest.raises(CostLimitError, match=r"10 spent, and policy\.max_cost is 10"):
                run_collection(server, tmp_path, max_cost=10)
            assert (len(server.bodies), len(list(read_rows(tmp_path / "out")))) == (40, 13)
        rows = run_collection(server, tmp_path, max_cost=100)
    assert [row["usage"]["cost"] for row in rows] == [0.75] * 40
    assert json.loads((tmp_path / "out/cost.json").read_text()) == {"spent": 0.25 * 121}


def test_cost_is_preserved_when_endpoint_client_is_restarted(tmp_path):
    cost_file = tmp_path / "out/cost.json"

    async def handle_request(_):
        if len(server.bodies) == 20:
            await wait_until(lambda: cost_file.exists() and json.loads(cost_file.read_text())["spent"] == 19 * 0.25)
            ray.kill(*list_named_actors("policy replica"))
            await asyncio.Event().wait()  # The server cancels this handler when the connection closes.
        return make_completion(INCORRECT, usage=USAGE | {"cost": 0.25})

    with serve_mock_endpoint(handle_request) as server, pytest.raises(CostLimitError):
        run_collection(server, tmp_path, max_cost=10, max_requests=1)
    assert len(server.bodies) == 41


def test_invalid_model_stops_run_and_rejected_task_is_retried_on_resume(tmp_path):
    failures = tmp_path / "out/failures.jsonl"
    with serve_mock_endpoint(lambda _: make_error_response(404, "no such model")) as server:
        with pytest.raises(InputError, match="no such model"):
            run_collection(server, tmp_path, task_count=1000, model="n", max_requests=4)
        assert len(server.bodies) <= 4
        (tmp_path / "tasks.jsonl").unlink()

        server.handle_request = lambda body: (
            make_error_response(400, f"flagged: {body}") if "Question 0?" in str(body) else make_completion(CORRECT)
        )
        with pytest.raises(RolloutError, match=r"4 of 40 episodes failed.*flagged"):
            run_collection(server, tmp_path, extra_body={"api_key": "hush-old"})
        assert [(line["task_id"], line["retryable"]) for line in read_records(failures)] == [("t0", False)] * 4
        assert [row["metadata"]["reward"] for row in read_rows(tmp_path / "out")] == [1] * 36
        assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hush" in path.read_bytes()] == []

        server.handle_request, server.bodies = lambda _: make_completion(CORRECT), []
        assert len(run_collection(server, tmp_path, extra_body={"api_key": "hush-new"})) == 40
        assert ([body["api_key"] for body in server.bodies], failures.exists()) == (["hush-new"] * 4, False)


def test_coding_agent_gets_second_attempt_and_calls_custom_tool(tmp_path):
    (tmp_path / "mine.py").write_text('def double(n: int) -> int:\n    """Doubles."""\n    return 2 * n\n')
    Path(tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "Go", "check": {"command": "grep -qx 42 a"}}))

    def handle_request(body):
        last_content = body["messages"][-1]["content"]
        responses = [
            make_completion("Done"),
            make_tool_call_completion(("double", {"n": 21})),
            make_tool_call_completion(("write_file", {"file_path": "a", "content": last_content})),
        ]
        return [*responses, make_completion("Done")][len(body["messages"]) // 2 - 1]

    with serve_mock_endpoint(handle_request) as server:
        rows = run_collection(
            server, tmp_path, env={"name": "coding", "tools": ["write_file", f"{tmp_path}/mine.py:double"]}
        )
    assert [row["metadata"]["step_rewards"] for row in rows] == [[0, None, None, 1]] * 4
    assert [tool["function"]["name"] for tool in rows[0]["tools"]] == ["write_file", "double"]
