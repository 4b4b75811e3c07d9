"""Loading a model from its files as one rank of the learner."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoConfig

from rollout.model import lora
from rollout.model.language_model import LanguageModel, build_meta_model, load_module, resolve_dtype
from rollout.model.transformers_internals import find_decoder_layers, load_without_dispatch
from trainer.learner.distributed import DistributedContext, get_full_shapes
from trainer.learner.learner import Learner
from trainer.losses.base import LossFunction
from trainer.model_export import retain_unused_parts
from trainer.settings import TrainSettings


def load_learner(settings: TrainSettings, loss_function: LossFunction, context: DistributedContext) -> Learner:
    """Load `settings.policy.model` as the rank that `context` describes."""
    policy = settings.policy
    # Without LoRA, the float32 tensors become the master weights.
    model = load_language_model(policy.model, policy.max_context, "auto" if policy.lora_rank else "float32", context)
    if policy.lora_rank:
        torch.manual_seed(settings.seed % 2**63)
        lora.add_adapter(model.module, policy)
    dtype = resolve_dtype(policy.dtype, context.device)
    learner = Learner(model, dtype, settings.trainer, loss_function, settings.sampling.temperature, context)
    if context.rank == 0:
        retain_unused_parts(model.module)
    torch.cuda.empty_cache()  # Releases the tensors in the checkpoint's dtype. It does nothing on a CPU.
    return learner


def load_language_model(name: str, max_context: int, dtype: str, context: DistributedContext) -> LanguageModel:
    """Return the model `name`, for `context.shard_model`. Several ranks load the checkpoint's dtype, not `dtype`."""
    if context.world_size > 1:
        module = _load_shards(name, context)
        with _gather_layers_on_use(module, context):
            return LanguageModel(module, max_context)
    with load_without_dispatch():
        module = load_module(name, dtype=dtype, device_map=context.device)
    return LanguageModel(module, max_context)


def _load_shards(name: str, context: DistributedContext) -> Any:
    """Return the model `name` with only this rank's rows of each parameter. This is a collective operation.

    The ranks read different layers and broadcast them, because `transformers` converts a checkpoint's layout by whole
    tensors. The tensors outside the layers are memory-mapped, so each rank reads its own rows.
    """
    meta_model = build_meta_model(AutoConfig.from_pretrained(name))
    paths = {layer: path for path, layer in meta_model.named_modules()}
    device_map = {
        paths[layer]: context.device if index % context.world_size == context.rank else "meta"
        for index, layer in enumerate(find_decoder_layers(meta_model))
    }
    with load_without_dispatch():
        module = load_module(name, dtype="auto", device_map=device_map | {"": "cpu"})
    tensors = [*module.parameters(), *module.buffers()]
    is_loaded = context.all_gather_scalars(*(not tensor.is_meta for tensor in tensors))
    for tensor, is_loaded_by_rank in zip(tensors, is_loaded.T, strict=True):
        values = torch.empty_like(tensor, device=context.device) if tensor.is_meta else tensor.data
        if not is_loaded_by_rank.all():
            dist.broadcast(values := values.to(context.device).contiguous(), int(is_loaded_by_rank.argmax()))
        if isinstance(tensor, nn.Parameter):
            get_full_shapes(module)[tensor] = tensor.shape
            rows = values.flatten()[context.get_shard_slice(tensor.shape)].view(-1, *tensor.shape[1:])
            replacement: Tensor = nn.Parameter(rows.to(context.device, copy=True), tensor.requires_grad)
        else:
            replacement = values.to(context.device, copy=True)
        torch.utils.swap_tensors(tensor, replacement)
    return module


@contextmanager
def _gather_layers_on_use(module: Any, context: DistributedContext) -> Iterator[None]:
    """Let all ranks run the same forward and backward passes on the result of `_load_shards`, one layer at a time.

    FSDP cannot be used yet: it would prevent adding an adapter, converting the dtype and copying the model.
    """
    shapes, layers = get_full_shapes(module), find_decoder_layers(module)
    shards = {parameter: parameter.data for parameter in shapes}
    gathered: dict[int, Tensor] = {}  # The parameters that hold their full tensor, by the address of its storage.

    def gather_parameters(parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            parameter.data = context.all_gather_shards(shards[parameter], shapes[parameter])
            gathered[parameter.data_ptr()] = parameter

    def release_parameters(parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            gathered.pop(parameter.data_ptr(), None)
            parameter.data = shards[parameter]

    def pack_tensor(tensor: Tensor) -> Any:
        """Return a function that restores `tensor`. A view of a parameter is gathered again instead of saved."""
        if (parameter := gathered.get(tensor.untyped_storage().data_ptr())) is None:
            return tensor.detach().detach
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: context.all_gather_shards(shards[parameter], shapes[parameter]).as_strided(*view)

    with ExitStack() as stack, torch.autograd.graph.saved_tensors_hooks(pack_tensor, lambda restore: restore()):
        stack.callback(release_parameters, shapes)
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda unit, _: gather_parameters(unit.parameters())))
            stack.enter_context(layer.register_forward_hook(lambda unit, *_: release_parameters(unit.parameters())))
        layer_parameters = {parameter for layer in layers for parameter in layer.parameters()}
        gather_parameters(parameter for parameter in shapes if parameter not in layer_parameters)
        yield
