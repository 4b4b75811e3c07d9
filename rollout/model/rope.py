"""Rotary frequencies that are independent of the length of a forward pass.

`transformers` selects LongRoPE's factors by the highest position in a pass, so a token's log-probability would depend
on the rest of its batch, and cached keys would be invalid after the switch. Here the context limit selects them once,
as in vLLM. Dynamic NTK scaling needs no change: it starts beyond `max_position_embeddings`, which limits the context.
"""

import copy
from typing import Any


def get_rope_overrides(config: Any, max_context: int | None) -> dict[str, Any]:
    """Return attributes for the text `config` that equalize LongRoPE's short and long factors, if it has any."""
    parameters = getattr(config, "rope_parameters", None)
    if not parameters:
        return {}
    context = min(filter(None, [max_context, getattr(config, "max_position_embeddings", None)]), default=0)
    frozen = _freeze_parameters(parameters, context)
    return {} if frozen == parameters else {"rope_parameters": frozen}


def freeze_frequencies(module: Any, max_context: int | None) -> None:
    """Rebuild the rotary embeddings of `module` from a copy of their config. `module.config` is not modified."""
    for name, layer in list(module.named_modules()):
        is_rotary = hasattr(layer, "rope_type") and hasattr(layer, "config")
        if is_rotary and (overrides := get_rope_overrides(layer.config, max_context)):
            config = copy.deepcopy(layer.config)
            config.update(overrides)
            frozen = type(layer)(config).to(module.device).eval()
            # The frequencies are computed by now. With this type, `forward` does not select them again in each pass.
            is_per_layer = isinstance(frozen.rope_type, dict)
            frozen.rope_type = dict.fromkeys(frozen.rope_type, "default") if is_per_layer else "default"
            module.set_submodule(name, frozen)


def _freeze_parameters(parameters: Any, context: int) -> Any:
    """Return `parameters`, one RoPE's or a dictionary by layer type, with only the factors that `context` selects."""
    if not isinstance(parameters, dict):
        return parameters
    if parameters.get("rope_type") != "longrope":
        return {key: _freeze_parameters(value, context) for key, value in parameters.items()}
    is_long = context > parameters["original_max_position_embeddings"]
    used, unused = ("long", "short") if is_long else ("short", "long")
    names = [name for name in ("factor", "mscale") if f"{used}_{name}" in parameters]
    return parameters | {f"{unused}_{name}": parameters[f"{used}_{name}"] for name in names}
