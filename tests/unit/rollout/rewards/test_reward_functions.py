import asyncio
import functools
import json
import random
import threading

import numpy as np
import pytest
from pydantic import ValidationError
from repository import ROOT
from reward_groups import ENDPOINT, QUESTION_ROW, get_rewards, run_group, write_rows
from scripted_episodes import get_contents

from envs.errors import InputError, RolloutError
from rollout.dump.export import export_dump
from rollout.dump.reader import read_rows
from rollout.dump.writer import DumpWriter
from rollout.evaluation.scores import read_scores
from rollout.metrics import RolloutMetrics
from rollout.preflight import build_episode_runner
from rollout.rewards.group_scorer import LengthPenalty, build_group_scorer
from rollout.run.directory import open_run
from rollout.server.schemas import Episode as EpisodeSchema
from rollout.settings import RolloutSettings
from rollout_cli.config import load_settings
from rollout_cli.main import app
from trainer.advantages import compute_advantages
from trainer.journal import Journal

CORRECT, INCORRECT = "Answer: 42", "Answer: 41"
VERL_ROW = {
    "data_source": "math",
    "prompt": [{"role": "user", "content": "6 * 7?"}],
    "reward_model": {"ground_truth": {"target": ["42"]}},
    "extra_info": {"index": 7},
}
RECEIVED = []


def write_group(directory, group, **env):
    settings = RolloutSettings(env=env, policy=ENDPOINT, group_size=len(group.episodes))
    with open_run(directory / "run", "collect", settings, [group.task]) as run:
        writer = DumpWriter(run, len(group.episodes))
        writer.add_group(group, 0)
        writer.commit_shard()
    return run


def read_export(run, **options):
    export_dump(run.path, path := run.path.parent / "sft.jsonl", overwrite=True, **options)
    return [json.loads(line)["completion"][0]["content"] for line in path.read_text().splitlines()]


def test_weighted_terms_are_added_to_each_attempt_and_averaged_in_the_episode(tmp_path):
    async def has_reasoning(reply, reasoning):
        return {"score": bool(reasoning), "words": len(reasoning.split()), "note": "ignored"}

    rewards = [{"function": has_reasoning, "weight": 0.5}, lambda reply, task: task.extra["level"]]
    group = run_group(tmp_path, [[f"<think>a b</think>{INCORRECT}", CORRECT], [CORRECT]], rewards=rewards)
    assert [[turn.reward for turn in episode.turns] for episode in group.episodes] == [[3.5, 4], [4]]
    assert get_rewards(group) == [4.25, 4]
    assert group.episodes[0].terms == {"grader": 1, "has_reasoning": 0.5, "has_reasoning/words": 1, "lambda": 3}
    assert get_contents(group.episodes[0])[1] == "Incorrect. Try a different answer."
    metrics = RolloutMetrics().add_groups([group]).compute_means()
    assert (metrics["reward/has_reasoning"], metrics["reward/grader"], metrics["success_rate"]) == (0.25, 1, 1)
    for by_attempt, expected in ((True, [3.5, 4]), (False, [4.25, 4.25])):
        result = compute_advantages(group, by_attempt=by_attempt, estimator=list)
        assert [turn.advantage for turn in result.group.episodes[0].turns] == expected
    response = EpisodeSchema.from_episode(group.episodes[1])
    assert (response.correct, response.terms["lambda"]) == (True, 3)


@pytest.mark.parametrize("weight", [5, -5])
def test_reward_functions_do_not_change_pass_at_k_or_export(tmp_path, weight):
    rewards = [{"function": lambda reply: 1 + (reply == INCORRECT), "weight": weight}]
    run = write_group(tmp_path, run_group(tmp_path, [[CORRECT], [INCORRECT, CORRECT], [INCORRECT]], rewards=rewards))
    metadata = [row["metadata"] for row in read_rows(run.path)]
    assert [(row["correct"], row["step_correct"]) for row in metadata[1:]] == [
        (True, [False, True]),
        (False, [False] * 3),
    ]
    assert metadata[1]["reward_terms"] == {"grader": 1, "lambda": 1.5}
    [task] = read_scores(run.path).tasks
    assert (task.scores["pass@1"], task.scores["reward/lambda"]) == (pytest.approx(1 / 3), 1.5)
    assert read_export(run) == [CORRECT, CORRECT]


@pytest.mark.parametrize(("scale", "offset"), [(2, 1), (1, -0.01)])
def test_grader_states_success_apart_from_its_score(tmp_path, scale, offset):
    def grade(reply, task):
        return {"score": scale * (reply == CORRECT) + offset, "correct": np.bool_(reply == CORRECT)}

    group = run_group(tmp_path, [[CORRECT], *[[INCORRECT]] * 3], grader=grade, attempts=2)
    assert [len(episode.turns) for episode in group.episodes] == [1, 2, 2, 2]
    assert get_contents(group.episodes[1])[1] == "Incorrect. Try a different answer."
    run = write_group(tmp_path, group)
    assert (read_scores(run.path).tasks[0].scores["pass@1"], read_export(run)) == (0.25, [CORRECT])


def test_grader_receives_requested_values_and_gives_feedback(tmp_path):
    def grade(text, problem, *, raw_reply, reasoning, token_count, truncated, messages, unrelated=5):
        RECEIVED[:] = text, problem.gold, raw_reply, reasoning, token_count, truncated, len(messages), unrelated
        return {"score": 0.5, "feedback": "Shorter.", "size": 2}

    [episode] = run_group(tmp_path, [["<think>a b</think> c..."]], grader=grade, attempts=2).episodes
    assert RECEIVED == ["c...", "42", "<think>\na b\n</think>\nc...", "a b", 3, True, 2, 5]
    assert (get_contents(episode)[1], episode.terms) == ("Shorter.", {"grader": 0.5, "grader/size": 2})


@pytest.mark.parametrize("setting", ["grader", "rewards"])
def test_verl_function_receives_the_original_columns(tmp_path, setting):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
        is_correct = solution_str.endswith(ground_truth["target"][0]) and solution_str.startswith("<think>")
        assert (data_source, extra_info["index"]) == ("math", 7)
        return {"score": 0.9 if is_correct else -1.0, "acc": is_correct, "pred": "text"}

    env = {"grader": compute_score} if setting == "grader" else {"rewards": [compute_score]}
    scripts = [[f"<think>a</think>{CORRECT}"], [INCORRECT], ["Answer..."]]
    episodes = run_group(tmp_path, scripts, VERL_ROW, attempts=1, **env).episodes
    name = "grader" if setting == "grader" else "compute_score"
    assert [episode.terms[name] for episode in episodes] == [0.9, -1, -1]
    assert ([episode.correct for episode in episodes], episodes[0].terms[f"{name}/acc"]) == ([True, False, False], 1)


@pytest.mark.parametrize("is_conversational", [False, True])
def test_trl_function_receives_each_attempt_index_as_a_group(tmp_path, is_conversational):
    def rank(prompts, completions, completion_ids, answer, trainer_state, log_metric, log_extra, **kwargs):
        RECEIVED.append((prompts[0], completions, answer, kwargs["level"], len(completion_ids[0])))
        log_metric("size", len(completions) + trainer_state.global_step)
        log_extra("column", completions)
        return [None, float("nan"), 2][-len(completions) :]

    def encode(role, text):
        return [{"role": role, "content": text}] if is_conversational else text

    RECEIVED.clear()
    row = {"prompt": encode("user", "6 * 7?"), "answer": 42, "level": 3}
    group = run_group(tmp_path, [[CORRECT], [CORRECT], [INCORRECT, CORRECT]], row, rewards=[rank])
    completions = [encode("assistant", text) for text in (CORRECT, CORRECT, INCORRECT)]
    assert [
        (row["prompt"], completions, [42] * 3, [3] * 3, 2),
        (row["prompt"], completions[:1], [42], [3], 2),
    ] == RECEIVED
    assert get_rewards(group) == [1, 1, 3]
    assert group.episodes[0].terms == {"grader": 1, "rank/size": 3}


def test_trl_function_receives_none_for_a_column_that_only_other_rows_have(tmp_path):
    rewards = [lambda completions, Tests: [value is None for value in Tests]]
    group = run_group(tmp_path, [["a"]], {"prompt": "Write."}, [{"prompt": "Code.", "Tests": "x"}], rewards=rewards)
    assert get_rewards(group) == [1]


def test_tasks_without_gold_are_scored_by_reward_functions_alone(tmp_path):
    rewards = [lambda completions, **_: [len(completion) for completion in completions]]
    group = run_group(tmp_path, [["a"], ["abc"]], {"prompt": "Write."}, rewards=rewards)
    assert [(episode.reward, episode.correct, len(episode.turns)) for episode in group.episodes] == [
        (1, None, 1),
        (3, None, 1),
    ]
    assert compute_advantages(group, by_attempt=True).trained_episode_count == 2
    run = write_group(tmp_path, group)
    assert "pass@1" not in read_scores(run.path).tasks[0].scores
    assert (read_export(run), read_export(run, best=True)) == (["a", "abc"], ["abc"])


def test_environment_without_attempts_is_scored_once_per_episode(tmp_path):
    env = {"name": f"{ROOT}/examples/guess.py:Guess", "rewards": [lambda reply, token_count: 10 * token_count]}
    [episode] = run_group(tmp_path, [["none", "no number"]], {"seed": 1}, **env).episodes
    assert (episode.reward, episode.correct, [turn.reward for turn in episode.turns]) == (70, False, [0] * 4)


def test_reply_of_an_agent_replaces_the_last_completion(tmp_path):
    group = run_group(tmp_path, [[INCORRECT, CORRECT]])
    scorer = build_group_scorer(RolloutSettings(env={"rewards": [lambda reply: len(reply)]}))
    group = group._replace(episodes=[group.episodes[0]._replace(reply="abc")])
    assert get_rewards(asyncio.run(scorer.score_group(group, None, int))) == [4]


def test_blocking_reward_functions_run_concurrently(tmp_path):
    source = (
        "import threading\nbarrier = threading.Barrier(20, timeout=30)\ndef wait(reply): return barrier.wait() >= 0"
    )
    (tmp_path / "blocking.py").write_text(source)
    assert get_rewards(run_group(tmp_path, [[CORRECT]] * 20, rewards=[f"{tmp_path}/blocking.py:wait"])) == [2] * 20


def test_length_penalty_equals_the_formula_of_dapo(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        max_tokens = rng.randint(1, 50)
        buffer_tokens, count = rng.randint(1, max_tokens), rng.randint(0, 60)
        expected = -1 if count > max_tokens else min(0, ((max_tokens - buffer_tokens) - count) / buffer_tokens)
        assert LengthPenalty(None, buffer_tokens).compute_penalty(count, max_tokens) == expected
    rewards = [{"function": "length", "max_tokens": 8}, {"function": "length", "max_tokens": 4, "buffer_tokens": 1}]
    assert run_group(tmp_path, [[CORRECT]], rewards=rewards).episodes[0].terms == {
        "grader": 1,
        "length": -0.25,
        "length_2": 0,
    }


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda reply: 1 / 0, r"test_reward_functions\.py:\d+: ZeroDivisionError"),
        (lambda reply: "1", "must return a number, not '1'"),
        (lambda reply: float("inf"), "must return a number, not inf"),
        (lambda reply: {"reward": 1}, "needs a finite score"),
        (lambda reply: {"score": 1, "correct": "no"}, "a boolean correct"),
        (lambda completions: 1, "a list of 1 rewards, not 1"),
        (lambda completions, missing: [1], "missing is not a column"),
        (lambda reply, task, other: 1, "requires other"),
        (functools.partial(lambda reply, lock: 1, lock=threading.Lock()), "cannot be sent to the env workers"),
    ],
)
def test_invalid_reward_function_is_an_error_and_no_reward(tmp_path, function, message):
    with pytest.raises(RolloutError, match=message):
        run_group(tmp_path, [[CORRECT]], rewards=[function])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("lenght", "must name length, judge"),
        ({"function": "length", "rubric": "r"}, "rubric is an option of judge, not of length"),
        ({"function": "judge", "rubric": "r"}, "needs base_url and model"),
        (
            {"function": "judge", "rubric": "r", "model": "m", "base_url": "http://a:b@localhost"},
            "not contain a secret",
        ),
    ],
)
def test_invalid_reward_table_is_rejected(table, message):
    with pytest.raises(ValidationError, match=message):
        RolloutSettings(env={"rewards": [table]})


def test_length_needs_a_token_limit_with_an_endpoint():
    with pytest.raises(InputError, match="length needs its max_tokens"):
        build_episode_runner(RolloutSettings(env={"rewards": ["length"]}, policy=ENDPOINT))


def test_flags_name_functions_or_json_tables():
    arguments = ["collect", "--env.rewards", "mine.py:check", "--env.rewards", '{"function": "length", "weight": 0.2}']
    flags = app.parse_args(arguments, exit_on_error=False)[1].arguments["flags"]
    assert load_settings(RolloutSettings, None, flags).model_dump(mode="json")["env"]["rewards"] == [
        {"function": "mine.py:check", "weight": 1},
        {"function": "length", "weight": 0.2},
    ]


def test_run_with_callables_resumes_unless_a_function_or_weight_changes(tmp_path):
    def open_with(function, weight=1, base_url="http://localhost:1"):
        judge = {"function": "judge", "rubric": "r", "model": "m", "base_url": base_url}
        settings = RolloutSettings(env={"rewards": [{"function": function, "weight": weight}, judge]})
        with open_run(tmp_path / "run", "collect", settings, []) as run:
            (run.path / "data").mkdir(exist_ok=True)
            (run.path / "data" / "part-000000.jsonl").touch()

    for base_url in ("http://localhost:1", "http://localhost:2"):
        open_with(function := lambda reply: 1, base_url=base_url)
    assert '"function": "<callable>:lambda"' in (tmp_path / "run" / "run.json").read_text()
    with pytest.raises(InputError, match=r"env\.rewards was"):
        open_with(function, weight=2)
    with pytest.raises(InputError, match="lambda was edited"):
        open_with(lambda reply: 2)


def test_journal_keeps_success_and_terms(tmp_path):
    group = run_group(tmp_path, [[INCORRECT]], rewards=[lambda reply: 7])._replace(id="step-1-0")
    with open_run(tmp_path / "run", "train", RolloutSettings(), [group.task]) as run:
        Journal(run, [group.task]).write_groups([group])
        [episode] = Journal(run, [group.task]).read_groups(1)[0].episodes
    assert (episode.reward, episode.correct, episode.terms) == (7, False, {"grader": 0, "lambda": 7})


def test_columns_that_only_reward_functions_read_do_not_change_task_ids(tmp_path):
    tasks = write_rows(tmp_path, QUESTION_ROW)
    with_rewards = RolloutSettings(env={"tasks": tasks, "rewards": ["length"]}).env.load_tasks()
    assert with_rewards == RolloutSettings(env={"tasks": tasks}).env.load_tasks()


def read_content(completions, **_):
    return [len(completion[0]["content"]) for completion in completions]


def get_content(completions, **_):
    return [len(completion[-1].get("content")) for completion in completions]


@pytest.mark.parametrize("function", [read_content, get_content])
@pytest.mark.parametrize("first_reply", ["", "a"])
def test_function_that_indexes_messages_gets_them_for_a_plain_prompt(tmp_path, function, first_reply):
    group = run_group(tmp_path, [[first_reply], ["abc"]], {"prompt": "Write."}, rewards=[function])
    assert get_rewards(group) == [len(first_reply), 3]


def test_completion_cannot_make_a_text_function_receive_messages(tmp_path):
    def parse_answer(text):
        try:
            value = json.loads(text)
        except (TypeError, ValueError):
            return 0
        return value["answer"]

    rewards = [lambda completions: list(map(parse_answer, completions))]
    with pytest.raises(RolloutError, match="string indices must be integers"):
        run_group(tmp_path, [['"a string"'], ['{"answer": 1}']], {"prompt": "Write."}, rewards=rewards)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("'{function'", "a table of env.rewards must be valid JSON"),
        ('{function = "length", wieght = 2}', "Did you mean weight"),
    ],
)
def test_malformed_table_is_rejected_with_its_cause(tmp_path, table, expected):
    (path := tmp_path / "run.toml").write_text(f"[env]\nrewards = [{table}]")
    with pytest.raises(InputError, match=f"run.toml:2: .*{expected}"):
        load_settings(RolloutSettings, path)


def test_truncation_does_not_beat_a_wrong_answer_with_a_negative_score(tmp_path):
    def grade(reply, task):
        return (task.gold in reply) - 0.125 * len(reply.split())

    group = run_group(tmp_path, [["41"], ["a long reply ..."], ["42 ..."]], grader=grade, attempts=1)
    assert [(episode.reward, episode.correct) for episode in group.episodes] == [
        (-0.125, False),
        (-0.5, False),
        (0, False),
    ]


def test_verl_function_gets_the_gold_column_if_the_grader_is_disabled(tmp_path):
    rewards = [lambda solution_str, ground_truth: str(ground_truth) in solution_str]
    assert get_rewards(run_group(tmp_path, [[CORRECT], [INCORRECT]], rewards=rewards, columns={"gold": ""})) == [1, 0]
