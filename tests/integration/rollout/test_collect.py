import hashlib

import pytest
import tiny
from processes import read_records

from envs.tasks import write_tasks
from rollout.collect import collect
from rollout.settings import RolloutSettings

TASKS = tiny.make_tasks(3)


def read_stored_rows(out):
    return read_records(*sorted(out.glob("data/*.jsonl")))


@pytest.mark.usefixtures("cluster")
def test_collect_writes_published_row_format_and_resumes_with_only_missing_episodes(tiny_model, tmp_path):
    completion = "<think>é\u2028</think>" + tiny.format_action(2)
    policy = {"model": tiny_model, "backend": "scripted", "replies": [completion]}
    settings = RolloutSettings(policy=policy, env={"tasks": tmp_path / "tasks.jsonl", "attempts": 2}, group_size=2)
    out = tmp_path / "out"
    write_tasks(TASKS[1:], settings.env.tasks[0])
    collect(settings, out)
    before = read_stored_rows(out)
    write_tasks(TASKS, settings.env.tasks[0])
    collect(settings, out)
    collect(settings, out)

    rows = read_stored_rows(out)
    assert rows[:4] == before
    assert [row["metadata"]["task_id"] for row in rows[4:]] == ["t0", "t0"]
    assert sorted(row["metadata"]["session_id"] for row in rows) == [f"session_00000{index}" for index in range(6)]
    row = max(rows, key=lambda row: row["metadata"]["session_id"])
    assert list(row) == ["prompt", "tools", "messages", "metadata", "usage"]
    assert (row["prompt"], row["tools"]) == ("Question 0?", [])
    assert row["messages"][2] == {"role": "assistant", "reasoning_content": "é", "content": tiny.format_action(2)}
    assert list(row["messages"][3]) == ["role", "content"]
    assert row["metadata"] == {
        "prompt_id": "prompt_000002_" + hashlib.sha256(b"Question 0?").hexdigest()[:12],
        "run_id": before[0]["metadata"]["run_id"],
        "session_id": "session_000005",
        "turns": 2,
        "completed": True,
        "tool_calls_count": 0,
        "error": None,
        "retryable": False,
        "task_id": "t0",
        "split": "train",
        "domain": "general",
        "difficulty": "unrated",
        "group_id": "t0",
        "reward": 0,
        "step_rewards": [0, 0],
        "truncated": [False, False],
        "valid": [True, True],
        "advantages": [None, None],
        "stop_reason": "done",
        "policy_versions": [[0, 0], [0, 0]],
        "label": None,
        "correct": False,
        "step_correct": [False, False],
        "reward_terms": {},
    }
    usage = row["usage"]
    assert (usage["reasoning_tokens"], usage["completion_tokens"], usage["cost"]) == (2 * 20, 2 * 16, 0)
    assert usage["total_tokens"] == usage["prompt_tokens"] + 72
