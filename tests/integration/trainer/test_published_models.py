"""`rollout train` on checkpoints in the layouts of current models, with their chat templates."""

import pytest
from processes import read_records
from published_models import LAYOUTS, list_vllm_options, read_tensors, save_checkpoint
from run_assertions import format_flags, make_training_options

from rollout.collect import collect
from rollout.dump.reader import read_rows
from rollout.settings import RolloutSettings
from rollout_cli.main import app

pytestmark = pytest.mark.usefixtures("cluster")

_CI_CASES = {"qwen3_5-embedded"}


def create_case(name, policy, rank_count=1):
    parts = [name, policy["backend"], "lora" * ("lora_rank" in policy), "sharded" * (rank_count > 1)]
    case_id = "-".join(filter(None, parts))
    marks = [pytest.mark.vllm] * (policy["backend"] == "vllm") + [pytest.mark.long] * (case_id not in _CI_CASES)
    return pytest.param(name, policy, rank_count, marks=marks, id=case_id)


@pytest.mark.parametrize(
    ("name", "policy", "rank_count"),
    [
        *(create_case(name, {"backend": "embedded"} | lora) for name in LAYOUTS for lora in ({}, {"lora_rank": 8})),
        *(create_case(name, {"backend": "embedded"}, 2) for name in ("qwen3_5_moe", "gemma4", "mistral3")),
        *(create_case(name, policy) for name in ("qwen3_5", "gemma4", "gpt_oss") for policy in list_vllm_options(name)),
    ],
)
def test_train_command_updates_and_saves_the_model(name, policy, rank_count, tiny_tasks, tmp_path):
    model, out = save_checkpoint(tmp_path / "base", name), tmp_path / "run"
    options = make_training_options(model, tiny_tasks, 2, learning_rate=3e-3, ranks=rank_count, max_staleness=0)
    options["policy"] |= policy
    app(["train", f"--out={out}", *format_flags(options)])
    steps = read_records(out / "metrics.jsonl")
    assert [step["grad_norm"] > 0 for step in steps] == [True, True]
    assert max(step["logprob_gap"] for step in steps) < (0.05 if policy.get("dtype") == "bfloat16" else 1e-3)
    original, saved = read_tensors(model), read_tensors(out / "model")
    assert saved.keys() == original.keys()
    assert not all(saved[key].equal(original[key].to(saved[key].dtype)) for key in saved)
    if policy["backend"] == "vllm" and "lora_rank" not in policy:
        policy = options["policy"] | {"model": str(out / "model")}
        collect(RolloutSettings(env=options["env"], sampling=options["sampling"], policy=policy), tmp_path / "dump")
        assert list(read_rows(tmp_path / "dump"))
