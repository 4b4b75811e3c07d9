import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.messages import Message
from envs.quant_desk import SYSTEM_PROMPT, QuantDesk, generate_tasks, score_completion
from envs.tasks import Task

TASK = Task(task_id="t", prompt="Half of 500?", gold="250", grader={"type": "num", "rel_tol": 0.005})
CORRECT, CLOSE, FAR, INCORRECT = (json.dumps({"answer": answer}) for answer in ("250", "255", "300", "999"))


def run_episode(*completions, task=TASK, **options):
    async def run_steps():
        environment = QuantDesk(task, **options)
        await environment.reset()
        return [await environment.step(Message.from_completion(completion)) for completion in completions]

    return asyncio.run(run_steps())


def test_reset_returns_the_system_prompt_and_the_task_prompt():
    question = Message("user", TASK.prompt)
    assert list(asyncio.run(QuantDesk(TASK).reset())) == [Message("system", SYSTEM_PROMPT), question]
    assert list(asyncio.run(QuantDesk(TASK, system_prompt="").reset())) == [question]


@pytest.mark.parametrize(
    ("completions", "attempts", "rewards", "episode_rewards"),
    [
        ([CORRECT], 3, [1], [1]),
        (["250", CORRECT], 3, [0, 1], [0, 1]),
        ([FAR, CLOSE, INCORRECT], 3, [0.2, 0.5, 0], [0.2, 0.5, 0.5]),
        (["", "", ""], 3, [0, 0, 0], [0, 0, 0]),
        ([CLOSE], 1, [0.5], [0.5]),
    ],
)
def test_episode_ends_on_a_perfect_score_or_the_last_attempt(completions, attempts, rewards, episode_rewards):
    *earlier, last = steps = run_episode(*completions, attempts=attempts)
    assert [step.reward for step in steps] == rewards
    assert [step.episode_reward for step in steps] == episode_rewards
    assert all(not step.done and [message.role for message in step.messages] == ["user"] for step in earlier)
    assert last.done and not last.messages


def test_step_after_the_end_and_zero_attempts_raise():
    with pytest.raises(RuntimeError, match="after the episode ended"):
        run_episode(CORRECT, CORRECT)
    with pytest.raises(ValueError, match="at least 1"):
        QuantDesk(TASK, attempts=0)


@pytest.mark.parametrize(
    ("completion", "error"),
    [
        (" \n", "Empty reply"),
        (f"<think>{CORRECT}</think>", "Empty reply"),
        (f"<think>It is {CORRECT}", "Unclosed think block"),
        (f"```\n{CORRECT}\n```", "Code fence not allowed"),
        ("250", "No JSON object"),
        ("{'answer': '250'}", "Invalid JSON"),
        (CORRECT[:-1], "Invalid JSON"),
        pytest.param('{"answer":' * 100_000, "Invalid JSON", id="deep"),
        pytest.param('{"answer":' + "9" * 9000 + "}", "Invalid JSON", id="digits"),
        (f"{CORRECT}\n{CORRECT}", "More than one object"),
        (f"Here: {CORRECT}", "Text around the object"),
        (f"{CORRECT}.", "Text around the object"),
        (f"[{CORRECT}]", "Text around the object"),
        (f"<think>a</think><think>b</think>{CORRECT}", "Text around the object"),
        ("{}", "No answer key"),
        ('{"Answer": "250"}', "No answer key"),
        ('{"answer": "250", "unit": "m"}', "Other keys not allowed"),
        ('{"answer": "9", "answer": "250"}', "Repeated key"),
        ('{"answer": 250}', "Answer not a string"),
        ('{"answer": {"answer": "250"}}', "Answer not a string"),
    ],
)
def test_invalid_json_completion_scores_zero_with_error_feedback(completion, error):
    [step] = run_episode(completion)
    assert (step.reward, step.valid, score_completion(TASK, completion)) == (0, False, 0)
    assert step.messages[0].content == error + '. Reply only {"answer": "..."}'


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        (f"\n {CORRECT} \n", 1),
        ('{\n  "answer" : "250"\n}', 1),
        (f"<think>{INCORRECT}</think>\n{CORRECT}", 1),
        (f"<think>{CORRECT}</think>{INCORRECT}", 0),
        ('{"answer": ""}', 0),
    ],
)
def test_valid_completion_is_graded_without_its_reasoning(completion, score):
    [step] = run_episode(completion)
    assert (step.reward, step.valid, score_completion(TASK, completion)) == (score, True, score)


def test_feedback_distinguishes_partial_credit_from_zero():
    partial_feedback, incorrect_feedback = (step.messages[0].content for step in run_episode(CLOSE, INCORRECT))
    assert partial_feedback.startswith("Partly correct") and incorrect_feedback.startswith("Incorrect")


def test_feedback_contains_neither_the_gold_nor_the_completion():
    for task in generate_tasks(1, 0):
        for step in run_episode(f"marker {task.gold}", '{"answer": "marker"}', task=task):
            assert task.gold not in step.messages[0].content and "marker" not in step.messages[0].content


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(st.sampled_from([CORRECT, CLOSE, "<think>", "</think>", " ", "{"]) | st.text(), max_size=4).map("".join)
)
def test_standalone_score_equals_the_step_reward(completion):
    [step] = run_episode(completion)
    assert step.reward == score_completion(TASK, completion)
    assert step.valid or step.reward == 0
