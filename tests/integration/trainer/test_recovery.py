"""Training runs in which a process fails, or that are stopped and resumed."""

import os
import shutil
from dataclasses import replace

import pytest
import ray
import tiny
from processes import list_named_actors, read_records, wait_until
from run_assertions import assert_run_is_consistent, make_training_options

from envs.errors import RolloutError
from envs.quant_desk import QuantDesk
from envs.tasks import write_tasks
from rollout.cluster.dispatcher import Dispatcher
from rollout.dump.reader import read_rows
from rollout.service import RolloutService
from trainer import startup
from trainer.learner.worker_group import LearnerGroup
from trainer.loop import train
from trainer.settings import TrainSettings

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def make_settings(tiny_model, tiny_tasks):
    return lambda steps, tasks=tiny_tasks, **trainer: TrainSettings(
        **make_training_options(tiny_model, tasks, steps, **trainer)
    )


@pytest.fixture
def submitted_ids(monkeypatch):
    group_ids, submit_specs = [], Dispatcher.submit_specs

    def record_and_submit(service, specs):
        group_ids.extend(spec.id for spec in specs)
        submit_specs(service, specs)

    monkeypatch.setattr(Dispatcher, "submit_specs", record_and_submit)
    return group_ids


def fail_after_step(last_step, run_directory):
    """Return a `report` callback that exits after `last_step`, once the next step's groups are in the journal."""

    def report_step(step, *_):
        if step == last_step:
            pattern = f"checkpoints/journal/step-{step + 1:06d}-groups-*"
            wait_until(lambda: sum(path.read_text().count('"id":"step') for path in run_directory.glob(pattern)) == 3)
            raise SystemExit

    return report_step


def test_driver_failure_preserves_committed_steps_and_sampled_groups(make_settings, submitted_ids, tmp_path):
    with pytest.raises(SystemExit):
        train(make_settings(9, checkpoint_every=2, max_staleness=1), tmp_path, fail_after_step(3, tmp_path))
    committed_metrics = read_records(tmp_path / "metrics.jsonl")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    train(settings := make_settings(6, max_staleness=1), tmp_path)
    assert submitted_ids == [f"step-{step}-{slot}" for step in range(1, 7) for slot in range(3)]
    assert read_records(tmp_path / "metrics.jsonl")[:3] == committed_metrics
    assert_run_is_consistent(tmp_path, settings)
    assert not list(tmp_path.glob("checkpoints/journal/*")) + list(tmp_path.glob("rolled_back"))


def test_task_priorities_skip_unsolvable_tasks_and_survive_driver_failure(make_settings, submitted_ids, tmp_path):
    unsolvable = [replace(task, task_id=f"no-{task.task_id}", domain="no") for task in tiny.make_tasks(10, gold="777")]
    write_tasks([*tiny.make_tasks(10), *unsolvable], tmp_path / "tasks.jsonl")
    settings = make_settings(20, tmp_path / "tasks.jsonl", focus=True, checkpoint_every=4, max_staleness=1)
    with pytest.raises(SystemExit):
        train(settings, out := tmp_path / "run", fail_after_step(10, out))
    train(settings, out)
    assert submitted_ids == [f"step-{step}-{slot}" for step in range(1, 21) for slot in range(3)]
    task_ids = [row["metadata"]["task_id"] for row in read_rows(out)][::8]
    assert 0 < sum(task_id.startswith("no") for task_id in task_ids[30:]) < 9
    families = read_records(out / "checkpoints/step-000020/focus.json")[0]["families"]
    unsolvable_count = sum(task_id.startswith("no") for task_id in task_ids)
    counts = {"no/unrated": unsolvable_count, "general/unrated": 60 - unsolvable_count}
    assert {name: sums[1] for name, sums in families.items()} == pytest.approx(
        {name: 10 * (1 - 0.9**count) for name, count in counts.items()}
    )


def test_resume_resamples_groups_beyond_lowered_max_staleness(make_settings, submitted_ids, tmp_path):
    with pytest.raises(SystemExit):
        train(make_settings(9, max_staleness=1), tmp_path, fail_after_step(1, tmp_path))
    train(settings := make_settings(2), tmp_path)
    assert submitted_ids[3:] == [f"step-2-{slot}" for slot in range(3)] * 2
    assert_run_is_consistent(tmp_path, settings)


def test_resume_without_journal_rolls_metrics_and_dump_back_to_checkpoint(make_settings, tmp_path):
    with pytest.raises(SystemExit):
        train(make_settings(9, checkpoint_every=2, max_staleness=1), tmp_path, fail_after_step(3, tmp_path))
    shutil.rmtree(tmp_path / "checkpoints/journal")
    train(settings := make_settings(4, max_staleness=1), tmp_path)
    assert_run_is_consistent(tmp_path, settings)
    assert {row["metadata"]["group_id"][:6] for row in read_records(*tmp_path.glob("rolled_back/*/data/*"))} == {
        "step-3"
    }


def test_learner_failure_before_weight_sync_applies_step_once(make_settings, submitted_ids, tmp_path, monkeypatch):
    sync_weights, failing_versions = RolloutService.sync_weights, [3]

    def kill_and_sync(service, learner, version):
        if version in failing_versions:
            failing_versions.clear()
            ray.kill(learner.actors[0])
        return sync_weights(service, learner, version)

    monkeypatch.setattr(RolloutService, "sync_weights", kill_and_sync)
    train(settings := make_settings(5, max_staleness=1), tmp_path)
    assert (failing_versions, len(submitted_ids)) == ([], 15)
    assert_run_is_consistent(tmp_path, settings)


def test_repeated_learner_failure_stops_training_with_cause(make_settings, tmp_path, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError("the batch does not fit")

    monkeypatch.setattr("trainer.learner.worker_group._MAX_FAILURES_PER_STEP", 2)
    monkeypatch.setattr(LearnerGroup, "train_step", lambda learner, *_: learner.call_on_ranks(raise_memory_error))
    with pytest.raises(RolloutError, match=r"failed 2 times without finishing a step\..*: MemoryError: the batch"):
        train(make_settings(5), tmp_path)
    assert not list_named_actors("learner")


def patch_environment(monkeypatch, make_env):
    build_runner = startup.build_episode_runner
    monkeypatch.setattr(
        startup,
        "build_episode_runner",
        lambda *args, **kwargs: replace(build_runner(*args, **kwargs), make_env=make_env),
    )


def test_training_continues_without_poison_task_and_records_its_failures(make_settings, tmp_path, monkeypatch):
    patch_environment(
        monkeypatch, lambda task: os._exit(1) if task.task_id == "t1" else QuantDesk(task, system_prompt="")
    )
    write_tasks(tiny.make_tasks(3), tmp_path / "tasks.jsonl")
    train(make_settings(6, tmp_path / "tasks.jsonl", groups_per_step=1), out := tmp_path / "run")
    steps, failures = read_records(out / "metrics.jsonl"), read_records(out / "failures.jsonl")
    assert sorted((step["failed_groups"], "reward" in step) for step in steps) == [(0, True)] * 4 + [(1, False)] * 2
    assert [(line["task_id"], "quarantined" in line["error"]) for line in failures] == [("t1", True)] * 16
    assert sorted(row["metadata"]["task_id"] for row in read_rows(out)) == ["t0"] * 16 + ["t2"] * 16


def test_environment_that_always_fails_stops_training_with_cause(make_settings, tmp_path, monkeypatch):
    patch_environment(monkeypatch, lambda task: 1 / 0)
    with pytest.raises(RolloutError, match=r"24 consecutive episodes failed.*ZeroDivisionError"):
        train(make_settings(9), tmp_path)
    assert not read_records(tmp_path / "metrics.jsonl")
