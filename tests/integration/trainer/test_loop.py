"""End-to-end training on Ray, with a tiny model whose one-token completions are sometimes correct."""

import json
import logging
from statistics import mean

import pyarrow.parquet as pq
import pytest
import ray
import tiny
from processes import read_records
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout.collect import collect
from rollout.dump.reader import read_rows
from rollout.settings import RolloutSettings
from rollout.weight_transfer.base import WeightMismatchError
from trainer.loop import train
from trainer.monitors import ZeroAdvantageError
from trainer.settings import TrainSettings

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def make_settings(tiny_model, tiny_tasks):
    def build_settings(steps, backend="embedded", model=tiny_model, lora_rank=None, **trainer):
        return TrainSettings(
            steps=steps,
            env={"tasks": tiny_tasks, "system_prompt": ""},
            policy={"model": model, "backend": backend, "lora_rank": lora_rank},
            sampling={"max_tokens": 1, "temperature": 1},
            trainer={"learning_rate": 3e-3, "groups_per_step": 3} | trainer,
        )

    return build_settings


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("embedded", {}),
        ("embedded", {"max_staleness": 2, "kl_coefficient": 0.01}),
        ("embedded", {"max_staleness": 1, "loss": "cispo", "scale_advantages": False}),
        ("embedded", {"loss": "gspo", "ranks": 2}),
        ("embedded", {"lora_rank": 8, "kl_coefficient": 0.01}),
        pytest.param("vllm", {"lora_rank": 8, "max_staleness": 1}, marks=pytest.mark.vllm),
        pytest.param("vllm", {"max_staleness": 1}, marks=pytest.mark.vllm),
    ],
)
def test_training_learns_without_warnings_within_staleness_bound(make_settings, backend, options, tmp_path, caplog):
    if "lora_rank" in options:
        # An adapter leaves the final norm and the head frozen. With the initial ones, no reward above 0.76 is possible.
        module = tiny.make_model()
        module.model.norm.weight.data *= 2
        module.save_pretrained(tiny.save_model(tmp_path / "model"))
        options = options | {"model": str(tmp_path / "model")}
    settings = make_settings(50, backend, patience=50, **options)
    train(settings, tmp_path / "run")
    steps = read_records(tmp_path / "run/metrics.jsonl")
    assert [step["step"] for step in steps] == list(range(1, 51))
    min_final_reward = 0.6
    rewards = [step["first_attempt_reward"] for step in steps]
    assert rewards[0] < 0.3 < min_final_reward < mean(rewards[-3:])
    assert max(step["staleness"] for step in steps) == options.get("max_staleness", 0)
    assert max(step["logprob_gap"] for step in steps) < 0.1
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    model_directory = tmp_path / "run/model"
    assert AutoTokenizer.from_pretrained(model_directory).chat_template == tiny.CHATML
    assert not AutoModelForCausalLM.from_pretrained(model_directory, output_loading_info=True)[1]["missing_keys"]
    if options in ({}, {"max_staleness": 1}) or (backend == "embedded" and "lora_rank" in options):
        policy = {"model": str(model_directory), "backend": backend}
        collect(RolloutSettings(env=settings.env, sampling=settings.sampling, policy=policy), tmp_path / "dump")
        rows = read_records(*tmp_path.glob("dump/data/*.jsonl"))
        assert mean(row["metadata"]["step_rewards"][0] for row in rows) > min_final_reward


def test_zero_advantage_steps_stop_training_with_cause(make_settings, tmp_path):
    with pytest.raises(ZeroAdvantageError, match=r"For 2 steps.*all advantages are zero.*Raise sampling\.max_tokens"):
        train(make_settings(9, patience=2), tmp_path, advantages=lambda rewards: [0.0] * len(rewards))
    assert [step["policy_version"] for step in read_records(tmp_path / "metrics.jsonl")] == [0, 0]
    assert (tmp_path / "checkpoints/step-000002/state.json").exists()


def inject_fault(patch_policy):
    """Return an `on_start` callback that calls `patch_policy` in each replica, before the first weight sync."""
    return lambda service: ray.get(
        [replica.__ray_call__.remote(lambda actor: patch_policy(actor._policy)) for replica in service.replicas]
    )


@pytest.mark.parametrize(
    ("first_dropped_version", "is_acknowledged", "message"),
    [
        (-1, True, "failed the test of weight updates: the update was dropped"),
        (2, False, "update was dropped: a policy replica is at version 1, not 2"),
        (2, True, "For 3 steps.*updates are not taking effect"),
    ],
)
def test_dropped_weight_updates_stop_training(make_settings, first_dropped_version, is_acknowledged, message, tmp_path):
    def drop_updates(policy):
        update_weights = policy.update_weights

        async def update_or_drop(weights):
            if weights.version < first_dropped_version:
                await update_weights(weights)
            elif is_acknowledged:
                policy.version = weights.version
            return 0

        policy.update_weights = update_or_drop

    with pytest.raises(WeightMismatchError, match=message):
        train(make_settings(20, max_staleness=1), tmp_path, on_start=inject_fault(drop_updates))


def test_dropped_adapter_update_stops_training(make_settings, tmp_path):
    on_start = inject_fault(lambda policy: setattr(policy, "_updatable_tensors", {}))
    with pytest.raises(WeightMismatchError, match="the update was dropped"):
        train(make_settings(2, lora_rank=4), tmp_path, on_start=on_start)


@pytest.mark.parametrize("backend", ["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_stale_output_head_stops_training(make_settings, backend, tmp_path):
    def freeze_head(policy):
        stale_weight = policy._model.module.lm_head.weight.detach().clone()
        policy._model.compute_logits = lambda hidden: hidden @ stale_weight.T

    def use_stock_vllm_reload(policy):
        collective_rpc = policy._engine.collective_rpc
        policy._engine.collective_rpc = lambda method, args: collective_rpc("load_staged_weights", args=args)

    on_start = inject_fault(freeze_head if backend == "embedded" else use_stock_vllm_reload)
    with pytest.raises(WeightMismatchError, match="output head is stale"):
        train(make_settings(2, backend), tmp_path, on_start=on_start)


@pytest.mark.vllm
def test_vllm_loads_weights_whose_checkpoint_layout_differs(make_settings, tmp_path):
    model = tiny.save_model(tmp_path / "experts", "qwen3_moe")
    train(make_settings(2, "vllm", model), tmp_path / "run")
    assert read_records(tmp_path / "run/metrics.jsonl")[-1]["logprob_gap"] < 0.1


def test_coding_agent_learns_tool_call_that_passes_check(tmp_path):
    """Half of this model's vocabulary is complete tool calls, of which one in four writes the expected content."""
    tokenizer = tiny.make_tokenizer()
    arguments = [{"file_path": "a", "content": "no" if n % 4 else "yes"} for n in range(320)]
    calls = [json.dumps({"name": "write_file", "arguments": values, "n": n}) for n, values in enumerate(arguments)]
    tokenizer.add_tokens([f"<tool_call>{call}</tool_call>" for call in calls])
    tiny.make_model(vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "Go", "check": {"command": "grep -qx yes a"}}))
    env = {"name": "coding", "tasks": tmp_path / "tasks.jsonl", "tools": ["write_file"], "system_prompt": ""}
    settings = TrainSettings(
        steps=12,
        env=env | {"attempts": 1, "max_turns": 2},
        policy={"model": str(tmp_path / "model"), "backend": "embedded"},
        sampling={"max_tokens": 1, "temperature": 1},
        trainer={"learning_rate": 1e-2, "groups_per_step": 2},
    )
    train(settings, tmp_path / "run")
    steps = read_records(tmp_path / "run/metrics.jsonl")
    assert steps[0]["reward"] < 0.4 < 0.7 < steps[-1]["reward"]
    assert max(step["logprob_gap"] for step in steps) < 0.1
    row = list(read_rows(tmp_path / "run"))[-1]
    assert [message["role"] for message in row["messages"]] == ["user", "assistant", "tool", "assistant", "tool"]
    assert sum(pq.read_table(tmp_path / "run/tokens").to_pylist()[-1]["mask"]) == 2
