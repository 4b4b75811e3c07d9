"""Log-probabilities of trained tokens, with a bound on the number of logits in memory.

Shapes: R distinct rows, P distinct pairs of a row and a target, N trained tokens, V vocabulary, D hidden size.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollout.model import compilation
from rollout.model.device_copy import copy_to_device
from rollout.model.language_model import LanguageModel
from rollout.model.torch_internals import mark_dynamic
from trainer.data.packing import MicroBatch

CHUNK_LOGITS = 2**26
"""Logits per matrix product. Each chunk computes a full gradient of the head, so a typical micro-batch is one chunk."""
CUDA_CHUNK_LOGITS = 2**30
SLICE_LOGITS = 2**20
"""Logits per conversion to float32: few enough for a CPU's cache, and enough on a GPU to amortize a kernel launch."""
CUDA_SLICE_LOGITS = 2**26


def compute_token_logprobs(
    model: LanguageModel,
    batch: MicroBatch,
    hidden: Tensor,
    temperature: float,
    *,
    is_compiled: bool = False,
    saves_logits: bool = False,
) -> Tensor:
    """Return the log-probability of each trained token of `batch`, computing logits once for each row of `hidden`.

    Unless `saves_logits`, the backward pass recomputes the logits of all chunks but the last.
    """
    vocab_size = model.config.vocab_size
    sources, rows = np.unique(batch.source_indices, return_inverse=True)
    pairs, token_pairs = np.unique(rows * vocab_size + batch.gather_trained("tokens"), return_inverse=True)
    rows, targets = np.divmod(pairs, vocab_size)
    chunk_rows = max(1, (CUDA_CHUNK_LOGITS if hidden.is_cuda else CHUNK_LOGITS) // vocab_size)
    # The first chunk takes the remainder, so that the last one is full.
    chunk_indices = (rows + -len(sources) % chunk_rows) // chunk_rows
    chunk_starts = rows[np.searchsorted(chunk_indices, np.arange(chunk_indices[-1] + 1))]
    pair_counts = np.bincount(chunk_indices).tolist()
    sources_R, rows_P, targets_P, token_pairs_N = (
        copy_to_device(array.astype(np.int64), hidden.device)
        for array in (sources, rows - chunk_starts[chunk_indices], targets, token_pairs)
    )

    def compute_chunk(hidden_RD: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        is_fused = is_compiled and len(hidden_RD) >= compilation.MIN_COMPILED_TOKENS
        return _SelectiveLogSoftmax.apply(model.compute_logits(hidden_RD), rows, targets, temperature, is_fused)

    hidden_chunks = hidden.index_select(0, sources_R).split(np.diff(chunk_starts, append=len(sources)).tolist())
    *other_chunks, last_chunk = zip(hidden_chunks, rows_P.split(pair_counts), targets_P.split(pair_counts), strict=True)
    # The backward pass begins with the last chunk, so keeping its logits does not raise peak memory.
    logprobs = [
        compute_chunk(*chunk) if saves_logits else checkpoint(compute_chunk, *chunk, use_reentrant=False)
        for chunk in other_chunks
    ]
    return torch.cat([*logprobs, compute_chunk(*last_chunk)]).index_select(0, token_pairs_N)


class _SelectiveLogSoftmax(torch.autograd.Function):
    """`log_softmax(logits / temperature)[rows, targets]` in float32, with no float32 copy of all the logits.

    If `is_fused`, each direction is one compiled kernel. Otherwise, the logits are converted one slice at a time.
    """

    @staticmethod
    def forward(
        ctx: Any, logits_RV: Tensor, rows_P: Tensor, targets_P: Tensor, temperature: float, is_fused: bool
    ) -> Tensor:
        if is_fused:
            normalizers_R = _run_fused(_compute_normalizers, temperature, logits_RV)
        else:
            normalizers_R = torch.cat([_compute_normalizers(temperature, rows) for rows in _split_rows(logits_RV)])
        logprobs_P = _scale_logits(logits_RV[rows_P, targets_P], temperature) - normalizers_R[rows_P]
        ctx.save_for_backward(logits_RV, rows_P, targets_P, logprobs_P, normalizers_R)
        ctx.temperature, ctx.is_fused = temperature, is_fused
        return logprobs_P

    @staticmethod
    def backward(ctx: Any, grad_P: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits_RV, rows_P, targets_P, logprobs_P, normalizers_R = ctx.saved_tensors
        grad_P = grad_P / ctx.temperature
        totals_R = grad_P.new_zeros(len(logits_RV)).index_add_(0, rows_P, grad_P)
        if ctx.is_fused:
            grad_RV = _run_fused(_weight_probabilities, ctx.temperature, logits_RV, normalizers_R, -totals_R)
        else:
            grad_RV = torch.empty_like(logits_RV)
            slices = _split_rows(logits_RV)
            weights = (-totals_R).split(len(slices[0]))
            for logits, grad, weights_R in zip(slices, _split_rows(grad_RV), weights, strict=True):
                grad.copy_(_scale_logits(logits, ctx.temperature).softmax(-1).mul_(weights_R[:, None]))
        # For a likely target the two terms nearly cancel, so they are subtracted in float32, before rounding.
        grad_RV[rows_P, targets_P] = (grad_P - totals_R[rows_P] * logprobs_P.exp()).to(grad_RV.dtype)
        return grad_RV, None, None, None, None


def _run_fused(function: Callable[..., Tensor], temperature: float, *tensors: Tensor) -> Tensor:
    """Return `function(temperature, *tensors)`, compiled for any number of rows."""
    inputs = [tensor.detach() for tensor in tensors]
    for tensor in inputs:
        mark_dynamic(tensor, 0)
    return compilation.compile_with_fallback(function)(temperature, *inputs)


def _compute_normalizers(temperature: float, logits_RV: Tensor) -> Tensor:
    return _scale_logits(logits_RV, temperature).logsumexp(-1)


def _weight_probabilities(temperature: float, logits_RV: Tensor, normalizers_R: Tensor, weights_R: Tensor) -> Tensor:
    probabilities_RV = (_scale_logits(logits_RV, temperature) - normalizers_R[:, None]).exp()
    return (probabilities_RV * weights_R[:, None]).to(logits_RV.dtype)


def _split_rows(logits_RV: Tensor) -> tuple[Tensor, ...]:
    return logits_RV.split(max(1, (CUDA_SLICE_LOGITS if logits_RV.is_cuda else SLICE_LOGITS) // logits_RV.shape[1]))


def _scale_logits(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature
