"""Tasks from Python: lists and datasets."""

import json
import pickle
from pathlib import Path

import datasets
import numpy as np
import pytest

from envs.errors import InputError
from envs.settings import EnvSettings
from envs.tasks import Task
from rollout.evaluation.task_selection import select_eval_tasks
from rollout.run.manifest import build_manifest
from rollout.run.resume import find_incompatible_changes
from trainer.data.partition import partition_tasks
from trainer.settings import TrainSettings

ROWS = [{"Question": f"What is {number} + 1?", "solution": f"So \\boxed{{{number + 1}}}."} for number in range(3)]


@pytest.mark.parametrize(
    "convert_rows",
    [
        list,
        tuple,
        datasets.Dataset.from_list,
        lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
        lambda rows: [datasets.Dataset.from_list(rows[:1]), datasets.Dataset.from_list(rows[1:])],
        lambda rows: [Task(task_id="", prompt=row["Question"], gold=row["solution"]) for row in rows],
        lambda rows: [row | {"solution": np.array([row["solution"]])} for row in rows],
    ],
)
def test_tasks_in_memory_equal_those_of_a_file(tmp_path, convert_rows):
    (tmp_path / "in.json").write_text(json.dumps(ROWS))
    tasks = EnvSettings(tasks=convert_rows(ROWS)).load_tasks()
    assert tasks == EnvSettings(tasks=tmp_path / "in.json").load_tasks()
    assert all(task.is_free_text for task in tasks)


def test_dataset_transform_is_applied():
    dataset = datasets.Dataset.from_list(ROWS).with_transform(lambda batch: {"prompt": batch["solution"]})
    assert EnvSettings(tasks=dataset).load_tasks()[0].prompt == ROWS[0]["solution"]


@pytest.mark.parametrize("prompts", [["What is 6/3?"], ["2+2"], ["你好。"], ["Write a poem", "Summarize notes.txt"]])
def test_strings_that_are_not_paths_are_prompts(prompts):
    assert [task.prompt for task in EnvSettings(tasks=prompts).load_tasks()] == prompts


@pytest.mark.parametrize("paths", [["my tasks.csv"], ["my data/shards", "missing"], ["owner/name:main"], ["~/a (1)"]])
def test_mistyped_path_is_not_a_prompt(paths):
    assert EnvSettings(tasks=paths).tasks == list(map(Path, paths))


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([*ROWS, {"solution": "1"}], "<list>: item 4: no prompt"),
        ([{"prompt": "Go.", "state": object()}], "<list>: item 1: .* unsupported type object"),
        (datasets.Dataset.from_dict({"prompt": []}), "<Dataset>: contains no tasks"),
    ],
)
def test_invalid_item_is_reported_with_its_number(tasks, message):
    with pytest.raises(InputError, match=message):
        EnvSettings(tasks=tasks).load_tasks()


def test_settings_keep_tasks_when_copied_but_not_when_serialized():
    settings = TrainSettings(env={"tasks": ROWS}, eval={"tasks": datasets.Dataset.from_list(ROWS)})
    for copy in (settings.model_copy(deep=True), TrainSettings.model_validate(settings.model_dump())):
        assert len(copy.env.load_tasks()) == len(copy.env.load_tasks(copy.eval.tasks)) == len(ROWS)
    assert settings.model_dump(mode="json")["eval"]["tasks"] == ["<Dataset>"]
    assert b"What is" not in pickle.dumps(settings) + repr(settings).encode()
    with pytest.raises(InputError, match="not pickled"):
        pickle.loads(pickle.dumps(settings)).env.load_tasks()


def test_held_out_tasks_in_memory_exclude_training_tasks():
    settings = TrainSettings(env={"tasks": ROWS[:2]}, eval={"tasks": ROWS[1:]})
    held_out = partition_tasks(settings, settings.env.load_tasks())[1]
    assert [task.gold for task in held_out] == ["3"]
    assert select_eval_tasks(settings.env, ROWS[1:], ())[1] == held_out


def test_resume_accepts_equal_tasks_and_rejects_edited_ones(tmp_path):
    stored, equal, edited = (
        build_manifest("collect", "id", settings := TrainSettings(env={"tasks": tasks}), settings.env.load_tasks(), 0)
        for tasks in (ROWS, datasets.Dataset.from_list(ROWS), ROWS[1:])
    )
    assert not find_incompatible_changes(tmp_path, stored, equal, TrainSettings)
    assert "removed or edited" in find_incompatible_changes(tmp_path, stored, edited, TrainSettings)[0]
