"""The connection from the learner's rank 0 to the workers of one replica, and the protocol on it.

For each bucket, the sender broadcasts a header, and waits until all workers have copied the bucket's bytes. An empty
header ends the version. Headers and acknowledgements use gloo, which reports a dead peer at once. The bytes are in a
buffer that the workers have mapped, or else are broadcast: with NCCL, or on a CPU with gloo.
"""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.cluster.rendezvous import StoreAddress, connect_to_store
from rollout.weight_transfer.base import UPDATE_TIMEOUT_SECONDS
from rollout.weight_transfer.buckets import TensorSlice

type Header = list[tuple[str, Sequence[int], str, int, int]]
"""For each slice in a bucket: its tensor's name, shape and dtype, and its start and length in that tensor's bytes."""


class PhaseTimer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def measure_phase(self, name: str) -> Iterator[None]:
        start_time = time.monotonic()
        yield
        self.seconds[name] += time.monotonic() - start_time


class Channel:
    """One process's end. Rank 0 sends. Every operation raises RuntimeError if a peer dies, or after `timeout` s."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, device: torch.device, timeout: float, *, is_shared: bool
    ) -> None:
        """Wait for all `size` processes. If `is_shared`, they have mapped the sender's buffer."""
        self._device, arguments = device, (rank, size, timedelta(seconds=timeout))
        self._control_group: Any = dist.ProcessGroupGloo(dist.PrefixStore("control", store), *arguments)
        self._data_group: Any = None
        if not is_shared:
            create_group = _create_nccl_group if device.type == "cuda" else dist.ProcessGroupGloo
            self._data_group = create_group(dist.PrefixStore("data", store), *arguments)
        self.shared_buffer: Tensor | None = None
        """A receiver's mapping of the sender's buffer."""
        self.received_bytes = 0
        """The size of the last version that was received."""

    def send_bucket(self, header: Header, data: Tensor) -> None:
        """Send the result of `pack_bucket`. `data` must not be changed until `wait_for_peers` returns."""
        encoded = torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8)
        for message in (torch.tensor([len(encoded)]), encoded):
            self._control_group.broadcast(message, 0).wait()
        if header and self._data_group is not None:
            self._data_group.broadcast(data, 0).wait()

    def wait_for_peers(self) -> None:
        self._control_group.allreduce([torch.zeros(1, device="cpu")]).wait()

    def receive_tensors(self, timer: PhaseTimer) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of one version. They are copies, since vLLM may hold some until the end of an update."""
        partial_tensors: dict[str, Tensor] = {}
        self.received_bytes = 0
        while True:
            with timer.measure_phase("wait for learner"):
                header = self._receive_header()
            with timer.measure_phase("receive"):
                tensors = list(_unpack_bucket(header, self._receive_data(header), partial_tensors)) if header else []
                synchronize_device(self._device)
                self.wait_for_peers()
            if not header:
                return
            self.received_bytes += sum(tensor.nbytes for _, tensor in tensors)
            with timer.measure_phase("load"):
                yield from tensors

    def close(self) -> None:
        """Disconnect, which fails the pending operations of the peers, and unmap the buffer."""
        if self._data_group is not None:
            self._data_group.abort()
        self._control_group = self._data_group = self.shared_buffer = None

    def _receive_header(self) -> Header:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._control_group.broadcast(length, 0).wait()
        encoded = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self._control_group.broadcast(encoded, 0).wait()
        return json.loads(encoded.numpy().tobytes())

    def _receive_data(self, header: Header) -> Tensor:
        if self.shared_buffer is not None:
            return self.shared_buffer
        data = torch.empty(sum(length for *_, length in header), dtype=torch.uint8, device=self._device)
        self._data_group.broadcast(data, 0).wait()
        return data


@dataclass(frozen=True)
class ChannelOffer:
    """What the workers of a replica need to join a new channel."""

    address: StoreAddress
    size: int
    map_buffer: Callable[[], Tensor] | None

    def open_channel(self, worker_index: int, device: torch.device) -> Channel:
        # The timeout is above the sender's, which may be waiting for another replica.
        store, timeout = connect_to_store(self.address, UPDATE_TIMEOUT_SECONDS), UPDATE_TIMEOUT_SECONDS
        channel = Channel(store, 1 + worker_index, self.size, device, timeout, is_shared=bool(self.map_buffer))
        channel.shared_buffer = self.map_buffer() if self.map_buffer else None
        return channel


def pack_bucket(slices: Sequence[TensorSlice], buffer: Tensor) -> tuple[Header, Tensor]:
    """Copy `slices` into `buffer`. Return their header, and the part of `buffer` that holds them."""
    header: Header = []
    offset = 0
    for name, shape, start, values in slices:
        buffer[offset : offset + values.nbytes].copy_(values.contiguous().view(torch.uint8))
        header.append((name, shape, str(values.dtype).removeprefix("torch."), start * values.itemsize, values.nbytes))
        offset += values.nbytes
    synchronize_device(buffer.device)
    return header, buffer[:offset]


def synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _unpack_bucket(header: Header, data: Tensor, partial_tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that end in this bucket. `partial_tensors` holds the one that continues in the next."""
    offset = 0
    for name, shape, dtype, start, length in header:
        if not start:
            partial_tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype), device=data.device)
        destination = partial_tensors[name].view(-1).view(torch.uint8)
        destination[start : start + length].copy_(data[offset : offset + length])
        offset += length
        if start + length == len(destination):
            yield name, partial_tensors.pop(name)


def _create_nccl_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Return a group whose `wait` raises after `timeout`. By default, torch's watchdog would end the process."""
    name = "TORCH_NCCL_BLOCKING_WAIT"  # Only the constructor reads it, so other groups are not affected.
    original, os.environ[name] = os.environ.get(name, "0"), "1"
    try:
        return dist.ProcessGroupNCCL(store, rank, size, timeout)  # type: ignore[arg-type]
    finally:
        os.environ[name] = original
