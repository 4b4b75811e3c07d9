"""vLLM and the learner alternate on one GPU. Without CUDA, Ray is told that it has one, and both use the CPU."""

import pytest
import ray
import tiny
import torch
from processes import list_named_actors, read_records

from rollout.cluster.connection import connect_to_ray
from trainer.learner.worker_group import LearnerGroup
from trainer.loop import train
from trainer.settings import TrainSettings

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("no_cluster")]
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
RELEASED_CACHE = tiny.SMALL_GPU_CACHE | {"enable_sleep_mode": True}


@pytest.mark.parametrize(
    ("engine_arguments", "has_teacher"),
    [
        pytest.param({}, False, id="cpu"),
        pytest.param({}, True, id="teacher on cpu", marks=pytest.mark.long),
        pytest.param(RELEASED_CACHE, False, id="released cache", marks=ON_GPU),
        pytest.param({}, True, id="teacher on gpu", marks=ON_GPU),
    ],
)
def test_unfinished_episodes_carry_over_updates_and_a_learner_restart(
    engine_arguments, has_teacher, tiny_tasks, tmp_path, monkeypatch, caplog, forked_workers
):
    train_step, pause_states = LearnerGroup.train_step, []

    def record_pause_and_train(learner, *arguments):
        [replica] = list_named_actors("policy replica")
        pause_states.append(ray.get(replica.__ray_call__.remote(lambda actor: actor._policy._pause._reasons)))
        if len(pause_states) == 3:
            ray.kill(*learner.actors)
        return train_step(learner, *arguments)

    monkeypatch.setattr(LearnerGroup, "train_step", record_pause_and_train)
    model, vllm = tiny.save_model(tmp_path / "model", head_dim=64), engine_arguments | {"enforce_eager": True}
    teacher = tiny.save_model(tmp_path / "teacher", "qwen3", seed=1) if has_teacher else None
    settings = TrainSettings(
        steps=5,
        group_size=4,
        env={"tasks": tiny_tasks, "system_prompt": "", "attempts": 1},
        policy={"model": model, "backend": "vllm", "vllm": vllm | {"max_num_seqs": 12}},
        sampling={"max_tokens": 60, "temperature": 1},
        trainer={"groups_per_step": 2, "learning_rate": 1e-4, "focus": False, "teacher": teacher},
    )
    with connect_to_ray(num_cpus=1, num_gpus=1):
        train(settings, tmp_path / "run", advantages=lambda rewards: [(-1.0) ** n for n in range(len(rewards))])
    steps = read_records(tmp_path / "run/metrics.jsonl")
    assert pause_states == [{"learner"}] * 8  # Five steps, one failure, and two replayed steps.
    assert [(step["policy_version"], step["trained_episodes"]) for step in steps] == [(n, 8) for n in range(1, 6)]
    assert max(step["staleness"] for step in steps) == 1
    assert max(step["logprob_gap"] for step in steps) < 0.1
    assert all(step.get("teacher_kl", 0) > 0.1 for step in steps) == has_teacher
    assert "Replacing" not in caplog.text
