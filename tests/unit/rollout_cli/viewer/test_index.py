import json
import random
from itertools import takewhile

import pytest
from pyarrow.fs import LocalFileSystem
from tokenizers import Tokenizer, decoders, models
from viewer_dumps import MARKUP, THIRD_PARTY_ROW, add_steps

from envs.errors import InputError
from envs.support.storage import StorePath
from rollout.dump.reader import read_rows
from rollout_cli.viewer import index as index_module
from rollout_cli.viewer import overview
from rollout_cli.viewer.app import make_app
from rollout_cli.viewer.episodes import ListQuery, list_episodes, list_tasks, read_group_page
from rollout_cli.viewer.index import EpisodeIndex
from rollout_cli.viewer.rows import LenientRow
from rollout_cli.viewer.tokens import decode_tokens


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory := tmp_path_factory.mktemp("cache")))
    return directory


def open_index(location):
    (index := EpisodeIndex(location, has_steps=True)).update_from_files()
    return index


def test_list_filters_match_direct_scan_of_rows(tmp_path):
    index, rows, rng = open_index(add_steps(tmp_path, 1, 12)), list(read_rows(tmp_path)), random.Random(0)
    filter_cases = {
        "task": (["sum", "su"], lambda row, value: row["metadata"]["task_id"] == value),
        "domain": ([MARKUP], lambda row, value: row["metadata"]["domain"] == value),
        "from_step": ([0, 10], lambda row, value: int(row["metadata"]["group_id"].split("-")[1]) >= value),
        "to_step": ([2, 11], lambda row, value: int(row["metadata"]["group_id"].split("-")[1]) <= value),
        "min_reward": ([0, 1], lambda row, value: row["metadata"]["reward"] >= value),
        "max_reward": ([0, 1], lambda row, value: row["metadata"]["reward"] <= value),
        "stop_reason": (["done", "max_tokens"], lambda row, value: row["metadata"]["stop_reason"] == value),
        "search": (
            ["FÜNF 1", 'src="HTTP', "2 + 2", "%", "role", "ü"],
            lambda row, value: any(value.lower() in message["content"].lower() for message in row["messages"]),
        ),
    }
    for _ in range(100):
        filters = {name: rng.choice(filter_cases[name][0]) for name in rng.sample(list(filter_cases), rng.randrange(4))}
        expected = [row for row in rows if all(filter_cases[name][1](row, value) for name, value in filters.items())]
        result = list_episodes(index, ListQuery(**filters, scope="anywhere", sort="reward"))
        assert [row["reward"] for row in result["rows"]] == sorted(r["metadata"]["reward"] for r in expected)[::-1]
        task_rows = list_tasks(index, ListQuery(**filters, scope="anywhere"))["rows"]
        tasks = {row["task"]: row["episodes"] for row in task_rows}
        assert (sum(tasks.values()), tasks.keys()) == (
            result["total"],
            {row["metadata"]["task_id"] for row in expected},
        )


def test_index_parses_only_changed_files_and_stores_no_text(tmp_path, cache_directory, monkeypatch):
    open_index(add_steps(tmp_path, 1, 3))
    parsed, parse_row = [], index_module._parse_row
    monkeypatch.setattr(index_module, "_parse_row", lambda line: parsed.append(line) or parse_row(line))
    index = open_index(tmp_path)
    assert not parsed
    assert list_episodes(index, ListQuery(search="fünf"))["total"] == 6
    parsed.clear()
    (add_steps(tmp_path, 4, 4) / "data/part-000000.jsonl").unlink()
    index.update_from_files()
    assert len(parsed) == 4
    assert [row["step"] for row in list_episodes(index, ListQuery(search="fünf"))["rows"]] == [4, 4, 3, 3, 2, 2]
    assert not any(b"What is" in path.read_bytes() for path in cache_directory.rglob("*.sqlite"))


def test_incremental_index_equals_new_index_after_append_or_edit(tmp_path, monkeypatch):
    rng, file = random.Random(0), tmp_path / "x.jsonl"
    lines = [json.dumps(THIRD_PARTY_ROW | {"metadata": {"reward": n % 10}}) if n % 7 else "oops" for n in range(60)]
    text, size = "\n".join(lines), 0
    parsed, parse_row = [], index_module._parse_row
    monkeypatch.setattr(index_module, "_parse_row", lambda line: parsed.append(line) or parse_row(line))
    index = EpisodeIndex(file, has_steps=False)
    while size < len(text):
        if is_edited := rng.random() < 0.2:
            text = text.replace('"reward": 1', '"reward": 2').replace("oops", "ops", 1)
        before, size = size, size + rng.randrange(10, 2000)
        file.write_text(text[:size])
        parsed.clear()
        index.update_from_files()
        assert is_edited or len(parsed) <= text[before:size].count("\n") + 1
        (copy_directory := tmp_path / str(size)).mkdir()
        (copy_directory / file.name).write_text(text[:size])
        for sql in ("select * from episodes", "select * from parse_errors"):
            assert index.run_query(sql) == open_index(copy_directory).run_query(sql)


def test_reward_bin_filter_selects_the_episodes_it_counts(tmp_path):
    rows = [THIRD_PARTY_ROW | {"metadata": {"reward": n / 20, "step_rewards": [0, n / 20]}} for n in range(21)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (index := EpisodeIndex(tmp_path, has_steps=False, labels_without_attempts=[""])).update_from_files()
    reward_bins = overview.query_totals(index)["reward_bins"]
    assert [list_episodes(index, ListQuery(**reward_bin))["total"] for reward_bin in reward_bins] == [
        reward_bin["count"] for reward_bin in reward_bins
    ]
    assert list_tasks(index, ListQuery())["rows"][0]["first_attempt_reward"] == pytest.approx(0.5)


def test_group_page_has_advantages_and_tokens_for_object_store_run(tmp_path):
    index = open_index(StorePath("mock", LocalFileSystem(), add_steps(tmp_path, 1, 2)))
    best, worst = read_group_page(index, "part-000001.jsonl", 1, None, tokens=True)["rows"]
    assert [message.get("advantage") for message in best["messages"]] == [None, 0, None, pytest.approx(0.707, abs=1e-3)]
    assert "".join(text for text, logprob in worst["pieces"] if logprob) == "fünf 2fünf 2"


@pytest.mark.parametrize("name", ["data/train.jsonl", "rows.JSONL"])
def test_index_reads_third_party_rows_and_reports_invalid_lines(tmp_path, name):
    failed = {"messages": [{"role": "user", "content": "Other"}], "metadata": {"error": {"code": 429}}, "usage": None}
    lines = [
        json.dumps(THIRD_PARTY_ROW),
        "",
        "[1]",
        json.dumps(failed),
        json.dumps(THIRD_PARTY_ROW),
        '{"messages": [{"role',
    ]
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("\r\n".join(lines), encoding="utf-8-sig")
    for index in (open_index(tmp_path), open_index(file)):
        result = overview.query_totals(index)
        assert (result["episodes"], result["tasks"], result["reward"], result["tokens"]) == (3, 2, None, 7)
        assert result["stop_reasons"] == [{"name": "done", "count": 2}, {"name": "error", "count": 1}]
        assert result["parse_errors"] == [
            {"count": 2, "line": 3, "message": f"{file.name}:3: Input should be an object"}
        ]
        totals = [list_episodes(index, ListQuery(search=text))["total"] for text in ("GRÖ", "write_file", 'y "hi"')]
        assert totals == [2] * 3
        assert read_group_page(index, file.name, 1, None, tokens=True)["total"] == 2


def test_make_app_rejects_location_without_rows_and_names_the_cause(tmp_path):
    for location, cause in ((tmp_path / "no", "no such file"), (tmp_path, "Rows are read from")):
        with pytest.raises(InputError, match=cause):
            make_app(location)
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "?"}\n')
    with pytest.raises(InputError, match=r"tasks\.jsonl:1: messages: Field required"):
        make_app(tmp_path)


def test_read_curves_averages_long_run_and_ignores_partial_line(tmp_path):
    lines = [json.dumps({"step": n, "reward": n} | ({"learn_seconds": 3} if n % 3 else {})) for n in range(1, 1201)]
    (tmp_path / "metrics.jsonl").write_text("\n".join([*lines, '{"step": 12']))
    result = overview.read_curves(tmp_path)
    assert (result["steps"], len(result["metrics"])) == (1200, 400)
    assert result["metrics"][-1] == {"step": 1200, "reward": 1199, "learn_seconds": 2, "sync_seconds": 0}


def test_index_keeps_rows_with_fields_of_unexpected_type(tmp_path):
    call_message = {
        "role": "assistant",
        "tool_calls": [{"name": "add", "arguments": {"n": 50}}],
        "reasoning_content": {},
    }
    malformed_fields = [
        {"prompt": THIRD_PARTY_ROW["messages"]},
        {"metadata": "{}"},
        {"metadata": {"valid": True, "reward": float("nan")}},
    ]
    rows = [
        THIRD_PARTY_ROW | change
        for change in [*malformed_fields, {"usage": {"completion_tokens": -1}}, {"messages": [call_message]}]
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps(row, separators=(",", ":")) for row in rows))
    index = open_index(tmp_path)
    assert [list_episodes(index, ListQuery(search=text))["total"] for text in ("", "n: 50")] == [5, 1]
    assert overview.query_totals(index)["reward"] is None


def test_decode_tokens_handles_completion_truncated_within_character():
    vocabulary = {"<0x0A>": 0, "<0xF0>": 1, "a": 2}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    assert list(decode_tokens(tokenizer, [2, 0, 1, 2, 2])) == ["a", "\n", "", "a", "a"]


def test_lenient_row_coerces_numeric_ids_and_drops_non_finite_rewards():
    metadata = {"task_id": 7, "reward": 1e999, "step_rewards": [0, 1e999], "turns": -1, "error": {"code": 429}}
    row = LenientRow.model_validate_json(json.dumps({"messages": [], "metadata": metadata, "usage": 3}))
    assert row.metadata == {"task_id": "7", "reward": None, "step_rewards": None, "turns": None, "error": {"code": 429}}
    assert row.usage is None


def test_branch_forks_match_pairwise_comparison():
    rng = random.Random(0)
    for _ in range(200):
        branches = [rng.choices("ab", k=rng.randint(1, 5)) for _ in range(rng.randint(1, 5))]
        turn_indices = [rng.randrange(len(branch)) for branch in branches]
        main, *others = ({"messages": [{"role": "assistant", "content": text} for text in item]} for item in branches)
        agent = {"turn_branches": list(range(len(branches))), "turn_message_indices": turn_indices, "branches": others}
        for index, conversation in enumerate(LenientRow(**main, agent=agent).list_conversations()):
            unsampled_prefix = branches[index][: turn_indices[index]]
            lengths = [
                len(list(takewhile(bool, map(str.__eq__, unsampled_prefix, other)))) for other in branches[:index]
            ]
            length = max(lengths, default=0)
            assert (conversation.parent, conversation.shared_count) == (
                lengths.index(length) if length else None,
                length,
            )


def test_row_ignores_turn_indices_out_of_range():
    agent = {"turn_branches": [0, 0, 5], "turn_message_indices": [3, 9, 0], "branches": []}
    row = LenientRow(**THIRD_PARTY_ROW, agent=agent)
    assert [message.text for message in row.list_completions()] == ["Done"]
    assert [message.get("turn") for message in row.encode_branches()[0]["messages"]] == [None, None, None, 1]
