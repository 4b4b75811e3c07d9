import asyncio
import json
import pickle
import sys
from dataclasses import replace

import pytest
from mock_openenv_server import (
    DISCONNECT,
    FINAL_ACTION,
    echo_action,
    make_action,
    make_error,
    make_observation,
    run_mock_server,
)
from processes import ROLLOUT, wait_until
from pydantic import ValidationError
from scripted_episodes import (
    create_runner,
    get_contents,
    make_tool_completion,
    run_episodes,
    run_task,
    script_completions,
)

from envs.errors import EpisodeError, InputError, RolloutError
from envs.openenv import connection_pool, discovery
from envs.settings import EnvSettings
from envs.tasks import Task, write_tasks
from rollout.evaluation.task_selection import select_eval_tasks
from rollout.types import GroupSpec, StopReason, is_abandoned


@pytest.mark.parametrize(("reduction", "reward"), [("last", -1), ("sum", 2), ("max", 2)])
def test_episode_has_schema_in_system_prompt_and_reduces_step_rewards(reduction, reward):
    completions = make_action(True), "prose", "{}", make_action(2), make_action(-1), make_action(None, done=True)
    with run_mock_server() as server:
        [episode] = run_episodes(*completions, reward=reduction, **server.settings)
    assert get_contents(episode, "system")[0].endswith('{"properties": {"title": {"type": "string"}}}')
    prefixes = [content[:15] for content in get_contents(episode)[:4]]
    assert prefixes == ["Problem 0", "Next.", "Invalid action.", "Invalid action."]
    assert [(turn.reward, turn.valid) for turn in episode.turns[:4]] == [(1, 1), (None, 0), (None, 0), (2, 1)]
    assert (episode.reward, episode.stop_reason) == (reward, StopReason.DONE)


@pytest.mark.parametrize(("completion", "turn_count"), [("[1]", 3), ("{}", 3), (make_action(None), 5)])
def test_episode_ends_at_invalid_streak_or_turn_limit(completion, turn_count):
    with run_mock_server() as server:
        [episode] = run_episodes(completion, max_turns=5, **server.settings)
    assert (len(episode.turns), episode.reward, episode.stop_reason) == (turn_count, 0, StopReason.MAX_TURNS)


def test_pool_uses_connection_that_opens_slower_than_its_time_slice(monkeypatch):
    monkeypatch.setattr(connection_pool, "_TIME_SLICE_SECONDS", 0)
    with run_mock_server(capacity=1) as server:
        assert len(run_episodes(FINAL_ACTION, group_size=3, delay=0.1, workers=2, **server.settings)) == 3


def test_pool_queues_episodes_beyond_timeout_and_reuses_connections():
    with run_mock_server(capacity=1) as server:
        runner, tasks = create_runner(**server.settings)
        initial_count = server.accepted_count
        # The last episodes queue for longer than the timeout of one call.
        episodes = run_task(replace(runner, timeout=2), tasks[0], FINAL_ACTION, group_size=40, delay=0.06)
        assert [episode.reward for episode in episodes] == [1] * 40
        assert server.accepted_count - initial_count <= 2


def test_pools_share_one_slot_and_cancelled_episodes_release_it(monkeypatch):
    monkeypatch.setattr(connection_pool, "_TIME_SLICE_SECONDS", 0.05)

    async def run_competing_groups(runner, task):
        other_runner = pickle.loads(pickle.dumps(runner))
        long_group = asyncio.create_task(
            runner.run_group(GroupSpec("a", task, 5000), script_completions(FINAL_ACTION, delay=0.02))
        )
        await asyncio.sleep(0.1)
        await other_runner.run_group(GroupSpec("b", task, 2), script_completions(FINAL_ACTION))
        assert long_group.cancel()
        await other_runner.run_group(GroupSpec("c", task, 2), script_completions(FINAL_ACTION))
        await asyncio.to_thread(wait_until, lambda: server.open_count == 0)

    with run_mock_server(capacity=1) as server:
        runner, tasks = create_runner(workers=2, **server.settings)
        asyncio.run(run_competing_groups(runner, tasks[0]))


def test_pool_distributes_episodes_and_tolerates_one_failed_server():
    with run_mock_server(capacity=1) as first, run_mock_server(capacity=1) as second:
        runner, tasks = create_runner(name="openenv", url=f"{first.url}/ws, ws{second.url[4:]}/")
        second.handle_step = lambda _: setattr(second, "capacity", 0) or DISCONNECT
        initial_count = len(second.reset_arguments)
        episodes = run_task(runner, tasks[0], FINAL_ACTION, group_size=20, delay=0.01)
    assert len(second.reset_arguments) == initial_count + 1
    assert [episode.reward for episode in episodes] == [1] * 20


def test_disconnect_restarts_episode_a_bounded_number_of_times():
    with run_mock_server() as server:
        runner, tasks = create_runner(reward="sum", **server.settings)
        disconnect_schedule = [True, False] * 4
        server.handle_step = lambda action: (
            DISCONNECT if disconnect_schedule and disconnect_schedule.pop() else echo_action(action)
        )
        actions = make_action(1), FINAL_ACTION
        [episode] = run_task(pickle.loads(pickle.dumps(runner)), tasks[0], *actions)
        assert (episode.reward, len(episode.turns), disconnect_schedule) == (2, 2, [])
        server.handle_step = lambda _: DISCONNECT
        with pytest.raises(EpisodeError, match="lost an episode's state 5 times"):
            run_task(runner, tasks[0], *actions)


def test_unreachable_server_fails_episodes_and_discovery(monkeypatch):
    monkeypatch.setattr(connection_pool, "UNREACHABLE_TIMEOUT_SECONDS", 0.2)
    with run_mock_server() as server:
        runner, tasks = create_runner(**server.settings)
    with pytest.raises(EpisodeError, match="is unreachable"):
        run_task(runner, tasks[0], "", group_size=3)
    with pytest.raises(InputError, match=r"env\.url: .* is unreachable"):
        create_runner(**server.settings)


@pytest.mark.parametrize(("constant_reset_count", "error_class"), [(0, InputError), (2, EpisodeError)])
def test_nondeterministic_reset_is_rejected_unless_group_size_is_one(constant_reset_count, error_class):
    def handle_reset(_):
        return make_observation(text=str(max(constant_reset_count, len(server.reset_arguments))))

    with run_mock_server(handle_reset=handle_reset) as server:
        with pytest.raises(error_class, match="must share their problem"):
            run_episodes(FINAL_ACTION, group_size=2, **server.settings)
        assert run_episodes(FINAL_ACTION, group_size=1, **server.settings)[0].reward == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [("t.jsonl", '{"id": "a", "seed": 7, "level": "x", "gold": 1}'), ("t.csv", "Mine\n\nID;Seed;level;n\na;7;x;\n")],
)
def test_task_file_columns_become_reset_arguments(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with run_mock_server() as server:
        run_episodes(FINAL_ACTION, tasks=tmp_path / name, **server.settings)
    assert server.reset_arguments[-1] == {"task_id": "a", "seed": 7, "level": "x"}


def test_prepare_task_sends_labels_and_derives_distinct_seeds(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"level": 1, "difficulty": "hard", "split": "test"}\n{"level": 2}')
    with run_mock_server(
        handle_reset=lambda _: make_observation(text="Same", game_id=len(server.reset_arguments))
    ) as server:
        first, second = (task.extra for task in create_runner(tasks=tmp_path / "t.jsonl", **server.settings)[1])
    assert first.pop("seed") != second.pop("seed")
    assert (first, second) == ({"level": 1, "difficulty": "hard", "split": "test"}, {"level": 2})


def test_tools_are_listed_and_called_until_episode_ends():
    def handle_step(action):
        if action["type"] == "list_tools":
            return make_observation(tools=[{"name": "go", "description": "Goes.", "input_schema": {"type": "object"}}])
        return make_observation(**action["arguments"], result={"content": [{"type": "text", "text": "went"}]})

    first_calls = make_tool_completion(("go", {"reward": 1}), ("stay", {}), ("go", {"error": {"message": "stuck"}}))
    last_calls = make_tool_completion(("go", {"reward": 2, "done": True}), ("go", {}))
    with run_mock_server(handle_step) as server:
        [episode] = run_episodes(first_calls, last_calls, reward="sum", **server.settings)
        [abandoned] = run_episodes("I give up", **server.settings)
        [unrewarded] = run_episodes(make_tool_completion(("go", {})), "Done", **server.settings)
    assert abandoned.stop_reason == unrewarded.stop_reason == StopReason.DONE
    for turns, expected in ((abandoned.turns, True), (unrewarded.turns, False)):
        rewards, valid = zip(*((turn.reward, turn.valid) for turn in turns), strict=True)
        assert is_abandoned(StopReason.DONE, rewards, valid) == expected
    assert episode.tools[0]["function"] == {"name": "go", "description": "Goes.", "parameters": {"type": "object"}}
    assert [result[:18] for result in get_contents(episode, "tool")] == [
        *("went", "Error: there is no", "Error: stuck"),
        *("went", "Error: the episode"),
    ]
    assert episode.reward == 3


def test_env_command_starts_quant_desk_server_and_lists_its_tasks():
    local_tasks = {task.task_id: task for task in EnvSettings().load_tasks()}
    runner, tasks = create_runner(name="openenv", command=f"{ROLLOUT} serve-env --port {{port}}")
    assert [(task.task_id, task.domain) for task in tasks] == [
        (task.task_id, task.domain) for task in local_tasks.values()
    ]
    task = local_tasks[tasks[5].task_id]
    actions = [json.dumps({"answer": answer}) for answer in (1, "none", task.gold)]
    [episode] = run_task(runner, tasks[5], *actions)
    assert task.prompt in get_contents(episode)[0]
    assert [turn.reward for turn in episode.turns] == [None, 0, 1]


def test_discovery_warns_when_first_reset_hangs(monkeypatch, caplog):
    monkeypatch.setattr(discovery, "SLOW_CALL_SECONDS", 0.05)
    with run_mock_server(
        handle_reset=lambda data: wait_until(lambda: caplog.text) and make_observation(text=str(data))
    ) as server:
        create_runner(**server.settings)
    assert f"{server.url} has not completed the startup resets and queries after 0.05 s" in caplog.text


@pytest.mark.parametrize(
    ("preferred_splits", "expected_split"), [(["train"], "easy"), (["test", "train"], "test_hard")]
)
def test_list_tasks_falls_back_to_split_with_same_held_out_status(preferred_splits, expected_split, monkeypatch):
    responses = {"list_environments": ["e"], "e/splits": [{"name": "test_hard"}, {"name": "easy"}]}

    async def fetch_json(url, path, body=None):
        return responses.get(path, {"tasks": [{}]})

    monkeypatch.setattr(discovery, "_fetch_json", fetch_json)
    with run_mock_server() as server:
        [task] = discovery.list_tasks(EnvSettings(name="openenv", url=server.url, timeout=60), preferred_splits)
    assert task.split == expected_split


def test_evaluation_selects_held_out_split_of_server(tmp_path):
    rows = [Task(task_id=split, prompt=split, gold="1", split=split) for split in ("train", "dev", "test")]
    write_tasks(rows, tmp_path / "t.jsonl")
    env = EnvSettings(name="openenv", command=f"{ROLLOUT} serve-env --env.tasks {tmp_path}/t.jsonl --port {{port}}")
    assert [task.task_id for task in select_eval_tasks(env, None, ())[1]] == ["test"]


def test_invalid_settings_and_failing_servers_raise_specific_errors():
    with pytest.raises(InputError, match=r"status 1 before it responded:\nno {2}luck"):
        create_runner(name="openenv", command=f"{sys.executable} -c 'exit(\"no  luck\")' {{port}}")
    with run_mock_server(handle_reset=lambda _: make_error("EXECUTION_ERROR", "no such seed")) as server:
        with pytest.raises(RolloutError, match=r"rejected the reset arguments .*no such seed"):
            create_runner(**server.settings)
        with pytest.raises(InputError, match=r"Add --env.name openenv"):
            create_runner(url=server.url)
    with pytest.raises(InputError, match=r"either env.url or env.command"):
        create_runner(name="OpenEnv")
    with pytest.raises(InputError, match=r"env.command must contain \{port\}"):
        create_runner(name="openenv", command="serve")
    for name, value in ("url", "localhost:1"), ("url", "http://a:b@localhost"), ("name", "my.py"):
        with pytest.raises(ValidationError, match=f"env.{name} (must|is stored)"):
            EnvSettings(**{name: value})
