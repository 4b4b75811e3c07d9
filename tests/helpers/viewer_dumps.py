"""A small hand-written training run, and a row of a third-party dump."""

import json

import numpy as np
import tiny
from repository import ROOT

from envs.messages import Message, ToolCall
from envs.support.storage import append_file
from envs.tasks import Task
from rollout.dump.rows import encode_json_lines
from rollout.dump.writer import DumpWriter
from rollout.run.directory import open_run
from rollout.settings import RolloutSettings
from rollout.types import Branch, Episode, Group, StopReason, Turn
from trainer.advantages import compute_advantages
from trainer.settings import TrainSettings

MARKUP = '<img src="http://127.0.0.1:9/x" onerror="document.title=1"><script>document.title=1</script>&amp;'
TOKENIZER = tiny.make_tokenizer()
TASKS = [
    Task(task_id="sum", prompt="What is 2 + 2?", gold="4", domain="sums"),
    Task(task_id=f"odd {MARKUP}", prompt=MARKUP, gold="4", domain=MARKUP),
]
THIRD_PARTY_ROW = {
    "prompt": "Write a file",
    "tools": [],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Write a file"}]},
        {
            "role": "assistant",
            "reasoning_content": "Größe first",
            "content": None,
            "tool_calls": [{"id": "c", "function": {"name": "write_file", "arguments": {"content": 'say "hi"'}}}],
        },
        {"role": "tool", "tool_call_id": "c", "name": "write_file", "content": "ok"},
        {"role": "assistant", "content": "Done"},
    ],
    "metadata": {"prompt_id": "prompt_000000_abc", "session_id": "session_000000", "completed": True, "error": None},
    "usage": {"prompt_tokens": 9, "completion_tokens": 5, "reasoning_tokens": 2, "total_tokens": 16, "cost": 0.0},
}


def make_episode(task, *attempts):
    """Return an episode of `attempts`, which are (completion, score) pairs. Sampled tokens have probability 0.25."""
    messages, tokens, turns = [], [], []
    for text, score in attempts:
        messages.append(Message("user", "Try again." if turns else task.prompt))
        start = len(tokens := tokens + TOKENIZER.encode(messages[-1].content))
        tokens = tokens + TOKENIZER.encode(text)
        calls = (ToolCall("c", MARKUP, json.dumps({"text": MARKUP})),) * (text == MARKUP)
        messages.append(Message("assistant", text, MARKUP if calls else None, calls))
        logprobs = np.full(len(tokens) - start, np.log(0.25), np.float32)
        turns.append(Turn(start, len(tokens), StopReason.DONE, 0, 1e9, logprobs, reward=score, valid=not calls))
    stop = StopReason.MAX_TOKENS if text == MARKUP else StopReason.DONE
    return Episode(np.array(tokens, np.int32), turns, messages, (), max(score for _, score in attempts), stop, 1e9)


def add_steps(directory, first_step, last_step, seed=0):
    """Write the steps `first_step` to `last_step`, each with two episodes of both tasks. Return `directory`."""
    with open_run(directory, "train", TrainSettings(group_size=2, steps=40, traces=False, seed=seed), TASKS) as run:
        writer = DumpWriter(run, 4 * last_step, TOKENIZER)
        for step in range(first_step, last_step + 1):
            for slot, task in enumerate(TASKS):
                incorrect = MARKUP if slot else f"fünf {step}"
                episodes = [
                    make_episode(task, (incorrect, 0), (incorrect, 0)),
                    make_episode(task, (incorrect, 0), ("four", 1)),
                ]
                group = compute_advantages(Group(f"step-{step}-{slot}", task, episodes), by_attempt=True).group
                writer.add_group(group, 2 * (step - 1) + slot)
            writer.commit_shard(step - 1)
            names = "reward valid_rate signal_rate entropy logprob_gap staleness tokens_per_second wait_seconds"
            metrics = {"step": step, "step_seconds": 2, "sampled_tokens": 50} | dict.fromkeys(names.split(), step / 100)
            append_file(directory / "metrics.jsonl", json.dumps(metrics).encode() + b"\n")
    return directory


def add_evaluation(directory, step, rewards):
    """Write the evaluation of `step`, in which both episodes of each task have its entry of `rewards`."""
    settings = RolloutSettings(group_size=2, traces=False)
    with open_run(directory / f"eval/step-{step:06d}", "collect", settings, TASKS) as run:
        writer = DumpWriter(run, 4)
        for number, (task, reward) in enumerate(zip(TASKS, rewards, strict=True)):
            episode = make_episode(task, ("four" if reward else "five", reward))
            writer.add_group(Group(task.task_id, task, [episode] * 2), number)
        writer.commit_shard()
    record = {"step": step, "reward": sum(rewards) / len(rewards)}
    append_file(directory / "eval.jsonl", json.dumps(record).encode() + b"\n")


def write_mixture_run(directory):
    """Write two steps of a mixture with a reward term. Label `guess` has no attempts. Return `directory`."""
    tables = [{"label": "desk"}, {"label": "guess", "name": f"{ROOT}/examples/guess.py:Guess"}]
    with open_run(directory, "train", TrainSettings(env={"mixture": tables}, steps=2), TASKS):
        pass
    rows = [
        THIRD_PARTY_ROW
        | {
            "metadata": {
                "label": label,
                "task_id": f"{label}/t",
                "group_id": f"step-1-{slot}",
                "reward": correct + 0.5,
                "step_rewards": [0, correct + 0.5],
                "correct": correct,
                "reward_terms": {"grader": float(correct), "length": 0.25},
            }
        }
        for slot, label in enumerate(["desk", "guess"])
        for correct in (True, False)
    ]
    metrics = {"env/desk/reward": 0.2, "env/guess/reward": 0.7, "reward/grader": 0.5, "reward/length": 0.25}
    (directory / "data").mkdir(exist_ok=True)
    (directory / "data/part-000000.jsonl").write_bytes(encode_json_lines(*rows))
    (directory / "metrics.jsonl").write_bytes(
        encode_json_lines({"step": 1} | metrics, {"step": 2, "env/desk/reward": 0.3, "success_rate": 0.5})
    )
    (directory / "eval.jsonl").write_bytes(
        encode_json_lines({"step": 2, "env/desk/reward": 0.4, "env/guess/reward": 0.9, "reward/length": 0.125})
    )
    return directory


def write_agent_run(directory):
    """Write an agent's episode with a main conversation, a fork after its first completion, and a subagent."""
    conversations = [["Go", "plan", "more", "end"], ["Go", "plan", "retry", "other"], ["Sub", "old", "ask", "found"]]
    branches = [
        Branch(
            np.array(TOKENIZER.encode("".join(texts)), np.int32),
            [Message(role, text) for role, text in zip(["user", "assistant"] * 2, texts, strict=True)],
            (),
        )
        for texts in conversations
    ]
    turns = []
    for branch, index in ((0, 1), (2, 3), (1, 3), (0, 3)):
        start, end = (len(TOKENIZER.encode("".join(conversations[branch][:count]))) for count in (index, index + 1))
        logprobs = np.full(end - start, np.log(0.25), np.float32)
        turns.append(Turn(start, end, StopReason.DONE, 0, 1e9, logprobs, branch=branch, message_index=index))
    tokens, messages, _ = branches[0]
    episode = Episode(tokens, turns, messages, (), 1, StopReason.DONE, 1e9, tuple(branches[1:]), reply="printed")
    with open_run(directory, "collect", RolloutSettings(group_size=1, traces=False), TASKS) as run:
        (writer := DumpWriter(run, 2, TOKENIZER)).add_group(Group("g", TASKS[0], [episode]), 0)
        writer.commit_shard()
    return directory
