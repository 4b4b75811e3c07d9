"""Continuous batching: each step samples one token for every running request, and the batch changes between steps."""

import asyncio
import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from rollout.model import lora
from rollout.model.language_model import LanguageModel, resolve_dtype
from rollout.model.state_dict import get_tensor_shapes, get_untied_state_dict
from rollout.policy.base import PolicySpec
from rollout.policy.embedded.decoders import Cursor, SequentialDecoder, TreeDecoder
from rollout.policy.embedded.prepack import prepack_linear_layers
from rollout.policy.embedded.sampler import sample_at_temperatures
from rollout.runtime import limit_loading_threads
from rollout.types import Completion, Request
from rollout.weight_transfer.base import WeightReceiver

MAX_BATCH_SIZE = 256


class _Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.result: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self.random = random.Random(request.seed)
        self.cursor = Cursor(request.tokens.tolist())
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.first_version = 0


@limit_loading_threads()
def _load_model(spec: PolicySpec) -> LanguageModel:
    dtype = resolve_dtype(spec.settings.dtype, spec.device)
    model = LanguageModel.from_pretrained(
        spec.settings.model, dtype, spec.device, spec.settings.max_context, for_decoding=True
    )
    prepack_linear_layers(model.module)
    if spec.settings.lora_rank:
        lora.add_adapter(model.module, spec.settings)
    return model


class EmbeddedPolicy:
    def __init__(self, spec: PolicySpec) -> None:
        self.version = self.prompt_tokens = self.cached_tokens = 0
        self._spec, self._last_step_version = spec, 0
        # All tensor operations run on one thread, so an update happens between two steps and OpenMP has one thread
        # pool. With a second pool its threads sleep between operations, and a step takes 50% longer.
        self._executor = ThreadPoolExecutor(1)
        self._model = self._executor.submit(_load_model, spec).result()
        get_state = lora.get_adapter_state if spec.settings.lora_rank else get_untied_state_dict
        self._updatable_tensors = get_state(self._model.module)
        self._decoder = (TreeDecoder if self._model.supports_tree_attention else SequentialDecoder)(self._model)
        self._waiting: deque[_Sequence] = deque()
        self._batch_task: asyncio.Task[None] | None = None

    async def generate(self, request: Request) -> Completion:
        sequence = _Sequence(request)
        self._waiting.append(sequence)
        if self._batch_task is None or self._batch_task.done():
            self._batch_task = asyncio.create_task(self._run_batches())
        return await sequence.result

    async def update_weights(self, weights: WeightReceiver) -> float:
        tensors = await asyncio.to_thread(weights.receive_tensors, get_tensor_shapes(self._updatable_tensors))
        return await asyncio.wrap_future(self._executor.submit(self._load_weights, tensors, weights.version))

    async def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    async def _run_batches(self) -> None:
        running: list[_Sequence] = []
        while running or self._waiting:
            while self._waiting and len(running) < MAX_BATCH_SIZE:
                running.append(self._waiting.popleft())
            outcomes: list[tuple[_Sequence, Completion | Exception]]
            try:
                outcomes = await asyncio.wrap_future(self._executor.submit(self._run_step, running))
            except Exception as error:
                self._decoder = type(self._decoder)(self._model)  # Its caches may be partially written.
                outcomes = [(sequence, error) for sequence in running]
            for sequence, outcome in outcomes:
                if sequence.result.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    sequence.result.set_exception(outcome)
                else:
                    sequence.result.set_result(outcome)
            running = [sequence for sequence in running if not sequence.result.done()]

    @torch.inference_mode()
    def _run_step(self, running: list[_Sequence]) -> list[tuple[_Sequence, Completion | Exception]]:
        for sequence in running:
            if not sequence.tokens:
                sequence.first_version = self.version
                version = sequence.request.episode_start_version
                sequence.cursor.cache_key = (sequence.request.group_id, self.version if version is None else version)
        cursors = [sequence.cursor for sequence in running]
        if self._last_step_version != self.version and isinstance(self._decoder, TreeDecoder):
            self._decoder.evict_other_trees(cursors)
        self._last_step_version = self.version
        hidden, rows = self._decoder.advance_cursors(cursors)
        uniforms = [sequence.random.random() for sequence in running]
        temperatures = [sequence.request.temperature for sequence in running]
        logits = self._model.compute_logits(hidden)
        samples = sample_at_temperatures(logits, rows, uniforms, temperatures, self._spec.sampling)

        finished: list[tuple[_Sequence, Completion | Exception]] = []
        for sequence, (token, logprob) in zip(running, samples, strict=True):
            if not sequence.tokens:
                self.prompt_tokens += len(sequence.request.tokens)
                self.cached_tokens += sequence.cursor.cache_hit_count
            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)
            sequence.cursor.pending_tokens = [token]
            if token in self._spec.renderer.stop_tokens or len(sequence.tokens) == sequence.request.max_tokens:
                arrays = np.array(sequence.tokens, np.int32), np.array(sequence.logprobs, np.float32)
                finished.append((sequence, Completion(*arrays, sequence.first_version, self.version)))
        return finished

    @torch.no_grad()
    def _load_weights(self, tensors: dict[str, torch.Tensor], version: int) -> float:
        start_time = time.monotonic()
        for name, tensor in self._updatable_tensors.items():
            tensor.copy_(tensors[name])
        if not self._spec.settings.lora_rank:
            prepack_linear_layers(self._model.module)
        self.version = version
        return time.monotonic() - start_time
