"""The column layouts of published datasets."""

import json

import pytest

from envs.errors import InputError
from envs.quant_desk import score_completion
from envs.settings import EnvSettings

COLOURS = ["red", "green", "blue"]
QUESTION = "Which colour is grass?"
RENDERED = f"{QUESTION}\n\nA. red\nB. green\nC. blue\n\nAnswer with the letter of the correct option."
CHAT = [{"role": "user", "content": QUESTION}]
VERL_ROW = {
    "data_source": "colours",
    "prompt": CHAT,
    "reward_model": {"style": "rule", "ground_truth": "green"},
    "extra_info": {"split": "test", "Level": 3, "tags": ["plants"]},
}


@pytest.fixture
def load_rows(tmp_path):
    def load_rows(*rows, **settings):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return EnvSettings(tasks=tmp_path / "in.jsonl", **settings).load_tasks()

    return load_rows


@pytest.mark.parametrize("name", ["quant_desk", "mine.py:Game"])
def test_verl_row_has_gold_split_and_domain(load_rows, name, caplog):
    [task] = load_rows(VERL_ROW, name=name)
    assert (task.prompt, task.gold, task.split, task.domain) == (QUESTION, "green", "test", "colours")
    assert not caplog.records


def test_dotted_column_names_select_nested_values(load_rows):
    columns = {"gold": "extra_info.tags.0", "difficulty": "extra_info.level", "prompt": "prompt.0.content", "split": ""}
    [task] = load_rows(VERL_ROW, columns=columns)
    assert (task.prompt, task.gold, task.difficulty, task.split) == (QUESTION, "plants", "3", "train")
    with pytest.raises(InputError, match=r"in\.jsonl:1: env.columns.gold is 'reward_model.gold'"):
        load_rows(VERL_ROW, columns={"gold": "reward_model.gold"})


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"solution": "Count them, so $\\boxed{12}$."}, "12"),
        ({"solution": "It is \\boxed{11}.", "answer": "12"}, "12"),
        ({"solution": [{"role": "assistant", "content": "#### 12"}]}, "12"),
        ({"ground_truth": 12}, "12"),
        ({"final_answer": ["12"]}, "12"),
        ({"answer": [-1, 2]}, "-1, 2"),
        ({"answers": {"text": ["1912", "1913"], "answer_start": [0, 9]}}, "1912"),
        ({"reward_model": {"ground_truth": {"target": ["Oslo", "Christiania"]}}}, "Oslo"),
        ({"completion": "Green.", "label": True}, None),
        ({"chosen": "Green.", "rejected": "Red."}, None),
    ],
)
def test_gold_is_read_from_published_columns(load_rows, row, expected):
    assert load_rows({"prompt": CHAT} | row)[0].gold == expected


def test_implicit_prompt_is_read_from_the_chosen_conversation(load_rows):
    [task] = load_rows({"chosen": [*CHAT, {"role": "assistant", "content": "Green."}], "rejected": CHAT})
    assert (task.prompt, task.history) == (QUESTION, ())


@pytest.mark.parametrize(
    "row",
    [
        {"A": "red", "B": "green", "C": "blue", "D": None, "answer": "B"},
        {"option_a": "red", "option_b": "green", "option_c": "blue", "correct_option": "b"},
        {"option1": "red", "option2": "green", "option3": "blue", "answer": "2"},
        {"choices": COLOURS, "answer": "Green"},
        {"choices": COLOURS, "solution": "Chlorophyll absorbs the others: \\boxed{B}"},
        {"choices": json.dumps(COLOURS), "answer": "(B)"},
        {"choices": repr(COLOURS), "answer": "B. green"},
        {"options": ["A)red", "B)green", "C)blue"], "correct": "B"},
        {"options": {"a": "red", "b": "green", "c": "blue"}, "answer": "b"},
        {"choices": {"text": COLOURS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {
            "question": {"stem": QUESTION, "choices": [{"label": text[0], "text": text} for text in COLOURS]},
            "answerKey": "g",
        },
    ],
)
def test_multiple_choice_row_has_lettered_options_and_a_letter_gold(load_rows, row):
    [task] = load_rows({"question": QUESTION} | row)
    assert (task.prompt, task.gold) == (RENDERED, "B")


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"frage": QUESTION, "choices": COLOURS}, {"prompt": "frage"}),
        ({"question": QUESTION, "choices": COLOURS}, {"prompt": "question+choices"}),
        ({"question": QUESTION, "x": "red", "y": "green", "z": "blue"}, {"choices": "x+y+z"}),
        ({"question": RENDERED, "choices": COLOURS}, {}),
    ],
)
def test_options_are_rendered_once_with_any_column_mapping(load_rows, row, columns):
    assert load_rows(row | {"answer": "B"}, columns=columns)[0].prompt == RENDERED


@pytest.mark.parametrize(("golds", "expected"), [([2, 0], "CA"), ([1, 3], "AC"), ([2, 7], "AC")])
def test_numeric_gold_notation_is_inferred_from_all_rows(load_rows, caplog, golds, expected):
    tasks = load_rows(*({"question": "Which?", "choices": ["2", "1", "7"], "answer": gold} for gold in golds))
    assert "".join(task.gold for task in tasks) == expected
    assert not caplog.records


def test_inconsistent_numeric_golds_are_rejected(load_rows):
    row = {"question": QUESTION, "choices": COLOURS}
    with pytest.raises(InputError, match=r"in\.jsonl:2: gold must be a 0-based index, got '3'"):
        load_rows(row | {"answer": 0}, row | {"answer": 3})


def test_distractors_are_shuffled_with_the_correct_answer(load_rows):
    rows = [
        {"question": "?", "correct_answer": f"yes{n}", "distractor1": "no", "distractor2": "maybe"} for n in range(9)
    ]
    tasks = load_rows(*rows)
    assert all(f"\n{task.gold}. yes" in task.prompt for task in tasks)
    assert len({task.gold for task in tasks}) > 1


def test_option_is_accepted_with_or_without_its_text(load_rows):
    [task] = load_rows({"question": QUESTION, "choices": COLOURS, "answer": "B"})
    answers = ["B", "B) green", "B. green", "A. green", "B) red", "C"]
    assert [score_completion(task, f"Answer: {answer}", "auto") for answer in answers] == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Body": "Ten ducks swim.", "Question": "How many?"}, "Ten ducks swim.\n\nHow many?"),
        ({"question": "How many?", "text": "Ten ducks swim."}, "Ten ducks swim.\n\nHow many?"),
        ({"context": ["Ten.", "Ducks."], "question": "How many?"}, "Ten.\nDucks.\n\nHow many?"),
        ({"context": "Ten ducks.", "question": "Ten ducks. How many?"}, "Ten ducks. How many?"),
        ({"question": "How many?", "text": "Q: How many? A: 10"}, "How many?"),
        ({"question": "How many?", "options": "a ) 9 , b ) 10"}, "How many?\n\na ) 9 , b ) 10"),
        ({"question": "4 + 6?", "a": 4, "b": 6}, "4 + 6?"),
    ],
)
def test_prompt_contains_every_part_of_the_question_once(load_rows, row, expected):
    [task] = load_rows(row | {"answer": 10})
    assert (task.prompt, task.gold) == (expected, "10")


def test_unknown_text_column_is_reported_and_an_image_is_rejected(load_rows, caplog):
    row = {"scenario": "Ten ducks swim here.", "question": "How many?", "answer": 10, "source": "quiz"}
    load_rows(row, row)
    assert [message.partition(".")[0] for message in caplog.messages] == ["The column scenario is not in the prompt"]
    with pytest.raises(InputError, match=r"in\.jsonl:1: the column images is a part of the question"):
        load_rows(row | {"images": ["ducks.png"]})


def test_custom_environment_receives_question_columns_unchanged(load_rows):
    extra = {"text": "state", "a": "left", "b": "right", "target": "exit", "seed": 1}
    [task] = load_rows({"prompt": "Go."} | extra, name="mine.py:Game")
    assert (task.prompt, task.gold, task.extra) == ("Go.", None, extra)


def test_numeric_label_takes_precedence_over_option_text(load_rows):
    options = {"text": ["7", "8", "1"], "label": ["1", "2", "3"]}
    assert load_rows({"question": "Which?", "choices": options, "answerKey": "1"})[0].gold == "A"


def test_text_column_with_reformatted_question_is_not_in_prompt(load_rows):
    [task] = load_rows({"question": "What is 3+5?", "answer": "8", "text": "Q: what is 3 + 5 ?\nA: 8"})
    assert task.prompt == "What is 3+5?"


@pytest.mark.parametrize(
    ("options", "completion", "expected"),
    [
        (COLOURS, "The best answer is A.", 1),
        (COLOURS, "Answer: A (red)", 1),
        (COLOURS, "Answer: Red", 1),
        (COLOURS, "Answer: A. Green", 0),
        (COLOURS, "Answer: A. red B. green", 0),
        (COLOURS, "Answer: A. Or maybe B", 0),
        (COLOURS, "The answer is A, so we are done.", 1),
        (COLOURS, "\\boxed{A}\nThe answer is verified.", 1),
        (["Rr", "rr"], "Answer: A. rr", 0),
        (["It sinks", "It sinks, because it is cold"], "Answer: It sinks, because it is cold", 0),
    ],
)
def test_completion_scores_only_if_it_names_the_correct_option_alone(load_rows, options, completion, expected):
    [task] = load_rows({"question": QUESTION, "choices": options, "answer": "A"})
    assert score_completion(task, completion, "auto") == expected
