"""The learner, the embedded engine and vLLM compute the same function, for any architecture and config."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers

from rollout.model.language_model import LanguageModel, build_meta_model
from rollout.model.loading import open_model
from rollout.model.transformers_internals import get_attention_implementation
from rollout.policy.base import PolicySpec, make_policy
from rollout.policy.embedded.decoders import Cursor, SequentialDecoder, TreeDecoder
from rollout.policy.vllm import build_engine_arguments, get_config_overrides
from rollout.preflight import build_episode_runner
from rollout.settings import PolicySettings, RolloutSettings, SamplingSettings
from rollout.types import Request
from trainer.data.packing import pack_samples
from trainer.data.samples import TrainingSample
from trainer.learner.distributed import DistributedContext
from trainer.learner.loading import load_learner
from trainer.learner.logprobs import compute_token_logprobs
from trainer.losses.grpo import GrpoLoss
from trainer.model_export import save_model
from trainer.settings import TrainSettings

pytestmark = pytest.mark.filterwarnings("error:.*is deprecated and will be removed in version:FutureWarning")

MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
INTERLEAVED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = INTERLEAVED | {"vocab_size_per_layer_input": tiny.VOCAB_SIZE, "hidden_size_per_layer_input": 8}
HYBRIDS = {
    "mamba": {},
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "recurrent_gemma": {"num_hidden_layers": 3, "head_dim": 16, "lru_width": 64, "attention_window_size": 4},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "ssm_state_size": 8,
        "chunk_size": 8,
    },
    "minimax": EXPERTS,
    "rwkv": {},
}
WITHOUT_CACHE = {"recurrent_gemma", "minimax", "rwkv"}
# Architecture, config attributes, whether it supports tree attention, and the expected `hf_overrides`.
WINDOWS = [
    ("llama", {"sliding_window": 4}, True, {"sliding_window": None}),
    ("llama", {"attention_chunk_size": 4}, True, {"attention_chunk_size": None}),
    ("llama", INTERLEAVED, True, {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
    ("mixtral", EXPERTS | INTERLEAVED, True, {"layer_types": ["sliding_attention"] * 2}),
    ("llama", {"sliding_window": 4, "attn_implementation": "eager"}, False, {"sliding_window": None}),
    ("mistral", {}, True, {}),
    ("gemma4_text", GEMMA4, True, {}),
    ("llama4_text", EXPERTS | {"attention_chunk_size": 4, "intermediate_size_mlp": 64}, False, {}),
]
SEQUENCES = [[*range(30, 36), *range(first, first + count)] for first, count in ((50, 4), (100, 18))]


def compute_reference(module, sequences=SEQUENCES):
    return torch.cat(
        [tiny.compute_reference_logprobs(module, tokens, np.arange(1, len(tokens))) for tokens in sequences]
    )


def compute_packed(model, max_tokens, sequences=SEQUENCES):
    """Return the learner's log-probabilities for `sequences`, packed into micro-batches of `max_tokens` tokens."""
    samples = [TrainingSample.from_positions(np.int32(row), np.arange(1, len(row)), 0.0) for row in sequences]
    logprobs = {}
    for batch in pack_samples(samples, max_tokens, model.supports_tree_attention):
        parts = compute_token_logprobs(model, batch, batch.compute_hidden_states(model), 1).split(
            [len(sample.positions) for sample in batch.samples]
        )
        logprobs |= zip(map(id, batch.samples), parts, strict=True)
    return torch.cat([logprobs[id(sample)] for sample in samples])


@torch.no_grad()
def assert_matches_reference(model, reference):
    """Check the learner's forward pass, then two decoding steps of interleaved sequences."""
    torch.testing.assert_close(compute_packed(model, 1000), compute_reference(reference), atol=1e-4, rtol=0)
    decoder = (TreeDecoder if model.supports_tree_attention else SequentialDecoder)(model)
    cursors = [Cursor(tokens[:-2]) for tokens in SEQUENCES]
    for index in (-2, -1):
        decoder.advance_cursors(cursors)
        for cursor, tokens in zip(cursors, SEQUENCES, strict=True):
            cursor.pending_tokens = [tokens[index]]
    hidden, rows = decoder.advance_cursors(cursors)
    expected = [reference(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1] for tokens in SEQUENCES]
    torch.testing.assert_close(model.compute_logits(hidden[rows]), torch.stack(expected), atol=1e-4, rtol=0)


def run_generation(settings, prompts):
    """Return the samples that the policy generates for `prompts`, all in one batch."""

    async def generate_all():
        policy = make_policy(PolicySpec(settings, SamplingSettings(temperature=1), open_model(settings)[0]))
        try:
            return await asyncio.gather(*(policy.generate(Request(np.int32(row), 6, 0, "g")) for row in prompts))
        finally:
            await policy.close()

    return [
        TrainingSample.from_positions(
            np.int32([*row, *completion.tokens]), len(row) + np.arange(len(completion.tokens)), completion.logprobs
        )
        for row, completion in zip(prompts, asyncio.run(generate_all()), strict=True)
    ]


def create_learner(policy):
    settings = TrainSettings(policy=policy, sampling={"temperature": 1})
    return load_learner(settings, GrpoLoss(settings.trainer), DistributedContext())


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_recurrent_models_match_reference_without_trees(architecture, caplog):
    options = HYBRIDS[architecture]
    # The learner uses trees for Nemotron-H. The other models fail the probe, which must not change their outputs.
    model = LanguageModel(tiny.make_model(architecture, **options), for_decoding=architecture == "nemotron_h")
    assert not model.supports_tree_attention
    assert_matches_reference(model, tiny.make_model(architecture, **options))
    assert ("no usable cache" in caplog.text) == (architecture in WITHOUT_CACHE)


def test_hybrid_is_detected_when_its_recurrent_output_is_below_the_probe_tolerance():
    module = tiny.make_model("falcon_h1", **HYBRIDS["falcon_h1"], ssm_out_multiplier=1e-6)
    assert not LanguageModel(module).supports_tree_attention


@pytest.mark.parametrize("architecture", ["nemotron_h", "qwen3_next"])
def test_hybrid_on_a_tree_matches_reference(architecture):
    qwen3_next = tiny.ARCHITECTURES["qwen3_5_text"] | tiny.ARCHITECTURES["qwen3_moe"]
    options = HYBRIDS.get(architecture, qwen3_next)
    model, reference = LanguageModel(tiny.make_model(architecture, **options)), tiny.make_model(architecture, **options)
    assert model.supports_tree_attention
    torch.testing.assert_close(compute_packed(model, 1000), compute_reference(reference), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weight", [0, 1e-12])
def test_hybrid_probe_detects_any_dependency_between_branches(weight, dtype):
    def add_previous_input(_, arguments, output):
        return output + weight * torch.nn.functional.pad(arguments[0], (0, 0, 1, -1))

    module = tiny.make_model("lfm2").to(dtype)
    module.model.layers[1].feed_forward.register_forward_hook(add_previous_input)
    assert LanguageModel(module).supports_tree_attention == (weight == 0)


def test_error_in_tree_probe_falls_back_to_padded_rows():
    def drop_tree_attention(_, arguments, options):
        return arguments, {name: value for name, value in options.items() if name != "tree_attention"}

    module = tiny.make_model()
    module.model.layers[1].self_attn.register_forward_pre_hook(drop_tree_attention, with_kwargs=True)
    model = LanguageModel(module)
    assert not model.supports_tree_attention
    assert_matches_reference(model, tiny.make_model())


@pytest.mark.parametrize(("architecture", "options", "supports_trees", "overrides"), WINDOWS)
def test_windows_are_derived_from_layer_masks_when_config_disagrees(architecture, options, supports_trees, overrides):
    model, reference = LanguageModel(tiny.make_model(architecture, **options)), tiny.make_model(architecture, **options)
    assert model.supports_tree_attention == supports_trees
    assert_matches_reference(model, reference)
    assert model.config.to_dict() == reference.config.to_dict()
    assert get_config_overrides(reference.config, build_meta_model(reference.config), 1024) == overrides


def test_model_with_vision_tower_supports_trees_and_has_nested_overrides():
    text = tiny.SIZES | INTERLEAVED
    rope = tiny.make_longrope(factor=2.0)["rope_parameters"]
    text["rope_parameters"] = {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    frozen = get_config_overrides(config, build_meta_model(config), 1024)["text_config"]["rope_parameters"]
    assert frozen["full_attention"]["short_factor"] == rope["long_factor"]
    model = LanguageModel(transformers.AutoModelForCausalLM.from_config(config))
    assert (model.supports_tree_attention, [layer.window for layer in model.layers]) == (True, [4, None])
    torch.testing.assert_close(compute_packed(model, 1), compute_packed(model, 1000), atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", ["sdpa", "eager"], ids=["trees", "padded_rows"])
@pytest.mark.parametrize("architecture", ["phi3", "phimoe"])
def test_longrope_is_independent_of_packing(architecture, attention):
    def make_module(**overrides):
        scales = {"short_mscale": 1.0, "long_mscale": 1.3} if architecture == "phimoe" else {}
        options = tiny.make_longrope(**scales | overrides) | (EXPERTS if scales else {})
        return tiny.make_model(architecture, **options, attn_implementation=attention)

    model = LanguageModel(make_module(), max_context=64)
    assert model.supports_tree_attention == (attention == "sdpa")
    long_scale = {"short_mscale": 1.3} if architecture == "phimoe" else {}
    assert_matches_reference(model, make_module(short_factor=[4.0] * 16, **long_scale))
    torch.testing.assert_close(compute_packed(model, 1), compute_packed(model, 1000), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("max_context", "factor", "prompt_length"), [(16, 1.0, 8), (17, 4.0, 8), (64, 4.0, 14)])
def test_max_context_selects_longrope_factors_for_sampler_and_learner(max_context, factor, prompt_length, tmp_path):
    directory = tiny.save_model(tmp_path / "base", "phi3", **tiny.make_longrope())
    policy = PolicySettings(model=directory, backend="embedded", dtype="float32", max_context=max_context)
    samples = run_generation(policy, [range(30, 33), range(40, 40 + prompt_length)])
    reference = tiny.make_model("phi3", **tiny.make_longrope(short_factor=[factor] * 16, long_factor=[factor] * 16))
    for sample in samples:
        expected = tiny.compute_reference_logprobs(reference, sample.tokens, sample.positions)
        np.testing.assert_allclose(sample.sampler_logprobs[sample.positions], expected.detach(), atol=1e-4)
    learner = create_learner(policy)
    assert learner.compute_gradients(samples, 1)["logprob_gap"] < 1e-4

    config = transformers.AutoConfig.from_pretrained(directory)
    overrides = get_config_overrides(config, build_meta_model(config), max_context)
    assert overrides == {"rope_parameters": reference.config.rope_parameters}
    save_model(learner, tiny.make_tokenizer(), policy, "model", tmp_path)
    assert json.loads((tmp_path / "model/config.json").read_text()) == json.loads(
        Path(directory, "config.json").read_text()
    )


def test_dynamic_ntk_is_constant_within_the_resolved_context(tmp_path):
    options = {"max_position_embeddings": 24, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}}
    policy = PolicySettings(model=tiny.save_model(tmp_path, **options), backend="embedded")
    assert build_episode_runner(RolloutSettings(policy=policy)).max_context == max(map(len, SEQUENCES))
    assert_matches_reference(LanguageModel(tiny.make_model(**options)), tiny.make_model())


def test_user_hf_overrides_are_merged_with_the_derived_ones(tiny_model):
    policy = PolicySettings(model=tiny_model, vllm={"hf_overrides": {"rms_norm_eps": 0.1}})
    arguments = build_engine_arguments(PolicySpec(policy, SamplingSettings(), None), {"sliding_window": None})
    assert arguments["hf_overrides"] == {"sliding_window": None, "rms_norm_eps": 0.1}


def test_build_meta_model_does_not_change_the_attention_of_a_running_model():
    model = LanguageModel(tiny.make_model())
    build_meta_model(model.module.config)
    assert_matches_reference(model, tiny.make_model())


def test_from_pretrained_ignores_hub_kernels_named_in_config(tmp_path):
    directory = tiny.save_model(tmp_path, "qwen3_moe")
    path = tmp_path / "config.json"
    kernels = {"attn_implementation": "kernels-community/flash-attn2", "experts_implementation": "sonicmoe"}
    path.write_text(json.dumps(json.loads(path.read_text()) | kernels))
    model = LanguageModel.from_pretrained(directory, torch.float32, "cpu")
    assert not model.module.use_kernels
    assert model.supports_tree_attention
    meta_model = build_meta_model(transformers.AutoConfig.from_pretrained(directory))
    assert get_attention_implementation(meta_model.config) == "sdpa"


@pytest.mark.vllm
@pytest.mark.usefixtures("forked_workers")
def test_vllm_matches_the_learner_with_longrope_and_an_ignored_window(tmp_path):
    directory = tiny.save_model(tmp_path, **tiny.make_longrope(), sliding_window=4)
    policy = PolicySettings(model=directory, backend="vllm", max_context=256, vllm={"max_num_seqs": 16})
    samples = run_generation(policy, [range(30, 38), range(40, 80)])
    learner = create_learner(policy)
    assert learner.compute_gradients(samples, 1)["logprob_gap"] < 0.05
