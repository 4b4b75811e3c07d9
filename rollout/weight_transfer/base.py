"""The interfaces of the two weight transports, between which `RolloutService.sync_weights` selects.

    object_store.py: WeightSource ──► buckets in Ray's store ──► WeightReceiver ──► any policy
    direct.py:       StreamSource ──► streamer.py ──► channel.py ──► vLLM's workers

Each makes a `WeightUpdate`, which the pool of replicas loads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from envs.errors import RolloutError

if TYPE_CHECKING:  # A run that only calls an endpoint does not import torch.
    import ray
    import torch

    from rollout.weight_transfer.streamer import WeightStreamer

UPDATE_TIMEOUT_SECONDS = 600
"""A low `env.timeout` for a fast environment must not abort the weight update of a large model."""

type NamedTensors = Iterable[tuple[str, torch.Tensor]]
type Encoder = Callable[[NamedTensors], Iterator[Any]]
"""A transport's code for the process that holds the tensors. It yields the payloads for the replicas."""


class WeightMismatchError(RolloutError):
    """A policy replica does not sample from the weights that it was sent."""


class WeightsUnavailableError(RolloutError):
    """The holder of a version has failed or has newer weights, so a version must be synced again."""


class WeightSyncStats(NamedTuple):
    bytes: int
    pause_seconds: float
    """How long sampling was paused."""
    phases: str = ""
    """The durations of the replica's phases, for the log."""


class ReplicaLocation(NamedTuple):
    device_id: str
    worker_count: int


class WeightSource(Protocol):
    """The holder of the new weights: the learner's ranks, or a state dict in the driver."""

    def export_weights(self, encode: Encoder) -> Iterator[ray.ObjectRef]:
        """Run `encode` on the full tensors where they are held, and yield a reference to each of its payloads."""


@runtime_checkable
class StreamSource(Protocol):
    """A holder of weights that has a `WeightStreamer` on each of its ranks. Any thread may call it."""

    @property
    def lock(self) -> AbstractContextManager[Any]:
        """A reentrant lock. While it is held, no other thread changes the weights."""

    def call_streamers(self, function: Callable[[WeightStreamer], Any], *, is_transfer: bool = False) -> Any:
        """Call `function` on each rank, and return the result of rank 0. Raise `WeightsUnavailableError` if one fails.

        If `is_transfer`, a rank that takes longer than `UPDATE_TIMEOUT_SECONDS` has failed.
        """


class WeightUpdate(Protocol):
    """One version. It stays loadable for replicas that start later, until `WeightsUnavailableError` is raised."""

    @property
    def version(self) -> int: ...

    def send_to_replicas(self, replicas: Sequence[Any]) -> list[ray.ObjectRef]:
        """Call `update_weights` of each `PolicyActor` handle in `replicas`, and return the calls. This may block."""


@dataclass
class StreamedWeights:
    """One version that vLLM's workers receive from the learner. The policy sets the last two fields."""

    version: int
    offer: bytes | None
    """A pickled `ChannelOffer`, or None to use the previous channel."""
    byte_count: int = 0
    phase_seconds: dict[str, float] = field(default_factory=dict)


class WeightReceiver(Protocol):
    """One version, as `TokenPolicy.update_weights` receives it."""

    @property
    def version(self) -> int: ...

    @property
    def byte_count(self) -> int: ...

    def receive_tensors(self, expected: Mapping[str, torch.Size]) -> dict[str, torch.Tensor]:
        """Return the tensors that `expected` names, read-only.

        Raise `InputError` if one is missing or has another shape, and `WeightMismatchError` if the data is corrupt.
        """


def get_device_id() -> str:
    """Return the node and the GPUs of the calling actor. Actors with equal results can share memory."""
    import ray

    return f"{ray.get_runtime_context().get_node_id()} {ray.get_gpu_ids()}"


def format_phases(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {1000 * value:.1f} ms" for name, value in seconds.items())
