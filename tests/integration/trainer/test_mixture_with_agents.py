"""Training on a mixture of agents and questions, while seeded kills hit replicas, learners and env workers."""

import json
import os
import random
import signal
import sys
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import tiny
from processes import get_actor_pid, list_named_actors, read_records, wait_until
from ray.exceptions import RayError

from rollout.dump.reader import read_rows
from trainer.journal import parse_group_id
from trainer.loop import train
from trainer.settings import TrainSettings

pytestmark = pytest.mark.usefixtures("cluster")

FUNCTION_AGENT = """
import asyncio, json, time
import aiohttp

async def run_agent(prompt, base_url, api_key):
    event = {"start": time.time()}
    try:
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}, raise_for_status=True) as http:
            async def request_reply(*messages):
                await asyncio.sleep(0.1)
                async with http.post(f"{base_url}/chat/completions", json={"messages": messages}) as response:
                    return (await response.json())["choices"][0]["message"]

            first = await request_reply(question := {"role": "user", "content": prompt})
            await request_reply({"role": "user", "content": "You are a subagent."})
            return (await request_reply(question, first, {"role": "user", "content": "Again."}))["content"] or ""
    except BaseException as error:
        event["error"] = repr(error)
        raise
    finally:
        with open(LOG_PATH, "a") as file:
            file.write(json.dumps(event | {"end": time.time()}) + "\\n")
"""
COMMAND_AGENT = """
import json, os, sys, time, urllib.request

body = json.dumps({"messages": [{"role": "user", "content": sys.stdin.read()}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
time.sleep(0.2)
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
response = urllib.request.urlopen(request)
print(ascii(json.load(response)["choices"][0]["message"]["content"]))
"""
ROLES = ("policy replica", "learner", "env worker")
GROUP_SIZE, GROUPS_PER_STEP = 3, {"function": 2, "command": 1, "questions": 1}


def kill_actor(role, delay, kills):
    def find_pid():
        with suppress(IndexError, ValueError, RayError):
            return get_actor_pid(list_named_actors(role)[0])

    pid = wait_until(find_pid)
    time.sleep(delay)
    os.kill(pid, signal.SIGKILL)
    kills.append((role, time.time()))


def list_marked_processes(marker):
    return [process for process in psutil.process_iter(["cmdline"]) if marker in "".join(process.info["cmdline"] or ())]


@pytest.mark.parametrize("kill_count", [3, pytest.param(30, marks=pytest.mark.long)])
def test_agents_outlive_replicas_and_learners_and_each_group_counts_once(kill_count, tiny_model, tmp_path):
    marker, log_path, out = f"600.{uuid.uuid4().int}", tmp_path / "agents.jsonl", tmp_path / "run"
    (tmp_path / "function.py").write_text(f"LOG_PATH = {str(log_path)!r}{FUNCTION_AGENT}")
    (tmp_path / "command.py").write_text(COMMAND_AGENT)
    command = f"sleep {marker} > /dev/null & {sys.executable} {tmp_path / 'command.py'}"
    tables = {
        "function": {"name": "agent", "agent": f"{tmp_path}/function.py:run_agent", "eval_tasks": ["Held out?"]},
        "command": {"name": "agent", "command": command},
        "questions": {"rewards": [{"function": "length", "weight": 0.5}], "eval_tasks": ["Also held out?"]},
    }
    mixture = [
        table | {"label": label, "weight": GROUPS_PER_STEP[label], "tasks": tiny.make_tasks(5)}
        for label, table in tables.items()
    ]
    settings = TrainSettings(
        steps=(step_count := 2 * kill_count + 3),
        group_size=GROUP_SIZE,
        env={"mixture": mixture, "grader": lambda reply, truncated: len(reply) % 2},
        policy={"model": tiny_model, "backend": "embedded", "dtype": "float32"},
        sampling={"max_tokens": 2, "temperature": 1},
        trainer={"groups_per_step": 4, "max_staleness": 1, "checkpoint_every": 4},
        eval={"every": 1000, "group_size": 1},
    )
    rng, kills, threads = random.Random(0), [], []
    roles = rng.sample(ROLES * (kill_count // 3), kill_count)

    def start_kill(step, *_):
        if step % 2 and roles:
            threads.append(threading.Thread(target=kill_actor, args=(roles.pop(), rng.uniform(0.05, 0.2), kills)))
            threads[-1].start()
        elif threads:
            threads[-1].join()

    train(settings.replace_value("steps", step_count - 1), out, start_kill)
    train(settings, out)

    assert len(kills) == kill_count
    events = read_records(log_path)
    assert [event for event in events if "error" in event] == []
    for kill_time in (kill_time for role, kill_time in kills if role != "env worker"):
        assert any(event["start"] < kill_time < event["end"] for event in events)
    assert not (out / "failures.jsonl").exists()
    wait_until(lambda: not list_marked_processes(marker), timeout=10)

    rows = [row["metadata"] for row in read_rows(out)]
    assert [row["session_id"] for row in rows] == [f"session_{n:06d}" for n in range(step_count * 4 * GROUP_SIZE)]
    for label, group_count in GROUPS_PER_STEP.items():
        task_counts = Counter(row["task_id"] for row in rows if row["label"] == label)
        assert task_counts.total() == step_count * group_count * GROUP_SIZE
        assert task_counts.keys() <= {f"{label}/t{number}" for number in range(5)}
    assert {row["turns"] for row in rows if row["label"] == "function"} == {3}

    steps = read_records(out / "metrics.jsonl")
    assert [step["step"] for step in steps] == list(range(1, step_count + 1))
    for step in steps:
        total = sum(count * step[f"env/{label}/reward"] for label, count in GROUPS_PER_STEP.items())
        assert step["reward"] == pytest.approx(total / 4)
        assert step["env/questions/reward/length"] < 0
    assert sum("grad_norm" in step for step in steps) > step_count / 2
    # The learner has each call's exact context. An episode that spans an update keeps the KV cache of older weights.
    spanning_rows = [row for row in rows if row["policy_versions"][0][0] < row["policy_versions"][-1][-1]]
    spanning_steps = {parse_group_id(row["group_id"])[0] for row in spanning_rows}
    assert 0 < max(step["logprob_gap"] for step in steps if step["step"] not in spanning_steps) < 1e-4
    evaluation = read_records(out / "eval.jsonl")[-1]
    assert (evaluation["env/function/tasks"], evaluation["env/questions/tasks"], evaluation["tasks"]) == (1, 1, 2)
    assert json.loads((out / f"eval/step-{step_count:06d}/eval.json").read_text())["label"].keys() == {
        "function",
        "questions",
    }
