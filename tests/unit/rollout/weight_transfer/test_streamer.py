"""The protocol of a direct transfer on real gloo groups and shared memory, with a thread for each worker."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import tiny
import torch
from weight_streams import SEPARATE_DEVICE, SHARED_DEVICE, make_streamer

from rollout.cluster.rendezvous import connect_to_store, create_store
from rollout.model.language_model import build_meta_model
from rollout.model.state_dict import get_untied_state_dict
from rollout.model.transformers_internals import convert_to_checkpoint_layout
from rollout.weight_transfer.base import ReplicaLocation, WeightsUnavailableError
from rollout.weight_transfer.channel import PhaseTimer
from rollout.weight_transfer.checkpoint_layout import CheckpointConverter

on_both_transports = pytest.mark.parametrize("device_id", [SHARED_DEVICE, SEPARATE_DEVICE])


@pytest.fixture
def state():
    """The tiny model's tensors, in several dtypes so that some are not aligned in a bucket."""
    tensors = get_untied_state_dict(tiny.make_model())
    dtypes = [torch.float32, torch.bfloat16, torch.int8] * len(tensors)
    return {name: (tensor.detach() * 99).to(dtype) for (name, tensor), dtype in zip(tensors.items(), dtypes)}  # noqa: B905


@pytest.fixture
def streamer(state, tiny_model, tmp_path, monkeypatch):
    return make_streamer(state.items, tiny_model, tmp_path, monkeypatch)


@pytest.fixture
def executor():
    with ThreadPoolExecutor(4) as executor:
        yield executor


def open_channel(offer, worker_index=0):
    return pickle.loads(offer).open_channel(worker_index, torch.device("cpu"))


def receive_state(channel):
    return dict(channel.receive_tensors(PhaseTimer()))


def open_and_receive(offer, worker_index=0):
    return (channel := open_channel(offer, worker_index)), receive_state(channel)


@on_both_transports
def test_each_worker_receives_exact_copies_of_consecutive_versions(device_id, streamer, state, executor):
    offer = streamer.offer_channels({"a": ReplicaLocation(device_id, 2)})["a"]
    futures = [executor.submit(open_and_receive, offer, index) for index in range(2)]
    assert not streamer.send_weights(["a"]).errors
    channels, first_states = zip(*(future.result() for future in futures), strict=True)
    first_expected = dict(state)
    state.update({name: -tensor for name, tensor in state.items()})
    second_states = executor.map(receive_state, channels)
    assert not streamer.send_weights(["a"]).errors
    torch.testing.assert_close([*first_states, *second_states], [first_expected] * 2 + [state] * 2, rtol=0, atol=0)
    assert {channel.shared_buffer is not None for channel in channels} == {device_id == SHARED_DEVICE}
    assert channels[0].received_bytes == sum(tensor.nbytes for tensor in state.values())


@on_both_transports
@pytest.mark.parametrize("failure_mode", ["disconnects", "hangs", "never connects"])
def test_failed_replica_is_disconnected_and_others_finish(failure_mode, device_id, streamer, state, executor):
    def receive_partially(offer):
        channel = open_channel(offer)
        assert len(list(islice(channel.receive_tensors(PhaseTimer()), 3))) == 3
        return channel.close() if failure_mode == "disconnects" else channel

    streamer.timeout = 600 if failure_mode == "disconnects" else 1.5
    streamer.publish_version(1, [])
    offers = streamer.offer_channels(dict.fromkeys("ab", ReplicaLocation(device_id, 1)))
    failing = failure_mode != "never connects" and executor.submit(receive_partially, offers["a"])
    healthy = executor.submit(open_and_receive, offers["b"])
    assert streamer.send_weights(["a", "b"]).errors.keys() == {"a"}
    assert not failing or not failing.exception()
    assert streamer.list_connected_replicas(1) == {"b"}
    torch.testing.assert_close(healthy.result()[1], state, rtol=0, atol=0)


@on_both_transports
def test_receiver_raises_if_sender_disconnects_before_last_bucket(device_id, streamer, state, executor):
    def gather_partially():
        yield from islice(state.items(), 12)
        raise MemoryError

    streamer._gather_weights = gather_partially
    future = executor.submit(open_and_receive, streamer.offer_channels({"a": ReplicaLocation(device_id, 1)})["a"])
    with pytest.raises(MemoryError):
        streamer.send_weights(["a"])
    streamer.publish_version(2, [])
    assert isinstance(future.exception(timeout=60), RuntimeError)


def test_only_the_published_version_is_available(streamer):
    streamer.publish_version(3, [])
    assert streamer.list_connected_replicas(3) == set()
    with pytest.raises(WeightsUnavailableError, match="version 2"):
        streamer.list_connected_replicas(2)


def test_tcp_store_listens_on_the_given_host(tmp_path):
    store, address = create_store("localhost", str(tmp_path / "unused"), 60)
    store.set("key", "value")
    assert (address[0], connect_to_store(address, 60).get("key")) == ("localhost", b"value")


@pytest.mark.parametrize("architecture", [*tiny.ARCHITECTURES, "mixtral"])
def test_conversion_by_layer_equals_conversion_of_whole_state_dict(architecture):
    module = tiny.make_model(architecture)
    meta_model, state = build_meta_model(module.config), get_untied_state_dict(module)
    converted = dict(CheckpointConverter(meta_model).convert_tensors(state.items()))
    torch.testing.assert_close(converted, convert_to_checkpoint_layout(meta_model, state), rtol=0, atol=0)
