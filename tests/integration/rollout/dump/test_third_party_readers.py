"""Loading dumps and exports with `datasets`, `teich` and TRL."""

import pytest
import tiny
from export_episodes import (
    CODING_EPISODE,
    REASONING_EPISODE,
    RETRIED_EPISODE,
    export_episodes,
)
from processes import read_records
from sample_episodes import (
    SPECIAL_CHARACTERS,
    TASKS,
    UNPARSABLE_ARGUMENTS,
    make_agent_episode,
    write_dump,
    write_mixed_dump,
    write_mixture_dump,
)

from rollout.dump.export import export_dump
from rollout.dump.reader import read_rows

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content or '' }}{{ m.content }}"
    "{% for call in m.tool_calls or () %}{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    return write_mixed_dump(tmp_path_factory.mktemp("dump"))


def test_datasets_loads_dump_with_every_value_unchanged(dump, tmp_path):
    from datasets import load_dataset

    rows = list(read_rows(dump))
    assert list(load_dataset(str(dump), cache_dir=tmp_path)["train"]) == rows
    assert rows[2]["messages"][2]["tool_calls"][0]["function"]["arguments"] == {"text": SPECIAL_CHARACTERS, "n": 0.5}
    assert [row["messages"][2]["tool_calls"][0]["function"]["arguments"] for row in rows[4:]] == UNPARSABLE_ARGUMENTS
    preview = load_dataset(str(dump), "preview", split="train", cache_dir=tmp_path)
    assert list(preview["session_id"]) == [row["metadata"]["session_id"] for row in rows]


@pytest.mark.parametrize("config", ["default", "preview"])
def test_datasets_does_not_reuse_cache_of_another_dump_with_same_name(config, tmp_path):
    from datasets import load_dataset

    options = {"split": "train", "cache_dir": tmp_path / "cache"}
    for row_count in (1, 2):
        directory = write_dump(tmp_path / str(row_count) / "dump", [RETRIED_EPISODE] * row_count)
        assert len(load_dataset(str(directory), config, **options)) == row_count


@pytest.mark.parametrize("kind", ["data", "traces"])
def test_teich_loads_same_conversations_from_rows_and_traces(dump, kind):
    import teich

    def get_compared_fields(message):
        calls = [(call["id"], call["function"]) for call in message.get("tool_calls") or ()]
        return *(message.get(key) for key in ("role", "content", "reasoning_content", "tool_call_id")), calls

    rows, loaded = list(read_rows(dump)), list(teich.load_traces(dump / kind))
    assert len(loaded) == len(rows)
    for row, conversation in list(zip(rows, loaded, strict=True))[:4]:
        assert [*map(get_compared_fields, conversation["messages"])] == [*map(get_compared_fields, row["messages"])]
        assert conversation["prompt"] == row["prompt"]
        assert all(tool in conversation["tools"] for tool in row["tools"])
        assert teich.validate_tool_calls(conversation).ok


def test_readers_load_mixture_in_which_only_some_rows_have_branches(tmp_path):
    import teich
    from datasets import load_dataset

    episodes = {"quant_desk": RETRIED_EPISODE, "agent": make_agent_episode(TASKS[1]), "coding": CODING_EPISODE}
    dump, options = write_mixture_dump(tmp_path / "dump", episodes), {"split": "train", "cache_dir": tmp_path / "cache"}
    rows = list(read_rows(dump))
    assert list(load_dataset(str(dump), **options)) == [{"agent": None} | row for row in rows]
    assert len(load_dataset(str(dump), "preview", **options)) == len(rows)
    for kind in ("data", "traces"):
        for row, loaded in zip(rows, teich.load_traces(dump / kind), strict=True):
            assert [item["content"] for item in loaded["messages"]] == [item["content"] for item in row["messages"]]
    export_dump(dump, path := tmp_path / "sft.jsonl")
    assert list(load_dataset("json", data_files=str(path), **options)) == read_records(path)


@pytest.mark.parametrize(
    ("env", "episodes", "expected"),
    [
        ({}, [RETRIED_EPISODE], ["42"]),
        ({}, [RETRIED_EPISODE, REASONING_EPISODE], ["42", "Not 41. 42"]),
        ({"name": "coding"}, [CODING_EPISODE], ['{"n": 1}', "Fixed."]),
        (
            {"name": "agent"},
            [make_agent_episode(TASKS[0], '{"n": 1}')],
            ["Delegate.", SPECIAL_CHARACTERS + '{"n": 1}', "The answer is 42.", "Done"],
        ),
    ],
)
def test_sft_trainer_labels_only_correct_completions_by_default(tmp_path, env, episodes, expected):
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    export_episodes(tmp_path, episodes, env)
    dataset = load_dataset("json", data_files=str(tmp_path / "sft.jsonl"), split="train", cache_dir=tmp_path / "cache")
    tokenizer, config = tiny.make_tokenizer(TEMPLATE), SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to="none")
    trainer = SFTTrainer(tiny.make_model(), config, train_dataset=dataset, processing_class=tokenizer)
    labels = [row for batch in trainer.get_train_dataloader() for row in batch["labels"]]
    assert sorted(tokenizer.decode(row[row != -100]) for row in labels) == sorted(
        f"{text}<|im_end|>" for text in expected
    )
