import numpy as np
import pytest
import ray
import tiny
from processes import wait_until

from envs.errors import RolloutError
from rollout.cluster.connection import connect_to_ray
from rollout.cluster.placement import place_actors
from rollout.service import RolloutService
from rollout.settings import RolloutSettings
from rollout.types import Request
from trainer.learner.actor import LearnerActor

pytestmark = pytest.mark.usefixtures("no_cluster", "forked_workers")


def test_service_warns_and_times_out_when_another_job_holds_gpus(tiny_model, caplog):
    with connect_to_ray(num_gpus=1):
        ray.get(ray.util.placement_group([{"GPU": 1}]).ready())
        with pytest.raises(RolloutError, match=r"node_timeout \(5 s\) waiting for 1 GPU\(s\) for the policy replica"):
            RolloutService(RolloutSettings(policy={"model": tiny_model, "backend": "embedded"}, node_timeout=5))
    assert "The run needs 1 in total; the cluster has 1, of which 0 are free." in caplog.text


def test_service_runs_without_replica_that_has_no_gpu_and_adds_it_later(tiny_model):
    policy = {"model": tiny_model, "backend": "embedded", "replicas": 2}
    with connect_to_ray(num_gpus=2):
        ray.get((other_job := ray.util.placement_group([{"GPU": 1}])).ready())
        with RolloutService(RolloutSettings(policy=policy, node_timeout=1, group_size=1)) as service:
            service.update_weights(tiny.make_model(seed=1).state_dict())
            ray.kill(*service.replicas)
            service.submit(tiny.make_tasks(1))
            assert len(list(service.stream())) == 1
            ray.util.remove_placement_group(other_job)
            wait_until(lambda: len(service.replicas) == 2)
            completions = service.generate_on_each_replica([Request(np.arange(9, dtype=np.int32), 4, 0, "g")])
    expected = [(1, completions[0][0].tokens.tolist())] * 2
    assert [(completion.first_version, completion.tokens.tolist()) for [completion] in completions] == expected


@pytest.mark.parametrize(("gpus", "distinct_count"), [(1, 1), (3, 3)])
def test_placement_assigns_one_ray_gpu_to_each_actor(gpus, distinct_count, tiny_model):
    settings = RolloutSettings(policy={"model": tiny_model, "backend": "embedded"})
    with connect_to_ray(num_gpus=gpus):
        placement = place_actors(settings.policy, ranks=1)
        with RolloutService(settings, placement=placement) as service:
            actors = [*service.replicas, LearnerActor.options(**placement.learner.get_actor_options()).remote()]
            gpu_ids = ray.get([actor.__ray_call__.remote(lambda _: ray.get_gpu_ids()) for actor in actors], timeout=120)
    assert [len(ids) for ids in gpu_ids] == [1] * max(2, gpus)
    assert len({ids[0] for ids in gpu_ids}) == distinct_count
