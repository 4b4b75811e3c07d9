"""Which edits of reward functions and of their inputs `open_run` accepts on resume."""

import json

import pytest

from envs.errors import InputError
from envs.support.storage import write_file
from rollout.run.directory import open_run
from rollout.settings import RolloutSettings

ROW = {"question": "Capital of the USA?", "golden_answers": ["Washington", "DC"], "level": 1}
EDIT_ERROR = "alternative answers or the columns for reward functions were edited in 1 task"


def read_level(reply, task):
    return task.extra["level"]


def open_collection(directory, **env):
    settings = RolloutSettings(env=env)
    with open_run(directory, "collect", settings, settings.env.load_tasks()):
        write_file(directory / "data/part-000000.jsonl", b"")


@pytest.mark.parametrize(
    ("edit", "env"),
    [
        ({"golden_answers": ["Washington", "Seattle"]}, {}),
        ({"golden_answers": ["Washington"]}, {}),
        ({"level": 2}, {"rewards": [read_level]}),
    ],
)
def test_edited_reward_input_is_rejected_unless_episodes_failed(tmp_path, edit, env):
    open_collection(tmp_path, tasks=[ROW], **env)
    with pytest.raises(InputError, match=EDIT_ERROR):
        open_collection(tmp_path, tasks=[ROW | edit], **env)
    (tmp_path / "failures.jsonl").write_text("{}\n")
    open_collection(tmp_path, tasks=[ROW | edit], **env)


@pytest.mark.parametrize(("edit", "rewards"), [({"level": 2}, ["length"]), ({"note": None}, [read_level])])
def test_added_task_and_edit_that_no_function_reads_are_accepted(tmp_path, edit, rewards):
    open_collection(tmp_path, tasks=[ROW], rewards=rewards)
    open_collection(tmp_path, tasks=[ROW | {"question": "Another?"}, ROW | edit], rewards=rewards)
    assert len(json.loads((tmp_path / "run.json").read_text())["tasks"]) == 2


def test_manifest_without_reward_inputs_resumes_and_gains_them(tmp_path):
    open_collection(tmp_path, tasks=[ROW])
    manifest = json.loads((path := tmp_path / "run.json").read_text())
    expected = manifest.pop("reward_inputs")
    path.write_text(json.dumps(manifest))
    open_collection(tmp_path, tasks=[ROW])
    assert json.loads(path.read_text())["reward_inputs"] == expected != {}


def test_only_the_source_of_a_lambda_counts_and_not_the_rest_of_its_line(tmp_path):
    open_collection(tmp_path, tasks=[ROW], rewards=[lambda reply: 1], workers=1)
    open_collection(tmp_path, tasks=[ROW], rewards=[lambda reply: 1], workers=2)
    with pytest.raises(InputError, match="lambda was edited"):
        open_collection(tmp_path, tasks=[ROW], rewards=[lambda reply: 2], workers=2)


def test_tables_with_callables_may_be_added_and_reordered(tmp_path):
    first = {"label": "a", "tasks": [ROW], "rewards": [lambda reply: 1]}
    second = {"label": "b", "tasks": [ROW], "rewards": [lambda reply: 2]}
    open_collection(tmp_path, mixture=[first], grader=read_level)
    open_collection(tmp_path, mixture=[second, first], grader=read_level)
    with pytest.raises(InputError, match="lambda of a was edited"):
        open_collection(tmp_path, mixture=[second, second | {"label": "a"}], grader=read_level)
