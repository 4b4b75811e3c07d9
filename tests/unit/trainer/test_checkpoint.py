import pytest
import torch
from learners import make_learner, make_random_samples, run_train_step

from envs.errors import InputError
from trainer import checkpoint
from trainer.state import TrainState


def test_checkpoint_restores_learner_exactly_and_incomplete_one_is_skipped(tmp_path):
    original, restored = make_learner(dtype=torch.bfloat16), make_learner(dtype=torch.bfloat16)
    samples = make_random_samples(0)
    for step in (1, 2):
        run_train_step(original, samples)
        state = TrainState(step, step, (0, 7))
        checkpoint.commit_checkpoint([checkpoint.save_shard(original, state, tmp_path)], state, tmp_path)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000002"]
    incomplete_directory = TrainState(3).get_checkpoint_directory(tmp_path)
    incomplete_directory.mkdir()
    (incomplete_directory / "rank-0-of-1-0.safetensors").write_bytes(b"half")

    assert checkpoint.read_latest_state(tmp_path) == state
    checkpoint.load_shard(restored, state, tmp_path)
    assert run_train_step(original, samples) == run_train_step(restored, samples)
    assert all(original.master_weights[name].equal(master) for name, master in restored.master_weights.items())
    with pytest.raises(InputError, match="is corrupt"):
        checkpoint.load_shard(restored, TrainState(3), tmp_path)


def test_commit_keeps_newest_complete_checkpoints(tmp_path):
    for step in (1, 999_998, 999_999):
        checkpoint.commit_checkpoint([], TrainState(step), tmp_path, keep_count=3)
    TrainState(1_000_001).get_checkpoint_directory(tmp_path).mkdir()
    checkpoint.commit_checkpoint([], TrainState(1_000_000), tmp_path, keep_count=2)
    assert {path.name for path in tmp_path.glob("checkpoints/*")} == {"step-999999", "step-1000000"}
