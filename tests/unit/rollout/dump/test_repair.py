"""Recovery of files that a power failure left missing, truncated, or filled with NUL bytes."""

import random

import pytest
from processes import read_records
from sample_episodes import SETTINGS, TASKS, make_agent_episode, make_text_episode, make_tool_episode, write_dump

from envs.messages import Message, ToolCall
from rollout.run.directory import open_run
from rollout.types import StopReason
from trainer.journal import Journal
from trainer.state import TrainState


def read_conversation(trace):
    """Return the events of `trace` without times and usage, which a row does not have for each turn."""
    events = read_records(trace)
    nested_events = [nested for event in events for nested in event.get("data", {}).get("events", ())]
    for event in events + nested_events:
        for fields in (event, event.get("message", {})):
            for name in ("timestamp", "usage"):
                fields.pop(name, None)
    return events


@pytest.mark.parametrize("seed", range(5))
def test_resume_rebuilds_exactly_the_damaged_traces(tmp_path, seed):
    rng = random.Random(seed)
    settings = SETTINGS.model_copy(update={"policy": SETTINGS.policy.model_copy(update={"backend": "openai"})})
    groups = [
        [make_tool_episode(task, rng.choice([None, '{"text": "cut'])), make_text_episode(task, turns=2)]
        for task in TASKS[:3]
    ] + [[make_text_episode(TASKS[3], stop=StopReason.MAX_TOKENS)] * 2]
    intact, *damaged = traces = rng.sample(sorted(write_dump(tmp_path, *groups, settings=settings).glob("traces/*")), 8)
    expected, intact_bytes = list(map(read_conversation, traces)), intact.read_bytes()
    for trace in damaged:
        data = trace.read_bytes()
        size = rng.randrange(len(data))
        first_line = data.splitlines(keepends=True)[0]
        trace.write_bytes(rng.choice([b"", first_line, data[:size], data[:size] + b"\0" + data[size + 1 :]]))
    damaged[0].unlink()
    write_dump(tmp_path, settings=settings)
    assert (list(map(read_conversation, traces)), intact.read_bytes()) == (expected, intact_bytes)


def test_rebuilt_trace_keeps_tool_names_of_calls_with_the_same_id(tmp_path):
    settings = SETTINGS.model_copy(update={"policy": SETTINGS.policy.model_copy(update={"backend": "openai"})})
    calls, episode = (ToolCall("id1", "note", "{}"), ToolCall("id1", "search", "{}")), make_tool_episode(TASKS[0])
    results = [Message("tool", "ok", call=calls[0]), Message("tool", "Error: repeated", call=calls[1], is_error=True)]
    episode.messages[2:4] = [Message("assistant", "", tool_calls=calls), *results]
    [trace] = write_dump(tmp_path, [episode], settings=settings).glob("traces/*")
    expected = read_conversation(trace)
    trace.unlink()
    write_dump(tmp_path, settings=settings)
    assert read_conversation(trace) == expected


@pytest.mark.parametrize("removed_line_count", [0, 1, 2])
def test_rebuilt_trace_of_agent_has_its_branches_and_reply(tmp_path, removed_line_count):
    settings = SETTINGS.model_copy(update={"policy": SETTINGS.policy.model_copy(update={"backend": "openai"})})
    episode = make_agent_episode(TASKS[0])
    episode.turns[2] = episode.turns[2]._replace(stop_reason=StopReason.MAX_TOKENS)
    episode.branches[0].messages[3] = Message("tool", "Error: text", call=ToolCall("rewritten", "note", "{}"))
    episode = episode._replace(stop_reason=StopReason.MAX_TOKENS)
    [trace] = write_dump(tmp_path, [episode], settings=settings).glob("traces/*")
    expected, lines = read_conversation(trace), trace.read_bytes().splitlines(keepends=True)
    trace.write_bytes(b"".join(lines[: len(lines) - removed_line_count]))
    write_dump(tmp_path, settings=settings)
    assert read_conversation(trace) == expected
    assert (trace.read_bytes() == b"".join(lines)) == (removed_line_count == 0)


@pytest.mark.parametrize("tail", [b"", b'{"ste', b"\0" * 12])
def test_resume_rebuilds_the_tail_of_metrics_from_the_journal(tmp_path, tail):
    with open_run(tmp_path, "train", SETTINGS, TASKS) as run:
        journal = Journal(run, TASKS)
        for step in (1, 2):
            journal.commit_step(TrainState(step), {"step": step})
        (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1}\n' + tail)
        assert Journal(run, TASKS).read_metrics() == [{"step": 1}, {"step": 2}]
