"""The parts of vLLM's workers, layers and scheduler that `vllm_internals.py` relies on, in both builds of vLLM.

No engine runs here. With one, `test_policy_contract.py` checks an update of a tied head, and the trainer's tests check
an update of MoE experts.
"""

import re
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch

from rollout.policy.vllm_internals import LOGPROBS_KEY, WorkerExtension, create_scheduler

pytestmark = [pytest.mark.vllm, pytest.mark.vllm_latest]


def make_embedding():
    """Return vLLM's embedding layer without running its constructor, which requires a process group."""
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding

    layer = object.__new__(VocabParallelEmbedding)
    torch.nn.Module.__init__(layer)
    layer.quant_method = create_autospec(UnquantizedEmbeddingMethod, instance=True)
    return layer


def make_experts():
    """Return a layer whose `quant_method` is vLLM's MoE base class, with a kernel."""
    from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

    stubs = dict.fromkeys(FusedMoEMethodBase.__abstractmethods__)
    layer = torch.nn.Module()
    layer.quant_method = type("MoEMethod", (FusedMoEMethodBase,), stubs)(None)
    assert layer.quant_method.moe_kernel is None
    layer.quant_method.moe_kernel = object()
    return layer


def test_worker_extension_overrides_no_attribute_of_worker():
    from vllm.v1.worker.gpu_worker import Worker

    added_names = {name for name in vars(WorkerExtension) if not name.startswith("__")}
    assert "swap_weights" in added_names
    assert not added_names & set(dir(Worker))  # vLLM rejects an extension that does.


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_swap_weights_reloads_the_file_and_repacks_layers_only_on_cpu(device, tmp_path, monkeypatch):
    from vllm.v1.worker.gpu_worker import Worker  # Also the base class of the CPU worker.

    embedding, experts, state = make_embedding(), make_experts(), {"weight": torch.arange(3)}
    repack_head, is_cpu = embedding.quant_method.process_weights_after_loading, device == "cpu"

    def check_reload(_, weights_iterator):
        torch.testing.assert_close(dict(weights_iterator), state)
        assert (experts.quant_method.moe_kernel is None) == is_cpu
        repack_head.assert_not_called()

    reload_weights = create_autospec(Worker.reload_weights, side_effect=check_reload)
    monkeypatch.setattr(Worker, "reload_weights", reload_weights)
    worker = object.__new__(type("ExtendedWorker", (Worker, WorkerExtension), {}))
    worker.device = torch.device(device)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    worker.model_runner = SimpleNamespace(get_model=lambda: torch.nn.ModuleList([embedding, experts]))
    torch.save(state, tmp_path / "weights")
    worker.swap_weights(str(tmp_path / "weights"))
    reload_weights.assert_called_once()
    assert [call.args for call in repack_head.call_args_list] == [(embedding,)] * is_cpu


@pytest.mark.parametrize("other_layer", [None, "experts", "latent attention"])
def test_only_plain_layers_skip_the_layerwise_reload_of_old_vllm_on_cuda(other_layer, monkeypatch):
    import vllm
    from vllm.config import DeviceConfig, VllmConfig
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
    from vllm.v1.worker.gpu_worker import Worker

    def make_layer(layer_class=torch.nn.Module, method_class=None):
        torch.nn.Module.__init__(layer := object.__new__(layer_class))
        layer.quant_method = method_class and object.__new__(method_class)
        return layer

    layers = [make_layer(method_class=method) for method in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)]
    layers += {None: [], "experts": [make_experts()], "latent attention": [make_layer(MLAAttention)]}[other_layer]
    model, calls = torch.nn.ModuleList([*layers, make_layer(Attention)]), []
    model.load_weights = lambda _: calls.append("in place")
    worker = object.__new__(type("ExtendedWorker", (Worker, WorkerExtension), {}))
    worker.device, worker.vllm_config = torch.device("cuda"), VllmConfig(device_config=DeviceConfig("cpu"))
    worker.model_runner = SimpleNamespace(get_model=lambda: model)
    worker.reload_weights = lambda weights_iterator: calls.append("reload")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    worker.load_tensors(iter([]))
    assert calls == ["in place" if vllm.__version_tuple__ < (0, 36) and not other_layer else "reload"]


def test_nccl_group_has_the_signatures_that_a_channel_calls():
    """Only a CUDA build of torch has the class, and its constructor needs a GPU."""
    from torch.distributed import ProcessGroupGloo

    group_class = getattr(torch.distributed, "ProcessGroupNCCL", ProcessGroupGloo)
    assert re.search(r"store: .*, rank: .*, size: .*, timeout: datetime.timedelta", group_class.__init__.__doc__)
    assert re.search(r"tensor: torch.Tensor, root: ", group_class.broadcast.__doc__)
    assert callable(group_class.abort)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_scheduler_sends_one_output_per_request_with_its_logprobs(async_scheduling, tiny_model):
    from vllm import SamplingParams, config
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
    from vllm.v1.request import Request
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
    from vllm.v1.structured_output import StructuredOutputManager

    vllm_config = config.VllmConfig(
        model_config=config.ModelConfig(tiny_model, skip_tokenizer_init=True, max_model_len=64, enforce_eager=True),
        cache_config=config.CacheConfig(block_size=32, enable_prefix_caching=False),
        device_config=config.DeviceConfig("cpu"),
    )
    vllm_config.scheduler_config.async_scheduling, vllm_config.cache_config.num_gpu_blocks = async_scheduling, 9
    scheduler = create_scheduler(
        vllm_config=vllm_config,
        kv_cache_config=KVCacheConfig(9, [], []),  # As for a model without attention.
        structured_output_manager=StructuredOutputManager(vllm_config),
        block_size=32,
    )
    for length in (3, 1, 2):
        scheduler.add_request(Request(str(length), [1, 2], SamplingParams(max_tokens=length, logprobs=0), None))
    received = []
    for step in range(3):
        scheduler_output = scheduler.schedule()
        ids = sorted(scheduler_output.num_scheduled_tokens)
        tokens = np.array([[10 * int(id) + step] for id in ids])
        fields = {"req_ids": ids, "sampled_token_ids": tokens.tolist()}
        if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # Only in vLLM 0.32.
            fields["req_id_to_index"] = {id: index for index, id in enumerate(ids)}
        runner_output = ModelRunnerOutput(**fields, logprobs=LogprobsLists(tokens, -np.float32(tokens), tokens[:, 0]))
        [outputs] = scheduler.update_from_output(scheduler_output, runner_output).values()
        received += MsgpackDecoder(type(outputs)).decode(MsgpackEncoder().encode(outputs)).outputs
    assert [output.new_token_ids for output in received] == [[10], [20, 21], [30, 31, 32]]
    for output in received:
        assert (-np.frombuffer(output.kv_transfer_params[LOGPROBS_KEY], np.float32)).tolist() == output.new_token_ids
        assert output.prefill_stats is not None
