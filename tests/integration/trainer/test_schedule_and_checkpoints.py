"""A learning rate that changes on resume, kept checkpoints, and the evaluation temperature, in one run."""

import shutil

import pytest
import tiny
from processes import read_records
from run_assertions import make_training_options

from envs.tasks import write_tasks
from rollout.dump.reader import read_rows
from trainer.loop import train
from trainer.settings import TrainSettings


def read_checkpoint(out, step):
    return {path.name: path.read_bytes() for path in out.glob(f"checkpoints/step-{step:06d}/**/*.safetensors")}


def read_learning_rates(out):
    return [record["learning_rate"] for record in read_records(out / "metrics.jsonl")]


def fail_after_third_step(step, *_):
    if step == 3:
        raise RuntimeError("injected failure")


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_step_replayed_under_new_schedule_equals_step_rerun_from_kept_checkpoint(
    ranks, tiny_model, tiny_tasks, tmp_path
):
    write_tasks(tiny.make_tasks(7)[5:], tmp_path / "held_out.jsonl")
    options = make_training_options(
        tiny_model, tiny_tasks, 4, ranks=ranks, warmup_steps=1, schedule="linear", keep_checkpoints=3
    )
    options["trainer"]["checkpoint_every"] = 2
    settings, out = (
        TrainSettings(**options, eval={"tasks": tmp_path / "held_out.jsonl", "temperature": 0}),
        tmp_path / "run",
    )
    with pytest.raises(RuntimeError, match="injected failure"):
        train(settings, out, fail_after_third_step)
    original_rates = read_learning_rates(out)
    assert original_rates == pytest.approx([2e-4, 2e-4, 2e-4 * 2 / 3])
    for name, is_greedy in (("eval/step-000000", True), (".", False)):
        rows = [row for row in read_rows(out / name) if row["metadata"]["task_id"] in ("t0", "t5")]
        assert (len({str(row["messages"]) for row in rows}) == 1) == is_greedy

    settings = settings.replace_value("trainer.checkpoint_every", 1)
    train(
        settings.replace_value("trainer.learning_rate", 1e-3)
        .replace_value("steps", 5)
        .replace_value("trainer.keep_checkpoints", 4),
        out,
    )
    assert read_learning_rates(out) == pytest.approx([*original_rates, 1e-3 / 2, 1e-3 / 4])
    replayed_checkpoint = read_checkpoint(out, 3)
    assert read_checkpoint(out, 5)["model.safetensors"] == (out / "model/model.safetensors").read_bytes()
    assert replayed_checkpoint["model.safetensors"] != read_checkpoint(out, 5)["model.safetensors"]

    for name in ("journal", "step-000003", "step-000004", "step-000005"):
        shutil.rmtree(out / "checkpoints" / name)
    train(settings.replace_value("trainer.keep_checkpoints", 2), out)
    assert read_checkpoint(out, 3) == replayed_checkpoint
    assert read_learning_rates(out) == pytest.approx([*original_rates, 2e-4 / 3])
    assert sorted(path.name for path in out.glob("checkpoints/step-*")) == ["step-000003", "step-000004"]
