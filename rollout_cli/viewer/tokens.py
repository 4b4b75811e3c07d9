"""The token view's data: the text and log-probability of each token of an episode's branches."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from envs.support.storage import Location


def add_token_pieces(directory: Location, records: list[dict[str, Any]]) -> None:
    """Add `pieces` to `records` and to their `branches`, from the token shards in `directory`."""
    import pyarrow.parquet as pq
    from tokenizers import Tokenizer

    path = directory / "tokenizer.json"
    tokenizer = Tokenizer.from_buffer(path.read_bytes()) if path.exists() else None
    for name in {record["file"] for record in records}:
        if not (shard := directory / "tokens" / f"{name.removesuffix('.jsonl')}.parquet").exists():
            continue
        table = pq.ParquetFile(io.BytesIO(shard.read_bytes())).read()
        row_numbers: dict[str, list[int]] = {}  # An episode's rows are in the order of its branches.
        for number, session_id in enumerate(table["session_id"].to_pylist()):
            row_numbers.setdefault(session_id, []).append(number)
        for record in records:
            if record["file"] == name:
                sequences = [
                    [table[column][number].values.to_numpy(False) for column in ("token_ids", "mask", "logprobs")]
                    for number in row_numbers.get(record["session_id"], ())
                ]
                _add_branch_pieces(tokenizer, [record, *record["branches"]], sequences)


def _add_branch_pieces(tokenizer: Any, branches: list[dict[str, Any]], sequences: list[list[Any]]) -> None:
    """Add each token's text (its id without `tokenizer`) and log-probability if sampled, from the branch's fork on."""
    for branch, (token_ids, mask, logprobs) in zip(branches, sequences, strict=False):
        start = 0
        if (parent := branch.get("parent")) is not None:
            length = min(len(token_ids), len(parent_ids := sequences[parent][0]))
            is_own = (token_ids[:length] != parent_ids[:length]) | mask[:length]
            branch["shared_token_count"] = start = int(np.append(is_own, True).argmax())
        own_ids = token_ids[start:].tolist()
        texts = decode_tokens(tokenizer, own_ids) if tokenizer else map("{} ".format, own_ids)
        branch["pieces"] = [
            (text, logprob if is_sampled else None)
            for text, logprob, is_sampled in zip(texts, logprobs[start:].tolist(), mask[start:], strict=True)
        ]


def decode_tokens(tokenizer: Any, token_ids: list[int]) -> Iterator[str]:
    """Yield the text of each of `token_ids`. A character that spans several tokens is yielded with the last."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream()
    for token_id in token_ids:
        try:
            yield stream.step(tokenizer, token_id) or ""
        except Exception:  # `step` raises a bare Exception when a partial character changes the preceding text.
            stream = DecodeStream()
            yield tokenizer.decode([token_id], skip_special_tokens=False)
