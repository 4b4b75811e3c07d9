"""Every use of private names of torch. `test_torch_internals.py` checks that each still works."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo import maybe_mark_dynamic
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch.utils._triton import has_triton as has_triton  # Whether `torch.compile` can generate Triton kernels.

COMPILATION_ERRORS = (TorchDynamoException, FailOnRecompileLimitHit)
_TYPICAL_ROW_COUNT = 64


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` as one graph, in which only the dimensions passed to `mark_dynamic` can vary."""
    # Mix-order reductions are guarded by the number of rows, so another length could recompile.
    return torch.compile(function, dynamic=False, fullgraph=True, options={"triton.mix_order_reduction": False})


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    maybe_mark_dynamic(tensor, dim)


class FlashKernel(NamedTuple):
    """Causal FlashAttention on packed sequences, each with its last query aligned to its last key.

    Tensors have the shape (tokens, heads, head size). Unlike `varlen_attn`, this takes the log-sum-exp as an input of
    the backward pass, and supports grouped-query attention in every version of torch.
    """

    query_offsets: Tensor
    key_offsets: Tensor
    max_query_count: int
    max_key_count: int
    scale: float
    window: int | None

    @staticmethod
    def is_supported(query: Tensor, value: Tensor) -> bool:
        head_size = query.shape[-1]
        return (
            query.is_cuda
            and query.dtype in (torch.bfloat16, torch.float16)
            and head_size == value.shape[-1] <= 256
            and head_size % 8 == 0
            and torch.version.hip is None
            and torch.backends.cuda.is_flash_attention_available()
            and torch.cuda.get_device_capability(query.device)[0] >= 8
        )

    def run_forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp, which has the shape (heads, queries)."""
        arguments = query, key, value, *self[:4], 0.0, self.window is None, False
        return torch.ops.aten._flash_attention_forward.default(*arguments, **self._get_options())[:2]

    def run_backward(self, *tensors: Tensor, logsumexp_HQ: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of query, key and value. `tensors` is (output gradient, query, key, value, output)."""
        rng_state, unused = logsumexp_HQ.new_empty(2, dtype=torch.uint64), logsumexp_HQ.new_empty(0)  # For dropout.
        arguments = *tensors, logsumexp_HQ, *self[:4], 0.0, self.window is None, rng_state, unused
        return torch.ops.aten._flash_attention_backward.default(*arguments, **self._get_options())

    def _get_options(self) -> dict[str, Any]:
        return {"scale": self.scale, "window_size_left": (self.window or 0) - 1, "window_size_right": 0}


def can_pack_weights(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def create_packed_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return a linear function for inference on a CPU, with a copy of `weight` in oneDNN's layout."""
    return partial(_apply_linear, torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROW_COUNT), bias)


def _apply_linear(packed_weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, bias, "none", [], "")
