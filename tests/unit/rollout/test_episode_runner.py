from dataclasses import replace
from functools import partial

import pytest
import tiny
from token_episodes import END, RUNNER, SPEC, run_episode

from envs.base import StepResult
from envs.errors import EpisodeError
from envs.quant_desk import QuantDesk
from envs.rewards.custom_grader import ScoringFunction, run_grader
from rollout.preflight import build_episode_runner
from rollout.rendering.renderer import Renderer
from rollout.rewards.group_scorer import build_group_scorer
from rollout.types import GroupSpec, StopReason
from trainer.settings import TrainSettings


def test_episode_continues_until_an_attempt_is_correct():
    episode, requests = run_episode(["no" + END, tiny.format_action(72) + END, "never sampled"])
    assert [(turn.reward, turn.valid) for turn in episode.turns] == [(0, False), (1, True)]
    assert (episode.reward, episode.stop_reason, episode.oldest_version) == (1, StopReason.DONE, 5)
    assert [message.role for message in episode.messages] == ["system", "user", "assistant", "user", "assistant"]
    assert [request.episode_start_version for request in requests] == [None, 5]
    assert (
        RUNNER.renderer.tokenizer.decode(episode.tokens[episode.sampled_positions])
        == f"no{END}{tiny.format_action(72)}{END}"
    )


grade_last_digit = partial(run_grader, ScoringFunction("env.grader", lambda reply, task: reply.endswith(task.gold)))


@pytest.mark.parametrize("options", [{"reply": "text"}, {"grader": grade_last_digit}])
@pytest.mark.parametrize("limit", ["max_tokens", "max_context"])
def test_truncated_free_text_scores_zero_and_complete_text_scores_one(options, limit):
    spec = GroupSpec("g", tiny.make_tasks(1, gold="1")[0], 1)
    runner = replace(RUNNER, make_env=partial(QuantDesk, attempts=1, **options))
    complete, [request] = run_episode(["Answer: 1" + END], runner, spec)
    limits = {"max_tokens": len("Answer: 1"), "max_context": len(request.tokens) + len("Answer: 1")}
    truncated, _ = run_episode(["Answer: 12" + END], replace(runner, **{limit: limits[limit]}), spec)
    assert truncated.messages[-1].content == complete.messages[-1].content == "Answer: 1"
    assert (complete.reward, truncated.reward, truncated.stop_reason, truncated.turns[0].valid) == (1, 0, limit, False)


def test_truncated_completion_gets_truncation_feedback():
    runner = replace(RUNNER, make_env=partial(QuantDesk, reply="text"), max_tokens=11)
    episode, _ = run_episode(["Answer: 72, I think", "Answer: 72" + END], runner)
    assert [turn.reward for turn in episode.turns] == [0, 1]
    assert episode.messages[-2].content.startswith("Truncated reply")


@pytest.mark.parametrize(("action", "expected"), [(None, 50), ("{}", 11)])
def test_free_text_task_among_json_tasks_gets_the_text_token_limit(action, expected):
    runner = replace(RUNNER, max_tokens=11, format_gold_answer=lambda _: action, text_max_tokens=50)
    assert run_episode(["x"], runner)[1][0].max_tokens == expected


def test_context_is_preserved_when_template_drops_reasoning():
    template = tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    runner = replace(RUNNER, renderer=Renderer(tiny.make_tokenizer(template)))
    episode, requests = run_episode([f"<think>so</think>{tiny.format_action(5)}{END}"], runner)
    for turn, request in zip(episode.turns, requests, strict=True):
        assert episode.tokens[: turn.start].tolist() == request.tokens.tolist()
    assert runner.renderer.tokenizer.decode(requests[2].tokens).count("<think>so</think>") == 2
    assert (episode.messages[-1].reasoning, episode.turns[-1].valid) == ("so", True)


def test_truncated_completion_is_closed_with_untrained_tokens():
    episode, _ = run_episode(["x" * 100])
    assert {turn.stop_reason for turn in episode.turns} == {episode.stop_reason} == {StopReason.MAX_TOKENS}
    assert RUNNER.renderer.tokenizer.decode(episode.tokens[episode.sampled_positions]) == "x" * 180
    assert episode.tokens[episode.turns[0].end] == RUNNER.renderer.tokenizer.eos_token_id


@pytest.mark.parametrize("remaining_tokens", [5, 30])
def test_context_overflow_ends_episode_and_keeps_its_turns(remaining_tokens):
    limit = run_episode(["x"])[0].turns[0].start + remaining_tokens
    episode, _ = run_episode([tiny.format_action(71) + END], replace(RUNNER, max_context=limit))
    assert (len(episode.turns), episode.stop_reason) == (1, StopReason.MAX_CONTEXT)
    assert episode.messages[-1].role == "assistant"
    assert len(episode.tokens) <= limit


def test_prompt_that_fills_context_raises_episode_error():
    with pytest.raises(EpisodeError, match=r"t0.*must be shorter than the context length"):
        run_episode(["x"], replace(RUNNER, max_context=10))


def test_request_seeds_are_distinct_and_deterministic():
    def collect_seeds(group="g", seed=0):
        _, requests = run_episode(["x"], replace(RUNNER, seed=seed), SPEC._replace(id=group, size=4))
        return {request.seed for request in requests}

    assert len(collect_seeds()) == 12
    assert collect_seeds() == collect_seeds()
    requests_by_episode = [run_episode(["x"], spec=SPEC._replace(first_index=index))[1] for index in range(4)]
    assert {request.seed for requests in requests_by_episode for request in requests} == collect_seeds()
    assert not collect_seeds() & (collect_seeds(group="h") | collect_seeds(seed=1))


def test_nan_reward_raises_value_error():
    class NanRewardEnvironment(QuantDesk):
        async def step(self, completion, truncated):
            return StepResult(float("nan"), 0, done=True)

    with pytest.raises(ValueError, match="reward of nan"):
        run_episode(["x"], replace(RUNNER, make_env=NanRewardEnvironment))


def test_default_token_limit_fits_long_gold_answer(tiny_model):
    gold = "word " * 30 + "end"
    spec = GroupSpec("g", replace(SPEC.task, gold=gold, grader={"type": "string"}), 1)
    for limit, reward in ((None, 1), (24, 0)):
        settings = TrainSettings(policy={"model": tiny_model}, sampling={"max_tokens": limit})
        assert run_episode([tiny.format_action(gold) + END], build_episode_runner(settings), spec)[0].reward == reward
    assert run_episode(["x"], build_episode_runner(TrainSettings(policy={"model": tiny_model})))[1][0].max_tokens == 24


def test_grader_and_reward_functions_receive_the_sampled_text_and_tokens():
    def grade(solution_str, token_count):
        return {"score": 0, "characters": len(solution_str), "tokens": token_count}

    def count_ids(completions, completion_ids):
        assert completions == [text]
        return [len(ids) for ids in completion_ids]

    text, rewards = "<think> a </think>b", [count_ids, "length"]
    make_env = partial(QuantDesk, attempts=1, grader=partial(run_grader, ScoringFunction("env.grader", grade)))
    runner = replace(RUNNER, make_env=make_env, scorer=build_group_scorer(TrainSettings(env={"rewards": rewards})))
    episode, [request] = run_episode([text + END], runner)
    token_count = len(episode.logprobs)
    assert episode.terms == {
        "grader": 0,
        "grader/characters": len(text),
        "grader/tokens": token_count,
        "count_ids": token_count,
        "length": -token_count / request.max_tokens,
    }
