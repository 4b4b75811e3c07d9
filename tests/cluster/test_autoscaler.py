"""Ray's own autoscaler, with the provider that starts its nodes on this machine."""

import json

import pytest
from processes import ROLLOUT, run_process
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
from ray_nodes import run_cluster

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("forked_workers")]
CONFIG = {
    "cluster_name": "test",
    "max_workers": 1,
    **{f"{role}setup_commands": [] for role in ("", "head_", "worker_")},
    **{f"{role}_start_ray_commands": [] for role in ("head", "worker")},
    "file_mounts": {},
    "cluster_synced_files": [],
    "auth": {},
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": FAKE_HEAD_NODE_ID,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 1, "GPU": 1}, "node_config": {}, "max_workers": 0},
        "gpu": {"resources": {"CPU": 1, "GPU": 2, "object_store_memory": 2**28}, "node_config": {}, "max_workers": 1},
    },
}


def test_train_waits_for_autoscaled_gpus_and_rejects_infeasible_request(tiny_model, tiny_tasks, tmp_path):
    (tmp_path / "cluster.json").write_text(json.dumps(CONFIG))
    with run_cluster(tmp_path) as cluster:
        cluster.start_head(
            *("--num-gpus", 1, "--include-dashboard", "false", "--autoscaling-config", tmp_path / "cluster.json"),
            RAY_enable_autoscaler_v2="1",
            RAY_FAKE_CLUSTER="1",
            RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
            RAY_NODE_TYPE_NAME="ray.head.default",
            AUTOSCALER_UPDATE_INTERVAL_S="5",
        )
        command = [ROLLOUT, "train", "--policy.model", tiny_model, "--env.tasks", tiny_tasks, "--steps", 1]
        options = {"env": cluster.environment, "timeout": 90}
        stderr = run_process(*command, "--trainer.ranks", 4, "--out", tmp_path / "run", status=2, **options).stderr
        assert "has no node type that can provide 4 GPU(s) for the learner. The run needs 5 in total" in stderr
        run_process(*command, "--trainer.ranks", 2, "--out", tmp_path / "run", **options)
    assert list(tmp_path.glob("run/checkpoints/step-000001/rank-1-of-2-*"))
