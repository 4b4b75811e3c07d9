import pytest
from fastapi import HTTPException

from envs.errors import InputError
from envs.tasks import Task
from rollout.server.schemas import Submission
from rollout.server.submissions import SubmissionParser
from rollout.settings import RolloutSettings


def parse_task(task, **env):
    parser = SubmissionParser(RolloutSettings(env=env), [Task(task_id="loaded", prompt="Fix it.")])
    return parser.parse_submission(Submission(tasks=[task]))[0].spec.task


def test_inline_task_uses_the_servers_column_mapping():
    task = parse_task({"Query": "One?", "truth": 1}, columns={"prompt": "query", "gold": "truth"})
    assert (task.prompt, task.gold) == ("One?", "1")


def test_inline_task_is_rejected_without_sandbox():
    assert parse_task("loaded", name="coding", sandbox="none").prompt == "Fix it."
    with pytest.raises(HTTPException, match=r"403.*env\.sandbox is none"):
        parse_task({"prompt": "Fix it.", "check": "true"}, name="coding", sandbox="none")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"files": {"../out": ""}}, "inside the workspace"),
        ({"check": {"command": "true", "files": {"/out": ""}}}, "inside the workspace"),
        ({"check": "no-such-program"}, "the sandbox does not have"),
    ],
)
def test_invalid_inline_coding_task_is_rejected(fields, cause):
    with pytest.raises(InputError, match=cause):
        parse_task({"prompt": "Fix it."} | fields, name="coding")


def test_inline_coding_task_cannot_change_settings():
    task = parse_task(
        {"prompt": "Fix it.", "check": "true", "sandbox": "none", "tools": ["mine.py:tool"]}, name="coding"
    )
    assert task.extra == {"check": {"command": "true"}}


@pytest.mark.parametrize(("grader", "expected"), [({}, True), ({"task_id": "t", "grader": "int"}, False)])
def test_inline_task_has_the_reply_format_of_the_same_row_in_a_file(grader, expected):
    assert parse_task({"prompt": "What is 6 * 7?", "gold": 42} | grader).is_free_text is expected
