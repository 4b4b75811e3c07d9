"""The vLLM backend: its async engine, with token-in/token-out sampling and in-place weight updates."""

import itertools
import os
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from rollout.model.language_model import build_meta_model, resolve_dtype
from rollout.model.loading import get_model_directory
from rollout.model.mixers import find_mixers
from rollout.model.rope import get_rope_overrides
from rollout.model.windows import find_windows, get_window_overrides
from rollout.policy.base import PolicySpec
from rollout.policy.vllm_internals import LOGPROBS_KEY, WorkerExtension, create_scheduler
from rollout.policy.vllm_pause import PauseController
from rollout.policy.vllm_weights import VllmWeightLoader
from rollout.policy.watchdog import Watchdog
from rollout.types import Completion, Request
from rollout.weight_transfer.base import StreamedWeights, WeightReceiver

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # Unless a learner connects to it, a replica needs only the loopback interface.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM accepts for `max_lora_rank`."""


def get_config_overrides(config: Any, module: Any, max_context: int) -> dict[str, Any]:
    """Return the `hf_overrides` that make vLLM match the learner. `module` is the meta model of `config`."""
    text_config = config.get_text_config()
    overrides = get_rope_overrides(text_config, max_context) | get_window_overrides(text_config, find_windows(module))
    return {"text_config": overrides} if overrides and text_config is not config else overrides


def build_engine_arguments(spec: PolicySpec, config_overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    settings = spec.settings
    defaults: dict[str, Any] = {"enable_prefix_caching": True, "disable_log_stats": True}
    # The learner has no vision tower, and vLLM 0.36 rejects an update that omits a weight that it loaded.
    defaults["language_model_only"] = True
    # Mistral's checkpoints also hold the model in their own format, which vLLM prefers and whose tensor names differ.
    defaults |= {"config_format": "hf", "load_format": "hf"}
    if spec.device == "cpu":
        # vLLM's CPU runner crashes when it chunks the prompt of a request that has a seed.
        defaults |= {"enforce_eager": True, "enable_chunked_prefill": False}
        defaults["block_size"] = 32  # Only full blocks are shared, and a CPU's have 128 tokens by default.
        defaults["max_num_batched_tokens"] = max(settings.max_context, 4096)
    elif spec.gpu_fraction >= 1:
        # An update needs free memory for one layer. By default, vLLM 0.36 allocates all of it to the KV cache.
        defaults["gpu_memory_utilization"] = 0.9
    else:
        defaults["gpu_memory_utilization"] = spec.gpu_fraction
        if not settings.vllm.keys() & {"gpu_memory_utilization", "kv_cache_memory_bytes"}:
            # With a fixed cache size vLLM does not profile free memory, which another process on the GPU could change.
            total_bytes = torch.cuda.get_device_properties(0).total_memory
            defaults["kv_cache_memory_bytes"] = int(total_bytes * spec.gpu_fraction / 2)
    if rank := settings.lora_rank:
        defaults |= {"enable_lora": True, "max_lora_rank": min(limit for limit in _LORA_RANKS if limit >= rank)}
    return (
        defaults
        | settings.vllm
        | ({"hf_overrides": config_overrides | settings.vllm.get("hf_overrides", {})} if config_overrides else {})
        | {
            "model": str(get_model_directory(settings.model)),
            "dtype": str(resolve_dtype(settings.dtype, spec.device)).removeprefix("torch."),
            "max_model_len": settings.max_context,
            "tensor_parallel_size": settings.tensor_parallel_size,
            # vLLM's Ray executor would request again the GPUs that this replica already holds.
            "distributed_executor_backend": "mp" if settings.tensor_parallel_size > 1 else "uni",
            "logprobs_mode": "processed_logprobs",
            "generation_config": "vllm",
            "skip_tokenizer_init": True,
            "worker_extension_cls": f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
        }
    )


class VllmPolicy:
    def __init__(self, spec: PolicySpec) -> None:
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        from vllm import AsyncEngineArgs, AsyncLLMEngine  # vLLM reads the environment as it is imported.
        from vllm.usage.usage_lib import UsageContext

        self.prompt_tokens = self.cached_tokens = 0
        self._spec = spec
        self._request_ids = itertools.count()
        config = AutoConfig.from_pretrained(spec.settings.model)
        meta_model = build_meta_model(config)
        arguments = build_engine_arguments(spec, get_config_overrides(config, meta_model, spec.settings.max_context))
        if spec.device == "cpu" and find_mixers(meta_model):  # Only a chunked prefill can cache a recurrent state.
            arguments["enable_prefix_caching"] = spec.settings.vllm.get("enable_prefix_caching", False)
        self._loader = VllmWeightLoader(spec, meta_model)
        arguments["scheduler_cls"] = f"{create_scheduler.__module__}.{create_scheduler.__name__}"
        # The default context limits a batch to 128 requests on any GPU. This one sizes it for the device's memory.
        context = UsageContext.LLM_CLASS if spec.device == "cuda" else UsageContext.ENGINE_CONTEXT
        engine_arguments = AsyncEngineArgs(**arguments)
        self._engine = AsyncLLMEngine.from_engine_args(engine_arguments, usage_context=context)
        self._pause = PauseController(self._engine, releases_cache=engine_arguments.enable_sleep_mode)
        self._watchdog = Watchdog(lambda: self._engine.errored)

    @property
    def version(self) -> int:
        return self._loader.version

    async def generate(self, request: Request) -> Completion:
        return await self._watchdog.guard_call(self._sample_completion(request))

    async def update_weights(self, weights: WeightReceiver | StreamedWeights) -> float:
        return await self._watchdog.guard_call(self._loader.apply_update(self._engine, self._pause, weights))

    async def set_paused(self, is_paused: bool) -> None:
        await self._watchdog.guard_call((self._pause.acquire if is_paused else self._pause.release)("learner"))

    async def _sample_completion(self, request: Request) -> Completion:
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        sampling = self._spec.sampling
        parameters = SamplingParams(
            max_tokens=request.max_tokens,
            temperature=sampling.temperature if request.temperature is None else request.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            seed=request.seed,
            stop_token_ids=list(self._spec.renderer.stop_tokens),
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        first_version = self.version
        # The salt isolates new episodes from older weights' cache. Clearing the cache would restart running requests.
        salt = first_version if request.episode_start_version is None else request.episode_start_version
        prompt = tokens_input(request.tokens.tolist(), cache_salt=f"version {salt}")
        request_id, lora_request = str(next(self._request_ids)), self._loader.create_lora_request()
        async for result in self._engine.generate(prompt, parameters, request_id, lora_request=lora_request):
            output = result.outputs[0]
        if output.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM returned finish_reason {output.finish_reason!r}, expected 'stop' or 'length'.")
        self.prompt_tokens += len(request.tokens)
        self.cached_tokens += result.num_cached_tokens or 0
        logprobs = np.frombuffer(result.kv_transfer_params[LOGPROBS_KEY], np.float32).copy()
        return Completion(np.array(output.token_ids, np.int32), logprobs, first_version, self.version)

    async def close(self) -> None:
        self._engine.shutdown()
        self._loader.close()
