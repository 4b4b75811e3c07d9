import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from learners import make_random_samples

from rollout.model import tree_attention
from trainer.data.packing import pack_samples, partition_samples
from trainer.data.samples import TrainingSample


@given(st.integers(0, 2**32), st.integers(1, 60), st.booleans())
def test_pack_samples_respects_token_limit_and_includes_each_sample_once(seed, max_tokens, use_trees):
    samples = [sample for sample in make_random_samples(seed, 10) if len(sample.positions)]
    batches = list(pack_samples(samples, max_tokens, use_trees=use_trees))
    assert sorted(id(sample) for batch in batches for sample in batch.samples) == sorted(map(id, samples))
    for batch in batches:
        max_length = max(len(sample.inputs) for sample in batch.samples)
        assert batch.input_count <= (max_tokens + max_length if use_trees else max(max_tokens, max_length))
        if use_trees:
            prefixes = {sample.inputs[: n + 1].tobytes() for sample in batch.samples for n in range(len(sample.inputs))}
            assert batch.input_count == len(prefixes)


def test_long_shared_prompt_is_packed_once_and_needs_no_quadratic_mask():
    prompt = np.arange(32_000, dtype=np.int32) % 300
    sequences = [np.append(prompt, [token] * 33).astype(np.int32) for token in range(8)]
    samples = [TrainingSample.from_positions(tokens, np.arange(32_000, 32_033), 0.0) for tokens in sequences]
    [batch] = pack_samples(samples, 1024, use_trees=True)
    assert batch.input_count == 32_000 + 8 * 32
    tracemalloc.start()
    segments = list(tree_attention.split_into_segments(batch.inputs))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(map(len, segments)) == batch.input_count
    assert sum(len(segment.keys) for segment in segments) < 4 * batch.input_count
    assert peak_bytes < 30e6


@given(st.integers(0, 2**32), st.integers(1, 5), st.booleans())
def test_partition_samples_includes_each_sample_once_and_balances_tokens(seed, rank_count, use_trees):
    samples = [sample for sample in make_random_samples(seed, 40) if len(sample.positions)]
    partitions = partition_samples(samples, rank_count, use_trees=use_trees)
    assert sorted(id(sample) for partition in partitions for sample in partition) == sorted(map(id, samples))
    input_counts = [
        sum(batch.input_count for batch in pack_samples(partition, 10_000 if use_trees else 1, use_trees=use_trees))
        for partition in partitions
    ]
    assert max(input_counts) - min(input_counts) <= 2 * max(len(sample.inputs) for sample in samples)


@pytest.mark.parametrize("use_trees", [False, True])
def test_balanced_packing_keeps_count_and_leaves_no_small_remainder(use_trees):
    samples = [TrainingSample.from_positions(np.full(11, token, np.int32), [10], 0.0) for token in range(11)]
    greedy, balanced = (
        [batch.input_count for batch in pack_samples(samples, 100, use_trees, is_balanced=is_balanced)]
        for is_balanced in (False, True)
    )
    assert (greedy, balanced) == ([100, 10], [60, 50])
