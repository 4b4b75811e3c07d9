from itertools import accumulate
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollout.policy.vllm_internals import LOGPROBS_KEY, FinalOutputFilter


@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=5), min_size=1, max_size=5), st.randoms())
def test_filter_returns_each_request_once_with_all_tokens_and_logprobs(token_counts, rng):
    """Request `n` samples `token_counts[n][step]` tokens in each step. Request 0 is aborted instead of finishing."""
    requests, expected, received = dict.fromkeys(range(len(token_counts))), {}, {}
    scheduler = SimpleNamespace(requests=requests, update_from_output=lambda outputs, _: {0: outputs})
    update_from_output = FinalOutputFilter(scheduler)
    for step in range(max(map(len, token_counts))):
        batch = rng.sample(list(requests), len(requests))
        sampled = [[rng.randrange(100) for _ in range(token_counts[id][step])] for id in batch]
        outputs = SimpleNamespace(outputs=[])
        for id, tokens in zip(batch, sampled, strict=True):
            expected[id] = expected.get(id, []) + tokens
            if is_last := step == len(token_counts[id]) - 1:
                del requests[id]
            fields = {"finish_reason": 0 if is_last and id else None, "prefill_stats": None if step else f"stats {id}"}
            outputs.outputs.insert(0, SimpleNamespace(request_id=id, new_token_ids=tokens, **fields))
        first_rows = [0, *accumulate(map(len, sampled))] if max(map(len, sampled)) > 1 else None
        logprobs = SimpleNamespace(logprobs=-np.concatenate(sampled)[:, None], cu_num_generated_tokens=first_rows)
        runner_output = SimpleNamespace(logprobs=logprobs, req_ids=batch)
        for output in update_from_output(outputs, runner_output)[0].outputs:
            received[output.request_id] = output.new_token_ids
            assert (-np.frombuffer(output.kv_transfer_params[LOGPROBS_KEY], np.float32) == output.new_token_ids).all()
            assert output.prefill_stats == f"stats {output.request_id}"
    del expected[0]
    assert received == expected
    assert not update_from_output._partial_outputs
