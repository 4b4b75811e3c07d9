"""The expected answers and scores are model-labelled."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envs.base import StepResult
from envs.messages import Message
from envs.quant_desk import QuantDesk, generate_tasks, prepare_task, score_completion
from envs.quant_desk.environment import get_default_system_prompt
from envs.rewards.answer_extraction import extract_text_answer
from envs.tasks import Task


def make_task(gold, grader=None):
    return prepare_task(Task(task_id="t", prompt="p", gold=gold, grader=grader and {"type": grader}, extra={"x": 1}))


def run_step(environment, completion):
    return asyncio.run(environment.step(Message.from_completion(completion)))


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        (r"So $\boxed{9{,}500}$ in 2 days.", "9,500"),
        (r"\boxed{1}, no: \boxed{\dfrac{1}{2}}. The answer is correct.", r"\frac{1}{2}"),
        (r"\boxed{\$9\,500\text{ a year}}", "9500 a year"),
        (r"Put it in \boxed{}: \boxed{\{1, 2\}} \boxed{}", "{1, 2}"),
        ("\\boxed{5}\nWait.\nAnswer: 6", "6"),
        ("\\boxed{5}\n#### Check\n5 + 1 is 6.", "5"),
        (r"\boxed{\text{Answer: } 5} of 7", "Answer: 5"),
        ("70 + 3\nFinal Answer: **73**", "73"),
        ("**Final Answer:** 73\n\nThat took 2 steps.", "73"),
        ("**Answer**: *73*.", "73"),
        ("**Answer: 73**", "73"),
        ("### Final Answer\n\n$$\n73\n$$", "73"),
        ("Answer:\r\n```text\r\n73\r\n```", "73"),
        ("9 * 2 = 18\n#### 18", "18"),
        ("It is 18. #### -18\nI hope that helps.", "-18"),
        ("#### Step 1\nThink.\n#### Paris\n", "Paris"),
        ("Q: 3 + 4?\nA: 7", "7"),
        ("The answer is B\nA: too small\nB: right", "B"),
        ("The answer is 3. No, the final answer is: 4. It has 2 factors.", "4"),
        ("So the answer is St. Louis, because of 2 rivers.", "St. Louis"),
        ("Answer: 2**3 * 4", "2**3 * 4"),
        ("Answer: 5</think>Answer: 6", "6"),
        (" **New York City**. ", "New York City"),
        ("3, 5, 7, 9, 11", "3, 5, 7, 9, 11"),
        ('{"answer": "12"}', "12"),
    ],
)
def test_extract_text_answer_returns_the_last_marked_answer(completion, answer):
    assert extract_text_answer(completion) == answer


@pytest.mark.parametrize(
    ("completion", "error"),
    [
        ("<think>Answer: 7</think>", "Empty reply"),
        (r"<think>It is \boxed{7}", "Unclosed think block"),
        ("Let me see. <think>Answer: 7", "Unclosed think block"),
        ("First there are 7 apples, and then", "No final answer"),
        ("7\n8", "No final answer"),
        (r"So \boxed{7", "No final answer"),
        ("7. Answer:", "No final answer"),
        ("#### 7. Add them\nThen we have", "No final answer"),
    ],
)
def test_text_completion_without_an_answer_gets_error_feedback(completion, error):
    result = run_step(QuantDesk(make_task("7"), reply="text"), completion)
    assert (result.reward, result.valid) == (0, False)
    assert result.messages[0].content == error + '. End with a line "Answer: ..."'


@pytest.mark.parametrize(
    ("gold", "correct", "incorrect"),
    [
        (
            "18",
            ["18.0", "$18", "18 eggs a day", "x = 18", "9 * 2 = 18", "18 km/h", "18 cm^2", "36/2"],
            ["-18", "18.01"],
        ),
        (
            "3",
            ["She has 3", "3 cafés", "3 个"],
            ["3/4", r"\frac{3}{4}", r"3\sqrt{2}", "3x", "3 or 4", "3 million", "not 3"],
        ),
        ("3", ["3!", "3 T-shirts", "3 apples left over", r"\$3/day", "3 quarters", "\n- 3", "__3__"], ["\n-3"]),
        (
            "3",
            ["3%"],
            [
                "3π",
                "√3",
                "3²",
                "3/x",
                "3/pi",
                "3-x",
                "over 3",
                "3 thirds",
                "<3",
                "3/0",
                "x = 2 or x = 3",
                "3:30",
                "3 万",
            ],
        ),
        ("9", ["9"], ["9^9^9^9", "9**9", "9{,}500", "9e999999999999999999999"]),
        ("1,250.50", ["1250.5", "\uff11250.5"], ["1250", "1251"]),
        ("3/4", ["0.75", r"\frac34", r"$\dfrac{3}{4}$", "6 / 8"], ["3", "4/3"]),
        (r"-\frac{1}{3}", ["-1/3", r"\frac{-1}{3}"], ["1/3", "-0.333", "-1"]),
        (r"\frac{1}{2000}", [r"\frac{1}{2{,}000}", "5e-4"], ["1"]),
        (r"1\frac{1}{2}", [r"1 \frac12"], ["11/2", "1", "1/2"]),
        (r"2\sqrt{3}", [r"2 \sqrt{3}"], ["2", r"2\sqrt{5}"]),
        (r"\left( 3, \frac{\pi}{2} \right)", [r"(3,\frac{\pi}{2})"], ["3", r"[3,\frac{\pi}{2}]"]),
        (r"90^\circ", ["90", "90°", "90 degrees"], ["9"]),
        ("5!", ["5!"], ["5"]),
        (r"\text{(B)}", ["b", "(B)"], ["A", "B or C"]),
        ("Café Noir", ["cafe\u0301  noir."], ["CaféNoir", "Café"]),
        ("10:45", ["10:45"], ["10", "10:46"]),
    ],
)
def test_exact_grader_accepts_only_equal_values(gold, correct, incorrect):
    scores = {answer: score_completion(make_task(gold), f"Answer: {answer}", "text") for answer in correct + incorrect}
    assert scores == dict.fromkeys(correct, 1) | dict.fromkeys(incorrect, 0)


@given(
    st.fractions(max_denominator=50), st.fractions(max_denominator=50), st.sampled_from(["{}/{}", r"\frac{{{}}}{{{}}}"])
)
def test_exact_grader_compares_fractions_by_value(gold, other, template):
    for value in (gold, other):
        answer = template.format(2 * value.numerator, 2 * value.denominator)
        assert score_completion(make_task(str(gold)), rf"1 + 1 is \boxed{{{answer}}}", "text") == (value == gold)


@pytest.mark.parametrize(
    ("raw_gold", "grader", "gold"),
    [
        ("2 * 600 = <<2*600=1200>>1200\n#### 1,200", None, "1,200"),
        ("2 + 2 is 4.\n#### 4", "int", "4"),
        (r"Halve it: $\boxed{\frac{1}{2}}$.", None, r"\frac{1}{2}"),
        ("Answer: yes", "string", "Answer: yes"),
        (" Paris\n", None, "Paris"),
    ],
)
def test_prepare_task_extracts_the_gold_from_a_worked_solution(raw_gold, grader, gold):
    prepared = make_task(raw_gold, grader)
    assert (prepared.gold, prepared.grader, prepared.extra) == (gold, {"type": grader or "exact"}, {})
    assert prepare_task(prepared) == prepared


@pytest.mark.parametrize(
    ("gold", "grader", "error"),
    [
        ("Add them.\nThat makes 7.", None, "marks no final answer"),
        (r"So \boxed{7", None, "incomplete final answer"),
        (r"So \boxed{\frac{1}{2}}", "num", "not one plain number"),
        *[(gold, None, "is ambiguous") for gold in ("12,5 €", "1 200,5", "1.250,5", "1'200", "(1200)", "1200-")],
        ("$", None, "empty without its markup"),
    ],
)
def test_prepare_task_rejects_an_unparsable_gold(gold, grader, error):
    with pytest.raises(ValueError, match=error):
        make_task(gold, grader)


def test_every_grader_accepts_its_gold_in_free_text():
    for task in [*generate_tasks(1, 0), make_task("$HOME.", "string")]:
        assert score_completion(task, f"After 2 tries:\nAnswer: {task.gold}", "text") == 1
    assert score_completion(make_task("9500", "int"), r"\boxed{9{,}500}", "text") == 1


def test_text_mode_system_prompt_requests_an_answer_line():
    system, _ = asyncio.run(QuantDesk(make_task("7"), reply="text").reset())
    assert system.content == get_default_system_prompt(make_task("7"), "text")
    assert "Answer:" in system.content


@pytest.mark.parametrize("mode", ["json", "text"])
def test_task_without_a_gold_is_unscored(mode):
    unscored = make_task(None)
    assert asyncio.run(QuantDesk(unscored, reply=mode).reset()) == [Message("user", "p")]
    assert asyncio.run(QuantDesk(unscored, system_prompt="Hi", reply=mode).reset())[0] == Message("system", "Hi")
    assert run_step(QuantDesk(unscored, reply=mode), "Anything") == StepResult(None, None, done=True)
    with pytest.raises(ValueError, match="no gold"):
        score_completion(unscored, "7", mode)
