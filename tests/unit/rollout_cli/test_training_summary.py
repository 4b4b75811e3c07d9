"""The summary that `rollout train` prints after the last step, on hand-written evaluations."""

import re

import pytest
from sample_episodes import TASKS, make_text_episode, write_dump

from envs.support.storage import write_json
from rollout.evaluation.scores import read_scores, summarize_scores
from rollout_cli.commands.train import _print_summary


@pytest.fixture
def directories(tmp_path):
    for name, reward in {"first": 0.25, "last": 0.75}.items():
        directory = write_dump(tmp_path / name, *([make_text_episode(task, reward)] * 2 for task in TASKS))
        write_json(directory / "eval.json", summarize_scores(read_scores(directory).tasks, {}))
    return [tmp_path / "first", tmp_path / "last"]


def test_summary_compares_first_and_last_evaluation(directories, capsys):
    _print_summary(directories)
    output, errors = capsys.readouterr()
    assert re.search(r"^reward +4 +0.250 +0.750 +\+0.500", output, re.MULTILINE)
    assert errors == ""


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("first/data/part-000000.jsonl", "{", ":1: invalid row"),
        ("first/eval.json", "{", " is corrupt"),
        ("last/eval.json", "{", " is corrupt"),
        ("last/eval.json", "{}", " is corrupt"),
    ],
)
def test_corrupt_evaluation_is_reported_without_raising(name, content, reason, directories, tmp_path, capsys):
    (path := tmp_path / name).write_text(content)
    _print_summary(directories)
    output, errors = capsys.readouterr()
    assert errors.startswith(f"The held-out scores cannot be compared: {path}{reason}")
    assert output == ""


def test_evaluations_without_scores_print_nothing(directories, capsys):
    for directory in directories:
        (directory / "eval.json").unlink()
    _print_summary(directories)
    assert capsys.readouterr() == ("", "")
