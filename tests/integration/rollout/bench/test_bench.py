import pytest

from rollout.bench.sweep import run_sweep
from rollout.settings import RolloutSettings


@pytest.mark.slow
def test_sweep_reports_cache_hits_of_embedded_engine(cluster, tiny_model, tiny_tasks):
    settings = RolloutSettings(
        env={"tasks": tiny_tasks}, policy={"model": str(tiny_model), "backend": "embedded"}, sampling={"max_tokens": 4}
    )
    [point] = run_sweep(settings, episodes=16, repeats=2)
    assert (point["episodes"], point["simulated"], point["tasks_repeat"], len(point["runs"])) == (16, False, False, 2)
    assert 0.5 < point["cache_hits"] < 1
    assert 0 <= point["policy_idle"] < 1
