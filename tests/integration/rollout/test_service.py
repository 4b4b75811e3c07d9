import asyncio
import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
import ray
import tiny
import torch
from processes import filter_running_processes, get_actor_pid, list_descendants, wait_until

from envs.errors import EpisodeError, InputError, RolloutError
from envs.quant_desk import QuantDesk
from rollout.cluster import actor_pool
from rollout.preflight import build_episode_runner
from rollout.service import RolloutService
from rollout.settings import RolloutSettings
from rollout.types import GroupSpec

pytestmark = pytest.mark.usefixtures("cluster")


def make_scripted_settings(model, policy=(), **options):
    replies = [tiny.format_action(1), tiny.format_action(2), "no"]
    return RolloutSettings(
        policy={"model": model, "backend": "scripted", "replies": replies, **dict(policy)}, **options
    )


def stream_tokens(service):
    return {group.id: [episode.tokens.tolist() for episode in group.episodes] for group in service.stream()}


def test_service_results_do_not_depend_on_actor_count(tiny_model):
    results = []
    for actor_count in (1, 2):
        with RolloutService(
            make_scripted_settings(tiny_model, {"replicas": actor_count}, env={"workers": actor_count})
        ) as service:
            ids = service.submit(tiny.make_tasks(100), group_size=3)
            results.append(stream_tokens(service))
            client_counts = [
                replica.__ray_call__.remote(lambda actor: len(actor._server._mailboxes)) for replica in service.replicas
            ]
            assert min(ray.get(client_counts)) >= 1
            assert sum(ray.get(client_counts)) >= actor_count
    assert results[0] == results[1]
    assert results[0].keys() == set(ids)
    assert len({str(episodes) for episodes in results[0].values()}) == 100


def test_service_samples_from_updated_weights_and_rejects_invalid_ones(tiny_model):
    settings = RolloutSettings(policy={"model": tiny_model, "backend": "embedded", "dtype": "float32", "replicas": 2})
    module = tiny.make_model(seed=3)
    with RolloutService(settings) as service:
        with pytest.raises(InputError, match="has the shape"):
            service.update_weights(tiny.make_model(hidden_size=32).state_dict())
        with pytest.raises(InputError, match="finite numbers"):
            service.update_weights({name: tensor / 0 for name, tensor in module.state_dict().items()})
        assert service.update_weights(module.state_dict()) == 1
        service.submit(tiny.make_tasks(2), group_size=2)
        episodes = [episode for group in service.stream() for episode in group.episodes]
    assert [(episode.oldest_version, len(episode.turns)) for episode in episodes] == [(1, 3)] * 4
    for episode in episodes:
        with torch.no_grad():
            expected = tiny.compute_reference_logprobs(module, episode.tokens, episode.sampled_positions, 0.7)
        np.testing.assert_allclose(episode.logprobs, expected, atol=1e-3)


@pytest.fixture(scope="module")
def reset_logs(tmp_path_factory):
    return tmp_path_factory.mktemp("reset-logs")


@pytest.fixture(scope="module")
def faulty_service(tiny_model, reset_logs):
    """Yield a service whose environment logs a dot for each reset, and fails in the way that its task id names."""

    class FaultyEnvironment(QuantDesk):
        async def reset(self):
            failure_mode, _, frequency = self._task.task_id.partition(" ")
            with (reset_logs / self._task.task_id).open("a") as reset_log:
                is_first_reset = reset_log.tell() == 0
                reset_log.write(".")
            if is_first_reset or frequency == "always":
                if failure_mode == "raises":
                    raise ConnectionError("reset failed")
                if failure_mode == "reports":
                    raise RolloutError("the database is down")
                if failure_mode == "waits":
                    await asyncio.sleep(600)
                if failure_mode == "exits":
                    os._exit(1)
                if failure_mode == "hangs":
                    time.sleep(600)
            return await super().reset()

        async def close(self):
            if self._task.task_id == "never closes":
                await asyncio.sleep(600)

        async def step(self, completion, truncated):
            await asyncio.sleep(2 * (self._task.task_id == "slow"))
            return await super().step(completion)

    settings = make_scripted_settings(
        tiny_model, {"replies": [tiny.format_action(1)]}, env={"timeout": 4}, group_size=1, concurrency=3
    )
    with RolloutService(
        settings, runner=replace(build_episode_runner(settings), make_env=FaultyEnvironment)
    ) as service:
        yield service


def make_named_tasks(*names):
    return [replace(tiny.make_tasks(1)[0], task_id=name) for name in names]


@pytest.mark.parametrize("failure_mode", ["raises", "reports", "exits", "hangs"])
def test_service_retries_failed_group_without_scoring_failure(faulty_service, reset_logs, failure_mode):
    faulty_service.submit(make_named_tasks(f"{failure_mode} once", "healthy"))
    assert [episode.reward for group in faulty_service.stream() for episode in group.episodes] == [1, 1]
    assert (reset_logs / f"{failure_mode} once").read_text() == ".."


def test_service_retries_timed_out_episode_but_not_long_one(faulty_service, reset_logs):
    faulty_service.submit([*make_named_tasks("waits once"), replace(*make_named_tasks("slow"), gold="2")])
    assert sorted(len(group.episodes[0].turns) for group in faulty_service.stream()) == [1, 3]
    assert [(reset_logs / name).read_text() for name in ("waits once", "slow")] == ["..", "."]


@pytest.mark.slow
def test_service_quarantines_task_that_always_hangs_its_worker(faulty_service):
    faulty_service.submit(make_named_tasks("hangs always"))
    with pytest.raises(
        RolloutError, match=r"quarantined.*3 times while running alone: it was unresponsive for env\.timeout"
    ):
        list(faulty_service.stream())


def test_stream_raises_cause_of_repeated_failure_and_continues(faulty_service):
    faulty_service.submit(make_named_tasks("raises always"))
    with pytest.raises(RolloutError, match="raises always failed 3 times: ConnectionError: reset failed"):
        list(faulty_service.stream())
    faulty_service.submit(make_named_tasks("healthy"))
    assert len(list(faulty_service.stream())) == 1


def test_service_times_out_environment_that_never_closes(faulty_service):
    faulty_service.submit(make_named_tasks("never closes"))
    with pytest.raises(RolloutError, match=r"did not return within env\.timeout"):
        list(faulty_service.stream())


def test_service_applies_backpressure_for_slow_consumer(faulty_service, reset_logs):
    faulty_service.submit(make_named_tasks(*["counted"] * 10))
    reset_log = reset_logs / "counted"
    wait_until(lambda: reset_log.exists() and len(reset_log.read_text()) >= 3)
    time.sleep(0.5)
    assert len(reset_log.read_text()) == 3
    assert len(list(faulty_service.stream())) == len(reset_log.read_text()) == 10


def test_submit_rejects_duplicate_ids(faulty_service):
    with pytest.raises(InputError, match="one unique id per task"):
        faulty_service.submit(make_named_tasks("a", "b"), ids=["same", "same"])
    assert list(faulty_service.stream()) == []


def test_service_quarantines_crashing_task_but_not_colocated_tasks(tiny_model):
    class CrashingEnvironment(QuantDesk):
        async def step(self, completion, truncated):
            await asyncio.sleep(0.05 if self._task.task_id == "poison" else 0.2)
            return os._exit(1) if self._task.task_id == "poison" else await super().step(completion)

    settings, tasks = (
        make_scripted_settings(tiny_model, group_size=2),
        [*tiny.make_tasks(20), *make_named_tasks("poison")],
    )
    with RolloutService(
        settings, runner=replace(build_episode_runner(settings), make_env=CrashingEnvironment)
    ) as service:
        service.dispatcher.submit_specs([GroupSpec(task.task_id, task, 2) for task in tasks])
        outcomes = {spec.id: outcome for _ in tasks for spec, outcome in service.dispatcher.take_results(1)}
        assert [id for id, outcome in outcomes.items() if isinstance(outcome, Exception)] == ["poison"]
        service.submit(make_named_tasks("poison"))
        with pytest.raises(
            EpisodeError, match=r"poison is quarantined.*env worker 3 times while running alone: its proc"
        ):
            list(service.stream())


def test_service_fails_with_cause_when_workers_crash_on_every_task(tiny_model, monkeypatch):
    monkeypatch.setattr(actor_pool, "_MAX_CONSECUTIVE_FAILURES", 1)
    settings = make_scripted_settings(tiny_model)
    with RolloutService(
        settings, runner=replace(build_episode_runner(settings), make_env=lambda _: os._exit(1))
    ) as service:
        service.submit(tiny.make_tasks(50))
        with pytest.raises(
            RolloutError, match=r"3 env workers failed with no episode finished\. The last error: its proc"
        ):
            list(service.stream())


def test_service_fails_on_replica_restart_failure_only_if_no_replica_remains(tiny_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(actor_pool, "_MAX_START_ATTEMPTS", 1)
    model = shutil.copytree(tiny_model, tmp_path / "model")
    settings = RolloutSettings(policy={"model": str(model), "backend": "embedded", "replicas": 2}, group_size=1)
    with RolloutService(settings) as service:
        (model / "model.safetensors").unlink()
        ray.kill(service.replicas[0])
        service.submit(tiny.make_tasks(4))
        assert len(list(service.stream())) == 4
        wait_until(lambda: "Starting the policy replica again" in caplog.text)
        service.submit(tiny.make_tasks(1))
        assert len(list(service.stream())) == 1
        ray.kill(*service.replicas)
        service.submit(tiny.make_tasks(1))
        with pytest.raises(RolloutError, match=r"Starting the policy replica failed: OSError.*model\.safetensors"):
            list(service.stream())


@pytest.mark.parametrize(
    ("backend", "failure_mode"),
    [
        ("embedded", "killed"),
        ("embedded", "stopped"),
        pytest.param("vllm", "engine killed", marks=pytest.mark.vllm),
    ],
)
def test_failed_replica_leaves_no_process_and_replacement_has_latest_weights(backend, failure_mode, tiny_model):
    timeout = {"timeout": 3} if failure_mode == "stopped" else {}
    settings = RolloutSettings(
        policy={"model": tiny_model, "backend": backend}, sampling={"max_tokens": 8}, env=timeout
    )
    with RolloutService(settings) as service:
        service.update_weights(tiny.make_model(seed=1).state_dict())
        [replica] = service.replicas
        ray.get(replica.__ray_call__.remote(lambda _: subprocess.Popen(["sleep", "600"]).pid))
        processes = [psutil.Process(pid := get_actor_pid(replica)), *list_descendants(pid)]
        if failure_mode == "engine killed":
            [pid] = [process.pid for process in processes if "EngineCor" in process.name()]
        os.kill(pid, signal.SIGSTOP if failure_mode == "stopped" else signal.SIGKILL)
        service.submit(tiny.make_tasks(2), group_size=2)
        wait_until(lambda: not service.replicas)
        service.update_weights((module := tiny.make_model(seed=2)).state_dict())
        episodes = [episode for group in service.stream() for episode in group.episodes]
        wait_until(lambda: not filter_running_processes(processes), 30)
    assert [episode.oldest_version for episode in episodes] == [2] * 4
    for episode in episodes:
        expected = (
            tiny.compute_reference_logprobs(module, episode.tokens, episode.sampled_positions, 0.7).detach().numpy()
        )
        assert np.abs(episode.logprobs - expected).mean() < 0.05
