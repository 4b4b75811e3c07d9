"""The learner's side of a direct transfer: rank 0 streams the gathered weights to each replica's channel."""

import pickle
import uuid
from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import NamedTuple

import ray
import torch
from transformers import AutoConfig

from rollout.cluster.connection import get_log_directory
from rollout.cluster.rendezvous import create_store, select_network_interface
from rollout.model.language_model import build_meta_model
from rollout.weight_transfer.base import NamedTensors, ReplicaLocation, WeightsUnavailableError, get_device_id
from rollout.weight_transfer.buckets import split_into_buckets
from rollout.weight_transfer.channel import Channel, ChannelOffer, PhaseTimer, pack_bucket
from rollout.weight_transfer.checkpoint_layout import CheckpointConverter
from rollout.weight_transfer.shared_memory import SharedBuffer


class StreamResult(NamedTuple):
    errors: dict[str, str]
    """The error of each replica whose channel failed."""
    phase_seconds: dict[str, float]


class WeightStreamer:
    """Each rank has one, and gets the same calls. The ranks other than 0 only take part in gathering."""

    bucket_bytes = 256 * 2**20
    timeout = 120.0
    """The seconds to wait for one operation of a replica."""

    def __init__(self, gather_weights: Callable[[], NamedTensors], model: str, device: str, rank: int = 0) -> None:
        self._gather_weights, self._model, self._device, self._rank = gather_weights, model, device, rank
        self.version: int | None = None
        """The version that `gather_weights` yields. It must be set to None when the weights change."""
        self._channels: dict[str, Channel] = {}
        self._connectors: dict[str, Callable[[], Channel]] = {}

    def publish_version(self, version: int, replica_ids: Collection[str]) -> None:
        """Label the current weights as `version`, and close the channels of all replicas but `replica_ids`."""
        self.version = version
        for replica_id in self._channels.keys() - replica_ids:
            self._channels.pop(replica_id).close()

    def list_connected_replicas(self, version: int) -> set[str]:
        """Return the ids of the replicas that have a channel. Raise if the weights are not those of `version`."""
        if version != self.version:
            raise WeightsUnavailableError(f"the learner no longer has the weights of version {version}")
        return set(self._channels)

    def offer_channels(self, locations: Mapping[str, ReplicaLocation]) -> dict[str, bytes]:
        """Return a pickled `ChannelOffer` for each replica in `locations`. The next `send_weights` connects them."""
        if self._rank:
            return {}
        select_network_interface(host := ray.util.get_node_ip_address())
        offers = {}
        for replica_id, (device_id, worker_count) in locations.items():
            store, address = create_store(host, f"{get_log_directory()}/weights-{uuid.uuid4().hex}", self.timeout)
            is_shared, size = device_id == get_device_id(), 1 + worker_count
            handle = self._buffer.export_handle() if is_shared else None
            offers[replica_id] = pickle.dumps(ChannelOffer(address, size, handle))
            arguments = store, 0, size, self._buffer.tensor.device, self.timeout
            self._connectors[replica_id] = partial(Channel, *arguments, is_shared=is_shared)
        return offers

    @torch.no_grad()
    def send_weights(self, replica_ids: Collection[str]) -> StreamResult:
        """Stream the weights to `replica_ids`. A replica that fails is disconnected, and the others continue."""
        errors: dict[str, str] = {}
        if self._rank:
            deque(self._gather_weights(), maxlen=0)
            return StreamResult(errors, {})
        timer = PhaseTimer()

        def call_channels(phase: str, call: Callable[..., None], *arguments: object) -> None:
            for replica_id in (replica_id for replica_id in replica_ids if replica_id not in errors):
                try:
                    if connect := self._connectors.pop(replica_id, None):
                        with timer.measure_phase("connect"):
                            self._channels[replica_id] = connect()
                    with timer.measure_phase(phase):
                        call(self._channels[replica_id], *arguments)
                except RuntimeError as error:
                    errors[replica_id] = str(error)
                    if channel := self._channels.pop(replica_id, None):
                        channel.close()

        tensors = self._converter.convert_tensors(self._gather_weights())
        buckets = split_into_buckets(tensors, self.bucket_bytes, self._device)
        while True:
            with timer.measure_phase("gather and pack"):
                header, data = pack_bucket(next(buckets, []), self._buffer.tensor)
            call_channels("send", Channel.send_bucket, header, data)
            call_channels("wait for replica", Channel.wait_for_peers)
            if not header:
                return StreamResult(errors, dict(timer.seconds))

    @cached_property
    def _buffer(self) -> SharedBuffer:
        """One buffer for all buckets, so a replica maps memory only once, and at most this much."""
        return SharedBuffer(self.bucket_bytes, self._device)

    @cached_property
    def _converter(self) -> CheckpointConverter:
        return CheckpointConverter(build_meta_model(AutoConfig.from_pretrained(self._model)))
