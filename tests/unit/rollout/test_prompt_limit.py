import sys

import pyarrow
import pytest
import tiny
from processes import run_process
from pyarrow import parquet

from envs.errors import InputError
from envs.tasks import Task
from rollout.preflight import build_episode_runner
from rollout.prompt_limit import check_prompt_estimate, reject_oversized_prompts
from rollout.settings import RolloutSettings

TASK = Task(task_id="big", prompt="word " * 200_000 + "?", gold="1")
SCRIPT = """
import sys
from rollout_cli.main import main

try:
    main()
except SystemExit as error:
    print(error.code, {"torch", "transformers"} & sys.modules.keys())
"""


def test_only_a_prefix_of_an_oversized_prompt_is_tokenized():
    chunks = []
    with pytest.raises(InputError, match=r"file: big: .* 1000001 characters, .* context length \(8192\)"):
        check_prompt_estimate(TASK, lambda text: chunks.append(text) or text.split(), 8192, "file")
    assert sum(map(len, chunks)) < len(TASK.prompt) / 10


def test_prompt_that_fills_the_context_is_left_to_the_exact_check():
    chunks = []
    check_prompt_estimate(TASK, lambda text: chunks.append(text) or text.split(), len(TASK.prompt.split()), "file")
    assert "".join(chunks) == TASK.prompt


def test_preflight_estimates_the_prompts_of_any_source(tiny_model):
    with pytest.raises(InputError, match="1000001 characters"):
        build_episode_runner(RolloutSettings(policy={"model": tiny_model}), [TASK])


def test_limit_is_the_models_unless_max_context_is_set(tiny_model):
    for options, limit in [({}, tiny.SIZES["max_position_embeddings"]), ({"max_context": 100}, 100)]:
        with pytest.raises(InputError, match=rf"context length \({limit}\)"):
            reject_oversized_prompts(RolloutSettings(policy={"model": tiny_model} | options), [TASK])


def run_command(*arguments):
    """Return the exit status of `rollout`, followed by the large modules that it imported, and its error output."""
    result = run_process(sys.executable, "-c", SCRIPT, *arguments)
    return result.stdout.strip(), result.stderr


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("train", "--env.tasks"),
        ("train", "--eval.tasks"),
        ("collect", "--env.tasks"),
        ("eval", "--env.tasks"),
        ("serve", "--env.tasks"),
    ],
)
def test_oversized_prompt_is_rejected_before_the_large_imports(command, flag, tiny_model, tmp_path):
    row = {"task_id": "big", "prompt": TASK.prompt.replace(" ", "\n"), "gold": "1"}
    parquet.write_table(pyarrow.Table.from_pylist([row]), path := tmp_path / "tasks.parquet")
    options = ("--port", "0") if command == "serve" else ("--out", tmp_path / "run")
    status, errors = run_command(command, flag, path, "--policy.model", tiny_model, *options)
    assert (status, f"{path}: big: the prompt has" in errors) == ("2 set()", True)


def test_train_rejects_a_malformed_task_file_before_the_large_imports(tmp_path):
    (path := tmp_path / "tasks.jsonl").write_text('{"prompt": "1 + 1?", "gold": "2"}\n{"prompt": \n')
    status, errors = run_command("train", "--env.tasks", path, "--out", tmp_path / "run")
    assert (status, f"{path}:2" in errors) == ("2 set()", True)
