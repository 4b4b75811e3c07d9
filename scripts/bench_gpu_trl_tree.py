"""The learner of TRL's AsyncGRPOTrainer: its tree packing, attention and fused head, without its vLLM server.

The loss is the plain importance-weighted one. TRL's own adds score centering and metrics, and so is no faster.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from trl.trainer import async_grpo_trainer as async_grpo

from rollout.model.language_model import resolve_dtype


def compute_varlen_attention(query: Tensor, key: Tensor, value: Tensor, **arguments: Any) -> Tensor:
    """Replace `flash_attn_varlen_func` with torch's kernels. The causal mask is aligned to each sequence's end."""
    offsets, scale = (arguments["cu_seqlens_q"], arguments["cu_seqlens_k"]), arguments["softmax_scale"]
    if not query.is_cpu:
        max_lengths = arguments["max_seqlen_q"], arguments["max_seqlen_k"]
        flash_attention = torch.ops.aten._flash_attention_forward
        return flash_attention(query, key, value, *offsets, *max_lengths, 0.0, True, False, scale=scale)[0]
    outputs = []
    for rows, columns in zip(*(pairwise(tensor.tolist()) for tensor in offsets), strict=True):
        q, k, v = (x.transpose(0, 1) for x in (query[slice(*rows)], key[slice(*columns)], value[slice(*columns)]))
        mask = causal_lower_right(q.shape[1], k.shape[1])
        outputs.append(scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def select_attention_kernel(device: str) -> str:
    """Keep TRL's kernel from the Hub if it loads, or else install torch's, and return its name.

    The FlashAttention 3 that vLLM ships is no alternative, because it has no backward pass.
    """
    if device == "cuda":
        try:
            async_grpo._flash_attn()
            return "FlashAttention from the Hub"
        except Exception as error:  # The `kernels` package, the network or a build for this torch is missing.
            print(f"TRL's attention kernel did not load: {error!r}", flush=True)
    async_grpo._flash_attn = lambda *_: SimpleNamespace(flash_attn_varlen_func=compute_varlen_attention)
    return "torch's FlashAttention 2" if device == "cuda" else "torch's SDPA"


def pack_rows(batch: Mapping[str, Sequence[list[Any]]], token_budget: int) -> Iterator[dict[str, Tensor]]:
    """Yield the episodes of the `rollout_func` result `batch` as trees of at most `token_budget` tokens."""
    row = async_grpo.TreeRow()
    columns = (batch[name] for name in ("prompt_ids", "completion_ids", "env_mask", "logprobs"))
    for prompt, completion, mask, logprobs in zip(*columns, strict=True):
        length = len(prompt) + len(completion)
        sample = {
            "input_ids": np.array(prompt + completion, np.int64),
            "completion_mask": np.array([0] * len(prompt) + mask, np.int64),
            "old_log_probs": np.array([0.0] * len(prompt) + logprobs, np.float32),
            "advantage": random.gauss(),
            "group_id": hash(tuple(prompt)),
            "sampler_ids": np.zeros((length, 0), np.int64),
            "sampler_log_probs": np.zeros((length, 0), np.float32),
            "sampling_mask": np.zeros(0, np.int64),
            "sampling_mask_counts": np.zeros(length, np.int64),
        }
        if not row.fits(sample, token_budget):
            yield row.pack()
            row = async_grpo.TreeRow()
        row.add(sample)
    yield row.pack()


class TreeLearner:
    def __init__(self, model: Any, optimizer: Any) -> None:
        self._model, self._optimizer, self._device = model.train(), optimizer, model.device.type
        self._use_autocast = resolve_dtype("auto", self._device) == torch.bfloat16
        self.kernel = select_attention_kernel(self._device)
        async_grpo.register_tree_attention()
        model.set_attn_implementation(async_grpo.TREE_ATTENTION)
        async_grpo.add_fused_lm_head(model, outputs=("log_probs", "entropy"))

    def compute_logprobs(self, row: Mapping[str, Tensor]) -> Tensor:
        """Return the log-probability of each trained token of `row`, in the order of its episodes."""
        inputs = {name: tensor[None] for name, tensor in row.items()}
        tokens = {name: inputs[name] for name in ("input_ids", "position_ids", "shift_labels")}
        with torch.autocast(self._device, torch.bfloat16, enabled=self._use_autocast):
            output = self._model(**tokens, fused_lm_head=True, use_cache=False, **async_grpo.unpad_tree(inputs))
        return output.log_probs.flatten()[row["token_index"]]

    def train_step(self, batch: Mapping[str, Sequence[list[Any]]], token_budget: int) -> None:
        token_count = sum(map(sum, batch["env_mask"]))
        for host_row in pack_rows(batch, token_budget):
            row = {name: tensor.to(self._device) for name, tensor in host_row.items()}
            ratios = (self.compute_logprobs(row) - row["old_log_probs"]).exp()
            (-(ratios * row["advantages"]).sum() / token_count).backward()
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._model.zero_grad()
