"""Reading chat data in its layouts, and its division into training and held-out examples."""

import json
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from chat_data import decode_targets, list_arrays, load_data, make_messages, make_rows, write_rows
from export_episodes import CODING_EPISODE, RETRIED_EPISODE, make_episode
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_episodes import TOOLS, write_dump
from trl_templates import load_renderer

from envs.errors import InputError
from envs.settings import EnvSettings
from envs.tasks import Task
from rollout.dump.export import export_dump
from rollout.evaluation.overlap import select_untrained

PLAIN_ROW = {"messages": make_messages("Q", "A", system="S")}
FUNCTION = {"name": "note", "arguments": {"text": "é"}}
STRING_FUNCTION = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}


def make_tool_row(call_fields, result_fields, **answer_fields):
    answer = {"role": "assistant", "content": "A"} | (answer_fields or {"reasoning_content": "R"})
    call, result = {"role": "assistant", "content": None} | call_fields, {"role": "tool", "content": "ok"}
    return {"messages": [*make_messages("Q"), call, result | result_fields, answer], "tools": TOOLS}


TOOL_ROW = make_tool_row({"tool_calls": [{"id": "c", "function": STRING_FUNCTION}]}, {"tool_call_id": "c"})
SHAREGPT_TURNS = {"human": "Q", "function_call": json.dumps(FUNCTION), "observation": "ok", "gpt": "<think>R</think>A"}


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "system": "S"},
        {
            " Messages": [
                {"Role": role, "CONTENT": text}
                for role, text in zip(("Developer", "USER", "Model"), "SQA", strict=True)
            ]
        },
        {"messages": make_messages([{"type": "text", "text": "Q"}], [{"type": "text", "text": "A"}], system="S")},
        {"messages": json.dumps(PLAIN_ROW["messages"]), "prompt": "Q", "tools": None},
        {"messages": make_messages("Q", "A", "Thanks.", system="S"), "system": "S"},
        {"prompt": make_messages("Q", system="S"), "completion": [{"role": "assistant", "content": "A"}]},
        {"prompt": "Q", "completion": "A", "system": "S"},
        {"instruction": "Q", "input": "", "output": "A", "system": "S", "history": []},
    ],
)
def test_layouts_of_one_conversation_give_the_same_tokens(row):
    [example], _ = load_data([row])
    assert list_arrays([example]) == list_arrays(load_data([PLAIN_ROW])[0])
    assert decode_targets([example]) == ["A<|im_end|>"]


@pytest.mark.parametrize(
    "row",
    [
        make_tool_row({"tool_calls": [{"type": "function", "function": FUNCTION}]}, {"name": "note"}, thinking="R"),
        make_tool_row({"tool_calls": [FUNCTION]}, {}, reasoning="R") | {"tools": json.dumps(TOOLS)},
        make_tool_row({"function_call": STRING_FUNCTION}, {"role": "function", "name": "note"}),
        TOOL_ROW | {"tools": None, "functions": [TOOLS[0]["function"]]},
        make_tool_row({"tool_calls": [FUNCTION]}, {}, content=[{"type": "thinking", "thinking": "R"}, {"text": "A"}]),
        {"conversations": [{"from": role, "value": text} for role, text in SHAREGPT_TURNS.items()], "tools": TOOLS},
    ],
)
def test_layouts_of_tool_calls_and_reasoning_give_the_same_tokens(row):
    renderer = load_renderer("qwen3")
    [example], _ = load_data([row], renderer)
    assert list_arrays([example]) == list_arrays(load_data([TOOL_ROW], renderer)[0])
    targets = renderer.tokenizer.decode(example.tokens[example.loss_mask])
    assert targets.endswith('{"text": "é"}}\n</tool_call><|im_end|><think>\nR\n</think>\n\nA<|im_end|>')


def test_file_formats_give_the_same_tokens(tmp_path):
    rows = [{"prompt": "Größe, bitte?", "completion": '{"from": "A", "value": 1}'}, {"prompt": "Q", "completion": "4"}]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    (tmp_path / "a.jsonl").write_text("\ufeff" + "\r\n\r\n".join([*lines, "{}"]))
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    (tmp_path / "a.csv").write_text('Prompt;Completion\n"Größe, bitte?";"{""from"": ""A"", ""value"": 1}"\n;\nQ;4\n')
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    expected = load_data(rows)[0]
    assert decode_targets(expected) == [row["completion"] + "<|im_end|>" for row in rows]
    assert [list_arrays(load_data(path)[0]) for path in tmp_path.iterdir()] == [list_arrays(expected)] * 4


@pytest.mark.parametrize(
    ("text", "message"), [("a,b\n1,2\n", ":1: no column is named messages"), ("", ": contains no")]
)
def test_table_without_conversations_is_rejected(text, message, tmp_path):
    (tmp_path / "chat.csv").write_text(text)
    with pytest.raises(InputError, match=f"chat.csv{message}"):
        load_data(tmp_path / "chat.csv")


def test_weight_prompt_and_greeting_are_only_context():
    messages = make_messages("Q", "A", "Q", "B", "Q", "C")
    rows = [
        {"messages": [*messages[:3], messages[3] | {"weight": 0}, messages[4], messages[5] | {"weight": "1"}]},
        {"prompt": messages[:3], "completion": messages[3:], "messages": messages},
        {"messages": messages[1:4]},
    ]
    assert decode_targets(load_data(rows)[0]) == ["A<|im_end|>C<|im_end|>", "B<|im_end|>C<|im_end|>", "B<|im_end|>"]


def test_row_sets_template_arguments():
    renderer = load_renderer("qwen3")
    examples, _ = load_data([PLAIN_ROW | {"chat_template_kwargs": {"enable_thinking": False}}, PLAIN_ROW], renderer)
    assert ["<think>" in renderer.tokenizer.decode(item.tokens[item.loss_mask]) for item in examples] == [False, True]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Q A"}, r"expected messages, or a prompt and a completion, but only \['text'\]"),
        ({"prompt": "Q", "completion": " "}, "expected messages"),
        ({"messages": make_messages("Q")}, "messages has no assistant message"),
        ({"messages": [{"role": "narrator", "content": "Q"}]}, "messages: message 1: role must be"),
        ({"messages": "[{1: 2}]"}, "messages: message 1: role must be"),
        ({"messages": make_messages([{"type": "image_url"}], "A")}, "messages: message 1: content must be text"),
        ({"messages": [{"role": "assistant", "content": "A", "weight": 0.5}]}, ".*weight must be 0 or 1, got 0.5"),
        (make_tool_row({"content": "A"}, {}), "messages: message 3: a tool result must follow"),
        (make_tool_row({"tool_calls": [FUNCTION | {"arguments": "{"}]}, {}), "message 2: arguments must be a JSON"),
        (PLAIN_ROW | {"tools": "[{'name': 'f', 'parameters': {(1,): 2}}]"}, ".*no JSON equivalent"),
        (make_tool_row({"tool_calls": "[{'name': 'f', 'arguments': {'a': {1}}}]"}, {}), ".*no JSON equivalent"),
        (PLAIN_ROW | {"tools": "[{"}, "tools: not valid JSON"),
        (PLAIN_ROW | {"metadata": {"step_rewards": [0]}}, "this is a row of a run"),
        ({"messages": make_messages("Q" * 3000, "A")}, r"the conversation has 3021 tokens, .*max_context \(2000\)"),
    ],
)
def test_invalid_row_is_reported_with_its_line_or_skipped_on_request(row, message, tmp_path, caplog):
    path, policy = write_rows(tmp_path / "chat.jsonl", [PLAIN_ROW, row]), {"max_context": 2000}
    with pytest.raises(InputError, match=f"chat.jsonl:2: {message}"):
        load_data(path, policy=policy)
    assert len(load_data(path, policy=policy, skip_invalid=True)[0]) == 1
    assert f"Invalid rows are skipped: 1, such as at {path}:2" in caplog.text


KEYS = st.sampled_from(["role", "content", "tool_calls", "function", "name", "arguments", "type", "id", "thinking"])
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "x", "user", "assistant", "tool", "thinking", "[1]", "[{1: 2}]"]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(KEYS, values, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(
    st.integers(0, 3), KEYS, JSON_VALUES, st.sampled_from(["x", "tools", "system", "prompt", "messages"]), JSON_VALUES
)
def test_corrupted_row_gives_an_example_or_an_input_error(index, key, value, column, cell):
    messages = list(TOOL_ROW["messages"])
    messages[index] = messages[index] | {key: value}
    with suppress(InputError):
        [example], _ = load_data([{"messages": messages, "completion": "A", column: cell}], load_renderer("qwen3"))
        assert example.loss_mask[-1] and not example.loss_mask[0]


@settings(max_examples=25)
@given(st.lists(st.text("ab \n", min_size=1, max_size=4).map("x{}".format), min_size=2, max_size=8))
def test_conversation_split_into_one_row_for_each_turn_gives_the_same_example(texts):
    messages = make_messages(*texts)
    rows = [{"prompt": messages[:index], "completion": [messages[index]]} for index in range(1, len(texts), 2)]
    assert list_arrays(load_data(rows * 2)[0]) == list_arrays(load_data([{"messages": messages}] * 2)[0])


def test_run_and_its_export_train_only_on_successful_attempts(tmp_path):
    run = write_dump(tmp_path / "run", [RETRIED_EPISODE, make_episode([("7", 0)])], [CODING_EPISODE] * 2)
    export_dump(run, tmp_path / "export.jsonl")
    examples, _ = load_data(run)
    coding_target = '<tool_call>\n{"name": "note", "arguments": {"n": 1}}\n</tool_call><|im_end|>Fixed.<|im_end|>'
    assert decode_targets(examples) == ["42<|im_end|>", coding_target, coding_target]
    assert list_arrays(examples) == list_arrays(load_data(tmp_path / "export.jsonl")[0])
    assert len(load_data(run, best=True)[0]) == 2
    digests = {digest for example in examples for digest in example.problem_digests}
    assert [task.task_id for task in select_untrained(tiny.make_tasks(4), digests, EnvSettings())] == ["t2", "t3"]


def test_default_split_holds_out_whole_prompts_in_any_row_order():
    rows = [{"messages": make_messages(f"Q{n % 40}", f"{n % 40}")} for n in range(120)]
    training, held_out = map(decode_targets, load_data(rows))
    assert (len(held_out), len(set(held_out)), set(held_out) & set(training)) == (6, 2, set())
    assert set(decode_targets(load_data(rows[::-1])[1])) == set(held_out)
    few_shot_rows = [{"messages": make_messages("Q", "A", f"Q{n}", "B")} for n in range(40)]
    assert [len(load_data(few_shot_rows, eval={"fraction": value})[1]) for value in (None, 0, 0.5)] == [2, 0, 20]


def test_held_out_split_and_file_exclude_training_conversations(caplog):
    rows = make_rows(4)
    training, held_out = load_data([rows[0], rows[1] | {"Split": "Test"}, rows[2] | {"split": "validation"}])
    assert (len(training), decode_targets(held_out)) == (1, ["It is 2.<|im_end|>"])
    assert decode_targets(load_data(rows[:2], eval={"data": rows[1:3]})[1]) == ["It is 2.<|im_end|>"]
    assert "1 held-out conversations have the prompt of a training one" in caplog.text


def test_prompt_identifies_a_trained_task_unless_other_problems_share_it():
    [example], _ = load_data([{"messages": make_messages("Write  it.", "A", system="The environment's prompt.")}])
    env, digests = EnvSettings(name="coding"), example.problem_digests
    tasks = [Task(task_id=name, prompt="Write it.", extra={"files": {name: ""}}) for name in "ab"]
    assert (select_untrained(tasks[:1], digests, env), select_untrained(tasks, digests, env)) == ([], tasks)
