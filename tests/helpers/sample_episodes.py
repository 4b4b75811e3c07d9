"""Hand-written episodes, and dumps of them."""

import json
from pathlib import Path

import numpy as np
import tiny

from envs.messages import Message, ToolCall
from envs.mixture import add_label
from rollout.dump.writer import DumpWriter
from rollout.run.directory import open_run
from rollout.settings import RolloutSettings
from rollout.types import NO_TOKENS, Branch, Episode, Group, StopReason, Turn

SPECIAL_CHARACTERS = 'a\u2028b\x85c "é" 😀 </script>\n2024-01-01 \\ /\0.'
UNPARSABLE_ARGUMENTS = ['{"text": "cut', '{"n": 123456789012345678901234567890}', '{"n": 1e999}', "[1]"]
PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "n": {"type": "number"}},
    "required": ["text"],
}
TOOLS = [{"type": "function", "function": {"name": "note", "description": "Takes a note.", "parameters": PARAMETERS}}]
SETTINGS = RolloutSettings(group_size=2, policy={"model": "m\n```\n# x"}, env={"system_prompt": "```"})
TASKS = tiny.make_tasks(4)


def make_text_episode(task, reward=1 / 3, turns=1, stop=StopReason.DONE):
    exchange = [Message("user", task.prompt), Message("assistant", "42")]
    turn_list = [Turn(9, 12, stop, 0, 1e9 + index, cost=1.5e-05, reward=reward) for index in range(turns)]
    return Episode(NO_TOKENS, turn_list, [Message("system", "Be brief."), *exchange * turns], (), reward, stop, 1e9)


def make_tool_episode(task, arguments=None, reward=0.3, stop=StopReason.DONE):
    call = ToolCall("id1", "note", arguments or json.dumps({"text": SPECIAL_CHARACTERS, "n": 0.5}))
    messages = [
        Message("system", "Be brief."),
        Message("user", task.prompt),
        Message("assistant", "", SPECIAL_CHARACTERS, (call,)),
        Message("tool", SPECIAL_CHARACTERS, call=call),
        Message("assistant", "Done"),
    ]
    logprobs = np.array([-0.5, -0.25], np.float32)
    turns = [Turn(2, 4, StopReason.DONE, 1, 1e9 + 1, logprobs, 3, 4), Turn(5, 7, stop, 0, 1e9 + 2.5, logprobs, 4, 4)]
    turns[1] = turns[1]._replace(reward=reward)
    return Episode(np.arange(10, 17, dtype=np.int32), turns, messages, TOOLS, reward, stop, 1e9)


def make_agent_episode(task, arguments=None):
    """Return an episode whose subagent has the only tools, and whose client wrote the last history message."""
    subagent = make_tool_episode(task, arguments)
    texts = task.prompt, "Delegate.", "Summarize.", "Client text.", "Answer.", "The answer is 42."
    messages = [Message(role, text) for role, text in zip(["user", "assistant"] * 3, texts, strict=True)]
    first, second = (turn._replace(reward=None) for turn in subagent.turns)
    turns = [
        first._replace(message_index=1),
        first._replace(branch=1, message_index=2),
        second._replace(message_index=5),
        second._replace(branch=1, message_index=4, reward=1),
    ]
    branches = (Branch(subagent.tokens, subagent.messages, TOOLS),)
    return Episode(subagent.tokens + 10, turns, messages, (), 1, StopReason.DONE, 1e9, branches, "42")


def write_dump(directory, *groups, settings=SETTINGS, tasks=TASKS):
    """Write a shard for each of `groups`, a list of episodes of the task with the same index. Return `directory`."""
    with open_run(directory, "collect", settings, tasks) as run:
        writer = DumpWriter(run, 8)
        writer.backend = "openai"
        for number, episodes in enumerate(groups):
            writer.add_group(Group(f"g{number}", tasks[number], episodes), number)
            writer.commit_shard()
    return directory


def write_mixed_dump(directory):
    """Write a dump whose first shard has no tools, no errors and no rewards."""
    return write_dump(
        directory,
        [make_text_episode(TASKS[0], None)] * 2,
        [make_tool_episode(TASKS[1]), make_text_episode(TASKS[1], stop=StopReason.MAX_TOKENS)],
        [make_tool_episode(TASKS[2], text) for text in UNPARSABLE_ARGUMENTS[:2]],
        [make_tool_episode(TASKS[3], text) for text in UNPARSABLE_ARGUMENTS[2:]],
    )


def write_mixture_dump(directory, episodes_by_label, **env):
    """Write a shard for each label of a mixture. A label is its environment's name, and has one episode."""
    tables = [{"label": label, "name": label} for label in episodes_by_label]
    settings = RolloutSettings(group_size=1, env={"mixture": tables} | env)
    tasks = [add_label(task, label) for task, label in zip(TASKS, episodes_by_label, strict=False)]
    return write_dump(directory, *([episode] for episode in episodes_by_label.values()), settings=settings, tasks=tasks)


def record_opened_shards(monkeypatch):
    """Return a list that receives the name of each shard of rows that is opened for reading from now on."""
    names, open_path = [], Path.open

    def open_and_record(path, mode="r", *arguments, **options):
        if path.parent.name == "data" and mode == "rb":
            names.append(path.name)
        return open_path(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_and_record)
    return names
