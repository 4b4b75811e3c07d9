import json

import pytest

from envs.sandbox.task import is_scored, prepare_task
from envs.tasks import Task

FILES = {"src/a.py": "x = 1\n", "empty": ""}
CHECK = {"command": "cat", "files": {"t.py": ""}, "cases": [{"stdin": "a", "stdout": "a"}]}


def prepare_with_extra(**extra):
    return prepare_task(Task(task_id="task", prompt="Do it.", extra=extra))


@pytest.mark.parametrize(
    "extra",
    [
        {"files": FILES, "check": CHECK, "note": object()},
        {"files": json.dumps(FILES), "check": " " + json.dumps(CHECK)},
        {
            "files": {**FILES, "another task's": None},
            "check": {**CHECK, "cases": [{"command": None, "stdin": "a", "stdout": "a"}]},
        },
        {"files": [("./src//a.py", "x = 1\n"), ("empty", "")], "check": CHECK},
    ],
    ids=["json", "csv", "parquet struct", "parquet map"],
)
def test_prepare_task_returns_same_task_for_every_file_format(extra):
    task = prepare_with_extra(**extra)
    assert task.extra == {"files": FILES, "check": CHECK}
    assert prepare_task(task) == task
    assert is_scored(task)


@pytest.mark.parametrize("empty_value", [None, "", " ", "null"])
def test_task_without_check_is_unscored(empty_value):
    task = prepare_with_extra(files=empty_value, check=empty_value)
    assert task.extra == {}
    assert not is_scored(task)


@pytest.mark.parametrize("command", ["test -f out", "[ -f out ]", "true"])
def test_prepare_task_expands_string_check_to_command(command):
    assert prepare_with_extra(check=command).extra == {"check": {"command": command}}


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        *(
            ({"files": {name: ""}}, "not the relative path")
            for name in ["../a", "a/../../b", "/a", "", ".", "a/", "\0"]
        ),
        ({"check": {"command": "true", "files": {"../a": ""}}}, "check.files: '../a' is not"),
        ({"files": {"a" * 256: ""}}, "too long"),
        ({"files": {"a": "", "a/b": ""}}, "'a' is both a file and a directory"),
        ({"files": {"a": "", "./a": ""}}, "appears twice"),
        ({"files": {"a": 1}}, "files.a: Input should be a valid string"),
        ({"files": ["a"]}, "files: Input should be a valid dictionary"),
        ({"files": '{"a": '}, "files: not valid JSON"),
        ({"check": '{"command": '}, "check: not valid JSON"),
        ({"check": {"cmd": "true"}}, "check.cmd: Extra inputs"),
        ({"check": {"command": " "}}, "check.command: a command must be non-blank"),
        ({"check": {"cases": [{"stdout": "1"}]}}, "command is required"),
        ({"check": {"command": "cat", "cases": [{"stdin": "1"}]}}, "check.cases.0.stdout: Field required"),
        ({"check": {"command": "cat", "cases": [{"stdout": "\n"}]}}, "no-op program would pass"),
    ],
)
def test_prepare_task_rejects_malformed_task_with_cause(extra, cause):
    with pytest.raises(ValueError, match=cause):
        prepare_with_extra(**extra)
