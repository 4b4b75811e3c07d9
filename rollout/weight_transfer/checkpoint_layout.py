"""Converting a stream of tensors to the names and shapes of a checkpoint, which vLLM expects."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from torch import Tensor

from rollout.model.state_dict import get_untied_state_dict
from rollout.model.transformers_internals import convert_to_checkpoint_layout
from rollout.weight_transfer.base import NamedTensors


class CheckpointConverter:
    def __init__(self, meta_model: Any) -> None:
        self._meta_model, state = meta_model, get_untied_state_dict(meta_model)
        names = {id(tensor): name for name, tensor in convert_to_checkpoint_layout(meta_model, state).items()}
        self._new_names = {name: names[id(tensor)] for name, tensor in state.items() if id(tensor) in names}
        """The tensors that are at most renamed. They skip the conversion, which takes milliseconds per call."""

    def convert_tensors(self, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """Yield `tensors` converted, one layer at a time: a conversion may need several tensors of a layer."""
        for _, layer in groupby(tensors, lambda item: re.findall(r"^.*?\.\d+\.", item[0])):
            unconverted = {}
            for name, tensor in layer:
                if name in self._new_names:
                    yield self._new_names[name], tensor
                else:
                    unconverted[name] = tensor
            if unconverted:
                yield from convert_to_checkpoint_layout(self._meta_model, unconverted).items()
