import json
import sys

import pytest
import torch
from processes import run_process
from repository import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def importable_scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")


@pytest.mark.usefixtures("forked_workers")
def test_our_sides_sample_the_workloads_and_a_failed_side_is_reported():
    from bench_gpu_workloads import select_workloads
    from bench_options import Options

    workloads = select_workloads(Options(size="tiny", workloads=["long", "uneven"]))
    flags = "--size tiny --workloads long uneven --sides ours ours-carry-over trl"  # TRL fails without vLLM.
    result = run_process(sys.executable, ROOT / "scripts/bench_gpu.py", *flags.split(), status=1)
    summary = json.loads(result.stdout.splitlines()[-1])
    assert summary["failed"] == ["long: trl", "uneven: trl"]
    rows = {(row["workload"], row["side"]): row for row in summary["results"]}
    for workload in workloads:
        for side in "ours", "ours-carry-over":
            row, expected_tokens = rows[workload.name, side], sum(workload.list_reply_tokens())
            assert 0.7 * expected_tokens < row["sampled_tokens"] <= expected_tokens  # A reply may end early.
            assert len(row["seconds_by_step"]) == 2
            assert f"{workload.name}: {side} " in result.stdout
    backbone_weights, head_weights = 2 * 64 * (64 + 32 + 32 + 64 + 3 * 128), 64 * 512
    flops = 6 * 2 * (backbone_weights * (215 + 4 * 31) + head_weights * (1 + 4 * 31))
    assert summary["setup"]["flops_by_workload"]["long"] == flops


def test_workloads_count_the_tokens_that_the_renderer_produces():
    from bench_gpu_setup import build_tokenizer
    from bench_gpu_workloads import FEEDBACK, FEEDBACK_TOKENS, WORKLOADS

    from rollout.rendering.renderer import Renderer

    renderer = Renderer(build_tokenizer(512))
    prompts = [renderer.render_prompt(task.build_prompt_messages("")) for task in WORKLOADS[0].build_tasks()]
    assert {len(prompt) for prompt in prompts} == {215}
    assert len({prompt.tobytes() for prompt in prompts}) == 32
    assert len(renderer.render_continuation(prompts[0], [FEEDBACK])) == FEEDBACK_TOKENS


def test_speedups_are_over_the_fastest_trl_side_of_the_same_workload():
    from bench_gpu_report import add_speedups

    cases = [("a", "ours", 2, 1), ("a", "trl", 8, 3), ("a", "trl-tree", 6, 4), ("b", "ours", 1, 1)]
    rows = [dict(zip(("workload", "side", "step_seconds", "learning_seconds"), case, strict=True)) for case in cases]
    speedups = [(row["speedup"], row["learner_speedup"]) for row in add_speedups(rows)]
    assert speedups == [(3, 3), (0.75, 1), (1, 0.75), (None, None)]


def test_trl_tree_learner_matches_a_plain_forward_pass(monkeypatch):
    import bench_gpu_trl_tree as tree
    import tiny

    monkeypatch.setattr(tree.async_grpo, "_flash_attn", tree.async_grpo._flash_attn)
    monkeypatch.setattr(tree, "resolve_dtype", lambda *_: torch.float32)
    prompts, completions = [[1, 2, 3]] * 2 + [[4, 5, 6]], [[7, 8, 9], [10, 11, 12], [13, 14, 15]]
    batch = {"prompt_ids": prompts, "completion_ids": completions}
    batch |= {"env_mask": [[1, 0, 1]] * 3, "logprobs": [[-5.0] * 3] * 3}
    model, tokens = tiny.make_model(), torch.cat([torch.tensor(prompts), torch.tensor(completions)], 1)
    expected = model(tokens).logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[:, [2, 4]].flatten()

    learner = tree.TreeLearner(model, torch.optim.AdamW(model.parameters()))
    rows = list(tree.pack_rows(batch, token_budget=12))
    assert len(rows) == 2
    torch.testing.assert_close(torch.cat(list(map(learner.compute_logprobs, rows))), expected)
    learner.train_step(batch, token_budget=12)
    assert not torch.allclose(torch.cat(list(map(learner.compute_logprobs, rows))), expected)
