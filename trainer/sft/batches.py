"""The examples of each step. They depend only on the seed and the step, so a resumed run repeats them."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rollout.types import derive_seed

_MAX_BLOCK_SIZE, _MIN_BLOCKS_PER_BATCH = 4, 4


class BatchSampler:
    """Visits each example once in an epoch, in batches of at most `batch_size` whose sizes differ by at most 1.

    Examples with the same prefix key are shuffled in random blocks of up to 4, so that even a rare prefix is shared.
    A random rotation of the order makes each example equally likely at every position, whatever its block's size.
    """

    def __init__(self, prefix_keys: Sequence[int], batch_size: int, seed: int) -> None:
        self._prefix_keys, self._seed = prefix_keys, seed
        self._block_size = min(_MAX_BLOCK_SIZE, max(1, batch_size // _MIN_BLOCKS_PER_BATCH))
        self.steps_per_epoch = math.ceil(len(prefix_keys) / batch_size)
        self._epoch = -1
        self._batches: list[NDArray[np.int64]] = []

    def get_indices(self, step: int) -> list[int]:
        """Return the indices of the examples of `step`, which counts from 1."""
        epoch, batch_index = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, np.array_split(self._shuffle_indices(epoch), self.steps_per_epoch)
        return self._batches[batch_index].tolist()

    def _shuffle_indices(self, epoch: int) -> NDArray[np.int64]:
        rng, size = np.random.default_rng(derive_seed(self._seed, "sft", epoch)), self._block_size
        indices_by_key = defaultdict(list)
        for index in rng.permutation(len(self._prefix_keys)).tolist():
            indices_by_key[self._prefix_keys[index]].append(index)
        blocks = [
            indices[start : start + size]
            for indices in indices_by_key.values()
            for start in range(0, len(indices), size)
        ]
        order = [index for block_index in rng.permutation(len(blocks)) for index in blocks[block_index]]
        return np.roll(order, rng.integers(len(order)))
