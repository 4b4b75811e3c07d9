import asyncio
import json
import pickle
import textwrap

import pytest
from repository import ROOT
from sample_episodes import write_dump
from scripted_episodes import (
    create_runner,
    get_contents,
    make_tool_completion,
    run_episodes,
    run_task,
)

from envs.errors import InputError, RolloutError
from envs.messages import Message
from rollout.dump.reader import read_rows

GUESS = f"{ROOT}/examples/guess.py:Guess"


@pytest.fixture
def write_plugin(tmp_path):
    def write_plugin(source, name="Env", file_name="plugin.py"):
        (tmp_path / file_name).write_text(textwrap.dedent(source))
        return f"{tmp_path / file_name}:{name}"

    return write_plugin


def make_class_source(step_body):
    return (
        f"class Env:\n def __init__(self, task): pass\n def reset(self): pass\n def step(self, reply):\n  {step_body}"
    )


def test_numpy_scalars_are_stored_as_plain_json(write_plugin, tmp_path):
    [episode] = run_episodes(
        "a", name=write_plugin(make_class_source("import numpy; return '', numpy.float32(0.5), numpy.True_"))
    )
    [row] = read_rows(write_dump(tmp_path / "dump", [episode]))
    stored = [row["metadata"][name] for name in ("reward", "step_rewards", "valid", "completed")]
    assert json.dumps(stored) == "[0.5, [0.5], [true], true]"


def test_blocking_code_runs_concurrently_on_one_thread_per_episode(write_plugin):
    """Use a barrier that needs all 50 episodes in a call at once, and SQLite, which rejects a second thread."""
    source = """
        import sqlite3, threading, numpy
        barrier = threading.Barrier(50, timeout=60)
        class Env:
            def __init__(self, task):
                self.db = sqlite3.connect(":memory:")
            def reset(self):
                barrier.wait()
                return {"n": numpy.int64(1)}
            def step(self, reply):
                barrier.wait()
                return None, numpy.float32(self.db.execute("select 0.5").fetchone()[0]), numpy.True_
            def close(self):
                self.db.close()
        def grade(reply, task):
            return barrier.wait() >= 0
    """
    episodes = run_episodes("a", group_size=50, name=write_plugin(source))
    assert {(get_contents(episode)[0], episode.reward, type(episode.reward)) for episode in episodes} == {
        ('{"n":1}', 0.5, float)
    }
    assert [episode.reward for episode in run_episodes("a", group_size=50, grader=write_plugin(source, "grade"))] == [
        1
    ] * 50


def test_pickled_environment_runs_async_methods_and_tools_without_its_file(write_plugin, tmp_path):
    write_plugin("FACTOR = 2", file_name="sibling_module.py")
    source = '''
        from sibling_module import FACTOR
        class Env:
            def __init__(self, task):
                self.n, self.tools = int(task.extra["n"]), [self.times]
            def times(self, by: int):
                """Multiplies."""
                return self.n * FACTOR // by
            async def reset(self):
                return "Ready."
            async def step(self, reply):
                return "", reply == "6", True
    '''
    (tmp_path / "t.csv").write_text("question,n\nWhat is it?,3\n")
    runner, [task] = create_runner(name=write_plugin(source), tasks=tmp_path / "t.csv")
    (tmp_path / "plugin.py").unlink()
    tool_calls = make_tool_completion(("times", {"by": 1}), ("times", {"by": 0}), ("times", {}))
    [episode] = run_task(pickle.loads(pickle.dumps(runner)), task, tool_calls, "6")
    assert get_contents(episode) == ["What is it?\n\nReady."]
    assert [result[:12] for result in get_contents(episode, "tool")] == ["6", "Error: ZeroD", "Error: wrong"]
    assert (episode.tools[0]["function"]["name"], episode.reward) == ("times", 1)


TOOL_SOURCE = '''
    import urllib.error
    class Env:
        def __init__(self, task):
            self.tools = [self.look_up]
        def look_up(self):
            """Raises."""
            try:
                raise ConnectionRefusedError(111, "Connection refused")
            except OSError:
                raise ERROR
        def reset(self):
            return "Ready."
        def step(self, reply):
            return "", 1, True
'''


@pytest.mark.parametrize(
    "error",
    [
        "OSError(28, 'No space left on device')",
        "MemoryError()",
        "urllib.error.URLError('refused')",
        "urllib.error.HTTPError('u', 401, 'Unauthorized', {}, None)",
    ],
)
def test_outage_in_tool_fails_episode(write_plugin, error):
    with pytest.raises(RolloutError, match="the tool look_up failed"):
        run_episodes(
            make_tool_completion(("look_up", {})), "done", name=write_plugin(TOOL_SOURCE.replace("ERROR", error))
        )


@pytest.mark.parametrize(
    "error", ["ValueError('bad host')", "FileNotFoundError(2, 'no')", "urllib.error.HTTPError('u', 404, '', {}, None)"]
)
def test_tool_error_that_arguments_can_cause_is_shown_to_model(write_plugin, error):
    [episode] = run_episodes(
        make_tool_completion(("look_up", {})), "done", name=write_plugin(TOOL_SOURCE.replace("ERROR", error))
    )
    assert (get_contents(episode, "tool")[0][:7], episode.reward) == ("Error: ", 1)


@pytest.mark.parametrize("truncated", [False, True])
def test_step_with_truncated_parameter_receives_truncation_flag(write_plugin, truncated):
    source = TOOL_SOURCE.replace("reply):", "reply, truncated):").replace('"", 1,', '"", not truncated,')
    runner, [task, *_] = create_runner(name=write_plugin(source))

    async def run_step(env):
        await env.reset()
        return await env.step(Message("assistant", "Answer: 1"), truncated)

    assert asyncio.run(run_step(runner.make_env(task))).reward == (0 if truncated else 1)


def test_task_file_row_with_only_an_id_is_rejected(tmp_path):
    (tmp_path / "t.csv").write_text("id,seed\na,1\nTotal,\n")
    with pytest.raises(InputError, match=r"t\.csv:3 has only an id"):
        create_runner(name=GUESS, tasks=tmp_path / "t.csv")


def test_custom_grader_scores_full_completions_of_tasks_without_gold(write_plugin, tmp_path):
    (tmp_path / "t.jsonl").write_text('{"prompt": "Write.", "words": 2}')
    grader = write_plugin("def grade(reply, task): return 1 - abs(len(reply.split()) - task.extra['words'])", "grade")
    env = {"grader": grader, "tasks": tmp_path / "t.jsonl"}
    [episode] = run_episodes("<think>a b", "a", "a b", **env)
    assert ([turn.reward for turn in episode.turns], episode.reward, get_contents(episode, "system")) == (
        [-1, 0, 1],
        1,
        [],
    )
    assert run_episodes("a b c d e", **env)[0].reward == -2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = (", r"env\.name: .*SyntaxError.*line 1"),
        ("\nimport missing_module", r"plugin\.py:2: ModuleNotFoundError"),
        ("", "has no Env"),
        ("class Env: pass", r"reset\(\) and step\(reply\)"),
        ("class Env:\n reset = step = print", r"callable as Env\(task\)"),
    ],
)
def test_invalid_environment_file_is_rejected_at_startup(source, message, write_plugin):
    with pytest.raises(InputError, match=message):
        create_runner(name=write_plugin(source))


@pytest.mark.parametrize(
    ("step_body", "message"),
    [
        ("return 1 / 0", r"plugin\.py:5: ZeroDivisionError"),
        ("raise SystemExit(3)", r"plugin\.py:5: SystemExit"),
        ("return next(iter(()))", r"plugin\.py:5: RuntimeError: StopIteration"),
        ("import asyncio; raise asyncio.CancelledError", r"plugin\.py:5: .*cancelled"),
        ("return 'a', 1", r"must return \(observation, reward, done\)"),
        ("return 1, 'a', True", r"must return \(observation, reward, done\)"),
        ("return 'a', float('nan'), True", "a reward of nan"),
    ],
)
def test_error_in_step_fails_episode_with_no_reward(step_body, message, write_plugin):
    with pytest.raises((RolloutError, ValueError), match=message):
        run_episodes("a", name=write_plugin(make_class_source(step_body)), timeout=5)


def test_failing_close_keeps_episode_and_hung_step_times_out(write_plugin):
    [episode] = run_episodes("a", name=write_plugin(make_class_source("return '', 1, True\n def close(self): 1 / 0")))
    assert episode.reward == 1
    runner, tasks = create_runner(name=write_plugin(make_class_source("import time; time.sleep(0.5)")), timeout=0.05)
    with pytest.raises(RolloutError, match="did not return within") as exception_info:
        run_task(runner, tasks[0], "a")
    assert str(exception_info.getrepr(chain=True)).count("did not return within env.timeout (0.05 s)") == 1
