import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from envs.errors import InputError
from rollout.model.state_dict import get_tensor_shapes
from rollout.weight_transfer import buckets
from rollout.weight_transfer.base import WeightMismatchError
from rollout.weight_transfer.buckets import BucketReceiver

STATE = tiny.make_model().bfloat16().state_dict() | {"count": torch.tensor(3), "scale": torch.ones(3)}


@given(st.integers(3000, 200_000))
def test_buckets_respect_size_limit_and_round_trip_every_tensor(limit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET_BYTES", limit)
        receiver = tiny.make_weight_receiver(STATE, 1)
    assert max(BucketReceiver(1, [bucket]).byte_count for bucket in receiver.buckets) <= limit
    torch.testing.assert_close(
        BucketReceiver(1, receiver.buckets[::-1]).receive_tensors(get_tensor_shapes(STATE)), dict(STATE), rtol=0, atol=0
    )


def test_receiver_rejects_missing_bucket_or_bucket_of_another_version(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 4096)
    old, new = (tiny.make_weight_receiver(STATE, version).buckets for version in (1, 2))
    with pytest.raises(InputError, match=r"lack model\.embed_tokens\.weight"):
        BucketReceiver(2, new[1:]).receive_tensors(get_tensor_shapes(STATE))
    with pytest.raises(WeightMismatchError):
        BucketReceiver(2, [old[0], *new[1:]]).receive_tensors(get_tensor_shapes(STATE))
