"""Weight transfer through Ray's object store. The driver holds only references to the buckets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import ray

from rollout.weight_transfer.base import Encoder, WeightSource
from rollout.weight_transfer.buckets import encode_buckets

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class StateDictSource:
    """A `WeightSource` for a state dict in the driver."""

    state_dict: Mapping[str, Tensor]

    def export_weights(self, encode: Encoder) -> Iterator[ray.ObjectRef]:
        return map(ray.put, encode(self.state_dict.items()))


@dataclass(frozen=True)
class ObjectStoreUpdate:
    version: int
    buckets: list[ray.ObjectRef]

    def send_to_replicas(self, replicas: Sequence[Any]) -> list[ray.ObjectRef]:
        # Ray resolves only the references that are top-level arguments.
        return [replica.load_buckets.remote(self.version, *self.buckets) for replica in replicas]


def stage_update(source: WeightSource, version: int, replicas: Sequence[Any]) -> ObjectStoreUpdate:
    """Store `source` as buckets. Each is copied to the nodes of `replicas` while the next is being encoded."""
    buckets = []
    for bucket in source.export_weights(partial(encode_buckets, version=version)):
        buckets.append(bucket)
        for replica in replicas:
            replica.prefetch_payload.remote(bucket)
    return ObjectStoreUpdate(version, buckets)
