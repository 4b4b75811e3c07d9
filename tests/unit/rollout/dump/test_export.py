"""The completions that `rollout export` makes training targets, and the commands' overwrite check."""

import itertools
import random
from dataclasses import replace

import pytest
from export_episodes import (
    CODING_EPISODE,
    HISTORY,
    REASONING_EPISODE,
    RETRIED_EPISODE,
    export_episodes,
    get_targets,
    make_episode,
)
from processes import read_records
from sample_episodes import (
    SETTINGS,
    TASKS,
    TOOLS,
    make_text_episode,
    make_tool_episode,
    record_opened_shards,
    write_dump,
)

from envs.errors import InputError
from envs.messages import Message
from envs.mixture import add_label
from envs.settings import EnvSettings
from rollout.dump.export import export_dump
from rollout.dump.reader import read_rows
from rollout.types import StopReason
from rollout_cli.main import app


def test_bare_answer_follows_the_task_directly_and_keeps_messages(tmp_path):
    question, answer = {"role": "user", "content": "Question?"}, {"role": "assistant", "content": "42"}
    assert export_episodes(tmp_path, [RETRIED_EPISODE]) == [
        {"prompt": [question], "completion": [answer], "messages": [question, answer]}
    ]


@pytest.mark.parametrize(("env", "episode"), [({}, REASONING_EPISODE), ({"name": "coding"}, CODING_EPISODE)])
def test_failed_attempts_remain_context_and_no_line_has_messages(tmp_path, env, episode):
    lines = export_episodes(tmp_path, [RETRIED_EPISODE, episode], env)
    assert lines[-1]["prompt"] + lines[-1]["completion"] == list(read_rows(tmp_path / "dump"))[1]["messages"]
    assert {tuple(line) for line in lines} == {("prompt", "completion", *["tools"] * bool(episode.tools))}


@pytest.mark.parametrize(("reduction", "expected"), [("sum", ["left", "right"]), ("max", ["right"])])
def test_custom_environment_exports_valid_steps_and_warns_of_its_reward_scale(tmp_path, caplog, reduction, expected):
    episode = make_episode([("left", -1), ("garbage", None), ("right", 20)], HISTORY)
    assert get_targets(export_episodes(tmp_path, [episode], {"name": "mine.py:Game", "reward": reduction})) == expected
    assert "Rewards reach 20" in caplog.text


@pytest.mark.parametrize(("all_steps", "expected"), [(False, ["42"]), (True, ["41", "42"])])
def test_custom_environment_exports_earlier_steps_only_on_request(tmp_path, caplog, all_steps, expected):
    assert (
        get_targets(export_episodes(tmp_path, [RETRIED_EPISODE], {"name": "mine.py:Game"}, all_steps=all_steps))
        == expected
    )
    assert ("1 steps other than the best" in caplog.text) != all_steps


def test_export_includes_partial_reward_only_with_min_reward(tmp_path):
    episodes = [make_episode([("40", 0), ("41", 0.2), ("7", 0)])]
    with pytest.raises(InputError, match="1 with a reward below 1, the default --min-reward"):
        export_episodes(tmp_path / "default", episodes)
    assert get_targets(export_episodes(tmp_path / "admitted", episodes, min_reward=0.2)) == ["41"]


def test_targets_are_the_untruncated_turns_of_the_solved_attempt(tmp_path):
    rng, numbers, episodes, expected = random.Random(0), itertools.count(), [], []
    for _ in range(50):
        completions = []
        for score in [*rng.choices([0, 0.2], k=rng.randrange(3)), 1]:
            completions += (
                attempt := [(f"completion {next(numbers)}", r) for r in [*[None] * rng.randrange(3), score]]
            )
        episode = make_episode(completions, rng.choice([(), HISTORY]))
        index = rng.randrange(len(completions))
        if index < len(completions) - 1:
            episode.turns[index] = episode.turns[index]._replace(stop_reason=StopReason.MAX_TOKENS)
        expected += [text for text, reward in attempt if reward == 1 or text != completions[index][0]]
        episodes.append(episode)
    assert get_targets(export_episodes(tmp_path, episodes, {"name": "coding"})) == expected


def test_export_filters_by_reward_or_takes_the_best_of_each_task(tmp_path):
    def set_last_completion(episode, text):
        return episode._replace(messages=[*episode.messages[:-1], Message("assistant", text)])

    directory, out = tmp_path / "dump", tmp_path / "sft.jsonl"
    write_dump(
        directory,
        [RETRIED_EPISODE, set_last_completion(make_text_episode(TASKS[0], 1), "first")],
        [make_text_episode(TASKS[1], 1, stop=StopReason.MAX_TOKENS), make_tool_episode(TASKS[1], reward=0.5)],
        [
            set_last_completion(make_text_episode(TASKS[2], 0), "wrong"),
            set_last_completion(make_text_episode(TASKS[2], None), "unscored"),
        ],
    )
    rows = list(read_rows(directory))
    for options, episode_count, expected in (
        ({}, 3, ["42", "first", "unscored"]),
        ({"min_reward": 0}, 4, ["42", "first", "", "Done", "wrong"]),
        ({"min_reward": 0.5}, 3, ["42", "first", "", "Done"]),
        ({"best": True}, 1, ["first"]),
        ({"best": True, "min_reward": 0}, 3, ["first", "", "Done", "wrong"]),
        ({"best": True, "min_reward": 0.1}, 2, ["first", "", "Done"]),
    ):
        assert export_dump(directory, out, overwrite=True, **options)["written"] == episode_count
        assert get_targets(read_records(out)) == expected
    assert read_records(out)[1]["tools"] == TOOLS
    with pytest.raises(InputError, match="4 below --min-reward, 1 not completed, 1 unscored"):
        export_dump(directory, out, min_reward=2, overwrite=True)
    with pytest.raises(InputError, match="a part of the dump"):
        export_dump(directory, directory / "data/part-000000.jsonl", overwrite=True)
    assert (len(read_records(out)), list(read_rows(directory))) == (3, rows)


@pytest.mark.parametrize(
    ("splits", "exported_indices"), [(["Test", "train", "holdout"], [1]), (["test", "dev"], [0, 1])]
)
def test_export_skips_held_out_tasks_or_warns_if_there_are_no_others(tmp_path, caplog, splits, exported_indices):
    tasks = [replace(task, split=split) for task, split in zip(TASKS, splits, strict=False)]
    export_dump(
        write_dump(tmp_path / "dump", *([make_text_episode(task, 1)] for task in tasks), tasks=tasks),
        tmp_path / "sft.jsonl",
    )
    prompts = [line["messages"][1]["content"] for line in read_records(tmp_path / "sft.jsonl")]
    assert prompts == [TASKS[index].prompt for index in exported_indices]
    assert ("Every task of" in caplog.text) == ("train" not in splits)


@pytest.mark.parametrize(
    "command", ["export dump --out bench.json", "tasks --out bench.json", "bench --policy.backend scripted --out ."]
)
def test_existing_output_file_is_replaced_only_with_overwrite(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rollout.bench.sweep.run_sweep", lambda *_: [])
    monkeypatch.setattr("rollout.bench.report.format_results", lambda _: "")
    monkeypatch.setattr(
        "rollout.bench.report.save_results", lambda _, directory: (directory / "bench.json").write_text("1\n")
    )
    write_dump(tmp_path / "dump", [make_text_episode(TASKS[0], 1)], settings=SETTINGS)
    (path := tmp_path / "bench.json").write_text("mine")
    with pytest.raises(InputError, match=r"bench\.json already exists.* --overwrite"):
        app(command.split(), exit_on_error=False)
    assert path.read_text() == "mine"
    app([*command.split(), "--overwrite"], exit_on_error=False)
    assert read_records(path)


def test_export_reads_each_shard_twice_with_best(tmp_path, monkeypatch):
    write_dump(tmp_path / "dump", [make_text_episode(TASKS[0], 1)] * 2)
    opened_names = record_opened_shards(monkeypatch)
    counts = export_dump(tmp_path / "dump", tmp_path / "sft.jsonl", best=True)
    assert (counts, opened_names) == ({"written": 1, "not the best of their task": 1}, ["part-000000.jsonl"] * 2)


def test_export_skips_a_mixture_table_that_is_only_evaluated_on(tmp_path):
    settings = SETTINGS.replace_value("env", EnvSettings(mixture=[{"label": "a"}, {"label": "b", "weight": 0}]))
    tasks = [add_label(task, label) for task, label in zip(TASKS, "ab", strict=False)]
    groups = ([make_text_episode(task, 1)] for task in tasks)
    directory = write_dump(tmp_path / "dump", *groups, settings=settings, tasks=tasks)
    assert export_dump(directory, tmp_path / "sft.jsonl") == {"written": 1, "held out": 1}
