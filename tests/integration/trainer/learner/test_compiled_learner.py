"""The compiled layers and output head, against eager mode."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from learners import compute_flat_gradient, make_learner, make_random_samples, run_train_step

from rollout.model import compilation
from trainer.data.samples import TrainingSample
from trainer.learner import memory, probe
from trainer.learner.distributed import DistributedContext

TORCH_COMPILE = torch.compile


class UntraceableSiLU(torch.nn.SiLU):
    @torch.compiler.disable
    def forward(self, inputs):
        return super().forward(inputs)


@pytest.fixture(autouse=True)
def reset_compilation(monkeypatch):
    monkeypatch.setattr(compilation, "_failed_functions", set())
    yield
    compilation._compile_once.cache_clear()
    torch.compiler.reset()


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Return the list of traced graphs. They run without code generation, which is slow on a CPU."""
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, options, **others: TORCH_COMPILE(function, backend=record_graph, **others)
    )
    monkeypatch.setattr(compilation, "MIN_COMPILED_TOKENS", 2)
    return graphs


def make_compiled_learner(**options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compilation, "can_compile", lambda _: True)
        return make_learner(**options)


def make_long_samples(length):
    sequences = np.random.default_rng(length).integers(0, 300, (4, length), np.int32)
    sequences[:, :50] = sequences[0, :50]
    return [TrainingSample.from_positions(tokens, range(50, length), -20.0, -1.0) for tokens in sequences]


@pytest.mark.parametrize(
    ("options", "layer_graph_count"),
    [
        ({"architecture": "qwen3", "temperature": 0.7}, 1),
        ({"lora_rank": 2, "kl_coefficient": 0.5, "recompute": True}, 2),  # With and without gradients.
        ({"architecture": "gemma2"}, 2),  # With and without a window.
        ({"architecture": "gpt_oss"}, 0),
        ({"architecture": "qwen3_5_text"}, 1),
    ],
)
def test_compiled_gradient_equals_eager_gradient_without_recompilation(options, layer_graph_count, compiled_graphs):
    learner, reference = make_compiled_learner(**options), make_learner(**options)
    probe.measure_logprob_diffs(learner, [make_random_samples(0)])
    assert not compiled_graphs
    for samples in (make_random_samples(0), make_random_samples(1, 12), make_long_samples(65)[:1]):
        actual, expected = (compute_flat_gradient(model, samples) for model in (learner, reference))
        assert (actual - expected).norm() < 1e-4 * expected.norm()
        assert len(compiled_graphs) == layer_graph_count + 2  # The head has a graph for each direction.
        for model in (learner, reference):
            probe.perturb_weights(model)
    assert not compilation._failed_functions


def test_layer_that_cannot_be_compiled_runs_eagerly(compiled_graphs, caplog):
    learner, samples = make_compiled_learner(recompute=True), make_random_samples(0)
    learner.model.module.model.layers[1].mlp.act_fn = UntraceableSiLU()
    torch.testing.assert_close(compute_flat_gradient(learner, samples), compute_flat_gradient(make_learner(), samples))
    assert caplog.text.count("runs eagerly") == 1
    assert len(compiled_graphs) == 3  # The first layer and the head.


def test_compilation_requires_cuda_triton_and_c_compiler(monkeypatch):
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(compilation, "has_triton", lambda: False)
    assert not compilation.can_compile("cuda")
    monkeypatch.setattr(compilation, "has_triton", lambda: True)
    assert [compilation.can_compile(device) for device in ("cuda:1", "cpu")] == [True, False]
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert not compilation.can_compile("cuda")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_learner_matches_cpu_learner_without_recompilation_or_synchronization():
    learner = make_learner(dtype=torch.bfloat16, context=DistributedContext("cuda"))
    assert learner.model.uses_compilation
    assert min(memory.measure_gpu_memory(learner)) > 0
    samples = make_long_samples(400)
    actual, expected = (compute_flat_gradient(model, samples) for model in (learner, make_learner()))
    assert (actual - expected).norm() < 0.05 * expected.norm()
    assert not compilation._failed_functions
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            learner.prefetch_gradients([replace(sample, is_on_policy=False) for sample in make_long_samples(531)])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert run_train_step(learner, samples)["grad_norm"] > 0
