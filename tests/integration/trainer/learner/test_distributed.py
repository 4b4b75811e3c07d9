"""FSDP2 on real processes, over gloo."""

import ctypes
import gc
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from learners import count_trained_tokens, export_buckets, make_learner, make_random_samples, run_train_step
from transformers import AutoModelForCausalLM, Qwen3_5Config, Qwen3_5ForConditionalGeneration

from envs.errors import InputError
from rollout.cluster.rendezvous import create_store
from rollout.model import lora
from rollout.model.language_model import LanguageModel
from rollout.model.state_dict import get_tensor_shapes, get_untied_state_dict
from rollout.settings import PolicySettings
from rollout.weight_transfer.buckets import BucketReceiver
from trainer import checkpoint
from trainer.learner import distributed
from trainer.learner.distributed import DistributedContext
from trainer.learner.learner import Learner
from trainer.learner.loading import load_learner
from trainer.losses.grpo import GrpoLoss
from trainer.model_export import save_model
from trainer.settings import TrainSettings
from trainer.state import TrainState

STORES = []
"""In the process of rank 0, the socket for the next process group."""


def open_listener():
    store, address = create_store("localhost", "", 60)
    STORES[:] = [store]
    return address


def join_new_process_group(context, rendezvous):
    torch.set_num_threads(1)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    distributed.join_process_group(context, "127.0.0.1", rendezvous, 60)


@pytest.fixture(scope="module")
def call_on_ranks():
    """Yield a function that calls `function(context, *arguments)` in each of `rank_count` processes."""
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(3)]
    world_size = None

    def call_in_processes(rank_count, function, *arguments):
        futures = [
            pools[n].submit(function, DistributedContext("cpu", n, rank_count), *arguments) for n in range(rank_count)
        ]
        return [future.result() for future in futures]

    def call_in_process_group(rank_count, function, *arguments):
        nonlocal world_size
        if rank_count not in (1, world_size):
            call_in_processes(rank_count, join_new_process_group, pools[0].submit(open_listener).result())
            world_size = rank_count
        return call_in_processes(rank_count, function, *arguments)

    for pool in pools:  # Unpickling the function imports torch, which all processes then do in parallel.
        pool.submit(count_trained_tokens, [])
    yield call_in_process_group
    for pool in pools:
        pool.shutdown()


def compute_gradient_shards(context, options, samples):
    learner = make_learner(context=context, **options)
    # Before the first step, an adapter's A matrices and the KL term have zero gradients.
    metrics = [run_train_step(learner, samples)]
    prefetch_count = len(samples) // 3 if context.world_size > 1 else 0
    if prefetch_count:
        assert learner.bytes_per_token > 0
        learner.prefetch_gradients(samples[:prefetch_count])
    metrics.append(learner.compute_gradients(samples[prefetch_count:], count_trained_tokens(samples)))
    return metrics, {name: master.grad.numpy() for name, master in learner.master_weights.items()}


@pytest.mark.parametrize(
    ("rank_count", "sample_count", "options"),
    [
        (2, 9, {}),
        (2, 1, {"kl_coefficient": 0.5}),
        (2, 9, {"architecture": "qwen3_moe", "recompute": False, "loss": "gspo"}),
        (2, 9, {"architecture": "qwen3_5_text"}),
        (3, 9, {"architecture": "gemma3_text", "kl_coefficient": 0.5}),
        (3, 9, {"lora_rank": 2, "kl_coefficient": 0.5}),
    ],
)
def test_sharded_gradient_equals_single_rank_gradient(call_on_ranks, rank_count, sample_count, options):
    options, samples = options | {"micro_batch_tokens": 15}, make_random_samples(4, sample_count)
    expected_metrics, expected_gradients = compute_gradient_shards(DistributedContext(), options, samples)
    metrics, shards = zip(*call_on_ranks(rank_count, compute_gradient_shards, options, samples), strict=True)
    for name, expected in expected_gradients.items():
        actual = torch.cat([torch.tensor(shard[name]) for shard in shards])
        torch.testing.assert_close(actual, torch.tensor(expected), atol=1e-4, rtol=1e-3)
    for actual, expected in zip(metrics[-1], expected_metrics, strict=True):
        assert actual | {"computed_tokens": 0} == pytest.approx(expected | {"computed_tokens": 0}, rel=1e-3, abs=1e-6)


def load_full_model(settings, loss_function, context):
    """Return the learner of `load_learner`, but load the whole model on each rank."""
    model = LanguageModel.from_pretrained(settings.policy.model, "auto", "cpu")
    if settings.policy.lora_rank:
        torch.manual_seed(settings.seed)
        lora.add_adapter(model.module, settings.policy)
    dtype = getattr(torch, settings.policy.dtype)
    return Learner(model, dtype, settings.trainer, loss_function, settings.sampling.temperature, context)


def load_and_train(context, load, settings):
    learner = load(settings, GrpoLoss(settings.trainer), context)
    metrics = [run_train_step(learner, make_random_samples(seed, count=3)) for seed in (0, 1)]
    tensors = learner.master_weights | dict(learner.model.module.named_buffers())
    probe_results = learner.model.supports_tree_attention, learner.model.layers
    return probe_results, metrics, {name: tensor.float().numpy() for name, tensor in tensors.items()}


def make_checkpoint_module(architecture):
    if architecture == "qwen3_5":  # With a vision tower, the checkpoint's names have a prefix.
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
        text = tiny.SIZES | tiny.ARCHITECTURES["qwen3_5_text"]
        return Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text, vision_config=vision))
    module = tiny.make_model(architecture)
    if architecture == "llama":  # The probe must detect this layer's large attention scores.
        module.model.layers[1].self_attn.k_proj.weight.data *= 100
    return module


@pytest.mark.parametrize(
    ("architecture", "checkpoint_dtype", "policy"),
    [
        ("llama", torch.float32, {"dtype": "bfloat16"}),
        ("qwen3_moe", torch.bfloat16, {"dtype": "float32"}),
        ("qwen3_5", torch.bfloat16, {"dtype": "bfloat16", "lora_rank": 2}),
    ],
)
def test_sharded_loading_is_bit_identical(call_on_ranks, architecture, checkpoint_dtype, policy, tmp_path):
    make_checkpoint_module(architecture).to(checkpoint_dtype).save_pretrained(tmp_path)
    settings = TrainSettings(policy=policy | {"model": str(tmp_path)}, trainer={"kl_coefficient": 0.5})
    actual, expected = (call_on_ranks(3, load_and_train, load, settings) for load in (load_learner, load_full_model))
    np.testing.assert_equal(actual, expected)
    assert all(supports_trees for (supports_trees, _), _, _ in actual)


def read_resident_bytes():
    """Return the sizes of this process's resident anonymous pages and file-backed pages."""
    return 1024 * np.int64(re.findall(r"Rss(?:Anon|File):\s*(\d+)", Path("/proc/self/status").read_text()))


def measure_peak_loading_bytes(context, settings):
    """Return the peak growth of `read_resident_bytes`. The checkpoint is memory-mapped, so reads are file-backed."""
    ctypes.CDLL(None).mallopt(-3, 2**19)  # With this M_MMAP_THRESHOLD, glibc does not retain freed weights.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    samples = [read_resident_bytes()]
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(load_learner, settings, GrpoLoss(settings.trainer), context)
        while wait([future], 0.005).not_done:
            samples.append(read_resident_bytes())
    future.result()
    return np.max(samples, 0) - samples[0]


def test_rank_reads_and_holds_only_its_share_of_the_checkpoint(call_on_ranks, tmp_path):
    """The experts are converted from the checkpoint's layout, and a hybrid's probe includes a backward pass."""
    options = tiny.ARCHITECTURES["qwen3_5_text"] | {"num_experts": 6, "num_experts_per_tok": 2}
    tiny.make_model("qwen3_next", **options).save_pretrained(tmp_path / "small")
    options |= {"num_hidden_layers": 12, "layer_types": options["layer_types"] * 6, "hidden_size": 192}
    tiny.make_model("qwen3_next", **options, moe_intermediate_size=512).save_pretrained(tmp_path / "large")
    for name in ("small", "large"):  # The first model's peak includes imported modules.
        settings = TrainSettings(policy={"model": str(tmp_path / name), "dtype": "float32", "lora_rank": 1})
        private_bytes, mapped_bytes = np.max(call_on_ranks(3, measure_peak_loading_bytes, settings), 0)
    model_bytes = (tmp_path / "large/model.safetensors").stat().st_size
    assert model_bytes / 4 < mapped_bytes < model_bytes * (1 / 3 + 2 / 12)
    assert model_bytes / 4 < private_bytes < model_bytes * (1 / 3 + 5 / 12)  # A layer is 1 / 12, and is copied.


def count_layer_calls(context, recompute):
    learner, calls = make_learner(context=context, recompute=recompute), []
    learner.model.module.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    run_train_step(learner, make_random_samples(0))
    return len(calls)


@pytest.mark.parametrize(("recompute", "call_count"), [(None, 2), (False, 1)])
def test_sharded_layers_are_recomputed_by_default(call_on_ranks, recompute, call_count):
    assert call_on_ranks(3, count_layer_calls, recompute) == [call_count] * 3


def resume_and_train(context, step, run_directory):
    checkpoint.MAX_FILE_BYTES = 30_000
    learner = make_learner(context=context, learning_rate=1e-3)
    if step > 1:
        checkpoint.load_shard(learner, checkpoint.read_latest_state(run_directory), run_directory)
    run_train_step(learner, make_random_samples(step))
    save_model(learner, tiny.make_tokenizer(), PolicySettings(), "model", run_directory)
    return checkpoint.save_shard(learner, TrainState(step, step), run_directory), export_buckets(learner, step)


def test_checkpoint_resumes_on_any_rank_count(call_on_ranks, tmp_path):
    reference = make_learner(learning_rate=1e-3)
    for step, rank_count in enumerate((3, 2, 1, 2), 1):
        shard_indices, exports = zip(*call_on_ranks(rank_count, resume_and_train, step, tmp_path), strict=True)
        checkpoint.commit_checkpoint(shard_indices, TrainState(step, step), tmp_path)
        run_train_step(reference, make_random_samples(step))
    expected = {name: tensor.detach() for name, tensor in get_untied_state_dict(reference.model.module).items()}
    saved = get_untied_state_dict(AutoModelForCausalLM.from_pretrained(tmp_path / "model"))
    for actual in (saved, BucketReceiver(4, exports[0]).receive_tensors(get_tensor_shapes(expected))):
        torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)

    paths = sorted(tmp_path.glob("checkpoints/*/rank-1-of-2-*"))
    assert max(path.stat().st_size for path in paths) < 33_000
    paths[0].write_bytes(paths[0].read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{paths[0].name} is corrupt"):
        checkpoint.load_shard(reference, TrainState(4, 4), tmp_path)
