import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from repository import ROOT
from scripted_episodes import get_contents, make_tool_completion, run_episodes

from envs.errors import RolloutError
from envs.messages import Message
from envs.settings import EnvSettings
from envs.tools import EpisodeTools
from rollout.types import StopReason

PLUGIN_SOURCE = """
import json
from envs.tools import FinalResult

def finish(reward: float | str | None = None, correct: bool | None = None) -> FinalResult:
    return FinalResult({"received": True}, reward, correct)

def get_data(value: dict | list):
    return tuple(value) if isinstance(value, list) else value

def get_column(task, name: str):
    return task.extra[name]

class Env:
    tools = [finish, get_data]
    def __init__(self, task): pass
    def reset(self): pass
    def step(self, reply): return json.loads(reply)
"""


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
    return path


@pytest.fixture
def make_coding_settings(plugin, tmp_path):
    def make_coding_settings(**columns):
        (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "Do it.", **columns}))
        tools = ["write_file", f"{plugin}:finish", f"{plugin}:get_column", f"{ROOT}/examples/tools.py:submit"]
        return {"name": "coding", "tasks": tmp_path / "tasks.jsonl", "tools": tools}

    return make_coding_settings


@pytest.fixture(params=["custom", "coding"])
def env_settings(request, plugin, make_coding_settings):
    return {"name": f"{plugin}:Env"} if request.param == "custom" else make_coding_settings()


def run_step(completion, **env_settings):
    env = EnvSettings(**env_settings)
    environment = env.spec.create_factory().make_env(env.load_tasks()[0])

    async def run_and_close():
        try:
            await environment.reset()
            return await environment.step(completion)
        finally:
            await environment.close()

    return asyncio.run(run_and_close())


@pytest.mark.parametrize("max_turns", [1, 5])
def test_first_final_result_ends_and_scores_the_episode(env_settings, max_turns):
    completion = make_tool_completion(("finish", {"reward": -0.5}), ("finish", {"reward": 1}))
    [episode] = run_episodes(completion, max_turns=max_turns, **env_settings)
    assert (episode.reward, [turn.reward for turn in episode.turns]) == (-0.5, [-0.5])
    assert episode.stop_reason == StopReason.DONE
    skipped = "Error: an earlier call ended the episode, so this call did not run"
    assert get_contents(episode, "tool") == ['{"received":true}', skipped]


@pytest.mark.parametrize(("reward", "correct", "expected_reward"), [(2, False, 2), (0.5, True, 0.5), (None, True, 1)])
def test_tool_states_success_apart_from_the_reward(env_settings, reward, correct, expected_reward):
    step = run_step(make_tool_completion(("finish", {"reward": reward, "correct": correct})), **env_settings)
    assert (step.reward, step.episode_reward, step.correct) == (expected_reward, expected_reward, correct)


def test_invalid_reward_fails_the_episode(env_settings):
    with pytest.raises(RolloutError, match="the tool finish must return a number or None as reward, got 'high'"):
        run_step(make_tool_completion(("finish", {"reward": "high"})), **env_settings)


@pytest.mark.parametrize("value", [["a", 1, True], {"observation": "a", "reward": 1, "done": True}])
def test_data_that_resembles_a_score_is_an_ordinary_result(plugin, value):
    step = run_step(make_tool_completion(("get_data", {"value": value})), name=f"{plugin}:Env")
    assert (step.done, step.reward, json.loads(step.messages[0].content)) == (False, None, value)


def test_step_may_return_correct_as_a_fourth_value(plugin):
    name = f"{plugin}:Env"
    assert run_step(Message("assistant", '["", 2, true, false]'), name=name).correct is False
    assert run_step(Message("assistant", '["", 2, true]'), name=name).correct is None
    with pytest.raises(RolloutError, match=r"Env\.step must return True, False or None as correct, got \{\}"):
        run_step(Message("assistant", '["", 2, true, {}]'), name=name)


@pytest.mark.parametrize(("path", "expected_reward"), [("done", 1), ("other", 0)])
def test_final_result_without_a_reward_runs_the_check(make_coding_settings, path, expected_reward):
    completion = make_tool_completion(("write_file", {"file_path": path, "content": ""}), ("finish", {}))
    [episode] = run_episodes(completion, **make_coding_settings(check="test -e done"))
    assert (episode.reward, len(episode.turns)) == (expected_reward, 1)


def test_coding_tool_scores_a_task_that_has_no_check(make_coding_settings):
    env_settings = make_coding_settings(gold="7", hint="odd")
    completion = make_tool_completion(("get_column", {"name": "hint"}), ("submit", {"answer": "7"}))
    [episode] = run_episodes(completion, **env_settings)
    assert (episode.reward, get_contents(episode, "tool")) == (1, ["odd", "Submitted."])
    assert list(episode.tools[-1]["function"]["parameters"]["properties"]) == ["answer"]
    assert "without calling a tool" not in get_contents(episode, "system")[0]
    [unsubmitted] = run_episodes("7", **env_settings)
    assert (unsubmitted.reward, [turn.reward for turn in unsubmitted.turns]) == (0, [0])
    env = EnvSettings(**env_settings)
    assert env.spec.create_factory().is_scored(env.load_tasks()[0])


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.sampled_from(["a", "a_2", "a.2", "a-b", "é", "x" * 64, "x" * 100]), min_size=1))
def test_tool_names_are_unique_and_valid(names):
    tools = EpisodeTools([({"type": "function", "function": {"name": name}}, None) for name in names])
    chosen_names = [schema["function"]["name"] for schema in tools.schemas]
    assert len(set(chosen_names)) == len(names)
    assert all(name.isascii() and "." not in name and len(name) <= 64 for name in chosen_names)
