import numpy as np
import pytest
import torch

from rollout.policy.embedded.sampler import sample_at_temperatures, sample_tokens
from rollout.settings import SamplingSettings


@pytest.mark.parametrize("vocab_size", [7, 512])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.2, 0.3, 0.4]),
        ({"temperature": 0.5}, [1 / 30, 4 / 30, 9 / 30, 16 / 30]),
        ({"top_k": 2}, [0, 0, 3 / 7, 4 / 7]),
        ({"top_p": 0.75}, [0, 2 / 9, 3 / 9, 4 / 9]),
    ],
)
def test_sample_tokens_frequencies_match_reported_probabilities(vocab_size, options, expected):
    columns = [1, 2, vocab_size - 3, vocab_size - 2]
    logits = torch.full((1, vocab_size), -torch.inf)
    logits[0, columns] = torch.tensor([1.0, 2, 3, 4]).log()
    uniforms = [*np.arange(999) / 999, 1 - 2**-53]
    tokens, logprobs = sample_tokens(logits, [0] * 1000, uniforms, SamplingSettings(**{"temperature": 1} | options))
    assert [tokens.count(column) / 1000 for column in columns] == pytest.approx(expected, abs=0.003)
    assert np.exp(logprobs) == pytest.approx([expected[columns.index(token)] for token in tokens], abs=1e-6)


def test_sample_tokens_at_temperature_zero_returns_argmax():
    logits = torch.tensor([[0.0, 1, 0.5], [2, 1, 0]])
    assert sample_tokens(logits, [1, 0], [0.99, 0.01], SamplingSettings(temperature=0))[0] == [0, 1]


def test_sequences_that_share_a_row_are_sampled_at_their_own_temperatures():
    logits = torch.tensor([[1.0, 2, 3, 4], [4, 3, 2, 1]]).log()
    samples = sample_at_temperatures(
        logits, [0, 0, 1, 0], [0.01] * 4, [None, 0, 1, 1], SamplingSettings(temperature=0.5)
    )
    assert [token for token, _ in samples] == [0, 3, 0, 0]
    assert np.exp([logprob for _, logprob in samples]) == pytest.approx([1 / 30, 0.4, 0.4, 0.1])
