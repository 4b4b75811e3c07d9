"""Each layer's attention window, determined from the mask that the model passes to it.

A config is not reliable: Llama ignores `sliding_window` and Mixtral ignores `layer_types`, but vLLM and the cache of
`transformers` apply both.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionMaskInterface, GradientCheckpointingLayer

from rollout.model.mixers import find_mixers
from rollout.model.towers import get_decoder
from rollout.model.transformers_internals import override_attention_implementation

FULL, SLIDING = "full_attention", "sliding_attention"
ATTENTION_TYPES = {FULL, SLIDING, "chunked_attention"}
_IMPLEMENTATION = "mask_probe"
_FAR_POSITION = 2**22

log = logging.getLogger(__name__)


class _Mask(NamedTuple):
    """The substitute for a mask tensor that a layer receives during the probe."""

    is_visible: Callable[..., Tensor]
    """A function of the indices of the batch, the head, the query and the key."""
    window: int | None

    def is_causal_window(self) -> bool:
        """Return False for any other pattern, such as chunked or bidirectional attention."""
        keys = (torch.arange(3)[:, None] * (self.window or _FAR_POSITION) + torch.arange(-1, 3)).flatten().clamp(min=0)
        queries, zero = keys[:, None], torch.tensor(0)
        expected = (keys <= queries) & (queries - keys < (self.window or math.inf))
        return bool((self.is_visible(zero, zero, queries, keys) == expected).all())


_CAUSAL_MASK = _Mask(lambda batch, head, query, key: key <= query, None)


def find_windows(module: Any) -> list[int | None]:
    """Return each layer's window (None for full attention), or [] if any layer has another kind of mask or no mask.

    A recurrent or convolutional layer needs no mask, and counts as full attention.
    The layers are not run, so the cost does not depend on the model's size and `module` may be on the meta device.
    """
    try:
        masks = _record_masks(get_decoder(module))
        if all(len(layer_masks) == 1 and layer_masks[0].is_causal_window() for layer_masks in masks):
            return [mask.window for [mask] in masks]
    except Exception:  # A model that computes with its mask or its layers' outputs can raise any type of error.
        log.debug("The attention masks of %s cannot be determined", type(module).__name__, exc_info=True)
    return []


def get_window_overrides(config: Any, windows: list[int | None]) -> dict[str, Any]:
    """Return attributes that make the text `config` describe `windows`, or {} if it does or `windows` is empty."""
    actual = [SLIDING if window else FULL for window in windows]
    if declared := getattr(config, "layer_types", None):
        if not windows or declared == actual or not ATTENTION_TYPES.issuperset(declared):
            return {}
        return {"layer_types": actual} | ({} if any(windows) else {"sliding_window": None})
    if not windows or any(windows):
        return {}
    return {key: None for key in ("sliding_window", "attention_chunk_size") if getattr(config, key, None) is not None}


@torch.no_grad()
def _record_masks(decoder: Any) -> list[list[_Mask]]:
    """Run `decoder` with stubbed layers, and return the masks among the arguments of each layer call."""
    masks: list[list[_Mask]] = []

    def record_call(layer: Any, /, hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        received = [value for value in (*arguments, *options.values()) if isinstance(value, _Mask)]
        masks.append([_CAUSAL_MASK] if not received and find_mixers(layer) else received)
        return hidden_states

    # Models with custom attention code also use these masks.
    with override_attention_implementation(decoder.config, _IMPLEMENTATION), ExitStack() as stack:
        for layer in decoder.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                stack.enter_context(_replace_forward(layer, partial(record_call, layer)))
            elif hasattr(layer, "rope_type") and decoder.device.type == "meta":
                # A rotary embedding may branch on the positions, which have no values on the meta device.
                stack.enter_context(_replace_forward(layer, lambda *_, **__: None))
        # With more than one token, Gemma 4 slices the masks and rotary embeddings of its last layers.
        tokens = torch.ones(1, 1, dtype=torch.long, device=decoder.device)
        decoder(input_ids=tokens, attention_mask=tokens, use_cache=False)
    return masks


@contextmanager
def _replace_forward(layer: Any, forward: Callable[..., Any]) -> Iterator[None]:
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward


def _describe_mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size)


AttentionMaskInterface.register(_IMPLEMENTATION, _describe_mask)
