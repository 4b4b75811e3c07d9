"""Rebuilding, from their rows, the traces that a power failure left missing or incomplete."""

import logging
from pathlib import Path
from typing import Any

from envs.messages import Message, ToolCall, decode_tool_calls
from envs.support.storage import BatchFileWriter, Location, stat_files
from rollout.dump.reader import list_shards, read_shard
from rollout.dump.rows import encode_json_lines, list_branches, list_turn_indices
from rollout.dump.schema import Row
from rollout.dump.traces import build_trace_events
from rollout.run.directory import Run
from rollout.types import NO_TOKENS, Branch, Episode, StopReason, Turn

_WRITEBACK_SECONDS = 300
"""The maximum age of a checked shard, relative to the newest. Linux flushes dirty pages after about 30 s."""
_HEADER_EVENT_COUNT = 3

log = logging.getLogger(__name__)


class TraceRepairer:
    """A no-op in an object store, where each upload is complete before the commit."""

    def __init__(self, run: Run) -> None:
        self._policy, self._directory, self._rebuilt_count = run.settings.policy, run.path / "traces", 0
        self._files = BatchFileWriter(self._directory)
        has_local_traces = run.settings.traces and isinstance(run.path, Path) and self._directory.is_dir()
        shard_stats = stat_files(run.path / "data") if has_local_traces else {}
        write_times = {name: nanoseconds / 1e9 for name, (_, nanoseconds) in shard_stats.items()}
        cutoff = max(write_times.values(), default=0) - _WRITEBACK_SECONDS
        self.recent_shard_times = {name: seconds for name, seconds in write_times.items() if seconds >= cutoff}
        """The modification time of each shard whose traces need checking, by file name."""

    def repair_trace(self, row: Row, shard: Location) -> None:
        """Rebuild the trace of `row` if its `shard` is recent and the trace is incomplete."""
        session_id, task_id = row["metadata"]["session_id"], row["metadata"]["task_id"]
        write_time, name = self.recent_shard_times.get(shard.name), f"{session_id}.jsonl"
        if write_time is not None and not _is_complete(self._directory / name, row):
            provider = "openai" if self._policy.is_endpoint else self._policy.backend
            events = build_trace_events(
                _make_episode(row, write_time), session_id, task_id, provider, self._policy.model
            )
            self._files.add_file(name, encode_json_lines(*events))
            self._rebuilt_count += 1

    def close(self) -> None:
        self._files.flush()
        if self._rebuilt_count:
            log.info("Rebuilt %d missing or damaged traces from their rows", self._rebuilt_count)


def repair_traces(run: Run) -> None:
    """Repair the traces of a `run` that opens no `DumpWriter`, which would do so while it reads the shards."""
    repairer = TraceRepairer(run)
    for shard in list_shards(run.path).values():
        for row in read_shard(shard) if shard.name in repairer.recent_shard_times else ():
            repairer.repair_trace(row, shard)
    repairer.close()


def _is_complete(trace: Location, row: Row) -> bool:
    """Check `trace` for unwritten blocks, which shorten a file or read as NUL bytes. JSON never contains NUL."""
    try:
        data = trace.read_bytes()
    except FileNotFoundError:
        return False
    agent_event_count = len(agent["branches"]) + 1 if (agent := row.get("agent")) else 0
    event_count = _HEADER_EVENT_COUNT + bool(row["tools"]) + len(row["messages"]) + agent_event_count
    return b"\0" not in data and data.count(b"\n") >= event_count


def _make_episode(row: Row, timestamp: float) -> Episode:
    """Convert `row`, which has no per-turn times or usage: every turn gets `timestamp`, and the last all the usage."""
    metadata, usage, agent = row["metadata"], row["usage"], row.get("agent")
    stop_reason = StopReason(metadata["stop_reason"])
    truncated = metadata.get("truncated") or [False] * metadata["turns"]
    turns = [Turn(0, 0, StopReason.MAX_TOKENS if flag else StopReason.DONE, 0, timestamp) for flag in truncated]
    turns[-1] = turns[-1]._replace(start=usage["prompt_tokens"], end=usage["total_tokens"], cost=usage["cost"])
    if agent:
        for number, (branch, index) in enumerate(list_turn_indices(row)):
            turns[number] = turns[number]._replace(branch=branch, message_index=index)
    elif stop_reason in (StopReason.MAX_TOKENS, StopReason.FILTERED):
        turns[-1] = turns[-1]._replace(stop_reason=stop_reason)
    main, *branches = (
        Branch(NO_TOKENS, [_decode_message(item, is_agent=bool(agent)) for item in branch["messages"]], branch["tools"])
        for branch in list_branches(row)
    )
    episode = Episode(NO_TOKENS, turns, main.messages, main.tools, metadata["reward"], stop_reason, timestamp)
    return episode._replace(branches=tuple(branches), reply=agent["reply"]) if agent else episode


def _decode_message(fields: dict[str, Any], *, is_agent: bool) -> Message:
    """Decode a row's message. A result's call id may be repeated, or rewritten by an agent, so it is not looked up."""
    role, content = fields["role"], fields["content"]
    if role != "tool":
        return Message(role, content, fields.get("reasoning_content"), decode_tool_calls(fields.get("tool_calls", ())))
    is_error = not is_agent and content.startswith("Error: ")
    return Message(role, content, call=ToolCall(fields["tool_call_id"], fields["name"], ""), is_error=is_error)
