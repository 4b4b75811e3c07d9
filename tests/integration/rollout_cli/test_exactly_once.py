"""`rollout collect` against a mock endpoint: kills, a full disk and API key handling."""

import asyncio
import json
import os
import random
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import pytest
import tiny
from mock_endpoint import make_completion, make_error_response, make_tool_call_completion, serve_mock_endpoint
from processes import (
    LOOPBACK_ONLY,
    ROLLOUT,
    filter_running_processes,
    list_descendants,
    read_records,
    run_process,
    start_process,
    wait_until,
)

from envs.tasks import write_tasks
from rollout.dump.reader import read_rows


def build_collect_command(directory, task_count, *flags):
    write_tasks(tiny.make_tasks(task_count), directory / "tasks.jsonl")
    return [ROLLOUT, "collect", "--env.tasks", directory / "tasks.jsonl", "--group-size", 4, *flags]


def assert_dump_complete(out, episode_count):
    session_ids = sorted(row["metadata"]["session_id"] for row in read_rows(out))
    assert session_ids == [f"session_{number:06d}" for number in range(episode_count)]
    assert sorted(path.stem for path in out.glob("traces/*")) == session_ids
    assert {len(read_records(path)) for path in out.glob("traces/*")} == {10}
    assert f"| Rows | {episode_count:,} |" in (out / "README.md").read_text()
    assert not list(out.glob("*/.*"))


@pytest.mark.slow
def test_collect_stores_each_episode_once_across_kills(tmp_path):
    kill_count = int(os.environ.get("CHAOS_KILLS", 8))
    delay, rng, out = 0.05, random.Random(0), tmp_path / "out"

    async def handle_request(_):
        await asyncio.sleep(delay)
        return make_completion(tiny.format_action(2))

    with serve_mock_endpoint(handle_request) as server:
        command = build_collect_command(tmp_path, 300 * kill_count, "--policy.base-url", server.url, "--out", out)
        stored_rows = []
        for kill_index in range(kill_count + 1):
            server.bodies, delay = [], 0.05 * (kill_index < kill_count)
            with start_process(*command) as process:
                if kill_index == kill_count:
                    assert process.wait() == 0, process.stderr.read()
                # Of every four kills, one occurs during startup and one right after a commit.
                elif kill_index % 4 == 3:
                    shard_count = len(list(out.glob("data/*")))
                    wait_until(lambda shard_count=shard_count: len(list(out.glob("data/*"))) > shard_count)
                else:
                    wait_until(lambda kill_index=kill_index: kill_index % 4 == 0 or server.bodies)
                    time.sleep(rng.uniform(0, 4))
                children = [] if kill_index == kill_count else list_descendants(process.pid)
            wait_until(lambda children=children: not filter_running_processes(children), 90)
            started_counts = Counter(
                body["messages"][1]["content"] for body in server.bodies if len(body["messages"]) == 2
            )
            assert max((started_counts + Counter(row["prompt"] for row in stored_rows)).values(), default=0) <= 4
            rows = list(read_rows(out)) if (out / "run.json").exists() else []
            assert rows[: len(stored_rows)] == stored_rows
            assert kill_index < kill_count or 0 < len(stored_rows) < len(rows)
            stored_rows = rows
    assert_dump_complete(out, 1200 * kill_count)


@pytest.mark.slow
def test_collect_reports_full_disk_in_one_message_and_resumes(tiny_model, tmp_path):
    script = """
        mkdir disk && mount -t tmpfs -o size=1m tmpfs disk
        "$@" 2> first_stderr && exit 1
        mount -o remount,size=64m disk
        "$@" && cp -r disk/out out
    """
    command = build_collect_command(
        tmp_path, 200, "--policy.backend", "scripted", "--policy.model", tiny_model, "--out", "disk/out"
    )
    run_process(*LOOPBACK_ONLY, "unshare", "--mount", "sh", "-ec", script, "sh", *command, cwd=tmp_path)
    stderr = (tmp_path / "first_stderr").read_text()
    assert "is full" in stderr.splitlines()[-1]
    assert "Traceback" not in stderr
    assert_dump_complete(tmp_path / "out", 800)


def test_api_key_reaches_endpoint_but_no_file_log_or_sandbox(tmp_path):
    key = f"sk-{uuid.uuid4().hex}"

    def handle_request(body):
        if len(body["messages"]) == 2:
            return make_tool_call_completion(("run_command", {"command": "env; cat /proc/*/environ"}))
        return make_error_response(400, f"rejected for {key}") if "Two" in str(body) else make_completion("Done")

    (tmp_path / "tasks.txt").write_text("One\nTwo\n")
    with serve_mock_endpoint(handle_request) as server, tempfile.TemporaryDirectory() as ray_directory:
        flags = f"--env.name coding --env.tasks tasks.txt --group-size 1 --policy.base-url {server.url} --out out"
        environment = os.environ | {"OPENAI_API_KEY": key, "RAY_TMPDIR": ray_directory}
        result = run_process(ROLLOUT, "collect", *flags.split(), status=1, cwd=tmp_path, env=environment)
        files = [path for root in (tmp_path, Path(ray_directory)) for path in root.rglob("*") if path.is_file()]
        assert any(path.name == "raylet.out" for path in files)
        assert [path for path in files if key.encode() in path.read_bytes()] == []
    assert server.keys == {f"Bearer {key}"}
    assert "rejected for [key]" in result.stderr
    assert key not in result.stderr + result.stdout + json.dumps(server.bodies)
    assert "PATH=" in next(read_rows(tmp_path / "out"))["messages"][3]["content"]
