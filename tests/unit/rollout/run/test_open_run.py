"""Which changes `open_run` accepts when it resumes a run, and which directories it rejects."""

import json
from dataclasses import replace

import pytest
import tiny

from envs.errors import InputError
from envs.support.storage import write_file
from rollout.run.directory import open_run
from rollout.run.resume import TEACHER_KEY
from rollout.settings import RolloutSettings

TASKS = tiny.make_tasks(3)


@pytest.fixture
def run_directory(tmp_path):
    with open_run(tmp_path, "collect", RolloutSettings(), TASKS):
        (tmp_path / "data").mkdir()
        (tmp_path / "data/part-000000.jsonl").write_text("a row")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "options", "tasks", "difference"),
    [
        ("train", {}, TASKS, "the command was collect"),
        ("collect", {"sampling": {"max_tokens": 9}}, TASKS, "sampling.max_tokens was null, and is now 9"),
        ("collect", {"policy": {"base_url": "http://localhost/v1"}}, TASKS, "policy.base_url was null"),
        ("collect", {}, TASKS[1:], "task t0 was removed"),
        ("collect", {}, [*TASKS[:2], replace(TASKS[2], gold="2")], "task t2 was edited"),
    ],
)
def test_open_run_rejects_changed_run_and_names_difference(run_directory, command, options, tasks, difference):
    before = (run_directory / "run.json").read_text()
    with (
        pytest.raises(InputError, match=difference),
        open_run(run_directory, command, RolloutSettings(**options), tasks),
    ):
        pass
    assert (run_directory / "run.json").read_text() == before
    assert (run_directory / "data/part-000000.jsonl").read_text() == "a row"


def test_open_run_accepts_more_workers_and_tasks_and_stores_no_secret(run_directory):
    settings = RolloutSettings(env={"workers": 4}, policy={"replicas": 2, "vllm": {"hf_token": "hush"}})
    with open_run(run_directory, "collect", settings, tiny.make_tasks(4)[::-1]) as run:
        assert run.task_numbers == {"t0": 0, "t1": 1, "t2": 2, "t3": 3}
    assert "hush" not in (run_directory / "run.json").read_text()


@pytest.mark.parametrize(("command", "setting"), [("train", "name"), ("collect", "grader"), ("collect", "tools")])
def test_open_run_rejects_edited_plugin_unless_episodes_failed(tmp_path, command, setting):
    reference = f"{(file := tmp_path / 'mine.py')}:f"
    settings = RolloutSettings(env={setting: [reference] if setting == "tools" else reference})

    def start_run(source):
        file.write_text(source)
        with open_run(tmp_path / "run", command, settings, TASKS) as run:
            write_file(run.path / "data/part-000000.jsonl", b"a row")
            return run.id

    assert start_run("f = 1") == start_run("f = 1")
    with pytest.raises(InputError, match=r"mine\.py was edited"):
        start_run("f = 2")
    write_file(failures := tmp_path / "run/failures.jsonl", b"{}\n")
    start_run("f = 2")
    if command == "collect":  # A collection retries its failed episodes.
        failures.unlink()
    with pytest.raises(InputError, match="was edited"):
        start_run("f = 1")


def test_open_run_accepts_changed_settings_if_no_data_is_stored(tmp_path):
    for seed in (1, 2):
        with open_run(tmp_path, "collect", RolloutSettings(seed=seed), TASKS):
            assert json.loads((tmp_path / "run.json").read_text())["settings"]["seed"] == seed
            assert not (tmp_path / "failures.jsonl").exists()
            (tmp_path / "failures.jsonl").touch()


@pytest.mark.parametrize("text", ["mine", "{}", '{"format_version": 1}'])
def test_open_run_rejects_and_preserves_unrecognized_manifest(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError, match="not written by"), open_run(tmp_path, "collect", RolloutSettings(), TASKS):
        pass
    assert (tmp_path / "run.json").read_text() == text


def test_open_run_rejects_locked_or_unrelated_directory(run_directory, tmp_path_factory):
    unrelated_directory = tmp_path_factory.mktemp("unrelated_directory")
    (unrelated_directory / "model").mkdir()
    with open_run(run_directory, "collect", RolloutSettings(), TASKS):
        for directory, message in ((run_directory, "Another process"), (unrelated_directory, "not a run directory")):
            with pytest.raises(InputError, match=message), open_run(directory, "collect", RolloutSettings(), TASKS):
                pass


def test_open_run_rejects_edited_agent_command_or_source(tmp_path, monkeypatch):
    def start_run(command):
        settings = RolloutSettings(env={"name": "agent", "command": command})
        with open_run(tmp_path / "run", "collect", settings, TASKS) as run:
            write_file(run.path / "data/part-000000.jsonl", b"a row")
            return run.id

    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent.sh").write_text(". library.sh")
    (tmp_path / "library.sh").write_text("echo 1")
    assert start_run("bash agent.sh") == start_run("bash agent.sh")
    with pytest.raises(InputError, match=r"env\.command was edited"):
        start_run("bash agent.sh --verbose")
    (tmp_path / "library.sh").write_text("echo 2")
    with pytest.raises(InputError, match=r"library\.sh was edited"):
        start_run("bash agent.sh")


@pytest.mark.parametrize("new_teacher", [None, {"weights": "a"}, {"weights": "b"}])
@pytest.mark.parametrize("old_teacher", [None, {"weights": "a"}])
def test_open_run_rolls_back_first_evaluation_only_if_teacher_changed(tmp_path, old_teacher, new_teacher):
    tasks, paths = tiny.make_tasks(1), [tmp_path / "eval.jsonl", tmp_path / "best/score.json"]
    with open_run(tmp_path, "train", RolloutSettings(), tasks, {TEACHER_KEY: old_teacher} if old_teacher else {}):
        for path in paths:
            write_file(path, b'{"step": 0, "teacher_kl": 1}')
    with open_run(tmp_path, "train", RolloutSettings(), tasks, {TEACHER_KEY: new_teacher}):
        assert [path.exists() for path in paths] == [new_teacher == old_teacher] * 2
