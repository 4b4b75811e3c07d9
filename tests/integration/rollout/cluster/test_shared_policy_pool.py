import time
from functools import partial

import pytest
import ray
import tiny
from processes import wait_until

from rollout.cluster.shared_policy_pool import SharedPolicyPool
from rollout.service import RolloutService
from rollout.settings import RolloutSettings

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def release_calls():
    return []


@pytest.fixture
def service(tiny_model, release_calls):
    policy = {"model": tiny_model, "backend": "scripted", "delay": 0.5}
    settings = RolloutSettings(policy=policy, env={"attempts": 1, "timeout": 3}, group_size=2)
    create_pool = partial(SharedPolicyPool, release_learner_memory=lambda: release_calls.append(None))
    with RolloutService(settings, create_policy_pool=create_pool) as service:
        yield service


def set_paused(service, is_paused):
    service.dispatcher.run_coroutine(service.policy_pool.set_paused(is_paused))


def test_episodes_in_flight_outlast_a_pause_longer_than_env_timeout(service):
    replicas = service.replicas
    service.submit(tiny.make_tasks(1))
    wait_until(lambda: service.policy_pool.ready_actors[0].episode_count)
    set_paused(service, True)
    assert not service.dispatcher.take_results(1, timeout=4)
    set_paused(service, False)
    assert [len(group.episodes) for group in service.stream()] == [2]
    assert service.replicas == replicas


def test_replacement_replica_starts_only_after_pause_and_release_of_learner_memory(service, release_calls):
    set_paused(service, True)
    service.submit(tiny.make_tasks(1))
    ray.kill(*service.replicas)
    wait_until(lambda: not service.replicas)
    time.sleep(1)
    assert (len(release_calls), service.replicas) == (1, [])
    set_paused(service, False)
    assert len(list(service.stream())) == 1
    assert len(release_calls) == 2
