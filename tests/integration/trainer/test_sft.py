"""Fine-tuning runs of the tiny model."""

import copy
import json
import os
import re
import shutil
import signal

import pytest
import ray
import safetensors.torch
import tiny
import torch
from chat_data import load_data, make_rows, write_rows
from fastapi.testclient import TestClient
from learners import compute_flat_gradient
from processes import ROLLOUT, list_named_actors, read_records, run_process, start_process, wait_until
from run_assertions import format_flags, make_training_options
from trl_templates import TOOLS, load_renderer

from envs.errors import InputError
from envs.tasks import Task, write_tasks
from rollout.dump.reader import read_rows
from rollout.model.language_model import LanguageModel
from rollout_cli.viewer.app import make_app
from trainer.learner.learner import Learner
from trainer.loop import train
from trainer.losses.supervised import SupervisedLoss
from trainer.settings import TrainerSettings, TrainSettings
from trainer.sft.loop import fine_tune
from trainer.sft.settings import SftSettings


@pytest.fixture(scope="module")
def make_options(tiny_model, tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("data") / "chat.jsonl", make_rows(24))
    return lambda steps=8, lora=(), **trainer: {
        "data": str(data),
        "steps": steps,
        "policy": {"model": tiny_model, "dtype": "float32", **dict(lora)},
        "trainer": {"learning_rate": 3e-3, "checkpoint_every": 3} | trainer,
        "eval": {"every": 2},
    }


@pytest.fixture(scope="module")
def reference_run(cluster, make_options, tmp_path_factory):
    fine_tune(SftSettings(**make_options()), out := tmp_path_factory.mktemp("reference"))
    return out


def read_results(out):
    """Return the bytes of the weights and the optimizer state in `out`, and its losses."""
    paths = sorted([*out.glob("model/*.safetensors"), *out.glob("checkpoints/step-*/*")])
    records = read_records(out / "metrics.jsonl", out / "eval.jsonl")
    assert len(paths) > 2
    return [path.read_bytes() for path in paths], [(record["step"], record["loss"]) for record in records]


def test_run_lowers_its_losses_and_the_viewer_has_their_curves(reference_run, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run = TestClient(make_app(reference_run)).get("/api/run").json()
    assert [[point["step"] for point in run[name]] for name in ("metrics", "evaluations")] == [
        [*range(1, 9)],
        [0, 2, 4, 6, 8],
    ]
    assert all(run[name][-1]["loss"] < 0.6 * run[name][0]["loss"] for name in ("metrics", "evaluations"))
    assert all(point["computed_tokens"] < 0.7 * point["tokens"] for point in run["metrics"])


def test_interrupts_a_crash_and_a_dead_rank_leave_the_results_bit_identical(reference_run, make_options, tmp_path):
    settings, steps = SftSettings(**make_options()), []

    def inject_fault(step, *_):
        steps.append(step)
        if steps == [1]:
            os.kill(os.getpid(), signal.SIGINT)
        elif steps == [1, 2, 3, 4]:
            raise SystemExit
        elif steps == [1, 2, 3, 4, 4, 5]:
            ray.kill(*list_named_actors("learner"))
            wait_until(lambda: not list_named_actors("learner"))

    for error_type in KeyboardInterrupt, SystemExit:
        with pytest.raises(error_type):
            fine_tune(settings, tmp_path, inject_fault)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    fine_tune(settings, tmp_path, inject_fault)
    assert steps == [1, 2, 3, 4, 4, 5, 4, 5, 6, 7, 8]
    assert read_results(tmp_path) == read_results(reference_run)


def test_resume_keeps_stored_values_and_rejects_other_data(reference_run, make_options, tmp_path):
    out, options = shutil.copytree(reference_run, tmp_path / "run"), make_options()
    ignored = {"sampling": {"temperature": 0.5}, "group_size": 2}
    fine_tune(SftSettings(data=options["data"], policy=options["policy"], **ignored), out, pytest.fail)
    assert json.loads((out / "run.json").read_text())["settings"]["trainer"]["learning_rate"] == 3e-3
    with pytest.raises(InputError, match=r"batch_size was 8, and is now 4\n.*conversations in data have changed"):
        fine_tune(SftSettings(**options | {"data": make_rows(23), "batch_size": 4}), out)


def test_model_starts_a_training_run_that_excludes_its_prompts_from_evaluation(reference_run, tiny_tasks, tmp_path):
    held_out = [*tiny.make_tasks(12)[9:], Task(task_id="new", prompt="New?", gold="1", grader={"type": "int"})]
    write_tasks(held_out, tmp_path / "test.jsonl")
    options = make_training_options(str(reference_run / "model"), tiny_tasks, 1)
    train(TrainSettings(**options, eval={"tasks": tmp_path / "test.jsonl"}), tmp_path / "run")
    assert {row["metadata"]["task_id"] for row in read_rows(tmp_path / "run/eval/step-000000")} == {"new"}
    assert len(read_records(tmp_path / "run/metrics.jsonl")) == 1


@pytest.mark.usefixtures("cluster")
def test_two_ranks_with_lora_match_one_rank_after_the_source_model_is_deleted(make_options, tiny_model, tmp_path):
    for ranks in (1, 2):
        model = shutil.copytree(tiny_model, tmp_path / "base")
        options = make_options(2, {"lora_rank": 4, "model": str(model)}, ranks=ranks, micro_batch_tokens=100)
        fine_tune(SftSettings(**options), tmp_path / str(ranks), lambda *_, path=model: shutil.rmtree(path, True))
    expected, actual = ([loss for _, loss in read_results(tmp_path / name)[1]] for name in "12")
    assert actual == pytest.approx(expected, rel=1e-4)
    assert expected[-1] < expected[-2]
    torch.testing.assert_close(
        *(safetensors.torch.load_file(tmp_path / name / "adapter/adapter_model.safetensors") for name in "12"),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
def test_command_resumes_bit_identically_after_sigterm_and_sigkill(make_options, tmp_path):
    options, out = make_options(40, checkpoint_every=7) | {"eval": {"every": 8}}, tmp_path / "killed"
    command = [ROLLOUT, "sft", *format_flags(options), "--out"]
    run_process(*command, tmp_path / "reference")
    for step, signal_number, status in (2, signal.SIGTERM, 143), (18, signal.SIGKILL, -9):
        with start_process(*command, out) as process:
            wait_until(lambda step=step: len(read_records(out / "metrics.jsonl")) >= step)
            process.send_signal(signal_number)
            assert process.wait() == status
        assert list(out.glob("checkpoints/*/state.json"))
    run_process(*command, out)
    assert read_results(out) == read_results(tmp_path / "reference")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_training", "qwen3_training"])
def test_gradient_equals_that_of_trl(name, tmp_path):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    rows, renderer, gradients = make_rows(6), load_renderer(name), []
    call = {"type": "function", "function": {"name": "run-code", "arguments": {"code": "1 + 1"}}}
    rows[1]["messages"][2:2] = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "run-code", "content": "2"},
    ]
    if renderer.supports_reasoning:
        rows[0]["messages"][2]["reasoning_content"] = "Let me see."
    rows = [row | {"tools": json.dumps(TOOLS)} for row in rows]
    # TRL's templates also mark the newline after the stop token, which a model never samples.
    tokenizer = copy.deepcopy(renderer.tokenizer)
    head, block, tail = re.split(r"\{%- (?:end)?generation %}", tokenizer.chat_template)
    block = block.replace("<|im_end|>\\n", "<|im_end|>")
    tokenizer.chat_template = head + "{%- generation %}" + block + "{%- endgeneration %}{{- '\\n' }}" + tail

    class GradientRecorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.extend(parameter.grad.flatten().clone() for parameter in model.parameters())

    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 1, "max_grad_norm": 0}
    options |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "max_length": None}
    SFTTrainer(
        tiny.make_model(vocab_size=len(tokenizer)),
        SFTConfig(tmp_path, assistant_only_loss=True, **options),
        train_dataset=Dataset.from_list(rows, on_mixed_types="use_json"),
        processing_class=tokenizer,
        callbacks=[GradientRecorder()],
    ).train()
    samples = [example.build_sample() for example in load_data(rows, renderer)[0]]
    model = LanguageModel(tiny.make_model(vocab_size=len(tokenizer)))
    learner = Learner(model, torch.float32, TrainerSettings(), SupervisedLoss(), temperature=1)
    torch.testing.assert_close(compute_flat_gradient(learner, samples), torch.cat(gradients), atol=1e-5, rtol=1e-3)
