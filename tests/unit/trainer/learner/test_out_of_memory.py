"""Recovery from out-of-memory errors, which a hook raises in the middle of the backward pass."""

import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from learners import compute_flat_gradient, count_trained_tokens, make_learner, run_train_step

from envs.errors import RolloutError
from trainer.data.samples import TrainingSample
from trainer.learner import memory
from trainer.learner.learner import RankOutOfMemoryError

PROMPT_TOKENS, SAMPLE_TOKENS = 6, 20


def make_samples():
    rng = np.random.default_rng(0)
    sequences = rng.integers(0, 200, (8, SAMPLE_TOKENS + 1), np.int32)
    sequences[:, :PROMPT_TOKENS] = sequences[0, :PROMPT_TOKENS]
    positions = np.arange(PROMPT_TOKENS, SAMPLE_TOKENS + 1)
    return [TrainingSample.from_positions(tokens, positions, -6.0, rng.normal()) for tokens in sequences]


def is_checkpointing(learner):
    return "forward" in vars(learner.model.module.model.layers[0])


def record_micro_batches(learner):
    """Return a list that receives each micro-batch's size and whether it is checkpointed."""
    records = []
    learner.model.module.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: records.append((inputs[0].numel(), is_checkpointing(learner)))
    )
    return records


def limit_memory(learner, max_tokens, max_checkpointed_tokens=0):
    """Fail larger micro-batches once the upper layers have accumulated their gradients."""

    def check_size(is_checkpointed, gradient):
        if gradient.shape[:-1].numel() > max(max_tokens, max_checkpointed_tokens * is_checkpointed):
            raise torch.OutOfMemoryError("injected")

    def add_gradient_hook(module, inputs, output):
        if output.requires_grad:
            output.register_hook(partial(check_size, is_checkpointing(learner)))

    learner.model.module.get_input_embeddings().register_forward_hook(add_gradient_hook)


@pytest.mark.parametrize("limits", [(70,), (SAMPLE_TOKENS,), (1, SAMPLE_TOKENS)])
def test_learner_retries_after_out_of_memory_error_with_same_gradient(limits):
    learner, samples = make_learner(), make_samples()
    limit_memory(learner, *limits)
    expected = compute_flat_gradient(make_learner(), samples)
    torch.testing.assert_close(compute_flat_gradient(learner, samples), expected, atol=1e-6, rtol=1e-4)


def test_learner_reports_retries_and_keeps_the_smaller_micro_batch_size():
    learner, samples = make_learner(), make_samples()
    limit_memory(learner, 70)
    assert run_train_step(learner, samples)["oom_retries"] == 1
    assert "oom_retries" not in run_train_step(learner, samples)


@pytest.mark.parametrize(("options", "limits"), [({}, (1,)), ({"recompute": False}, (1, SAMPLE_TOKENS))])
def test_learner_raises_without_update_if_one_sample_does_not_fit(options, limits):
    learner = make_learner(**options)
    limit_memory(learner, *limits)
    weights = torch.cat(list(learner.master_weights.values()))
    with pytest.raises(RolloutError, match=f"out of memory on a sequence of up to {SAMPLE_TOKENS} tokens"):
        run_train_step(learner, make_samples())
    assert weights.equal(torch.cat(list(learner.master_weights.values())))


@pytest.mark.parametrize(("recompute", "is_suggested"), [(None, False), (True, False), (False, True)])
def test_error_suggests_recompute_only_if_it_is_off(recompute, is_suggested):
    learner = make_learner(recompute=recompute)
    limit_memory(learner, 1)
    with pytest.raises(RolloutError, match="out of memory") as error:
        run_train_step(learner, make_samples())
    assert ("trainer.recompute" in str(error.value)) == is_suggested


def test_long_sample_leaves_checkpointing_off_for_shorter_ones():
    learner = make_learner()
    limit_memory(learner, 50, 100)
    long_sample = TrainingSample.from_positions(np.arange(101, dtype=np.int32), [100], -6.0, 1.0)
    assert run_train_step(learner, [long_sample])["oom_retries"] == 1
    records = record_micro_batches(learner)
    run_train_step(learner, make_samples()[:2])
    run_train_step(learner, [long_sample])
    assert records == [(34, False), (100, True)]


def test_measured_capacity_sets_micro_batch_size_and_checkpointing(monkeypatch):
    monkeypatch.setattr(memory, "MIN_TOKENS", 1)
    monkeypatch.setattr(memory, "measure_token_capacity", lambda _: 100)
    long_sample = TrainingSample.from_positions(np.full(121, 255, np.int32), [120], -6.0, 1.0)
    learner = make_learner()
    records = record_micro_batches(learner)
    run_train_step(learner, [*make_samples(), long_sample])
    assert records == [(120, True), (62, False), (62, False)]


def test_bytes_per_token_exclude_parameters_and_do_not_change_next_gradient():
    learner, samples = make_learner(), make_samples()
    # Each of two layers saves 4 float32 tensors of the intermediate size in its MLP, and under 20 in total.
    assert 2 * 4 * 128 * 4 < learner.bytes_per_token < 2 * 20 * 128 * 4
    assert compute_flat_gradient(learner, samples).equal(compute_flat_gradient(make_learner(), samples))


@pytest.mark.parametrize(("split", "max_tokens"), [(0, 1000), (3, 1000), (8, 1000), (3, 70), (7, 40)])
def test_prefetched_step_equals_single_call(split, max_tokens):
    learner, reference = (make_learner(kl_coefficient=0.5) for _ in range(2))
    samples = make_samples()
    for model in (learner, reference):  # The KL term is zero before the first step.
        run_train_step(model, samples)
    limit_memory(learner, max_tokens)
    token_count = count_trained_tokens(samples) + 50
    learner.prefetch_gradients(samples[: split // 2])
    learner.prefetch_gradients(samples[split // 2 : split])
    actual, expected = learner.train_step(samples[split:], token_count), reference.train_step(samples, token_count)
    assert bool(actual.pop("oom_retries", 0)) == (max_tokens < 1000)
    assert actual | {"computed_tokens": 0} == pytest.approx(expected | {"computed_tokens": 0}, rel=1e-3, abs=1e-6)
    gradients = ([master.grad for master in model.master_weights.values()] for model in (learner, reference))
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)
    assert learner.compute_gradients([], 1)["computed_tokens"] == 0


def test_one_of_several_ranks_reports_settings_for_restart():
    learner = make_learner()
    [batch] = learner.build_micro_batches(make_samples(), 1024, learner.model)
    learner.context = replace(learner.context, world_size=2)
    with pytest.raises(RankOutOfMemoryError) as error:
        learner._reduce_memory_use(batch, 1024, is_checkpointed=True)
    assert pickle.loads(pickle.dumps(error.value)).settings.micro_batch_tokens == batch.input_count // 2
