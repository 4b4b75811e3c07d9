"""Golds that one row leaves ambiguous: alternative answers, numeric options and decimal commas."""

import asyncio
import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from envs.errors import InputError
from envs.messages import Message
from envs.quant_desk import score_completion
from envs.rewards.constant_baseline import score_constant_answers
from envs.settings import EnvSettings
from envs.tasks import write_tasks
from rollout.run.manifest import compute_task_fingerprint

CITIES = ["Oslo", "Christiania"]


@pytest.fixture
def load_rows(tmp_path):
    def load_rows(*rows, suffix=".jsonl", **settings):
        rows, path = [{"question": "Which?"} | row for row in rows], tmp_path / f"in{suffix}"
        if suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif suffix in (".csv", ".tsv"):
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, rows[0], delimiter="," if suffix == ".csv" else "\t")
                writer.writeheader()
                writer.writerows(rows)
        else:
            path.write_text(json.dumps(rows) if suffix == ".json" else "\n".join(map(json.dumps, rows)))
        return EnvSettings(tasks=path, **settings).load_tasks()

    return load_rows


def score_answers(task, *answers):
    return [score_completion(task, f"Answer: {answer}", "auto") for answer in answers]


@pytest.mark.parametrize(
    ("row", "suffix"),
    [
        ({"answer": CITIES}, ".jsonl"),
        ({"golden_answers": CITIES}, ".parquet"),
        ({"answers": CITIES}, ".csv"),
        ({"answer": {"value": "Oslo", "aliases": ["$", *CITIES]}}, ".parquet"),
        ({"Answer": {"Value": "Oslo", "Aliases": CITIES}}, ".json"),
        ({"answers": {"text": CITIES, "answer_start": [0, 9]}}, ".parquet"),
        ({"answers": [{"text": city, "answer_start": 0} for city in CITIES]}, ".jsonl"),
        ({"reward_model": {"ground_truth": {"target": CITIES}}}, ".parquet"),
        ({"answer": "Oslo", "answer_aliases": ["Christiania"]}, ".jsonl"),
        ({"answer": CITIES, "grader": "string"}, ".jsonl"),
    ],
)
def test_any_alternative_answer_is_accepted(load_rows, caplog, tmp_path, row, suffix):
    [task] = load_rows(row, suffix=suffix)
    assert (task.gold, task.alternatives) == ("Oslo", ("Christiania",))
    assert score_answers(task, "Oslo", "christiania", "Bergen", "Oslo or Bergen") == [1, 1, 0, 0]
    assert not caplog.records
    write_tasks([task], tmp_path / "out.jsonl")
    assert EnvSettings(tasks=tmp_path / "out.jsonl").load_tasks() == [task]


def test_alternatives_change_neither_the_id_nor_the_fingerprint(load_rows):
    [task], [first_only] = load_rows({"answer": CITIES}), load_rows({"answer": "Oslo"})
    assert (task.task_id, compute_task_fingerprint(task)) == (first_only.task_id, compute_task_fingerprint(first_only))


def test_episode_and_constant_baseline_accept_an_alternative(load_rows):
    tasks = load_rows({"answer": CITIES}, {"answer": ["Christiania"]})
    env = EnvSettings(reply="json").spec.create_factory(tasks).make_env(tasks[0])
    assert asyncio.run(env.step(Message("assistant", '{"answer": "Christiania"}'))).reward == 1
    assert score_constant_answers(tasks, 1) == ("Christiania", ["Christiania"], [(True, 1), (True, 1)])


@pytest.mark.parametrize(
    ("other_answer", "column", "expected"),
    [(CITIES, "answer", 1), (["3"], "answer", 0), (["3"], "answer:any", 1), (CITIES, "answer:list", 0)],
)
def test_list_of_numbers_is_alternatives_only_among_lists_of_words(load_rows, other_answer, column, expected):
    task, *_ = load_rows({"answer": ["2017", "2018"]}, *[{"answer": other_answer}] * 2, columns={"gold": column})
    assert any(text == "2018" for text in task.alternatives) == expected
    assert score_answers(task, "2018") == [expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answers": {"text": [], "answer_start": []}}, "answers must contain an answer"),
        ({"choices": ["Oslo", "Rome"], "answers": ["A", "B"]}, "gold must denote one option"),
    ],
)
def test_list_without_one_correct_answer_is_rejected(load_rows, row, message):
    with pytest.raises(InputError, match=rf"in\.jsonl:1: {message}"):
        load_rows(row)


@pytest.mark.parametrize(("suffix", "expected"), [("0-based", "C"), ("1-based", "B"), ("text", "A")])
@pytest.mark.parametrize("gold", [2, "2"])
def test_ambiguous_numeric_option_is_rejected_until_its_notation_is_declared(load_rows, gold, suffix, expected):
    row = {"choices": ["2", "1", "7"], "answer": gold}
    with pytest.raises(InputError, match=rf"in\.jsonl:1: gold '2' is ambiguous: .* --env.columns.gold .*NAME:{suffix}"):
        load_rows(row)
    assert load_rows(row, columns={"gold": f"Answer:{suffix}"})[0].gold == expected


def test_numeric_option_is_correct_or_rejected_for_random_files():
    generator, loaded_count = random.Random(0), 0
    for _ in range(200):
        notation, rows, expected = generator.randrange(3), [], ""
        for _ in range(generator.randint(1, 6)):
            options, index = generator.sample(range(5), 3), generator.randrange(3)
            rows.append({"question": "?", "choices": options, "answer": (index, index + 1, options[index])[notation]})
            expected += "ABC"[index]
        try:
            result = "".join(task.gold for task in EnvSettings(tasks=rows).load_tasks())
        except InputError as error:
            result = str(error)
        assert result == expected or "is ambiguous" in result
        loaded_count += result == expected
    assert loaded_count > 100


@pytest.mark.parametrize("suffix", [".tsv", ".csv", ".json", ".jsonl", ".parquet"])
@pytest.mark.parametrize("gold", ["12,5", "-5,3", "0,125", "12,5 kg", "Halve it.\n#### 12,5"])
def test_possible_decimal_comma_is_rejected_in_every_format(load_rows, gold, suffix):
    with pytest.raises(InputError, match=rf"in\{suffix}:.*\d: gold .* is ambiguous: it may have a decimal comma"):
        load_rows({"answer": "3.5"}, {"answer": gold}, suffix=suffix)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([{"answer": "-5,3"}, {"answer": r"\frac{1}{2}"}, {"answer": "1.25"}], {}),
        ([{"question": "Solve (x+5)(x-3) = 0.", "answer": "-5,3"}], {}),
        ([{"question": "Find all such n, separated by commas.", "answer": "-5,3"}], {}),
        ([{"answer": "-5,3"}], {"columns": {"gold": "answer:list"}}),
        ([{"answer": "-5,3", "grader": "set"}], {}),
        ([{"answer": "-5,3"}], {"grader": "mine.py:grade"}),
        ([{"answer": "1,250"}], {}),
    ],
)
def test_comma_is_kept_if_the_prompt_the_file_or_a_setting_decides(load_rows, rows, settings):
    assert load_rows(*rows, **settings)[0].gold == rows[0]["answer"]


@pytest.mark.parametrize("question", ["Solve 2x = 25.", "Solve x^2 = 156,25 for x > 0.", "A = 25 m^2, so A/2 = ?"])
def test_prompt_with_one_solution_does_not_make_the_gold_a_list(load_rows, question):
    with pytest.raises(InputError, match="decimal comma"):
        load_rows({"question": question, "answer": "12,5"})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.jsonl", '{"Question": "Sum?", "Solution": "So \\\\boxed{4}.", "Level": "easy"}'),
        ("in.json", '[{"Question": "Sum?", "Solution": "So \\\\boxed{4}.", "Level": "easy"}]'),
        ("in.csv", "Title\nQuestion, Solution, Level\nSum?,So \\boxed{4}.,easy"),
    ],
)
def test_original_row_is_kept_for_reward_functions_outside_the_fingerprint(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    [plain], [task] = (
        EnvSettings(tasks=tmp_path / name, rewards=rewards).load_tasks() for rewards in ([], [{"function": "a.py:f"}])
    )
    assert task.get_row() == {"Question": "Sum?", "Solution": "So \\boxed{4}.", "Level": "easy"}
    assert (task, compute_task_fingerprint(task), plain.row) == (plain, compute_task_fingerprint(plain), None)


@pytest.mark.parametrize("name", ["quant_desk", "mine.py:Game"])
def test_original_row_has_the_columns_of_verl(load_rows, name):
    row = {"data_source": "nq", "reward_model": {"ground_truth": {"target": CITIES}}, "extra_info": {"Index": 3}}
    [task] = load_rows(row, suffix=".parquet", name=name, rewards=[{"function": "a.py:f"}])
    assert task.get_row() == {"question": "Which?"} | row


@pytest.mark.parametrize(
    ("columns", "correct_answers", "wrong_answer"),
    [
        ({"reward_model": {"ground_truth": '["15625"]'}}, ["15625"], "1562"),
        ({"reward_model": {"ground_truth": "[1, 2]"}}, ["[1, 2]"], "1"),
        ({"answer": True}, ["True", "Yes"], "no"),
        ({"answer": False}, ["false", "no"], "yes"),
    ],
)
def test_encoded_gold_accepts_its_plain_answers(columns, correct_answers, wrong_answer):
    [task] = EnvSettings(tasks=[{"question": "What is it?"} | columns]).load_tasks()
    scores = [score_completion(task, f"Answer: {answer}", "auto") for answer in (*correct_answers, wrong_answer)]
    assert scores == [1] * len(correct_answers) + [0]
