import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from envs.errors import InputError
from trainer.shared_gpu import plan_memory

GIB = 2**30


def plan_in_gib(total, weights, free, activations, replicas=1):
    return plan_memory(total * GIB, weights * GIB, free * GIB, activations * GIB, replicas)


@pytest.mark.parametrize(
    ("weights", "free", "activations", "cache", "is_released"),
    [(3, 52, 18, 24.6, False), (15, 63, 35, 41.6, True)],
    ids=["1.5B", "7B with LoRA"],
)
def test_cache_is_released_only_if_activations_would_halve_it(weights, free, activations, cache, is_released):
    arguments = plan_in_gib(80, weights, free, activations).engine_arguments
    assert arguments["kv_cache_memory_bytes"] == pytest.approx(cache * GIB)
    assert arguments["enable_sleep_mode"] == is_released


def test_plan_reports_free_and_required_memory_when_replica_does_not_fit():
    with pytest.raises(InputError, match=r"has 4\.0 GiB free.*need 6\.2 GiB\. Use policy\.lora_rank"):
        plan_in_gib(24, 3, 4, 10)


@given(st.integers(8, 200), st.integers(1, 30), st.integers(1, 200), st.integers(0, 60), st.integers(1, 3))
def test_replicas_fit_beside_idle_learner_and_can_resume(total, weights, free, activations, replicas):
    assume(replicas * (weights + 0.08 * total + 4) < free <= total)
    arguments, resume_bytes = plan_in_gib(total, weights, free, activations, replicas)
    cache_bytes = replicas * arguments["kv_cache_memory_bytes"]
    spare_bytes = (free - replicas * weights) * GIB
    assert 0 < cache_bytes <= spare_bytes - replicas * 3 * GIB
    assert 0 < arguments["gpu_memory_utilization"] * total <= free / replicas
    if arguments["enable_sleep_mode"]:
        assert cache_bytes < resume_bytes < spare_bytes
    else:
        assert cache_bytes + activations * GIB + resume_bytes < spare_bytes
