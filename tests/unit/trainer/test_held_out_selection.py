"""Selection of the held-out tasks and of the best model."""

from dataclasses import replace

import pytest
import tiny

from envs.errors import InputError
from envs.support.storage import write_file
from envs.tasks import write_tasks
from rollout.run.directory import open_run
from trainer.data.partition import partition_tasks
from trainer.evaluation import is_better_evaluation
from trainer.settings import TrainSettings

TASKS = tiny.make_tasks(11)
TRAINING, HELD_OUT = TASKS[:5], [replace(task, split="Test") for task in TASKS[5:]]


def test_partition_tasks_excludes_training_tasks_from_held_out_tasks(tmp_path):
    assert partition_tasks(TrainSettings(), [*HELD_OUT, *TRAINING])[:2] == (TRAINING, HELD_OUT)
    settings = TrainSettings(eval={"tasks": tmp_path / "test.jsonl"})
    write_tasks(
        [replace(TRAINING[0], task_id="copy", prompt="Question  0?", gold="5"), TASKS[6]], settings.eval.tasks[0]
    )
    assert partition_tasks(settings, [*TRAINING, HELD_OUT[0]])[:2] == (TRAINING, [TASKS[6]])
    write_tasks(TRAINING[:2], settings.eval.tasks[0])
    with pytest.raises(InputError, match=r"test\.jsonl: every held-out task is a training task"):
        partition_tasks(settings, TRAINING)


def test_partition_tasks_prefers_validation_split_to_test_split(tmp_path):
    validation = replace(TASKS[5], split="dev")
    assert partition_tasks(TrainSettings(), [*TRAINING, validation, *HELD_OUT[1:]])[:2] == (TRAINING, [validation])
    settings = TrainSettings(eval={"tasks": tmp_path / "held_out.jsonl"})
    write_tasks([validation, *HELD_OUT[1:]], settings.eval.tasks[0])
    assert partition_tasks(settings, TRAINING)[:2] == (TRAINING, [validation])


@pytest.mark.parametrize(
    ("new", "old", "expected"),
    [
        ({"reward": 0.5, "failed_episodes": 4}, {"reward": 0.1, "failed_episodes": 4}, True),
        ({"reward": 0.5, "failed_episodes": 4}, {"reward": 0.1}, False),
        ({"reward": 0.1}, {"reward": 0.1}, False),
        ({"reward": -5, "reward_low": -6}, {"reward": 0, "gave_up": 1}, True),
        ({"reward": 0, "gave_up": 1}, {"reward": -5, "reward_low": -6}, False),
    ],
)
def test_is_better_does_not_favor_failed_or_abandoned_episodes(new, old, expected):
    defaults = {"reward_low": None, "failed_episodes": 0}
    assert is_better_evaluation(defaults | new, defaults | old) == expected


def test_changing_settings_before_first_step_rolls_back_evaluations(tmp_path):
    with open_run(tmp_path, "train", TrainSettings(), TASKS):
        for name in ("eval.jsonl", "eval/step-000000/eval.json", "best/score.json", "tokenizer.json"):
            write_file(tmp_path / name, b"{}")
    with open_run(tmp_path, "train", TrainSettings(policy={"model": "another"}), TASKS):
        assert {path.name for path in tmp_path.glob("[!.]*")} == {"run.json", "rolled_back"}
