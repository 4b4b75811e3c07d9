import json
import os
from itertools import count, pairwise

import pyarrow.parquet as pq
import pytest
import yaml
from sample_episodes import (
    SETTINGS,
    TASKS,
    make_text_episode,
    make_tool_episode,
    record_opened_shards,
    write_dump,
    write_mixed_dump,
)

from envs.errors import InputError
from rollout.dump.reader import read_rows
from rollout.dump.writer import DumpWriter
from rollout.run.directory import open_run
from rollout.types import Group


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    return write_mixed_dump(tmp_path_factory.mktemp("dump"))


def test_trace_is_chain_of_timestamped_events(dump):
    path = dump / "traces/session_000002.jsonl"
    header, *events = map(json.loads, path.read_text().splitlines())
    assert (header["version"], header["id"], header["timestamp"]) == (3, path.stem, "2001-09-09T01:46:40.000Z")
    assert [event["type"] for event in events] == ["model_change", "session_info", *["custom"] * 2, *["message"] * 4]
    assert events[0]["parentId"] is None
    assert all(later["parentId"] == earlier["id"] for earlier, later in pairwise(events))
    _, call_message, result, last = (event["message"] for event in events[4:])
    assert [block["type"] for block in call_message["content"]] == ["thinking", "toolCall"]
    assert (call_message["stopReason"], call_message["usage"]["totalTokens"], last["stopReason"]) == (
        "toolUse",
        4,
        "stop",
    )
    assert (result["toolCallId"], result["toolName"], result["isError"]) == ("id1", "note", False)
    assert events[-1]["timestamp"] == "2001-09-09T01:46:42.500Z"


def test_token_shards_include_only_episodes_with_tokens(dump):
    rows = pq.read_table(dump / "tokens").to_pylist()
    assert [row["session_id"][-1] for row in rows] == list("24567")
    assert rows[-1] == {
        "session_id": "session_000007",
        "branch": 0,
        "token_ids": list(range(10, 17)),
        "mask": [False, False, True, True, False, True, True],
        "logprobs": [0, 0, -0.5, -0.25, 0, -0.5, -0.25],
        "policy_versions": [-1, -1, 3, 3, -1, 4, 4],
    }


def test_dataset_card_has_counts_and_keeps_user_text_inside_code_block(dump):
    text = (dump / "README.md").read_text()
    assert "| Rows | 8 |\n| Completed | 7 |\n| Scored | 6 |" in text
    generation = json.loads(text.partition("```json\n")[2].partition("\n```")[0])
    assert (generation["model"], generation["tools"]) == (SETTINGS.policy.model, ["note"])


def test_writer_omits_traces_when_disabled(tmp_path):
    write_dump(tmp_path, [make_text_episode(TASKS[0])], settings=SETTINGS.model_copy(update={"traces": False}))
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"run.json", "README.md", "data"}
    assert len(next(yaml.safe_load_all((tmp_path / "README.md").read_text()))["configs"]) == 1


def test_writer_stores_each_episode_once_after_crash_at_any_fsync(tmp_path, monkeypatch):
    def resume_dump(directory, groups):
        with open_run(directory, "collect", SETTINGS, TASKS) as run:
            writer = DumpWriter(run, 8)
            for number in groups:
                if not writer.is_stored[2 * number]:
                    writer.add_group(Group("g", TASKS[number], [make_tool_episode(TASKS[number])] * 2), number)
                    writer.commit_shard()

    def read_checked_session_ids(directory):
        rows = sorted(row["metadata"]["session_id"] for row in read_rows(directory))
        tokens = [value for path in directory.glob("tokens/*.parquet") for value in pq.read_table(path)[0].to_pylist()]
        assert rows == sorted(tokens) == sorted(path.stem for path in directory.glob("traces/*"))
        return rows

    for crash_index in range(1, 17):  # Each write sync_counter the file, and then its directory.
        sync_counter, directory = count(), tmp_path / str(crash_index)
        with monkeypatch.context() as patch:
            patch.setattr(
                os,
                "fsync",
                lambda _, sync_counter=sync_counter, crash_index=crash_index: 1 / (next(sync_counter) - crash_index),
            )
            with pytest.raises(ZeroDivisionError):
                resume_dump(directory, range(4))
        resume_dump(directory, [])
        assert len(read_checked_session_ids(directory)) == 2 * ((crash_index - 1) // 6)
        resume_dump(directory, [3, 2, 1, 0])
        assert read_checked_session_ids(directory) == [f"session_00000{n}" for n in range(8)]
        assert "| Rows | 8 |" in (directory / "README.md").read_text()


def test_read_rows_rejects_modified_shard_and_newer_format(tmp_path):
    shard = write_dump(tmp_path, [make_text_episode(TASKS[0])] * 2) / "data/part-000000.jsonl"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"part-000000\.jsonl:2: invalid row"):
        list(read_rows(tmp_path))
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        read_rows(tmp_path)


def test_resuming_writer_reads_each_shard_once(tmp_path, monkeypatch):
    write_dump(tmp_path, [make_text_episode(TASKS[0])], [make_text_episode(TASKS[1])])
    (trace := tmp_path / "traces/session_000002.jsonl").unlink()
    opened_names = record_opened_shards(monkeypatch)
    write_dump(tmp_path)
    assert (opened_names, trace.exists()) == (["part-000000.jsonl", "part-000001.jsonl"], True)
