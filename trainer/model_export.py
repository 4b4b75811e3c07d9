"""`model/`, `best/` and `adapter/`: the trained weights in the formats of `transformers` and peft."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from envs.support.storage import Location, write_file
from rollout.model import lora
from rollout.model.language_model import build_meta_model
from rollout.model.loading import INDEX_FILE, PROCESSOR_FILES, list_weight_files, locate_checkpoint
from rollout.model.state_dict import get_untied_state_dict
from rollout.model.transformers_internals import convert_to_checkpoint_layout
from rollout.settings import PolicySettings
from trainer.learner.distributed import gather_full_tensor
from trainer.learner.learner import Learner


def save_model(learner: Learner, tokenizer: Any, policy: PolicySettings, name: str, run_directory: Location) -> None:
    """Gather `learner`'s weights in the host memory of rank 0, and write them with `tokenizer` to directory `name`."""
    module, is_writer, model_directory = learner.model.module, learner.context.rank == 0, run_directory / name
    full_tensors = ((key, gather_full_tensor(tensor)) for key, tensor in get_untied_state_dict(module).items())
    state = {key: tensor.cpu() for key, tensor in full_tensors if is_writer}
    if not is_writer:
        return
    if learner.has_adapter:
        for file_name, data in lora.serialize_adapter(lora.select_adapter_tensors(state.items()), policy).items():
            write_file((run_directory if name == "model" else model_directory) / "adapter" / file_name, data)
        state = lora.merge_adapter(state, policy)
    with tempfile.TemporaryDirectory() as temp_directory:
        _write_checkpoint(module, state, Path(temp_directory))
        tokenizer.save_pretrained(temp_directory)
        # The index is deleted first and written last, so that a mixture of old and new shards cannot be loaded.
        (model_directory / INDEX_FILE).unlink(missing_ok=True)
        for path in sorted(Path(temp_directory).rglob("*.*"), key=lambda path: path.name == INDEX_FILE):
            write_file(model_directory / str(path.relative_to(temp_directory)), path.read_bytes())


def retain_unused_parts(module: Any) -> tuple[dict[str, Tensor], dict[str, bytes]]:
    """Return the tensors and processor files that the checkpoint of `module` has besides what it loaded.

    They are read only by the first call, so the checkpoint may then be deleted. The tensors are memory-mapped.
    """
    if "unused_parts" not in vars(module) and module.name_or_path:
        source = locate_checkpoint(module.name_or_path)
        # These include a tied output head, of which a checkpoint may hold a copy.
        loaded_names = convert_to_checkpoint_layout(module, build_meta_model(module.config).state_dict())
        tensors = dict(_read_other_tensors(source, loaded_names, f"{module.base_model_prefix}."))
        files = {name: (source / name).read_bytes() for name in PROCESSOR_FILES if (source / name).exists()}
        vars(module)["unused_parts"] = tensors, files
    return vars(module).get("unused_parts", ({}, {}))


def _write_checkpoint(module: Any, state: dict[str, Tensor], directory: Path) -> None:
    """Write `state` to `directory` in the layout that `module` was loaded from, with the parts that it does not use."""
    meta_model = build_meta_model(module.config)
    meta_model.generation_config = module.generation_config
    tensors = convert_to_checkpoint_layout(module, state)
    unused_tensors, processor_files = retain_unused_parts(module)
    tensors |= unused_tensors
    for file_name, data in processor_files.items():
        (directory / file_name).write_bytes(data)
    meta_model.save_pretrained(directory, state_dict=tensors, save_original_format=False, max_shard_size="1GB")


def _read_other_tensors(directory: Path, names: Iterable[str], optional_prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in `directory` that are not in `names`, such as towers and multi-token prediction layers."""
    excluded_names = {name.removeprefix(optional_prefix) for name in names}
    for path in list_weight_files(directory):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if name.removeprefix(optional_prefix) not in excluded_names:
                    yield name, file.get_tensor(name)
