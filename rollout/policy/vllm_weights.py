"""Loading new weights into a running vLLM engine."""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rollout.model import lora
from rollout.model.loading import get_model_directory
from rollout.model.quantization import create_quantization_error, find_quantization
from rollout.model.state_dict import get_tensor_shapes, get_untied_state_dict
from rollout.model.transformers_internals import convert_to_checkpoint_layout
from rollout.policy.base import PolicySpec
from rollout.policy.vllm_pause import PauseController
from rollout.weight_transfer.base import StreamedWeights, WeightReceiver
from rollout.weight_transfer.shared_memory import create_memory_file


class VllmWeightLoader:
    def __init__(self, spec: PolicySpec, meta_model: Any) -> None:
        self.version = 0
        self._spec, self._meta_model = spec, meta_model
        self._shapes = get_tensor_shapes(get_untied_state_dict(meta_model))
        self._quantization = find_quantization(get_model_directory(spec.settings.model))
        self._adapter_directory = None
        if spec.settings.lora_rank:
            lora.add_adapter(meta_model, spec.settings)
            self._shapes = get_tensor_shapes(lora.get_adapter_state(meta_model))
            # All requests use one adapter whose contents are replaced, so an update also applies to those in flight.
            self._adapter_directory = tempfile.TemporaryDirectory(prefix="rollout-adapter-")
            self._stage_adapter({name: torch.zeros(shape) for name, shape in self._shapes.items()})

    async def apply_update(
        self, engine: Any, pause: PauseController, weights: WeightReceiver | StreamedWeights
    ) -> float:
        """Load `weights`, and return the seconds of the pause. If loading fails, the engine stays paused."""
        if self._quantization and not self._adapter_directory:
            raise create_quantization_error(self._spec.settings.model, self._quantization, "a full weight update")
        if isinstance(weights, StreamedWeights):
            return await self._load_while_paused(pause, partial(_receive_stream, engine, weights), weights.version)
        tensors = await asyncio.to_thread(weights.receive_tensors, self._shapes)
        if self._adapter_directory:
            # Load the adapter now, or the first request could read its files while they are being written.
            await engine.add_lora(self.create_lora_request())
            await asyncio.to_thread(self._stage_adapter, tensors)
            reload_request = self.create_lora_request(load_inplace=True)
            return await self._load_while_paused(pause, partial(engine.add_lora, reload_request), weights.version)
        with create_memory_file() as path:
            await asyncio.to_thread(self._stage_weights, tensors, path)
            load_weights = partial(engine.collective_rpc, "swap_weights", args=(str(path),))
            return await self._load_while_paused(pause, load_weights, weights.version)

    def close(self) -> None:
        if self._adapter_directory:
            self._adapter_directory.cleanup()

    async def _load_while_paused(
        self, pause: PauseController, load: Callable[[], Awaitable[object]], version: int
    ) -> float:
        call_time = time.monotonic()
        await pause.acquire("weights")
        # A running engine samples until its current pass ends. The call returns 20 ms after that.
        start_time = max(call_time, time.monotonic() - 0.02)
        await load()
        self.version = version
        await pause.release("weights")
        return time.monotonic() - start_time

    def create_lora_request(self, *, load_inplace: bool = False) -> Any:
        from vllm.lora.request import LoRARequest

        directory = self._adapter_directory
        return directory and LoRARequest("policy", 1, directory.name, load_inplace=load_inplace)

    def _stage_adapter(self, tensors: dict[str, torch.Tensor]) -> None:
        assert self._adapter_directory
        for name, data in lora.serialize_adapter(tensors, self._spec.settings).items():
            Path(self._adapter_directory.name, name).write_bytes(data)

    def _stage_weights(self, tensors: dict[str, torch.Tensor], path: Path) -> None:
        # vLLM expects a checkpoint's names and shapes, which for some models are not those of `transformers`.
        with path.open("wb") as file:
            torch.save(convert_to_checkpoint_layout(self._meta_model, tensors), file)


async def _receive_stream(engine: Any, weights: StreamedWeights) -> None:
    [(weights.byte_count, weights.phase_seconds), *_] = await engine.collective_rpc(
        "swap_weights", args=(weights.offer,)
    )
