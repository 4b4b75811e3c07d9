"""The expected scores are model-labelled readings of the card's one-line rules."""

import json
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.quant_desk import prepare_task
from envs.rewards.graders import make_grader
from envs.tasks import Task

seeded_settings = settings(derandomize=True, max_examples=100, deadline=None)

INT, SET, FIELDS, STRING = ({"type": kind} for kind in ("int", "set", "json_fields", "string"))
CHOICE = {"type": "choice", "options": ["allow", "deny"]}


def make_num_spec(rel_tol):
    return {"type": "num", "rel_tol": rel_tol}


# A grader, a gold, and the answers that get each score.
SCORES = [
    (INT, "48", {1: ["48", "48.00", "+48", "048", "48 rather than 49", "row-48", "**48**", "No.48", "4.8e1", "48."]}),
    (INT, "48", {0: ["", "47, 48", "48.5", "-48", "148", "480", ".48", "forty-eight"]}),
    (INT, "-8", {1: ["-8", "\N{MINUS SIGN}8", "x = -8"], 0: ["8"]}),
    (INT, "4094", {1: ["4,094"], 0: ["40,94", "4,0945"]}),
    (INT, str(2**53 + 1), {1: [str(2**53 + 1)], 0: [str(2**53)]}),
    (INT, "9", {0: ["9^9^9^9", "9 ** 9 ** 9", "9^(2)"]}),
    (make_num_spec(0.005), "200", {1: ["199", "201"], 0.5: ["201.0001", "190", "210"], 0.2: ["210.1", "100", "300"]}),
    (make_num_spec(0.005), "200", {0: ["300.1", "99.9", "-200", "NaN", "inf", "2e999999", ""]}),
    (
        make_num_spec(0.01),
        "14.0",
        {1: ["14.14", "13.86", "14%"], 0.5: ["14.14" + "0" * 60 + "1"], 0.2: ["0"], 0: ["9^9^9^9"]},
    ),
    (make_num_spec(0.001), "-1250.40", {1: ["-$1,250.40", "$-1250.4", "-1.2504E3"], 0: ["1250.40"]}),
    (make_num_spec(0.001), "0.25", {1: [".25", "25e-2"], 0: ["0,250"]}),
    (make_num_spec(0.001), "0.00000003", {0: ["0.00000006", "0"]}),
    (make_num_spec(0.01), "0", {1: ["0.000", "-0"], 0: ["3", "1e-999999"]}),
    (make_num_spec(0), "1.5", {1: ["1.50"], 0: ["1.5000001"]}),
    (make_num_spec("0.01"), "200", {1: ["202"], 0.5: ["203"]}),
    ({"type": "num"}, "200", {1: ["201"], 0.5: ["202"]}),
    (CHOICE, "deny", {1: ["deny", " DENY.", "'deny'"], 0: ["", "allow", "deny or allow", "undeny"]}),
    (SET, "17,42", {1: ["42 17", "{17, 42}", "[42;17]."], 2 / 3: ["17", "17,17"], 0.8: ["17,42,5"], 0: ["", "none"]}),
    (SET, "117,420", {1: ["420,117"], 0: ["117420"]}),
    (SET, "none", {1: ["NONE"], 0: ["17", ""]}),
    (FIELDS, '{"n":3,"s":"x"}', {1: ['{"s": "x", "n": 3.0, "more": 0}'], 0.5: ['{"n": 3}', '{"n": "3", "s": "x"}']}),
    (FIELDS, '{"n":3,"s":"x"}', {0: ["", "[3]", "{'n': 3}", '{"n": 1, "n": 3}']}),
    (FIELDS, '{"on":true,"deep":[{"off":0}]}', {0: ['{"on": 1, "deep": [{"off": false}]}']}),
    (FIELDS, '{"gone":null}', {1: ['{"gone": null}'], 0: ["{}"]}),
    (FIELDS, '{"list":[1,2]}', {0: ['{"list": [2, 1]}']}),
    (STRING, "mail ops", {1: [" Mail \t OPS\n"], 0: ["mailops", "mail ops.", "mail ops or root"]}),
]
GOLDS = [
    (INT, "7"),
    (make_num_spec(0.01), "0.25"),
    (CHOICE, "deny"),
    (SET, "3,4"),
    (FIELDS, '{"a":[2]}'),
    (STRING, "x"),
]


@pytest.mark.parametrize(("spec", "gold", "expected"), SCORES)
def test_grader_returns_the_expected_scores(spec, gold, expected):
    grader = make_grader(spec, gold)
    expected_scores = {answer: score for score, answers in expected.items() for answer in answers}
    assert {answer: grader(answer) for answer in expected_scores} == expected_scores


@pytest.mark.parametrize(("spec", "gold"), GOLDS)
def test_grader_scores_huge_answers_zero(spec, gold):
    size = 100_000
    answers = [fragment * size for fragment in ("9", "[", '{"a":', "-", "$", ".", " ", "1,", "9^", "\ud800")]
    answers += ["1" + ",111" * size + "1", "1e" + "9" * size, "9" + " " * size, '{"a":1e' + "9" * size + "}"]
    assert set(map(make_grader(spec, gold), answers)) == {0}


@seeded_settings
@given(st.text() | st.text('0123456789.,eE+-$^*{}[]":a '))
def test_grader_scores_any_answer_between_zero_and_one(answer):
    assert all(0 <= make_grader(spec, gold)(answer) <= 1 for spec, gold in GOLDS)


@seeded_settings
@given(st.integers(-(10**30), 10**30), st.integers(-1200, 1200), st.sampled_from(["0.001", "0.002", "0.005", "0.01"]))
def test_num_grader_agrees_with_rational_arithmetic(cents, permille, rel_tol):
    gold, answer = f"{cents}e-2", f"{cents * (1000 + permille)}e-5"
    error, unit = abs(Fraction(answer) - Fraction(gold)), Fraction(rel_tol) * abs(Fraction(gold))
    expected = 1 if error <= unit else 0.5 if error <= 10 * unit else 0.2 if error <= 100 * unit else 0
    assert make_grader(make_num_spec(float(rel_tol)), f"{Decimal(gold):f}")(answer) == expected


@seeded_settings
@given(st.sets(st.integers(-9, 20), min_size=1), st.lists(st.integers(-9, 20), min_size=1))
def test_set_grader_returns_the_f1_score(gold, answer):
    hits = len(gold.intersection(answer))
    expected = 2 / (len(set(answer)) / hits + len(gold) / hits) if hits else 0
    assert make_grader(SET, ",".join(map(str, gold)))(json.dumps(answer)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("spec", "gold", "error"),
    [
        ({}, "1", "unknown grader type None"),
        ({"type": ["int"]}, "1", "unknown grader type"),
        ({"type": "num", "reltol": 0.1}, "1", "no parameter 'reltol'; it takes rel_tol"),
        ({"type": "int", "gold": "2"}, "1", "no parameter 'gold'; it takes none"),
        *[
            (make_num_spec(value), "1", "rel_tol must be")
            for value in (-0.1, "n/a", True, float("nan"), float("inf"), 10**400)
        ],
        (INT, "2.5", "not an integer"),
        *[(make_num_spec(0.01), value, "not one plain number") for value in ("many", "12,5", "1 200", "3/4", "2^3")],
        (CHOICE, "drop", "exactly one of the options"),
        ({"type": "choice", "options": "allow"}, "allow", "list of strings"),
        ({"type": "choice"}, ".", "names no option"),
        (SET, "{}", "has no items"),
        *[(FIELDS, value, "not a JSON object") for value in ("{}", "[1]", "{a: 1}")],
        (FIELDS, '{"a": NaN}', "does not score 1"),
        (STRING, " ", "gold is empty"),
    ],
)
def test_prepare_task_rejects_an_invalid_grader_or_gold(spec, gold, error):
    with pytest.raises(ValueError, match=error):
        prepare_task(Task(task_id="t", prompt="p", gold=gold, grader=spec))
