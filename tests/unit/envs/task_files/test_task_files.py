import json
import pickle
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envs.errors import InputError
from envs.messages import Message, ToolCall
from envs.quant_desk import prepare_task
from envs.task_files import read_tasks
from envs.tasks import Task, write_tasks

ROW = {"task_id": "sum", "prompt": "3 + 4?", "gold": "7", "grader": {"type": "int"}}
TASK = Task(**ROW)


def keep_task(task):
    return task


def make_messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(*rows, prepare=prepare_task, **columns):
        path = tmp_path / "in.jsonl"
        path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
        return list(read_tasks(path, prepare, columns))

    return read_rows


def test_to_dict_orders_fields_like_the_dataset_card():
    assert list(TASK.to_dict()) == ["task_id", "split", "domain", "difficulty", "prompt", "gold", "grader"]


def test_read_tasks_defaults_blank_fields_and_ignores_other_keys(read_rows):
    assert read_rows({**ROW, "split": None, "domain": "", "note": [1]}) == [TASK]


def test_read_tasks_strips_labels_but_not_the_prompt(read_rows):
    padded = {**ROW, "task_id": " sum ", "split": "train ", "prompt": " 3 + 4?\n"}
    assert read_rows(padded) == [replace(TASK, prompt=" 3 + 4?\n")]


@pytest.mark.parametrize("number", ["0", "2.70", "1e-7", "0.00000010", "-12", "9007199254740993.5"])
def test_read_tasks_preserves_the_text_of_numbers(read_rows, number):
    [task] = read_rows(f'{{"task_id": {number}, "prompt": "p", "gold": {number}, "grader": "num"}}')
    assert (task.task_id, task.gold) == (number, number)


@pytest.mark.parametrize("grader", ["int", '{"type": "int"}', {"type": "int", "rel_tol": None, "options": None}])
def test_read_tasks_accepts_every_grader_notation(read_rows, grader):
    assert read_rows({**ROW, "grader": grader}) == [TASK]


def test_read_tasks_returns_picklable_tasks_with_plain_floats(read_rows):
    [task] = read_rows({**ROW, "grader": {"type": "num", "rel_tol": 0.01}})
    assert type(task.grader["rel_tol"]) is float
    assert pickle.loads(pickle.dumps(task)) == task


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"task_id": "first"}, "'first' is already used at in.jsonl:1"),
        ({"prompt": " \n"}, "no prompt"),
        ({"gold": None, "grader": None}, "a gold at in.jsonl:1 but none at in.jsonl:2"),
        ({"gold": [None]}, "gold must contain an answer"),
        ({"prompt": {"text": "p"}}, "prompt must be a string or a number"),
        ({"prompt": [{"role": "user"}]}, "prompt: message 1: no content"),
        ({"prompt": ["p"]}, "prompt must be a list of messages"),
        ({"prompt": make_messages(("robot", "p"))}, "role must be .* got 'robot'"),
        ({"prompt": make_messages(("system", "s"))}, "the last user message is missing"),
        ({"prompt": make_messages(("user", [{"type": "image_url"}]))}, "content must be text"),
        ({"prompt": make_messages(("tool", "t"), ("user", "p"))}, "not the id of an earlier tool call"),
        ({"prompt": [{"role": "assistant", "tool_calls": [1]}]}, "each of tool_calls needs an id"),
        ({"input": "In base 8."}, "prompt and input may each contain a part .* prompt[+]input"),
        ({"choices": ["5", "6"], "grader": None}, "gold must be the letter, index or text of one option, got '7'"),
        ({"messages": make_messages(("user", "Another?"))}, "prompt and messages may each contain a part"),
        ({"gold": "seven"}, "gold 'seven' is not one plain number"),
        ({"grader": 5}, "grader must be an object"),
        ({"grader": "{'type': 'int'}"}, "grader: not valid JSON"),
        ({"grader": "regex"}, "unknown grader type 'regex'"),
    ],
)
def test_read_tasks_reports_the_line_and_cause_of_an_invalid_row(read_rows, change, error):
    with pytest.raises(InputError, match=rf"in\.jsonl:2: .*{error}"):
        read_rows({**ROW, "task_id": "first"}, {**ROW, **change})


@pytest.mark.parametrize("name", ["prompt", "Question", "problem", "instruction", "input", "task", "query"])
def test_read_tasks_accepts_the_default_column_names(read_rows, name):
    assert read_rows({"ID": "sum", name: "3 + 4?", "answer": 7}) == [replace(TASK, grader={"type": "exact"})]


def test_read_tasks_keeps_unused_columns_unchanged_in_extra(read_rows):
    [task] = read_rows({**ROW, "id": 5, "answer": "seven", "Files": {"A.py": ""}, "check": None}, prepare=keep_task)
    assert task == replace(TASK, extra={"id": 5, "answer": "seven", "files": {"A.py": ""}, "check": None})


def test_column_overrides_replace_the_default_names(read_rows):
    row = {"id": "sum", "Frage": "3 + 4?", "task": "maths", "Lösung": 7, "gold": 0, "grader": "int"}
    assert read_rows(row, prompt="Frage", gold="LÖSUNG") == [TASK]
    assert read_rows({"question": "p", "answer": "An essay."}, gold="")[0].gold is None
    assert read_rows({"question": "p", "answer": "7"}, prompt="answer", gold="question")[0].prompt == "7"


@pytest.mark.parametrize(
    ("columns", "error"),
    [
        ({"promt": "prompt"}, "env.columns has no field 'promt'; the fields are task_id, "),
        ({"gold": "Lösung"}, r"in.jsonl:1: env.columns.gold is 'lösung', but the columns are \['task_id', "),
        ({"gold": ""}, "in.jsonl:1: the task has a grader but no gold"),
    ],
)
def test_invalid_column_overrides_are_rejected(read_rows, columns, error):
    with pytest.raises(InputError, match=error):
        read_rows(ROW, **columns)


@pytest.mark.parametrize(
    ("row", "columns", "prompt"),
    [
        ({"input": "3, 4", "instruction": "Add."}, {}, "Add.\n\n3, 4"),
        ({"instruction": "Add.", "input": ""}, {}, "Add."),
        ({"prompt": "Add.", "question": "Add."}, {}, "Add."),
        ({"question": "Add.", "context": "3, 4"}, {"prompt": "context + question"}, "3, 4\n\nAdd."),
    ],
)
def test_read_tasks_combines_two_prompt_columns(read_rows, row, columns, prompt):
    assert read_rows(row, **columns)[0].prompt == prompt


TURNS = [("system", "Be brief."), ("user", "1 + 1?"), ("assistant", "2"), ("user", "3 + 4?")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": make_messages(*TURNS)},
        {"messages": make_messages(*TURNS, ("assistant", "7"))},
        {"messages": json.dumps(make_messages(*TURNS))},
        {"messages": make_messages(*TURNS), "prompt": "1 + 1?", "system": "Be brief."},
        {"prompt": make_messages(*TURNS[1:3], ("User", [{"type": "text", "text": "3 + 4?"}])), "system": "Be brief."},
        {"conversations": [{"from": {"user": "human", "assistant": "gpt"}.get(r, r), "value": v} for r, v in TURNS]},
    ],
)
def test_conversation_ends_at_its_last_user_message(read_rows, row):
    [task] = read_rows(row)
    assert (task.prompt, task.gold) == ("3 + 4?", None)
    assert task.build_prompt_messages("") == [Message(*turn) for turn in TURNS]


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("12")), min_size=1, max_size=6), st.randoms())
def test_derived_ids_are_stable_under_insertion_and_reordering(tmp_path_factory, rows, random):
    def read_tasks_by_id(rows):
        path = tmp_path_factory.getbasetemp() / "ids.csv"
        path.write_text("row,prompt,gold\n" + "".join(f"{n},{p},{g}\n" for n, (p, g) in enumerate(rows)))
        return {task.task_id: (task.prompt, task.gold) for task in read_tasks(path, prepare_task)}

    before, extended_rows = read_tasks_by_id(rows), [*rows, ("a", "1"), ("c", "3")]
    random.shuffle(extended_rows)
    assert len(before) == len(rows)
    assert before.items() < read_tasks_by_id(extended_rows).items()


def test_read_tasks_rejects_a_file_without_tasks(read_rows):
    with pytest.raises(InputError, match="contains no tasks"):
        read_rows("")


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.text(st.characters(exclude_categories=["Cs"])).filter(str.strip))
def test_write_tasks_and_read_tasks_round_trip_any_text(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "new directory" / "round-trip.jsonl"
    call = ToolCall("c1", "run", text)
    history = (
        Message("system", text),
        Message("user", text),
        Message("assistant", "", text, (call,)),
        Message("tool", text, call=call, is_error=True),
    )
    extra = {"answer": text, "input": None, "files": {text: [1.5]}}
    tasks = [replace(TASK, task_id=f"<{text}>", prompt=text, gold=text, history=history, extra=extra), TASK]
    assert write_tasks(iter(tasks), path) == 2
    assert list(read_tasks(path, keep_task)) == tasks


def test_interrupted_write_tasks_leaves_only_the_previous_file(tmp_path):
    def yield_then_interrupt():
        yield TASK
        raise KeyboardInterrupt

    path = tmp_path / "out.jsonl"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_tasks(yield_then_interrupt(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_write_tasks_follows_a_symlink(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write_tasks([TASK], tmp_path / "link")
    assert list(read_tasks(tmp_path / "real", keep_task)) == [TASK]


@pytest.mark.parametrize("name", [".", "file/out.jsonl"])
def test_write_tasks_rejects_an_unwritable_path(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be written"):
        write_tasks([TASK], tmp_path / name)
