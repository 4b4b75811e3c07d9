from types import SimpleNamespace

import pytest

from rollout.weight_transfer.base import WeightMismatchError
from trainer.monitors import LogprobDiffMonitor, ZeroAdvantageError, ZeroAdvantageMonitor


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"reward": 1}, "harder tasks"),
        ({"cut_rate": 0.9}, "90% of completions are truncated"),
        ({"valid_rate": 0.1}, "Only 10%"),
        ({"reward": 0}, "easier tasks"),
        ({"entropy": 0.0123}, "entropy is 0.012"),
    ],
)
def test_zero_advantage_monitor_raises_only_after_consecutive_steps_and_names_cause(overrides, message):
    monitor, metrics = ZeroAdvantageMonitor(2), {"reward": 0.5, "cut_rate": 0, "valid_rate": 1} | overrides
    for trained_episodes in (0, 3, 0):
        monitor.record_step(metrics | {"trained_episodes": trained_episodes})
    with pytest.raises(ZeroAdvantageError, match=message):
        monitor.record_step(metrics | {"trained_episodes": 0})


def test_logprob_diff_monitor_probes_again_only_after_an_update_or_a_mismatch(monkeypatch):
    monkeypatch.setattr("trainer.monitors.sample_probes", lambda *_, seed: [])
    service, diffs = SimpleNamespace(version=0), iter([0.01, 0.2, 0.02, 0.3, 0.4, 0.5])
    monitor = LogprobDiffMonitor(service, SimpleNamespace(call_on_ranks=lambda *_: [next(diffs)]), max_diff=0.1)

    def record_steps(*steps):
        return [monitor.record_step(step, None) for step in steps]

    assert record_steps(1, 2) == [0.01, 0.01]
    service.version = 1
    assert record_steps(3, 4, 5) == [0.2, 0.02, 0.02]
    service.version = 2
    assert record_steps(6, 7) == [0.3, 0.4]
    with pytest.raises(WeightMismatchError, match=r"now by 0\.500"):
        record_steps(8)
