import tiny

from rollout.run.directory import open_run
from trainer.settings import TrainSettings
from trainer.trackers import open_trackers, prefix_eval_metrics


def test_wandb_receives_settings_and_all_steps_but_no_secret(tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = TrainSettings(seed=987654, policy={"vllm": {"hf_token": "secret-value"}})
    with (
        open_run(tmp_path / "run", "train", settings, tiny.make_tasks(11)) as run,
        open_trackers(["wandb"], run, [{"step": 1, "reward": 0.4375}]) as log_metrics,
    ):
        log_metrics(prefix_eval_metrics({"step": 1, "reward": 0.8125, "reward_low": None}))
    [log_bytes] = (path.read_bytes() for path in tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert all(text in log_bytes for text in (b"987654", b"0.4375", b"eval/reward", b"0.8125"))
    assert b"secret-value" not in log_bytes
