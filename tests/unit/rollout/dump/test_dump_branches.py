"""Agents' branches and mixtures in rows, traces, token shards, the journal, metrics and exports."""

import json
from dataclasses import replace
from itertools import groupby

import orjson
import pyarrow.parquet as pq
import pytest
from export_episodes import CODING_EPISODE, RETRIED_EPISODE, export_episodes, get_targets, make_episode
from processes import read_records
from random_agents import run_random_group
from sample_episodes import TASKS, TOOLS, make_agent_episode, make_text_episode, write_dump, write_mixture_dump
from token_episodes import RUNNER

from envs.messages import Message, ToolCall, encode_message
from envs.mixture import add_label
from rollout.dump.export import export_dump
from rollout.dump.reader import read_rows
from rollout.evaluation.overlap import read_training_digests, select_untrained
from rollout.metrics import compute_step_metrics
from rollout.run.directory import open_run
from rollout.run.manifest import read_manifest, write_manifest
from rollout.settings import RolloutSettings
from rollout.types import Group, StopReason
from trainer.journal import Journal

SETTINGS = RolloutSettings(group_size=2, env={"name": "agent"})


@pytest.fixture(scope="module", params=[(seed, kind) for seed in range(3) for kind in ("tokens", "endpoint")], ids=str)
def random_dump(request, tmp_path_factory):
    seed, kind = request.param
    group, policy = run_random_group(seed, True, RUNNER.renderer if kind == "tokens" else None)
    return write_dump(tmp_path_factory.mktemp("dump"), group.episodes, settings=SETTINGS), group, policy


def list_calls(episode):
    """Return each turn of `episode` with its encoded context, reply and tools."""
    calls = []
    for turn in episode.turns:
        branch = episode.get_branch(turn.branch)
        *context, reply = map(encode_message, branch.messages[: turn.message_index + 1])
        calls.append((turn, context, reply, list(branch.tools)))
    return calls


def test_dump_has_each_sample_once_with_its_context(random_dump):
    directory, _, policy = random_dump
    if policy.renderer:
        samples = {}
        for row in pq.read_table(directory / "tokens").to_pylist():
            start = 0
            for (is_sampled, number), run in groupby(zip(row["mask"], row["logprobs"], strict=True)):
                end = start + len(list(run))
                if is_sampled:
                    assert number not in samples
                    samples[number] = row["token_ids"][:start], row["token_ids"][start:end]
                start = end
        assert samples == dict(enumerate(policy.samples, 1))
        return

    def encode_conversation(messages):
        return [(message["role"], message["content"]) for message in messages]

    stored = []
    for row in read_rows(directory):
        agent = row["agent"]
        for branch, index in zip(agent["turn_branches"], agent["turn_message_indices"], strict=True):
            stored.append(encode_conversation([row, *agent["branches"]][branch]["messages"][: index + 1]))
    expected = [encode_conversation([*context, encode_message(reply)]) for context, reply in policy.samples]
    assert sorted(stored) == sorted(expected)


def test_row_and_trace_count_each_turn_once(random_dump):
    directory, group, _ = random_dump
    for row, episode in zip(read_rows(directory), group.episodes, strict=True):
        assert row["metadata"]["tool_calls_count"] == sum(
            len(reply.get("tool_calls", ())) for _, _, reply, _ in list_calls(episode)
        )
        *events, last_event = read_records(directory / "traces" / f"{row['metadata']['session_id']}.jsonl")
        assert last_event["data"]["reply"] == row["agent"]["reply"] == episode.reply
        nested = [event["data"]["events"] for event in events if event.get("customType") == "rollout-branch"]
        token_counts = {
            (branch, index): usage["totalTokens"]
            for branch, chain in enumerate([events, *nested])
            for index, message in enumerate(event["message"] for event in chain if event["type"] == "message")
            if (usage := message.get("usage")) and usage["totalTokens"]
        }
        assert token_counts == {(turn.branch, turn.message_index): turn.end for turn in episode.turns}


def test_export_has_each_usable_call_once_with_its_context_and_tools(random_dump, tmp_path):
    _, group, _ = random_dump
    episodes = [episode._replace(stop_reason=StopReason.DONE) for episode in group.episodes]
    assert export_episodes(tmp_path, episodes, {"name": "agent"}, min_reward=0) == [
        {"prompt": context, "completion": [reply], "tools": tools}
        for episode in episodes
        for turn, context, reply, tools in list_calls(episode)
        if turn.valid and not turn.truncated
    ]


def test_journal_restores_branches(random_dump, tmp_path):
    def encode_episodes(group):
        return orjson.dumps(group.episodes, lambda fields: fields._asdict(), orjson.OPT_SERIALIZE_NUMPY)

    group = random_dump[1]._replace(id="step-1-0")
    with open_run(tmp_path, "train", SETTINGS, [group.task]) as run:
        Journal(run, [group.task]).write_groups([group])
        [restored] = Journal(run, [group.task]).read_groups(1)
    assert encode_episodes(restored) == encode_episodes(group)
    for episode, original in zip(restored.episodes, group.episodes, strict=True):
        assert [call[1:] for call in list_calls(episode)] == [call[1:] for call in list_calls(original)]
        assert {branch.tokens.dtype.name for branch in episode.branches} == {"int32"}


def test_export_omits_client_written_assistant_message(tmp_path):
    lines = export_episodes(tmp_path, [make_agent_episode(TASKS[0])], {"name": "agent"})
    assert get_targets(lines) == ["Delegate.", "", "The answer is 42.", "Done"]
    assert [line["tools"] for line in lines] == [[], TOOLS, [], TOOLS]
    assert lines[2]["prompt"][3] == {"role": "assistant", "content": "Client text."}


def test_branch_stores_arguments_near_the_json_depth_limit(tmp_path):
    episode = make_agent_episode(TASKS[0])
    calls = tuple(ToolCall("id1", "note", '{"a":' * depth + "1" + "}" * depth) for depth in range(235, 260))
    episode.branches[0].messages[2] = Message("assistant", "", tool_calls=calls)
    [row] = read_rows(write_dump(tmp_path, [episode], settings=SETTINGS))
    stored_calls = row["agent"]["branches"][0]["messages"][2]["tool_calls"]
    assert {type(call["function"]["arguments"]) for call in stored_calls} == {dict, str}


@pytest.mark.parametrize(("env", "expected_steps"), [({}, ["right"]), ({"reward": "sum"}, ["left", "right"])])
def test_mixture_is_exported_and_described_by_label(tmp_path, env, expected_steps):
    episodes = {
        "quant_desk": RETRIED_EPISODE,
        "coding": CODING_EPISODE,
        "agent": make_agent_episode(TASKS[2]),
        "openenv": make_episode([("left", 0), ("right", 2)]),
    }
    dump = write_mixture_dump(tmp_path / "dump", episodes, attempts=2, **env)
    export_dump(dump, tmp_path / "sft.jsonl")
    lines = read_records(tmp_path / "sft.jsonl")
    assert get_targets(lines) == ["42", "", "Fixed.", "Delegate.", "", "The answer is 42.", "Done", *expected_steps]
    assert [len(line["prompt"]) for line in lines[:3]] == [1, 5, 7]
    assert [row["metadata"]["label"] for row in read_rows(dump) if "agent" in row] == ["agent"]

    card = (dump / "README.md").read_text()
    assert "| Rows of `openenv` | 1 |\n| Mean reward of `openenv` | 2.0000 |" in card
    assert "| Branches besides the main conversations | 1 |" in card
    tables = json.loads(card.partition("```json\n")[2].partition("\n```")[0])["env"]["mixture"]
    assert [(table["label"], table["name"], table["attempts"]) for table in tables] == [(n, n, 2) for n in episodes]


def test_branch_rate_is_a_mean_over_agent_episodes():
    agent_episode, text_episode = make_agent_episode(TASKS[0]), make_text_episode(TASKS[0])
    unbranched = agent_episode._replace(turns=agent_episode.turns[:1], branches=())
    groups = [
        Group("g0", add_label(TASKS[0], "agent"), [agent_episode, unbranched]),
        Group("g1", add_label(TASKS[0], "desk"), [text_episode]),
    ]
    metrics = compute_step_metrics(groups, {"agent": False, "desk": True})
    rates = {name: value for name, value in metrics.items() if "branch_rate" in name}
    assert rates == {"branch_rate": 0.125, "env/agent/branch_rate": 0.125}


def test_overlap_of_agent_row_ignores_the_messages_that_the_agent_wrote(tmp_path):
    write_dump(tmp_path, [make_agent_episode(TASKS[1])], settings=SETTINGS)
    write_manifest(tmp_path, read_manifest(tmp_path) | {"command": "train"})
    (tmp_path / "model").mkdir()
    relabelled_tasks = [replace(task, gold="2") for task in TASKS[:2]]
    digests = read_training_digests(str(tmp_path / "model"))
    assert select_untrained(relabelled_tasks, digests, SETTINGS.env) == relabelled_tasks[1:]
