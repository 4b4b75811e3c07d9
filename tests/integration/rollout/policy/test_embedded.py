import asyncio

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.model import tree_attention
from rollout.model.language_model import LanguageModel
from rollout.model.loading import open_model
from rollout.policy.base import PolicySpec, make_policy
from rollout.policy.embedded import decoders, kv_cache
from rollout.policy.embedded.decoders import Cursor, TreeDecoder
from rollout.settings import PolicySettings, SamplingSettings
from rollout.types import Request


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_embedded_logprobs_match_reference_for_every_architecture(architecture, tmp_path):
    policy_settings = PolicySettings(model=tiny.save_model(tmp_path, architecture), backend="embedded", dtype="float32")
    policy = make_policy(PolicySpec(policy_settings, SamplingSettings(temperature=1), open_model(policy_settings)[0]))
    reference = tiny.make_model(architecture)
    reference.set_attn_implementation("eager")

    async def run_episode(seed):
        tokens = np.arange(10, 280 + seed % 2, dtype=np.int32)
        for turn in range(2):
            completion = await policy.generate(Request(tokens, 3 + seed, seed + 9 * turn, f"g{seed % 2}", 0))
            tokens = np.concatenate([tokens, completion.tokens])
            expected = tiny.compute_reference_logprobs(
                reference, tokens, np.arange(len(tokens) - len(completion.tokens), len(tokens))
            )
            np.testing.assert_allclose(completion.logprobs, expected.detach(), atol=2e-4)

    async def main():
        await asyncio.gather(*map(run_episode, range(4)))

    asyncio.run(main())


@pytest.fixture(scope="module")
def mistral_pair():
    return LanguageModel(tiny.make_model("mistral")), tiny.make_model("mistral")


token_lists = st.lists(st.integers(0, 1), min_size=1, max_size=4)


@settings(max_examples=40)
@given(st.lists(st.dictionaries(st.integers(0, 11), token_lists, min_size=1), max_size=9), st.sampled_from([0, 1000]))
@torch.no_grad()
def test_tree_decoder_matches_uncached_forward_pass(mistral_pair, steps, idle_tokens):
    """A sequence that skips a step restarts with its full context, as a new attempt does."""
    model, reference = mistral_pair
    decoder, contexts, cursors, outputs = TreeDecoder(model), {}, {}, {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoders, "MAX_IDLE_TOKENS", idle_tokens)
        patch.setattr(decoders, "FORWARD_TOKENS", 5)
        patch.setattr(kv_cache, "_HEADROOM_TOKENS", 2)
        patch.setattr(decoders, "MIN_COMPACT_RUN", 2)
        patch.setattr(decoders, "MIN_NODES_PER_DEPTH", 0.1)
        patch.setattr(tree_attention, "BLOCK_NODES", 3)
        for step in steps:
            cursors = {
                sequence_id: cursors.get(sequence_id) or Cursor(contexts.get(sequence_id, []), sequence_id % 7)
                for sequence_id in step
            }
            for sequence_id, tokens in step.items():
                cursors[sequence_id].pending_tokens = cursors[sequence_id].pending_tokens + tokens
                contexts[sequence_id] = contexts.get(sequence_id, []) + tokens
            hidden, rows = decoder.advance_cursors(list(cursors.values()))
            for (sequence_id, cursor), row in zip(cursors.items(), rows, strict=True):
                cursor.pending_tokens = []
                outputs.setdefault(sequence_id, {})[len(contexts[sequence_id]) - 1] = hidden[row]
    for sequence_id, by_position in outputs.items():
        expected = reference.model(torch.tensor([contexts[sequence_id]]), use_cache=False)[0][0, list(by_position)]
        torch.testing.assert_close(torch.stack(list(by_position.values())), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_tree_decoder_computes_shared_tokens_once_within_and_across_steps():
    model, token_counts = LanguageModel(tiny.make_model()), []
    model.module.model.embed_tokens.register_forward_hook(lambda _, inputs, __: token_counts.append(inputs[0].numel()))
    decoder, prompt = TreeDecoder(model), list(range(100))
    assert decoder.advance_cursors([Cursor(prompt, "g") for _ in range(8)])[1] == [0] * 8
    decoder.advance_cursors([Cursor([*prompt, 1, 2], "g"), Cursor([*prompt, 1, 3], "g")])
    assert token_counts == [100, 3]


@torch.no_grad()
def test_tree_decoder_batches_attention_of_groups_that_arrive_separately(monkeypatch):
    decoder, cursors, calls = TreeDecoder(LanguageModel(tiny.make_model())), [], []
    apply_attention = kv_cache.apply_attention
    monkeypatch.setattr(kv_cache, "apply_attention", lambda *args: calls.append(1) or apply_attention(*args))
    for group in range(30):
        calls.clear()
        cursors.append(Cursor([1], group))
        decoder.advance_cursors(cursors)
    assert len(calls) <= 4 * tiny.SIZES["num_hidden_layers"]
