"""Episodes' tokens as Parquet: a row for each branch, and in each list an entry for each token."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollout.types import Episode


def encode_token_shard(episodes: Sequence[tuple[str, Episode]]) -> bytes:
    """Return the Parquet file of `episodes`, which are (session id, episode) pairs."""
    keys = [(session_id, index) for session_id, episode in episodes for index in range(len(episode.branches) + 1)]
    sequences = [branch.tokens for _, episode in episodes for branch in (episode.get_branch(0), *episode.branches)]
    offsets = np.cumsum([0, *map(len, sequences)])
    mask, logprobs, versions = (np.zeros(offsets[-1], dtype) for dtype in (bool, np.float32, np.int32))
    versions -= 1
    offsets_by_key = dict(zip(keys, offsets.tolist(), strict=False))
    for session_id, episode in episodes:
        for turn in episode.turns:
            offset = offsets_by_key[session_id, turn.branch]
            sampled = slice(offset + turn.start, offset + turn.end)
            mask[sampled], logprobs[sampled], versions[sampled] = True, turn.logprobs, turn.first_version
    columns = {"token_ids": np.concatenate(sequences), "mask": mask, "logprobs": logprobs, "policy_versions": versions}
    session_ids, branch_indices = zip(*keys, strict=True)
    table = {"session_id": pa.array(session_ids), "branch": pa.array(branch_indices, pa.int32())}
    table |= {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}
    pq.write_table(pa.table(table), sink := pa.BufferOutputStream(), compression="zstd")
    return sink.getvalue().to_pybytes()
