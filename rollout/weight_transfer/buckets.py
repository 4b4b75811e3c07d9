"""Weights in transit: size-bounded, versioned and checksummed buckets, which Ray reads without copying."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from envs.errors import InputError
from rollout.weight_transfer.base import WeightMismatchError

if TYPE_CHECKING:  # A run that only calls an endpoint does not import torch.
    import torch
    from torch import Tensor

BUCKET_BYTES = 512 * 2**20
"""The size limit of a bucket. Only the few larger tensors are split, and copied on reassembly."""


class TensorSlice(NamedTuple):
    """The elements of a flattened tensor from index `start`."""

    name: str
    shape: tuple[int, ...]
    start: int
    values: Tensor


def split_into_buckets(
    tensors: Iterable[tuple[str, Tensor]], limit: int, device: str = "cpu"
) -> Iterator[list[TensorSlice]]:
    """Yield `tensors` on `device`, in buckets of at most `limit` bytes. Only a tensor above the limit is split."""
    bucket: list[TensorSlice] = []
    byte_count = 0
    for name, tensor in tensors:
        max_elements = limit // tensor.itemsize
        for index, values in enumerate(tensor.detach().reshape(-1).split(max_elements)):
            if byte_count + values.nbytes > limit:
                yield bucket
                bucket, byte_count = [], 0
            bucket.append(TensorSlice(name, tuple(tensor.shape), index * max_elements, values.to(device)))
            byte_count += values.nbytes
    yield bucket


class TensorChunk(NamedTuple):
    name: str
    shape: tuple[int, ...]
    start: int
    dtype: torch.dtype
    data: NDArray[np.uint8]


class Bucket(NamedTuple):
    version: int
    checksum: str
    chunks: list[TensorChunk]


def encode_buckets(tensors: Iterable[tuple[str, Tensor]], version: int) -> Iterator[Bucket]:
    """Yield `tensors` as buckets of `version`. A bucket shares memory with the tensors that are on the CPU."""
    import torch

    for slices in split_into_buckets(tensors, BUCKET_BYTES):
        chunks = [TensorChunk(*part[:3], part.values.dtype, part.values.view(torch.uint8).numpy()) for part in slices]
        yield Bucket(version, _compute_checksum(chunks), chunks)


@dataclass(frozen=True)
class BucketReceiver:
    """A `WeightReceiver` that holds all the buckets of one version."""

    version: int
    buckets: list[Bucket]

    @property
    def byte_count(self) -> int:
        return sum(chunk.data.nbytes for bucket in self.buckets for chunk in bucket.chunks)

    def receive_tensors(self, expected: Mapping[str, torch.Size]) -> dict[str, Tensor]:
        """Verify the checksums, and return the tensors that `expected` names, read-only."""
        import torch

        if any(bucket[:2] != (self.version, _compute_checksum(bucket.chunks)) for bucket in self.buckets):
            raise WeightMismatchError(
                f"The weights of version {self.version} contain a bucket with a wrong checksum or version."
            )
        chunks_by_name, tensors = defaultdict(list), {}
        for bucket in self.buckets:
            for chunk in bucket.chunks:
                chunks_by_name[chunk.name].append(chunk)
        for name, shape in expected.items():
            chunks = sorted(chunks_by_name[name], key=lambda chunk: chunk.start)
            if chunks and chunks[0].shape != shape:
                raise InputError(f"The new {name} has the shape {chunks[0].shape}; the model's is {tuple(shape)}.")
            if not chunks or sum(len(chunk.data) for chunk in chunks) != math.prod(shape) * chunks[0].dtype.itemsize:
                raise InputError(f"The new weights lack {name}.")
            data = chunks[0].data if len(chunks) == 1 else np.concatenate([chunk.data for chunk in chunks])
            with warnings.catch_warnings(action="ignore"):  # torch warns about read-only arrays.
                tensors[name] = torch.from_numpy(data).view(chunks[0].dtype).view(shape)
        return tensors


def _compute_checksum(chunks: list[TensorChunk]) -> str:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(repr(chunk[:4]).encode())
        digest.update(chunk.data.data)
    return digest.hexdigest()
