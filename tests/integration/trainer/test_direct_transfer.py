"""Failures in the middle of a direct weight transfer, with vLLM's CPU build.

Ray is told that it has GPUs, so the actors have separate devices, and gloo stands in for NCCL. The other tests that
train on vLLM use shared memory.
"""

import os
import signal

import pytest
from processes import get_actor_pid, read_records, wait_until
from run_assertions import assert_run_is_consistent, make_training_options

from rollout.cluster.connection import connect_to_ray
from rollout.service import RolloutService
from rollout.weight_transfer.base import WeightsUnavailableError
from rollout.weight_transfer.direct import DirectUpdate
from trainer.loop import train
from trainer.settings import TrainSettings

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("no_cluster", "forked_workers")]


def kill_during_next_transfer(learner, pid):
    """Make rank 0 of `learner` kill the process `pid` once it has sent the first few buckets."""

    def patch_streamer(streamer):
        gather_weights = streamer._gather_weights

        def gather_and_kill():
            streamer._gather_weights = gather_weights
            for index, item in enumerate(gather_weights()):
                if index == 12 and not streamer._rank:
                    os.kill(pid, signal.SIGKILL)
                yield item

        streamer.bucket_bytes, streamer._gather_weights = 20_000, gather_and_kill

    learner.call_streamers(patch_streamer)


def test_training_survives_death_of_either_side_in_mid_transfer(tiny_model, tiny_tasks, tmp_path, monkeypatch, caplog):
    sync_weights, victims = RolloutService.sync_weights, {2: "replica", 4: "learner"}

    def kill_and_sync(service, learner, version):
        if version > 1:  # The optimizer has stepped, so a new replica must not get these weights as the last version.
            with pytest.raises(WeightsUnavailableError, match="no longer has"):
                DirectUpdate(version - 1, learner).send_to_replicas([])
        if victim := victims.pop(version, None):
            [replica] = wait_until(lambda: service.replicas)
            kill_during_next_transfer(learner, get_actor_pid(replica if victim == "replica" else learner.actors[0]))
        return sync_weights(service, learner, version)

    monkeypatch.setattr(RolloutService, "sync_weights", kill_and_sync)
    options = make_training_options(tiny_model, tiny_tasks, 5, ranks=2, max_staleness=0)
    options["policy"]["backend"] = "vllm"
    with connect_to_ray(num_cpus=1, num_gpus=3):
        train(settings := TrainSettings(**options), tmp_path)
    assert not victims
    assert caplog.text.count("Replacing a failed policy replica") == 2
    assert caplog.text.count("Restarting the learner") == 1
    assert max(step["logprob_gap"] for step in read_records(tmp_path / "metrics.jsonl")) < 1e-3
    assert_run_is_consistent(tmp_path, settings)
