"""Groups with and without retries, and their per-attempt advantages."""

import asyncio
import random
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from learners import compute_flat_gradient, make_learner
from token_episodes import END, RUNNER, SPEC, encode_tokens

from envs.quant_desk import QuantDesk
from envs.rewards.attempt import Grade
from rollout.cluster.request_barrier import RequestBarrier
from rollout.types import Completion, derive_seed
from trainer.advantages import compute_advantages
from trainer.data.samples import build_samples

CORRECT, WRONG = tiny.format_action(72) + END, tiny.format_action(5) + END
SCRIPTS = st.lists(st.lists(st.sampled_from([CORRECT, WRONG, WRONG, "?" + END]), min_size=3, max_size=3), min_size=2)


def run_group(scripts, runner=RUNNER, *, is_single_turn=False, lockstep=False):
    """Return the group whose episodes sample the completions in `scripts`, with random latencies."""
    spec, rng = SPEC._replace(size=len(scripts), is_single_turn=is_single_turn), random.Random(0)
    texts = {
        derive_seed(runner.seed, spec.id, index, turn): text
        for index, script in enumerate(scripts)
        for turn, text in enumerate(script)
    }

    async def generate(request):
        for _ in range(rng.randrange(20)):
            await asyncio.sleep(0)
        tokens = encode_tokens(runner.renderer, texts[request.seed])
        return Completion(tokens, np.full(len(tokens), -1, np.float32), 0, 0)

    barrier = RequestBarrier()
    arguments = (partial(barrier.generate, generate), barrier.track_episode) if lockstep else (generate, nullcontext)
    return asyncio.run(asyncio.wait_for(runner.run_group(spec, *arguments), 10))


@given(SCRIPTS, st.booleans(), st.booleans())
def test_wrong_answer_is_retried_unless_group_is_single_turn(scripts, is_single_turn, lockstep):
    full_lengths = [script.index(CORRECT) + 1 if CORRECT in script else 3 for script in scripts]
    lengths = [1] * len(scripts) if is_single_turn else full_lengths
    episodes = run_group(scripts, is_single_turn=is_single_turn, lockstep=lockstep).episodes
    assert [len(episode.turns) for episode in episodes] == lengths
    assert [episode.reward for episode in episodes] == [CORRECT in s[:n] for s, n in zip(scripts, lengths, strict=True)]
    assert all(episode.messages[-1].role == "assistant" for episode in episodes)


@given(SCRIPTS)
def test_failed_first_attempt_is_never_reinforced_whatever_follows_it(scripts):
    result = compute_advantages(run_group(scripts), by_attempt=True)
    advantages = {True: set(), False: set()}
    for episode in result.group.episodes:
        advantages[episode.turns[0].correct].add(episode.turns[0].advantage)
    assert len(advantages[False]) <= 1
    assert max(advantages[False], default=0) <= 0 <= min(advantages[True], default=0)
    samples = build_samples(result, 0)
    for sample, segment in zip(samples, result.segments, strict=True):  # A retry's sample trains no earlier attempt.
        turn = result.group.episodes[segment.episode_index].turns[segment.turn_slice.start]
        assert sample.positions.tolist() == list(range(turn.start, turn.end))


def test_feedback_that_reveals_the_gold_is_in_no_sample_of_a_first_attempt():
    async def grade_attempt(attempt):
        return Grade(float("72" in attempt.messages[-1].content), feedback="AssertionError: expected 72")

    runner = replace(RUNNER, make_env=partial(QuantDesk, grader=grade_attempt))
    group = run_group([[WRONG, CORRECT], [WRONG] * 3], runner)
    samples = build_samples(compute_advantages(group, by_attempt=True), 0)
    prompt = runner.renderer.render_prompt(asyncio.run(runner.make_env(SPEC.task).reset()))
    contexts = [sample.tokens[: sample.positions[0]].tolist() for sample in samples]
    assert contexts[:2] == [prompt.tolist()] * 2
    assert all("expected 72" in runner.tokenizer.decode(context) for context in contexts[2:])


@pytest.mark.parametrize("options", [{}, {"loss": "cispo"}, {"loss": "gspo"}, {"kl_coefficient": 0.1}])
def test_gradient_of_tied_group_equals_reinforce_on_its_retries(options):
    module, learner = tiny.make_model(), make_learner(**options)
    group = run_group([[WRONG, CORRECT], [WRONG, WRONG, WRONG], ["?" + END] * 3])
    for episode in group.episodes:
        for turn in episode.turns:
            logprobs = tiny.compute_reference_logprobs(module, episode.tokens, range(turn.start, turn.end))
            turn.logprobs[:] = logprobs.detach()

    def get_pair(episode_index, turn_index):
        tokens, turn = group.episodes[episode_index].tokens, group.episodes[episode_index].turns[turn_index]
        return tokens[: turn.start].tolist(), tokens[turn.start : turn.end].tolist()

    first_attempts = [get_pair(0, 0), get_pair(1, 0), get_pair(2, 0)]
    pairs = [*first_attempts, get_pair(0, 1), get_pair(1, 1), get_pair(2, 1), get_pair(1, 2), get_pair(2, 2)]
    advantages = np.array([0, 0, 0, 2, -1, -1, 0, 0]) / 3**0.5
    loss = 0
    for (prompt, reply), advantage in zip(pairs, advantages, strict=True):
        positions = range(len(prompt), len(prompt + reply))
        loss -= advantage * tiny.compute_reference_logprobs(module, prompt + reply, positions).sum()
    (loss / sum(len(reply) for _, reply in pairs)).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in module.parameters()])
    samples = build_samples(compute_advantages(group, by_attempt=True), 0)
    assert (compute_flat_gradient(learner, samples) - expected).norm() < 1e-3 * expected.norm()
