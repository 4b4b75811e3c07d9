import pytest

from envs.errors import InputError
from rollout.cluster.placement import plan_placement
from rollout.settings import PolicySettings


@pytest.mark.parametrize(
    ("node_gpus", "options", "ranks", "expected"),
    [
        ([0], {}, 1, (1, 0, 0, False)),
        ([0], {"replicas": 5}, 0, (5, 0, 0, False)),
        ([1], {}, 1, (1, 0.3, 0.7, False)),
        ([1], {"replicas": 3}, 0, (3, 0.333, 0, False)),
        ([2], {}, 1, (1, 1, 1, True)),
        ([8], {}, 0, (8, 1, 0, False)),
        ([8], {"tensor_parallel_size": 2}, 1, (3, 2, 1, True)),
        ([8, 8], {"tensor_parallel_size": 4}, 6, (2, 4, 1, True)),
        ([0], {}, 2, (1, 0, 0, False)),
        ([0, 4, 3], {"tensor_parallel_size": 2}, 1, (3, 2, 1, True)),
    ],
)
def test_plan_placement_allocates_replicas_and_gpus(node_gpus, options, ranks, expected):
    placement = plan_placement(PolicySettings(backend="vllm", **options), ranks, node_gpus, cores=8)
    assert (placement.replicas, placement.policy.gpus, placement.learner.gpus, placement.is_disaggregated) == expected


@pytest.mark.parametrize(
    ("node_gpus", "options", "message"),
    [
        ([2], {"replicas": 2}, "need 3 GPUs; the cluster's nodes have 2"),
        ([1], {"tensor_parallel_size": 2}, "need 3 GPUs"),
        ([2, 2, 2], {"tensor_parallel_size": 4}, "on one node.* 2, 2, 2"),
    ],
)
def test_plan_placement_reports_required_and_available_gpus_when_too_few(node_gpus, options, message):
    with pytest.raises(InputError, match=message):
        plan_placement(PolicySettings(backend="vllm", **options), 1, node_gpus, cores=8)


def test_plan_placement_uses_absent_gpus_only_with_autoscaler(monkeypatch):
    monkeypatch.setattr("rollout.cluster.placement._get_vllm_device_type", lambda: "gpu")
    placement = plan_placement(PolicySettings(replicas=3, tensor_parallel_size=2), 4, [0], cores=8, can_autoscale=True)
    assert (placement.backend, placement.gpus) == ("vllm", 10)
    assert plan_placement(PolicySettings(), 1, [0], cores=8).backend == "embedded"
    with pytest.raises(InputError, match="need 2 GPUs; the cluster's nodes have 0"):
        plan_placement(PolicySettings(backend="vllm"), 1, [0], cores=8)


@pytest.mark.parametrize(
    ("node_gpus", "tp_size", "expected"), [([0, 8, 8], 2, True), ([3, 3], 2, False), ([1], 1, False)]
)
def test_plan_placement_reserves_learner_first_unless_replica_might_not_fit(node_gpus, tp_size, expected):
    assert (
        plan_placement(PolicySettings(backend="vllm", tensor_parallel_size=tp_size), 1, node_gpus, 8).learner_first
        == expected
    )


def test_plan_placement_divides_cores_between_overlapping_roles():
    settings = PolicySettings(backend="embedded", replicas=2)
    placements = [plan_placement(settings, 1, [0], cores=8, overlap=overlap) for overlap in (False, True)]
    assert [(placement.policy.threads, placement.learner.threads) for placement in placements] == [(4, 8), (2, 4)]
