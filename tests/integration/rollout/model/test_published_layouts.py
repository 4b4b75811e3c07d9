"""Checkpoints in the layouts of current models are sampled, trained, updated and saved correctly."""

import asyncio
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from doc_examples import extract_code_blocks
from learners import compute_flat_gradient, compute_reference_gradient, export_buckets, make_random_samples
from peft import PeftModel
from published_models import LAYOUTS, get_model_class, list_vllm_options, read_tensors, save_checkpoint
from safetensors.torch import save_file

from envs.errors import InputError
from rollout.model import lora
from rollout.model.language_model import LanguageModel, build_meta_model, load_module
from rollout.model.loading import open_model
from rollout.policy.base import PolicySpec, make_policy
from rollout.server.weight_files import read_weights
from rollout.settings import PolicySettings, SamplingSettings
from rollout.types import Request
from rollout.weight_transfer.buckets import BucketReceiver
from rollout.weight_transfer.checkpoint_layout import CheckpointConverter
from trainer import checkpoint
from trainer.data.samples import TrainingSample
from trainer.learner.distributed import DistributedContext
from trainer.learner.learner import Learner
from trainer.learner.loading import load_learner
from trainer.learner.probe import measure_logprob_diffs
from trainer.losses.grpo import GrpoLoss
from trainer.model_export import save_model
from trainer.settings import TrainSettings
from trainer.state import TrainState

CI_VLLM_CASES = {"gpt_oss", "gemma4-lora"}
PROMPTS = [np.arange(30, 38, dtype=np.int32), np.arange(40, 80, dtype=np.int32)]


def create_policy_settings(directory, name, backend="embedded", **options):
    model = save_checkpoint(directory / "base", name)
    return PolicySettings(**{"model": model, "backend": backend, "dtype": "float32", "max_context": 256} | options)


def create_learner(policy, **trainer):
    settings = TrainSettings(policy=policy, sampling={"temperature": 1}, trainer=trainer)
    return load_learner(settings, GrpoLoss(settings.trainer), DistributedContext())


@torch.no_grad()
def add_noise(learner):
    """Change every trained parameter, including those that are initialized to zero."""
    torch.manual_seed(1)
    for master in learner.master_weights.values():
        master += 0.03 * torch.randn_like(master)
    learner.copy_master_weights()


async def generate_samples(engine):
    completions = await asyncio.gather(*(engine.generate(Request(prompt, 6, 0, "g")) for prompt in PROMPTS))
    return [
        TrainingSample.from_positions(np.append(prompt, tokens), len(prompt) + np.arange(len(tokens)), logprobs)
        for prompt, (tokens, logprobs) in zip(PROMPTS, ((c.tokens, c.logprobs) for c in completions), strict=True)
    ]


def measure_update_diffs(policy, learner):
    """Return the differences of an engine's log-probabilities from `learner`'s, before and after a weight update."""

    async def run_engine():
        engine = make_policy(PolicySpec(policy, SamplingSettings(temperature=1), open_model(policy)[0]))
        try:
            diffs = measure_logprob_diffs(learner, [await generate_samples(engine)])
            add_noise(learner)
            await engine.update_weights(BucketReceiver(1, export_buckets(learner, 1)))
            return diffs + measure_logprob_diffs(learner, [await generate_samples(engine)])
        finally:
            await engine.close()

    return asyncio.run(run_engine())


@torch.no_grad()
def assert_same_logprobs(module, learner):
    samples = [TrainingSample.from_positions(tokens, np.arange(1, len(tokens)), 0.0) for tokens in PROMPTS]
    for sample in samples:
        logprobs = tiny.compute_reference_logprobs(module, sample.tokens, sample.positions)
        sample.sampler_logprobs[sample.positions] = logprobs.numpy()
    assert measure_logprob_diffs(learner, [samples])[0] < 1e-4


@pytest.mark.parametrize("name", LAYOUTS)
def test_checkpointed_gradient_equals_that_of_the_complete_model(name, tmp_path):
    policy, samples = create_policy_settings(tmp_path, name), make_random_samples(0)
    learner = create_learner(policy, recompute=True)
    assert learner.model.supports_tree_attention == (name != "llama4")
    reference = get_model_class(name).from_pretrained(policy.model, dtype="float32")
    compute_reference_gradient(reference, samples)
    gradients = {key: weight.grad for key, weight in reference.named_parameters() if weight.grad is not None}
    assert gradients.keys() == learner.master_weights.keys()
    expected = torch.cat([gradient.flatten() for gradient in gradients.values()])
    torch.testing.assert_close(compute_flat_gradient(learner, samples), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("lora_rank", [None, 4])
@pytest.mark.parametrize("name", LAYOUTS)
def test_updated_engine_and_saved_files_match_the_learner(name, lora_rank, tmp_path):
    policy = create_policy_settings(tmp_path, name, lora_rank=lora_rank)
    learner, model_class = create_learner(policy), get_model_class(name)
    assert max(measure_update_diffs(policy, learner)) < 1e-4

    save_model(learner, tiny.make_tokenizer(), policy, "model", tmp_path)
    original, saved = read_tensors(policy.model), read_tensors(tmp_path / "model")
    assert {key: saved[key].shape for key in saved} == {key: original[key].shape for key in original}
    untrained = [key for key in saved if re.search("vis|audio|projector", key) or key in LAYOUTS[name].unused_names]
    assert all(saved[key].equal(original[key]) for key in untrained)
    assert (tmp_path / "model/preprocessor_config.json").exists() == bool(untrained)
    assert json.loads((tmp_path / "model/config.json").read_text())["architectures"] == [model_class.__name__]
    assert_same_logprobs(model_class.from_pretrained(tmp_path / "model"), learner)
    if lora_rank:
        base_model = model_class.from_pretrained(policy.model, dtype="float32")
        assert_same_logprobs(PeftModel.from_pretrained(base_model, tmp_path / "adapter"), learner)


def create_vllm_case(name, options):
    case_id = name + "-lora" * ("lora_rank" in options)
    return pytest.param(name, options, id=case_id, marks=[pytest.mark.long] * (case_id not in CI_VLLM_CASES))


@pytest.mark.vllm
@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize(
    ("name", "options"),
    [create_vllm_case(name, options) for name in LAYOUTS for options in list_vllm_options(name)],
)
def test_vllm_applies_every_tensor_of_an_update(name, options, tmp_path):
    """The start-up verification detects a dropped update, but not one in which only a few tensors are dropped."""
    policy = create_policy_settings(tmp_path, name, **options, vllm={"max_num_seqs": 16})
    assert max(measure_update_diffs(policy, create_learner(policy))) < (1e-4 if policy.dtype == "float32" else 0.03)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "llama4"])
def test_update_for_vllm_has_the_checkpoint_names_of_the_language_model(name, tmp_path):
    policy = create_policy_settings(tmp_path, name)
    converter = CheckpointConverter(build_meta_model(transformers.AutoConfig.from_pretrained(policy.model)))
    update = dict(converter.convert_tensors(create_learner(policy).gather_policy_weights()))
    assert update.keys() == {key for key in read_tensors(policy.model) if "language_model." in key}


def test_sampled_image_token_is_an_ordinary_token(tmp_path):
    module = load_module(save_checkpoint(tmp_path, "gemma4"), dtype="float32")
    tokens = torch.arange(30, 36)[None]
    expected = module(input_ids=tokens).logits
    module.config.image_token_id = 33
    model = LanguageModel(module)
    model.module.set_attn_implementation("eager")
    torch.testing.assert_close(model.compute_logits(model.forward_sequences(tokens)), expected, atol=1e-4, rtol=0)


def test_saved_model_has_no_stale_copy_of_a_tensor_that_was_loaded_under_another_name(tmp_path):
    """Qwen3's checkpoints repeat the tied output head, and a base model's names have no `model.` prefix."""
    policy = PolicySettings(model=tiny.save_model(tmp_path / "base"), dtype="bfloat16")
    tensors = {key.removeprefix("model."): tensor.clone() for key, tensor in tiny.make_model().state_dict().items()}
    save_file(tensors, tmp_path / "base/model.safetensors")
    save_model(create_learner(policy), tiny.make_tokenizer(), policy, "model", tmp_path)
    assert read_tensors(tmp_path / "model").keys() == tiny.make_model().state_dict().keys() - {"lm_head.weight"}
    assert json.loads((tmp_path / "model/config.json").read_text())["dtype"] == "bfloat16"


def test_saved_model_takes_towers_from_the_indexed_shards_only(tmp_path):
    policy = create_policy_settings(tmp_path, "mistral3")
    original = read_tensors(policy.model)
    (tmp_path / "base/model.safetensors").rename(tmp_path / "base/model-00001-of-00001.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(original, "model-00001-of-00001.safetensors")}
    (tmp_path / "base/model.safetensors.index.json").write_text(json.dumps(index))
    save_file({"tok_embeddings.weight": torch.ones(1)}, tmp_path / "base/consolidated.safetensors")
    save_model(create_learner(policy), tiny.make_tokenizer(), policy, "model", tmp_path)
    assert read_tensors(tmp_path / "model").keys() == original.keys()


def test_model_is_saved_with_its_towers_after_its_checkpoint_is_deleted(tmp_path):
    policy = create_policy_settings(tmp_path, "gemma3", lora_rank=4)
    original = {key: tensor.clone() for key, tensor in read_tensors(policy.model).items()}
    learner = create_learner(policy)
    shutil.rmtree(policy.model)
    save_model(learner, tiny.make_tokenizer(), policy, "model", tmp_path)
    torch.testing.assert_close(read_tensors(tmp_path / "model"), original, check_dtype=False)
    assert (tmp_path / "model/preprocessor_config.json").exists()


def test_uploaded_weights_may_include_towers(tmp_path):
    policy = create_policy_settings(tmp_path, "gemma3")
    get_model_class("gemma3").from_pretrained(policy.model).save_pretrained(tmp_path, save_original_format=False)
    assert read_weights(tmp_path, [tmp_path], policy).keys() == create_learner(policy).master_weights.keys()


def test_lora_omits_layers_that_vllm_does_not_apply(tmp_path):
    def find_attention_targets(config):
        targets = lora.find_target_layers(build_meta_model(config))
        return {name.rpartition(".")[2] for name in targets if ".layers.1.self_attn." in name}

    latent_attention = transformers.DeepseekV3Config(num_hidden_layers=2)
    assert find_attention_targets(latent_attention) == {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"}
    keys_as_values = transformers.AutoConfig.from_pretrained(save_checkpoint(tmp_path, "gemma4_moe"))
    assert find_attention_targets(keys_as_values) == {"q_proj", "o_proj"}
    assert find_attention_targets(transformers.Llama4TextConfig(num_hidden_layers=2)) == {"v_proj", "o_proj"}


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_checkpoint_of_a_learner_with_the_causal_lm_class_is_loaded(name, tmp_path):
    """Earlier releases loaded this class: Qwen3.5's has other tensor names, and Gemma 3's includes the tower."""
    policy = create_policy_settings(tmp_path, name)
    learner, state = create_learner(policy), TrainState(1, 0)
    model = LanguageModel(transformers.AutoModelForCausalLM.from_pretrained(policy.model, dtype="float32"))
    stored = Learner(model, torch.float32, learner.settings, learner.loss_function, 1)
    assert stored.master_weights.keys() - learner.master_weights.keys()
    add_noise(stored)
    checkpoint.commit_checkpoint([checkpoint.save_shard(stored, state, tmp_path)], state, tmp_path)
    checkpoint.load_shard(learner, state, tmp_path)
    samples = [make_random_samples(0)]
    assert measure_logprob_diffs(learner, samples) == pytest.approx(measure_logprob_diffs(stored, samples), abs=1e-5)


def quantize_experts_to_mxfp4(tensors):
    """Replace the experts in `tensors` with random MXFP4 blocks, and return their values by the OCP specification."""
    magnitudes, expected = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), {}
    for key in [key for key in tensors if re.search(r"experts\.\w+_proj$", key)]:
        expert_count, input_size, output_size = tensors.pop(key).shape
        codes = torch.randint(16, (expert_count, output_size, input_size // 32, 32))
        exponents = torch.randint(118, 123, codes.shape[:-1])
        tensors[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        tensors[f"{key}_scales"] = exponents.byte()
        values = torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** (exponents[..., None] - 127)
        expected[key] = values.flatten(2).mT.bfloat16()
    return expected


def quantize_projections_to_fp8(tensors):
    expected = {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors[key] = (tensors[key] * 64).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.full([size // 32 for size in tensors[key].shape], 1 / 64)
        expected[key] = tensors[key].bfloat16() / 64
    return expected


@pytest.mark.parametrize(
    ("quantization", "quantize_tensors"),
    [
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, quantize_experts_to_mxfp4),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, quantize_projections_to_fp8),
    ],
)
def test_documented_conversion_makes_a_quantized_checkpoint_trainable(
    quantization, quantize_tensors, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    source = Path(save_checkpoint(tmp_path / "openai/gpt-oss-20b", "gpt_oss"))
    tensors = read_tensors(source)
    expected = dict(tensors) | quantize_tensors(tensors)
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    with pytest.raises(InputError, match=r"quantization_config=(\w+)\(dequantize=True\)") as error:
        create_learner(PolicySettings(model=str(source)))

    [example] = extract_code_blocks("docs/models.md", "python")
    exec(example.replace("Mxfp4Config", re.search(r"quantization_config=(\w+)", str(error.value))[1]), {})
    torch.testing.assert_close(read_tensors("gpt-oss-20b-bf16"), expected, atol=0, rtol=0)
    policy = PolicySettings(model="gpt-oss-20b-bf16", backend="embedded", dtype="float32")
    assert max(measure_update_diffs(policy, create_learner(policy))) < 1e-4
