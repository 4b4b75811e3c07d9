"""The default reply format of a task file, and the defaults that a resumed run keeps."""

import asyncio
import json

import pytest

from envs.errors import InputError
from envs.messages import Message
from envs.quant_desk import SYSTEM_PROMPT
from envs.settings import EnvSettings
from envs.tasks import write_tasks
from rollout.run.directory import open_run
from rollout.run.resume import restore_stored_defaults
from rollout.settings import RolloutSettings

OWN_FORMAT = "task_id,prompt,gold,grader\nsum,3 + 4?,7,int\n"
OTHER_FORMAT = "question,answer\n3 + 4?,7\n"


def run_first_attempt(env, task):
    """Return the system prompt of `task`, and the reward of a correct boxed answer."""
    episode = env.spec.create_factory([task]).make_env(task)
    system_prompt = asyncio.run(episode.reset())[0].content
    return system_prompt, asyncio.run(episode.step(Message("assistant", "So \\boxed{7}"))).reward


@pytest.mark.parametrize(
    ("content", "reply", "is_json"),
    [
        (OWN_FORMAT, "auto", True),
        (OWN_FORMAT, "text", False),
        (OTHER_FORMAT, "auto", False),
        (OTHER_FORMAT, "json", True),
        ("question,answer,grader\n3 + 4?,7,int\n", "auto", False),
    ],
)
def test_reply_format_defaults_to_json_only_in_quant_desk_format(tmp_path, content, reply, is_json):
    (tmp_path / "tasks.csv").write_text(content)
    [task] = (env := EnvSettings(tasks=tmp_path / "tasks.csv", reply=reply)).load_tasks()
    system_prompt, reward = run_first_attempt(env, task)
    assert ("JSON" in system_prompt, reward) == (is_json, 0 if is_json else 1)
    assert bool(env.spec.create_factory([task]).format_gold_answer) == is_json


def test_rewritten_free_text_tasks_stay_free_text(tmp_path):
    (tmp_path / "tasks.csv").write_text(OTHER_FORMAT)
    write_tasks(EnvSettings(tasks=tmp_path / "tasks.csv").load_tasks(), tmp_path / "copy.jsonl")
    assert EnvSettings(tasks=tmp_path / "copy.jsonl").load_tasks()[0].is_free_text


def store_run(out, settings, *, is_former_release):
    with open_run(out, "collect", settings, settings.env.load_tasks()):
        (out / "data").mkdir()
        (out / "data" / "shard").touch()
    if is_former_release:
        manifest = json.loads((out / "run.json").read_text())
        del manifest["infers_layouts"]
        (out / "run.json").write_text(json.dumps(manifest))


def resume_run(out, settings):
    settings = restore_stored_defaults(settings, out)
    with open_run(out, "collect", settings, tasks := settings.env.load_tasks()):
        return settings.env, tasks


def test_run_of_a_former_release_keeps_its_reply_format_and_prompts(tmp_path):
    (tmp_path / "tasks.csv").write_text("body,question,answer\nAdd them.,3 + 4?,7\n")
    settings = RolloutSettings(env={"tasks": tmp_path / "tasks.csv"})
    former = settings.model_copy(update={"env": settings.env.restore_defaults("json", infers_layouts=False)})
    store_run(tmp_path / "former", former, is_former_release=True)
    for _ in range(2):  # The first resume rewrites the manifest.
        env, [task] = resume_run(tmp_path / "former", settings)
        assert (task.prompt, run_first_attempt(env, task)) == ("3 + 4?", (SYSTEM_PROMPT, 0))
    with pytest.raises(InputError, match=r'env\.reply was "json", and is now "text"'):
        resume_run(tmp_path / "former", RolloutSettings(env={"tasks": tmp_path / "tasks.csv", "reply": "text"}))

    store_run(tmp_path / "current", settings, is_former_release=False)
    env, [task] = resume_run(tmp_path / "current", settings)
    assert (task.prompt, run_first_attempt(env, task)[1]) == ("Add them.\n\n3 + 4?", 1)


def test_run_of_another_environment_resumes_with_the_former_default_reply(tmp_path):
    store_run(tmp_path, RolloutSettings(env={"name": "mine.py:Game", "reply": "json"}), is_former_release=True)
    assert len(resume_run(tmp_path, RolloutSettings(env={"name": "mine.py:Game"}))[1]) == 100


def test_run_of_a_former_release_keeps_the_golds_of_worked_solutions(tmp_path):
    (tmp_path / "tasks.csv").write_text("question,answer\nRoots?,So \\boxed{2} and \\boxed{5}\n")
    settings = RolloutSettings(env={"tasks": tmp_path / "tasks.csv"})
    former = settings.model_copy(update={"env": settings.env.restore_defaults("json", infers_layouts=False)})
    store_run(tmp_path / "former", former, is_former_release=True)
    assert [task.gold for task in resume_run(tmp_path / "former", settings)[1]] == ["5"]
    assert [task.gold for task in settings.env.load_tasks()] == ["2, 5"]
