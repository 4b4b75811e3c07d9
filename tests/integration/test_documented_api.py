"""The Python examples in docs/rollouts.md, and what the core modules import."""

import sys

import pytest
import tiny
from doc_examples import extract_code_blocks
from processes import run_process

from rollout.dump.reader import read_rows


def test_episode_runner_policies_and_learner_do_not_import_ray():
    modules = "rollout.episode_runner, rollout.policy.embedded, rollout.policy.vllm, trainer.checkpoint"
    assert run_process(sys.executable, "-c", f"import sys, {modules}; print('ray' in sys.modules)").stdout == "False\n"


@pytest.mark.slow
def test_documented_service_example_samples_from_updated_weights(cluster, capsys):
    example, _ = extract_code_blocks("docs/rollouts.md", "python")
    exec(example, {})
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["1"] * 8


@pytest.mark.slow
def test_documented_function_example_trains_and_collects(cluster, tmp_path, monkeypatch):
    """A tiny model replaces the default one, in a directory of its name."""
    _, example = extract_code_blocks("docs/rollouts.md", "python")
    tiny.save_model(tmp_path / tiny.REAL_MODEL)
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert [len(list(read_rows(name))) for name in ("runs/mine", "runs/dump")] == [4 * 2, 36]
