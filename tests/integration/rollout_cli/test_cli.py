import json
import os
import sys
from pathlib import Path

import pytest
import tiny
from processes import (
    ROLLOUT,
    filter_running_processes,
    list_descendants,
    read_records,
    run_process,
    start_process,
    wait_until,
)
from repository import ROOT

from envs.errors import InputError
from rollout.settings import RolloutSettings
from rollout_cli.config import load_settings
from rollout_cli.main import main
from trainer.loop import train
from trainer.settings import TrainSettings


@pytest.fixture
def run_cli(no_cluster, monkeypatch, capsys, tmp_path):
    """Return a function that runs the CLI in this process, in an empty directory. Starting Ray fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))

    def call_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["rollout", *map(str, arguments)])
        try:
            main()
        except SystemExit as error:
            return error.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return call_main


def test_help_imports_no_slow_library():
    output = run_process(sys.executable, "-X", "importtime", ROLLOUT, "--help")
    imported = {line.rpartition("|")[2].strip() for line in output.stderr.splitlines()}
    assert "train" in output.stdout
    assert "cyclopts" in imported
    assert not imported & {"torch", "ray", "transformers", "numpy"}


@pytest.mark.parametrize(
    ("arguments", "files", "message"),
    [
        ("train --stpes 2", {}, "Did you mean --steps"),
        ("train --steps 0", {}, "steps: Input should be greater than 0"),
        ("train --steps two", {}, "steps: Input should be a valid integer"),
        ("train --trainer.learning-rate nan", {}, "trainer.learning_rate: Input should be a finite"),
        ("train --policy.backend vlm", {}, "vllm"),
        ("train --sampling.top-p 0.9", {}, "cannot be used in training"),
        ("train --sampling.top-k 5", {}, "cannot be used in training"),
        ("train --sampling.temperature 0", {}, "sampling.temperature"),
        ("train --group-size 1", {}, "at least 2"),
        ("train --policy.backend scripted", {}, "cannot be trained on"),
        ("train --policy.backend embedded --policy.tensor-parallel-size 2", {}, "needs the vllm backend"),
        ("train --policy.vllm.logprobs-mode raw_logits", {}, "policy.vllm.logprobs_mode cannot be set"),
        ("train --policy.base-url http://localhost:1/v1", {}, "cannot be trained"),
        ("train --env.tasks t.txt", {"t.txt": "Hello"}, "training needs a reward"),
        ("eval --env.tasks t.txt", {"t.txt": "Hello"}, "evaluation needs a reward"),
        ("eval a.toml", {"a.toml": "[eval]\ntasks = 'held.csv'"}, "held.csv"),
        ("train --eval.tasks t.txt", {"t.txt": "Hello"}, "t.txt: "),
        ("train --trackers mlflow", {}, "tensorboard"),
        ("train --sampling.temperature 3", {}, "less than or equal to 2"),
        ("compare . .", {}, "is not a run directory"),
        ("view nowhere --port 0", {}, "no such file"),
        ("collect --policy.backend openai", {}, "needs policy.base_url"),
        ("collect --policy.base-url localhost:1", {}, "must be a URL"),
        ("collect --policy.base-url http://me:pw@localhost:1", {}, "must not contain a secret"),
        ("collect --policy.base-url http://localhost:1/v1?api-version=1&sig=x", {}, "must not contain a secret"),
        ("collect --policy.base-url http://localhost:1/v1?code=x", {}, "must not contain a secret"),
        ("collect --policy.base-url http://localhost:1 --policy.api-key-env sk-1", {}, "not the key"),
        ("collect --policy.base-url http://localhost:1 --policy.api-key-env NO_SUCH", {}, "NO_SUCH is not set"),
        ("collect --policy.base-url http://localhost:1 --policy.input-price 1", {}, "Set both"),
        ("collect --policy.max-cost 1", {}, "a setting of the openai backend"),
        ("collect --env.name coding", {}, "needs env.tasks"),
        ("collect --env.max-turns 3", {}, "Add --env.name coding"),
        ("collect --env.tasks t.csv --env.columns.prompt q", {"t.csv": "question,answer\nWhy?,1"}, "t.csv"),
        (
            "collect --policy.base-url http://localhost:1 --out s3://key:secret@bucket/x",
            {},
            "must not contain a secret",
        ),
        ("train --out nosuch://bucket/x", {}, "cannot be opened"),
        ("tasks --out mock:///x", {}, "not a URI"),
        ("bench --sweep.replicas 1 0", {}, "--sweep.replicas"),
        ("collect --env.name coding --env.tasks t.csv", {"t.csv": "prompt,check\nGo,no-such -q"}, "runs no-such,"),
        ("export . --out a", {}, "is not a run directory"),
        ("train a.toml", {}, "a.toml: No such file"),
        ("train a.toml", {"a.toml": "steps = 2\nseed =\n"}, "line 2"),
        (
            "train a.toml",
            {"a.toml": "[trainer]\n\nlerning_rate = 1"},
            "a.toml:3: there is no setting trainer.lerning_rate. Did you mean trainer.learning_rate?",
        ),
        ("train a.toml", {"a.toml": "[env]\nsteps = 1"}, "Did you mean steps?"),
        ("train a.toml", {"a.toml": "steps = true"}, "a.toml:1: steps"),
        ("collect a.toml", {"a.toml": "[env]\nworkers = -1"}, "a.toml:2: env.workers"),
        ("train --env.tasks t.jsonl", {"t.jsonl": '\n{"prompt": "?"'}, "t.jsonl:2"),
        ("train --policy.model ./no/such/folder", {}, "is not a directory"),
        ("collect --policy.model .", {}, "has no config.json"),
        ("collect --policy.model .", {"config.json": "{}"}, "no weights"),
        ("collect --policy.model .", {"config.json": "{", "model.safetensors": ""}, "cannot be read"),
        (
            "train --policy.model MODEL --policy.max-context 20 --sampling.max-tokens 20",
            {},
            "must be below policy.max_context",
        ),
        ("train --policy.model MODEL --policy.max-context 300", {}, "se-log-5xx: the prompt has"),
        ("train --policy.model MODEL --out a", {"a": ""}, "not a run directory"),
        (
            "grade --replies r",
            {"r": '{"task_id": "ma-edges", "reply": ""}\n{"task_id": "x", "reply": ""}'},
            "r:2: there is no task 'x'",
        ),
        ("grade --replies r", {"r": '{"task_id": "ma-edges", "reply": {"answer": "1"}}'}, "r:1: a line needs"),
    ],
)
def test_invalid_input_prints_one_error_before_ray_starts(run_cli, tiny_model, arguments, files, message):
    for name, text in files.items():
        Path(name).write_text(text)
    exit_code, stdout, stderr = run_cli(*arguments.replace("MODEL", tiny_model).split())
    assert (exit_code, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr
    assert not Path("runs").exists()


def test_train_rejects_corrupt_weights_or_missing_chat_template(run_cli):
    tiny.save_model("model")
    weights = Path("model/model.safetensors")
    original_bytes = weights.read_bytes()
    weights.write_bytes(original_bytes[:-10])
    assert "model.safetensors cannot be read" in run_cli("train", "--policy.model", "model")[2]
    weights.write_bytes(original_bytes)
    Path("model/chat_template.jinja").unlink()
    assert "has no chat template" in run_cli("train", "--policy.model", "model")[2]


def test_collect_names_the_task_that_the_chat_template_rejects(run_cli):
    tiny.save_model("model")
    Path("model/chat_template.jinja").write_text("{{ raise_exception('no') if messages | length > 2 }}" + tiny.CHATML)
    Path("t.jsonl").write_text(json.dumps({"id": "long", "messages": [{"role": "user", "content": "Hi"}] * 3}))
    stderr = run_cli("collect", "--policy.model", "model", "--env.tasks", "t.jsonl")[2]
    assert "t.jsonl: long: The model's chat template rejects" in stderr


@pytest.mark.vllm
def test_unknown_vllm_argument_gets_a_suggestion(run_cli):
    assert "Did you mean max_num_seqs?" in run_cli("train", "--policy.vllm.max-num-seq", "4")[2]


def test_flags_override_only_their_own_config_keys(run_cli, monkeypatch):
    received_settings = []
    monkeypatch.setattr("rollout.collect.collect", lambda settings, *_: received_settings.append(settings))
    text = "\ufeffsteps = 5\r\nGroup-Size = 4\r\n[Policy]\r\nreplicas = 2\r\nvllm = {max_num_seqs = 4, seed = '1'}\r\n"
    Path("a.toml").write_text(text)
    flags = "--policy.backend scripted --policy.vllm.max-num-seqs 9 --policy.template-args.enable_thinking false"
    text_flags = [
        "--policy.replies",
        tiny.format_action(1),
        "--policy.replies",
        "{no",
        "--env.system-prompt",
        tiny.format_action(2),
    ]
    assert run_cli("collect", "a.toml", *flags.split(), *text_flags)[0] == 0
    policy = received_settings[0].policy
    assert (policy.replies, received_settings[0].env.system_prompt) == (
        [tiny.format_action(1), "{no"],
        tiny.format_action(2),
    )
    assert (received_settings[0].group_size, policy.replicas, policy.backend) == (4, 2, "scripted")
    assert (policy.vllm, policy.template_args) == ({"max_num_seqs": 9, "seed": "1"}, {"enable_thinking": False})


def test_train_function_takes_rollout_settings_with_trainer_defaults(no_cluster, tmp_path):
    with pytest.raises(InputError, match="must be at least 2"):
        train(RolloutSettings(group_size=1), tmp_path)
    assert TrainSettings.model_validate(RolloutSettings(seed=3)) == TrainSettings(seed=3)


def test_grade_scores_completions_of_generated_tasks(run_cli):
    assert run_cli("tasks", "--out", "default.jsonl")[0] == 0
    assert run_cli("tasks", "--out", "default.jsonl")[0] == 0  # Identical tasks need no --overwrite.
    for flags in (["--seed", 1], ["--instances", 2]):
        assert "add --overwrite" in run_cli("tasks", *flags, "--out", "default.jsonl")[2]
    assert Path("default.jsonl").read_bytes() == (ROOT / "tasks.jsonl").read_bytes()
    assert "72 tasks" in run_cli("tasks", "--instances", 2, "--seed", 3, "--split", "test", "--out", "t.jsonl")[1]
    tasks = read_records(Path("t.jsonl"))[::-1]
    replies = [
        (task["task_id"], text) for task in tasks for text in (json.dumps({"answer": task["gold"]}), task["gold"])
    ]
    Path("r.jsonl").write_text(
        "".join(json.dumps({"task_id": task_id, "reply": text}) + "\n" for task_id, text in replies)
    )
    _, stdout, _ = run_cli("grade", "--env.tasks", "t.jsonl", "--replies", "r.jsonl")
    expected = [{"task_id": task["task_id"], "score": score} for task in tasks for score in (1, 0)]
    assert [json.loads(line) for line in stdout.splitlines()] == expected


def test_shipped_configs_are_trainable():
    for config in ROOT.glob("configs/*.toml"):
        load_settings(TrainSettings, config).check_trainable()


def test_killed_collect_leaves_no_process_and_resumes(tiny_model, tmp_path):
    command = [ROLLOUT, "collect", "--policy.model", tiny_model, "--policy.backend", "scripted", "--out", tmp_path]
    with start_process(*command, "--policy.delay", 0.3, "--concurrency", 16) as process:
        wait_until(lambda: list(tmp_path.glob("data/*.jsonl")))
        children = list_descendants(process.pid)
    wait_until(lambda: not filter_running_processes(children), 60)
    rows_before = read_records(*sorted(tmp_path.glob("data/*.jsonl")))
    assert "episodes are already stored" in run_process(*command).stderr
    rows = read_records(*sorted(tmp_path.glob("data/*.jsonl")))
    assert rows[: len(rows_before)] == rows_before
    assert len(rows_before) < len(rows) == len({row["metadata"]["session_id"] for row in rows}) == 36 * 8


def test_closed_stdout_exits_141_without_error_message(tmp_path):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with start_process(ROLLOUT, "tasks", "--out", tmp_path / "a.jsonl", stdout=write_fd) as process:
        os.close(write_fd)
        assert (process.stderr.read(), process.wait()) == ("", 141)
