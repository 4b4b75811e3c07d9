"""A `WeightStreamer` in the test's own process, with no Ray."""

import asyncio

from rollout.weight_transfer import streamer
from rollout.weight_transfer.base import ReplicaLocation, StreamedWeights

SHARED_DEVICE, SEPARATE_DEVICE = "learner device", "other device"


def make_streamer(gather_weights, model, directory, monkeypatch, device="cpu"):
    """Return a streamer on `SHARED_DEVICE`, with buckets that are smaller than the tiny model's larger tensors."""
    monkeypatch.setattr(streamer.ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(streamer, "get_log_directory", lambda: directory)
    monkeypatch.setattr(streamer, "get_device_id", lambda: SHARED_DEVICE)
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    weight_streamer = streamer.WeightStreamer(gather_weights, model, device)
    weight_streamer.bucket_bytes = 20_001
    return weight_streamer


async def stream_to_policy(weight_streamer, policy, location: ReplicaLocation | None = None):
    """Stream the next version to `policy`, on a new channel if `location` is given. Return the `StreamedWeights`."""
    offers = weight_streamer.offer_channels({"replica": location} if location else {})
    weights = StreamedWeights(policy.version + 1, offers.get("replica"))
    sending = asyncio.to_thread(weight_streamer.send_weights, ["replica"])
    result, _ = await asyncio.gather(sending, policy.update_weights(weights))
    assert not result.errors
    return weights
