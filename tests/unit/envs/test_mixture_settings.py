import json
from contextlib import closing

import pytest
import tiny
from pydantic import ValidationError

from envs.errors import InputError
from envs.settings import EnvSettings
from rollout.bench.sweep import run_sweep
from rollout.collect import TaskSpool
from rollout.evaluation.task_selection import exclude_mixture_training_tasks, select_eval_tasks
from rollout.preflight import build_episode_runner
from rollout.run.directory import open_run
from rollout.settings import RolloutSettings
from rollout_cli.config import load_settings
from trainer.data.partition import partition_tasks
from trainer.settings import TrainSettings

GUESS = "examples/guess.py:Guess"


def make_rows(*names, split="train"):
    return [{"id": name, "prompt": f"What is {name}?", "gold": "1", "split": split} for name in names]


def make_settings(*tables, **env):
    return TrainSettings(env={"mixture": list(tables), **env})


def list_ids(tasks):
    return [task.task_id for task in tasks]


def test_table_inherits_only_the_settings_that_its_environment_reads():
    tables = {"label": "a"}, {"label": "b", "name": GUESS, "attempts": 5}
    first, second = make_settings(*tables, attempts=2, max_turns=7, reply="text").env.components.values()
    assert (first.attempts, first.max_turns, first.spec.settings.reply) == (2, 30, "text")
    assert (second.attempts, second.max_turns, second.spec.settings.reply) == (5, 7, "auto")


def test_flag_overrides_the_value_that_a_table_inherits_from_the_file(tmp_path):
    (path := tmp_path / "run.toml").write_text('[env]\nattempts = 2\n[[env.mixture]]\nLabel = "a"\n')
    settings = load_settings(TrainSettings, path, RolloutSettings(env={"attempts": 4}))
    assert TrainSettings.model_validate(settings.model_dump(mode="json")).env.components["a"].attempts == 4


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"mixture": [{"label": "a"}, {"label": "a"}]}, "needs its own label, but 2 have 'a'"),
        ({"mixture": [{"label": "a/b"}]}, "1 to 64 letters"),
        ({"mixture": [{"label": "a", "weight": -1}]}, "greater than or equal to 0"),
        ({"mixture": [{"label": "a", "workers": 2}]}, "env.workers applies to the whole run"),
        ({"mixture": [{"label": "a"}], "tasks": "t.csv"}, "env.tasks cannot be set beside env.mixture"),
    ],
)
def test_invalid_mixture_is_rejected_with_its_cause(env, expected):
    with pytest.raises(ValidationError, match=expected):
        EnvSettings(**env)


def test_error_in_a_settings_file_names_the_line_of_its_table(tmp_path):
    (path := tmp_path / "run.toml").write_text('[[env.mixture]]\nlabel = "a"\n[[env.mixture]]\nlabel = "b"\nwieght = 2')
    with pytest.raises(InputError, match=r"run.toml:5: there is no setting env.mixture.1.wieght. Did you mean weight"):
        load_settings(TrainSettings, path)


def test_flag_that_conflicts_with_the_file_is_an_input_error(tmp_path):
    (path := tmp_path / "run.toml").write_text('[[env.mixture]]\nlabel = "a"\n')
    with pytest.raises(InputError, match=r"env\.tasks cannot be set beside env\.mixture"):
        load_settings(TrainSettings, path, RolloutSettings(env={"tasks": "tasks.csv"}))


def test_setting_that_no_table_reads_is_rejected():
    with pytest.raises(InputError, match=r"env\.grader is set, but no environment of env\.mixture reads it"):
        make_settings({"label": "a", "name": GUESS}, grader="mine.py:grade").env.load_tasks()


def test_error_in_a_table_names_its_label():
    with pytest.raises(InputError, match=r"env\.mixture: b: missing\.csv"):
        make_settings({"label": "a"}, {"label": "b", "tasks": "missing.csv"}).env.load_tasks()


def test_each_label_has_its_own_held_out_tasks_and_none_that_any_label_trains_on():
    settings = make_settings(
        {"label": "split", "tasks": make_rows("a") + make_rows("b", "c", split="test")},
        {"label": "file", "tasks": make_rows("c"), "eval_tasks": make_rows("a", "d")},
        {"label": "unsampled", "tasks": make_rows("a", "e"), "weight": 0},
    )
    training, held_out, _ = partition_tasks(settings, settings.env.load_tasks())
    assert (list_ids(training), list_ids(held_out)) == (["split/a", "file/c"], ["split/b", "file/d", "unsampled/e"])

    components = settings.env.components.values()
    scored = [task for env in components for task in select_eval_tasks(env, env.eval_tasks, ())[1]]
    assert exclude_mixture_training_tasks(settings.env, scored) == held_out


def test_eval_tasks_and_zero_weights_are_rejected_in_a_mixture():
    settings = TrainSettings(env={"mixture": [{"label": "a", "weight": 0}]}, eval={"tasks": "tasks.jsonl"})
    with pytest.raises(InputError, match="every weight is 0"):
        settings.check_trainable()
    with pytest.raises(InputError, match="every weight is 0"):
        run_sweep(settings, episodes=1, repeats=1)
    with pytest.raises(InputError, match="set eval_tasks in each"):
        partition_tasks(settings, settings.env.load_tasks())


def test_each_environment_gets_its_own_token_limit(tiny_model):
    env = {"mixture": [{"label": "json", "tasks": tiny.make_tasks(1), "reply": "json"}, {"label": "g", "name": GUESS}]}
    settings = TrainSettings(env=env, policy={"model": tiny_model, "backend": "scripted"})
    with closing(TaskSpool(settings.env.stream_tasks())) as tasks:
        runner = build_episode_runner(settings, tasks)
    assert [runner.get_component(label).max_tokens for label in ("json", "g")] == [24, 1024]


def test_resume_accepts_new_weights_and_tables_but_no_changed_table(tmp_path):
    def open_mixture(*tables):
        settings = make_settings(*tables)
        with open_run(tmp_path, "train", settings, settings.env.load_tasks()):
            (tmp_path / "checkpoints/step-000001").mkdir(parents=True, exist_ok=True)

    first, second = ({"label": label, "tasks": make_rows("t")} for label in "ab")
    open_mixture(first)
    open_mixture(second, first | {"weight": 3})
    with pytest.raises(InputError, match=r"env\.mixture\.a\.attempts was 3, and is now 1"):
        open_mixture(first | {"attempts": 1}, second)
    with pytest.raises(InputError, match="task b/t was removed"):
        open_mixture(first)


def test_secret_in_a_table_is_not_stored(tmp_path):
    settings = make_settings({"label": "a", "name": "openenv", "command": "API_KEY=hunter2 serve {port}"})
    with open_run(tmp_path, "train", settings, []):
        [table] = json.loads((tmp_path / "run.json").read_text())["settings"]["env"]["mixture"]
    assert table["command"] == "API_KEY=<redacted> serve {port}"


@pytest.mark.parametrize("setting", ["tasks", "eval_tasks"])
@pytest.mark.parametrize("start", [lambda settings: settings.env.load_tasks(), build_episode_runner])
def test_agent_may_not_be_granted_the_tasks_of_another_table(tmp_path, start, setting):
    """`serve` and `eval` load each table separately, so only `build_episode_runner` sees the whole mixture."""
    (path := tmp_path / "tasks.csv").write_text("prompt,gold\nWhat is 1?,1\n")
    agent = {"label": "agent", "name": "agent", "command": "cat", "allow": [str(tmp_path)]}
    with pytest.raises(InputError, match="agent: The agent could read the tasks"):
        start(make_settings(agent, {"label": "other", setting: path}))
