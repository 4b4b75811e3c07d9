"""A causal language model, split into a backbone, with tree attention if its layers support it, and an output head."""

import copy
import inspect
import logging
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding
from transformers import AutoConfig, DynamicCache

from envs.errors import InputError
from rollout.model import mixers, path_attention, tree_attention
from rollout.model.device_copy import copy_to_device
from rollout.model.quantization import require_unquantized
from rollout.model.rope import freeze_frequencies
from rollout.model.token_tree import TokenTree
from rollout.model.towers import get_decoder, has_towers, remove_towers, select_auto_class
from rollout.model.transformers_internals import get_attention_implementation
from rollout.model.tree_attention import AttentionFunction, Layer, Scoring, compute_blockwise_attention
from rollout.model.windows import ATTENTION_TYPES, find_windows, get_window_overrides
from rollout.settings import Dtype

_MAX_BFLOAT16_SCORE = 64
"""The largest attention score whose bfloat16 error is at most 1/8. A key bias can produce scores in the thousands."""
_DEFAULT_IMPLEMENTATIONS = {"attn_implementation": None, "experts_implementation": None}
"""Overrides for those in `config.json`, which can name a kernel to download from the Hub."""
_CACHE_PARAMETERS = ("cache", "cache_params", "past_key_values")
"""`transformers` 5.27 deprecates the last two."""

log = logging.getLogger(__name__)


def resolve_dtype(name: Dtype, device: str) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device == "cpu":
        is_native = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    else:
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native else torch.float32


def build_meta_model(config: Any) -> Any:
    """Return the model of `config`, without towers, on the meta device, which allocates no memory for weights."""
    with torch.device("meta"):
        # `from_config` sets the attention implementation on its argument, which may belong to a running model.
        return remove_towers(select_auto_class(config).from_config(copy.deepcopy(config), **_DEFAULT_IMPLEMENTATIONS))


def load_module(name: str, **options: Any) -> Any:
    """Return the `transformers` model `name`, without towers. `options` are arguments of `from_pretrained`."""
    require_unquantized(name, "the embedded engine or the learner")
    auto_class = select_auto_class(AutoConfig.from_pretrained(name))
    return remove_towers(auto_class.from_pretrained(name, use_kernels=False, **_DEFAULT_IMPLEMENTATIONS, **options))


class LanguageModel:
    def __init__(self, module: Any, max_context: int | None = None, *, for_decoding: bool = False) -> None:
        """Wrap and modify the `transformers` model `module`. Dropout is off, so the learner matches the sampler.

        `max_context` selects LongRoPE's factors, so it must be the sampler's. It defaults to the model's limit.
        If `for_decoding`, a hybrid model does not use trees, because a tree's cache holds no recurrent state.
        """
        self.module = module.eval()
        self.config = module.config.get_text_config()
        freeze_frequencies(module, max_context)
        windows = find_windows(module)
        self.layers = [Layer(window) for window in windows]
        self._cache_config = copy.deepcopy(self.config)
        self._cache_config.update(get_window_overrides(self.config, windows))
        # A multimodal wrapper would replace the embedding of a sampled image token, which is an ordinary one in vLLM.
        self._text_model = get_decoder(module) if has_towers(module.config) else module
        self._backbone = get_decoder(module) if self._text_model.base_model is module else self._text_model.base_model
        parameters = inspect.signature(self._backbone.forward).parameters
        self._accepts_positions = "position_ids" in parameters
        self._cache_parameter = next((name for name in _CACHE_PARAMETERS if name in parameters), "past_key_values")
        if getattr(self.config, "attn_logit_softcapping", None):
            self._text_model.set_attn_implementation("eager")  # The fused kernels ignore the soft cap.
        self._mixers = mixers.find_mixers(get_decoder(module))
        self.uses_compilation = False
        """Whether the learner compiles the layers and the output head. That needs path attention, even on a CPU."""
        self.supports_tree_attention = self._try_tree_attention(allows_mixers=not for_decoding)

    @property
    def device(self) -> torch.device:
        return self.module.device

    @classmethod
    def from_pretrained(
        cls,
        name: str,
        dtype: torch.dtype | Literal["auto"],
        device: str,
        max_context: int | None = None,
        **options: bool,
    ) -> "LanguageModel":
        return cls(load_module(name, dtype=dtype).to(device), max_context, **options)

    def create_cache(self) -> DynamicCache:
        """Return an empty cache for `forward_sequences`. It evicts only keys that the model does not attend to."""
        return DynamicCache(config=self._cache_config)

    def forward_sequences(self, tokens_BT: Tensor, cache: Any = None, start: int = 0) -> Tensor:
        """Return the last hidden states of `tokens_BT` without tree attention. `cache` holds `start` earlier tokens."""
        arguments = {} if cache is None else {self._cache_parameter: cache}
        if start and self._accepts_positions:  # Bamba does not derive them from its cache.
            arguments["position_ids"] = torch.arange(start, start + tokens_BT.shape[1], device=self.device)[None]
        tokens_BT = copy_to_device(tokens_BT, self.device)
        return self._backbone(input_ids=tokens_BT, use_cache=cache is not None, **arguments)[0]

    def forward_nodes(self, ranges: Sequence[tuple[TokenTree, int, int]], attention: AttentionFunction) -> Tensor:
        """Return the concatenated last hidden states of the node `ranges`, each (tree, start, stop)."""
        tokens = [token for tree, start, stop in ranges for token in tree.tokens[start:stop]]
        positions = [position for tree, start, stop in ranges for position in tree.positions[start:stop]]
        tokens_1N, positions_1N = copy_to_device(np.array([[tokens], [positions]], np.int64), self.device)
        inputs: dict[str, Any] = {"input_ids": tokens_1N, "position_ids": positions_1N}
        if self._mixers:  # With no cache for their state, the only range must be a whole tree.
            [(tree, _, _)] = ranges
            inputs["tree_mixer"] = mixers.create_mixer_function(tree, self.device)
        return self._backbone(**inputs, use_cache=False, tree_attention=attention)[0][0]

    def forward_tree(self, tree: TokenTree) -> Tensor:
        """Return the last hidden state of every node of `tree`."""
        attention: Any
        if self.device.type == "cuda" or self.uses_compilation:
            attention = path_attention.create_attention(tree, [layer.window for layer in self.layers], self.device)
        else:
            attention = self._create_blockwise_attention(tree)
        return self.forward_nodes([(tree, 0, len(tree))], attention)

    def _create_blockwise_attention(self, tree: TokenTree) -> AttentionFunction:
        blocks = list(tree_attention.split_into_segments(tree))
        key_indices = torch.from_numpy(np.concatenate([block.keys for block in blocks])).to(self.device)
        sizes = [len(block.keys) for block in blocks]

        def compute_attention(layer_index: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            # `embedding` gathers with a faster backward pass than `index_select`.
            keys, values = (
                embedding(key_indices, kv.transpose(0, 1).flatten(1)).unflatten(1, (len(kv), -1)).transpose(0, 1)
                for kv in (key, value)
            )
            key_values = zip(keys.split(sizes, dim=1), values.split(sizes, dim=1), strict=True)
            return compute_blockwise_attention(blocks, query, key_values, scoring, self.layers[layer_index])

        return compute_attention

    def compute_logits(self, hidden: Tensor) -> Tensor:
        logits = self.module.get_output_embeddings()(hidden)
        if scale := getattr(self.config, "logit_scale", None) or getattr(self.config, "lm_head_multiplier", None):
            logits = logits * scale
        if divisor := getattr(self.config, "logits_scaling", None):
            logits = logits / divisor
        cap = getattr(self.config, "final_logit_softcapping", None) or getattr(self.config, "logits_soft_cap", None)
        if cap:
            logits = (logits / cap).tanh() * cap
        return logits

    def is_close(self, actual: Tensor, expected: Tensor) -> bool:
        """Return whether the outputs `actual` and `expected` differ only by rounding errors in the model's dtype."""
        tolerance = 1e-3 if self.module.dtype == torch.float32 else 0.1
        return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())

    @torch.no_grad()
    def _try_tree_attention(self, *, allows_mixers: bool) -> bool:
        """Switch to tree attention if the layers support it and the logits are unchanged. Return whether it is on."""
        tokens = torch.arange(10, 18, device=self.device)[None]
        expected = self.module(input_ids=tokens, use_cache=False).logits[0]
        if not self.is_close(self.compute_logits(self.forward_sequences(tokens)[0]), expected):
            raise InputError(
                f"policy.model: {self.config.model_type} models are not supported, because the logits cannot be "
                "reproduced from the last hidden state and the output embeddings."
            )
        original = get_attention_implementation(self._text_model.config)
        layer_types = ATTENTION_TYPES | (mixers.LAYER_TYPES if self._mixers else set())
        has_known_layers = self.layers and layer_types.issuperset(getattr(self.config, "layer_types", None) or [])
        # Qwen3.5 does not declare its support for the attention interface. Hybrids get a stricter probe instead.
        is_compatible = allows_mixers if self._mixers else self._text_model.is_backend_compatible()
        if not has_known_layers or not is_compatible or original not in ("sdpa", "eager"):
            return False
        self._text_model.set_attn_implementation(tree_attention.IMPLEMENTATION)
        for mixer in self._mixers:
            mixers.enable_tree_inputs(mixer, self.config)
        try:
            if self._probe_tree(tokens[0].tolist(), expected, is_eager=original == "eager"):
                return True
        except Exception:  # A layer that does not support the attention interface can raise any type of error.
            log.debug("%s failed on a token tree", self.config.model_type, exc_info=True)
        self._text_model.set_attn_implementation(original)
        return False

    @torch.enable_grad()
    def _is_path_isolated(self, tree: TokenTree, path: list[int]) -> bool:
        """Return whether the outputs of `path` have a gradient of exactly 0 for the embeddings of all other nodes.

        Unlike a comparison of logits, this needs no tolerance, so it detects an arbitrarily small dependency.
        """
        embeddings: list[Tensor] = []
        with self.module.get_input_embeddings().register_forward_hook(
            lambda _, __, output: embeddings.append(output.requires_grad_())
        ):
            hidden = self.forward_nodes([(tree, 0, len(tree))], self._create_blockwise_attention(tree))[path]
        [gradient_1NE] = torch.autograd.grad(hidden, embeddings, hidden.detach().cos())
        return gradient_1NE[0].any(-1).nonzero().flatten().tolist() == path

    def _probe_tree(self, tokens: list[int], expected: Tensor, *, is_eager: bool) -> bool:
        """Return whether each attention layer runs once and a branch of `tokens` gets `expected`. Update `layers`.

        If `is_eager`, a soft cap or sinks must be the reason, since tree attention lacks every other eager feature.
        """
        tree = TokenTree()
        tree.add_tokens([*tokens[:2], 20, 21, 22])
        path = tree.add_tokens(tokens)
        blockwise_attention = self._create_blockwise_attention(tree)
        call_order: list[int] = []
        max_scores: dict[int, float] = {}
        scorings: list[Scoring] = []

        def record_attention(layer_index: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            scores = query.reshape(len(key), -1, query.shape[-1]).float() @ key.float().mT
            call_order.append(layer_index)
            scorings.append(scoring)
            max_scores[layer_index] = scores.abs().max().item() * scoring.scale
            return blockwise_attention(layer_index, query, key, value, scoring)

        logits = self.compute_logits(self.forward_nodes([(tree, 0, len(tree))], record_attention)[path])
        attention_layers = sorted(set(range(len(self.layers))) - {mixer.layer_idx for mixer in self._mixers})
        if call_order != attention_layers or not self.is_close(logits, expected):
            return False
        if self._mixers and not self._is_path_isolated(tree, path):
            return False
        if is_eager and not any(scoring.has_cap_or_sinks for scoring in scorings):
            return False
        for index, score in max_scores.items():
            self.layers[index] = self.layers[index]._replace(needs_fused_kernel=score > _MAX_BFLOAT16_SCORE)
        return True
