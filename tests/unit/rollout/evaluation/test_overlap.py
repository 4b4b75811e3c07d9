"""A task that was trained on is never reported as held out."""

import json
import random
from dataclasses import replace

import pytest
import tiny
from sample_episodes import make_text_episode, write_dump

from envs.errors import InputError
from envs.messages import Message
from envs.settings import EnvSettings
from envs.tasks import Task, is_held_out, partition_by_split, write_tasks
from rollout.dump.export import export_dump
from rollout.dump.writer import DumpWriter
from rollout.evaluation.evaluate import evaluate
from rollout.evaluation.overlap import (
    TRAINING_DIGESTS_KEY,
    hash_problem,
    hash_problems,
    read_training_digests,
    select_untrained,
)
from rollout.evaluation.task_selection import select_eval_tasks
from rollout.run.directory import open_run
from rollout.settings import RolloutSettings
from rollout.types import Group
from trainer.data.partition import partition_tasks
from trainer.loop import train
from trainer.settings import TrainSettings

TASKS = tiny.make_tasks(6)
TEST_TASKS = [replace(task, split="test") for task in TASKS]


def store_run(directory, tasks, dumped_tasks, *, is_legacy=False):
    """Write a training run with rows for `dumped_tasks`. If `is_legacy`, omit the optional keys of run.json."""
    settings = TrainSettings(group_size=2)
    extra_keys = {} if is_legacy else {TRAINING_DIGESTS_KEY: sorted(partition_tasks(settings, tasks).training_digests)}
    with open_run(directory, "train", settings, tasks, extra_keys) as run:
        writer = DumpWriter(run, 2 * len(dumped_tasks))
        for number, task in enumerate(dumped_tasks):
            episode = make_text_episode(task, 1)._replace(
                messages=[*task.build_prompt_messages("Be\n\nbrief."), Message("assistant", "1")]
            )
            writer.add_group(Group(f"g{number}", task, [episode] * 2), number)
        writer.commit_shard()
    if is_legacy:
        manifest = json.loads((directory / "run.json").read_text())
        del manifest["splits"]
        (directory / "run.json").write_text(json.dumps(manifest))
    for name in ("model", "best"):
        (directory / name).mkdir()
    return directory


def resume_run(directory, tasks, **settings):
    settings = TrainSettings(group_size=2, **settings)
    training, held_out, digests = partition_tasks(settings, tasks, directory)
    with open_run(directory, "train", settings, tasks, {TRAINING_DIGESTS_KEY: sorted(digests)}):
        return training, held_out


def test_split_names_are_classified_by_whole_words():
    test = ["test", "tEST", "holdout", "held-out", "Held Out", "testing", "test_set", "Test Set", "test_hard"]
    test += ["testA", "testmini", "ood_test", "train_holdout", "test_no_cot", "test_not_seen"]
    validation = ["evaluation", "validation_matched", "dev2", "valid", "VAL", "devset"]
    training = ["train", "latest", "contest", "trainval", "train_val", "devops", "DevOps", "invalid", "medieval"]
    training += ["testimony", "non-test", "value", "default", ""]
    partition = partition_by_split([replace(TASKS[0], split=name) for name in test + validation + training])
    assert [[task.split for task in part] for part in partition] == [training, validation, test]


def test_train_rejects_only_held_out_rows_unless_split_column_is_disabled(tmp_path):
    write_tasks(TEST_TASKS, path := tmp_path / "test.jsonl")
    with pytest.raises(InputError, match=r'test\.jsonl: every task has a held-out split.* --env\.columns\.split ""'):
        train(TrainSettings(env={"tasks": path}), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    settings = TrainSettings(env={"tasks": path, "columns": {"split": ""}})
    assert partition_tasks(settings, settings.env.load_tasks())[:2] == (TASKS, [])
    path.write_text('{"question": "1 + 1?", "answer": "2"}\n')
    settings = TrainSettings(env={"tasks": path})
    assert len(partition_tasks(settings, settings.env.load_tasks()).training) == 1


@pytest.mark.parametrize("is_legacy", [False, True])
def test_resume_rejects_edited_split_and_names_the_change(tmp_path, is_legacy):
    store_run(tmp_path, [*TASKS[:2], TEST_TASKS[2]], TASKS[:2], is_legacy=is_legacy)
    with pytest.raises(InputError, match='the split of task t1 was "train", and is now "test"'):
        resume_run(tmp_path, [TASKS[0], *TEST_TASKS[1:3]])
    assert resume_run(tmp_path, [*TASKS[:2], *TEST_TASKS[2:4]]) == (TASKS[:2], TEST_TASKS[2:4])
    with pytest.raises(InputError, match='the split of task t2 was "test", and is now "train"'):
        resume_run(tmp_path, [*TASKS[:3], TEST_TASKS[3]])


def test_collection_resume_rejects_edited_split(tmp_path):
    write_dump(tmp_path, [make_text_episode(TEST_TASKS[0])], tasks=TEST_TASKS)
    with pytest.raises(InputError, match='the split of task t0 was "test", and is now "train"'):
        write_dump(tmp_path, tasks=TASKS)


def test_legacy_run_keeps_training_on_held_out_tasks_in_its_dump(tmp_path, caplog):
    run = store_run(tmp_path / "run", TEST_TASKS[:4], TEST_TASKS[:2], is_legacy=True)
    assert resume_run(run, TEST_TASKS[:4]) == (TEST_TASKS[:4], [])
    assert "already trains on 4 tasks with a held-out split" in caplog.text
    assert resume_run(run, [*TEST_TASKS[:4], TASKS[4]]) == ([*TEST_TASKS[:2], TASKS[4]], TEST_TASKS[2:4])
    assert resume_run(run, TASKS[:5], env={"columns": {"split": ""}}) == (TASKS[:5], [])


def test_legacy_run_exports_the_held_out_rows_that_it_trained_on(tmp_path):
    tasks = [TASKS[0], replace(TASKS[1], split="holdout")]
    assert export_dump(store_run(tmp_path / "run", tasks, tasks, is_legacy=True), tmp_path / "sft.jsonl") == {
        "written": 4
    }


@pytest.mark.parametrize("seed", range(8))
def test_copies_of_trained_tasks_are_excluded_from_evaluation(tmp_path, seed):
    rng, is_legacy = random.Random(seed), bool(seed % 2)
    histories = [(), (Message("system", "A\n\npassage."),), (Message("user", "Hi."), Message("assistant", "Hello."))]
    tasks = [
        replace(task, split=rng.choice(["train", "holdout"]) if is_legacy else "train", history=rng.choice(histories))
        for task in TASKS[:4]
    ]
    run = store_run(tmp_path / "run", tasks, tasks, is_legacy=is_legacy)

    def vary_spaces(text):
        return text.replace(" ", rng.choice(["", "  ", "\n", "\u00a0"])) + rng.choice(["", " "])

    copies = [
        replace(
            task,
            task_id=f"copy-{task.task_id}",
            split="test",
            gold=str(rng.randrange(3)),
            prompt=vary_spaces(task.prompt),
            history=tuple(message._replace(content=vary_spaces(message.content)) for message in task.history),
        )
        for task in tasks
    ]
    write_tasks([*copies, TEST_TASKS[5]], path := tmp_path / "test.jsonl")
    digests = read_training_digests(str(run / rng.choice(["model", "best"])))
    assert select_eval_tasks(EnvSettings(tasks=path), None, (), digests)[1] == [TEST_TASKS[5]]
    assert select_eval_tasks(EnvSettings(tasks=tmp_path / "missing.jsonl"), path, (), digests)[1] == [TEST_TASKS[5]]
    next_run = TrainSettings(policy={"model": str(run / "model")}, eval={"tasks": path})
    assert partition_tasks(next_run, [TASKS[4]]).held_out == [TEST_TASKS[5]]
    assert resume_run(run, [*tasks, TASKS[4]], eval={"tasks": path})[1] == [TEST_TASKS[5]]
    assert resume_run(run, [*tasks, TASKS[4], *copies, TEST_TASKS[5]])[1] == [TEST_TASKS[5]]


def test_eval_scores_training_tasks_only_if_they_are_not_labelled_held_out(tmp_path, caplog):
    model = str(store_run(tmp_path / "run", TASKS, TASKS[:1]) / "model")
    write_tasks(TEST_TASKS, path := tmp_path / "tasks.jsonl")
    with pytest.raises(InputError, match=r'every held-out task is a training task too.* --env\.columns\.split ""'):
        evaluate(RolloutSettings(env={"tasks": path}, policy={"model": model}), tmp_path / "eval")
    assert (
        select_eval_tasks(EnvSettings(tasks=path, columns={"split": ""}), None, (), read_training_digests(model))[1]
        == TASKS
    )
    assert "6 of these 6 tasks are training tasks of the model" in caplog.text


@pytest.mark.parametrize(
    ("env", "extras", "digest_count"),
    [
        ({"grader": "mine.py:grade"}, [{"source": "a"}, {"source": "b"}], 1),
        ({"name": "mine.py:Game"}, [{}, {}], 1),
        ({"name": "mine.py:Game"}, [{"seed": 1}, {"seed": 2}], 2),
        ({"name": "coding"}, [{"files": {"a.py": "x = 1"}}, {"files": {"a.py": "x=1\n"}}], 1),
        ({"name": "coding"}, [{"files": {"a.py": "x = 1"}}, {"files": {"a.py": "x = 2"}}], 2),
    ],
)
def test_problem_digest_depends_only_on_policy_input(tmp_path, env, extras, digest_count):
    rows = zip(["train", "test"], extras, strict=True)
    write_tasks([Task(task_id=name, split=name, prompt="Go.", extra=extra) for name, extra in rows], tmp_path / "t")
    tasks = (env := EnvSettings(tasks=tmp_path / "t", **env)).load_tasks()
    assert [is_held_out(task.split) for task in tasks] == [False, True]
    assert len({hash_problem(task, env) for task in tasks}) == digest_count


def test_seeded_tasks_with_one_shared_prompt_are_distinct_problems(tmp_path):
    rows = ["a,Solve.,train", "b,Solve.,train", "c,Other.,train", "d,Solve.,test", "e,Other.,test"]
    (tmp_path / "t.csv").write_text("\n".join(["id,prompt,split", *rows]))
    tasks = (env := EnvSettings(name="mine.py:Game", tasks=tmp_path / "t.csv")).load_tasks()
    assert [task.task_id for task in select_untrained(tasks, hash_problems(tasks[:3], env), env)] == ["d"]


def test_model_of_kept_checkpoint_has_training_digests_of_its_run(tmp_path):
    with open_run(tmp_path, "train", TrainSettings(), [], {TRAINING_DIGESTS_KEY: ["digest"]}):
        (model := tmp_path / "checkpoints/step-000020/model").mkdir(parents=True)
    assert read_training_digests(str(model)) == {"digest"}
