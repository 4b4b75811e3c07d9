import csv
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.errors import InputError
from envs.messages import Message
from envs.task_files import formats, read_tasks, tables
from envs.tasks import Task

ROWS = [
    {"id": "a", "question": 'Café, "2"\n+ 2?', "answer": "4"},
    {"id": "b", "question": "3; 4?", "answer": "0.1"},
]
TASKS = [Task(task_id=row["id"], prompt=row["question"], gold=row["answer"]) for row in ROWS]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'id,question,answer\na,"Café, ""2""\n+ 2?",4\nb,"3; 4?",0.1\n'


def make_csv(separator):
    return CSV.replace(",", separator).replace(f"Café{separator}", "Café,")


def load_tasks(path, **columns):
    return list(read_tasks(path, lambda task: task, columns))


@pytest.fixture
def write_and_load(tmp_path):
    def write_and_load(name, content, **columns):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_tasks(tmp_path / name, **columns)

    return write_and_load


EQUIVALENT_FILES = {
    "lines.jsonl": JSONL,
    "no-suffix": JSONL,
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "plain.CSV": CSV,
    "tabs.tsv": make_csv("\t"),
    "tabs.txt": make_csv("\t"),
    "commas.txt": CSV,
    "tabs.csv": make_csv("\t"),
    "spaces.csv": make_csv(", "),
    "excel.csv": "sep=;\n" + make_csv(";") + ";;\n",
    "title.csv": 'Task,Sums\n"Week 3\n\n' + CSV,
    "header.csv": CSV.replace("id,question,answer", "Task ID, Question ,ANSWER,,"),
    "joined.csv": CSV.replace("\nb,", "\n\nid,question,answer\nb,"),
    "index.csv": "," + CSV.replace("\na,", "\n0,a,").replace("\nb,", "\n1,b,"),
}


@pytest.mark.parametrize(("byte_order_mark", "line_end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_every_format_and_line_ending_yields_the_same_tasks(write_and_load, name, byte_order_mark, line_end):
    assert write_and_load(name, byte_order_mark + EQUIVALENT_FILES[name].replace("\n", line_end)) == TASKS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", " One, two \n\nThree\n"),
        ("a.json", '["One, two", "Three"]'),
        ("a.json", '{"prompts": ["One, two", "Three"]}'),
        ("a.csv", 'prompt\n"One, two"\nThree\n'),
        ("a.tsv", "prompt\nOne, two\nThree\n"),
    ],
)
def test_file_with_only_prompts_yields_tasks_without_golds(write_and_load, name, content):
    assert [(task.prompt, task.gold) for task in write_and_load(name, content)] == [("One, two", None), ("Three", None)]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["plain.CSV", "tabs.txt"])
def test_table_in_an_excel_encoding_yields_the_same_tasks(write_and_load, name, encoding):
    assert write_and_load(name, EQUIVALENT_FILES[name].replace("\n", "\r\n").encode(encoding)) == TASKS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("sample_bytes", [40, 41])
def test_encoding_sample_may_end_inside_a_character(write_and_load, monkeypatch, encoding, sample_bytes):
    monkeypatch.setattr(tables, "ENCODING_SAMPLE_BYTES", sample_bytes)
    assert write_and_load("a.csv", f"prompt\n{'é' * 40}\n".encode(encoding))[0].prompt == "é" * 40


@pytest.mark.parametrize(
    "cell",
    [
        "Parse this:\nid,task,difficulty\n1,sort,easy",
        "Read this:\n| id | task | difficulty |\n|---|---|---|" + "\n| 1 | sort | easy |" * 30,
        "| id | task | difficulty | domain |",
    ],
)
def test_header_lookalike_in_a_cell_is_not_the_header(tmp_path, cell):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), (cell, "1")])
    assert [(task.prompt, task.gold) for task in load_tasks(tmp_path / "a.csv")] == [(cell, "1")]


def test_json_object_is_read_as_one_task(write_and_load):
    assert write_and_load("a.json", json.dumps({**ROWS[0], "tags": ["x"]}, indent=1)) == [
        replace(TASKS[0], extra={"tags": ["x"]})
    ]


def test_table_with_column_overrides_and_a_long_cell_is_read(write_and_load):
    [task] = write_and_load(
        "a.csv", f"Aufgaben\nFrage;Lösung;Check\n{'x' * 200_000};4;007\n", prompt="Frage", gold="Lösung"
    )
    assert (task.prompt, task.gold, task.extra) == ("x" * 200_000, "4", {"check": "007"})


@settings(max_examples=40)
@given(st.lists(st.text("a1é,;\t|\"'\n \u2028").map("<{}>".format), min_size=1, max_size=3), st.sampled_from(",;\t|"))
def test_table_round_trips_any_cell(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("prompt", "gold"), *zip(texts, texts, strict=True)])
    assert [(task.prompt, task.gold) for task in load_tasks(path)] == [(text, text) for text in texts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "c,One, two,3\n", ":5: the row has more cells than the header's 3"),
        ("a.csv", CSV + 'c,"One,3\nd,Two,4\n', ":5: not valid CSV: unexpected end of data"),
        ("a.csv", CSV + "c,One\n", ":5: there is a gold at a.csv:2 but none at a.csv:5"),
        ("a.csv", "\nprompt,gold,Gold\n", ":2: the key 'gold' appears twice"),
        ("a.csv", "Title\nFrage;Lösung\n", r":2: no prompt: .* \['frage', 'lösung'\]. .* --env.columns.prompt"),
        ("a.jsonl", '{"prompt": "é"}'.encode("cp1252"), ":1: not UTF-8 text"),
        *[("a.csv", f"prompt;gold\np;{gold}\n", f":2: gold '{gold}' is ambiguous") for gold in ("1.250", "1,250")],
        ("a.txt", "Frage\tLösung\n1 + 1?\t2\n", ":1: no prompt"),
        ("a.csv", 'Frage,Lösung\n"Parse:\nid,task\n",2\n', r":1: no prompt: .* \['frage', 'lösung'\]"),
        *[
            ("a.csv", f"prompt,gold\np,1\nq,{gold}\n", ":3: gold is the spreadsheet error")
            for gold in ("#N/A", "#DIV/0!", "#NAME?", "#WERT!", "#NV", "Err:502", "#####")
        ],
        ("a.csv", "prompt,gold\n#REF!,1\n", ":2: the prompt is the spreadsheet error '#REF!'"),
        ("a.csv", "prompt,gold\np,1\nTotal,1\n", ":3: the prompt is 'Total', so this is a spreadsheet's total row"),
        ("a.csv", "prompt\n", ": contains no tasks"),
        ("a.txt", "One".encode("utf-16-le"), ":1: not UTF-8 text"),
        ("a.json", '[\n"One",\n]', ": not valid JSON: .* line [23], column"),
        ("a.json", '["One", {"text": "Two"}]', ": item 2: no prompt"),
        ("a.json", '{"train": [], "test": []}', ": the object contains several lists"),
        ("a.json", "7", ": the JSON must be a list of tasks"),
        ("a.parquet", CSV, ": cannot be read as Parquet"),
        ("a.xlsx", "", ": tasks are read from .jsonl"),
        ("a.md", " \n", ": the file is empty"),
        *[(f"a.{suffix}", "", ": contains no tasks") for suffix in ("csv", "json", "txt")],
    ],
)
def test_read_tasks_reports_the_location_and_cause_of_an_invalid_file(write_and_load, name, content, message):
    with pytest.raises(InputError, match=name + message):
        write_and_load(name, content)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet", "txt", "md", "xlsx"])
def test_read_tasks_rejects_a_missing_file(tmp_path, suffix):
    with pytest.raises(InputError, match="cannot be read: No such file"):
        load_tasks(tmp_path / f"a.{suffix}")


def test_oversized_json_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "a.json").open("wb") as file:
        file.truncate(formats.MAX_JSON_BYTES + 1)
    with pytest.raises(InputError, match="larger than 256 MiB"):
        load_tasks(tmp_path / "a.json")


@pytest.mark.parametrize(("name", "valid_text"), [("a.txt", "One\n"), ("a.csv", "prompt\n" + "One\n" * 30)])
def test_read_tasks_yields_before_reading_the_entire_file(tmp_path, name, valid_text):
    (tmp_path / name).write_bytes(valid_text.encode() + b"\xff")
    assert next(read_tasks(tmp_path / name, lambda task: task)).prompt == "One"


def test_parquet_reader_preserves_numbers_messages_and_maps(tmp_path):
    table = pa.table(
        {
            "ID": [1],
            "messages": [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "p"}]],
            "answer": pa.array([0.1], pa.float32()),
            "files": pa.array([[("a.py", "")]], pa.map_(pa.string(), pa.string())),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    history, extra = (Message("system", "Be brief."),), {"files": {"a.py": ""}}
    assert load_tasks(tmp_path / "a.parquet") == [
        Task(task_id="1", prompt="p", gold="0.1", history=history, extra=extra)
    ]


def test_parquet_row_numbers_continue_across_batches(tmp_path):
    table = pa.table({"prompt": ["p"] * 601, "gold": [1.0] * 600 + [float("nan")]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=100)
    with pytest.raises(InputError, match=r"a\.parquet: row 601: there is a gold"):
        load_tasks(tmp_path / "a.parquet")


def test_directory_with_one_data_file_is_read_as_that_file(tmp_path):
    for name, text in {"test.jsonl": JSONL, "LICENSE.txt": "MIT", "README.md": "# Data", "info.json": "{}"}.items():
        (tmp_path / name).write_text(text)
    assert load_tasks(tmp_path) == TASKS
    (tmp_path / "test.jsonl").write_text(JSONL + '{"answer": "1"}\n')
    with pytest.raises(InputError, match=r"/test\.jsonl:3: "):
        load_tasks(tmp_path)


def test_markdown_directory_yields_one_task_per_visible_file(tmp_path):
    with pytest.raises(InputError, match=r"has no \.md task files"):
        load_tasks(tmp_path)
    for name in ("b.MD", "a/c.md", "README.md", "._b.md", ".git/d.md", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(f"\ufeff# {name}\r\n\r\nDo it.\r\n".encode())
    assert load_tasks(tmp_path) == [Task(task_id=name, prompt=f"# {name}\n\nDo it.") for name in ("a/c.md", "b.MD")]
