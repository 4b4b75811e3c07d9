from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer.learner import logprobs


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(1, 12), st.sampled_from([0.7, 1]))
def test_token_logprobs_match_log_softmax_without_recomputing_last_chunk(seed, chunk_rows, slice_rows, temperature):
    random, layer, row_counts = np.random.default_rng(seed), torch.nn.Linear(4, 5), []
    layer.load_state_dict({"weight": torch.tensor(random.normal(size=(5, 4))), "bias": torch.zeros(5)})
    sources, targets = random.integers(12, size=20), random.integers(5, size=20)
    batch = SimpleNamespace(source_indices=sources, gather_trained={"tokens": targets}.get)
    hidden = torch.tensor(random.normal(size=(12, 4))).float().requires_grad_()
    weights = torch.tensor(random.normal(size=20)).float()
    expected = (layer(hidden) / temperature).log_softmax(-1)[sources, targets]
    layer.register_forward_pre_hook(lambda _, inputs: row_counts.append(len(inputs[0])))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logprobs, "CHUNK_LOGITS", chunk_rows * 5)
        patch.setattr(logprobs, "SLICE_LOGITS", slice_rows * 5)
        model = SimpleNamespace(config=SimpleNamespace(vocab_size=5), compute_logits=layer)
        actual = logprobs.compute_token_logprobs(model, batch, hidden, temperature)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(output, (hidden, layer.weight), weights) for output in (actual, expected))
        )
    unique_rows = len(set(sources))
    assert max(row_counts) <= chunk_rows
    assert sum(row_counts) == 2 * unique_rows - min(unique_rows, chunk_rows)
