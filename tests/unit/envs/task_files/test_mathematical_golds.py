import json

import pytest

from envs.errors import InputError
from envs.quant_desk import score_completion
from envs.settings import EnvSettings

MATRIX = "\\begin{pmatrix}\n1 & 2 \\\\\n3 & 4\n\\end{pmatrix}"


@pytest.mark.parametrize(
    ("row", "correct", "wrong"),
    [
        ({"question": "Solve x^2 + 5x = 14.", "answer": "-7,2"}, r"\boxed{2, -7}", r"\boxed{2}"),
        (
            {"answer": MATRIX},
            r"\boxed{\begin{bmatrix}1&2\\3&4\end{bmatrix}}",
            r"\boxed{\begin{bmatrix}1&3\\2&4\end{bmatrix}}",
        ),
        ({"choices": ["one", "two", "six", "ten", "none"], "answer": "E"}, "Answer: E", "Answer: A"),
        ({"choices": ["Oslo", "Rome"], "answer": "B"}, "Answer: Rome", "Answer: Oslo"),
    ],
)
def test_loaded_gold_is_graded_by_default_grader(row, correct, wrong, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"question": "Which?"} | row))
    [task] = EnvSettings(tasks=tmp_path / "tasks.jsonl").load_tasks()
    assert [score_completion(task, text, "auto") for text in (correct, wrong)] == [1, 0]


@pytest.mark.parametrize("gold", ["12,5", "-0,75", "1,250", "1.250"])
def test_number_with_possible_decimal_comma_is_rejected_in_semicolon_file(gold, tmp_path):
    (tmp_path / "tasks.csv").write_text(f"question;answer\nOne?;1\nTwo?;{gold}\n")
    with pytest.raises(InputError, match=r"tasks\.csv:3: gold .* is ambiguous"):
        EnvSettings(tasks=tmp_path / "tasks.csv").load_tasks()
