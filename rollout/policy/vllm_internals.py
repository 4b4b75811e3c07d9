"""Every use of vLLM's workers, layers and scheduler. `test_vllm_internals.py` checks that each still works.

Each worker process imports this module, so it imports little of the project.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rollout.weight_transfer.channel import Channel, PhaseTimer, synchronize_device

LOGPROBS_KEY = "sampled_logprobs"
"""The key of a completion's float32 log-probabilities in `kv_transfer_params`, which vLLM passes on unprocessed."""

type LoadResult = tuple[int, dict[str, float]] | None
"""For a stream: its size in bytes, and the seconds of each phase."""


class WorkerExtension:
    """A mixin for vLLM's workers, whose methods `collective_rpc` calls."""

    weight_channel: Channel | None = None

    def swap_weights(self: Any, source: str | bytes | None) -> LoadResult:
        """Load `source`: the path of a file, a pickled `ChannelOffer`, or None for the previous channel."""
        self.reset_expert_kernels()
        result = self.load_staged_weights(source)
        self.repack_output_head()
        return result

    def load_staged_weights(self: Any, source: str | bytes | None) -> LoadResult:
        if isinstance(source, str):
            return self.load_tensors(iter(torch.load(source, mmap=True, weights_only=True).items()))
        timer = PhaseTimer()
        try:
            with timer.measure_phase("total"):
                if source:
                    if self.weight_channel:
                        self.weight_channel.close()
                    self.weight_channel = pickle.loads(source).open_channel(self.rank, self.device)
                self.load_tensors(self.weight_channel.receive_tensors(timer))
        except BaseException:
            if self.weight_channel:  # The learner would otherwise wait for its timeout.
                self.weight_channel.close()
            raise
        return self.weight_channel.received_bytes, dict(timer.seconds)

    def load_tensors(self: Any, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        from vllm.config import set_current_vllm_config

        if type(model := self.get_model()).__name__ == "GptOssForCausalLM":
            tensors = _route_gpt_oss_tensors(tensors, dict(model.named_parameters()), self.rank)
        if self.can_skip_layerwise_reload():
            with torch.no_grad(), set_current_vllm_config(self.vllm_config):
                model.load_weights(tensors)
        else:
            self.reload_weights(weights_iterator=tensors)
        synchronize_device(self.device)

    def can_skip_layerwise_reload(self: Any) -> bool:
        """Return whether vLLM would rebuild every layer, as 0.32 does, although none processes its loaded weights."""
        from vllm.model_executor.layers.attention import Attention
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod
        from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
        from vllm.model_executor.model_loader import reload

        if self.device.type != "cuda" or hasattr(reload, "start_reload"):
            return False
        plain_methods = type(None), UnquantizedLinearMethod, UnquantizedEmbeddingMethod
        return all(
            type(getattr(layer, "quant_method", None)) in plain_methods
            and (type(layer) is Attention or not hasattr(layer, "process_weights_after_loading"))
            for layer in self.get_model().modules()
        )

    def reset_expert_kernels(self: Any) -> None:
        """Drop the MoE kernels on a CPU, so that a reload rebuilds them. Only that packs the expert weights."""
        if self.device.type == "cpu":
            for layer in self.get_model().modules():
                if getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
                    layer.quant_method.moe_kernel = None

    def repack_output_head(self: Any) -> None:
        """Repack the output head on a CPU: a reload does not update its packed copy if the head is tied."""
        from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

        if self.device.type == "cpu":
            for layer in self.get_model().modules():
                if isinstance(layer, VocabParallelEmbedding):
                    layer.quant_method.process_weights_after_loading(layer)


def _route_gpt_oss_tensors(
    tensors: Iterator[tuple[str, torch.Tensor]], parameters: dict[str, torch.Tensor], rank: int
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield `tensors` with the experts unstacked, and copy `rank`'s attention sinks into `parameters`.

    A layerwise reload drops what a model loads without a weight loader: here stacked experts, and in 0.32 the sinks.
    """
    for name, tensor in tensors:
        prefix, _, suffix = name.rpartition(".")
        if prefix.endswith(".experts"):
            yield from ((f"{prefix}.{index}.{suffix}", expert) for index, expert in enumerate(tensor))
            continue
        if suffix == "sinks":
            sinks = parameters[name.replace(".self_attn.", ".attn.")]
            sinks.data.copy_(tensor.split(len(sinks))[rank])
        yield name, tensor


@dataclass(slots=True)
class _PartialOutput:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    prefill_stats: Any = None


class FinalOutputFilter:
    """A scheduler's `update_from_output` that returns one output for each request, when it finishes.

    vLLM's own sends every token to the replica, which processes each one in Python.
    """

    def __init__(self, scheduler: Any) -> None:
        self._requests, self._update_from_output = scheduler.requests, scheduler.update_from_output
        self._partial_outputs: defaultdict[str, _PartialOutput] = defaultdict(_PartialOutput)

    def __call__(self, scheduler_output: Any, runner_output: Any) -> dict[int, Any]:
        logprobs, runner_output.logprobs = runner_output.logprobs, None
        values = logprobs.logprobs[:, 0].tolist() if logprobs else []
        first_rows = logprobs and logprobs.cu_num_generated_tokens  # Set if a pass can sample several tokens.
        indices = {request_id: index for index, request_id in enumerate(runner_output.req_ids)}
        outputs_by_client = self._update_from_output(scheduler_output, runner_output)
        for client_outputs in outputs_by_client.values():
            for output in client_outputs.outputs:
                partial_output = self._partial_outputs[output.request_id]
                partial_output.prefill_stats = partial_output.prefill_stats or output.prefill_stats
                if tokens := output.new_token_ids:
                    index = indices[output.request_id]
                    row = first_rows[index] if first_rows else index
                    partial_output.tokens += tokens
                    partial_output.logprobs += values[row : row + len(tokens)]
            finished_outputs = (output for output in client_outputs.outputs if output.finish_reason is not None)
            client_outputs.outputs = list(map(self._complete_output, finished_outputs))
        if len(self._partial_outputs) > len(self._requests):  # Some requests were aborted.
            for request_id in self._partial_outputs.keys() - self._requests.keys():
                del self._partial_outputs[request_id]
        return outputs_by_client

    def _complete_output(self, output: Any) -> Any:
        partial_output = self._partial_outputs.pop(output.request_id)
        output.new_token_ids, output.prefill_stats = partial_output.tokens, partial_output.prefill_stats
        output.kv_transfer_params = {LOGPROBS_KEY: np.array(partial_output.logprobs, np.float32).tobytes()}
        return output


def create_scheduler(*, vllm_config: Any, **options: Any) -> Any:
    """Return vLLM's default scheduler for `vllm_config` with a `FinalOutputFilter`. This is the `scheduler_cls`."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    scheduler_class = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    scheduler = scheduler_class(vllm_config=vllm_config, **options)
    scheduler.update_from_output = FinalOutputFilter(scheduler)
    return scheduler
