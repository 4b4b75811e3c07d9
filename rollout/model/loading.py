"""Model files: download, validation, and loading of everything except the weights."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HFValidationError
from safetensors import SafetensorError, safe_open
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

from envs.errors import InputError
from rollout.model.rope import get_rope_overrides
from rollout.model.towers import has_towers
from rollout.rendering.renderer import Renderer
from rollout.settings import PolicySettings

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
"""The files with which a multimodal model encodes images, video and audio."""
INDEX_FILE = "model.safetensors.index.json"

log = logging.getLogger(__name__)


def open_model(settings: PolicySettings) -> tuple[Renderer, int | None]:
    """Return the renderer and context limit of `settings.model`. Download it now, so a wrong name fails early."""
    name, needs_weights = settings.model, settings.backend != "scripted"
    directory = get_model_directory(name, with_weights=needs_weights)
    if not (directory / "config.json").exists():
        raise InputError(f"policy.model: {name} has no config.json. Expected a model in the Hugging Face format.")
    if needs_weights:
        _check_weights(name, directory)
    try:
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
        # If `mistral_common` is installed, as it is with vLLM, the default is a tokenizer without a chat template.
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, mistral_format=False)
        has_defaults = (directory / "generation_config.json").exists()
        eos = (GenerationConfig.from_pretrained(directory) if has_defaults else config.get_text_config()).eos_token_id
    except (OSError, ValueError) as error:
        raise InputError(f"policy.model: {name} cannot be read: {_get_first_line(error)}") from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not has_towers(config):
        raise InputError(f"policy.model: {name} is a {config.model_type} model, not a causal language model.")
    if not tokenizer.chat_template:
        raise InputError(f"policy.model: {name} has no chat template. Use an instruction-tuned model.")
    text_config = config.get_text_config()
    if get_rope_overrides(text_config, settings.max_context) != get_rope_overrides(text_config, max_context=1):
        log.info(
            "policy.max_context (%d) exceeds the model's original_max_position_embeddings, "
            "so LongRoPE's long factors apply at every position",
            settings.max_context,
        )
    renderer = Renderer(tokenizer, [eos] if isinstance(eos, int) else eos or [], settings.template_args)
    return renderer, getattr(text_config, "max_position_embeddings", None)


def get_model_directory(name: str, *, with_weights: bool = True) -> Path:
    """Return the local directory of the model `name`. Download its config and, if `with_weights`, its weights.

    Files are fetched by name, because not every mirror of the Hub can list them.
    """
    if Path(name).is_dir():
        return Path(name)

    def try_download(file: str) -> str | None:
        try:
            return hf_hub_download(name, file)
        except EntryNotFoundError:
            return None

    try:
        directory = Path(hf_hub_download(name, "config.json")).parent
        try_download("generation_config.json")
        is_sharded = with_weights and not try_download("model.safetensors") and try_download(INDEX_FILE)
        is_multimodal = with_weights and b'"vision_config"' in (directory / "config.json").read_bytes()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(partial(hf_hub_download, name), _read_shard_names(directory) if is_sharded else ()))
            list(pool.map(try_download, PROCESSOR_FILES if is_multimodal else ()))
    except (OSError, HFValidationError) as error:
        raise InputError(
            f"policy.model: {name} is not a directory, and downloading it from the Hugging Face Hub failed: "
            + _get_first_line(error)
        ) from error
    return directory


def locate_checkpoint(name: str) -> Path:
    """Return the directory of the model `name`, with no request to the Hub if it is cached."""
    if not Path(name).is_dir() and isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
        return Path(cached).parent
    return get_model_directory(name, with_weights=False)


def list_weight_files(directory: Path) -> list[Path]:
    """Return the files that `transformers` loads from `directory`, which may also hold weights in other formats."""
    single_file = directory / "model.safetensors"
    return [single_file] if single_file.exists() else [directory / name for name in _read_shard_names(directory)]


def _read_shard_names(directory: Path) -> list[str]:
    return sorted(set(json.loads((directory / INDEX_FILE).read_bytes())["weight_map"].values()))


def _check_weights(name: str, directory: Path) -> None:
    if not (files := sorted(directory.glob("*.safetensors"))):
        raise InputError(f"policy.model: {name} has no weights in the safetensors format.")
    for file in files:
        try:
            safe_open(file, "np")  # Reads the header only, and checks the file's length against it.
        except SafetensorError as error:
            raise InputError(f"policy.model: {file} cannot be read: {error}") from error


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
