"""The batches, the loss and the defaults of fine-tuning."""

import numpy as np
import pytest
import tiny
import torch
from chat_data import get_renderer, load_data, make_rows
from hypothesis import given
from hypothesis import strategies as st
from learners import compute_flat_gradient, count_trained_tokens, make_learner

from trainer.losses.supervised import SupervisedLoss
from trainer.sft.batches import BatchSampler
from trainer.sft.defaults import resolve_max_context, resolve_schedule
from trainer.sft.settings import SftSettings


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.integers(1, 20), st.integers(0, 3))
def test_each_epoch_has_every_example_once_from_any_starting_step(keys, batch_size, seed):
    sampler = BatchSampler(keys, batch_size, seed)
    batches = [sampler.get_indices(step) for step in range(1, 2 * sampler.steps_per_epoch + 1)]
    for epoch in batches[: sampler.steps_per_epoch], batches[sampler.steps_per_epoch :]:
        assert sorted(index for batch in epoch for index in batch) == list(range(len(keys)))
    assert max(map(len, batches)) <= min(batch_size, min(map(len, batches)) + 1)
    assert BatchSampler(keys, batch_size, seed).get_indices(len(batches)) == batches[-1]


def test_batches_share_rare_prefixes_and_hold_each_example_equally_often():
    keys = np.array([index // 4 for index in range(48)] + list(range(100, 116)))
    batches = [BatchSampler(keys.tolist(), 16, seed).get_indices(1) for seed in range(1500)]
    assert np.mean([len(set(keys[batch])) for batch in batches]) < 8  # It is 12 in a uniform shuffle.
    assert np.bincount(np.concatenate(batches)) / len(batches) == pytest.approx(np.full(64, 0.25), abs=0.04)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_loss_and_gradient_equal_those_of_transformers_on_assistant_tokens(architecture):
    rows, module, tokenizer = make_rows(7), tiny.make_model(architecture), get_renderer().tokenizer
    samples = [example.build_sample() for example in load_data(rows)[0]]
    token_count, loss = count_trained_tokens(samples), 0
    for row in rows:
        tokens, labels = [], []
        for message in row["messages"]:
            header, body = map(
                tokenizer.encode, (f"<|im_start|>{message['role']}\n", f"{message['content']}<|im_end|>")
            )
            tokens += [*header, *body, *tokenizer.encode("\n")]
            labels += [-100] * len(header) + (body if message["role"] == "assistant" else [-100] * len(body)) + [-100]
        loss += module(torch.tensor([tokens]), labels=torch.tensor([labels]), num_items_in_batch=token_count).loss
    expected = torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(module.parameters()))])
    learner = make_learner(architecture, loss_function=SupervisedLoss(), micro_batch_tokens=100)
    assert learner.compute_loss_sum(samples) / token_count == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(compute_flat_gradient(learner, samples), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("parameter_count", "example_count", "options", "expected"),
    [
        (135e6, 100, {}, (8, 39, 1, 1e-4, 8192)),
        (135e6, 10_000, {}, (16, 1250, 62, 1e-4, 8192)),
        (7e9, 128_000, {}, (128, 1000, 50, 1.39e-5, 32768)),
        (7e9, 3200, {"policy": {"lora_rank": 8, "max_context": 99_999}, "epochs": 0.5}, (100, 16, 0, 1.39e-4, 40_000)),
        (7e9, 100, {"steps": 40, "batch_size": 2, "trainer": {"warmup_steps": 0}}, (2, 40, 0, 1.39e-5, 32768)),
    ],
)
def test_defaults_follow_the_sizes_of_model_and_data(parameter_count, example_count, options, expected, tmp_path):
    settings = resolve_max_context(SftSettings(**options), parameter_count, 40_000)
    settings = resolve_schedule(settings, tmp_path, parameter_count, example_count)
    trainer, max_context = settings.trainer, settings.policy.max_context
    actual = settings.batch_size, settings.steps, trainer.warmup_steps, trainer.learning_rate, max_context
    assert actual == pytest.approx(expected, rel=1e-3)
